"""The posterior density in coordinates that have no bounds."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from histforge.inference.bayes.priors import LogDensity
from histforge.inference.fitter import Fits
from histforge.model import BinnedModel, Model
from histforge.model.combination import CombinedModel


class State(NamedTuple):
    """A batch of points, with minus the log posterior, shape (batch, 1), and its gradient."""

    position: Tensor
    energy: Tensor
    gradient: Tensor

    def where(self, keep: Tensor, other: State) -> State:
        """Return these points where `keep`, shape (batch, 1), holds, and else the other ones."""
        return State(*(torch.where(keep, *pair) for pair in zip(self, other, strict=True)))


class Target:
    """The posterior over the free parameters, each of which is a softly clamped position.

    The clamp is the identity away from the bounds, so the correlations of the fit still hold,
    and an exponential within `softness` of them, so no chain ever meets one.
    """

    def __init__(
        self, model: Model, fits: Fits, softness: Tensor, log_prior: LogDensity | None
    ) -> None:
        self.model, self.data, self._log_prior = model, fits.data, log_prior
        self.columns = (fits.low < fits.high)[0].nonzero()[:, 0]
        self.poi = self.columns.tolist().index(model.poi_index)
        self._held = fits.low
        self._low, self._high = fits.low[:, self.columns], fits.high[:, self.columns]
        self._softness = softness[self.columns]

    def parameters(self, position: Tensor) -> Tensor:
        """Return all the model's parameters at a batch of positions."""
        below, above = self._distances(position)
        # Unlike a difference of two softplus functions, this keeps its digits next to a bound.
        rounding = logsigmoid(above.abs()) - logsigmoid(below.abs())
        free = torch.addcmul(position.clamp(self._low, self._high), rounding, self._softness)
        return self._held.expand(len(free), -1).index_copy(1, self.columns, free)

    def at(self, position: Tensor) -> State:
        """Evaluate at a batch of positions. The energy is infinite where the posterior is 0."""
        theta = self.parameters(position)
        parts = [
            self.model.value_and_gradient(part, self.data.expand(len(part), -1))
            # With no Jacobian, more points fit in the cache than in a fit.
            for part in theta.tensor_split(math.ceil(len(theta) / (3 * self.model.chunk)))
        ]
        value, gradient = map(torch.cat, zip(*parts, strict=True))
        gradient = gradient.index_select(1, self.columns)
        if self._log_prior is not None:
            log_prior, slope = self._prior(self._log_prior, theta[:, self.model.poi_index])
            value = value - log_prior
            gradient[:, self.poi] -= slope
        below, above = self._distances(position)
        log_slope = logsigmoid(below) + logsigmoid(above)
        push = (below.sigmoid() - above.sigmoid()) / self._softness
        gradient = torch.addcmul(push, gradient, self._slope(log_slope))
        energy = (value - log_slope.sum(1) + 0 * gradient.sum(1)).unsqueeze(1)
        return State(position, energy.nan_to_num(math.inf, math.inf, math.inf), gradient)

    def precision(self, position: Tensor, hessian: Tensor) -> Tensor:
        """Return the Hessians of the energy, roughly, from the model's at the same points."""
        below, above = self._distances(position)
        slope = self._slope(logsigmoid(below) + logsigmoid(above))
        bend = sum(side.sigmoid() * (-side).sigmoid() for side in (below, above))
        block = hessian[:, self.columns][:, :, self.columns]
        outer = slope.unsqueeze(1) * slope.unsqueeze(2)
        return block * outer + torch.diag_embed(bend / self._softness**2)

    def crossed_wall(self, position: Tensor) -> Tensor:
        """Return the inequality that each position violates most, or −1."""
        least, wall = _walls(self.model, self.parameters(position), self.data).min(1)
        return wall.where(least < 0, -1)

    def wall_normal(self, position: Tensor, wall: Tensor) -> Tensor:
        """Return the gradient of one inequality at each position."""
        theta = self.parameters(position)
        with torch.inference_mode(False), torch.enable_grad():
            theta = theta.clone().requires_grad_()
            slack = _walls(self.model, theta, self.data.clone()).gather(1, wall.clone()[:, None])
            (gradient,) = torch.autograd.grad(slack.sum() + 0 * theta.sum(), theta)
        below, above = self._distances(position)
        return gradient[:, self.columns] * self._slope(logsigmoid(below) + logsigmoid(above))

    def _distances(self, position: Tensor) -> tuple[Tensor, Tensor]:
        return (position - self._low) / self._softness, (self._high - position) / self._softness

    def _slope(self, log_slope: Tensor) -> Tensor:
        return log_slope.exp() * -((self._low - self._high) / self._softness).expm1()

    def _prior(self, log_prior: LogDensity, poi: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log prior and its slope, which only steers proposals and so may be rough."""
        room = (poi - self._low[0, self.poi]).minimum(self._high[0, self.poi] - poi)
        step = (1e-4 * room.minimum(self._softness[self.poi])).cpu().numpy()
        values = poi.cpu().numpy() + np.multiply.outer([-1.0, 0.0, 1.0], step)
        before, here, after = log_prior(values.ravel()).reshape(3, -1)
        with np.errstate(all="ignore"):
            slope = np.nan_to_num((after - before) / (2 * step), posinf=0.0, neginf=0.0)
        return self.model.tensor(here), self.model.tensor(slope)


def _walls(model: Model, theta: Tensor, data: Tensor) -> Tensor:
    """Return what is ≥ 0 wherever the likelihood is positive, shape (batch, at least 1)."""
    data = data.expand(len(theta), -1)
    if isinstance(model, CombinedModel):
        return torch.cat([_walls(place.model, *own) for place, *own in model.split(theta, data)], 1)
    slack = model.rates(theta) if isinstance(model, BinnedModel) else model.slack(theta, data)
    return torch.ones_like(theta[:, :1]) if slack is None else slack
