"""Validation against our JSON Schemas: jsonschema-rs accepts, jsonschema explains."""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Container, Iterable
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jsonschema_rs

from histforge.errors import InputError, Problem, explaining_lack_of_memory, suggest
from histforge.formats.text import check_depth

if TYPE_CHECKING:
    from jsonschema import ValidationError

MOST_PROBLEMS_SOUGHT = 200
_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the schemas inside the package, and a checkout has them beside src/.
_FOLDER = (
    _PACKAGE / "schemas" if (_PACKAGE / "schemas").is_dir() else _PACKAGE.parents[1] / "schemas"
)


@cache
def load_schema(name: str) -> dict[str, Any]:
    """Return a shipped schema; "workspace#sample" is one definition of a schema."""
    name, _, definition = name.partition("#")
    schema = json.loads((_FOLDER / f"{name}.json").read_bytes())
    if name == "patchset":  # Embedded, so that no validator has a reference to retrieve.
        schema["$defs"]["patch"] = load_schema("patch")
    if definition:
        return {"$ref": f"#/$defs/{definition}", "$defs": schema["$defs"]}
    return schema


def is_valid(value: Any, schema: str) -> bool:
    """Return quickly whether a value fits a schema."""
    try:
        return bool(_fast_validator(schema).is_valid(value))
    except ValueError:  # A value that it cannot take in, such as a very deep one.
        return False


def validate(value: Any, schema: str, file: str) -> None:
    """Raise an InputError with every place in which a value does not fit a schema."""
    if is_valid(value, schema):
        return
    import jsonschema  # Slow to import, and only needed for bad input.

    with explaining_lack_of_memory(file):
        check_depth(value, file)
        errors = jsonschema.Draft202012Validator(load_schema(schema)).iter_errors(value)
        problems = [_explain(error, file) for error in islice(errors, MOST_PROBLEMS_SOUGHT)]
    if problems:
        raise InputError(*dict.fromkeys(problems))


def validate_model(
    document: Any, schema: str, file: str, *, channels: str, stand_in: Any, known: Container[int]
) -> None:
    """Validate a document that is mostly samples, and spend no time on those that are fine.

    Args:
        channels: The key of the list whose entries have "samples".
        stand_in: A small valid sample.
        known: The `id` of each sample that has passed before.
    """

    def sparing(value: Any, is_fine: Callable[[Any], bool]) -> Any:
        if not (isinstance(value, dict) and isinstance(value.get(channels), list)):
            return value
        entries = [
            entry | {"samples": [stand_in if is_fine(each) else each for each in entry["samples"]]}
            if isinstance(entry, dict) and isinstance(entry.get("samples"), list)
            else entry
            for entry in value[channels]
        ]
        return value | {channels: entries}

    unseen = sparing(document, lambda sample: id(sample) in known)
    if not is_valid(unseen, schema):
        validate(sparing(unseen, lambda sample: is_valid(sample, f"{schema}#sample")), schema, file)


def pointer_to(path: Iterable[str | int]) -> str:
    """Return the JSON pointer of a sequence of keys."""
    return "".join("/" + str(key).replace("~", "~0").replace("/", "~1") for key in path)


@cache
def _fast_validator(schema: str) -> Any:
    return jsonschema_rs.Draft202012Validator(load_schema(schema))


def _explain(error: ValidationError, file: str) -> Problem:
    found: Any = error.instance
    rule: Any = error.validator_value
    schema: Any = error.schema
    shown = reprlib.repr(found)
    match error.validator:
        case "required":
            missing = ", ".join(repr(key) for key in rule if key not in found)
            cause, remedy = f"missing key {missing}", "Add it"
        case "additionalProperties":
            extra = [key for key in found if key not in schema["properties"]]
            cause = f"unknown key {', '.join(map(repr, extra[:5]))}"
            remedy = suggest(extra[0], schema["properties"])
        case "type":
            wanted = rule if isinstance(rule, str) else " or ".join(rule)
            cause, remedy = f"{shown} is not of type {wanted}", f"Write a JSON {wanted} here"
        case "enum":
            cause, remedy = f"{shown} is not allowed here", suggest(str(found), map(str, rule))
        case "const":
            cause, remedy = f"{shown} is not allowed here", f"Write {json.dumps(rule)}"
        case "minItems" | "minProperties":
            cause, remedy = f"{shown} has too few entries", f"Give at least {rule}"
        case "pattern":
            cause, remedy = f"{shown} has the wrong form", f"Make it match {rule}"
        case _:
            cause, remedy = error.message[-300:], "Correct the value"
    pointer = pointer_to(error.absolute_path) or "/"
    return Problem(file=file, pointer=pointer, cause=cause, remedy=remedy)
