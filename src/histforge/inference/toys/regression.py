"""Where a curve of noisy CLs values falls through a threshold."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from histforge.inference.grids import Array
from histforge.inference.toys.tails import Probability

# How many σ from the threshold a point must be to bracket the crossing.
_CLEAR = 2.5


class Crossing(NamedTuple):
    """An estimate of a crossing, and the values of μ that clearly enclose it.

    Where `low` is 0 or `high` infinite, no point lies clearly on that side, and the error is
    infinite.
    """

    mu: float
    error: float
    low: float
    high: float


def find_crossing(mus: Sequence[float], points: Sequence[Probability], size: float) -> Crossing:
    """Return the first crossing, from independent estimates of CLs at ascending values of μ.

    Between the nearest clear points, ln CLs is fitted with a line. The estimates are treated as
    scaled Poisson counts, since their own errors would give those that fell low too much weight.
    """
    mu = np.array(mus)
    value, error, is_bound = np.array(points, dtype=float).T
    # The CLs that one toy in the tail stands for. A bound at 95% CL is worth three.
    unit = np.where(is_bound, value / 3, error**2 / value).clip(min=1e-12)
    unknown = (is_bound > 0) & (value >= 1)
    value = np.where(is_bound, unit / 2, value)
    deviance = 2 * (value * np.log(value / size) - value + size) / unit
    clear = (deviance > _CLEAR**2) & ~unknown
    high = mu[clear & (value < size)].min(initial=math.inf)
    low = mu[clear & (value > size) & (mu < high)].max(initial=0.0)
    if not low or math.isinf(high):
        return Crossing(math.nan, math.inf, float(low), float(high))
    inside = (mu >= low) & (mu <= high) & ~unknown
    centre, spread = _fit_line(mu[inside], value[inside] / size, size / unit[inside])
    if not low < centre < high:
        centre, spread = math.sqrt(low * high), (high - low) / 2
    return Crossing(centre, min(spread, float(high - low) / 2), float(low), float(high))


def _fit_line(mu: Array, ratio: Array, events: Array) -> tuple[float, float]:
    """Return where a fitted exponential passes 1, and the error. `events` is 1/variance there."""
    # A far point with many toys would bend the line, so its precision is capped by its distance.
    events = 1 / (1 / events + 1e-3 * np.log(ratio) ** 4)
    design = np.stack([np.ones_like(mu), mu / mu.mean() - 1], 1)
    mean = ratio
    for _ in range(12):
        weight = events * mean
        covariance = np.linalg.pinv(design.T @ (design * weight[:, None]))
        line = covariance @ design.T @ (weight * (np.log(mean) + ratio / mean - 1))
        mean = np.exp((design @ line).clip(-30, 30))
    if not line[1] < 0:
        return math.nan, math.inf
    at = np.array([1.0, -line[0] / line[1]])
    centre = mu.mean() * (1 + at[1])
    # Few counts make CLs jump, which shows as a poor fit.
    misfit = (events * (ratio - mean) ** 2 / mean).sum() / max(len(mu) - 2, 1)
    variance = at @ covariance @ at * max(misfit, 1.0) * (mu.mean() / line[1]) ** 2
    # What the line misses if ln CLs is a parabola in μ, as it is at large counts.
    share = weight * (design @ covariance @ at)
    bend = share @ (mu - centre) ** 2 / (2 * centre)
    return float(centre), math.sqrt(variance + bend**2)
