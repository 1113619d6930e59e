"""A simplified likelihood from arrays."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from numpy.typing import ArrayLike

from histforge.errors import InputError
from histforge.formats.simplified import SimplifiedReading
from histforge.formats.text import read_json
from histforge.model.simplified.model import SimplifiedModel
from histforge.simplified_spec import check_bins


def simplified(
    kind: str,
    *,
    observations: ArrayLike,
    background: ArrayLike,
    signal: ArrayLike | None = None,
    uncertainties: ArrayLike | None = None,
    covariance: ArrayLike | None = None,
    correlation: ArrayLike | None = None,
    third_moments: ArrayLike | None = None,
    envelopes: ArrayLike | None = None,
    signal_uncertainties: Sequence[Mapping[str, Any]] | None = None,
    convention: Literal["histforge", "spey"] = "histforge",
    poi: str = "mu",
    channel: str = "SR",
    description: str = "",
    device: str | torch.device = "cpu",
    threads: int = 1,
) -> SimplifiedModel:
    """Return a simplified likelihood (CMS-NOTE-2017-001; Buckley et al., arXiv:1809.05548).

    The arguments are the keys of the JSON form. An input that the kind does not use is refused.

    Args:
        kind: "poisson"; "normal" or "uncorrelated_background", with `uncertainties`;
            "multivariate_normal" or "correlated_background", with `covariance`;
            "third_moment_expansion", with `covariance` and either `third_moments` or `envelopes`;
            "effective_sigma", with `correlation` and `envelopes`.
        uncertainties: Absolute, on the background. With `correlation` they make a covariance.
        envelopes: Absolute uncertainties on the background as (up, down). Signs are dropped.
        signal_uncertainties: Each with a "name", the "type" "normalization" or "shape", and
            absolute "uncertainties" by bin, as single values or as (up, down).
        convention: "spey" keeps the auxiliary data of Asimov data and toys at 0 and uses Spey's
            formula for the effective σ, which reproduces the numbers published with Spey.
    """
    check_bins(observations, pointer="/observations")  # Before a huge covariance is copied.
    given = {
        "kind": kind.removeprefix("default.") if isinstance(kind, str) else kind,
        "observations": observations,
        "background": background,
        "signal": signal,
        "uncertainties": uncertainties,
        "covariance": covariance,
        "correlation": correlation,
        "third_moments": third_moments,
        "envelopes": envelopes,
        "signal_uncertainties": signal_uncertainties,
        "convention": convention,
        "poi": poi,
        "channel": channel,
        "description": description,
    }
    document = {key: _plain(key, value) for key, value in given.items() if value is not None}
    spec = SimplifiedReading(document, "").spec()
    if problems := spec.impossible_bins():
        raise InputError(*problems)
    return SimplifiedModel([spec], device, threads)


def _plain(key: str, value: Any) -> Any:
    """Return an argument as parsed JSON would hold it."""
    if hasattr(value, "__array__"):
        return (value if isinstance(value, torch.Tensor) else value.__array__()).tolist()
    try:
        return read_json([value])[0][0]
    except InputError:
        cause = f"{type(value).__name__} {value!r:.60} is not made of numbers and lists"
        raise InputError.of(cause, "Give a list or an array", pointer=f"/{key}") from None
