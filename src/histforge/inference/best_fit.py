"""The best fit to the observed data, from which every interval and diagnostic starts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import torch
from torch import Tensor

from histforge.errors import InputError
from histforge.inference.covariance import Covariance, covariance_of
from histforge.inference.fitter import Fits, Fitter
from histforge.inference.profile import Profile
from histforge.model import Model
from histforge.solver import Minimum

Bounds = Mapping[str, tuple[float | None, float | None]]

# A slope against a bound, in units of the parameter's own σ, that is more than rounding.
_PRESSED = 1e-4
# A slope that stands for an infinite one, as at the cusp of a square root.
_CUSP = 1e12


class BestFit(Profile):
    """The profile of a model's own data, with its covariance. Use it inside `model.running()`.

    Args:
        bounds: More bounds by name, as in `Model.with_parameters`.
        measured: The parameters that must be free. A POI that the model fixes is released.
    """

    def __init__(
        self,
        model: Model,
        bounds: Bounds | None = None,
        global_search: bool = True,
        measured: Sequence[int] = (),
    ) -> None:
        held = {model.names[column] for column in measured if model.fixed[0, column]}
        release = dict.fromkeys(held & {model.poi})
        self.model = model.with_parameters(release, bounds) if release or bounds else model
        fitter = Fitter(self.model, global_search)
        fits = fitter.fits()
        self.low, self.high = fits.low[0], fits.high[0]
        self.floating = self.low < self.high
        for column in measured:
            if not self.floating[column]:
                cause = f"{model.names[column]!r} is fixed, so it cannot be measured"
                raise InputError.of(cause, "Release it, or name another parameter")
        self._measured = [*measured] or [i for i, x in enumerate(model.names) if x == model.poi]
        super().__init__(fitter, fits)
        self._require_solution()

    @property
    def point(self) -> Tensor:
        """The parameters, shape (parameter,)."""
        return self.free.point[0]

    @property
    def value(self) -> Tensor:
        """The half deviance, shape (1,)."""
        return self.free.value

    @property
    def at_bound(self) -> Tensor:
        """Which floating parameters ended on a bound."""
        return self.floating & ((self.point <= self.low) | (self.point >= self.high))

    @cached_property
    def hessian(self) -> Tensor:
        """The Hessian of the NLL."""
        return self.model.expand(self.free.point, self.fits.data).hessian()[0]

    @cached_property
    def covariance(self) -> Covariance:
        """That with nothing frozen; see `covariance_given`."""
        return self.covariance_given(torch.zeros_like(self.floating))

    @cached_property
    def uncertainties(self) -> Tensor:
        """0 for a fixed parameter, infinite for an undetermined one, NaN where there is none."""
        sigma = self.covariance.sigma.where(self.floating, 0.0)
        if (held := self.floating & (self.covariance.unit == 0)).any():
            # One that is held on its bound gets what it would have with the bound removed.
            own = self._inverse(self.floating & (self.free.gradient[0].abs() < _CUSP)).sigma
            sigma = own.where(own.isfinite() & (own > 0), math.nan).where(held, sigma)
        return sigma

    def covariance_given(self, frozen: Tensor) -> Covariance:
        """Return the covariance, given that some parameters are held.

        So are those that the fit presses against a bound, where a parabola says nothing. A measured
        one is spared that if it has a finite uncertainty.
        """
        varied = self.floating & ~frozen
        if not (pressed := self.at_bound).any():
            return self._inverse(varied)
        slope = self.free.gradient[0].abs()
        pressed &= slope > _PRESSED * self.hessian.diagonal().abs().sqrt() + 1e-20
        spared = torch.zeros_like(pressed)
        spared[self._measured] = True
        if (spared := spared & pressed & varied & (slope < _CUSP)).any():
            covariance = self._inverse(varied & (spared | ~pressed))
            if covariance.sigma[spared].isfinite().all():
                return covariance
        return self._inverse(varied & ~pressed)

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
        return self.holding(self.fits.row.expand(len(start)), mask, start)

    def predicted(self, columns: Tensor, values: Tensor) -> Fits:
        """Return fits that hold some columns at values, started where a parabola would end.

        Both arguments have the shape (fit, held parameter).
        """
        covariance = self.covariance.matrix
        block = covariance[columns.unsqueeze(2), columns.unsqueeze(1)]
        force = torch.linalg.solve_ex(block, values - self.point[columns]).result
        shift = (force.unsqueeze(2) * covariance[columns]).sum(1).nan_to_num(0, 0, 0)
        # Far from the minimum the parabola misleads more than it helps.
        sigmas = (force * (values - self.point[columns])).sum(1, keepdim=True).sqrt()
        shift = shift * (3 / sigmas).nan_to_num(1).clamp(max=1)
        start = (self.point + shift).clamp(self.low, self.high).scatter(1, columns, values)
        return self.held(torch.zeros_like(start, dtype=torch.bool).scatter(1, columns, True), start)

    def nearest(self, fits: Fits) -> Minimum:
        return self.explained(fits, super().nearest(fits))

    def lowest(
        self, fits: Fits, nearest: Minimum | None = None, neighbours: Tensor | None = None
    ) -> Minimum:
        return self.explained(fits, super().lowest(fits, nearest, neighbours))

    def explained(self, fits: Fits, minimum: Minimum) -> Minimum:
        """Make the minima infinite, in place, where a fit failed since no yields are possible."""
        for row in minimum.value.isnan().nonzero()[:, 0].tolist():
            point, data = minimum.point[row : row + 1], fits.data[row : row + 1]
            slack = self.model.slack(point, data)
            if self.model.diagnose(point, data) or (slack is not None and (slack < 0).any()):
                minimum.value[row] = math.inf
        return minimum

    def changed(self, rows: Tensor) -> None:
        super().changed(rows)
        for stale in ("hessian", "covariance", "uncertainties") if len(rows) else ():
            vars(self).pop(stale, None)
        self._require_solution()

    def named(self, mask: Tensor) -> tuple[str, ...]:
        """Return the names of the masked parameters."""
        return tuple(self.model.names[index] for index in mask.nonzero()[:, 0].tolist())

    def notes(self, reach: float = -math.inf) -> tuple[str, ...]:
        """Return what a reader should know of the fits, and of a POI that reaches so far."""
        model, notes = self.model, []
        if names := self.named(self.at_bound):
            notes.append(f"The best fit lies on a bound of {', '.join(names)}.")
        if others := [name for name in self.fitter.at_bound() if name not in names]:
            notes.append(f"A conditional fit ended on a bound of {', '.join(others)}.")
        if model.poi in model.names and self.floating[column := model.names.index(model.poi)]:
            declared = float(model.high[0, column])
            if max(reach, float(self.point[column])) > declared:
                notes.append(
                    f"The result for {model.poi} goes past its declared bound of {declared:g}, "
                    "which is only a search range. If the bound is physical, give it with bounds= "
                    "or --bound."
                )
        return tuple(notes)

    def covariance_notes(self) -> tuple[str, ...]:
        """Return `notes`, and what a reader should know of the uncertainties."""
        if self.covariance.matrix.diagonal().isnan().any():
            remark = "The Hessian is not positive definite, so it gives no uncertainties."
            return *self.notes(), remark
        held = self.floating & (self.covariance.unit == 0)
        remarks = (
            ("The data do not determine these parameters", self.covariance.undetermined),
            ("Other uncertainties hold these parameters on their bounds", held),
        )
        found = [f"{text}: {', '.join(self.named(mask))}." for text, mask in remarks if mask.any()]
        return *self.notes(), *found

    def _inverse(self, varied: Tensor) -> Covariance:
        def information() -> Tensor:
            point = self.free.point
            return self.model.expand(point, self.model.expected_data(point)).hessian()[0]

        return covariance_of(self.hessian, varied, information)

    def _require_solution(self) -> None:
        self.fitter.require(self.fits, self.free, "the fit")
        self.fitter.raise_failure()
