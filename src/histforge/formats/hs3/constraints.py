"""Distributions that constrain one parameter each."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from typing import NamedTuple, cast

from histforge.errors import InputError
from histforge.formats import schema
from histforge.formats.hs3.document import Declarations, Document, Entry
from histforge.formats.hs3.functions import MAX_NESTING, Functions, located
from histforge.formats.numbers import is_usable
from histforge.formula import Call, Expression, evaluate, walk
from histforge.spec import Gaussian, Poisson

Constraint = Gaussian | Poisson

_OPERANDS = {
    "gaussian_dist": ("x", "mean", "sigma"),
    "normal_dist": ("x", "mean", "sigma"),
    "bifurkated_gaussian_dist": ("x", "mean", "sigmaL", "sigmaR"),
    "poisson_dist": ("x", "mean"),
    "poisson_continuous_dist": ("x", "mean"),
}


class _Line(NamedTuple):
    """slope × the constrained parameter + offset."""

    slope: float
    offset: float


def factors_of(document: Document, entry: Entry, seen: set[str], depth: int = 0) -> Iterator[Entry]:
    """Yield the distributions in a product or an array, or else the entry, unless already seen."""
    value = entry.value
    if value["name"] in seen:
        return
    seen.add(value["name"])
    if depth > MAX_NESTING:
        cause = f"products are nested deeper than the limit of {MAX_NESTING} levels"
        raise entry.refusal(cause, "Merge some of them")
    if value["type"] == "product_dist":
        for name in value["factors"]:
            factor = document.find("distributions", name, entry)
            yield from factors_of(document, factor, seen, depth + 1)
    elif value["type"] == "array_dist":
        for index, component in enumerate(value["components"]):
            own = {"name": f"{value['name']}[{index}]", "type": value["component_type"]}
            member = value.get("default_parameters", {}) | component | own
            pointer = f"{entry.pointer}/components/{index}"
            if not schema.is_valid(member, "hs3#distribution"):
                cause = f"this is not a complete {value['component_type']}"
                raise InputError.of(cause, "Give each of its arguments", pointer=pointer)
            yield Entry(member, pointer)
    else:
        yield entry


class ConstraintReader:
    """Turns distributions into constraints on the parameters of a model.

    Args:
        centres: The nominal value of each parameter of the model, which an auxiliary measurement
            has if the file never defines it.
    """

    def __init__(
        self, document: Document, declared: Declarations, centres: Mapping[str, float]
    ) -> None:
        self._declared, self._centres = declared, centres
        self._functions = Functions(document, str, chain(declared, centres))
        self._measurements = declared.constant.difference(centres, document.named["functions"])

    def read(self, entry: Entry) -> tuple[str, Constraint] | None:
        """Return the parameter and its constraint; None for a term that no fit depends on."""
        name, kind = entry.value["name"], entry.value["type"]
        if kind == "uniform_dist":
            return None
        if kind == "gaussian_dist" and (term := self._as_root_writes_it(entry)):
            return entry.value["x"], term
        if kind not in _OPERANDS:
            cause = f"the distribution {name!r} has the type {kind!r}, which is not supported"
            remedy = "A likelihood may hold histfactory_dist, and Gaussian and Poisson constraints"
            raise entry.refusal(cause, remedy)
        try:
            operands = [self._functions.expand(entry.value[key]) for key in _OPERANDS[kind]]
            names = {node for each in operands for node in walk(each) if isinstance(node, str)}
            parameter = self._parameter(names)
            if parameter is None:
                return None
            self._check_constant(operands[1:], parameter)
            return parameter, self._constraint(entry, operands, parameter)
        except (ArithmeticError, ValueError) as error:
            if isinstance(error, InputError):
                raise located(error, entry.pointer) from None
            cause = f"the constraint {name!r} is not supported: {error}"
            remedy = "Constrain one parameter by a Gaussian of fixed width or by a Poisson term"
            raise entry.refusal(cause, remedy) from None

    def _as_root_writes_it(self, entry: Entry) -> Gaussian | None:
        """Return the usual G(parameter | constant, number), of which a scan reads thousands."""
        x, mean, sigma = (entry.value[key] for key in _OPERANDS["gaussian_dist"])
        is_usual = x in self._centres and mean in self._measurements
        if is_usual and not isinstance(sigma, str) and 1e-100 < sigma < 1e100:
            return Gaussian(self._declared.values[mean], float(sigma))
        return None

    def _parameter(self, names: Collection[str]) -> str | None:
        own = sorted(name for name in names if name in self._centres)
        if len(own) > 1:
            own = [name for name in own if name not in self._declared.constant]
        if len(own) > 1:
            raise ValueError(f"it ties {own[0]!r} to {own[1]!r}")
        return own[0] if own else None

    def _check_constant(self, arguments: list[Expression], parameter: str) -> None:
        """Refuse a mean or a width that floats, which would be one more parameter."""
        declared = self._declared
        for name in (node for each in arguments for node in walk(each) if isinstance(node, str)):
            held = name in declared.constant or name in declared.observables
            if name in declared and not (held or name == parameter or name.startswith("nom")):
                raise ValueError(f"{name!r} is neither constant nor a global observable")

    def _constraint(self, entry: Entry, operands: list[Expression], parameter: str) -> Constraint:
        centre = self._centres[parameter]
        mean, *widths = (self._line(each, parameter, centre) for each in operands[1:])
        x = self._line(operands[0], parameter, centre if widths else mean.slope * centre)
        if not widths:
            if x.slope or mean.offset or not (mean.slope > 0 and x.offset >= 0):
                raise ValueError(f"its mean is not a multiple of {parameter!r}, or its x no count")
            count = math.floor(x.offset) if entry.value.get("integer") else x.offset
            return Poisson(float(count), mean.slope)
        slope = x.slope - mean.slope
        if not slope or any(width.slope or width.offset <= 0 for width in widths):
            raise ValueError("its width is not a positive constant")
        sigmas = [width.offset / abs(slope) for width in widths]
        below, above = (sigmas[0], sigmas[-1]) if slope > 0 else (sigmas[-1], sigmas[0])
        observed = (mean.offset - x.offset) / slope + 0.0
        if not is_usable([observed, below, above, 1 / below, 1 / above]):
            raise ValueError("its numbers are out of range")
        return Gaussian(observed, above, None if below == above else below)

    def _line(self, expression: Expression, parameter: str, undefined: float) -> _Line:
        if expression == parameter:
            return _Line(1.0, 0.0)
        if isinstance(expression, str):
            if expression not in self._declared.values and not expression.startswith("nom_"):
                raise ValueError(f"no parameter point gives {expression!r} a value")
            return _Line(0.0, self._declared.values.get(expression, undefined))
        if not isinstance(expression, Call):
            return _Line(0.0, cast(float, expression))  # Outside a channel there are no bins.
        lines = [self._line(each, parameter, undefined) for each in expression.arguments]
        line = _combined(expression.function, lines)
        if line is None or not is_usable(line):
            raise ValueError(f"it is not linear in {parameter!r}")
        return line


def multiplied(first: Constraint, second: Constraint) -> Constraint | None:
    """Return the one term that two measurements of a parameter amount to, if there is one."""
    if isinstance(first, Poisson) and isinstance(second, Poisson):
        return Poisson(first.observed + second.observed, first.scale + second.scale)
    terms = [each for each in (first, second) if isinstance(each, Gaussian)]
    if len(terms) < 2 or any(term.sigma_below for term in terms):
        return None
    precision = sum(term.sigma**-2 for term in terms)
    return Gaussian(sum(t.observed * t.sigma**-2 for t in terms) / precision, precision**-0.5)


def _combined(function: str, lines: list[_Line]) -> _Line | None:
    first, last = lines[0], lines[-1]
    if function in ("+", "-"):
        return _Line(*map(operator.add if function == "+" else operator.sub, first, last))
    if function == "*" and not (first.slope and last.slope):
        slope = first.slope * last.offset + first.offset * last.slope
        return _Line(slope, first.offset * last.offset)
    if function == "/" and not last.slope:
        return _Line(first.slope / last.offset, first.offset / last.offset)
    if any(line.slope for line in lines):
        return None
    return _Line(0.0, float(evaluate(Call(function, tuple(line.offset for line in lines)), {})))
