"""The basins that fits have found, kept for related fits to try."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from histforge.inference.fitter import Fits
from histforge.solver import Minimum
from histforge.solver.search import DISTINCT, lowest_of_each, separation

_KEPT = 6


class Basins:
    """For each family of likelihoods, the latest points in different basins.

    A family is one signal or one toy, so nobody's result depends on its neighbours in a batch.

    Args:
        family: That of each row of a profile, counted from 0.
        common: Points that every family starts with, shape (basin, parameter).
    """

    def __init__(self, family: Tensor, common: Tensor | None = None) -> None:
        self._family, self._added = family, torch.zeros_like(family)
        self._points: Tensor | None = None
        if common is not None and len(common := common[:_KEPT]):
            self._storage(common)[:, : len(common)] = common
            self._added += len(common)

    def of(self, family: int) -> Tensor | None:
        """Return the points of one family, if there are any."""
        if self._points is None or not (count := int(self._added[family])):
            return None
        return self._points[family, :count]

    def has_any(self, rows: Tensor) -> Tensor:
        """Return which rows of the profile have several minima."""
        return self._added[self._family[rows]] > 0

    def add(self, fits: Fits, minimum: Minimum) -> None:
        """Keep the minima of the families that have several, unless their basins are known."""
        found = minimum.value.isfinite()
        if (
            not len(twice := ((minimum.rival >= 0) & found).nonzero()[:, 0])
            and self._points is None
        ):
            return
        several = (self._added > 0).index_fill_(0, self._family[fits.row[twice]], True)
        rows = (several[self._family[fits.row]] & found).nonzero()[:, 0]
        points = torch.cat([minimum.other[twice], minimum.point[rows]])
        rows, stored = torch.cat([twice, rows]), self._storage(points)
        family, free = self._family[fits.row[rows]], fits.low[rows] < fits.high[rows]
        order = torch.arange(len(rows), device=rows.device)
        for _ in range(_KEPT):
            new = _differ(stored[family[order]], points[order], free[order]).all(1)
            if not len(order := order[new]):
                break
            first = order[lowest_of_each(family[order], order)]
            stored[family[first], self._added[family[first]] % _KEPT] = points[first]
            self._added[family[first]] += 1

    def untried(self, fits: Fits, minimum: Minimum, tried: Tensor) -> tuple[Tensor, Tensor]:
        """Return fits and starts for them in basins that they do not know.

        Args:
            tried: By fit, how many additions to its family it has seen. It is brought up to date.
        """
        if self._points is None:
            return fits.row[:0], fits.start[:0]
        family = self._family[fits.row]
        added, slots = self._added[family, None], torch.arange(_KEPT, device=family.device)
        rows = (added[:, 0] > tried).nonzero()[:, 0]
        points, free = self._points[family[rows]], fits.low[rows] < fits.high[rows]
        wanted = (added[rows] - 1 - slots) % _KEPT < added[rows] - tried[rows, None]
        wanted &= _differ(points, minimum.point[rows], free) | minimum.value[rows, None].isnan()
        wanted &= _differ(points, minimum.other[rows], free) | (minimum.rival[rows, None] < 0)
        tried.copy_(added[:, 0])
        row, slot = wanted.nonzero().T
        return rows[row], points[row, slot]

    def _storage(self, like: Tensor) -> Tensor:
        if self._points is None:
            size = (int(self._family.max()) + 1, _KEPT, like.shape[1])
            self._points = like.new_full(size, math.inf)
        return self._points


def _differ(stored: Tensor, point: Tensor, free: Tensor) -> Tensor:
    """Return which of each row's stored points lie elsewhere than its own, in what is free."""
    apart = separation(stored, point.unsqueeze(1)) > DISTINCT
    return (apart & free.unsqueeze(1)).any(2)
