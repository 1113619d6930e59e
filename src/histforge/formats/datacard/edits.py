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
from histforge.formats.datacard.patterns import NoMatchError, combine_matches, matching


@dataclass(frozen=True)
class _Edit:
    """One edit. It is refused where Combine would silently do something else than it says.

    Attributes:
        is_moved: Whether combineCards.py wrote it. Then only what Combine selects counts.
    """

    card: Card
    place: Place
    options: frozenset[str]
    is_moved: bool

    def add(self, process: str, channel: str, name: str, kind: str, value: str) -> None:
        if kind not in (*LOG_KINDS, *SHAPE_KINDS):
            raise InputError.of(f"an edit cannot add the type {kind!r}", "Add lnN, lnU or a shape")
        name = parameter_name(name)
        entry, columns = parse_entry(value, name, kind), self._columns(process, channel)
        if entry:
            for column in columns:
                self._add_entry(name, kind, column, entry, self.options)

    def drop(self, process: str, channel: str, name: str) -> None:
        self._take(self._columns(process, channel), name)

    def rename(self, process: str, channel: str, old: str, new: str) -> None:
        columns, new = self._columns(process, channel), parameter_name(new)
        kinds = {line.kind for line in self._lines(re.escape(old))}
        for line in self.card.nuisances:
            if line.name == new and line.kind in kinds:
                for column in filter(line.entries.__contains__, columns):
                    cause = f"Combine would erase the entry that {new!r} has for {column}"
                    raise InputError.of(cause, "Drop that entry first, or use merge to keep both")
        for source, column, entry in self._take(columns, re.escape(old)):
            _check_first_renaming(source, entry)
            _put(self._line(new, source.kind, column, source.sideband), column, entry, ())

    def rename_everywhere(self, old: str, new: str) -> None:
        card, new = self.card, parameter_name(new)
        if old in self._free_parameters():
            cause = f"Combine does not rename a rateParam, extArg or flatParam such as {old!r}"
            raise InputError.of(cause, "Change the name on its own lines")
        self._select(re.escape(old), card.names(), "parameter above this line")
        shapes = [line for line in card.nuisances if line.kind in SHAPE_KINDS]
        taken = {column for line in shapes if line.name == new != old for column in line.entries}
        for line in shapes:
            for column, entry in line.entries.items() if line.name == old else ():
                _check_first_renaming(line, entry)
                if column in taken:
                    cause = f"Combine would use the histograms of {old!r} twice for {column}"
                    raise InputError.of(cause, f"Drop the entry that {new!r} has there")

        def renamed(name: str) -> str:
            return new if name == old else name

        for line in card.nuisances:
            line.name = renamed(line.name)
        for each in card.declarations:
            each.parameter = each.parameter._replace(name=renamed(each.parameter.name))
        for function in card.functions:
            function.arguments = {word: renamed(n) for word, n in function.arguments.items()}
        for members in card.groups.values():
            if old in members:
                members[new] = members.pop(old)
        card.frozen = set(map(renamed, card.frozen))

    def merge(self, process: str, channel: str, kept: str, merged: str) -> None:
        kept = parameter_name(kept)
        for source, column, entry in self._take_factors(process, channel, merged, [kept]):
            self._add_entry(kept, source.kind, column, entry, {"addq"})

    def split(self, process: str, channel: str, old: str, *parts: str) -> None:
        names = [parameter_name(name) for name in parts[:2]]
        for source, column, _ in self._take_factors(process, channel, old, names):
            for name, value in zip(names, parts[2:], strict=True):
                if entry := parse_entry(value, name, source.kind):
                    self._add_entry(name, source.kind, column, entry, {"overwrite"})

    def changepdf(self, name: str, kind: str) -> None:
        for line in self._lines(name):
            if not any({line.kind, kind} <= set(family) for family in (LOG_KINDS, SHAPE_KINDS)):
                cause = f"{line.name!r} cannot change from {line.kind} to {kind}"
                raise InputError.of(cause, "Change between lnN and lnU, or between shape types")
            line.kind = kind

    def freeze(self, name: str) -> None:
        free = self._free_parameters()
        anchored = name if name == "*" else f"^{name}$"
        found = self._select(
            name, [*self.card.names(), *free], "parameter above this line", anchored
        )
        frozen = [each for each in found if each in free] or found
        if spared := [each for each in found if each not in frozen]:
            self.place.warn(
                f"{spared[0]!r} is not frozen: as in Combine, a pattern that matches a rateParam, "
                "extArg or flatParam freezes only those",
                "Freeze the others on a line of their own",
            )
        self.card.frozen.update(frozen)

    def flip(self, process: str, channel: str, name: str) -> None:
        if self.options.isdisjoint(("p2n", "n2p")):
            raise InputError.of("flip has no direction", "Add p2n, n2p or both")
        for line, column, entry in self._take_factors(process, channel, name, []):
            down = entry.factors[0]
            if (down < 1 and "p2n" in self.options) or (down > 1 and "n2p" in self.options):
                entry = entry._replace(value=1 / entry.value, down=entry.down and 1 / entry.down)
            line.entries[column] = entry

    def _free_parameters(self) -> list[str]:
        card = self.card
        declared = [each.parameter.name for each in card.declarations if each.kind != "param"]
        return [*declared, *card.flat, *(function.name for function in card.functions)]

    def _select(
        self, pattern: str, names: Iterable[str], meaning: str, in_combine: str = ""
    ) -> list[str]:
        """Return the names that match a pattern, which Combine may spell in another way."""
        found = matching(pattern, names, meaning)
        missed = [name for name in found if not combine_matches(in_combine or pattern, name)]
        if missed and not self.is_moved:
            cause = f"in Combine the regular expression {pattern!r} would miss {missed[0]!r}"
            raise InputError.of(cause, f"Write {re.escape(missed[0])}, before any shorter choice")
        return [name for name in found if name not in missed]

    def _columns(self, process: str, channel: str) -> list[Column]:
        # In a channel, and only there, + stands for itself.
        channels = set(self._select(channel.replace("+", r"\+"), self.card.observations, "channel"))
        columns = [column for column in self.card.rates if column.channel in channels]
        processes = set(self._select(process, (c.process for c in columns), "process there"))
        return [column for column in columns if column.process in processes]

    def _lines(self, pattern: str) -> list[Nuisance]:
        lines = self.card.nuisances
        names = set(
            self._select(pattern, (line.name for line in lines), "nuisance above this line")
        )
        return [line for line in lines if line.name in names]

    def _take(self, columns: list[Column], name: str) -> list[tuple[Nuisance, Column, Entry]]:
        """Remove the entries that the matching lines have in some columns, and return them."""
        return [
            (line, column, line.entries.pop(column))
            for line in self._lines(name)
            for column in columns
            if column in line.entries
        ]

    def _take_factors(
        self, process: str, channel: str, name: str, targets: list[str]
    ) -> list[tuple[Nuisance, Column, Entry]]:
        """Take entries that must be log-normal, from other lines than those they are to go to."""
        taken = self._take(self._columns(process, channel), name)
        for line, _, _ in taken:
            if line.kind not in LOG_KINDS:
                raise InputError.of(f"{line.name!r} is a {line.kind}", "Do this only to lnN or lnU")
            if line.name in targets:
                cause = f"{line.name!r} is both the old and a new name, so Combine would erase it"
                raise InputError.of(cause, "Choose another name or a narrower pattern")
        return taken

    def _add_entry(
        self, name: str, kind: str, column: Column, entry: Entry, options: Iterable[str]
    ) -> None:
        if entry.value == 1 and entry.down is None:
            cause = f"Combine ignores an edit that adds the {kind} {name!r} with the value 1"
            raise InputError.of(cause, "Give the shape a line of its own, or remove the edit")
        own = [line for line in self.card.nuisances if line.name == name]
        if own and all(line.kind != kind for line in own):
            raise InputError.of(f"{name!r} is already a {own[0].kind}", "Use that type, or rename")
        _put(self._line(name, kind, column), column, entry, options)

    def _line(self, name: str, kind: str, column: Column, sideband: float = 0.0) -> Nuisance:
        """Return the last line of a name and a kind, which is added if there is none."""
        key = (name, kind, sideband)
        lines = [n for n in self.card.nuisances if (n.name, n.kind, n.sideband) == key]
        if self.is_moved:  # The lines of several cards are one line there.
            lines.sort(key=lambda line: column in line.entries)
        if not lines:
            lines = [
                Nuisance(place=self.place, name=name, kind=kind, entries={}, sideband=sideband)
            ]
            self.card.nuisances += lines
        return lines[-1]


