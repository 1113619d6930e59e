"""One compiled model for any yields: they are the values of fixed parameters.

A new signal then needs no lowering, and the solver's gradient holds the derivatives by the yields.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.formats.names import components
from histforge.formats.text import collector_paused
from histforge.model import BinnedModel
from histforge.scanning.yields import Bins, Checked, Host, bins_of
from histforge.spec import BinFactors, Parameter, Spec


class Kind(NamedTuple):
    """Which uncertainties a signal has. Signals of one kind have the same parameters."""

    has_widths: bool
    has_norm: bool

    @classmethod
    def of(cls, signal: Checked) -> Kind:
        """Return the kind of a signal."""
        return cls(bool(signal.widths), bool(signal.norm))


class Template:
    """The model for signals of one `Kind`. Only their common uncertainties are compiled in.

    Attributes:
        columns: By channel, the parameters that hold the yields.
    """

    def __init__(self, host: Host, like: Sequence[Checked], device: str | torch.device) -> None:
        ones = {channel: (1.0,) * count for channel, count in bins_of(host.spec).items()}
        self._needs = norms, uncertain = _needs(like)
        widths = {channel: row for channel, row in ones.items() if channel in uncertain}
        self._member_of = {norm: member for member, norm in enumerate(norms)}
        names = {c: components(f"{host.prefix}_yield_{c}", 0, len(row)) for c, row in ones.items()}
        with collector_paused():
            specs = [_held(host, Checked(ones, widths, norm), names) for norm in norms]
            self._model = BinnedModel(specs, device, threads=1)
        position = {name: column for column, name in enumerate(self._model.names)}
        self.columns = {channel: [position[name] for name in names[channel]] for channel in names}
        self._stat_columns = {
            channel: [position[name] for name in components(host.stat_name(channel), 0, len(row))]
            for channel, row in widths.items()
        }

    def takes(self, signals: Sequence[Checked]) -> bool:
        """Return whether these signals would be given this very model."""
        return _needs(signals) == self._needs

    def model(self, signals: Sequence[Checked]) -> BinnedModel:
        """Return the model with a member for each signal."""
        members = [self._member_of[signal.norm] for signal in signals]
        model = self._model.copies(torch.tensor(members, device=self._model.device))
        model.one_background = True
        columns, yields = self._table([signal.yields for signal in signals], self.columns)
        model.init[:, columns] = yields
        if self._stat_columns:
            columns, widths = self._table([each.widths for each in signals], self._stat_columns)
            model.fixed[:, columns] = widths == 0
            model.constraints = model.constraints.with_widths(columns, widths + (widths == 0))
        return model

    def _table(self, rows: list[Bins], columns: Mapping[str, list[int]]) -> tuple[Tensor, Tensor]:
        """Return the columns of all channels, and each row's numbers for them; 0 if it has none."""
        zeros = [(channel, (0.0,) * len(own)) for channel, own in columns.items()]
        numbers = chain.from_iterable(row.get(*default) for row in rows for default in zeros)
        table = self._model.tensor(np.fromiter(numbers, float)).view(len(rows), -1)
        return torch.tensor([*chain(*columns.values())], device=table.device), table


def _needs(signals: Sequence[Checked]) -> tuple[list[float], set[str]]:
    """Return the signals' common uncertainties, and the channels in which any has others."""
    norms = sorted({signal.norm for signal in signals})
    return norms, set().union(*(signal.widths for signal in signals))


def _held(host: Host, unit: Checked, names: Mapping[str, tuple[str, ...]]) -> Spec:
    """Return the Spec with a signal of one event per bin, times fixed parameters of these names."""
    spec, channels = host.inject(unit), []
    for channel in spec.channels:
        *samples, signal = channel.samples
        factors = BinFactors(host.prefix, names[channel.name], "shapefactor")
        signal = replace(signal, bin_factors=(*signal.bin_factors, factors))
        channels.append(replace(channel, samples=(*samples, signal)))
    held = tuple(Parameter(name, 1.0, fixed=True) for row in names.values() for name in row)
    return replace(spec, channels=tuple(channels), parameters=spec.parameters + held)
