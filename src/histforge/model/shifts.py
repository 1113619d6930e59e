"""The tables [S; A] of additive variations: the odd and the even half of each, on every cell."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.jacobian import Jacobian, contract
from histforge.model.rates import Tables, table_of_zeros
from histforge.model.sparse import SparseMatrix, is_sparse
from histforge.spec import Curve


class SampleShifts(NamedTuple):
    """One sample's variations. `halves` is S and A, (2, column, bin or 1), for distinct columns."""

    member: int
    cells: slice
    columns: NDArray[np.intp]
    halves: NDArray[np.float64]


@dataclass(frozen=True, kw_only=True)
class Shifts(Tables, ABC):
    """The variations that share a curve, for a run of parameters."""

    curve: Curve
    start: int
    count: int

    def own(self, by_parameter: Tensor, axis: int = 1) -> Tensor:
        """Return the view of a tensor that belongs to these parameters."""
        return by_parameter.narrow(axis, self.start, self.count)

    @abstractmethod
    def on_cells(self, odd: Tensor, even: Tensor) -> Tensor:
        """Return odd @ S + even @ A, shape (batch, cell)."""

    @abstractmethod
    def summed(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Return Σ weight · S and Σ weight · A over the cells, each (batch, parameter)."""

    @abstractmethod
    def summed_products(self, weight: Tensor) -> tuple[Tensor, ...]:
        """Return the same for S², S·A and A²."""

    @abstractmethod
    def add_jacobian(self, weight: Tensor, slope: Tensor, jacobian: Jacobian) -> None:
        """Add Σ weight · (S + slope · A) over the cells of each bin."""

    @abstractmethod
    def sizes(self) -> Tensor:
        """Return the root of Σ (S² + A²) over the parameters, shape (member, cell)."""


@dataclass(frozen=True, kw_only=True)
class _Dense(Shifts):
    """`table` is S beside A, shape (member, cell, 2 × parameter)."""

    table: Tensor

    def on_cells(self, odd: Tensor, even: Tensor) -> Tensor:
        return contract(torch.cat([odd, even], 1), self.table.mT)

    def summed(self, weight: Tensor) -> tuple[Tensor, ...]:
        return contract(weight, self.table).chunk(2, -1)

    def summed_products(self, weight: Tensor) -> tuple[Tensor, ...]:
        odd, even = self.table.chunk(2, -1)
        return tuple(contract(weight, table) for table in (odd * odd, odd * even, even * even))

    def add_jacobian(self, weight: Tensor, slope: Tensor, jacobian: Jacobian) -> None:
        batch, bins, _ = jacobian.shared.shape
        weight = weight.view(batch, -1, bins)
        table = self.table.view(self.table.shape[0], -1, bins, 2 * self.count)
        if table.shape[0] == 1:
            by_bin = weight.permute(2, 0, 1).contiguous()
            both = torch.bmm(by_bin, table[0].transpose(0, 1)).transpose(0, 1)
        else:
            both = (weight.unsqueeze(-1) * table).sum(1)
        odd, even = both.chunk(2, -1)
        self.own(jacobian.shared, 2).add_(odd).addcmul_(even, slope.unsqueeze(1))

    def sizes(self) -> Tensor:
        return torch.linalg.vector_norm(self.table, dim=-1)


@dataclass(frozen=True, kw_only=True)
class _Sparse(Shifts):
    """A table that all members share. A pair is a bin and a parameter that acts on it.

    Attributes:
        by_cell: S beside A, shape (cell, 2 × parameter); `by_parameter` is its transpose.
        by_pair: S above A, shape (2 × pair, cell).
        parameter: That of each pair, shape (1, pair).
        entry: Where each pair is in a flat Jacobian, shape (1, pair).
    """

    by_cell: SparseMatrix
    by_parameter: SparseMatrix
    by_pair: SparseMatrix
    parameter: Tensor
    entry: Tensor

    def on_cells(self, odd: Tensor, even: Tensor) -> Tensor:
        return self.by_cell.times(torch.cat([odd, even], 1))

    def summed(self, weight: Tensor) -> tuple[Tensor, ...]:
        return self.by_parameter.times(weight).chunk(2, -1)

    def summed_products(self, weight: Tensor) -> tuple[Tensor, ...]:
        matrix = self.by_parameter
        odd, even = matrix.values.chunk(2)  # Both halves have their entries in the same places.
        squares, mixed = (
            replace(matrix, values=matrix.values * other).times(weight).chunk(2, -1)
            for other in (matrix.values, torch.cat([even, odd]))
        )
        return squares[0], mixed[0], squares[1]

    def add_jacobian(self, weight: Tensor, slope: Tensor, jacobian: Jacobian) -> None:
        odd, even = self.by_pair.times(weight).chunk(2, -1)
        slopes = torch.addcmul(odd, even, slope.gather(1, self.parameter.expand_as(odd)))
        jacobian.flat.scatter_add_(1, self.entry.expand_as(odd), slopes)

    def sizes(self) -> Tensor:
        squares = replace(self.by_cell, values=self.by_cell.values.square())
        return squares.times(squares.values.new_ones(1, squares.width)).sqrt()


def tabulate_shifts(
    curve: Curve,
    samples: Sequence[SampleShifts],
    shape: tuple[int, int],
    jacobian_shape: tuple[int, int],
    device: torch.device,
) -> Shifts:
    """Return the table for cells of the shape (member, cell); a Jacobian has (bin, parameter)."""
    columns = np.concatenate([sample.columns for sample in samples])
    start, count = int(columns.min()), int(columns.max() - columns.min()) + 1
    entries = 2 * count * math.prod(shape)
    filled = sum(2 * len(each.columns) * (each.cells.stop - each.cells.start) for each in samples)
    if not is_sparse(shape[0], entries, filled, device):
        table = table_of_zeros(*shape, 2, count)
        for member, cells, columns, halves in samples:
            table[member, cells].T[columns - start] = halves.swapaxes(0, 1)
        tensor = torch.as_tensor(table.reshape(*shape, -1), device=device)
        return _Dense(curve=curve, start=start, count=count, table=tensor)

    cell, column, values = (
        np.concatenate(part, -1) for part in zip(*map(_entries, samples), strict=True)
    )
    bins, shared = jacobian_shape
    entry, pairs = np.unique(cell % bins * shared + column, return_inverse=True)
    # Building the tables sets the peak memory of a large model.
    cell, column, pair = (index.astype(np.int32) for index in (cell, column, pairs))
    del pairs
    cell, values = np.tile(cell, 2), values.ravel()
    column = np.concatenate([column - start, column - start + count])
    pair = np.concatenate([pair, pair + len(entry)])
    return _Sparse(
        curve=curve,
        start=start,
        count=count,
        by_cell=SparseMatrix.of(cell, column, values, (shape[1], 2 * count), device),
        by_parameter=SparseMatrix.of(column, cell, values, (2 * count, shape[1]), device),
        by_pair=SparseMatrix.of(pair, cell, values, (2 * len(entry), shape[1]), device),
        parameter=torch.as_tensor(entry[None] % shared - start, device=device),
        entry=torch.as_tensor(entry[None], device=device),
    )


def _entries(sample: SampleShifts) -> tuple[NDArray[np.generic], ...]:
    """Return the cell and the column of each entry, and its S and A, shape (2, entry)."""
    cells = np.arange(sample.cells.start, sample.cells.stop)
    halves = np.broadcast_to(sample.halves, (2, len(sample.columns), len(cells)))
    return (
        np.tile(cells, len(sample.columns)),
        sample.columns.repeat(len(cells)),
        halves.reshape(2, -1),
    )
