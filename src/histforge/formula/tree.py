"""The tree of a formula, its value and its text."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from histforge.errors import InputError

MAX_DEPTH = 200
MAX_NODES = 20_000


class PerBin(NamedTuple):
    """A constant with one value for each bin of the sample, such as the observable."""

    values: tuple[float, ...]


class Call(NamedTuple):
    """An operator or function from `ARITY`, with its arguments."""

    function: str
    arguments: tuple[Expression, ...]


# A string is the name of a parameter.
Expression = float | str | PerBin | Call

_UNARY = (
    *("abs", "floor", "ceil", "sqrt", "exp", "expm1", "log", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("erf", "erfc", "lgamma", "tgamma"),
)
_COMPARISONS = ("<", "<=", ">", ">=")
_BINARY = ("+", "-", "*", "/", "pow", "min", "max", "atan2", *_COMPARISONS)
# Comparisons give 1 or 0, and where(a, b, c) is b if a is not 0, else c.
ARITY = dict.fromkeys(_UNARY, 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}

_IN_MATH = {"erf": math.erf, "erfc": math.erfc, "lgamma": math.lgamma, "tgamma": math.gamma}
# The other functions have the same name in NumPy.
_IN_NUMPY = {
    "+": "add",
    "-": "subtract",
    "*": "multiply",
    "/": "divide",
    "<": "less",
    "<=": "less_equal",
    ">": "greater",
    ">=": "greater_equal",
    "pow": "power",
    "min": "minimum",
    "max": "maximum",
    **{name: f"arc{name[1:]}" for name in _UNARY + _BINARY if name[:4] in ("asin", "acos", "atan")},
}


class Formula(NamedTuple):
    """A named factor on a sample."""

    name: str
    expression: Expression

    @property
    def parameters(self) -> frozenset[str]:
        """The names of the parameters that it depends on."""
        return frozenset(node for node in walk(self.expression) if isinstance(node, str))


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield every node, and refuse a tree that substitution has grown past the limits."""
    pending = [(expression, 0)]
    for node, depth in pending:
        if len(pending) > MAX_NODES or depth > MAX_DEPTH:
            cause = f"a formula has more than {MAX_NODES} terms or {MAX_DEPTH} levels"
            raise InputError.of(cause, "Split it into several factors or samples")
        yield node
        if isinstance(node, Call):
            pending += [(argument, depth + 1) for argument in node.arguments]


def is_comparison(expression: Expression) -> TypeGuard[Call]:
    """Return whether a formula's last step is <, <=, > or >=."""
    return isinstance(expression, Call) and expression.function in _COMPARISONS


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Return a formula's value for numbers or arrays; NaN or infinite where it has none."""
    import numpy as np  # Loading a document does not wait for it.

    if isinstance(expression, str):
        return values[expression]
    if not isinstance(expression, Call):
        return np.array(expression.values) if isinstance(expression, PerBin) else expression
    name, arguments = expression
    if name in _IN_MATH:
        function = np.vectorize(partial(_special_function, name), otypes=[float])
    else:
        function = getattr(np, _IN_NUMPY.get(name, name))
    with np.errstate(all="ignore"):
        return np.asarray(function(*(evaluate(each, values) for each in arguments)), dtype=float)


def _special_function(name: str, x: float) -> float:
    try:
        return _IN_MATH[name](x)
    except (ValueError, OverflowError):  # Γ has poles, and soon overflows.
        return math.inf


def to_text(expression: Expression, names: Mapping[str, str] | None = None) -> str:
    """Return a formula as text that `parse` reads back, with some parameters renamed."""
    if isinstance(expression, str):
        return (names or {}).get(expression, expression)
    if isinstance(expression, PerBin):
        raise InputError.of("a formula that differs from bin to bin has no text form")
    if not isinstance(expression, Call):
        return repr(float(expression)) if expression >= 0 else f"({float(expression)!r})"
    function, arguments = expression
    if is_comparison(expression):  # Alone it would be an integer in ROOT.
        function, arguments = "where", (expression, 1.0, 0.0)
    if function == "where":
        condition, chosen, otherwise = arguments
        test = _infix(condition, names) if is_comparison(condition) else to_text(condition, names)
        return f"({test} ? {to_text(chosen, names)} : {to_text(otherwise, names)})"
    if function.isalnum():
        return f"{function}({', '.join(to_text(argument, names) for argument in arguments)})"
    return _infix(expression, names)


def _infix(operation: Call, names: Mapping[str, str] | None) -> str:
    left, right = (to_text(argument, names) for argument in operation.arguments)
    return f"({left} {operation.function} {right})"
