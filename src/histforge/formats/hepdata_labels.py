"""Which row of one HEPData table belongs to which row of another."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import chain, pairwise, product, starmap

Label = tuple[float | str, ...]

_NUMBER = r"-?\d++(?:\.\d*+)?"
_RANGE = re.compile(rf"({_NUMBER})(?:-|to)({_NUMBER})")
_BIN_NUMBER = re.compile(rf"(?:bin)?({_NUMBER})")
# Spacing and TeX markup. Between two digits it is all that tells 1_12 from 11_2.
_MARKUP = re.compile(r"(?:\\(?:text|mathrm|rm)\b|[\s_${}\\])++")
_HYPHEN = re.compile(r"(?<=[a-z])-(?=[a-z])|(?<=sr|cr|vr)-|(?<=bin)-")


def row_order(
    axes: Sequence[list[Label]], reference: Sequence[list[Label]], size: int, is_ordered: bool
) -> list[int] | None:
    """Return a table's row for each row of a reference; None if the labels leave that open.

    Args:
        axes: For each independent variable, the label of every row. So too `reference`.
        is_ordered: Whether the table lists its bins in a sequence, which one by pairs does not.
    """
    if size == 1 or list(axes) == list(reference) or (is_ordered and not (axes and reference)):
        return list(range(size))
    spellings = _spellings(axes, size)
    if not reference:
        numbers = _numbers(spellings[0])
        return sorted(range(size), key=numbers.__getitem__) if numbers else None
    wanted = _spellings(reference, size)
    if is_ordered and spellings[0] == wanted[0]:
        return list(range(size))
    # Named bins have a position only where the table lists them in a sequence.
    countable = [own for own in spellings if is_ordered or _numbers(own)]
    orders = chain(
        starmap(_by_label, product(spellings, wanted)),
        starmap(_by_interval, product(spellings, wanted)),
        starmap(_by_number, product(countable, wanted)),
    )
    return next(filter(None, orders), None)


def column_order(headers: list[str], rows: Sequence[list[Label]]) -> list[int]:
    """Return a square matrix's column for each of its rows: by header, or else by position."""
    own: list[Label] = [_plain((header,)) for header in headers]
    orders = (_by_label(own, labels) for labels in _spellings(rows, len(headers)))
    return next(filter(None, orders), list(range(len(headers))))


def _spellings(axes: Sequence[list[Label]], size: int) -> list[list[Label]]:
    """Return the plain labels of all axes together, and then those of each axis alone."""
    plain = [list(map(_plain, axis)) for axis in axes]
    together = [sum((axis[row] for axis in plain), ()) for row in range(size)]
    # Two tables may each number their own rows, so a name says more than a bin number.
    plain.sort(key=lambda labels: _bin_numbers(labels) is not None)
    return [together, *plain] if len(plain) > 1 else [together]


def _plain(label: Label) -> Label:
    """Return a label without what people vary: case, spacing, markup and the form of a range."""
    parts: list[float | str] = []
    for part in label:
        if isinstance(part, float):
            parts.append(part)
            continue
        text = _HYPHEN.sub("", _MARKUP.sub(_separator, part.lower().replace("\N{EN DASH}", "-")))
        numbers = _RANGE.fullmatch(text) or _BIN_NUMBER.fullmatch(text)
        parts += map(float, numbers.groups()) if numbers else [text]
    return tuple(parts)


def _separator(markup: re.Match[str]) -> str:
    text, (start, end) = markup.string, markup.span()
    return " " if text[start - 1 : start].isdecimal() and text[end : end + 1].isdecimal() else ""


def _by_label(own: list[Label], wanted: list[Label]) -> list[int] | None:
    rows = {label: row for row, label in enumerate(own)}
    if len(rows) == len(own) and rows.keys() == set(wanted):
        return [rows[label] for label in wanted]
    return None


def _by_interval(own: list[Label], wanted: list[Label]) -> list[int] | None:
    """Match the edges of bins in one table with the values inside them in the other."""
    own_numbers, wanted_numbers = _numbers(own), _numbers(wanted)
    if not (own_numbers and wanted_numbers):
        return None
    for pair in zip(sorted(own_numbers), sorted(wanted_numbers), strict=True):
        value, edges = sorted(pair, key=len)
        if (len(value), len(edges)) != (1, 2) or not edges[0] < value[0] < edges[1]:
            return None
    return _by_label(_ranks(own_numbers), _ranks(wanted_numbers))


def _by_number(own: list[Label], wanted: list[Label]) -> list[int] | None:
    """Match bin numbers with other bin numbers, or with the positions of named rows."""
    own_ranks, wanted_ranks = _bin_numbers(own), _bin_numbers(wanted)
    if own_ranks and wanted_ranks:
        return _by_label(own_ranks, wanted_ranks)
    if not (own_ranks or wanted_ranks) or _is_shuffled(wanted if own_ranks else own):
        return None
    positions: list[Label] = [(float(row),) for row in range(len(own))]
    return _by_label(own_ranks or positions, wanted_ranks or positions)


def _numbers(labels: list[Label]) -> list[tuple[float, ...]] | None:
    numbers = [tuple(part for part in label if isinstance(part, float)) for label in labels]
    return numbers if numbers == labels and all(numbers) else None


def _ranks(numbers: list[tuple[float, ...]]) -> list[Label]:
    ranks = {each: float(rank) for rank, each in enumerate(sorted(numbers))}
    return [(ranks[each],) for each in numbers]


def _bin_numbers(labels: list[Label]) -> list[Label] | None:
    """Return each row's position from 0, if the labels count the bins from 0 or from 1."""
    numbers = _numbers(labels)
    if not numbers or any(each[1:] not in ((), (each[0] + 1,)) for each in numbers):
        return None
    starts = sorted(each[0] for each in numbers)
    counts = starts[0] in (-0.5, 0, 0.5, 1) and all(b == a + 1 for a, b in pairwise(starts))
    return _ranks(numbers) if counts else None


def _is_shuffled(labels: list[Label]) -> bool:
    """Return whether labels differ in their numbers only, and those do not ascend."""
    if numbers := _numbers(labels):
        return numbers != sorted(numbers)
    texts = [" ".join(map(str, label)) for label in labels]
    numbers = [tuple(map(float, re.findall(r"\d++(?:\.\d++)?", text))) for text in texts]
    is_series = len({re.sub(r"[\d.]++", "", text) for text in texts}) == 1
    return is_series and numbers != sorted(numbers)
