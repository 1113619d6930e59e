"""Which of the errors on a HEPData value are independent, and which are sums of others."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from typing import NamedTuple

from histforge.errors import InputError

_TOTAL = frozenset(("total", "tot", "sum", "overall", "combined", "full", "all"))
_FILLERS = re.compile(
    r"unc\w*|err\w*|background|bkg|sm|pre|post|(pre|post)?fit|and|plus|oplus|in|quad\w*|text|mathrm"
)
# Published errors often have two digits, so a sum in quadrature holds only roughly.
_ROUNDING = 0.05


class Uncertainty(NamedTuple):
    """One error, as the sizes of its largest shifts up and down."""

    label: str
    up: float
    down: float

    @property
    def words(self) -> frozenset[str]:
        """The words that say what it covers, with one spelling for stat and for syst."""
        words = re.findall(r"[^\W_]+", self.label.lower())
        stems = (re.sub(r"^(stat|sys)(s|t|ts|istic\w*|tematic\w*)?$", r"\1", w) for w in words)
        return frozenset(word for word in stems if not _FILLERS.fullmatch(word))


def in_quadrature(errors: Iterable[Uncertainty]) -> list[float]:
    """Return the sum of independent errors as (up, down)."""
    errors = list(errors)
    return [math.hypot(*(each.up for each in errors)), math.hypot(*(each.down for each in errors))]


def independent(errors: list[Uncertainty]) -> list[Uncertainty]:
    """Return errors that cover each source once: a total takes the place of its parts."""
    if len(errors) < 2:
        return errors
    remedy = "Keep either the total or its parts, or label the one that covers all as 'total'"
    totals = [
        each for each in errors if each.words and each.words - _TOTAL in ({"stat", "sys"}, set())
    ]
    if len({(each.up, each.down) for each in totals}) > 1:
        cause = f"both {totals[0].label[:40]!r} and {totals[-1].label[:40]!r} look like the total"
        raise InputError.of(cause, remedy)
    if totals:
        return totals[:1]
    *smaller, largest = sorted(errors, key=lambda each: each.up + each.down)
    if not largest.words and all(e.words for e in smaller) and _is_sum([largest], smaller, least=2):
        raise InputError.of("an error with no label is the sum of the others", remedy)
    statistical = [each for each in errors if "stat" in each.words]
    others = [each for each in errors if "stat" not in each.words]
    return _without_parts(statistical, "stat", remedy) + _without_parts(others, "sys", remedy)


def _without_parts(errors: list[Uncertainty], kind: str, remedy: str) -> list[Uncertainty]:
    """Return the statistical or the systematic errors, with subtotals in place of their parts."""
    subtotals = [each for each in errors if each.words & _TOTAL]
    whole = [each for each in subtotals or errors if each.words - _TOTAL == {kind}][:1]
    sums = whole or subtotals
    parts = [each for each in errors if each not in sums]
    # An error that is just called syst may be a further source, unless the others are its own.
    are_own = len(parts) > 1 and all(kind in each.words for each in parts)
    if (subtotals or are_own) and _is_sum(sums, parts, least=1):
        return sums
    if subtotals and parts:
        cause = f"it is not clear which of the other errors {sums[0].label[:40]!r} includes"
        raise InputError.of(cause, remedy)
    return errors


def _is_sum(sums: list[Uncertainty], parts: list[Uncertainty], least: int) -> bool:
    pairs = zip(in_quadrature(sums), in_quadrature(parts), strict=True)
    return len(parts) >= least and all(math.isclose(*pair, rel_tol=_ROUNDING) for pair in pairs)
