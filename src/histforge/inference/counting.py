"""Tail probabilities from sums over the counts, for bins too empty for the asymptotic formulae.

Near the observed data, the profile likelihood ratio equals the plain ratio between the two fitted
points. The logarithm of that is linear in the data: each event has the weight ln(λ₁/λ₂) of its bin,
and the Gaussian measurements add one Gaussian. So its distribution can be summed exactly, under
the same hypotheses at which toys would be drawn. `soft_bins` adds what is not linear in the counts.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.poisson_sums import PoissonSum
from histforge.inference.soft_bins import COUNTS, MOST_EVENTS, find_soft_bins, log_ratios

# In units of the statistic's standard deviation: the range that is summed over, the blur that
# keeps the sums smooth in μ, and the difference below which two values tie.
_PERIOD, _BLUR, _TIE = 14.0, 1 / 80, 1e-4
_MOST_BLURS = 4.0
# Keeps the weight of a bin with no background finite.
_LEAST_RATE = 1e-8
# Below this −2 ln λ, the direction from the best fit to the tested point is lost in rounding.
_SAME_FIT = 1e-4
# Where other counts may have their best fit: in units of the tested μ, and for p0 of the data's.
_LOWER_FITS, _OTHER_FITS = (0.0, 0.12, 0.25, 0.4, 0.6), (0.2, 0.45, 2.0)
# A point that describes the data this much worse than their best fit adds nothing.
_HOPELESS = 30.0


class _Scores(NamedTuple):
    """The soft bins' part of a sum.

    Attributes:
        mask: Which data they are, shape (row, datum).
        log_chance: Of each count under the two hypotheses, shape (2, row, bin, count).
        variance: What their backgrounds add to the Gaussian part, shape (row, 1).
        step: What one more event than the data have adds to the score, shape (row, bin).
    """

    mask: Tensor
    log_chance: Tensor
    score: Tensor
    variance: Tensor
    step: Tensor


class Counting:
    """The sums of some members of a hypothesis. Methods take a member for each of their rows.

    Attributes:
        chosen: By member, whether it is one of them; `is_chosen` is the same as a list.
    """

    def __init__(self, hypothesis: Hypothesis, chosen: Tensor) -> None:
        self.hypothesis, self.chosen, self.is_chosen = hypothesis, chosen, chosen.tolist()
        self.model = hypothesis.fitter.model
        self._poisson = self.model.poisson_data()
        self._soft = find_soft_bins(hypothesis, chosen)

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
        others = torch.stack([background.lerp(tested, share) for share in _LOWER_FITS])
        log_clsb, log_clb = self._log_widest_tails(
            members,
            tested,
            reference,
            background,
            others,
            sign,
            (rise > _SAME_FIT) & (sign[:, 0] > 0),
        )
        return (log_clsb - log_clb).clamp(max=0).where(sign[:, 0] != 0, 0.0), log_clb

    def log_p0(self, members: Tensor) -> Tensor:
        """Return the observed ln p0."""
        hypothesis, column = self.hypothesis, self.hypothesis.column
        free, background = hypothesis.free.point[members], hypothesis.background.point[members]
        others = torch.stack([background.lerp(free, min(share, 1)) for share in _OTHER_FITS])
        others[..., column] = free[:, column] * free.new_tensor(_OTHER_FITS).unsqueeze(1)
        sign, excess = torch.ones_like(free[:, :1]), free[:, column] > 0
        return self._log_widest_tails(members, background, free, free, others, sign, excess)[0]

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

    def _log_widest_tails(
        self,
        members: Tensor,
        null: Tensor,
        reference: Tensor,
        alternative: Tensor,
        others: Tensor,
        sign: Tensor,
        wanted: Tensor,
    ) -> Tensor:
        """Return `_log_tails` on the data, or for the `wanted` rows a wider one with `others`.

        Other counts have other best fits, and are as extreme as the data if their ratio to any of
        those is as low as the data's. An event in an empty bin moves the best fit far.
        """
        size = len(members)
        rows = torch.arange(size, device=members.device)
        rows = torch.cat([rows, rows[wanted].repeat(len(others))])
        members, points = members[rows], torch.cat([reference, others[:, wanted].flatten(0, 1)])
        data = self.model.observed[members]
        value = self.model.select(members).half_deviance(points, data)
        handicap = (value - value[rows]).nan_to_num(math.inf, math.inf).clamp(0, _HOPELESS)
        handicap[:size] = 0
        points = points.where((handicap < _HOPELESS).unsqueeze(1), reference[rows])
        tails = self._log_tails(
            members, null[rows], points, alternative[rows], data, sign[rows], handicap=handicap
        )
        wider = tails[:, size:].nan_to_num(-math.inf, -math.inf, -math.inf)
        return tails[:, :size].scatter_reduce(1, rows[size:].expand(2, -1), wider, "amax")

    def _log_tails(
        self,
        members: Tensor,
        null: Tensor,
        reference: Tensor,
        alternative: Tensor,
        data: Tensor,
        sign: Tensor | None = None,
        share: Tensor | None = None,
        handicap: Tensor | None = None,
    ) -> Tensor:
        """Return ln P of a low ratio of `null` to `reference`, under `null` and `alternative`.

        That is as low as on the data less a `handicap` or, with a `share`, as at that quantile of
        the alternative.
        """
        sign = torch.ones_like(data[:, :1]) if sign is None else sign
        points = torch.cat([null, reference, alternative])
        expected = self.model.select(members.repeat(3)).expected_data(points).view(3, *data.shape)
        pair = points[: 2 * len(data)]
        gaussian = self._gaussian_part(members, pair, expected, data)
        soft = self._soft_part(members, pair, expected, data)
        variance = (gaussian[0] - gaussian[1]).clamp(min=0) + soft.variance
        means = sign * gaussian[::2]
        rates = expected.clamp(min=0)
        weight = sign * ((rates[0] - rates[1]) / (rates[1] + _LEAST_RATE)).log1p()
        weight = weight.where(self._poisson & ~soft.mask, 0.0)
        steps = weight.scatter_add(
            1, self._soft.place[members, : soft.step.shape[1]], sign * soft.step
        )
        rates, weight, steps, counts = (x[..., self._poisson] for x in (rates, weight, steps, data))

        unit = _unit(steps, rates, counts, variance)
        # No blur is added where the Gaussian part has enough.
        blur = _BLUR * unit * (-variance / (2 * (_BLUR * unit) ** 2)).exp()
        tie = blur * _tie_margin(steps / unit, rates[1], variance / unit**2)
        period = _PERIOD * unit
        if share is not None:
            # By Cantelli's inequality, the quantile then lies within half a period of the mean.
            share = share.unsqueeze(1)
            period = period * ((share / (1 - share)).sqrt() / 6.7).clamp(1, 10)
        score = soft.score * sign.unsqueeze(2)
        sums = [
            PoissonSum(rate, weight, log_chance, score, mean, variance + blur**2, period)
            for rate, log_chance, mean in zip(rates[::2], soft.log_chance, means, strict=True)
        ]
        if share is None:
            threshold = (weight * counts).sum(1, keepdim=True) + tie
            threshold -= 0 if handicap is None else handicap.unsqueeze(1)
        else:  # A quantile can lie anywhere within the blur of a tie.
            threshold = sums[1].quantile(share) + 1.5 * tie
        both = PoissonSum(*map(torch.cat, zip(*sums, strict=True)))
        return both.log_cdf(threshold.repeat(2, 1)).view(2, -1)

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

    def _soft_part(self, members: Tensor, pair: Tensor, expected: Tensor, data: Tensor) -> _Scores:
        """Return the soft bins' scores, relative to the data's, and the chance of each count."""
        place, variance = (part[members] for part in self._soft)
        counts, rates = (
            data.gather(1, place),
            expected.gather(2, place.expand(3, -1, -1)).clamp(min=0),
        )
        used = (variance > 1e-9) & (counts.maximum(rates[1]) < 1.5 * MOST_EVENTS)
        mask = torch.zeros_like(data, dtype=torch.bool).scatter_(1, place, used)
        every = torch.arange(COUNTS, device=data.device).to(data.dtype)
        each = rates.where(used, 0.0).unsqueeze(3)
        log_chance = every.xlogy(each) - each - (every + 1).lgamma()
        if not used.any():
            none = log_chance[::2, :, :0]
            return _Scores(mask, none, none[0], torch.zeros_like(data[:, :1]), counts[:, :0])
        # The last count stands for all from there up.
        log_chance[..., -1] = torch.special.gammainc(every[-1], each[..., 0]).log()
        pair = pair.index_fill(1, place.new_tensor([self.hypothesis.column]), 0.0)
        backgrounds = self.model.select(members.repeat(2)).expected_data(pair).view(2, *data.shape)
        signals = rates[:2] - backgrounds.gather(2, place.expand(2, -1, -1))
        tables = log_ratios(variance.where(used, 1.0), counts, rates[:2], signals)
        score, spread = (table.where(used.unsqueeze(2), 0.0) for table in tables)
        step = score.diff().gather(2, counts.long().clamp(0, COUNTS - 2).unsqueeze(2))[..., 0]
        # A bin that decides alone only has its own counts reordered, which changes no tail.
        own = rates[1] * step.square()
        others = 1 - own / own.sum(1, keepdim=True).clamp(min=1e-100)
        variance = ((log_chance[1].exp() * spread).sum(2) * others).sum(1, keepdim=True)
        return _Scores(mask, log_chance[::2], score, variance, step)


def _unit(steps: Tensor, rates: Tensor, counts: Tensor, variance: Tensor) -> Tensor:
    """Return about the sum's standard deviation, given what one more event adds in each bin."""
    spread = (rates[1].maximum(rates[2]).maximum(counts) * steps.square()).sum(1, keepdim=True)
    # A count with a negative weight gives the sum a long lower tail.
    lowest = steps.where(rates.amax(0) > _LEAST_RATE, 0.0).amin(1, keepdim=True).clamp(max=0)
    spread += variance + lowest.square() / 2
    return spread.sqrt().maximum(0.01 * steps.abs().amax(1, keepdim=True)) + 1e-100


def _tie_margin(steps: Tensor, rates: Tensor, variance: Tensor) -> Tensor:
    """Return how many blurs above the data a threshold must lie to count ties as toys do.

    Whatever is finer than the blur still breaks ties in toys, and then half of them count.
    """
    is_fine = (-((steps / (4 * _BLUR)) ** 2)).exp() * -(-((steps / _TIE) ** 2)).expm1()
    log_same = -(2 * math.pi * rates * is_fine).log1p().sum(1, keepdim=True) / 2
    return ndtri((1 + (log_same - variance / _TIE**2).exp()) / 2).clamp(max=_MOST_BLURS)
