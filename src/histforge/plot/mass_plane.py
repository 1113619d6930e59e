"""The exclusion plot of a scan."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from histforge.errors import InputError
from histforge.plot.common import GREY, ONE_SIGMA_BAND, TWO_SIGMA_BAND, axes_or_new, label
from histforge.scanning.contours import Axis, Plane
from histforge.scanning.results import load_scan

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_OBSERVED = "#a50f15"
_LEGEND_ROOM = 0.24


def exclusion(
    scan: Any,
    x: Axis = 0,
    y: Axis = 1,
    *,
    where: Mapping[Any, Any] | None = None,
    cl: float = 0.95,
    colour: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw the observed and expected exclusion contours, the band and the points.

    Args:
        scan: A scan or its JSON file.
        x: A label, a position among the points' values, or a function of them; `y` likewise.
        where: For grids with more than two values, the others by label or position.
        colour: Whether to show the observed limit as a colour, on the cross section if known.
            The band is then a pair of lines.
    """
    plane = Plane(load_scan(scan), x, y, where)
    margins = plane.margins(cl)
    limits = _limits(plane) if colour else None
    ax = axes_or_new(ax)

    def line(curve: str, text: str | None, colour: str, style: str, width: float) -> None:
        if margins[curve].min() < 0 < margins[curve].max():
            look: dict[str, Any] = {"colors": colour, "linestyles": style, "linewidths": width}
            ax.contour(*plane.mesh, margins[curve], [0], **look)
        ax.plot([], [], color=colour, linestyle=style, linewidth=width, label=text)

    line("observed", "Observed", _OBSERVED, "solid", 2)
    line("expected", "Expected", "black", "dashed", 1.4)
    if limits:
        _draw_limits(ax, plane, *limits)
        line("minus1", "Expected ±1σ", "black", "dotted", 1)
        line("plus1", None, "black", "dotted", 1)
    else:
        for sigma, shade in ((1, ONE_SIGMA_BAND), (2, TWO_SIGMA_BAND)):
            inside = np.ma.minimum(margins[f"minus{sigma}"], -margins[f"plus{sigma}"])
            ax.contourf(*plane.mesh, inside, [0, 1e3], colors=shade, zorder=1 / (1 + sigma))
            ax.fill([], [], color=shade, label=f"Expected ±{sigma}σ")
    _draw_points(ax, plane, cl)
    ax.set(xlabel=label(plane.names[0]), ylabel=label(plane.names[1]))
    ax.use_sticky_edges = False
    ax.margins(0.03)
    ax.autoscale_view()
    low, high = ax.get_ylim()
    ax.set_ylim(low, high + _LEGEND_ROOM * (high - low))
    ax.legend(title=f"{100 * cl:g}% CL", fontsize=8, loc="upper center", ncols=3, frameon=False)
    return ax


def _draw_points(ax: Axes, plane: Plane, cl: float) -> None:
    excluded = np.array([bool(row.cls and row.cls.observed < 1 - cl) for row in plane.rows])
    look: Any
    for points, text, look in (
        (plane.points[excluded], "Excluded point", {"marker": "o", "color": _OBSERVED}),
        (plane.points[~excluded], "Allowed point", {"marker": "o", "color": GREY, "mfc": "none"}),
        (plane.failed, "FAILED point", {"marker": "x", "color": "black"}),
    ):
        if len(points):
            ax.plot(*points.T, linestyle="", markersize=3, label=text, **look)


def _limits(plane: Plane) -> tuple[list[float], str]:
    """Return the observed limit of each point, which is infinite if it has none, and its name."""
    limited = [row for row in plane.rows if row.limit and np.isfinite(row.limit.observed)]
    if not limited:
        remedy = "Scan with --limits or limits=True"
        raise InputError.of("this scan has no limits to colour by", remedy)
    if all(row.cross_section_limits for row in limited):
        return [(row.cross_section_limits or [np.inf])[0] for row in plane.rows], "cross section"
    poi = next(row.limit.poi for row in limited if row.limit)
    return [row.limit.observed if row.limit else np.inf for row in plane.rows], poi


def _draw_limits(ax: Axes, plane: Plane, limits: list[float], name: str) -> None:
    surface = 10 ** plane.surface(np.log10(limits))
    # Cells beside a point with no limit are blank, which may be all of them.
    finite = [limit for limit in limits if np.isfinite(limit)]
    scale: dict[str, Any] = {"norm": "log", "vmin": min(finite), "vmax": max(finite)}
    mesh = ax.pcolormesh(*plane.mesh, surface, cmap="YlGnBu", alpha=0.6, rasterized=True, **scale)
    mesh.set_zorder(0)
    ax.figure.colorbar(mesh, ax=ax, label=f"Observed limit on {label(name)}")
