"""Unified intervals and regions (Feldman and Cousins, arXiv:physics/9711021), from toys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from histforge.errors import InputError
from histforge.inference.arguments import check_model
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.grids import Array
from histforge.inference.intervals import significance_of
from histforge.inference.likelihood_scan import likelihood_scan
from histforge.inference.selection import Names, index_tensor
from histforge.inference.toys.belt import Belt
from histforge.inference.toys.ensemble import ToyRunner, check_count
from histforge.inference.toys.tails import ToyCounts
from histforge.model import Model
from histforge.result import Result, Table, plain, second_minimum_note

_POINTS = 15
# The toys that must be expected in a tail for a point to be rejected clearly.
_LEAST_TAIL = 10
# The confidence level, in σ, that the default range of a likelihood scan safely holds.
_SCANNED_SIGMAS = 2.0


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class FeldmanCousins(Result):
    """A confidence interval, or in two dimensions a region.

    Attributes:
        axes: The ascending tested values of each parameter. `statistic`, its `critical` value
            and the `p_values` have one axis for each.
        interval: The outermost accepted values; None for an end that was not reached, and for
            both in two dimensions. `errors` has their Monte Carlo errors.
    """

    cl: float
    best: dict[str, float]
    axes: dict[str, Array]
    statistic: Array
    critical: Array
    p_values: Array
    interval: tuple[float | None, float | None]
    errors: tuple[float, float]
    toys: int
    seed: int
    counts: ToyCounts
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def parameters(self) -> tuple[str, ...]:
        """The tested parameters."""
        return tuple(self.axes)

    @property
    def accepted(self) -> NDArray[np.bool_]:
        """Which tested points lie in the confidence set."""
        return self.p_values > 1 - self.cl

    def smooth(self) -> Array:
        """Return √(−2 ln p), which is nearly linear in the distance and so interpolates well."""
        return np.sqrt(-2 * np.log(self.p_values.clip(0.5 / self.toys)))

    def contours(self, cl: float | None = None) -> list[Array]:
        """Return the edges of a 2-D region, each of shape (point, 2), at any confidence level."""
        from contourpy import contour_generator

        if len(self.axes) != 2:
            raise InputError.of("an interval has no contours", "Test two parameters")
        cl = self.cl if cl is None else cl
        significance_of(cl)
        x, y = self.axes.values()
        lines = contour_generator(x, y, self.smooth().T).lines(math.sqrt(-2 * math.log1p(-cl)))
        return [np.asarray(line) for line in lines]

    def to_dict(self) -> dict[str, Any]:
        shape: dict[str, Any] = {"interval": self.interval, "interval_error": self.errors}
        if len(self.axes) == 2:
            shape = {"best": self.best, "contours": self.contours()}
        else:
            ((shape["poi"], shape["best"]),) = self.best.items()
        names = ("parameters", "cl", "axes", "statistic", "critical", "p_values", "seed")
        return plain(
            {name: getattr(self, name) for name in (*names, "second_minimum", "notes")}
            | {"ntoys": self.toys, "toys": self.counts._asdict(), **shape}
        )

    def table(self) -> Table:
        title = f"Feldman–Cousins at {100 * self.cl:.4g}% CL, from {self.toys} toys a point"
        notes = second_minimum_note(self.second_minimum) + self.notes
        if len(self.axes) == 2:
            points = product(*(axis.tolist() for axis in self.axes.values()))
            cells = zip(points, self.p_values.flat, self.accepted.flat, strict=True)
            rows = [(*point, float(p), "inside" if kept else "") for point, p, kept in cells]
            return Table(title, (*self.axes, "p-value", ""), rows, notes)
        ends = zip(("lower end", "upper end"), self.interval, self.errors, strict=True)
        rows = [("best fit", *self.best.values(), None)]
        rows += [(side, end, None if end is None else f"{error:.2g}") for side, end, error in ends]
        return Table(title, ("", *self.axes, "error"), rows, notes)

    def __repr__(self) -> str:
        ends = ", ".join("none" if end is None else f"{end:.4g}" for end in self.interval)
        found = f"in [{ends}]"
        if len(self.axes) == 2:
            found = f"with {self.accepted.sum()} of {self.accepted.size} points inside"
        return f"<FeldmanCousins {', '.join(self.axes)} {found} at {100 * self.cl:.4g}% CL>"


def feldman_cousins(
    model: Model,
    parameters: Names | None = None,
    cl: float = 0.95,
    *,
    toys: int = 2000,
    seed: int = 0,
    values: Mapping[str, ArrayLike] | None = None,
    ranges: Mapping[str, Sequence[float]] | None = None,
    points: int = _POINTS,
    bounds: Bounds | None = None,
    global_search: bool = True,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> FeldmanCousins:
    """Return the values of one or two parameters that a two-sided test with toys accepts.

    Nuisance parameters are profiled, and the toys of each point are drawn at its fit to the data.

    Args:
        parameters: By default those in `values` and `ranges`, or else the POI.
        toys: How many to draw at each point.
        values: The only values to test, by name. Otherwise an interval's ends are refined.
        ranges: The ends of the first grid, by name, which has `points` values along each axis.
        bounds: Physical bounds by name. The POI's are 0 and none unless it is named here.
        workers: As in `cls`, with `executor` and `scheduler`.
    """
    z = significance_of(cl)
    check_count(toys)
    if toys < (least := math.ceil(_LEAST_TAIL / min(cl, 1 - cl) - 1e-6)):
        raise InputError.of(f"{toys} toys cannot test at {100 * cl:g}% CL", f"Give {least} or more")
    runner = ToyRunner(seed, global_search, workers, executor, scheduler)
    bounds = dict(bounds or {})
    check_model(model)
    is_declared = model.poi in model.names and model.poi not in model.bounded_by_user
    if is_declared and float(model.low[0, model.columns(model.poi or "")]) < 0:
        bounds.setdefault(model.poi or "", (0.0, None))
    grid: dict[str, Any] = {"values": values, "ranges": ranges, "points": points}
    scan = likelihood_scan(model, parameters, **grid, bounds=bounds, global_search=global_search)
    columns = [model.names.index(name) for name in scan.axes]
    with model.running():
        best, index = BestFit(model, bounds, global_search, columns), index_tensor(model, columns)
        axes = []
        for (name, axis), column in zip(scan.axes.items(), columns, strict=True):
            if name not in {*(values or ()), *(ranges or ())} and z > _SCANNED_SIGMAS:
                ends = scan.best[name] + (axis[[0, -1]] - scan.best[name]) * z / _SCANNED_SIGMAS
                low, high = ends.clip(float(best.low[column]), float(best.high[column]))
                axis = np.linspace(low, high, points)
            axes.append(axis)

        def construct() -> FeldmanCousins:
            return _construct(Belt(best, index, cl, toys, runner), axes, refine=not values)

        return best.settled(construct)


def _construct(belt: Belt, axes: list[Array], refine: bool) -> FeldmanCousins:
    best = belt.best
    names = [best.model.names[column] for column in belt.columns.tolist()]
    centre = best.point[belt.columns].tolist()
    if len(axes) == 1 and refine:  # The best fit is always accepted, however coarse the grid.
        axes = [np.union1d(axes[0], centre)]
    belt.test(np.array(list(product(*axes))))
    ends: list[tuple[float | None, float]] = [(None, math.nan)] * 2
    if len(axes) == 1 and any(node.p_value > 1 - belt.cl for node in belt.nodes):
        ends = [belt.find_end(side, refine) for side in (-1, 1)]
    # Refining can come upon a point twice; the first test of it is shown.
    nodes = sorted({node.point: node for node in reversed(belt.nodes)}.values())
    axes = [np.unique(column) for column in zip(*(node.point for node in nodes), strict=True)]
    table = np.array([node[1:4] for node in nodes]).T.reshape(3, *map(len, axes))
    counts = ToyCounts.sum(node.counts for node in belt.nodes)
    return FeldmanCousins(
        cl=belt.cl,
        best=dict(zip(names, centre, strict=True)),
        axes=dict(zip(names, axes, strict=True)),
        statistic=table[0],
        critical=table[1],
        p_values=table[2],
        interval=(ends[0][0], ends[1][0]),
        errors=(ends[0][1], ends[1][1]),
        toys=int(belt.toys),
        seed=int(belt.runner.seed),
        counts=counts,
        second_minimum=best.fitter.second_minimum(),
        notes=(*best.notes(), *_edge_notes(belt, axes, table[2] > 1 - belt.cl), *counts.notes()),
    )


def _edge_notes(belt: Belt, axes: list[Array], accepted: NDArray[np.bool_]) -> list[str]:
    if not accepted.any():
        return ["No tested point is accepted. Test values nearer the best fit."]
    best = belt.best
    return [
        f"The confidence set runs past {best.model.names[column]} = {axis[edge]:.4g}, the last "
        "value that was tested."
        for position, (axis, column) in enumerate(zip(axes, belt.columns.tolist(), strict=True))
        for edge, bound in ((0, best.low), (-1, best.high))
        if accepted.take(edge, position).any() and axis[edge] != float(bound[column])
    ]
