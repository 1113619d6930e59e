"""The results of a point that has no events in any bin, which the data cannot exclude."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from histforge.inference.arguments import SIGMAS
from histforge.inference.results import CLs, Discovery, UpperLimit

_NOTE = "This point has no signal in any bin, so CLs is 1 and there is no limit."


def without_signal(
    poi: str, mu: float, levels: tuple[float, Sequence[float]] | None
) -> tuple[Any, ...]:
    """Return CLs, p0 and, if their level and quantiles are given, the limits."""
    common: dict[str, Any] = {"poi": poi, "notes": (_NOTE,)}
    cls = CLs(
        mu=mu,
        log_observed=0.0,
        log_expected=(0.0,) * len(SIGMAS),
        clsb=1.0,
        clb=1.0,
        q=0.0,
        q_asimov=0.0,
        best=0.0,
        half_deviance={},
        **common,
    )
    half = math.log(0.5)
    excess = Discovery(
        mu=mu, z=0.0, log_p0=half, expected_z=0.0, log_expected_p0=half, best=0.0, **common
    )
    if levels is None:
        return cls, excess
    cl, quantiles = levels[0], tuple(levels[1])
    band = (math.inf,) * len(quantiles)
    limit = UpperLimit(cl=cl, observed=math.inf, expected=band, quantiles=quantiles, **common)
    return cls, excess, limit
