"""The half deviance of a simplified likelihood to second order, in closed form.

A bin's total is μ s + B(t) with t = L θ. With w and W the derivatives of its term, and v those
with the force of B ≥ 0 added, the Hessian is JᵀWJ + Lᵀ diag(v B″) L + 1, plus w times the
second derivatives of the signal.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from histforge.model.jacobian import contract
from histforge.model.simplified.curves import other_branches
from histforge.model.terms import SCARCE, expand_poisson
from histforge.solver import DenseExpansion, Penalty, Restarts

if TYPE_CHECKING:
    from histforge.model.simplified.model import SimplifiedModel

# The share of a total that one step may take away, to first order.
_LARGEST_FALL = 0.9
# The furthest that a parameter in an exponent moves in one step.
_REACH = 2.0


class SimplifiedExpansion(DenseExpansion):
    """A simplified likelihood around a batch of points."""

    def __init__(
        self,
        model: SimplifiedModel,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None,
        hint: Tensor | None,
        second_order: bool = True,
    ) -> None:
        self.model, self.theta = model, theta
        self._mu, own, of_signal = model.split_parameters(theta)
        self._counts, auxiliary = model.split_data(data)
        self._t = own @ model.mixing.T
        self._background, self._rise, bend = model.curve(self._t, *model.coefficients)
        self._per_mu, log_slope = model.signal.at(of_signal)
        self._relative = model.signal.by_parameter(log_slope, of_signal.shape[1])
        self._signal = self._mu.sum(1, keepdim=True) * self._per_mu
        self._room: Tensor | None = None
        self._background_room: Tensor | None = None

        total = self._signal + self._background
        if model.whitening is None:
            value, slope, weight = self._poisson(total, penalty, hint)
        else:
            residual = (total - self._counts) @ model.whitening.T
            value, slope, weight = residual.square().sum(1) / 2, residual @ model.whitening, None
        by_background, by_t = slope, slope * bend if model.is_curved else None
        if penalty is not None and own.shape[1]:
            cost, force, stiffness = self._background_penalty(penalty)
            if cost.any() or force.any():
                value, by_background = value + cost.sum(1), slope - force
                by_t = by_background * bend + stiffness * self._rise.square()
        parts = [
            (slope * self._per_mu).sum(1, keepdim=True)[:, : self._mu.shape[1]],
            (by_background * self._rise) @ model.mixing,
            contract(slope * self._signal, self._relative),
        ]
        gradient, pull = torch.cat(parts, 1), theta[:, self._mu.shape[1] :] - auxiliary
        gradient[:, self._mu.shape[1] :] += pull
        hessian = self._second_derivatives(slope, weight, by_t) if second_order else gradient[:0]
        super().__init__(value + pull.square().sum(1) / 2, gradient, hessian, self.force)

    def impossible(self) -> Tensor:
        """Return which points have a negative yield, or events where none are expected."""
        negative = (self._background + self._signal.clamp(max=0) < 0).any(1)
        negative &= self.model.whitening is None
        return negative if self.outside is None else negative | self.outside

    def step_range(self) -> tuple[Tensor, Tensor] | None:
        if not self.model.signal.column.shape[2]:
            return None
        reach = torch.full_like(self.theta[:1], math.inf)
        self.model.split_parameters(reach)[2].fill_(_REACH)
        return reach, reach

    def trusted_share(self, step: Tensor) -> Tensor | None:
        if self._room is None:
            return None
        fall = contract(step, self._jacobian.mT) / self._room
        if self._background_room is not None:
            own = self.model.split_parameters(step)[1]
            fall = fall.minimum(self._rise * (own @ self.model.mixing.T) / self._background_room)
        return fall.nan_to_num(0).amin(1, keepdim=True).clamp(max=-1).reciprocal().neg()

    def hint(self, step: Tensor) -> Tensor:
        """Tell the next expansion only that it is not the fit's first."""
        return torch.zeros_like(self.value).unsqueeze(1)

    def slack_scale(self) -> Tensor:
        scale = self.model.scale.expand_as(self._signal)
        return torch.cat([scale + self._signal.abs(), scale], 1)[:, : self.model.inequality_count]

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts | None:
        """Try the other branches of curves that turn back."""
        model, curve = self.model, self.model.spec.background.curve
        if not model.is_curved or curve == "barlow":
            return None
        jump = other_branches(curve, self._t, *model.coefficients[1:]) - self._t
        attempt, owner, bin_ = jump.isfinite().nonzero().unbind(1)
        if not len(owner):
            return None
        # The shortest move that changes one bin's t is along that bin's row.
        point, rows = self.theta[owner], model.mixing[bin_]
        move = (jump[attempt, owner, bin_] / rows.square().sum(1)).unsqueeze(1) * rows
        model.split_parameters(point)[1].add_(move)
        return Restarts(owner, point)

    def _poisson(
        self, total: Tensor, penalty: Penalty | None, hint: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the sum of the bins' terms, and their derivatives. Scarce totals stay ≥ 0."""
        counts, scarce = self._counts, self._counts < SCARCE
        rough = hint is not None and not hint.shape[1]
        terms = expand_poisson(total, counts.masked_fill(scarce, 0.0) if penalty else counts, rough)
        value, slope, weight = terms[:3]
        self._room = _LARGEST_FALL * total
        for unlimited in (terms.outside, terms.empty):
            if unlimited is not None:
                self._room.masked_fill_(unlimited, math.inf)
        if terms.outside is not None:
            self.outside = terms.outside.any(1)
        if penalty is None:
            return value.sum(1), slope, weight
        own = Penalty(*(part[:, : self.model.bins] for part in penalty))
        if not scarce.any():
            self.force = torch.zeros_like(total)
            return value.sum(1), slope, weight
        barrier = counts.clamp(min=0) * scarce
        cost, self.force, stiffness = own.terms(total.where(scarce, math.inf), barrier)
        self._room = _room_to_wall(total, own).where(scarce & (stiffness == 0), self._room)
        # An empty bin is linear. A trace of curvature keeps the step finite.
        trace = (1e-6 / (1 + total.abs())).where(scarce, 0.0)
        return (value + cost - barrier).sum(1), slope - self.force, weight + stiffness + trace

    def _background_penalty(self, penalty: Penalty) -> tuple[Tensor, Tensor, Tensor]:
        """Return the value, the force and the curvature of the terms that keep B ≥ 0."""
        own = Penalty(*(part[:, self.model.bins :] for part in penalty))
        cost, force, stiffness = own.terms(self._background)
        self.force = force if self.force is None else torch.cat([self.force, force], 1)
        room = _room_to_wall(self._background, own)
        self._background_room = room.masked_fill(stiffness > 0, math.inf)
        return cost, force, stiffness

    def _second_derivatives(
        self, slope: Tensor, weight: Tensor | None, by_t: Tensor | None
    ) -> Tensor:
        """Return the Hessian. `by_t` is the curvature in each bin's t that JᵀWJ leaves out."""
        model, relative, first = self.model, self._relative, self._mu.shape[1]
        last = first + model.mixing.shape[1]
        parts = [
            self._per_mu.expand_as(slope).unsqueeze(2)[..., :first],
            self._rise.unsqueeze(2) * model.mixing,
            self._signal.unsqueeze(2) * relative,
        ]
        self._jacobian = jacobian = torch.cat(parts, 2)
        white = jacobian if model.whitening is None else model.whitening @ jacobian
        hessian = (white if weight is None else white * weight.unsqueeze(2)).mT @ white
        if by_t is not None:
            hessian[:, first:last, first:last] += (model.mixing.T * by_t[:, None]) @ model.mixing
        if relative.shape[2]:
            weighted = (slope * self._per_mu).unsqueeze(2) * relative
            hessian[:, last:, last:] += self._mu.unsqueeze(2) * (weighted.mT @ relative)
            hessian[:, 0, last:] += weighted.sum(1)
            hessian[:, last:, 0] += weighted.sum(1)
        hessian.diagonal(0, 1, 2)[:, first:] += 1
        return hessian


def _room_to_wall(slack: Tensor, penalty: Penalty) -> Tensor:
    """Return how far a slack may fall: just into the penalty, so that the next step feels it."""
    return 1.01 * slack + (0.5 - penalty.multiplier) / penalty.stiffness
