"""Patchsets: the signal points of a grid, tied to their background by its digest."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from histforge.errors import InputError, Problem, quantity, suggest
from histforge.formats import schema
from histforge.formats.text import Source, read_json
from histforge.workspace.patch import Patch


class PatchSet:
    """Patches to iterate over, or to look up by name or by values.

    Attributes:
        labels: What each of a point's values means.
        digests: By algorithm, the digests of the background workspace.
    """

    def __init__(self, document: Any, file: str = "") -> None:
        schema.validate(document, "patchset", file)
        self.document: dict[str, Any] = document
        self.file = file
        self.labels: tuple[str, ...] = tuple(document["metadata"]["labels"])
        self.digests: dict[str, str] = document["metadata"]["digests"]
        self._by_name: dict[str, Patch] = {}
        self._by_values: dict[tuple[float | str, ...], Patch] = {}
        problems = []
        for index, entry in enumerate(document["patches"]):
            name, values = entry["metadata"]["name"], tuple(entry["metadata"]["values"])
            causes = []
            if name in self._by_name:
                causes.append(f"the name {name!r} appears twice")
            if values in self._by_values:
                causes.append(f"{name!r} has the values of {self._by_values[values].name!r}")
            if len(values) != len(self.labels):
                causes.append(f"{name!r} has {len(values)} values for {len(self.labels)} labels")
            remedy = "Give each point its own name and values, one value per label"
            pointer = f"/patches/{index}"
            problems += [
                Problem(file=file, pointer=f"{pointer}/metadata", cause=cause, remedy=remedy)
                for cause in causes
            ]
            self._by_name[name] = self._by_values[values] = Patch(
                operations=entry["patch"],
                name=name,
                values=values,
                digests=self.digests,
                file=file,
                pointer=f"{pointer}/patch",
            )
        if problems:
            raise InputError(*problems)

    def __getitem__(self, key: str | float | Sequence[float | str]) -> Patch:
        if isinstance(key, str):
            if key in self._by_name:
                return self._by_name[key]
            remedy = suggest(key, self._by_name)
        else:
            if (values := _as_values(key)) in self._by_values:
                return self._by_values[values]
            remedy = f"Give the exact values of {', '.join(self.labels)}, or a point's name"
        raise InputError.of(f"no point {key!r}", remedy, file=self.file)

    def __contains__(self, key: str | float | Sequence[float | str]) -> bool:
        return key in self._by_name if isinstance(key, str) else _as_values(key) in self._by_values

    def __iter__(self) -> Iterator[Patch]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<PatchSet of {quantity(len(self), 'point')} in {', '.join(self.labels)}>"


def load_patchset(source: Source) -> PatchSet:
    """Read and check a patchset from a path, a stream or a dict."""
    return PatchSet(*read_json(source))


def _as_values(key: float | Sequence[float | str]) -> tuple[float | str, ...]:
    return (key,) if isinstance(key, int | float) else tuple(key)
