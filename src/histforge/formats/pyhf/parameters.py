"""The parameters that pyhf modifiers imply, and a measurement's settings for them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from histforge.formats.names import components
from histforge.formats.numbers import Report, check_numbers, relative_widths, usable_width
from histforge.formats.pyhf.samples import ReadSample
from histforge.spec import Gaussian, Parameter, Poisson

# Start, lower bound and upper bound. A free factor has no upper bound unless the file sets one.
DEFAULTS = {
    "alpha": (0.0, -5.0, 5.0),
    "lumi": (1.0, 0.0, math.inf),
    "normfactor": (1.0, 0.0, math.inf),
    "shapefactor": (1.0, 0.0, math.inf),
    "shapesys": (1.0, 1e-10, 10.0),
    "staterror": (1.0, 1e-10, 10.0),
}
_SCALARS = ("alpha", "lumi", "normfactor")
_CONSTRAINT_KEYS = {
    "alpha": {"auxdata"},
    "lumi": {"auxdata", "sigmas"},
    "shapesys": {"auxdata", "factors"},
    "staterror": {"auxdata", "sigmas"},
}

Resolved = list[tuple[Parameter, Gaussian | Poisson | None]]


class Family(NamedTuple):
    """The parameters of one modifier name, with each one's relative uncertainty (0 for none)."""

    kind: str
    widths: tuple[float, ...] = (1.0,)


@dataclass(slots=True)
class ReadChannel:
    """A channel's samples, and the first component of each staterror that it continues."""

    name: str
    pointer: str
    samples: list[ReadSample]
    offsets: dict[str, int]

    @property
    def bins(self) -> int:
        return len(self.samples[0].sample.nominal)


def find_families(channels: list[ReadChannel], report: Report) -> dict[str, Family]:
    """Return the family of every modifier name, and fill in the channels' offsets."""
    names: dict[str, set[str]] = {kind: set() for kind in DEFAULTS}
    for channel in channels:
        for read in channel.samples:
            for kind, used in read.names.items():
                names.get(kind, names["alpha"]).update(used)
    families: dict[str, Family] = {}
    for kind, used in names.items():
        for name in sorted(used.intersection(families)):
            _report_clash(name, channels, report)
        families.update(dict.fromkeys(used, Family(kind)))

    first_use: dict[tuple[str, str], ReadChannel] = {}
    for channel in sorted(channels, key=lambda channel: channel.name):
        carriers: dict[tuple[str, str], list[ReadSample]] = {}
        for read in channel.samples:
            for factors in read.sample.bin_factors:
                carriers.setdefault((factors.name, factors.kind), []).append(read)
        for (name, kind), samples in carriers.items():
            first = first_use.setdefault((name, kind), channel)
            if kind == "shapefactor":
                widths = (0.0,) * first.bins
                if first.bins != channel.bins:
                    cause = (
                        f"shapefactor {name!r} is shared by channels {first.name!r} "
                        f"({first.bins} bins) and {channel.name!r} ({channel.bins} bins)"
                    )
                    report(channel.pointer, cause, "Use one name per binning")
            else:
                widths = _relative_widths(name, samples)
                if kind == "shapesys" and (first is not channel or len(samples) > 1):
                    cause = f"shapesys {name!r} is on more than one sample"
                    report(channel.pointer, cause, "Give each its own name, or use a staterror")
                elif first is not channel:
                    channel.offsets[name] = len(families[name].widths)
                    widths = families[name].widths + widths
            families[name] = Family(kind, widths)
    return families


