"""Asymptotic upper limits: the observed one and the whole band in one batched root search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any

from histforge.errors import InputError
from histforge.inference.asymptotics import SIGMAS, UpperStatistic
from histforge.inference.crossings import Crossings
from histforge.inference.fitter import Fitter
from histforge.inference.hypothesis import (
    Expectation,
    Hypothesis,
    blinded,
    check_choice,
)
from histforge.model import Model
from histforge.result import SIGMA_LABELS, Result, Table, plain, second_minimum_note

SIGMA_QUANTILES = tuple(map(NormalDist().cdf, SIGMAS))
NO_LIMIT = (
    "An infinite limit does not exist: nuisance parameters can hide the signal at any strength, "
    "so CLs levels out above the threshold."
)


@dataclass(frozen=True, kw_only=True, repr=False)
class UpperLimit(Result):
    """CLs upper limits on the POI. One that does not exist is infinite, and a note says why.

    Attributes:
        expected: At the `quantiles` of the background; by default −2, −1, 0, +1 and +2σ.
        second_minimum: The parameters in which a fit found more than one minimum.
    """

    poi: str
    cl: float
    observed: float
    expected: tuple[float, ...]
    quantiles: tuple[float, ...] = SIGMA_QUANTILES
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "poi": self.poi,
                "cl": self.cl,
                "limit_obs": self.observed,
                "limit_exp": self.expected,
                "quantiles": self.quantiles,
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        labels: Sequence[str] = [f"{100 * quantile:g}%" for quantile in self.quantiles]
        labels = SIGMA_LABELS if self.quantiles == SIGMA_QUANTILES else labels
        rows = [("observed", self.observed)]
        rows += zip((f"expected {label}" for label in labels), self.expected, strict=True)
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"Upper limits at {100 * self.cl:g}% CL", ("", self.poi), rows, notes)

    def __repr__(self) -> str:
        text = f"{self.poi} < {self.observed:.4g} at {100 * self.cl:g}% CL"
        if 0.5 in self.quantiles:
            text += f", median expected {self.expected[self.quantiles.index(0.5)]:.4g}"
        return f"<UpperLimit {text}>"


def checked_quantiles(cl: float, quantiles: Sequence[float] | None) -> tuple[float, ...]:
    """Refuse a confidence level or a quantile that is no probability, and fill in the default."""
    quantiles = SIGMA_QUANTILES if quantiles is None else tuple(map(float, quantiles))
    for value, noun in ((cl, "confidence level"), *((each, "quantile") for each in quantiles)):
        if not 0 < value < 1:
            raise InputError.of(f"{value} is not a {noun}", "Give a fraction between 0 and 1")
    return quantiles


def limit_results(
    hypothesis: Hypothesis, cl: float = 0.95, quantiles: Sequence[float] | None = None
) -> list[UpperLimit]:
    """Return each member's limits. Those of members with a failure mean nothing."""
    quantiles = checked_quantiles(cl, quantiles)
    fitter, model = hypothesis.fitter, hypothesis.fitter.model
    limits = Crossings(hypothesis, 1 - cl, quantiles).find()
    finite = limits.nan_to_num(0, 0).amax(1)
    strength = limits[:, 0].where(limits[:, 0].isfinite(), finite)
    notes = model.notes(hypothesis.background.point, model.observed, strength)
    return [
        UpperLimit(
            poi=model.poi or "",
            cl=cl,
            observed=row[0],
            expected=tuple(row[1:]),
            quantiles=quantiles,
            second_minimum=fitter.second_minimum(member),
            notes=(NO_LIMIT,) * (math.inf in row) + notes[member],
        )
        for member, row in enumerate(limits.tolist())
    ]


def asymptotic_limit(
    model: Model,
    cl: float = 0.95,
    *,
    quantiles: Sequence[float] | None = None,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
) -> UpperLimit:
    """Return the first values of the POI, going up, at which CLs falls to 1 − cl."""
    check_choice(statistic, UpperStatistic, "a statistic for upper limits")
    check_choice(expected, Expectation, "a kind of expectation")
    quantiles = checked_quantiles(cl, quantiles)

    def limits(model: Model, quantiles: Sequence[float]) -> UpperLimit:
        with model.running():
            fitter = Fitter(model, global_search)
            hypothesis = Hypothesis(fitter, None, statistic)
            fitter.raise_failure()
            (result,) = limit_results(hypothesis, cl, quantiles)
            fitter.raise_failure()
            return result

    if expected == "postfit":
        return limits(model, quantiles)
    result = limits(model, ())
    band = limits(blinded(model), quantiles)
    notes = tuple(dict.fromkeys(result.notes + band.notes))
    return replace(result, expected=band.expected, quantiles=quantiles, notes=notes)
