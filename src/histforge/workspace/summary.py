"""What a workspace holds, in pyhf's words whatever its format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from histforge.errors import InputError, quantity
from histforge.result import Result, Table, plain
from histforge.spec import Gaussian, Poisson, Sample
from histforge.workspace.workspace import Workspace

_CONSTRAINTS = {Gaussian: "constrained_by_normal", Poisson: "constrained_by_poisson"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Summary(Result):
    """The contents of a workspace.

    Attributes:
        channels: The number of bins of each.
        modifiers: For each name, the modifier types that use it.
        constraints: For each name, the kind of its constraint.
        measurements: The POI of each; "" where it has none or several.
        settings: The parameters for which each measurement of a pyhf file has a setting.
    """

    channels: dict[str, int]
    samples: tuple[str, ...]
    modifiers: dict[str, tuple[str, ...]]
    constraints: dict[str, str]
    measurements: dict[str, str]
    settings: dict[str, tuple[str, ...]]

    def to_dict(self) -> dict[str, Any]:
        constraints = self.constraints.items()
        return plain(
            {
                "channels": list(self.channels.items()),
                "samples": self.samples,
                "modifiers": {name: kinds[-1] for name, kinds in self.modifiers.items()},
                "parameters": list(constraints),
                "systematics": [(name, kind, self.modifiers[name]) for name, kind in constraints],
                "measurements": [
                    (name, poi, self.settings.get(name, ()))
                    for name, poi in self.measurements.items()
                ],
            }
        )

    def table(self) -> Table:
        rows = [("measurement", name, f"POI {poi}") for name, poi in self.measurements.items()]
        rows += [("channel", name, f"bins: {bins}") for name, bins in self.channels.items()]
        rows += [("sample", name, "") for name in self.samples]
        rows += [
            ("parameter", name, f"{', '.join(kinds)}; {self.constraints[name].replace('_', ' ')}")
            for name, kinds in self.modifiers.items()
        ]
        return Table(self._sizes(), ("", "name", ""), rows)

    def __repr__(self) -> str:
        return f"<Summary: {self._sizes()}>"

    def _sizes(self) -> str:
        return (
            f"{quantity(len(self.channels), 'channel')}, "
            f"{quantity(sum(self.channels.values()), 'bin')}, "
            f"{quantity(len(self.samples), 'sample')}, "
            f"{quantity(len(self.modifiers), 'modifier name')}"
        )


def inspect(
    workspace: Workspace, measurement: str | None = None, poi: str | None = None
) -> Summary:
    """Return the channels, samples, parameters and measurements of a workspace."""
    spec = workspace.spec(measurement, poi or "")
    uses = {use for sample in spec.samples() for use in _uses(sample)}
    modifiers: dict[str, set[str]] = {}
    constraints: dict[str, str] = {}
    for name, kind, parameter in sorted(uses):
        modifiers.setdefault(name, set()).add(kind)
        constraints.setdefault(name, "unconstrained")
        if term := spec.constraints.get(parameter):
            constraints[name] = _CONSTRAINTS[type(term)]
    configs = {}
    if workspace.format == "pyhf":
        configs = {m["name"]: m["config"] for m in workspace.reading.document["measurements"]}
    return Summary(
        channels=dict(sorted((channel.name, len(channel.observed)) for channel in spec.channels)),
        samples=tuple(sorted({sample.name for sample in spec.samples()})),
        modifiers={name: tuple(sorted(kinds)) for name, kinds in modifiers.items()},
        constraints=constraints,
        measurements={
            name: poi or (configs[name]["poi"] if configs else _poi(workspace, name))
            for name in workspace.measurements
        },
        settings={
            name: tuple(setting["name"] for setting in config["parameters"])
            for name, config in configs.items()
        },
    )


def _poi(workspace: Workspace, measurement: str) -> str:
    try:
        return workspace.spec(measurement).poi or ""
    except InputError:
        return ""


def _uses(sample: Sample) -> list[tuple[str, str, str]]:
    """Return the name and the type of each modifier, once with each of its parameters."""
    scalars = [(morph.parameter, "histosys") for morph in sample.morphs]
    scalars += [(scale.parameter, "normsys") for scale in sample.scales]
    scalars += [(name, "lumi" if name == "lumi" else "normfactor") for name in sample.factors]
    scalars += [(name, "formula") for formula in sample.formulas for name in formula.parameters]
    vectors = [(b.name, b.kind, name) for b in sample.bin_factors for name in b.parameters]
    return [(name, kind, name) for name, kind in scalars] + vectors
