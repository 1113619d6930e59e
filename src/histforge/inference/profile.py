"""The profile likelihood: the lowest NLL with some parameters held. Every statistic asks it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.inference.basins import Basins
from histforge.inference.fitter import Fits, Fitter, twice_difference
from histforge.solver import Minimum
from histforge.solver.search import lowest_of_each

T = TypeVar("T")

_MOST_EXCHANGES, _MOST_REPEATS = 4, 8
# By how much two minima may be out of order, as fits to toys leave them.
_DISORDER = 1e-6


class Profile:
    """The profiles of a batch of likelihoods, one per row: a member of a model with some data.

    It owns each row's free fit and the basins found so far. A conditional fit tries those basins,
    adds its own, and replaces the free fit if it leads below it. With the global search off, none
    of that happens, and every fit keeps the minimum nearest its start.

    Args:
        fits: The free fits. Their `row` counts from 0.
        free: Their minima, if they are known. They are improved in place.
        basins: By default each row has its own, and none to begin with.

    Attributes:
        stamp: By row, how often its free fit or its data have changed; `changes` counts for all.
    """

    def __init__(
        self, fitter: Fitter, fits: Fits, free: Minimum | None = None, basins: Basins | None = None
    ) -> None:
        self.fitter, self.fits = fitter, fits
        self.free = fitter.run(fits) if free is None else free
        self.basins = basins or Basins(fits.row)
        self.stamp, self.changes = torch.zeros_like(fits.row), 0
        # By row, how many of the basins its free fit has tried.
        self._tried = torch.zeros_like(fits.row)

    def holding(self, rows: Tensor, held: Tensor, start: Tensor) -> Fits:
        """Return fits of some rows that keep the parameters of a mask where they start."""
        fits = self.fits.rows(rows)
        low, high = start.where(held, fits.low), start.where(held, fits.high)
        return fits._replace(start=start, low=low, high=high)

    def nearest(self, fits: Fits) -> Minimum:
        """Return the conditional minima nearest the starts, as steps on the way to a result."""
        minimum = self.fitter.run(fits, search=False)
        if self.fitter.searches:
            below = self._below_free(fits, minimum)
            if len(below):
                minimum[below] = self.fitter.search(fits.rows(below), minimum[below])
                self._replace_free(fits, minimum)
        return minimum

    def lowest(
        self, fits: Fits, nearest: Minimum | None = None, neighbours: Tensor | None = None
    ) -> Minimum:
        """Return the lowest conditional minima.

        Args:
            nearest: The local minima, if they are known. They are improved in place.
            neighbours: Pairs of fits that should try each other's minima, shape (2, pair).
        """
        minimum = self.fitter.run(fits, search=False) if nearest is None else nearest
        self.fitter.search(fits, minimum)
        if neighbours is not None and self.fitter.searches:
            self._share(fits, minimum, neighbours)
        self.reconcile(fits, minimum)
        return minimum

    def reconcile(self, fits: Fits, minimum: Minimum) -> None:
        """Let conditional minima and the free ones try each other's basins, in place."""
        tried = torch.zeros_like(fits.row)
        for _ in range(_MOST_EXCHANGES if self.fitter.searches else 0):
            self.basins.add(self.fits, self.free)
            self.basins.add(fits, minimum)
            rows, starts = self.basins.untried(fits, minimum, tried)
            improved = self.fitter.restart(fits, minimum, rows, starts)
            before = self.changes
            self.try_basins()
            self._replace_free(fits, minimum)
            if not len(improved) and self.changes == before:
                break
        self.fitter.note_bounds(fits, minimum)

    def try_basins(self) -> None:
        """Let the free fits try the basins that are new to them."""
        if self.fitter.searches:
            untried = self.basins.untried(self.fits, self.free, self._tried)
            self.changed(self.fitter.restart(self.fits, self.free, *untried))

    def rise(self, fits: Fits, minimum: Minimum) -> Tensor:
        """Return −2 ln λ of conditional minima."""
        return twice_difference(minimum.value, self.free.value[fits.row])

    def changed(self, rows: Tensor) -> None:
        """Tell whoever builds on some rows that their free fits or their data are new."""
        if len(rows):
            self.stamp[rows] += 1
            self.changes += 1

    def settled(self, job: Callable[[], T]) -> T:
        """Return what a job makes of conditional fits, once none of them changes a free fit."""
        for _ in range(_MOST_REPEATS):
            before, result = self.changes, job()
            if self.changes == before:
                return result
        raise FitError(
            "The likelihood keeps rising, so there is no best fit. Bound the parameters that the "
            "data cannot determine."
        )

    def _below_free(self, fits: Fits, minimum: Minimum) -> Tensor:
        """Return the lowest conditional fit of each row whose free fit one of them beats."""
        free = self.free.value.nan_to_num(math.inf, math.inf)[fits.row]
        below = (minimum.value < free - _DISORDER - 1e-12 * minimum.value.abs()).nonzero()[:, 0]
        if not len(below):
            return below
        # A held value outside the free fit's bounds may well be better. A free fit that has failed
        # again and again is given up.
        rows, point = fits.row[below], minimum.point[below]
        inside = ((point >= self.fits.low[rows]) & (point <= self.fits.high[rows])).all(1)
        inside &= self.free.value[rows].isfinite() | (self.stamp[rows] < _MOST_REPEATS)
        return below[inside][lowest_of_each(rows[inside], minimum.value[below[inside]])]

    def _replace_free(self, fits: Fits, minimum: Minimum) -> None:
        """Let free fits go on from the conditional minima that beat them."""
        if len(below := self._below_free(fits, minimum)):
            rows = fits.row[below]
            self.fitter.replace(self.fits, self.free, rows, minimum.point[below])
            self.changed(rows)

    def _share(self, fits: Fits, minimum: Minimum, pairs: Tensor) -> None:
        """Let fits try their neighbours' minima until none improves."""
        rows, sources = torch.cat([pairs, pairs.flip(0)], 1)
        fresh = minimum.value[sources].isfinite()
        for _ in range(len(minimum.value)):
            if not fresh.any():
                break
            starts = minimum.point[sources[fresh]]
            fresh = torch.isin(sources, self.fitter.restart(fits, minimum, rows[fresh], starts))
