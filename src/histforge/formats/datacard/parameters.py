"""The parameters of one or more cards. Equal names are one parameter, whichever card has them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from histforge import formula
from histforge.errors import InputError, suggest
from histforge.formats.datacard.card import Card, Declaration, Faults, Function, Nuisance, Place
from histforge.formula import Expression
from histforge.spec import Gaussian, Parameter, Poisson

WIDEST = 7.0
_PRECEDENCE = {"param": 0, "extArg": 1, "rateParam": 2}


class Parameters:
    """Every parameter, constraint and formula by name.

    Args:
        strengths: The names of the signal strengths.
        mass: The value of MH in formulas.
    """

    def __init__(self, cards: Sequence[Card], strengths: Iterable[str], mass: float | None) -> None:
        self.defined = {name: Parameter(name, 1.0, 0.0, 20.0) for name in strengths}
        self.constraints: dict[str, Gaussian | Poisson] = {}
        self.formulas: dict[str, Expression] = {}
        self._strengths = frozenset(self.defined)
        self._lines: dict[str, Nuisance | Declaration] = {}
        faults = Faults()
        for card in cards:
            for nuisance in card.nuisances:
                with faults.at(nuisance.place):
                    self._add_nuisance(nuisance)
        declarations = [declaration for card in cards for declaration in card.declarations]
        # Of several extArg lines the last holds, and of any other kind the first.
        last = {each.parameter.name: each for each in declarations if each.kind == "extArg"}
        for declaration in sorted(declarations, key=lambda each: _PRECEDENCE[each.kind]):
            used = last[declaration.parameter.name] if declaration.kind == "extArg" else declaration
            if used.parameter != declaration.parameter:
                declaration.place.warn(f"this extArg is replaced by that on {_where(used.place)}")
            with faults.at(used.place):
                self._declare(used)
        self._add_formulas([each for card in cards for each in card.functions], mass, faults)
        faults.raise_any()

    def add(self, parameter: Parameter, constraint: Gaussian | Poisson | None) -> None:
        """Define a parameter."""
        self.defined[parameter.name] = parameter
        if constraint:
            self.constraints[parameter.name] = constraint

    def without_signal(self) -> dict[str, float]:
        """Return the values before any fit: strengths at 0, and sidebands at their counts."""
        values = {name: parameter.init for name, parameter in self.defined.items()}
        counted = ((n, term) for n, term in self.constraints.items() if isinstance(term, Poisson))
        values |= {name: term.observed / term.scale for name, term in counted}
        return values | dict.fromkeys(self._strengths, 0.0)

    def _add_nuisance(self, nuisance: Nuisance) -> None:
        name = nuisance.name
        if not nuisance.entries:
            return
        if name in self._strengths:
            raise InputError.of(f"{name!r} is the name of a signal strength", "Rename the nuisance")
        parameter, constraint = _prior(nuisance)
        if name in self._lines:
            self._check_same(name, constraint)
            parameter = max(parameter, self.defined[name], key=lambda each: each.high)
        self._lines.setdefault(name, nuisance)
        self.add(parameter, constraint)

    def _declare(self, line: Declaration) -> None:
        name = line.parameter.name
        first = self._lines.get(name)
        if line.kind == "rateParam" and isinstance(first, Nuisance):
            cause = f"{name!r} is already the {first.kind} on {_where(first.place)}"
            raise InputError.of(cause, "Rename one, or constrain the rateParam with a param line")
        if line.constraint and first:
            self._check_same(name, line.constraint)
        if name not in self.defined or (line.constraint and not first):
            self._lines[name] = line
            self.add(line.parameter, line.constraint)

    def _check_same(self, name: str, constraint: Gaussian | Poisson | None) -> None:
        earlier, line = self.constraints.get(name), self._lines[name]
        if (type(earlier), earlier) != (type(constraint), constraint):
            cause = f"{name!r} has another constraint as the {line.kind} on {_where(line.place)}"
            raise InputError.of(cause, "Make the two lines agree, or rename one")

    def _add_formulas(self, lines: list[Function], mass: float | None, faults: Faults) -> None:
        # The first definition of a name wins, and a parameter wins over a formula.
        functions = {each.name: each for each in reversed(lines) if each.name not in self.defined}
        for line in lines:
            used = functions.get(line.name)
            if not used or (used.text, used.arguments) != (line.text, line.arguments):
                line.place.warn(f"this formula is not used: {line.name!r} is already defined")
        needs = {name: set(each.arguments.values()) for name, each in functions.items()}
        try:
            order = [name for name in TopologicalSorter(needs).static_order() if name in functions]
        except CycleError as error:
            cycle = error.args[1]
            cause = f"the formulas depend on each other: {' → '.join(cycle[:10])}"
            raise functions[cycle[0]].place.error(cause, "Break the circle") from None
        known: dict[str, Expression] = {} if mass is None else {"MH": float(mass)}
        known |= {name: name for name in self.defined}
        for name in order:
            # A stand-in keeps a faulty formula from being reported again by those that use it.
            known[name] = 1.0
            with faults.at(functions[name].place):
                self.formulas[name] = known[name] = _expression(functions[name], known)


def _prior(nuisance: Nuisance) -> tuple[Parameter, Gaussian | Poisson | None]:
    name, kind = nuisance.name, nuisance.kind
    if kind == "gmN":
        return Parameter(name, nuisance.sideband + 1, 0.0), Poisson(nuisance.sideband, 1.0)
    if "U" in kind:
        return Parameter(name, 0.0, -1.0, 1.0), None
    reach = 4.0 if kind == "shape" else WIDEST
    return Parameter(name, 0.0, -reach, reach), Gaussian(0.0, 1.0)


def _expression(function: Function, known: dict[str, Expression]) -> Expression:
    for name in function.arguments.values():
        if name not in known:
            remedy = "Give --mass or mass=" if name == "MH" else suggest(name, known)
            raise InputError.of(f"the argument {name!r} is not a parameter or a formula", remedy)

    def resolve(word: str) -> Expression:
        if word not in function.arguments:
            cause = f"the formula of {function.name!r} uses {word!r}, which is not an argument"
            raise InputError.of(cause, "List the arguments after it; @0 is the first")
        return known[function.arguments[word]]

    return formula.parse_root(function.text, resolve, function.arguments)


def _where(place: Place) -> str:
    return f"line {place.line}" + (f" of {place.file}" if place.file else "")
