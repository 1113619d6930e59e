"""Formulas as trees of arithmetic. Their text is parsed and never executed."""

from histforge.formula.parser import parse, parse_root
from histforge.formula.tree import Call, Expression, Formula, PerBin, evaluate, to_text, walk

__all__ = [
    "Call",
    "Expression",
    "Formula",
    "PerBin",
    "evaluate",
    "parse",
    "parse_root",
    "to_text",
    "walk",
]
