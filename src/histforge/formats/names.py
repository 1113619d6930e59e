"""Names as users give them, and new ones for what a reader or a writer adds."""

from __future__ import annotations

from collections.abc import Collection, Iterable


def as_names(given: str | Iterable[str]) -> tuple[str, ...]:
    """Return one name, or several, as a tuple."""
    return (given,) if isinstance(given, str) else tuple(given)


def components(name: str, start: int, count: int) -> tuple[str, ...]:
    """Return the names of consecutive components of a vector parameter."""
    return tuple(f"{name}[{index}]" for index in range(start, start + count))


def unused_name(wishes: Iterable[str], taken: Collection[str]) -> str:
    """Return the first wish that is free, or else the last one with a number."""
    for name in wishes:
        if name not in taken:
            return name
    return next(new for n in range(2, len(taken) + 3) if (new := f"{name}_{n}") not in taken)
