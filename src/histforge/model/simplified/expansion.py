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
    ) -> None:
        self.model, self.theta = model, theta
        mu, own, of_signal = model.split_parameters(theta)
        self._counts, auxiliary = model.split_data(data)
        self._t = own @ model.mixing.T
        self._background, self._rise, bend = model.curve(self._t, *model.coefficients)
        signal, log_slope = model.signal.at(of_signal)
        self._signal = mu * signal
        self._room: Tensor | None = None
        self._background_room: Tensor | None = None

        by_mu = signal.expand_as(self._t).unsqueeze(2)[..., : mu.shape[1]]
        parts = [by_mu, self._rise.unsqueeze(2) * model.mixing]
        if of_signal.shape[1]:
            relative = model.signal.by_parameter(log_slope, of_signal.shape[1])
            parts.append(self._signal.unsqueeze(2) * relative)
        self._jacobian = jacobian = torch.cat(parts, 2)

        total = self._signal + self._background
        if model.whitening is None:
            value, slope, weight = self._poisson(total, penalty, hint)
            hessian = (jacobian * weight.unsqueeze(2)).mT @ jacobian
        else:
            residual, white = (total - self._counts) @ model.whitening.T, model.whitening @ jacobian
            value, slope = residual.square().sum(1) / 2, residual @ model.whitening
            hessian = white.mT @ white
        gradient = (slope.unsqueeze(1) @ jacobian).squeeze(1)

        first, last = mu.shape[1], mu.shape[1] + own.shape[1]
        if own.shape[1]:
            value = value + self._add_background(
                gradient[:, first:last], hessian[:, first:last, first:last], slope, bend, penalty
            )
        if of_signal.shape[1]:
            weighted = (slope * signal).unsqueeze(2) * relative
            hessian[:, last:, last:] += mu.unsqueeze(2) * (weighted.mT @ relative)
            hessian[:, 0, last:] += weighted.sum(1)
            hessian[:, last:, 0] += weighted.sum(1)
        pull = theta[:, first:] - auxiliary
        gradient[:, first:] += pull
        hessian.diagonal(0, 1, 2)[:, first:] += 1
        super().__init__(value + pull.square().sum(1) / 2, gradient, hessian, self.force)

    def step_range(self) -> tuple[Tensor, Tensor] | None:
        if not self.model.signal.column.shape[2]:
            return None
        reach = torch.full_like(self.theta[:1], math.inf)
        self.model.split_parameters(reach)[2].fill_(_REACH)
        return reach, reach

    def trusted_share(self, step: Tensor) -> Tensor | None:
        if self._room is None:
            return None
        fall = (self._jacobian @ step.unsqueeze(2)).squeeze(2) / self._room
        if self._background_room is not None:
            own = self.model.split_parameters(step)[1]
            fall = fall.minimum(self._rise * (own @ self.model.mixing.T) / self._background_room)
        return fall.nan_to_num(0).amin(1, keepdim=True).clamp(max=-1).reciprocal().neg()

    def slack_scale(self) -> Tensor:
        scale = self.model.scale.expand_as(self._signal)
        return torch.cat([scale + self._signal.abs(), scale], 1)[:, : self.model.inequality_count]

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts | None:
        """Try the other branches of curves that turn back."""
        model, curve = self.model, self.model.spec.background.curve
        if not model.curved or curve == "barlow":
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
        rough = hint is not None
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

    def _add_background(
        self,
        gradient: Tensor,
        hessian: Tensor,
        slope: Tensor,
        bend: Tensor,
        penalty: Penalty | None,
    ) -> Tensor | float:
        """Add the curves' own curvature and the penalty on B < 0 in place; return its value."""
        model = self.model
        value: Tensor | float = 0.0
        diagonal = slope * bend if model.curved else None
        if penalty is not None and self.force is not None:
            own = Penalty(*(part[:, model.bins :] for part in penalty))
            cost, force, stiffness = own.terms(self._background)
            self.force, value = torch.cat([self.force, force], 1), cost.sum(1)
            room = _room_to_wall(self._background, own)
            self._background_room = room.masked_fill(stiffness > 0, math.inf)
            if force.any():
                gradient -= (force * self._rise) @ model.mixing
                diagonal = (slope - force) * bend + stiffness * self._rise.square()
        if diagonal is not None:
            hessian += (model.mixing.T * diagonal.unsqueeze(1)) @ model.mixing
        return value


def _room_to_wall(slack: Tensor, penalty: Penalty) -> Tensor:
    """Return how far a slack may fall: just into the penalty, so that the next step feels it."""
    return 1.01 * slack + (0.5 - penalty.multiplier) / penalty.stiffness
