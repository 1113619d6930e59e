"""The histograms that a card's `shapes` lines point to."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from histforge.errors import InputError
from histforge.formats.datacard.card import Card, Column, Faults, Shapes
from histforge.formats.histograms import HistogramFiles, Values

_PLACEHOLDER = re.compile(r"\$[A-Za-z]\w*")


class Template(NamedTuple):
    """A histogram. Combine keeps the contents in single precision, but sums them before."""

    contents: Values
    errors: Values
    integral: float


@dataclass(frozen=True)
class Templates:
    """Finds the histograms of one card.

    Attributes:
        folders: Where relative paths start from, in the order in which they are tried.
        keywords: What the placeholders stand for, besides those of the column and the nuisance.
    """

    card: Card
    files: HistogramFiles
    folders: Sequence[Path]
    keywords: Mapping[str, str]

    def line(self, column: Column) -> Shapes | None:
        """Return the line that gives a column's histograms, or None if it is a plain count."""
        if not self.card.shapes:
            return None
        if line := self._covering(column):
            return None if line.file == "FAKE" else line
        remedy = f"Add one, or for a counting channel: shapes * {column.channel} FAKE"
        raise self.card.place.error(f"no shapes line covers {column}", remedy)

    def nominal(self, column: Column) -> Template | None:
        """Return a column's histogram, or None if it is a plain count."""
        if not (line := self.line(column)):
            return None
        faults = Faults()
        with faults.at(line.place):
            template = self._read(line, line.nominal, column, "")
        faults.raise_any()
        return template

    def exists(self, column: Column) -> bool:
        """Return whether a column has a histogram."""
        line = self._covering(column)
        if not line or line.file == "FAKE":
            return False
        faults = Faults()
        with faults.at(line.place):
            found = self.files.contains(*self._locate(line, line.nominal, column, ""))
        faults.raise_any()
        return found

    def varies(self, column: Column, name: str) -> bool:
        """Return whether a column has an Up histogram for a nuisance."""
        line = self.line(column)
        if not (line and line.systematic):
            return False
        return self.files.contains(*self._locate(line, line.systematic, column, f"{name}Up"))

    def variation(self, line: Shapes, column: Column, name: str) -> tuple[Template, Template]:
        """Return a nuisance's Down and Up histograms."""
        if not line.systematic:
            cause = f"line {line.place.line} has no pattern for the variations of {column}"
            raise InputError.of(cause, "Add one such as $PROCESS_$SYSTEMATIC")
        down, up = (self._read(line, line.systematic, column, name + s) for s in ("Down", "Up"))
        return down, up

    def _covering(self, column: Column) -> Shapes | None:
        keys = (Column(c, p) for c in (column.channel, "*") for p in (column.process, "*"))
        return next(filter(None, map(self.card.shapes.get, keys)), None)

    def _read(self, line: Shapes, pattern: str, column: Column, systematic: str) -> Template:
        path, name = self._locate(line, pattern, column, systematic)
        contents, errors = self.files.read(path, name)
        if np.abs(contents).max(initial=0) > np.finfo(np.float32).max:
            raise InputError.of(f"the contents of {name!r} are too large", "Check the histogram")
        return Template(contents.astype(np.float32).astype(float), errors, float(contents.sum()))

    def _locate(
        self, line: Shapes, pattern: str, column: Column, systematic: str
    ) -> tuple[Path, str]:
        if line.file.endswith((".csv", ".json", ".html", ".pkl", ".xlsx", ".h5", ".parquet")):
            raise line.place.error("shapes from data frames are not supported", "Use a ROOT file")
        if ":" in pattern:
            raise line.place.error(
                f"{pattern!r} names an object in a RooWorkspace or a tree: "
                "parametric and unbinned shapes are not supported",
                "Give the shapes as TH1 histograms",
            )
        values = {"PROCESS": column.process, "CHANNEL": column.channel, "SYSTEMATIC": systematic}
        values |= self.keywords
        file, name = (_filled(line, text, values) for text in (line.file, pattern))
        paths = [folder / file for folder in self.folders]
        return next(filter(os.path.isfile, paths), paths[0]), name


def _filled(line: Shapes, text: str, values: Mapping[str, str]) -> str:
    def fill(placeholder: re.Match[str]) -> str:
        word = placeholder[0][1:]
        # Nothing marks the end of a placeholder, as in $PROCESS_$SYSTEMATIC.
        if key := max((key for key in values if word.startswith(key)), key=len, default=""):
            return values[key] + word.removeprefix(key)
        if word.startswith("MASS"):
            raise line.place.error("$MASS has no value", "Give --mass or mass=")
        remedy = "Give it with --keyword-value WORD=VALUE or keywords="
        raise line.place.error(f"${word} has no value", remedy)

    return _PLACEHOLDER.sub(fill, text)
