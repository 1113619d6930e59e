"""Factors that are formulas of the parameters, such as EFT and interference terms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from histforge.formula import Call, Expression, PerBin
from histforge.model.jacobian import Jacobian
from histforge.model.jets import Jet, Node, evaluate
from histforge.model.rates import TINY, Factors, Piece

# The columns and the constants that fill a formula's leaves.
_Leaves = tuple[tuple[int, ...], tuple[float, ...]]


class FormulaUse(NamedTuple):
    """One formula on one sample."""

    member: int
    layer: int
    cells: slice
    expression: Expression
    columns: Mapping[str, int]


class _Alike(NamedTuple):
    """Formulas that differ only in their leaves, and so are evaluated at once.

    Attributes:
        columns: Shape (formula, parameter).
        constants: Shape (constant, formula, 1, 1).
    """

    tree: Node
    columns: Tensor
    constants: Tensor


@dataclass(frozen=True, kw_only=True)
class Formulas(Piece):
    """Layers of formulas.

    Attributes:
        columns: The parameters of every formula, padded, shape (1, formula, parameter).
        source: For each entry its formula, shape (member, layer × cell). The last is the number 1.
    """

    layers: int
    bins: int
    kinds: list[_Alike]
    columns: Tensor
    source: Tensor

    @classmethod
    def of(
        cls, uses: Sequence[FormulaUse], shape: tuple[int, int], bins: int, device: torch.device
    ) -> Formulas:
        """Make the piece for a block of shape (member, cell)."""
        places: dict[Node, dict[_Leaves, list[tuple[int, int, int]]]] = {}
        for use in uses:
            names: list[str] = []
            numbers: list[float | PerBin] = []
            alike = places.setdefault(_skeleton(use.expression, names, numbers), {})
            columns = tuple(use.columns[name] for name in names)
            for index, cell in enumerate(range(use.cells.start, use.cells.stop)):
                values = (n.values[index] if isinstance(n, PerBin) else n for n in numbers)
                alike.setdefault((columns, tuple(values)), []).append((use.member, use.layer, cell))
        flat = [entries for alike in places.values() for entries in alike.values()]
        layers = 1 + max(use.layer for use in uses)
        source = np.full((shape[0], layers, shape[1]), len(flat))
        for index, entries in enumerate(flat):
            source[tuple(np.array(entries).T)] = index
        kinds = []
        for tree, alike in places.items():
            positions = torch.tensor([key[0] for key in alike], dtype=torch.long, device=device)
            constants = torch.tensor([key[1] for key in alike], dtype=torch.float64, device=device)
            kinds.append(_Alike(tree, positions, constants.T[..., None, None]))
        width = max(1, *(kind.columns.shape[1] for kind in kinds))
        padded = torch.cat(
            [pad(kind.columns, (0, width - kind.columns.shape[1])) for kind in kinds]
        )
        return cls(
            layers=layers,
            bins=bins,
            kinds=kinds,
            columns=pad(padded, (0, 0, 0, 1)).unsqueeze(0),
            source=torch.as_tensor(source.reshape(shape[0], -1), device=device),
        )

    def at(self, theta: Tensor) -> Factors:
        return _Evaluated(self, theta)

    def mark_curved(self, curved: Tensor) -> None:
        for kind in self.kinds:
            curved[kind.columns.flatten()] = True

    def mark_kinks(self, kinks: Tensor) -> None:
        for kind in self.kinds:
            if kind.tree.has_branches():
                kinks[0, kind.columns.flatten()] = True


def _skeleton(expression: Expression, names: list[str], numbers: list[float | PerBin]) -> Node:
    """Return a formula's tree, and append its leaves to the lists."""
    if isinstance(expression, Call):
        arguments = tuple(_skeleton(each, names, numbers) for each in expression.arguments)
        return Node(expression.function, arguments)
    if isinstance(expression, str):
        if expression not in names:
            names.append(expression)
        return Node("parameter", position=names.index(expression))
    numbers.append(expression)
    return Node("constant", position=len(numbers) - 1)


