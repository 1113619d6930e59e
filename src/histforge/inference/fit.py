"""The best fit, with its covariance."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import quantity
from histforge.inference.fitter import Fitter
from histforge.model import Model
from histforge.model.base import vector_families
from histforge.result import Result, Table, plain, second_minimum_note

_NO_CURVATURE = 1e-40


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Fit(Result):
    """A maximum-likelihood fit. The components of a vector are called `name[i]`.

    Attributes:
        uncertainties: 0 for a fixed parameter, infinite along a flat direction.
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
    """Return the global maximum of the likelihood within the parameters' bounds.

    Args:
        fixed: Values to hold parameters at, by name, as in `Model.with_parameters`; so too
            `bounds` and `init`.
        global_search: False gives the minimum nearest the start, as other tools do.
    """
    if fixed or bounds or init:
        model = model.with_parameters(fixed, bounds, init)
    with model.running():
        fitter = Fitter(model, global_search)
        fits = fitter.fits()
        minimum = fitter.run(fits)
        fitter.require(fits, minimum, "the fit")
        fitter.raise_failure()
        point, free = minimum.point, (fits.low < fits.high)[0]
        on_bound = free & ((point <= fits.low) | (point >= fits.high))[0]
        hessian = model.expand(point, fits.data).hessian()[0]
        covariance = _covariance(model, hessian, free, on_bound)
        variance = covariance.diagonal()

        def named(mask: Tensor) -> tuple[str, ...]:
            return tuple(model.names[index] for index in mask.nonzero()[:, 0].tolist())

        notes = [
            f"{text}: {', '.join(named(mask))}."
            for text, mask in (
                ("The data do not determine these parameters", variance.isinf()),
                (
                    "The Hessian is not positive definite, so there is no uncertainty for",
                    ~(variance >= 0),
                ),
            )
            if mask.any()
        ]
        return Fit(
            poi=model.poi if model.poi in model.names else None,
            values=dict(zip(model.names, point[0].tolist(), strict=True)),
            uncertainties=dict(zip(model.names, variance.sqrt().tolist(), strict=True)),
            covariance=covariance.cpu().numpy(),
            twice_nll=2 * float(model.nll(point, fits.data)[0]),
            half_deviance=float(minimum.value[0]),
            fixed=named(~free),
            at_bound=named(on_bound),
            second_minimum=fitter.second_minimum(),
            notes=tuple(notes),
        )


def _covariance(model: Model, hessian: Tensor, free: Tensor, on_bound: Tensor) -> Tensor:
    """Invert over all free parameters. Past a bound the NLL may curve down and spoil some."""
    covariance = invert_hessian(hessian, free)
    spoilt = free & (covariance.diagonal() * hessian.diagonal() < 1e-3)
    wanted = free & ~on_bound
    if model.poi in model.names and wanted[column := model.names.index(model.poi)]:
        wanted = torch.arange(len(free), device=free.device) == column
    if (spoilt & wanted).any() and on_bound.any():
        covariance, spoilt = invert_hessian(hessian, free & ~on_bound), on_bound
    covariance.diagonal().masked_fill_(spoilt, math.nan)
    return covariance


def invert_hessian(hessian: Tensor, free: Tensor) -> Tensor:
    """Return the covariance: 0 for what is not free, an infinite variance along flat directions."""
    if (covariance := invert_definite(hessian, free)) is not None:
        return covariance
    scale = _unit_scale(hessian, free)
    values, vectors = torch.linalg.eigh(hessian * scale * scale[:, None] + torch.diag(~free))
    flat = values.abs() < 1e-11
    inverse = (vectors * values.reciprocal().masked_fill(flat, 0.0)) @ vectors.T
    inverse.diagonal().masked_fill_(vectors[:, flat].square().sum(1) > 1e-8, math.inf)
    return inverse.mul_(scale).mul_(scale[:, None])


def invert_definite(hessian: Tensor, free: Tensor) -> Tensor | None:
    """Return the covariance if the free block is clearly positive definite.

    Rows with nothing right of the diagonal, as most per-bin parameters have, are eliminated first.
    """
    scale = _unit_scale(hessian, free)
    coupled = (hessian != 0).logical_and_(free).triu_(1).any(1)
    alone = ~free | (~coupled & (hessian.diagonal() > _NO_CURVATURE))
    rest = (~alone).nonzero()[:, 0]
    columns = hessian[:, rest] * scale[rest] * scale[:, None]
    coupling = columns * alone[:, None]
    factor, failed = torch.linalg.cholesky_ex(columns[rest] - coupling.T @ coupling)
    if failed or not (factor.diagonal() > 1e-5).all():
        return None
    coupling[rest, torch.arange(len(rest), device=rest.device)] = -1
    root = torch.linalg.solve_triangular(factor, coupling.T, upper=False)
    root *= scale
    covariance = root.T @ root
    covariance.diagonal().add_(alone * scale * scale)
    return covariance


def _unit_scale(hessian: Tensor, free: Tensor) -> Tensor:
    """Return the factors that make the diagonal ±1 where it is free, and 0 elsewhere."""
    size = hessian.diagonal().abs()
    return size.where(size > _NO_CURVATURE, 1.0).rsqrt() * free
