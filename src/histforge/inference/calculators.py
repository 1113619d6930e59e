"""The public tests, each of which chooses its calculator."""

from __future__ import annotations

from collections.abc import Sequence

from histforge.inference.asymptotics import (
    CLs,
    Discovery,
    UpperStatistic,
    asymptotic_cls,
    asymptotic_discovery,
)
from histforge.inference.hypothesis import Expectation
from histforge.inference.limits import UpperLimit, asymptotic_limit
from histforge.model import Model


def cls(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
) -> CLs:
    """Return CLs at one value of the POI, with its expected band.

    Args:
        statistic: "qtilde" keeps the best-fit POI ≥ 0; "q" does not.
        expected: Whether the band is for the background fitted to the data, or the nominal one.
        global_search: False keeps the minimum nearest each start, as other tools do.
    """
    return asymptotic_cls(
        model, mu, statistic=statistic, expected=expected, global_search=global_search
    )


def upper_limit(
    model: Model,
    cl: float = 0.95,
    *,
    quantiles: Sequence[float] | None = None,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
) -> UpperLimit:
    """Return the observed and expected CLs upper limits on the POI. No bracket is needed.

    Args:
        quantiles: Of the expected limits; by default exactly −2, −1, 0, +1 and +2σ.
            The other arguments are those of `cls`.
    """
    return asymptotic_limit(
        model,
        cl,
        quantiles=quantiles,
        statistic=statistic,
        expected=expected,
        global_search=global_search,
    )


def discovery(
    model: Model, mu: float = 1.0, *, expected: Expectation = "postfit", global_search: bool = True
) -> Discovery:
    """Return p0 and Z for the background-only hypothesis.

    Args:
        mu: The signal strength that the expected values assume. The other arguments are those
            of `cls`.
    """
    return asymptotic_discovery(model, mu, expected=expected, global_search=global_search)
