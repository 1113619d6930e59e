"""Checks and roots of covariance and correlation matrices."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import NDArray

from histforge.errors import HistforgeWarning, InputError, Problem

Array = NDArray[np.float64]

# What printing a correlation with two decimals can change it by.
ROUNDING = 5e-3
_UNNOTICEABLE = 1e-4


def split_covariance(covariance: Array, file: str) -> tuple[Array, Array]:
    """Return the standard deviations and the correlation matrix, or say why there are none."""
    variance = covariance.diagonal()
    if (variance < 0).any():
        index = int(variance.argmin())
        cause = f"the variance {variance[index]:g} is negative"
        remedy = "Check the diagonal of the matrix"
        raise InputError.of(cause, remedy, file=file, pointer=f"/covariance/{index}/{index}")
    sigma = np.sqrt(variance)
    scale = np.outer(sigma, sigma)
    if len(stray := np.argwhere((scale == 0) & (covariance != 0))):
        row, column = stray[0]
        cause = "a bin with no variance has a covariance with another"
        remedy = "Give the variance with more digits"
        raise InputError.of(cause, remedy, file=file, pointer=f"/covariance/{row}/{column}")
    correlation = np.divide(covariance, scale, out=np.eye(len(sigma)), where=scale > 0)
    return sigma, checked_correlation(correlation, file, "covariance")


def checked_correlation(matrix: Array, file: str, key: str) -> Array:
    """Return a correlation matrix made exactly symmetric, or refuse an entry of it."""
    for excess, cause, remedy in (
        (
            np.diag(np.abs(matrix.diagonal() - 1)),
            "the diagonal of a correlation matrix is 1, not {value:g}",
            "Divide percentages by 100, or give a covariance matrix as 'covariance'",
        ),
        (
            np.abs(matrix - matrix.T),
            "the matrix is not symmetric: bins {row} and {column} have the correlations "
            "{value:.4g} and {mirrored:.4g}",
            "Fill both triangles with the same values",
        ),
        (
            np.abs(matrix) - 1,
            "the matrix is not positive semi-definite: bins {row} and {column} have the "
            "correlation {value:.4g}, beyond ±1",
            "Check that entry and the two on the diagonal",
        ),
    ):
        if excess.max() > ROUNDING:
            row, column = np.unravel_index(excess.argmax(), excess.shape)
            value, mirrored = matrix[row, column], matrix[column, row]
            cause = cause.format(row=row, column=column, value=value, mirrored=mirrored)
            raise InputError.of(cause, remedy, file=file, pointer=f"/{key}/{row}/{column}")
    return (matrix + matrix.T) / 2


def symmetric_root(correlation: Array, indefinite: Problem, leeway: float = ROUNDING) -> Array:
    """Return L with L Lᵀ = correlation. Being symmetric, it keeps column i closest to bin i.

    Rounding pushes the zero eigenvalues of a nearly singular matrix below zero. They are raised
    to zero, unless that changes an entry by more than the leeway.
    """
    values, vectors = np.linalg.eigh(correlation)
    root = (vectors * np.sqrt(values.clip(0))) @ vectors.T
    repaired = root @ root.T
    change = np.abs(repaired - correlation).max()
    cause = f"{indefinite.cause} (as a correlation matrix it has the eigenvalue {values[0]:.3g})"
    where = {"file": indefinite.file, "pointer": indefinite.pointer}
    if change > leeway:
        raise InputError.of(cause, indefinite.remedy, **where)
    if change > _UNNOTICEABLE:
        outcome = f"The nearest valid one was used, which moves correlations by {change:.1g}"
        message = str(Problem(cause=cause, remedy=outcome, **where))
        warnings.warn(message, HistforgeWarning, stacklevel=2)
    return root * np.sqrt(correlation.diagonal() / repaired.diagonal())[:, None]
