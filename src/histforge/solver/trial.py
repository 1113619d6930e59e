"""One expansion of a batch at its trial points, and the step that it proposes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from histforge.solver.penalty import Update, next_penalty
from histforge.solver.problem import Penalty, Problem, dot
from histforge.solver.step import newton_step

MAX_ITERATIONS = 150
# The last step is taken unseen, which leaves an error in the value far below this decrement.
TOLERANCE = 1e-7
# A parameter on a kink sits this far from 0, and its sign says which side's derivative applies.
KINK = 1e-30
# Scales the value outside the domain, so that every point inside is better.
OUTSIDE = 1e100
# From this iteration on, a step that went uphill is followed by one with this much damping.
_CRAWLING, _BRAKE = 10, 100.0


class Trial(NamedTuple):
    """What an expansion says at a trial point. Scalars have the shape (batch, 1)."""

    merit: Tensor
    slope: Tensor
    decrement: Tensor
    converged: Tensor
    target: Tensor
    gradient: Tensor
    hint: Tensor
    damping: Tensor
    stretch: Tensor


class Past(NamedTuple):
    """What a trial knows of those before it. The merit is the best so far."""

    hint: Tensor
    damping: Tensor
    merit: Tensor


def try_points(
    problem: Problem,
    rows: Tensor,
    point: Tensor,
    penalty: Penalty | None,
    past: Past,
    iteration: int,
    tolerance: float,
) -> tuple[Trial, Update | None]:
    """Return the trials of some rows, chunk by chunk, and what they ask of the penalty."""
    if len(rows) <= problem.chunk:
        return _try_chunk(problem, rows, point, penalty, past, iteration, tolerance)
    trials, updates = [], []
    length = math.ceil(len(rows) / math.ceil(len(rows) / problem.chunk))
    for start in range(0, len(rows), length):
        part = slice(start, start + length)
        own = penalty and Penalty(*(field[part] for field in penalty))
        known = Past(*(field[part] for field in past))
        trial, update = _try_chunk(
            problem, rows[part], point[part], own, known, iteration, tolerance
        )
        trials.append(trial)
        if own is not None:
            never = torch.zeros_like(trial.converged)
            updates.append(update or Update(*own, never, never))
    joined = Update(*map(torch.cat, zip(*updates, strict=True))) if updates else None
    return Trial(*map(torch.cat, zip(*trials, strict=True))), joined


def _try_chunk(
    problem: Problem,
    rows: Tensor,
    point: Tensor,
    penalty: Penalty | None,
    past: Past,
    iteration: int,
    tolerance: float,
) -> tuple[Trial, Update | None]:
    low, high = problem.low.index_select(0, rows), problem.high.index_select(0, rows)
    if problem.kinks is not None:
        low = torch.where(problem.kinks & (point > 0), low.clamp(min=KINK), low)
        high = torch.where(problem.kinks & (point < 0), high.clamp(max=-KINK), high)
    expansion = problem.expand(rows, point, penalty, past.hint)
    merit = expansion.value.unsqueeze(1)
    effort = 4 + iteration // 2 if tolerance <= TOLERANCE else 1 + iteration // 3
    effort = 0 if expansion.direct and iteration < 8 else effort
    # Small values are wanted to many digits. Members that crawl along a flat valley get leeway.
    tolerance = max(tolerance, 1e-9 * 1.1 ** min(iteration, MAX_ITERATIONS))
    size = merit.abs()
    # A value that is still falling after three steps is that of a perfect fit, not a small one.
    least = 1e-7 if iteration < 3 else 1e-3
    negligible = torch.add(size.clamp(least, 1) * tolerance, size, alpha=1e-14)
    damping = past.damping
    if damped := bool(damping.any()):
        expansion.damp(damping)
    if iteration >= _CRAWLING:
        # A trial on the wall of a curved valley first goes back to the floor, and no further.
        on_wall = merit > past.merit
        if expansion.outside is not None:
            on_wall |= expansion.outside.unsqueeze(1) & (past.merit < OUTSIDE)
        expansion.damp(_BRAKE * on_wall)
    target, decrement, step = newton_step(expansion, point, low, high, 1e-3 * negligible, effort)
    hint, stretch = expansion.hint(step), expansion.stretch(step)
    stiffening = stretch.clamp(0.1, 1e3)
    if damped:
        decrement, stiffening = decrement * (1 + damping), stiffening * (1 + damping)
    damping = (stiffening - 1).clamp(0, 1e12)
    slope = dot(expansion.gradient, target - point)
    update = None if penalty is None else next_penalty(expansion, penalty, decrement, tolerance)
    # The first step is a rough one, and so must be smaller to be the last.
    converged = decrement <= (negligible if iteration else 1e-3 * negligible)
    if expansion.outside is not None:
        scale = torch.full_like(merit, OUTSIDE).where(expansion.outside.unsqueeze(1), 1.0)
        merit, slope = merit * scale, slope * scale
    # A step that is not a number spoils the trial as a value that is not one does.
    merit = torch.add(merit, slope, alpha=0).nan_to_num(math.inf, math.inf, math.inf)
    gradient = expansion.gradient
    return Trial(
        merit, slope, decrement, converged, target, gradient, hint, damping, stretch
    ), update
