"""A Spec in HistFactory's terms, for the writers of pyhf JSON and XML."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from histforge.errors import InputError, Problem
from histforge.formats.names import unused_name
from histforge.formats.numbers import shared_out
from histforge.spec import CODE4, CODE4P, BinFactors, Gaussian, Morph, Poisson, Sample, Spec

_KINDS = {"shapefactor": type(None), "shapesys": Poisson, "staterror": Gaussian}


class InexactError(InputError):
    """A format cannot express a model. `approximations` names those that would help."""

    approximations: tuple[str, ...] = ()


def inexact(target: str, refusals: Mapping[str, Sequence[str]], file: str) -> InexactError:
    """Return the refusal of what a format lacks, given by the approximation that helps, or ""."""
    problems = []
    for approximation, (first, *others) in refusals.items():
        cause = f"{target} cannot express {first}" + f" (and {len(others)} more)" * bool(others)
        remedy = f"Accept the approximation with --approximate {approximation} or approximate="
        remedy = remedy if approximation else "Convert to HS3, or use the file as it is"
        problems.append(Problem(file=file, cause=cause, remedy=remedy))
    error = InexactError(*problems)
    error.approximations = tuple(filter(None, refusals))
    return error


class Carrier(NamedTuple):
    """A sample that a vector multiplies, with the uncertainties that its file gave it."""

    channel: str
    sample: Sample
    uncertainties: tuple[float, ...]


class Vector(NamedTuple):
    """Per-bin factors with one type of constraint, under a name that is theirs alone."""

    name: str
    kind: str
    constraint: type
    parameters: tuple[str, ...]
    carriers: list[Carrier]

    @property
    def totals(self) -> list[float]:
        """The carriers' yield in each bin."""
        return [
            sum(cells) for cells in zip(*(c.sample.nominal for c in self.carriers), strict=True)
        ]

    def shares(self, widths: list[float]) -> list[list[float]]:
        """Return absolute uncertainties for each carrier that add up to relative `widths`."""
        totals = (width * abs(total) for width, total in zip(widths, self.totals, strict=True))
        yields = [carrier.sample.nominal for carrier in self.carriers]
        return shared_out(totals, yields, [carrier.uncertainties for carrier in self.carriers])