class _Evaluated(Factors):
    def __init__(self, piece: Formulas, theta: Tensor) -> None:
        self._piece = piece
        batch, width = theta.shape[0], piece.columns.shape[2]
        units = torch.eye(width, dtype=theta.dtype, device=theta.device).unsqueeze(-1)
        zero = theta.new_zeros(1, 1)
        jets = []
        for tree, columns, constants in piece.kinds:
            values = theta[:, columns, None, None].unbind(2)
            parameters = [
                Jet(value, unit, zero) for value, unit in zip(values, units, strict=False)
            ]
            jet = evaluate(tree, parameters, [Jet(constant, zero, zero) for constant in constants])
            jets.append((jet, columns.shape[0]))
        jets.append((Jet(zero + 1, zero, zero), 1))

        def joined(part: int, *shape: int) -> Tensor:
            return torch.cat([jet[part].expand(batch, count, *shape) for jet, count in jets], 1)

        # These have the shape (batch, formula, ...), and the derivatives are relative.
        value = joined(0, 1, 1) + TINY
        self._slope = (joined(1, width, 1) / value).squeeze(3)
        self._bend = joined(2, width, width) / value
        self.value = self._to_cells(value.flatten(1))

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        self._add(gradient, self._from_cells(weight) * self._slope)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        piece, (batch, cells) = self._piece, rate.shape
        source = piece.source.expand(batch, -1)
        slopes = self._slope.gather(1, source.unsqueeze(2).expand(-1, -1, self._slope.shape[2]))
        slopes = slopes * rate.repeat(1, piece.layers).unsqueeze(2)
        bin_of_entry = torch.arange(piece.layers * cells, device=rate.device) % piece.bins
        entry = piece.columns[0][source] + (bin_of_entry * jacobian.shared.shape[2]).unsqueeze(1)
        if jacobian.shared.shape[2]:
            jacobian.flat.scatter_add_(1, entry.flatten(1), slopes.flatten(1))
        self._size = self._from_cells(rate.abs().expand(piece.layers, -1, -1))

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        summed = self._from_cells(weight.expand(self._piece.layers, -1, -1))
        weighted = self._bend * summed.unsqueeze(3)
        own = weighted.diagonal(0, 2, 3)
        self._add(diagonal, own)
        self._off_diagonal = weighted - own.diag_embed()

    def push(self, vector: Tensor) -> Tensor:
        return self._to_cells((self._slope * vector[:, self._piece.columns[0]]).sum(2))

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        bent = (self._off_diagonal * vector[:, self._piece.columns[0]].unsqueeze(2)).sum(3)
        self._add(product, torch.addcmul(bent, self._from_cells(weight), self._slope))

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        pass

    def add_vertices(self, moments: Tensor) -> None:
        bend = self._bend.diagonal(0, 2, 3) * self._size
        self._add(moments[0], bend * self._slope * self._size)
        self._add(moments[1], bend * bend)

    def _add(self, by_parameter: Tensor, terms: Tensor) -> None:
        columns = self._piece.columns.flatten(1).expand(terms.shape[0], -1)
        by_parameter.scatter_add_(1, columns, terms.flatten(1))

    def _to_cells(self, by_formula: Tensor) -> Tensor:
        cells = by_formula.gather(1, self._piece.source.expand(by_formula.shape[0], -1))
        return cells.view(by_formula.shape[0], self._piece.layers, -1).transpose(0, 1)

    def _from_cells(self, layers: Tensor) -> Tensor:
        flat = layers.transpose(0, 1).flatten(1)
        summed = flat.new_zeros(flat.shape[0], self._piece.columns.shape[1])
        return summed.scatter_add_(1, self._piece.source.expand(flat.shape[0], -1), flat)[..., None]
