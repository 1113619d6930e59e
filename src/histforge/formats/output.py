"""Output: the text of JSON, and files that are written whole or not at all."""

from __future__ import annotations

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from histforge.errors import OutputError


def indented_json(value: object) -> str:
    """Return JSON text in pyhf's layout, twice as fast as `json` does when it indents."""
    import simplejson  # Only the commands that write pay for its import.

    return simplejson.dumps(
        value, indent=4, sort_keys=True, allow_nan=True, namedtuple_as_object=False
    )


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Return whether a path is a pipe or a device, which is written to and not replaced."""
    return os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


@contextmanager
def writing(path: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the system's errors into one that names the file."""
    try:
        yield
    except OSError as error:
        cause, file = f"cannot be written: {error.strerror or error}", os.fspath(path)
        raise OutputError.of(cause, "Give a path in a writable folder", file=file) from None


@contextmanager
def keeping(result: object) -> Iterator[None]:
    """Hand a finished result to the caller in the error, if it cannot be written."""
    try:
        yield
    except OutputError as error:
        error.result = result
        raise


def check_writable(path: str | os.PathLike[str]) -> None:
    """Refuse a file that could not be written, by trying beside it. Nothing is changed."""
    with writing(path):
        if is_stream(path):
            return
        target = Path(os.path.realpath(path))
        if not target.parent.is_dir():
            raise OSError("its folder does not exist")
        if target.is_dir():
            raise OSError("it is a folder")
        with suppress(FileNotFoundError):
            os.close(os.open(target, os.O_WRONLY))
        draft = _draft_of(target)
        draft.touch()
        draft.unlink()


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a path to write to, whose content takes the place of `path` if all goes well."""
    target = Path(os.path.realpath(path))
    draft = _draft_of(target)
    with writing(path):
        if is_stream(path):
            yield Path(path)
            return
        try:
            yield draft
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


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


def _draft_of(target: Path) -> Path:
    return target.parent / f".{uuid.uuid4().hex}.part"
