"""From the published moments of a background to its dependence on nuisance parameters."""

from __future__ import annotations

import hashlib
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from histforge.errors import HistforgeWarning, InputError, Problem, suggest
from histforge.simplified_spec.matrices import (
    Array,
    checked_correlation,
    split_covariance,
    symmetric_root,
)

MAX_BINS = 2000
NUISANCE = "theta"

_COVARIANCE = (("covariance",), ("correlation", "uncertainties"))
# The sets of inputs that describe each kind's background, the usual one first.
INPUTS: dict[str, tuple[tuple[str, ...], ...]] = {
    "poisson": ((),),
    "normal": (("uncertainties",),),
    "multivariate_normal": _COVARIANCE,
    "uncorrelated_background": (("uncertainties",),),
    "correlated_background": _COVARIANCE,
    "third_moment_expansion": tuple(
        (*second, third) for third in ("third_moments", "envelopes") for second in _COVARIANCE
    ),
    "effective_sigma": (("correlation", "envelopes"), ("covariance", "envelopes")),
}
MOMENTS = ("uncertainties", "covariance", "correlation", "third_moments", "envelopes")
# The quadratic form is itself an approximation, so its correlations get more room than rounding.
_SKEW_LEEWAY = 0.03


@dataclass(frozen=True, kw_only=True, eq=False)
class Background:
    """The background of each bin as a function of t = mixing @ θ, where θ is standard normal.

    With the rows (p, q, r) of `coefficients`, the curves are:

    - "quadratic": p + q t + r t².
    - "barlow": p + x, where x = t √(q + r x) (Barlow, arXiv:physics/0406120).
    - "spey": p + t √(q + r t), with a floor under the root.

    Attributes:
        mixing: Shape (bin, nuisance parameter). Some kinds have no parameters.
        whitening: For Gaussian counts, the matrix that makes their residuals standard normal.
        moves_auxiliary: Whether Asimov data and toys move the measurements of the parameters.
    """

    kind: str
    moves_auxiliary: bool
    yields: Array
    curve: Literal["quadratic", "barlow", "spey"] = "quadratic"
    coefficients: Array
    mixing: Array
    whitening: Array | None = None

    @property
    def gaussian(self) -> bool:
        """Whether the counts are Gaussian rather than Poisson."""
        return self.whitening is not None

    @property
    def parameters(self) -> tuple[str, ...]:
        """The names of the nuisance parameters."""
        return tuple(f"{NUISANCE}[{index}]" for index in range(self.mixing.shape[1]))

    @cached_property
    def digest(self) -> str:
        """The same for equal backgrounds."""
        digest = hashlib.sha256(f"{self.kind} {self.curve} {self.moves_auxiliary}".encode())
        for array in (self.yields, self.coefficients, self.mixing, self.whitening):
            digest.update(b"" if array is None else array.tobytes())
        return digest.hexdigest()


def check_bins(observations: Any, file: str = "", pointer: str = "") -> None:
    """Refuse more bins than the dense matrices of a simplified likelihood are made for."""
    is_list = isinstance(observations, list | tuple) or getattr(observations, "ndim", 0) > 0
    if is_list and (bins := len(observations)) > MAX_BINS:
        cause = f"{bins} bins are more than the limit of {MAX_BINS} for a simplified likelihood"
        remedy = "Split the bins into independent models"
        raise InputError.of(cause, remedy, file=file, pointer=pointer)


def check_kind(kind: str) -> None:
    """Refuse an unknown kind."""
    if kind not in INPUTS:
        raise InputError.of(
            f"{kind!r} is not a kind of simplified likelihood", suggest(kind, INPUTS)
        )


def inputs_for(kind: str, available: Mapping[str, Any], file: str = "") -> dict[str, Any]:
    """Return a document of one kind from more inputs than it takes, deriving what is missing."""
    check_kind(kind)
    known = dict(available)
    if "covariance" in known and INPUTS[kind] == (("uncertainties",),):
        sigma, _ = split_covariance(np.array(known["covariance"], dtype=float), file)
        known["uncertainties"] = sigma.tolist()
    chosen = next((keys for keys in INPUTS[kind] if known.keys() >= set(keys)), None)
    if chosen is None:
        raise _wrong_inputs(kind, [key for key in MOMENTS if key in known], file)
    kept = {key: value for key, value in known.items() if key in chosen or key not in MOMENTS}
    return kept | {"kind": kind}


def describe_background(kind: str, spey: bool, given: Mapping[str, Array], file: str) -> Background:
    """Return a background from arrays of the right shapes, keyed as in the JSON form."""
    present = [key for key in MOMENTS if key in given]
    if set(present) not in map(set, INPUTS[kind]):
        raise _wrong_inputs(kind, present, file)
    yields = given["background"]
    zeros = np.zeros_like(yields)
    certain = Background(
        kind=kind,
        moves_auxiliary=not spey,
        yields=yields,
        coefficients=np.stack([yields, zeros, zeros]),
        mixing=np.zeros((len(yields), 0)),
    )
    if kind == "poisson":
        return certain
    sigma, correlation = given.get("uncertainties", zeros), np.eye(len(yields))
    if "covariance" in given:
        sigma, correlation = split_covariance(given["covariance"], file)
    elif "correlation" in given:
        correlation = checked_correlation(given["correlation"], file, "correlation")
    indefinite = Problem(
        file=file,
        pointer="/covariance" if "covariance" in given else "/correlation",
        cause="the matrix is not positive semi-definite",
        remedy="Check the order of its rows and the signs of its entries, or give more digits",
    )
    if kind in ("normal", "multivariate_normal"):
        return replace(certain, whitening=_whitening(sigma, correlation, indefinite))
    mixing = symmetric_root(correlation, indefinite)
    if kind == "effective_sigma":
        coefficients = _widths(yields, given["envelopes"], spey)
        curve: Literal["spey", "barlow"] = "spey" if spey else "barlow"
        return replace(certain, curve=curve, coefficients=coefficients, mixing=mixing)
    linear, quadratic = sigma, zeros
    if kind == "third_moment_expansion":
        moments = given.get("third_moments")
        moments = third_moments_of(given["envelopes"]) if moments is None else moments
        linear, quadratic = _skewed(sigma, moments, file)
        mixing = _skewed_mixing(mixing * sigma[:, None], linear, quadratic, spey, file)
    coefficients = np.stack([yields - quadratic, linear, quadratic])
    return replace(certain, coefficients=coefficients, mixing=mixing)


