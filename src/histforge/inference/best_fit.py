"""The global best fit, from which every interval and diagnostic starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import product
from typing import TypeVar

import torch
from torch import Tensor

from histforge.errors import FitError, InputError
from histforge.inference.fit import invert_definite, invert_hessian
from histforge.inference.fitter import Fits, Fitter
from histforge.inference.hypothesis import out_of_order
from histforge.model import Model
from histforge.solver import Minimum

Bounds = Mapping[str, tuple[float | None, float | None]]
T = TypeVar("T")

_MAX_REFITS = 8
# Enough curvature, relative to the diagonal, to give a flat direction a huge but finite variance.
_RIDGE = 1e-9


class _Beaten(Exception):
    """A conditional fit has found a lower minimum than the free one."""


class BestFit:
    """The free fit of a model, and conditional fits near it. Use it inside `model.running()`.

    Attributes:
        declared: The POI's upper bound that was lifted as a mere search range; else infinite.

    Args:
        bounds: Physical bounds by name. The POI has an upper bound only if it is named here.
        measured: The parameters that must be free. A POI that the model fixes is released.
    """

    def __init__(
        self,
        model: Model,
        bounds: Bounds | None = None,
        global_search: bool = True,
        measured: Sequence[int] = (),
    ) -> None:
        self.declared = math.inf
        release = {}
        bounds = dict(bounds or {})
        if model.poi in model.names:
            column = model.names.index(model.poi)
            if model.poi not in bounds:
                self.declared = float(model.high[0, column])
                bounds[model.poi] = (float(model.low[0, column]), None)
            release = {model.poi: None} if column in measured else {}
        self.model = model = model.with_parameters(release, bounds)
        self.fitter = Fitter(model, global_search)
        self.fits = self.fitter.fits()
        self.low, self.high = self.fits.low[0], self.fits.high[0]
        self.free = self.low < self.high
        for column in measured:
            if not self.free[column]:
                cause = f"{model.names[column]!r} is fixed, so it cannot be measured"
                raise InputError.of(cause, "Release it, or name another parameter")
        self._fit(self.fits)

    @cached_property
    def hessian(self) -> Tensor:
        """The Hessian of the NLL."""
        return self.model.expand(self.minimum.point, self.fits.data).hessian()[0]

    @cached_property
    def covariance(self) -> Tensor:
        """The covariance with nothing frozen; see `covariance_given`."""
        return self.covariance_given(torch.zeros_like(self.free))

    @cached_property
    def uncertainties(self) -> Tensor:
        """0 for a fixed parameter, infinite along a flat direction, NaN where there is none."""
        sigma = self.covariance.diagonal().sqrt()
        flat = torch.zeros_like(self.free)
        # Only a variance far above that of the parameter alone can be an infinite one.
        inflation = self.covariance.diagonal() * self.hessian.diagonal()
        if not ((inflation > 0) & (inflation < 1e6))[self.free].all():
            flat = invert_hessian(self.hessian, self.free).diagonal().isinf()
        return sigma.masked_fill(self.free & (sigma == 0), math.nan).masked_fill(flat, math.inf)

    @property
    def at_bound(self) -> Tensor:
        """Which free parameters ended on a bound."""
        return self.free & ((self.point <= self.low) | (self.point >= self.high))

    def covariance_given(self, frozen: Tensor) -> Tensor:
        """Return a covariance to compute with, given that some parameters are held.

        It is that of `fit` where the Hessian is positive definite. Flat directions get a huge
        variance. If the Hessian curves down, the parameters on a bound are held too; if it still
        does, every entry is NaN.
        """
        size = self.hessian.diagonal().abs()
        free = self.free & ~frozen & (size > 1e-40)
        for varied, ridge in product((free, free & ~self.at_bound), (0.0, _RIDGE)):
            hessian = self.hessian + torch.diag(ridge * size) if ridge else self.hessian
            if (covariance := invert_definite(hessian, varied)) is not None:
                return covariance
        return torch.full_like(self.hessian, math.nan)

    def check_range(self, column: int, values: Iterable[float]) -> None:
        """Refuse values of a parameter that lie outside its bounds."""
        low, high = float(self.low[column]), float(self.high[column])
        for value in values:
            if not (low <= value <= high and math.isfinite(value)):
                raise InputError.of(
                    f"{self.model.names[column]} = {value:g} is outside [{low:g}, {high:g}]",
                    "Give a finite value inside the bounds, or widen them with bounds= or --bound",
                )

    def held(self, mask: Tensor, start: Tensor) -> Fits:
        """Return fits that keep the masked parameters where they start. Both are (fit, column)."""
        fits = self.fitter.fits(start=start)
        return fits._replace(low=start.where(mask, fits.low), high=start.where(mask, fits.high))

    def predicted(self, columns: Tensor, values: Tensor) -> Fits:
        """Return fits that hold some columns at values, started where a parabola would end.

        Both arguments have the shape (fit, held parameter).
        """
        covariance = self.covariance
        block = covariance[columns.unsqueeze(2), columns.unsqueeze(1)]
        force = torch.linalg.solve_ex(block, values - self.point[columns]).result
        shift = (force.unsqueeze(2) * covariance[columns]).sum(1).nan_to_num(0, 0, 0)
        # Far from the minimum the parabola misleads more than it helps.
        sigmas = (force * (values - self.point[columns])).sum(1, keepdim=True).sqrt()
        shift = shift * (3 / sigmas).nan_to_num(1).clamp(max=1)
        start = (self.point + shift).clamp(self.low, self.high).scatter(1, columns, values)
        return self.held(torch.zeros_like(start, dtype=torch.bool).scatter(1, columns, True), start)

    def run(self, fits: Fits, *, search: bool = True) -> Minimum:
        """Return conditional minima: infinite where no yields are possible, NaN on a failure."""
        return self.checked(fits, self.fitter.run(fits, search=search))

    def checked(self, fits: Fits, minimum: Minimum) -> Minimum:
        """Tell impossible points from failures, and start over if one beats the free fit."""
        for row in minimum.value.isnan().nonzero()[:, 0].tolist():
            point, data = minimum.point[row : row + 1], fits.data[row : row + 1]
            slack = self.model.slack(point, data)
            if self.model.diagnose(point, data) or (slack is not None and (slack < 0).any()):
                minimum.value[row] = math.inf
        inside = ((minimum.point >= self.low) & (minimum.point <= self.high)).all(1)
        own_data = (fits.data == self.fits.data).all(1)
        lower = out_of_order(minimum.value + 1e-6, self.value) & inside & own_data
        if lower.any() and self.fitter.global_search:
            raise _Beaten(minimum.point[minimum.value.where(lower, math.inf).argmin()])
        return minimum

    def release(self, points: Tensor) -> None:
        """Repeat the free fit from other points, and start over if it ends lower."""
        rows = self.fits.members.expand(len(points))
        trial = self.minimum[self.fits.members]
        self.fitter.restart(self.fits, trial, rows, points)
        self.checked(self.fits, trial)

    def settled(self, job: Callable[[], T]) -> T:
        """Return what a job makes of conditional fits, once none of them beats the free fit."""
        for _ in range(_MAX_REFITS):
            try:
                return job()
            except _Beaten as beaten:
                self._fit(self.fits._replace(start=beaten.args[0].unsqueeze(0)))
        raise FitError(
            "The likelihood keeps rising, so there is no best fit. Bound the parameters that the "
            "data cannot determine."
        )

    def named(self, mask: Tensor) -> tuple[str, ...]:
        """Return the names of the masked parameters."""
        return tuple(self.model.names[index] for index in mask.nonzero()[:, 0].tolist())

    def notes(self, reach: float = -math.inf) -> tuple[str, ...]:
        """Return what a reader should know of the best fit, and of a POI that reaches so far."""
        notes = []
        if names := self.named(self.at_bound):
            notes.append(f"The best fit lies on a bound of {', '.join(names)}.")
        poi = self.model.poi
        if poi in self.model.names:
            reach = max(reach, float(self.point[self.model.names.index(poi)]))
        if reach > self.declared:
            notes.append(
                f"The result for {poi} goes past its declared bound of {self.declared:g}, which "
                "is only a search range. If the bound is physical, give it with bounds= or --bound."
            )
        return tuple(notes)

    def covariance_notes(self) -> tuple[str, ...]:
        """Return `notes`, and what a reader should know of the uncertainties."""
        if self.covariance.isnan().any():
            remark = "The Hessian is not positive definite, so it gives no uncertainties."
            return *self.notes(), remark
        remarks = (
            ("The data do not determine these parameters", self.uncertainties.isinf()),
            ("Uncertainties hold these parameters on their bounds", self.uncertainties.isnan()),
        )
        found = [f"{text}: {', '.join(self.named(mask))}." for text, mask in remarks if mask.any()]
        return *self.notes(), *found

    def _fit(self, fits: Fits) -> None:
        self.minimum = self.fitter.run(fits)
        self.fitter.require(fits, self.minimum, "the fit")
        self.fitter.raise_failure()
        self.point, self.value = self.minimum.point[0], self.minimum.value
        for stale in ("hessian", "covariance", "uncertainties"):
            vars(self).pop(stale, None)


def share_basins(fitter: Fitter, fits: Fits, minimum: Minimum, pairs: Tensor) -> None:
    """Let fits try their neighbours' minima until none improves. `pairs` is (2, pair)."""
    rows, sources = torch.cat([pairs, pairs.flip(0)], 1)
    fresh = minimum.value[sources].isfinite()
    for _ in range(len(minimum.value) if fitter.global_search else 0):
        if not fresh.any():
            break
        improved = fitter.restart(fits, minimum, rows[fresh], minimum.point[sources[fresh]])
        fresh = torch.isin(sources, improved)