class Modifiers:
    """The role of each parameter, and all that a target format cannot say about the model.

    Attributes:
        alphas: The parameters of histosys and normsys.
        factors: The parameters that multiply whole samples.
        in_formulas: The parameters that formulas use.
    """

    def __init__(self, spec: Spec, target: str) -> None:
        if type(spec) is not Spec:
            cause = f"a simplified likelihood has no form in {target}"
            raise InputError.of(cause, "Use the file as it is", file=spec.source)
        self.spec = spec
        self.parameters = {parameter.name: parameter for parameter in spec.parameters}
        samples = list(spec.samples())
        self.alphas = dict.fromkeys(m.parameter for s in samples for m in s.morphs + s.scales)
        self.factors = dict.fromkeys(name for sample in samples for name in sample.factors)
        self.in_formulas = {n for sample in samples for f in sample.formulas for n in f.parameters}
        self.vectors: list[Vector] = []
        self._target = target
        self._refusals: dict[str, list[str]] = {}
        self._on: dict[tuple[str, str], list[tuple[Vector, int]]] = {}
        self._find_vectors()

    def on(self, channel: str, sample: Sample) -> list[tuple[Vector, int]]:
        """Return the vectors of a sample, each with the sample's place among its carriers."""
        return self._on.get((channel, sample.name), [])

    def widths(self, vector: Vector) -> list[float]:
        """Return the relative uncertainty of each component; 0 if it is fixed or has none."""
        return [
            width_of(self.spec.constraints.get(name))
            if name and not self.parameters[name].fixed
            else 0.0
            for name in vector.parameters
        ]

    def refuse(self, what: str, approximation: str = "") -> None:
        """Record something that the target lacks, with the approximation that removes it."""
        self._refusals.setdefault(approximation, []).append(what)

    def check(self, floor: float | None) -> None:
        """Raise all that was refused and all that HistFactory lacks.

        Args:
            floor: What the target floors a sample with histosys at.
        """
        for channel in self.spec.channels:
            for sample in channel.samples:
                owner = f"sample {sample.name!r} of channel {channel.name!r}"
                self._check_sample(sample, owner, floor if sample.morphs else None)
        components = [name for vector in self.vectors for name in vector.parameters if name]
        for name, count in Counter([*self.alphas, *self.factors, *components]).items():
            if count > 1:
                self.refuse(f"the parameter {name!r} in modifiers of different types or extents")
        for name, term in self.spec.constraints.items():
            if isinstance(term, Gaussian) and term.sigma_below not in (None, term.sigma):
                self.refuse(f"the two-piece Gaussian constraint of {name!r}", "constraints")
        if self._refusals:
            raise inexact(self._target, self._refusals, self.spec.source)

    def _check_sample(self, sample: Sample, owner: str, floor: float | None) -> None:
        odd = [m.parameter for m in sample.morphs if m.curve != CODE4P]
        for name in odd + [s.parameter for s in sample.scales if s.curve != CODE4]:
            self.refuse(f"the interpolation of {name!r} on {owner}", "interpolation")
        if sample.renormalised:
            self.refuse(f"the renormalisation of {owner}", "interpolation")
        per_bin = [name for factors in sample.bin_factors for name in factors.parameters]
        if sample.quadrature or Gaussian(0.0, 1.0) in map(self.spec.constraints.get, per_bin):
            self.refuse(f"the additive MC statistics in {owner}", "mc-statistics")
        if sample.floor != floor:
            highest = max(value for value in (sample.floor, floor) if value is not None)
            if self._lowest_yield(sample) < highest:
                state = "without a floor" if sample.floor is None else "with its floor"
                self.refuse(
                    f"{owner} {state}, since its yield can fall below {highest:g}", "floors"
                )
        for names, approximation in (
            ([scale.parameter for scale in sample.scales], "interpolation"),
            ([morph.parameter for morph in sample.morphs], ""),
            (list(sample.factors), ""),
        ):
            if len(set(names)) < len(names):
                self.refuse(f"one parameter twice in one role on {owner}", approximation)

    def _lowest_yield(self, sample: Sample) -> float:
        """Return a lower bound on the morphed yields, for parameters within their bounds."""

        def drop(morph: Morph, index: int, nominal: float) -> float:
            up, down = morph.high[index] - nominal, morph.low[index] - nominal
            _, _, low, high, _ = self.parameters[morph.parameter]
            ends = [shift * max(end, 1) for shift, end in ((up, high), (down, -low)) if shift]
            return min([*ends, -abs(up - down) / 2])

        return min(
            nominal + sum(drop(morph, index, nominal) for morph in sample.morphs)
            for index, nominal in enumerate(sample.nominal)
        )

    def _find_vectors(self) -> None:
        found: dict[tuple[str, ...], Vector] = {}
        taken = {*self.alphas, *self.factors, "lumi"}
        for channel in self.spec.channels:
            for sample in channel.samples:
                for factors in sample.bin_factors:
                    for constraint, names in self._by_constraint(factors).items():
                        if names not in found:
                            name = unused_name(
                                (factors.name, f"{factors.name}_{channel.name}"), taken
                            )
                            taken.add(name)
                            found[names] = Vector(name, factors.kind, constraint, names, [])
                        vector = found[names]
                        mine = self._on.setdefault((channel.name, sample.name), [])
                        if any(other is vector for other, _ in mine):
                            self.refuse(f"{vector.name!r} twice on sample {sample.name!r}")
                        mine.append((vector, len(vector.carriers)))
                        vector.carriers.append(Carrier(channel.name, sample, factors.uncertainties))
        self.vectors = list(found.values())

    def _by_constraint(self, factors: BinFactors) -> dict[type, tuple[str, ...]]:
        """Split per-bin factors by their type of constraint. Fixed ones join the first type."""
        types = {name: type(self.spec.constraints.get(name)) for name in factors.parameters if name}
        floating = {name: kind for name, kind in types.items() if not self.parameters[name].fixed}
        constrained = [kind for kind in types.values() if kind is not type(None)]
        first = [*floating.values(), *constrained, _KINDS[factors.kind]][0]
        return {
            kind: tuple(n if floating.get(n, first) is kind else "" for n in factors.parameters)
            for kind in dict.fromkeys(floating.get(name, first) for name in types)
        }


def width_of(constraint: Gaussian | Poisson | None) -> float:
    """Return a constraint's uncertainty as files state it; 0 for no constraint."""
    if isinstance(constraint, Poisson):
        return float(constraint.scale**-0.5)
    return constraint.sigma if constraint else 0.0


def differing_measurements(first: str, other: str, target: str, file: str) -> InputError:
    """Return the refusal of two measurements that a format's one set of channels cannot serve."""
    cause = f"the measurements {first!r} and {other!r} differ in more than {target} lets them"
    return InputError.of(
        cause, "Convert one at a time, with --measurement or measurement=", file=file
    )
