"""The table of a scan: JSON, CSV and DataFrame forms, and the best of several regions."""

from __future__ import annotations

import json
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, SupportsIndex

from histforge.errors import InputError, check_type, quantity, suggest
from histforge.extras import require
from histforge.formats import schema
from histforge.formats.output import write_whole
from histforge.formats.text import Source, read_json
from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.result import Result, Table, probability_text
from histforge.scanning.matching import (
    difference,
    distinct_names,
    identities,
    is_generated,
    settings_of,
)
from histforge.scanning.rows import FORMAT_VERSION, Row, noted, row_from_dict
from histforge.scanning.spreadsheet import write_csv

_SIGMA_SUFFIXES = ("_minus2", "_minus1", "", "_plus1", "_plus2")
_TEST_COLUMNS = (
    "CLs_obs",
    *(f"CLs_exp{suffix}" for suffix in _SIGMA_SUFFIXES),
    "mu_hat",
    "p0",
    "Z",
)


@dataclass(frozen=True, kw_only=True, repr=False)
class Scan(Result):
    """One row per signal, to iterate over or to look up by name, values or position.

    Attributes:
        labels: What each of a point's values means, where that is known.
        limits: Whether upper limits were asked for.
        settings: The statistical arguments of `scan` that the rows do not show, where known.
    """

    rows: tuple[Row, ...]
    labels: tuple[str, ...] = ()
    limits: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def best_of(scans: Mapping[str, Scan]) -> Scan:
        """Return, for each point, the row of the region with the lowest expected CLs.

        Points are matched by name, or by their values where the names were generated. Scans with
        different settings are refused.
        """
        check_type(scans, Mapping, "scans", "a dict of scans by region")
        for region, scan in scans.items():
            check_type(scan, Scan, f"the scan of {region!r}", "the result of scan or load_scan")
        labels = next((scan.labels for scan in scans.values() if scan.labels), ())
        scans = {region: _in_order_of(labels, scan) for region, scan in scans.items()}
        for (first, one), (second, other) in combinations(scans.items(), 2):
            if mismatch := _mismatch(one, other):
                cause, remedy = mismatch
                raise InputError.of(f"the scans {first!r} and {second!r} {cause}", remedy)
        candidates: dict[Hashable, list[Row]] = {}
        for region, scan in scans.items():
            for key, row in zip(identities(scan), scan, strict=True):
                candidates.setdefault(key, []).append(replace(row, region=region))
        rows = list(map(_best, candidates.values()))
        names = distinct_names([row.name for row in rows])
        return Scan(
            rows=tuple(replace(row, name=name) for row, name in zip(rows, names, strict=True)),
            labels=labels,
            limits=any(scan.limits for scan in scans.values()),
            settings=next((scan.settings for scan in scans.values() if scan.settings), {}),
        )

    @property
    def failed(self) -> tuple[Row, ...]:
        """The rows whose status is not "ok"."""
        return tuple(row for row in self.rows if not row.ok)

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader of the table should know."""
        notes = []
        if failed := self.failed:
            first = f"The first, {failed[0].name}: {failed[0].status}"
            notes.append(f"{len(failed)} of {len(self)} points FAILED. {first}")
        if count := sum(bool(row.cls and row.cls.notes) for row in self.rows):
            notes.append(
                f"{count} of {len(self)} points have notes; see that key of the JSON form."
            )
        return tuple(notes)

    @cached_property
    def value_labels(self) -> tuple[str, ...]:
        """A label for every position in the points' values."""
        count = max((len(row.values) for row in self.rows), default=0)
        return (*self.labels, *(f"value{index}" for index in range(len(self.labels), count)))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Row]:
        return iter(self.rows)

    def __getitem__(self, key: Any) -> Row:
        if isinstance(key, SupportsIndex) and not isinstance(key, Sized):
            return self.rows[key]
        if (row := self._index.get(key if isinstance(key, str) else tuple(key))) is None:
            raise InputError.of(f"no point {key!r}", suggest(str(key), (r.name for r in self.rows)))
        return row

    def __repr__(self) -> str:
        failed = f", {len(self.failed)} FAILED" if self.failed else ""
        return f"<Scan of {quantity(len(self), 'point')}{failed}>"

    def to_list(self) -> list[dict[str, Any]]:
        """Return the rows as the command prints them."""
        return list(self._dicts())

    def to_dict(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "labels": [*self.labels], "rows": self.to_list()}

    def to_dataframe(self) -> Any:
        """Return a pandas DataFrame with a column for every number."""
        header, *rows = self._flat()
        return require("pandas", "tables").DataFrame(rows, columns=header)

    def to_csv(self) -> str:
        """Return the columns of the DataFrame as CSV."""
        return write_csv(self._flat())

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write CSV if the name ends in .csv, and otherwise the JSON that `load_scan` reads."""
        write_whole(Path(path), [self.to_csv()] if is_csv(path) else json_list(self._dicts()))

    def table(self) -> Table:
        regions = any(row.region for row in self.rows)
        header = ["name", *["region"] * regions, "CLs", "expected CLs"]
        header += ["limit", "expected limit"] * self.limits
        header += ["σ limit"] * any(row.cross_section_limits for row in self.rows)
        compared = any(row.conventional for row in self.rows)
        width = len(header)
        header += ["conventional CLs", "conventional limit"][: compared * (1 + self.limits)]
        rows = []
        for row in self.rows:
            cells: list[object] = [row.name, *[row.region] * regions]
            if row.cls:
                toys = row.toys or {}
                logs = (row.cls.log_observed, row.cls.log_expected[2])
                bounds = toys.get("CLs_obs_is_bound"), toys.get("CLs_exp_is_bound", [False] * 5)[2]
                for log, is_bound in zip(logs, bounds, strict=True):
                    cells.append("< " * bool(is_bound) + probability_text(log, 4))
            if row.limit:
                band = dict(zip(row.limit.quantiles, row.limit.expected, strict=True))
                cells += [row.limit.observed, band.get(0.5), *(row.cross_section_limits or ())[:1]]
            cells += [None] * (width - len(cells))
            if (other := row.conventional) and other.cls:
                cells += [probability_text(other.cls.log_observed, 4)]
                cells += [other.limit.observed] if other.limit else []
            rows.append([*cells, *[None] * (len(header) - len(cells)), row.status])
        return Table(
            f"Scan of {quantity(len(self), 'point')}", [*header, "status"], rows, self.notes
        )

    @cached_property
    def _index(self) -> dict[object, Row]:
        return {key: row for row in reversed(self.rows) for key in (row.name, row.values)}

    def _dicts(self) -> Iterator[dict[str, Any]]:
        settings = {"settings": dict(self.settings)} if self.settings else {}
        # In a row that is ok, a null would say that the limit does not exist.
        return (row.to_dict(self.labels, self.limits and not row.ok) | settings for row in self)

    def _flat(self) -> list[Sequence[object]]:
        flat = [_columns(row) for row in self.rows]
        keys = dict.fromkeys(key for row in sorted(flat, key=len, reverse=True) for key in row)
        keys |= dict.fromkeys(_TEST_COLUMNS)  # Also if every point failed.
        count = len(self.value_labels)
        return [["name", *self.value_labels, *keys]] + [
            [row.name, *row.values, *[None] * (count - len(row.values)), *map(columns.get, keys)]
            for row, columns in zip(self.rows, flat, strict=True)
        ]


def load_scan(source: Source | Scan) -> Scan:
    """Read a scan from the JSON that the command, `Scan.save` or `scan(output=)` wrote."""
    if isinstance(source, Scan):
        return source
    document, file = read_json(source)
    rows = checked_rows(document.get("rows") if isinstance(document, dict) else document, file)
    return Scan(
        rows=tuple(map(row_from_dict, rows)),
        labels=tuple(rows[0]["labels"]),
        limits=any("limit_obs" in row for row in rows),
        settings=rows[0].get("settings", {}),
    )


def checked_rows(rows: Any, file: str) -> list[dict[str, Any]]:
    """Return stored rows, or refuse those of another format or version."""
    first = rows[0] if isinstance(rows, list) and rows and isinstance(rows[0], dict) else {}
    if "format_version" not in first:
        raise InputError.of("this is not a scan", "Give the JSON that a scan wrote", file=file)
    if (version := first["format_version"]) != FORMAT_VERSION:
        cause = f"this scan has the format version {version!r}, and only {FORMAT_VERSION} is known"
        raise InputError.of(cause, "Use the version of histforge that wrote it", file=file)
    schema.validate(rows, "scan", file)
    return rows


def is_csv(path: str | os.PathLike[str]) -> bool:
    """Return whether a file's name asks for CSV."""
    return Path(path).suffix.lower() == ".csv"


