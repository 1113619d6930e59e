"""What the drawings share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import histforge as hf
from histforge.errors import InputError
from histforge.extras import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Style = dict[str, Any]

# The colours of the expected bands are those that the field is used to.
ONE_SIGMA_BAND, TWO_SIGMA_BAND = "#7fc97f", "#fdd96b"
BLUE, ORANGE, GREY = "#3f78c5", "#f0932b", "#707070"
LONGEST_LABEL = 48


def new_figure(width: float = 6.4, height: float = 4.8) -> Figure:
    """Return a pyplot figure, so that notebooks and `pyplot.show` display it. Sizes are inches."""
    return require("matplotlib.pyplot", "plot").figure(
        figsize=(width, height), layout="constrained"
    )


def axes_or_new(ax: Axes | None, width: float = 6.4, height: float = 4.8) -> Axes:
    """Return the caller's axes, or those of a new figure."""
    return new_figure(width, height).add_subplot() if ax is None else ax


def label(name: str, longest: int = LONGEST_LABEL) -> str:
    """Return a name that matplotlib draws as it is, with its middle cut out if it is too long."""
    name = "".join(c if c.isprintable() else repr(c)[1:-1] for c in name)
    if len(name) > longest:
        name = f"{name[: longest // 2 - 1]}…{name[-(longest // 2) :]}"
    return name.replace("$", r"\$")


def labels(names: Sequence[str], longest: int = LONGEST_LABEL) -> list[str]:
    """Return the label of each name, uncut where cutting would make two alike."""
    short = [label(name, longest) for name in names]
    return [
        text if short.count(text) == 1 else label(name, 4 * longest)
        for name, text in zip(names, short, strict=True)
    ]


def name_rows(ax: Axes, names: Sequence[str], rows: int | None = None, size: float = 9) -> None:
    """Label the rows of a chart from the top down, and shade every other one."""
    ax.set_yticks(range(len(names)), labels(names), fontsize=size)
    ax.set_ylim(max(rows or len(names), 1) - 0.5, -0.5)
    ax.tick_params(axis="y", which="both", length=0)
    for row in range(1, len(names), 2):
        ax.axhspan(row - 0.5, row + 0.5, color="0.95", linewidth=0, zorder=0)


def check_result(result: object, source: str, kind: str) -> None:
    """Refuse anything but the public result type `kind`, which the call `source` returns."""
    if not isinstance(result, getattr(hf, kind)):
        cause = f"this plot cannot draw the type {type(result).__name__}"
        raise InputError.of(cause, f"Give it the result of histforge.{source}")


def check_most(most: int) -> None:
    """Refuse a number of rows that draws nothing."""
    if most < 1:
        raise InputError.of(f"{most} rows cannot be drawn", "Give 1 or more")


def legend_above(ax: Axes, handles: Sequence[Any], columns: int, lift: float = 0.0) -> None:
    """Put a legend over the axes, `lift` points clear of them, where it hides nothing."""
    from matplotlib.transforms import ScaledTranslation

    shift = ScaledTranslation(0, lift / 72, ax.figure.dpi_scale_trans)
    ax.legend(
        handles=handles,
        loc="lower center",
        bbox_to_anchor=(0.5, 1),
        bbox_transform=ax.transAxes + shift,
        ncols=columns,
        frameon=False,
        fontsize=9,
        columnspacing=1.2,
    )
