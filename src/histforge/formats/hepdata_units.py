"""Tells the columns of HEPData that hold numbers of events from those that hold densities."""

from __future__ import annotations

import math
import re

from histforge.errors import InputError
from histforge.formats.hepdata_columns import Column, Table

_MARKUP = re.compile(r"\\(?:text|mathrm|rm|left|right)\b|\\[,;! ]|[${}()\[\]~]")
_PER = r"(?:/|\bper\b) ?"
_WIDTH = r"(?P<width>\d++(?:\.\d++)?)? ?"
_ENERGY = r"[kmgt]ev\b"
_BIN_WIDTH = r"[ -]?(?:width|size)"
# Events per bin are counts, and so is a signal per unit of cross section.
_COUNTED = rf"(?:bins?|(?:signal )?regions?|sr|categor\w+|channels?|[fp]b)\b(?!{_BIN_WIDTH})"
_DIVIDED = rf"(?:{_PER}|(?:divided|scaled) by |normali[sz]ed (?:by|to) )(?:the |their )?"
_DENSITIES = re.compile(
    rf"{_PER}{_WIDTH}{_ENERGY}|{_ENERGY} ?(?:\^|\*\*) ?-\d|{_DIVIDED}bin{_BIN_WIDTH}"
    r"|\bd ?n\w{0,9} ?/ ?d|frac ?d ?n|\bdensity\b"
)
_PER_ANYTHING = re.compile(
    rf"\b(?:events?|evts|entries|counts?|yields?|candidates) ?(?>{_PER}{_WIDTH})(?!{_COUNTED})"
    rf"(?(width)|.)"
)


def check_counts(columns: list[tuple[Table, Column]], reference: Table, counts: Column) -> None:
    """Refuse a column that was divided by the widths of its bins, unless that changed nothing."""
    # A description is often the caption of a figure, so whole observed numbers outweigh it.
    are_whole = all(value.is_integer() for value in counts.values())
    for table, column in columns:
        texts = [(_DENSITIES, "" if are_whole else table.description)]
        texts += [(p, t) for p in (_DENSITIES, _PER_ANYTHING) for t in (column.name, column.units)]
        for pattern, text in texts:
            plain = " ".join(_MARKUP.sub(" ", text.lower()).split())
            found = pattern.search(plain)
            if found and not _has_width(table, reference, found):
                shown = plain[max(found.start() - 20, 0) : found.end() + 20]
                raise InputError.of(
                    f"{column.header[:40]!r} is a density, not a number of events: {shown!r}",
                    "Multiply its values and errors by the bin widths, and take the unit out",
                    file=column.file,
                    pointer=column.pointer,
                )


def _has_width(table: Table, reference: Table, unit: re.Match[str]) -> bool:
    """Return whether every bin is as wide as the 20 GeV of a heading like Events / 20 GeV."""
    if not unit["width"]:
        return False
    for axis in table.axes + reference.axes:
        edges = [[part for part in label if isinstance(part, float)] for label in axis]
        widths = [each[1] - each[0] if len(each) == 2 else math.nan for each in edges]
        if all(math.isclose(width, float(unit["width"]), rel_tol=1e-3) for width in widths):
            return True
    return False
