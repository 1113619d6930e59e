"""The row of one point from toys, of which it gets many only if its CLs is near the threshold."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import fields, replace
from typing import Any

from histforge.inference.conventional import Method, only
from histforge.inference.formulae import computed_rows
from histforge.inference.results import CLs, UpperLimit
from histforge.inference.toys.ensemble import ToyRunner
from histforge.inference.toys.limits import toy_limit
from histforge.inference.toys.p_values import FIRST_TOYS, toy_cls
from histforge.model import Model
from histforge.scanning.rows import TOY_KEYS, Row, row_of


def toy_row(
    model: Model,
    mu: float,
    cl: float,
    quantiles: Sequence[float] | None,
    method: Method,
    toys: int,
    seed: int,
) -> Row:
    """Return CLs from at most so many toys, and limits if quantiles are given.

    The significance is computed as it is without toys, which cannot reach a large one.
    """
    statistic: Any = method.statistic
    runner = ToyRunner(seed, method.global_search, workers=1)
    cls, excess = only(computed_rows(model, mu, method, None))
    found = toy_cls(model, mu, toys, runner, statistic, method.expected, threshold=1 - cl)
    keys, limit = found.to_dict(), None
    if quantiles is not None:
        least = min(toys, FIRST_TOYS)
        limit = toy_limit(model, cl, tuple(quantiles), least, runner, statistic, method, None, None)
        keys = limit.to_dict() | keys
    cls = _stored(CLs, found).beside(cls.conventional or cls)
    row = row_of(cls, excess, limit and _stored(UpperLimit, limit))
    return replace(row, toys={key: keys[key] for key in TOY_KEYS if key in keys})


def _stored(kind: Any, result: Any) -> Any:
    """Return a result without the toys themselves, as a scan's file holds it."""
    return kind(**{each.name: getattr(result, each.name) for each in fields(kind)})
