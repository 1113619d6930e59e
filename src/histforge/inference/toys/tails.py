"""From the statistics of toys to tail probabilities with their Monte Carlo errors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy.special import xlogy

from histforge.errors import FitError
from histforge.inference.grids import Array
from histforge.inference.toys.ratios import RETRIED, VALUE

_MOST_FAILURES = 0.02
# With no toy in a tail, the probability that is given is its upper bound at this level.
BOUND_CL = 0.95


class ToyCounts(NamedTuple):
    """How many toys ran, how many needed a second attempt, and how many failed even then."""

    total: int
    retried: int = 0
    failed: int = 0

    @classmethod
    def of(cls, rows: Array) -> ToyCounts:
        """Count what a statistic returned. Raises FitError if too many toys failed."""
        failed = np.isnan(rows[:, VALUE])
        counts = cls(len(rows), int(((rows[:, RETRIED] > 0) | failed).sum()), int(failed.sum()))
        if counts.failed > _MOST_FAILURES * counts.total:
            raise FitError(
                f"The fits of {counts.failed} of {counts.total} toys failed. Look for parameters "
                "that the data cannot determine, and for bins whose yield can turn negative."
            )
        return counts

    @classmethod
    def sum(cls, parts: Iterable[ToyCounts]) -> ToyCounts:
        """Add up the counts of several ensembles."""
        return cls(*map(sum, zip(cls(0), *parts, strict=True)))

    def notes(self, treatment: str = "They count against the claim made") -> tuple[str, ...]:
        """Return the sentence that tells of failures, if there were any."""
        text = f"The fits of {self.failed} of {self.total} toys failed twice. {treatment}."
        return (text,) if self.failed else ()


class Probability(NamedTuple):
    """A Monte Carlo estimate with its standard error, or an upper bound where no toy was seen."""

    value: float
    error: float
    is_bound: bool = False

    def __str__(self) -> str:
        return f"< {self.value:.3g}" if self.is_bound else f"{self.value:.4g} ± {self.error:.2g}"

    def significance_text(self) -> str:
        """Return the one-sided significance, which an upper bound limits from below."""
        return "> " * self.is_bound + f"{significance(self.value):.3f}"


def probability_of(hits: int, toys: int) -> Probability:
    """Return the probability of a tail that so many of the toys reach."""
    if not hits:
        bound = -math.expm1(math.log1p(-BOUND_CL) / toys)
        return Probability(bound, bound, True)
    return Probability(hits / toys, math.sqrt(hits * (toys - hits) / toys**3))


def significance(p_value: float) -> float:
    """Return the one-sided Gaussian significance; 0 for a p-value of a half or more."""
    if p_value <= 0:
        return math.inf
    return -NormalDist().inv_cdf(p_value) if p_value < 0.5 else 0.0


@dataclass(frozen=True, eq=False)
class Distribution:
    """The sorted values of a statistic in an ensemble.

    Attributes:
        resolution: Fits are not exact, so values that differ by less than this are ties.
    """

    values: Array
    counts: ToyCounts
    resolution: float

    @classmethod
    def of(cls, rows: Array, resolution: float, *, failed_in_tail: bool = True) -> Distribution:
        """Make the distribution from what a statistic returned."""
        values = rows[:, VALUE]
        values = np.where(np.isnan(values), math.inf if failed_in_tail else -math.inf, values)
        return cls(np.sort(values), ToyCounts.of(rows), resolution)

    def joined(self, other: Distribution) -> Distribution:
        """Return the distribution of both ensembles."""
        values = np.sort(np.concatenate([self.values, other.values]))
        return Distribution(values, ToyCounts.sum([self.counts, other.counts]), self.resolution)

    def hits(self, value: float) -> int:
        """Return how many toys reach a value. Ties count."""
        slack = self.resolution * math.sqrt(abs(value)) if math.isfinite(value) else 0.0
        slack += self.resolution**2
        return len(self.values) - int(np.searchsorted(self.values, value - slack))

    def tail(self, value: float) -> Probability:
        """Return the probability of a value at least as large."""
        return probability_of(self.hits(value), len(self.values))

    def quantile(self, share: float, sigmas: float = 0.0) -> float:
        """Return the least value that this share of toys does not pass, moved by its rank error."""
        size = len(self.values)
        rank = share * size + sigmas * math.sqrt(size * share * (1 - share))
        return float(self.values[min(max(math.ceil(rank) - 1, 0), size - 1)])


class Pair(NamedTuple):
    """A statistic under the tested hypothesis and under its alternative, and on the data.

    Large values speak against the tested hypothesis.
    """

    null: Distribution
    alternative: Distribution
    observed: float

    @property
    def counts(self) -> ToyCounts:
        """Those of both ensembles."""
        return ToyCounts.sum([self.null.counts, self.alternative.counts])

    def cls(self, value: float) -> Probability:
        """Return the ratio of the two tails (Read, J. Phys. G 28 (2002) 2693)."""
        above, below = self.null.tail(value), self.alternative.tail(value)
        if below.is_bound:  # Nothing is known but that CLs is a probability.
            return Probability(1.0, 1.0, True)
        ratio = min(above.value / below.value, 1.0)
        error = math.hypot(above.error, ratio * below.error) / below.value
        return Probability(ratio, error, above.is_bound)

    def expected(self, share: float, *, modified: bool = True) -> Probability:
        """Return a quantile of CLs, or of the plain p-value, in toys of the alternative."""
        measure = self.cls if modified else self.null.tail
        low, centre, high = (self.alternative.quantile(1 - share, way) for way in (-1, 0, 1))
        found = measure(centre)
        if found.is_bound:
            return found
        spread = abs(measure(low).value - measure(high).value) / 2
        below = self.alternative.tail(centre) if modified else Probability(1.0, 0.0)
        # The quantile and the tail beyond it move together, so their errors add linearly.
        spread += found.value * below.error / below.value
        error = math.hypot(self.null.tail(centre).error / below.value, spread)
        return Probability(found.value, error)

    def decides(self, threshold: float) -> bool:
        """Return whether the observed and the median expected CLs are 3σ from a threshold."""
        for value in (self.observed, self.alternative.quantile(0.5)):
            hits = self.null.hits(value)
            mean = threshold * self.alternative.tail(value).value * len(self.null.values)
            if 2 * (xlogy(hits, hits / mean) - hits + mean) < 3.0**2:
                return False
        return True

    def band(self, shares: Sequence[float]) -> list[Probability]:
        """Return ascending quantiles of CLs.

        The lower ones rest on fewer toys. One that comes out above the next is not resolved, and
        that next one is its bound.
        """
        band = [self.expected(shares[-1])]
        for found in map(self.expected, reversed(shares[:-1])):
            above = band[-1].value
            band.append(found if found.value <= above else Probability(above, above, True))
        return band[::-1]


def tail_note(probabilities: Sequence[Probability], toys: int) -> tuple[str, ...]:
    """Return the sentence that tells of bounds, if there are any."""
    if not any(each.is_bound for each in probabilities):
        return ()
    return (
        f"Some values are only upper bounds: too few of the {toys} toys reach their tails. More "
        "toys would measure them.",
    )
