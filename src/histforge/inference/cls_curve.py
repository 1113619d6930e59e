"""CLs and its expected band as a function of the POI."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from histforge.inference.arguments import (
    SIGMA_QUANTILES,
    Calctype,
    Expectation,
    UpperStatistic,
    check_choice,
    check_model,
    check_strength,
    checked_quantiles,
)
from histforge.inference.asymptotics import log_band, log_tails
from histforge.inference.conventional import Method, calculate, chosen_method, only
from histforge.inference.formulae import computed_limit
from histforge.inference.grids import Array, check_points, checked_axis, neighbours
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.results import PoiResult, UpperLimit
from histforge.inference.statistics import check_within_bounds, one_sided
from histforge.inference.toys.ensemble import ToyRunner
from histforge.inference.toys.limits import toy_limit
from histforge.inference.toys.p_values import toy_cls
from histforge.model import Model
from histforge.result import SIGMA_LABELS, Table
from histforge.solver import Minimum


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CLsCurve(PoiResult):
    """CLs at ascending values of the POI. A point whose fit failed is NaN.

    Attributes:
        expected: Shape (value, 5), at −2, −1, 0, +1 and +2σ.
        limit: The exact crossings, which do not depend on the grid.
    """

    mu: Array
    observed: Array
    expected: Array
    clsb: Array
    clb: Array
    limit: UpperLimit

    _BAND = ("expected",)

    def _numbers(self) -> Sequence[float]:
        values = np.log(np.column_stack([self.observed, self.expected]).clip(1e-300))
        return [*values.ravel().tolist(), *self.limit._numbers()]

    def _keys(self) -> dict[str, Any]:
        curves = {"mu": self.mu, "CLs_obs": self.observed, "CLs_exp": self.expected}
        return self.limit._keys() | curves | {"CLsb": self.clsb, "CLb": self.clb}

    def _table(self) -> Table:
        rows = np.column_stack([self.mu, self.observed, self.expected]).tolist()
        return Table(f"CLs: {self._text()}", (self.poi, "observed", *SIGMA_LABELS), rows)

    def __repr__(self) -> str:
        return f"<CLsCurve of {len(self.mu)} points, {self._text()}>"

    def _text(self) -> str:
        return f"{self.poi} < {self.limit.observed:.4g} at {100 * self.limit.cl:g}% CL"


def cls_curve(
    model: Model,
    values: ArrayLike | None = None,
    *,
    points: int = 41,
    cl: float = 0.95,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    calctype: Calctype = "auto",
    conventional: bool = False,
    toys: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> CLsCurve:
    """Return CLs and its band on a grid of the POI, with the limits.

    Args:
        values: The grid. By default `points` values run from 0 to just past the largest limit.
            The other arguments are those of `upper_limit`.
    """
    check_model(model)
    check_points(points)
    checked_quantiles(cl, ())
    check_choice(statistic, UpperStatistic, "a statistic for upper limits")
    mu = None if values is None else checked_axis(values, model.poi or "")
    for end in () if mu is None else mu[[0, -1]].tolist():
        check_strength(end)
        check_within_bounds(model, end)
    method, toys = chosen_method(statistic, expected, global_search, calctype, conventional, toys)
    limit = computed_limit(model, cl, method)
    if mu is None:
        reach = 1.15 * max(filter(math.isfinite, (limit.observed, *limit.expected)), default=10.0)
        mu = np.linspace(0, min(reach, float(model.fit_bounds()[1][0, model.poi_index])), points)

    def readers(hypothesis: Hypothesis) -> list[Callable[[], Any]]:
        return [_Grid(hypothesis, mu, limit).curves]

    (curve,) = only(calculate(model, None, method, readers))
    if toys is not None:
        runner = ToyRunner(seed, global_search, workers, executor, scheduler)
        return _from_toys(model, curve.conventional or curve, toys, runner, method)
    failed = int(np.isnan(curve.observed + curve.expected[:, 2]).sum())
    notes = (f"A fit FAILED at {failed} points, which have no value.",) if failed else ()
    return replace(curve, notes=tuple(dict.fromkeys(limit.notes + curve.notes + notes)))


def _from_toys(
    model: Model, conventional: CLsCurve, toys: int, runner: ToyRunner, method: Method
) -> CLsCurve:
    """Return a curve from toys, on the grid of the conventional one."""
    statistic: Any = method.statistic
    cl, grid = conventional.limit.cl, conventional.mu
    limit = toy_limit(model, cl, SIGMA_QUANTILES, toys, runner, statistic, method, None, None)
    tests = [toy_cls(model, mu, toys, runner, statistic, method.expected) for mu in grid.tolist()]
    names = ("observed", "expected", "clsb", "clb")
    curve: Any = {name: np.array([getattr(test, name) for test in tests]) for name in names}
    notes = tuple(dict.fromkeys(note for each in (limit, *tests) for note in each.notes))
    remarks: Any = {name: getattr(limit, name) for name in ("poi", "second_minimum", "at_bound")}
    found = CLsCurve(mu=grid, limit=limit, calctype="toybased", notes=notes, **curve, **remarks)
    return found.beside(conventional)


class _Grid:
    """The fits at every value of the POI: to the data, then to the Asimov data."""

    def __init__(self, hypothesis: Hypothesis, mu: Array, limit: UpperLimit) -> None:
        self.hypothesis, self.mu, self.limit = hypothesis, mu, limit
        self.grid = hypothesis.fitter.model.tensor(mu)
        self.places = torch.arange(2 * len(mu), device=self.grid.device).view(2, -1)
        self._minimum: Minimum | None = None
        self._data = hypothesis.asimov_data.clone()

    def curves(self) -> list[CLsCurve]:
        """Return the curve that the hypothesis gives as it is now."""
        hypothesis, profile, grid = self.hypothesis, self.hypothesis.profile, self.grid
        fits = profile.fits.rows(self.places.flatten() // len(grid))
        fits = fits.fixing(hypothesis.column, grid.repeat(2))
        known = self._minimum if torch.equal(self._data, hypothesis.asimov_data) else None
        # A cold start at a large μ can miss the basin that following μ upwards leads to.
        pairs = torch.cat([neighbours(line) for line in self.places], 1)
        self._minimum = minimum = profile.lowest(fits, known, pairs)
        best, statistic = profile.free.point[fits.row, hypothesis.column], hypothesis.statistic
        q = one_sided(profile.rise(fits, minimum), best, grid.repeat(2), statistic)
        q, q_asimov = q.view(2, -1)
        # At μ = 0 both hypotheses are the same, and rounding must not tell them apart.
        q_asimov = q_asimov.masked_fill(grid == 0, 0.0)
        q = q.masked_fill((grid == 0) & (statistic == "qtilde"), 0.0)
        log_cls, log_clb = log_tails(q, q_asimov, statistic)
        band = log_band(q_asimov)
        if counting := hypothesis.counting:
            rows = (q + q_asimov).isfinite().nonzero()[:, 0]
            members, rise = torch.zeros_like(rows), profile.rise(fits, minimum)[rows]
            log_cls[rows], log_clb[rows] = counting.log_cls(members, minimum.point[rows], rise)
            band[rows] = counting.log_band(members, minimum.point[len(grid) + rows])
        observed, expected, clsb, clb = (
            x.exp().cpu().numpy() for x in (log_cls, band, log_cls + log_clb, log_clb)
        )
        limit = (hypothesis.is_conventional and self.limit.conventional) or self.limit
        curve: Any = {"observed": observed, "expected": expected, "clsb": clsb, "clb": clb}
        return [CLsCurve(mu=self.mu, limit=limit, **curve, **hypothesis.remarks(0))]
