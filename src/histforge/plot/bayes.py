"""The marginal posterior of one parameter."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from histforge.errors import InputError
from histforge.plot.common import BLUE, ORANGE, axes_or_new, check_result, label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from histforge.inference.bayes import Posterior

_BINS = 50


def posterior(result: Posterior, ax: Axes | None = None, *, parameter: str | None = None) -> Axes:
    """Draw the posterior density of the POI, with its shortest interval and its upper limit.

    Args:
        parameter: A nuisance parameter to draw instead, with its central interval.
    """
    check_result(result, "posterior(model)", "Posterior")
    name = parameter or result.poi
    draws, level = result[name].ravel(), f"{100 * result.cl:g}%"
    if name not in result.rhat:
        raise InputError.of(f"{name!r} is fixed, so it has no posterior", "Choose a free parameter")
    tail = (1 - result.cl) / 2
    if name == result.poi:
        kind, (low, high) = "shortest", result.shortest
    else:
        kind, (low, high) = "central", np.quantile(draws, [tail, 1 - tail]).tolist()
    # A heavy tail must not squeeze the bulk into a few bins.
    first, last = np.quantile(draws, [tail / 25, 1 - tail / 25])
    edges = np.linspace(min(first, low), max(last, high), _BINS + 1)
    density = np.histogram(draws, edges)[0] / (len(draws) * np.diff(edges))
    ax = axes_or_new(ax)
    ax.stairs(density, edges, color=BLUE, linewidth=1.5, label="Posterior")
    inside = f"{level} {kind} interval: {low:.3g} to {high:.3g}"
    ax.stairs(density, edges.clip(low, high), fill=True, color=BLUE, alpha=0.25, label=inside)
    if name == result.poi:
        limit = f"{level} upper limit: {result.upper_limit:.3g} ± {result.upper_limit_error:.1g}"
        ax.axvline(result.upper_limit, color=ORANGE, label=limit)
    ax.set_title(f"Prior on {label(result.poi)}: {label(result.prior)}", fontsize=11)
    ax.set(xlabel=label(name), ylabel="Probability density", xlim=(edges[0], edges[-1]))
    ax.set_ylim(0, 1.35 * density.max())
    ax.legend(loc="upper right", framealpha=1.0, edgecolor="none")
    return ax
