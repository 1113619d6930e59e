"""Workspaces from lists, arrays and histograms."""

from __future__ import annotations

import math
from collections.abc import Sized
from dataclasses import replace
from typing import Self

import numpy as np

from histforge.errors import InputError, suggest
from histforge.formats.lowered import SpecReading
from histforge.formats.pyhf.writer import FAR
from histforge.spec import Parameter, Spec
from histforge.workspace.builder_parts import (
    Bins,
    ChannelBuilder,
    Json,
    SampleBuilder,
    finite_number,
)
from histforge.workspace.workspace import Workspace, load


class WorkspaceBuilder:
    """Collects channels, samples and modifiers. Modifiers of one name share their parameter.

    Args:
        poi: The parameter of interest; "" for none.
        measurement: The name of the workspace's one measurement.
        lumi_uncertainty: The relative uncertainty of the samples that call `lumi()`.
    """

    def __init__(
        self,
        poi: str = "mu",
        *,
        measurement: str = "measurement",
        lumi_uncertainty: float | None = None,
    ) -> None:
        self._poi, self._measurement = poi, measurement
        self._channels: list[ChannelBuilder] = []
        self._settings: dict[str, Json] = {}
        if lumi_uncertainty is not None:
            sigma = finite_number(lumi_uncertainty, "lumi_uncertainty")
            self._settings["lumi"] = {"auxdata": [1.0], "sigmas": [sigma], "inits": [1.0]}
            self._settings["lumi"]["bounds"] = [[0.0, 10.0]]

    def channel(self, name: str, observed: Bins) -> ChannelBuilder:
        """Add a channel with its observed counts, and return it to add samples to."""
        self._channels.append(ChannelBuilder(name, observed))
        return self._channels[-1]

    def parameter(
        self,
        name: str,
        *,
        init: float | None = None,
        bounds: tuple[float | None, float | None] | None = None,
        fixed: bool = False,
    ) -> Self:
        """Set the start and the bounds of a modifier's parameters, or declare one for formulas.

        A parameter that only formulas use starts at 0 and has no bounds by default.
        """
        setting = self._settings.setdefault(name, {})
        if init is not None:
            setting["inits"] = [finite_number(init, f"the start of {name!r}")]
        if bounds is not None:
            if not isinstance(bounds, Sized) or len(bounds) != 2:
                raise InputError.of(f"the bounds of {name!r} are not a pair", "Give (low, high)")
            low, high = (
                math.copysign(FAR, side)
                if end in (None, side * math.inf)
                else finite_number(end, f"a bound of {name!r}")
                for end, side in zip(bounds, (-1, 1), strict=True)
            )
            setting["bounds"] = [[low, high]]
        setting["fixed"] = bool(fixed)
        return self

    def build(self) -> Workspace:
        """Return the checked workspace: pyhf JSON, unless it has formulas, which need HS3."""
        if not self._channels:
            raise InputError.of("the workspace has no channel", "Add one with channel()")
        sizes: dict[str, int] = {}
        for channel in self._channels:
            for name, size in channel.parameter_counts().items():
                continues = name in channel.names_of_type("staterror")
                sizes[name] = sizes.get(name, 0) * continues + size
        samples = [sample for channel in self._channels for sample in channel.samples]
        in_formulas = {n for sample in samples for f in sample.formulas for n in f.parameters}
        self._check_names(sizes, in_formulas)
        # A sample that is never seen has the reader check the parameters that only formulas use.
        own = sorted(in_formulas - sizes.keys())
        unbounded = {"inits": [0.0], "bounds": [[-FAR, FAR]]}
        settings = {n: unbounded | s if n in own else s for n, s in self._settings.items()}
        workspace = load(self._document(settings, sizes, own))
        if not any(sample.formulas for sample in samples):
            return workspace
        spec = self._with_formulas(workspace.spec())
        return Workspace(SpecReading("python", "", {self._measurement: spec}))

    def _check_names(self, sizes: dict[str, int], in_formulas: set[str]) -> None:
        known = sorted({*sizes, *self._settings, self._poi})
        for name in sorted(in_formulas.difference(known)):
            remedy = f"Declare it with parameter(), or give its values. {suggest(name, known)}"
            raise InputError.of(f"a formula has the unknown name {name!r}", remedy)
        for name in sorted(self._settings.keys() - sizes.keys() - in_formulas - {self._poi}):
            cause = f"no modifier or formula has the parameter {name!r}"
            raise InputError.of(cause, suggest(name, sorted({*sizes, *in_formulas})))
        if "lumi" not in self._settings and any(c.names_of_type("lumi") for c in self._channels):
            raise InputError.of("lumi() has no uncertainty", "Give the builder lumi_uncertainty=")

    def _document(self, settings: dict[str, Json], sizes: dict[str, int], own: list[str]) -> Json:
        channels = [
            {"name": channel.name, "samples": [sample.entry for sample in channel.samples]}
            for channel in self._channels
        ]
        if own:
            holder = SampleBuilder(self._channels[0], "\0", [0.0] * len(self._channels[0].observed))
            for name in own:
                holder.normfactor(name)
            channels[0]["samples"] = [*channels[0]["samples"], holder.entry]
        parameters = [
            {"name": name}
            | {k: v * sizes.get(name, 1) if isinstance(v, list) else v for k, v in setting.items()}
            for name, setting in settings.items()
        ]
        config = {"poi": self._poi, "parameters": parameters}
        return {
            "channels": channels,
            "observations": [{"name": c.name, "data": c.observed} for c in self._channels],
            "measurements": [{"name": self._measurement, "config": config}],
            "version": "1.0.0",
        }

    def _with_formulas(self, spec: Spec) -> Spec:
        names = {parameter.name for parameter in spec.parameters}
        channels = []
        for channel, builder in zip(spec.channels, self._channels, strict=True):
            pairs = zip(channel.samples, builder.samples, strict=False)
            samples = tuple(replace(sample, formulas=tuple(b.formulas)) for sample, b in pairs)
            for name in sorted(frozenset().union(*(s.parameters for s in samples)) - names):
                cause = f"a formula has the name {name!r}, which is one parameter per bin"
                raise InputError.of(cause, "Use parameters that act on whole samples")
            channels.append(replace(channel, samples=samples))
        parameters = tuple(map(_unbounded_where_far, spec.parameters))
        return replace(spec, channels=tuple(channels), parameters=parameters)


