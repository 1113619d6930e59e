"""The files in a tar, a zip or a folder, read within limits and unpacked safely."""

from __future__ import annotations

import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import IO, Any

from histforge.errors import InputError
from histforge.formats.text import MAX_BYTES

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
            for member in tar:
                if not member.isdir():
                    source = _link_target(tar, member)
                    size = source.size if source else 0
                    yield member.name, size, partial(_open_member, tar, source)
            _check_end(tar)
    elif zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            for info in archive.infolist():
                if not info.is_dir():
                    yield info.filename, info.file_size, partial(archive.open, info)
    else:  # Some records hold a bare JSON file.
        yield "workspace.json", path.stat().st_size, partial(open, path, "rb")


def _link_target(tar: tarfile.TarFile, member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Return the member with the content, since links are read and unpacked as copies."""
    if not (member.issym() or member.islnk()):
        return member
    start = os.path.dirname(member.name) if member.issym() else ""
    name = os.path.normpath(os.path.join(start, member.linkname))
    return next((each for each in tar.getmembers() if os.path.normpath(each.name) == name), None)


def _open_member(tar: tarfile.TarFile, member: tarfile.TarInfo | None) -> IO[bytes] | None:
    return tar.extractfile(member) if member and member.isfile() else None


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
    with stream:
        return stream.read(size + 1)


def _check_limits(count: int, size: int, total: int, archive: Path) -> None:
    if count > MAX_FILES or size > MAX_BYTES or total > MAX_UNPACKED_BYTES:
        raise InputError.of(
            f"holds more than the limit of {MAX_FILES:,} files, {MAX_BYTES // 2**20} MiB in one "
            f"or {MAX_UNPACKED_BYTES // 2**20} MiB in all",
            "Check that this is the right archive, or give one folder of it",
            file=str(archive),
        )
