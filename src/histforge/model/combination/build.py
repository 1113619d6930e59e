"""The public call that combines models."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from histforge.errors import InputError
from histforge.formats.names import as_names
from histforge.model.base import Model
from histforge.model.binned import BinnedModel
from histforge.model.channels import ChannelModel
from histforge.model.combination.merge import merge_binned
from histforge.model.combination.model import CombinedModel
from histforge.model.combination.naming import Part, name_parts


def combine_models(
    *models: Model | Iterable[Model] | Mapping[str, Model],
    shared: Iterable[str] = (),
    poi: str | None = None,
) -> Model:
    """Return the product of the likelihoods of models of any kinds, as functions of one POI.

    Their events must not overlap. Binned models alone make a `BinnedModel`.

    Args:
        models: The models, a list of them, or a mapping from labels to them. The default labels
            are "model1", "model2"... A parameter or a channel whose name occurs in several
            models becomes `label.name`.
        shared: The parameters, vectors or groups that are one and the same in all models that
            have them. Their constraints must agree, and count once. All others are independent.
        poi: What to call the common POI; by default what the first model calls its own.
    """
    labelled = _labelled(models)
    poi = poi or next((model.poi for model in labelled.values() if model.poi), None)
    parts = name_parts(labelled, as_names(shared), poi)
    binned = [part for part in parts if type(part.model) is BinnedModel]
    others = [part for part in parts if type(part.model) is not BinnedModel]
    if not others:
        model = merge_binned(binned, poi).model
    else:
        model = CombinedModel([merge_binned(binned, poi), *others] if binned else others, poi)
    return model.with_parameters(bounds=_bounds_by_user(parts, model))


def _bounds_by_user(parts: Sequence[Part], model: Model) -> dict[str, tuple[float, float]]:
    """Return the bounds that the user has set, which no other model's search range may narrow."""
    bounds: dict[str, tuple[float, float]] = {}
    for part in parts:
        for name in map(part.names.__getitem__, part.model.bounded_by_user):
            low, high = float(model.low[0, model.names.index(name)]), math.inf
            for other in (other for other in parts if name in other.names.values()):
                column = list(other.names.values()).index(name)
                high = min(high, float(other.model.fit_bounds()[1][0, column]))
            bounds[name] = low, high
    return bounds


def _labelled(given: tuple[Any, ...]) -> dict[str, Model]:
    items: Any = given[0] if len(given) == 1 and isinstance(given[0], Iterable) else given
    if not isinstance(items, Mapping):
        items = {f"model{number}": model for number, model in enumerate(items, 1)}
    if not items:
        raise InputError.of("there is nothing to combine", "Give at least one model")
    for label, model in items.items():
        if not isinstance(model, Model):
            remedy = "Compile a workspace first, or combine documents with hf.combine"
            raise InputError.of(f"{label!r} is a {type(model).__name__}, not a model", remedy)
        if model.members > 1:
            raise InputError.of(f"{label!r} stands for many signals", "Combine one at a time")
        # A part with no signal may join, but not one whose signal has a misspelt name.
        spec = model.spec if isinstance(model, ChannelModel) else None
        if spec and model.poi not in model.names and (near := spec.near_poi()):
            cause = f"{label!r} lacks its POI {model.poi!r}"
            raise InputError.of(cause, f"Did you mean {near!r}? Name it with poi=")
    if len(devices := {str(model.device) for model in items.values()}) > 1:
        cause = f"the models are on different devices: {', '.join(sorted(devices))}"
        raise InputError.of(cause, "Make them all on one")
    return {str(label): model for label, model in items.items()}
