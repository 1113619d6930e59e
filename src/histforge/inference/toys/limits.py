"""Upper limits from toys, which go where the crossings are least well known."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from histforge.errors import FitError, InputError
from histforge.inference.conventional import Method
from histforge.inference.formulae import computed_limit
from histforge.inference.limits import NO_LIMIT
from histforge.inference.results import UpperLimit
from histforge.inference.statistics import blinded
from histforge.inference.toys.ensemble import ToyRunner, check_count
from histforge.inference.toys.experiment import ExclusionStatistic, Experiment, run_experiments
from histforge.inference.toys.regression import Crossing, find_crossing
from histforge.inference.toys.tails import Probability, ToyCounts
from histforge.model import Model
from histforge.result import Table, bound_note, plain

PRECISION = 0.05
# Each point gets enough toys to expect this many in the tail at the threshold.
_TAIL_TOYS = 16
_STRIDE = 1.3
_MOST_ROUNDS = 40
_FAR = 1e4


class Point(NamedTuple):
    """CLs at one value of the POI: observed, then at each quantile. `clb` is the observed one."""

    mu: float
    cls: tuple[Probability, ...]
    clb: float
    counts: ToyCounts


@dataclass(frozen=True, kw_only=True, repr=False)
class ToyLimit(UpperLimit):
    """CLs upper limits from toys.

    Attributes:
        error: The Monte Carlo standard error of the observed limit.
        precision: The relative error that was asked of every limit.
        points: Where toys were run, in ascending order.
    """

    error: float
    expected_errors: tuple[float, ...]
    statistic: str
    precision: float
    toys: int
    seed: int
    counts: ToyCounts
    points: tuple[Point, ...] = field(compare=False)

    def _keys(self) -> dict[str, Any]:
        points = [
            {"mu": x.mu, "CLs_obs": x.cls[0].value, "CLs_obs_error": x.cls[0].error}
            | {"CLs_obs_is_bound": x.cls[0].is_bound, "toys": x.counts.total}
            for x in self.points
        ]
        return super()._keys() | plain(
            {
                "limit_obs_error": self.error,
                "limit_exp_error": self.expected_errors,
                "statistic": self.statistic,
                "precision": self.precision,
                "ntoys": self.toys,
                "seed": self.seed,
                "toys": self.counts._asdict(),
                "points": points,
            }
        )

    def _table(self) -> Table:
        title, header, rows, notes = super()._table()
        errors = (self.error, *self.expected_errors)
        texts = (f"{error:.2g}" if math.isfinite(error) else None for error in errors)
        rows = [(*row, text) for row, text in zip(rows, texts, strict=True)]
        return Table(f"{title}, from {self.counts.total} toys", (*header, "error"), rows, notes)

    def __repr__(self) -> str:
        text = super().__repr__().replace("<UpperLimit", "<ToyLimit", 1)
        return f"{text[:-1]}, from {self.counts.total} toys>"


@dataclass(kw_only=True)
class _Search:
    """The crossings of one model. Target 0 is the observed limit; the others are `quantiles`.

    Attributes:
        guesses: The asymptotic limit of each target that is wanted.
    """

    model: Model
    runner: ToyRunner
    statistic: str
    size: float
    quantiles: tuple[float, ...]
    guesses: dict[int, float]
    toys: int
    precision: float
    budget: int
    first_stream: int = 0
    points: list[Point] = field(default_factory=list)
    rivals: set[str] = field(default_factory=set)

    def run(self) -> list[Crossing]:
        """Return the crossing of each wanted target, once it is precise or the toys are spent."""
        guesses = {target: mu for target, mu in self.guesses.items() if math.isfinite(mu)}
        found = dict.fromkeys(self.guesses, Crossing(math.inf, math.nan, 0.0, math.inf))
        plans = [(mu, self._least_toys(target, mu)) for target, mu in guesses.items()]
        for _ in range(_MOST_ROUNDS):
            left = self.budget - sum(point.counts.total for point in self.points)
            wanted = sum(count + self._background_toys(count) for _, count in plans)
            if not plans or left < 2 * self.toys:
                break
            self._measure([(mu, max(1, int(n * min(1, left / wanted)))) for mu, n in plans])
            plans = []
            for target, guess in guesses.items():
                values = [point.cls[target] for point in self.points]
                found[target] = find_crossing([x.mu for x in self.points], values, self.size)
                if found[target].low > _FAR * guess and math.isinf(found[target].high):
                    found[target] = found[target]._replace(mu=math.inf, error=math.nan)
                else:
                    plans += self._plan(target, found[target], guess)
        return list(found.values())

    def _plan(self, target: int, crossing: Crossing, guess: float) -> list[tuple[float, int]]:
        """Return where to run how many toys of the signal next."""
        mu, error, low, high = crossing
        if math.isfinite(error):
            shortfall = (error / mu / self.precision) ** 2
            spent = sum(point.counts.total for point in self.points if low <= point.mu <= high)
            count = max(int(spent * min(shortfall - 0.8, 2.0) / 2), self._least_toys(target, mu))
            return [(mu, count)] if shortfall > 1 else []
        # Step out from the points that might be the crossing, faster as they are further off.
        unclear = [point.mu for point in self.points if low < point.mu < high]
        steps = []
        if not low:
            edge = min([high, *unclear])
            steps.append(edge / _STRIDE * min(1.0, edge / guess) ** 0.5)
        if math.isinf(high):
            edge = max([low, *unclear])
            steps.append(edge * _STRIDE * max(1.0, edge / guess) ** 0.5)
        return [(mu, self._least_toys(target, mu)) for mu in steps]

    def _least_toys(self, target: int, mu: float) -> int:
        if target:
            clb = self.quantiles[target - 1]
        else:
            nearest = min(self.points, key=lambda point: abs(point.mu - mu), default=None)
            clb = nearest.clb if nearest else 0.5
        return max(self.toys, math.ceil(_TAIL_TOYS / (self.size * clb)))

    def _background_toys(self, signal_toys: int) -> int:
        # Their tail is 1 / size times as full, so they matter less.
        return max(min(self.toys, signal_toys), signal_toys // 4)

    def _measure(self, plans: Sequence[tuple[float, int]]) -> None:
        search = self.runner.global_search
        low, high = (float(end[0, self.model.poi_index]) for end in self.model.fit_bounds())
        strengths = [min(max(mu, low), high) for mu, _ in plans]
        experiments = [Experiment(self.model, mu, self.statistic, search) for mu in strengths]
        sizes = [(count, self._background_toys(count)) for _, count in plans]
        stream = self.first_stream + len(self.points)
        pairs = run_experiments(self.runner, experiments, sizes, stream)
        for experiment, pair in zip(experiments, pairs, strict=True):
            values = (pair.cls(pair.observed), *map(pair.expected, self.quantiles))
            clb = pair.alternative.tail(pair.observed).value
            self.points.append(Point(experiment.mu, values, clb, pair.counts))
            self.rivals.update(experiment.fitter.second_minimum())
        self.points.sort(key=lambda point: point.mu)


def toy_limit(
    model: Model,
    cl: float,
    quantiles: tuple[float, ...],
    toys: int,
    runner: ToyRunner,
    statistic: ExclusionStatistic,
    method: Method,
    precision: float | None,
    max_toys: int | None,
) -> ToyLimit:
    """Return the first values of the POI at which CLs from toys falls to 1 − cl."""
    check_count(toys)
    precision, budget = _checked_effort(toys, precision, max_toys)
    first = computed_limit(model, cl, method, quantiles)
    guesses = dict(enumerate((first.observed, *first.expected)))
    jobs = [(model, guesses)]
    if method.expected == "prefit":
        blind = blinded(model)
        jobs = [(model, {0: guesses.pop(0)}), (blind, guesses)]
    searches = [
        _Search(
            model=own,
            runner=runner,
            statistic=statistic,
            size=1 - cl,
            quantiles=quantiles,
            guesses=targets,
            toys=toys,
            precision=precision,
            budget=budget // len(jobs),
            first_stream=index << 20,
        )
        for index, (own, targets) in enumerate(jobs)
    ]
    crossings = [crossing for search in searches for crossing in search.run()]
    counts = ToyCounts.sum(point.counts for search in searches for point in search.points)
    return ToyLimit(
        poi=first.poi,
        calctype="toybased",
        cl=cl,
        observed=crossings[0].mu,
        expected=tuple(crossing.mu for crossing in crossings[1:]),
        quantiles=quantiles,
        second_minimum=tuple(
            sorted(set(first.second_minimum).union(*(s.rivals for s in searches)))
        ),
        at_bound=first.at_bound,
        notes=_notes(crossings, precision, counts) + bound_note(first.at_bound),
        conventional=first.conventional or first,  # type: ignore[arg-type]
        error=crossings[0].error,
        expected_errors=tuple(crossing.error for crossing in crossings[1:]),
        statistic=statistic,
        precision=precision,
        toys=int(toys),
        seed=int(runner.seed),
        counts=counts,
        points=tuple(searches[0].points),
    )


def _checked_effort(toys: int, precision: float | None, most: int | None) -> tuple[float, int]:
    precision = PRECISION if precision is None else precision
    if not 0 < precision < 1:
        raise InputError.of(f"{precision} is not a precision", "Give a fraction, such as 0.02")
    if most is None:
        return precision, max(2 * 10**6, 200 * toys)
    check_count(most)
    if most < 4 * toys:
        raise InputError.of(f"{most} toys cannot find a limit", f"Allow at least {4 * toys}")
    return precision, most


def _notes(crossings: Sequence[Crossing], precision: float, counts: ToyCounts) -> tuple[str, ...]:
    """Return the caveats, or raise FitError if a limit was not found."""
    if any(math.isnan(crossing.mu) for crossing in crossings):
        which = "the observed" if math.isnan(crossings[0].mu) else "an expected"
        raise FitError(
            f"{counts.total} toys were too few to enclose {which} limit, since hardly any reach "
            "the tail. Allow more with max_toys= or --max-toys."
        )
    notes = []
    if any(math.isinf(crossing.mu) for crossing in crossings):
        notes += [NO_LIMIT, "Toys do not search for a limit that the formulae find infinite."]
    worst = max((each.error / each.mu for each in crossings if each.mu < math.inf), default=0.0)
    if worst > precision:
        notes.append(
            f"The search ended after {counts.total} toys with a relative error of {worst:.2g}, "
            f"not {precision:g}. Allow more with max_toys= or --max-toys."
        )
    return (*notes, *counts.notes())
