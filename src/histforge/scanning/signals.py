"""The signal points of a scan, from patches or from yields."""

from __future__ import annotations

import numbers
import os
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from histforge.errors import (
    HistforgeWarning,
    InputError,
    check_type,
    explaining_lack_of_memory,
    quantity,
    suggest,
)
from histforge.formats.names import as_names
from histforge.formats.text import first_character, name_of, read_bytes, read_json
from histforge.scanning import signal_tables as tables
from histforge.scanning.table import BoundGrid, Grid
from histforge.scanning.yields import Yields, bins_of
from histforge.workspace import Patch, PatchSet, load, load_patch
from histforge.workspace.archive import Region, is_archive, open_archive
from histforge.workspace.packed import is_litter
from histforge.workspace.patch import patch_from_document
from histforge.workspace.patch_files import PatchFile, identify, is_json_name, kind_of
from histforge.workspace.point_names import values_in

Point = Patch | PatchFile | Yields
Part = Sequence[Point] | Grid | BoundGrid


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Signals:
    """Named signal points. Make them with `load_signals`.

    Attributes:
        labels: What each of a point's values means, where that is known.
        cross_sections: By name, those that came with the signals.
    """

    parts: tuple[Part, ...]
    labels: tuple[str, ...] = ()
    cross_sections: Mapping[str, float] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the points."""
        return tuple(chain.from_iterable(map(_names_in, self.parts)))

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Point]:
        for part in self.parts:
            if isinstance(part, Grid):
                cause = "the columns of this table only have a meaning beside a workspace"
                raise part.error(cause, "Iterate over signals.bind(prepare(workspace).bins)")
            yield from part

    def __repr__(self) -> str:
        labels = f" in {', '.join(self.labels)}" if self.labels else ""
        return f"<Signals: {quantity(len(self), 'point')}{labels}>"

    def bind(self, bins: Mapping[str, int], dropped: Collection[str] = ()) -> Signals:
        """Return the signals with the columns of each table matched to a background's bins."""
        parts = [p.bind(bins, dropped) if isinstance(p, Grid) else p for p in self.parts]
        grids = [new for old, new in zip(self.parts, parts, strict=True) if isinstance(old, Grid)]
        labels, cross_sections = self.labels, dict(self.cross_sections)
        for grid in grids:
            if isinstance(grid, BoundGrid):
                labels = labels or tuple(grid.coordinates)
                cross_sections |= grid.cross_sections()
        return Signals(parts=tuple(parts), labels=labels, cross_sections=cross_sections)

    def select(self, names: Collection[str]) -> Signals:
        """Return only the points with these names."""
        wanted = set(as_names(names))
        for name in sorted(wanted.difference(self.names)):
            raise InputError.of(f"no point {name!r}", suggest(name, self.names))
        return replace(self, parts=tuple(_selected(part, wanted) for part in self.parts))

    def to_patchset(
        self,
        workspace: Any,
        *,
        description: str = "Signals given as yields",
        hepdata: str = "ins0000000",
        measurement: str | None = None,
        poi: str | None = None,
        drop: Collection[str] = (),
    ) -> PatchSet:
        """Return the signals as a patchset with a workspace's digest; `.document` is its JSON.

        Args:
            hepdata: The record, which the format requires. The others are those of `prepare`.
        """
        from histforge.scanning.patchsets import PatchWriter

        loaded, drop = load(workspace), as_names(drop)
        writer = PatchWriter(loaded, measurement, poi, drop)
        signals = self.bind(bins_of(loaded.reading.spec(measurement, poi)), drop)
        return writer.patchset(list(signals), signals.labels, description, hepdata)


