"""Many signals as one array, with a row per point and a column per bin."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from histforge.errors import InputError, suggest
from histforge.scanning.headings import (
    CROSS_SECTION,
    NORM,
    BinHeading,
    headings_of,
    keyword,
    split_heading,
    suggests_bin,
    suggests_uncertainty,
)
from histforge.scanning.yields import Yields
from histforge.workspace.point_names import values_in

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


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Grid:
    """Numbers whose columns get their meaning from a background. Rows are converted on demand.

    Attributes:
        headings: None for every bin of `channels` in order, then perhaps their uncertainties.
        channels: None for all of the background's.
        values: Each point's coordinates, besides those that are columns.
        has_own_names: Whether the names are from a file, and so may hold the coordinates.
        percentages: Which of the numbers were written as percentages.
        first_bin: Where it is known, the column from which on all are bins.
    """

    numbers: Floats
    names: Sequence[str]
    headings: Sequence[str] | None = None
    channels: Sequence[str] | None = None
    has_uncertainties: bool = False
    values: Sequence[Sequence[float | str]] | None = None
    has_own_names: bool = False
    percentages: NDArray[np.bool_] | None = None
    first_bin: int | None = None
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
        if grid.percentages is not None:
            self._apply_percentages(grid.percentages)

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
            values=values or (values_in(grid.names[index]) if grid.has_own_names else ()),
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

    def _apply_percentages(self, percentages: NDArray[np.bool_]) -> None:
        """Make the uncertainties in percent absolute. A yield or a cross section cannot be one."""
        grid, (yields, errors) = self.grid, self.columns
        absolute = [index for indices in yields.values() for index in indices]
        absolute += [index for key, index in self.special.items() if key == CROSS_SECTION]
        for row, place in np.argwhere(percentages[:, absolute])[:1]:
            heading = (grid.headings or ())[absolute[place]]
            cause = f"the point {grid.names[row]!r} has a percentage in the column {heading!r}"
            raise grid.error(cause, "Write the number itself")
        numbers = grid.numbers.copy()
        for channel in errors.keys() & yields.keys():
            is_relative = percentages[:, errors[channel]]
            numbers[:, errors[channel]] *= np.where(
                is_relative, abs(numbers[:, yields[channel]]), 1
            )
        self.grid = replace(grid, numbers=numbers, percentages=None)

    def _place(self, index: int, heading: str) -> None:
        parts = BinHeading(heading, None, False) if heading in self.bins else split_heading(heading)
        channel, bin_, is_error = parts
        first_bin = self.grid.first_bin
        if heading not in self.bins and keyword(heading) in (NORM, CROSS_SECTION):
            return self._claim(self.special, keyword(heading), index, heading)
        if first_bin is not None and index < first_bin:
            return self._claim(self.coordinates, heading, index, heading)
        if channel not in self.bins:
            self._check_coordinate(heading, parts)
            return self._claim(self.coordinates, heading, index, heading)
        count = self.bins[channel]
        if (bin_ is None and count > 1) or (bin_ or 0) >= count:
            cause = f"the column {heading!r} is none of the {count} bins of channel {channel!r}"
            raise self.grid.error(cause, f"Head them {channel}[0] to {channel}[{count - 1}]")
        indices = self.columns[is_error].setdefault(channel, [None] * count)
        if indices[bin_ or 0] is not None:
            raise self._twice(heading)
        indices[bin_ or 0] = index

    def _check_coordinate(self, heading: str, parts: BinHeading) -> None:
        """Refuse a misspelt channel or an uncertainty, which must not pass for a mass."""
        known = [*self.bins, NORM, CROSS_SECTION]
        is_bin = parts.bin is not None or parts.is_uncertainty or self.grid.first_bin is not None
        if not is_bin and suggests_uncertainty(heading):
            raise self.grid.error(
                f"the column {heading!r} looks like an uncertainty, but names no bin",
                f"Head it like '{headings_of(self.bins)[0]} unc' or {NORM!r}, or give a value of "
                "the point another name",
            )
        for channel in self.bins:
            if not is_bin and suggests_bin(heading, channel):
                cause = f"the column {heading!r} looks like a bin of the channel {channel!r}"
                raise self.grid.error(cause, f"Head its bins like {channel}[0], counting from 0")
        lowered = [name.lower() for name in known]
        is_near = difflib.get_close_matches(parts.channel.lower(), lowered, cutoff=0.66)
        if is_bin or is_near or self.columns[0]:
            remedy = suggest(parts.channel, known)
            if not (is_bin or is_near):
                remedy = f"Put a mass or another value before the bins. {remedy}"
            raise self.grid.error(f"the column {heading!r} names no channel", remedy)

    def _claim(self, columns: dict[str, int], key: str, index: int, heading: str) -> None:
        if columns.setdefault(key, index) != index:
            raise self._twice(heading)

    def _twice(self, heading: str) -> InputError:
        return self.grid.error(f"the column {heading!r} appears twice", "Remove one")