def counting_experiment(
    signal: Bins,
    background: Bins,
    observed: Bins,
    uncertainty: Bins = None,
    *,
    correlated: bool = False,
) -> Workspace:
    """Return a workspace of one or more bins, in which "mu" scales the signal.

    Args:
        uncertainty: The absolute uncertainty of the background in each bin.
        correlated: Whether one Gaussian parameter shifts all bins together. Otherwise each bin
            has a Poisson-constrained factor, as if its background came from a control sample.
    """
    builder = WorkspaceBuilder()
    channel = builder.channel("counts", observed)
    channel.sample("signal", signal).normfactor("mu")
    sample = channel.sample("background", background)
    if uncertainty is not None and not correlated:
        sample.shapesys("background_uncertainty", uncertainty)
    elif uncertainty is not None:
        nominal, shifts = sample.entry["data"], channel.values(uncertainty, "the uncertainty")
        if len(shifts) != len(nominal):
            cause = f"the uncertainty has {len(shifts)} values for {len(nominal)} bins"
            raise InputError.of(cause, "Give one value per bin")
        sides = np.subtract(nominal, shifts), np.add(nominal, shifts)
        sample.histosys("background_uncertainty", *sides)
    return builder.build()


def _unbounded_where_far(parameter: Parameter) -> Parameter:
    low, high = (end * math.inf if abs(end) == FAR else end for end in parameter[2:4])
    return parameter._replace(low=low, high=high)
