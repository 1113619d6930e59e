"""Data against the stacked prediction, with a ratio panel."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import gammaincinv, ndtr

from histforge.errors import InputError
from histforge.plot.common import Style, check_result, label, labels, new_figure

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

    from histforge.inference.yields import Yield, YieldTable

Array = NDArray[np.floating[Any]]

MOST_PANELS = 100
_SIGNAL_COLORS = ("#d62728", "#e7549c", "#8b0000")
_COLORS = (
    *("#3f90da", "#ffa90e", "#94a4a2", "#832db6", "#a96b59", "#b9ac70", "#92dadd"),
    *("#2e8b57", "#f7e463", "#c5b0d5", "#1f3f77", "#a1d99b"),
)
_SLANT: Style = {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
_SHIFT = "MC statistics"
_OTHER = "#d9d9d9"
_BAND: Style = {"facecolor": "none", "edgecolor": "0.3", "hatch": "////", "linewidth": 0}


class _Layer(NamedTuple):
    """Samples that share a colour and an entry in the legend."""

    name: str
    color: str
    samples: tuple[str, ...]


class _Panel(NamedTuple):
    """The numbers behind one drawing."""

    data: Array
    total: Array
    errors: Array
    samples: dict[str, Array]


def yields(
    result: YieldTable,
    channel: str | None = None,
    ax: Axes | None = None,
    ratio_ax: Axes | None = None,
    *,
    edges: ArrayLike | None = None,
    log: bool | None = None,
) -> tuple[Axes, Axes]:
    """Draw the bins of one channel, or by default the sum of each channel. Return both panels.

    Args:
        ratio_ax: Where data over prediction goes. By default it is split off below `ax`.
        edges: The edges of the bins; by default they are numbered.
        log: Whether the scale is logarithmic; by default if the yields span a wide range.
    """
    check_result(result, "yields(model)", "YieldTable")
    if channel is None and len(result.channels) == 1:
        (channel,) = result.channels
    panel = _sums(result) if channel is None else _bins(result, channel)
    count = len(panel.data)
    limits = np.arange(count + 1) - 0.5 if edges is None else np.asarray(edges, dtype=float)
    if limits.shape != (count + 1,) or not (np.diff(limits) > 0).all():
        raise InputError.of("these are not the bins' edges", f"Give {count + 1} rising numbers")
    if ax is None:
        size = (min(max(8, 3.5 + 0.22 * count), 40), 7) if channel is None else (8, 5.5)
        ax, ratio_ax = _pair(new_figure(*size))
    elif ratio_ax is None:
        from mpl_toolkits.axes_grid1 import make_axes_locatable

        ratio_ax = make_axes_locatable(ax).append_axes("bottom", "30%", pad=0.08, sharex=ax)
    handles = _draw(panel, _layers(result), ax, ratio_ax, limits, log)
    ax.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    ax.set_title(result.title + ("" if channel is None else f": {label(channel)}"), fontsize=11)
    if channel is None:
        names = labels(list(result.channels), 40)
        upright = count > 12 or max(map(len, names)) > 16
        turn: Style = {"rotation": 90} if upright else _SLANT
        ratio_ax.set_xticks(range(count), names, fontsize=8, **turn)
    elif edges is None:
        ratio_ax.set_xlabel("Bin")
    return ax, ratio_ax


def channels(
    result: YieldTable,
    names: Sequence[str] | None = None,
    figure: Figure | None = None,
    *,
    log: bool | None = None,
) -> Figure:
    """Draw the bins of several channels in a grid with one legend; by default of all channels."""
    check_result(result, "yields(model)", "YieldTable")
    names = list(result.channels if names is None else names)
    panels = [_bins(result, name) for name in names]
    if not 1 <= len(names) <= MOST_PANELS:
        raise InputError.of(f"{len(names)} channels cannot be drawn", f"Name 1 to {MOST_PANELS}")
    columns = len(names) if len(names) <= 3 else 2 if len(names) == 4 else 3 + (len(names) > 9)
    rows, layers = math.ceil(len(names) / columns), _layers(result)
    figure = figure or new_figure(max(3.6 * columns, 6), 3 * rows + 1.2)
    grid = figure.add_gridspec(2 * rows, columns, height_ratios=[3, 1] * rows)
    handles: dict[str, Any] = {}
    for index, (panel, title) in enumerate(zip(panels, labels(names, 36), strict=True)):
        row, column = divmod(index, columns)
        ax = figure.add_subplot(grid[2 * row, column])
        ratio_ax = figure.add_subplot(grid[2 * row + 1, column], sharex=ax)
        drawn = _draw(panel, layers, ax, ratio_ax, np.arange(len(panel.data) + 1) - 0.5, log)
        handles |= {handle.get_label(): handle for handle in drawn}
        ax.set_title(title, fontsize=10)
        for each in (ax, ratio_ax):
            each.tick_params(which="both", labelsize=8)
            each.set_ylabel("" if column else each.get_ylabel(), fontsize=9)
    style = {"ncols": columns + 1, "frameon": False, "fontsize": 9, "title": result.title}
    entries = sorted(handles.values(), key=lambda handle: handle.get_label() == "Uncertainty")
    figure.legend(handles=entries, loc="outside upper center", **style)
    return figure


def _pair(figure: Figure) -> tuple[Axes, Axes]:
    upper, lower = figure.subplots(2, 1, sharex=True, height_ratios=[3, 1])
    return upper, lower


def _bins(result: YieldTable, channel: str) -> _Panel:
    data, total, samples = result[channel]
    return _Panel(data, total.bins, total.errors, _processes(samples))


def _processes(samples: Mapping[str, Yield]) -> dict[str, Array]:
    """Return the yields with a datacard's MC statistics shared out: they are shifts, not events."""
    events: dict[str, Array] = {name: x.bins for name, x in samples.items() if not _is_shift(name)}
    for name in events:
        if own := samples.get(f"{name} ({_SHIFT})"):
            events[name] = events[name] + own.bins
    if _SHIFT not in samples or not events:
        return events
    total = np.sum(list(events.values()), 0)
    factor = 1 + samples[_SHIFT].bins / np.where(total > 0, total, np.inf)
    return {name: bins * factor for name, bins in events.items()}


