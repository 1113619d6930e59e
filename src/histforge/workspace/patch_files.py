"""Loose patch files, which are parsed only when their turn comes."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any, Literal

from histforge.formats.text import first_character, parse_json, read_bytes
from histforge.workspace.patch import Patch, patch_from_document
from histforge.workspace.point_names import values_in

Kind = Literal["patch", "patchset", "workspace", "other"]

_JSON_SUFFIX = re.compile(r"(\.(json|jsonpatch|patch|hs3))+(\.gz)?$", re.I)


@dataclass(frozen=True, kw_only=True, repr=False)
class PatchFile:
    """A patch on disk, or its `content` if that has been read."""

    file: str
    content: bytes | None = None

    @property
    def name(self) -> str:
        """The file's name without `patch.` and `.json`."""
        return stem_of(self.file).removeprefix("patch.")

    @property
    def values(self) -> tuple[float | str, ...]:
        """The numbers in the name."""
        return values_in(self.name)

    def read(self) -> bytes:
        """Return the text of the patch."""
        return read_bytes(self.file) if self.content is None else self.content

    def parse(self) -> Patch:
        """Return the checked patch."""
        patch = patch_from_document(parse_json(self.read(), self.file), self.file)
        return replace(patch, name=self.name, values=patch.values or self.values)

    def __repr__(self) -> str:
        return f"<PatchFile {self.file!r}>"


def is_json_name(file: str) -> bool:
    """Return whether a file is named like a workspace, a patch or a patchset."""
    return bool(_JSON_SUFFIX.search(file))


def stem_of(file: str) -> str:
    """Return a file's name without its folder and its JSON suffixes."""
    return _JSON_SUFFIX.sub("", PurePath(file).name)


def unzipped(content: bytes, file: str) -> bytes:
    """Return a file's content, unpacked if it is gzipped."""
    stream: Any = io.BytesIO(content)
    stream.name = file
    return read_bytes(stream)


def identify(content: bytes, file: str) -> tuple[Kind, Any]:
    """Return what a JSON text is, and its value. A list is a patch, and is not parsed."""
    if first_character(content) == b"[":
        return "patch", None
    document = parse_json(content, file)
    return kind_of(document), document


def kind_of(document: Any) -> Kind:
    """Return what a parsed document is."""
    if isinstance(document, dict):
        if isinstance(document.get("patches"), list):
            return "patchset"
        if isinstance(document.get("patch"), list):
            return "patch"
        if any(isinstance(document.get(key), list) for key in ("channels", "distributions")):
            return "workspace"
    return "patch" if isinstance(document, list) else "other"
