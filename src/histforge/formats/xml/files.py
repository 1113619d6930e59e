"""The files that XML elements point to."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from histforge.errors import InputError
from histforge.formats.histograms import GIVE_BASEDIR, HistogramFiles
from histforge.formats.numbers import is_usable
from histforge.formats.text import read_bytes
from histforge.formats.xml.elements import Element, parse_xml

Folder = str | os.PathLike[str]


class Location(NamedTuple):
    """Where a histogram is. An element inherits what it leaves out from its parent."""

    file: str = ""
    path: str = ""
    name: str = ""

    def within(self, element: Element, side: str = "") -> Location:
        """Return the location under an element's attributes; `side` is "Low" or "High"."""
        given = element.attributes
        return Location(
            given.get(f"HistoFile{side}") or given.get("InputFile") or self.file,
            given.get(f"HistoPath{side}", self.path),
            given.get(f"HistoName{side}") or self.name,
        )


class Histogram(NamedTuple):
    contents: tuple[float, ...]
    errors: tuple[float, ...]


class Files:
    """Finds the channel files and the histograms of one combination.

    Args:
        mounts: For folders that the XML names, the folders that stand for them here.
    """

    def __init__(
        self,
        combination: Element,
        basedir: Folder | None,
        mounts: Mapping[str, str],
        histograms: HistogramFiles,
    ) -> None:
        self._mounts = mounts
        self._histograms = histograms
        self._inputs = combination.find_all("Input")
        if not self._inputs:
            raise combination.error("has no <Input>", "Name each channel's file in one")
        self._base = self._find_base(combination) if basedir is None else Path(basedir)

    def channels(self) -> list[Element]:
        """Return the top element of each channel's file."""
        found: dict[str, Element] = {}
        for element in self._inputs:
            path = self._base / self._mounted(element.text.strip())
            if not os.path.isfile(path):
                raise element.error(f"there is no file {str(path)!r}", GIVE_BASEDIR)
            channel = parse_xml(read_bytes(path), str(path), "Channel")
            if found.setdefault(channel.name, channel) is not channel:
                raise element.error(f"channel {channel.name!r} appears twice", "Rename one")
        return list(found.values())

    def histogram(
        self, element: Element, inherited: Location, bins: int | None = None, side: str = ""
    ) -> Histogram:
        """Return the histogram that an element names, which must have `bins` bins if given."""
        location = inherited.within(element, side)
        for key, value in ((f"HistoName{side}", location.name), ("InputFile", location.file)):
            if not value:
                raise element.error(f"the attribute {key} is missing or empty", "Give it")
        file, name = self._base / self._mounted(location.file), f"{location.path}/{location.name}"
        try:
            # In files made for pyhf, which passes no HistoPath on, ROOT would find nothing.
            path_is_inherited = location.path and f"HistoPath{side}" not in element.attributes
            has = self._histograms.contains
            if path_is_inherited and not has(file, name) and has(file, location.name):
                name = location.name
            contents, errors = self._histograms.read(file, name.lstrip("/"))
        except InputError as error:
            problem = error.problems[0]
            raise element.error(f"{problem.file}: {problem.cause}", problem.remedy) from None
        found = Histogram(tuple(contents.tolist()), tuple(errors.tolist()))
        if bins is not None and len(contents) != bins:
            cause = f"{location.name!r} has {len(contents)} bins where its channel has {bins}"
            raise element.error(cause, "Use one binning throughout a channel")
        if not is_usable(found.contents + found.errors):
            cause = f"{location.name!r} holds a number above 1e100"
            raise element.error(cause, "Correct the step that produced it")
        return found

    def _mounted(self, text: str) -> Path:
        for written, actual in self._mounts.items():
            if Path(text).is_relative_to(written):
                return Path(actual).absolute() / Path(text).relative_to(written)
        return Path(text)

    def _find_base(self, combination: Element) -> Path:
        """Return the folder from which the first <Input> leads to a file."""
        first = self._mounted(self._inputs[0].text.strip())
        folders = [Path(), *Path(combination.file).absolute().parents[:3]]
        by_target: dict[str, Path] = {}
        for folder in folders:
            if os.path.isfile(folder / first):
                by_target.setdefault(os.path.realpath(folder / first), folder)
        if len(by_target) > 1:
            cause = f"{str(first)!r} could be {' or '.join(by_target)}"
            raise self._inputs[0].error(cause, GIVE_BASEDIR)
        return next(iter(by_target.values()), Path())
