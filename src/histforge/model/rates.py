"""Bin totals as sums of products of pieces, with the chain rule written once.

A cell is one sample in one bin. Cells form a grid (slot, bin), flattened, where a slot is the
sample's position in its channel. A piece supplies one or more layers of factors over the cells,
and its own derivatives. These are relative, δx/x, so that no piece needs to know the others.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import InputError
from histforge.model.jacobian import Jacobian

# Added to factors that can be 0, so that dividing a product by one of them leaves the others.
TINY = 1e-50
MAX_TABLE_BYTES = 8 * 2**30
_REACHES = (0.15, 0.35, 0.6, 0.9, 1.3, 1.8, 2.5, 3.5, 4.8)
# The values of α to which a sweep moves each parameter.
GRID = (*(-reach for reach in reversed(_REACHES)), *_REACHES)


class Factors(ABC):
    """A piece at a batch of points. `value` has the shape (layer, batch, cell).

    A weight is ∂f/∂(ln x) for the function f of the bin totals that is being expanded.
    """

    value: Tensor

    @abstractmethod
    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        """Add Σ weight · ∂(ln x)/∂θ over all cells. The weight has the shape of `value`."""

    @abstractmethod
    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        """Add Σ rate · ∂(ln x)/∂θ over the cells of each bin. `rate` is (batch, cell)."""

    @abstractmethod
    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        """Keep the weight, (batch, cell), and add the diagonal part of Σ weight · ∇²x / x."""

    @abstractmethod
    def push(self, vector: Tensor) -> Tensor:
        """Return δx/x along a vector, shape (layer, batch, cell)."""

    @abstractmethod
    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        """Add the gradient, and the rest of the kept Σ weight · ∇²x / x times a vector.

        Here the weight has the shape of `pushed`, which is what `push` gave for the vector.
        """

    @abstractmethod
    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        """Add the change in Σ weight · x / x₀ beyond first order when one parameter moves.

        `change` has the shape (batch, parameter, grid point), for a move to that point of
        `GRID`.
        """

    def floored(self) -> Tensor:
        """Return `value` as ROOT has it, where no shift takes a yield below 0."""
        return self.value

    def add_vertices(self, moments: Tensor) -> None:  # noqa: B027
        """Add Σ r′r″ and Σ r″² by parameter, (2, batch, parameter), if rates can turn back."""


@dataclass(frozen=True, kw_only=True)
class Tables:
    """A record whose tensors have a first axis over members, of length 1 if all share them."""

    def select(self, members: Tensor) -> Self:
        """Return the record with one entry per given member."""

        def pick(value: object) -> object:
            if isinstance(value, Tensor) and value.shape[0] > 1:
                return value.index_select(0, members)
            if isinstance(value, Tables):
                return value.select(members)
            return tuple(map(pick, value)) if type(value) is tuple else value

        picked: dict = {field.name: pick(getattr(self, field.name)) for field in fields(self)}
        return replace(self, **picked)


@dataclass(frozen=True, kw_only=True)
class Piece(Tables, ABC):
    """One kind of factor on the cells of a block."""

    @abstractmethod
    def at(self, theta: Tensor) -> Factors:
        """Evaluate at a batch of points, in a way that autograd can follow."""

    @property
    def can_floor(self) -> bool:
        """Whether `Factors.floored` can differ from the value."""
        return False

    def mark_curved(self, curved: Tensor) -> None:
        """Mark the parameters along which a rate may turn back, shape (parameter,)."""

    def mark_kinks(self, kinks: Tensor) -> None:
        """Mark the parameters whose derivative may jump at 0, shape (1, parameter)."""


@dataclass(frozen=True, kw_only=True)
class Block(Tables):
    """Samples whose cells are a constant times the layers of every piece.

    Attributes:
        constant: Shape (member, cell).
        others: Sums all layers but one, shape (1, layer, layer); None for fewer than two.
    """

    slots: int
    constant: Tensor
    pieces: tuple[Piece, ...]
    others: Tensor | None


class Cells:
    """A block at a batch of points. `rate` has the shape (batch, cell), `total` (batch, bin)."""

    def __init__(self, block: Block, theta: Tensor) -> None:
        self._block = block
        self.factors = [piece.at(theta) for piece in block.pieces]
        self.rate = block.constant.expand(theta.shape[0], -1)
        for factors in self.factors:
            for layer in factors.value.unbind():
                self.rate = self.rate * layer
        self.total = self._by_bin(self.rate)

    def add_gradient(self, slope: Tensor, gradient: Tensor) -> None:
        """Add Jᵀ slope, without forming J."""
        weight = self._times_rate(slope)
        for factors in self.factors:
            factors.add_gradient(weight.expand_as(factors.value), gradient)

    def add_jacobian(self, jacobian: Jacobian) -> None:
        """Add the derivatives of the totals."""
        for factors in self.factors:
            factors.add_jacobian(self.rate, jacobian)

    def add_diagonal(self, slope: Tensor, diagonal: Tensor) -> None:
        """Keep ∂f/∂(bin total), and add the diagonal part of Σ slope · ∇²total."""
        self._weight = self._times_rate(slope)
        for factors in self.factors:
            factors.add_diagonal(self._weight, diagonal)

    def push(self, vector: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the change in the totals along a vector, and the pieces' relative changes."""
        pushed = [factors.push(vector) for factors in self.factors]
        layers = torch.cat(pushed) if len(pushed) > 1 else pushed[0]
        relative = layers.sum(0) if layers.shape[0] > 1 else layers[0]
        return self._by_bin(self.rate * relative), [layers, *pushed]

    def pull(self, slope: Tensor, vector: Tensor, pushed: list[Tensor], product: Tensor) -> None:
        """Add Jᵀ slope, and the rest of the kept Σ slope · ∇²total times the pushed vector."""
        layers, *own = pushed
        weight = self._times_rate(slope).unsqueeze(0)
        if self._block.others is not None:
            # Not the sum less the layer itself: next to a zero factor that would lose the rest.
            others = (self._block.others[0] @ layers.flatten(1)).view_as(layers)
            weight = torch.addcmul(weight, self._weight, others)
        parts = (
            weight.split_with_sizes([part.shape[0] for part in own]) if len(own) > 1 else [weight]
        )
        for factors, part, changes in zip(self.factors, parts, own, strict=True):
            factors.pull(part, vector, changes, product)

    def negative_events(self) -> Tensor:
        """Return what the totals would gain if samples were floored at 0, shape (batch, bin)."""
        rate = self._block.constant
        for factors in self.factors:
            for layer in factors.floored().unbind():
                rate = rate * layer
        return self._by_bin(rate - self.rate)

    def gross(self) -> Tensor:
        """Return each bin's total with no cancellation between samples."""
        return self._by_bin(self.rate.abs())

    def _by_bin(self, cells: Tensor) -> Tensor:
        slots = self._block.slots
        return cells.view(cells.shape[0], slots, -1).sum(1) if slots > 1 else cells

    def _times_rate(self, by_bin: Tensor) -> Tensor:
        rate = self.rate.view(self.rate.shape[0], self._block.slots, -1)
        return (rate * by_bin.unsqueeze(1)).flatten(1)


def all_but_one(layers: int, device: torch.device) -> Tensor | None:
    """Return a block's `others`."""
    return 1 - torch.eye(layers, dtype=torch.float64, device=device)[None] if layers > 1 else None


def table_of_zeros(*shape: int) -> NDArray[np.float64]:
    """Return an empty table, or refuse one that is too large."""
    if (size := 8 * np.prod(shape, dtype=float)) > MAX_TABLE_BYTES:
        raise InputError.of(
            f"the model's variations need {size / 2**30:.0f} GiB, "
            f"past the limit of {MAX_TABLE_BYTES // 2**30} GiB",
            "Prune negligible systematics, or merge samples or bins",
        )
    return np.zeros(shape)
