"""The derivatives of upper limits by the signal's yields, by implicit differentiation.

A limit solves F(μ, s) = constant, so dμ/ds = −(∂F/∂s) / (∂F/∂μ). F is ln CLs, a function of
profiled minima, and by the envelope theorem their derivatives are the likelihood's own there.
Sums over counts have no such form, so their limits are differenced.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.inference.arguments import checked_quantiles
from histforge.inference.asymptotics import log_tails
from histforge.inference.counting import Counting
from histforge.inference.few_events import rests_on_few_events
from histforge.inference.fitter import twice_difference
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.limits import NO_LIMIT, LimitSearch
from histforge.model import BinnedModel
from histforge.result import Result, Table, plain

# The share of a yield by which it is moved for a difference.
_STEP = 0.02


@dataclass(frozen=True, kw_only=True, repr=False)
class LimitGradient(Result):
    """Upper limits on μ with their derivatives by the yield of every bin, by channel."""

    poi: str
    cl: float
    quantile: float
    observed: float
    expected: float
    observed_gradient: dict[str, tuple[float, ...]]
    expected_gradient: dict[str, tuple[float, ...]]

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "poi": self.poi,
                "cl": self.cl,
                "quantile": self.quantile,
                "limit_obs": self.observed,
                "limit_exp": self.expected,
                "gradient_obs": self.observed_gradient,
                "gradient_exp": self.expected_gradient,
            }
        )

    def table(self) -> Table:
        rows: list[Sequence[object]] = [("limit", self.observed, self.expected)]
        for channel, observed in self.observed_gradient.items():
            pairs = enumerate(zip(observed, self.expected_gradient[channel], strict=True))
            rows += [(f"∂/∂ {channel}[{index}]", *pair) for index, pair in pairs]
        title = f"Limits on {self.poi} at {100 * self.cl:g}% CL, and their change per event"
        return Table(title, ("", "observed", "expected"), rows)

    def __repr__(self) -> str:
        limits = f"{self.poi} < {self.observed:.4g}, expected {self.expected:.4g}"
        return f"<LimitGradient {limits}, in {sum(map(len, self.observed_gradient.values()))} bins>"


def limit_gradient(
    model: BinnedModel,
    columns: Mapping[str, list[int]],
    cl: float,
    quantile: float,
    global_search: bool,
) -> LimitGradient:
    """Return limits with their derivatives by fixed parameters that have no effect at μ = 0."""
    quantiles, every = checked_quantiles(cl, [quantile]), [*chain(*columns.values())]
    with model.running():
        hypothesis = Hypothesis(model, None)
        if rests_on_few_events(hypothesis) is None:
            limits, slopes = _implicit(hypothesis, cl, quantiles, global_search)
        else:
            limits, slopes = _by_differences(model, every, cl, quantiles, global_search)
    gradients = [
        {channel: tuple(slope[column] for column in row) for channel, row in columns.items()}
        for slope in slopes.tolist()
    ]
    if not all(math.isfinite(x) for each in gradients for row in each.values() for x in row):
        raise FitError("This limit has no gradient: CLs is level or jumps there.")
    return LimitGradient(
        poi=model.poi or "",
        cl=cl,
        quantile=quantile,
        observed=float(limits[0]),
        expected=float(limits[1]),
        observed_gradient=gradients[0],
        expected_gradient=gradients[1],
    )


def _limits(search: LimitSearch) -> Tensor:
    """Return each member's observed and expected limit, or raise why one has none."""
    results = search.results()
    for failure in filter(None, search.fitter.failures):
        raise FitError.of(failure)
    limits = search.fitter.model.tensor([[each.observed, *each.expected] for each in results])
    if limits.isinf().any():
        raise FitError(f"This limit has no gradient. {NO_LIMIT}")
    return limits


def _implicit(
    hypothesis: Hypothesis, cl: float, quantiles: Sequence[float], global_search: bool
) -> tuple[Tensor, Tensor]:
    """Return the formulae's two limits, and their derivatives by every parameter."""
    fitter, column = hypothesis.fitter, hypothesis.column
    hypothesis.start_over(global_search)
    search = LimitSearch(hypothesis, cl, quantiles)
    (limits,) = _limits(search)
    # The fits are to Asimov data at the two limits, and to the data at the observed one.
    fits = search.fits.fixing(column, limits[[0, 1, 0]])
    minimum = fitter.run(fits, search=False)
    fitter.require(fits, minimum, "the fit at the limit")
    fitter.raise_failure()
    lowest = torch.cat([hypothesis.free.value, hypothesis.asimov.value])
    q, q_asimov = twice_difference(minimum.value[[2, 0]], lowest).tolist()
    by_q, by_q_asimov = _slopes_of_log_cls(q, q_asimov)
    on_asimov, expected, on_data = minimum.gradient
    free = hypothesis.free.gradient[0].clone()
    free[column] = 0  # The best fit does not move with the tested μ.
    both = torch.stack([by_q * (on_data - free) + by_q_asimov * on_asimov, expected])
    return limits, -both / both[:, column, None]


def _by_differences(
    model: BinnedModel,
    columns: list[int],
    cl: float,
    quantiles: Sequence[float],
    global_search: bool,
) -> tuple[Tensor, Tensor]:
    """Return the same from sums over counts, by one batch with each yield moved down and up."""
    yields, count = model.init[0, columns], len(columns)
    step = _STEP * yields.abs().maximum(yields.abs().max() / 10)
    down, up = (yields - step).where(yields.abs() > step, yields), yields + step
    rows = torch.arange(2 * count + 1, device=model.device)
    moved = model.copies(torch.zeros_like(rows))
    moved.init[rows[1:], columns * 2] = torch.cat([down, up])
    hypothesis = Hypothesis(moved, None)
    hypothesis.start_over(global_search)
    hypothesis.counting = Counting(hypothesis, rows >= 0)
    own, lower, higher = _limits(LimitSearch(hypothesis, cl, quantiles)).split([1, count, count])
    slopes = torch.zeros_like(model.init).repeat(2, 1)
    slopes[:, columns] = (higher - lower).T / (up - down)
    return own[0], slopes


def _slopes_of_log_cls(q: float, q_asimov: float) -> list[float]:
    with torch.inference_mode(False), torch.enable_grad():
        both = torch.tensor([q, q_asimov], dtype=torch.float64, device="cpu", requires_grad=True)
        log_cls, _ = log_tails(both[0], both[1], "qtilde")
        return torch.autograd.grad(log_cls, both)[0].tolist()
