"""Specs to a model."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from histforge.errors import InputError, explaining_lack_of_memory
from histforge.formats.text import collector_paused
from histforge.model.binned import BinnedModel
from histforge.model.channels import ChannelModel
from histforge.model.simplified.model import SimplifiedModel
from histforge.simplified_spec import SimplifiedSpec
from histforge.spec import Spec


@explaining_lack_of_memory()
def compile_specs(
    specs: Sequence[Spec], *, device: str | torch.device = "cpu", threads: int = 1
) -> ChannelModel:
    """Return one model with a member for each Spec. They must have the same `shape_of`.

    Sample objects that all Specs share are lowered once; the others get an axis over members.
    """
    if problems := [problem for spec in specs for problem in spec.impossible_bins()]:
        raise InputError(*problems)
    if moments := [spec for spec in specs if isinstance(spec, SimplifiedSpec)]:
        return SimplifiedModel(moments, device, threads)
    with collector_paused():
        return BinnedModel(specs, device, threads)
