"""The outer loop of the augmented Lagrangian: its first stiffness, and when and how it changes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from histforge.solver.problem import Expansion, Penalty, Problem

# A violation this small is rounding in the input, and must not steer a fit.
_NO_SLACK = 1e-12


class Update(NamedTuple):
    """The next penalty, whether it is needed, and whether it is time for it."""

    multiplier: Tensor
    stiffness: Tensor
    scale: Tensor
    needed: Tensor
    due: Tensor


def first_penalty(problem: Problem, rows: Tensor, point: Tensor) -> Penalty:
    """Return a penalty stiff enough that no fit slips through a thin wall before it is felt."""
    unset = point.new_zeros(len(rows), problem.inequalities)
    scale = torch.cat(
        [
            problem.expand(part, at, Penalty(zero, zero + 1, zero), zero[:, :0]).slack_scale()
            for part, at, zero in zip(
                *(x.split(problem.chunk) for x in (rows, point, unset)), strict=True
            )
        ]
    )
    return Penalty(
        unset, problem.stiffness / scale.where((scale > 1e-7) & (scale < 1), 1.0).square(), unset
    )


def next_penalty(
    expansion: Expansion, penalty: Penalty, decrement: Tensor, tolerance: float
) -> Update | None:
    """Return what an expansion at a point with this decrement asks of the penalty."""
    if (force := expansion.force) is None:
        return None
    change = (force - penalty.multiplier).abs()
    if not change.any():
        return None
    scale = penalty.scale.maximum(expansion.slack_scale())
    distance = change / penalty.stiffness
    gap = change * distance
    off = distance > tolerance * scale.minimum(10 + 1e-6 * scale)
    # The gap is about the error in the value, and small values are wanted to more digits.
    allowed = tolerance * (10 * expansion.value.abs()).clamp(1e-4, 0.1).unsqueeze(1)
    off |= gap > allowed + 10 * decrement
    off &= (distance > _NO_SLACK) & (scale > _NO_SLACK)
    stiffer = (10 * penalty.stiffness).maximum(30 / scale.square())
    due = decrement < 0.03 * gap.sum(-1, keepdim=True)
    stiffness, scale = stiffer.where(off, penalty.stiffness), scale.where(off, penalty.scale)
    return Update(force, stiffness, scale, off.any(-1, keepdim=True), due)
