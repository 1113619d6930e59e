"""The errors and warnings that histforge raises."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

MOST_PROBLEMS_SHOWN = 50


class HistforgeError(Exception):
    """The base of every error that histforge raises on purpose."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """One fault in the input: where it is, what is wrong and what to do."""

    file: str = ""
    pointer: str = ""
    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        text = ": ".join(part for part in (self.file, self.pointer, self.cause) if part)
        if not self.remedy:
            return f"{text}."
        return f"{text}. {self.remedy}" + ("" if self.remedy.endswith("?") else ".")


class InputError(HistforgeError, ValueError):
    """A file or an argument is wrong. `problems` has every fault that was found."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    @classmethod
    def of(cls, cause: str, remedy: str = "", *, file: str = "", pointer: str = "") -> InputError:
        """Return an error with a single problem."""
        return cls(Problem(file=file, pointer=pointer, cause=cause, remedy=remedy))

    def __str__(self) -> str:
        lines = [str(problem) for problem in self.problems[:MOST_PROBLEMS_SHOWN]]
        if len(self.problems) > len(lines):
            lines.append(f"... and {len(self.problems) - len(lines)} more problems.")
        return "\n".join(lines)


class DigestError(InputError):
    """A patchset was made for another workspace."""


class FitError(HistforgeError, RuntimeError):
    """A computation has no trustworthy answer."""


class HistforgeWarning(UserWarning):
    """The input is usable but probably not what its author meant."""


def quantity(number: int, noun: str) -> str:
    """Return a number with its noun, which takes an s unless there is one."""
    return f"{number} {noun}{'s' * (number != 1)}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Return a remedy for an unknown name: the near match, or else the choices."""
    names = list(known)
    by_lower_case = {known_name.lower(): known_name for known_name in names}
    if near := difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    if not names:
        return "There is none to choose from"
    shown = ", ".join(map(repr, names[:12]))
    return f"Choose from {shown}" + (f" and {len(names) - 12} more" if len(names) > 12 else "")
