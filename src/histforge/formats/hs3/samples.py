"""One sample of a histfactory_dist, as far as it can be read without the rest of the document."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from histforge.formats.hs3.curves import (
    DEFAULT_CURVES,
    LINEAR_FACTOR,
    Interpolation,
    interpolation_of,
)
from histforge.formats.hs3.offsets import plus
from histforge.formats.numbers import Report, check_numbers, is_usable
from histforge.spec import CODE4, Curve, Morph, Sample, Scale

# What a modifier says of a parameter's constraint: a type, a distribution's name, or one of these.
SILENT = ""
FREE = None
Statement = str | None

_PER_BIN = ("shapesys", "shapefactor", "staterror")


class Context(NamedTuple):
    """All outside a sample that its reading depends on.

    Attributes:
        defaults: The interpolation of a histosys and of a normsys that state none.
        offset: What to add to every template of a sample that was raised for ROOT's sake.
    """

    channel: str
    sample: str
    bins: int
    defaults: tuple[Interpolation | None, Interpolation | None]
    offset: tuple[float, ...] = ()


class PerBinModifier(NamedTuple):
    """A shapesys, shapefactor or staterror as the file has it.

    Attributes:
        statements: For each bin, what it says of the constraint.
        values: The `vals` of a shapesys, or the absolute errors of a staterror.
    """

    kind: str
    name: str
    parameters: tuple[str, ...]
    statements: tuple[Statement, ...]
    values: tuple[float, ...]


@dataclass(slots=True)
class ReadSample:
    """A sample in the file's own names.

    Attributes:
        entry: The sample's JSON. Holding it keeps its `id`, the key of the cache, unique.
        linear: The variations that multiply as linear factors.
        alphas: The parameter of each variation, with what it says of the constraint.
        factors: The same for normfactors and custom modifiers, whose name may be a function's.
        marks: Which programs' habits it shows: "ROOT" or "pyhs3".
        finished: The sample's neutral forms, by what they take from the rest of the document.
    """

    entry: dict[str, Any]
    name: str
    nominal: tuple[float, ...]
    morphs: list[Morph] = field(default_factory=list)
    scales: list[Scale] = field(default_factory=list)
    linear: list[Morph | Scale] = field(default_factory=list)
    alphas: dict[tuple[str, Statement], None] = field(default_factory=dict)
    factors: list[tuple[str, Statement]] = field(default_factory=list)
    customs: list[str] = field(default_factory=list)
    per_bin: list[PerBinModifier] = field(default_factory=list)
    marks: set[str] = field(default_factory=set)
    finished: dict[object, Sample] = field(default_factory=dict)


def read_sample(
    entry: dict[str, Any], context: Context, pointer: str, report: Report
) -> ReadSample:
    """Check and convert a sample that fits the schema."""
    reader = _SampleReader(entry, context, pointer, report)
    read = reader.run()
    if (offset := context.offset) and reader.has_usable_numbers:
        read.nominal = plus(read.nominal, offset)
        read.morphs = [
            each._replace(low=plus(each.low, offset), high=plus(each.high, offset))
            for each in read.morphs
        ]
    return read


class _SampleReader:
    def __init__(
        self, entry: dict[str, Any], context: Context, pointer: str, report: Report
    ) -> None:
        self.read = ReadSample(entry, context.sample, tuple(entry["data"]["contents"]))
        self.context, self.pointer, self.report = context, pointer, report
        self.owner = f"sample {context.sample!r} of channel {context.channel!r}"
        self.index = 0
        self.has_usable_numbers = True
        self.multiplied: set[str] = set()

    def run(self) -> ReadSample:
        read = self.read
        for key in ("contents", "errors"):
            if key in read.entry["data"]:
                self._check(read.entry["data"][key], f"{self.pointer}/data/{key}", self.owner)
        for self.index, modifier in enumerate(read.entry.get("modifiers") or ()):
            kind = modifier["type"]
            if "constraint_name" in modifier or "constraint_type" in modifier:
                read.marks.add("ROOT")
            if kind in DEFAULT_CURVES:
                self._add_variation(modifier, kind)
            elif kind in _PER_BIN:
                self._add_per_bin(modifier, kind)
            elif kind == "custom":
                read.customs.append(modifier["name"])
            else:
                read.factors.append(self._scalar(modifier, ""))
        polynomials = [scale.parameter for scale in read.scales if scale.curve is CODE4]
        if len(set(polynomials)) < len(polynomials):
            twice = next(name for name in polynomials if polynomials.count(name) > 1)
            cause = f"{self.owner} has two normsys with the parameter {twice!r}"
            self.report(f"{self.pointer}/modifiers", cause, "Merge the two, or rename one")
        return read

    def _add_variation(self, modifier: dict[str, Any], kind: str) -> None:
        read, data = self.read, modifier["data"]
        use = self._scalar(modifier, "alpha_")
        read.alphas[use] = None
        curve = self.context.defaults[kind == "normsys"]
        if curve is None or "interpolation" in modifier or "interpolation" in data:
            curve = self._stated_curve(modifier, kind)
        linear = not isinstance(curve, Curve)
        shape = curve if isinstance(curve, Curve) else CODE4
        if shape.multiplies:
            self.multiplied.add(kind)
        elif kind in self.multiplied:
            cause = "adds after another one has multiplied, which is not supported"
            self._refuse(cause, "Use one type of interpolation, or list those that add first")
        if kind == "histosys":
            low, high = tuple(data["lo"]["contents"]), tuple(data["hi"]["contents"])
            if not (len(low) == len(high) == self.context.bins and is_usable(low + high)):
                for side in ("lo", "hi"):
                    self._check_own(data[side]["contents"], f"/data/{side}/contents")
            (read.linear if linear else read.morphs).append(Morph(use[0], low, high, shape))
            return
        down, up = data["lo"], data["hi"]
        if not (0 <= down < 1e100 and 0 <= up < 1e100):
            down, up = self._unusual_factors(down, up, curve)
        (read.linear if linear else read.scales).append(Scale(use[0], down, up, shape))

    def _unusual_factors(
        self, down: float, up: float, curve: Interpolation | None
    ) -> tuple[float, float]:
        if not is_usable([down, up]):
            self._refuse("has a factor that is not a finite number below 1e100", "Correct it")
        elif curve == CODE4:  # As in ROOT, which takes the least positive factor instead.
            return max(down, 0.0), max(up, 0.0)
        elif isinstance(curve, Curve) and curve.multiplies:
            self._refuse("has a negative factor, which has no powers", "Give 0 or more")
        return down, up

    def _stated_curve(self, modifier: dict[str, Any], kind: str) -> Interpolation:
        if "interpolation" in modifier["data"]:
            self.read.marks.add("pyhs3")
        stated = modifier.get("interpolation", modifier["data"].get("interpolation"))
        if curve := interpolation_of(stated, kind):
            return curve
        if stated is None:
            cause = "has no interpolation, which HS3 0.3 requires"
            self._refuse(cause, "Give it one, or give the channel a 'default_interpolation'")
        else:
            cause = f"has the interpolation {str(stated)[:80]}, which is not supported"
            self._refuse(cause, "Use one of ROOT's codes 0 to 6, or its structure")
        return LINEAR_FACTOR

    def _scalar(self, modifier: dict[str, Any], prefix: str) -> tuple[str, Statement]:
        """Return the one parameter of a modifier, and what it says of the constraint."""
        parameter = modifier.get("parameter")
        if "parameters" in modifier:
            parameter = self._listed(modifier, "parameters", 1)[0]
        elif parameter is None:
            if "name" not in modifier:
                self._refuse("names no parameter", "Give it a 'parameter'")
            parameter = prefix + modifier.get("name", "")
        if "constraints" in modifier:
            return parameter, self._listed(modifier, "constraints", 1)[0] or FREE
        return parameter, (
            modifier.get("constraint_name")
            or modifier.get("constraint")
            or modifier.get("constraint_type", SILENT)
        )

    def _add_per_bin(self, modifier: dict[str, Any], kind: str) -> None:
        bins, data = self.context.bins, modifier.get("data") or {}
        key = "uncertainties" if kind == "staterror" else "vals"
        if values := data.get(key, ()):
            self._check_own(values, f"/data/{key}")
        if kind == "staterror":
            self.read.marks.update(["pyhs3"] if values else [])
            values = values or self.read.entry["data"].get("errors", ())
        stated = modifier.get("constraint_type") or modifier.get("constraint") or SILENT
        statements: tuple[Statement, ...] = (stated,) * bins
        if "constraints" in modifier:
            statements = tuple(name or FREE for name in self._listed(modifier, "constraints", bins))
        elif "constraint_name" in modifier:
            statements = (modifier["constraint_name"],) * bins
        parameters = (
            self._listed(modifier, "parameters", bins) if modifier.get("parameters") else ()
        )
        name = modifier.get("name") or modifier.get("parameter")
        if kind == "staterror" and name in (None, "staterror"):
            name = f"staterror_{self.context.channel}"
        name = name or f"{self.context.channel}_{self.read.name}_syst_{self.index}"
        self.read.per_bin.append(PerBinModifier(kind, name, parameters, statements, tuple(values)))

    def _listed(self, modifier: dict[str, Any], key: str, count: int) -> tuple[Any, ...]:
        if len(modifier[key]) == count:
            return tuple(modifier[key])
        self._refuse(f"has {len(modifier[key])} {key}", f"Give {count}")
        return ("",) * count

    def _check(self, numbers: list[float], pointer: str, owner: str) -> None:
        check_numbers(numbers, pointer, owner, self.report)
        self.has_usable_numbers &= is_usable(numbers) and len(numbers) == self.context.bins
        if len(numbers) != self.context.bins:
            cause = f"{owner} has {len(numbers)} values for {self.context.bins} bins"
            remedy = "Give one value per bin, or check that the patch is for this workspace"
            self.report(pointer, cause, remedy)

    def _check_own(self, numbers: list[float], path: str) -> None:
        self._check(numbers, f"{self.pointer}/modifiers/{self.index}{path}", self._label())

    def _refuse(self, cause: str, remedy: str) -> None:
        self.report(f"{self.pointer}/modifiers/{self.index}", f"{self._label()} {cause}", remedy)

    def _label(self) -> str:
        modifier = self.read.entry["modifiers"][self.index]
        name = f" {modifier['name']!r}" if "name" in modifier else ""
        return f"{modifier['type']}{name} on {self.owner}"
