"""Charts with a row for each parameter: pulls, ranking, breakdown and correlations."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from histforge.plot.common import (
    BLUE,
    ONE_SIGMA_BAND,
    ORANGE,
    TWO_SIGMA_BAND,
    Style,
    axes_or_new,
    check_most,
    check_result,
    label,
    labels,
    legend_above,
    name_rows,
    new_figure,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from histforge.inference.breakdown import Breakdown
    from histforge.inference.correlations import Correlations
    from histforge.inference.pulls import Pull, Pulls
    from histforge.inference.ranking import Ranking

_PULL = r"$(\hat\theta - \theta_0)\,/\,\Delta\theta$"
_ROWS_PER_COLUMN = 50
_COLUMNS = 3


def pulls(result: Pulls, ax: Axes | None = None, *, most: int = 600) -> Axes:
    """Draw the pull and constraint of each constrained parameter, by name.

    Without `ax`, a long list is set in columns, and the first axes are returned.

    Args:
        most: Keep only this many, the most pulled.
    """
    check_result(result, "pulls(model)", "Pulls")
    check_most(most)
    names = sorted(result.largest()[:most], key=_natural)
    columns = 1 if ax else min(_COLUMNS, max(1, math.ceil(len(names) / _ROWS_PER_COLUMN)))
    rows = max(1, math.ceil(len(names) / columns))
    axes = [ax] if ax else new_figure(1 + 4.6 * columns, 1.1 + 0.17 * rows).subplots(1, columns)
    reach = _reach([result[name] for name in names])
    for column, own in enumerate(axes := np.atleast_1d(axes)):
        part = names[column * rows : (column + 1) * rows]
        name_rows(own, part, rows, size=8)
        own.axvspan(-2, 2, color=TWO_SIGMA_BAND, linewidth=0, alpha=0.6)
        own.axvspan(-1, 1, color=ONE_SIGMA_BAND, linewidth=0)
        own.axvline(0, color="black", linewidth=0.6, linestyle=":")
        _draw_pulls(own, [result[name] for name in part], size=3)
        own.set(xlabel=_PULL, xlim=(-reach, reach))
        own.tick_params(axis="x", top=rows > 30, labeltop=rows > 30)
    if (count := len(result.largest())) > most or not count:
        axes[0].set_title(f"{len(names)} of {count} constrained parameters", fontsize=10)
    return axes[0]


def ranking(result: Ranking, ax: Axes | None = None, *, most: int = 20) -> Axes:
    """Draw the largest impacts as bars on the upper scale, and their pulls on the lower one.

    A parameter with no constraint has its fitted value written in its row.
    """
    check_result(result, "ranking(model)", "Ranking")
    check_most(most)
    impacts = result.impacts[:most]
    ax, rows = axes_or_new(ax, 8.5, 1.9 + 0.27 * len(impacts)), range(len(impacts))
    name_rows(ax, [each.name for each in impacts])
    # The twin is drawn last, so it takes the points, and the two scales change sides.
    points = ax.twiny()
    points.xaxis.set(ticks_position="bottom", label_position="bottom")
    ax.xaxis.set(ticks_position="top", label_position="top")
    handles: list[Any] = []
    extent = 0.0
    for stage, prefix in (("postfit", "Post-fit"), ("prefit", "Pre-fit")):
        shifts = np.array([getattr(each, stage) or (math.nan,) * 2 for each in impacts])
        if np.isnan(shifts).all():
            continue
        extent = max(extent, np.nanmax(np.abs(shifts)))
        for side, sign, color in ((1, "+", BLUE), (0, "−", ORANGE)):
            style: Style = {"color": color, "alpha": 0.75}
            style = style if stage == "postfit" else {"fill": False, "edgecolor": color}
            handles.append(ax.barh(rows, shifts[:, side], 0.7, label=f"{prefix} {sign}1σ", **style))
    handles.append(_draw_pulls(points, [each.fit for each in impacts], size=4))
    for row, (_, fit, *_) in enumerate(impacts):
        if fit.pull is None:
            place: Style = {"xycoords": ("axes fraction", "data"), "va": "center", "fontsize": 8}
            points.annotate(f"{fit.value:.3g} ± {fit.uncertainty:.2g}", (1.01, row), **place)
    for x in (-1, 0, 1):
        points.axvline(x, color="black", linewidth=0.6, linestyle="--" if x else "-")
    reach, extent = _reach([each.fit for each in impacts]), 1.1 * extent or 1.0
    points.set(xlabel=_PULL, xlim=(-reach, reach))
    ax.set_xlabel(f"Shift of {label(result.poi)}", loc="center")
    ax.set_xlim(-extent, extent)
    ax.xaxis.set_major_formatter("{x:.4g}")
    above = (ax.xaxis.label, ax.get_xticklabels()[0])
    legend_above(ax, handles, 3, lift=sum(4 + 1.3 * float(x.get_fontsize()) for x in above))
    return ax


def breakdown(result: Breakdown, ax: Axes | None = None) -> Axes:
    """Draw each part of the uncertainty as a bar from its lower to its upper size."""
    check_result(result, "breakdown(model)", "Breakdown")
    names, errors = zip(*result.parts(), strict=True)
    ax = axes_or_new(ax, 7.5, 1.2 + 0.32 * len(names))
    down, up = np.nan_to_num(np.array(errors, dtype=float)).T
    colors = [BLUE] * len(result.groups) + [ORANGE, ORANGE, "0.3"]
    name_rows(ax, names)
    ax.barh(range(len(names)), up + down, 0.6, left=-down, color=colors)
    for row, sizes in enumerate(errors):
        text = "−{} +{}".format(*("?" if size is None else f"{size:.3g}" for size in sizes))
        ax.annotate(text, (1.01, row), xycoords=("axes fraction", "data"), va="center", fontsize=9)
    ax.axvline(0, color="black", linewidth=0.6)
    extent = 1.1 * max(*down, *up) or 1.0
    ax.set_xlim(-extent, extent)
    ax.set_xlabel(f"Uncertainty of {label(result.poi)} = {result.best:.4g}")
    return ax


def correlations(result: Correlations, ax: Axes | None = None, *, most: int = 25) -> Axes:
    """Draw the correlation matrix in per cent.

    Args:
        most: Keep only this many parameters, those with the strongest correlations.
    """
    check_result(result, "correlations(model)", "Correlations")
    check_most(most)
    shown = result.reduced(most)
    count, names = len(shown.names), labels(shown.names, 36)
    cell = min(0.3, 30 / max(count, 1))
    ax = axes_or_new(ax, 4 + cell * count, 2.3 + cell * count)
    percent = 100 * shown.matrix if count else np.full((1, 1), np.nan)
    image = ax.imshow(percent, "RdBu_r", vmin=-100, vmax=100, aspect="auto", interpolation="none")
    size = min(8, 60 * cell)
    ax.set_xticks(range(count), names, rotation=45, ha="right", rotation_mode="anchor", size=size)
    ax.set_yticks(range(count), names, size=size)
    for row, column in np.argwhere(np.abs(percent) >= 5) if count <= 40 else ():
        value = percent[row, column]
        style: Style = {
            "ha": "center",
            "va": "center",
            "color": "white" if abs(value) > 60 else "black",
        }
        ax.text(column, row, f"{value:.0f}".replace("-", "−"), fontsize=7, **style)
    ax.figure.colorbar(image, ax=ax, pad=0.02, aspect=30, label="Correlation (%)")
    if count < len(result.names):
        ax.set_title(f"The {count} most correlated of {len(result.names)} parameters", fontsize=10)
    return ax


def _draw_pulls(ax: Axes, fits: Sequence[Pull], size: float) -> Any:
    values = np.array([(fit.pull, fit.constraint) for fit in fits], dtype=float).reshape(-1, 2)
    values[np.isinf(values)] = np.nan
    style: Style = {"fmt": "o", "color": "black", "markersize": size, "linewidth": 1}
    return ax.errorbar(values[:, 0], range(len(fits)), xerr=values[:, 1], label="Pull", **style)


def _reach(fits: Sequence[Pull]) -> float:
    """Return a half-width that holds every pull."""
    return max([2.4, *(abs(fit.pull) + 1.1 for fit in fits if fit.pull is not None)])


def _natural(name: str) -> list[Any]:
    """Order names with their numbers by value."""
    return [int(x) if i % 2 else x.lower() for i, x in enumerate(re.split(r"(\d{1,18})", name))]
