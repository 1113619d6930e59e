"""Signal injection: the bias of the fitted POI, and the coverage of its profile interval."""

from __future__ import annotations

import math
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError
from histforge.inference.arguments import Expectation, check_choice, check_model, check_strength
from histforge.inference.best_fit import Bounds
from histforge.inference.fitter import Fitter
from histforge.inference.grids import Array, checked_axis
from histforge.inference.intervals import ONE_SIGMA, significance_of
from histforge.inference.statistics import free_fits
from histforge.inference.toys.ensemble import Ensemble, ToyRunner, check_count
from histforge.inference.toys.ratios import BEST, VALUE, ProfileRatio
from histforge.inference.toys.tails import ToyCounts
from histforge.model import Model
from histforge.result import Result, Table, bound_note, plain, second_minimum_note


class Injected(NamedTuple):
    """What the toys at one signal strength give. Errors are Monte Carlo standard errors.

    Attributes:
        bias: The mean of the fitted POI, less `mu`.
        spread: The standard deviation of the fitted POI.
        pull_mean: Of the signed root of −2 ln λ(`mu`), ideally 0; `pull_width` is ideally 1.
        coverage: The share of toys whose profile interval holds `mu`.
    """

    mu: float
    bias: float
    bias_error: float
    median: float
    spread: float
    pull_mean: float
    pull_mean_error: float
    pull_width: float
    coverage: float
    coverage_error: float


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Injection(Result):
    """Fits to toys with known signals.

    Attributes:
        fitted: The POI in each toy, shape (point, toy), as are the `pulls`. NaN for a failure.
    """

    poi: str
    cl: float
    points: tuple[Injected, ...]
    fitted: Array
    pulls: Array
    toys: int
    seed: int
    counts: ToyCounts
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        names = ("poi", "cl", "seed", "second_minimum", "notes")
        points = [point._asdict() for point in self.points]
        return plain(
            {name: getattr(self, name) for name in names}
            | {"points": points, "ntoys": self.toys, "toys": self.counts._asdict()}
        )

    def table(self) -> Table:
        rows = [
            (
                x.mu,
                f"{x.bias:.3g} ± {x.bias_error:.2g}",
                f"{x.spread:.3g}",
                f"{x.pull_mean:.3f} ± {x.pull_mean_error:.3f}",
                f"{x.pull_width:.3f}",
                f"{x.coverage:.3f} ± {x.coverage_error:.3f}",
            )
            for x in self.points
        ]
        coverage = f"coverage of {100 * self.cl:.4g}%"
        header = (self.poi, "bias", "spread", "mean pull", "pull width", coverage)
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"Signal injection, from {self.toys} toys each", header, rows, notes)

    def __repr__(self) -> str:
        x = max(self.points, key=lambda point: abs(point.bias))
        text = f"{x.bias:.3g} ± {x.bias_error:.2g} at {self.poi} = {x.mu:g}"
        return f"<Injection: largest bias {text}, with coverage {x.coverage:.3f}>"


