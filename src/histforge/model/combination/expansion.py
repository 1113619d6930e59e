"""A combination to second order, as the sum of its parts' own expansions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from histforge.model.jacobian import contract
from histforge.solver import DenseExpansion, Expansion, Penalty, Restarts

if TYPE_CHECKING:
    from histforge.model.combination.model import CombinedModel, Place

# Outside the domain the value must be positive, and a user's −ln L need not be.
_OUTSIDE_OFFSET = 1e6


class CombinedExpansion(Expansion):
    """A combination around a batch of points."""

    def __init__(
        self,
        model: CombinedModel,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None,
        hint: Tensor | None,
    ) -> None:
        self.model, self.theta = model, theta
        self.value, self.gradient = (-each for each in model.surplus(theta, data))
        self._parts: list[tuple[Place, Expansion]] = []
        term = entry = 0
        for place, own_theta, own_data in model.split(theta, data):
            own_penalty = None
            if penalty is not None and place.inequalities:
                own_penalty = Penalty(*(p.narrow(1, term, place.inequalities) for p in penalty))
            # An empty hint, as at the start of a fit, stays empty.
            own_hint = None if hint is None else hint[:, entry : entry + place.hints]
            term, entry = term + place.inequalities, entry + place.hints
            part = place.model.expand(own_theta, own_data, own_penalty, own_hint)
            self._parts.append((place, part))
            self.value = self.value + part.value
            self.gradient.index_add_(1, place.columns, part.gradient)
        if outside := [part.outside for _, part in self._parts if part.outside is not None]:
            self.outside = torch.stack(outside).any(0)
            self.value = self.value + _OUTSIDE_OFFSET * self.outside
        if forces := [part.force for _, part in self._parts if part.force is not None]:
            self.force = torch.cat(forces, 1)

    def hessian_product(self, vector: Tensor) -> Tensor:
        product = -self.model.surplus_curvature * vector
        for place, part, own in self._split(vector):
            product.index_add_(1, place.columns, part.hessian_product(own))
        return product

    def hessian(self) -> Tensor:
        hessian = torch.diag_embed(-self.model.surplus_curvature).repeat(len(self.theta), 1, 1)
        for place, part in self._parts:
            hessian[:, place.columns.unsqueeze(1), place.columns] += part.hessian()
        return hessian

    def preconditioner(self, free: Tensor) -> Callable[[Tensor], Tensor]:
        """Join the parts' own solves through their Schur complements on the shared parameters."""
        links = self.model.links
        eliminated = [_Eliminated(place, part, own) for place, part, own in self._split(free)]
        schur = torch.diag_embed(-self.model.surplus_curvature[:, links]).repeat(len(free), 1, 1)
        for each in eliminated:
            schur[:, each.place.link_places.unsqueeze(1), each.place.link_places] += each.schur
        solve_links = DenseExpansion(self.value, self.gradient, schur).preconditioner(
            free[:, links]
        )

        def solve(vector: Tensor) -> Tensor:
            right = vector[:, links]
            alone = [each.alone(vector) for each in eliminated]
            for each, step in zip(eliminated, alone, strict=True):
                pull = contract(step[:, each.place.links], each.schur)
                right.index_add_(1, each.place.link_places, pull)
            linked, result = solve_links(right), torch.empty_like(vector)
            for each, step in zip(eliminated, alone, strict=True):
                result.index_copy_(1, each.place.columns, each.following(step, linked))
            return result.index_copy_(1, links, linked)

        return solve

    def damp(self, damping: Tensor) -> None:
        for _, part in self._parts:
            part.damp(damping)

    def stretch(self, step: Tensor) -> Tensor:
        return torch.cat([part.stretch(own) for _, part, own in self._split(step)], 1).amax(1, True)

    def step_range(self) -> tuple[Tensor, Tensor]:
        fall, rise = (torch.full_like(self.theta, math.inf) for _ in range(2))
        for place, part in self._parts:
            for joint, own in zip((fall, rise), part.step_range() or (), strict=False):
                joint[:, place.columns] = joint[:, place.columns].minimum(own)
        return fall, rise

    def trusted_share(self, step: Tensor) -> Tensor | None:
        shares = [part.trusted_share(own) for _, part, own in self._split(step)]
        known = [share for share in shares if share is not None]
        return torch.cat(known, 1).amin(1, keepdim=True) if known else None

    def hint(self, step: Tensor) -> Tensor:
        return torch.cat([part.hint(own) for _, part, own in self._split(step)], 1)

    def slack_scale(self) -> Tensor:
        return torch.cat(
            [part.slack_scale() for _, part in self._parts if part.force is not None], 1
        )

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts | None:
        found = []
        budget = torch.stack([part.value for _, part in self._parts]).clamp(min=0).sum(0)
        for place, part, gradient in self._split(self.gradient):
            # The point is a minimum of the sum alone, and another may cost all that the sum does.
            part.value, part.gradient = budget, gradient
            own = part.restarts(low[:, place.columns], high[:, place.columns], thorough)
            if own is not None:
                point = self.theta[own.owner].index_copy_(1, place.columns, own.point)
                found.append(Restarts(own.owner, point))
        return Restarts(*map(torch.cat, zip(*found, strict=True))) if found else None

    def _split(self, by_parameter: Tensor) -> Iterator[tuple[Place, Expansion, Tensor]]:
        for place, part in self._parts:
            yield place, part, by_parameter.index_select(1, place.columns)


class _Eliminated:
    """One part's preconditioner, with the parameters that it alone has solved for.

    Attributes:
        schur: Its stiffness in the shared parameters, shape (batch, link, link).
    """

    def __init__(self, place: Place, part: Expansion, free: Tensor) -> None:
        self.place, self._solve = place, part.preconditioner(free)
        units = free.new_zeros(len(place.links), *free.shape)
        units[torch.arange(len(units), device=free.device), :, place.links] = 1.0
        for unit in units:
            unit.copy_(self._solve(unit))
        self._response = units.transpose(0, 1)
        covariance = self._response[:, :, place.links] + torch.diag_embed(1 - free[:, place.links])
        self.schur = torch.linalg.inv_ex(covariance).inverse

    def alone(self, vector: Tensor) -> Tensor:
        """Return the part's solution for the forces on its own parameters."""
        return self._solve(vector[:, self.place.columns].index_fill_(1, self.place.links, 0.0))

    def following(self, alone: Tensor, linked: Tensor) -> Tensor:
        """Return that solution once the shared parameters are moved to their joint one."""
        gap = linked[:, self.place.link_places] - alone[:, self.place.links]
        return alone + contract(contract(gap, self.schur), self._response)
