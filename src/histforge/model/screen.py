"""Where a binned model may have a second minimum.

Each Poisson term is convex in its bin total, so it lies above its tangent. Replacing the terms by
their tangents at a minimum gives a lower bound on the half deviance, the Lagrangian, which is
nearly a sum of functions of one parameter each. If all of these rise away from the minimum, it
is the global one. Only where one fails to rise clearly is a restart worth its cost.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from histforge.solver import Restarts

if TYPE_CHECKING:
    from histforge.model.expansion import BinnedExpansion

_REACHES = (0.15, 0.35, 0.6, 0.9, 1.3, 1.8, 2.5, 3.5, 4.8)
GRID = (*(-reach for reach in reversed(_REACHES)), *_REACHES)
# The share of its constraint's rise that a parameter must keep. The rest is a margin for the
# products of different parameters, which the bound leaves out.
_SAFE_SHARE = 0.4
_MOST_RESTARTS = 12


def suspect_starts(expansion: BinnedExpansion, low: Tensor, high: Tensor) -> Restarts | None:
    """Return copies of the minima, each with one parameter moved to where a basin may lie."""
    model, theta = expansion.model, expansion.theta
    if model.grid is None:
        return None
    shared, grid = model.shared, model.grid
    change = theta.new_zeros(len(theta), shared, len(grid))
    for block in expansion.varying:
        for factors in block.factors:
            factors.add_sweep(grid, change)

    def own(by_parameter: Tensor) -> Tensor:
        return by_parameter[:, :shared, None]

    move = grid - own(theta)
    rise = own(expansion.prior) * move * move / 2
    score = change + own(expansion.gradient) * move + (1 - _SAFE_SHARE) * rise
    # No better minimum can cost more in one constraint than this one does in all.
    centre = torch.zeros_like(theta)
    model.constraints.gaussian.add(centre, model.split_data(expansion.data)[2])
    cost = own(expansion.prior) * (0.7 * (grid - own(centre))).square() / 2
    worthwhile = (score < 0) & (cost < expansion.value[:, None, None]) & (move.abs() > 0.12)
    worthwhile &= (grid >= own(low)) & (grid <= own(high)) & own(model.reach).isfinite()
    if not worthwhile.any():
        return None
    score = score.where(worthwhile, math.inf)
    # One restart for each direction of each parameter.
    sides = torch.stack([score.where(move < 0, math.inf), score.where(move > 0, math.inf)], 2)
    score, position = (part.flatten(1) for part in sides.min(-1))
    score, choice = score.topk(min(_MOST_RESTARTS, score.shape[1]), largest=False)
    owner, rank = (score < math.inf).nonzero().unbind(1)
    choice = choice[owner, rank]
    values = grid[position[owner, choice]]
    return Restarts(owner, theta[owner].scatter_(1, choice[:, None] // 2, values[:, None]))
