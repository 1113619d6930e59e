"""Ensembles of toys: drawn in fixed blocks, evaluated in batches, here or on workers.

Toy i of a stream depends only on the seed, the stream and i. It does not depend on how many toys
are asked for, nor on who fits them.
"""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import InputError
from histforge.executors import count_workers, run_tasks
from histforge.inference.fitter import Fitter
from histforge.inference.grids import Array
from histforge.model import Model

ToyFunction = Callable[[Fitter, Tensor], Tensor]

MOST_TOYS = 10**8
# Entries of data in a block. The draws depend on this number, so changing it changes every toy.
_BLOCK_ENTRIES = 2**14
_TASK_ENTRIES = 2**20
# By default a job stays in this process while it has fewer seconds than this to go.
_WORTH_WORKERS = 4.0


class Ensemble(NamedTuple):
    """Toys drawn at one point, and what to compute from each.

    Attributes:
        function: Takes a fitter and rows of data, and returns numbers for each row alone; NaN for
            a failure. It must pickle.
        stream: Ensembles with different streams are independent.
        first: How many toys of the stream to skip, to extend an earlier ensemble.
        sampler: Draws the data in place of the model's `sample`.
    """

    theta: Tensor
    count: int  # type: ignore[assignment]
    function: ToyFunction
    stream: int = 0
    first: int = 0
    sampler: Callable[[Tensor, np.random.Generator], Tensor] | None = None


@dataclass(frozen=True)
class ToyRunner:
    """The seed of a study, and where its toys run. The rest is as in `executors.run_tasks`."""

    seed: int = 0
    global_search: bool = True
    workers: int | None = None
    executor: Any = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        check_seed(self.seed)
        count_workers(self.workers)

    def run(self, model: Model, ensembles: Sequence[Ensemble]) -> list[Array]:
        """Return what each ensemble's function gives, with one row per toy."""
        owned = [
            (owner, part)
            for owner, ensemble in enumerate(ensembles)
            for part in _split(model, ensemble)
        ]
        found = dict(self._map(model, [part for _, part in owned]))
        parts: list[list[Array]] = [[] for _ in ensembles]
        for index, (owner, _) in enumerate(owned):
            parts[owner].append(found.pop(index))
        return [np.concatenate(own) for own in parts]

    def _map(self, model: Model, tasks: list[Ensemble]) -> Iterator[tuple[int, Array]]:
        done, start = 0, time.perf_counter()
        if self.workers in (None, 1) and self.executor is None and self.scheduler is None:
            stay = self.workers == 1 or model.device.type != "cpu" or model.threads > 1
            while done < len(tasks):
                yield done, _evaluate(model, self.seed, self.global_search, tasks[done])
                done += 1
                to_go = (time.perf_counter() - start) * (len(tasks) / done - 1)
                if to_go > _WORTH_WORKERS and not stay:
                    break
        if done < len(tasks):
            model = copy.copy(model)
            model.threads = 1
            for index, values in run_tasks(
                partial(_evaluate, model, self.seed, self.global_search),
                tasks[done:],
                workers=self.workers,
                executor=self.executor,
                scheduler=self.scheduler,
            ):
                yield done + index, values


def check_seed(seed: int) -> None:
    """Refuse what cannot seed a random generator."""
    if not isinstance(seed, Integral) or seed < 0:
        raise InputError.of(f"{seed!r} is not a seed", "Give a whole number, 0 or more")


def check_count(count: int) -> None:
    """Refuse a number of toys that cannot be run."""
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= count <= MOST_TOYS:
        remedy = f"Give a whole number from 1 to {MOST_TOYS:,}"
        raise InputError.of(f"{count!r} is not a number of toys", remedy)


def draw(model: Model, ensemble: Ensemble, seed: int) -> Tensor:
    """Return the data of an ensemble, shape (toy, datum)."""
    size, first = _block_size(model), ensemble.first
    theta = ensemble.theta.to(model.device).reshape(1, -1).expand(size, -1)
    blocks = range(first // size, (first + ensemble.count - 1) // size + 1)
    seeds = (np.random.SeedSequence(seed, spawn_key=(ensemble.stream, i)) for i in blocks)
    sample = ensemble.sampler or model.sample
    data = torch.cat([sample(theta, np.random.default_rng(each)) for each in seeds])
    return data[first % size : first % size + ensemble.count]


def _block_size(model: Model) -> int:
    return max(16, _BLOCK_ENTRIES >> (model.observed.shape[1] - 1).bit_length())


def _split(model: Model, ensemble: Ensemble) -> list[Ensemble]:
    """Cut an ensemble into tasks that are large enough to share the cost of their slowest fits."""
    check_count(ensemble.count)
    block, width = _block_size(model), model.observed.shape[1] + len(model.names)
    entries = _TASK_ENTRIES * (16 if model.device.type == "cuda" else 1)
    size = block * max(1, min(16 * model.chunk, entries // width, 2**16) // block)
    return [
        ensemble._replace(count=min(size, ensemble.count - start), first=ensemble.first + start)
        for start in range(0, ensemble.count, size)
    ]


def _evaluate(model: Model, seed: int, global_search: bool, ensemble: Ensemble) -> Array:
    with model.running():
        data, copies = _distinct(draw(model, ensemble, seed))
        values = ensemble.function(Fitter(model, global_search), data).cpu().numpy()
    return values if copies is None else values[copies]


def _distinct(data: Tensor) -> tuple[Tensor, NDArray[np.intp] | None]:
    """Return the different rows, and which of them each row is; None where no two are alike."""
    if data[0].frac().any():
        return data, None
    rows = data.cpu().numpy()
    key = rows @ np.random.default_rng(0).random(rows.shape[1])
    _, firsts, copies = np.unique(key, return_index=True, return_inverse=True)
    if len(firsts) == len(rows) or (rows[firsts[copies]] != rows).any():
        return data, None
    return data[torch.from_numpy(firsts).to(data.device)], copies
