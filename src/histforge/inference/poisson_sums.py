"""The distribution of a weighted sum of Poisson counts plus a Gaussian.

Summing over every likely set of counts is a convolution, so it is done on the moment generating
function, which is known in closed form, and then inverted by the trapezoidal rule (Abate and
Whitt, Queueing Systems 10 (1992) 5). The contour passes next to the saddle point, so that tiny
tail probabilities keep their digits.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

# What lies one period away comes back damped by exp(−_DAMPING).
_DAMPING = 12.0
# The frequencies go up to this many inverse standard deviations of the Gaussian.
_BANDWIDTH = 6.0
_ENTRIES_AT_ONCE = 2**19


class PoissonSum(NamedTuple):
    """Σ weight · count + Σ score(count) + a Gaussian, by row. Scalars have the shape (row, 1).

    Attributes:
        rate: Of each count, shape (row, count), as has `weight`.
        log_chance: For each of the other counts, that of every value, shape (row, count, value), as
            has `score`.
        variance: The Gaussian's. The work grows as `period` over its root.
        period: A length that holds all that matters of the distribution around a threshold.
    """

    rate: Tensor
    weight: Tensor
    log_chance: Tensor
    score: Tensor
    mean: Tensor
    variance: Tensor
    period: Tensor

    @property
    def centre(self) -> Tensor:
        """The mean of the whole sum."""
        return self._tilted_mean(torch.zeros_like(self.mean))

    def log_cdf(self, threshold: Tensor) -> Tensor:
        """Return ln P(sum ≤ threshold), shape (row, 1)."""
        threshold = threshold.minimum(self.centre + self.period / 2)
        damping = self._saddle(threshold) + _DAMPING / self.period
        z, log_size, terms = self._series(damping, threshold)
        return (log_size + _summed(terms / -z).clamp(min=1e-300).log()).clamp(max=0)

    def quantile(self, share: Tensor) -> Tensor:
        """Return the value below which this share of the probability lies, shape (row, 1)."""
        start, damping = self.centre - self.period / 2, _DAMPING / self.period
        z, log_size, terms = self._series(damping, start)
        density = terms * log_size.exp()
        # A fast Fourier transform gives the distribution on a grid, and Newton's method refines it.
        size = 4 * z.shape[1]
        step = self.period / size
        grid = step * torch.arange(size, device=z.device)
        cdf = torch.fft.hfft(density / -z, size) * (damping * grid).exp()
        above = grid.gather(1, (cdf >= share).int().argmax(1, keepdim=True))
        offset = above - step / 2
        for _ in range(3):
            terms = density * (-z * offset).exp()
            move = (share - _summed(terms / -z)) / _summed(terms).clamp(min=1e-300)
            offset = (offset + move).clamp(above - step, above)
        return start + offset

    def _saddle(self, threshold: Tensor) -> Tensor:
        """Return the c at which weighting by exp(−c · sum) moves the mean down to the threshold."""
        low, width = 0.1 / self.period, math.log(1e9)
        places = torch.arange(1, 16, device=low.device)
        for _ in range(3):  # Each round narrows the bracket sixteen times.
            width /= 16
            short = self._tilted_mean(low * (width * places.to(low.dtype)).exp()) > threshold
            low = low * (width * short.sum(1, keepdim=True).to(low.dtype)).exp()
        return low

    def _tilted_mean(self, c: Tensor) -> Tensor:
        """Return the mean under the weight exp(−c · sum), for each c, shape (row, any)."""
        tilted = (-c.unsqueeze(2) * self.weight.unsqueeze(1)).clamp(max=300).exp()
        mean = (tilted @ (self.rate * self.weight).unsqueeze(2))[..., 0]
        if self.score.shape[1]:
            chance = (self.log_chance[:, None] - c[..., None, None] * self.score[:, None]).softmax(
                3
            )
            mean += (chance.flatten(2) @ self.score.flatten(1).unsqueeze(2))[..., 0]
        return mean + self.mean - c * self.variance

    def _series(self, damping: Tensor, origin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the contour z, and E[exp(z (sum − origin))] / period as ln(size) and a rest."""
        spacing = 2 * math.pi / self.period
        needed = (_BANDWIDTH / (spacing * self.variance.sqrt())).nan_to_num(1, 1).amax()
        frequency = spacing * torch.arange(int(needed) + 2, device=damping.device)
        exponent = (-damping * self.weight).clamp(max=300)
        log_chance = self.log_chance - damping.unsqueeze(2) * self.score
        log_size = (self.rate * exponent.expm1()).sum(1) + log_chance.logsumexp(2).sum(1)
        mean = self.mean - origin - damping * self.variance / 2
        log_size = log_size.unsqueeze(1) - damping * mean - self.period.log()
        drift = frequency * (mean - damping * self.variance / 2)
        terms = torch.polar((-frequency.square() * self.variance / 2).exp(), drift)

        tables = (
            frequency,
            self.rate * exponent.exp(),
            self.weight,
            log_chance.softmax(2),
            self.score,
        )
        entries = frequency.shape[1] * (self.weight[0].numel() + self.score[0].numel())
        parts = zip(*(x.split(max(1, _ENTRIES_AT_ONCE // entries)) for x in tables), strict=True)
        terms *= torch.cat([_characteristic(*part) for part in parts])
        return torch.complex(-damping.expand_as(frequency), frequency), log_size, terms


def _characteristic(
    frequency: Tensor, rate: Tensor, weight: Tensor, chance: Tensor, score: Tensor
) -> Tensor:
    """Return the characteristic function of the counts' part of the sum, shape (row, frequency)."""
    angle, rate = frequency.unsqueeze(2) * weight.unsqueeze(1), rate.unsqueeze(2)
    # As a squared sine, cos − 1 keeps its digits, which large rates need.
    found = torch.polar((-2 * (angle / 2).sin().square() @ rate).exp(), angle.sin() @ rate)[..., 0]
    angle, chance = frequency[:, None, :, None] * score.unsqueeze(2), chance.unsqueeze(3)
    return found * torch.complex(angle.cos() @ chance, angle.sin() @ chance)[..., 0].prod(1)


def _summed(terms: Tensor) -> Tensor:
    """Return the sum over all frequencies, given the terms of those from 0 up."""
    return 2 * terms.real.sum(1, keepdim=True) - terms[:, :1].real
