"""Test statistics on rows of toy data. Each is a function for an `Ensemble`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from histforge.inference.basins import Basins
from histforge.inference.fitter import Fits, Fitter
from histforge.inference.profile import Profile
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

    def nearest(self, fitter: Fitter, fits: Fits) -> tuple[Minimum, Tensor]:
        """Return the local minima, and which of them needed a second attempt."""
        minimum = minimise(fitter.problem(fits), fits.start, tolerance=self.tolerance)
        retried = minimum.value.isnan()
        if len(rows := (~minimum.value.isfinite()).nonzero()[:, 0]):
            cold = fits.rows(rows)._replace(start=fitter.model.init.expand(len(rows), -1))
            minimum[rows] = fitter.run(cold, search=False)
        return minimum, retried

    def profile(self, fitter: Fitter, fits: Fits) -> tuple[Profile, Tensor]:
        """Return the profile of each toy, and which free fits needed a second attempt."""
        free, retried = self.nearest(fitter, fits)
        profile = Profile(fitter, fits, fitter.search(fits, free), Basins(fits.row, self.basins))
        profile.try_basins()
        return profile, retried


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
        profile, retried = self.profile(fitter, fits)
        free = profile.free
        value = torch.zeros_like(free.value)
        # The other rows are 0 whatever a conditional fit would find, unless it finds a new basin.
        needed = ~self._vanishes(free.point) | (free.rival >= 0)
        if len(rows := (needed & free.value.isfinite()).nonzero()[:, 0]):
            held = self._held(profile, rows)
            tested, again = self.nearest(fitter, held)
            value[rows] = profile.rise(held, profile.lowest(held, tested))
            retried[rows] |= again
        value = value.masked_fill(self._vanishes(free.point) & value.isfinite(), 0.0)
        value = value.where(free.value.isfinite(), math.nan)
        return torch.cat([torch.stack([value, retried], 1), free.point[:, self.columns]], 1)

    def _vanishes(self, point: Tensor) -> Tensor:
        best = point[:, self.columns]
        return (best >= self.values if self.one_sided else best == self.values).all(1)

    def _held(self, profile: Profile, rows: Tensor) -> Fits:
        start = profile.free.point[rows]
        if self.slope is not None:
            start = torch.addmm(start, self.values - start[:, self.columns], self.slope)
        start[:, self.columns] = self.values
        held = torch.zeros_like(self.low, dtype=torch.bool).index_fill_(0, self.columns, True)
        return profile.holding(rows, held, start)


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
        fits = fitter.fits(data, self.start[None])
        values, retried = [], torch.zeros_like(data[:, 0], dtype=torch.bool)
        for mu in (self.null, self.alternative):
            held = fits.fixing(model.poi_index, mu)
            if self.profiled:
                profile, again = self.profile(fitter, held)
                values.append(profile.free.value)
                retried |= again
            else:
                points = model.prefit_point(mu).expand(len(data), -1)
                chunks = zip(points.split(model.chunk), data.split(model.chunk), strict=True)
                values.append(torch.cat([model.half_deviance(*chunk) for chunk in chunks]))
        return torch.stack([2 * (values[0] - values[1]), retried], 1)
