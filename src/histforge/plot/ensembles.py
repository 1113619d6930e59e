"""What toys give: distributions of a statistic, confidence belts and injection tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from histforge.errors import InputError, suggest
from histforge.plot import common
from histforge.plot.common import BLUE, GREY, ONE_SIGMA_BAND, ORANGE, axes_or_new, check_result

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from histforge.inference.feldman_cousins import FeldmanCousins
    from histforge.inference.injection import Injection
    from histforge.inference.look_elsewhere import LookElsewhere
    from histforge.inference.toys.p_values import ToyCLs, ToyDiscovery
    from histforge.inference.toys.tails import Distribution

_SYMBOLS = {
    "qtilde": r"$\tilde{q}_\mu$",
    "q": r"$q_\mu$",
    "q0": "$q_0$",
    "lep": r"$-2\ln Q_\mathrm{LEP}$",
    "tevatron": r"$-2\ln Q_\mathrm{Tevatron}$",
}


def distributions(
    result: ToyCLs | ToyDiscovery | LookElsewhere, ax: Axes | None = None, *, bins: int = 50
) -> Axes:
    """Draw the test statistic in each ensemble of toys, with the observed value and its tails."""
    from histforge.inference.look_elsewhere import LookElsewhere
    from histforge.inference.toys.p_values import ToyCLs, ToyDiscovery
    from histforge.inference.toys.tails import Probability

    if isinstance(result, LookElsewhere):
        parts, observed = [("Background", result.maxima, BLUE)], result.q0[result.name]
        symbol, title, value = "Largest $q_0$", "Global p", result.global_p
    elif isinstance(result, ToyCLs | ToyDiscovery):
        (signal, background, observed), symbol = result.distributions, _SYMBOLS[result.statistic]
        if isinstance(result, ToyCLs):
            title, value = r"$\mathrm{CL_s}$", result.observed
        else:
            title, value, signal, background = "$p_0$", result.p0, background, signal
        name = f"{common.label(result.poi).lstrip('_')} = {result.mu:g}"
        parts = [("Background", background, BLUE), (name, signal, ORANGE)]
    else:
        raise InputError.of("this result has no distribution of toys", "Compute it with toys=N")
    if bins < 1:
        raise InputError.of(f"{bins} bins cannot be drawn", "Give 1 or more")
    ax = axes_or_new(ax)
    _histograms(ax, parts, observed, bins)
    relation = "" if result.is_bound else "= "
    found = Probability(value, result.error, result.is_bound)
    ax.set_title(f"{title} {relation}{found}", fontsize=11)
    ax.set(xlabel=symbol, ylabel="Share of toys", yscale="log")
    ax.legend(frameon=False)
    return ax


def _histograms(
    ax: Axes, parts: Sequence[tuple[str, Distribution, str]], observed: float, bins: int
) -> None:
    shown = np.concatenate([[observed], *(toys.values for _, toys, _ in parts)])
    shown = shown[np.isfinite(shown)]
    low, high = (shown.min(), shown.max()) if len(shown) else (0.0, 0.0)
    edges = np.linspace(low, high + (0.02 * (high - low) or 1.0), bins + 1)
    for name, toys, color in parts:
        values = toys.values.clip(edges[0], edges[-1])
        whole, tail = (
            np.histogram(part, edges)[0] / len(values)
            for part in (values, values[len(values) - toys.hits(observed) :])
        )
        ax.stairs(whole, edges, color=color, linewidth=1.5, label=name)
        ax.stairs(tail, edges, color=color, fill=True, alpha=0.25)
    ax.axvline(min(max(observed, edges[0]), edges[-1]), color="black", label="Observed")


def belt(result: FeldmanCousins, ax: Axes | None = None) -> Axes:
    """Draw the observed statistic against its critical values, or in 2-D the confidence region."""
    check_result(result, "feldman_cousins(model)", "FeldmanCousins")
    ax, names = axes_or_new(ax), [common.label(name) for name in result.axes]
    level = f"{100 * result.cl:.4g}% CL"
    if len(names) == 2:
        x, y = np.meshgrid(*result.axes.values(), indexing="ij")
        kept = result.accepted
        ax.plot(x[kept], y[kept], "o", color=BLUE, markersize=3, label="Accepted")
        ax.plot(x[~kept], y[~kept], ".", color="0.75", markersize=3, label="Rejected")
        for index, line in enumerate(result.contours()):
            ax.plot(*line.T, color=BLUE, label=None if index else level)
        ax.plot(*result.best.values(), "*", color="black", label="Best fit", clip_on=False)
        ax.set(xlabel=names[0], ylabel=names[1])
    else:
        (x,) = result.axes.values()
        observed = np.where(np.isfinite(result.statistic), result.statistic, np.nan)
        ax.plot(x, observed, color="black", label="Observed")
        ax.plot(x, result.critical, ".-", color=BLUE, linewidth=1, label="Critical value")
        low, high = result.interval
        if result.accepted.any():
            low, high = x[0] if low is None else low, x[-1] if high is None else high
            ax.axvspan(low, high, color=ONE_SIGMA_BAND, alpha=0.5, linewidth=0, label=level)
        ends = ", ".join("none" if end is None else f"{end:.3g}" for end in result.interval)
        ax.set(xlabel=f"{names[0]}, accepted in [{ends}]", ylabel=r"$-2\ln\lambda$")
        ax.set_ylim(0, 2 * np.nan_to_num(result.critical, posinf=0).max(initial=1))
        ax.margins(x=0)
    common.legend_above(ax, ax.get_legend_handles_labels()[0], 4)
    return ax


def injection(
    result: Injection,
    ax: Axes | None = None,
    *,
    show: Literal["bias", "pulls", "coverage"] = "bias",
) -> Axes:
    """Draw the bias or the coverage against the injected signal, or the toys' pulls."""
    check_result(result, "injection_test(model)", "Injection")
    if show not in (kinds := ("bias", "pulls", "coverage")):
        raise InputError.of(f"{show!r} cannot be drawn", suggest(str(show), kinds))
    ax, poi = axes_or_new(ax), common.label(result.poi)
    if show == "pulls":
        edges = np.linspace(-4, 4, 41)
        for point, pulls in zip(result.points, result.pulls, strict=True):
            density = np.histogram(pulls[~np.isnan(pulls)].clip(-4, 4), edges, density=True)[0]
            ax.stairs(density, edges, label=f"{poi.lstrip('_')} = {point.mu:g}")
        x = np.linspace(-4, 4, 161)
        ax.plot(x, np.exp(-x * x / 2) / math.sqrt(2 * math.pi), ":", color=GREY, label="Ideal")
        ax.set(xlabel=r"Signed $\sqrt{-2\ln\lambda}$", ylabel="Density")
        ax.legend(frameon=False)
        return ax
    points = sorted(result.points)
    mu = [point.mu for point in points]
    value, error = (np.array([getattr(p, key) for p in points]) for key in (show, f"{show}_error"))
    ideal = 0.0 if show == "bias" else result.cl
    ax.axhline(ideal, color=GREY, linestyle=":", label="Ideal")
    if show == "bias":
        spread = [point.spread for point in points]
        ax.errorbar(mu, value, spread, fmt="none", color=ONE_SIGMA_BAND, lw=8, label="Spread")
    ax.errorbar(mu, value, error, fmt="o", color="black", ms=4, capsize=3, label="Mean of toys")
    ylabel = f"Fitted − injected {poi}" if show == "bias" else "Coverage of the profile interval"
    ax.set(xlabel=f"Injected {poi}", ylabel=ylabel)
    common.legend_above(ax, ax.get_legend_handles_labels()[0], 3)
    return ax
