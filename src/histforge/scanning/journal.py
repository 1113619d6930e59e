"""The journal of a scan: a line for each finished batch, so that a killed scan can resume."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from histforge.formats.output import write_whole

Entry = dict[str, Any]


class Journal:
    """Lines of a checksum and the JSON of some rows."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __iter__(self) -> Iterator[Entry]:
        """Yield the rows of every intact line. Those of the others are fitted again."""
        if not self.path.is_file():
            return
        with self.path.open("rb") as stream:
            for line in stream:
                checksum, _, batch = line.strip().partition(b" ")
                if checksum == _checksum(batch).encode():
                    yield from json.loads(batch)

    def append(self, entries: Sequence[Entry]) -> None:
        """Put the rows of a batch on disk, all or none."""
        with self.path.open("a", encoding="utf-8") as stream:
            stream.write(_line(entries))
            stream.flush()
            os.fsync(stream.fileno())

    def keep_only(self, entries: Sequence[Entry]) -> None:
        """Leave just these rows, and no file if there are none."""
        if entries:
            write_whole(self.path, [_line(entries)])
        else:
            self.path.unlink(missing_ok=True)


def _line(entries: Sequence[Entry]) -> str:
    batch = json.dumps(entries)
    # The first break ends what a kill may have cut short.
    return f"\n{_checksum(batch.encode())} {batch}\n"


def _checksum(batch: bytes) -> str:
    return hashlib.sha256(batch).hexdigest()[:16]
