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

from histforge.model.scatter import scattered
from histforge.solver import Restarts

if TYPE_CHECKING:
    from histforge.model.expansion import BinnedExpansion

# The share of its constraint's rise that a parameter must keep. The rest is a margin for the
# products of different parameters, which the bound leaves out.
_SAFE_SHARE = 0.25
_MOST_SINGLE_MOVES = 12
_MOST_INFLATIONS = 4
# The share of its cost that an inflation must be able to win back, by a second-order estimate.
_LEAST_RETURN = 0.4
# How many standard deviations from zero a revived factor starts.
_REVIVAL = 6.0
_PERFECT = 1e-9


def suspect_starts(
    expansion: BinnedExpansion, low: Tensor, high: Tensor, thorough: Tensor
) -> Restarts | None:
    """Return starting points that may lead from the minima to other ones."""
    # Nothing beats a perfect fit, and only a formula can equal it elsewhere.
    imperfect = (expansion.value > _PERFECT) | expansion.model.has_formulas
    if not imperfect.any():
        return None
    free, convexity = low < high, torch.zeros_like(low)
    found = _mirrored(expansion, free) if expansion.model.has_formulas else []
    if expansion.model.grid is not None:
        screen = _Screen(expansion, expansion.model.grid, low, high)
        found += [*screen.single_moves(), *screen.inflations(), *screen.revivals()]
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

    def inflations(self) -> list[Restarts]:
        """Inflate each sample whose bins would gain more by it than the constraints lose."""
        shared, found = self.model.shared, []
        for moves in self.model.inflations:
            now, prior, centre, free = (
                part[:, None, None, :shared]
                for part in (self.theta, self.expansion.prior, self.centre, self.free)
            )
            slope, total = self.expansion.slope[:, None, None], self.expansion.total[:, None, None]
            moved = (moves.point != 0) & free
            point = moves.point.where(moved, now)
            cost = (prior * (moves.point - centre).square() * moved).sum(3) / 2
            gain = -(moves.shift * slope).sum(3)
            worthwhile = (gain > cost / 2) & (cost < 0.7 * self.budget.unsqueeze(1))
            if not worthwhile.any():
                continue
            # Of each way, the distance at which the sample is about as large as all the others.
            size = (moves.shift / (total.abs() + 1)).abs().amax(3)
            distance = (size / 0.7).log().abs().where(worthwhile, math.inf).argmin(2)
            cheapest = cost.where(worthwhile, math.inf).amin(2)
            cheapest, ways = cheapest.topk(
                min(2 * _MOST_INFLATIONS, cheapest.shape[1]), largest=False
            )
            rows = torch.arange(len(ways), device=ways.device).unsqueeze(1)
            shifts = moves.shift.expand(len(ways), -1, -1, -1)[rows, ways, -1]
            affordable = self.expansion.best_gain(shifts, self.free) > _LEAST_RETURN * cheapest
            owner, rank = (affordable & (affordable.cumsum(1) <= _MOST_INFLATIONS)).nonzero().T
            way = ways[owner, rank]
            starts = self.theta[owner]
            starts[:, :shared] = point[owner, way, distance[owner, way]]
            found.append(Restarts(owner, starts))
        return found

    def revivals(self) -> list[Restarts]:
        """Where free factors are near zero, move each parameter that would make them grow."""
        expansion = self.expansion
        weak = (
            self.factors
            & self.model.varied_factors
            & (self.theta.abs() < _REVIVAL / 2 * self.sigma)
        )
        if not len(rows := weak.any(1).nonzero()[:, 0]):
            return []
        theta = (self.theta + _REVIVAL * self.sigma).minimum(self.high).where(weak, self.theta)
        slope = expansion.slope[rows]
        there = self.model.select(rows).expand(theta[rows], expansion.data[rows], None, slope)
        change = torch.full_like(self.change, math.inf)
        change[rows] = self._sweep(there, there.lagrangian_slope(slope))
        toll = (expansion.gradient * (theta - self.theta)).sum(1)[:, None, None]
        # Only what the revived factors add is new; the rest has had its own restarts.
        gain = toll + change - self.change
        score = gain + (self.change + self.rise).clamp(min=0)
        return self._moves(score.where(self.open, math.inf), theta)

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
