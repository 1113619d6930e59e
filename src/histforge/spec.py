"""One neutral, immutable description of a binned model, whatever format it came from."""

from __future__ import annotations

import difflib
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

from histforge.errors import InputError, Problem, suggest
from histforge.formula import Formula


class Curve(NamedTuple):
    """How a variation given at α = ±1 extends to every α.

    Attributes:
        join: What connects the two sides for |α| < width.
        multiplies: Whether the sides are exponential and multiply, or are linear and add.
    """

    join: Literal["kink", "parabola", "smooth", "polynomial"]
    multiplies: bool
    width: float = 1.0


CODE0 = Curve("kink", multiplies=False)
CODE1 = Curve("kink", multiplies=True)
CODE2 = Curve("parabola", multiplies=False)
CODE4 = Curve("polynomial", multiplies=True)
CODE4P = Curve("smooth", multiplies=False)
CURVES = {"code0": CODE0, "code1": CODE1, "code2": CODE2, "code4": CODE4, "code4p": CODE4P}
_CODES = {"histosys": ("code0", "code2", "code4p"), "normsys": ("code1", "code4")}


# Models hold these by the ten thousand, and named tuples are the quickest records to make.
class Morph(NamedTuple):
    """A sample's absolute yields with the parameter at −1 and +1 (histosys)."""

    parameter: str
    low: tuple[float, ...]
    high: tuple[float, ...]
    curve: Curve = CODE4P


class Scale(NamedTuple):
    """Factors on a whole sample with the parameter at −1 and +1 (normsys)."""

    parameter: str
    low: float
    high: float
    curve: Curve = CODE4


class BinFactors(NamedTuple):
    """One parameter per bin that multiplies the sample; "" for none.

    Only writers read the kind, and the sample's own absolute uncertainties.
    """

    name: str
    parameters: tuple[str, ...]
    kind: Literal["shapefactor", "shapesys", "staterror"]
    uncertainties: tuple[float, ...] = ()


class Gaussian(NamedTuple):
    """The constraint G(observed | parameter, sigma), or `sigma_below` under the observed value."""

    observed: float
    sigma: float
    sigma_below: float | None = None


class Poisson(NamedTuple):
    """The constraint P(observed | parameter × scale)."""

    observed: float
    scale: float


class Parameter(NamedTuple):
    """One scalar parameter. The components of a vector are called `name[i]`."""

    name: str
    init: float
    low: float = -math.inf
    high: float = math.inf
    fixed: bool = False


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One process in one channel: its morphed yields times every factor.

    Attributes:
        factors: Parameters that multiply the whole sample (normfactor, lumi).
        formulas: Factors that are functions of the parameters, and perhaps of the bin.
        floor: The least yield of a bin after additive morphing, if the format sets one.
        spares_negative: Whether that floor leaves out the bins whose nominal yield is negative.
        renormalised: Whether the morphed and floored yields are scaled back to the nominal sum.
        quadrature: Samples whose yields, added in quadrature bin by bin, are one more factor.
    """

    name: str
    nominal: tuple[float, ...]
    morphs: tuple[Morph, ...] = ()
    scales: tuple[Scale, ...] = ()
    factors: tuple[str, ...] = ()
    bin_factors: tuple[BinFactors, ...] = ()
    formulas: tuple[Formula, ...] = ()
    floor: float | None = None
    spares_negative: bool = False
    renormalised: bool = False
    quadrature: tuple[Sample, ...] = ()

    @cached_property
    def parameters(self) -> frozenset[str]:
        """The names of all parameters that act on this sample."""
        return frozenset(
            [morph.parameter for morph in self.morphs]
            + [scale.parameter for scale in self.scales]
            + [name for factors in self.bin_factors for name in factors.parameters if name]
        ).union(self.factors, *(each.parameters for each in self.formulas + self.quadrature))

    @cached_property
    def floored(self) -> Sample:
        """The sample with ROOT's floor at 0, unless it has a floor already or nothing shifts it."""
        if self.floor is not None or all(morph.curve.multiplies for morph in self.morphs):
            return self
        return replace(self, floor=0.0, spares_negative=True)

    @cached_property
    def filled_bins(self) -> frozenset[int]:
        """The bins in which some parameter values give this sample a yield."""
        empty = [index for index, value in enumerate(self.nominal) if not value]
        for morph in self.morphs if empty else ():
            empty = [index for index in empty if not (morph.low[index] or morph.high[index])]
        return frozenset(range(len(self.nominal))).difference(empty)


