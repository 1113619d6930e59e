"""The fits behind a test of the parameter of interest, kept consistent with each other."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from histforge.errors import InputError, suggest
from histforge.inference.fitter import Fits, Fitter, join, twice_difference
from histforge.model import Model
from histforge.solver import Minimum, minimise

Statistic = Literal["qtilde", "q", "q0", "t"]
Expectation = Literal["postfit", "prefit"]

# Two minima are out of order when they differ by more than this, plus rounding.
_DISORDER = 1e-7
# A rise in the NLL, of ten standard deviations, past which a fit may have lost its way.
_FAR_OUT = 50.0
_APPROACH_STEPS = 6
_LARGE_FACTOR = 10.0
# What a fit that failed is taken to have risen by.
_FAILED_RISE = 1e5


def check_choice(value: str, choices: Any, what: str) -> None:
    """Refuse a value that is not in a Literal type."""
    if value not in get_args(choices):
        raise InputError.of(f"{value!r} is not {what}", suggest(str(value), get_args(choices)))


def check_strength(mu: float, least: float = 0.0) -> None:
    """Refuse a value of the POI that cannot be tested."""
    if not (math.isfinite(mu) and mu >= least):
        bound = f" of {least:g} or more" if least > -math.inf else ""
        raise InputError.of(f"the POI cannot be tested at {mu}", f"Give a finite value{bound}")


def free_fits(model: Model, fits: Fits, statistic: Statistic) -> Fits:
    """Return the fits with the POI free over the range that a statistic allows it."""
    column = model.poi_index
    if statistic in ("qtilde", "q0"):
        return fits.within(column, 0.0, math.inf)
    declared = model.low[fits.members, column]
    if statistic == "q":  # Its formulae need negative values, so a bound at 0 is only a default.
        declared = declared.where(declared < 0, -math.inf)
    return fits.within(column, declared, math.inf)


def out_of_order(conditional: Tensor, free: Tensor) -> Tensor:
    """Return where a conditional minimum lies below the free one."""
    return conditional < free - _DISORDER - 1e-12 * conditional.abs()


def one_sided(q: Tensor, best: Tensor, mu: Tensor | float, statistic: Statistic) -> Tensor:
    """Return a statistic from the two-sided one (Cowan et al., arXiv:1007.1727, eqs. 8 to 16)."""
    return q.masked_fill(best > mu, 0.0) if statistic in ("q", "qtilde") else q


class Asimov:
    """Each member's Asimov data at a point, which is then their best fit with no fitting.

    Attributes:
        value: The minimum of the free fit to these data.
        best: Its POI.
    """

    def __init__(self, fitter: Fitter, point: Tensor, statistic: Statistic = "qtilde") -> None:
        model = fitter.model
        self.data = model.expected_data(point)
        self.value = model.asimov_minimum(point, self.data)
        self.fits = fitter.fits(self.data, point)
        if not model.asimov_is_best_fit:
            free = fitter.run(free_fits(model, self.fits, statistic))
            self.value, point = free.value, free.point
        self.best = point[:, model.poi_index]


class Hypothesis:
    """For every member, the global minima at μ = 0, at a tested μ if given, and with μ free.

    Its Asimov data are those of the alternative: the tested signal for "q0", else the background.

    Args:
        with_asimov: Whether `expected` will be wanted, so that it can share a batch.
    """

    def __init__(
        self,
        fitter: Fitter,
        mu: float | None,
        statistic: Statistic = "qtilde",
        with_asimov: bool = False,
    ) -> None:
        model, mu = fitter.model, None if mu is None else float(mu)
        self.fitter, self.mu, self.statistic, self.column = fitter, mu, statistic, model.poi_index
        self._discovery, size = statistic == "q0" and mu is not None, model.members
        cold = fitter.fits()
        self._background_fits = cold.fixing(self.column, 0.0)
        distinct, twin = model.background_twins().unique(return_inverse=True)
        batches = [self._background_fits.rows(distinct)]
        batches += [cold.fixing(self.column, mu or 0.0)] if self._discovery else []
        found = fitter.run(join(*batches))
        self.background, self.tested = found[twin], found[len(distinct) :]
        # Twins may differ in parameters that are fixed and act on the signal alone.
        self.background.point.clamp_(self._background_fits.low, self._background_fits.high)
        fitter.note_rivals(self._background_fits, self.background)
        self.asimov = Asimov(fitter, self._alternative.point, statistic)

        # The free fit starts from the background's minimum, so it cannot end above it.
        warm = cold._replace(start=self.background.point.clone())
        self._free_fits = free_fits(model, warm, statistic)
        self._tested_fits = warm.fixing(self.column, mu or 0.0)
        batches = [self._free_fits]
        batches += [self._tested_fits] if mu is not None and not self._discovery else []
        batches += [self._asimov_fits()] if with_asimov else []
        found = fitter.run(join(*batches))
        self.free, self._expected = found[:size], found[-size:] if with_asimov else None
        self.tested = self.tested if self._discovery else found[size : 2 * size]

        before = self._alternative.value.clone()
        if mu is not None:
            self._approach(self._tested_fits, self.tested, self.background.value)
        self._reconcile()
        if len(moved := (self._alternative.value < before).nonzero()[:, 0]):
            self.asimov = Asimov(fitter, self._alternative.point, statistic)
            if self._expected is not None:
                self._expected[moved] = fitter.run(self._asimov_fits().rows(moved))
        self._require_solutions()

    @property
    def best(self) -> Tensor:
        """The best-fit POI."""
        return self.free.point[:, self.column]

    @property
    def q(self) -> Tensor:
        """The statistic at the tested μ."""
        q = twice_difference(self.tested.value, self.free.value)
        return one_sided(q, self.best, self.mu or 0.0, self.statistic)

    @property
    def q0(self) -> Tensor:
        """The discovery statistic."""
        q0 = twice_difference(self.background.value, self.free.value)
        return q0.masked_fill(self.best <= 0, 0.0)

    @cached_property
    def expected(self) -> Minimum:
        """The fit of the tested hypothesis to the Asimov data."""
        fits, value = self._asimov_fits(), self.asimov.value
        minimum = self.fitter.run(fits) if self._expected is None else self._expected
        if self._discovery:  # The background may be unable to give the signal's data.
            possible = ~minimum.value.isnan() & value.isfinite()
        else:
            self._approach(fits, minimum, value)
            possible = minimum.value.isfinite()
        self.fitter.require(fits, minimum, "the fit to Asimov data", possible)
        return minimum

    @property
    def q_asimov(self) -> Tensor:
        """The statistic on the Asimov data."""
        q = twice_difference(self.expected.value, self.asimov.value)
        return one_sided(q, self.asimov.best, self.mu or 0.0, self.statistic)

    @property
    def _alternative(self) -> Minimum:
        return self.tested if self._discovery else self.background

    def refit_free(self, members: Tensor, start: Tensor) -> None:
        """Repeat some members' free fits from points that are known to be better."""
        fits = self._free_fits.rows(members)._replace(start=start)
        self.free[members] = self.fitter.run(fits)

    def _asimov_fits(self) -> Fits:
        return self.asimov.fits.fixing(self.column, 0.0 if self._discovery else self.mu or 0.0)

    def _approach(self, fits: Fits, minimum: Minimum, background: Tensor) -> None:
        """Where the tested μ looks far out of reach, also come at it in steps from below.

        A nuisance parameter that hides the signal sits in a valley too narrow to find from afar.
        """
        fitter = self.fitter
        rise = minimum.value.nan_to_num(_FAILED_RISE, math.inf) - background
        if not fitter.global_search or fitter.model.unimodal or not (rise > _FAR_OUT).any():
            return
        rows = ((rise > _FAR_OUT) & rise.isfinite()).nonzero()[:, 0]
        path = fits.rows(rows)
        previous = path.start
        for step in range(_APPROACH_STEPS, -1, -1):
            mu = (self.mu or 0.0) * rise[rows] ** (-step / _APPROACH_STEPS)
            path = path.fixing(self.column, mu)
            if step == _APPROACH_STEPS - 2:  # Here the valley is lower, and still wide.
                found = fitter.run(path)
            else:
                found = minimise(fitter.problem(path), path.start, tolerance=1e-2)
            # A factor that has grown with μ, to cancel the signal, must go on growing.
            ratio = rise[rows].unsqueeze(1) ** (min(step, 1) / _APPROACH_STEPS)
            grown = found.point.abs() > (previous.abs() * ratio.sqrt()).clamp(min=_LARGE_FACTOR)
            previous = found.point
            path = path._replace(start=(previous * ratio).where(grown, previous))
        fitter.restart(fits, minimum, rows, path.start)

    def _reconcile(self) -> None:
        """Where one fit has found a basin, let the others try it."""
        fitter, background, free = self.fitter, self.background, self.free
        conditional = [(self._background_fits, background)]
        if self.mu is not None:
            conditional.append((self._tested_fits, self.tested))
        doubtful = free.rival >= 0
        for _, minimum in conditional:
            doubtful = doubtful | (minimum.rival >= 0) | out_of_order(minimum.value, free.value)
        rows = doubtful.nonzero()[:, 0]
        for _ in range(4):
            if not len(rows):
                break
            improved = [rows[:0]]
            if self.mu is not None:
                improved.append(
                    fitter.restart(self._free_fits, free, rows, self.tested.point[rows])
                )
            for fits, minimum in conditional:
                improved.append(fitter.restart(fits, minimum, rows, free.point[rows]))
                # A conditional minimum is itself a point of the free fit.
                lower = out_of_order(minimum.value, free.value).nonzero()[:, 0]
                if len(lower):
                    self.refit_free(lower, minimum.point[lower])
                    improved.append(lower)
            rows = torch.cat(improved).unique()
        for _, minimum in conditional:
            # Only a tested value outside the free range may be better than the free fit.
            value = minimum.point[:, self.column]
            inside = value >= self._free_fits.low[:, self.column]
            free.value.masked_fill_(out_of_order(minimum.value, free.value) & inside, math.nan)

    def _require_solutions(self) -> None:
        fitter, background, mu = self.fitter, self.background, self.mu
        # Events that only the signal can explain rule out μ = 0, and are no failure.
        possible = background.value.isfinite()
        if not self._discovery:
            possible = self.asimov.value.isfinite()
        elif not possible.all():
            possible = Asimov(fitter, background.point).value.isfinite()
        where = f"the fit at {fitter.model.poi} ="
        possible &= ~background.value.isnan()
        fitter.require(self._background_fits, background, f"{where} 0", possible)
        fitter.require(self._free_fits, self.free, "the free fit")
        if mu is not None:
            possible = self.tested.value.isfinite() | (mu == 0)
            fitter.require(self._tested_fits, self.tested, f"{where} {mu:g}", possible)


