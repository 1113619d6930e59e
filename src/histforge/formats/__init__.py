"""File formats to and from the neutral Spec. Each one is imported when a file needs it."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

from histforge.errors import InputError
from histforge.formats.base import Reading
from histforge.formats.pyhf import PyhfReading
from histforge.formats.text import Source, first_character, name_of, parse_json, read_bytes

_DATACARD_LINE = re.compile(rb"(?i)(?:^|[\r\n])[^!-~\r\n]*+(imax|rate|process)[ \t]")


def read_source(
    source: Source, *, basedir: str | os.PathLike[str] | None = None, mass: float | None = None
) -> Reading:
    """Read and check a file of any format."""
    if isinstance(source, Mapping) and "kind" in source:  # Its arrays may be too large to copy.
        from histforge.simplified_spec import check_bins

        check_bins(source.get("observations"), pointer="/observations")
    content, file = read_bytes(source), name_of(source)
    if content.startswith(b"PK\x03\x04") or content[257:262] == b"ustar":
        remedy = "Give it to scan, or take a workspace from open_archive(file)"
        raise InputError.of("this is an archive, not a workspace", remedy, file=file)
    opening = first_character(content)
    if opening == b"<":
        from histforge.formats.xml import read_xml

        return read_xml(content, file, basedir)
    if opening not in (b"{", b"[") and _DATACARD_LINE.search(content):
        from histforge.formats.datacard import read_datacard

        return read_datacard(content, file, basedir, mass)
    return read_document(parse_json(content, file), file)


def read_document(document: Any, file: str, parent: Reading | None = None) -> Reading:
    """Check a parsed JSON document as the format that its content shows."""
    keys = document.keys() if isinstance(document, dict) else set()
    if isinstance(document, list) or keys & {"patches", "patch"}:
        raise InputError.of(
            "this is a patch or a patchset, not a workspace",
            "Load the background workspace and apply this file to it",
            file=file,
        )
    if keys & {"kind", "background"}:
        from histforge.formats.simplified import SimplifiedReading

        return SimplifiedReading(document, file)
    if "channels" not in keys and keys & {"distributions", "metadata"}:
        from histforge.formats.hs3 import Hs3Reading

        return Hs3Reading(document, file, parent if isinstance(parent, Hs3Reading) else None)
    return PyhfReading(document, file, parent if isinstance(parent, PyhfReading) else None)
