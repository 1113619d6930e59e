"""Batches of fits to one model, and the record of what went wrong for which member."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.model import Model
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

_SHARES_OF_EASY_DATA = (0.7, 0.3, 0.1, 1e-2, 1e-3, 1e-4, 1e-5, 1e-6, 1e-8)


class Fits(NamedTuple):
    """Fits to be done, one per row. A parameter is fixed where its bounds are equal."""

    members: Tensor
    data: Tensor
    start: Tensor
    low: Tensor
    high: Tensor

    def rows(self, index: Tensor | slice) -> Fits:
        """Return some of the fits."""
        return Fits(*(part[index] for part in self))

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
        return Fits(
            members,
            model.observed[members] if data is None else data.expand(len(members), -1),
            init if start is None else start.expand(len(members), -1),
            torch.where(fixed, init, model.low[members]),
            torch.where(fixed, init, model.high[members]),
        )

    def problem(self, fits: Fits) -> Problem:
        """Return the fits as the solver sees them."""
        model = self.model

        def expand(
            rows: Tensor, point: Tensor, penalty: Penalty | None, hint: Tensor | None
        ) -> Expansion:
            view = model.select(fits.members[rows]) if model.members > 1 else model
            return view.expand(point, fits.data.index_select(0, rows), penalty, hint)

        return Problem(
            expand=expand,
            low=fits.low,
            high=fits.high,
            chunk=model.chunk,
            inequalities=model.inequalities(fits.data),
            kinks=model.kinks,
        )

    def run(self, fits: Fits, *, search: bool = True) -> Minimum:
        """Return the minimum of each fit; the global one unless `search` is off here or for all."""
        minimum = minimise(self.problem(fits), fits.start)
        if not minimum.value.isfinite().all():
            rows = (~minimum.value.isfinite()).nonzero()[:, 0]
            minimum[rows] = self._rescue(fits.rows(rows), minimum[rows])
        return self.search(fits, minimum) if search else minimum

    def search(self, fits: Fits, minimum: Minimum) -> Minimum:
        """Turn local minima into global ones in place, unless the search is off."""
        if self.global_search and not self.model.unimodal:
            search_globally(self.problem(fits), minimum)
            self.note_rivals(fits, minimum)
        return minimum

    def restart(self, fits: Fits, minimum: Minimum, rows: Tensor, starts: Tensor) -> Tensor:
        """Try other starts for some rows, keep what is lower, and return the rows that improved."""
        improved = try_restarts(self.problem(fits), minimum, Restarts(rows, starts))
        if len(improved):
            minimum[improved] = self.search(fits.rows(improved), minimum[improved])
        self.note_rivals(fits, minimum)
        return improved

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
            raise FitError(self.failures[0][0].upper() + self.failures[0][1:] + ".")

    def second_minimum(self, member: int = 0) -> tuple[str, ...]:
        """Return the parameters in which a member's fits found a second minimum."""
        return tuple(sorted(self.rivals[member]))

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
