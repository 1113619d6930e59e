"""Simplified likelihoods: counts in bins, and a background that is known through its moments."""

from histforge.model.simplified.build import simplified
from histforge.model.simplified.model import SimplifiedModel

__all__ = ["SimplifiedModel", "simplified"]
