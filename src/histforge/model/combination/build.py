"""The public call that combines models."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from histforge.errors import InputError
from histforge.formats.names import as_names
from histforge.model.base import Model
from histforge.model.binned import BinnedModel
from histforge.model.combination.merge import merge_binned
from histforge.model.combination.model import CombinedModel
from histforge.model.combination.naming import name_parts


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
        return merge_binned(binned, poi).model
    return CombinedModel([merge_binned(binned, poi), *others] if binned else others, poi)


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
        if model.poi and model.poi not in model.names:
            raise InputError.of(
                f"{label!r} lacks its POI {model.poi!r}, so it has no signal",
                'Apply its signal patch, or compile it with poi="" if it only measures backgrounds',
            )
    if len(devices := {str(model.device) for model in items.values()}) > 1:
        cause = f"the models are on different devices: {', '.join(sorted(devices))}"
        raise InputError.of(cause, "Make them all on one")
    return {str(label): model for label, model in items.items()}
