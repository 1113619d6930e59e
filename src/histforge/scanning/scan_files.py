"""The finished file of a scan, which a later run adds to without losing a good row."""

from __future__ import annotations

import csv
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from histforge.errors import InputError, quantity
from histforge.formats.output import write_whole
from histforge.formats.text import first_character, parse_json, read_bytes
from histforge.scanning.journal import Entry
from histforge.scanning.matching import Named, difference, distinct_names, identities, settings_of
from histforge.scanning.results import Scan, checked_rows, is_csv, json_list
from histforge.scanning.rows import OK, Row, row_from_dict
from histforge.scanning.spreadsheet import as_text

OUTDATED = "This result is from an earlier run. The latest run had other inputs, and failed here."
_RESULT_COLUMN = re.compile(
    r"(conventional_)?((CLs|limit|xsec_limit)_(obs|exp(_minus\d|_plus\d|_q.+)?)|mu_hat|p0|Z)"
    r"|(CLs|limit)_obs_(error|is_bound)|cross_section|calctype|notes"
)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What a run is about to compute.

    Attributes:
        settings: Arguments of `scan` by name; those of limits only if it finds limits.
        backgrounds: The fingerprint of its workspaces.
    """

    points: Sequence[Named]
    labels: tuple[str, ...]
    settings: Mapping[str, Any]
    backgrounds: str
    limits: bool
    cross_sections: bool


class ScanFile(ABC):
    """The rows that an output file holds. Any other kind of file is refused.

    Attributes:
        reusable: The rows whose inputs are known from their fingerprints.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        content = read_bytes(path) if path.is_file() else b""
        self.entries = self._parse(content) if content.strip() else []
        self.reusable = [e for e in self.entries if e["status"] == OK and "fingerprint" in e]

    @staticmethod
    def at(path: Path) -> ScanFile:
        """Return the file in the form that its suffix asks for."""
        return _CsvFile(path) if is_csv(path) else _JsonFile(path)

    @abstractmethod
    def check(self, plan: Plan) -> None:
        """Refuse a run that would discard results, or leave them beside ones that do not match."""

    def update(self, scan: Scan, marks: Sequence[Entry]) -> list[str]:
        """Write a run's rows among the stored ones. Return the failed points that keep a result.

        Args:
            marks: For each row, the keys by which a later run recognises its inputs.
        """
        stored, fresh = self._by_point(self.entries), self._by_point(self._entries(scan, marks))
        kept = [
            key
            for key, entry in fresh.items()
            if entry["status"] != OK and key in stored and stored[key]["status"] == OK
        ]
        if len(scan.failed) < len(scan) or not self._good():
            for key, entry in fresh.items():
                if key in kept and not _same_inputs(entry, stored[key]):
                    fresh[key] = self._outdated(stored[key])
                elif key in kept:
                    fresh[key] = stored[key]
                elif key in stored and _same_inputs(entry, stored[key]):
                    fresh[key] = stored[key] | entry  # A cross section that was not given again.
            left = {key: entry for key, entry in stored.items() if entry["status"] == OK}
            entries = list((fresh if left.keys() <= fresh.keys() else left | fresh).values())
            names = distinct_names([entry["name"] for entry in entries])
            self._write([e | {"name": name} for e, name in zip(entries, names, strict=True)])
        return [stored[key]["name"] for key in kept]

    @abstractmethod
    def _parse(self, content: bytes) -> list[Entry]: ...

    @abstractmethod
    def _entries(self, scan: Scan, marks: Sequence[Entry]) -> list[Entry]: ...

    @abstractmethod
    def _point(self, entry: Entry) -> Named: ...

    @abstractmethod
    def _outdated(self, entry: Entry) -> Entry: ...

    @abstractmethod
    def _write(self, entries: list[Entry]) -> None: ...

    def _by_point(self, entries: list[Entry]) -> dict[Hashable, Entry]:
        return dict(zip(identities(map(self._point, entries)), entries, strict=True))

    def _good(self) -> list[Entry]:
        return [entry for entry in self.entries if entry["status"] == OK]

    def _left_by(self, points: Sequence[Named]) -> list[Entry]:
        """Return the good rows of other points than these."""
        scanned = set(identities(points))
        stored = self._by_point(self.entries).items()
        return [entry for key, entry in stored if key not in scanned and entry["status"] == OK]

    def _foreign(self) -> InputError:
        cause = "exists and is not the output of a scan, so it is not overwritten"
        return InputError.of(cause, "Remove it, or name another output file", file=str(self.path))

    def _conflict(self, cause: str, remedy: str) -> InputError:
        remedy += ", name another output file, or discard them with --overwrite or overwrite=True"
        return InputError.of(cause, remedy, file=str(self.path))


