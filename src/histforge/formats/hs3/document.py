"""The named components of an HS3 document, and what one analysis declares of its parameters."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from histforge.errors import InputError, Problem, suggest
from histforge.formats.numbers import is_usable

CHANNEL_TYPES = ("histfactory_dist", "histfactory_yield")
COMPONENTS = {
    "distributions": "distribution",
    "functions": "function",
    "data": "data set",
    "likelihoods": "likelihood",
    "domains": "domain",
    "parameter_points": "parameter point",
    "analyses": "analysis",
}


class Entry(NamedTuple):
    """A JSON object and its pointer."""

    value: dict[str, Any]
    pointer: str

    def refusal(self, cause: str, remedy: str) -> InputError:
        """Return an error at this place. The reading fills in the file."""
        return InputError.of(cause, remedy, pointer=self.pointer)


class Document:
    """A document that fits the schema, with its objects by name.

    Attributes:
        version: The first two numbers of the HS3 version.
        choices: The conventions under `misc.histforge`.
    """

    def __init__(self, value: dict[str, Any]) -> None:
        self.value = value
        self.misc: dict[str, Any] = value.get("misc") or {}
        self.choices: dict[str, Any] = self.misc.get("histforge", {})
        self.version = _version(value["metadata"]["hs3_version"])
        self.named = {key: self._by_name(key) for key in COMPONENTS}

    def find(self, component: str, name: str, user: Entry) -> Entry:
        """Return the object that another one refers to."""
        if name not in self.named[component]:
            cause = f"no {COMPONENTS[component]} {name!r}"
            raise user.refusal(cause, suggest(name, self.named[component]))
        return self.named[component][name]

    def own_name(self, name: str) -> str:
        """Return the model's name for one that had to be spelled differently in the file."""
        return str(self.choices.get("names", {}).get(name, name))

    def _by_name(self, component: str) -> dict[str, Entry]:
        entries: dict[str, Entry] = {}
        problems = []
        for index, value in enumerate(self.value.get(component) or ()):
            entry = Entry(value, f"/{component}/{index}")
            first = entries.setdefault(value["name"], entry)
            if first is not entry and first.value != value:
                cause = f"{COMPONENTS[component]} {value['name']!r} appears twice"
                problems.append(Problem(pointer=entry.pointer, cause=cause, remedy="Rename one"))
        if problems:
            raise InputError(*problems)
        return entries


class Declarations:
    """The values, constancy and ranges that hold in one analysis.

    Args:
        points: The parameter points that apply, the weakest first.

    Attributes:
        observables: The names that the analysis lists as global observables.
        nuisances: Those that it lists as nuisance parameters; None if it has no such list.
    """

    def __init__(self, document: Document, analysis: Entry, points: list[Entry]) -> None:
        self.values: dict[str, float] = {}
        self.constant: set[str] = set()
        self.ranges: dict[str, tuple[float, float]] = {}
        self.observables: set[str] = set()
        self.nuisances: set[str] | None = None
        for point in points:
            self._add_point(point)
        for domain in _domains(document, analysis):
            axes = domain.value.get("axes") or ()  # ROOT writes an empty list as null.
            for index, axis in enumerate(axes):
                self._add_range(axis, f"{domain.pointer}/axes/{index}")
            if domain.value["name"].endswith("global_observables"):
                self.observables.update(axis["name"] for axis in axes)
            if domain.value["name"].endswith("nuisance_parameters"):
                self.nuisances = {axis["name"] for axis in axes}.union(self.nuisances or ())

    def __contains__(self, name: str) -> bool:
        return name in self.values or name in self.ranges

    def __iter__(self) -> Iterator[str]:
        return chain(self.values, self.ranges)

    def _add_point(self, point: Entry) -> None:
        for index, entry in enumerate(point.value.get("parameters") or ()):
            name, pointer = entry["name"], f"{point.pointer}/parameters/{index}"
            if not is_usable([entry["value"]]):
                cause = f"{name!r} has the value {str(entry['value'])[:24]}"
                raise InputError.of(cause, "Give a finite number below 1e100", pointer=pointer)
            self.values[name] = float(entry["value"])
            (self.constant.add if entry.get("const") else self.constant.discard)(name)
            if "min" in entry or "max" in entry:
                self._add_range(entry, pointer)

    def _add_range(self, axis: dict[str, Any], pointer: str) -> None:
        low, high = axis.get("min", -math.inf), axis.get("max", math.inf)
        if not (low <= high and low < 1e30 and high > -1e30):
            cause = f"{axis['name']!r} has the empty range [{str(low)[:24]}, {str(high)[:24]}]"
            raise InputError.of(cause, "Make 'min' less than 'max'", pointer=pointer)
        # RooFit long spelled infinity as 1e30.
        self.ranges[axis["name"]] = (
            float(low) if low > -1e30 else -math.inf,
            float(high) if high < 1e30 else math.inf,
        )


def listed(analysis: dict[str, Any], *keys: str) -> list[str]:
    """Return the names under keys that each hold one name or a list."""
    found = [analysis.get(key) or [] for key in keys]
    return [name for each in found for name in ([each] if isinstance(each, str) else each)]


def _domains(document: Document, analysis: Entry) -> list[Entry]:
    """Return the domains that apply, the weakest first."""
    own = listed(analysis.value, "domain", "domains")
    domains = document.named["domains"]
    if own or "default_domain" in domains:
        general = [name for name in domains if name == "default_domain"]
    else:
        analyses = document.named["analyses"].values()
        taken = {name for each in analyses for name in listed(each.value, "domain", "domains")}
        general = [name for name in domains if name not in taken]
    return [document.find("domains", name, analysis) for name in general + own]


def _version(stated: str | float) -> tuple[int, int]:
    match = re.match(r"v?0\.([123])(?!\d)", str(stated))
    if not match:
        raise InputError.of(
            f"HS3 version {str(stated)[:24]!r} is not supported",
            "Versions 0.1.90, 0.2.x and 0.3 are",
            pointer="/metadata/hs3_version",
        )
    return 0, int(match[1])
