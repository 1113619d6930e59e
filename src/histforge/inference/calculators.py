"""The public tests, each of which chooses its calculator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from histforge.errors import FitError, InputError
from histforge.inference.arguments import (
    Calctype,
    Expectation,
    check_choice,
    check_model,
    check_strength,
    checked_quantiles,
)
from histforge.inference.conventional import ASK_FOR_TOYS, Method, chosen_method
from histforge.inference.formulae import computed_cls, computed_discovery, computed_limit
from histforge.inference.results import CLs, Discovery, PoiResult, UpperLimit
from histforge.inference.toys.ensemble import ToyRunner
from histforge.inference.toys.experiment import DiscoveryStatistic, ExclusionStatistic
from histforge.inference.toys.limits import toy_limit
from histforge.inference.toys.p_values import toy_cls, toy_discovery
from histforge.model import Model

R = TypeVar("R", bound=PoiResult)


def cls(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: ExclusionStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    calctype: Calctype = "auto",
    conventional: bool = False,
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
        calctype: "auto" uses the asymptotic formulae unless nearly empty bins carry the
            sensitivity, and then sums over the counts. "asymptotics" and "toybased" force a method.
        conventional: Compute only what pyhf and Combine would: the asymptotic formulae at the
            minima nearest the start.
        toys: How many to draw under each hypothesis, by default 2000. It implies "toybased". The
            result is then a `ToyCLs`, which adds Monte Carlo errors.
        seed: With the model, it alone decides the toys.
        workers: How many local processes fit the toys. By default a long job uses every core.
        executor: Fits the toys in their place, as does the Dask cluster at `scheduler`.
    """
    check_model(model)
    check_strength(mu)
    check_choice(statistic, ExclusionStatistic, "a statistic for upper limits")
    method, toys = chosen_method(statistic, expected, global_search, calctype, conventional, toys)
    if toys is None:
        return computed_cls(model, mu, method)
    runner = ToyRunner(seed, global_search, workers, executor, scheduler)
    result = toy_cls(model, mu, toys, runner, statistic, expected)
    return _with_conventional(result, partial(computed_cls, model, mu), method)


def upper_limit(
    model: Model,
    cl: float = 0.95,
    *,
    quantiles: Sequence[float] | None = None,
    statistic: ExclusionStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    calctype: Calctype = "auto",
    conventional: bool = False,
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
    check_model(model)
    quantiles = checked_quantiles(cl, quantiles)
    check_choice(statistic, ExclusionStatistic, "a statistic for upper limits")
    method, toys = chosen_method(statistic, expected, global_search, calctype, conventional, toys)
    if toys is not None:
        runner = ToyRunner(seed, global_search, workers, executor, scheduler)
        return toy_limit(model, cl, quantiles, toys, runner, statistic, method, precision, max_toys)
    if precision is not None or max_toys is not None:
        raise InputError.of("precision and max_toys apply to toys only", ASK_FOR_TOYS)
    return computed_limit(model, cl, method, quantiles)


def discovery(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: DiscoveryStatistic = "q0",
    expected: Expectation = "postfit",
    global_search: bool = True,
    calctype: Calctype = "auto",
    conventional: bool = False,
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
    check_model(model)
    check_strength(mu)
    check_choice(statistic, DiscoveryStatistic, "a statistic for discovery")
    method, toys = chosen_method(statistic, expected, global_search, calctype, conventional, toys)
    method = replace(method, statistic="q0")
    if toys is None:
        return computed_discovery(model, mu, method)
    runner = ToyRunner(seed, global_search, workers, executor, scheduler)
    result = toy_discovery(model, mu, toys, runner, statistic, expected)
    return _with_conventional(result, partial(computed_discovery, model, mu), method)


def _with_conventional(result: R, compute: Callable[[Method], PoiResult], method: Method) -> R:
    with suppress(FitError):
        return result.beside(compute(method.conventional))
    return result
