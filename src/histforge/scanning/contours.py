"""Exclusion contours in a plane of two of the points' values."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri_exp

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.extras import require
from histforge.inference.arguments import checked_quantiles
from histforge.result import Result, Table, plain
from histforge.scanning.matching import check_lined_up
from histforge.scanning.results import Scan, load_scan
from histforge.scanning.rows import Row

Floats = NDArray[np.float64]
Axis = str | int | Callable[..., float]

CURVES = ("observed", "minus2", "minus1", "expected", "plus1", "plus2")
_CELLS = 400
# The radius of the circle inside a triangle, over that of the circle around it.
_SLIVER = 0.02


class Plane:
    """The points of a scan in a plane, and surfaces through them.

    Attributes:
        rows: Those that have results, at `points`, shape (row, 2). The others are at `failed`.
        mesh: The x and y of the surfaces' columns and rows.
    """

    def __init__(self, scan: Scan, x: Axis, y: Axis, where: Mapping[Any, Any] | None) -> None:
        self.scan = scan
        chosen = [(self._position(key), value) for key, value in (where or {}).items()]
        rows = [r for r in scan if all(r.values[i : i + 1] == (value,) for i, value in chosen)]
        self.names = tuple(
            "" if callable(a) else scan.value_labels[self._position(a)] for a in (x, y)
        )
        places = np.array([[self._value(row, a) for a in (x, y)] for row in rows]).reshape(-1, 2)
        if not scan.labels:
            check_lined_up(rows, "Give the points their values, or names of one pattern")
        self._check_distinct(rows, places)
        ok = np.array([row.ok for row in rows], dtype=bool)
        self.rows, self.points, self.failed = [r for r in rows if r.ok], places[ok], places[~ok]
        if len(self.rows) < 3 or not np.ptp(self.points, axis=0).all():
            raise self._no_plane()
        if len(self.failed):
            message = f"{len(self.failed)} failed points are left out of the contours."
            warnings.warn(message, HistforgeWarning, stacklevel=3)
        self.mesh = np.linspace(self.points.min(0), self.points.max(0), _CELLS).T
        self._triangles = self._triangulate()

    def surface(self, values: Any) -> Any:
        """Return values at the points, interpolated linearly, shape (y, x); masked outside."""
        function = require("matplotlib.tri", "plot").LinearTriInterpolator(self._triangles, values)
        # Just inside, so that rounding masks no cell on the edge of the grid.
        unit = np.linspace(1e-9, 1 - 1e-9, _CELLS)
        with np.errstate(invalid="ignore"):
            return np.ma.masked_invalid(function(*np.meshgrid(unit, unit)))

    def margins(self, cl: float) -> dict[str, Any]:
        """Return, for each of `CURVES`, a surface that is positive where CLs < 1 − cl.

        It is the logarithm of the significance Φ⁻¹(1 − CLs/2). That is close to proportional to
        the signal, so its logarithm is close to linear in the masses.
        """
        checked_quantiles(cl, None)
        tests = [row.cls for row in self.rows if row.cls]
        logs = np.array([(test.log_observed, *test.log_expected) for test in tests])
        z, threshold = (-ndtri_exp(each - math.log(2)) for each in (logs, math.log(1 - cl)))
        surfaces = map(self.surface, np.log(z.clip(1e-2, 1e2) / threshold).T)
        return dict(zip(CURVES, surfaces, strict=True))

    def _triangulate(self) -> Any:
        """Return triangles between the points, which are scaled to the unit square."""
        tri = require("matplotlib.tri", "plot")
        scaled = (self.points - self.points.min(0)) / np.ptp(self.points, axis=0)
        try:
            triangles = tri.Triangulation(*scaled.T)
        except (RuntimeError, ValueError):
            raise self._no_plane() from None
        # Slivers along a ragged edge would join points that are far apart.
        slivers = tri.TriAnalyzer(triangles).get_flat_tri_mask(_SLIVER)
        if len(np.unique(triangles.triangles[~slivers])) == len(scaled):
            triangles.set_mask(slivers)
        return triangles

    def _position(self, key: str | int) -> int:
        labels = self.scan.value_labels
        if key in labels:
            return labels.index(key)
        if str(key).isdecimal() and int(key) < len(labels):
            return int(key)
        remedy = suggest(str(key), labels) if labels else "Give the signals values, such as masses"
        raise InputError.of(f"the points have no value {key!r}", remedy)

    def _value(self, row: Row, axis: Axis) -> float:
        try:
            value = float(axis(*row.values) if callable(axis) else row.values[self._position(axis)])
        except (IndexError, ValueError):
            value = math.nan
        if not math.isfinite(value):
            cause = (
                f"the point {row.name!r} has the values {row.values}, with no number for an axis"
            )
            raise InputError.of(cause, "Choose other axes, or leave the point out")
        return value

    def _check_distinct(self, rows: list[Row], places: Floats) -> None:
        seen: dict[tuple[float, ...], Row] = {}
        for row, place in zip(rows, places.tolist(), strict=True):
            if (other := seen.setdefault(tuple(place), row)) is not row:
                raise InputError.of(
                    f"the points {other.name!r} and {row.name!r} are both at {tuple(place)}",
                    f"Hold the other values of {', '.join(self.scan.value_labels)} fixed, with "
                    "--where LABEL=VALUE or where={label: value}",
                )

    def _no_plane(self) -> InputError:
        cause = f"the {len(self.rows)} points with results do not span a plane"
        return InputError.of(cause, "Give at least three that are not on one line")


@dataclass(frozen=True, kw_only=True, repr=False)
class Contours(Result):
    """The lines on which CLs is 1 − cl.

    Attributes:
        lines: For "observed", "expected" and the band's "minus2" to "plus2", each piece's (x, y).
    """

    cl: float
    labels: tuple[str, ...]
    lines: dict[str, list[list[list[float]]]]

    def to_dict(self) -> dict[str, Any]:
        return plain({"cl": self.cl, "labels": self.labels, "lines": self.lines})

    def table(self) -> Table:
        rows = [
            (name, len(pieces), *(np.concatenate(pieces).max(0).tolist() if pieces else [None] * 2))
            for name, pieces in self.lines.items()
        ]
        header = ("", "pieces", *(f"highest {label}" for label in self.labels))
        return Table(f"Exclusion contours at {100 * self.cl:g}% CL", header, rows)

    def __repr__(self) -> str:
        return f"<Contours at {100 * self.cl:g}% CL in {', '.join(self.labels)}>"


def contours(
    scan: Any, x: Axis = 0, y: Axis = 1, *, where: Mapping[Any, Any] | None = None, cl: float = 0.95
) -> Contours:
    """Return the observed and expected exclusion contours. Nothing is extrapolated.

    Args:
        scan: A scan or its JSON file.
        x: A label, a position among the points' values, or a function of them; `y` likewise.
        where: For grids with more than two values, the others by label or position.
    """
    plane = Plane(load_scan(scan), x, y, where)
    generator = require("contourpy", "plot").contour_generator
    lines = {
        name: [piece.tolist() for piece in generator(*plane.mesh, surface).lines(0.0)]
        for name, surface in plane.margins(cl).items()
    }
    labels = tuple(name or default for name, default in zip(plane.names, "xy", strict=True))
    return Contours(cl=cl, labels=labels, lines=lines)
