"""The functions of a document as trees of arithmetic."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property

from histforge.errors import HistforgeWarning, InputError
from histforge.formats.hs3.binning import Axis, centres, read_contents
from histforge.formats.hs3.document import Document, Entry
from histforge.formats.numbers import is_usable
from histforge.formula import Call, Expression, PerBin, parse_root, walk

MAX_NESTING = 40
_TYPES = "product, sum, weighted_sum, polynomial, generic_function and histogram"


class Functions:
    """Expands names into expressions.

    Args:
        leaf: What a name that is neither a function nor an observable stands for.
        parameters: The names that are known to be parameters, and so are no constants.
        axes: The bins of the channel, if there is one.
    """

    def __init__(
        self,
        document: Document,
        leaf: Callable[[str], Expression],
        parameters: Iterable[str],
        axes: tuple[Axis, ...] = (),
    ) -> None:
        self._entries = document.named["functions"]
        self._leaf, self._axes = leaf, axes
        self._known: dict[str, Expression] = dict(centres(axes)) if axes else {}
        self._open: list[str] = []
        self._parameters = parameters

    @cached_property
    def _defined(self) -> set[str]:
        return {*self._entries, *self._parameters, *(axis.name for axis in self._axes)}

    def expand(self, operand: str | float) -> Expression:
        """Return the tree of a number or a name."""
        if not isinstance(operand, str):
            if not is_usable([operand]):
                cause = f"{str(operand)[:24]} is not a finite number below 1e100"
                raise InputError.of(cause, "Correct the step that produced it")
            return float(operand)
        if operand not in self._known:
            entry = self._entries.get(operand)
            self._known[operand] = self._function(entry) if entry else self._leaf(operand)
        return self._known[operand]

    def _function(self, entry: Entry) -> Expression:
        name = entry.value["name"]
        if name in self._open:
            raise entry.refusal(f"the function {name!r} depends on itself", "Break the cycle")
        if len(self._open) == MAX_NESTING:
            cause = f"functions are nested deeper than the limit of {MAX_NESTING} levels"
            raise entry.refusal(cause, "Merge some of them")
        self._open.append(name)
        try:
            expression = self._by_type(entry)
            list(walk(expression))  # Shared terms could double the tree at every level.
        except InputError as error:
            raise located(error, entry.pointer) from None
        finally:
            self._open.pop()
        return expression

    def _by_type(self, entry: Entry) -> Expression:
        value = entry.value

        def each(key: str) -> list[Expression]:
            return [self.expand(operand) for operand in value[key]]

        match value["type"]:
            case "product":
                return joined("*", each("factors"))
            case "sum":
                return joined("+", each("summands"))
            case "weighted_sum":
                if len(value["coefficients"]) != len(value["samples"]):
                    cause = f"{value['name']!r} has not as many coefficients as samples"
                    raise entry.refusal(cause, "Give one for each")
                pairs = zip(each("coefficients"), each("samples"), strict=True)
                return joined("+", [Call("*", pair) for pair in pairs])
            case "polynomial":
                x, (*lower, total) = self.expand(value["x"]), each("coefficients")
                for coefficient in reversed(lower):
                    total = Call("+", (coefficient, Call("*", (x, total))))
                return total
            case "generic_function" | "generic":
                expression = parse_root(value["expression"], self.expand, self._defined)
                _warn_if_cut(entry, expression)
                return expression
            case "histogram" if self._axes:
                return PerBin(tuple(read_contents(value["data"], entry, self._axes)))
        cause = f"the function {value['name']!r} has the type {value['type']!r}"
        raise entry.refusal(f"{cause}, which is not supported here", f"Factors may use {_TYPES}")


def joined(operator: str, terms: Sequence[Expression]) -> Expression:
    """Return the sum or product of terms as a balanced tree, so that long lists stay shallow."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return Call(operator, (joined(operator, terms[:half]), joined(operator, terms[half:])))


def located(error: InputError, pointer: str) -> InputError:
    """Return an error in which the problems that have no pointer get one."""
    return InputError(*(replace(p, pointer=p.pointer or pointer) for p in error.problems))


def _warn_if_cut(entry: Entry, expression: Expression) -> None:
    """Warn of a factor that ROOT may have cut out of a sum. The file cannot show whether it did."""
    name, text = entry.value["name"], entry.value["expression"]
    is_sum = isinstance(expression, Call) and expression.function in ("+", "-")
    # A part with a product in it, or in parentheses, was in parentheses before.
    if is_sum and re.search(r"_part\d+$", name) and "*" not in text and text[0] != "(":
        warnings.warn(
            f"{entry.pointer}: ROOT 6.38 cuts a formula at each '*', so that 1+2*x is exported as "
            f"(1+2)*x. Check the factor {name!r}, {text[:80]!r}, against the original model, and "
            "put it in parentheses if it is right.",
            HistforgeWarning,
            stacklevel=2,
        )
