"""Newton's method for a batch whose members converge and drop out one by one.

Every iteration expands each member once, at its trial point. A member whose trial is no better
backtracks at its own pace, so nobody waits for another's line search.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from histforge.solver.penalty import Update, first_penalty
from histforge.solver.problem import Penalty, Problem
from histforge.solver.trial import KINK, MAX_ITERATIONS, OUTSIDE, TOLERANCE, Past, Trial, try_points

_MOST_DETOURS = 3
# A last step that stretches further may leave the floor of a flat valley, and is not taken.
_SAFE_STRETCH = 0.02


@dataclass(frozen=True, slots=True, kw_only=True)
class Minimum:
    """Where each member of a batch ended.

    Attributes:
        value: Infinite where no point inside the domain was found, NaN where the fit failed.
        gradient: Of the Lagrangian, so it is the profile's slope in each fixed parameter.
        multiplier: Of each inequality, shape (batch, inequality).
        rival: The parameter that differs most in another minimum that was found, or −1.
        other: That minimum's point.
        ceiling: The value plus the surcharge of the minimum nearest the start. It is NaN until
            the search needs it, which is before any other minimum takes that one's place.
    """

    point: Tensor
    value: Tensor
    gradient: Tensor
    multiplier: Tensor
    rival: Tensor
    other: Tensor
    ceiling: Tensor

    @classmethod
    def unknown(cls, point: Tensor, inequalities: int = 0) -> Self:
        """Return minima at these points whose values are yet to be filled in."""
        value = point.new_full(point.shape[:1], math.nan)
        return cls(
            point=point.clone(),
            value=value,
            gradient=torch.zeros_like(point),
            multiplier=point.new_zeros(len(point), inequalities),
            rival=torch.full_like(value, -1, dtype=torch.long),
            other=torch.zeros_like(point),
            ceiling=value.clone(),
        )

    def __getitem__(self, index: Tensor | slice) -> Self:
        return type(self)(**{name: getattr(self, name)[index] for name in self.__slots__})

    def __setitem__(self, index: Tensor | slice, other: Self) -> None:
        for name in ("point", "value", "gradient", "rival", "other", "ceiling"):
            getattr(self, name)[index] = getattr(other, name)
        if other.multiplier.shape[1] == self.multiplier.shape[1]:
            self.multiplier[index] = other.multiplier
        elif self.multiplier.shape[1]:  # The other fits had no inequalities.
            self.multiplier[index] = 0


class _Line(NamedTuple):
    """The line search from each member's best point so far."""

    anchor: Tensor
    merit: Tensor
    slope: Tensor
    target: Tensor
    share: Tensor
    # Steps taken from a worse point on trust; 0 when the trial lies on the line.
    detour: Tensor
    hint: Tensor
    damping: Tensor


