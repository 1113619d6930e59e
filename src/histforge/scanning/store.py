"""The rows of a scan on disk: those to reuse, those just finished, and the final table.

Every stored row carries a fingerprint of all its inputs, and is only reused under the same one.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import filelock

from histforge.errors import HistforgeWarning, InputError, OutputError, quantity
from histforge.formats.output import check_writable, is_stream, keeping, writing
from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.scanning.batch import Settings
from histforge.scanning.journal import Entry, Journal
from histforge.scanning.matching import identity
from histforge.scanning.results import Scan
from histforge.scanning.rows import OK, Row, row_from_dict
from histforge.scanning.scan_files import OUTDATED, Plan, ScanFile


@contextmanager
def open_store(path: str | os.PathLike[str] | None, overwrite: bool) -> Iterator[Store | None]:
    """Yield the store of an output file, if there is one, which no other run can open meanwhile."""
    if path is None or is_stream(path):
        yield None if path is None else Store(Path(path), overwrite)
        return
    check_writable(path)
    target = Path(os.path.realpath(path))
    lock = filelock.FileLock(target.with_name(f".{target.name}.lock"), blocking=False)
    with writing(path):
        try:
            lock.acquire()
        except filelock.Timeout:
            remedy = "Wait for it to end, or name another output file"
            raise InputError.of("another scan is writing to it", remedy, file=str(path)) from None
    try:
        yield Store(Path(path), overwrite)
    finally:
        # While it is still held, so that no run can have locked the file that goes.
        with suppress(OSError):
            os.unlink(lock.lock_file)
        lock.release()


class Store:
    """The rows that are on disk already, and the place for new ones.

    Args:
        overwrite: Whether stored results that this run does not replace may be discarded.
    """

    def __init__(self, path: Path, overwrite: bool) -> None:
        self._file, self._overwrite = ScanFile.at(path), overwrite
        self._journal = None if is_stream(path) else Journal(path.with_name(f"{path.name}.partial"))
        self._journalled = [entry for entry in self._journal or () if entry["status"] == OK]
        self._stored = {
            entry["fingerprint"]: entry for entry in (*self._file.reusable, *self._journalled)
        }
        if overwrite:
            self._file.entries, self._journalled = [], []
        self._fingerprints: dict[tuple[str, str], str] = {}
        self._backgrounds, self._has_warned = "", False

    def with_stored_limits(self, settings: Settings) -> Settings:
        """Return settings that find limits if the stored rows have them, so that none is lost."""
        entries = (*self._journalled, *self._file.entries)
        stored = next((e for e in entries if "quantiles" in e and e["status"] == OK), None)
        if settings.limits or stored is None:
            return settings
        quantiles = tuple(stored["quantiles"])
        given = None if quantiles == SIGMA_QUANTILES else quantiles
        return replace(settings, limits=True, cl=stored["cl"], quantiles=given)

    def begin(self, plan: Plan) -> None:
        """Refuse, before any fit, a run whose rows cannot join the stored ones."""
        self._file.check(plan)
        self._backgrounds = plan.backgrounds

    def recall(self, region: str, name: str, fingerprint: str) -> Row | None:
        """Return the stored row with these inputs, if there is one."""
        self._fingerprints[region, name] = fingerprint
        if (entry := self._stored.get(fingerprint)) is None:
            return None
        row = row_from_dict(entry | {"notes": [n for n in entry["notes"] if n != OUTDATED]})
        return replace(row, region="", cross_section=None)

    def record(self, region: str, rows: Sequence[Row]) -> None:
        """Put the rows of a batch on disk. A full disk does not stop the fits."""
        if self._journal is None:
            return
        entries = [row.to_dict() | self._marks(region, row) | {"region": region} for row in rows]
        try:
            self._journal.append(entries)
        except OSError as error:
            if not self._has_warned:
                _warn(f"{self._journal.path}: {error.strerror}, so a kill would lose rows.")
            self._has_warned = True

    def finish(self, scan: Scan) -> None:
        """Write the table, and leave in the journal only what the table does not replace."""
        with keeping(scan):
            kept = self._file.update(scan, [self._marks(row.region, row) for row in scan])
        points = {identity(row.name, row.values) for row in scan if row.ok}

        def is_replaced(entry: Entry) -> bool:
            return identity(entry["name"], entry["values"]) in points

        if self._journal is not None:
            with suppress(OSError, OutputError):  # A journal that stays is only read again.
                self._journal.keep_only([e for e in self._journalled if not is_replaced(e)])
        used = set(self._fingerprints.values())
        stale = [e for key, e in self._stored.items() if key not in used and is_replaced(e)]
        if stale:
            cause = f"the inputs have changed, so {len(stale)} stored rows were replaced"
            _warn(f"{self._file.path}: {cause}.")
        if kept:
            failed = f"{quantity(len(kept), 'point')} that failed now, such as {kept[0]!r}"
            _warn(f"{self._file.path} keeps the earlier results of {failed}.")

    def _marks(self, region: str, row: Row) -> Entry:
        fingerprint = self._fingerprints.get((region, row.name), "")
        return {"fingerprint": fingerprint, "backgrounds": self._backgrounds}


def _warn(message: str) -> None:
    warnings.warn(message, HistforgeWarning, stacklevel=5)