class _JsonFile(ScanFile):
    def check(self, plan: Plan) -> None:
        left = self._left_by(plan.points)
        for entry in left:
            settings = entry.get("settings", {}) | settings_of(row_from_dict(entry))
            reason = difference(
                settings | {"labels": entry["labels"]},
                {**plan.settings, "labels": [*plan.labels]},
            )
            if entry.get("backgrounds", plan.backgrounds) != plan.backgrounds:
                reason = "the workspace or its options differ"
            if reason:
                raise self._conflict(
                    f"holds results for {quantity(len(left), 'other point')}, such as "
                    f"{entry['name']!r}, that would not match this run's: {reason}",
                    "Scan those too",
                )

    def _parse(self, content: bytes) -> list[Entry]:
        if first_character(content) != b"[" or b'"format_version"' not in content:
            raise self._foreign()
        return checked_rows(parse_json(content, str(self.path)), str(self.path))

    def _entries(self, scan: Scan, marks: Sequence[Entry]) -> list[Entry]:
        return [row | mark for row, mark in zip(scan.to_list(), marks, strict=True)]

    def _point(self, entry: Entry) -> Named:
        return Row(name=entry["name"], values=tuple(entry["values"]))

    def _outdated(self, entry: Entry) -> Entry:
        return entry | {"notes": [*dict.fromkeys([*entry["notes"], OUTDATED])]}

    def _write(self, entries: list[Entry]) -> None:
        write_whole(self.path, json_list(entries))


class _CsvFile(ScanFile):
    """CSV does not record its inputs, so a run has to replace all that it holds."""

    def check(self, plan: Plan) -> None:
        points = [Row(name=as_text(point.name), values=point.values) for point in plan.points]
        if left := self._left_by(points):
            cause = f"holds results for {quantity(len(left), 'other point')}, such as "
            cause += f"{left[0]['name']!r}, and only JSON can be added to"
            raise self._conflict(cause, "Scan those too")
        for column, what, flag, asked in (
            ("cross_section", "cross sections", "--cross-sections", plan.cross_sections),
            ("limit_obs", "limits", "--limits", plan.limits),
        ):
            if not asked and any(entry.get(column) for entry in self._good()):
                raise self._conflict(f"holds {what}, and this run has none", f"Pass {flag}")
        count = max(len(plan.labels), *(len(point.values) for point in points))
        for entry in self._good()[:1]:
            if extra := _labels(entry)[count:]:
                cause = f"holds results with the column {extra[0]!r}, which this run lacks"
                raise self._conflict(cause, "Give the signals these values")

    def _parse(self, content: bytes) -> list[Entry]:
        try:
            reader = csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline=""))
            header, entries = list(reader.fieldnames or ()), list(reader)
            results = header[header.index("status") + 1 :]
        except (ValueError, csv.Error):
            raise self._foreign() from None
        is_ours = header[0] == "name" and {"CLs_obs", "CLs_exp", "mu_hat", "p0"} <= set(results)
        is_ragged = any(None in entry or None in entry.values() for entry in entries)
        if is_ragged or not (is_ours and all(map(_RESULT_COLUMN.fullmatch, results))):
            raise self._foreign()
        return entries

    def _entries(self, scan: Scan, marks: Sequence[Entry]) -> list[Entry]:
        return list(csv.DictReader(io.StringIO(scan.to_csv(), newline="")))

    def _point(self, entry: Entry) -> Named:
        cells = filter(None, (entry[label] for label in _labels(entry)))
        return Row(name=entry["name"], values=tuple(map(_number_or_text, cells)))

    def _outdated(self, entry: Entry) -> Entry:
        notes = entry.get("notes", "").removesuffix(OUTDATED).strip()
        return entry | {"notes": f"{notes} {OUTDATED}".strip()}

    def _write(self, entries: list[Entry]) -> None:
        fullest_first = sorted(entries, key=len, reverse=True)
        columns = list(dict.fromkeys(key for entry in fullest_first for key in entry))
        columns.sort(key=lambda key: 2 if _RESULT_COLUMN.fullmatch(key) else key == "status")
        stream = io.StringIO()
        writer = csv.DictWriter(stream, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(entries)
        write_whole(self.path, [stream.getvalue()])


def _same_inputs(fresh: Entry, stored: Entry) -> bool:
    return "fingerprint" in fresh and fresh["fingerprint"] == stored.get("fingerprint")


def _labels(entry: Entry) -> list[str]:
    columns = list(entry)
    return [column for column in columns[1 : columns.index("status")] if column != "region"]


def _number_or_text(cell: str) -> float | str:
    try:
        return float(cell)
    except ValueError:
        return cell
