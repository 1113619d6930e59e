"""Bins with few events and an uncertain background, which follows their count in a fit.

There an event's weight in the likelihood ratio depends on how many there are: the first is no proof
of signal if the background can rise to it, however low the fit has put it. Each such bin is
profiled alone, in closed form, as a Poisson count over a Gaussian background that stays ≥ 0.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.inference.hypothesis import Hypothesis
from histforge.solver import minimise

# The most events in a soft bin, and the counts that its table covers.
MOST_EVENTS, COUNTS = 12.0, 36
_MOST_BINS = 48
_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(5)


class SoftBins(NamedTuple):
    """By member, the places of some bins in the data, and their backgrounds' variances.

    Both have the shape (member, bin). An entry with a variance of 0 is only padding.
    """

    place: Tensor
    variance: Tensor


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


def signal_in(hypothesis: Hypothesis, background: Tensor) -> Tensor:
    """Return by how much some signal changes each of the background's expected data."""
    point = hypothesis.background.point.clone()
    point[:, hypothesis.column] = 1.2345  # At 1, interference may well cancel the signal.
    return (hypothesis.fitter.model.expected_data(point) - background).abs()


def find_soft_bins(hypothesis: Hypothesis, members: Tensor) -> SoftBins:
    """Return the soft bins of the members in a mask: those with the most signal, if there are many.

    A bin's variance follows from how far its fitted background rises with one more event.
    """
    fitter, model, point = hypothesis.fitter, hypothesis.fitter.model, hypothesis.background.point
    background = model.expected_data(point)
    wanted = model.poisson_data() & (background.maximum(model.observed) < MOST_EVENTS)
    wanted &= members.unsqueeze(1) & has_uncertainty(hypothesis, background)
    signal = signal_in(hypothesis, background) * wanted / (background + 1).sqrt()
    signal, place = signal.topk(min(int((signal > 0).sum(1).amax()), _MOST_BINS))
    soft = SoftBins(place, torch.zeros_like(signal))
    if not len(entries := (signal > 0).nonzero()):
        return soft
    # Members with one background share these fits.
    member, rank = entries.T
    pairs = torch.stack([model.background_twins()[member], place[member, rank]], 1)
    pairs, copies = pairs.unique(dim=0, return_inverse=True)
    twin, own = pairs[:, 0], pairs[:, 1:]
    before = background[twin].gather(1, own)
    data = background[twin].scatter(1, own, before + 1)
    fits = fitter.fits(data, point[twin], twin).fixing(hypothesis.column, 0.0)
    minimum = minimise(fitter.problem(fits), fits.start, iterations=60)
    after = model.select(twin).expected_data(minimum.point).gather(1, own)
    rise = (after - before)[:, 0].clamp(0, 0.999).where(minimum.value.isfinite(), 0.0)
    soft.variance[member, rank] = (rise * after[:, 0] / (1 - rise))[copies]
    return soft


def log_ratios(
    variance: Tensor, counts: Tensor, rates: Tensor, signals: Tensor
) -> tuple[Tensor, Tensor]:
    """Return ln of the profile likelihood ratio of two fits, in each soft bin alone.

    Args:
        counts: Those that were fitted, shape (row, bin), as has `variance`.
        rates: Of the two fits, shape (2, row, bin); `signals` is the part of them that is signal.

    Returns:
        At each count up to `COUNTS`, along a new axis, its mean and variance over measurements of
        the background. Both leave out the ratio at the fitted counts and its linear change there.
    """
    backgrounds, pulls = (rates - signals).clamp(min=0), 1 - counts / rates.clamp(min=1e-12)
    # The measurement that would make each fit's background its minimum.
    measured = backgrounds + variance * pulls
    own = _profiled(counts, measured, signals, variance).diff(dim=0)[0]
    nodes = variance.new_tensor(_NODES)
    moves = (variance.sqrt()[..., None] * nodes - (variance * pulls[1])[..., None]).unsqueeze(2)
    every = torch.arange(COUNTS, device=counts.device).to(counts.dtype).unsqueeze(1)
    wide = (x[..., None, None] for x in (measured, signals, variance, pulls.diff(dim=0)[0]))
    measured, signals, variance, slope = wide
    table = _profiled(every, measured + moves, signals, variance).diff(dim=0)[0]
    weights = nodes.new_tensor(_NODE_WEIGHTS / _NODE_WEIGHTS.sum())
    mean = table @ weights
    spread = (table - mean.unsqueeze(3)).square() @ weights - (slope.square() * variance)[..., 0]
    return mean - (slope * moves) @ weights - own.unsqueeze(2), spread.clamp(min=0)


def _profiled(count: Tensor, measured: Tensor, signal: Tensor, variance: Tensor) -> Tensor:
    """Return the least NLL of a count and a Gaussian measurement over backgrounds ≥ 0."""
    half = (measured + signal - variance) / 2
    rate = (half + (half * half + count * variance).sqrt()).maximum(signal).clamp(min=1e-12)
    return rate - count * rate.log() + (rate - signal - measured).square() / (2 * variance)
