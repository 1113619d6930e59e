"""New workspaces from old ones, with the rules of pyhf's operations.

A workspace of another format is first converted to pyhf JSON, which must be exact.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from operator import itemgetter
from typing import Any

from histforge.errors import HistforgeWarning, InputError, Problem, suggest
from histforge.formats import read_document
from histforge.formats.names import as_names
from histforge.formats.text import Source, collector_paused
from histforge.workspace.settings import modifier_names, with_settings_of
from histforge.workspace.workspace import Workspace, load

JOINS = ("none", "outer", "left outer", "right outer")

Json = dict[str, Any]
Names = Collection[str]


def prune(
    workspace: Workspace | Source,
    *,
    channels: Names = (),
    samples: Names = (),
    modifiers: Names = (),
    modifier_types: Names = (),
    measurements: Names = (),
) -> Workspace:
    """Return a workspace without the named parts, and without their observations or settings."""
    workspace = _as_pyhf(workspace)
    given = {
        "channel": channels,
        "sample": samples,
        "modifier": modifiers,
        "modifier type": modifier_types,
        "measurement": measurements,
    }
    names = {noun: as_names(value) for noun, value in given.items()}
    _check_names(workspace, names)

    def kept(noun: str, entries: list[Json]) -> list[Json]:
        types = names["modifier type"]
        return [e for e in entries if e["name"] not in names[noun] and e.get("type") not in types]

    document = _edited(workspace, kept)
    empty = [
        f"channel {c['name']!r} has no sample" for c in document["channels"] if not c["samples"]
    ]
    empty += [
        f"there is no {key[:-1]}" for key in ("channels", "measurements") if not document[key]
    ]
    if empty:
        remedy, file = "Prune less, or an empty channel too", workspace.reading.file
        raise InputError.of(f"after pruning, {' and '.join(empty)}", remedy, file=file)
    return _checked(document, workspace, "pruned")


def rename(
    workspace: Workspace | Source,
    *,
    channels: Mapping[str, str] | None = None,
    samples: Mapping[str, str] | None = None,
    modifiers: Mapping[str, str] | None = None,
    measurements: Mapping[str, str] | None = None,
) -> Workspace:
    """Return a workspace with new names, given by old name.

    Observations follow their channels, and settings and the POI their modifiers. Modifiers that
    get the same name share their parameter.
    """
    workspace = _as_pyhf(workspace)
    names = {
        "channel": channels or {},
        "sample": samples or {},
        "modifier": modifiers or {},
        "measurement": measurements or {},
    }
    _check_names(workspace, names)

    def renamed(noun: str, entries: list[Json]) -> list[Json]:
        return [e | {"name": names[noun].get(e["name"], e["name"])} for e in entries]

    document = _edited(workspace, renamed)
    for config in map(itemgetter("config"), document["measurements"]):
        config["poi"] = names["modifier"].get(config["poi"], config["poi"])
        settings = config["parameters"]
        config["parameters"] = [s for index, s in enumerate(settings) if s not in settings[:index]]
    return _checked(document, workspace, "renamed")


def sort(workspace: Workspace | Source) -> Workspace:
    """Return a workspace with every named list in order of name."""
    workspace = _as_pyhf(workspace)

    def ordered(_: str, entries: list[Json]) -> list[Json]:
        return sorted(entries, key=lambda entry: (entry["name"], entry.get("type", "")))

    return _checked(_edited(workspace, ordered), workspace, "sorted")


def combine(
    left: Workspace | Source,
    right: Workspace | Source,
    join: str = "none",
    *,
    merge_channels: bool = False,
) -> Workspace:
    """Return the union of two workspaces. Modifiers of one name share their parameter.

    Each measurement also gets the settings of the other workspace, which pyhf leaves out.

    Args:
        join: What to do with a channel, observation or measurement that both have. "none"
            refuses it. "outer" accepts it if it is the same, and unites a measurement's
            settings. "left outer" and "right outer" take it from that side, with a warning.
        merge_channels: Whether channels of one name unite their samples.
    """
    if join not in JOINS:
        raise InputError.of(f"no join {join!r}", suggest(join, JOINS))
    if merge_channels and join == "none":
        raise InputError.of("channels cannot be merged with the join 'none'", "Choose an outer one")
    left, right = _as_pyhf(left), _as_pyhf(right)
    file = " and ".join(side.reading.file or "workspace" for side in (left, right))
    first, second = (right, left) if join == "right outer" else (left, right)
    joiner = _Joiner(join, merge_channels, file)
    document = dict(first.reading.document)
    for key in ("channels", "observations", "measurements"):
        document[key] = joiner.join(key[:-1], document[key], second.reading.document[key])
    if not joiner.problems:
        joiner.complete_settings(document, first.reading.document, second.reading.document)
    if joiner.problems:
        raise InputError(*joiner.problems)
    if joiner.dropped:
        side = "right" if join == "right outer" else "left"
        text = f"{file} differ in {', '.join(joiner.dropped)}. Those of the {side} one were kept."
        warnings.warn(text, HistforgeWarning, stacklevel=2)
    return Workspace(read_document(document, file, first.reading))


class _Joiner:
    """Joins named lists, and records the clashes that it refuses and those that it settles."""

    def __init__(self, join: str, merge_channels: bool, file: str) -> None:
        self._join, self._merge_channels, self._file = join, merge_channels, file
        self.problems: list[Problem] = []
        self.dropped: list[str] = []

    def join(self, noun: str, first: list[Json], second: list[Json]) -> list[Json]:
        joined = {entry["name"]: entry for entry in first}
        for entry in second:
            name = entry["name"]
            joined[name] = self._settle(noun, joined[name], entry) if name in joined else entry
        return list(joined.values())

    def complete_settings(self, joined: Json, first: Json, second: Json) -> None:
        """Give each measurement of a joined document the settings of the side that it lacks."""
        used, from_first = modifier_names(joined), {m["name"] for m in first["measurements"]}
        clashes: dict[str, None] = {}
        for index, measurement in enumerate(joined["measurements"]):
            sides = (first, second) if measurement["name"] in from_first else (second, first)
            joined["measurements"][index], names = with_settings_of(measurement, *sides, used)
            clashes |= dict.fromkeys(names)
        for name in clashes:
            if self._join in ("none", "outer"):
                remedy = "Make them agree, rename one modifier, or choose a left or right join"
                self._refuse(f"they differ in the setting for {name!r}", remedy)
            else:
                self.dropped.append(f"the setting for {name!r}")

    def _settle(self, noun: str, kept: Json, other: Json) -> Json:
        label = f"the {noun} {kept['name']!r}"
        if self._join == "none":
            self._refuse(f"both have {label}", "Rename one, or choose the join 'outer'")
        elif kept == other:
            pass
        elif noun == "channel" and self._merge_channels:
            return kept | {"samples": self.join("sample", kept["samples"], other["samples"])}
        elif self._join != "outer" or noun == "sample":
            self.dropped.append(label)
        elif noun != "measurement":
            self._refuse(f"they differ in {label}", "Rename one, or choose a left or right join")
        elif kept["config"]["poi"] != other["config"]["poi"]:
            self._refuse(f"they differ in the POI of {label}", "Rename one of the two POIs")
        else:
            settings = (entry["config"]["parameters"] for entry in (kept, other))
            united = self.join("setting for", *settings)
            return kept | {"config": kept["config"] | {"parameters": united}}
        return kept

    def _refuse(self, cause: str, remedy: str) -> None:
        self.problems.append(Problem(file=self._file, cause=cause, remedy=remedy))


def _as_pyhf(source: Workspace | Source) -> Workspace:
    workspace = load(source)
    if workspace.format == "pyhf":
        return workspace
    from histforge.workspace.convert import convert  # It brings numpy, which pyhf JSON never needs.

    try:
        return convert(workspace, "pyhf")
    except InputError as error:
        reason = Problem(
            file=workspace.reading.file,
            cause="operations work on pyhf JSON, and this model has no exact form in it",
            remedy="Convert it first, with the approximations that are named below",
        )
        raise InputError(reason, *error.problems) from None


def _edited(workspace: Workspace, edit: Callable[[str, list[Json]], list[Json]]) -> Json:
    """Return the document with every named list passed through `edit`, after what it names."""
    document = workspace.reading.document

    def channel(entry: Json) -> Json:
        samples = edit("sample", entry["samples"])
        return entry | {
            "samples": [s | {"modifiers": edit("modifier", s["modifiers"])} for s in samples]
        }

    def measurement(entry: Json) -> Json:
        config = entry["config"]
        return entry | {"config": config | {"parameters": edit("modifier", config["parameters"])}}

    return document | {
        "channels": list(map(channel, edit("channel", document["channels"]))),
        "observations": edit("channel", document["observations"]),
        "measurements": list(map(measurement, edit("measurement", document["measurements"]))),
    }


def _check_names(workspace: Workspace, names: Mapping[str, Names]) -> None:
    channels = workspace.reading.document["channels"]
    samples = [sample for channel in channels for sample in channel["samples"]]
    modifiers = [modifier for sample in samples for modifier in sample["modifiers"]]
    known = {
        "channel": {channel["name"] for channel in channels},
        "sample": {sample["name"] for sample in samples},
        "modifier": {modifier["name"] for modifier in modifiers},
        "modifier type": {modifier["type"] for modifier in modifiers},
        "measurement": set(workspace.measurements),
    }
    problems = [
        Problem(
            file=workspace.reading.file,
            cause=f"no {noun} {name!r}",
            remedy=suggest(name, sorted(known[noun])),
        )
        for noun, given in names.items()
        for name in given
        if name not in known[noun]
    ]
    if problems:
        raise InputError(*problems)


def _checked(document: Json, parent: Workspace, change: str) -> Workspace:
    file = f"{parent.reading.file or 'workspace'}, {change}"
    with collector_paused():
        return Workspace(read_document(document, file, parent.reading))
