"""Samples to the tables of a block."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import InputError
from histforge.model.formulas import Formulas, FormulaUse
from histforge.model.inflation import (
    STEEP,
    Inflations,
    SteepSample,
    find_inflations,
    scale_factors,
    shift_factors,
)
from histforge.model.linear import Linear
from histforge.model.morph import Morphing
from histforge.model.nested import Placed, quadrature, renormalisation
from histforge.model.polynomial import (
    LEAST_FACTOR,
    Groups,
    Polynomials,
    Terms,
)
from histforge.model.polynomial_tables import tabulate_polynomials
from histforge.model.rates import Block, Piece, all_but_one, table_of_zeros
from histforge.model.shifts import SampleShifts, Shifts, tabulate_shifts
from histforge.spec import Curve, Morph, Sample, Scale

# The corner at a floor is rounded over this share of the cell's variations, for Newton's sake.
_FLOOR_SOFTNESS = 1e-4
_NO_FLOOR = -1e200

Floats = NDArray[np.float64]


@dataclass
class _Variations:
    """Variations of one kind as parallel arrays, a list entry per sample.

    `low` and `high` have the shape (variation, bin), with one bin for a whole-sample factor.
    """

    member: list[int] = field(default_factory=list)
    cell: list[int] = field(default_factory=list)
    bins: list[int] = field(default_factory=list)
    columns: list[NDArray[np.intp]] = field(default_factory=list)
    low: list[Floats] = field(default_factory=list)
    high: list[Floats] = field(default_factory=list)

    def __iter__(self) -> Iterator[tuple[int, slice, NDArray[np.intp], Floats, Floats]]:
        for member, cell, bins, *rest in zip(*vars(self).values(), strict=True):
            yield member, slice(cell, cell + bins), rest[0], rest[1], rest[2]


class BlockBuilder:
    """Lowers the samples of one or more members onto a common grid of cells.

    Args:
        members: By member and channel, the samples.
        positions: By member, the column of each parameter.
        edges: The first bin of each channel, and the number of bins.
        shared: How many columns come before the local ones.
    """

    def __init__(
        self,
        members: Sequence[Sequence[Sequence[Sample]]],
        positions: Sequence[Mapping[str, int]],
        edges: tuple[int, ...],
        shared: int,
        device: torch.device,
    ) -> None:
        self.edges, self.bins, self.shared, self.device = edges, edges[-1], shared, device
        self.slots = max(len(samples) for channels in members for samples in channels)
        self.shape = (len(members), self.slots * self.bins)
        self.nominal = np.zeros(self.shape)
        self.floor = np.full(self.shape, _NO_FLOOR)
        self.positions = positions
        self.formulas: list[FormulaUse] = []
        self.renormalised: list[Placed] = []
        self.in_quadrature: list[Placed] = []
        self.factors: list[NDArray[np.int64]] = []
        # By curve, and by whether they are given per bin as yields or per sample as factors.
        self.variations: dict[tuple[Curve, bool], _Variations] = {}
        for member, (channels, columns) in enumerate(zip(members, positions, strict=True)):
            for samples, start in zip(channels, edges, strict=False):
                for slot, sample in enumerate(samples):
                    self._add(sample, member, slot * self.bins + start, columns)

    def build(self) -> Block:
        """Return the block."""
        pieces: list[Piece] = []
        constant = self.nominal
        if shifts := self._shifts(multiplies=False, per_bin=True):
            pieces.append(self._morphing(self.nominal, shifts, self.floor))
            constant = np.ones(self.shape)
        if shifts := self._shifts(multiplies=False, per_bin=False):
            pieces.append(self._morphing(np.ones(self.shape), shifts, np.zeros(self.shape)))
        if shifts := self._shifts(multiplies=True):
            base = self._tensor(np.zeros(self.shape))
            pieces.append(Morphing(base=base, shifts=shifts, exponential=True))
        for (curve, per_bin), variations in self.variations.items():
            if curve.join == "polynomial":
                pieces.append(self._polynomials(variations, per_bin))
        for nest, placed in (
            (renormalisation, self.renormalised),
            (quadrature, self.in_quadrature),
        ):
            if placed:
                pieces.append(nest(placed, self.shape, self._inner_block))
        layers = len(pieces) + len(self.factors)
        if self.formulas:
            formulas = Formulas.of(self.formulas, self.shape, self.bins, self.device)
            pieces.append(formulas)
            layers += formulas.layers
        if self.factors:
            columns = self._tensor(np.stack(self.factors, 1))
            pieces.append(Linear.of(columns, self.bins, self.shared))
        return Block(
            slots=self.slots,
            constant=self._tensor(constant),
            pieces=tuple(pieces),
            others=all_but_one(layers, self.device),
        )

    def inflations(self, counts: Floats) -> Inflations | None:
        """Return the ways to inflate the samples whose multiplicative variations are steep."""
        steep: dict[tuple[int, int], SteepSample] = {}

        def multiply(sample: SteepSample, columns: NDArray[np.intp], factors: Floats) -> None:
            for column, row in zip(columns.tolist(), factors, strict=True):
                sample.factors[column] = sample.factors.get(column, 1.0) * row

        for (curve, per_bin), variations in self.variations.items():
            if per_bin or not curve.multiplies:
                continue
            # All samples at once, since few of them are steep.
            sides = [np.concatenate(side)[:, 0] for side in (variations.low, variations.high)]
            starts = np.cumsum([0, *map(len, variations.columns[:-1])])
            rise = np.log(np.maximum(np.maximum(*sides), 1))
            is_steep = np.add.reduceat(rise * rise, starts) > STEEP**2
            for member, cells, columns, low, high in compress(variations, is_steep):
                if (nominal := self.nominal[member, cells]).any():
                    bins = slice(cells.start % self.bins, (cells.stop - 1) % self.bins + 1)
                    new = SteepSample(member, bins, nominal, {})
                    factors = scale_factors(low[:, 0], high[:, 0], curve.join == "polynomial")
                    multiply(steep.setdefault((member, cells.start), new), columns, factors)
        for (curve, per_bin), variations in self.variations.items():
            for member, cells, columns, low, high in variations if per_bin and steep else ():
                sample = steep.get((member, cells.start))
                if sample and not curve.multiplies and (total := sample.nominal.sum()):
                    ends = low.sum(1) / total, high.sum(1) / total
                    multiply(sample, columns, shift_factors(*ends))
        return find_inflations(list(steep.values()), self.shape[0], counts, self.device)

    def _add(self, sample: Sample, member: int, cell: int, columns: Mapping[str, int]) -> None:
        cells = slice(cell, cell + len(sample.nominal))
        self.nominal[member, cells] = sample.nominal
        if sample.floor is not None:
            spared = sample.spares_negative & (self.nominal[member, cells] < 0)
            self.floor[member, cells] = np.where(spared, _NO_FLOOR, sample.floor)
        if sample.renormalised and sample.morphs and sum(sample.nominal) > 0:
            self.renormalised.append(Placed(member, cells, sample))
        if sample.quadrature:
            self.in_quadrature.append(Placed(member, cells, sample))
        for index, formula in enumerate(sample.formulas):
            self.formulas.append(FormulaUse(member, index, cells, formula.expression, columns))
        layers: list[Any] = [columns[name] for name in sample.factors]
        layers += [
            [columns.get(name, -1) for name in each.parameters] for each in sample.bin_factors
        ]
        for index, layer in enumerate(layers):
            if index == len(self.factors):
                self.factors.append(np.full(self.shape, -1))
            self.factors[index][member, cells] = layer
        for per_bin, modifiers in ((True, sample.morphs), (False, sample.scales)):
            for curve, names, low, high in _by_curve(modifiers):
                variations = self.variations.setdefault((curve, per_bin), _Variations())
                variations.member.append(member)
                variations.cell.append(cell)
                variations.bins.append(len(sample.nominal))
                variations.columns.append(np.array([columns[name] for name in names]))
                for store, values in ((variations.low, low), (variations.high, high)):
                    flat = chain.from_iterable(values) if per_bin else values
                    store.append(np.fromiter(flat, float).reshape(len(names), -1))

    def _inner_block(self, members: list[list[list[Sample]]], edges: tuple[int, ...]) -> Block:
        return BlockBuilder(members, self.positions, edges, self.shared, self.device).build()

    def _shifts(self, *, multiplies: bool, per_bin: bool | None = None) -> tuple[Shifts, ...]:
        found = []
        for (curve, given_per_bin), variations in self.variations.items():
            wanted = curve.multiplies == multiplies and per_bin in (None, given_per_bin)
            if curve.join == "polynomial" or not wanted:
                continue
            samples = []
            for member, cells, columns, low, high in variations:
                centre = self.nominal[member, cells] if given_per_bin else np.ones(1)
                if multiplies:
                    down, up = -np.log(_ratio(low, centre)), np.log(_ratio(high, centre))
                else:
                    down, up = centre - low, high - centre
                halves = np.array([up + down, up - down]) / 2
                if len(set(columns.tolist())) < len(columns):  # Variations of one parameter add up.
                    columns, places = np.unique(columns, return_inverse=True)
                    halves = (np.arange(len(columns))[:, None] == places) @ halves
                samples.append(SampleShifts(member, cells, columns, halves))
            jacobian_shape = self.bins, self.shared
            found.append(tabulate_shifts(curve, samples, self.shape, jacobian_shape, self.device))
        return tuple(found)

    def _morphing(self, base: Floats, shifts: tuple[Shifts, ...], floor: Floats) -> Morphing:
        if (floor == _NO_FLOOR).all():
            return Morphing(base=self._tensor(base), shifts=shifts)
        size = torch.stack([each.sizes() for each in shifts]).sum(0)
        return Morphing(
            base=self._tensor(base),
            shifts=shifts,
            floor=self._tensor(floor),
            softness=_FLOOR_SOFTNESS * size + 1e-100,
        )

    def _polynomials(self, variations: _Variations, per_bin: bool) -> Polynomials:
        sizes = [1] * self.bins if per_bin else [high - low for low, high in pairwise(self.edges)]
        group_of_bin = np.repeat(np.arange(len(sizes)), sizes)
        source = (group_of_bin * self.slots + np.arange(self.slots)[:, None]).ravel()
        used = np.concatenate(variations.columns)
        start, count = int(used.min()), int(np.ptp(used)) + 1
        factors = table_of_zeros(2, self.shape[0], count, len(sizes) * self.slots) + 1
        for member, cells, columns, low, high in variations:
            if len(set(columns.tolist())) < len(columns):
                cause = "a sample has two code 4 variations with the same parameter"
                raise InputError.of(cause, "Merge them into one")
            places = source[cells] if per_bin else source[cells.start, None]
            if per_bin:
                low, high = (_ratio(side, self.nominal[member, cells]) for side in (low, high))
            factors[:, member, columns[:, None] - start, places] = low, high
        return tabulate_polynomials(
            factors,
            self.device,
            start=start,
            count=count,
            groups=Groups.of(sizes, self.device),
            terms=Terms.on(self.device),
            cell_source=self._tensor(source[None]),
        )

    def _tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.as_tensor(array, device=self.device)


def _by_curve(modifiers: Sequence[Morph] | Sequence[Scale]) -> Iterator[tuple[Any, ...]]:
    """Yield each curve with the parameters, lows and highs of the modifiers that have it."""
    if not modifiers:
        return
    *columns, curves = zip(*modifiers, strict=True)
    if curves.count(curves[0]) == len(curves):
        yield curves[0], *columns
        return
    for curve in dict.fromkeys(curves):
        yield curve, *zip(*(each[:3] for each in modifiers if each.curve == curve), strict=True)


def _ratio(varied: Floats, nominal: Floats) -> Floats:
    ratio = np.divide(varied, nominal, out=np.ones_like(varied), where=nominal != 0)
    return np.maximum(ratio, LEAST_FACTOR)
