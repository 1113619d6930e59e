"""CLs and its expected band as a function of the POI."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from histforge.inference.asymptotics import UpperStatistic, log_band, log_tails
from histforge.inference.best_fit import share_basins
from histforge.inference.fitter import Fitter, join, twice_difference
from histforge.inference.grids import Array, check_points, checked_axis, neighbours
from histforge.inference.hypothesis import (
    Expectation,
    Hypothesis,
    blinded,
    check_strength,
    one_sided,
    out_of_order,
)
from histforge.inference.limits import UpperLimit, asymptotic_limit
from histforge.model import Model
from histforge.result import SIGMA_LABELS, Result, Table, plain, second_minimum_note


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class CLsCurve(Result):
    """Asymptotic CLs at ascending values of the POI. A point whose fit failed is NaN.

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
    notes: tuple[str, ...] = ()

    @property
    def poi(self) -> str:
        """The parameter of interest."""
        return self.limit.poi

    def to_dict(self) -> dict[str, Any]:
        curves = {"mu": self.mu, "CLs_obs": self.observed, "CLs_exp": self.expected}
        rest = {"CLsb": self.clsb, "CLb": self.clb, "notes": self.notes}
        return self.limit.to_dict() | plain(curves | rest)

    def table(self) -> Table:
        rows = np.column_stack([self.mu, self.observed, self.expected]).tolist()
        notes = second_minimum_note(self.limit.second_minimum) + self.notes
        return Table(f"CLs: {self._text()}", (self.poi, "observed", *SIGMA_LABELS), rows, notes)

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
) -> CLsCurve:
    """Return CLs and its band on a grid of the POI, with the limits.

    Args:
        values: The grid. By default `points` values run from 0 to just past the largest limit.
            The other arguments are those of `upper_limit`.
    """
    check_points(points)
    mu = None if values is None else checked_axis(values, model.poi or "")
    check_strength(0.0 if mu is None else mu[0])
    limit = asymptotic_limit(
        model, cl, statistic=statistic, expected=expected, global_search=global_search
    )
    if mu is None:
        finite = filter(math.isfinite, (limit.observed, *limit.expected))
        mu = np.linspace(0, 1.15 * max(finite, default=10.0), points)
    curve = _curve(model, mu, limit, statistic, global_search)
    if expected == "prefit":
        blind = blinded(model)
        curve = replace(curve, expected=_curve(blind, mu, limit, statistic, global_search).expected)
    failed = int(np.isnan(curve.observed + curve.expected[:, 2]).sum())
    notes = (f"A fit FAILED at {failed} points, which have no value.",) if failed else ()
    return replace(curve, notes=limit.notes + notes)


def _curve(
    model: Model, mu: Array, limit: UpperLimit, statistic: UpperStatistic, global_search: bool
) -> CLsCurve:
    with model.running():
        hypothesis = Hypothesis(Fitter(model, global_search), None, statistic)
        hypothesis.fitter.raise_failure()
        grid = model.tensor(mu)
        on_data, on_asimov = _conditional_minima(hypothesis, grid)
        q = twice_difference(on_data, hypothesis.free.value)
        q = one_sided(q, hypothesis.best, grid, statistic)
        q_asimov = twice_difference(on_asimov, hypothesis.asimov.value)
        q_asimov = one_sided(q_asimov, hypothesis.asimov.best, grid, statistic)
        # At μ = 0 both hypotheses are the same, and rounding must not tell them apart.
        q_asimov = q_asimov.masked_fill(grid == 0, 0.0)
        q = q.masked_fill((grid == 0) & (statistic == "qtilde"), 0.0)
        log_cls, log_clb = log_tails(q, q_asimov, statistic)
        band = log_band(q_asimov)
        observed, expected, clsb, clb = (
            x.exp().cpu().numpy() for x in (log_cls, band, log_cls + log_clb, log_clb)
        )
    return CLsCurve(mu=mu, observed=observed, expected=expected, clsb=clsb, clb=clb, limit=limit)


def _conditional_minima(hypothesis: Hypothesis, grid: Tensor) -> Tensor:
    """Return the minima on the data and on the Asimov data, shape (2, value)."""
    fitter, rows = hypothesis.fitter, torch.arange(2 * len(grid), device=grid.device).view(2, -1)
    both = join(fitter.fits(start=hypothesis.background.point), hypothesis.asimov.fits)
    fits = both.rows(rows.flatten() // len(grid)).fixing(hypothesis.column, grid.repeat(2))
    minimum = fitter.run(fits)
    # A cold start at a large μ can miss the basin that following μ upwards leads to.
    share_basins(fitter, fits, minimum, torch.cat([neighbours(line) for line in rows], 1))
    on_data = minimum[: len(grid)]
    lowest = on_data.value.nan_to_num(math.inf, math.inf).argmin(0, keepdim=True)
    if out_of_order(on_data.value[lowest], hypothesis.free.value).any():
        hypothesis.refit_free(rows[0, :1], on_data.point[lowest])
    return minimum.value.view(2, -1)
