"""The fits behind a test of the parameter of interest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from histforge.inference.arguments import Statistic
from histforge.inference.basins import Basins
from histforge.inference.fitter import Fitter, join, twice_difference
from histforge.inference.profile import Profile
from histforge.inference.statistics import check_within_bounds, free_fits, one_sided
from histforge.model import Model
from histforge.solver import Minimum

_MOST_ASIMOV_DATA = 4
# The blocks of the table of fits, each with a row per member. The first two are the profile's.
_FREE, _ASIMOV, _BACKGROUND, _TESTED, _EXPECTED = range(5)


class Hypothesis:
    """For every member, the minima at μ = 0, at a tested μ if one is given, and with μ free.

    At first they are those nearest the model's starting values, as other tools find them.
    `start_over` turns them into the lowest ones.

    Attributes:
        profile: Its rows are each member's data, then each member's Asimov data. Those are the
            alternative's: the tested signal's for "q0", and otherwise the background's.
        counting: The sums over counts, if some members use them in place of the formulae.
        asimov: The free fit to the Asimov data; `expected` is that of the tested hypothesis.
    """

    def __init__(self, model: Model, mu: float | None, statistic: Statistic = "qtilde") -> None:
        self.fitter = fitter = Fitter(model, global_search=False)
        self.mu, self.statistic = None if mu is None else float(mu), statistic
        self.column, self._size = model.poi_index, model.members
        self.discovery = statistic == "q0" and mu is not None
        check_within_bounds(model, self.mu or 0.0)

        self.counting: Any = None
        self.is_conventional = True
        cold = fitter.fits()
        free, background = free_fits(model, cold, statistic), cold.fixing(self.column, 0.0)
        blocks = [free, free._replace(row=free.row + self._size), background]
        if self.mu is not None:
            tested = cold.fixing(self.column, self.mu)
            null = background if self.discovery else tested
            blocks += [tested, null._replace(row=blocks[_ASIMOV].row)]
        self._fits = join(*blocks)
        self._minima = fitter.blank(self._fits)
        self._members, self._blocks = cold.members, len(blocks)
        self.free, self.asimov, self.background, self.tested, self.expected = (
            self._minima[self._block(block)] for block in range(5)
        )
        own = slice(2 * self._size)
        basins = Basins(self._fits.members[own])
        self.profile = Profile(fitter, self._fits.rows(own), self._minima[own], basins)

        self._distinct, self._twin = model.background_twins().unique(return_inverse=True)
        # The free fit goes on from the background's, so that the scale of the signal cannot matter.
        # Along a curved POI, 0 may be a cusp that it could not leave.
        rows = self._rows_in(_TESTED, *[_FREE] * (self.column in fitter.curved))
        self._fit(torch.cat([rows, self._rows_in(_BACKGROUND, members=self._distinct)]))
        self._copy_background()
        rows = self._rows_in(_FREE, _TESTED)
        rows = rows[~self._minima.value[rows].isfinite()]
        if self.discovery:  # Its Asimov data come from the tested fit, which cannot wait.
            lost, rows = rows[rows >= self._size], rows[rows < self._size]
            self._fit(lost, self.background.point[lost % self._size])
        # The minima of the alternative from which the Asimov data were made.
        self._source: Tensor | None = None
        self._renew_asimov_data(rows)
        self._require_solutions()

    def start_over(self, global_search: bool) -> None:
        """Forget what the nearest minima had to report, and perhaps look for lower ones."""
        self.fitter.start_over(global_search)
        self.is_conventional = False
        if self.fitter.searches:
            self._search_everywhere()
        self._require_solutions()

    def _search_everywhere(self) -> None:
        """Look for lower minima in every fit. Those of a background are shared by its signals."""
        members, rows = self._members, self._rows_in(_FREE, _TESTED)
        if self.discovery:  # Its Asimov data do not wait for the background's fit.
            rows = torch.cat([rows, self._rows_in(_BACKGROUND)])
        else:
            self._search(self._rows_in(_BACKGROUND, members=self._distinct))
            self._copy_background()
            self._renew_asimov_data()
        on_asimov = [_EXPECTED] + [_ASIMOV] * (not self.fitter.model.asimov_is_best_fit)
        conditional = slice(2 * self._size, None)
        for _ in range(_MOST_ASIMOV_DATA):
            self._search(torch.cat([rows, self._rows_in(*on_asimov, members=members)]))
            self.profile.reconcile(self._fits.rows(conditional), self._minima[conditional])
            rows = rows[:0]
            if not len(members := self._renew_asimov_data()):
                break

    def remarks(self, member: int, *notes: str) -> dict[str, Any]:
        """Return the fields that all results have in common, with further notes."""
        is_counted = self.counting is not None and self.counting.is_chosen[member]
        calctype = "counting" if is_counted else "asymptotics"
        common = {"poi": self.fitter.model.poi or "", "calctype": calctype}
        return common | self.fitter.remarks(member, *notes)

    @property
    def best(self) -> Tensor:
        """The best-fit POI."""
        return self.free.point[:, self.column]

    @property
    def asimov_best(self) -> Tensor:
        """The same on the Asimov data."""
        return self.asimov.point[:, self.column]

    @property
    def asimov_data(self) -> Tensor:
        """Shape (member, datum)."""
        return self._fits.data[self._block(_ASIMOV)]

    @property
    def asimov_source(self) -> Tensor:
        """The parameters at which the Asimov data were made."""
        return self._fits.start[self._block(_ASIMOV)]

    @property
    def q(self) -> Tensor:
        """The statistic at the tested μ."""
        q = twice_difference(self.tested.value, self.free.value)
        return one_sided(q, self.best, self.mu or 0.0, self.statistic)

    @property
    def q0(self) -> Tensor:
        """The discovery statistic."""
        q0 = twice_difference(self.background.value, self.free.value)
        return q0.masked_fill(self.best <= 0, 0.0)

    @property
    def q_asimov(self) -> Tensor:
        """The statistic on the Asimov data."""
        q = twice_difference(self.expected.value, self.asimov.value)
        return one_sided(q, self.asimov_best, self.mu or 0.0, self.statistic)

    @property
    def _alternative(self) -> Minimum:
        return self.tested if self.discovery else self.background

    def _block(self, block: int) -> slice:
        return slice(block * self._size, (block + 1) * self._size)

    def _rows_in(self, *blocks: int, members: Tensor | None = None) -> Tensor:
        members = self._members if members is None else members
        rows = [members + block * self._size for block in blocks if block < self._blocks]
        return torch.cat([members[:0], *rows])

    def _fit(self, rows: Tensor, start: Tensor | None = None) -> None:
        if len(rows):
            fits = self._fits.rows(rows)
            fits = fits if start is None else fits._replace(start=start)
            self._minima[rows] = self.fitter.run(fits, search=False)

    def _search(self, rows: Tensor) -> None:
        if not len(rows):
            return
        before = self._minima.value[rows]
        self._minima[rows] = self.fitter.search(self._fits.rows(rows), self._minima[rows])
        self.profile.changed(rows[(self._minima.value[rows] != before) & (rows < 2 * self._size)])

    def _copy_background(self) -> None:
        """Give each member the background fit of its first twin."""
        if len(self._distinct) < self._size:
            fits = self._fits.rows(self._block(_BACKGROUND))
            self.background[:] = self.background[self._distinct[self._twin]]
            # Twins may differ in parameters that are fixed and act on the signal alone.
            for points in (self.background.point, self.background.other):
                points.clamp_(fits.low, fits.high)
            self.fitter.note_rivals(fits, self.background)

    def _renew_asimov_data(self, waiting: Tensor | None = None) -> Tensor:
        """Make and fit Asimov data for the members whose alternative is new, and return those.

        Args:
            waiting: Other fits to do in the same batch, from the background's minimum.
        """
        members, value = self._members, self._alternative.value
        if self._source is not None:
            members = members[(value != self._source) & ~value.isnan()]
        self._source = value.clone()
        if not len(members):
            return members
        model, point = self.fitter.model.select(members), self._alternative.point[members]
        data, free = model.expected_data(point), self._rows_in(_ASIMOV, members=members)
        self._fits.data[free], self._fits.start[free] = data, point
        if model.asimov_is_best_fit:
            self._minima.point[free] = point
            self._minima.value[free] = model.asimov_minimum(point, data)
        else:
            self._fit(free)
        self.profile.changed(free)
        rows = self._rows_in(_EXPECTED, members=members)
        waiting = rows[:0] if waiting is None else waiting
        self._fits.data[rows] = data[: len(rows)]
        starts = [self._fits.start[rows], self.background.point[waiting % self._size]]
        self._fit(torch.cat([rows, waiting]), torch.cat(starts))
        lost = (~self._minima.value[rows].isfinite()).nonzero()[:, 0]
        self._fit(rows[lost], point[lost])
        return members

    def _require_solutions(self) -> None:
        fitter, mu, background = self.fitter, self.mu, self.background
        fitter.note_bounds(self._fits, self._minima)
        if self._minima.value.isfinite().all():
            return

        def require(block: int, what: str, good: Tensor | None = None) -> None:
            own = self._block(block)
            fitter.require(self._fits.rows(own), self._minima[own], what, good)

        # Events that only the signal can explain rule out μ = 0, and are no failure.
        possible = background.value.isfinite() if self.discovery else self.asimov.value.isfinite()
        if self.discovery and not possible.all():
            data = fitter.model.expected_data(background.point)
            possible = fitter.model.asimov_minimum(background.point, data).isfinite()
        where = f"the fit at {fitter.model.poi} ="
        require(_BACKGROUND, f"{where} 0", possible & ~background.value.isnan())
        require(_FREE, "the free fit")
        if mu is not None:
            require(_TESTED, f"{where} {mu:g}", self.tested.value.isfinite() | (mu == 0))
            # In a discovery, the background may be unable to give the signal's data.
            value = self.expected.value
            possible = ~value.isnan() if self.discovery else value.isfinite()
            require(_EXPECTED, "the fit to Asimov data", possible & self.asimov.value.isfinite())
