"""A batch of searches for the first distance at which a rising function reaches its target.

The functions are close to powers of the distance, so this is Newton's method on the logarithms of
both, safeguarded by bisection. The caller evaluates them, and may send a search on after it ends.
"""

from __future__ import annotations

import math
from enum import IntEnum

import torch
from torch import Tensor

# The error after a Newton step in ln(distance) is about the square of the step.
_LAST_STEP, _LAST_GAP = 5e-4, 1e-2
_NARROW = 1e-7
# How far past the first guess a function must still be level for it never to reach its target.
_FAR = math.log(1e6)
# How far below the first guess a distance counts as 0.
_NO_DISTANCE = math.log(1e12)
_SMALL_STRIDE = math.log(1.4)
_MOST_STEPS = 250


class End(IntEnum):
    """How a search ended."""

    RUNNING = 0
    CROSSED = 1
    JUMPED = 2  # Past the target at once.
    WALL = 3  # The function is infinite from there on.
    BOUND = 4
    LEVEL = 5
    FAILED = 6


class RootSearch:
    """The state of the searches. Positions are logarithms of distances.

    Attributes:
        position: Where to evaluate next, or where the last evaluation was once a search has ended.
        root: The distance at which each search ended; infinite for `End.LEVEL`.
    """

    def __init__(self, count: int, device: torch.device) -> None:
        table = torch.zeros(11, count, dtype=torch.float64, device=device)
        self.position, self.root, self._first, self._room, self._wavy_until = table[:5]
        self._low, self._high, self._gap_at_high = table[5:8]
        self._last, self._last_gap, self._last_rise = table[8:]
        self.end, self._steps = torch.zeros(2, count, dtype=torch.long, device=device)

    def begin(self, searches: Tensor, first: Tensor, room: Tensor, wavy_until: Tensor) -> None:
        """Start some searches afresh. The arguments are distances.

        Args:
            room: The furthest that each may go.
            wavy_until: Up to where the function may turn back, so that steps must be small.
        """
        self._room[searches], self._wavy_until[searches] = room.log(), wavy_until.log()
        self._first[searches] = self.position[searches] = first.minimum(room).log()
        self.reopen(searches, downwards=True)
        self.root[searches] = 0
        self.end[searches] = torch.where(room > 0, End.RUNNING, End.BOUND)

    def reopen(self, searches: Tensor, downwards: bool) -> None:
        """Send searches on from where they are, since their functions are not what they seemed."""
        self.end[searches], self._high[searches] = End.RUNNING, math.inf
        self._last[searches], self._last_rise[searches] = math.nan, math.inf
        if downwards:
            self._low[searches] = -math.inf

    def advance(self, searches: Tensor, gap: Tensor, slope: Tensor) -> None:
        """Move some searches on.

        Args:
            gap: ln(target / function) at the positions. NaN, for an evaluation that failed, counts
                as too far, so the search backs off, but it cannot end one.
            slope: The derivative of ln(function) by the position.
        """
        position, room, short = self.position[searches], self._room[searches], gap > 0
        low = self._low[searches] = position.where(short, self._low[searches])
        high = self._high[searches] = self._high[searches].where(short, position)
        gap_at_high = self._gap_at_high[searches] = self._gap_at_high[searches].where(short, gap)

        # These functions grow no faster than the distance, so going up by the gap is safe.
        stride = gap.clamp(math.log(2.0), math.log(30.0)).masked_fill(slope < 0.1, math.log(4.0))
        stride = stride.masked_fill(slope < 0.01, math.log(12.0))
        stride = stride.masked_fill(position < self._wavy_until[searches], _SMALL_STRIDE)
        newton = (gap / slope).where(slope > 0, gap.sign() * 3).nan_to_num(-1.0)
        proposal = (position + newton.clamp(min=-5).minimum(stride)).minimum(room)
        crossed = (newton.abs() < _LAST_STEP) & (gap.abs() < _LAST_GAP) & (slope > 0)
        inside = crossed | ((proposal > low) & (proposal < high))
        if not inside.all():
            halfway = ((low + high) / 2).where(high.isfinite(), (position + stride).minimum(room))
            proposal = proposal.where(inside, halfway.fmax(position - 5))

        travelled = position - self._first[searches]
        end = torch.zeros_like(searches)
        if (narrow := (high - low < _NARROW) | (travelled < -_NO_DISTANCE) & ~short).any():
            end = torch.where(gap_at_high.isinf(), End.WALL, End.JUMPED) * narrow
            end.masked_fill_(narrow & gap_at_high.isnan(), End.FAILED)
        self._steps[searches] += 1
        end.masked_fill_(self._steps[searches] > _MOST_STEPS, End.FAILED)
        if (travelled > _FAR / 2).any():
            level = self._levels_out(searches, gap, travelled) & short & high.isinf()
            end.masked_fill_(level, End.LEVEL)
        self._last[searches], self._last_gap[searches] = position, gap
        end.masked_fill_(short & (position >= room), End.BOUND)
        self.end[searches] = end = end.masked_fill_(crossed, End.CROSSED)
        self.position[searches] = proposal.where(end == End.RUNNING, position)
        root = proposal.where(crossed, low).exp()
        self.root[searches] = root.masked_fill_(end == End.LEVEL, math.inf)

    def _levels_out(self, searches: Tensor, gap: Tensor, travelled: Tensor) -> Tensor:
        """Towards a true plateau the rise dies away. If it picks up, a crossing may yet come."""
        rise = self.secant(searches, gap)
        fading = (rise < 0.003 * gap) & ((rise <= self._last_rise[searches]) | (rise < 1e-7))
        self._last_rise[searches] = rise
        return (fading | (gap > 9) | (travelled > 100)) & (travelled > _FAR)

    def secant(self, searches: Tensor, gap: Tensor) -> Tensor:
        """Return the slopes from the last evaluations to these; NaN where there was none."""
        return (self._last_gap[searches] - gap) / (self.position[searches] - self._last[searches])

    def past_jump(self, searches: Tensor) -> Tensor:
        """Move the searches that ended on a jump to its far side, and return those."""
        jumped = searches[self.end[searches] == End.JUMPED]
        self.position[jumped] = self._high[jumped]
        return jumped
