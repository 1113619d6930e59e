"""Tables of yields in their several shapes: nested dicts, arrays, DataFrames and CSV."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from histforge.errors import InputError, suggest
from histforge.scanning.headings import CROSS_SECTION, NORM, headings_of, keyword, split_heading
from histforge.scanning.long_tables import from_long_form
from histforge.scanning.spreadsheet import Sheet
from histforge.scanning.table import Grid, as_array
from histforge.scanning.yields import Yields
from histforge.workspace.point_names import values_in

_NAME_HEADINGS = ("name", "point", "signal")
_POINT_KEYS = ("yields", "uncertainties", NORM, "values", CROSS_SECTION)


def is_by_point(table: Mapping[Any, Any]) -> bool:
    """Return whether a dict is one of points, not one of channels."""
    return any(isinstance(entry, Mapping | Yields) for entry in table.values())


def from_points(table: Mapping[Any, Any], file: str) -> tuple[list[Yields], dict[str, float]]:
    """Return the signals of {point: {channel: yields}}, and any cross sections."""
    points, cross_sections = [], {}
    for key, entry in table.items():
        name = str(key)
        if isinstance(entry, Yields):
            own_values = {"values": entry.values} if len(entry.values) else {}
            entry = {key: getattr(entry, key) for key in _POINT_KEYS[:3]} | own_values
        if not (isinstance(entry, Mapping) and isinstance(entry.get("yields"), Mapping)):
            entry = {"yields": entry}
        for unknown in set(entry).difference(_POINT_KEYS):
            cause, remedy = f"unknown key {unknown!r}", suggest(str(unknown), _POINT_KEYS)
            raise InputError.of(cause, remedy, file=file, pointer=f"point {name!r}")
        values = entry.get("values", key if isinstance(key, tuple) else values_in(name))
        if isinstance(key, tuple):
            name = "_".join(map(str, key))
        if CROSS_SECTION in entry:
            cross_sections[name] = entry[CROSS_SECTION]
        given = {key: entry[key] for key in _POINT_KEYS[:3] if key in entry}
        points.append(Yields(name=name, values=checked_values(values, file), file=file, **given))
    return points, cross_sections


def checked_values(values: Any, file: str = "") -> tuple[float | str, ...]:
    """Return a point's coordinates as plain numbers and text."""
    values = values.tolist() if hasattr(values, "tolist") else values
    items = [
        item.item() if hasattr(item, "item") else item
        for item in (values if isinstance(values, list | tuple) else [values])
    ]
    if not all(
        isinstance(x, str) or (isinstance(x, int | float) and abs(x) < 1e300) for x in items
    ):
        cause = f"{str(values)[:60]} are not the values of a point"
        raise InputError.of(cause, "Give finite numbers, such as its masses", file=file)
    return tuple(items)


def from_arrays(yields: Any, uncertainties: Any, file: str = "", **options: Any) -> Grid:
    """Return the grid of an array of shape (point, bin), or of such arrays by channel."""
    parts, headings = [], []
    by_channel = isinstance(yields, Mapping)
    for given, suffix in ((yields, ""), (uncertainties, " unc")):
        if given is None:
            continue
        if isinstance(given, Mapping) != by_channel:
            cause = "the uncertainties are not laid out like the yields"
            raise InputError.of(cause, "Give both as arrays, or both by channel")
        for channel, values in (given if by_channel else {"": given}).items():
            parts.append(np.atleast_2d(as_array(values, "uncertainties" if suffix else "yields")))
            headings += [each + suffix for each in headings_of({channel: parts[-1].shape[1]})]
    shapes = [part.shape for part in parts]
    if {len(s) for s in shapes} != {2} or len({s[:1] if by_channel else s for s in shapes}) > 1:
        cause = f"the arrays have the shapes {', '.join(map(str, shapes[:8])) or '(none)'}"
        raise InputError.of(cause, "Give each a row per point and a column per bin", file=file)
    count = len(parts[0])
    return Grid(
        numbers=np.hstack(parts),
        names=[f"signal{index}" for index in range(count)] if count != 1 else ["signal"],
        headings=headings if by_channel else None,
        has_uncertainties=uncertainties is not None,
        file=file,
        **options,
    )


def from_frame(frame: Any) -> Grid:
    """Return the grid of a DataFrame that is headed like a CSV table."""
    named = [column for column in frame.columns if keyword(column) in _NAME_HEADINGS][:1]
    names = [str(name) for name in (frame[named[0]] if named else frame.index)]
    frame = frame.drop(columns=named)
    headings = [str(column).strip() for column in frame.columns]
    return Grid(numbers=as_array(frame.to_numpy(), "yields"), names=names, headings=headings)


def from_csv(content: bytes, file: str) -> Grid:
    """Return the grid of a CSV table with a row per point, or with a row per point and bin."""
    sheet = Sheet(content, file, _is_header, "name,mass,SR[0],SR[1]")
    keys = [keyword(heading) for heading in sheet.header]
    name = next((keys.index(key) for key in _NAME_HEADINGS if key in keys), None)
    if {"channel", "yield"} <= set(keys):
        return from_long_form(sheet, keys, name)
    columns = [index for index in range(len(keys)) if index != name]
    return Grid(
        numbers=np.array(sheet.numbers(columns)),
        names=[
            f"signal{index}" if name is None else row[name]
            for index, (_, row) in enumerate(sheet.rows)
        ],
        has_own_names=name is not None,
        headings=[sheet.header[index] for index in columns],
        percentages=np.array(sheet.percentages(columns), dtype=bool),
        file=file,
    )


def _is_header(cells: Sequence[str]) -> bool:
    keys = {keyword(cell) for cell in cells if cell}
    named = len(keys) > 1 and not keys.isdisjoint((*_NAME_HEADINGS, "yield"))
    return named or any(part.channel and part.bin is not None for part in map(split_heading, cells))