@explaining_lack_of_memory()
def load_signals(
    *sources: Any,
    channels: Sequence[str] | None = None,
    uncertainties: Any = None,
    norm_uncertainty: float = 0.0,
    names: Sequence[str] | None = None,
    values: Any = None,
    labels: Sequence[str] | None = None,
) -> Signals:
    """Read signal points from one or more sources.

    A source is a patchset, a patch file or a folder of them; a JSON or CSV table of yields; a
    dict {point: patch}, {point: {channel: yields}} or {channel: yields}; a DataFrame; or an array
    or tensor with a row per point and a column per bin.

    Args:
        channels: For an array, the channels that its columns fill; by default all, in order.
        uncertainties: For an array or a dict by channel, absolute ones of the same shape.
        norm_uncertainty: For yields, a relative uncertainty that is common to all bins.
        names: For an array or a dict by channel, a name per row.
        values: Likewise, each row's coordinates, such as its masses.
        labels: What each of a point's values means.
    """
    norm = 0.0 if norm_uncertainty is None else _checked_norm(norm_uncertainty)
    channels, names, labels = (
        None if given is None else [str(each) for each in _listed(given, argument)]
        for argument, given in (("channels", channels), ("names", names), ("labels", labels))
    )
    values = None if values is None else _listed(values, "values")
    if len(sources) == 1 and _is_array(sources[0]):
        grid = tables.from_arrays(sources[0], uncertainties, channels=channels)
        loaded = [Signals(parts=(_described(grid, names, values),))]
    elif any(option is not None for option in (channels, uncertainties, names, values)):
        cause = "channels, uncertainties, names and values describe one array or dict by channel"
        raise InputError.of(cause, "Leave them out: this source has its own way to give them")
    else:
        loaded = [_load(source) for source in sources]
    parts = tuple(_with_norm(part, norm) for each in loaded for part in each.parts)
    signals = Signals(
        parts=parts,
        labels=tuple(labels or next((each.labels for each in loaded if each.labels), ())),
        cross_sections={k: v for each in loaded for k, v in each.cross_sections.items()},
    )
    if not len(signals):
        raise InputError.of("there is no signal point", "Give patches or a table of yields")
    for name, count in Counter(signals.names).items():
        if count > 1 or not name:
            cause = f"the name {name!r} appears {count} times" if name else "a point has no name"
            raise InputError.of(cause, "Give each point its own name")
    return signals


def _checked_norm(norm: Any) -> float:
    norm = norm.item() if getattr(norm, "shape", None) == () else norm
    wanted = "one fraction, such as 0.1. For one per point, use a table with that column"
    check_type(norm, numbers.Real, "norm_uncertainty", wanted)
    if not 0 <= norm < 1:
        remedy = "Give a fraction from 0 to below 1, such as 0.1 for 10%"
        raise InputError.of(f"{norm} is not a relative uncertainty", remedy)
    return float(norm)


def _listed(given: Any, name: str) -> list[Any]:
    """Return a list, an array or one name as a list."""
    if hasattr(given, "to_numpy"):
        given = given.to_numpy()
    given = given.tolist() if hasattr(given, "tolist") else given
    check_type(given, Iterable, name, "a list")
    return list(as_names(given))


def _load(source: Any) -> Signals:
    if isinstance(source, Signals):
        return source
    if isinstance(source, Region):
        return _load(source.signals)
    if isinstance(source, PatchSet):
        return Signals(parts=(tuple(source),), labels=source.labels)
    if isinstance(source, Patch) and not source.name:
        source = replace(source, name=PatchFile(file=source.file or "signal").name)
    if isinstance(source, Patch | PatchFile | Yields):
        return Signals(parts=((source,),))
    if hasattr(source, "columns"):
        return Signals(parts=(tables.from_frame(source),))
    if isinstance(source, str | os.PathLike) and os.path.isdir(source):
        return _from_folder(Path(source))
    if is_archive(source):
        return _from_archive(source)
    if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
        return _from_file(source)
    if _is_array(source):
        return Signals(parts=(tables.from_arrays(source, None),))
    if isinstance(source, Mapping) or _is_patch(source):
        return _from_document(source, "")
    if isinstance(source, list | tuple | Iterator):
        return load_signals(*source)
    raise InputError.of(f"a {type(source).__name__} is no signal", "Give patches or yields")


def _from_file(source: Any) -> Signals:
    content, file = read_bytes(source), name_of(source)
    is_loose = Path(file).name.startswith("patch.") and Path(file).name != "patch.json"
    if not (is_loose or first_character(content) in (b"[", b"{")):
        return Signals(parts=(tables.from_csv(content, file),))
    kind, document = ("patch", None) if is_loose else identify(content, file)
    if kind == "patch":  # A file is read again in its turn, so that thousands need no memory.
        kept = None if os.path.isfile(file) else content
        return Signals(parts=((PatchFile(file=file or "signal", content=kept),),))
    return _from_document(document, file)


