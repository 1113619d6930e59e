"""Tables of yields with a row per point and bin."""

from __future__ import annotations

import numpy as np

from histforge.errors import InputError
from histforge.scanning.headings import CROSS_SECTION, NORM, suggests_uncertainty
from histforge.scanning.spreadsheet import Sheet
from histforge.scanning.table import Grid

_PER_BIN = ("bin", "yield", "uncertainty")


def from_long_form(sheet: Sheet, keys: list[str], name: int | None) -> Grid:
    """Return the grid of a table with the columns `channel` and `yield`.

    Args:
        keys: The keyword of each heading.
        name: The column of the points' names.
    """
    channel = keys.index("channel")
    columns = [index for index in range(len(keys)) if index not in (name, channel)]
    per_point = [index for index in columns if keys[index] not in _PER_BIN]
    _check_headings(sheet, keys, per_point)
    sheet.refuse_percentages([i for i in columns if keys[i] in ("bin", "yield", CROSS_SECTION)])
    values: dict[str, list[float]] = {}
    points: dict[str, dict[str, float]] = {}
    for (line, row), numbers in zip(sheet.rows, sheet.numbers(columns), strict=True):
        cells = dict(zip(columns, numbers, strict=True))
        found = {keys[index]: cells[index] for index in columns if keys[index] in _PER_BIN}
        heading = row[channel]
        if "bin" in found:
            if not (found["bin"].is_integer() and found["bin"] >= 0):
                cause = f"{found['bin']:g} is not the index of a bin"
                raise sheet.error(cause, "Count the bins of a channel from 0", line)
            heading += f"[{found['bin']:.0f}]"
        point_name = "signal" if name is None else row[name]
        own, point = [cells[index] for index in per_point], points.setdefault(point_name, {})
        if heading in point or values.setdefault(point_name, own) != own:
            cause = "this row repeats a bin of its point, or gives the point other values"
            raise sheet.error(cause, "Give each point its own name, and one row per bin", line)
        point[heading] = found["yield"]
        if "uncertainty" in found:
            is_relative = row[keys.index("uncertainty")].endswith("%")
            scale = abs(found["yield"]) if is_relative else 1.0
            point[f"{heading} unc"] = scale * found["uncertainty"]
    headings = list(dict.fromkeys(heading for point in points.values() for heading in point))
    for point_name, point in points.items():
        if len(point) < len(headings):
            missing = next(heading for heading in headings if heading not in point)
            cause = f"the row of the point {point_name!r} for {missing!r} is missing"
            remedy = "Give every point the same bins, with a yield of 0 where that is meant"
            raise InputError.of(cause, remedy, file=sheet.file)
    table = [[*values[key], *map(point.get, headings)] for key, point in points.items()]
    return Grid(
        numbers=np.array(table),
        names=list(points),
        has_own_names=name is not None,
        headings=[*(sheet.header[index] for index in per_point), *headings],
        first_bin=len(per_point),
        file=sheet.file,
    )


def _check_headings(sheet: Sheet, keys: list[str], per_point: list[int]) -> None:
    """Refuse a column that may belong to the bins, and would pass for a value of the point."""
    for index, heading in enumerate(sheet.header):
        if keys[index] in (*_PER_BIN, "channel") and keys.index(keys[index]) != index:
            cause = f"the column {heading!r} repeats {sheet.header[keys.index(keys[index])]!r}"
            raise InputError.of(cause, "Remove one", file=sheet.file)
        is_value = index in per_point and keys[index] not in (NORM, CROSS_SECTION)
        if is_value and (index > keys.index("yield") or suggests_uncertainty(heading)):
            raise InputError.of(
                f"the column {heading!r} could be an uncertainty or a value of the point",
                "Head the uncertainty of the yield 'uncertainty'. Put a mass or another value "
                "before 'yield', under a name that suggests no uncertainty",
                file=sheet.file,
            )
