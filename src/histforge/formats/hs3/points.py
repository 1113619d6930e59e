"""The parameter point that gives an analysis its values and its constants."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from histforge.errors import InputError, suggest
from histforge.formats.hs3.document import Declarations, Document, Entry
from histforge.spec import Spec

_DEFAULT = "default_values"
_CHOOSE = "Choose one with point= or --point"


class OpenPointError(InputError):
    """The file is valid, but only the user can say which of its points is meant."""


def with_point(document: dict[str, Any], point: str) -> dict[str, Any]:
    """Return a document that names the point for all its analyses."""
    misc = document.get("misc") or {}
    choices = misc.get("histforge", {}) | {"point": point}
    return document | {"misc": misc | {"histforge": choices}}


def lower_at_point(
    document: Document, analysis: Entry, lower: Callable[[Declarations], Spec]
) -> tuple[Spec, str | None]:
    """Return the model of an analysis, and the point that had to free its nuisances, if one did.

    ROOT saves the state of the last fit as the default point. After a fit with the nuisance
    parameters held, that point would give statistical uncertainties alone.
    """
    points = document.named["parameter_points"]
    defaults = [points[_DEFAULT]] if _DEFAULT in points else []

    def declare(name: str | None) -> Declarations:
        chosen = [document.find("parameter_points", name, analysis)] if name else []
        return Declarations(document, analysis, defaults + chosen)

    if (chosen := document.choices.get("point")) is not None:
        if chosen not in points:
            raise InputError.of(f"no parameter point {chosen!r}", suggest(chosen, points))
        return lower(declare(chosen)), None
    init = analysis.value.get("init")
    if not (init or defaults) and len(points) > 1:
        cause = "the analysis does not say which parameter point holds its values and constants"
        remedy = f"{_CHOOSE}, or give it an 'init'. {suggest('', points)}"
        raise OpenPointError.of(cause, remedy, pointer=analysis.pointer)
    own = init or (_DEFAULT if defaults else next(iter(points), None))
    declared = declare(own)
    spec = lower(declared)
    held = _held_nuisances(document, spec, declared)
    if not held or own != _DEFAULT:
        return spec, None
    taken = {each.value.get("init") for each in document.named["analyses"].values()} | {own}
    others = {name: declare(name) for name in points if name not in taken}
    freeing = {name: each for name, each in others.items() if not held <= each.constant}
    if len({_constants(each) for each in freeing.values()}) == 1:
        name = next(iter(freeing))
        return lower(freeing[name]), name
    if not freeing and declared.nuisances is None:
        return spec, None
    cause = f"every nuisance parameter is constant in {own!r}, as after a conditional fit, and "
    if freeing:
        cause += f"the points that free them differ: {', '.join(map(repr, freeing))}"
        remedy = _CHOOSE
    else:
        cause += "no other point frees them"
        remedy = (
            f"Remove their 'const', or give point= or --point {own} for statistical errors alone"
        )
    raise OpenPointError.of(cause, remedy, pointer=points[own].pointer)


def _held_nuisances(document: Document, spec: Spec, declared: Declarations) -> set[str]:
    """Return the nuisance parameters that a point holds, if no constrained one floats."""
    others = {
        each.name: each for each in spec.parameters if each.name not in (spec.poi, *spec.pois)
    }
    nuisances = others.keys() & spec.constraints.keys() or others.keys()
    if not all(others[name].fixed for name in nuisances):
        return set()
    held = {name for name in declared.constant if document.own_name(name) in nuisances}
    return held if declared.nuisances is None else held & declared.nuisances


def _constants(declared: Declarations) -> frozenset[tuple[str, float]]:
    return frozenset((name, declared.values[name]) for name in declared.constant)
