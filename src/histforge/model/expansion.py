"""The binned half deviance to second order, in closed form.

With J = ∂λ/∂θ and w, W the first and second derivative of each bin's term, the gradient is Jᵀw
and the Hessian is JᵀWJ + Σ w ∇²λ plus the constraints' diagonal. Fits never form that matrix.
They apply it to vectors, and precondition with JᵀWJ plus the whole diagonal, whose structure
makes a solve cheap.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from histforge.model.jacobian import Jacobian
from histforge.model.rates import Cells
from histforge.model.screen import suspect_starts
from histforge.model.terms import SCARCE, expand_poisson
from histforge.solver import Expansion, Penalty, Restarts
from histforge.solver.problem import dot

if TYPE_CHECKING:
    from histforge.model.binned import BinnedModel

# The share of a rate that one step may take away, to first order.
_LARGEST_FALL = 0.9
_PROBE_ENTRIES = 2**18
_LARGE_FACTOR = 10.0


class BinnedExpansion(Expansion):
    """A binned model around a batch of points."""

    def __init__(
        self,
        model: BinnedModel,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None,
        hint: Tensor | None,
        second_order: bool = True,
    ) -> None:
        self.model, self.theta, self.data = model, theta, data
        bins, constraints = model.bins, model.constraints
        blocks = [Cells(block, theta) for block in model.blocks]
        self.total = sum((block.total for block in blocks[1:]), blocks[0].total)
        self._blocks = blocks
        self.varying = [block for block in blocks if block.factors]

        rate = self.total
        if counted := len(constraints.poisson):
            rate = torch.cat([rate, constraints.poisson.take(theta) * constraints.scale], 1)
        rough = hint is not None and not hint.shape[1]
        counts, measured = data.split_with_sizes([bins + counted, len(constraints.gaussian)], 1)
        if penalty is not None:
            scarce = data[:, :bins] < SCARCE
            counts = torch.cat([counts[:, :bins].masked_fill(scarce, 0.0), counts[:, bins:]], 1)
        terms = expand_poisson(rate, counts, rough)
        self.value = terms.value.sum(1)
        self.slope, self._weight = terms.slope, terms.curvature
        if counted:
            self.slope, self._weight = self.slope[:, :bins], self._weight[:, :bins]
        self._room = _LARGEST_FALL * rate
        if terms.outside is not None:
            self.outside = terms.outside.any(1)
            self._room.masked_fill_(terms.outside, math.inf)
        if terms.empty is not None:
            self._room.masked_fill_(terms.empty, math.inf)
        if penalty is not None:
            self._add_penalty(penalty, scarce, data[:, :bins])

        self._diagonal = torch.zeros_like(theta)
        self.direct = rough or (model.linear and hint is not None)
        if second_order:
            # Off the floor of a narrow valley w is large and misleads. The last step's prediction
            # of it does not, and ends up equal. With none, this is the Gauss–Newton method.
            self._differentiate(self.slope if hint is None else hint)
        else:
            self.gradient = torch.zeros_like(theta)
            for block in self.varying:
                block.add_gradient(self.slope, self.gradient)

        self.prior = torch.zeros_like(theta)
        if counted:
            constraints.poisson.add(self.gradient, terms.slope[:, bins:] * constraints.scale)
            constraints.poisson.add(self.prior, terms.curvature[:, bins:] * constraints.scale**2)
        if len(constraints.gaussian):
            offset = constraints.gaussian.take(theta) - measured
            precision = constraints.precision_at(offset)
            slope = offset * precision
            self.value = torch.add(self.value, (offset * slope).sum(1), alpha=0.5)
            constraints.gaussian.add(self.gradient, slope)
            constraints.gaussian.add(self.prior, precision)
        self._diagonal += self.prior
        self._reach = model.reach
        if (large := theta > _LARGE_FACTOR).any():
            # A factor can grow without end while another shrinks, along a curved valley.
            self._reach = (theta / 2).where(large, model.reach)

    def hessian_product(self, vector: Tensor) -> Tensor:
        product = self._diagonal * vector
        if self.direct:
            return product + self._gauss_newton(vector)
        if pushed := [block.push(vector) for block in self.varying]:
            slope = self._weight * sum((change for change, _ in pushed[1:]), pushed[0][0])
            for block, (_, relative) in zip(self.varying, pushed, strict=True):
                block.pull(slope, vector, relative, product)
        return product

    def hessian(self) -> Tensor:
        model, theta = self.model, self.theta
        shared, size = model.shared, theta.shape[1]
        # Local parameters of different bins do not couple, so one product serves one from each.
        probe_of = model.probe_of
        probes = one_hot(probe_of).T.to(theta.dtype) if size else theta.T
        if theta.shape[0] == 1:
            at_once = max(8, _PROBE_ENTRIES // sum(block.rate.numel() for block in self._blocks))
            parts = [self.hessian_product(part) for part in probes.split(at_once)]
            products = torch.cat(parts).unsqueeze(0)
        else:
            products = torch.stack([self.hessian_product(v.expand_as(theta)) for v in probes], 1)
        hessian = theta.new_zeros(theta.shape[0], size, size)
        hessian[:, :shared] = products[:, :shared]
        hessian[:, shared:, :shared] = products[:, :shared, shared:].mT
        row, column = (model.local_bin == model.local_bin[:, None]).nonzero().T + shared
        hessian[:, row, column] = products[:, probe_of[row], column]
        return hessian

    def preconditioner(self, free: Tensor) -> Callable[[Tensor], Tensor]:
        # Free factors have no curvature of their own. A trace of the data's makes them invertible.
        least = (0.2 * self.prior).maximum(1e-10 * self.information).clamp(min=1e-30)
        return self.jacobian.solver(self._weight, self._diagonal.maximum(least), free)

    def damp(self, damping: Tensor) -> None:
        self._diagonal = torch.addcmul(self._diagonal, damping, self._reach.square().reciprocal())

    def stretch(self, step: Tensor) -> Tensor:
        return (step / self._reach).abs().amax(1, True) if step.shape[1] else super().stretch(step)

    def step_range(self) -> tuple[Tensor, Tensor]:
        model, fall = self.model, self.model.reach
        if len(model.constraints.poisson):
            room = self._room[:, model.bins :] / model.constraints.scale
            fall = fall.expand_as(self.theta).index_copy(1, model.constraints.poisson.index, room)
        return fall, self._reach

    def trusted_share(self, step: Tensor) -> Tensor:
        fall = self.jacobian.times(step) / self._room[:, : self.model.bins]
        return fall.amin(1, keepdim=True).clamp(max=-1).reciprocal().neg()

    def hint(self, step: Tensor) -> Tensor:
        return torch.addcmul(self.slope, self._weight, self.jacobian.times(step))

    def slack_scale(self) -> Tensor:
        span = self.theta.abs() + self.model.reach.isfinite()
        gross = sum(block.gross() for block in self._blocks)
        return self.jacobian.mapped(torch.abs).times(span) + gross

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts | None:
        return suspect_starts(self, low, high, thorough)

    def totals_at(self, rows: Tensor, points: Tensor) -> Tensor:
        """Return the bin totals of some rows' models at other points."""
        parts = zip(*(each.split(4 * self.model.chunk) for each in (rows, points)), strict=True)
        found = [self.model.select(part).rates(at) for part, at in parts if len(part)]
        return torch.cat([self.total[:0], *found])

    def bend_along(self, vector: Tensor) -> Tensor:
        """Return Σ w ∇²λ times a vector: the part of the Hessian that need not be positive."""
        return self.hessian_product(vector) - self._gauss_newton(vector) - self.prior * vector

    @cached_property
    def centres(self) -> Tensor:
        """Where its constraint would have each parameter; 0 where there is none."""
        constraints, centres = self.model.constraints, torch.zeros_like(self.theta)
        _, counts, values = self.model.split_data(self.data)
        constraints.poisson.add(centres, counts / constraints.scale)
        constraints.gaussian.add(centres, values)
        return centres

    def stiffness_along(self, shifts: Tensor, free: Tensor) -> Tensor:
        """Return the curvature along shifts of the bin totals, shape (batch, shift, bin).

        The free parameters follow each shift, to second order.
        """
        solve, found = self.preconditioner(free.to(shifts.dtype)), []
        for shift in shifts.unbind(1):
            weighted = shift * self._weight
            coupling = self.jacobian.transposed_times(weighted)
            found.append(dot(shift, weighted) - dot(coupling, solve(coupling)))
        return torch.cat(found, 1).clamp(min=0)

    @cached_property
    def information(self) -> Tensor:
        """The diagonal of JᵀWJ."""
        return self.jacobian.mapped(torch.square).transposed_times(self._weight)

    def lagrangian_slope(self, slope: Tensor) -> Tensor:
        """Return the gradient with other values of w."""
        return self.gradient + self.jacobian.transposed_times(slope - self.slope)

    def _differentiate(self, slope: Tensor) -> None:
        self.jacobian = Jacobian.zeros(self.total, self.model.shared, self.model.local_bin)
        for block in self.varying:
            block.add_jacobian(self.jacobian)
            if not self.direct:
                block.add_diagonal(slope, self._diagonal)
        self.gradient = self.jacobian.transposed_times(self.slope)

    def _add_penalty(self, penalty: Penalty, scarce: Tensor, counts: Tensor) -> None:
        """Keep the totals of bins with next to no events ≥ 0. In others the logarithm does that."""
        barrier = counts.clamp(min=0) * scarce
        value, self.force, curvature = penalty.terms(self.total.where(scarce, math.inf), barrier)
        self.value = self.value + (value - barrier).sum(1)
        # An empty bin is linear. A trace of curvature keeps the step finite.
        trace = (1e-6 / (1 + self.total.abs())).where(scarce, 0.0)
        self.slope, self._weight = self.slope - self.force, self._weight + curvature + trace
        # A step may just cross into the penalty, so that the next one feels it.
        room = 1.01 * self.total + (0.5 - penalty.multiplier) / penalty.stiffness
        own = self._room[:, : self.model.bins]
        own.copy_(room.where(scarce & (curvature == 0), own))

    def _gauss_newton(self, vector: Tensor) -> Tensor:
        return self.jacobian.transposed_times(self._weight * self.jacobian.times(vector))
