"""The four ways in which HS3 files spell an interpolation."""

from __future__ import annotations

from typing import Any

from histforge.formula import Call, Expression
from histforge.spec import CODE0, CODE1, CODE2, CODE4, CODE4P, CURVES, Curve

# Code 4p on the ratio to the nominal, as a factor. No Curve says that, so it becomes a formula.
LINEAR_FACTOR = "linear factor"
Interpolation = Curve | str

_COMMON: dict[Any, Interpolation] = {
    **CURVES,
    0: CODE0,
    1: CODE1,
    2: CODE2,
    3: CODE2,
    5: CODE4,
    6: LINEAR_FACTOR,
    "lin": CODE0,
    "log": CODE1,
    "parabolic": CODE2,
    ("add", "poly1", None): CODE0,
    ("add", "poly1", "poly1"): CODE0,
    ("mult", "exp", None): CODE1,
    ("mult", "exp", "exp"): CODE1,
    ("add", "poly2", "poly1"): CODE2,
    ("add", "poly6", "poly1"): CODE4P,
    ("mult", "poly6", "exp"): CODE4,
    ("mult", "poly6", "poly1"): LINEAR_FACTOR,
}
DEFAULT_CURVES = {"histosys": CODE4P, "normsys": CODE4}
_SPELLINGS = {kind: _COMMON | {4: curve, "poly6": curve} for kind, curve in DEFAULT_CURVES.items()}
ROOT_CODES = {
    "histosys": {CODE0: 0, CODE1: 1, CODE2: 2, CODE4P: 4, CODE4: 5},
    "normsys": {CODE0: 0, CODE1: 1, CODE2: 2, CODE4: 4},
}


def interpolation_of(stated: Any, kind: str) -> Interpolation | None:
    """Return what an `interpolation` means on a histosys or a normsys; None if it is unknown."""
    if isinstance(stated, dict):
        stated = (stated["type"], stated["in"], stated.get("out"))
    return _SPELLINGS[kind].get(stated)


def linear_factor(alpha: Expression, odd: Expression, even: Expression) -> Expression:
    """Return 1 + α·(odd + even·h(α)), with the smooth step h of code 4p."""

    def times(first: Expression, second: Expression) -> Expression:
        return Call("*", (first, second))

    t = Call("max", (-1.0, Call("min", (1.0, alpha))))
    square = times(t, t)
    step = times(t, Call("+", (1.875, times(square, Call("+", (-1.25, times(0.375, square)))))))
    return Call("+", (1.0, times(alpha, Call("+", (odd, times(even, step))))))
