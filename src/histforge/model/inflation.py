"""Moves of many parameters at once that multiply one small sample many times over.

A sample with several large variations can grow by their product until it rivals a major
background, at the cost of many small pulls. A code 4 factor that dips below zero can change its
sign first. No move of one parameter shows such a basin, so the ways to them are tabulated when a
model is compiled, once for a background and all its signals and toys.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from histforge.model.polynomial import LEAST_FACTOR, coefficients
from histforge.model.rates import Tables

Floats = NDArray[np.float64]

# The growth of ln(factor) per standard deviation from which a sample may form a basin of its own.
STEEP = 0.7
# Factors of 20 at α = ±1 matter from |α| = 0.05 on, so these values crowd around 0.
_SIDE = 0.04 * 1.22 ** np.arange(23)
ALPHAS = np.concatenate([-_SIDE[::-1], [0.0], _SIDE])
# What a unit of ln(growth) is worth in NLL, along the path of cheapest inflations.
_PRICES = np.geomspace(0.003, 5.0, 20)
_LEVELS, _MOST_WAYS, _MOST_PARAMETERS = 12, 100, 40
# An inflation is at least this growth, and between these numbers of σ in the bin it hits hardest.
_LEAST_GROWTH, _LEAST_SIGMAS, _MOST_SIGMAS = 3.0, 0.1, 30.0
_MOST_COST = 6.0
_FORBIDDEN = -1e6


class SteepSample(NamedTuple):
    """A sample with the factor that each of its parameters gives it at `ALPHAS`, by column."""

    member: int
    bins: slice
    nominal: Floats
    factors: dict[int, Floats]


def scale_factors(low: Floats, high: Floats, polynomial: bool) -> Floats:
    """Return factors at `ALPHAS` from those at −1 and +1, shape (variation, α)."""
    table = coefficients(low, high)
    factors = np.exp(np.where(ALPHAS > 0, table[:, 6:7], table[:, 7:8]) * ALPHAS)
    if polynomial:
        inside = np.abs(ALPHAS) < 1
        factors[:, inside] = 1 + table[:, :6] @ ALPHAS[inside] ** np.arange(1, 7)[:, None]
    return factors


def shift_factors(low: Floats, high: Floats) -> Floats:
    """Return the same for additive variations. A floor at 0 makes a change of sign useless."""
    change = np.where(ALPHAS > 0, high[:, None], low[:, None]) - 1
    return (1 + change * np.abs(ALPHAS)).clip(0)


@dataclass(frozen=True, kw_only=True)
class Inflations(Tables):
    """Ways to inflate samples, each to several levels.

    Attributes:
        shape: The nominal yields with the way's sign, shape (member, way, bin).
        growth: The multiple of them at each level, shape (member, way, level).
        cost: What the constraints charge for each level, if all parameters start from 0.
        columns: The parameters that move, shape (member, way, parameter); −1 for none.
        log_factor: ln|factor| of each at `ALPHAS`, where its sign is the one that the way needs.
    """

    shape: Tensor
    growth: Tensor
    cost: Tensor
    columns: Tensor
    log_factor: Tensor

    def starts(
        self, row: Tensor, way: Tensor, level: Tensor, theta: Tensor, free: Tensor
    ) -> Tensor:
        """Return the points nearest to `theta` at which some ways reach some levels."""
        member = row % len(self.shape)
        columns = self.columns[member, way] % (theta.shape[1] + 1)
        theta, moves = pad(theta, (0, 1)), pad(free, (0, 1)).gather(1, columns)
        now = theta.gather(1, columns)
        path, log_growth = _cheapest(self.log_factor[member, way] * moves.unsqueeze(2), now)
        wanted = self.growth[member, way, level].log().unsqueeze(1)
        point = _along(path, log_growth, wanted)[:, 0]
        return theta.scatter(1, columns, point.where(moves, now))[:, :-1]


def find_inflations(
    samples: Sequence[SteepSample], members: int, counts: Floats, device: torch.device
) -> Inflations | None:
    """Return the ways in which the samples can grow enough to matter beside the counts."""
    ways = [(sample, *way) for sample in samples for way in _ways(sample)]
    if not ways:
        return None
    shape, spread = np.zeros((len(ways), len(counts))), np.sqrt(np.abs(counts) + 1)
    for row, (sample, sign, _, _) in zip(shape, ways, strict=True):
        row[sample.bins] = sign * sample.nominal
    size = torch.as_tensor(np.abs(shape / spread).max(1, keepdims=True), device=device)
    columns = torch.as_tensor(np.stack([way[2] for way in ways]), device=device)
    log_factor = torch.as_tensor(np.stack([way[3] for way in ways]), device=device)
    path, log_growth = _cheapest(log_factor, log_factor.new_zeros(columns.shape))
    costs = path.square().sum(2, keepdim=True) / 2
    reach = _along(log_growth.unsqueeze(2), costs[..., 0], torch.full_like(size, _MOST_COST))
    least = (_LEAST_SIGMAS / size).clamp(min=_LEAST_GROWTH).log()
    most = (_MOST_SIGMAS / size).log().maximum(least + 1).minimum(reach[:, 0])
    levels = torch.lerp(least, most, size.new_tensor(np.linspace(0, 1, _LEVELS)))
    cost = _along(costs, log_growth, levels)[..., 0]

    # Each member gets its cheapest ways. The rest of its table is the last row, which has no yield.
    chosen: list[list[int]] = [[] for _ in range(members)]
    useful = (most > least)[:, 0].nonzero()[:, 0]
    for index in useful[cost[useful, 0].argsort(stable=True)].tolist():
        chosen[ways[index][0].member].append(index)
    if not (width := min(max(map(len, chosen)), _MOST_WAYS)):
        return None
    table = torch.tensor([(own + [-1] * width)[:width] for own in chosen], device=device)
    return Inflations(
        shape=pad(torch.as_tensor(shape, device=device), (0, 0, 0, 1))[table],
        growth=levels.exp()[table],
        cost=cost[table],
        columns=columns[table],
        log_factor=log_factor[table],
    )


def _ways(sample: SteepSample) -> Iterator[tuple[float, NDArray[np.intp], Floats]]:
    """Yield each sign that a sample can grow with, and the columns and factors that do it."""
    factors = np.stack(list(sample.factors.values()))
    logs = np.log(np.abs(factors).clip(LEAST_FACTOR))
    gain = logs - ALPHAS**2 / 2
    strongest = np.argsort(-gain.max(1), kind="stable")[:_MOST_PARAMETERS]
    columns, table = np.full(_MOST_PARAMETERS, -1), np.zeros((_MOST_PARAMETERS, len(ALPHAS)))
    columns[: len(strongest)] = np.array(list(sample.factors))[strongest]
    factors, logs = factors[strongest], logs[strongest]
    table[: len(strongest)] = np.where(factors > 0, logs, _FORBIDDEN)
    yield 1.0, columns, table
    if (factors < 0).any():
        # The factor whose dip is the deepest for its pull changes the sign.
        dip = int(np.where(factors < 0, logs - 10 * ALPHAS**2, -math.inf).max(1).argmax())
        table = table.copy()
        table[dip] = np.where(factors[dip] < 0, logs[dip], _FORBIDDEN)
        yield -1.0, columns, table


def _cheapest(log_factor: Tensor, now: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cheapest points at each of `_PRICES`, (way, price, parameter), and ln(growth).

    With a price on ln(growth) as the Lagrange multiplier, each parameter is chosen alone.
    """
    alphas = now.new_tensor(ALPHAS)
    pull = (alphas - now.unsqueeze(2)).square() / 2
    choice = torch.stack([(price * log_factor - pull).argmax(2) for price in _PRICES.tolist()], 2)
    return alphas[choice].mT, log_factor.gather(2, choice).sum(1)


def _along(path: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
    """Interpolate a path, (way, step, any), to where an ascending quantity has some values."""
    after = torch.searchsorted(known.contiguous(), wanted).clamp(1, known.shape[1] - 1)
    low, high = known.gather(1, after - 1), known.gather(1, after)
    share = ((wanted - low) / (high - low)).nan_to_num(0).clamp(0, 1).unsqueeze(2)
    start, end = (path.take_along_dim(step.unsqueeze(2), 1) for step in (after - 1, after))
    # A parameter that changes sides has nothing to offer in between.
    return torch.lerp(start.where(start * end >= 0, -start), end, share)