def json_list(rows: Iterable[Any]) -> Iterator[str]:
    """Yield the text of a JSON list with a row on each line."""
    yield "["
    for index, row in enumerate(rows):
        yield (",\n" if index else "\n") + json.dumps(row, sort_keys=True)
    yield "\n]\n"


def _in_order_of(labels: tuple[str, ...], scan: Scan) -> Scan:
    """Return the scan with its values in the order of these labels, if it has the same ones."""
    if scan.labels == labels or sorted(scan.labels) != sorted(labels):
        return scan
    order = [scan.labels.index(label) for label in labels]
    rows = tuple(
        replace(row, values=tuple(row.values[i] for i in order))
        if len(row.values) == len(order)
        else row
        for row in scan
    )
    return replace(scan, rows=rows, labels=labels)


def _mismatch(one: Scan, other: Scan) -> tuple[str, str] | None:
    """Return why two scans cannot be compared point by point, and the remedy."""

    def settings(scan: Scan) -> dict[str, Any]:
        shown = next((settings_of(row) for row in scan if row.ok), {})
        return {**scan.settings, **shown, **({"limits": scan.limits} if shown else {})}

    if reason := difference(settings(one), settings(other)):
        return f"were made with different settings: {reason}", "Scan both with the same ones"
    values = {row.name: row.values for row in other if row.values and not is_generated(row.name)}
    for row in one:
        if row.values and values.get(row.name, row.values) != row.values:
            cause = f"give the point {row.name!r} the values {row.values} and {values[row.name]}"
            return cause, "Give different points different names"
    generated = [[row for row in scan if is_generated(row.name)] for scan in (one, other)]
    if not all(generated):
        return None
    # Without values, only the position in two tables of one length says which point a row is.
    by_position = [{row.name for row in rows if not row.values} for rows in generated]
    counts_from_zero = any(names & {"signal", "signal0", "0"} for names in by_position)
    has_other_labels = one.labels and other.labels and one.labels != other.labels
    if has_other_labels or (counts_from_zero and by_position[0] != by_position[1]):
        cause = "have points with neither names of their own nor values that can be compared"
        return cause, "Give the points names, or values with the same labels"
    return None