@dataclass(frozen=True, kw_only=True)
class Channel:
    """Samples with a common binning, and the counts observed in it."""

    name: str
    samples: tuple[Sample, ...]
    observed: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class Spec:
    """A whole likelihood.

    Attributes:
        constraints: The auxiliary measurement of each constrained parameter, by name.
        poi: The parameter of interest. In a background-only model it names no parameter.
        pois: The candidates, where the file names several and none was chosen.
        groups: Named sets of parameters.
        source: The file to name in messages.
    """

    channels: tuple[Channel, ...]
    parameters: tuple[Parameter, ...]
    constraints: dict[str, Gaussian | Poisson]
    poi: str | None = None
    pois: tuple[str, ...] = ()
    groups: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    source: str = ""

    @property
    def shape_key(self) -> object:
        """What else than channels and POI two Specs must share to be compiled together."""
        return None

    def samples(self) -> Iterator[Sample]:
        """Yield the samples of every channel."""
        return (sample for channel in self.channels for sample in channel.samples)

    def without(self, channels: Collection[str]) -> Spec:
        """Return the model without some channels, and without the parameters only they have."""
        names = [channel.name for channel in self.channels]
        for name in set(channels).difference(names):
            raise InputError.of(f"no channel {name!r}", suggest(name, names), file=self.source)
        kept = replace(self, channels=tuple(c for c in self.channels if c.name not in channels))
        if not kept.channels:
            raise InputError.of("no channel is left", "Keep at least one", file=self.source)
        used = frozenset().union(*(sample.parameters for sample in kept.samples()))
        return replace(
            kept,
            parameters=tuple(parameter for parameter in self.parameters if parameter.name in used),
            constraints={name: term for name, term in self.constraints.items() if name in used},
        )

    def with_curves(self, codes: Mapping[str, str]) -> Spec:
        """Return the model with other interpolation codes for "histosys" or "normsys"."""
        for kind, code in codes.items():
            if kind not in _CODES:
                raise InputError.of(f"{kind!r} has no interpolation code", suggest(kind, _CODES))
            if code not in _CODES[kind]:
                remedy = f"Choose from {', '.join(_CODES[kind])}"
                raise InputError.of(f"{code!r} is not an interpolation code of {kind}", remedy)

        def convert(sample: Sample) -> Sample:
            for kind, code in codes.items():
                key = "morphs" if kind == "histosys" else "scales"
                changed: Any = tuple(
                    each._replace(curve=CURVES[code]) for each in getattr(sample, key)
                )
                sample = replace(sample, **{key: changed})
            return sample

        channels = (replace(c, samples=tuple(map(convert, c.samples))) for c in self.channels)
        return replace(self, channels=tuple(channels)) if codes else self

    def with_floor(self) -> Spec:
        """Return the model with ROOT's floor. Specs that share a sample still do afterwards."""
        channels = (
            replace(channel, samples=tuple(sample.floored for sample in channel.samples))
            for channel in self.channels
        )
        return replace(self, channels=tuple(channels))

    def impossible_bins(self) -> list[Problem]:
        """Return a problem for each bin that has events where no sample can have any."""
        problems = []
        for channel in self.channels:
            unexplained = {index for index, count in enumerate(channel.observed) if count > 0}
            for sample in channel.samples:
                if unexplained:
                    unexplained -= sample.filled_bins
            problems += [
                Problem(
                    file=self.source,
                    cause=f"channel {channel.name!r}, bin {index} has a count of "
                    f"{channel.observed[index]:g} where every sample is 0",
                    remedy="Add the missing sample, or remove the bin",
                )
                for index in sorted(unexplained)
            ]
        return problems

    def doubts(self) -> list[Problem]:
        """Return what is no obstacle to compiling, but will stop a test of the POI."""
        tested = self.near_poi() or any(p.name == self.poi for p in self.parameters)
        problems = [problem] if tested and (problem := self.poi_problem()) else []
        for channel in self.channels:
            background = [sample for sample in channel.samples if self.poi not in sample.factors]
            if any(sample.morphs or sample.formulas for sample in background):
                continue
            problems += [
                Problem(
                    file=self.source,
                    cause=f"channel {channel.name!r}, bin {index} has the negative total "
                    f"{sum(yields):g} with no signal",
                    remedy="Correct the yields of that bin, or remove it",
                )
                for index, yields in enumerate(zip(*(s.nominal for s in background), strict=True))
                if sum(yields) < 0
                and (max(yields) <= 0 or not any(s.parameters for s in background))
            ]
        return problems

    def poi_problem(self) -> Problem | None:
        """Return why no hypothesis on the parameter of interest can be tested, if so."""
        if not self.poi and self.pois:
            cause = f"the model has several parameters of interest: {', '.join(self.pois)}"
            remedy = "Choose one with poi= or --poi"
        elif not self.poi:
            cause, remedy = "the model has no parameter of interest", "Name one with poi= or --poi"
        elif self.poi not in (parameter.name for parameter in self.parameters):
            cause = f"the POI {self.poi!r} is not a parameter of the model, so there is no signal"
            remedy = "Apply a signal patch, or name another POI with poi= or --poi"
            remedy += f". Did you mean {near!r}?" if (near := self.near_poi()) else ""
        elif not any(map(self._has_signal, self.channels)):
            cause = f"the POI {self.poi!r} changes no bin, so it can be neither tested nor limited"
            remedy = "Give the signal a yield"
        else:
            return None
        return Problem(file=self.source, cause=cause, remedy=remedy)

    def near_poi(self) -> str:
        """Return the free parameter whose name is the POI's but for a slip of the keys."""
        free = {p.name.lower(): p.name for p in self.parameters if p.name not in self.constraints}
        near = difflib.get_close_matches((self.poi or "").lower(), free, n=1, cutoff=0.9)
        return free[near[0]] if near else ""

    def _has_signal(self, channel: Channel) -> bool:
        carriers = [s for s in channel.samples if self.poi in s.parameters and s.filled_bins]
        if any(len(sample.factors) > 1 for sample in carriers):
            zeros = {p.name for p in self.parameters if p.fixed and not p.init} - {self.poi}
            carriers = [sample for sample in carriers if zeros.isdisjoint(sample.factors)]
        # Samples with the same modifiers can cancel.
        alike: dict[Sample, list[tuple[float, ...]]] = {}
        for sample in carriers if len(carriers) > 1 else ():
            alike.setdefault(replace(sample, name="", nominal=()), []).append(sample.nominal)
        return len(carriers) == 1 or any(
            shape.morphs or any(map(sum, zip(*yields, strict=True)))
            for shape, yields in alike.items()
        )
