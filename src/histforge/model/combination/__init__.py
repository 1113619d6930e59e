"""Several models as one, with a common parameter of interest."""

from histforge.model.combination.build import combine_models
from histforge.model.combination.model import CombinedModel

__all__ = ["CombinedModel", "combine_models"]
