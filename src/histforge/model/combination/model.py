"""The product of likelihoods of different kinds."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError, Problem, quantity
from histforge.model.base import Model
from histforge.model.combination.expansion import CombinedExpansion
from histforge.model.combination.naming import (
    Part,
    joint_groups,
    joint_parameters,
    require_same_constraint,
)
from histforge.solver import Penalty


class Place(NamedTuple):
    """Where one model lies in a combination.

    Attributes:
        columns: The position of each of its parameters, and `data` that of each of its data.
        links: Its own positions of the parameters that other models have too.
        link_places: Their positions among all such parameters.
        inequalities: How many terms it has in the penalty, and `hints` in the solver's hint.
    """

    model: Model
    columns: Tensor
    data: Tensor
    links: Tensor
    link_places: Tensor
    inequalities: int
    hints: int


class CombinedModel(Model):
    """Made by `combine_models`. Its data are those of each part, less repeated auxiliary data.

    Attributes:
        parts: The models with their labels. Binned ones are merged into the first.
        links: The positions of the parameters that several parts have.
    """

    def __init__(self, parts: Sequence[Part], poi: str | None) -> None:
        first = parts[0].model
        repeats = _repeated_constraints(parts)
        positions = _data_positions(parts, repeats)
        every = np.concatenate(positions)
        kept = np.unique(every, return_index=True)[1]
        observed = torch.cat([part.model.observed[0] for part in parts])[kept.tolist()]
        super().__init__(joint_parameters(parts, poi), observed, poi, first.device, first.threads)
        self.parts, self.groups, self._kept = tuple(parts), joint_groups(parts), self._index(kept)
        self.chunk = min(part.model.chunk for part in parts)
        self.unimodal = all(part.model.unimodal for part in parts)
        self.can_floor = any(part.model.can_floor for part in parts)
        self.asimov_is_best_fit = all(part.model.asimov_is_best_fit for part in parts)

        column_of = {name: column for column, name in enumerate(self.names)}
        columns = [[column_of[name] for name in part.names.values()] for part in parts]
        links = (np.bincount(np.concatenate(columns).astype(int)) > 1).nonzero()[0].tolist()
        self.links = self._index(links)
        self.places = tuple(
            self._place(part.model, own, data, links)
            for part, own, data in zip(parts, columns, positions, strict=True)
        )
        self._repeat_columns = self._index([column_of[each.name] for each in repeats])
        self._repeat_data = self._index([positions[each.part][each.datum] for each in repeats])
        self._repeat_precision = self.tensor([each.sigma**-2 for each in repeats])
        self.surplus_curvature = self._by_parameter(self._repeat_precision.unsqueeze(0))
        kinks = torch.zeros_like(self.fixed)
        for place in self.places:
            if place.model.kinks is not None:
                kinks[:, place.columns] |= place.model.kinks
        self.kinks = kinks if kinks.any() else None

    def __repr__(self) -> str:
        labels = ", ".join(part.label for part in self.parts)
        sizes = f"{quantity(len(self.names), 'parameter')}, POI {self.poi!r}"
        return f"<CombinedModel of {labels}: {sizes}, on {self.device}>"

    def nll(self, theta: Tensor, data: Tensor | None = None) -> Tensor:
        data = self.observed.expand(len(theta), -1) if data is None else data
        total = sum(place.model.nll(*own) for place, *own in self.split(theta, data))
        constant = (2 * math.pi / self._repeat_precision).log().sum() / 2
        return total - self.surplus(theta, data)[0] - constant

    def half_deviance(self, theta: Tensor, data: Tensor) -> Tensor:
        total = sum(place.model.half_deviance(*own) for place, *own in self.split(theta, data))
        return total - self.surplus(theta, data)[0]

    def asimov_minimum(self, theta: Tensor, data: Tensor) -> Tensor:
        total = sum(place.model.asimov_minimum(*own) for place, *own in self.split(theta, data))
        return total - self.surplus(theta, data)[0]

    def expected_data(self, theta: Tensor) -> Tensor:
        data = [place.model.expected_data(theta[..., place.columns]) for place in self.places]
        return torch.cat(data, -1)[..., self._kept]

    def sample(self, theta: Tensor, generator: np.random.Generator) -> Tensor:
        data = [place.model.sample(theta[..., place.columns], generator) for place in self.places]
        return torch.cat(data, -1)[..., self._kept]

    def inequalities(self, data: Tensor) -> int:
        # The penalty keeps one layout, whichever rows of a batch are left.
        needed = any(place.model.inequalities(data[:, place.data]) for place in self.places)
        return sum(place.inequalities for place in self.places) if needed else 0

    def expand(
        self,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None = None,
        hint: Tensor | None = None,
    ) -> CombinedExpansion:
        return CombinedExpansion(self, theta, data, penalty, hint)

    def value_and_gradient(self, theta: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = (-each for each in self.surplus(theta, data))
        for place, *own in self.split(theta, data):
            own_value, own_gradient = place.model.value_and_gradient(*own)
            value = value + own_value
            gradient.index_add_(1, place.columns, own_gradient)
        return value, gradient

    def split(self, theta: Tensor, data: Tensor) -> Iterator[tuple[Place, Tensor, Tensor]]:
        """Yield each model's place, parameters and data."""
        for place in self.places:
            yield place, theta.index_select(-1, place.columns), data.index_select(-1, place.data)

    def surplus(self, theta: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the constraint terms that the parts repeat, and its gradient."""
        offset = theta[..., self._repeat_columns] - data[..., self._repeat_data]
        slope = offset * self._repeat_precision
        return (offset * slope).sum(-1) / 2, self._by_parameter(slope)

    def with_data(self, data: Any) -> Self:
        model = super().with_data(data)
        model.places = tuple(
            place._replace(model=place.model.with_data(model.observed[:, place.data]))
            for place in self.places
        )
        pairs = zip(self.parts, model.places, strict=True)
        model.parts = tuple(part._replace(model=place.model) for part, place in pairs)
        return model

    def floor_cost(self, theta: Tensor, data: Tensor) -> Tensor:
        costs = [place.model.floor_cost(*own) for place, *own in self.split(theta, data)]
        return torch.stack(costs).sum(0)

    def curved_parameters(self) -> Tensor:
        curved = torch.zeros_like(self.fixed[0])
        for place in self.places:
            curved[place.columns] |= place.model.curved_parameters()
        return curved

    def constraint_centres(self) -> Tensor:
        centres = self.init.clone()
        for place in self.places:
            model, priors = place.model, place.model.priors()
            own = self._index([i for i, name in enumerate(model.names) if name in priors])
            centres[:, place.columns[own]] = model.constraint_centres()[:, own]
        return centres

    def priors(self) -> dict[str, tuple[float, float]]:
        return {
            part.names[name]: prior
            for part in self.parts
            for name, prior in part.model.priors().items()
        }

    def bin_labels(self) -> dict[str, slice]:
        labels, start = {}, 0
        for part, place in zip(self.parts, self.places, strict=True):
            positions = place.data.tolist()
            for name, bins in part.model.bin_labels().items():
                # A model that does not tell its auxiliary data apart lists repeated ones here.
                if own := [position for position in positions[bins] if position >= start]:
                    labels[part.channels[name]] = slice(own[0], own[-1] + 1)
            start = max(start - 1, *positions) + 1
        return labels

    def diagnose(self, theta: Tensor, data: Tensor) -> str:
        for part, (place, *own) in zip(self.parts, self.split(theta, data), strict=True):
            if cause := place.model.diagnose(*own):
                return f"in {part.label!r}, {cause}"
        return ""

    def poisson_data(self) -> Tensor:
        return torch.cat([place.model.poisson_data() for place in self.places])[self._kept]

    def poi_problem(self) -> Problem | None:
        problems = [part.model.poi_problem() for part in self.parts if part.model.poi]
        return super().poi_problem() or (problems[0] if problems and all(problems) else None)

    def _place(self, model: Model, columns: list[int], data: Any, links: list[int]) -> Place:
        own = [position for position, column in enumerate(columns) if column in links]
        with model.running():
            hints = model.expand(model.init, model.observed).hint(0 * model.init).shape[1]
        return Place(
            model,
            self._index(columns),
            self._index(data),
            self._index(own),
            self._index([links.index(columns[position]) for position in own]),
            max(model.inequalities(model.observed), model.inequalities(0 * model.observed)),
            hints,
        )

    def _by_parameter(self, by_repeat: Tensor) -> Tensor:
        zeros = by_repeat.new_zeros(*by_repeat.shape[:-1], len(self.names))
        return zeros.index_add(-1, self._repeat_columns, by_repeat)

    def _index(self, positions: Any) -> Tensor:
        return torch.as_tensor(positions, dtype=torch.long, device=self.device)


class _Repeat(NamedTuple):
    """A constraint in one part that an earlier part has already. Data count within their part."""

    name: str
    sigma: float
    part: int
    datum: int
    first_part: int
    first_datum: int


def _repeated_constraints(parts: Sequence[Part]) -> list[_Repeat]:
    holders: dict[str, tuple[int, str, tuple[float, float]]] = {}
    repeats = []
    for index, part in enumerate(parts):
        for own_name, prior in part.model.priors().items():
            name = part.names[own_name]
            first, first_name, first_prior = holders.setdefault(name, (index, own_name, prior))
            if first != index:
                require_same_constraint(name, (parts[first].label, part.label), first_prior, prior)
                datum = _auxiliary_datum(part, own_name, *prior)
                first_datum = _auxiliary_datum(parts[first], first_name, *prior)
                repeats.append(_Repeat(name, prior[1], index, datum, first, first_datum))
    return repeats


def _auxiliary_datum(part: Part, name: str, centre: float, sigma: float) -> int:
    """Return the datum that measures one parameter alone, with a Gaussian of the given width.

    It is the one that follows the parameter in Asimov data, and whose shift pulls on no other.
    """
    model, column = part.model, part.model.names.index(name)
    with model.running():
        theta = model.init.repeat(2, 1)
        theta[:, column] += model.tensor([0.011, 0.023]) * sigma
        data = model.expected_data(theta)
        follows = ((data - theta[:, [column]]).abs() < 1e-9 * sigma).all(0)
        follows &= (model.observed[0] - centre).abs() < 1e-9 * sigma
        for datum in reversed(follows.nonzero()[:, 0].tolist()):
            shifts, shifted = model.tensor([0.0, 0.5, -0.25]), data[:1].repeat(3, 1)
            shifted[:, datum] += sigma * shifts
            gradient = model.value_and_gradient(theta[:1].repeat(3, 1), shifted)[1]
            error = (gradient - gradient[0]) * sigma
            error[:, column] += shifts
            if (error.abs() < 1e-6).all():
                return int(datum)
    raise InputError.of(
        f"{name!r} cannot be shared: in {part.label!r} its constraint is not a Gaussian of its "
        "own, with an auxiliary datum that moves in Asimov data and toys",
        'Do not share it. A simplified likelihood must not have convention="spey"',
    )


def _data_positions(parts: Sequence[Part], repeats: Sequence[_Repeat]) -> list[list[int]]:
    """Return, by part, where each of its data lies among those of the combination."""
    positions: list[list[int]] = []
    count = 0
    for index, part in enumerate(parts):
        known = {
            r.datum: positions[r.first_part][r.first_datum] for r in repeats if r.part == index
        }
        positions.append([])
        for datum in range(part.model.observed.shape[1]):
            positions[-1].append(known.get(datum, count))
            count += datum not in known
    return positions
