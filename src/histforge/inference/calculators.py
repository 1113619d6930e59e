"""The public tests, each of which chooses its calculator."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Executor
from typing import Any, cast

from histforge.errors import InputError
from histforge.inference.asymptotics import (
    CLs,
    Discovery,
    UpperStatistic,
    asymptotic_cls,
    asymptotic_discovery,
)
from histforge.inference.hypothesis import Expectation, check_choice
from histforge.inference.limits import UpperLimit, asymptotic_limit
from histforge.inference.toys.ensemble import ToyRunner
from histforge.inference.toys.experiment import DiscoveryStatistic, ExclusionStatistic
from histforge.inference.toys.limits import toy_limit
from histforge.inference.toys.p_values import toy_cls, toy_discovery
from histforge.model import Model

_ASK_FOR_TOYS = "Give toys=N, or --calctype toybased"


def cls(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: ExclusionStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    toys: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> CLs:
    """Return CLs at one value of the POI, with its expected band.

    Args:
        statistic: "qtilde" keeps the best-fit POI ≥ 0; "q" does not. With toys there are also
            the ratios of the likelihoods at `mu` and at 0, with the nuisance parameters at their
            nominal values ("lep") or fitted ("tevatron").
        expected: Whether the band is for the background fitted to the data, or the nominal one.
        global_search: False keeps the minimum nearest each start, as other tools do.
        toys: How many to draw under each hypothesis, in place of the asymptotic formulae. The
            result is then a `ToyCLs`, which adds Monte Carlo errors.
        seed: With the model, it alone decides the toys.
        workers: How many local processes fit the toys. By default a long job uses every core.
        executor: Fits the toys in their place, as does the Dask cluster at `scheduler`.
    """
    if toys is not None:
        runner = ToyRunner(seed, global_search, workers, executor, scheduler)
        return toy_cls(model, mu, toys, runner, statistic, expected)
    kind = _asymptotic(statistic, ExclusionStatistic)
    return asymptotic_cls(model, mu, statistic=kind, expected=expected, global_search=global_search)


def upper_limit(
    model: Model,
    cl: float = 0.95,
    *,
    quantiles: Sequence[float] | None = None,
    statistic: ExclusionStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    toys: int | None = None,
    seed: int = 0,
    precision: float | None = None,
    max_toys: int | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> UpperLimit:
    """Return the observed and expected CLs upper limits on the POI. No bracket is needed.

    Args:
        quantiles: Of the expected limits; by default exactly −2, −1, 0, +1 and +2σ.
        toys: The least number per hypothesis at each tested value. The result is a `ToyLimit`.
        precision: The relative Monte Carlo error at which each limit is done; by default 0.05.
        max_toys: Where to stop regardless; by default 200 × `toys`, and at least two million.
            The other arguments are those of `cls`.
    """
    options: dict[str, Any] = {"quantiles": quantiles, "expected": expected}
    if toys is not None:
        runner = ToyRunner(seed, global_search, workers, executor, scheduler)
        options |= {"statistic": statistic, "precision": precision, "max_toys": max_toys}
        return toy_limit(model, cl, toys, runner, **options)
    if precision is not None or max_toys is not None:
        raise InputError.of("precision and max_toys apply to toys only", _ASK_FOR_TOYS)
    kind = _asymptotic(statistic, ExclusionStatistic)
    return asymptotic_limit(model, cl, statistic=kind, global_search=global_search, **options)


def discovery(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: DiscoveryStatistic = "q0",
    expected: Expectation = "postfit",
    global_search: bool = True,
    toys: int | None = None,
    seed: int = 0,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> Discovery:
    """Return p0 and Z for the background-only hypothesis; with toys, as a `ToyDiscovery`.

    Args:
        mu: The signal strength that the expected values assume, and that "lep" and "tevatron"
            compare with. The other arguments are those of `cls`.
    """
    if toys is not None:
        runner = ToyRunner(seed, global_search, workers, executor, scheduler)
        return toy_discovery(model, mu, toys, runner, statistic, expected)
    _asymptotic(statistic, DiscoveryStatistic)
    return asymptotic_discovery(model, mu, expected=expected, global_search=global_search)


def _asymptotic(statistic: str, choices: Any) -> UpperStatistic:
    """Refuse a statistic that has no asymptotic formulae here."""
    check_choice(statistic, choices, "a statistic for this test")
    if statistic in ("lep", "tevatron"):
        raise InputError.of(f"the statistic {statistic!r} needs toys", _ASK_FOR_TOYS)
    return cast(UpperStatistic, statistic)
