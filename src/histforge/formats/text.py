"""JSON text to and from Python values, within the stated limits."""

from __future__ import annotations

import gc
import gzip
import io
import json
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import IO, Any

from histforge.errors import InputError, explaining_lack_of_memory

MAX_BYTES = 2**30
MAX_DEPTH = 64
_PRINTABLE = re.compile(rb"[!-~]")

Source = str | os.PathLike[str] | IO[bytes] | IO[str] | Mapping[str, Any] | list[Any]


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the cycle collector, which otherwise takes most of the time of building a big tree."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def name_of(source: Source) -> str:
    """Return what messages call a source."""
    if isinstance(source, str | os.PathLike):
        return "<stdin>" if source == "-" else os.fspath(source)
    return str(getattr(source, "name", ""))


def read_bytes(source: Source) -> bytes:
    """Return the content of a path, of a stream or of stdin ("-"), unpacked if gzipped."""
    file = name_of(source)
    try:
        if isinstance(source, Mapping | list):
            return json.dumps(source, default=_plain).encode()
        if source == "-":
            source = sys.stdin.buffer
        if isinstance(source, str | os.PathLike):
            check_size(os.stat(source).st_size, file)
            with open(source, "rb") as stream:
                content = _read_within_limit(stream, file)
        else:
            content = _read_within_limit(source, file)
        if content.startswith(b"\x1f\x8b"):
            content = _read_within_limit(gzip.GzipFile(fileobj=io.BytesIO(content)), file)
    except RecursionError:
        raise _too_deep(file) from None
    except InputError:
        raise
    except (OSError, EOFError, zlib.error, TypeError, ValueError, AttributeError) as error:
        cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
        raise InputError.of(cause, "Give a readable, complete file", file=file) from None
    return content


def first_character(content: bytes) -> bytes:
    """Return the first printable ASCII character, which tells JSON from XML and from tables."""
    found = _PRINTABLE.search(content)
    return found[0] if found else b""


def decoded(content: bytes, file: str, remedy: str) -> str:
    """Return UTF-8 text, without a byte order mark."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError.of(f"byte {error.start} is not UTF-8 text", remedy, file=file) from None


def parse_json(content: bytes, file: str) -> Any:
    """Return the value of a JSON text."""
    try:
        with collector_paused(), explaining_lack_of_memory(file):
            return json.loads(content, object_pairs_hook=partial(_object, file=file))
    except InputError:
        raise
    except RecursionError:
        raise _too_deep(file) from None
    except UnicodeDecodeError as error:
        cause = f"byte {error.start} is not UTF-8 text"
        raise InputError.of(cause, "Save the file as UTF-8 JSON", file=file) from None
    except ValueError as error:
        cause = f"not valid JSON: {error}" if content.strip() else "the input is empty"
        raise InputError.of(cause, "Give a complete JSON document", file=file) from None


def read_json(source: Source) -> tuple[Any, str]:
    """Return a private copy of a JSON document, and its name for messages."""
    file = name_of(source)
    return parse_json(read_bytes(source), file), file


def check_depth(value: Any, file: str) -> None:
    """Refuse a value that is nested past the limit."""
    level = [value]
    for _ in range(MAX_DEPTH):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    if level:
        raise _too_deep(file)


def _object(pairs: list[tuple[str, Any]], file: str) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        key = Counter(key for key, _ in pairs).most_common(1)[0][0]
        owner = f"the object named {value['name']!r}" if "name" in value else "one object"
        raise InputError.of(f"the key {key!r} appears twice in {owner}", "Remove one", file=file)
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _read_within_limit(stream: IO[Any] | gzip.GzipFile, file: str) -> bytes:
    blocks, size = [], 0
    with explaining_lack_of_memory(file):
        while block := stream.read(2**24):
            blocks.append(block.encode() if isinstance(block, str) else block)
            size += len(block)
            check_size(size, file)
        return b"".join(blocks)


def check_size(size: int, file: str) -> None:
    """Refuse a file that is larger than the limit."""
    if size > MAX_BYTES:
        cause = f"larger than the limit of {MAX_BYTES // 2**20} MiB"
        raise InputError.of(cause, "Check that this is the right file, or split it", file=file)


def _too_deep(file: str) -> InputError:
    cause = f"nested deeper than the limit of {MAX_DEPTH} levels"
    return InputError.of(cause, "Check that this is the right file", file=file)
