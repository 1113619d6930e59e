"""The goodness of fit against the saturated model (Baker and Cousins, NIM 221 (1984) 437)."""

from __future__ import annotations

import math
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from histforge.errors import FitError, InputError
from histforge.inference.arguments import check_model
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.fitter import Fitter
from histforge.inference.grids import Array
from histforge.inference.toys.ensemble import Ensemble, ToyRunner, check_count
from histforge.inference.toys.tails import Probability, probability_of
from histforge.inference.two_sided import log_chi2_tail
from histforge.model import Model
from histforge.result import Result, Table, plain, probability_text, second_minimum_note

_FEW_EVENTS = 5.0
_TIE = 1e-7


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class GoodnessOfFit(Result):
    """How well the best fit describes the data.

    Attributes:
        statistic: 2 (NLL − saturated NLL), constraints included.
        degrees_of_freedom: The bins, less the free parameters that have no constraint.
        log_asymptotic_p: From the χ² distribution; NaN with no degree of freedom.
        toy_statistics: The statistic of each toy, NaN where its fit failed; None without toys.
    """

    statistic: float
    degrees_of_freedom: int
    log_asymptotic_p: float
    toy_statistics: Array | None = None
    seed: int | None = None
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def asymptotic_p(self) -> float:
        """The χ² p-value."""
        return math.exp(self.log_asymptotic_p)

    @property
    def toys(self) -> int:
        """How many toys have a statistic."""
        return 0 if self.toy_statistics is None else int(np.isfinite(self.toy_statistics).sum())

    @property
    def failed_toys(self) -> int:
        """How many toys have none."""
        return 0 if self.toy_statistics is None else len(self.toy_statistics) - self.toys

    @property
    def is_bound(self) -> bool:
        """Whether no toy fits as badly, so that `p_value` is an upper bound at 95% CL."""
        return self.toys > 0 and self._from_toys().is_bound

    @property
    def p_value(self) -> float:
        """The share of toys that fit no better, or else the χ² p-value."""
        return self._from_toys().value if self.toys else self.asymptotic_p

    @property
    def p_error(self) -> float | None:
        """The Monte Carlo error of a p-value from toys."""
        return self._from_toys().error if self.toys and not self.is_bound else None

    def to_dict(self) -> dict[str, Any]:
        derived = ("p_value", "p_error", "is_bound", "asymptotic_p", "toys", "failed_toys")
        fields = {key: value for key, value in vars(self).items() if key != "toy_statistics"}
        return plain(fields | {name: getattr(self, name) for name in derived})

    def table(self) -> Table:
        rows = [
            ("statistic", self.statistic),
            ("degrees of freedom", self.degrees_of_freedom),
            ("asymptotic p-value", probability_text(self.log_asymptotic_p, 4)),
            *[(f"{self.toys} toys", self.p_text())] * (self.toys > 0),
        ]
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table("Saturated goodness of fit", ("", "value"), rows, notes)

    def p_text(self) -> str:
        """Return the p-value for people, with its error or as a bound."""
        if not self.toys:
            return f"p = {probability_text(self.log_asymptotic_p, 3)}"
        if self.is_bound:
            return f"p < {self.p_value:.2g}"
        return f"p = {self.p_value:.3g} ± {self.p_error:.2g}"

    def __repr__(self) -> str:
        size = f"{self.statistic:.4g} for {self.degrees_of_freedom} degrees of freedom"
        return f"<GoodnessOfFit {size}, {self.p_text()}>"

    def _from_toys(self) -> Probability:
        values = np.empty(0) if self.toy_statistics is None else self.toy_statistics
        hits = int((values >= self.statistic - _TIE * (1 + self.statistic)).sum())
        return probability_of(hits, self.toys)


