"""The best fit, with its covariance."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histforge.errors import quantity
from histforge.inference.arguments import check_model
from histforge.inference.best_fit import BestFit
from histforge.model import Model
from histforge.model.base import vector_families
from histforge.result import Result, Table, plain, second_minimum_note


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Fit(Result):
    """A maximum-likelihood fit. The components of a vector are called `name[i]`.

    Attributes:
        uncertainties: 0 for a fixed parameter, infinite for one that the data do not determine,
            and NaN for one that has none since it is held on a bound.
        covariance: The inverse Hessian over all parameters not fixed, in the order of `names`.
        half_deviance: The NLL less that of the saturated model.
        at_bound: The parameters that ended on a bound.
        second_minimum: The parameters in which there is more than one minimum.
    """

    poi: str | None
    values: dict[str, float]
    uncertainties: dict[str, float]
    covariance: NDArray[np.float64]
    twice_nll: float
    half_deviance: float
    fixed: tuple[str, ...]
    at_bound: tuple[str, ...]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters, in the model's order."""
        return tuple(self.values)

    @property
    def correlation(self) -> NDArray[np.float64]:
        """The correlation matrix; 0 off the diagonal for fixed parameters."""
        sigma = np.array([value or 1.0 for value in self.uncertainties.values()])
        with np.errstate(invalid="ignore"):
            correlation = self.covariance / np.outer(sigma, sigma)
        np.fill_diagonal(correlation, 1.0)
        return correlation

    def to_dict(self) -> dict[str, Any]:
        names = self.names
        families = vector_families(names).items()

        def gathered(values: dict[str, float]) -> dict[str, list[float]]:
            return {stem: [values[names[i]] for i in columns] for stem, columns in families}

        return plain(
            {
                "poi": self.poi,
                "mle_parameters": gathered(self.values),
                "uncertainties": gathered(self.uncertainties),
                "twice_nll": self.twice_nll,
                "half_deviance": self.half_deviance,
                "fixed": self.fixed,
                "at_bound": self.at_bound,
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        states = dict.fromkeys(self.at_bound, "AT BOUND") | dict.fromkeys(self.fixed, "fixed")
        rows = [
            (name, self.values[name], self.uncertainties[name], states.get(name, ""))
            for name in sorted(self.names, key=lambda name: name != self.poi)
        ]
        notes = second_minimum_note(self.second_minimum) + self.notes
        header = ("parameter", "value", "uncertainty", "")
        return Table(f"Best fit, 2 NLL = {self.twice_nll:.4f}", header, rows, notes)

    def __repr__(self) -> str:
        text = f"{quantity(len(self.values), 'parameter')}, 2 NLL = {self.twice_nll:.4f}"
        if self.poi is not None:
            value, error = self.values[self.poi], self.uncertainties[self.poi]
            text = f"{self.poi} = {value:.4g} ± {error:.3g}, {text}"
        bound = f", AT BOUND: {', '.join(self.at_bound)}" if self.at_bound else ""
        return f"<Fit {text}{bound}>"


def fit(
    model: Model,
    *,
    fixed: Mapping[str, Any] | None = None,
    bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
    init: Mapping[str, Any] | None = None,
    global_search: bool = True,
) -> Fit:
    """Return the maximum of the likelihood, within the parameters' bounds.

    Args:
        fixed: Values to hold parameters at, by name, as in `Model.with_parameters`; so too
            `bounds` and `init`.
        global_search: False gives the minimum nearest the start, as other tools do.
    """
    check_model(model)
    with model.running():
        own = model.with_parameters(fixed, bounds, init) if fixed or bounds or init else model
        best = BestFit(own, None, global_search)
        covariance = best.covariance.matrix
        variance = best.uncertainties.square()
        if len(unknown := (~variance.isfinite()).nonzero()[:, 0]):
            covariance = covariance.index_fill(0, unknown, 0.0).index_fill_(1, unknown, 0.0)
        notes = best.covariance_notes()
        covariance.diagonal().copy_(variance)
        return Fit(
            poi=model.poi if model.poi in model.names else None,
            values=dict(zip(model.names, best.point.tolist(), strict=True)),
            uncertainties=dict(zip(model.names, best.uncertainties.tolist(), strict=True)),
            covariance=covariance.cpu().numpy(),
            twice_nll=2 * float(model.nll(best.free.point, best.fits.data)[0]),
            half_deviance=float(best.value[0]),
            fixed=best.named(~best.floating),
            at_bound=best.named(best.at_bound),
            second_minimum=best.fitter.second_minimum(),
            notes=notes,
        )
