"""The test statistics of Cowan, Cranmer, Gross and Vitells (arXiv:1007.1727), and Asimov data."""

from __future__ import annotations

import math

from torch import Tensor

from histforge.inference.arguments import (
    Expectation,
    Statistic,
    check_choice,
    check_model,
    check_strength,
)
from histforge.inference.fitter import Fits, Fitter
from histforge.inference.profile import Profile
from histforge.model import Model


def free_fits(model: Model, fits: Fits, statistic: Statistic) -> Fits:
    """Return the fits with the POI free over the range that a statistic allows it."""
    column = model.poi_index
    low, high = (bound[fits.members, column] for bound in model.fit_bounds())
    by_user = model.poi in model.bounded_by_user
    if statistic in ("qtilde", "q0"):
        low = low.clamp(min=0) * by_user
    elif statistic == "q" and not by_user:
        # Its formulae need negative values, so a file's bound at 0 is only a default.
        low = low.where(low < 0, -math.inf)
    return fits.within(column, low, high.maximum(low))


def check_within_bounds(model: Model, mu: float) -> None:
    """Refuse to test a signal that lies outside the bounds that the user has set."""
    if mu and model.poi in model.bounded_by_user:
        check_strength(mu, *(float(end[0, model.poi_index]) for end in model.fit_bounds()))


def one_sided(q: Tensor, best: Tensor, mu: Tensor | float, statistic: Statistic) -> Tensor:
    """Return a statistic from the two-sided one (eqs. 8 to 16 of the paper)."""
    return q.masked_fill(best > mu, 0.0) if statistic in ("q", "qtilde") else q


def statistic(
    model: Model, mu: float = 1.0, kind: Statistic = "qtilde", *, global_search: bool = True
) -> float:
    """Return a profile likelihood ratio statistic on the model's data.

    Args:
        mu: The tested value of the POI; "q0" always tests 0.
        kind: "qtilde", "q", "q0" or the two-sided "t" of Cowan et al., arXiv:1007.1727.
    """
    check_model(model)
    check_choice(kind, Statistic, "a test statistic")
    check_strength(mu, 0.0 if kind == "qtilde" else -math.inf)
    fitter, column = Fitter(model, global_search), model.poi_index
    if kind == "t":
        check_strength(mu, float(model.low[0, column]))
    check_within_bounds(model, mu := 0.0 if kind == "q0" else mu)
    with model.running():
        profile = Profile(fitter, free_fits(model, fitter.fits(), kind))
        fits = profile.fits.fixing(column, mu)
        tested = profile.lowest(fits)
        fitter.require(fits, tested, "the conditional fit", ~tested.value.isnan())
        fitter.require(profile.fits, profile.free, "the free fit")
        fitter.raise_failure()
        q = profile.rise(fits, tested)
        return float(one_sided(q, profile.free.point[:, column], mu, kind)[0])


def asimov_data(
    model: Model, mu: float = 0.0, *, expected: Expectation = "postfit", global_search: bool = True
) -> Tensor:
    """Return the expected counts and auxiliary data at a value of the POI, for `model.with_data`.

    Args:
        expected: With the nuisance parameters fitted to the data, or before any fit: those with
            a constraint at its centre, and the others at their starting values.
    """
    check_model(model)
    check_choice(expected, Expectation, "a kind of expectation")
    check_strength(mu, -math.inf)
    fitter = Fitter(model, global_search)
    with model.running():
        point = model.prefit_point(mu)
        if expected == "postfit":
            fits = fitter.fits()
            if model.poi in model.names:
                fits = fits.fixing(model.names.index(model.poi), mu)
            minimum = fitter.run(fits)
            fitter.require(fits, minimum, "the fit for Asimov data", ~minimum.value.isnan())
            fitter.raise_failure()
            point = minimum.point
        data = model.expected_data(point)
    return data.squeeze(0).clone()


def blinded(model: Model, mu: float = 0.0) -> Model:
    """Return the model with its pre-fit Asimov data in place of the observed data."""
    return model.with_data(asimov_data(model, mu, expected="prefit"))
