"""Curves and contours: CLs, likelihood scans and the goodness of fit."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from histforge.plot import common
from histforge.plot.common import (
    BLUE,
    GREY,
    ONE_SIGMA_BAND,
    TWO_SIGMA_BAND,
    Style,
    axes_or_new,
    check_result,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from histforge.inference.cls_curve import CLsCurve
    from histforge.inference.goodness import GoodnessOfFit
    from histforge.inference.likelihood_scan import LikelihoodScan

_LEVELS = (math.erf(1 / math.sqrt(2)), 0.95)
_STYLES = ("-", "--", ":", "-.")


def cls_curve(
    result: CLsCurve, ax: Axes | None = None, *, components: bool = False, log: bool = False
) -> Axes:
    """Draw CLs against the POI with its expected bands.

    Args:
        components: Also draw CLs+b and CLb.
        log: Use a logarithmic axis for CLs.
    """
    check_result(result, "cls_curve(model)", "CLsCurve")
    ax, mu, band, limit = axes_or_new(ax), result.mu, result.expected.T, result.limit
    ax.plot(mu, result.observed, color="black", label="Observed", zorder=3)
    ax.plot(mu, band[2], "--", color="black", label="Expected", zorder=3)
    ax.fill_between(mu, band[1], band[3], color=ONE_SIGMA_BAND, lw=0, label="±1σ", zorder=2)
    ax.fill_between(mu, band[0], band[4], color=TWO_SIGMA_BAND, lw=0, label="±2σ", zorder=1)
    if components:
        ax.plot(mu, result.clsb, color=BLUE, label=r"$\mathrm{CL_{s+b}}$")
        ax.plot(mu, result.clb, ":", color=BLUE, label=r"$\mathrm{CL_b}$")
    size, name = 1 - limit.cl, common.label(result.poi)
    ax.axhline(size, color="tab:red", linewidth=1, zorder=3)
    if mu[0] <= limit.observed <= mu[-1]:
        ax.plot(limit.observed, size, "o", color="tab:red", zorder=4)
    observed, median = (
        f"{x:.3g}" if math.isfinite(x) else "∞" for x in (limit.observed, limit.expected[2])
    )
    ax.set_title(f"{name} < {observed} at {100 * limit.cl:g}% CL (expected {median})", fontsize=11)
    ax.set(xlabel=name, ylabel=r"$\mathrm{CL_s}$", yscale="log" if log else "linear")
    ax.set_ylim(size / 100 if log else 0, 1.05)
    ax.margins(x=0)
    ax.legend(frameon=False)
    return ax


def likelihood_scan(
    result: LikelihoodScan,
    ax: Axes | None = None,
    *,
    levels: Sequence[float] = _LEVELS,
    label: str | None = None,
    color: str | None = None,
) -> Axes:
    """Draw a profile likelihood, or in 2-D its contours. Calls on the same axes overlay.

    Args:
        levels: The confidence levels to mark.
        label: Names this scan in the legend.
    """
    check_result(result, "likelihood_scan(model)", "LikelihoodScan")
    ax = axes_or_new(ax)
    drawn = sum(line.get_gid() == "scan" for line in ax.lines)
    draw = _profile if len(result.axes) == 1 else _contours
    prefix = f"{common.label(label).lstrip('_')}: " if label else ""
    draw(result, ax, sorted(levels), prefix, color or f"C{drawn}", not drawn)
    ax.set_xlabel(common.label(result.parameters[0]))
    ax.legend(
        loc="upper center" if len(result.axes) == 1 else "best", framealpha=0.9, edgecolor="w"
    )
    return ax


def _profile(
    result: LikelihoodScan, ax: Axes, levels: list[float], prefix: str, color: str, first: bool
) -> None:
    (x,), (best,) = result.axes.values(), result.best.values()
    text = f"{best:.4g}"
    for low, high in result.intervals():
        if low is not None and high is not None and low <= best <= high:
            text += f" +{high - best:.3g} −{best - low:.3g}"
    q = np.where(np.isfinite(result.twice_delta_nll), result.twice_delta_nll, np.nan)
    ax.plot(x, q, color=color, label=prefix + text, gid="scan")
    for level in levels:
        height = result.threshold(level)
        ends = [end for piece in result.intervals(level) for end in piece if end is not None]
        ax.vlines(ends, 0, height, color=color, linewidth=0.8, linestyle=":")
        if first:
            ax.axhline(height, color=GREY, linewidth=0.8, linestyle="--")
            where: Style = {"xycoords": ("axes fraction", "data"), "va": "center", "color": GREY}
            ax.annotate(f"{100 * level:.3g}%", (1.01, height), fontsize=9, **where)
    highest = np.nanmax(q, initial=1.2 * max(map(result.threshold, levels), default=1))
    ax.set_ylim(0, highest if first else None)
    ax.set_ylabel("−2 Δln L")
    ax.margins(x=0)


def _contours(
    result: LikelihoodScan, ax: Axes, levels: list[float], prefix: str, color: str, first: bool
) -> None:
    x, y, q = result.refined()
    for index, level in enumerate(levels):
        style: Style = {"color": color, "linestyle": _STYLES[index % len(_STYLES)]}
        depth = [-1, math.sqrt(result.threshold(level))]
        ax.contourf(x, y, np.sqrt(q.T), depth, colors=[color], alpha=0.15)
        ax.plot([], [], label=f"{prefix}{100 * level:.3g}% CL", **style)
        for line in result.contours(level):
            ax.plot(*line.T, **style)
    ax.plot(*result.best.values(), "P", color=color, label=f"{prefix}best fit", gid="scan")
    ax.set_ylabel(common.label(result.parameters[1]))


def goodness_of_fit(result: GoodnessOfFit, ax: Axes | None = None) -> Axes:
    """Draw the observed statistic against the χ² distribution, and against toys if it has any."""
    check_result(result, "goodness_of_fit(model)", "GoodnessOfFit")
    from scipy.stats import chi2

    ax, degrees = axes_or_new(ax), result.degrees_of_freedom
    toys = np.empty(0) if result.toy_statistics is None else result.toy_statistics
    toys = toys[np.isfinite(toys)]
    end = 1.05 * max(result.statistic, chi2.isf(1e-3, max(degrees, 1)), toys.max(initial=0))
    if len(toys):
        style: Style = {"density": True, "color": BLUE, "alpha": 0.5, "histtype": "stepfilled"}
        ax.hist(toys, bins=50, range=(0, end), label=f"{len(toys)} toys", **style)
    if degrees:
        x = np.linspace(end / 200, end, 400)
        ax.plot(x, chi2.pdf(x, degrees), color="black", label=f"χ², {degrees} degrees of freedom")
    ax.axvline(result.statistic, color="tab:red", label=f"Observed, {result.p_text()}")
    ax.set(xlabel="Saturated statistic", ylabel="Density", xlim=(0, end))
    ax.set_ylim(0, 1.3 * ax.get_ylim()[1])
    ax.legend(loc="upper right", framealpha=0.9, edgecolor="w")
    return ax
