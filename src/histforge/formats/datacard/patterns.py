"""The names that a regular expression selects, in an option or in a `nuisance edit` line."""

from __future__ import annotations

import re
from collections.abc import Iterable

from histforge.errors import InputError, suggest


class NoMatchError(InputError):
    """A pattern matched nothing, which `ifexists` allows."""


def matching(pattern: str, names: Iterable[str], meaning: str) -> list[str]:
    """Return the names that are the pattern, or that match it whole as a regular expression."""
    names = list(dict.fromkeys(names))
    try:
        expression = re.compile(".*" if pattern == "*" else pattern)
    except (re.error, RecursionError, OverflowError) as error:
        if pattern in names:
            return [pattern]
        cause = f"{pattern!r} is not a regular expression: {error}"
        raise InputError.of(cause, "Write .* for any text, or * alone for all") from None
    if found := [name for name in names if name == pattern or expression.fullmatch(name)]:
        return found
    raise NoMatchError.of(f"no {meaning} matches {pattern!r}", suggest(pattern, names))


def combine_matches(pattern: str, name: str) -> bool:
    """Return whether Combine selects a name. It tries only the first way that a pattern fits."""
    try:
        found = re.match(".*" if pattern == "*" else pattern, name)
    except (re.error, RecursionError, OverflowError):
        return False
    return bool(found and found.end() == len(name))
