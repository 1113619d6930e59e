"""The signal of a simplified likelihood: yields times a factor base^θ for each uncertainty."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError
from histforge.model.rates import Tables
from histforge.simplified_spec import SimplifiedSpec
from histforge.spec import CODE1, Gaussian, Sample


class _Effect(NamedTuple):
    """What one parameter does to one bin: the factors at +1 and −1."""

    parameter: str
    bin: int
    high: float
    low: float


@dataclass(frozen=True, kw_only=True)
class Signal(Tables):
    """Every member's signal. The effects on one bin are stacked in layers.

    Attributes:
        nominal: Shape (member, bin).
        column: The parameter of each effect among the signal's, shape (member, bin, layer).
        above: ∂(ln yield)/∂θ for θ ≥ 0, with the same shape, as has `below`.
    """

    nominal: Tensor
    column: Tensor
    above: Tensor
    below: Tensor

    def at(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the yields, and each effect's logarithmic slope, at the signal's parameters."""
        if not self.column.shape[2]:
            return self.nominal, self.above
        index = self.column.flatten(1).expand(len(theta), -1)
        values = theta.gather(1, index).unflatten(1, self.column.shape[1:])
        slope = self.above.where(values >= 0, self.below)
        return self.nominal * (values * slope).sum(2).exp(), slope

    def by_parameter(self, slope: Tensor, parameters: int) -> Tensor:
        """Return values for the effects as a matrix, shape (batch, bin, parameter)."""
        matrix = slope.new_zeros(*slope.shape[:2], parameters)
        return matrix.scatter_add_(2, self.column.expand_as(slope), slope)


def lower_signals(
    specs: Sequence[SimplifiedSpec], device: torch.device
) -> tuple[Signal, list[list[str]]]:
    """Return the tables, and each member's names for the signal's parameters."""
    samples = [_signal_of(spec) for spec in specs]
    bins = len(samples[0].nominal)
    names: list[list[str]] = []
    entries = []
    for member, (spec, sample) in enumerate(zip(specs, samples, strict=True)):
        columns: dict[str, int] = {}
        layers = [0] * bins
        for parameter, bin_, high, low in _effects(spec, sample):
            column = columns.setdefault(parameter, len(columns))
            entries.append((member, bin_, layers[bin_], column, math.log(high), -math.log(low)))
            layers[bin_] += 1
        names.append(list(columns))
    table = np.array(entries, dtype=float).reshape(-1, 6).T
    member, bin_, layer = table[:3].astype(int)
    tables = np.zeros((3, len(specs), bins, layer.max(initial=-1) + 1))
    tables[:, member, bin_, layer] = table[3:]
    column, above, below = torch.as_tensor(tables, device=device)
    nominal = torch.tensor([s.nominal for s in samples], dtype=torch.float64, device=device)
    return Signal(nominal=nominal, column=column.long(), above=above, below=below), names


def _signal_of(spec: SimplifiedSpec) -> Sample:
    """Return the one sample beside the background, or an empty one."""
    (channel,) = spec.channels
    samples = [sample for sample in channel.samples if sample.factors]
    if not samples:
        return Sample(name="signal", nominal=(0.0,) * len(channel.observed))
    sample = samples[0]
    supported = (
        len(samples) == 1
        and len(channel.samples) == 2
        and len(sample.factors) == 1
        and not (sample.formulas or sample.quadrature)
        and all(morph.curve == CODE1 for morph in sample.morphs)
    )
    if not supported:
        raise InputError.of(
            "a simplified likelihood takes one signal, with normalization and shape uncertainties",
            "Give the total yields, to a model that has no signal yet",
            file=spec.source,
        )
    return sample


def _effects(spec: SimplifiedSpec, sample: Sample) -> Iterator[_Effect]:
    """Yield the signal's uncertainties, including those that a table of yields has brought."""
    filled = [(bin_, value) for bin_, value in enumerate(sample.nominal) if value]
    for name, low, high, _ in sample.morphs:
        for bin_, value in filled:
            if low[bin_] != value or high[bin_] != value:
                yield _Effect(name, bin_, high[bin_] / value, low[bin_] / value)
    for scale in sample.scales:
        for bin_, _ in filled:
            yield _Effect(scale.parameter, bin_, max(scale.high, 1e-10), max(scale.low, 1e-10))
    for factors in sample.bin_factors:
        fixed = {parameter.name for parameter in spec.parameters if parameter.fixed}
        for bin_, _ in filled:
            term = spec.constraints.get(name := factors.parameters[bin_])
            if isinstance(term, Gaussian) and name not in fixed:
                yield _Effect(name, bin_, 1 + term.sigma, 1 / (1 + term.sigma))
