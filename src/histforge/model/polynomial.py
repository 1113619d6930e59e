"""Interpolation code 4: factors that are polynomials for |α| < 1 and exponentials beyond.

The polynomial can pass through zero, so the factors are multiplied, never summed as logarithms.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.rates import TINY, Factors, Inflations, Jacobian, Piece, contract

# A factor of 0 means its limit from above. This is as good, and keeps the logarithm finite.
LEAST_FACTOR = 1e-30
# The growth of ln(factor) per standard deviation from which a sample may form a basin of its own.
_STEEP = 0.7
_INFLATION_DISTANCES = (1.0, 1.5, 2.2, 3.2)
_POWERS = np.arange(7.0)
_DIFFERENTIATE = np.diag(_POWERS[1:], 1)
# Turns value less 1, slope and curvature at α = +1 and −1 into the coefficients of α to α⁶.
_MATCH = np.linalg.inv(
    [
        (end**_POWERS @ np.linalg.matrix_power(_DIFFERENTIATE, order))[1:]
        for end in (1.0, -1.0)
        for order in range(3)
    ]
)


def coefficients(low: NDArray[np.float64], high: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return, for each pair of factors, what turns the 9 features of α into f, f′ and f″.

    Beyond ±1 these are relative to the exponential, so f is 1. The shape is (pair, 9, 3).
    """
    low, high = np.maximum(low, LEAST_FACTOR), np.maximum(high, LEAST_FACTOR)
    up, down = np.log(high), -np.log(low)
    ends = [high - 1, high * up, high * up**2, low - 1, low * down, low * down**2]
    table = np.ones((len(low), 9, 3))
    table[:, 1:7, 0] = np.stack(ends, 1) @ _MATCH.T
    for order in (1, 2):
        table[:, :7, order] = table[:, :7, order - 1] @ _DIFFERENTIATE.T
        table[:, 7, order], table[:, 8, order] = up**order, down**order
    return table


