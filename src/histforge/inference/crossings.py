"""Where a significance reaches its target along a profile: the root search of limits and intervals.

Each search follows one held parameter outwards with warm starts. The envelope theorem makes the
slope of the profile free. The global search runs where a root search ends, and may send it on.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import NamedTuple

import torch
from torch import Tensor

from histforge.inference.fitter import Fits
from histforge.inference.profile import Profile
from histforge.solver import Minimum
from histforge.solver.roots import End, RootSearch
from histforge.solver.slices import RUNGS, slice_values

# A profile lies below its slice, so it cannot cross while that is below this share of the target.
_SAFE_SHARE = 0.7
# Along a curved parameter, steps stay small for at least this multiple of the first distance.
_WAVY = 30.0
# A search that the global search has sent on this often asks it at every step.
_MOST_SURPRISES = 3


class Plan(NamedTuple):
    """Where the searches start.

    Attributes:
        fits: One for each search, then any further ones. The searched parameter is held later.
        origin: By search, the value from which distances count.
        first: By search, the distance at which a parabola would cross.
    """

    fits: Fits
    origin: Tensor
    first: Tensor


class Crossings(ABC):
    """A batch of searches. It starts over wherever the profile changes under it.

    Args:
        column: By search, the parameter that it moves; `sign` is its direction.
        target: By search, the significance to reach.
        owner: By fit, its search.
        guide: By search, the fit whose profile decides most.

    Attributes:
        minimum: By fit, the last one found.
    """

    fits: Fits
    origin: Tensor
    minimum: Minimum

    def __init__(
        self,
        profile: Profile,
        column: Tensor,
        sign: Tensor,
        target: Tensor,
        owner: Tensor,
        guide: Tensor,
    ) -> None:
        self.profile, self.fitter = profile, profile.fitter
        self.column, self.sign, self.target = column, sign, target
        self.owner, self.guide = owner, guide
        self.roots = RootSearch(len(column), column.device)
        self._surprises = torch.zeros_like(column)
        self._checked = torch.zeros_like(column, dtype=torch.bool)
        self._changes, self._stamp = -1, torch.full_like(owner, -1)

    @abstractmethod
    def plan(self) -> Plan:
        """Return the starts of all searches, given the free fits as they are now."""

    @abstractmethod
    def significance(
        self, searches: Tensor, fits: Fits, minimum: Minimum, rise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return ln z of some searches, and its derivative by ln(distance).

        Args:
            fits: Those of the searches, in the order of the plan.
            rise: By fit, the derivative of its minimum by ln(distance).
        """

    def find(self, wanted: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the value at which each search ended, and how: an `End`.

        Call it again after the global search has been turned on, and it goes on from there.
        """
        wanted = torch.ones_like(self._checked) if wanted is None else wanted
        while True:
            self._catch_up()
            if len(active := (wanted & (self.roots.end == End.RUNNING)).nonzero()[:, 0]):
                self._step(active)
            elif not (self.fitter.searches and self._check(wanted)):
                break
        if not self.fitter.searches:  # Otherwise the check has noted the bounds.
            rows, fits = self._fits_at(((self.roots.end <= End.JUMPED) & wanted).nonzero()[:, 0])
            self.fitter.note_bounds(fits, self.minimum[rows])
        value = torch.addcmul(self.origin, self.sign, self.roots.root)
        return value.where(self.roots.end != End.BOUND, self._bound), self.roots.end

    def _catch_up(self) -> None:
        """Begin the searches that have not begun, or whose profiles have changed since."""
        if self._changes == self.profile.changes:
            return
        fits, origin, first = self.plan()
        stamp = self.profile.stamp[fits.row]
        searches = self.owner[stamp != self._stamp].unique()
        rows = self._rows_of(searches)
        below = self.profile.free.point[fits.row]
        if self._changes < 0:
            self.fits, self.origin, self._below = fits, origin.clone(), below
            self.minimum = self.fitter.blank(fits)
        else:
            for own, new in zip(self.fits, fits, strict=True):
                own[rows] = new[rows]
            self.origin[searches], self._below[rows] = origin[searches], below[rows]
        self._changes, self._stamp = self.profile.changes, stamp
        low, high = (end[fits.row[self.guide], self.column] for end in self.profile.fits[3:5])
        self._bound = low.where(self.sign < 0, high)
        room = (self.sign * (self._bound - self.origin))[searches].clamp(min=0)
        self.roots.begin(searches, *self._reach(searches, first[searches], room))
        self._checked[searches] = False

    def _reach(self, searches: Tensor, first: Tensor, room: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of `RootSearch.begin`. Along a curved parameter, ask a slice."""
        wavy_until, scales = torch.zeros_like(first), self.fitter.curved
        if not scales:
            return first, room, wavy_until
        scale = first.new_tensor([scales.get(x, 0.0) for x in self.column[searches].tolist()])
        places = ((scale > 0) & (room > 0)).nonzero()[:, 0]
        own, free = searches[places], self.profile.free[self.fits.row[self.guide[searches[places]]]]
        distance = (scale[places, None] * first.new_tensor(RUNGS)).minimum(room[places, None])
        values = torch.addcmul(self.origin[own, None], self.sign[own, None], distance)
        problem = self.fitter.problem(self.fits)
        heights = slice_values(problem, self.guide[own], free.point, self.column[own], values)
        high = 2 * (heights - free.value[:, None]) > (_SAFE_SHARE * self.target[own, None]) ** 2
        safe = distance.gather(1, (high.int().argmax(1, keepdim=True) - 1).clamp(min=0))[:, 0]
        first[places] = safe.where(high.any(1), scale[places])
        last_fall = (distance[:, 1:] * (heights.diff() < 0)).amax(1)
        wavy_until[places] = (2 * last_fall).maximum(_WAVY * first[places])
        return first, room, wavy_until

    def _rows_of(self, searches: Tensor) -> Tensor:
        chosen = torch.zeros_like(self._checked).index_fill_(0, searches, True)
        return chosen[self.owner].nonzero()[:, 0]

    def _fits_at(self, searches: Tensor) -> tuple[Tensor, Fits]:
        """Return the rows that some searches own, and their fits at the current positions."""
        rows = self._rows_of(searches)
        owner, fits = self.owner[rows], self.fits.rows(rows)
        value = torch.addcmul(self.origin, self.sign, self.roots.position.exp())
        value = value.where(self.sign * (self._bound - value) > 0, self._bound)
        for bound in (fits.low, fits.high):
            bound.scatter_(1, self.column[owner, None], value[owner, None])
        return rows, fits

    def _step(self, searches: Tensor) -> None:
        rows, fits = self._fits_at(searches)
        owner, minimum = self.owner[rows], self.profile.nearest(fits)
        if self.fitter.searches:
            thorough = (self._surprises[owner] >= _MOST_SURPRISES).nonzero()[:, 0]
            if len(thorough):
                minimum[thorough] = self.profile.lowest(fits.rows(thorough), minimum[thorough])
        self.minimum[rows] = minimum
        slope = minimum.gradient.gather(1, self.column[owner, None])[:, 0]
        rise = slope * (self.sign * self.roots.position.exp())[owner]
        log_z, slope = self.significance(searches, fits, minimum, rise)
        gap = self.target[searches].log() - log_z
        self.roots.advance(searches, gap, slope)

        # A fit far past the crossing may lie in another basin, so the next starts from below.
        gap = torch.zeros_like(self.target).index_copy_(0, searches, gap)[owner, None]
        below = self._below[rows] = minimum.point.where(gap > 0, self._below[rows])
        self.fits.start[rows] = minimum.point.where(gap > -0.5, below)

    def _check(self, wanted: Tensor) -> bool:
        """Search globally where searches have crossed, and return whether there were any."""
        searches = (wanted & ~self._checked & (self.roots.end <= End.JUMPED)).nonzero()[:, 0]
        if not len(searches):
            return False
        self._checked[searches] = True
        # The fit past a jump may only have lost its way, so it is repeated from below.
        if len(jumped := self.roots.past_jump(searches)):
            jumped = self._rows_of(jumped)
            self.fits.start[jumped] = self._below[jumped]
        rows, fits = self._fits_at(searches)
        minimum = self.minimum[rows]
        before = minimum.value.clone()
        if len(again := torch.isin(rows, jumped).nonzero()[:, 0]):
            minimum[again] = self.profile.nearest(fits.rows(again))
            before[again] = math.nan
        minimum = self.profile.lowest(fits, minimum)
        # A test at this value would start cold, and must not come out lower.
        doubtful = self.profile.basins.has_any(fits.row).nonzero()[:, 0]
        self.fitter.restart(fits, minimum, doubtful, self.fitter.model.init[fits.members[doubtful]])
        self.minimum[rows] = minimum
        self.fits.start[rows] = minimum.point.where(minimum.value.isfinite()[:, None], fits.start)
        change = minimum.value - before
        if not len(again) and not (change.abs() > 1e-6).any():
            return True
        lower, higher = (self.owner[rows[mask]] for mask in (change < -1e-6, change > 1e-6))
        if len(again):
            log_z, _ = self.significance(searches, fits, minimum, torch.zeros_like(before))
            short = (log_z < self.target[searches].log()) & (self.roots.end[searches] == End.JUMPED)
            lower = torch.cat([lower, searches[short]])
        self.roots.reopen(lower, downwards=False)
        self.roots.reopen(higher, downwards=True)
        surprised = torch.cat([lower, higher]).unique()
        self._surprises[surprised] += 1
        self._checked[surprised] = self._surprises[surprised] >= _MOST_SURPRISES
        return True
