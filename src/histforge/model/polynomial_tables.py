"""The coefficients of code 4 factors as a dense or a sparse table, and their evaluation."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.model.jacobian import contract
from histforge.model.polynomial import Polynomials, Product, coefficients, factors_on_grid
from histforge.model.rates import GRID, TINY, Factors, table_of_zeros
from histforge.model.sparse import SparseMatrix, is_sparse


def tabulate_polynomials(
    factors: NDArray[np.float64], device: torch.device, **fields: Any
) -> Polynomials:
    """Return the piece for factors at −1 and +1, shape (2, member, parameter, source)."""
    _, members, count, sources = factors.shape
    member, parameter, source = np.nonzero((factors != 1).any(0))
    rows = np.insert(coefficients(*factors[:, member, parameter, source]), 0, 1.0, axis=1)
    if not is_sparse(members, 9 * count * sources, rows.size, device):
        table = table_of_zeros(members, count, 9, sources)
        table[:, :, 0] = 1
        table[member, parameter, :, source] = rows
        return _Dense(table=torch.as_tensor(table, device=device), **fields)

    def by_parameter(values: NDArray[np.float64]) -> tuple[Any, Any, Any]:
        """Return the entry, the place in (parameter, column) and the value of each number."""
        places = parameter[:, None] * values.shape[1] + np.arange(values.shape[1])
        return np.arange(len(rows)).repeat(values.shape[1]), places.ravel(), values.ravel()

    entry, place, values = by_parameter(factors_on_grid(torch.from_numpy(rows).T).T.numpy())
    return _Sparse(
        table=SparseMatrix.of(*by_parameter(rows), (len(rows), 9 * count), device),
        on_grid=SparseMatrix.of(place, entry, values, (len(GRID) * count, len(rows)), device),
        parameter=torch.as_tensor(parameter[None], device=device),
        source=torch.as_tensor(source[None], device=device),
        place=torch.as_tensor((source * count + parameter)[None], device=device),
        sources=sources,
        **fields,
    )


@dataclass(frozen=True, kw_only=True)
class _Dense(Polynomials):
    """`table` holds 1 and the `coefficients`, shape (member, parameter, 9, source)."""

    table: Tensor

    @cached_property
    def on_grid(self) -> Tensor:
        """The factors, shape (member, parameter, grid point, source)."""
        return factors_on_grid(self.table)

    def at(self, theta: Tensor) -> Factors:
        return _DenseProduct(self, theta)


class _DenseProduct(Product):
    """Factors have the shape (parameter, batch, source)."""

    _piece: _Dense

    def evaluate(self, terms: Tensor) -> Tensor:
        table, (count, batch, _, _) = self._piece.table, terms.shape
        if table.shape[0] == 1:
            stacked = torch.bmm(terms.flatten(1, 2), table.squeeze(0)).view(count, batch, 3, -1)
        else:
            stacked = (terms.transpose(0, 1) @ table).transpose(0, 1)
        factor, slope, self._curvature = stacked.unbind(2)
        self._factor = factor + TINY
        self._relative = slope / self._factor
        self._log_slope, product = self._relative.permute(1, 2, 0), self._factor.prod(0)
        if self.beyond is None:
            return product
        return product * contract(self.beyond, self._log_slope.mT).exp()

    @property
    def log_slope(self) -> Tensor:
        return self._log_slope

    def log_bend(self, weight: Tensor) -> Tensor:
        bend = (self._curvature / self._factor).addcmul_(self._relative, self._relative, value=-1)
        return contract(weight, bend.permute(1, 2, 0))

    def growth(self, weight: Tensor) -> Tensor:
        now, on_grid = self._factor, self._piece.on_grid
        if self.beyond is not None:
            now = now * (self._relative * self.beyond.T.unsqueeze(2)).exp()
        if on_grid.shape[0] == 1:
            moved = torch.bmm(weight / now, on_grid.squeeze(0).mT).transpose(0, 1)
        else:
            moved = (on_grid * (weight / now).transpose(0, 1).unsqueeze(2)).sum(3)
        return moved - weight.sum(1).view(-1, 1, 1)


@dataclass(frozen=True, kw_only=True)
class _Sparse(Polynomials):
    """A table that all members share, with an entry for each factor that is not 1.

    Attributes:
        table: 1 and the `coefficients`, shape (entry, parameter × 9).
        on_grid: The factors, shape (parameter × grid point, entry).
        place: Of each entry in (source, parameter), shape (1, entry), as has each of those.
    """

    table: SparseMatrix
    on_grid: SparseMatrix
    parameter: Tensor
    source: Tensor
    place: Tensor
    sources: int

    def at(self, theta: Tensor) -> Factors:
        return _SparseProduct(self, theta)


class _SparseProduct(Product):
    """Factors have the shape (batch, entry)."""

    _piece: _Sparse

    def evaluate(self, terms: Tensor) -> Tensor:
        piece, batch = self._piece, terms.shape[1]
        self._terms = terms.permute(2, 1, 0, 3)
        factor, slope = piece.table.times(self._terms[:2].reshape(2 * batch, -1)).chunk(2)
        self._factor = factor + TINY
        self._relative = slope / self._factor
        self._source = piece.source.expand(batch, -1)
        self._parameter = piece.parameter.expand(batch, -1)
        self._whole = self._factor
        if self.beyond is not None:
            exponent = self._relative * self.beyond.gather(1, self._parameter)
            self._whole = self._factor * exponent.exp()
        product = terms.new_ones(batch, piece.sources)
        return product.scatter_reduce(1, self._source, self._whole, "prod")

    @cached_property
    def log_slope(self) -> Tensor:
        piece, batch = self._piece, self._relative.shape[0]
        spread = self._relative.new_zeros(batch, piece.sources * piece.count)
        spread.scatter_(1, piece.place.expand(batch, -1), self._relative)
        return spread.view(batch, piece.sources, -1)

    def log_bend(self, weight: Tensor) -> Tensor:
        bend = self._piece.table.times(self._terms[2].flatten(1)).div_(self._factor)
        bend.addcmul_(self._relative, self._relative, value=-1)
        return self._by_parameter(bend.mul_(weight.gather(1, self._source)))

    def growth(self, weight: Tensor) -> Tensor:
        weight = weight.gather(1, self._source)
        moved = self._piece.on_grid.times(weight / self._whole).unflatten(1, (-1, len(GRID)))
        return moved - self._by_parameter(weight).unsqueeze(2)

    def _by_parameter(self, entries: Tensor) -> Tensor:
        summed = entries.new_zeros(entries.shape[0], self._piece.count)
        return summed.scatter_add_(1, self._parameter, entries)
