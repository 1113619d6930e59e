"""HEPData's tables of yields and covariances, as the inputs of a simplified likelihood."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Sequence
from typing import Any

from histforge.errors import InputError, suggest
from histforge.formats.hepdata_columns import Column, Table, read_tables
from histforge.formats.hepdata_labels import Label, column_order, row_order
from histforge.formats.hepdata_units import check_counts
from histforge.simplified_spec import check_bins, inputs_for

Location = str | os.PathLike[str]
Choice = str | Sequence[str] | None

# How records name each input. Only a single match is taken.
_WORDS = {
    "observations": r"\b(data|obs|observed|observations?)\b",
    "background": r"\b(backgrounds?|bkgs?|sm|m_?\{?1|first moments?)\b",
    "signal": r"\bsignals?\b",
    "third_moments": r"\b(m_?\{?3|third moments?)\b",
    "covariance": r"\b(cov|covariances?|m_?\{?2|second moments?)\b",
    "correlation": r"\b(corr|correlations?)\b",
}
_MATRICES = ("covariance", "correlation")


def load_hepdata_tables(
    source: Location | Sequence[Location],
    kind: str | None = None,
    *,
    observations: Choice = None,
    background: Choice = None,
    signal: Choice = None,
    third_moments: Choice = None,
    covariance: str | None = None,
    correlation: str | None = None,
) -> dict[str, Any]:
    """Return the arguments of `simplified`, which are also its JSON form, from YAML tables.

    An input that is not named is taken where exactly one column or table has its usual name. ""
    leaves it out. Errors on the background become `envelopes` and `uncertainties`.

    Args:
        source: A record's folder or submission.yaml, or the files of single tables.
        kind: Keep what this kind takes. None keeps all that was found.
        observations: A column as "header" or "table:header", or several to add up. So too
            `background`, `signal` and `third_moments`.
        covariance: A table with a column per bin, or with a row per pair of bins. So too
            `correlation`.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    record = _Record(read_tables(sources), ", ".join(map(str, sources)))
    matrices = {
        role: table
        for role, choice in zip(_MATRICES, (covariance, correlation), strict=True)
        if (table := record.matrix_table(role, choice))
    }
    record.exclude([*matrices.values()])
    choices = [observations, background, signal, third_moments]
    columns = {
        role: record.columns(role, pick) for role, pick in zip(_WORDS, choices, strict=False)
    }
    bins = columns["observations"][0]
    check_bins(bins[1].entries, bins[1].file, bins[1].pointer)
    used = [pair for chosen in columns.values() for pair in chosen]
    check_counts(used + [(table, table.columns[0]) for table in matrices.values()], *bins)
    found: dict[str, Any] = {}
    for role, chosen in columns.items():
        if chosen:
            parts = [_aligned(column.values(), table, *bins) for table, column in chosen]
            found[role] = list(map(math.fsum, zip(*parts, strict=True)))
    # The errors of several backgrounds cannot be added without their correlations.
    (table, column), *others = columns["background"]
    if not others and (envelopes := column.envelopes()):
        found["envelopes"] = _aligned(envelopes, table, *bins)
        found["uncertainties"] = [(up + down) / 2 for up, down in found["envelopes"]]
    found |= {role: _matrix(table, *bins) for role, table in matrices.items()}
    return found if kind is None else inputs_for(kind, found, record.name)


class _Record:
    """Finds tables and columns by the names that the user gives, or else by their usual ones."""

    def __init__(self, tables: list[Table], name: str) -> None:
        self.tables, self.name = [table for table in tables if table.columns], name
        if not self.tables:
            raise InputError.of("there is no table", "Give HEPData's YAML download", file=name)

    def exclude(self, tables: list[Table]) -> None:
        self.tables = [table for table in self.tables if all(table is not t for t in tables)]

    def matrix_table(self, role: str, choice: str | None) -> Table | None:
        if choice == "":
            return None
        if choice is None:
            matches = [table for table in self.tables if _matrix_role(table) == role]
        else:
            matches = [table for table in self.tables if _calls(choice, table)]
        names = [table.name for table in matches or self.tables]
        self._require_one(role, choice, len(matches), names)
        return matches[0] if matches else None

    def columns(self, role: str, choice: Choice) -> list[tuple[Table, Column]]:
        every = [(table, column) for table in self.tables for column in table.columns]
        chosen = []
        for name in [choice] if choice is None or isinstance(choice, str) else choice:
            if name is None:
                matches = [pair for pair in every if _column_roles(*pair) == {role}]
                # A column that fits two roles, such as "Signal + background", must be named.
                doubts = [] if matches else [p for p in every if role in _column_roles(*p)]
            else:
                matches, doubts = [pair for pair in every if name and _selects(name, *pair)], []
            names = [f"{table.name}:{column.name}" for table, column in matches or doubts or every]
            if name != "":
                self._require_one(role, name, len(matches) + 2 * len(doubts), names)
            chosen += matches
        if not chosen and role in ("observations", "background"):
            names = [f"{table.name}:{column.name}" for table, column in every]
            remedy = f"Name it with {role}= or --{role}. {suggest('', names)}"
            raise InputError.of(f"no column looks like the {role}", remedy, file=self.name)
        return chosen

    def _require_one(self, role: str, choice: str | None, count: int, names: list[str]) -> None:
        if count > 1:
            cause = f"it is not clear which is meant as the {role.replace('_', ' ')}"
            remedy = f"Name it with {role}= or --{role.replace('_', '-')}. {suggest('', names)}"
            raise InputError.of(cause, remedy, file=self.name)
        if not count and choice is not None:
            cause = f"nothing is called {choice!r}"
            raise InputError.of(cause, suggest(choice, names), file=self.name)


