"""The output file of a scan, and the journal that lets a killed scan resume.

Every stored row carries a fingerprint of all its inputs, and is only reused under the same one.
"""

from __future__ import annotations

import hashlib
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from histforge import __version__
from histforge.errors import HistforgeWarning, InputError
from histforge.formats.lowered import SpecReading
from histforge.formats.output import write_whole
from histforge.formats.text import parse_json, read_bytes
from histforge.scanning.background import Background
from histforge.scanning.batch import Settings
from histforge.scanning.results import Scan, checked_rows, is_csv, json_list
from histforge.scanning.rows import OK, Row, row_from_dict
from histforge.scanning.signals import Point
from histforge.scanning.yields import Yields
from histforge.workspace.patch_files import PatchFile


def fingerprint_of_job(background: Background, settings: Settings) -> str:
    """Return a hash of everything but the point that decides a row."""
    workspace = background.workspace
    reading = workspace.reading
    content = repr(reading.specs) if isinstance(reading, SpecReading) else workspace.digest()
    choices = [background.measurement, background.poi, sorted(background.drop), background.verify]
    patches = [patch.operations for patch in background.patches]
    likelihood = [content, choices, patches, background.interpolation, background.floor]
    return _hash(__version__, likelihood, vars(settings))


def fingerprint(job: str, point: Point) -> str:
    """Return a hash of everything that decides a row."""
    content: Any
    if isinstance(point, Yields):
        content = [point.yields, point.uncertainties, point.norm_uncertainty]
    elif isinstance(point, PatchFile):
        content = point.content and hashlib.sha256(point.content).hexdigest()
    else:
        content = [point.operations, dict(point.digests)]
    return _hash(job, point.name, point.values, content)


class Store:
    """The rows that are on disk already, and the place for new ones."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.journal = self.path.with_name(f"{self.path.name}.partial")
        if self.path.is_dir() or not self.path.absolute().parent.is_dir():
            remedy = "Name a file in a folder that exists"
            raise InputError.of("cannot be written", remedy, file=str(path))
        self._stored = {
            row["fingerprint"]: row_from_dict(row)
            for row in (*self._finished(), *self._journalled())
            if row["status"] == OK and "fingerprint" in row
        }
        self._fingerprints: dict[tuple[str, str], str] = {}

    def recall(self, region: str, name: str, fingerprint: str) -> Row | None:
        """Return the stored row with these inputs, if there is one."""
        self._fingerprints[region, name] = fingerprint
        row = self._stored.get(fingerprint)
        return row and replace(row, region="", cross_section=None)

    def record(self, region: str, rows: Sequence[Row]) -> None:
        """Put the rows of a batch on disk, all or none."""
        line = json.dumps([self._entry(row, region) for row in rows])
        with self.journal.open("a", encoding="utf-8") as stream:
            stream.write(f"\n{line}\n")  # The first break ends what a kill may have cut short.
            stream.flush()
            os.fsync(stream.fileno())

    def finish(self, scan: Scan) -> None:
        """Write the whole table, and remove the journal."""
        if is_csv(self.path):
            scan.save(self.path)
        else:
            rows = (self._entry(row, row.region, scan.labels, scan.limits) for row in scan)
            write_whole(self.path, json_list(rows))
        self.journal.unlink(missing_ok=True)
        if stale := len(self._stored.keys() - self._fingerprints.values()):
            warnings.warn(
                f"{self.path}: the inputs have changed, so {stale} stored rows were not used.",
                HistforgeWarning,
                stacklevel=3,
            )

    def _entry(self, row: Row, region: str, *form: Any) -> dict[str, Any]:
        return row.to_dict(*form) | {"fingerprint": self._fingerprints[region, row.name]}

    def _finished(self) -> list[dict[str, Any]]:
        file = str(self.path)
        content = read_bytes(self.path) if self.path.is_file() else b""
        if not content.strip():
            return []
        if is_csv(self.path):
            header = content.splitlines()[0].split(b",")
            if header[0] == b"name" and b"status" in header:
                return []
        elif content.lstrip().startswith(b"[") and b'"format_version"' in content:
            return checked_rows(parse_json(content, file), file)
        cause = "exists and is not the output of a scan, so it is not overwritten"
        raise InputError.of(cause, "Remove it, or name another output file", file=file)

    def _journalled(self) -> Iterable[dict[str, Any]]:
        if not self.journal.exists():
            return
        with self.journal.open("rb") as stream:
            for line in stream:
                try:
                    batch = json.loads(line)
                except ValueError:  # Cut short by a kill, so the batch is fitted again.
                    continue
                yield from checked_rows(batch, str(self.journal))


def _hash(*values: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return dict(value) if hasattr(value, "items") else repr(value)

    text = json.dumps(values, default=plain, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
