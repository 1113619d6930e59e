"""The parameters of one measurement, under ROOT's names until the Spec is made."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from histforge import formula
from histforge.errors import InputError, suggest
from histforge.formats.numbers import usable_width
from histforge.formats.xml.elements import Element
from histforge.formula import Expression
from histforge.spec import Gaussian, Parameter, Poisson

ALPHA_RANGE = (-5.0, 5.0)
SHAPE_FACTOR_RANGE = (0.0, 1000.0)
UNIFORM_WIDTH = 100.0

_DEPENDENT = re.compile(r"\s*+([^\s,\[\]]++)\s*+(?:\[([^\[\]]*+)\])?\s*+(?:,|$)")


def gamma_range(width: float) -> tuple[float, float]:
    """Return the range that ROOT gives a constrained per-bin factor."""
    return 0.0, 1 + 5 * width


class Variables:
    """As in a RooWorkspace, a name is an identity, and its first definition holds.

    Attributes:
        functions: The expression of each <Function>, by name.
    """

    def __init__(self, functions: Iterable[Element]) -> None:
        self.parameters: dict[str, Parameter] = {}
        self.constraints: dict[str, Gaussian | Poisson] = {}
        self.functions: dict[str, Expression] = {}
        self._labels: dict[str, str] = {}
        for element in functions:
            self.functions[element.name] = self._read_function(element)

    def define(
        self, parameter: Parameter, label: str = "", constraint: Gaussian | Poisson | None = None
    ) -> str:
        """Add a parameter unless it exists, with the name that pyhf gives it, and return ROOT's."""
        self.parameters.setdefault(parameter.name, parameter)
        if label:
            self._labels.setdefault(parameter.name, label)
        if constraint:
            self.constraints.setdefault(parameter.name, constraint)
        return parameter.name

    def define_gammas(
        self, stem: str, label: str, widths: Sequence[float], poisson: bool, threshold: float = 0
    ) -> tuple[str, ...]:
        """Add one constrained factor per bin, from their relative uncertainties."""
        names = []
        for index, width in enumerate(map(usable_width, widths)):
            constraint: Gaussian | Poisson | None = None
            if width:
                constraint = Poisson(width**-2, width**-2) if poisson else Gaussian(1.0, width)
            low, high = gamma_range(width or 1.0)
            gamma = Parameter(f"{stem}_bin_{index}", 1.0, low, high, not width or width < threshold)
            names.append(self.define(gamma, f"{label}[{index}]", constraint))
        return tuple(names)

    def apply(self, setting: Element) -> None:
        """Apply a <ParamSetting> to parameters, or to the observed values of their constraints."""
        for name in setting.text.split():
            owner = "Lumi" if name == "nominalLumi" else name.removeprefix("nom_")
            if name in self.parameters:
                self.parameters[name] = _with_setting(self.parameters[name], setting)
            elif owner in self.constraints:
                term = self.constraints[owner]
                observed = setting.number("Val", term.observed)
                if isinstance(term, Poisson) and observed < 0:
                    raise setting.error(f"{name!r} is a count, and negative", "Give 0 or more")
                self.constraints[owner] = term._replace(observed=observed)
            else:
                cause = f"the setting for {name!r} has no effect, since no parameter has that name"
                setting.warn(cause, suggest(name, self.parameters))

    def labels(self) -> dict[str, str]:
        """Return pyhf's name for each parameter, or ROOT's where two would then clash."""
        wanted = {name: self._labels.get(name, name) for name in self.parameters}
        counts = Counter(wanted.values())
        return {
            name: label if counts[label] == 1 and label not in self.parameters else name
            for name, label in wanted.items()
        }

    def _read_function(self, element: Element) -> Expression:
        text, position = element.required("Dependents").strip(), 0
        arguments: dict[str, Expression] = {}
        index = 0
        while position < len(text):
            if not (match := _DEPENDENT.match(text, position)):
                cause = f"the Dependents {text[:80]!r} cannot be parsed"
                raise element.error(cause, "Write name[start,low,high], with commas between them")
            name, position = match[1], match.end()
            if match[2] is not None:
                self.define(_dependent(name, match[2], element))
            elif name not in self.parameters and name not in self.functions:
                cause = f"the dependent {name!r} is not defined above"
                raise element.error(cause, f"Write {name}[start,low,high]")
            aliases = (name, f"@{index}", f"x[{index}]")
            arguments |= dict.fromkeys(aliases, self.functions.get(name, name))
            index += 1

        def resolve(name: str) -> Expression:
            if name not in arguments:
                raise InputError.of(f"{name!r} is not among the Dependents", "Add it there")
            return arguments[name]

        try:
            return formula.parse_root(element.required("Expression"), resolve, arguments)
        except InputError as error:
            raise element.error(error.problems[0].cause, error.problems[0].remedy) from None


def ranged(name: str, init: float, low: float, high: float, element: Element) -> Parameter:
    """Return a free parameter, whose start must lie in its range."""
    if not low <= init <= high or not math.isfinite(init):
        cause = f"{name!r} starts at {init:g}, outside its range [{low:g}, {high:g}]"
        raise element.error(cause, "Change the start or the range")
    return Parameter(name, init, low, high, low == high)


def _dependent(name: str, text: str, element: Element) -> Parameter:
    what = f"a number of {name!r}"
    match [element.to_number(part, what, is_bound=True) for part in text.split(",")]:
        case [value]:
            return ranged(name, value, -math.inf, math.inf, element)._replace(fixed=True)
        case [low, high]:
            return ranged(name, (low + high) / 2, low, high, element)
        case [init, low, high]:
            return ranged(name, init, low, high, element)
    raise element.error(f"{name!r} has more than three numbers", f"Write {name}[start,low,high]")


def _with_setting(parameter: Parameter, setting: Element) -> Parameter:
    init = setting.number("Val", parameter.init)
    ranged(parameter.name, init, parameter.low, parameter.high, setting)
    return parameter._replace(init=init, fixed=parameter.fixed or setting.flag("Const"))
