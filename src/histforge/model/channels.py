"""What the models of counts in channels have in common."""

from __future__ import annotations

import math
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import InputError, Problem
from histforge.model.base import Model
from histforge.spec import Parameter, Spec


class ChannelModel(Model):
    """A compiled Spec. Its data are the counts of all bins, then the auxiliary measurements.

    Args:
        spec: That of the first member.
        members: The parameters of each member, by column.

    Attributes:
        channels: The bins of each channel, as a slice of the data.
    """

    def __init__(
        self,
        spec: Spec,
        members: Sequence[Sequence[Parameter]],
        observed: Any,
        device: str | torch.device,
        threads: int,
    ) -> None:
        super().__init__(members[0], observed, spec.poi, device, threads)
        self._set_ranges(members)
        self.spec, self.groups = spec, dict(spec.groups)
        self._poi_problem = spec.poi_problem()
        self._member_names = [tuple(parameter.name for parameter in row) for row in members]
        edges = [0, *accumulate(len(channel.observed) for channel in spec.channels)]
        self.bins = edges[-1]
        spans = zip(spec.channels, pairwise(edges), strict=True)
        self.channels = {channel.name: slice(*span) for channel, span in spans}

    @abstractmethod
    def rates(self, theta: Tensor) -> Tensor:
        """Return the expected total of every bin, shape (*batch, bin)."""

    @abstractmethod
    def expected_yields(
        self, values: Mapping[str, Any] | Tensor | None = None
    ) -> dict[str, dict[str, NDArray[np.float64]]]:
        """Return the yields by channel and sample, at the starting values or at those given.

        A tensor of shape (*batch, parameter) gives yields of shape (*batch, bin).
        """

    def asimov_minimum(self, theta: Tensor, data: Tensor) -> Tensor:
        # What a fit leaves of a total that it presses against zero would swamp a weak signal's q.
        value = self.half_deviance(theta, data)
        return value.masked_fill(value.isfinite(), 0.0)

    def bin_labels(self) -> dict[str, slice]:
        return self.channels

    def names_of(self, member: int) -> tuple[str, ...]:
        return self._member_names[member]

    def poi_problem(self) -> Problem | None:
        return self._poi_problem

    def bin_name(self, index: int) -> str:
        """Return the channel of a bin and its place there, for messages."""
        starts = [bins.start for bins in self.channels.values()]
        channel = bisect_right(starts, index) - 1
        return f"channel {self.spec.channels[channel].name!r}, bin {index - starts[channel]}"

    def _flat(self, theta: Tensor) -> Tensor:
        if theta.shape[-1:] != (len(self.names),):
            cause = f"a tensor of shape {tuple(theta.shape)} does not hold parameter values"
            raise InputError.of(cause, f"Make its last axis {len(self.names)} long")
        return theta.reshape(math.prod(theta.shape[:-1]), len(self.names))
