"""Factors that are a power of a sum of other rates.

The inverse of a morphed template's sum renormalises it, and the square root of summed squared
errors is the width of a bin's Monte Carlo uncertainty. The sums are the bin totals of an inner
block, which brings their derivatives.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from histforge.model.jacobian import Jacobian
from histforge.model.rates import Block, Cells, Factors, Piece

_LEAST_SUM = 1e-24


@dataclass(frozen=True, kw_only=True)
class PowerOfSum(Piece):
    """One layer: a bin total of the inner block, raised to a power.

    Attributes:
        source: For each cell its inner bin, shape (member, cell); any one where `used` is 0.
        active: The cells that any member uses, shape (1, cell).
    """

    inner: Block
    power: float
    source: Tensor
    used: Tensor
    active: Tensor

    @classmethod
    def of(cls, inner: Block, power: float, source: Tensor) -> PowerOfSum:
        """Make the piece from each cell's inner bin, with −1 for none."""
        used = source >= 0
        active = used.any(0).nonzero().T
        return cls(
            inner=inner, power=power, source=source.clamp(min=0), used=used.double(), active=active
        )

    def at(self, theta: Tensor) -> Factors:
        return _Power(self, theta)


class _Power(Factors):
    def __init__(self, piece: PowerOfSum, theta: Tensor) -> None:
        self._piece, self._inner = piece, Cells(piece.inner, theta)
        self._sum = self._inner.total + _LEAST_SUM
        self._relative = piece.power / self._sum
        self.value = self._to_cells(self._sum**piece.power) + (1 - piece.used)

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._inner.add_gradient(self._from_cells(weight[0]), gradient)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        piece, (batch, bins, shared) = self._piece, jacobian.shared.shape
        inner = Jacobian.zeros(self._sum, shared, jacobian.local_bin[0, :0])
        self._inner.add_jacobian(inner)
        active = piece.active[0]
        source = piece.source[:, active, None].expand(batch, -1, shared)
        weight = (rate * self._to_cells(self._relative)[0])[:, active, None]
        jacobian.shared.index_add_(1, active % bins, inner.shared.gather(1, source) * weight)

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        self._weight = weight
        self._inner.add_diagonal(self._from_cells(weight), diagonal)

    def push(self, vector: Tensor) -> Tensor:
        if not self._inner.factors:
            return vector.new_zeros(1, vector.shape[0], self._piece.used.shape[1])
        change, self._pushed = self._inner.push(vector)
        return self._to_cells(change * self._relative)

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        if self._inner.factors:
            weight = torch.addcmul(weight, self._weight, pushed, value=1 - 1 / self._piece.power)
            self._inner.pull(self._from_cells(weight[0]), vector, self._pushed, product)

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        for factors in self._inner.factors:
            factors.add_sweep(grid, change)

    def _to_cells(self, by_sum: Tensor) -> Tensor:
        source = self._piece.source.expand(by_sum.shape[0], -1)
        return (by_sum.gather(1, source) * self._piece.used).unsqueeze(0)

    def _from_cells(self, weight: Tensor) -> Tensor:
        """Return ∂f/∂(sum) for weights on the cells."""
        summed = weight.new_zeros(weight.shape[0], self._sum.shape[1])
        source = self._piece.source.expand(weight.shape[0], -1)
        return summed.scatter_add_(1, source, weight * self._piece.used) * self._relative
