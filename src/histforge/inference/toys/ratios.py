"""Test statistics on rows of toy data. Each is a function for an `Ensemble`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from histforge.inference.fitter import Fits, Fitter, twice_difference
from histforge.inference.hypothesis import out_of_order
from histforge.solver import Minimum, minimise

# The columns of what a statistic returns. Only `ProfileRatio` has the last.
VALUE, RETRIED, BEST = range(3)
# The Newton decrement at which a toy's fit stops. Its value is then good to a small part of this.
TOLERANCE = 1e-5


@dataclass(frozen=True, kw_only=True)
class ToyStatistic:
    """What the fits of toys learn from those of the observed data.

    Attributes:
        start: Where they start, shape (parameter,): best the point at which the toys are drawn.
        basins: Other minima that each toy should try, shape (minimum, parameter).
    """

    start: Tensor
    basins: Tensor | None = None
    tolerance: float = TOLERANCE

    def fit(self, fitter: Fitter, fits: Fits) -> tuple[Minimum, Tensor]:
        """Return the global minima, and which of them needed a second attempt."""
        minimum = minimise(fitter.problem(fits), fits.start, tolerance=self.tolerance)
        retried = minimum.value.isnan()
        if len(rows := (~minimum.value.isfinite()).nonzero()[:, 0]):
            cold = fits.rows(rows)._replace(start=fitter.model.init.expand(len(rows), -1))
            minimum[rows] = fitter.run(cold, search=False)
        fitter.search(fits, minimum)
        if self.basins is not None and fitter.global_search:
            rows = torch.arange(len(fits.data), device=fits.data.device)
            starts = self.basins.repeat(len(rows), 1)
            fitter.restart(fits, minimum, rows.repeat_interleave(len(self.basins)), starts)
        return minimum, retried


@dataclass(frozen=True, kw_only=True)
class ProfileRatio(ToyStatistic):
    """−2 ln λ of Cowan et al., arXiv:1007.1727, for some parameters held at values.

    Attributes:
        columns: The tested parameters; `values` holds one value for each.
        low: The bounds of the free fit, shape (parameter,), with `high`.
        one_sided: Whether a best fit above the tested value gives 0.
        slope: How all parameters follow the tested ones along the profile, (tested, parameter).
    """

    columns: Tensor
    values: Tensor
    low: Tensor
    high: Tensor
    one_sided: bool = False
    slope: Tensor | None = None

    def __call__(self, fitter: Fitter, data: Tensor) -> Tensor:
        fits = fitter.fits(data, self.start[None])
        fits = fits._replace(
            low=self.low.expand_as(fits.start), high=self.high.expand_as(fits.start)
        )
        free, retried = self.fit(fitter, fits)
        value = torch.zeros_like(free.value).where(free.value.isfinite(), math.nan)
        # The other rows are 0 whatever a conditional fit would find, unless it finds a new basin.
        needed = ~self._vanishes(free.point) | (free.rival >= 0)
        if len(rows := (needed & free.value.isfinite()).nonzero()[:, 0]):
            part = free[rows]
            value[rows], again = self._ratio(fitter, fits.rows(rows), part)
            free.point[rows] = part.point
            retried[rows] |= again
        return torch.cat([torch.stack([value, retried], 1), free.point[:, self.columns]], 1)

    def _vanishes(self, point: Tensor) -> Tensor:
        best = point[:, self.columns]
        return (best >= self.values if self.one_sided else best == self.values).all(1)

    def _ratio(self, fitter: Fitter, fits: Fits, free: Minimum) -> tuple[Tensor, Tensor]:
        """Return the statistic and the retries, and mend in place a free fit that is beaten."""
        start = free.point
        if self.slope is not None:
            start = torch.addmm(start, self.values - start[:, self.columns], self.slope)
        low, high = (
            bound.index_copy(0, self.columns, self.values).expand_as(start)
            for bound in (self.low, self.high)
        )
        held = fits._replace(start=start, low=low, high=high)
        tested, retried = self.fit(fitter, held)
        beaten = out_of_order(tested.value + self.tolerance, free.value)
        if len(rows := (beaten | (tested.rival >= 0)).nonzero()[:, 0]):
            moved = fitter.restart(fits, free, rows, tested.point[rows])
            if len(moved):
                fitter.restart(held, tested, moved, free.point[moved])
        if len(rows := out_of_order(tested.value + self.tolerance, free.value).nonzero()[:, 0]):
            free[rows] = fitter.run(fits.rows(rows)._replace(start=tested.point[rows]))
        value = twice_difference(tested.value, free.value)
        return value.masked_fill(self._vanishes(free.point) & value.isfinite(), 0.0), retried


@dataclass(frozen=True, kw_only=True)
class SimpleRatio(ToyStatistic):
    """−2 ln of the likelihood at the `null` value of the POI over that at the `alternative` one.

    Attributes:
        profiled: Whether the nuisance parameters are fitted under each hypothesis, as at the
            Tevatron, or stay at their nominal values, as at LEP.
    """

    null: float
    alternative: float
    profiled: bool

    def __call__(self, fitter: Fitter, data: Tensor) -> Tensor:
        model = fitter.model
        fits = fitter.fits(data, self.start[None] if self.profiled else None)
        values, retried = [], torch.zeros_like(data[:, 0], dtype=torch.bool)
        for mu in (self.null, self.alternative):
            held = fits.fixing(model.poi_index, mu)
            if self.profiled:
                minimum, again = self.fit(fitter, held)
                values.append(minimum.value)
                retried |= again
            else:
                points = held.start.clamp(held.low, held.high)
                chunks = zip(points.split(model.chunk), data.split(model.chunk), strict=True)
                values.append(torch.cat([model.half_deviance(*chunk) for chunk in chunks]))
        return torch.stack([2 * (values[0] - values[1]), retried], 1)
