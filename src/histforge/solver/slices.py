"""Plain values along one parameter, over twelve decades, with all others held.

A formula such as a·μ − b·√μ has a cusp and can turn back at any scale, so that derivatives at one
point say little of the rest. A slice costs no derivatives and shows the whole range.
"""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from histforge.solver.problem import Problem, Restarts

RUNGS = np.geomspace(1e-6, 1e6, 73)
_BOTH_SIDES = np.concatenate([-RUNGS[::-1], [0.0], RUNGS])
# Heights above the minimum from which to come down again. Other parameters may follow the sliced
# one into a basin of which the slice shows nothing.
_HEIGHTS = (2.0, 20.0, 200.0, 2000.0)
_MOST_DIPS = 4
_POINTS_AT_ONCE = 2**14


def slice_values(
    problem: Problem, rows: Tensor, point: Tensor, column: Tensor, values: Tensor
) -> Tensor:
    """Return each row's function with one column at several values, shape (row, value).

    It is infinite where it has no value, and where a value only repeats the one before.
    """
    wanted = values.diff(prepend=values[:, :1] - math.inf) != 0
    heights = torch.full_like(values, math.inf)
    for places in wanted.nonzero().split(_POINTS_AT_ONCE):
        row, rung = places.T
        moved = point[row].scatter_(1, column[row, None], values[row, rung, None])
        heights[row, rung] = problem.evaluate(rows[row], moved).nan_to_num(math.inf, math.inf)
    return heights


def starts_on_slices(
    problem: Problem, rows: Tensor, point: Tensor, value: Tensor
) -> list[Restarts]:
    """Return starts in the dips along each curved parameter, and on the first one's slopes."""
    found = []
    for rank, (column, scale) in enumerate(problem.curved.items()):
        low, high = problem.low[rows, column, None], problem.high[rows, column, None]
        if not len(own := (low < high)[:, 0].nonzero()[:, 0]):
            continue
        values = (scale * point.new_tensor(_BOTH_SIDES)).clamp(low[own], high[own])
        columns = torch.full_like(own, column)
        rise = slice_values(problem, rows[own], point[own], columns, values) - value[own, None]
        move = values - point[own, column, None]
        chosen = _dips(rise, move)
        if not rank:
            chosen |= _slopes(rise, move)
        row, rung = chosen.nonzero().T
        starts = point[own[row]]
        starts[:, column] = values[row, rung]
        found.append(Restarts(rows[own[row]], starts))
    return found


def _dips(rise: Tensor, move: Tensor) -> Tensor:
    """Return the deepest local minima of each slice, but for the one around its own point."""
    before, after = (pad(rise, sides, value=math.inf) for sides in ((1, -1), (-1, 1)))
    dip = (rise < before) & (rise <= after)
    places = torch.arange(rise.shape[1], device=rise.device)
    first_above = (move <= 0).sum(1, keepdim=True)
    beside = (places == first_above) | (places == first_above - 1) | (move == 0)
    depth = rise.where(dip & (~beside | (rise < -1e-6)), math.inf)
    return (depth <= depth.kthvalue(_MOST_DIPS, keepdim=True).values) & (depth < math.inf)


def _slopes(rise: Tensor, move: Tensor) -> Tensor:
    """Return on each side the nearest points that are above each of `_HEIGHTS`."""
    chosen = torch.zeros_like(rise, dtype=torch.bool)
    for side in (move < 0, move > 0):
        for height in _HEIGHTS:
            distance = move.abs().where(side & (rise > height) & rise.isfinite(), math.inf)
            chosen |= (distance == distance.amin(1, keepdim=True)) & distance.isfinite()
    return chosen