def third_moments_of(envelopes: Array) -> Array:
    """Return the third moments, about the join, of two half Gaussians with widths (up, down)."""
    up, down = np.abs(envelopes).T
    return math.sqrt(8 / math.pi) * (up - down) * (up * up + down * down)


def _wrong_inputs(kind: str, present: list[str], file: str) -> InputError:
    def listed(keys: Any) -> str:
        return " with ".join(map(repr, keys)) or "no uncertainties"

    cause = f"the kind {kind!r} takes {', or '.join(map(listed, INPUTS[kind]))}"
    cause += f", but has {' and '.join(map(repr, present))}" if present else ""
    suited = [repr(other) for other, sets in INPUTS.items() if set(present) in map(set, sets)]
    remedy = "Give just those" + (f", or use the kind {' or '.join(suited)}" if suited else "")
    return InputError.of(cause, remedy, file=file, pointer="/kind")


def _whitening(sigma: Array, correlation: Array, indefinite: Problem) -> Array:
    if not sigma.all():
        cause = f"bin {sigma.argmin()} has no uncertainty, so its count cannot be Gaussian"
        raise InputError.of(cause, "Give it one, or use a Poisson kind", file=indefinite.file)
    values, vectors = np.linalg.eigh(correlation)
    if values[0] < 1e-13 * values[-1]:
        symmetric_root(correlation, indefinite)  # That is the better reason, where it applies.
        cause = "the matrix is singular, so Gaussian counts have no density"
        remedy = "Add the counts' own variance to its diagonal, or use 'correlated_background'"
        raise InputError(replace(indefinite, cause=cause, remedy=remedy))
    return (vectors / np.sqrt(values)).T / sigma


def _widths(yields: Array, envelopes: Array, spey: bool) -> Array:
    up, down = np.abs(envelopes).T
    if spey:
        return np.stack([yields, up * down - (up - down) * yields, up - down])
    # A one-sided uncertainty keeps a trace of the other side, or t = 0 would be a saddle point.
    return np.stack([yields, np.maximum(up * down, 1e-6 * (up - down) ** 2), up - down])


def _skewed(sigma: Array, moments: Array, file: str) -> tuple[Array, Array]:
    """Return K and C of Buckley et al., arXiv:1809.05548, which give these moments."""
    largest = math.sqrt(8) * sigma**3
    if (excessive := np.abs(moments) > largest * (1 + 1e-12)).any():
        problem = Problem(
            file=file,
            cause=f"the third moments of bins {np.flatnonzero(excessive).tolist()} exceed √8 σ³, "
            "the most that a quadratic can have",
            remedy="They are taken as 0; the kind 'effective_sigma' has no such limit",
        )
        warnings.warn(str(problem), HistforgeWarning, stacklevel=2)
    share = np.divide(moments, largest, out=np.zeros_like(sigma), where=~excessive & (sigma > 0))
    # The root of the cubic m = 6σ²C − 4C³, in a form that keeps its digits at small m.
    quadratic = math.sqrt(2) * sigma * np.sin(np.arcsin(share.clip(-1, 1)) / 3)
    return np.sqrt(np.maximum(sigma**2 - 2 * quadratic**2, 1e-6 * sigma**2)), quadratic


def _skewed_mixing(root: Array, linear: Array, quadratic: Array, spey: bool, file: str) -> Array:
    """Return the root of the ρ that solves Σ = K K ρ + 2 C C ρ²."""
    covariance = root @ root.T
    if spey:
        quadratic = quadratic + np.where(quadratic < 0, -1e-5, 1e-5)
    product = np.outer(linear, linear)
    discriminant = product**2 + 8 * np.outer(quadratic, quadratic) * covariance
    unreachable = Problem(
        file=file,
        cause="the correlation that these third moments and this covariance imply is impossible",
        remedy="Use the kind 'effective_sigma' or 'correlated_background'",
    )
    if not spey and (discriminant < 0).any():
        row, column = np.argwhere(discriminant < 0)[0]
        cause = f"{unreachable.cause} for bins {row} and {column}"
        raise InputError(replace(unreachable, cause=cause))
    total = np.sqrt(np.abs(discriminant)) + product
    numerator = 2 * covariance
    if (negative := discriminant < 0).any():  # Spey takes the root of the absolute value.
        numerator = np.where(negative, total * (total - 2 * product), numerator)
        numerator /= np.where(negative, 4 * np.outer(quadratic, quadratic), 1.0)
    rho = np.divide(numerator, total, out=np.eye(len(linear)), where=total > 0)
    return symmetric_root(rho, unreachable, _SKEW_LEEWAY)