def goodness_of_fit(
    model: Model,
    *,
    toys: int | None = None,
    seed: int = 0,
    bounds: Bounds | None = None,
    global_search: bool = True,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> GoodnessOfFit:
    """Return the saturated statistic and its p-value. The POI floats unless it is fixed.

    Args:
        toys: Take the p-value from this many toys, drawn at the best fit with their auxiliary data.
        workers: As in `cls`, with `executor` and `scheduler`. The other arguments are those of
            `interval`.
    """
    check_model(model)
    if toys is not None:
        check_count(toys)
        if not model.asimov_is_best_fit:
            cause = "toys of this model keep its auxiliary data still, which biases the p-value"
            raise InputError.of(cause, "Use the asymptotic p-value, or a model that moves them")
    with model.running():
        best = BestFit(model, bounds, global_search)
        point, expected = best.free.point, best.model.expected_data(best.free.point)
        if model.asimov_is_best_fit and model.half_deviance(point, expected).abs() > 1e-4:
            remedy = "Give it a half_deviance method that is 0 on its expected data"
            raise InputError.of(f"{type(model).__name__} has no saturated model", remedy)
        is_bin, idle = _roles(best, expected)
        with_idle = model.observed.where(idle, expected)
        constant = model.half_deviance(point, with_idle) - model.half_deviance(point, expected)
        statistic = max(2 * float(best.value - constant), 0.0)
        live = is_bin & ((expected != 0) | (model.observed != 0))[0]
        degrees = max(int(live.sum()) - _determined(best), 0)
        result = GoodnessOfFit(
            statistic=statistic,
            degrees_of_freedom=degrees,
            log_asymptotic_p=log_chi2_tail(statistic, degrees) if degrees else math.nan,
            second_minimum=best.fitter.second_minimum(),
            notes=best.notes(),
        )
        if toys is None:
            return replace(result, notes=result.notes + _caveats(degrees, expected[0, live]))
    # Tensors of a finished fit go to workers as ordinary ones.
    point, idle, expected = point.clone(), idle.clone(), expected.clone()
    function = partial(_toy_statistic, point, idle, expected)
    runner = ToyRunner(seed, global_search, workers, executor, scheduler)
    (values,) = runner.run(best.model, [Ensemble(point, toys, function)])
    result = replace(result, toy_statistics=values, seed=seed)
    if not result.toys:
        raise FitError("The fit failed on every toy. Fix or bound what the data cannot determine.")
    notes = (f"The fit FAILED on {result.failed_toys} toys, which the p-value leaves out.",)
    return replace(result, notes=result.notes + notes * (result.failed_toys > 0))


def _roles(best: BestFit, expected: Tensor) -> tuple[Tensor, Tensor]:
    """Return which data are bins, and which are auxiliary measurements of fixed parameters.

    The latter test nothing: they would add a constant to the data's statistic, and noise to toys'.
    """
    is_bin = torch.zeros_like(expected[0], dtype=torch.bool)
    for bins in best.model.bin_labels().values():
        is_bin[bins] = True
    nudge = 1e-3 * (1 + best.point.abs()) * best.floating
    moved = best.model.expected_data(best.free.point + nudge)
    return is_bin, (moved == expected)[0] & ~is_bin & best.model.asimov_is_best_fit


def _determined(best: BestFit) -> int:
    """Return how many independent directions only the bins determine."""
    unconstrained = len(set(best.named(best.floating)).difference(best.model.priors()))
    return unconstrained - len(best.covariance.flat)


def _caveats(degrees: int, expected: Tensor) -> tuple[str, ...]:
    if not degrees:
        return ("The free parameters leave no degree of freedom, so there is no χ² p-value.",)
    if few := int((expected < _FEW_EVENTS).sum()):
        return (
            f"{few} of {len(expected)} bins expect fewer than {_FEW_EVENTS:g} events, so the χ² "
            "p-value is doubtful. Check it with toys.",
        )
    return ()


def _toy_statistic(
    point: Tensor, idle: Tensor, expected: Tensor, fitter: Fitter, data: Tensor
) -> Tensor:
    value = fitter.run(fitter.fits(expected.where(idle, data), point)).value
    return (2 * value).clamp(min=0).where(value.isfinite(), math.nan)
