"""The derivatives of upper limits by the signal's yields, by implicit differentiation.

A limit solves F(μ, s) = constant, so dμ/ds = −(∂F/∂s) / (∂F/∂μ). F is ln CLs, a function of
profiled minima, and by the envelope theorem their derivatives are the likelihood's own there.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from histforge.errors import FitError
from histforge.inference.arguments import checked_quantiles
from histforge.inference.asymptotics import log_tails
from histforge.inference.fitter import twice_difference
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.limits import NO_LIMIT, LimitSearch
from histforge.model import Model
from histforge.result import Result, Table, plain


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
    model: Model, columns: Mapping[str, list[int]], cl: float, quantile: float, global_search: bool
) -> LimitGradient:
    """Return limits with their derivatives by fixed parameters that have no effect at μ = 0."""
    quantiles = checked_quantiles(cl, [quantile])
    with model.running():
        hypothesis = Hypothesis(model, None)
        fitter = hypothesis.fitter
        hypothesis.start_over(global_search)
        search = LimitSearch(hypothesis, cl, quantiles)
        (result,) = search.results()
        fitter.raise_failure()
        limits = model.tensor([result.observed, *result.expected])
        if limits.isinf().any():
            raise FitError(f"This limit has no gradient. {NO_LIMIT}")
        # The fits are to Asimov data at the two limits, and to the data at the observed one.
        fits = search.fits.fixing(hypothesis.column, limits[[0, 1, 0]])
        minimum = fitter.run(fits, search=False)
        fitter.require(fits, minimum, "the fit at the limit")
        fitter.raise_failure()
        lowest = torch.cat([hypothesis.free.value, hypothesis.asimov.value])
        q, q_asimov = twice_difference(minimum.value[[2, 0]], lowest).tolist()
        by_q, by_q_asimov = _slopes_of_log_cls(q, q_asimov)
        on_asimov, expected, on_data = minimum.gradient
        free = hypothesis.free.gradient[0].clone()
        free[hypothesis.column] = 0  # The best fit does not move with the tested μ.
        observed = by_q * (on_data - free) + by_q_asimov * on_asimov
        slopes = [(-each / each[hypothesis.column]).tolist() for each in (observed, expected)]
    gradients = [
        {channel: tuple(slope[column] for column in row) for channel, row in columns.items()}
        for slope in slopes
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


def _slopes_of_log_cls(q: float, q_asimov: float) -> list[float]:
    with torch.inference_mode(False), torch.enable_grad():
        both = torch.tensor([q, q_asimov], dtype=torch.float64, device="cpu", requires_grad=True)
        log_cls, _ = log_tails(both[0], both[1], "qtilde")
        return torch.autograd.grad(log_cls, both)[0].tolist()
