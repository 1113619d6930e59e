"""The careful answer with the conventional one beside it, from one set of fits.

The conventional answer is read off the minima nearest the start. The global search goes on from
those, and the careful answer is read off what it leaves: by sums over the counts, if they are few.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from histforge.errors import FitError, InputError
from histforge.inference.arguments import Calctype, Expectation, Statistic, check_choice
from histforge.inference.counting import Counting
from histforge.inference.few_events import rests_on_few_events
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.statistics import blinded
from histforge.model import Model

DEFAULT_TOYS = 2000
ASK_FOR_TOYS = "Give toys=N, or --calctype toybased"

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
    calctype: Calctype = "auto"

    def __post_init__(self) -> None:
        check_choice(self.expected, Expectation, "a kind of expectation")
        check_choice(self.calctype, Calctype, "a kind of calculation")

    @property
    def conventional(self) -> Method:
        """The same test from the nearest minima and the asymptotic formulae."""
        return replace(self, global_search=False, calctype="asymptotics")


def chosen_method(
    statistic: str,
    expected: Expectation,
    global_search: bool,
    calctype: Calctype,
    conventional: bool,
    toys: int | None,
) -> tuple[Method, int | None]:
    """Return the method that a call's arguments ask for, and its number of toys if it has any.

    With toys, the method is the one that guides them.
    """
    kind: Statistic = "q" if statistic == "q" else "qtilde"
    method = Method(
        statistic=kind, expected=expected, global_search=global_search, calctype=calctype
    )
    if calctype == "toybased" and toys is None:
        toys = DEFAULT_TOYS
    if toys is None and statistic in ("lep", "tevatron"):
        raise InputError.of(f"the statistic {statistic!r} needs toys", ASK_FOR_TOYS)
    if toys is not None and (conventional or calctype == "asymptotics"):
        raise InputError.of("the asymptotic formulae use no toys", "Ask for one or the other")
    if toys is not None:
        return replace(method, calctype="auto"), toys
    return method.conventional if conventional else method, None


def calculate(model: Model, mu: float | None, method: Method, readers: Readers) -> list[Outcome]:
    """Return each member's results. Those that differ from the conventional ones carry them."""
    careful, conventional, few = _both_ways(model, mu, method, readers)
    if method.expected == "prefit":
        blind = blinded(model, (mu or 0.0) * (method.statistic == "q0"))
        bands = _both_ways(blind, mu, method, readers, few)[:2]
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
    model: Model, mu: float | None, method: Method, readers: Readers, counted: Tensor | None = None
) -> tuple[list[Outcome], list[Outcome], Tensor | None]:
    """Also return the members whose counts were summed. Those in `counted` are in any case."""
    with model.running():
        hypothesis = Hypothesis(model, mu, method.statistic)
        own = readers(hypothesis)

        def read() -> list[Outcome]:
            results = zip(*(reader() for reader in own), strict=True)
            return [
                why or row for why, row in zip(hypothesis.fitter.failures, results, strict=True)
            ]

        conventional = read()
        searches = method.global_search and not model.unimodal
        few = rests_on_few_events(hypothesis) if method.calctype == "auto" else None
        if counted is not None:
            few = counted if few is None else few | counted
        if not searches and few is None:
            return conventional, conventional, None
        hypothesis.start_over(searches)
        if few is not None:
            hypothesis.counting = Counting(hypothesis, few)
            hypothesis.profile.changed(few.repeat(2).nonzero()[:, 0])  # Their limits start again.
        return read(), conventional, few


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
