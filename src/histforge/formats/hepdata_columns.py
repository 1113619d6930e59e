"""The columns of HEPData's YAML tables, as numbers by bin."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from histforge.errors import HistforgeWarning, InputError
from histforge.formats.hepdata_errors import Uncertainty, in_quadrature, independent
from histforge.formats.hepdata_labels import Label
from histforge.formats.text import MAX_DEPTH, collector_paused, decoded, read_bytes
from histforge.simplified_spec import MAX_BINS

MAX_YAML_BYTES = 2**26
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


@dataclass(frozen=True, kw_only=True)
class Column:
    """One dependent variable. Its entries are read when asked for.

    Attributes:
        name: Its header, followed by the values of its qualifiers.
    """

    file: str
    pointer: str
    name: str
    header: str
    units: str
    entries: list[Any]

    def values(self) -> list[float]:
        """Return the number in each row."""
        return [
            self._number(self._mapping(entry, f"{row}").get("value"), f"{row}/value")
            for row, entry in enumerate(self.entries)
        ]

    def envelopes(self) -> list[list[float]] | None:
        """Return each row's errors added in quadrature as (up, down), or None without errors."""
        found = []
        for row, (entry, value) in enumerate(zip(self.entries, self.values(), strict=True)):
            errors = entry.get("errors") or []
            if not isinstance(errors, list):
                raise self._error(f"{row}/errors", "this is not a list of errors")
            sizes = []
            for index, given in enumerate(errors):
                # Both shifts may go one way: plus and minus name the variations, not the signs.
                shifts = (0.0, *self._sides(given, value, f"{row}/errors/{index}"))
                sizes.append(Uncertainty(_text(given.get("label")), max(shifts), -min(shifts)))
            try:
                found.append(in_quadrature(independent(sizes)))
            except InputError as error:
                (problem,) = error.problems
                raise self._error(f"{row}/errors", problem.cause, problem.remedy) from None
        if not any(map(any, found)):
            return None
        if not any(down for _, down in found):
            cause = f"no error of {self.header[:40]!r} goes down"
            doubt = self._error(
                "0/errors", cause, "Give 'minus' its sign if it is a downward shift"
            )
            warnings.warn(str(doubt), HistforgeWarning, stacklevel=2)
        return found

    def _sides(self, error: Any, value: float, place: str) -> tuple[float, float]:
        error = self._mapping(error, place)
        if "symerror" in error:
            size = self._number(error["symerror"], f"{place}/symerror", value)
            return size, -size
        both = self._mapping(error.get("asymerror"), f"{place}/asymerror")
        # HEPData writes the missing side of a one-sided error as an empty string.
        plus, minus = (
            0.0 if both.get(side) == "" else self._number(both.get(side), place, value)
            for side in ("plus", "minus")
        )
        return plus, minus

    def _mapping(self, value: Any, place: str) -> dict[str, Any]:
        if not isinstance(value, dict):
            raise self._error(place, "this is not a mapping")
        return value

    def _number(self, value: Any, place: str, whole: float | None = None) -> float:
        """Return a finite number. With `whole`, it may be a percentage of that."""
        number = _as_number(value)
        if whole is not None and isinstance(value, str) and value.strip().endswith("%"):
            number = _as_number(value.strip()[:-1]) * abs(whole) / 100
        if not math.isfinite(number):
            shown = repr(value)[:40] if isinstance(value, str | float | None) else "this"
            raise self._error(place, f"{shown} is not a number", "Write one, such as 1234.5")
        return number

    def _error(self, place: str, cause: str, remedy: str = "Follow HEPData's format") -> InputError:
        return InputError.of(
            cause, remedy, file=self.file, pointer=f"{self.pointer}/values/{place}"
        )


@dataclass(frozen=True, kw_only=True)
class Table:
    """One table of a record.

    Attributes:
        axes: For each independent variable, the label of every row.
    """

    file: str
    name: str
    description: str
    axes: list[list[Label]]
    columns: list[Column]


def read_tables(sources: Sequence[str | os.PathLike[str]]) -> list[Table]:
    """Return the tables of data files, of submission files, and of folders that hold either."""
    paths = []
    for path in map(Path, sources):
        if (path / "submission.yaml").is_file():
            paths.append(path / "submission.yaml")
        else:
            paths += sorted(path.glob("*.y*ml")) if path.is_dir() else [path]
    return [table for path in paths for table in _tables_in(path)]


