"""The errors and warnings that histforge raises."""

from __future__ import annotations

import difflib
import errno
import numbers
import reprlib
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

MOST_PROBLEMS_SHOWN = 50
# torch and the loader of shared libraries have no error class for most failed allocations.
_NO_MEMORY = (
    "can't allocate memory",
    "not enough memory",
    "out of memory",
    "bad_alloc",
    "_alloc_failed",
    "failed to map segment",
)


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


class OutputError(InputError):
    """A file cannot be written. `result` has what was computed for it, if the work was done."""

    result: Any = None


class OutOfMemoryError(HistforgeError, MemoryError):
    """The work needs more memory than the process or the GPU can have."""


class FitError(HistforgeError, RuntimeError):
    """A computation has no trustworthy answer."""

    @classmethod
    def of(cls, reason: str) -> FitError:
        """Make the error from a reason that is not yet a sentence."""
        return cls(f"{reason[0].upper()}{reason[1:]}.")


class HistforgeWarning(UserWarning):
    """The input is usable but probably not what its author meant."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether an error says that Python, the system or torch could not allocate memory."""
    if isinstance(error, MemoryError | HistforgeError):
        return isinstance(error, MemoryError)
    if isinstance(error, OSError) and error.errno is not None:
        return error.errno == errno.ENOMEM
    is_foreign = isinstance(error, RuntimeError | ImportError | OSError)
    return is_foreign and any(words in str(error).lower() for words in _NO_MEMORY)


@contextmanager
def explaining_lack_of_memory(file: str = "") -> Iterator[None]:
    """Turn a failed allocation into an `OutOfMemoryError`. This also works as a decorator."""
    try:
        yield
    except Exception as error:
        if isinstance(error, HistforgeError) or not is_out_of_memory(error):
            raise
        traceback.clear_frames(error.__traceback__)  # They hold what filled the memory.
        cause = "there is not enough memory" + " to read it" * bool(file)
        remedy = "Allow more, or use a smaller input, smaller batches or fewer workers"
        raise OutOfMemoryError(str(Problem(file=file, cause=cause, remedy=remedy))) from None


def check_type(value: object, kind: Any, name: str, wanted: str) -> None:
    """Refuse an argument that is no instance of `kind`."""
    if not isinstance(value, kind):
        raise InputError.of(f"{name} cannot be {reprlib.repr(value)}", f"Give {wanted}")


def check_count(value: Any, what: str) -> None:
    """Refuse anything but None or a whole number from 1 up."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    if value is not None and not (is_whole and value >= 1):
        raise InputError.of(f"{reprlib.repr(value)} is not {what}", "Give 1 or more")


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
