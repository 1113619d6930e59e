"""JSON Patches, applied without copying what they leave alone."""

from __future__ import annotations

import copy
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import jsonpatch
import jsonpointer

from histforge.errors import InputError, quantity
from histforge.formats import schema
from histforge.formats.text import Source, check_depth, read_json

# Each copy can double a document, so a few dozen could fill any memory.
# A patch may copy this much JSON text, and twice the original document on top.
MAX_COPIED_BYTES = 2**20


@dataclass(frozen=True, kw_only=True, repr=False)
class Patch:
    """A list of RFC 6902 operations, with its place in a grid if it has one.

    Attributes:
        digests: By algorithm, the digests of the only workspace that the patch is meant for.
        file: What messages call the patch's file, with `pointer` to its operations there.
    """

    operations: list[dict[str, Any]]
    name: str = ""
    values: tuple[float | str, ...] = ()
    digests: Mapping[str, str] = field(default_factory=dict)
    file: str = ""
    pointer: str = ""

    def __repr__(self) -> str:
        return (
            f"<Patch {self.name or self.file!r} with {quantity(len(self.operations), 'operation')}>"
        )


def load_patch(source: Source | Patch) -> Patch:
    """Read a JSON Patch from a path, a stream or a list of operations."""
    if isinstance(source, Patch):
        return source
    return patch_from_document(*read_json(source))


def patch_from_document(document: Any, file: str) -> Patch:
    """Check a parsed patch: a list of operations, or one extracted with its metadata."""
    metadata: Any = {}
    pointer = ""
    if isinstance(document, dict) and "patches" in document:
        remedy = "Choose a point: --patchset FILE --name POINT, or load_patchset(file)[point]"
        raise InputError.of("this is a patchset, not a single patch", remedy, file=file)
    if isinstance(document, dict) and "patch" in document:
        schema.validate(document, "patchset#extracted", file)
        metadata, document, pointer = document.get("metadata", {}), document["patch"], "/patch"
    else:
        schema.validate(document, "patch", file)
    return Patch(
        operations=document,
        name=metadata.get("name", ""),
        values=tuple(metadata.get("values", ())),
        digests=metadata.get("digests", {}),
        file=file,
        pointer=pointer,
    )


def apply_patch(document: Any, patch: Patch) -> Any:
    """Return the patched document, which shares every untouched container with the original."""
    owned: dict[int, Any] = {}
    copier = _Copier(document, patch.file)
    for index, operation in enumerate(patch.operations):
        try:
            if operation["op"] == "move":
                # Removing shifts later entries, so the target is only known afterwards.
                steps = _as_remove_and_add(document, operation)
            elif operation["op"] == "copy":
                value = copier.copy(_value_at(document, operation["from"]))
                steps = [{"op": "add", "path": operation["path"], "value": value}]
            else:
                steps = [operation]
            for step in steps:
                document = _apply_step(_own_path(document, step["path"], owned), step)
        except (
            jsonpatch.JsonPatchException,
            jsonpointer.JsonPointerException,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise _failure(document, patch, index, error) from None
    return document


def _apply_step(document: Any, step: dict[str, Any]) -> Any:
    if step["op"] not in ("add", "replace") or not step["path"]:
        return jsonpatch.apply_patch(document, [step], in_place=True)
    # jsonpatch would spend most of a scan copying the values, which nothing here ever changes.
    jsonpatch.apply_patch(document, [{**step, "value": None}], in_place=True)
    parent, key = jsonpointer.JsonPointer(step["path"]).to_last(document)
    parent[-1 if key == "-" and isinstance(parent, list) else key] = step["value"]
    return document


def _value_at(document: Any, path: str) -> Any:
    value = jsonpointer.resolve_pointer(document, path)
    if isinstance(value, jsonpointer.EndOfList):
        raise ValueError(f"{path} is past the end of its list")
    return value


def _as_remove_and_add(document: Any, move: dict[str, Any]) -> list[dict[str, Any]]:
    if move["path"].startswith(move["from"] + "/"):
        raise ValueError("a value cannot move into itself")
    add = {"op": "add", "path": move["path"], "value": _value_at(document, move["from"])}
    return [{"op": "remove", "path": move["from"]}, add]


class _Copier:
    """Makes the copies of one patch, up to the limit."""

    def __init__(self, original: Any, file: str) -> None:
        self.original, self.file, self.copied = original, file, 0

    @cached_property
    def limit(self) -> int:
        return MAX_COPIED_BYTES + 2 * len(json.dumps(self.original))

    def copy(self, value: Any) -> Any:
        check_depth(value, self.file)
        text = json.dumps(value)
        self.copied += len(text)
        if self.copied > MAX_COPIED_BYTES and self.copied > self.limit:
            raise ValueError(f"the patch copies more than the limit of {self.limit:,} bytes")
        return json.loads(text)


def _own_path(document: Any, path: str, owned: dict[int, Any]) -> Any:
    """Return the document with private copies of the containers that lead to a path."""

    def own(container: Any) -> Any:
        if id(container) not in owned:
            container = copy.copy(container)
            owned[id(container)] = container
        return container

    pointer = jsonpointer.JsonPointer(path)
    document = parent = own(document)
    for part in pointer.parts[:-1]:
        key = pointer.get_part(parent, part)
        parent[key] = own(parent[key])
        parent = parent[key]
    return document


def _failure(document: Any, patch: Patch, index: int, error: Exception) -> InputError:
    operation = patch.operations[index]
    cause = str(error)[:200]
    if isinstance(error, jsonpatch.JsonPatchTestFailed):
        cause = f"the value there is not {reprlib.repr(operation['value'])}"
    if not isinstance(error, ValueError):
        source = operation["from"] if operation["op"] in ("copy", "move") else ""
        cause = _first_miss(document, source) or _first_miss(document, operation["path"]) or cause
    return InputError.of(
        f"cannot {operation['op']} at {operation['path']!r}: {cause}",
        "Check that the patch was made for this workspace",
        file=patch.file,
        pointer=f"{patch.pointer}/{index}",
    )


def _first_miss(value: Any, path: str) -> str:
    """Describe the first step of a path that leads nowhere."""
    here = ""
    for part in path.split("/")[1:] if path.startswith("/") else ():
        if isinstance(value, dict) and part in value:
            value = value[part]
        elif isinstance(value, list) and part in map(str, range(len(value))):
            value = value[int(part)]
        elif isinstance(value, list):
            return f"{here} is a list of {len(value)} entries, with no position {part!r}"
        else:
            return f"{here or '/'} has no key {part!r}"
        here += f"/{part}"
    return ""
