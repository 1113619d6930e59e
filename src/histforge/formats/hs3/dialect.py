"""Which program's conventions a file follows, where ROOT and pyhs3 differ under one version."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from histforge.formats.hs3.document import Declarations, Document
from histforge.formats.hs3.samples import ReadSample

# ROOT keeps a constrained γ within [0, 1 + GAMMA_REACH·σ].
GAMMA_REACH = 5


class Conventions(NamedTuple):
    """The meaning of a file. The fields are the keys of `misc.histforge`; None is undecided."""

    shapesys: str | None
    staterror: str | None
    gamma_range: str
    floor: float | None


_HABITS = {
    "ROOT": Conventions("relative", "Poisson", "narrowed", 0.0),
    "pyhs3": Conventions("absolute", "Gauss", "declared", None),
    None: Conventions(None, None, "narrowed", 0.0),
}


def tell_conventions(
    document: Document, samples: Sequence[ReadSample], declared: Declarations
) -> Conventions:
    """Return what the file chooses, and else the habits of the program that it shows."""
    stated = _stated_programs(document) | _programs_by_range(samples, declared)
    shown = stated or {mark for sample in samples for mark in sample.marks}
    if not shown and document.version != (0, 2):  # pyhs3 writes no other version.
        shown = {"ROOT"}
    habits = _HABITS[shown.pop() if len(shown) == 1 else None]
    chosen: dict[str, Any] = {k: v for k, v in document.choices.items() if k in habits._fields}
    return habits._replace(**chosen)


def how_to_choose(key: str, first: str, second: str) -> str:
    """Return the remedy for a convention that the file leaves open."""
    return (
        f'Put {{"histforge": {{"{key}": "{first}"}}}} in the file\'s "misc" for the meaning of '
        f'ROOT, or "{second}" for that of pyhs3'
    )


def _stated_programs(document: Document) -> set[str]:
    packages = {each["name"].lower() for each in document.value["metadata"].get("packages") or ()}
    if "ROOT_internal" in document.misc and "pyhs3" not in packages:
        packages.add("root")
    return {program for program in ("ROOT", "pyhs3") if program.lower() in packages}


def _programs_by_range(samples: Sequence[ReadSample], declared: Declarations) -> set[str]:
    """Tell relative from absolute `vals` by which of them gives the γ their upper bounds."""
    found = set()
    for sample in samples:
        for modifier in sample.per_bin:
            if modifier.kind == "staterror":
                continue
            bins = zip(modifier.parameters, modifier.values, sample.nominal, strict=False)
            for name, value, nominal in bins:
                if value and nominal and name in declared.ranges:
                    sigma = (declared.ranges[name][1] - 1) / GAMMA_REACH
                    relative = math.isclose(sigma, value, rel_tol=1e-6)
                    if relative != math.isclose(sigma, value / nominal, rel_tol=1e-6):
                        found.add("ROOT" if relative else "pyhs3")
    return found
