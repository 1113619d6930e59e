"""The cross sections that turn limits on μ into limits on σ."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats.text import first_character, name_of, parse_json, read_bytes
from histforge.scanning.headings import CROSS_SECTION, keyword, suggests_uncertainty
from histforge.scanning.matching import Named, check_lined_up
from histforge.scanning.results import Scan
from histforge.scanning.signals import Signals
from histforge.scanning.spreadsheet import Sheet
from histforge.workspace.patch_files import PatchFile


class CrossSections:
    """A cross section for each point, from a dict, a JSON or CSV file, or a function of its values.

    The keys are names, or tuples of leading values. Columns of a CSV file are matched by label.
    """

    def __init__(self, source: Any) -> None:
        self.function: Callable[..., float] | None = source if callable(source) else None
        self.columns: list[str] = []
        self.file = name_of(source)
        table = (
            {} if self.function else source if isinstance(source, Mapping) else self._read(source)
        )
        self.table = {
            key if isinstance(key, str | tuple) else (key,): self._checked(value, key)
            for key, value in table.items()
        }

    def check(self, signals: Signals) -> None:
        """Refuse before the fits what `attach` would refuse after them."""
        positions = self._positions(signals.labels)
        if any(isinstance(key, tuple) for key in self.table):
            unnamed = (point for point in signals if point.name not in self.table)
            check_lined_up(unnamed, "Give the cross sections by name, or the points their values")
        for point in signals if self.function else ():
            if not isinstance(point, PatchFile):  # Which may turn out to have values of its own.
                self._of(point, positions)

    def _positions(self, labels: tuple[str, ...]) -> list[int]:
        """Return which of a point's values each column of the file holds."""
        if not labels:
            return list(range(len(self.columns)))
        for column in self.columns:
            if column not in labels:
                cause = f"the column {column!r} is not a label of the signals"
                raise InputError.of(cause, suggest(column, labels), file=self.file)
        return [labels.index(column) for column in self.columns]

    def attach(self, scan: Scan) -> Scan:
        """Return the scan with a cross section in each row that has one."""
        positions = self._positions(scan.labels)
        rows = tuple(replace(row, cross_section=self._of(row, positions)) for row in scan)
        if missing := [row.name for row in rows if row.cross_section is None]:
            message = f"{len(missing)} points have no cross section, such as {missing[0]!r}."
            warnings.warn(message, HistforgeWarning, stacklevel=4)
        return replace(scan, rows=rows)

    def _of(self, row: Named, positions: list[int]) -> float | None:
        if self.function:
            try:
                value = self.function(*row.values)
            except (TypeError, LookupError) as error:
                cause = f"the function gives no cross section for {row.name!r}: {error!r}"
                raise InputError.of(cause, f"Make it take the values {row.values}") from error
            return self._checked(value, row.name)
        values = row.values
        if positions:
            values = tuple(values[index] for index in positions if index < len(values))
        keys = [row.name, *(values[:count] for count in range(len(values), 0, -1))]
        return next((self.table[key] for key in keys if key in self.table), None)

    def _checked(self, value: Any, key: object) -> float:
        if isinstance(value, bool) or not (
            isinstance(value, numbers.Real) and 0 < float(value) < math.inf
        ):
            cause = f"the cross section of {key!r} is {str(value)[:40]}"
            raise InputError.of(cause, "Give a number above 0", file=self.file)
        return float(value)

    def _read(self, source: Any) -> Mapping[Any, Any]:
        content = read_bytes(source)
        if first_character(content) == b"{":
            return parse_json(content, self.file)
        sheet = Sheet(content, self.file, _is_header, "name,cross_section")
        keys = [keyword(heading) for heading in sheet.header]
        if keys.count(CROSS_SECTION) > 1:
            raise InputError.of("has two columns of cross sections", "Remove one", file=self.file)
        column = keys.index(CROSS_SECTION)
        sheet.refuse_percentages([column])
        # Published tables give the theory's uncertainty too, which has no part in a limit.
        others = [
            index
            for index, heading in enumerate(sheet.header)
            if index != column and "name" not in keys and not suggests_uncertainty(heading)
        ]
        if not (others or "name" in keys):
            remedy = "Add the column 'name', or one with the points' values"
            raise InputError.of("no column says which point a row is for", remedy, file=self.file)
        self.columns = [sheet.header[index] for index in others]
        table: dict[Any, float] = {}
        for (line, cells), row in zip(sheet.rows, sheet.numbers([column, *others]), strict=True):
            key = tuple(row[1:]) or cells[keys.index("name")]
            value = self._checked(row[0], key)
            if table.setdefault(key, value) != value:
                raise sheet.error(f"{key!r} has two cross sections", "Remove one", line)
        return table


def _is_header(cells: list[str]) -> bool:
    return sum(map(bool, cells)) > 1 and any(keyword(cell) == CROSS_SECTION for cell in cells)
