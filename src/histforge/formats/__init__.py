"""File formats to and from the neutral Spec."""

from __future__ import annotations

from typing import Any

from histforge.errors import InputError
from histforge.formats.base import Reading
from histforge.formats.pyhf import PyhfReading


def read_document(document: Any, file: str, parent: Reading | None = None) -> Reading:
    """Check a parsed JSON document as the format that its content shows."""
    if isinstance(document, list) or (isinstance(document, dict) and "patches" in document):
        raise InputError.of(
            "this is a patch or a patchset, not a workspace",
            "Load the background workspace and apply this file to it",
            file=file,
        )
    return PyhfReading(document, file, parent if isinstance(parent, PyhfReading) else None)
