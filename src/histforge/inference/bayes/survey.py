"""What fits say of a posterior before any chain runs: its modes, their shapes, and its tails."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from histforge.errors import InputError
from histforge.inference.bayes.priors import Prior, log_prior
from histforge.inference.bayes.target import Target
from histforge.inference.fitter import Fits, Fitter
from histforge.solver import Minimum, Penalty, minimise

# These are heights above the minimum of −ln(likelihood × prior). A plateau at height h holds
# about exp(−h) of the posterior for each e-fold of the POI, without end.
_NEGLIGIBLE, _IMPROPER, _WORTH_A_VISIT = 20.0, 9.0, 6.0
_RUNGS, _RUNG_FACTOR = 12, 3.0
_MOST_BASINS = 7
# Minima that lie within this many squared standard deviations of each other are one basin.
_SAME_BASIN = 1.0


class Landmarks(NamedTuple):
    """Gaussians that each resemble one part of the posterior, the best fit's first.

    Attributes:
        centre: Shape (landmark, position).
        root: The symmetric roots of the covariances in units of `unit`, and `inverse` of those.
        height: Of each centre above the first.
    """

    centre: Tensor
    unit: Tensor
    root: Tensor
    inverse: Tensor
    log_volume: Tensor
    height: Tensor


class Survey:
    """The fits around one posterior. Raises if it is improper, or if the best fit fails.

    Attributes:
        notes: What the user should know of the tails.
    """

    def __init__(self, fitter: Fitter, fits: Fits, prior: Prior) -> None:
        model = fitter.model
        self.fitter, self.column = fitter, model.poi_index
        self.best = fitter.run(fits)
        fitter.require(fits, self.best, "the fit")
        fitter.raise_failure()
        hessian = self._hessians(fits, self.best.point)
        self.fits = fits = self._without_inert(fits, hessian[0])
        alone, marginal = self._widths(hessian[0])
        self._width = float(marginal[self.column].minimum(30 * alone[self.column]))
        self._log_prior = log_prior(prior, model, fits, self.best.point, self._width)
        softness = (alone * marginal.minimum(30 * alone)).sqrt()
        self.target = Target(model, fits, softness, self._log_prior)
        self._unit = softness[self.target.columns]
        self.notes: list[str] = []
        rungs = self._follow_tail(1.0) + self._follow_tail(-1.0)
        self.landmarks = self._landmarks(hessian, self._other_minima(), rungs)

    def _hessians(self, fits: Fits, points: Tensor) -> Tensor:
        """Return Hessians, stiffened where a bound, not the curvature, ends the posterior."""
        found = []
        for point in points.split(1):
            expansion = self.fitter.model.expand(point, fits.data)
            # A slope against a bound or an inequality makes an exponential of that width.
            steep = expansion.gradient.square()
            steep[:, self.column] *= point[0, self.column] == self.best.point[0, self.column]
            box = (12 / (fits.high - fits.low).square()).nan_to_num(posinf=0.0)
            hessian = expansion.hessian() + torch.diag_embed(steep / 4 + box)
            found.append(hessian.nan_to_num(0.0, 0.0, 0.0))
        return torch.cat(found)

    def _without_inert(self, fits: Fits, hessian: Tensor) -> Fits:
        """Hold unbounded parameters that act on nothing: they would wander off for ever."""
        inert = (hessian.diagonal().abs() < 1e-60) & (fits.low < fits.high)
        inert[:, self.column] = False
        if not inert.any():
            return fits
        point = self.best.point
        moved = (point + 0.01 * (1 + point.abs())).clamp(fits.low, fits.high)
        inert &= self.fitter.model.expand(moved, fits.data).gradient.abs() < 1e-30
        return fits._replace(low=point.where(inert, fits.low), high=point.where(inert, fits.high))

    def _widths(self, hessian: Tensor) -> tuple[Tensor, Tensor]:
        """Return each parameter's standard deviation with the others held, and with them free."""
        free = (self.fits.low < self.fits.high)[0]
        size = hessian.diagonal().abs()
        alone = size.where(size > 1e-60, 1.0).rsqrt()
        scaled = hessian * (alone * free) * (alone * free).unsqueeze(1) + torch.diag(~free)
        values, vectors = torch.linalg.eigh(scaled)
        variance = (vectors.square() / values.abs().clamp(min=1e-8)).sum(1)
        return alone, alone * variance.sqrt()

    def _follow_tail(self, direction: float) -> list[tuple[Tensor, float]]:
        """Follow the profile outwards, and return its points in a heavy tail with their heights."""
        best, poi = float(self.best.point[0, self.column]), self.fitter.model.poi
        end = float((self.fits.high if direction > 0 else self.fits.low)[0, self.column])
        rungs: list[tuple[Tensor, float]] = []
        point, height, value = self.best.point, 0.0, best
        for rung in range(_RUNGS):
            distance = 3 * self._width * _RUNG_FACTOR**rung
            if distance >= abs(end - best):
                return rungs
            value = best + direction * distance
            fits = self.fits._replace(start=point).fixing(self.column, value)
            # A near rung only leads to the next, so there a local minimum will do.
            minimum = self.fitter.run(fits, search=rung > 0)
            if minimum.value.isnan().any():
                break
            point, height = minimum.point, self._height(minimum, value)
            if height > _NEGLIGIBLE and rung > 0:
                return rungs
            if height < _WORTH_A_VISIT and rung > 0:
                rungs.append((point, height))
        if math.isinf(end) and height < _IMPROPER:
            raise InputError.of(
                f"the posterior is improper, so no limit exists: nuisance parameters hide the "
                f"signal, and at {poi} = {value:.3g} the likelihood times the prior is still "
                f"{math.exp(-max(height, 0.0)):.2g} of its peak",
                "Give the prior a range, with prior_range=(0, HIGH) or --prior-range 0:HIGH",
            )
        if math.isinf(end):
            self.notes.append(
                f"Far out in {poi} the likelihood levels out at {math.exp(-height):.1g} of its "
                "peak. That tail is left out, as any plausible prior range would do."
            )
        return rungs

    def _height(self, minimum: Minimum, value: float) -> float:
        height = float(minimum.value[0] - self.best.value[0])
        if self._log_prior is None:
            return height
        best = float(self.best.point[0, self.column])
        near = best + math.copysign(self._width, value - best)
        values = self.fitter.model.tensor([near, value]).cpu().numpy()
        at_near, at_value = self._log_prior(values).tolist()
        return math.inf if at_value == -math.inf else height + max(at_near, -700.0) - at_value

    def _other_minima(self) -> Minimum:
        """Return where the restarts of the global search lead, the lowest first."""
        problem, best, penalty = self.fitter.problem(self.fits), self.best, None
        row = torch.zeros_like(best.rival)
        if not self.fitter.second_minimum():
            return best[:0]
        if problem.inequalities:
            penalty = Penalty(best.multiplier, torch.ones_like(best.multiplier), best.multiplier)
        expansion = problem.expand(row, best.point, penalty, None)
        restarts = expansion.restarts(problem.low, problem.high, row == 0)
        if restarts is None:
            return best[:0]
        found = minimise(problem, restarts.point, restarts.owner, 1e-4)
        found = found[found.value < best.value + _IMPROPER]
        return found[found.value.argsort()]

    def _landmarks(
        self, hessian: Tensor, minima: Minimum, rungs: list[tuple[Tensor, float]]
    ) -> Landmarks:
        points, heights = [self.best.point], [0.0]
        for point, value in zip(minima.point, minima.value.tolist(), strict=True):
            offsets = torch.cat(points) - point
            distinct = ((offsets @ hessian[0]) * offsets).sum(1).abs().min() > _SAME_BASIN
            if distinct and len(points) < _MOST_BASINS:
                points.append(point.unsqueeze(0))
                heights.append(value - float(self.best.value[0]))
        point = torch.cat(points + [point for point, _ in rungs])
        if len(point) > 1:
            hessian = torch.cat([hessian, self._hessians(self.fits, point[1:])])
        # A rung stands for the stretch of the tail up to its neighbours.
        stretch = 0.4 * (point - point[:1])[len(points) :, self.column]
        hessian[len(points) :, self.column, self.column] += stretch**-2
        centre, unit = point[:, self.target.columns], self._unit
        precision = self.target.precision(centre, hessian) * unit * unit.unsqueeze(1)
        values, vectors = torch.linalg.eigh(precision)
        # The best fit's Gaussian guides every chain, and must not be wide along a flat direction.
        width = values.abs().clamp(min=1e-16).rsqrt()
        width[0].clamp_(max=1e3)
        return Landmarks(
            centre,
            unit,
            (vectors * width.unsqueeze(1)) @ vectors.mT,
            (vectors / width.unsqueeze(1)) @ vectors.mT,
            width.log().sum(1),
            self.fitter.model.tensor(heights + [height for _, height in rungs]),
        )
