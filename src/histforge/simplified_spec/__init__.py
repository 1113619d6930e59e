"""The description of a simplified likelihood: counts, and a background known by its moments."""

from histforge.simplified_spec.background import (
    INPUTS,
    MAX_BINS,
    NUISANCE,
    Background,
    check_bins,
    check_kind,
    describe_background,
    inputs_for,
)
from histforge.simplified_spec.spec import SimplifiedSpec, background_sample

__all__ = [
    "INPUTS",
    "MAX_BINS",
    "NUISANCE",
    "Background",
    "SimplifiedSpec",
    "background_sample",
    "check_bins",
    "check_kind",
    "describe_background",
    "inputs_for",
]
