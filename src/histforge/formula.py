"""Formulas as trees of arithmetic. Their text is parsed and never executed."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

from histforge.errors import InputError, suggest

MAX_LENGTH = 20_000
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

_UNARY = ("abs", "exp", "log", "log10", "sqrt", "sin", "cos", "tan", "atan", "sinh", "cosh", "tanh")
_BINARY = ("+", "-", "*", "/", "pow", "min", "max", "<", "<=", ">", ">=")
# Comparisons give 1 or 0, and where(a, b, c) is b if a is not 0, else c.
ARITY = dict.fromkeys((*_UNARY, "erf"), 1) | dict.fromkeys(_BINARY, 2) | {"where": 3}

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
    "atan": "arctan",
}
_ALIASES = {"power": "pow", "fabs": "abs", "ln": "log"}
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.Pow: "pow",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
}
# C's operators as Python's of equal precedence. In `a ? b : c`, the condition becomes the `body`.
_SPELLINGS = {"^": "**", "&&": " and ", "||": " or ", "?": " if (", ":": ") else ", "!": "~"}
_C_OPERATOR = re.compile(r"&&|\|\||!(?!=)|[?:^]")
_TOKEN = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"|(?P<function>[A-Za-z_]\w*(?:::\w+)*)(?=\s*\()"
    r"|(?P<name>@\d+|[^\W\d][\w.]*(?:\[\d+\])?)"
)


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


def parse(text: str, resolve: Callable[[str], Expression] = str) -> Expression:
    """Return the tree of a formula in the notation of Python or ROOT, where ^ is a power.

    Conditions are written as in C: `==`, `!=`, `!`, `&&`, `||` and `a ? b : c`.

    Args:
        resolve: What each name, or each `@0`, `@1`..., stands for; by default a parameter.
    """
    words: list[str] = []

    def mask(token: re.Match[str]) -> str:
        # No word reaches Python's parser, so names such as "lambda" are as good as any.
        words.append(token[0])
        return f" {token.lastgroup}_{len(words) - 1} "

    def refuse(
        cause: str, remedy: str = "Use numbers, names, + - * / ^ and functions"
    ) -> InputError:
        return InputError.of(f"the formula {text[:80]!r} {cause}", remedy)

    def convert(node: ast.expr) -> Expression:
        match node:
            case ast.Name(id=masked):
                kind, _, index = masked.partition("_")
                return (float if kind == "number" else resolve)(words[int(index)])
            case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
                value = convert(operand)
                if isinstance(sign, ast.UAdd):
                    return value
                return -value if isinstance(value, float) else Call("*", (-1.0, value))
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return Call("where", (convert(operand), 0.0, 1.0))
            case ast.IfExp(body=condition, test=chosen, orelse=otherwise):
                return Call("where", (convert(condition), convert(chosen), convert(otherwise)))
            case ast.BoolOp(op, values):
                sizes = (Call("abs", (convert(value),)) for value in values)
                extreme = "min" if isinstance(op, ast.And) else "max"
                return Call(">", (reduce(lambda a, b: Call(extreme, (a, b)), sizes), 0.0))
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                differ = float(isinstance(op, ast.NotEq))
                gap = Call("-", (convert(left), convert(right)))
                return Call("where", (gap, differ, 1 - differ))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                if type(op) in _OPERATORS:
                    return Call(_OPERATORS[type(op)], (convert(left), convert(right)))
            case ast.Call(ast.Name(id=masked), arguments, []) if masked.startswith("function"):
                name = words[int(masked.partition("_")[2])].rpartition("::")[2].lower()
                name = _ALIASES.get(name, name)
                if name == "pi" and not arguments:
                    return math.pi
                if name not in ARITY:
                    known = filter(str.isalnum, ARITY)
                    raise refuse(f"calls the unknown function {name!r}", suggest(name, known))
                if len(arguments) != ARITY[name]:
                    raise refuse(f"gives {name} {len(arguments)} arguments", f"Give {ARITY[name]}")
                return Call(name, tuple(map(convert, arguments)))
        raise refuse("is not plain arithmetic")

    if len(text) > MAX_LENGTH:
        raise refuse(f"is longer than {MAX_LENGTH} characters", "Split it into several")
    if "#" in text or "~" in text:
        raise refuse("is not plain arithmetic")
    masked = _C_OPERATOR.sub(lambda operator: _SPELLINGS[operator[0]], _TOKEN.sub(mask, text))
    source = " ".join(masked.split())
    try:
        expression = convert(ast.parse(source, mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise refuse("cannot be parsed") from None
    list(walk(expression))
    return expression


def evaluate(expression: Expression, values: Mapping[str, Any]) -> Any:
    """Return a formula's value for numbers or arrays; NaN or infinite where it has none."""
    import numpy as np  # Loading a document does not wait for it.

    if isinstance(expression, str):
        return values[expression]
    if not isinstance(expression, Call):
        return np.array(expression.values) if isinstance(expression, PerBin) else expression
    name, arguments = expression
    function = np.vectorize(math.erf) if name == "erf" else getattr(np, _IN_NUMPY.get(name, name))
    with np.errstate(all="ignore"):
        return np.asarray(function(*(evaluate(each, values) for each in arguments)), dtype=float)


def to_text(expression: Expression, names: Mapping[str, str] | None = None) -> str:
    """Return a formula as text that `parse` reads back, with some parameters renamed."""
    if isinstance(expression, str):
        return (names or {}).get(expression, expression)
    if isinstance(expression, PerBin):
        raise InputError.of("a formula that differs from bin to bin has no text form")
    if not isinstance(expression, Call):
        return repr(float(expression)) if expression >= 0 else f"({float(expression)!r})"
    arguments = [to_text(argument, names) for argument in expression.arguments]
    if expression.function == "where":  # In the form that ROOT reads too.
        return "({} ? {} : {})".format(*arguments)
    if expression.function.isalnum():
        return f"{expression.function}({', '.join(arguments)})"
    return f"({arguments[0]} {expression.function} {arguments[1]})"