def _is_shift(sample: str) -> bool:
    return sample == _SHIFT or sample.endswith(f" ({_SHIFT})")


def _sums(result: YieldTable) -> _Panel:
    every = list(result.channels.values())
    processes = [_processes(channel.samples) for channel in every]
    samples = {
        name: np.array([np.sum(each.get(name, 0.0)) for each in processes])
        for name in set().union(*processes)
    }
    columns = np.array([(c.data.sum(), c.total.sum, c.total.sum_error) for c in every]).T
    return _Panel(columns[0], columns[1], columns[2], samples)


def _layers(result: YieldTable) -> list[_Layer]:
    """Return the stack from the bottom up, the same in every channel, with the signal on top."""
    processes = [name for name in result.samples if not _is_shift(name)]
    signals = [name for name in processes if name in result.signals]
    backgrounds = [name for name in processes if name not in signals]
    layers = [_Layer(x, color, (x,)) for x, color in zip(backgrounds, _COLORS, strict=False)]
    if rest := backgrounds[len(_COLORS) :]:
        layers.append(_Layer(rest[0] if len(rest) == 1 else "Other", _OTHER, tuple(rest)))
    if len(signals) > len(_SIGNAL_COLORS):
        return [*layers[::-1], _Layer("Signal", _SIGNAL_COLORS[0], tuple(signals))]
    on_top = zip(signals, _SIGNAL_COLORS, strict=False)
    return layers[::-1] + [_Layer(name, color, (name,)) for name, color in on_top]


def _draw(
    panel: _Panel, layers: list[_Layer], ax: Axes, ratio_ax: Axes, edges: Array, log: bool | None
) -> list[Any]:
    """Draw both panels, and return the legend's entries."""
    data, total, errors, samples = panel
    handles: list[Any] = []
    floor = np.zeros_like(total)
    for name, color, members in layers:
        if np.any(height := sum(samples[x] for x in members if x in samples)):
            # A leading underscore would drop the entry from the legend.
            text = label(name, 32).replace("_", " _", name.startswith("_"))
            style: Style = {"fill": True, "color": color, "linewidth": 0, "label": text}
            handles.insert(0, ax.stairs(floor + height, edges, baseline=floor, **style))
            floor = floor + height
    line = ax.stairs(total, edges, color="black", linewidth=0.8, baseline=None, label="Prediction")
    handles += [] if samples else [line]
    spread = np.nan_to_num(errors, posinf=0)
    band = {"baseline": total - spread, "fill": True, "label": "Uncertainty", **_BAND}
    handles.append(ax.stairs(total + spread, edges, **band))

    centres, bars = (edges[1:] + edges[:-1]) / 2, _poisson_errors(data)
    points: Style = {"fmt": "o", "color": "black", "markersize": 3.5, "linewidth": 1}
    handles.insert(0, ax.errorbar(centres, data, bars, label="Data", **points))
    _scale(ax, total, np.maximum(data + bars[1], total + np.minimum(spread, abs(total))), log)

    divisor = np.where(total > 0, total, np.nan)
    relative = np.nan_to_num(spread / divisor)
    ratio_ax.stairs(1 + relative, edges, baseline=1 - relative, fill=True, **_BAND)
    ratio_ax.axhline(1, color="black", linewidth=0.8)
    ratio_ax.errorbar(centres, data / divisor, bars / divisor, **points)
    _scale_ratio(ratio_ax, centres, data / divisor, np.maximum(bars[1] / divisor, relative))
    ratio_ax.xaxis.get_major_locator().set_params(  # type: ignore[call-arg]
        integer=bool((centres % 1 == 0).all()), min_n_ticks=1
    )
    for each in (ax, ratio_ax):
        each.set_xlim(edges[0], edges[-1])
    ax.tick_params(labelbottom=False)
    return handles


def _poisson_errors(counts: Array) -> Array:
    """Return the distances to the ends of the central 68% (Garwood) intervals."""
    tail = ndtr(-1)
    counts = counts.clip(0)
    low = np.nan_to_num(gammaincinv(counts, tail))
    return np.stack([counts - low, gammaincinv(counts + 1, 1 - tail) - counts]).clip(0)


def _scale(ax: Axes, total: Array, tops: Array, log: bool | None) -> None:
    filled, top = total[total > 0], max(tops.max(), 1e-3)
    least = max(filled.min(initial=top), 1e-2)
    if log or (log is None and top > 100 * least):
        ax.set(yscale="log", ylim=(min(least, top) / 10, 2 * top))
    else:
        ax.set_ylim(min(0, 1.1 * total.min()), 1.1 * top)
    ax.set_ylabel("Events")


def _scale_ratio(ax: Axes, centres: Array, ratio: Array, errors: Array) -> None:
    """Fit the scale to the points, up to a ratio of 3. Arrows stand for those beyond."""
    reach = 1.15 * float(np.nanmax(np.abs(ratio - 1) + errors, initial=1e-3))
    high = 1 + min(reach, 2)
    ax.set(ylim=(max(1 - reach, -0.1), high), ylabel="Data / pred.")
    beyond = centres[ratio > high]
    ax.plot(beyond, np.full(len(beyond), high - 0.2), "^", color="tab:red", markersize=5)
    ax.ticklabel_format(axis="y", useOffset=False)
