"""HEPData archives: their workspaces, each paired with its signals by content."""

from __future__ import annotations

import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats import read_document
from histforge.formats.names import as_names
from histforge.formats.text import collector_paused, parse_json
from histforge.result import Result, Table
from histforge.workspace.download import fetch, is_remote
from histforge.workspace.packed import is_packed, read_files
from histforge.workspace.patch_files import PatchFile, identify, is_json_name, stem_of, unzipped
from histforge.workspace.patchset import PatchSet
from histforge.workspace.workspace import Workspace, digest_of

BEST = "best"


@dataclass(frozen=True, kw_only=True, repr=False)
class Region:
    """One workspace of an archive with one set of signals. Both are read on first use.

    Attributes:
        file: The workspace's path in the archive, as `patchset` is the patchset's.
        points: How many signals there are.
    """

    name: str
    file: str
    patchset: str = ""
    patches: tuple[str, ...] = ()
    points: int = 0
    source: str = ""
    contents: Mapping[str, bytes] = field(default_factory=dict, compare=False)

    @cached_property
    def workspace(self) -> Workspace:
        """The background."""
        with collector_paused():
            return Workspace(read_document(*self._parse(self.file)))

    @cached_property
    def signals(self) -> PatchSet | tuple[PatchFile, ...]:
        """The patchset, or else the loose patches."""
        if self.patchset:
            return PatchSet(*self._parse(self.patchset))
        return tuple(
            PatchFile(file=f"{self.source}/{path}", content=self.contents[path])
            for path in self.patches
        )

    def __repr__(self) -> str:
        return f"<Region {self.name!r} with {self.points} signals>"

    def _parse(self, path: str) -> tuple[Any, str]:
        file = f"{self.source}/{path}"
        return parse_json(self.contents[path], file), file


@dataclass(frozen=True, kw_only=True, repr=False)
class Archive(Result):
    """The regions of an archive, to iterate over or to look up by name."""

    source: str
    regions: tuple[Region, ...]

    @property
    def names(self) -> tuple[str, ...]:
        """The names of the regions."""
        return tuple(region.name for region in self.regions)

    def __getitem__(self, name: str) -> Region:
        found = [region for region in self.regions if region.name == name] or [
            region
            for region in self.regions
            if name in (region.file, region.patchset, stem_of(region.file))
        ]
        if len(found) != 1:
            remedy = suggest(name, self.names)
            raise InputError.of(f"no single region is called {name!r}", remedy, file=self.source)
        return found[0]

    def choose(self, wanted: str | Sequence[str] | None, with_signals: bool = True) -> list[Region]:
        """Return the named regions, all of them for "best", or else the only one.

        Args:
            with_signals: Whether the archive's own signals are needed, or only its workspaces.
        """
        if wanted and (wanted != BEST or BEST in self.names):
            return [self[name] for name in dict.fromkeys(as_names(wanted))]
        regions = [region for region in self if region.points and with_signals]
        regions = regions or list({region.file: region for region in self}.values())
        listed = ", ".join(f"{region.name!r} ({region.points} points)" for region in regions)
        if len({region.file for region in regions}) < len(regions):
            cause = f"holds several sets of signals for one workspace: {listed}"
            remedy = "Name the regions of one signal model, with --region or region="
            raise InputError.of(cause, remedy, file=self.source)
        if not wanted and len(regions) > 1:
            remedy = f"Choose one with --region or region=. A scan also takes {BEST!r}, for all"
            raise InputError.of(f"holds the regions {listed}", remedy, file=self.source)
        return regions

    def __iter__(self) -> Iterator[Region]:
        return iter(self.regions)

    def __len__(self) -> int:
        return len(self.regions)

    def to_dict(self) -> dict[str, Any]:
        regions = [
            {
                "name": r.name,
                "workspace": r.file,
                "patchset": r.patchset or None,
                "points": r.points,
            }
            for r in self.regions
        ]
        return {"source": self.source, "regions": regions}

    def table(self) -> Table:
        rows = [
            (r.name, r.file, r.patchset or "patch files" * bool(r.patches), r.points)
            for r in self.regions
        ]
        return Table(self.source, ("region", "workspace", "signals", "points"), rows)

    def __repr__(self) -> str:
        return f"<Archive {self.source!r}: {', '.join(self.names)}>"


def is_archive(source: object) -> bool:
    """Return whether `open_archive` is the way to read something."""
    if isinstance(source, Archive) or is_remote(source):
        return True
    return isinstance(source, str | os.PathLike) and (os.path.isdir(source) or is_packed(source))


def open_archive(
    source: str | os.PathLike[str] | Archive, *, cache: str | os.PathLike[str] | None = None
) -> Archive:
    """Read a tar, a zip, a folder, or the archive behind a DOI or a web address.

    Nothing is unpacked to disk. A patchset goes with the workspace that has its digest. Loose
    patches, and a patchset whose digest fits none, go with the nearest background-only workspace.

    Args:
        cache: As for `download`.
    """
    if isinstance(source, Archive):
        return source
    name = os.fspath(source).rstrip("/")
    path = fetch(name, cache=cache) if is_remote(source) else Path(source)
    survey = _Survey(name)
    with collector_paused():
        for file, content in read_files(path, is_json_name).items():
            survey.add(file, content)
        if not survey.workspaces:
            remedy = "Give an archive or a folder with pyhf JSON or HS3 files"
            raise InputError.of("holds no workspace", remedy, file=name)
        return Archive(source=name, regions=tuple(survey.regions()))