def minimise(
    problem: Problem,
    start: Tensor,
    rows: Tensor | None = None,
    tolerance: float = TOLERANCE,
    give_up: Callable[[int, Tensor, Trial], Tensor] | None = None,
    iterations: int = MAX_ITERATIONS,
) -> Minimum:
    """Return the local minimum that each start leads to.

    Args:
        start: Shape (batch, parameter).
        rows: The row of the problem that each start belongs to; by default its own position.
        tolerance: The Newton decrement at which to stop.
        give_up: Takes the iteration, the positions of the members that are left and their
            trials, and says which are not worth finishing.
    """
    size = len(start)
    places = torch.arange(size, device=start.device)
    rows = places if rows is None else rows
    if problem.kinks is not None:
        start = torch.where(problem.kinks & (start == 0), KINK, start)
    point = start.clamp(problem.low[rows], problem.high[rows])
    result = Minimum.unknown(point, problem.inequalities)
    zeros = start.new_zeros(size, 1)
    line = _Line(point, zeros + math.inf, zeros, point, zeros, zeros, zeros, zeros)
    penalty = first_penalty(problem, rows, point) if problem.inequalities and size else None
    calm, hint = zeros, zeros[:, :0]

    for iteration in range(iterations if size else 0):
        past = Past(hint, line.damping, line.merit)
        trial, update = try_points(problem, rows, point, penalty, past, iteration, tolerance)
        rounding = torch.add(line.slope * line.share * 1e-4 + 1e-9, line.merit.abs(), alpha=1e-13)
        better = trial.merit < line.merit + rounding
        done = better & trial.converged
        tried = point
        line, point = _advance(line, trial, tried, better)
        hint = (
            trial.hint if line.hint is trial.hint else trial.hint.where(line.detour > 0, line.hint)
        )
        if penalty is not None and update is not None:
            penalty, line, done = _update_penalty(penalty, update, line, better, done)
        if problem.kinks is not None:
            # The next trial looks at the other side, and both sides must agree to stop.
            on_kink = problem.kinks & (point.abs() <= KINK) & (tried.abs() <= KINK)
            point = torch.where(on_kink, -tried, point).clamp(problem.low[rows], problem.high[rows])
            calm = (calm + 1) * done
            done = done & ((calm > 1) | ~(problem.kinks & (point.abs() <= KINK)).any(-1, True))

        ended = done | (line.share < 1e-20)
        if give_up is not None:
            ended |= better & give_up(iteration, places, trial)
        if not ended.any():
            continue
        ended = ended[:, 0]
        index = ended.nonzero()[:, 0]
        value = torch.where(trial.merit < OUTSIDE, trial.merit + trial.slope / 2, math.inf)
        where = places[index]
        result.value[where] = torch.where(done, value, math.nan)[index, 0]
        stepped = done & (trial.stretch < _SAFE_STRETCH)
        result.point[where] = torch.where(stepped, trial.target, line.anchor)[index]
        result.gradient[where] = trial.gradient[index]
        if penalty is not None:
            result.multiplier[where] = penalty.multiplier[index]
        if len(index) == len(places):
            return result
        index = (~ended).nonzero()[:, 0]
        places, rows, point, calm = places[index], rows[index], point[index], calm[index]
        hint = hint[index]
        line = _Line(*(part.index_select(0, index) for part in line))
        penalty = penalty and Penalty(*(part[index] for part in penalty))
    result.point[places] = line.anchor
    return result


def _advance(line: _Line, trial: Trial, point: Tensor, better: Tensor) -> tuple[_Line, Tensor]:
    """Return the line search after a trial, and the next trial point."""
    ones, zeros = torch.ones_like(line.share), torch.zeros_like(line.share)
    fresh = _Line(
        point, trial.merit, trial.slope, trial.target, ones, zeros, trial.hint, trial.damping
    )
    if better.all():
        return fresh, trial.target
    # In a narrow curved valley a good step lands on the wall, and the next one comes back down.
    promising = (trial.merit + 0.6 * trial.slope < line.merit) | (trial.merit >= OUTSIDE)
    trusted = (
        promising & trial.merit.isfinite() & (line.detour < _MOST_DETOURS) & (line.share > 0.05)
    )
    # The minimum of a parabola through what is known of the line, within safe limits.
    fall = -line.slope * line.share
    shrink = (fall / (2 * (trial.merit - line.merit + fall))).nan_to_num(0).clamp(0.1, 0.5)
    shrink = torch.where(line.detour > 0, 0.3, shrink)
    line = line._replace(
        share=torch.where(trusted, line.share, line.share * shrink),
        detour=(line.detour + 1) * trusted,
        damping=torch.where(trusted, line.damping, (1 + line.damping) / shrink - 1),
    )
    point = torch.where(
        better | trusted, trial.target, torch.lerp(line.anchor, line.target, line.share)
    )
    return _Line(*(torch.where(better, *pair) for pair in zip(fresh, line, strict=True))), point


def _update_penalty(
    penalty: Penalty, update: Update, line: _Line, better: Tensor, done: Tensor
) -> tuple[Penalty, _Line, Tensor]:
    due = better & update.needed & (update.due | done)
    if due.any():
        penalty = Penalty(*(torch.where(due, update[i], penalty[i]) for i in range(3)))
        hopeless = (penalty.stiffness * penalty.scale.square() > 1e24).any(-1, keepdim=True)
        # The function has changed, so the next trial is taken as it comes, if inside the domain.
        ceiling = torch.full_like(line.merit, OUTSIDE / 10).where(line.merit < OUTSIDE, math.inf)
        line = line._replace(
            merit=torch.where(due, ceiling, line.merit), share=line.share * ~hopeless
        )
    return penalty, line, done & ~update.needed
