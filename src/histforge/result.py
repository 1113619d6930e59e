"""What every result type has in common."""

from __future__ import annotations

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from html import escape
from itertools import zip_longest
from typing import Any, NamedTuple

SIGMA_LABELS = ("−2σ", "−1σ", "median", "+1σ", "+2σ")


class Table(NamedTuple):
    """A result for people to read, in a terminal or a notebook."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        rows = [[cell_text(cell) for cell in row] for row in (self.header, *self.rows)]
        widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        return "\n".join([self.title, *lines, *self.notes])


class Result(ABC):
    """A frozen answer with a JSON form and a table."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """Return plain values that strict JSON can hold: None for infinities and NaN."""

    @abstractmethod
    def table(self) -> Table:
        """Return the view for people."""

    def __str__(self) -> str:
        # `print` raises on a σ that the stream's encoding lacks, as on Windows into a pipe.
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        return str(self.table()).encode(encoding, "backslashreplace").decode(encoding)

    def _repr_html_(self) -> str:
        return html_table(self.table())


def plain(value: Any) -> Any:
    """Return nested values as strict JSON can hold them."""
    if hasattr(value, "tolist"):
        if getattr(value, "dtype", None) == "float64" and (abs(value) < math.inf).all():
            return value.tolist()  # A large matrix is not worth a visit to each entry.
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def cell_text(value: object) -> str:
    """Return a table entry as text."""
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def html_table(table: Table) -> str:
    """Return a table as HTML in which every entry stays text."""

    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell_text(c))}</{tag}>" for c in cells) + "</tr>"

    body = "".join(row(cells, "td") for cells in table.rows)
    notes = "".join(f"<p>{escape(note)}</p>" for note in table.notes)
    caption = f"<caption>{escape(table.title)}</caption>"
    return f"<table>{caption}{row(table.header, 'th')}{body}</table>{notes}"


def probability_text(log_value: float, digits: int = 6) -> str:
    """Return a probability from its logarithm, even one that a float cannot hold."""
    if log_value > -700 or not math.isfinite(log_value):
        return f"{math.exp(log_value):.{digits}g}"
    exponent, fraction = divmod(log_value / math.log(10), 1)
    return f"{10**fraction:.3g}e{exponent:.0f}"


def second_minimum_note(names: Sequence[str]) -> tuple[str, ...]:
    """Return the sentence that tells of other minima, if there were any."""
    if not names:
        return ()
    return (f"There is a second minimum in {', '.join(names)}. The lowest one was used.",)


def bound_note(names: Sequence[str]) -> tuple[str, ...]:
    """Return the sentence that tells of parameters that ended on a bound, if any did."""
    if not names:
        return ()
    return (f"A fit ended on a bound of {', '.join(names)}, so the result depends on that bound.",)
