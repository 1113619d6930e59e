"""A workspace in another format."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import TypeVar

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats import read_document
from histforge.formats.approximate import APPROXIMATIONS, approximated, check_names
from histforge.formats.modifiers import InexactError
from histforge.formats.names import as_names
from histforge.formats.pyhf.writer import write_pyhf
from histforge.formats.text import Source, collector_paused
from histforge.formats.xml import Layout, write_xml
from histforge.spec import Spec
from histforge.workspace.workspace import Workspace, load

FORMATS = ("pyhf", "hs3", "xml")

Specs = dict[str, Spec]
Written = TypeVar("Written")


def convert(
    workspace: Workspace | Source,
    to: str,
    *,
    approximate: Collection[str] = (),
    measurement: str | None = None,
    poi: str | None = None,
    folder: str | os.PathLike[str] | None = None,
) -> Workspace:
    """Return the same model in another format, or refuse with what that format cannot express.

    Args:
        to: "pyhf", "hs3" or "xml".
        approximate: The changes to accept: "mc-statistics", "interpolation", "constraints",
            "floors", "bounds".
        measurement: The only measurement to keep. Otherwise the default one comes first, and
            pyhf JSON and XML leave out, with a warning, those that have other channels or data.
        poi: A parameter of interest in place of the file's.
        folder: For XML, where to write FitConfig.xml with its config/ and data/.
    """
    if to not in FORMATS:
        raise InputError.of(f"cannot convert to {to!r}", suggest(to, FORMATS))
    if (to == "xml") != (folder is not None):
        cause = "XML is several files" if to == "xml" else f"{to} is one file, with no folder"
        raise InputError.of(cause, "Give --output-dir or folder= for XML, and only for XML")
    names = as_names(approximate)
    check_names(names)
    workspace = load(workspace)
    if workspace.format == to != "xml" and not names and measurement is None and poi is None:
        return workspace
    specs = _approximated(_specs(workspace, to, measurement, poi), to, names)
    if folder is None:
        return _as_json(specs, to, workspace)
    layout = Layout(Path(folder))
    if layout.root_file.exists() and not layout.top_file.exists():
        cause = "exists and would be overwritten, though it is not from an earlier conversion"
        raise InputError.of(cause, "Choose another folder", file=str(layout.root_file))
    write_xml(specs, layout)
    return load(layout.top_file, basedir=folder)


def nearest_pyhf(workspace: Workspace, measurement: str | None = None) -> Workspace:
    """Return pyhf JSON, with a warning for each approximation that it needs."""
    specs = _specs(workspace, "pyhf", measurement, None)
    return _as_needed(specs, "pyhf", lambda near: _as_json(near, "pyhf", workspace))


def write_nearest_xml(
    workspace: Workspace, layout: Layout, measurement: str | None = None, poi: str | None = None
) -> None:
    """Write XML, with a warning for each approximation that it needs."""
    specs = _specs(workspace, "xml", measurement, poi)
    _as_needed(specs, "xml", lambda near: write_xml(near, layout))


def _as_needed(specs: Specs, to: str, write: Callable[[Specs], Written]) -> Written:
    """Call a writer with more approximations until it no longer asks for any."""
    names: set[str] = set()
    while True:
        try:
            written = write(_approximated(specs, to, names))
        except InexactError as error:
            if names.issuperset(error.approximations):
                raise
            names.update(error.approximations)
        else:
            for name in sorted(names):
                text = f"approximation {name!r}: {APPROXIMATIONS[name].effect}."
                warnings.warn(text, HistforgeWarning, stacklevel=3)
            return written


def _specs(workspace: Workspace, to: str, measurement: str | None, poi: str | None) -> Specs:
    """Return the measurements to write, the default one first."""
    first = workspace.spec(measurement, poi)
    if type(first) is not Spec:
        cause = "a simplified likelihood has no form in another format"
        raise InputError.of(cause, "Use the file as it is", file=workspace.reading.file)
    if measurement is not None or len(workspace.measurements) < 2:
        return {measurement or next(iter(workspace.measurements), "measurement"): first}
    specs = {name: workspace.spec(name, poi) for name in workspace.measurements}
    specs = dict(sorted(specs.items(), key=lambda item: item[1] != first))
    others = [name for name, spec in specs.items() if spec.channels != first.channels]
    if to == "hs3" or not others:
        return specs
    text = (
        f"{', '.join(map(repr, others))}: left out for having other channels or data than "
        f"{next(iter(specs))!r}. Convert each by itself with --measurement or measurement=."
    )
    warnings.warn(text, HistforgeWarning, stacklevel=3)
    return {name: spec for name, spec in specs.items() if name not in others}


def _approximated(specs: Specs, to: str, names: Collection[str]) -> Specs:
    return {name: approximated(spec, to, names) for name, spec in specs.items()}


def _as_json(specs: Specs, to: str, source: Workspace) -> Workspace:
    with collector_paused():
        if to == "hs3":
            from histforge.formats.hs3 import write_hs3

            document = write_hs3(specs)
        else:
            document = write_pyhf(specs)
        return Workspace(read_document(document, f"{source.reading.file or 'workspace'} as {to}"))
