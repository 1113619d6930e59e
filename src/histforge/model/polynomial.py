"""Interpolation code 4: factors that are polynomials for |α| < 1 and exponentials beyond.

The polynomial can pass through zero, so the factors are multiplied, never summed as logarithms.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, pad

from histforge.model.jacobian import Jacobian, contract
from histforge.model.rates import TINY, Factors, Piece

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


@dataclass(frozen=True)
class Terms:
    """What multiplies the nine rows of a table to give f, then f′, then f″: 27 numbers.

    Inside ±1 that is a constant plus a matrix times α to α⁶. Above and below it is relative to
    the exponential: f is 1 and f′ the exponent.
    """

    constant: Tensor
    by_power: Tensor
    above: Tensor
    below: Tensor

    @classmethod
    def on(cls, device: torch.device) -> Terms:
        """Make the terms."""
        maps = np.zeros((9, 3, 9))
        for order in range(3):
            maps[:7, order, :7] = np.linalg.matrix_power(_DIFFERENTIATE, order)
        maps[7:, 0, 0] = maps[7, 1, 7] = maps[8, 1, 8] = 1
        rows = torch.as_tensor(maps.reshape(9, -1), device=device)
        return cls(rows[0], rows[1:7].T, rows[7], rows[8])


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
        cell_source: For each cell its place in (group, slot), shape (1, cell).
    """

    start: int
    count: int
    groups: Groups
    table: Tensor
    terms: Terms
    cell_source: Tensor

    def at(self, theta: Tensor) -> Factors:
        return _Product(self, theta)

    def own(self, by_parameter: Tensor, axis: int = 1) -> Tensor:
        """Return the view of a tensor that belongs to these parameters."""
        return by_parameter.narrow(axis, self.start, self.count)


def _powers(alpha: Tensor) -> Tensor:
    """Return α to α⁶ along the last axis, which has the length 1."""
    return alpha.expand(*alpha.shape[:-1], 6).cumprod(-1)


class _Product(Factors):
    def __init__(self, piece: Polynomials, theta: Tensor) -> None:
        self._piece = piece
        self._alpha = piece.own(theta)
        alpha = self._alpha.T.contiguous().unsqueeze(2)
        features = linear(_powers(alpha), piece.terms.by_power, piece.terms.constant)
        # α where it is beyond ±1, and otherwise 0; None if it is nowhere.
        self._beyond = None
        if (beyond := alpha.abs() >= 1).any():
            features = piece.terms.above.where(alpha > 0, piece.terms.below).where(beyond, features)
            self._beyond = (alpha * beyond).squeeze(2).T
        by_order = (piece.count, theta.shape[0], 3, -1)
        if piece.table.shape[0] == 1:
            stacked = torch.bmm(features.view(piece.count, -1, 9), piece.table.squeeze(0))
        else:
            stacked = (features.view(by_order).transpose(0, 1) @ piece.table).transpose(0, 1)
        # These have the shape (parameter, batch, group × slot).
        factor, slope, self._curvature = stacked.view(by_order).unbind(2)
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
        if self._beyond is not None:
            bend.masked_fill_(self._beyond != 0, 0.0)
        self._piece.own(diagonal).add_(bend)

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

        # The grid ascends and is symmetric, so as many points are beyond each end.
        outer = int((grid >= 1).sum())
        below, inside, above = grid.unsqueeze(1).split_with_sizes(
            [outer, len(grid) - 2 * outer, outer]
        )
        table = piece.table
        sides = [
            summed((table[:, :, 8:] * below).exp()),
            summed(table[:, :, :7]) @ pad(_powers(inside), (1, 0), value=1.0).T,
            summed((table[:, :, 7:8] * above).exp()),
        ]
        slope = contract(self._summed, self._by_member.mT).unsqueeze(-1)
        tangent = self._summed.sum(1)[:, None, None] + slope * (grid - self._alpha.unsqueeze(-1))
        piece.own(change).add_(torch.cat(sides, 2) - tangent)

    def _along(self, vector: Tensor) -> Tensor:
        return contract(vector, self._by_member)

    def _to_cells(self, by_group: Tensor) -> Tensor:
        return by_group.gather(1, self._piece.cell_source.expand(by_group.shape[0], -1)).unsqueeze(
            0
        )

    def _from_cells(self, cells: Tensor) -> Tensor:
        summed = cells.new_zeros(cells.shape[0], self._factor.shape[2])
        return summed.scatter_add_(1, self._piece.cell_source.expand(cells.shape[0], -1), cells)
