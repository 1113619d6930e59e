"""Likelihoods as tensors: the protocol that inference sees, and the binned model."""

from histforge.model.base import Model
from histforge.model.binned import BinnedModel
from histforge.model.channels import ChannelModel
from histforge.model.compile import compile_specs

__all__ = ["BinnedModel", "ChannelModel", "Model", "compile_specs"]
