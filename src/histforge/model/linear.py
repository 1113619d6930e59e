"""Parameters that multiply cells as they are: normfactor, lumi and every γ."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from histforge.model.jacobian import Jacobian
from histforge.model.rates import TINY, Factors, Piece


@dataclass(frozen=True, kw_only=True)
class Linear(Piece):
    """Layers of parameters. All tensors have the shape (member, layer × cell).

    Attributes:
        column: The parameter of each entry; any one where `used` is 0.
        offset: 1 where `used` is 0, and otherwise tiny.
        entry: Where its derivative goes in a flat Jacobian.
    """

    layers: int
    column: Tensor
    used: Tensor
    offset: Tensor
    entry: Tensor

    @classmethod
    def of(cls, column: Tensor, bins: int, shared: int) -> Linear:
        """Make the piece from columns of shape (member, layer, cell), with −1 for none."""
        bin_of_cell = torch.arange(column.shape[2], device=column.device) % bins
        entry = torch.where(
            column < shared, bin_of_cell * shared + column, (bins - 1) * shared + column
        )
        used = (column >= 0).flatten(1).double()
        return cls(
            layers=column.shape[1],
            column=column.flatten(1).clamp(min=0),
            used=used,
            offset=1 - used + TINY,
            entry=entry.flatten(1).clamp(min=0),
        )

    def at(self, theta: Tensor) -> Factors:
        return _LinearFactors(self, theta)


class _LinearFactors(Factors):
    def __init__(self, piece: Linear, theta: Tensor) -> None:
        self._piece = piece
        self._flat = torch.addcmul(piece.offset, piece.used, self._gather(theta))
        self.value = self._layered(self._flat)

    @cached_property
    def _inverse(self) -> Tensor:
        return self._piece.used / self._flat

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        terms = weight.transpose(0, 1).flatten(1) * self._inverse
        gradient.scatter_add_(1, self._piece.column.expand(gradient.shape[0], -1), terms)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        inverse = self._inverse.view(rate.shape[0], self._piece.layers, -1)
        slopes = (inverse * rate.unsqueeze(1)).flatten(1)
        jacobian.flat.scatter_add_(1, self._piece.entry.expand(rate.shape[0], -1), slopes)

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        pass

    def push(self, vector: Tensor) -> Tensor:
        return self._layered(self._gather(vector) * self._inverse)

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        self.add_gradient(weight, product)

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        pass

    def _gather(self, vector: Tensor) -> Tensor:
        return vector.gather(1, self._piece.column.expand(vector.shape[0], -1))

    def _layered(self, flat: Tensor) -> Tensor:
        return flat.view(flat.shape[0], self._piece.layers, -1).transpose(0, 1)
