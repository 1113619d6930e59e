"""The header of a card: its lines down to `rate`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator
from difflib import get_close_matches

from histforge.errors import InputError, suggest
from histforge.formats.datacard.card import Card, Column, Faults, Line, Place, Shapes, number

_COUNTS = ("imax", "jmax", "kmax")
_MOST_LINES = {"bin": 2, "process": 2, "observation": 1, "rate": 1} | dict.fromkeys(_COUNTS, 1)
_COUNT = re.compile(r"[-+\d.,eE]+")
_INTEGER = re.compile(r"[-+]?\d{1,9}")


class Header:
    """Takes lines until it has seen `rate`.

    Args:
        statements: The words that mark the lines which belong below the header.
    """

    def __init__(self, lines: Iterator[Line], file: str, statements: Collection[str]) -> None:
        self._lines: dict[str, list[Line]] = {key: [] for key in (*_MOST_LINES, "shapes")}
        for place, words in lines:
            keyword = "observation" if words[0] == "Observation" else words[0]
            if keyword in self._lines:
                if len(self._lines[keyword]) == _MOST_LINES.get(keyword):
                    raise place.error(f"one {keyword} line too many", "Remove or comment it out")
                self._lines[keyword].append(Line(place, words[1:]))
            else:
                _check_is_title(place, words, statements)
            if keyword == "rate":
                return
        raise InputError.of("the datacard has no rate line", "Give the whole card", file=file)

    def card(self) -> Card:
        """Return a card with no nuisances yet."""
        (rate,) = self._lines["rate"]
        columns, signals = self._columns(rate.place)
        rates = _numbers(rate, [f"the rate of {column}" for column in columns], "columns")
        channels = self._channels(columns)
        self.check_count("imax", len(channels), "channels")
        self.check_count("jmax", len({c.process for c in columns}) - 1, "processes less one")
        observations: dict[str, float | None] = dict.fromkeys(channels)
        observation_place = rate.place
        for line in self._lines["observation"]:
            observation_place = line.place
            counts = _numbers(line, [f"the observation in {c!r}" for c in channels], "channels")
            if any(count < 0 and count != -1 for count in counts):
                raise line.place.error("an observation is negative", "Give a count, or -1")
            observations = {c: None if n < 0 else n for c, n in zip(channels, counts, strict=True)}
        return Card(
            place=rate.place,
            observation_place=observation_place,
            observations=observations,
            rates=dict(zip(columns, rates, strict=True)),
            signals=signals,
            shapes=self._shapes(),
        )

    def check_count(self, keyword: str, found: int, meaning: str) -> None:
        """Refuse an `imax`, `jmax` or `kmax` line that disagrees with the card."""
        for place, words in self._lines[keyword]:
            stated = words[0] if words else ""
            if stated != "*" and not (_INTEGER.fullmatch(stated) and int(stated) == found):
                cause = f"{keyword} is {stated[:40]!r}, but the number of {meaning} is {found}"
                raise place.error(cause, f"Write {keyword} {found}, or {keyword} * for no check")

    def _columns(self, rate: Place) -> tuple[list[Column], frozenset[str]]:
        if not self._lines["bin"] or len(self._lines["process"]) != 2:
            cause = "the rate line needs a bin line and two process lines above it"
            raise rate.error(cause, "Give each column's channel, process name and process number")
        channels = self._lines["bin"][-1]
        names, indices = self._lines["process"]
        if all(map(_INTEGER.fullmatch, names.words)) and not all(
            map(_INTEGER.fullmatch, indices.words)
        ):
            names, indices = indices, names
        for line in (names, indices):
            _check_length(line, len(channels.words), f"columns on line {channels.place.line}")
        if not all(map(_INTEGER.fullmatch, indices.words)):
            remedy = "Number the signals 0, -1... and the backgrounds 1, 2..."
            raise indices.place.error("neither process line has whole numbers only", remedy)
        columns = list(map(Column, channels.words, names.words))
        if not columns:
            raise channels.place.error("the card has no columns", "Give one for each process")
        for column, count in Counter(columns).items():
            if count > 1:
                raise names.place.error(f"{column} has {count} columns", "Merge or rename them")
        roles = {(n, int(i) <= 0) for n, i in zip(names.words, indices.words, strict=True)}
        signals = frozenset(name for name, is_signal in roles if is_signal)
        if both := sorted(name for name in signals if (name, False) in roles):
            cause = f"{both[0]!r} is a signal in one channel and a background in another"
            raise indices.place.error(cause, "Give it numbers on one side of 0, or two names")
        return columns, signals

    def _channels(self, columns: list[Column]) -> list[str]:
        """Return the channels in the order of the observations."""
        used = list(dict.fromkeys(column.channel for column in columns))
        if len(self._lines["bin"]) == 1:
            # Old cards name the channels only above the columns.
            return used
        (place, declared), (columns_place, _) = self._lines["bin"]
        for channel in set(used).difference(declared):
            cause = f"the channel {channel!r} is not on line {place.line}"
            raise columns_place.error(cause, suggest(channel, declared))
        for channel, count in Counter(declared).items():
            if count > 1:
                raise place.error(f"the channel {channel!r} is named twice", "Rename one")
        for channel in set(declared).difference(used):
            raise place.error(f"the channel {channel!r} has no column", "Add one, or remove it")
        return declared

    def _shapes(self) -> dict[Column, Shapes]:
        shapes: dict[Column, Shapes] = {}
        for place, words in self._lines["shapes"]:
            if len(words) < 4 and words[2:] != ["FAKE"]:
                remedy = "Write: shapes PROCESS CHANNEL FILE NOMINAL [SYSTEMATIC]"
                raise place.error("the shapes line is incomplete", remedy)
            column = Column(channel=words[1], process=words[0])
            if column in shapes:
                cause = f"line {shapes[column].place.line} already gives the shapes of {column}"
                raise place.error(cause, "Remove one of the two")
            shapes[column] = Shapes(place, *words[2:5])
        return shapes


def _check_is_title(place: Place, words: list[str], statements: Collection[str]) -> None:
    """Refuse a line that means something, which Combine would pass over as free text."""
    if len(words) > 1 and words[1] in statements and words[1] not in ("shape", "group", "edit"):
        is_statement = True
    else:
        numeric = len(words) > 2 and re.fullmatch(r"[-\d./]+|\+?=", words[2])
        is_statement = words[:2] == ["nuisance", "edit"] or bool(numeric and words[1] in statements)
    if is_statement:
        raise place.error(f"this {words[1]} line is above the rate line", "Move it below")
    # Without this a slip in the keyword would blind the card.
    has_counts = len(words) > 1 and all(map(_COUNT.fullmatch, words[1:]))
    if has_counts and get_close_matches(words[0][:40].lower(), ("observation", "obs", "data_obs")):
        raise place.error(f"{words[0][:40]!r} is not a keyword", "Write observation")
    has_file = len(words) > 3 and words[3].endswith((".root", "FAKE"))
    if has_file and words[0].lower().startswith("shap"):
        raise place.error(f"{words[0][:40]!r} is not a keyword", "Write shapes")


def _check_length(line: Line, length: int, meaning: str) -> None:
    if len(line.words) != length:
        cause = f"this line has {len(line.words)} entries for the {length} {meaning}"
        raise line.place.error(cause, "Give one for each, and start a comment with #")


def _numbers(line: Line, meanings: list[str], counted: str) -> list[float]:
    _check_length(line, len(meanings), counted)
    faults, values = Faults(), []
    for word, meaning in zip(line.words, meanings, strict=True):
        with faults.at(line.place):
            values.append(number(word, meaning))
    faults.raise_any()
    return values
