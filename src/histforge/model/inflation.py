"""Moves of many parameters at once that multiply one sample many times over.

A small sample with several large variations can grow by their product until it replaces a major
background, and a morph can flip its sign first. No move of one parameter shows such a basin.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.rates import Tables

# The growth of ln(factor) per standard deviation from which a sample may form a basin of its own.
STEEP = 0.7
DISTANCES = (1.0, 1.4, 1.9, 2.5, 3.3)
_LEAST_GROWTH = 3.0
_MOST_WAYS = 100


class Response(NamedTuple):
    """A sample's relative change with each of some parameters at −1 and at +1."""

    columns: NDArray[np.intp]
    down: NDArray[np.float64]
    up: NDArray[np.float64]

    def steepest(self) -> tuple[NDArray[np.float64], float]:
        """Return the unit move that raises the sample most, and by how much."""
        rise = np.maximum(np.maximum(self.up, self.down), 0)
        steepness = float(np.sqrt(rise @ rise))
        return np.where(self.up > self.down, rise, -rise) / (steepness or 1.0), steepness

    def at(self, point: NDArray[np.float64]) -> float:
        """Return the change at a point, along straight lines."""
        alpha = point[self.columns]
        return float(np.abs(alpha) @ np.where(alpha > 0, self.up, self.down))


class SteepSample(NamedTuple):
    """A sample with its multiplicative variations, as logarithms, and its additive ones."""

    member: int
    bins: slice
    nominal: NDArray[np.float64]
    logarithmic: Response
    additive: Response | None


@dataclass(frozen=True, kw_only=True)
class Inflations(Tables):
    """Ways to inflate samples, each at several distances.

    Attributes:
        point: The values of the shared parameters, 0 for those that stay, shape
            (member, way, distance, parameter).
        shift: Roughly what that adds to the bins, shape (member, way, distance, bin).
    """

    point: Tensor
    shift: Tensor


def find_inflations(
    samples: Sequence[SteepSample], members: int, shared: int, bins: int, device: torch.device
) -> Inflations | None:
    """Return the ways to inflate the samples with either sign."""
    ways: list[list[tuple[SteepSample, float]]] = [[] for _ in range(members)]
    for sample in sorted(samples, key=lambda sample: -sample.logarithmic.steepest()[1]):
        if len(ways[sample.member]) < _MOST_WAYS:
            ways[sample.member] += [
                (sample, sign) for sign in ((1, -1) if sample.additive else (1,))
            ]
    if not samples:
        return None
    shape = (members, max(map(len, ways)), len(DISTANCES))
    points, shifts = np.zeros((*shape, shared)), np.zeros((*shape, bins))
    for member, own in enumerate(ways):
        for way, (sample, sign) in enumerate(own):
            for index, distance in enumerate(DISTANCES):
                point = points[member, way, index]
                growth = _move(sample, sign, distance, point)
                if sign * growth > _LEAST_GROWTH:
                    shifts[member, way, index, sample.bins] = sample.nominal * (growth - 1)
    point, shift = (torch.as_tensor(table, device=device) for table in (points, shifts))
    return Inflations(point=point, shift=shift)


def _move(sample: SteepSample, sign: float, distance: float, point: NDArray[np.float64]) -> float:
    """Fill in a point at a distance from 0, and return the sample's factor there."""
    logarithmic, additive = sample.logarithmic, sample.additive
    way, steepness = logarithmic.steepest()
    reach = 0.0
    if additive is not None:
        other_way, slope = Response(
            additive.columns, sign * additive.down, sign * additive.up
        ).steepest()
        # The split of the distance that maximises (slope × reach ± 1) × exp(steepness × rest).
        reaches = np.linspace(0, distance, 12)
        rests = np.sqrt(np.maximum(distance**2 - reaches**2, 0))
        reach = reaches[np.argmax((slope * reaches + sign) * np.exp(steepness * rests))]
        point[additive.columns] = other_way * reach
    point[logarithmic.columns] += way * np.sqrt(max(distance**2 - reach**2, 0))
    point[np.abs(point) < 0.08] = 0
    morph = 1 + additive.at(point) if additive is not None else 1.0
    return morph * float(np.exp(min(logarithmic.at(point), 100)))
