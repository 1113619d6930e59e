"""Batches of fits to one model, and the record of what went wrong for which member."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.model import Model
from histforge.result import bound_note
from histforge.solver import (
    Expansion,
    Minimum,
    Penalty,
    Problem,
    Restarts,
    minimise,
    search_globally,
    try_restarts,
)
from histforge.solver.search import DISTINCT, SMALL_SURCHARGE, separation

_SHARES_OF_EASY_DATA = (0.7, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)


class Fits(NamedTuple):
    """Fits to be done, one per row. A parameter is fixed where its bounds are equal.

    Attributes:
        row: Each fit's row in its `Profile`.
    """

    members: Tensor
    data: Tensor
    start: Tensor
    low: Tensor
    high: Tensor
    row: Tensor

    def rows(self, index: Tensor | slice) -> Fits:
        """Return some of the fits."""
        if isinstance(index, slice) or index.dtype is torch.bool:
            return Fits(*(part[index] for part in self))
        return Fits(*(part.index_select(0, index) for part in self))

    def within(self, column: int, low: Tensor | float, high: Tensor | float) -> Fits:
        """Return the fits with other bounds on one parameter."""
        fits = self._replace(low=self.low.clone(), high=self.high.clone())
        fits.low[:, column], fits.high[:, column] = low, high
        return fits

    def fixing(self, column: int, value: Tensor | float) -> Fits:
        """Return the fits with one parameter held at a value."""
        return self.within(column, value, value)


def join(*fits: Fits) -> Fits:
    """Return several batches as one."""
    return Fits(*map(torch.cat, zip(*fits, strict=True))) if len(fits) > 1 else fits[0]


class Fitter:
    """Runs fits inside `model.running()`.

    Attributes:
        failures: By member, why its results must not be used; "" if they may be.
        rivals: By member, the parameters in which a second minimum was found.
    """

    def __init__(self, model: Model, global_search: bool = True) -> None:
        self.model, self.global_search = model, global_search
        self.failures = [""] * model.members
        self.rivals: list[set[str]] = [set() for _ in range(model.members)]
        self._bounded: dict[int, set[str]] = {}

    @property
    def searches(self) -> bool:
        """Whether fits look for other minima than the nearest."""
        return self.global_search and not self.model.unimodal

    @cached_property
    def curved(self) -> dict[int, float]:
        """The typical size of each curved parameter, by column, with the POI's first."""
        model = self.model
        columns = model.curved_parameters().nonzero()[:, 0].tolist()
        columns.sort(key=lambda column: model.names[column] != model.poi)
        return {column: abs(float(model.init[0, column])) or 1.0 for column in columns}

    def start_over(self, global_search: bool) -> None:
        """Turn the global search on or off, and forget the failures and the bounds so far."""
        self.global_search = global_search
        self.failures, self._bounded = [""] * self.model.members, {}

    def fits(
        self, data: Tensor | None = None, start: Tensor | None = None, members: Tensor | None = None
    ) -> Fits:
        """Return fits within the model's own bounds.

        The default is one per member, to its observed data, from its starting values. A model
        with one member takes any number of rows of data or of starts.
        """
        model = self.model
        if members is None:
            rows = max(len(part) for part in (model.observed, data, start) if part is not None)
            members = torch.arange(rows, device=model.device) % model.members
        init, fixed = model.init[members], model.fixed[members]
        low, high = model.fit_bounds()
        return Fits(
            members,
            model.observed[members] if data is None else data.expand(len(members), -1),
            init if start is None else start.expand(len(members), -1),
            torch.where(fixed, init, low[members]),
            torch.where(fixed, init, high[members]),
            torch.arange(len(members), device=model.device),
        )

    def blank(self, fits: Fits) -> Minimum:
        """Return minima to fill in, with room for the multipliers of fits to any data."""
        return Minimum.unknown(fits.start, self.model.inequalities(0 * fits.data[:1]))

    def problem(self, fits: Fits) -> Problem:
        """Return the fits as the solver sees them."""
        model = self.model

        def expand(
            rows: Tensor, point: Tensor, penalty: Penalty | None, hint: Tensor | None
        ) -> Expansion:
            view = model.select(fits.members[rows]) if model.members > 1 else model
            return view.expand(point, fits.data.index_select(0, rows), penalty, hint)

        def plainly(method: str, rows: Tensor, point: Tensor) -> Tensor:
            if not len(rows):
                return point.new_zeros(0)
            # With no Jacobian, more points fit in the cache than in a fit.
            parts = zip(rows.split(4 * model.chunk), point.split(4 * model.chunk), strict=True)
            views = ((model.select(fits.members[x]), at, fits.data[x]) for x, at in parts)
            return torch.cat([getattr(view, method)(at, data) for view, at, data in views])

        return Problem(
            expand=expand,
            evaluate=partial(plainly, "half_deviance"),
            low=fits.low,
            high=fits.high,
            chunk=model.chunk,
            inequalities=model.inequalities(fits.data),
            kinks=model.kinks,
            curved=self.curved if self.searches else {},
            surcharge=partial(plainly, "floor_cost") if model.can_floor else None,
        )

    def run(self, fits: Fits, *, search: bool = True) -> Minimum:
        """Return the minimum of each fit; the global one unless `search` is off here or for all."""
        minimum = minimise(self.problem(fits), fits.start)
        if not minimum.value.isfinite().all():
            rows = (~minimum.value.isfinite()).nonzero()[:, 0]
            minimum[rows] = self._rescue(fits.rows(rows), minimum[rows])
        return self.search(fits, minimum) if search else minimum

    def search(self, fits: Fits, minimum: Minimum) -> Minimum:
        """Turn local minima into the lowest physical ones in place, unless the search is off."""
        if self.searches:
            problem = self.problem(fits)
            self._vet_warm_starts(problem, fits, minimum)
            if not (minimum.value <= self.model.perfect_fit).all():
                search_globally(problem, minimum)
            self.note_rivals(fits, minimum)
        return minimum

    def restart(self, fits: Fits, minimum: Minimum, rows: Tensor, starts: Tensor) -> Tensor:
        """Try other starts for some rows, keep what is lower, and return the rows that improved."""
        if not len(rows):
            return rows
        improved = try_restarts(self.problem(fits), minimum, Restarts(rows, starts))
        if len(improved):
            minimum[improved] = self.search(fits.rows(improved), minimum[improved])
        self.note_rivals(fits, minimum)
        return improved

    def replace(self, fits: Fits, minimum: Minimum, rows: Tensor, starts: Tensor) -> None:
        """Fit some rows from points that are known to be better, whatever the floor would cost."""
        own, old = fits.rows(rows)._replace(start=starts), minimum[rows]
        new, surcharge = self.run(own, search=False), self.problem(fits).surcharge
        if surcharge is not None:
            new.ceiling[:] = new.value + surcharge(rows, new.point)
        distance, parameter = separation(new.point, old.point).max(1)
        is_other = (distance > DISTINCT) & old.value.isfinite()
        new.rival[:], new.other[:] = parameter.where(is_other, -1), old.point
        minimum[rows] = self.search(own, new)

    def require(self, fits: Fits, minimum: Minimum, what: str, good: Tensor | None = None) -> None:
        """Record a failure for the member of each fit that is not good: by default, finite."""
        good = minimum.value.isfinite() if good is None else good
        for row in (~good).nonzero()[:, 0].tolist():
            member, part = int(fits.members[row]), slice(row, row + 1)
            if not self.failures[member]:
                view = self.model.select(fits.members[part])
                cause = view.diagnose(minimum.point[part], fits.data[part])
                self.failures[member] = (
                    f"{what} has no solution: {cause}. Correct the yields of that bin, or remove it"
                    if cause
                    else f"{what} did not converge. Look for parameters that the data cannot "
                    "determine, and fix or bound them"
                )

    def raise_failure(self) -> None:
        """Raise the first member's failure, if it has one."""
        if self.failures[0]:
            raise FitError.of(self.failures[0])

    def second_minimum(self, member: int = 0) -> tuple[str, ...]:
        """Return the parameters in which a member's fits found a second minimum."""
        return tuple(sorted(self.rivals[member]))

    def at_bound(self, member: int = 0) -> tuple[str, ...]:
        """Return the parameters that a member's results have on a bound."""
        return tuple(sorted(self._bounded.get(member, ())))

    def remarks(self, member: int = 0, *notes: str) -> dict[str, Any]:
        """Return the fields in which a test's result tells of its fits, with further notes."""
        names = self.at_bound(member)
        notes += bound_note(names)
        return {"second_minimum": self.second_minimum(member), "at_bound": names, "notes": notes}

    def note_bounds(self, fits: Fits, minimum: Minimum) -> None:
        """Record the parameters that some fits left on a bound. A POI at 0 is nothing to report."""
        point, model = minimum.point, self.model
        bounded = ((point <= fits.low) | (point >= fits.high)) & (fits.low < fits.high)
        if model.poi in model.names:
            column = model.names.index(model.poi)
            bounded[:, column] &= point[:, column] != 0
        if bounded.any():
            row, columns = (bounded & minimum.value.isfinite().unsqueeze(1)).nonzero().T
            for member, column in (
                torch.stack([fits.members[row], columns], 1).unique(dim=0).tolist()
            ):
                self._bounded.setdefault(member, set()).add(model.names_of(member)[column])

    def _vet_warm_starts(self, problem: Problem, fits: Fits, minimum: Minimum) -> None:
        """Only the minimum nearest the model's own start counts whatever the floor would cost it.

        So where another start has led to negative events, go back to that one, and offer this.
        """
        if problem.surcharge is None:
            return
        init = self.model.init[fits.members]
        warm = ((fits.start != init) & (fits.low < fits.high)).any(1) & minimum.ceiling.isnan()
        if not len(rows := (warm & minimum.value.isfinite()).nonzero()[:, 0]):
            return
        if not len(rows := rows[problem.surcharge(rows, minimum.point[rows]) >= SMALL_SURCHARGE]):
            return
        cold = self.run(fits.rows(rows)._replace(start=init[rows]), search=False)
        rows, cold = rows[cold.value.isfinite()], cold[cold.value.isfinite()]
        offered = Restarts(rows, minimum.point[rows])
        minimum[rows] = cold
        try_restarts(problem, minimum, offered)

    def _rescue(self, fits: Fits, failed: Minimum) -> Minimum:
        """Try harder on fits that found no finite minimum.

        Data that the starting values describe exactly are deformed into the real data step by
        step. That keeps each start close, and nearly empty bins away from zero until the end.
        """
        init = self.model.init[fits.members].clamp(fits.low, fits.high)
        easy, point = self.model.select(fits.members).expected_data(init), init
        for share in _SHARES_OF_EASY_DATA:
            problem = self.problem(fits._replace(data=torch.lerp(fits.data, easy, share)))
            point = minimise(problem, point, tolerance=1e-3).point
        rows = torch.arange(len(init), device=init.device).repeat(3)
        restarts = Restarts(rows, torch.cat([point, failed.point, init]))
        for stiffness in (30.0, 1e5):  # A stiff wall is slow to follow, but cannot be slipped.
            try_restarts(replace(self.problem(fits), stiffness=stiffness), failed, restarts)
        return failed

    def note_rivals(self, fits: Fits, minimum: Minimum) -> None:
        """Record the second minima that some fits found."""
        if not (found := minimum.rival >= 0).any():
            return
        pairs = zip(fits.members[found].tolist(), minimum.rival[found].tolist(), strict=True)
        for member, column in pairs:
            self.rivals[member].add(self.model.names_of(member)[column])


def twice_difference(higher: Tensor, lower: Tensor) -> Tensor:
    """Return 2 (higher − lower) for minima that are known to be in order up to rounding."""
    return (2 * (higher - lower)).clamp(min=0).where(lower.isfinite(), math.nan)