def _roles(text: str) -> set[str]:
    text = re.sub(r"(?i)signal[ _-]regions?", "", text)
    spaced = f"{text} {text.replace('_', ' ')}"
    return {role for role, words in _WORDS.items() if re.search(words, spaced, re.IGNORECASE)}


def _column_roles(table: Table, column: Column) -> set[str]:
    if _matrix_role(table):
        return set()
    alone = len(table.columns) == 1
    roles = _roles(column.header) or _roles(column.name) or _roles(table.name if alone else "")
    return roles - {"background"} if "third_moments" in roles else roles


def _matrix_role(table: Table) -> str | None:
    """Return what a table is, if it has a matrix's shape and the name of one kind of matrix."""
    if _is_square(table) or _is_by_pair(table):
        for text in (table.columns[0].header, table.name, table.description):
            if roles := _roles(text).intersection(_MATRICES):
                return roles.pop() if len(roles) == 1 else None
    return None


def _is_square(table: Table) -> bool:
    return len(table.columns) == len(table.columns[0].entries)


def _is_by_pair(table: Table) -> bool:
    return len(table.columns) == 1 and len(table.axes) == 2


def _calls(name: str, table: Table) -> bool:
    """Return whether a name is a table's, with or without its subtitle, or its file's."""
    file = os.path.basename(table.file)
    return name in (table.name, table.name.partition(" - ")[0], file, os.path.splitext(file)[0])


def _selects(name: str, table: Table, column: Column) -> bool:
    if name in (column.name, column.header) or (len(table.columns) == 1 and _calls(name, table)):
        return True
    return any(
        name.endswith(f":{title}") and _calls(name.removesuffix(f":{title}"), table)
        for title in (column.name, column.header)
    )


def _aligned(rows: list[Any], table: Table, reference: Table, counts: Column) -> list[Any]:
    """Return a table's rows in the order of the observations."""
    return [rows[index] for index in _order(table.axes, len(rows), table, reference, counts)]


def _order(
    axes: list[list[Label]], size: int, table: Table, reference: Table, counts: Column
) -> Sequence[int]:
    """Return the row for each bin, or refuse labels that do not show which it is."""
    if size != len(counts.entries):
        cause = f"table {table.name!r} has {size} bins and {reference.name!r} {len(counts.entries)}"
        raise InputError.of(cause, "Choose tables of the same bins", file=table.file)
    # The labels of a matrix by pairs were gathered from two axes.
    order = row_order(axes, reference.axes, size, is_ordered=axes is table.axes)
    if order is None:
        own, wanted = (
            ", ".join(map(_shown, each[0][:4])) if each else "no labels"
            for each in (axes, reference.axes)
        )
        cause = (
            f"the bins of table {table.name!r} ({own}) cannot be matched with those of "
            f"{reference.name!r} ({wanted})"
        )
        raise InputError.of(cause, "Give each bin one label of its own in both", file=table.file)
    return order


def _shown(label: Label) -> str:
    return " to ".join(map(str, label))[:40]


def _matrix(table: Table, reference: Table, counts: Column) -> list[list[float]]:
    if _is_square(table):
        order = _order(table.axes, len(table.columns), table, reference, counts)
        by_row = column_order([column.header for column in table.columns], table.axes)
        columns = [table.columns[index].values() for index in by_row]
        return [[columns[second][first] for second in order] for first in order]
    if not _is_by_pair(table):
        cause = f"table {table.name!r} has neither a column per bin nor a row per pair of bins"
        raise InputError.of(cause, "Choose the table of the matrix", file=table.file)
    entries: dict[tuple[Label, Label], float] = {}
    for row, value in enumerate(table.columns[0].values()):
        pair = table.axes[0][row], table.axes[1][row]
        if entries.setdefault(pair, value) != value:
            cause = f"table {table.name!r} has two values for the pair of bins in row {row}"
            raise InputError.of(cause, "Keep one", file=table.file)
    labels = list(dict.fromkeys(table.axes[0] + table.axes[1]))
    if all(isinstance(part, float) for label in labels for part in label):
        labels.sort()
    labels = [labels[index] for index in _order([labels], len(labels), table, reference, counts)]
    # One triangle is enough.
    entries = {pair[::-1]: value for pair, value in entries.items()} | entries
    try:
        return [[entries[first, second] for second in labels] for first in labels]
    except KeyError as error:
        pair_text = " and ".join(map(_shown, error.args[0]))
        cause = f"table {table.name!r} has no value for the bins {pair_text}"
        raise InputError.of(cause, "Add it, as 0 if need be", file=table.file) from None
