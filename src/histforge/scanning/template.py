"""One compiled model for any yields: they are the values of fixed parameters.

A new signal then needs no lowering, and the solver's gradient holds the derivatives by the yields.
"""

from __future__ import annotations

import copy
import math
from dataclasses import replace

import torch

from histforge.formats.names import components
from histforge.model import Model, compile_specs
from histforge.scanning.yields import Checked, Host, bins_of
from histforge.spec import BinFactors, Parameter


class Template:
    """The model for all signals with the same relative uncertainties.

    Attributes:
        columns: By channel, the parameters that hold the yields.
    """

    def __init__(self, host: Host, like: Checked, device: str | torch.device) -> None:
        self._like = like
        bins = bins_of(host.spec)
        spec = host.inject(like._replace(yields={c: (1.0,) * count for c, count in bins.items()}))
        names = {c: components(f"{host.prefix}_yield_{c}", 0, count) for c, count in bins.items()}
        channels = []
        for channel in spec.channels:
            *samples, unit = channel.samples
            factors = BinFactors(host.prefix, names[channel.name], "shapefactor")
            unit = replace(unit, bin_factors=(*unit.bin_factors, factors))
            channels.append(replace(channel, samples=(*samples, unit)))
        held = tuple(Parameter(name, 1.0, fixed=True) for row in names.values() for name in row)
        spec = replace(spec, channels=tuple(channels), parameters=spec.parameters + held)
        self._model = compile_specs([spec], device=device)
        position = {name: column for column, name in enumerate(self._model.names)}
        self.columns = {channel: [position[name] for name in names[channel]] for channel in names}

    def takes(self, signal: Checked) -> bool:
        """Return whether a signal has this model's uncertainties, up to rounding."""
        ours, theirs = self._like.widths, signal.widths
        return (signal.norm, theirs.keys()) == (self._like.norm, ours.keys()) and all(
            math.isclose(*pair, rel_tol=1e-14)
            for channel in ours
            for pair in zip(ours[channel], theirs[channel], strict=True)
        )

    def model(self, signal: Checked) -> Model:
        """Return the model with a signal's yields."""
        model = copy.copy(self._model)
        columns = [column for row in self.columns.values() for column in row]
        yields = [
            value
            for channel, row in self.columns.items()
            for value in signal.yields.get(channel, (0.0,) * len(row))
        ]
        model.init = model.init.clone()
        model.init[0, columns] = model.tensor(yields)
        return model