@dataclass(frozen=True)
class Groups:
    """Bins on which each factor is the same: usually the channels.

    Attributes:
        of_bin: The group of each bin.
        padded: The bins of each group, repeated up to the size of the largest, flattened.
        place: Where each bin is in `padded`.
    """

    count: int
    of_bin: Tensor
    padded: Tensor
    place: Tensor

    @classmethod
    def of(cls, sizes: list[int], device: torch.device) -> Groups:
        """Make groups of consecutive bins."""
        size = torch.tensor(sizes, device=device)
        within = torch.arange(max(sizes), device=device)
        real = (within < size[:, None]).flatten()
        padded = (size.cumsum(0) - size)[:, None] + within.minimum(size[:, None] - 1)
        place = real.nonzero()[:, 0]
        return cls(len(sizes), place // max(sizes), padded.flatten(), place)


@dataclass(frozen=True, kw_only=True)
class Polynomials(Piece):
    """One layer: the product of code 4 factors of a run of parameters.

    Attributes:
        table: Shape (member, parameter, 9, 3 × group × slot).
        cell_source: For each cell its place in (group, slot), shape (1, cell).
    """

    start: int
    count: int
    groups: Groups
    table: Tensor
    cell_source: Tensor

    def at(self, theta: Tensor) -> Factors:
        return _Product(self, theta)

    def own(self, by_parameter: Tensor, axis: int = 1) -> Tensor:
        """Return the view of a tensor that belongs to these parameters."""
        return by_parameter.narrow(axis, self.start, self.count)

    @cached_property
    def tables_of_sweeps(self) -> dict[int, Tensor]:
        """The factors on a grid, by its length. Each model has one grid."""
        return {}

    @cached_property
    def inflating(self) -> tuple[Tensor, Tensor, Tensor]:
        """The steepest ways up for the samples that can grow most.

        These are each move's sample (move), its point (member, move, parameter), and the
        logarithm of the sample's factor there (member, move).
        """
        size = self.table.shape[3] // 3
        up, down = self.table[:, :, 7, size : 2 * size], -self.table[:, :, 8, size : 2 * size]
        rise = up.maximum(down).clamp(min=0)
        steepness = torch.linalg.vector_norm(rise, dim=1, keepdim=True)
        steep = steepness > _STEEP
        samples = steep[:, 0].any(0).nonzero()[:, 0]
        way = (rise.where(up > down, -rise) / steepness).where(steep, 0.0)[..., samples]
        point = torch.cat([way * distance for distance in _INFLATION_DISTANCES], 2)
        samples = samples.repeat(len(_INFLATION_DISTANCES))
        point = point * (point.abs() > 0.1)
        features, beyond = _features(point)
        factor = (features * self.table[..., samples].mT).sum(-1)
        exponent = beyond * up[..., samples].where(beyond > 0, -down[..., samples])
        return samples, point.mT, ((factor.abs() + TINY).log() + exponent).sum(1)


def _features(alpha: Tensor) -> tuple[Tensor, Tensor]:
    """Return 1, α ... α⁶ inside ±1 and two switches for beyond, and α where it is beyond."""
    alpha = alpha.unsqueeze(-1)
    beyond = torch.cat([alpha >= 1, alpha <= -1], -1).to(alpha.dtype)
    inside = (alpha.abs() < 1).to(alpha.dtype)
    powers = torch.cat([inside, alpha.expand(*alpha.shape[:-1], 6)], -1).cumprod(-1)
    return torch.cat([powers, beyond], -1), (alpha - alpha * inside).squeeze(-1)


class _Product(Factors):
    def __init__(self, piece: Polynomials, theta: Tensor) -> None:
        self._piece = piece
        self._alpha = piece.own(theta)
        features, self._beyond = _features(self._alpha)
        if len(piece.table) == 1:
            stacked = torch.bmm(features.transpose(0, 1), piece.table[0])
        else:
            stacked = (features.unsqueeze(2) @ piece.table).squeeze(2).transpose(0, 1)
        # These have the shape (parameter, batch, group × slot).
        factor, slope, self._curvature = stacked.chunk(3, -1)
        self._factor = factor + TINY
        self._log_slope = slope / self._factor
        self._by_member = self._log_slope.transpose(0, 1)
        product = self._factor.prod(0) * self._along(self._beyond).exp()
        self._product = product
        self.value = self._to_cells(product)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        piece, groups, batch = self._piece, self._piece.groups, len(rate)
        by_bin = rate.view(batch, -1, len(groups.place)).mT
        ragged = len(groups.padded) > len(groups.place)
        by_bin = by_bin.index_select(1, groups.padded) if ragged else by_bin
        by_group = by_bin.reshape(batch * groups.count, -1, by_bin.shape[2])
        log_slope = self._log_slope.reshape(piece.count, len(by_group), -1).permute(1, 2, 0)
        slopes = torch.bmm(by_group, log_slope).view(batch, -1, piece.count)
        piece.own(jacobian.shared, 2).add_(slopes.index_select(1, groups.place) if ragged else slopes)

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        self._weight = weight
        self._summed = self._from_cells(weight)
        log_bend = self._curvature / self._factor
        log_bend.addcmul_(self._log_slope, self._log_slope, value=-1)
        self._piece.own(diagonal).add_(contract(self._summed, log_bend.permute(1, 2, 0)))

    def push(self, vector: Tensor) -> Tensor:
        return self._to_cells(self._along(self._piece.own(vector)))

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        summed = self._from_cells(torch.addcmul(weight, self._weight, pushed)[0])
        self._piece.own(product).add_(contract(summed, self._by_member.mT))

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        piece = self._piece
        if len(grid) not in piece.tables_of_sweeps:
            features, beyond = _features(grid)
            factor, slope, _ = (features @ piece.table).chunk(3, -1)
            piece.tables_of_sweeps[len(grid)] = (factor * (slope * beyond[:, None]).exp()).mT
        on_grid = piece.tables_of_sweeps[len(grid)]
        now = self._factor * (self._log_slope * self._beyond.T.unsqueeze(-1)).exp()
        without = self._summed / now
        if len(on_grid) == 1:
            moved = torch.bmm(without, on_grid[0]).transpose(0, 1)
        else:
            moved = (without.transpose(0, 1).unsqueeze(2) @ on_grid).squeeze(2)
        slope = contract(self._summed, self._by_member.mT).unsqueeze(-1)
        linear = self._summed.sum(1)[:, None, None] + slope * (grid - self._alpha.unsqueeze(-1))
        piece.own(change).add_(moved - linear)

    def inflations(self) -> Inflations | None:
        samples, point, log_factor = self._piece.inflating
        if not len(samples):
            return None
        growth = log_factor.exp() / self._product[:, samples].abs()
        move = (point - self._alpha.unsqueeze(1)) * (point != 0)
        linear = (move * self._by_member[..., samples].mT).sum(-1)
        change = self._summed[:, samples] * (growth - 1 - linear)
        return Inflations(self._piece.start, point, change, growth)

    def _along(self, vector: Tensor) -> Tensor:
        return contract(vector, self._by_member)

    def _to_cells(self, by_group: Tensor) -> Tensor:
        return by_group.gather(1, self._piece.cell_source.expand(len(by_group), -1)).unsqueeze(0)

    def _from_cells(self, cells: Tensor) -> Tensor:
        summed = cells.new_zeros(len(cells), self._factor.shape[2])
        return summed.scatter_add_(1, self._piece.cell_source.expand(len(cells), -1), cells)