class _Survey:
    """What the files of an archive are, and which belong together."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.contents: dict[str, bytes] = {}
        self.workspaces: dict[str, Any] = {}
        self.patchsets: dict[str, tuple[Any, int]] = {}
        self.patches: list[str] = []
        # Links are read as copies, and each content is parsed and hashed only once.
        self._identified: dict[bytes, tuple[bytes, str, Any]] = {}
        self._digests: dict[tuple[int, str], str] = {}

    def add(self, path: str, content: bytes) -> None:
        """Take note of one file."""
        file = f"{self.source}/{path}"
        try:
            content, kind, document = self._identify(content, file)
        except InputError as error:
            if not PurePosixPath(path).name.startswith("patch."):
                _warn(f"{error} It is left out.")
                return
            kind, document = "patch", None  # Its point will have the fault as its status.
        if kind == "workspace":
            self.workspaces[path] = document
        elif kind == "patchset":
            metadata = document.get("metadata")
            digests = metadata.get("digests") if isinstance(metadata, dict) else None
            self.patchsets[path] = digests, len(document["patches"])
        elif kind == "patch":
            self.patches.append(path)
        self.contents[path] = content

    def regions(self) -> Iterator[Region]:
        """Yield a region for each pair of a workspace and a set of signals."""
        backgrounds = [path for path, d in self.workspaces.items() if _lacks_signal(d)]
        backgrounds = backgrounds or list(self.workspaces)
        sets: dict[str | None, list[str]] = {}
        loose: dict[str | None, list[str]] = {}
        for path, (digests, _) in self.patchsets.items():
            fitting = [each for each in self.workspaces if self._fits(each, digests)]
            owner = _nearest(path, fitting or backgrounds) or next(iter(fitting), None)
            sets.setdefault(owner, []).append(path)
        for path in self.patches:
            loose.setdefault(_nearest(path, backgrounds), []).append(path)
        if strays := sets.get(None, []) + loose.get(None, []):
            _warn(
                f"{self.source}: {len(strays)} signal files, such as {strays[0]}, could belong to "
                "several workspaces and are left out. Unpack them, and scan them with theirs."
            )
        for file, name in _short_names(list(self.workspaces)).items():
            patches = tuple(loose.get(file, ()))
            choices = [*sets.get(file, ()), *[""] * bool(patches)] or [""]
            suffixes = _short_names(choices) if len(choices) > 1 else {}
            for patchset in choices:
                own = () if patchset else patches
                yield Region(
                    name=f"{name}:{suffixes[patchset] or 'patches'}" if suffixes else name,
                    file=file,
                    patchset=patchset,
                    patches=own,
                    points=self.patchsets[patchset][1] if patchset else len(own),
                    source=self.source,
                    contents={path: self.contents[path] for path in (file, patchset, *own) if path},
                )

    def _identify(self, content: bytes, file: str) -> tuple[bytes, str, Any]:
        if content not in self._identified:
            text = unzipped(content, file)
            self._identified[content] = (text, *identify(text, file))
        return self._identified[content]

    def _fits(self, workspace: str, digests: Any) -> bool:
        for algorithm in ("sha256", "md5"):
            if isinstance(digests, dict) and algorithm in digests:
                return self._digest(workspace, algorithm) == str(digests[algorithm]).lower()
        return False

    def _digest(self, path: str, algorithm: str) -> str:
        key = id(self.workspaces[path]), algorithm
        if key not in self._digests:
            self._digests[key] = digest_of(self.workspaces[path], algorithm)
        return self._digests[key]


def _lacks_signal(document: Any) -> bool:
    try:
        poi = document["measurements"][0]["config"]["poi"]
        samples = (sample for channel in document["channels"] for sample in channel["samples"])
        return all(each["name"] != poi for sample in samples for each in sample["modifiers"])
    except (LookupError, TypeError):
        return False


def _nearest(path: str, workspaces: list[str]) -> str | None:
    """Return the one workspace with the most folders, and then words, in common with a path."""

    def words(text: str) -> set[str]:
        return set(re.findall(r"[^\W_]+", text.lower()))

    def closeness(workspace: str) -> tuple[int, int]:
        folders = set(PurePosixPath(path).parents) & set(PurePosixPath(workspace).parents)
        return len(folders), len(words(path) & words(workspace))

    ranked = sorted(workspaces, key=closeness, reverse=True)
    return None if len(ranked) > 1 and closeness(ranked[0]) == closeness(ranked[1]) else ranked[0]


def _short_names(paths: list[str]) -> dict[str, str]:
    """Name each file by its folder if it is alone there, or else by its path."""
    folders = Counter(os.path.dirname(path) for path in paths)
    names = {
        path: folder if folder and folders[folder] == 1 else f"{folder}/{stem_of(path)}".lstrip("/")
        for path in paths
        for folder in [os.path.dirname(path)]
    }
    return names if len(set(names.values())) == len(paths) else {path: path for path in paths}


def _warn(message: str) -> None:
    warnings.warn(message, HistforgeWarning, stacklevel=4)
