"""Likelihood archives from HEPData, fetched once and kept in a cache."""

from __future__ import annotations

import hashlib
import os
import re
import tempfile
from pathlib import Path

from histforge.errors import InputError
from histforge.formats import schema
from histforge.formats.text import check_size, first_character, parse_json, read_bytes
from histforge.workspace.packed import is_packed, read_files, write_files
from histforge.workspace.patch_files import kind_of

# A landing page of HEPData sends its file only if the file's own type is accepted, and that may
# be tar, zip, JSON or plain text.
ACCEPT = "*/*"
_DOI = re.compile(r"(?:doi:\s*|(?:https?://)?(?:dx\.|www\.)?doi\.org/)?(10\.\d{4,9}/\S+)", re.I)
_URL = re.compile(r"https?://\S+", re.I)
_SECONDS_OF_SILENCE = 60
_RETRIES = 4
_BACKOFF_SECONDS = 0.5


def is_doi(text: str) -> bool:
    """Return whether a text is a DOI, bare or as an address."""
    return bool(_DOI.fullmatch(text.strip()))


def is_remote(source: object) -> bool:
    """Return whether something is a DOI or a web address, and not a local path."""
    if not isinstance(source, str) or os.path.exists(source):
        return False
    return is_doi(source) or bool(_URL.fullmatch(source.strip()))


def address_of(doi_or_url: str) -> str:
    """Return the web address of a DOI, at $HISTFORGE_DOI_RESOLVER if that is set."""
    text = doi_or_url.strip()
    if doi := _DOI.fullmatch(text):
        resolver = os.environ.get("HISTFORGE_DOI_RESOLVER") or "https://doi.org"
        return f"{resolver.rstrip('/')}/{doi[1]}"
    if not _URL.fullmatch(text):
        remedy = "Give one such as 10.17182/hepdata.90607.v3/r3"
        raise InputError.of(f"{doi_or_url!r} is neither a DOI nor an http(s) address", remedy)
    return text


def fetch(
    doi_or_url: str, *, cache: str | os.PathLike[str] | None = None, refresh: bool = False
) -> Path:
    """Return the cached archive as it was published. The arguments are those of `download`."""
    import pooch

    url = address_of(doi_or_url)
    root = Path(cache or os.environ.get("HISTFORGE_CACHE") or pooch.os_cache("histforge"))
    label = re.sub(r"[^\w.]+", "-", url, flags=re.A)[-40:]
    archive = root / f"{hashlib.sha256(url.encode()).hexdigest()[:16]}-{label}.archive"
    if archive.exists() and not refresh:
        return archive
    root.mkdir(parents=True, exist_ok=True)
    # Only a whole, readable archive enters the cache, and jobs that share it see no half.
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        fresh = Path(scratch, "download")
        _retrieve(url, fresh)
        _check_download(fresh, url)
        fresh.replace(archive)
    return archive


def download(
    doi_or_url: str,
    folder: str | os.PathLike[str] | None = None,
    *,
    cache: str | os.PathLike[str] | None = None,
    refresh: bool = False,
    overwrite: bool = False,
) -> Path:
    """Download a likelihood archive unless it is cached, unpack it and return the folder.

    Args:
        doi_or_url: The DOI of a HEPData resource, such as 10.17182/hepdata.90607.v3/r3.
        folder: Where to unpack; by default in the cache.
        cache: By default $HISTFORGE_CACHE, or else the user's cache folder.
        refresh: Whether to download again what is cached.
        overwrite: Whether files in `folder` with other content may be replaced.
    """
    archive = fetch(doi_or_url, cache=cache, refresh=refresh)
    if folder is not None:
        write_files(read_files(archive), Path(folder), overwrite=overwrite)
        return Path(folder)
    with archive.open("rb") as stream:
        version = hashlib.file_digest(stream, "sha256").hexdigest()[:8]
    unpacked = archive.with_suffix(f".{version}")
    if not unpacked.exists():
        with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
            write_files(read_files(archive), Path(scratch, "files"))
            try:
                Path(scratch, "files").rename(unpacked)
            except OSError:
                if not unpacked.exists():  # Otherwise another job was quicker.
                    raise
    return unpacked


def _retrieve(url: str, path: Path) -> None:
    import requests
    from urllib3.util import Retry

    retries = Retry(
        total=_RETRIES,
        connect=1,
        status_forcelist=(429, *range(500, 600)),
        backoff_factor=_BACKOFF_SECONDS,
        retry_after_max=_SECONDS_OF_SILENCE,
        raise_on_status=False,
    )
    try:
        with requests.Session() as session, path.open("wb") as stream:
            for scheme in ("http://", "https://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retries))
            with session.get(
                url, headers={"Accept": ACCEPT}, timeout=_SECONDS_OF_SILENCE, stream=True
            ) as response:
                response.raise_for_status()
                for chunk in response.iter_content(2**16):
                    check_size(stream.tell() + len(chunk), url)
                    stream.write(chunk)
    except requests.RequestException as error:
        remedy = "Check the address and the connection, or give a local copy of the archive"
        raise InputError.of(f"cannot be downloaded: {error}", remedy, file=url) from None


def _check_download(path: Path, url: str) -> None:
    try:
        usable = read_files(path) if is_packed(path) else _is_likelihood(read_bytes(path))
    except InputError as error:
        (problem, *_) = error.problems
        raise InputError.of(problem.cause, problem.remedy, file=url) from None
    if not usable:
        raise InputError.of(
            "answers with a web page, metadata or another file, not with a likelihood",
            "Give the DOI of the resource itself, which ends in /r and a number",
            file=url,
        )


def _is_likelihood(content: bytes) -> bool:
    """Return whether a bare file is a model or its signals. Metadata and errors are JSON too."""
    if first_character(content) != b"{":
        return False
    document = parse_json(content, "")
    return kind_of(document) != "other" or schema.is_valid(document, "simplified")
