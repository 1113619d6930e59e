"""The Neyman construction with likelihood-ratio ordering, one tested point at a time."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr

from histforge.errors import FitError
from histforge.inference.best_fit import BestFit
from histforge.inference.grids import Array
from histforge.inference.toys.ensemble import Ensemble, ToyRunner
from histforge.inference.toys.experiment import RESOLUTION
from histforge.inference.toys.ratios import ProfileRatio
from histforge.inference.toys.tails import Distribution, ToyCounts

# How many σ a p-value must lie from the threshold for its point to be clearly in or out.
_CLEAR = 3.0
_ROUNDS, _POINTS_PER_ROUND = 3, 5
_MOST_EXTENSIONS = 8
# Toys whose statistics are held in memory at once.
_TOYS_AT_ONCE = 2**22


class Node(NamedTuple):
    """The test of one point: the observed statistic, its critical value and its p-value."""

    point: tuple[float, ...]
    statistic: float
    critical: float
    p_value: float
    counts: ToyCounts


class Belt:
    """Tests of some parameters, with toys drawn at the conditional fits to the observed data."""

    def __init__(
        self, best: BestFit, columns: Tensor, cl: float, toys: int, runner: ToyRunner
    ) -> None:
        self.best, self.columns, self.cl, self.toys, self.runner = best, columns, cl, toys, runner
        self.nodes: list[Node] = []

    def test(self, points: Array) -> None:
        """Add a node for each row of values."""
        size = max(1, _TOYS_AT_ONCE // self.toys)
        for start in range(0, len(points), size):
            self._test(points[start : start + size])

    def find_end(self, side: int, refine: bool) -> tuple[float | None, float]:
        """Return the outermost accepted value of one parameter, below (−1) or above (+1).

        Returns:
            The end, or None if the tested points do not reach it, and its Monte Carlo error.
        """
        column = self.columns[0]
        boundary = float((self.best.high if side > 0 else self.best.low)[column])
        for _ in range(_MOST_EXTENSIONS * refine):
            x, z = self._ordered(side)
            if z[-1] < -_CLEAR or x[-1] == boundary:
                break
            further = x[-1] + (x[-1] - x[0]) * np.array([0.15, 0.3, 0.5])
            self.test(np.unique(further.clip(*sorted((x[-1], boundary))))[:, None])
        for _ in range(_ROUNDS * refine):
            x, z = self._unsettled(side)
            if len(x) > 1:
                self.test(np.linspace(x[0], x[-1], _POINTS_PER_ROUND + 2)[1:-1, None])
        x, z = self._unsettled(side)
        if z[-1] > 0:
            return (boundary, 0.0) if x[-1] == boundary else (None, math.nan)
        # Noise scatters accepted points among rejected ones, so the end is found by their length.
        lengths = np.diff(np.concatenate([x[:1], (x[1:] + x[:-1]) / 2, x[-1:]]))
        chance = ndtr(torch.from_numpy(z)).numpy()
        step = np.diff(x)[np.flatnonzero(z > 0).max(initial=0)] if len(x) > 1 else 0.0
        variance = lengths**2 @ (chance * (1 - chance)) + step**2 / 12
        return float(x[0] + lengths @ (z > 0)), math.sqrt(variance)

    def _ordered(self, side: int) -> tuple[Array, Array]:
        """Return the tested values going outwards, and by how many σ each is accepted."""
        values = [(node.point[0], node.p_value) for node in self.nodes]
        x, p = np.array(sorted(values, reverse=side < 0)).T
        return x, (p - (1 - self.cl)) / math.sqrt(self.cl * (1 - self.cl) / self.toys)

    def _unsettled(self, side: int) -> tuple[Array, Array]:
        """Return the values from the last clearly accepted one to where all are clearly out."""
        x, z = self._ordered(side)
        inner = np.flatnonzero(z > _CLEAR).max(initial=int(z.argmax()))
        outer = np.flatnonzero(z >= -_CLEAR).max(initial=inner) + 1
        return x[inner : outer + 1], z[inner : outer + 1]

    def _test(self, points: Array) -> None:
        best, values = self.best, self.best.model.tensor(points)
        fits = best.predicted(self.columns.expand(len(points), -1), values)
        minimum = best.lowest(fits)
        statistics = best.rise(fits, minimum).tolist()
        for point, statistic in zip(points.tolist(), statistics, strict=True):
            if math.isnan(statistic):
                raise FitError(f"The fit at {point} did not converge. Test a narrower range.")
        # A point that cannot give the observed data is rejected with no toys.
        possible = [row for row, statistic in enumerate(statistics) if statistic < math.inf]
        ensembles = [
            Ensemble(
                minimum.point[row],
                self.toys,
                _two_sided_ratio(best, self.columns, minimum.point[row]),
                len(self.nodes) + row,
            )
            for row in possible
        ]
        found = dict(zip(possible, self.runner.run(best.model, ensembles), strict=True))
        for row, (point, statistic) in enumerate(zip(points.tolist(), statistics, strict=True)):
            node = Node(tuple(point), statistic, math.nan, 0.0, ToyCounts(0))
            if row in found:
                toys = Distribution.of(found.pop(row), RESOLUTION)
                p_value = toys.hits(statistic) / self.toys
                node = Node(node.point, statistic, toys.quantile(self.cl), p_value, toys.counts)
            self.nodes.append(node)


def _two_sided_ratio(best: BestFit, columns: Tensor, point: Tensor) -> ProfileRatio:
    """Return the statistic that tests some parameters at their values in a point."""
    return ProfileRatio(
        start=point,
        basins=best.basins.of(0),
        columns=columns,
        values=point[columns],
        low=best.low,
        high=best.high,
    )
