"""The careful answer with the conventional one beside it, from one set of fits.

The conventional answer is read off the minima nearest the start. The global search goes on from
those, and the careful answer is read off what it leaves.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from histforge.errors import FitError
from histforge.inference.arguments import Expectation, Statistic, check_choice
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.statistics import blinded
from histforge.model import Model

# One member's results, or why it has none.
Outcome = tuple[Any, ...] | str
# Takes a hypothesis, and returns functions that each read one result per member off it.
Readers = Callable[[Hypothesis], Sequence[Callable[[], Sequence[Any]]]]


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a test is done. The fields are arguments of `cls`."""

    statistic: Statistic = "qtilde"
    expected: Expectation = "postfit"
    global_search: bool = True

    def __post_init__(self) -> None:
        check_choice(self.expected, Expectation, "a kind of expectation")


def calculate(model: Model, mu: float | None, method: Method, readers: Readers) -> list[Outcome]:
    """Return each member's results. Those that differ from the conventional ones carry them."""
    careful, conventional = _both_ways(model, mu, method, readers)
    if method.expected == "prefit":
        blind = blinded(model, (mu or 0.0) * (method.statistic == "q0"))
        bands = _both_ways(blind, mu, method, readers)
        careful, conventional = (
            list(map(_with_band, *pair))
            for pair in zip((careful, conventional), bands, strict=True)
        )
    return list(map(_beside, careful, conventional))


def only(outcomes: Sequence[Outcome]) -> Any:
    """Return the results of a model with one member, or raise its failure."""
    (outcome,) = outcomes
    if isinstance(outcome, str):
        raise FitError.of(outcome)
    return outcome


def _both_ways(
    model: Model, mu: float | None, method: Method, readers: Readers
) -> tuple[list[Outcome], list[Outcome]]:
    with model.running():
        hypothesis = Hypothesis(model, mu, method.statistic)
        own = readers(hypothesis)

        def read() -> list[Outcome]:
            results = zip(*(reader() for reader in own), strict=True)
            return [
                why or row for why, row in zip(hypothesis.fitter.failures, results, strict=True)
            ]

        conventional = read()
        if not method.global_search or model.unimodal:
            return conventional, conventional
        hypothesis.search()
        return read(), conventional


def _with_band(outcome: Outcome, blind: Outcome) -> Outcome:
    if isinstance(outcome, str) or isinstance(blind, str):
        return outcome if isinstance(outcome, str) else blind
    return tuple(result.with_band_of(band) for result, band in zip(outcome, blind, strict=True))


def _beside(careful: Outcome, conventional: Outcome) -> Outcome:
    if isinstance(careful, str) or careful is conventional:
        return careful
    if isinstance(conventional, str):
        note = f"There is no conventional result, since with no global search {conventional}."
        return tuple(replace(result, notes=(*result.notes, note)) for result in careful)
    return tuple(result.beside(other) for result, other in zip(careful, conventional, strict=True))
