"""The covariance at a minimum, and what the data leave undetermined."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_NO_CURVATURE = 1e-40
# In units of the diagonal: a curvature that may be what an imperfect fit leaves of none, and an
# information that is only rounding.
_SLIGHT, _ROUNDING = 1e-5, 1e-13
# The share of a quantity's slope along a flat direction from which it is undetermined.
_ALONG = 1e-5


class Covariance(NamedTuple):
    """The inverse of a Hessian within the directions that the data determine.

    Attributes:
        matrix: 0 for parameters that are held. NaN throughout if the point is no minimum.
        flat: Orthonormal directions along which the NLL does not change, (direction, parameter).
        unit: The unit of each parameter in `flat`; 0 for one that is held.
    """

    matrix: Tensor
    flat: Tensor
    unit: Tensor

    @property
    def undetermined(self) -> Tensor:
        """Which parameters move along a flat direction."""
        return self.flat.square().sum(0) > _ALONG**2

    @property
    def sigma(self) -> Tensor:
        """The standard deviations; infinite for what is undetermined."""
        return self.matrix.diagonal().sqrt().masked_fill(self.undetermined, math.inf)

    def propagated(self, columns: Tensor, slopes: Tensor) -> Tensor:
        """Return the standard deviations of quantities with slopes (column, quantity)."""
        sigma = (slopes * (self.matrix[columns][:, columns] @ slopes)).sum(0).clamp(min=0).sqrt()
        scaled = slopes * self.unit[columns, None]
        along = (self.flat[:, columns] @ scaled).square().sum(0)
        return sigma.masked_fill(along > _ALONG**2 * scaled.square().sum(0), math.inf)


def covariance_of(hessian: Tensor, free: Tensor, information: Callable[[], Tensor]) -> Covariance:
    """Return the covariance of the free parameters.

    Args:
        information: Gives the Fisher information. A flat direction is null in that to rounding,
            however roughly the fit converged, and a strong correlation is not.
    """
    matrix, pivot = _invert_definite(hessian, free)
    flat, unit = hessian[:0], _units(hessian, free)
    if pivot < _SLIGHT:
        inert = free & (hessian.diagonal().abs() <= _NO_CURVATURE)
        flat = _flat_directions(hessian, information(), free & ~inert, unit)
        flat = torch.cat([flat, torch.diag(inert)[inert].to(flat.dtype)])
    if len(flat):
        # With a curvature of 1 added along them the inverse exists, and has a variance of 1 there.
        stiff = flat / unit.where(free, 1.0)
        matrix, _ = _invert_definite(hessian + stiff.T @ stiff, free)
        matrix -= (flat * unit).T @ (flat * unit)
    return Covariance(matrix, flat, unit)


def _flat_directions(hessian: Tensor, information: Tensor, free: Tensor, unit: Tensor) -> Tensor:
    scale = unit[free] * unit[free, None]
    values, vectors = torch.linalg.eigh(information[free][:, free].nan_to_num(0, 0, 0) * scale)
    null = vectors[:, values.abs() < _ROUNDING * max(len(values), 10)]
    # At the vertex of a formula the information vanishes too, but the NLL still curves.
    values, mixing = torch.linalg.eigh(null.T @ (hessian[free][:, free] * scale) @ null)
    within = (null @ mixing)[:, values.abs() < 10 * _SLIGHT].T
    flat = hessian.new_zeros(len(within), len(free))
    flat[:, free] = within
    return flat


def _units(hessian: Tensor, free: Tensor) -> Tensor:
    """Return the factors that make the diagonal ±1 where it is free, and 0 elsewhere."""
    size = hessian.diagonal().abs()
    return size.where(size > _NO_CURVATURE, 1.0).rsqrt() * free


def _invert_definite(hessian: Tensor, free: Tensor) -> tuple[Tensor, float]:
    """Return the inverse of the free block, or NaN, and its least pivot in `_units`, or 0.

    Rows with nothing right of the diagonal, as most per-bin parameters have, are eliminated first.
    """
    unit = _units(hessian, free)
    coupled = (hessian != 0).logical_and_(free).triu_(1).any(1)
    alone = ~free | (~coupled & (hessian.diagonal() > _NO_CURVATURE))
    rest = (~alone).nonzero()[:, 0]
    columns = hessian[:, rest] * unit[rest] * unit[:, None]
    coupling = columns * alone[:, None]
    factor, failed = torch.linalg.cholesky_ex(columns[rest] - coupling.T @ coupling)
    if failed:
        return torch.full_like(hessian, math.nan), 0.0
    coupling[rest, torch.arange(len(rest), device=rest.device)] = -1
    root = torch.linalg.solve_triangular(factor, coupling.T, upper=False)
    root *= unit
    covariance = root.T @ root
    covariance.diagonal().add_(alone * unit * unit)
    return covariance, float(factor.diagonal().amin()) ** 2 if len(rest) else 1.0
