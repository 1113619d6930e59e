"""Where profile likelihoods have risen by a given amount on either side of the best fit."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.inference.best_fit import BestFit
from histforge.inference.crossings import Crossings, Plan
from histforge.inference.fitter import Fits
from histforge.solver import Minimum
from histforge.solver.roots import End

# On a level profile, 2ΔNLL and its slope are only rounding, and their ratio means nothing.
_ROUNDING = 1e-10


class Ends(NamedTuple):
    """The lower and upper end of each interval, shape (interval, 2).

    Attributes:
        value: Where the search stopped: at the crossing, a bound, the last possible yields or ±∞.
        reached: Whether that is a crossing.
    """

    value: Tensor
    reached: Tensor


def interval_ends(best: BestFit, columns: Tensor, z: float, frozen: Tensor | None = None) -> Ends:
    """Return the nearest values of some parameters at which 2ΔNLL = z².

    Args:
        frozen: For each interval, the parameters that stay at their best fit.
    """
    search = _EndSearch(best, columns, z, frozen)
    value, end = search.find()
    for column in search.column[end == End.FAILED].tolist():
        raise FitError(
            f"The search for the interval of {best.model.names[column]!r} did not converge. Look "
            "for parameters that the data cannot determine, and fix or bound them."
        )
    return Ends(value.view(-1, 2), (end <= End.JUMPED).view(-1, 2))


class _EndSearch(Crossings):
    """Two searches per interval, each with one fit."""

    def __init__(self, best: BestFit, columns: Tensor, z: float, frozen: Tensor | None) -> None:
        self.best, self.frozen = best, frozen
        sign = best.model.tensor([-1.0, 1.0]).repeat(len(columns))
        order = torch.arange(len(sign), device=sign.device)
        target = torch.full_like(sign, z)
        super().__init__(best, columns.repeat_interleave(2), sign, target, order, order)

    def plan(self) -> Plan:
        best, column, square = self.best, self.column, self.target.square()
        held = own = torch.nn.functional.one_hot(column, len(best.point)).bool()
        if self.frozen is None:
            response = best.covariance.matrix[column]
        else:
            held = own | self.frozen.repeat_interleave(2, 0)
            pairs = zip(self.frozen, column[::2], strict=True)
            rows = [best.covariance_given(row).matrix[index] for row, index in pairs]
            response = torch.stack(rows).repeat_interleave(2, 0)
        alone = best.hessian.diagonal()[column].abs()
        curvature = (1 / response[own]).nan_to_num(0, 0, 0).clamp(min=1e-4 * alone)
        slope = (self.sign * best.free.gradient[0, column]).clamp(min=0)
        first = square / (slope + (slope * slope + curvature * square).sqrt())
        first = first.where((first > 0) & (first < 1e18), 1.0)
        origin = best.point[column]
        move = (origin + self.sign * first).clamp(best.low[column], best.high[column]) - origin
        path = (response / response[own].unsqueeze(1)).nan_to_num(0, 0, 0)
        start = (best.point + path * move.unsqueeze(1)).clamp(best.low, best.high)
        return Plan(best.held(held, best.point.where(held, start)), origin, first)

    def significance(
        self, searches: Tensor, fits: Fits, minimum: Minimum, rise: Tensor
    ) -> tuple[Tensor, Tensor]:
        q = self.best.rise(fits, minimum).clamp(min=1e-18)
        return q.log() / 2, (rise / q).where(q > _ROUNDING, 0.0)