def _check_first_renaming(line: Nuisance, entry: Entry) -> None:
    if line.kind in SHAPE_KINDS and entry.template != line.name:
        cause = f"the shape {entry.template!r} is renamed twice, so Combine loses its histograms"
        raise InputError.of(cause, "Rename it in one step")


def _put(line: Nuisance, column: Column, entry: Entry, options: Iterable[str]) -> None:
    if column in line.entries and "overwrite" not in options:
        if "addq" not in options:
            cause = f"{line.name!r} already has an entry for {column}"
            raise InputError.of(cause, "End the line with addq or overwrite")
        if line.kind not in LOG_KINDS:
            raise InputError.of(f"{line.kind} entries do not add in quadrature", "Use lnN or lnU")
        entry = _in_quadrature(line.entries[column], entry, column)
    # The histograms of a renamed shape keep their old name.
    line.entries[column] = entry._replace(template=line.entries.get(column, entry).template)


def _in_quadrature(first: Entry, second: Entry, column: Column) -> Entry:
    sides = []
    for one, other in zip(first.factors, second.factors, strict=True):
        logs = math.log(one), math.log(other)
        if logs[0] * logs[1] < 0:
            cause = f"the factors {one:g} and {other:g} on {column} go in opposite directions"
            raise InputError.of(cause, "Flip one before adding them in quadrature")
        if one == 1 < other:
            cause = f"Combine would add the factor {other:g} to 1 on {column} as 1/{other:g}"
            raise InputError.of(cause, "Write the entry that is meant, with overwrite")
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


def apply_edit(card: Card, place: Place, words: list[str], is_moved: bool = False) -> None:
    """Change a card as the words after `nuisance edit` say, in it or after combineCards.py."""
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
        action(_Edit(card, place, options, is_moved), *arguments[:size])
    except NoMatchError as miss:
        if not ("ifexists" in options or is_moved):
            (problem,) = miss.problems
            cause = f"{problem.cause}, and the line does not end with ifexists"
            raise InputError(replace(problem, cause=cause)) from None