def statistic(
    model: Model, mu: float = 1.0, kind: Statistic = "qtilde", *, global_search: bool = True
) -> float:
    """Return a profile likelihood ratio statistic on the model's data.

    Args:
        mu: The tested value of the POI; "q0" always tests 0.
        kind: "qtilde", "q", "q0" or the two-sided "t" of Cowan et al., arXiv:1007.1727.
    """
    check_choice(kind, Statistic, "a test statistic")
    check_strength(mu, 0.0 if kind == "qtilde" else -math.inf)
    if kind == "t":
        check_strength(mu, float(model.low[0, model.poi_index]))
    mu = 0.0 if kind == "q0" else mu
    with model.running():
        fitter = Fitter(model, global_search)
        q = profile_statistic(fitter, fitter.fits(), mu, kind)
        fitter.raise_failure()
        return float(q[0])


def profile_statistic(fitter: Fitter, fits: Fits, mu: float, kind: Statistic) -> Tensor:
    """Return a statistic for each row of data, from a conditional fit and a free one."""
    column = fitter.model.poi_index
    tested_fits = fits.fixing(column, mu)
    tested = fitter.run(tested_fits)
    unbound = free_fits(fitter.model, fits._replace(start=tested.point), kind)
    free = fitter.run(unbound)
    if len(rows := (free.rival >= 0).nonzero()[:, 0]):
        fitter.restart(tested_fits, tested, rows, free.point[rows])
        if len(rows := out_of_order(tested.value, free.value).nonzero()[:, 0]):
            free[rows] = fitter.run(unbound.rows(rows)._replace(start=tested.point[rows]))
    fitter.require(tested_fits, tested, "the conditional fit", ~tested.value.isnan())
    fitter.require(unbound, free, "the free fit")
    return one_sided(twice_difference(tested.value, free.value), free.point[:, column], mu, kind)


def asimov_data(
    model: Model, mu: float = 0.0, *, expected: Expectation = "postfit", global_search: bool = True
) -> Tensor:
    """Return the expected counts and auxiliary data at a value of the POI, for `model.with_data`.

    Args:
        expected: With the nuisance parameters fitted to the data, or at their starting values.
    """
    check_choice(expected, Expectation, "a kind of expectation")
    check_strength(mu, -math.inf)
    with model.running():
        fitter = Fitter(model, global_search)
        fits = fitter.fits()
        if mu != 0 or model.poi in model.names:
            fits = fits.fixing(model.poi_index if mu else model.names.index(model.poi), mu)
        if expected == "prefit":
            fits = fits._replace(start=fits.start.clamp(fits.low, fits.high))
            point = fits.start
        else:
            minimum = fitter.run(fits)
            fitter.require(fits, minimum, "the fit for Asimov data", ~minimum.value.isnan())
            fitter.raise_failure()
            point = minimum.point
        data = model.expected_data(point)
    return data.squeeze(0).clone()


def blinded(model: Model, mu: float = 0.0) -> Model:
    """Return the model with its pre-fit Asimov data in place of the observed data."""
    return model.with_data(asimov_data(model, mu, expected="prefit"))