def _best(rows: list[Row]) -> Row:
    best = min(rows, key=lambda row: row.cls.log_expected[2] if row.cls else float("inf"))
    missing = [f"Region {row.region!r} was left out: {row.status}" for row in rows if not row.ok]
    values = best.values or next((row.values for row in rows if row.values), ())
    return noted(replace(best, values=values), *missing)


def _columns(row: Row) -> dict[str, object]:
    def band(name: str, values: Sequence[float], suffixes: Sequence[str]) -> dict[str, float]:
        keys = [f"{name}_obs", *(f"{name}_exp{suffix}" for suffix in suffixes)]
        return dict(zip(keys, values, strict=True))

    columns: dict[str, object] = {"region": row.region} if row.region else {}
    columns["status"] = row.status
    if row.cls is None:
        return columns
    columns |= band("CLs", [row.cls.observed, *row.cls.expected], _SIGMA_SUFFIXES)
    columns |= {"mu_hat": row.cls.best, "p0": row.p0, "Z": row.z}
    if limit := row.limit:
        by_quantile = [f"_q{quantile:g}" for quantile in limit.quantiles]
        suffixes = _SIGMA_SUFFIXES if limit.quantiles == SIGMA_QUANTILES else by_quantile
        columns |= band("limit", [limit.observed, *limit.expected], suffixes)
        if found := row.cross_section_limits:
            columns |= {"cross_section": row.cross_section, **band("xsec_limit", found, suffixes)}
    if row.toys:
        columns |= {key: x for key, x in row.toys.items() if "_obs_" in key}
    if other := row.conventional:
        numbers = _columns(other).items()
        words = ("region", "status", "cross_section", "calctype", "notes")
        columns |= {f"conventional_{key}": x for key, x in numbers if key not in words}
    return columns | {"calctype": row.cls.calctype, "notes": " ".join(row.cls.notes)}
