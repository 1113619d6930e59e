"""Tail probabilities from sums over the counts, for bins too empty for the asymptotic formulae.

Near the observed data, the profile likelihood ratio equals the plain ratio between the two fitted
points. The logarithm of that is linear in the data: each event has the weight ln(λ₁/λ₂) of its bin,
and the Gaussian measurements add one Gaussian. So its distribution can be summed exactly, under
the same hypotheses at which toys would be drawn.
"""

from __future__ import annotations

import torch
from torch import Tensor

from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.poisson_sums import PoissonSum
from histforge.solver import minimise

# In units of the statistic's standard deviation: the range that is summed over, the blur that
# keeps the sums smooth in μ, and the difference below which two values tie.
_PERIOD, _BLUR, _TIE = 14.0, 1 / 80, 1e-4
# Ties count, so a threshold lies this many blurs above the data, or above a quantile.
_ABOVE_DATA, _ABOVE_QUANTILE = 4.0, 6.0
# Keeps the weight of a bin with no background finite.
_LEAST_RATE = 1e-8
_MOST_REFITS = 32
# Below this −2 ln λ, the direction from the best fit to the tested point is lost in rounding.
_SAME_FIT = 1e-4


class Counting:
    """The sums of some members of a hypothesis. Methods take a member for each of their rows.

    Attributes:
        chosen: By member, whether it is one of them; `is_chosen` is the same as a list.
    """

    def __init__(self, hypothesis: Hypothesis, chosen: Tensor) -> None:
        self.hypothesis, self.chosen, self.is_chosen = hypothesis, chosen, chosen.tolist()
        self.model = hypothesis.fitter.model
        self._poisson = self.model.poisson_data()
        self._cushion = self._background_response()[:, self._poisson]

    def members(self) -> Tensor:
        """Return the chosen members whose fits have not failed."""
        healthy = self.chosen.new_tensor([not why for why in self.hypothesis.fitter.failures])
        return (self.chosen & healthy).nonzero()[:, 0]

    def log_cls(self, members: Tensor, tested: Tensor, rise: Tensor) -> tuple[Tensor, Tensor]:
        """Return the observed ln CLs and ln CLb, given conditional fits and their −2 ln λ."""
        hypothesis, column = self.hypothesis, self.hypothesis.column
        free, background = hypothesis.free.point[members], hypothesis.background.point[members]
        reference = free.where((rise > _SAME_FIT).unsqueeze(1), background)
        # Below the best fit too, it is few events that speak against the signal.
        sign = (tested - reference)[:, column, None].sign()
        data = self.model.observed[members]
        log_clsb, log_clb = self._log_tails(members, tested, reference, background, data, sign=sign)
        return (log_clsb - log_clb).clamp(max=0).where(sign[:, 0] != 0, 0.0), log_clb

    def log_p0(self, members: Tensor) -> Tensor:
        """Return the observed ln p0."""
        free, background = self.hypothesis.free.point, self.hypothesis.background.point
        points = background[members], free[members], free[members]
        return self._log_tails(members, *points, self.model.observed[members])[0]

    def log_expected(self, members: Tensor, tested: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """Return ln p and ln CLs at quantiles of the alternative, given fits to its Asimov data."""
        source, data = self.hypothesis.asimov_source[members], self.hypothesis.asimov_data[members]
        log_p, log_other = self._log_tails(members, tested, source, source, data, share=share)
        return log_p, (log_p - log_other).clamp(max=0)

    def log_band(self, members: Tensor, tested: Tensor) -> Tensor:
        """Return the expected ln CLs at −2, −1, 0, +1 and +2σ, shape (row, 5)."""
        shares, count = (
            tested.new_tensor(SIGMA_QUANTILES).repeat(len(members)),
            len(SIGMA_QUANTILES),
        )
        rows = members.repeat_interleave(count), tested.repeat_interleave(count, 0)
        band = self.log_expected(*rows, shares)[1].view(-1, count)
        return band.where(tested[:, self.hypothesis.column, None] != 0, 0.0)

    def _log_tails(
        self,
        members: Tensor,
        null: Tensor,
        reference: Tensor,
        alternative: Tensor,
        data: Tensor,
        sign: Tensor | float = 1.0,
        share: Tensor | None = None,
    ) -> Tensor:
        """Return ln P of a low ratio of `null` to `reference`, under `null` and `alternative`.

        That is as low as on the data or, with a `share`, as at that quantile of the alternative.
        """
        points = torch.cat([null, reference, alternative])
        expected = self.model.select(members.repeat(3)).expected_data(points).view(3, *data.shape)
        rates, counts = expected[..., self._poisson].clamp(min=0), data[:, self._poisson]
        cushion = self._cushion[members] * (1 - counts).clamp(min=0) + _LEAST_RATE
        weight = sign * ((rates[0] - rates[1]) / (rates[1] + cushion)).log1p()
        gaussian = self._gaussian_part(members, points[: 2 * len(data)], expected, data)
        variance, means = (gaussian[0] - gaussian[1]).clamp(min=0), sign * gaussian[::2]

        spread = (rates[1].maximum(rates[2]).maximum(counts) * weight.square()).sum(1, keepdim=True)
        # A count with a negative weight gives the sum a long lower tail.
        spread += (
            0.5 * weight.where(rates.amax(0) > _LEAST_RATE, 0.0).amin(1, True).clamp(max=0) ** 2
        )
        unit = (spread + variance).sqrt().maximum(0.01 * weight.abs().amax(1, True)) + 1e-100
        # No blur is added where the Gaussian part has enough. Any of that breaks ties, as in toys.
        blur = _BLUR * unit * (-variance / (2 * (_BLUR * unit) ** 2)).exp()
        tie = blur * (-variance / (_TIE * unit) ** 2).exp()
        period = _PERIOD * unit
        if share is None:
            threshold = (weight * counts).sum(1, keepdim=True) + _ABOVE_DATA * tie
        else:
            # By Cantelli's inequality, the quantile then lies within half a period of the mean.
            share = share.unsqueeze(1)
            period = period * ((share / (1 - share)).sqrt() / 6.7).clamp(1, 10)
            other = PoissonSum(rates[2], weight, means[1], variance + blur**2, period)
            threshold = other.quantile(share) + _ABOVE_QUANTILE * tie
        twice = (x.repeat(2, 1) for x in (weight, variance + blur**2, period, threshold))
        weight, variance, period, threshold = twice
        both = PoissonSum(rates[::2].flatten(0, 1), weight, means.flatten(0, 1), variance, period)
        return both.log_cdf(threshold).view(2, -1)

    def _gaussian_part(
        self, members: Tensor, pair: Tensor, expected: Tensor, data: Tensor
    ) -> Tensor:
        """Return what all but the counts add to the ratio of a pair of points, beyond the data's.

        That is for each of the expected data, shape (3, row, 1). For Gaussian terms, its change
        between the pair's own two is also its variance.
        """
        if self._poisson.all():
            return torch.zeros_like(expected[..., :1])
        rows = torch.cat([expected, data[None]]).masked_fill(self._poisson, 0.0)
        view = self.model.select(members.repeat(8))
        values = view.half_deviance(pair.repeat(4, 1), rows.repeat_interleave(2, 0).flatten(0, 1))
        ratio = values.view(4, 2, -1, 1).diff(dim=1)[:, 0]
        return ratio[:3] - ratio[3]

    def _background_response(self) -> Tensor:
        """Return how far each nearly empty bin's fitted background would rise with one more event.

        An event there is no proof of signal if the background can follow it, however low the fit
        has put it. The rise is added to both rates in the bin's weight.
        """
        hypothesis, model = self.hypothesis, self.model
        point = hypothesis.background.point
        background = model.expected_data(point)
        wanted = self._poisson & (background.minimum(model.observed) < 1) & self.chosen[:, None]
        wanted &= has_uncertainty(hypothesis, background)
        if not wanted.any():
            return torch.zeros_like(background)
        refitted = wanted
        if wanted.sum(1).amax() > _MOST_REFITS:  # Those with less signal get the mean of these.
            with_signal = point.index_fill(1, point.new_tensor([hypothesis.column]).long(), 1.0)
            signal = (model.expected_data(with_signal) - background).abs().where(wanted, -1.0)
            refitted = wanted & (
                signal.argsort(descending=True, stable=True).argsort() < _MOST_REFITS
            )
        members, bins = refitted.nonzero().T
        # Members with one background share these fits.
        pairs = torch.stack([model.background_twins()[members], bins], 1)
        pairs, copies = pairs.unique(dim=0, return_inverse=True)
        twins, place = pairs[:, 0], pairs[:, 1:]
        data = model.observed[twins].scatter_add(1, place, torch.ones_like(point[twins, :1]))
        fits = hypothesis.fitter.fits(data, point[twins], twins).fixing(hypothesis.column, 0.0)
        minimum = minimise(hypothesis.fitter.problem(fits), fits.start, iterations=60)
        rise = model.select(twins).expected_data(minimum.point) - background[twins]
        rise = rise.gather(1, place)[:, 0].clamp(min=0).where(minimum.value.isfinite(), 0.0)
        response = torch.zeros_like(background).index_put_((members, bins), rise[copies])
        mean = response.sum(1, keepdim=True) / refitted.sum(1, keepdim=True).clamp(min=1)
        return response.where(refitted | ~wanted, mean)


def has_uncertainty(hypothesis: Hypothesis, background: Tensor) -> Tensor:
    """Return which expected data of the background any free nuisance parameter moves."""
    fitter, point = hypothesis.fitter, hypothesis.background.point
    fits = fitter.fits().fixing(hypothesis.column, 0.0)
    # Uneven steps, so that the effects of two parameters cannot cancel.
    step = 0.01 * (2 + torch.arange(point.shape[1], device=point.device).to(point.dtype).sin())
    moved = torch.zeros_like(background, dtype=torch.bool)
    for nudged in (point + step, point - step):
        rates = fitter.model.expected_data(nudged.clamp(fits.low, fits.high))
        moved |= (rates - background).abs() > 1e-12 * background.abs() + 1e-20
    return moved
