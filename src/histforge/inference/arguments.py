"""The choices that calls take, and the checks of their arguments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from numbers import Real
from statistics import NormalDist
from typing import Any, Literal, get_args

from histforge.errors import InputError, check_type, suggest
from histforge.model import Model

Statistic = Literal["qtilde", "q", "q0", "t"]
UpperStatistic = Literal["qtilde", "q"]
Calctype = Literal["auto", "asymptotics", "toybased"]
Expectation = Literal["postfit", "prefit"]

SIGMAS = (-2.0, -1.0, 0.0, 1.0, 2.0)
SIGMA_QUANTILES = tuple(map(NormalDist().cdf, SIGMAS))


def check_choice(value: str, choices: Any, what: str) -> None:
    """Refuse a value that is not in a Literal type."""
    if not isinstance(value, str) or value not in get_args(choices):
        raise InputError.of(f"{value!r} is not {what}", suggest(str(value), get_args(choices)))


def check_model(model: Any) -> None:
    """Refuse what is not a compiled model."""
    check_type(model, Model, "the model", "a compiled one, such as hf.load(file).compile()")


def check_strength(mu: float, least: float = 0.0, most: float = math.inf) -> None:
    """Refuse a value of the POI that cannot be tested."""
    if not (_is_number(mu) and math.isfinite(mu) and least <= mu <= most):
        ends = [f"{least:g} or more"] * (least > -math.inf) + [f"{most:g} or less"] * (
            most < math.inf
        )
        remedy = "Give a finite value" + (f" of {' and '.join(ends)}" if ends else "")
        raise InputError.of(f"the POI cannot be tested at {mu}", remedy)


def checked_quantiles(cl: float, quantiles: Sequence[float] | None) -> tuple[float, ...]:
    """Refuse a confidence level or a quantile that is no probability, and fill in the default."""
    if _is_number(quantiles):
        raise InputError.of(f"{quantiles} is not a list of quantiles", f"Write [{quantiles}]")
    given = SIGMA_QUANTILES if quantiles is None else tuple(quantiles)
    for value, noun in ((cl, "confidence level"), *((each, "quantile") for each in given)):
        if not (_is_number(value) and 0 < value < 1):
            raise InputError.of(f"{value} is not a {noun}", "Give a fraction between 0 and 1")
    return tuple(map(float, given))


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "shape", None) == ()
