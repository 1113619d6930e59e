"""The public call: run chains until ArviZ finds them converged and long enough."""

from __future__ import annotations

import math
from numbers import Integral
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histforge.errors import FitError, InputError
from histforge.inference.arguments import check_model, checked_quantiles
from histforge.inference.bayes.chains import Chains
from histforge.inference.bayes.priors import Prior, checked_prior, checked_range
from histforge.inference.bayes.result import LEAST_TAIL, Posterior, arviz
from histforge.inference.bayes.survey import Survey
from histforge.inference.fitter import Fitter
from histforge.inference.toys.ensemble import check_seed
from histforge.model import Model
from histforge.result import bound_note

POI_RHAT, NUISANCE_RHAT = 1.01, 1.05
MOST_EFFECTIVE_SAMPLES, MOST_CHAINS = 10**7, 2**14
# Beyond this many draws in each chain, every other one is dropped.
_MOST_KEPT = 800
# Chains that are further apart than this were not warm yet.
_COLD_RHAT = 1.2


class _Quality(NamedTuple):
    """ArviZ's verdict on the draws, by Vehtari et al., arXiv:1903.08008."""

    rhat: dict[str, float]
    effective_samples: float
    # About how many times longer the chains must be; 1 or less if they will do.
    shortfall: float


def posterior(
    model: Model,
    cl: float = 0.95,
    *,
    prior: Prior = "flat",
    prior_range: tuple[float | None, float | None] | None = None,
    effective_samples: int = 10_000,
    chains: int | None = None,
    max_draws: int = 4000,
    seed: int = 0,
) -> Posterior:
    """Return the posterior of the POI, with its upper limit and credible intervals.

    The nuisance parameters are marginalised. Their priors are their constraints, and flat within
    their bounds where they have none.

    Args:
        prior: On the POI: "flat", "jeffreys", "reference", a formula such as "1/sqrt(x)", or a
            function from a NumPy array to densities. It need not be normalised.
        prior_range: By default from 0 upwards without end. None leaves an end open.
        effective_samples: The least for the POI. Errors fall with its square root.
        chains: By default about one for every 64 effective samples.
        max_draws: How long each chain may grow before the attempt is given up.

    Raises:
        InputError: If the posterior is improper, so that it needs a prior range.
        FitError: If the chains do not converge.
    """
    check_model(model)
    checked_quantiles(cl, ())
    low, high = checked_range(model, prior_range)
    density = checked_prior(prior, model.names[model.poi_index])
    _check_count(effective_samples, "effective samples", 100, MOST_EFFECTIVE_SAMPLES)
    wanted = max(effective_samples, math.ceil(2 * LEAST_TAIL / min(cl, 1 - cl)))
    _check_count(wanted, f"effective samples, as a level of {cl} needs", 0, MOST_EFFECTIVE_SAMPLES)
    chains = min(max(16, wanted // 64), MOST_CHAINS) if chains is None else chains
    _check_count(chains, "chains", 4, MOST_CHAINS)
    _check_count(max_draws, "draws", 20, 10**9)
    check_seed(seed)
    with model.running():
        fitter = Fitter(model)
        survey = Survey(fitter, fitter.fits().within(model.poi_index, low, high), density)
        batch = Chains(survey.target, survey.landmarks, chains, np.random.default_rng(seed))
        draws, quality = _sample(batch, wanted, max_draws)
        fitter.note_bounds(survey.fits, survey.best)
    notes = [*survey.notes, *bound_note(fitter.at_bound())]
    if prior_range is None and model.low[0, model.poi_index] < 0:
        notes.append(f"The prior leaves out {model.poi} < 0. Give a prior range to include it.")
    return Posterior(
        poi=model.poi or "",
        cl=cl,
        prior=prior if isinstance(prior, str) else "custom",
        prior_range=(low, high),
        names=model.names,
        draws=draws,
        rhat=quality.rhat,
        effective_samples=quality.effective_samples,
        seed=int(seed),
        notes=tuple(notes),
    )


def _check_count(value: int, noun: str, least: int, most: int) -> None:
    if not isinstance(value, Integral) or not least <= value <= most:
        remedy = f"Give a whole number from {least} to {most}"
        raise InputError.of(f"cannot run {value!r} {noun}", remedy)


def _sample(chains: Chains, wanted: int, max_draws: int) -> tuple[NDArray[np.float64], _Quality]:
    """Lengthen the chains until they will do."""
    chains.warm_up()
    draws = np.empty((chains.count, 0, len(chains.target.model.names)))
    spent, thinning = 0, 1
    more = min(max(64, math.ceil(1.25 * wanted / chains.count)), _MOST_KEPT, max_draws)
    while True:
        draws = np.concatenate([draws, chains.draw(more, thinning).cpu().numpy()], 1)
        spent += more * thinning
        quality = _judge(chains, draws, wanted)
        if quality.shortfall <= 1:
            return draws, quality
        # Chains that could not make it in twice the allowed length need not run all of it.
        needed = draws.shape[1] * thinning * quality.shortfall
        if spent + thinning > max_draws or (spent > max_draws / 8 and needed > 2 * max_draws):
            raise _not_converged(quality, wanted, spent, chains.target.model.poi or "")
        more = math.ceil(draws.shape[1] * min(max(1.1 * quality.shortfall - 1, 0.25), 2))
        if max(quality.rhat.values()) > _COLD_RHAT and spent < max_draws / 8:
            chains.warm_up()
            draws = draws[:, :0]
        elif draws.shape[1] + more > max(_MOST_KEPT, 4 * wanted / chains.count):
            draws, thinning, more = draws[:, ::2], 2 * thinning, math.ceil(more / 2)
        more = min(more, max(1, (max_draws - spent) // thinning))


def _judge(chains: Chains, draws: NDArray[np.float64], wanted: int) -> _Quality:
    model = chains.target.model
    poi = draws[..., model.poi_index]
    rhat, shortfalls = {}, []
    with np.errstate(all="ignore"):
        for column in chains.target.columns.tolist():
            is_poi = column == model.poi_index
            # Ranking the draws of hundreds of parameters would cost as much as making them.
            value = arviz().rhat(draws[..., column], method="rank" if is_poi else "split")
            rhat[model.names[column]] = value = float(np.nan_to_num(value, nan=math.inf))
            shortfalls.append((value - 1) / ((POI_RHAT if is_poi else NUISANCE_RHAT) - 1))
        effective = min(float(arviz().ess(poi, method=method)) for method in ("bulk", "tail"))
    return _Quality(rhat, effective, max(*shortfalls, wanted / effective))


def _not_converged(quality: _Quality, wanted: int, spent: int, poi: str) -> FitError:
    worst = sorted(quality.rhat, key=quality.rhat.__getitem__, reverse=True)[:3]
    listed = ", ".join(f"{quality.rhat[name]:.3f} for {name}" for name in worst)
    return FitError(
        f"The chains have not converged after {spent} draws each, so there is no answer. R-hat is "
        f"{listed}, and must be at most {POI_RHAT} for {poi} and {NUISANCE_RHAT} for the others. "
        f"There are {quality.effective_samples:.0f} of {wanted} effective samples. Raise "
        "max_draws, narrow the prior range, or bound parameters that the data cannot determine."
    )
