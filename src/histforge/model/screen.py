"""Where a binned model may have a second minimum.

Each Poisson term is convex in its bin total, so it lies above its tangent. Replacing the terms by
their tangents at a minimum gives a lower bound on the half deviance, the Lagrangian, which is
nearly a sum of functions of one parameter each. If all of these rise away from the minimum, it
is the global one. Only where one fails to rise clearly is a restart worth its cost.

The bound misses what parameters do only together, so three more kinds of start cover that: a
sample that many variations inflate at once, a factor at zero that a variation would bring back,
and the scattered points of `scatter`.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from histforge.model.scatter import scattered, tamed
from histforge.solver import Restarts

if TYPE_CHECKING:
    from histforge.model.expansion import BinnedExpansion

# The share of its constraint's rise that a parameter must keep. The rest is a margin for the
# products of different parameters, which the bound leaves out.
_SAFE_SHARE = 0.25
_MOST_SINGLE_MOVES = 12
_MOST_WAYS, _MOST_INFLATIONS = 8, 4
# The share of its cost that an inflation must be able to win back, by a second-order estimate.
_LEAST_RETURN = 0.4
# A change in the NLL too small to be worth a restart.
_LEAST_COST = 0.01
_LEAST_PULL, _FLIPS_TRIED, _MOST_FLIPS = 0.02, 48, 6
# How many standard deviations from zero a revived factor starts.
_REVIVAL = 6.0


def suspect_starts(
    expansion: BinnedExpansion, low: Tensor, high: Tensor, thorough: Tensor
) -> Restarts | None:
    """Return starting points that may lead from the minima to other ones."""
    imperfect = expansion.value > expansion.model.perfect_fit
    if not imperfect.any():
        return None
    free, convexity = low < high, torch.zeros_like(low)
    found = _mirrored(expansion, free) if expansion.model.has_formulas else []
    if expansion.model.grid is not None:
        screen = _Screen(expansion, expansion.model.grid, low, high)
        found += [tamed(expansion, restarts) for restarts in screen.single_moves()]
        found += [*screen.inflations(), *screen.revivals(), *screen.flips()]
        convexity = screen.convexity()
    suspect = torch.zeros_like(thorough)
    for restarts in found:
        suspect[restarts.owner] = True
    if not (found := found + scattered(expansion, free, convexity, suspect, thorough)):
        return None
    owner, point = map(torch.cat, zip(*found, strict=True))
    wanted = imperfect[owner]
    return Restarts(owner[wanted], point[wanted])


def _mirrored(expansion: BinnedExpansion, free: Tensor) -> list[Restarts]:
    """Move the parameters of curved formulas to where the rates are the same again.

    At the vertex itself there is no such place, and there the fit may sit on a saddle.
    """
    theta = expansion.theta
    moments = theta.new_zeros(2, *theta.shape)
    for block in expansion.varying:
        for factors in block.factors:
            factors.add_vertices(moments)
    curved = free & (moments[1] > 1e-60)
    across = (-2 * moments[0] / moments[1]).where(curved, 0.0)
    owner, column = curved.nonzero().T
    # The move that changes the rates by about one standard deviation through curvature alone.
    reach = (4 * expansion.total.abs().amax(1, keepdim=True).clamp(min=1) / moments[1]) ** 0.25
    several = (curved.sum(1) > 1).nonzero()[:, 0]
    found = [Restarts(several, (theta + across)[several])]
    for move in (across, across / 2 + reach, across / 2 - reach):
        starts = theta[owner].scatter_add_(1, column[:, None], move[owner, column, None])
        found.append(Restarts(owner, starts))
    return found


class _Screen:
    """The Lagrangian around a batch of minima. Tables have the shape (batch, α, grid point)."""

    def __init__(self, expansion: BinnedExpansion, grid: Tensor, low: Tensor, high: Tensor) -> None:
        self.expansion, self.model, self.theta = expansion, expansion.model, expansion.theta
        self.grid, self.low, self.high = grid, low, high
        self.free = low < high
        self.alphas = self.model.reach.isfinite() & self.free
        information = expansion.information
        self.sigma = information.clamp(min=1e-24).rsqrt()
        self.factors = self.free & ~self.alphas & (expansion.prior == 0) & (information > 1e-24)
        self.centre = expansion.centres
        # No better minimum can cost more in its constraints than this one does in all. The
        # factor allows for the gaps in the grid.
        self.budget = 2 * expansion.value.unsqueeze(1)
        prior = self._shared(expansion.prior)
        self.move = grid - self._shared(self.theta)
        self.rise = prior * self.move.square() / 2
        cost = prior * (grid - self._shared(self.centre)).square() / 2
        self.open = (cost < self.budget.unsqueeze(1)) & (self.move.abs() > 0.12)
        self.open &= (grid >= self._shared(low)) & (grid <= self._shared(high))
        self.open &= self._shared(self.alphas)
        self.change = self._sweep(expansion, expansion.gradient)

    def single_moves(self) -> list[Restarts]:
        """Move each parameter along which the Lagrangian does not clearly rise, then all."""
        score = (self.change + (1 - _SAFE_SHARE) * self.rise).where(self.open, math.inf)
        found = self._moves(score, self.theta)
        if found:
            lowest, position = score.min(2)
            several = ((lowest < 0).sum(1) > 1).nonzero()[:, 0]
            point = self.theta[several]
            shared = point[:, : self.model.shared]
            shared.copy_(self.grid[position[several]].where(lowest[several] < 0, shared))
            found.append(Restarts(several, point))
        return found

    def flips(self) -> list[Restarts]:
        """Change the signs of the pulls that might do as well so, if any sample is steep.

        A steep one-sided variation has a basin on either side, too narrow for the grid to meet.
        The scores of steep variations also crowd the others out of `single_moves`.
        """
        if not self.model.inflations:
            return []
        expansion, pull = self.expansion, self._shared(self.theta)
        across = self.open & (self.grid * pull < 0) & (pull.abs() > _LEAST_PULL)
        score = (self.change + self.rise).where(across, math.inf)
        owner, column = _most_negative(score.amin(2), _FLIPS_TRIED)
        if not len(owner):
            return []
        now = self.theta[owner, column]
        starts = self.theta[owner].scatter_(1, column[:, None], -now[:, None])
        change = expansion.totals_at(owner, starts) - expansion.total[owner]
        rise = (expansion.slope[owner] * change).sum(1)
        rise += 2 * now * (expansion.prior * self.centre)[owner, column]
        margin = _LEAST_COST + _SAFE_SHARE * now.square() / 2
        score = torch.zeros_like(self.theta).index_put_((owner, column), rise - margin)
        owner, column = _most_negative(score, _MOST_FLIPS)
        flipped = -self.theta[owner, column, None]
        return [Restarts(owner, self.theta[owner].scatter_(1, column[:, None], flipped))]

    def inflations(self) -> list[Restarts]:
        """Inflate each sample whose bins could win back much of what the constraints lose."""
        expansion, found = self.expansion, []
        for ways in self.model.inflations:
            slope = (ways.shape * expansion.slope.unsqueeze(1)).sum(2, keepdim=True)
            cost = ways.cost.where(ways.cost < self.budget.unsqueeze(1), math.inf)
            worthwhile = -slope * ways.growth > _LEAST_RETURN * cost
            if not worthwhile.any():
                continue
            cheapest = cost.where(worthwhile, math.inf).amin(2)
            cheapest, chosen = cheapest.topk(min(_MOST_WAYS, cheapest.shape[1]), largest=False)
            chosen = chosen[:, cheapest.isfinite().any(0)]
            rows = torch.arange(len(chosen), device=chosen.device).unsqueeze(1)
            shape, growth = (x[rows % len(x), chosen] for x in (ways.shape, ways.growth))
            stiffness = expansion.stiffness_along(shape, self.free).unsqueeze(2)
            gain = -(slope[rows, chosen] + stiffness * growth / 2) * growth
            share, level = (gain / (cost[rows, chosen] + _LEAST_COST)).max(2)
            owner, rank = _most_negative(_LEAST_RETURN - share, _MOST_INFLATIONS)
            if len(owner):
                way, level = chosen[owner, rank], level[owner, rank]
                starts = ways.starts(owner, way, level, self.theta[owner], self.free[owner])
                found.append(Restarts(owner, starts))
        return found

    def revivals(self) -> list[Restarts]:
        """Where free factors are near zero, raise them, with the pulls that would reward that."""
        expansion, varied = self.expansion, self.factors & self.model.varied_factors
        if not varied.any():
            return []
        weak = varied & (self.theta.abs() < _REVIVAL / 2 * self.sigma)
        if not len(rows := weak.any(1).nonzero()[:, 0]):
            return []
        theta = (self.theta + _REVIVAL * self.sigma).minimum(self.high).where(weak, self.theta)
        slope = expansion.slope[rows]
        there = self.model.select(rows).expand(theta[rows], expansion.data[rows], None, slope)
        change = torch.full_like(self.change, math.inf)
        change[rows] = self._sweep(there, there.lagrangian_slope(slope))
        toll = (expansion.gradient * (theta - self.theta)).sum(1)[:, None, None]
        # Only what the revived factors add is new; the rest has had its own restarts.
        score = change - self.change + (self.change + self.rise).clamp(min=0)
        score = score.where(self.open, math.inf)
        lowest, position = score.min(2)
        together = (toll[:, 0, 0] + lowest.clamp(max=0).sum(1) < -_LEAST_COST).nonzero()[:, 0]
        point = theta[together]
        shared = point[:, : self.model.shared]
        shared.copy_(self.grid[position[together]].where(lowest[together] < 0, shared))
        return [Restarts(together, point), *self._moves(toll + score, theta)]

    def convexity(self) -> Tensor:
        """Return the least that each α adds to its constraint's curvature, as a share of it."""
        shares = (self.change / (self.rise + 1e-30)).where(self.open, 1e9).amin(2)
        return pad(shares.nan_to_num(0.0), (0, self.theta.shape[1] - self.model.shared), value=1e9)

    def _shared(self, by_parameter: Tensor) -> Tensor:
        return by_parameter[:, : self.model.shared, None]

    def _sweep(self, expansion: BinnedExpansion, slope: Tensor) -> Tensor:
        """Return the change in the Lagrangian, less the constraint's rise, for each move."""
        change = self._shared(slope) * (self.grid - self._shared(expansion.theta))
        for block in expansion.varying:
            for factors in block.factors:
                factors.add_sweep(self.grid, change)
        return change

    def _moves(self, score: Tensor, theta: Tensor) -> list[Restarts]:
        """Return one restart for each direction of each parameter that scores below 0."""
        if not (score < 0).any():
            return []
        sides = [score.where(self.move < 0, math.inf), score.where(self.move > 0, math.inf)]
        score, position = (part.flatten(1) for part in torch.stack(sides, 2).min(-1))
        owner, choice = _most_negative(score, _MOST_SINGLE_MOVES)
        values = self.grid[position[owner, choice]]
        return [Restarts(owner, theta[owner].scatter_(1, choice[:, None] // 2, values[:, None]))]


def _most_negative(score: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Return the rows and columns of the lowest negative entries of each row."""
    score, column = score.topk(min(most, score.shape[1]), largest=False)
    row, rank = (score < 0).nonzero().T
    return row, column[row, rank]
