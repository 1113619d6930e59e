"""The `nuisance edit` lines, each of which changes what the lines above it have said."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from histforge.errors import InputError, suggest
from histforge.formats.datacard.card import (
    LOG_KINDS,
    SHAPE_KINDS,
    Card,
    Column,
    Entry,
    Nuisance,
    Place,
    parameter_name,
    parse_entry,
)


class _Miss(InputError):
    """A pattern matched nothing, which `ifexists` allows."""


def matching(pattern: str, names: Iterable[str], meaning: str) -> list[str]:
    """Return the names that are the pattern, or that match it whole as a regular expression."""
    names = list(dict.fromkeys(names))
    if pattern == "*" and names:
        return names
    try:
        expression = re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        if pattern in names:
            return [pattern]
        cause = f"{pattern!r} is not a regular expression: {error}"
        raise InputError.of(cause, "Write .* for any text, or * alone for all") from None
    if found := [name for name in names if name == pattern or expression.fullmatch(name)]:
        return found
    raise _Miss.of(f"no {meaning} matches {pattern!r}", suggest(pattern, names))


@dataclass(frozen=True)
class _Edit:
    card: Card
    place: Place
    options: frozenset[str]

    def add(self, process: str, channel: str, name: str, kind: str, value: str) -> None:
        if kind not in (*LOG_KINDS, *SHAPE_KINDS):
            raise InputError.of(f"an edit cannot add the type {kind!r}", "Add lnN, lnU or a shape")
        name = parameter_name(name)
        entry, columns = parse_entry(value, name, kind), self._columns(process, channel)
        line = self._line(name, kind)
        if entry:
            for column in columns:
                _put(line, column, entry, self.options)

    def drop(self, process: str, channel: str, name: str) -> None:
        self._take(process, channel, name)

    def rename(self, process: str, channel: str, old: str, new: str) -> None:
        for source, column, entry in self._take(process, channel, re.escape(old)):
            line = self._line(parameter_name(new), source.kind, source)
            if column in line.entries:
                # Both effects stay, on one parameter.
                self.card.nuisances.append(line := source.emptied(line.name))
            line.entries[column] = entry

    def rename_everywhere(self, old: str, new: str) -> None:
        card, new = self.card, parameter_name(new)
        (old,) = matching(re.escape(parameter_name(old)), card.names(), "parameter above this line")

        def renamed(name: str) -> str:
            return new if name == old else name

        for line in card.nuisances:
            line.name = renamed(line.name)
        for each in card.declarations:
            each.parameter = each.parameter._replace(name=renamed(each.parameter.name))
        for function in card.functions:
            function.arguments = {word: renamed(n) for word, n in function.arguments.items()}
        for names in card.rate_params.values():
            names[:] = map(renamed, names)
        for members in (card.flat, *card.groups.values()):
            if old in members:
                members[new] = members.pop(old)
        card.frozen = set(map(renamed, card.frozen))

    def merge(self, process: str, channel: str, kept: str, merged: str) -> None:
        for source, column, entry in self._take(process, channel, merged):
            _put(self._line(parameter_name(kept), source.kind, source), column, entry, {"addq"})

    def split(self, process: str, channel: str, old: str, *parts: str) -> None:
        for source, column, _ in self._take(process, channel, old):
            for name, value in zip(map(parameter_name, parts[:2]), parts[2:], strict=True):
                if entry := parse_entry(value, name, source.kind):
                    self._line(name, source.kind, source).entries[column] = entry

    def changepdf(self, name: str, kind: str) -> None:
        for line in self._lines(name):
            if not any({line.kind, kind} <= set(family) for family in (LOG_KINDS, SHAPE_KINDS)):
                cause = f"{line.name!r} cannot change from {line.kind} to {kind}"
                raise InputError.of(cause, "Change between lnN and lnU, or between shape types")
            line.kind = kind

    def freeze(self, name: str) -> None:
        self.card.frozen.update(matching(name, self.card.names(), "parameter above this line"))

    def flip(self, process: str, channel: str, name: str) -> None:
        if self.options.isdisjoint(("p2n", "n2p")):
            raise InputError.of("flip has no direction", "Add p2n, n2p or both")
        for line, column, entry in self._take(process, channel, name):
            if line.kind not in LOG_KINDS:
                raise InputError.of(f"{line.name!r} is a {line.kind}", "Flip only lnN or lnU")
            down = entry.factors[0]
            if (down < 1 and "p2n" in self.options) or (down > 1 and "n2p" in self.options):
                entry = entry._replace(value=1 / entry.value, down=entry.down and 1 / entry.down)
            line.entries[column] = entry

    def _columns(self, process: str, channel: str) -> list[Column]:
        channels = set(matching(channel, self.card.observations, "channel"))
        columns = [column for column in self.card.rates if column.channel in channels]
        processes = set(matching(process, (column.process for column in columns), "process there"))
        return [column for column in columns if column.process in processes]

    def _lines(self, pattern: str) -> list[Nuisance]:
        lines = self.card.nuisances
        known = (line.name for line in lines)
        names = set(matching(parameter_name(pattern), known, "nuisance above this line"))
        return [line for line in lines if line.name in names]

    def _take(self, process: str, channel: str, name: str) -> list[tuple[Nuisance, Column, Entry]]:
        """Remove the entries that the three patterns select, and return them."""
        columns = self._columns(process, channel)
        return [
            (line, column, line.entries.pop(column))
            for line in self._lines(name)
            for column in columns
            if column in line.entries
        ]

    def _line(self, name: str, kind: str, source: Nuisance | None = None) -> Nuisance:
        """Return the line of a name and a kind, which is added if there is none."""
        sideband = source.sideband if source else 0.0
        for line in self.card.nuisances:
            if (line.name, line.kind, line.sideband) == (name, kind, sideband):
                return line
        line = Nuisance(place=self.place, name=name, kind=kind, entries={}, sideband=sideband)
        self.card.nuisances.append(line)
        return line


def _put(line: Nuisance, column: Column, entry: Entry, options: Iterable[str]) -> None:
    if column in line.entries and "overwrite" not in options:
        if "addq" not in options:
            cause = f"{line.name!r} already has an entry for {column}"
            raise InputError.of(cause, "End the line with addq or overwrite")
        if line.kind not in LOG_KINDS:
            raise InputError.of(f"{line.kind} entries do not add in quadrature", "Use lnN or lnU")
        entry = _in_quadrature(line.entries[column], entry, column)
    line.entries[column] = entry


def _in_quadrature(first: Entry, second: Entry, column: Column) -> Entry:
    sides = []
    for one, other in zip(first.factors, second.factors, strict=True):
        logs = math.log(one), math.log(other)
        if logs[0] * logs[1] < 0:
            cause = f"the factors {one:g} and {other:g} on {column} go in opposite directions"
            raise InputError.of(cause, "Flip one before adding them in quadrature")
        sides.append(math.exp(min(math.copysign(math.hypot(*logs), sum(logs)), 700)))
    symmetric = first.down is None and second.down is None
    return first._replace(value=sides[1], down=None if symmetric else sides[0])


# Each command's arguments, and the options that may follow them besides ifexists.
_COMMANDS: dict[str, tuple[Callable[..., None], str, tuple[str, ...]]] = {
    "add": (_Edit.add, "PROCESS CHANNEL NAME TYPE VALUE", ("addq", "overwrite")),
    "drop": (_Edit.drop, "PROCESS CHANNEL NAME", ()),
    "rename": (_Edit.rename, "PROCESS CHANNEL OLD NEW", ()),
    "merge": (_Edit.merge, "PROCESS CHANNEL KEPT MERGED", ()),
    "split": (_Edit.split, "PROCESS CHANNEL OLD NEW1 NEW2 VALUE1 VALUE2", ()),
    "changepdf": (_Edit.changepdf, "NAME TYPE", ()),
    "freeze": (_Edit.freeze, "NAME", ()),
    "flip": (_Edit.flip, "PROCESS CHANNEL NAME", ("p2n", "n2p")),
}


def apply_edit(card: Card, place: Place, words: list[str]) -> None:
    """Change a card as the words after `nuisance edit` say."""
    command, *arguments = words or [""]
    if command not in _COMMANDS:
        raise InputError.of(f"{command!r} is not an edit", suggest(command, _COMMANDS))
    action, form, allowed = _COMMANDS[command]
    if command == "rename" and len(arguments) < 4:
        action, form = _Edit.rename_everywhere, "OLD NEW"
    size = len(form.split())
    options = frozenset(arguments[size:])
    if len(arguments) < size or not options <= {*allowed, "ifexists"}:
        remedy = f"Write: nuisance edit {command} {form} [{'|'.join((*allowed, 'ifexists'))}]"
        raise InputError.of(f"this is not the form of {command}", remedy)
    try:
        action(_Edit(card, place, options), *arguments[:size])
    except _Miss as miss:
        if "ifexists" not in options:
            (problem,) = miss.problems
            cause = f"{problem.cause}, and the line does not end with ifexists"
            raise InputError(replace(problem, cause=cause)) from None