def _from_document(document: Any, file: str) -> Signals:
    kind = kind_of(dict(document) if isinstance(document, Mapping) else document)
    if kind == "workspace":
        remedy = "Give the workspace first, then the signals"
        raise InputError.of("this is a workspace, not a signal", remedy, file=file)
    if kind != "other":
        document = document if file else read_json(document)[0]  # A private, plain copy.
        return _load((PatchSet if kind == "patchset" else patch_from_document)(document, file))
    if document and all(isinstance(each, Patch) or _is_patch(each) for each in document.values()):
        patches = {str(name): load_patch(each) for name, each in document.items()}
        named = [
            replace(p, name=name, values=p.values or values_in(name)) for name, p in patches.items()
        ]
        return Signals(parts=(named,))
    if document and not tables.is_by_point(document):
        return Signals(parts=(tables.from_arrays(document, None, file),))
    points, cross_sections = tables.from_points(document, file)
    return Signals(parts=(points,), cross_sections=cross_sections)


def _from_folder(folder: Path) -> Signals:
    found = []
    for path in sorted(folder.iterdir()):
        if not path.is_file() or is_litter(path.name) or not is_json_name(path.name):
            continue
        kind, document = "patch", None
        if not path.name.startswith("patch."):
            try:
                kind, document = identify(read_bytes(path), str(path))
            except InputError:
                kind = "patch"  # Its point will have the fault as its status.
        if kind == "other":
            message = f"{path} is neither a patch nor a patchset, and is left out."
            warnings.warn(message, HistforgeWarning, stacklevel=4)
        elif kind != "workspace":
            is_set = kind == "patchset"
            found.append(PatchSet(document, str(path)) if is_set else PatchFile(file=str(path)))
    if not found:
        remedy = "Give a folder with files such as patch.NAME.json"
        raise InputError.of("holds no patch", remedy, file=str(folder))
    return load_signals(*found)


def _from_archive(source: Any) -> Signals:
    archive = open_archive(source)
    regions = [region for region in archive if region.points]
    if len(regions) != 1:
        cause = f"holds {len(regions)} sets of signals"
        remedy = f"Choose one with open_archive(...)[name], from {', '.join(archive.names)}"
        raise InputError.of(cause, remedy, file=archive.source)
    return _load(regions[0])


def _is_patch(source: Any) -> bool:
    first = source[0] if isinstance(source, list) and source else None
    return isinstance(first, Mapping) and "op" in first


def _is_array(source: Any) -> bool:
    """Return whether a source is numbers, or numbers by channel."""
    if isinstance(source, Mapping):
        return (
            bool(source) and all(map(_is_array, source.values())) and not tables.is_by_point(source)
        )
    if isinstance(source, list | tuple):
        return bool(source) and not isinstance(source[0], Mapping) and _is_array(source[0])
    numeric = isinstance(source, int | float) or hasattr(source, "shape")
    return numeric and not hasattr(source, "columns")


def _described(grid: Grid, names: Sequence[str] | None, values: Any) -> Grid:
    for noun, given in (("names", names), ("values", values)):
        if given is not None and len(given) != len(grid):
            raise grid.error(f"there are {len(given)} {noun} for {len(grid)} points", "Match them")
    return replace(
        grid,
        names=grid.names if names is None else names,
        values=None if values is None else [tables.checked_values(row) for row in values],
    )


def _with_norm(part: Part, norm: float) -> Part:
    if not norm:
        return part
    if isinstance(part, Grid):
        return replace(part, norm=norm)
    points = [point for point in part if isinstance(point, Yields)]
    if len(points) < len(part):
        raise InputError.of("patches carry their own uncertainties", "Leave the common one out")
    return [replace(p, norm_uncertainty=p.norm_uncertainty or norm) for p in points]


def _names_in(part: Part) -> Sequence[str]:
    grid = part.grid if isinstance(part, BoundGrid) else part
    return grid.names if isinstance(grid, Grid) else [point.name for point in grid]


def _selected(part: Part, wanted: set[str]) -> Part:
    if not isinstance(part, Grid):
        return [point for point in part if point.name in wanted]
    rows = [index for index, name in enumerate(part.names) if name in wanted]
    values = None if part.values is None else [part.values[row] for row in rows]
    names = [part.names[row] for row in rows]
    percentages = None if part.percentages is None else part.percentages[rows]
    return replace(
        part, numbers=part.numbers[rows], names=names, values=values, percentages=percentages
    )
