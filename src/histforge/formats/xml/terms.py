"""<ConstraintTerm>: other constraints for a systematic than the unit Gaussian."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import Polynomial

from histforge import formula
from histforge.formats.xml.elements import Element
from histforge.formats.xml.variables import ALPHA_RANGE, UNIFORM_WIDTH, Variables
from histforge.formula import Expression, Formula
from histforge.spec import Gaussian, Parameter, Poisson, Scale

_KINDS = {kind: kind for kind in ("Gaussian", "Uniform", "LogNormal", "Gamma", "NoSyst")}


class _Term(NamedTuple):
    kind: str = "Gaussian"
    error: float = 0.0


class Systematics:
    """Makes the parameters of <OverallSys> and <HistoSys> under a measurement's terms."""

    def __init__(self, terms: list[Element], variables: Variables) -> None:
        self._variables = variables
        self._terms: dict[str, _Term] = {}
        self._unused: dict[str, Element] = {}
        for element in terms:
            term = _read_term(element)
            for name in element.text.split():
                if self._terms.setdefault(name, term) != term:
                    raise element.error(f"{name!r} has two constraint terms", "Remove one")
                self._unused[name] = element

    def alpha(self, name: str) -> str:
        """Return the parameter of a systematic."""
        width = 1.0
        if self._terms.get(name, _Term()).kind == "Uniform":
            self._unused.pop(name, None)
            width = UNIFORM_WIDTH
        parameter = Parameter(f"alpha_{name}", 0.0, *ALPHA_RANGE)
        return self._variables.define(parameter, name, Gaussian(0.0, width))

    def overall(self, name: str, low: float, high: float) -> Scale | Formula | None:
        """Return the factor of an <OverallSys>, unless its term drops it."""
        self._unused.pop(name, None)
        kind, error = self._terms.get(name, _Term())
        if kind == "NoSyst":
            return None
        if kind == "Gamma":
            # As a function of β, a Gamma density of shape τ + 1 and scale 1/τ is P(τ | βτ).
            parameter, count = Parameter(f"beta_{name}", 1.0, 0.0, 10.0), error**-2
            beta = self._variables.define(parameter, "", Poisson(count, count))
            shift = formula.parse(f"(beta - 1) / {error!r}", lambda _: beta)
        elif kind == "LogNormal":
            text = f"(exp({math.log1p(error)!r} * alpha) - 1) / {error!r}"
            shift = formula.parse(text, lambda _: self.alpha(name))
        else:
            return Scale(self.alpha(name), low, high)
        return Formula(name, _code4(shift, low, high))

    def warn_of_unused(self) -> None:
        """Warn of each term that changed nothing."""
        for name, element in self._unused.items():
            if self._terms[name].kind != "Gaussian":
                cause = f"the term for {name!r} has no effect, since no <OverallSys> has that name"
                element.warn(cause, "Name the systematic without 'alpha_'")


def _read_term(element: Element) -> _Term:
    kind = element.choice("Type", _KINDS | {"NoConstraint": "NoSyst"})
    if kind == "NoSyst" and element.number("RelativeUncertainty", 0.0):
        cause = "as in ROOT, this term drops nothing, since it has a RelativeUncertainty"
        element.warn(cause, "Remove that attribute to drop the systematic")
        return _Term()
    if kind not in ("LogNormal", "Gamma"):
        return _Term(kind)
    error = element.number("RelativeUncertainty")
    if error < 1e-8:
        raise element.error(f"RelativeUncertainty is {error:g}", "Give a positive value")
    return _Term(kind, error)


def _code4(shift: Expression, low: float, high: float) -> Expression:
    """Return exponentials of `shift`, joined inside ±1 by the polynomial that meets them to f″."""
    up, down = (math.log(max(factor, np.finfo(float).eps)) for factor in (high, low))
    ends = [(side, slope, order) for side, slope in ((1, up), (-1, -down)) for order in range(3)]
    powers = [[Polynomial.basis(k).deriv(n)(side) for k in range(1, 7)] for side, _, n in ends]
    targets = [slope**n * math.exp(side * slope) - (n == 0) for side, slope, n in ends]
    inside = "0"
    for coefficient in np.linalg.solve(powers, targets)[::-1].tolist():
        inside = f"x * ({coefficient!r} + {inside})"
    outside = f"exp(x * where(x > 0, {up!r}, {-down!r}))"
    return formula.parse(f"where(abs(x) < 1, 1 + {inside}, {outside})", lambda _: shift)
