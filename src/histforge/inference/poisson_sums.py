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
    """Σ weight · count + a Gaussian, one for each row. Scalars have the shape (row, 1).

    Attributes:
        rate: Of each count, shape (row, count), as has `weight`.
        variance: The Gaussian's. The work grows as `period` over its root.
        period: A length that holds all that matters of the distribution around a threshold.
    """

    rate: Tensor
    weight: Tensor
    mean: Tensor
    variance: Tensor
    period: Tensor

    @property
    def centre(self) -> Tensor:
        """The mean of the whole sum."""
        return self.mean + (self.rate * self.weight).sum(1, keepdim=True)

    def log_cdf(self, threshold: Tensor) -> Tensor:
        """Return ln P(sum ≤ threshold), shape (row, 1)."""
        threshold = threshold.minimum(self.centre + self.period / 2)
        damping = self._saddle(threshold) + _DAMPING / self.period
        z, log_terms = self._series(damping)
        log_terms = log_terms - z * threshold
        largest = log_terms[:, :1].real
        total = _summed((log_terms - largest).exp() / -z) / self.period
        return (largest + total.clamp(min=1e-300).log()).clamp(max=0)

    def quantile(self, share: Tensor) -> Tensor:
        """Return the value below which this share of the probability lies, shape (row, 1)."""
        start, damping = self.centre - self.period / 2, _DAMPING / self.period
        z, log_terms = self._series(damping)
        density = (log_terms - z * start).exp() / self.period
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
            c = low * (width * places.to(low.dtype)).exp()
            tilted = (-c.unsqueeze(2) * self.weight.unsqueeze(1)).clamp(max=300).exp()
            mean = (tilted @ (self.rate * self.weight).unsqueeze(2))[..., 0]
            short = mean + self.mean - c * self.variance > threshold
            low = low * (width * short.sum(1, keepdim=True).to(low.dtype)).exp()
        return low

    def _series(self, damping: Tensor) -> tuple[Tensor, Tensor]:
        """Return the points z of the contour, and ln E[exp(z · sum)] there."""
        spacing = 2 * math.pi / self.period
        needed = (_BANDWIDTH / (spacing * self.variance.sqrt())).nan_to_num(1, 1).amax()
        frequency = spacing * torch.arange(int(needed) + 2, device=damping.device)
        z = torch.complex(-damping.expand_as(frequency), frequency)
        # In real numbers, Σ rate · (exp(z · weight) − 1) keeps its digits at large rates.
        exponent = (-damping * self.weight).clamp(max=300)
        level, tilted = (
            (self.rate * exponent.expm1()).sum(1, keepdim=True),
            self.rate * exponent.exp(),
        )
        rows = max(1, _ENTRIES_AT_ONCE // (frequency.shape[1] * self.rate.shape[1]))
        parts = []
        for each, weight, rate in zip(
            *(x.split(rows) for x in (frequency, self.weight, tilted.unsqueeze(2))), strict=True
        ):
            angle = each.unsqueeze(2) * weight.unsqueeze(1)
            parts.append(
                torch.complex(-2 * ((angle / 2).sin().square() @ rate), angle.sin() @ rate)
            )
        return z, torch.cat(parts)[..., 0] + level + z * (self.mean + z * self.variance / 2)


def _summed(terms: Tensor) -> Tensor:
    """Return the sum over all frequencies, given the terms of those from 0 up."""
    return 2 * terms.real.sum(1, keepdim=True) - terms[:, :1].real
