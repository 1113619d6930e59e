"""Where the samples and parameters of a batch of Specs go in the tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from histforge.spec import Gaussian, Parameter, Poisson, Sample, Spec

_SHARED = -1
# A parameter's use, in the order of the columns. Each piece then has a short run of them, and in
# the usual model each kind of constraint has one too.
_FACTOR, _SCALE, _BOTH, _MORPH, _LOCAL = range(5)
_CONSTRAINT_ORDER = {type(None): 0, Gaussian: 1, Poisson: 2}


class Column(NamedTuple):
    """One position in θ. Members may fill it with parameters of different names."""

    use: int
    constraint: int
    bin: int
    name: str
    ordinal: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The common shape of Specs with the same channels.

    Attributes:
        edges: The first bin of each channel, and the number of bins.
        common: By channel, the samples that every member has.
        own: By member and channel, the others.
        positions: By member, the column of each parameter.
    """

    edges: tuple[int, ...]
    common: list[list[Sample]]
    own: list[list[list[Sample]]]
    columns: list[Column]
    positions: list[dict[str, int]]

    @property
    def shared(self) -> int:
        """How many columns come before those that act on a single bin."""
        return sum(column.use != _LOCAL for column in self.columns)

    def interpolating(self) -> list[bool]:
        """Return which columns are the α of a variation."""
        return [column.use in (_SCALE, _BOTH, _MORPH) for column in self.columns]

    def varied_factors(self) -> list[bool]:
        """Return which columns are factors on a sample that also has variations."""
        found: set[int | None] = set()
        for channels, columns in zip(
            [self.common, *self.own], [self.positions[0], *self.positions], strict=True
        ):
            for sample in (sample for samples in channels for sample in samples):
                if sample.morphs or sample.scales:
                    found.update([columns[name] for name in sample.factors])
                    for each in sample.bin_factors:
                        found.update([columns.get(name) for name in each.parameters])
        return [column in found for column in range(len(self.columns))]

    def constrained(self, kind: type[Gaussian] | type[Poisson]) -> list[int]:
        """Return the columns with one kind of constraint."""
        order = _CONSTRAINT_ORDER[kind]
        return [index for index, column in enumerate(self.columns) if column.constraint == order]

    def parameters(self, spec: Spec, member: int) -> list[Parameter]:
        """Return a member's parameters by column, with a nameless constant where it has none."""
        row = [Parameter("", 1.0, 1.0, 1.0, True)] * len(self.columns)
        for parameter in spec.parameters:
            row[self.positions[member][parameter.name]] = parameter
        return row


def shape_of(spec: Spec) -> tuple[object, ...]:
    """Return what Specs must have in common to be compiled together."""
    sizes = tuple((channel.name, len(channel.observed)) for channel in spec.channels)
    return sizes, spec.poi, type(spec.constraints.get(spec.poi or "")), spec.shape_key


def lay_out(specs: Sequence[Spec]) -> Layout:
    """Return the layout of Specs that have the same `shape_of`."""
    first = specs[0]
    edges = (0, *accumulate(len(channel.observed) for channel in first.channels))
    kinds = [{name: type(term) for name, term in spec.constraints.items()} for spec in specs]
    disputed = {
        name
        for other in kinds[1:]
        if other != kinds[0]
        for name, _ in other.items() ^ kinds[0].items()
    }
    common = []
    for index, channel in enumerate(first.channels):
        counts = Counter(id(sample) for spec in specs for sample in spec.channels[index].samples)
        everywhere = [sample for sample in channel.samples if counts[id(sample)] == len(specs)]
        common.append([sample for sample in everywhere if disputed.isdisjoint(sample.parameters)])
    common_ids = [set(map(id, samples)) for samples in common]
    own = [
        [
            [sample for sample in channel.samples if id(sample) not in ids]
            for channel, ids in zip(spec.channels, common_ids, strict=True)
        ]
        for spec in specs
    ]

    # Parameters of the common samples keep one column; the rest fill columns of their kind.
    named = {first.poi or ""}.union(
        *(sample.parameters for samples in common for sample in samples)
    )
    own_uses = [_uses(channels, edges) for channels in own]
    named_uses = _uses(common, edges)
    for uses in own_uses:
        for name in named.intersection(uses):
            named_uses[name] = _merge(named_uses.get(name), uses[name])
    keys = []
    for spec, kind, uses in zip(specs, kinds, own_uses, strict=True):
        taken: Counter[tuple[int, int, int]] = Counter()
        key = {}
        for name, *_ in spec.parameters:
            use, bin_ = (named_uses if name in named else uses).get(name, (_FACTOR, _SHARED))
            sort = (use, _CONSTRAINT_ORDER[kind.get(name, type(None))], bin_)
            if name in named:
                key[name] = (*sort, name, 0)
            else:
                key[name] = (*sort, "", taken[sort])
                taken[sort] += 1
        keys.append(key)
    columns = sorted({column for key in keys for column in key.values()})
    index_of = {column: index for index, column in enumerate(columns)}
    return Layout(
        edges=edges,
        common=common,
        own=own,
        columns=[Column(*column) for column in columns],
        positions=[{name: index_of[column] for name, column in key.items()} for key in keys],
    )


def _uses(channels: Iterable[list[Sample]], edges: tuple[int, ...]) -> dict[str, tuple[int, int]]:
    """Return how each parameter is used, and its bin if it acts on only one."""
    uses: dict[str, tuple[int, int]] = {}
    scales: set[str] = set()
    morphs: set[str] = set()
    for samples, start in zip(channels, edges, strict=False):
        for sample in samples:
            scales.update([scale.parameter for scale in sample.scales])
            morphs.update([morph.parameter for morph in sample.morphs])
            uses.update(dict.fromkeys(sample.factors, (_FACTOR, _SHARED)))
            for factors in sample.bin_factors:
                for bin_, name in enumerate(factors.parameters, start):
                    if name:
                        uses[name] = _merge(uses.get(name), (_LOCAL, bin_))
            for each in sample.formulas + sample.quadrature:
                uses.update(dict.fromkeys(each.parameters, (_FACTOR, _SHARED)))
    for names, use in ((scales, _SCALE), (morphs, _MORPH), (scales & morphs, _BOTH)):
        uses.update(dict.fromkeys(names, (use, _SHARED)))
    return uses


def _merge(first: tuple[int, int] | None, second: tuple[int, int]) -> tuple[int, int]:
    if first is None or first == second:
        return second
    interpolating = {first[0], second[0]} - {_FACTOR, _LOCAL}
    if len(interpolating) > 1:
        return _BOTH, _SHARED
    return next(iter(interpolating), _FACTOR), _SHARED
