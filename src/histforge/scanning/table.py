"""Many signals as one array, with a row per point and a column per bin."""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histforge.errors import InputError, suggest
from histforge.scanning.yields import Yields
from histforge.workspace.patch_files import values_in

NORM, CROSS_SECTION = "norm_uncertainty", "cross_section"
_HEADING = re.compile(
    r"(?P<channel>.*?)\s*(?:\[\s*(?P<bin>\d{1,9})\s*\])?(?P<error>[\s_]+unc(?:ertainty)?)?",
    re.I | re.S,
)

Floats = NDArray[np.float64]


def as_array(values: Any, what: str) -> Floats:
    """Return an array, a tensor on any device or nested lists as a private float64 array."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    try:
        array = np.asarray(values)
        if array.dtype.kind in "fiuO":
            return array.astype(float)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError.of(f"the {what} are not an array of numbers", "Give rows of equal length")


def keyword(heading: object) -> str:
    """Return a heading as it is compared with those that have a meaning of their own."""
    return re.sub(r"[\s-]+", "_", str(heading).strip().lower())


def headings_of(bins: Mapping[str, int]) -> list[str]:
    """Return the heading of every bin."""
    return [f"{channel}[{index}]" for channel, count in bins.items() for index in range(count)]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Grid:
    """Numbers whose columns get their meaning from a background. Rows are converted on demand.

    Attributes:
        headings: None for every bin of `channels` in order, then perhaps their uncertainties.
        channels: None for all of the background's.
        values: Each point's coordinates, besides those that are columns.
    """

    numbers: Floats
    names: Sequence[str]
    headings: Sequence[str] | None = None
    channels: Sequence[str] | None = None
    has_uncertainties: bool = False
    values: Sequence[Sequence[float | str]] | None = None
    norm: float = 0.0
    file: str = ""

    def __len__(self) -> int:
        return len(self.numbers)

    def bind(self, bins: Mapping[str, int], dropped: Collection[str] = ()) -> BoundGrid:
        """Return the signals for a background with these channels, the dropped ones included."""
        grid = self if self.headings else replace(self, headings=self._implied(bins, dropped))
        return BoundGrid(grid, bins)

    def error(self, cause: str, remedy: str) -> InputError:
        """Return an error about this table."""
        return InputError.of(cause, remedy, file=self.file)

    def _implied(self, bins: Mapping[str, int], dropped: Collection[str]) -> list[str]:
        for name in self.channels or ():
            if name not in bins:
                raise self.error(f"no channel {name!r}", suggest(name, bins))
        width = self.numbers.shape[1] // (1 + self.has_uncertainties)
        kept = [name for name in bins if name not in dropped]
        for names in [self.channels] if self.channels else [kept, list(bins)]:
            headings = headings_of({name: bins[name] for name in names})
            if len(headings) == width:
                return headings + [f"{each} unc" for each in headings] * self.has_uncertainties
        wanted = sum(bins[name] for name in self.channels or kept)
        raise self.error(
            f"each signal has {width} yields for {wanted} bins",
            "Give one column per bin, in the order of prepare(workspace).bins or `histforge bins`, "
            "or name the channels that the columns fill",
        )


class BoundGrid:
    """A grid whose columns are known to be bins, uncertainties or coordinates."""

    def __init__(self, grid: Grid, bins: Mapping[str, int]) -> None:
        self.grid, self.bins = grid, bins
        self.special: dict[str, int] = {}
        self.coordinates: dict[str, int] = {}
        self.columns: tuple[dict[str, list[Any]], ...] = ({}, {})
        for index, heading in enumerate(grid.headings or ()):
            self._place(index, heading)
        if not self.columns[0]:
            remedy = f"Head the columns like {headings_of(bins)[0]}; `histforge bins` lists them"
            raise grid.error("no column is a bin of the workspace", remedy)
        for suffix, columns in zip(("", " unc"), self.columns, strict=True):
            for channel, indices in columns.items():
                if None in indices:
                    cause = f"the column '{channel}[{indices.index(None)}]{suffix}' is missing"
                    raise grid.error(cause, "Give every bin of a channel, counting from 0, or none")

    def __len__(self) -> int:
        return len(self.grid)

    def __iter__(self) -> Iterator[Yields]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Yields:
        grid = self.grid
        row = grid.numbers[index].tolist()
        yields, errors = (
            {channel: [row[i] for i in indices] for channel, indices in columns.items()}
            for columns in self.columns
        )
        given = () if grid.values is None else grid.values[index]
        values = (*given, *(row[i] for i in self.coordinates.values()))
        return Yields(
            name=grid.names[index],
            values=values or (values_in(grid.names[index]) if grid.file else ()),
            yields=yields,
            uncertainties=errors,
            norm_uncertainty=row[self.special[NORM]] if NORM in self.special else grid.norm,
            file=grid.file,
        )

    def cross_sections(self) -> dict[str, float]:
        """Return the column of cross sections by name, if there is one."""
        if CROSS_SECTION not in self.special:
            return {}
        column = self.grid.numbers[:, self.special[CROSS_SECTION]].tolist()
        return dict(zip(self.grid.names, column, strict=True))

    def _place(self, index: int, heading: str) -> None:
        match: Any = _HEADING.fullmatch(heading)
        channel, bin_, is_error = match.groups()
        if heading in self.bins:
            channel, bin_, is_error = heading, None, None
        elif keyword(heading) in (NORM, CROSS_SECTION):
            return self._claim(self.special, keyword(heading), index, heading)
        if channel not in self.bins:
            # A misspelt channel must not pass for a mass.
            lowered = [name.lower() for name in (*self.bins, NORM, CROSS_SECTION)]
            near = difflib.get_close_matches(channel.lower(), lowered, cutoff=0.66)
            if bin_ or is_error or near or self.columns[0]:
                remedy = suggest(channel, [*self.bins, NORM, CROSS_SECTION])
                if not (bin_ or is_error or near):
                    remedy = f"Put a mass or another value before the bins. {remedy}"
                raise self.grid.error(f"the column {heading!r} names no channel", remedy)
            return self._claim(self.coordinates, heading, index, heading)
        count = self.bins[channel]
        if (bin_ is None and count > 1) or int(bin_ or 0) >= count:
            cause = f"the column {heading!r} is none of the {count} bins of channel {channel!r}"
            raise self.grid.error(cause, f"Head them {channel}[0] to {channel}[{count - 1}]")
        indices = self.columns[bool(is_error)].setdefault(channel, [None] * count)
        if indices[int(bin_ or 0)] is not None:
            raise self._twice(heading)
        indices[int(bin_ or 0)] = index

    def _claim(self, columns: dict[str, int], key: str, index: int, heading: str) -> None:
        if columns.setdefault(key, index) != index:
            raise self._twice(heading)

    def _twice(self, heading: str) -> InputError:
        return self.grid.error(f"the column {heading!r} appears twice", "Remove one")