def _tables_in(path: Path) -> Iterator[Table]:
    for entry in _documents(path):
        name, description = _text(entry.get("name")) or path.stem, _text(entry.get("description"))
        if "dependent_variables" in entry:
            yield _table(entry, str(path), name, description)
        elif "data_file" in entry:
            if not (file := _text(entry["data_file"])) or Path(file).name != file:
                cause = f"the data file {file!r} is not a plain file name"
                raise InputError.of(cause, "Keep the tables beside this file", file=str(path))
            for document in _documents(path.parent / file):
                yield _table(document, str(path.parent / file), name, description)


def _documents(path: Path) -> list[dict[str, Any]]:
    content, file = read_bytes(path), str(path)
    if len(content) > MAX_YAML_BYTES:
        cause = f"larger than the limit of {MAX_YAML_BYTES // 2**20} MiB for YAML"
        raise InputError.of(cause, "Write the model in its JSON form", file=file)
    text = decoded(content, file, "Unpack the record, or save it as UTF-8")
    try:
        _check_expansion(text, file)
        with collector_paused():
            documents = list(yaml.load_all(text, _LOADER))
    except InputError:
        raise
    except (yaml.YAMLError, ValueError) as error:
        cause = f"not valid YAML: {' '.join(str(error).split())}"
        raise InputError.of(cause, "Give HEPData's YAML download", file=file) from None
    return [document for document in documents if isinstance(document, dict)]


def _check_expansion(text: str, file: str) -> None:
    """Refuse nesting that would overflow the parser, and aliases that multiply a small file."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    nodes = 0
    for event in yaml.parse(text, _LOADER):
        nodes += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, nodes))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor] = nodes - start
        if len(opened) > MAX_DEPTH or nodes > 100 * len(text) + 100:
            cause = f"nested deeper than {MAX_DEPTH} levels, or inflated 100 times by aliases"
            raise InputError.of(cause, "Check that this is the right file", file=file)


def _table(document: dict[str, Any], file: str, name: str, description: str) -> Table:
    independent, dependent = (
        _variables(document, f"{kind}_variables", file) for kind in ("independent", "dependent")
    )
    lengths = {len(variable["values"]) for variable in independent + dependent}
    if len(lengths) > 1 or max(lengths, default=0) > MAX_BINS**2:
        cause = f"the variables of table {name!r} have {' and '.join(map(str, lengths))} values"
        raise InputError.of(
            cause, f"Give each the same number, for {MAX_BINS} bins at most", file=file
        )
    columns = []
    for index, variable in enumerate(dependent):
        header, qualifiers = variable.get("header"), variable.get("qualifiers")
        title = _text(header.get("name")) if isinstance(header, dict) else ""
        qualifiers = qualifiers if isinstance(qualifiers, list) else []
        extras = [_text(each.get("value")) for each in qualifiers if isinstance(each, dict)]
        columns.append(
            Column(
                file=file,
                pointer=f"/dependent_variables/{index}",
                name=", ".join([title, *extras]),
                header=title,
                units=_text(header.get("units")) if isinstance(header, dict) else "",
                entries=variable["values"],
            )
        )
    axes = [list(map(_label, variable["values"])) for variable in independent]
    return Table(file=file, name=name, description=description, axes=axes, columns=columns)


def _variables(document: dict[str, Any], key: str, file: str) -> list[dict[str, Any]]:
    variables = document.get(key) or []
    if not isinstance(variables, list) or not all(
        isinstance(each, dict) and isinstance(each.get("values"), list) for each in variables
    ):
        cause = "this is not a list of variables with 'values'"
        raise InputError.of(cause, "Follow HEPData's format", file=file, pointer=f"/{key}")
    return variables


def _label(entry: Any) -> Label:
    entry = entry if isinstance(entry, dict) else {"value": entry}
    parts = [
        entry[key] for key in (["value"] if "value" in entry else ["low", "high"]) if key in entry
    ]
    return tuple(_text(part) if math.isnan(_as_number(part)) else float(part) for part in parts)


def _text(value: Any) -> str:
    return str(value).strip() if isinstance(value, str | int | float) else ""


def _as_number(value: Any) -> float:
    """Return NaN for what is no number. YAML 1.1 takes 1e-3 for text."""
    try:
        return float(value) if type(value) in (str, int, float) else math.nan
    except (ValueError, OverflowError):
        return math.nan
