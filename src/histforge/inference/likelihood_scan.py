"""Likelihood scans in one and two dimensions, with intervals and contours."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, product
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from histforge.errors import InputError, suggest
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.grids import Array, check_points, checked_axis, neighbours
from histforge.inference.interval_ends import interval_ends
from histforge.inference.intervals import ONE_SIGMA, significance_of
from histforge.inference.selection import Names, index_tensor, mask_of, select
from histforge.model import Model
from histforge.result import Result, Table, plain, second_minimum_note

LEVELS = (ONE_SIGMA, 0.95)
# By dimension: how many σ the default range spans each way, and its number of points.
_SPAN = {1: 3.0, 2: 3.2}
_POINTS = {1: 41, 2: 21}
_REFINEMENT = 6


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LikelihoodScan(Result):
    """The profile of −2 ln L on a grid.

    Attributes:
        axes: The ascending values of each scanned parameter.
        twice_delta_nll: Above the best fit, one axis per parameter. It is infinite where no
            yields are possible, and NaN where the fit failed.
        frozen: The parameters that were held at their best fit.
    """

    axes: dict[str, Array]
    best: dict[str, float]
    twice_delta_nll: Array
    frozen: tuple[str, ...] = ()
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The scanned parameters."""
        return tuple(self.axes)

    def threshold(self, cl: float = ONE_SIGMA) -> float:
        """Return the χ² quantile that bounds a confidence region in this many dimensions."""
        z = significance_of(cl)
        return z * z if len(self.axes) == 1 else -2 * math.log1p(-cl)

    def intervals(self, cl: float = ONE_SIGMA) -> list[tuple[float | None, float | None]]:
        """Return every piece of a 1-D confidence set. An end that the scan lacks is None."""
        from scipy.interpolate import CubicSpline
        from scipy.optimize import brentq

        (x,) = self._axes(1, "intervals")
        q, (best,) = self.twice_delta_nll, self.best.values()
        if x[0] < best < x[-1] and np.abs(x - best).min() > 1e-3 * np.diff(x).min():
            place = np.searchsorted(x, best)
            x, q = np.insert(x, place, best), np.insert(q, place, 0.0)
        excess = q - self.threshold(cl)

        def crossing(left: int) -> float | None:
            if left < 0 or left + 1 >= len(x) or not np.isfinite(excess[left : left + 2]).all():
                return None
            near = [i for i in range(max(left - 1, 0), min(left + 3, len(x))) if np.isfinite(q[i])]
            spline = CubicSpline(x[near], excess[near])
            return brentq(lambda value: float(spline(value)), x[left], x[left + 1])

        runs = [list(run) for low, run in groupby(range(len(x)), lambda i: excess[i] <= 0) if low]
        return [(crossing(run[0] - 1), crossing(run[-1])) for run in runs]

    def contours(self, cl: float = ONE_SIGMA) -> list[Array]:
        """Return the edges of a 2-D confidence region, each of shape (point, 2).

        A line is open where the region runs off the grid.
        """
        from contourpy import contour_generator

        x, y, q = self.refined()
        lines = contour_generator(x, y, np.sqrt(q.T)).lines(math.sqrt(self.threshold(cl)))
        return [np.asarray(line) for line in lines]

    def refined(self) -> tuple[Array, Array, Array]:
        """Return both axes and the values of a 2-D scan, interpolated where that is safe."""
        from scipy.interpolate import RectBivariateSpline

        x, y = self._axes(2, "contours")
        q = self.twice_delta_nll
        if not np.isfinite(q).all() or not 4 <= min(q.shape) <= max(q.shape) <= 100:
            return x, y, np.minimum(q, 1e6)
        fine_x, fine_y = (
            np.interp(np.arange((len(v) - 1) * _REFINEMENT + 1) / _REFINEMENT, range(len(v)), v)
            for v in (x, y)
        )
        # The logarithm keeps a steep wall from making ripples, and is linear near the minimum.
        spline = RectBivariateSpline(x, y, np.log1p(q / 100))
        return fine_x, fine_y, 100 * np.expm1(spline(fine_x, fine_y).clip(0))

    def to_dict(self) -> dict[str, Any]:
        key = "intervals" if len(self.axes) == 1 else "contours"
        return plain(
            {
                "parameters": self.parameters,
                "axes": self.axes,
                "best": self.best,
                "twice_delta_nll": self.twice_delta_nll,
                "regions": [{"cl": cl, key: getattr(self, key)(cl)} for cl in LEVELS],
                "frozen": self.frozen,
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        points = product(*(axis.tolist() for axis in self.axes.values()))
        values = self.twice_delta_nll.ravel().tolist()
        rows = [(*point, q) for point, q in zip(points, values, strict=True)]
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"Likelihood scan, {self._best_text()}", (*self.axes, "2ΔNLL"), rows, notes)

    def __repr__(self) -> str:
        size = " × ".join(map(str, self.twice_delta_nll.shape))
        return f"<LikelihoodScan of {size} points, {self._best_text()}>"

    def _best_text(self) -> str:
        return "best fit " + ", ".join(f"{name} = {x:.4g}" for name, x in self.best.items())

    def _axes(self, count: int, what: str) -> list[Array]:
        if len(self.axes) != count:
            raise InputError.of(f"a scan in {len(self.axes)}-D has no {what}", f"Scan in {count}-D")
        return list(self.axes.values())


def likelihood_scan(
    model: Model,
    parameters: Names | None = None,
    *,
    values: Mapping[str, ArrayLike] | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    points: int | None = None,
    freeze: Names = (),
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> LikelihoodScan:
    """Return 2ΔNLL over one or two parameters, with all others profiled.

    Args:
        parameters: By default those in `values` and `ranges`, or else the POI.
        values: The values to try, by name.
        ranges: The ends of evenly spaced axes, by name. Other axes span about ±3σ.
        points: How many values such axes have; by default 41 in 1-D and 21 in 2-D.
        freeze: Parameters to hold at their best fit. "constrained" leaves the statistical
            uncertainty alone. The other arguments are those of `interval`.
    """
    values, ranges = values or {}, ranges or {}
    columns = select(model, [*values, *ranges] or None if parameters is None else parameters)
    names = [model.names[column] for column in columns]
    given, count = _checked_grid(names, values, ranges, points)
    with model.running():
        best, index = BestFit(model, bounds, global_search, columns), index_tensor(model, columns)
        frozen = mask_of(model, freeze).index_fill(0, index, False) & best.floating
        for name, column in zip(names, columns, strict=True):
            if name in given:
                best.check_range(column, given[name])

        def scan() -> tuple[list[Array], Tensor]:
            default = _default_axes(best, index, frozen, count) if len(given) < len(names) else []
            axes = [given[name] if name in given else default[i] for i, name in enumerate(names)]
            return axes, _profile(best, index, axes, frozen)

        axes, q = best.settled(scan)
        failed = int(q.isnan().sum())
        notes = (f"The fit FAILED at {failed} points, which have no value.",) if failed else ()
        return LikelihoodScan(
            axes=dict(zip(names, axes, strict=True)),
            best=dict(zip(names, best.point[index].tolist(), strict=True)),
            twice_delta_nll=q.cpu().numpy(),
            frozen=best.named(frozen),
            second_minimum=best.fitter.second_minimum(),
            notes=best.notes() + notes,
        )


def _checked_grid(
    names: Sequence[str],
    values: Mapping[str, ArrayLike],
    ranges: Mapping[str, Sequence[float]],
    points: int | None,
) -> tuple[dict[str, Array], int]:
    if len(names) not in _POINTS:
        raise InputError.of(f"{len(names)} parameters cannot be scanned", "Name one or two")
    for name in {*values, *ranges} - set(names):
        raise InputError.of(f"{name!r} has values but is not scanned", suggest(name, names))
    given = {name: checked_axis(axis, name) for name, axis in values.items()}
    count = _POINTS[len(names)] if points is None else points
    sizes = [len(given[name]) if name in given else count for name in names]
    for size in (count, *(sizes if len(sizes) > 1 else ())):
        check_points(size)
    check_points(max(2, math.prod(sizes)))
    for name, ends in ranges.items():
        if name in given or len(ends := checked_axis(ends, name).tolist()) != 2:
            cause = f"the range of {name!r} is not usable"
            raise InputError.of(cause, "Give either two different ends or a list of values")
        given[name] = np.linspace(ends[0], ends[1], count)
    return given, count


def _default_axes(best: BestFit, columns: Tensor, frozen: Tensor, count: int) -> list[Array]:
    ends = interval_ends(best, columns, _SPAN[len(columns)], frozen.expand(len(columns), -1))
    centre = best.point[columns].unsqueeze(1)
    # A side on which the profile levels out gets a few times the length of the other.
    width = (ends.value - centre).abs().nan_to_num(0, 0).amax(1, keepdim=True)
    width = (3 * width).where(width > 0, 1 + centre.abs())
    limits = ends.value.where(ends.value.isfinite(), centre + ends.value.sign() * width)
    return [np.linspace(low, high, count) for low, high in limits.tolist()]


def _profile(best: BestFit, columns: Tensor, axes: Sequence[Array], frozen: Tensor) -> Tensor:
    shape = [len(axis) for axis in axes]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    fits = best.predicted(columns.expand(len(grid), -1), best.model.tensor(grid))
    fits = best.held((fits.low == fits.high) | frozen, best.point.where(frozen, fits.start))
    rows = torch.arange(len(grid), device=columns.device).view(shape)
    return best.rise(fits, best.lowest(fits, neighbours=neighbours(rows))).view(shape)