def resolve(
    name: str, family: Family, setting: dict[str, Any], pointer: str, report: Report
) -> Resolved:
    """Return a family's parameters and constraints under a measurement's setting."""
    kind, count = family.kind, len(family.widths)
    if not _check_setting(name, family, setting, pointer, report):
        return []
    init, low, high = DEFAULTS[kind]
    resolved: Resolved = []
    for index, label in enumerate((name,) if kind in _SCALARS else components(name, 0, count)):
        given = {key: value[index] for key, value in setting.items() if isinstance(value, list)}
        constraint, certain = _constraint(kind, family.widths[index], given)
        bounds = given.get("bounds", (low, high))
        fixed = certain or setting.get("fixed", False)
        start = given.get("inits", given["auxdata"] if kind == "lumi" else init)
        if not bounds[0] <= start <= bounds[1]:
            if fixed and "bounds" in given and not certain:
                cause = f"{label!r} is fixed at {start:g}, outside its bounds {bounds}"
                report(pointer, cause, "Change 'inits' or 'bounds'")
            elif fixed:
                bounds = (min(start, bounds[0]), max(start, bounds[1]))
            else:  # A start is only a hint.
                start = min(max(start, bounds[0]), bounds[1])
        parameter = Parameter(label, float(start), float(bounds[0]), float(bounds[1]), fixed)
        resolved.append((parameter, constraint))
    return resolved


def _constraint(
    kind: str, width: float, given: dict[str, Any]
) -> tuple[Gaussian | Poisson | None, bool]:
    """Return a component's constraint, and whether it has no uncertainty and so stays fixed.

    Such a component keeps a term of unit width, as in pyhf, so that the NLLs of the two agree.
    """
    if kind == "shapesys":
        counts = width**-2 if width else 0.0
        scale = given.get("factors", counts)
        return Poisson(given.get("auxdata", counts or 1.0), scale or 1.0), not scale
    if kind in _CONSTRAINT_KEYS:
        sigma = usable_width(given.get("sigmas", width))
        return Gaussian(given.get("auxdata", DEFAULTS[kind][0]), sigma or 1.0), not sigma
    return None, False


def _relative_widths(name: str, samples: list[ReadSample]) -> tuple[float, ...]:
    errors = (read.uncertainties[name] for read in samples)
    try:
        widths = relative_widths((read.sample.nominal for read in samples), errors)
    except OverflowError:  # Already reported with the sample.
        return ()
    return tuple(map(usable_width, widths))


def _check_setting(
    name: str, family: Family, setting: dict[str, Any], pointer: str, report: Report
) -> bool:
    found: list[tuple[str, str, str]] = []

    def note(pointer: str, cause: str, remedy: str) -> None:
        found.append((pointer, cause, remedy))

    if family.kind == "lumi" and not {"auxdata", "sigmas"} <= setting.keys():
        example = '{"name": "lumi", "auxdata": [1.0], "sigmas": [0.017]}'
        cause = "the lumi modifier has no 'auxdata' and 'sigmas' in this measurement"
        note(pointer, cause, f"Add a setting such as {example}")
    for key, values in setting.items():
        here, owner = f"{pointer}/{key}", f"{key!r} of {name!r}"
        if not isinstance(values, list):
            continue
        if len(values) != len(family.widths):
            cause = f"{owner} has {len(values)} entries for {len(family.widths)} components"
            note(here, cause, "Give one entry per component")
        elif key == "bounds":
            if not all(map(_is_range, values)):
                note(here, f"{owner} is not a list of ordered pairs", "Write [[low, high], ...]")
        elif key != "inits" and key not in _CONSTRAINT_KEYS.get(family.kind, ()):
            note(here, f"{key!r} does not apply to the parameter {name!r}", "Remove it")
        else:
            check_numbers(values, here, owner, note)
            counts = key == "auxdata" and family.kind == "shapesys"
            if (counts or key in ("sigmas", "factors")) and min(values) < 0:
                note(here, f"{owner} is negative", "Give values of 0 or more")
    for problem in found:
        report(*problem)
    return not found


def _is_range(pair: list[float]) -> bool:
    ends = [end for end, open_ in zip(pair, (-math.inf, math.inf), strict=False) if end != open_]
    return len(pair) == 2 and pair[0] <= pair[1] and all(abs(end) < 1e308 for end in ends)


def _report_clash(name: str, channels: list[ReadChannel], report: Report) -> None:
    uses = {
        kind: f"{channel.pointer}/samples/{index}"
        for channel in channels
        for index, read in enumerate(channel.samples)
        for kind, names in read.names.items()
        if name in names
    }
    report(
        list(uses.values())[-1],
        f"the name {name!r} is used by modifiers of the types {' and '.join(sorted(uses))}",
        "Rename one: only histosys and normsys can share a parameter",
    )
