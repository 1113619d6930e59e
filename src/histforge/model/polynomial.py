"""Interpolation code 4: factors that are polynomials for |α| < 1 and exponentials beyond.

The polynomial can pass through zero, so the factors are multiplied, never summed as logarithms.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.rates import TINY, Factors, Jacobian, Piece, contract

# A factor of 0 means its limit from above. This is as good, and keeps the logarithm finite.
LEAST_FACTOR = 1e-30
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
    """Return the coefficients of α to α⁶, then the exponents above 1 and below −1, (pair, 8)."""
    low, high = np.maximum(low, LEAST_FACTOR), np.maximum(high, LEAST_FACTOR)
    up, down = np.log(high), -np.log(low)
    ends = [high - 1, high * up, high * up**2, low - 1, low * down, low * down**2]
    return np.column_stack([np.stack(ends, 1) @ _MATCH.T, up, down])


def derivative_map() -> NDArray[np.float64]:
    """Return what turns the features of α into those for f, f′ and f″, shape (3, 9, 9).

    The features are 1, α ... α⁶ inside ±1, and two switches for above and below.
    Beyond ±1 they are relative to the exponential: f is 1 and f′ the exponent.
    """
    maps = np.zeros((3, 9, 9))
    for order in range(3):
        maps[order, :7, :7] = np.linalg.matrix_power(_DIFFERENTIATE, order)
    maps[0, 7:, 0] = maps[1, 7, 7] = maps[1, 8, 8] = 1
    return maps


@dataclass(frozen=True)
class Groups:
    """Bins on which each factor is the same: usually the channels.

    Attributes:
        padded: The bins of each group, repeated up to the size of the largest, flattened.
        place: Where each bin is in `padded`.
    """

    count: int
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
        return cls(len(sizes), padded.flatten(), place)


@dataclass(frozen=True, kw_only=True)
class Polynomials(Piece):
    """One layer: the product of code 4 factors of a run of parameters.

    Attributes:
        table: 1 and the `coefficients`, shape (member, parameter, 9, group × slot).
        derivatives: The `derivative_map`, shape (1, 9, 3 × 9).
        cell_source: For each cell its place in (group, slot), shape (1, cell).
    """

    start: int
    count: int
    groups: Groups
    table: Tensor
    derivatives: Tensor
    cell_source: Tensor

    def at(self, theta: Tensor) -> Factors:
        return _Product(self, theta)

    def own(self, by_parameter: Tensor, axis: int = 1) -> Tensor:
        """Return the view of a tensor that belongs to these parameters."""
        return by_parameter.narrow(axis, self.start, self.count)


def _powers(first: Tensor, alpha: Tensor) -> Tensor:
    """Return first × (1, α ... α⁶) along the last axis, which has the length 1 in both."""
    return torch.cat([first, alpha.expand(*alpha.shape[:-1], 6)], -1).cumprod(-1)


class _Product(Factors):
    def __init__(self, piece: Polynomials, theta: Tensor) -> None:
        self._piece = piece
        self._alpha = piece.own(theta)
        alpha = self._alpha.unsqueeze(2)
        self._inside = (alpha.abs() < 1).to(alpha.dtype)
        features = _powers(self._inside, alpha)
        # α where it is beyond ±1, and otherwise 0; None if it is nowhere.
        self._beyond = None
        if not self._inside.all():
            features = torch.cat([features, alpha >= 1, alpha <= -1], 2)
            self._beyond = (alpha - alpha * self._inside).squeeze(2)
        features = (features @ piece.derivatives[0, : features.shape[2]]).unflatten(2, (3, 9))
        if piece.table.shape[0] == 1:
            by_parameter = features.permute(1, 2, 0, 3).flatten(1, 2)
            stacked = torch.bmm(by_parameter, piece.table[0]).unflatten(1, (3, -1))
        else:
            stacked = (features @ piece.table).permute(1, 2, 0, 3)
        # These have the shape (parameter, batch, group × slot).
        factor, slope, self._curvature = stacked.unbind(1)
        self._factor = factor + TINY
        self._log_slope = slope / self._factor
        self._by_member = self._log_slope.transpose(0, 1)
        product = self._factor.prod(0)
        if self._beyond is not None:
            product = product * self._along(self._beyond).exp()
        self.value = self._to_cells(product)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        piece, groups, batch = self._piece, self._piece.groups, rate.shape[0]
        by_bin = rate.view(batch, -1, groups.place.shape[0]).mT
        ragged = groups.padded.shape[0] > groups.place.shape[0]
        by_bin = by_bin.index_select(1, groups.padded) if ragged else by_bin
        by_group = by_bin.reshape(batch * groups.count, -1, by_bin.shape[2])
        log_slope = self._log_slope.reshape(piece.count, by_group.shape[0], -1).permute(1, 2, 0)
        slopes = torch.bmm(by_group, log_slope).view(batch, -1, piece.count)
        piece.own(jacobian.shared, 2).add_(
            slopes.index_select(1, groups.place) if ragged else slopes
        )

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        self._weight = weight
        self._summed = self._from_cells(weight)
        log_bend = self._curvature / self._factor
        log_bend.addcmul_(self._log_slope, self._log_slope, value=-1)
        bend = contract(self._summed, log_bend.permute(1, 2, 0))
        self._piece.own(diagonal).addcmul_(bend, self._inside.squeeze(2))

    def push(self, vector: Tensor) -> Tensor:
        return self._to_cells(self._along(self._piece.own(vector)))

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        summed = self._from_cells(torch.addcmul(weight, self._weight, pushed)[0])
        self._piece.own(product).add_(contract(summed, self._by_member.mT))

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        piece = self._piece
        now = self._factor
        if self._beyond is not None:
            now = now * (self._log_slope * self._beyond.T.unsqueeze(-1)).exp()
        without = (self._summed / now).transpose(0, 1)

        def summed(table: Tensor) -> Tensor:
            """Sum a table (member, parameter, entry, group × slot) with each α's weights."""
            if table.shape[0] == 1:
                return torch.bmm(without.transpose(0, 1), table[0].mT).transpose(0, 1)
            return (table * without.unsqueeze(2)).sum(3)

        points = grid.unsqueeze(1)
        moved = summed(piece.table[:, :, :7]) @ _powers(torch.ones_like(points), points).T
        for row, beyond in ((7, grid >= 1), (8, grid <= -1)):
            moved[..., beyond] = summed((piece.table[:, :, row, None] * grid[beyond, None]).exp())
        slope = contract(self._summed, self._by_member.mT).unsqueeze(-1)
        linear = self._summed.sum(1)[:, None, None] + slope * (grid - self._alpha.unsqueeze(-1))
        piece.own(change).add_(moved - linear)

    def _along(self, vector: Tensor) -> Tensor:
        return contract(vector, self._by_member)

    def _to_cells(self, by_group: Tensor) -> Tensor:
        return by_group.gather(1, self._piece.cell_source.expand(by_group.shape[0], -1)).unsqueeze(
            0
        )

    def _from_cells(self, cells: Tensor) -> Tensor:
        summed = cells.new_zeros(cells.shape[0], self._factor.shape[2])
        return summed.scatter_add_(1, self._piece.cell_source.expand(cells.shape[0], -1), cells)