def injection_test(
    model: Model,
    mu: float | Sequence[float] = (0.0, 1.0, 2.0),
    cl: float = ONE_SIGMA,
    *,
    toys: int = 1000,
    seed: int = 0,
    truth: Model | None = None,
    expected: Expectation = "postfit",
    bounds: Bounds | None = None,
    global_search: bool = True,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> Injection:
    """Fit toys that hold a known signal, and return the bias, the pulls and the coverage.

    Args:
        mu: The injected signal strengths. The result has them in ascending order.
        cl: Of the profile intervals whose coverage is measured.
        truth: A model with the same bins and constraints to draw from, in place of the fitted one.
        expected: Whether the toys' nuisance parameters are fitted to the data, or nominal.
        bounds: Physical bounds by name. Unless it is named here, the fitted POI may fall below 0,
            where a bound would be a bias in itself.
        workers: As in `cls`, with `executor` and `scheduler`.
    """
    z, strengths = significance_of(cl), checked_axis(mu, "the injected signal").tolist()
    check_choice(expected, Expectation, "a kind of expectation")
    check_count(toys)
    if toys < 2:
        raise InputError.of("one toy has no spread", "Give 2 or more")
    runner = ToyRunner(seed, global_search, workers, executor, scheduler)
    truth = model if truth is None else truth
    check_model(model)
    check_model(truth)
    _check_layout(model, truth)
    column = model.poi_index
    fitted = model.with_parameters({model.names[column]: None}, bounds)
    with model.running():
        fits = free_fits(fitted, Fitter(fitted).fits(), "q")
        for each in strengths:
            check_strength(each, float(fits.low[0, column]))
            if each > fits.high[0, column]:
                raise InputError.of(f"{each:g} is above the POI's bound", "Inject less")
        starts, fitter = _points(fitted, strengths, expected, global_search)
        rivals = fitter.second_minimum()
        points = starts if truth is model else _points(truth, strengths, expected, global_search)[0]
        ensembles = [
            Ensemble(
                point,
                toys,
                ProfileRatio(
                    start=start,
                    basins=starts if rivals else None,
                    columns=torch.tensor([column], device=model.device),
                    values=start[column : column + 1],
                    low=fits.low[0],
                    high=fits.high[0],
                ),
                stream,
                sampler=truth.sample,
            )
            for stream, (point, start) in enumerate(zip(points, starts, strict=True))
        ]
    rows = np.stack(runner.run(fitted, ensembles))
    counts = ToyCounts.sum(map(ToyCounts.of, rows))
    best = np.where(np.isnan(rows[..., VALUE]), np.nan, rows[..., BEST])
    pulls = np.copysign(np.sqrt(rows[..., VALUE]), best - np.array(strengths)[:, None])
    return Injection(
        poi=model.names[column],
        cl=cl,
        points=tuple(_summary(*each, z) for each in zip(strengths, best, pulls, strict=True)),
        fitted=best,
        pulls=pulls,
        toys=int(toys),
        seed=int(seed),
        counts=counts,
        second_minimum=rivals,
        notes=bound_note(fitter.at_bound())
        + counts.notes("They count as not covering, and are left out of the rest"),
    )


def _check_layout(model: Model, truth: Model) -> None:
    def layout(each: Model) -> tuple[Any, ...]:
        return each.bin_labels(), list(each.priors()), each.observed.shape, each.device

    if layout(model) != layout(truth):
        raise InputError.of(
            "the model to draw from has other data than the fitted one",
            "Give both the same channels, bins and constrained parameters, on one device",
        )


def _points(
    model: Model, strengths: list[float], expected: Expectation, global_search: bool
) -> tuple[Tensor, Fitter]:
    """Return the parameters at each strength, and the fitter that knows how they were found."""
    fitter = Fitter(model, global_search)
    fits = fitter.fits(start=model.init.expand(len(strengths), -1))
    fits = fits.fixing(model.poi_index, model.tensor(strengths))
    points = torch.cat([model.prefit_point(mu) for mu in strengths])
    if expected == "postfit":
        minimum = fitter.run(fits)
        fitter.require(fits, minimum, "the fit at an injected signal", ~minimum.value.isnan())
        fitter.raise_failure()
        fitter.note_bounds(fits, minimum)
        points = minimum.point
    possible = model.half_deviance(points, model.expected_data(points)).isfinite()
    for mu, fine in zip(strengths, possible.tolist(), strict=True):
        if not fine:
            raise InputError.of(f"a signal of {mu:g} makes a yield negative", "Inject another")
    return points, fitter


def _summary(mu: float, best: Array, pulls: Array, z: float) -> Injected:
    coverage = float((np.abs(pulls) <= z).mean())
    coverage_error = math.sqrt(coverage * (1 - coverage) / len(pulls))
    best, pulls = best[~np.isnan(best)], pulls[np.isfinite(pulls)]
    spread, width = float(best.std(ddof=1)), float(pulls.std(ddof=1))
    return Injected(
        mu=mu,
        bias=float(best.mean()) - mu,
        bias_error=spread / math.sqrt(len(best)),
        median=float(np.median(best)),
        spread=spread,
        pull_mean=float(pulls.mean()),
        pull_mean_error=width / math.sqrt(len(pulls)),
        pull_width=width,
        coverage=coverage,
        coverage_error=coverage_error,
    )
