"""Many refits next to the best fit, each with one parameter held.

That close, the best fit's covariance can stand in for every inverse Hessian, so a step needs only a
gradient (the chord method). Refits that do not close in quickly go on by Newton's method.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from histforge.inference.best_fit import BestFit
from histforge.inference.fitter import Fits
from histforge.solver import Minimum
from histforge.solver.problem import dot

# The last step is taken unseen, and leaves an error of at most 2·10⁻⁵ standard deviations.
_TOLERANCE = 1e-9
# The share of the decrement that a step may leave.
_SLOWEST = 0.2
_MOST_STEPS = 12


def refit(best: BestFit, columns: Tensor, fits: Fits) -> Minimum:
    """Return the local minima of fits that each hold one of the columns where it starts."""
    model, size = best.model, len(columns)
    minimum = best.fitter.blank(fits)
    # Fits that share one chunk cost little more than one, whatever the method.
    if size > 2 * model.chunk and not best.free.multiplier.any():
        pinned = best.at_bound
        covariance = (best.covariance_given(pinned) if pinned.any() else best.covariance).matrix
        for rows in torch.arange(size, device=columns.device).split(max(8, 3 * model.chunk)):
            _close_in(best, covariance, columns, fits, minimum, rows)
    if len(rows := minimum.value.isnan().nonzero()[:, 0]):
        rest = fits.rows(rows)._replace(start=minimum.point[rows])
        minimum[rows] = best.nearest(rest)
    return minimum


def _close_in(
    best: BestFit, covariance: Tensor, columns: Tensor, fits: Fits, minimum: Minimum, rows: Tensor
) -> None:
    """Move some rows of `minimum` closer, and give those that arrive their value."""
    pinned, point = best.at_bound, minimum.point[rows]
    last = torch.full_like(point[:, :1], math.inf)
    for _ in range(_MOST_STEPS):
        column, low, high = columns[rows, None], fits.low[rows], fits.high[rows]
        value, gradient = best.model.value_and_gradient(point, fits.data[rows])
        step, response = -gradient @ covariance, covariance[column[:, 0]]
        push = (step.gather(1, column) / response.gather(1, column)).nan_to_num(0, 0, 0)
        step = torch.addcmul(step, response, push, value=-1).scatter_(1, column, 0.0)
        decrement, target = -dot(gradient, step), point + step
        usable = value.isfinite() & (decrement < _SLOWEST * last)[:, 0]
        minimum.point[rows[usable]] = point[usable]
        usable &= ((target >= low) & (target <= high)).all(1)
        # What is on a bound must stay there, and be pressed against it.
        pressed = ((point <= low) & (gradient >= 0)) | ((point >= high) & (gradient <= 0))
        usable &= (pressed | ~pinned).all(1)
        arrived = usable & (decrement.abs() < _TOLERANCE)[:, 0]
        done = rows[arrived]
        minimum.point[done], minimum.gradient[done] = target[arrived], gradient[arrived]
        minimum.value[done] = (value - decrement[:, 0] / 2)[arrived]
        going = usable & ~arrived
        if not going.any():
            return
        rows, point, last = rows[going], target[going], decrement[going]
