"""Output: the text of JSON, and files that are written whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from histforge.errors import InputError


def indented_json(value: object) -> str:
    """Return JSON text in pyhf's layout, twice as fast as `json` does when it indents."""
    import simplejson  # Only the commands that write pay for its import.

    return simplejson.dumps(
        value, indent=4, sort_keys=True, allow_nan=True, namedtuple_as_object=False
    )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, whose content takes the place of `path` if all goes well."""
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{uuid.uuid4().hex}.part")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # A pipe or a device.
            yield Path(path)
            return
        try:
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        cause, file = f"cannot be written: {error.strerror or error}", os.fspath(path)
        raise InputError.of(cause, "Give a path in a writable folder", file=file) from None


def write_whole(path: Path, parts: Iterable[str]) -> None:
    """Write a file so that a kill leaves either the old one or all of the new one."""
    with (
        replacing(path) as draft,
        draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as stream,
    ):
        stream.writelines(parts)
        if draft.is_file():
            stream.flush()
            os.fsync(stream.fileno())
