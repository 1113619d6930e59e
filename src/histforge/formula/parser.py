"""The text of a formula to its tree."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Callable, Container
from functools import reduce
from typing import NamedTuple

from histforge.errors import InputError, suggest
from histforge.formula.tree import ARITY, Call, Expression, evaluate, is_comparison, walk
from histforge.formula.vocabulary import ALIASES, CONSTANTS, DEFINITIONS, TRUTH_VALUES

MAX_LENGTH = 20_000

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
_SPELLINGS = {
    "===": "==",
    "!==": "!=",
    "^": "**",
    "&&": " and ",
    "||": " or ",
    "?": " if (",
    ":": ") else ",
    "!": "~",
}
_C_OPERATOR = re.compile(r"[=!]==|&&|\|\||!(?!=)|[?:^]")
_TOKEN = re.compile(
    r"(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"|(?P<function>[A-Za-z_]\w*+(?:::\w++)*+)(?=\s*+\()"
    r"|(?P<name>@\d+|[^\W\d][\w.]*(?:::[\w.]+)*(?:\[\d+\])?)"
)
# The operations that give an integer in C++ if these of their arguments are integers.
_KEEPS_INTEGERS = {
    **dict.fromkeys(("+", "-", "*", "/", "abs", "min", "max"), slice(None)),
    "where": slice(1, None),
    "sign": slice(1),
}


def parse(text: str, resolve: Callable[[str], Expression] = str) -> Expression:
    """Return the tree of a formula in real numbers, where both ^ and ** are powers.

    Conditions are written as in C: `==`, `!=`, `!`, `&&`, `||` and `a ? b : c`.

    Args:
        resolve: What each name, or each `@0`, `@1`..., stands for; by default a parameter.
    """
    return _Parser(text, resolve).tree()


def parse_root(
    text: str, resolve: Callable[[str], Expression], defined: Container[str]
) -> Expression:
    """Return the tree of a formula from a file that ROOT reads too, and compiles as C++.

    What C++ does not compute as written, such as the integer quotient 1/2, is refused.

    Args:
        defined: The names that the file defines. They hide constants such as `pi` and `e`.
    """
    return _RootParser(text, resolve, defined).tree()


class _Term(NamedTuple):
    """A part of a formula, and whether C++ would give it an integer type."""

    expression: Expression
    is_integer: bool = False


class _Parser:
    def __init__(self, text: str, resolve: Callable[[str], Expression]) -> None:
        self._text, self._resolve = text, resolve
        self._words: list[str] = []

    def tree(self) -> Expression:
        text = self._text
        if len(text) > MAX_LENGTH:
            raise self._refusal(f"is longer than {MAX_LENGTH} characters", "Split it into several")
        if "#" in text or "~" in text:
            raise self._refusal("is not plain arithmetic")
        masked = _C_OPERATOR.sub(lambda found: _SPELLINGS[found[0]], _TOKEN.sub(self._mask, text))
        try:
            expression, _ = self._convert(ast.parse(" ".join(masked.split()), mode="eval").body)
        except InputError:
            raise
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("cannot be parsed") from None
        list(walk(expression))
        return expression

    def _mask(self, token: re.Match[str]) -> str:
        # No word reaches Python's parser, so names such as "lambda" are as good as any.
        self._words.append(token[0])
        return f" {token.lastgroup}_{len(self._words) - 1} "

    def _convert(self, node: ast.expr) -> _Term:
        convert = self._convert
        match node:
            case ast.Name(id=masked):
                kind, _, index = masked.partition("_")
                return (self._number if kind == "number" else self._name)(self._words[int(index)])
            case ast.UnaryOp(op=ast.UAdd(), operand=operand):
                return convert(operand)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                value, is_integer = convert(operand)
                negated = -value if isinstance(value, float) else Call("*", (-1.0, value))
                return _Term(negated, is_integer)
            case ast.UnaryOp(op=ast.Invert(), operand=operand):
                return _Term(Call("where", (convert(operand).expression, 0.0, 1.0)), True)
            case ast.IfExp(body=condition, test=chosen, orelse=otherwise):
                return self._apply("where", list(map(convert, (condition, chosen, otherwise))))
            case ast.BoolOp(op, values):
                sizes = (Call("abs", (convert(value).expression,)) for value in values)
                extreme = "min" if isinstance(op, ast.And) else "max"
                size = reduce(lambda a, b: Call(extreme, (a, b)), sizes)
                return _Term(Call(">", (size, 0.0)), True)
            case ast.Compare(left, [ast.Eq() | ast.NotEq() as op], [right]):
                differ = float(isinstance(op, ast.NotEq))
                gap = Call("-", (convert(left).expression, convert(right).expression))
                return _Term(Call("where", (gap, differ, 1 - differ)), True)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                if type(op) in _OPERATORS:
                    return self._apply(_OPERATORS[type(op)], [convert(left), convert(right)])
            case ast.Call(ast.Name(id=masked), arguments, []) if masked.startswith("function"):
                name = self._function(self._words[int(masked.partition("_")[2])], len(arguments))
                return self._apply(name, list(map(convert, arguments)))
        raise self._refusal("is not plain arithmetic")

    def _number(self, word: str) -> _Term:
        return _Term(float(word), word.isdecimal())

    def _name(self, word: str) -> _Term:
        return _Term(self._resolve(word))

    def _function(self, word: str, count: int) -> str:
        """Return our name for a function that is called with so many arguments."""
        for spelling in (word.lower(), word.lower().rpartition("::")[2]):
            name = ALIASES.get(spelling, spelling)
            if counts := [ARITY[name]] if name in ARITY else list(DEFINITIONS.get(name, ())):
                if count not in counts:
                    remedy = f"Give {' or '.join(map(str, counts))}"
                    raise self._refusal(f"gives {word} {count} arguments", remedy)
                return name
        known = [*filter(str.isalnum, ARITY), *DEFINITIONS]
        raise self._refusal(f"calls the unknown function {word[:80]!r}", suggest(spelling, known))

    def _apply(self, name: str, terms: list[_Term]) -> _Term:
        arguments = tuple(term.expression for term in terms)
        expression: Expression = Call(name, arguments)
        if name in DEFINITIONS:
            expression = parse(DEFINITIONS[name][len(terms)], lambda at: arguments[int(at[1:])])
        elif name == "where" and is_comparison(arguments[0]) and arguments[1:] == (1.0, 0.0):
            expression = arguments[0]
        if name in _KEEPS_INTEGERS:
            return _Term(expression, all(term.is_integer for term in terms[_KEEPS_INTEGERS[name]]))
        return _Term(expression, is_comparison(expression))

    def _refusal(
        self, cause: str, remedy: str = "Use numbers, names, + - * / ^ and functions"
    ) -> InputError:
        return InputError.of(f"the formula {self._text[:80]!r} {cause}", remedy)


class _RootParser(_Parser):
    def __init__(
        self, text: str, resolve: Callable[[str], Expression], defined: Container[str]
    ) -> None:
        super().__init__(text, resolve)
        self._defined = defined

    def _number(self, word: str) -> _Term:
        if word.isdecimal() and word[0] == "0" and float(word) > 7:
            raise self._refusal(f"has {word[:24]}, which is octal in ROOT", "Leave the first 0 out")
        return super()._number(word)

    def _name(self, word: str) -> _Term:
        if word in CONSTANTS | TRUTH_VALUES and word not in self._defined:
            return _Term((CONSTANTS | TRUTH_VALUES)[word], word in TRUTH_VALUES)
        return super()._name(word)

    def _apply(self, name: str, terms: list[_Term]) -> _Term:
        term = super()._apply(name, terms)
        if name != "/" or not term.is_integer:
            return term
        if not all(isinstance(node, float | Call) for node in walk(term.expression)):
            cause = "has a quotient of integers or conditions, whose remainder ROOT drops"
            raise self._refusal(cause, "Write one of its numbers with a point, such as 2.0")
        top, bottom = (float(evaluate(each.expression, {})) for each in terms)
        if not bottom:
            raise self._refusal("divides by 0", "Correct it")
        if top % bottom:
            _, whole = math.modf(top / bottom)
            cause = (
                f"has an integer quotient: {top:g}/{bottom:g} is {whole + 0:g} in ROOT "
                f"but {top / bottom:.3g} elsewhere"
            )
            raise self._refusal(cause, f"Write {top:.1f}/{bottom:g} for the fraction")
        return _Term(top / bottom, True)
