"""Which rows of different scans are the same point, and whether they can share a table."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from histforge.errors import InputError
from histforge.scanning.rows import Row

# The rows of an array or of a table without names get these, and a DataFrame's get its index.
_GENERATED = re.compile(r"signal\d*|\d+")


class Named(Protocol):
    """A signal or its row."""

    @property
    def name(self) -> str: ...

    @property
    def values(self) -> tuple[float | str, ...]: ...


def is_generated(name: str) -> bool:
    """Return whether a name only gives a point's position in its table."""
    return bool(_GENERATED.fullmatch(name))


def identity(name: str, values: Sequence[float | str]) -> Hashable:
    """Return what identifies a point: its name, or its values if the name was generated."""
    return tuple(values) if values and is_generated(name) else name


def identities(points: Iterable[Named]) -> list[Hashable]:
    """Return a key for each point. Those with one identity are told apart by their order."""
    seen: Counter[Hashable] = Counter()
    keys: list[Hashable] = []
    for point in points:
        key = identity(point.name, point.values)
        keys.append((key, seen[key]))
        seen[key] += 1
    return keys


def distinct_names(names: Sequence[str]) -> list[str]:
    """Return the names, with a generated one that is free in place of each repeat."""
    taken, seen = set(names), set()
    free = (name for index in range(2 * len(names)) if (name := f"signal{index}") not in taken)
    distinct = []
    for name in names:
        distinct.append(next(free) if name in seen else name)
        seen.add(name)
    return distinct


def check_lined_up(points: Iterable[Named], remedy: str) -> None:
    """Refuse points with different numbers of values, among which a position has no one meaning."""
    by_count = {len(point.values): point for point in points if point.values}
    if len(by_count) > 1:
        one, other, *_ = (f"{point.name!r} has {point.values}" for point in by_count.values())
        raise InputError.of(f"the values of the points do not line up: {one}, and {other}", remedy)


def settings_of(row: Row) -> dict[str, Any]:
    """Return the arguments of `scan` that show in a row's numbers."""
    settings: dict[str, Any] = {"mu": row.cls.mu} if row.cls else {}
    if row.limit:
        settings |= {"cl": row.limit.cl, "quantiles": list(row.limit.quantiles)}
    return settings


def difference(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """Describe the settings that both have with other values; empty if there is none."""
    keys = [key for key in first if key in second and first[key] != second[key]]
    return ", ".join(f"{key} is {first[key]!r} and {second[key]!r}" for key in keys)
