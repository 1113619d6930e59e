"""CLs, limits and p0 of any number of members, with no toys."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.inference.conventional import Method, Outcome, calculate, only
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.limits import LimitSearch
from histforge.inference.p_values import cls_results, discovery_results
from histforge.inference.results import CLs, Discovery, UpperLimit
from histforge.model import Model


def computed_cls(model: Model, mu: float, method: Method) -> CLs:
    """Return CLs at one value of the POI, with its expected band."""
    return only(calculate(model, mu, method, lambda test: [partial(cls_results, test)]))[0]


def computed_limit(
    model: Model, cl: float, method: Method, quantiles: Sequence[float] = SIGMA_QUANTILES
) -> UpperLimit:
    """Return the first values of the POI, going up, at which CLs falls to 1 − cl."""

    def readers(hypothesis: Hypothesis) -> list[Callable[[], Any]]:
        return [LimitSearch(hypothesis, cl, quantiles).results]

    return only(calculate(model, None, method, readers))[0]


def computed_discovery(model: Model, mu: float, method: Method) -> Discovery:
    """Return p0 and Z, observed and as expected for a signal of strength `mu`."""

    def readers(hypothesis: Hypothesis) -> list[Callable[[], Any]]:
        return [partial(discovery_results, hypothesis)]

    (outcome,) = calculate(model, mu, method, readers)
    if not isinstance(outcome, str):
        return outcome[0]
    # The observed significance does not need the signal at the strength mu to be possible.
    (result,) = only(calculate(model, None, replace(method, expected="postfit"), readers))
    return replace(
        result, mu=mu, notes=(f"There is no expected value, since {outcome}.", *result.notes)
    )


def computed_rows(
    model: Model, mu: float, method: Method, limits: tuple[float, Sequence[float]] | None
) -> list[Outcome]:
    """Return each member's CLs, its p0 and, if their level and quantiles are given, limits."""

    def readers(hypothesis: Hypothesis) -> list[Callable[[], Any]]:
        # The limits come last, so that asking for them changes nothing else.
        last = [LimitSearch(hypothesis, *limits).results] if limits else []
        return [partial(cls_results, hypothesis), partial(discovery_results, hypothesis), *last]

    return calculate(model, mu, method, readers)
