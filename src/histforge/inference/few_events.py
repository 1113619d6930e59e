"""Which members owe their sensitivity to nearly empty bins, where the asymptotic formulae fail."""

from __future__ import annotations

import torch
from torch import Tensor

from histforge.inference.hypothesis import Hypothesis
from histforge.inference.limits import LimitSearch
from histforge.inference.soft_bins import has_uncertainty, signal_in

# A bin is nearly empty with at most one event seen, or with a fitted background below the first
# number. An uncertainty on that blurs the counts; with none, they matter up to the second.
NEARLY_EMPTY, NEARLY_EMPTY_IF_CERTAIN = 1.25, 4.5
# With more events in every bin, the formulae hold whatever the background.
_PLENTY = 25.0
# With this share of the sensitivity in an empty bin, CLs is 0.058 where the formulae give 0.05.
LEAST_SHARE = 1 / 3
# The least q0 that nearly empty bins must give for their events to matter.
_LEAST_EXCESS = 1.0


def rests_on_few_events(hypothesis: Hypothesis) -> Tensor | None:
    """Return which members need their counts summed, or None if none does.

    That depends neither on the tested μ nor on the scale of the signal, so that CLs, limits and p0
    all use one method.
    """
    model = hypothesis.fitter.model
    # The sums need the true mean of every datum, which Spey's convention does not give.
    scarce = (model.observed <= _PLENTY) & model.asimov_is_best_fit
    if not scarce.any() or not (scarce := scarce & model.poisson_data()).any():
        return None
    point = hypothesis.background.point
    background = model.expected_data(point) if hypothesis.discovery else hypothesis.asimov_data
    empty = scarce & ((background < NEARLY_EMPTY) | (model.observed <= 1))
    if (few := scarce & ~empty & (background < NEARLY_EMPTY_IF_CERTAIN)).any():
        empty |= few & ~has_uncertainty(hypothesis, background)
    if not empty.any():
        return None
    candidates = (empty & (signal_in(hypothesis, background) > 0)).any(1)
    candidates &= candidates.new_tensor([not failure for failure in hypothesis.fitter.failures])
    if not candidates.any():
        return None
    chosen = _share_of_limit(hypothesis, candidates, empty) >= LEAST_SHARE
    chosen |= _carry_excess(hypothesis, background, empty)
    chosen &= candidates
    return chosen if chosen.any() else None


def _share_of_limit(hypothesis: Hypothesis, members: Tensor, empty: Tensor) -> Tensor:
    """Return the share that some bins have in the slope of q at the median expected limit.

    The slope is a sum over bins, and allows for what systematics take from each.
    """
    model = hypothesis.fitter.model
    if hypothesis.discovery:
        hypothesis = Hypothesis(model, None)
    search = LimitSearch(hypothesis, 0.95, [0.5])
    search.find(members[search.member] & ~search.is_observed)
    minimum, step = search.minimum[1 : 2 * model.members : 2], 1e-4
    further = minimum.point.clone()
    further[:, hypothesis.column] *= 1 + step
    rates = model.expected_data(minimum.point)
    growth = (model.expected_data(further) - rates) / step
    slopes = growth * (1 - hypothesis.asimov_data / rates)
    total = (minimum.gradient * minimum.point)[:, hypothesis.column]
    return slopes.where(empty & (rates > 0), 0.0).sum(1) / total.clamp(min=0.05)


def _carry_excess(hypothesis: Hypothesis, background: Tensor, empty: Tensor) -> Tensor:
    """Return where the events in some bins make up a fair share of q0."""
    model = hypothesis.fitter.model
    best = model.expected_data(hypothesis.free.point)
    gain = 2 * (model.observed.xlogy(best / background.clamp(min=1e-30)) - best + background)
    gain = gain.where(empty & (model.observed > 0), 0.0).sum(1)
    return gain >= torch.clamp(LEAST_SHARE * hypothesis.q0, min=_LEAST_EXCESS, max=1e9)
