"""CSV files as spreadsheets save them, and as they can safely open them."""

from __future__ import annotations

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Sequence

from histforge.errors import HistforgeWarning, InputError
from histforge.formats.text import decoded

_DELIMITERS = ",;\t"
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d+)?|[+-]?(nan|inf)", re.I | re.A)
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
_REMARKS = ("comment", "comments", "note", "notes", "remark", "remarks")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class Sheet:
    """The header of a CSV file and the rows below it, without empty rows and columns.

    Args:
        is_header: Tells the header from a title above it.
        example: A header to show if there is none.

    Attributes:
        rows: Each one's line number and its cells.
    """

    def __init__(
        self, content: bytes, file: str, is_header: Callable[[list[str]], bool], example: str
    ) -> None:
        self.file = file
        text = decoded(content, file, "Save the table as CSV UTF-8")
        found = list(filter(None, (_find(text, each, is_header) for each in _DELIMITERS)))
        if not found:
            cause = "this is neither JSON nor a table with a header" if text.strip() else "is empty"
            raise InputError.of(cause, f"Start the table with a line like {example}", file=file)
        line, header, self.delimiter = max(found, key=lambda each: (len(each[1]), -each[0]))
        try:
            rows = [row for row in _records(text, self.delimiter) if row[0] > line]
        except csv.Error as error:
            raise InputError.of(f"not valid CSV: {error}", "Check the quotes", file=file) from None
        self._keep_filled(header, [row for row in rows if row[1] != header])

    def numbers(self, columns: Sequence[int]) -> list[list[float]]:
        """Return some columns of every row as numbers. 30% is 0.3."""
        cells = [row[column] for _, row in self.rows for column in columns]
        commas = [cell for cell in cells if "," in cell]
        # 1,234 is a thousand in one language and about one in another.
        decimal_comma = not any("." in cell for cell in cells) and (
            self.delimiter == ";" or not all(map(_MAYBE_THOUSANDS.fullmatch, commas))
        )
        return [
            [self._number(row[column], line, column, decimal_comma) for column in columns]
            for line, row in self.rows
        ]

    def percentages(self, columns: Sequence[int]) -> list[list[bool]]:
        """Return which of the `numbers` are written as percentages."""
        return [[row[column].endswith("%") for column in columns] for _, row in self.rows]

    def refuse_percentages(self, columns: Sequence[int]) -> None:
        """Refuse a percentage in columns that have nothing to be relative to."""
        for line, row in self.rows:
            for column in columns:
                if row[column].endswith("%"):
                    cause = f"{row[column][:40]!r} is a percentage"
                    raise self.error(cause, "Write the number itself", line, column)

    def error(self, cause: str, remedy: str, line: int, column: int | None = None) -> InputError:
        """Return an error about a line or a cell."""
        pointer = f"line {line}" + ("" if column is None else f", column {self.header[column]!r}")
        return InputError.of(cause, remedy, file=self.file, pointer=pointer)

    def _number(self, cell: str, line: int, column: int, decimal_comma: bool) -> float:
        text = cell.replace("\N{MINUS SIGN}", "-")
        text = text.replace(",", ".") if decimal_comma else text
        digits = text.removesuffix("%").rstrip()
        if _NUMBER.fullmatch(digits):
            return float(digits) / (1 if digits == text else 100)
        cause, remedy = f"{cell[:40]!r} is not a number", "Write it like 1234.5, with no unit"
        if not cell:
            cause, remedy = "the cell is empty", "Write 0 if that is meant"
        elif "," in cell:
            cause = f"the comma in {cell[:40]!r} could mark decimals or thousands"
            remedy = "Use one decimal mark throughout, and no thousands separators"
        raise self.error(cause, remedy, line, column)

    def _keep_filled(self, header: list[str], rows: list[tuple[int, list[str]]]) -> None:
        named = [index for index, heading in enumerate(header) if heading]
        used = [index for index in named if header[index].lower() not in _REMARKS]
        self.header = [header[index] for index in used]
        self.rows = []
        for line, row in rows:
            cells = row + [""] * (len(header) - len(row))
            # pandas writes its index under an empty heading.
            if sum(bool(cells[index]) for index in named) < sum(
                map(bool, row[0 if header[0] else 1 :])
            ):
                remedy = "Head every column, and put quotes around cells that hold the separator"
                raise self.error("a cell has no heading", remedy, line)
            self.rows.append((line, [cells[index] for index in used]))
        if len(self.rows) > 1 and self.rows[-1][1][0].lower() in ("total", "sum"):
            message = f"{self.file}: line {self.rows.pop()[0]} is a total, and is left out."
            warnings.warn(message, HistforgeWarning, stacklevel=2)
        if not self.rows:
            raise InputError.of("the table has no rows", "Add a row per point", file=self.file)


def as_text(cell: str) -> str:
    """Return a cell that a spreadsheet does not run as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def write_csv(rows: Iterable[Sequence[object]]) -> str:
    """Return CSV in which no text runs as a formula."""
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n").writerows(
        [as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return stream.getvalue()


def _records(text: str, delimiter: str) -> Iterable[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    for record in reader:
        cells = [cell.strip() for cell in record]
        if any(cells) and not (cells[0].startswith("#") and not any(cells[1:])):
            yield reader.line_num, cells


def _find(
    text: str, delimiter: str, is_header: Callable[[list[str]], bool]
) -> tuple[int, list[str], str] | None:
    """Return the line, the cells and the delimiter of a header among the first rows."""
    try:
        for _, (line, cells) in zip(range(20), _records(text, delimiter), strict=False):
            if is_header(cells):
                return line, cells, delimiter
    except csv.Error:
        pass
    return None
