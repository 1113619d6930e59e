"""A sampled posterior, and the limits and intervals that follow from its draws."""

from __future__ import annotations

import math
import warnings
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histforge.errors import InputError, suggest
from histforge.extras import require
from histforge.inference.arguments import checked_quantiles
from histforge.model.base import vector_families
from histforge.result import Result, Table, plain

# A quantile and its error need about this many independent draws beyond it.
LEAST_TAIL = 10
_RESAMPLINGS = 40


@cache
def arviz() -> Any:
    """Import ArviZ, which takes seconds, without its announcements of future versions."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        return require("arviz", "bayes")


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Posterior(Result):
    """Draws from converged chains. Each `_error` is a Monte Carlo standard error.

    Attributes:
        cl: The probability in the limit and the intervals. `at` gives them for another.
        draws: Shape (chain, draw, parameter), with the parameters in the order of `names`.
        rhat: Of every parameter that was sampled.
        effective_samples: Of the POI; the lesser of ArviZ's bulk and tail values.
    """

    poi: str
    cl: float
    prior: str
    prior_range: tuple[float, float]
    names: tuple[str, ...]
    draws: NDArray[np.float64]
    rhat: dict[str, float]
    effective_samples: float
    seed: int
    notes: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> NDArray[np.float64]:
        """Return the draws of one parameter, shape (chain, draw)."""
        if name not in self.names:
            raise InputError.of(f"no parameter {name!r}", suggest(name, self.names))
        return self.draws[..., self.names.index(name)]

    def at(self, cl: float) -> Posterior:
        """Return the same draws, summarised at another probability."""
        checked_quantiles(cl, ())
        if min(cl, 1 - cl) * self.effective_samples < LEAST_TAIL:
            raise InputError.of(
                f"{self.effective_samples:.0f} effective samples are too few for a level of {cl}",
                f"Sample again with cl={cl}",
            )
        return replace(self, cl=cl)

    @property
    def mean(self) -> float:
        """The posterior mean of the POI."""
        return float(self[self.poi].mean())

    @property
    def std(self) -> float:
        """The posterior standard deviation of the POI."""
        return float(self[self.poi].std(ddof=1))

    @property
    def median(self) -> float:
        """The posterior median of the POI."""
        return self._quantile(0.5)

    @property
    def upper_limit(self) -> float:
        """The value below which the POI lies with probability `cl`."""
        return self._quantile(self.cl)

    @property
    def upper_limit_error(self) -> float:
        """The error on `upper_limit`."""
        return self._quantile_error(self.cl)

    @property
    def central(self) -> tuple[float, float]:
        """The credible interval with equal tails."""
        return self._quantile((1 - self.cl) / 2), self._quantile((1 + self.cl) / 2)

    @property
    def central_error(self) -> tuple[float, float]:
        """The errors on the ends of `central`."""
        return self._quantile_error((1 - self.cl) / 2), self._quantile_error((1 + self.cl) / 2)

    @property
    def shortest(self) -> tuple[float, float]:
        """The shortest credible interval in one piece."""
        return self._shortest(self[self.poi])

    @cached_property
    def shortest_error(self) -> tuple[float, float]:
        """The errors on the ends of `shortest`, from resampling the independent chains."""
        chains = self[self.poi]
        picks = np.random.default_rng(0).integers(len(chains), size=(_RESAMPLINGS, len(chains)))
        low, high = np.std([self._shortest(chains[pick]) for pick in picks], 0, ddof=1).tolist()
        return low, high

    def to_arviz(self) -> Any:
        """Return the sampled parameters as an `arviz.InferenceData`, with vectors gathered."""
        variables = {
            stem: self.draws[..., columns[0] if stem in self.names else columns]
            for stem, columns in vector_families(self.names).items()
            if any(self.names[column] in self.rhat for column in columns)
        }
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "More chains")
            return arviz().from_dict(posterior=variables)

    def to_dict(self) -> dict[str, Any]:
        keys = ("poi", "cl", "prior", "prior_range", "mean", "std", "median", "effective_samples")
        keys_with_errors = ("upper_limit", "central", "shortest")
        every = (*keys, *keys_with_errors, *(f"{key}_error" for key in keys_with_errors))
        return plain(
            {key: getattr(self, key) for key in (*every, "seed", "notes")}
            | {
                "rhat": self.rhat[self.poi],
                "largest_rhat": max(self.rhat.values()),
                "chains": self.draws.shape[0],
                "draws_per_chain": self.draws.shape[1],
            }
        )

    def table(self) -> Table:
        rows: list[tuple[str, float, float]] = [
            ("upper limit", self.upper_limit, self.upper_limit_error),
            ("median", self.median, self._quantile_error(0.5)),
        ]
        for kind in ("central", "shortest"):
            labels = (f"{kind} interval, {end} end" for end in ("lower", "upper"))
            rows += zip(labels, getattr(self, kind), getattr(self, f"{kind}_error"), strict=True)
        low, high = self.prior_range
        title = f"Posterior at {100 * self.cl:g}%, {self.prior} prior from {low:g} to {high:g}"
        quality = (
            f"{self.effective_samples:.0f} effective samples from {len(self.draws)} chains; "
            f"the largest R-hat is {max(self.rhat.values()):.3f}."
        )
        return Table(title, ("", self.poi, "Monte Carlo error"), rows, (quality, *self.notes))

    def __repr__(self) -> str:
        limit = f"{self.poi} < {self.upper_limit:.4g} ± {self.upper_limit_error:.2g}"
        return f"<Posterior {limit} at {100 * self.cl:g}%, {self.prior} prior>"

    def _quantile(self, probability: float) -> float:
        return float(np.quantile(self[self.poi], probability))

    def _quantile_error(self, probability: float) -> float:
        return float(np.squeeze(arviz().mcse(self[self.poi], method="quantile", prob=probability)))

    def _shortest(self, draws: NDArray[np.float64]) -> tuple[float, float]:
        ordered = np.sort(draws, axis=None)
        outside = max(1, round((1 - self.cl) * len(ordered)))
        lows, highs = ordered[:outside], ordered[-outside:]
        start = int(np.argmin(highs - lows))
        low, high = float(lows[start]), float(highs[start])
        # Where the density rises towards an end of the range, only noise keeps the interval off it.
        few, (least, most) = min(math.isqrt(outside), outside - 1), self.prior_range
        if start <= few and lows[few] - least <= highs[few] - highs[0]:
            return least, float(highs[0])
        if start >= outside - 1 - few and most - highs[-1 - few] <= lows[-1] - lows[-1 - few]:
            return float(lows[-1]), most
        return low, high
