"""The files in a tar, a zip or a folder, read within limits and unpacked safely."""

from __future__ import annotations

import io
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from histforge.errors import InputError, explaining_lack_of_memory
from histforge.formats.text import MAX_BYTES, read_bytes

MAX_FILES = 100_000
MAX_UNPACKED_BYTES = 4 * 2**30
_DAMAGE = (
    OSError,
    EOFError,
    RuntimeError,  # An encrypted zip, or links in a circle.
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)

_Entry = tuple[str, int, Callable[[], IO[Any] | None]]


def is_packed(path: str | os.PathLike[str]) -> bool:
    """Return whether a path is a tar or a zip file."""
    try:
        return os.path.isfile(path) and (tarfile.is_tarfile(path) or zipfile.is_zipfile(path))
    except _DAMAGE:
        return False


def is_litter(name: str) -> bool:
    """Return whether a relative path is a hidden file or a remnant of macOS."""
    return any(part.startswith(".") or part == "__MACOSX" for part in PurePosixPath(name).parts)


def read_files(
    path: Path, wanted: Callable[[str], bool] = lambda _: True, *, keep_top: bool = False
) -> dict[str, bytes]:
    """Return the content of the wanted files by relative path, in order of name.

    Args:
        keep_top: Whether a single folder around everything stays in the paths.
    """
    files, total = {}, 0
    try:
        for count, (given, size, opener) in enumerate(_entries(path), 1):
            name = _inner_path(given, path)
            use = not is_litter(name) and wanted(name)
            # A compressed stream has to be unpacked even to be skipped.
            counted = size if use or not path.is_dir() else 0
            total += counted
            _check_limits(count, counted, total, path)
            if use:
                files[name] = _content(opener, given, size, path)
    except _DAMAGE as error:
        cause = f"cannot be read: {getattr(error, 'strerror', None) or error}"
        raise InputError.of(cause, "Give a complete tar, zip or folder", file=str(path)) from None
    tops = {name.partition("/")[0] for name in files}
    strip = not keep_top and len(tops) == 1 and all("/" in name for name in files)
    return {name.partition("/")[2] if strip else name: files[name] for name in sorted(files)}


def write_files(files: dict[str, bytes], folder: Path, *, overwrite: bool = False) -> None:
    """Write files below a folder. If one would land outside it or replace another, none is."""
    root = folder.resolve()
    for name, content in files.items():
        target = folder / name
        if not target.resolve().is_relative_to(root):
            cause = f"a link leads this file outside {folder}"
            raise InputError.of(cause, "Choose an empty folder", file=str(target))
        if target.exists() and not overwrite and target.read_bytes() != content:
            remedy = "Choose another place, or pass --overwrite or overwrite=True"
            raise InputError.of("exists with other content", remedy, file=str(target))
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _entries(path: Path) -> Iterator[_Entry]:
    if path.is_dir():
        for file in filter(Path.is_file, path.rglob("*")):
            yield file.relative_to(path).as_posix(), file.stat().st_size, partial(open, file, "rb")
    elif tarfile.is_tarfile(path):
        with tarfile.open(path) as tar:
            yield from _tar_entries(tar, path)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(archive.open, info)
    else:  # Some records hold a bare JSON file, which may be gzipped.
        content = read_bytes(path)
        yield "workspace.json", len(content), partial(io.BytesIO, content)


def _tar_entries(tar: tarfile.TarFile, path: Path) -> Iterator[_Entry]:
    """Yield the files, and then the links as copies of them."""

    @lru_cache(maxsize=1)
    def content_of(member: tarfile.TarInfo) -> bytes:
        return (tar.extractfile(member) or io.BytesIO()).read()

    def entry(name: str, source: tarfile.TarInfo | None) -> _Entry:
        if source is None or not source.isfile():
            return name, 0, lambda: None
        return name, source.size, lambda: io.BytesIO(content_of(source))

    files, links = {}, []
    for count, member in enumerate(tar, 1):
        _check_limits(count, 0, 0, path)
        if member.issym() or member.islnk():
            links.append(member)
        elif not member.isdir():
            files[os.path.normpath(member.name)] = member
            yield entry(member.name, member)
    _check_end(tar)
    targets = [(link.name, files.get(_target_of(link))) for link in links]
    # Every step back in a compressed stream unpacks it again from its start.
    for name, target in sorted(targets, key=lambda pair: pair[1].offset if pair[1] else 0):
        yield entry(name, target)


def _target_of(link: tarfile.TarInfo) -> str:
    start = os.path.dirname(link.name) if link.issym() else ""
    return os.path.normpath(os.path.join(start, link.linkname))


def _check_end(tar: Any) -> None:
    """tarfile takes a cut at a header for the end, and leaves gzip's checksum unread."""
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(2**20)[: tarfile.BLOCKSIZE] != bytes(tarfile.BLOCKSIZE):
        raise EOFError("the archive is cut short or damaged")


def _inner_path(name: str, archive: Path) -> str:
    inner = PurePosixPath(name.replace("\\", "/"))
    if inner.is_absolute() or ".." in inner.parts or PureWindowsPath(name).drive:
        cause = f"the entry {name!r} lies outside the archive's folder"
        raise InputError.of(cause, "Do not use this archive", file=str(archive))
    return inner.as_posix()


def _content(opener: Callable[[], IO[bytes] | None], name: str, size: int, archive: Path) -> bytes:
    stream = opener()
    if stream is None:
        cause = f"the entry {name!r} is neither a file nor a link to a file in the archive"
        raise InputError.of(cause, "Pack the files themselves", file=str(archive))
    with stream, explaining_lack_of_memory(str(archive)):
        return stream.read(size + 1)


def _check_limits(count: int, size: int, total: int, archive: Path) -> None:
    if count > MAX_FILES or size > MAX_BYTES or total > MAX_UNPACKED_BYTES:
        raise InputError.of(
            f"holds more than the limit of {MAX_FILES:,} files, {MAX_BYTES // 2**20} MiB in one "
            f"or {MAX_UNPACKED_BYTES // 2**20} MiB in all",
            "Check that this is the right archive, or give one folder of it",
            file=str(archive),
        )
