"""The channels of an analysis in neutral form, and what their modifiers ask of the parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Literal, NamedTuple

from histforge.errors import InputError, suggest
from histforge.formats.hs3.binning import Axis, bin_order
from histforge.formats.hs3.curves import linear_factor
from histforge.formats.hs3.dialect import Conventions, how_to_choose
from histforge.formats.hs3.document import Declarations, Document, Entry
from histforge.formats.hs3.functions import Functions, joined, located
from histforge.formats.hs3.samples import FREE, SILENT, PerBinModifier, ReadSample, Statement
from histforge.formats.numbers import relative_widths, usable_width
from histforge.formula import Call, Expression, Formula, PerBin
from histforge.renaming import renamed_sample
from histforge.spec import BinFactors, Channel, Morph, Sample, Scale


class ReadChannel(NamedTuple):
    """A histfactory_dist with its counts, and its samples by pointer. The name has no `model_`."""

    entry: Entry
    name: str
    axes: tuple[Axis, ...]
    samples: dict[str, ReadSample]
    observed: tuple[float, ...]


class Gamma(NamedTuple):
    """What a per-bin modifier asks of one of its parameters.

    Attributes:
        sigma: The relative uncertainty, for a constraint that is given by its type.
        held: Whether it is fixed whatever the file declares.
    """

    parameter: str
    statement: Statement
    sigma: float = 0.0
    held: bool = False


@dataclass
class Uses:
    """The parameters that samples use, with the pointer of a sample that does."""

    alphas: dict[tuple[str, Statement], str] = field(default_factory=dict)
    factors: dict[tuple[str, Statement], str] = field(default_factory=dict)
    gammas: dict[Gamma, str] = field(default_factory=dict)
    arguments: set[str] = field(default_factory=set)


class ChannelBuilder:
    """Makes the neutral channels of one analysis, and gathers their `uses`."""

    def __init__(
        self,
        document: Document,
        declared: Declarations,
        conventions: Conventions,
        samples: Sequence[ReadSample],
    ) -> None:
        self._samples = samples
        self.document, self.declared, self.conventions = document, declared, conventions
        self.uses = Uses()

    def build(self, channel: ReadChannel) -> Channel:
        """Return a channel whose samples are the objects made before, where nothing changed."""
        parameters = chain(self.declared, self._scalars())
        functions = Functions(self.document, self._argument, parameters, channel.axes)
        staterrors = self._staterrors(channel)
        floors = self.document.choices.get("floors", {}).get(channel.entry.value["name"], {})
        samples = []
        for pointer, read in channel.samples.items():
            self.uses.alphas.update(dict.fromkeys(read.alphas, pointer))
            floor = floors.get(read.name, self.conventions.floor)
            try:
                factors, formulas = self._factors(read, functions, pointer)
                per_bin = tuple(
                    self._per_bin(read, m, staterrors, channel.axes, pointer) for m in read.per_bin
                )
            except InputError as error:
                raise located(error, pointer) from None
            key = (factors, formulas, per_bin, floor)
            if key not in read.finished:
                read.finished[key] = self._sample(read, *key)
            samples.append(read.finished[key])
        name = self.document.own_name(channel.name)
        return Channel(name=name, samples=tuple(samples), observed=channel.observed)

    def _sample(
        self,
        read: ReadSample,
        factors: tuple[str, ...],
        formulas: tuple[Formula, ...],
        bin_factors: tuple[BinFactors, ...],
        floor: float | None,
    ) -> Sample:
        own = self.document.own_name
        for kind in (Morph, Scale):
            if linear := [each for each in read.linear if isinstance(each, kind)]:
                product = joined("*", [self._linear(each, read.nominal) for each in linear])
                if floor is not None:
                    product = Call("max", (product, 0.0))
                formulas += (Formula(own(linear[0].parameter), product),)
        sample = Sample(
            name=own(read.name),
            nominal=read.nominal,
            morphs=tuple(read.morphs),
            scales=tuple(read.scales),
            factors=factors,
            bin_factors=bin_factors,
            formulas=formulas,
            floor=floor if read.morphs else None,
        )
        if self.document.choices.get("names", {}).keys().isdisjoint(sample.parameters):
            return sample
        return renamed_sample(sample, {name: own(name) for name in sample.parameters})

    def _linear(self, variation: Morph | Scale, nominal: tuple[float, ...]) -> Expression:
        alpha = variation.parameter
        if isinstance(variation, Scale):
            _, low, high, _ = variation
            return linear_factor(alpha, (high - low) / 2, (high + low) / 2 - 1)
        bins = list(zip(variation.low, nominal, variation.high, strict=True))
        odd = tuple((high - low) / 2 / centre if centre else 0.0 for low, centre, high in bins)
        even = tuple((high + low) / 2 / centre - 1 if centre else 0.0 for low, centre, high in bins)
        return linear_factor(alpha, PerBin(odd), PerBin(even))

    def _factors(
        self, read: ReadSample, functions: Functions, pointer: str
    ) -> tuple[tuple[str, ...], tuple[Formula, ...]]:
        defined = self.document.named["functions"]
        factors, customs = [], list(read.customs)
        for name, statement in read.factors:
            if name in defined and not statement:
                customs.append(name)
            else:
                factors.append(name)
                self.uses.factors[name, statement] = pointer
        own = self.document.own_name
        return tuple(factors), tuple(Formula(own(name), functions.expand(name)) for name in customs)

    def _scalars(self) -> Iterator[str]:
        return (use[0] for read in self._samples for use in (*read.factors, *read.alphas))

    def _argument(self, name: str) -> str:
        if name not in self.declared and name not in self._scalars():
            known = [*self.document.named["functions"], *self.declared.values]
            cause = f"{name!r} is no function, observable or declared parameter"
            raise InputError.of(cause, f"Give it a value or a range. {suggest(name, known)}")
        self.uses.arguments.add(name)
        return name

    def _per_bin(
        self,
        read: ReadSample,
        modifier: PerBinModifier,
        staterrors: dict[tuple[str, ...], list[Gamma]],
        axes: tuple[Axis, ...],
        pointer: str,
    ) -> BinFactors:
        kind: Literal["shapefactor", "shapesys", "staterror"]
        if modifier.kind == "staterror":
            gammas, errors = staterrors[modifier.parameters], self._errors(read, modifier)
            kind = "staterror"
        else:
            gammas = self._shape_gammas(read, modifier)
            errors = tuple(g.sigma * abs(n) for g, n in zip(gammas, read.nominal, strict=True))
            free = all(each.statement in (FREE, "Const") and not each.held for each in gammas)
            kind = "shapefactor" if free else "shapesys"
        if order := bin_order([gamma.parameter for gamma in gammas], axes):
            gammas, errors = [gammas[index] for index in order], ()
        own = self.document.own_name
        self.uses.gammas.update({gamma: pointer for gamma in gammas if own(gamma.parameter)})
        parameters = tuple(gamma.parameter for gamma in gammas)
        return BinFactors(own(modifier.name), parameters, kind, errors if any(errors) else ())

    def _shape_gammas(self, read: ReadSample, modifier: PerBinModifier) -> list[Gamma]:
        names = modifier.parameters or _default_names(modifier.name, len(read.nominal))
        pairs = list(zip(names, modifier.statements, strict=True))
        silent = set(modifier.statements) == {SILENT}
        if not any(modifier.values) or (silent and self.document.version >= (0, 3)):
            return [self._without_uncertainty(*pair, bool(modifier.values)) for pair in pairs]
        widths = self._relative(modifier, read.nominal)
        default = "Poisson" if self.conventions.shapesys == "absolute" else "Gauss"
        return [
            self._gamma(name, default if statement == SILENT else statement, width)
            for (name, statement), width in zip(pairs, widths, strict=True)
        ]

    def _without_uncertainty(self, name: str, statement: Statement, has_values: bool) -> Gamma:
        """Return a γ of a shapefactor, which ROOT spells as a shapesys whose `vals` are 0."""
        if statement not in ("Gauss", "Poisson"):
            return Gamma(name, statement or FREE)
        if not has_values:
            cause = f"the {statement} constraint of {name!r} has no width"
            raise InputError.of(cause, "Give the modifier 'data' with 'vals', or no constraint")
        return Gamma(name, "Const", held=self.conventions.shapesys == "absolute")

    def _relative(self, modifier: PerBinModifier, nominal: tuple[float, ...]) -> Sequence[float]:
        if self.conventions.shapesys == "relative":
            return modifier.values
        is_implied = not {SILENT, "Gauss", "Poisson"}.isdisjoint(modifier.statements)
        if self.conventions.shapesys is None and is_implied:
            raise InputError.of(
                f"nothing shows whether the 'vals' of {modifier.name!r} are relative or absolute",
                how_to_choose("shapesys", "relative", "absolute"),
            )
        bins = zip(modifier.values, nominal, strict=True)
        return [value / abs(content) if content else 0.0 for value, content in bins]

    def _staterrors(self, channel: ReadChannel) -> dict[tuple[str, ...], list[Gamma]]:
        """Return the γ of each staterror of a channel, by the parameters that it lists."""
        carriers: dict[tuple[str, ...], list[tuple[ReadSample, PerBinModifier]]] = {}
        for read in channel.samples.values():
            for modifier in read.per_bin:
                if modifier.kind == "staterror":
                    carriers.setdefault(modifier.parameters, []).append((read, modifier))
        if not carriers:
            return {}
        # Those that list none share the channel's.
        default = _default_names(f"stat_{channel.name}", len(channel.observed))
        first = next(filter(None, carriers), default)
        carriers.setdefault(first, []).extend(carriers.pop((), []))
        found = {names: self._stat_gammas(channel, names, each) for names, each in carriers.items()}
        return found | {(): found[first]}

    def _stat_gammas(
        self,
        channel: ReadChannel,
        names: tuple[str, ...],
        carriers: list[tuple[ReadSample, PerBinModifier]],
    ) -> list[Gamma]:
        block: dict[str, Any] = channel.entry.value.get("staterror", {})
        errors = (self._errors(*carrier) for carrier in carriers)
        widths = relative_widths((read.nominal for read, _ in carriers), errors)
        statements = zip(*(modifier.statements for _, modifier in carriers), strict=True)
        gammas = []
        for name, sigma, said in zip(names, widths, statements, strict=True):
            stated = set(said) - {SILENT}
            if len(stated) > 1:
                cause = f"the samples of {channel.name!r} disagree on the constraint of {name!r}"
                raise channel.entry.refusal(cause, "Give each staterror the same one")
            gamma = self._gamma(name, stated.pop() if stated else self._stat_type(channel), sigma)
            is_small = sigma < block.get("relThreshold", 0) or (
                gamma.statement is FREE and not sigma
            )
            gammas.append(gamma._replace(held=True) if is_small else gamma)
        return gammas

    def _stat_type(self, channel: ReadChannel) -> Statement:
        block = channel.entry.value.get("staterror", {})
        if stated := block.get("constraint_type") or block.get("constraint"):
            return str(stated)
        if self.document.version >= (0, 3) and not block:
            return FREE
        if not (block or self.conventions.staterror):
            raise channel.entry.refusal(
                f"nothing shows whether the staterror of {channel.name!r} is Poisson or Gaussian",
                how_to_choose("staterror", "Poisson", "Gauss"),
            )
        return self.conventions.staterror or "Poisson"

    def _errors(self, read: ReadSample, modifier: PerBinModifier) -> tuple[float, ...]:
        if modifier.values:
            return modifier.values
        counts = self.document.version < (0, 3)
        return tuple(math.sqrt(abs(content)) if counts else 0.0 for content in read.nominal)

    def _gamma(self, name: str, statement: Statement, sigma: float) -> Gamma:
        if statement not in ("Gauss", "Poisson"):
            return Gamma(name, statement)
        width = usable_width(abs(sigma))
        return Gamma(name, statement, width) if width else Gamma(name, "Const", held=True)


def _default_names(name: str, bins: int) -> tuple[str, ...]:
    return tuple(f"gamma_{name}_bin_{index}" for index in range(bins))
