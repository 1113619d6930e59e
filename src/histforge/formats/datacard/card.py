"""What a datacard says, before any histogram is read."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from histforge.errors import HistforgeWarning, InputError, Problem
from histforge.spec import Gaussian, Parameter

KEEP_NAMES = "."
LOG_KINDS = ("lnN", "lnU")
# With histograms, the spellings that end in a digit mean the same as those that do not.
SHAPE_KINDS = tuple(
    kind + optional
    for kind in ("shape", "shapeN", "shapeU", "shape1", "shapeN1", "shape2", "shapeN2")
    for optional in ("", "?")
)


class Place(NamedTuple):
    """A line of a card."""

    file: str
    line: int

    def problem(self, cause: str, remedy: str = "") -> Problem:
        """Return a problem on this line."""
        return Problem(file=self.file, pointer=f"line {self.line}", cause=cause, remedy=remedy)

    def error(self, cause: str, remedy: str = "") -> InputError:
        """Return the error for a fault on this line."""
        return InputError(self.problem(cause, remedy))

    def warn(self, cause: str, remedy: str = "") -> None:
        """Warn that this line is probably not what its author meant."""
        warnings.warn(str(self.problem(cause, remedy)), HistforgeWarning, stacklevel=2)


class Line(NamedTuple):
    """The words of a line, without its comment."""

    place: Place
    words: list[str]


class Faults:
    """Gathers problems, so that one run reports those of every line."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []

    @contextmanager
    def at(self, place: Place) -> Iterator[None]:
        """Record an InputError, and put it on this line unless it names another."""
        try:
            yield
        except InputError as error:
            for problem in error.problems:
                if not problem.pointer:
                    cause = f"{problem.file}: {problem.cause}" if problem.file else problem.cause
                    problem = place.problem(cause, problem.remedy)
                self.problems.append(problem)

    def raise_any(self) -> None:
        """Raise an InputError with all that was recorded, if anything was."""
        if self.problems:
            raise InputError(*dict.fromkeys(self.problems))


class Column(NamedTuple):
    """One process in one channel."""

    channel: str
    process: str

    def __str__(self) -> str:
        return f"process {self.process!r} in channel {self.channel!r}"


class Entry(NamedTuple):
    """A nuisance's number in one column.

    Attributes:
        down: The first number of `down/up`, if the entry is written so.
        template: What $SYSTEMATIC stands for. It outlives a renaming of the nuisance.
    """

    value: float
    down: float | None
    template: str

    @property
    def factors(self) -> tuple[float, float]:
        """The entry as log-normal factors at −1 and +1."""
        return 1 / self.value if self.down is None else self.down, self.value


@dataclass(kw_only=True)
class Nuisance:
    """A line with an entry for each column. Entries that have no effect are left out.

    Attributes:
        sideband: The N of gmN.
    """

    place: Place
    name: str
    kind: str
    entries: dict[Column, Entry]
    sideband: float = 0.0


@dataclass(kw_only=True)
class Declaration:
    """A `param`, `extArg` or plain `rateParam` line."""

    place: Place
    kind: str
    parameter: Parameter
    constraint: Gaussian | None = None


@dataclass(kw_only=True)
class Function:
    """A `rateParam` with a formula.

    Attributes:
        arguments: What each word that the formula may use refers to.
    """

    place: Place
    name: str
    text: str
    arguments: dict[str, str]


class Shapes(NamedTuple):
    """A `shapes` line: a file and the patterns of the histograms in it."""

    place: Place
    file: str
    nominal: str = ""
    systematic: str = ""


class McStats(NamedTuple):
    """An `autoMCStats` line."""

    place: Place
    threshold: float
    include_signal: bool
    raw_variations: bool


@dataclass(kw_only=True)
class Card:
    """One card. Statements and edits change it in the order of its lines.

    Attributes:
        place: The `rate` line.
        observations: For every channel; None where the card gives no number, or gives −1.
        rate_params: The names of the parameters and formulas that multiply each column, with
            their lines. Both are in the order in which Combine defines them.
        groups: The line on which each member joined.
        edits: The words after each `nuisance edit`.
        content: The card's text.
    """

    place: Place
    observation_place: Place
    observations: dict[str, float | None]
    rates: dict[Column, float]
    signals: frozenset[str]
    shapes: dict[Column, Shapes]
    nuisances: list[Nuisance] = field(default_factory=list)
    declarations: list[Declaration] = field(default_factory=list)
    functions: list[Function] = field(default_factory=list)
    rate_params: dict[Column, list[tuple[str, Place]]] = field(default_factory=dict)
    flat: dict[str, Place] = field(default_factory=dict)
    groups: dict[str, dict[str, Place]] = field(default_factory=dict)
    frozen: set[str] = field(default_factory=set)
    mc_stats: dict[str, McStats] = field(default_factory=dict)
    edits: list[Line] = field(default_factory=list)
    content: bytes = b""

    def names(self) -> list[str]:
        """Return the parameters that the lines so far define."""
        declared = [declaration.parameter.name for declaration in self.declarations]
        return list(dict.fromkeys([nuisance.name for nuisance in self.nuisances] + declared))


class Part(NamedTuple):
    """A card, and the label that its channels get."""

    label: str
    card: Card

    def channel_names(self) -> dict[str, str]:
        """Return what the model calls each channel, by the rule of combineCards.py."""
        channels = self.card.observations
        if self.label == KEEP_NAMES:
            return {channel: channel for channel in channels}
        return {c: self.label if len(channels) == 1 else f"{self.label}_{c}" for c in channels}


def number(word: str, meaning: str) -> float:
    """Return the finite number that a word spells."""
    try:
        value = float(word)
    except ValueError:
        value = math.nan
    if not math.isfinite(value) or "_" in word:
        remedy = "Write a finite number such as 1.05 or -2e-3, with a point and a plain hyphen"
        raise InputError.of(f"{meaning} is {word[:40]!r}, which is not a number", remedy)
    return value


def parameter_name(word: str) -> str:
    """Return a parameter's name, with the prefix that Combine puts before a leading digit."""
    return f"theta{word}" if word[:1].isdecimal() else word


def parse_entry(word: str, name: str, kind: str) -> Entry | None:
    """Return one entry of a nuisance, or None if it has no effect."""
    if not word.strip("-"):
        return None
    first, asymmetric, last = word.rpartition("/")
    if asymmetric and not (kind in LOG_KINDS or kind.endswith("?")):
        raise InputError.of(f"{kind} cannot take the pair {word!r}", "Give one number")
    meaning = f"an entry of {name!r}"
    value, down = number(last, meaning), number(first, meaning) if asymmetric else None
    if value < 0 or (down is not None and min(down, value) <= 0):
        remedy = "Give a number above 0, or - for no effect. A 10% fall is the factor 0.9"
        raise InputError.of(f"the entry {word!r} of {name!r} is not positive", remedy)
    # Edits take the pair 1/1 for an entry, as in Combine.
    is_empty = value == 0 or (kind in LOG_KINDS and value == 1 and not asymmetric)
    return None if is_empty else Entry(value, down, name)
