"""Where profile likelihoods have risen by a given amount: one root search for all of them.

Each search walks away from the best fit. The significance z = √(2ΔNLL) is nearly linear in the
distance, and the envelope theorem gives its slope, so Newton's method needs two or three fits.
The global search runs where a root search ends, and may send it on.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.inference.best_fit import BestFit
from histforge.inference.fitter import Fits, twice_difference
from histforge.solver import Minimum

MAX_STEPS = 150
# The error after a Newton step, relative to the distance, is about the square of the step.
_LAST_STEP = 5e-4
_NARROW = 1e-7
# How far past the first guess the profile must still be level for an end not to exist.
_FAR = 1e4
# An end that is this close to the first guess, relatively, leaves no room for a second dip.
_PARABOLIC = 0.15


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
    search = _Search(best, columns, z, frozen)
    pending = (search.room > 0).nonzero()[:, 0]
    steps = 0
    while len(pending):
        active = pending
        while len(active):
            if (steps := steps + 1) > MAX_STEPS:
                raise search.failure(active)
            active = active[~search.advance(active, best.run(search.fits(active), search=False))]
        pending = search.overturned(pending)
    value = best.point[search.column] + search.sign * search.found
    value = value.where(search.found < search.room, search.bound)
    return Ends(value.view(-1, 2), search.reached.view(-1, 2))


class _Search:
    """Two searches per interval. Positions are distances from the best fit."""

    def __init__(self, best: BestFit, columns: Tensor, z: float, frozen: Tensor | None) -> None:
        self.best, self.z = best, z
        self.column = column = columns.repeat_interleave(2)
        self.sign = best.model.tensor([-1.0, 1.0]).repeat(len(columns))
        self.bound = best.low[column].where(self.sign < 0, best.high[column])
        self.room = self.sign * (self.bound - best.point[column])
        own = torch.nn.functional.one_hot(column, len(best.point)).bool()
        if frozen is None:
            self.mask, response = own, best.covariance[columns]
        else:
            self.mask = own | frozen.repeat_interleave(2, 0)
            pairs = zip(frozen, columns, strict=True)
            response = torch.stack([best.covariance_given(row)[index] for row, index in pairs])
        response = response.repeat_interleave(2, 0)
        self.first = self._first_guess(response[own])
        self.position = self.first.minimum(self.room)
        path = (response / response[own].unsqueeze(1)).nan_to_num(0, 0, 0)
        self.start = best.point + path * (self.sign * self.position).unsqueeze(1)
        # The fits at `low`, from which a search that has overshot can start again.
        self.below = best.point.repeat(len(column), 1)
        self.low, self.high = torch.zeros_like(self.room), torch.full_like(self.room, math.inf)
        self.z_high = self.high.clone()
        self.found = torch.zeros_like(self.room)
        self.last = best.minimum[torch.zeros_like(column)]
        self.reached = torch.zeros_like(self.room, dtype=torch.bool)

    def _first_guess(self, variance: Tensor) -> Tensor:
        best, square = self.best, self.z**2
        alone = best.hessian.diagonal()[self.column].abs()
        curvature = (1 / variance).nan_to_num(0, 0, 0).clamp(min=1e-4 * alone)
        slope = (self.sign * best.minimum.gradient[0, self.column]).clamp(min=0)
        guess = square / (slope + (slope * slope + curvature * square).sqrt())
        return guess.where((guess > 0) & (guess < 1e18), 1.0)

    def fits(self, rows: Tensor) -> Fits:
        """Return the fits of some searches at their positions."""
        best, column = self.best, self.column[rows].unsqueeze(1)
        value = best.point[column] + (self.sign * self.position)[rows].unsqueeze(1)
        start = best.point.where(self.mask[rows], self.start[rows]).scatter(1, column, value)
        return best.held(self.mask[rows], start.clamp(best.low, best.high))

    def advance(self, rows: Tensor, minimum: Minimum) -> Tensor:
        """Move some searches on, and return which have ended."""
        position, room, self.last[rows] = self.position[rows], self.room[rows], minimum
        z = twice_difference(minimum.value, self.best.value).sqrt()
        rise = minimum.gradient.gather(1, self.column[rows].unsqueeze(1))[:, 0] * self.sign[rows]
        slope, gap = rise / z.clamp(min=1e-9), self.z - z
        # A failed fit counts as too far, so the search backs off, but it cannot end one.
        short = gap > 0
        low = self.low[rows] = position.where(short, self.low[rows])
        high = self.high[rows] = self.high[rows].where(short, position)
        z_high = self.z_high[rows] = self.z_high[rows].where(short, z)
        self.below[rows] = minimum.point.where(short.unsqueeze(1), self.below[rows])
        self.start[rows] = minimum.point.where((z < 2 * self.z).unsqueeze(1), self.below[rows])

        newton = (gap / slope).where(slope > 0, gap.sign() * 3 * position).nan_to_num(-math.inf)
        proposal = (position + newton.minimum(3 * position)).minimum(room)
        close = (newton.abs() < _LAST_STEP * position) & (gap.abs() < 1e-2 * self.z)
        stopped = short & (position >= room)
        narrow = high - low < _NARROW * high.nan_to_num(0, 0).maximum(1e-3 * self.first[rows])
        travelled = position / self.first[rows]
        level = (slope * position < 0.003 * gap) | (z < 1e-3) | (travelled > 1e20)
        endless = short & high.isinf() & room.isinf() & (travelled > _FAR) & level
        if (failed := narrow & ~close & z_high.isnan()).any():
            raise self.failure(rows[failed])
        ended = close | stopped | narrow | endless
        # A best fit at the edge of what is possible should take few fits to recognise.
        middle = ((low + high) / 2).where((low > 0) | z.isfinite(), high / 100)
        inside = (proposal > low) & (proposal < high)
        self.position[rows] = position.where(ended, proposal.where(inside, middle))
        self.found[rows] = proposal.where(close, low).masked_fill(endless, math.inf)
        self.reached[rows] = ~stopped & (close | (narrow & z_high.isfinite()))
        return ended

    def overturned(self, rows: Tensor) -> Tensor:
        """Search globally where the searches found crossings, and return those that must go on."""
        rows, fitter = rows[self.reached[rows]], self.best.fitter
        if not len(rows) or not fitter.global_search:
            return rows[:0]
        # Where the profile jumped, the fit past the jump may only have lost its way.
        jumped = self.high[rows] - self.low[rows] < _NARROW * self.high[rows].nan_to_num(0, 0)
        self.position[rows] = self.high[rows].where(jumped, self.position[rows])
        fits = self.fits(rows)
        minimum = fitter.run(fits, search=False) if jumped.any() else self.last[rows]
        before = (self.best.value + self.z_high[rows].square() / 2).where(jumped, minimum.value)
        self.best.checked(fits, fitter.search(fits, minimum))
        # Off the parabola, a step may have passed over another minimum, downhill from the end.
        surprising = (self.found[rows] / self.first[rows] - 1).abs() > _PARABOLIC
        if (surprising := surprising & minimum.value.isfinite()).any():
            self.best.release(minimum.point[surprising])
        self.start[rows] = minimum.point
        rows = rows[minimum.value < before - 1e-7]
        self.high[rows] = math.inf
        return rows

    def failure(self, rows: Tensor) -> FitError:
        """Return the error for searches that cannot end."""
        name = self.best.model.names[int(self.column[rows[0]])]
        return FitError(
            f"The search for the interval of {name!r} did not converge. Look for parameters that "
            "the data cannot determine, and fix or bound them."
        )
