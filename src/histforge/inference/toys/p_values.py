"""CLs and p0 from toys, with counts and auxiliary data drawn at the fits to the observed data."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields
from typing import Any

from histforge.inference.arguments import SIGMA_QUANTILES, Expectation
from histforge.inference.p_values import cls_results
from histforge.inference.results import CLs, Discovery
from histforge.inference.statistics import blinded
from histforge.inference.toys.ensemble import ToyRunner, check_count
from histforge.inference.toys.experiment import (
    DiscoveryStatistic,
    ExclusionStatistic,
    Experiment,
    run_experiments,
)
from histforge.inference.toys.tails import Pair, Probability, ToyCounts, significance, tail_note
from histforge.model import Model
from histforge.result import Table, plain

# The fewest toys that can show CLs to be clearly below 0.05.
FIRST_TOYS = 250


@dataclass(frozen=True, kw_only=True, repr=False)
class _FromToys:
    """What every test with toys reports.

    Attributes:
        toys: How many were drawn under each hypothesis.
        error: The Monte Carlo standard error of the observed value.
        is_bound: Whether no toy reached the tail, so that the value is only an upper bound.
        distributions: The statistic under the tested hypothesis and under its alternative.
    """

    statistic: str
    toys: int
    seed: int
    counts: ToyCounts
    error: float
    is_bound: bool
    distributions: Pair = field(compare=False)

    def _toy_keys(self) -> dict[str, Any]:
        pair = self.distributions
        return {
            "statistic": self.statistic,
            "ntoys": self.toys,
            "seed": self.seed,
            "toys": self.counts._asdict(),
            "toys_in_tail": [part.hits(pair.observed) for part in pair[:2]],
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class ToyCLs(_FromToys, CLs):
    """CLs from toys. `q` is the chosen statistic on the data."""

    expected_errors: tuple[float, ...]
    expected_is_bound: tuple[bool, ...]

    def _keys(self) -> dict[str, Any]:
        own = {
            "CLs_obs_error": self.error,
            "CLs_obs_is_bound": self.is_bound,
            "CLs_exp_error": self.expected_errors,
            "CLs_exp_is_bound": self.expected_is_bound,
        }
        return super()._keys() | plain(own | self._toy_keys())

    def _table(self) -> Table:
        table = super()._table()
        rows = [(row[0], str(each)) for row, each in zip(table.rows, self._all(), strict=True)]
        return table._replace(title=f"{table.title}, from {self.toys} toys each", rows=rows)

    def __repr__(self) -> str:
        observed, *band = self._all()
        return f"<ToyCLs {observed} at {self.poi} = {self.mu:g}, median expected {band[2]}>"

    def _all(self) -> list[Probability]:
        band = map(Probability, self.expected, self.expected_errors, self.expected_is_bound)
        return [Probability(self.observed, self.error, self.is_bound), *band]


@dataclass(frozen=True, kw_only=True, repr=False)
class ToyDiscovery(_FromToys, Discovery):
    """p0 from toys. Where p0 is an upper bound, Z is a lower one; Z is 0 for p0 ≥ 0.5."""

    expected_error: float
    expected_is_bound: bool

    def _keys(self) -> dict[str, Any]:
        own = {
            "q": self.distributions.observed,
            "p0_error": self.error,
            "p0_is_bound": self.is_bound,
            "p0_exp_error": self.expected_error,
            "p0_exp_is_bound": self.expected_is_bound,
        }
        return super()._keys() | plain(own | self._toy_keys())

    def _table(self) -> Table:
        table = super()._table()
        pairs = zip(table.rows, self._all(), strict=True)
        rows = [(row[0], str(each), each.significance_text()) for row, each in pairs]
        return table._replace(title=f"{table.title}, from {self.toys} toys each", rows=rows)

    def __repr__(self) -> str:
        observed, expected = self._all()
        text = f"p0 {observed}, Z {observed.significance_text()}"
        return f"<ToyDiscovery {text}, expected Z {expected.significance_text()}>"

    def _all(self) -> list[Probability]:
        expected = Probability(self.expected_p0, self.expected_error, self.expected_is_bound)
        return [Probability(self.p0, self.error, self.is_bound), expected]


def toy_cls(
    model: Model,
    mu: float,
    toys: int,
    runner: ToyRunner,
    statistic: ExclusionStatistic = "qtilde",
    expected: Expectation = "postfit",
    threshold: float | None = None,
) -> ToyCLs:
    """Return CLs at one value of the POI and its band, from so many toys per hypothesis.

    With a threshold, the toys stop as soon as they show on which side of it CLs lies.
    """
    options = (statistic, expected, False, threshold)
    experiment, pair, blind, counts = _run(model, mu, toys, runner, *options)
    toys = pair.null.counts.total
    observed = pair.cls(pair.observed)
    band = blind.band(SIGMA_QUANTILES)
    with model.running():
        (asymptotic,) = cls_results(experiment.hypothesis)
    shared = {each.name: getattr(asymptotic, each.name) for each in fields(asymptotic)}
    shared.update(
        log_observed=math.log(observed.value),
        log_expected=tuple(math.log(each.value) for each in band),
        clsb=pair.null.tail(pair.observed).value,
        clb=pair.alternative.tail(pair.observed).value,
        q=pair.observed,
        calctype="toybased",
        **experiment.fitter.remarks(0, *tail_note([observed, *band], toys), *counts.notes()),
    )
    return ToyCLs(
        **shared,
        statistic=statistic,
        toys=int(toys),
        seed=int(runner.seed),
        counts=counts,
        error=observed.error,
        is_bound=observed.is_bound,
        distributions=pair,
        expected_errors=tuple(each.error for each in band),
        expected_is_bound=tuple(each.is_bound for each in band),
    )


def toy_discovery(
    model: Model,
    mu: float,
    toys: int,
    runner: ToyRunner,
    statistic: DiscoveryStatistic = "q0",
    expected: Expectation = "postfit",
) -> ToyDiscovery:
    """Return p0, and its median if the signal has the strength `mu`, from toys."""
    experiment, pair, blind, counts = _run(model, mu, toys, runner, statistic, expected, True)
    observed, median = pair.null.tail(pair.observed), blind.expected(0.5, modified=False)
    return ToyDiscovery(
        poi=model.poi or "",
        mu=mu,
        z=significance(observed.value),
        log_p0=math.log(observed.value),
        expected_z=significance(median.value),
        log_expected_p0=math.log(median.value),
        best=experiment.best,
        calctype="toybased",
        **experiment.fitter.remarks(0, *tail_note([observed, median], toys), *counts.notes()),
        statistic=statistic,
        toys=int(toys),
        seed=int(runner.seed),
        counts=counts,
        error=observed.error,
        is_bound=observed.is_bound,
        distributions=pair,
        expected_error=median.error,
        expected_is_bound=median.is_bound,
    )


def _run(
    model: Model,
    mu: float,
    toys: int,
    runner: ToyRunner,
    statistic: str,
    expected: Expectation,
    discovery: bool,
    threshold: float | None = None,
) -> tuple[Experiment, Pair, Pair, ToyCounts]:
    """Return the observed experiment, the toys for it and for expected values, and their count."""
    check_count(toys)
    models = [model]
    if expected == "prefit":
        models.append(blinded(model, mu * discovery))
    experiments = [Experiment(m, mu, statistic, runner.global_search, discovery) for m in models]
    done = toys if threshold is None else min(toys, FIRST_TOYS)
    pairs = run_experiments(runner, experiments, [(done, done)] * len(models))
    while done < toys and not all(pair.decides(threshold or 0.0) for pair in pairs):
        count = min(done, toys - done)
        more = run_experiments(runner, experiments, [(count, count)] * len(models), first=done)
        pairs = [
            Pair(old.null.joined(new.null), old.alternative.joined(new.alternative), old.observed)
            for old, new in zip(pairs, more, strict=True)
        ]
        done += count
    return experiments[0], pairs[0], pairs[-1], ToyCounts.sum(pair.counts for pair in pairs)
