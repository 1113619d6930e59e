"""Signals of any kind, written as a patchset."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from histforge.errors import InputError
from histforge.scanning.yields import Host, Yields
from histforge.spec import Spec
from histforge.workspace import Patch, PatchSet, Workspace
from histforge.workspace.patch_files import PatchFile

Operation = dict[str, Any]


class PatchWriter:
    """Writes the operations that do to a pyhf workspace what a scan does to its Spec."""

    def __init__(
        self, workspace: Workspace, measurement: str | None, poi: str | None, drop: Collection[str]
    ) -> None:
        self.workspace, self.drop = workspace, drop
        self.spec = workspace.reading.spec(measurement, poi)
        if type(self.spec) is not Spec or "channels" not in workspace.reading.document:
            remedy = "Convert it first, or scan the yields as they are"
            raise InputError.of("patchsets need a pyhf workspace", remedy, file=self.spec.source)
        self.document = workspace.reading.document
        self.index = 0 if measurement is None else workspace.reading.measurement_index(measurement)
        self.kept = self.spec.without(drop)
        self.has_signal = any(each.name == self.spec.poi for each in self.spec.parameters)

    def patchset(
        self,
        points: Sequence[Patch | PatchFile | Yields],
        labels: Sequence[str],
        description: str,
        hepdata: str,
    ) -> PatchSet:
        """Return the checked patchset. Points with no distinct values are numbered."""
        points = [point.parse() if isinstance(point, PatchFile) else point for point in points]
        values = [point.values for point in points]
        if len(set(values)) < len(values) or {len(each) for each in values} - {len(values[0]) or 1}:
            values, labels = [(index,) for index in range(len(points))], ["index"]
        if len(labels) != len(values[0]):
            labels = [f"value{index}" for index in range(len(values[0]))]
        metadata = {
            "description": description,
            "digests": {"sha256": self.workspace.digest()},
            "labels": [_word(label) for label in labels],
            "references": {"hepdata": hepdata},
        }
        patches = [
            {
                "metadata": {"name": _word(point.name), "values": list(each)},
                "patch": self._operations(point),
            }
            for point, each in zip(points, values, strict=True)
        ]
        return PatchSet({"version": "1.0.0", "metadata": metadata, "patches": patches})

    @cached_property
    def _host(self) -> Host:
        return Host(self.kept, self.spec)

    def _operations(self, point: Any) -> list[Operation]:
        if isinstance(point, Yields):
            operations = list(self._additions(point))
            patched = self.document
        else:
            operations = list(point.operations)
            patched = self.workspace.patch(point).reading.document
        for key in ("channels", "observations"):
            for index, entry in reversed(list(enumerate(patched[key]))):
                if entry["name"] in self.drop:
                    operations.append({"op": "remove", "path": f"/{key}/{index}"})
        return operations

    def _additions(self, point: Yields) -> Iterator[Operation]:
        host, signal = self._host, self._host.check(point, testable=False)
        if self.document["measurements"][self.index]["config"]["poi"] != host.poi:
            path = f"/measurements/{self.index}/config/poi"
            yield {"op": "replace", "path": path, "value": host.poi}
        for index, channel in enumerate(self.document["channels"]):
            name, path = channel["name"], f"/channels/{index}/samples"
            for position, sample in reversed(list(enumerate(channel["samples"]))):
                if self.has_signal and any(m["name"] == host.poi for m in sample["modifiers"]):
                    yield {"op": "remove", "path": f"{path}/{position}"}
            if name not in signal.yields:
                continue
            modifiers: list[Any] = [(host.poi, "normfactor", None)]
            if signal.norm:
                sides = {"lo": 1 - signal.norm, "hi": 1 + signal.norm}
                modifiers.append((host.norm_name, "normsys", sides))
            if name in signal.widths:
                pairs = zip(signal.widths[name], signal.yields[name], strict=True)
                errors = [width * abs(value) for width, value in pairs]
                modifiers.append((host.stat_name(name), "staterror", errors))
            sample = {
                "name": host.sample,
                "data": list(signal.yields[name]),
                "modifiers": [
                    dict(zip(("name", "type", "data"), m, strict=True)) for m in modifiers
                ],
            }
            yield {"op": "add", "path": f"{path}/-", "value": sample}


def _word(text: str) -> str:
    """Return a name in the letters that patchsets allow: 12.5 becomes 12p5."""
    return re.sub(r"[^0-9A-Za-z_]", "_", re.sub(r"(?<=\d)\.(?=\d)", "p", text))
