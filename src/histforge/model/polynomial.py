"""Interpolation code 4: factors that are polynomials for |α| < 1 and exponentials beyond.

The polynomial can pass through zero, so the factors are multiplied, never summed as logarithms.
"""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import linear, pad

from histforge.model.jacobian import Jacobian, contract
from histforge.model.rates import GRID, Factors, Piece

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

    A source is one slot in one group: cells that have the same factors.

    Attributes:
        cell_source: That of each cell, shape (1, cell).
    """

    start: int
    count: int
    groups: Groups
    terms: Terms
    cell_source: Tensor

    def own(self, by_parameter: Tensor, axis: int = 1) -> Tensor:
        """Return the view of a tensor that belongs to these parameters."""
        return by_parameter.narrow(axis, self.start, self.count)


def factors_on_grid(table: Tensor) -> Tensor:
    """Return the factors at every point of `GRID`, for a table of the shape (..., 9, source)."""
    sides = (
        [a for a in GRID if a <= -1],
        [a for a in GRID if abs(a) < 1],
        [a for a in GRID if a >= 1],
    )
    below, inside, above = (table.new_tensor(side).unsqueeze(1) for side in sides)
    polynomial = pad(_powers(inside), (1, 0), value=1.0) @ table[..., :7, :]
    exponents = table[..., 8:, :] * below, table[..., 7:8, :] * above
    return torch.cat([exponents[0].exp(), polynomial, exponents[1].exp()], -2)


def _powers(alpha: Tensor) -> Tensor:
    """Return α to α⁶ along the last axis, which has the length 1."""
    return alpha.expand(*alpha.shape[:-1], 6).cumprod(-1)


class Product(Factors):
    """The chain rule for code 4, however its table is stored.

    Attributes:
        beyond: α where it is past ±1, and otherwise 0; None if it is nowhere.
    """

    def __init__(self, piece: Polynomials, theta: Tensor) -> None:
        self._piece = piece
        self._alpha = piece.own(theta)
        alpha = self._alpha.T.contiguous().unsqueeze(2)
        terms = linear(_powers(alpha), piece.terms.by_power, piece.terms.constant)
        self.beyond = None
        if (beyond := alpha.abs() >= 1).any():
            terms = piece.terms.above.where(alpha > 0, piece.terms.below).where(beyond, terms)
            self.beyond = (alpha * beyond).squeeze(2).T
        self._product = self.evaluate(terms.view(piece.count, theta.shape[0], 3, 9))
        self.value = self._to_cells(self._product)

    @abstractmethod
    def evaluate(self, terms: Tensor) -> Tensor:
        """Return Π f, (batch, source), from `Terms` of the shape (parameter, batch, 3, 9)."""

    @property
    @abstractmethod
    def log_slope(self) -> Tensor:
        """f′/f, shape (batch, source, parameter)."""

    @abstractmethod
    def log_bend(self, weight: Tensor) -> Tensor:
        """Return Σ weight · (ln f)″ over the sources, shape (batch, parameter)."""

    @abstractmethod
    def growth(self, weight: Tensor) -> Tensor:
        """Return Σ weight · (f on the grid / f − 1), shape (batch, parameter, grid point)."""

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._piece.own(gradient).add_(contract(self._from_cells(weight[0]), self.log_slope))

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        piece, groups, batch = self._piece, self._piece.groups, rate.shape[0]
        by_bin = rate.view(batch, -1, groups.place.shape[0]).mT
        ragged = groups.padded.shape[0] > groups.place.shape[0]
        by_bin = by_bin.index_select(1, groups.padded) if ragged else by_bin
        by_group = by_bin.reshape(batch * groups.count, -1, by_bin.shape[2])
        log_slope = self.log_slope.reshape(by_group.shape[0], -1, piece.count)
        slopes = torch.bmm(by_group, log_slope).view(batch, -1, piece.count)
        piece.own(jacobian.shared, 2).add_(
            slopes.index_select(1, groups.place) if ragged else slopes
        )

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        self._weight = weight
        self._summed = self._from_cells(weight)
        bend = self.log_bend(self._summed)
        if self.beyond is not None:
            bend.masked_fill_(self.beyond != 0, 0.0)
        self._piece.own(diagonal).add_(bend)

    def push(self, vector: Tensor) -> Tensor:
        return self._to_cells(contract(self._piece.own(vector), self.log_slope.mT))

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        self.add_gradient(torch.addcmul(weight, self._weight, pushed), product)

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        slope = contract(self._summed, self.log_slope).unsqueeze(2)
        tangent = slope * (grid - self._alpha.unsqueeze(2))
        self._piece.own(change).add_(self.growth(self._summed) - tangent)

    def _to_cells(self, by_source: Tensor) -> Tensor:
        source = self._piece.cell_source.expand(by_source.shape[0], -1)
        return by_source.gather(1, source).unsqueeze(0)

    def _from_cells(self, cells: Tensor) -> Tensor:
        summed = cells.new_zeros(cells.shape[0], self._product.shape[1])
        return summed.scatter_add_(1, self._piece.cell_source.expand(cells.shape[0], -1), cells)
