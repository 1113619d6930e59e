"""Priors on the parameter of interest, as NumPy functions that give the log density."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from histforge.errors import FitError, InputError, suggest
from histforge.formula import Formula, evaluate, parse
from histforge.inference.fitter import Fits
from histforge.inference.grids import Array
from histforge.model import Model
from histforge.solver import solve_newton

LogDensity = Callable[[Array], Array]
Prior = str | Callable[[Array], Any]

NAMED = ("flat", "jeffreys", "reference")
# The distances from the lower end, in units of the posterior's scale, at which a prior from the
# Fisher information is tabulated. Between and beyond them it is a power law.
_DISTANCES = np.logspace(-4, 4, 65)


def checked_prior(prior: Prior, poi: str) -> Prior:
    """Return a prior with any formula turned into a function, or refuse it."""
    if callable(prior) or (isinstance(prior, str) and prior in NAMED):
        return prior
    if not isinstance(prior, str):
        raise InputError.of(f"{prior!r} is not a prior", "Give a name, a formula or a function")
    expression = parse(prior)
    for name in Formula("prior", expression).parameters - {poi, "x"}:
        cause = f"{prior!r} is neither the name of a prior nor a formula in {poi} or x"
        raise InputError.of(cause, suggest(name, (*NAMED, poi)))
    return lambda values: evaluate(expression, {poi: values, "x": values})


def checked_range(model: Model, prior_range: Any) -> tuple[float, float]:
    """Return the range of the prior. By default it has no upper end, and no negative values."""
    least, most = (float(bound[0, model.poi_index]) for bound in model.fit_bounds())
    if prior_range is None:
        return max(0.0, least), most
    try:
        low, high = prior_range
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        remedy = "Give (low, high) with low < high; None for an open end"
        raise InputError.of(f"{prior_range!r} is not a prior range", remedy)
    return low, high


def log_prior(
    prior: Prior, model: Model, fits: Fits, best: Tensor, scale: float
) -> LogDensity | None:
    """Return the log density of a prior, or None for the flat one.

    Args:
        fits: One fit whose bounds on the POI are the range of the prior.
        best: Its minimum, shape (1, parameter).
        scale: About how wide the likelihood is in the POI.
    """
    if callable(prior):
        return _from_function(prior)
    return None if prior == "flat" else _from_information(prior, model, fits, best, scale)


def _from_function(density: Callable[[Array], Any]) -> LogDensity:
    def log_density(values: Array) -> Array:
        remedy = "Give a function from a NumPy array of POI values to densities of 0 or more"
        with np.errstate(all="ignore"):
            try:
                found = np.broadcast_to(np.asarray(density(values), dtype=float), values.shape)
            except (TypeError, ValueError) as error:
                raise InputError.of(f"the prior fails on an array ({error})", remedy) from error
            if (found < 0).any():
                raise InputError.of(f"the prior is negative at {values[found < 0][0]:g}", remedy)
            return np.log(found)

    return log_density


def _from_information(
    kind: str, model: Model, fits: Fits, best: Tensor, scale: float
) -> LogDensity:
    """Return the root of the Fisher information, which is the Hessian on Asimov data.

    Jeffreys's prior takes the nuisance parameters as known. The reference prior takes what is
    left once they are marginalised: method 2 of arXiv:1002.1111, in the Laplace approximation.
    """
    column = model.poi_index
    low, high = float(fits.low[0, column]), float(fits.high[0, column])
    if low == -math.inf:
        raise InputError.of(f"the {kind} prior needs a lower end", "Give a prior range with one")
    distance = _DISTANCES * min(scale + float(best[0, column]) - low, high - low)
    points = best.repeat(len(distance), 1)
    points[:, column] = model.tensor(low + distance)
    unit = torch.zeros_like(best)
    unit[:, column] = 1.0
    free = fits.low < fits.high if kind == "reference" else unit > 0

    def variance(part: Tensor) -> Tensor:
        expansion = model.expand(part, model.expected_data(part))
        return solve_newton(expansion, unit.expand_as(part), free.expand_as(part), 0.0, 4)[1]

    variances = torch.cat([variance(part) for part in points.split(model.chunk)]).cpu().numpy()
    known = np.isfinite(variances[:, 0]) & (variances[:, 0] > 0)
    if known.sum() < 2:
        raise FitError(f"The {kind} prior cannot be computed: the data carry no information.")
    x, y = np.log(distance[known]), -np.log(variances[known, 0]) / 2
    # Two far nodes continue the end segments.
    ends = np.array([x[0] - 700, x[-1] + 700])
    end_values = y[[0, -1]] + (np.diff(y) / np.diff(x))[[0, -1]] * [-700, 700]
    x, y = np.r_[ends[0], x, ends[1]], np.r_[end_values[0], y, end_values[1]]
    return lambda values: np.interp(np.log(np.maximum(values - low, 1e-300)), x, y)
