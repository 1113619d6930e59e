"""One or more cards to a Spec."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from histforge.errors import InputError, suggest
from histforge.formats.datacard import mc_stats
from histforge.formats.datacard.card import Card, Faults, Part
from histforge.formats.datacard.channels import Channels
from histforge.formats.datacard.joined_edits import check_joined_edits
from histforge.formats.datacard.parameters import Parameters
from histforge.formats.datacard.patterns import matching
from histforge.formats.datacard.templates import Templates
from histforge.formats.histograms import HistogramFiles
from histforge.spec import Channel, Spec

POI = "r"


@dataclass(frozen=True, kw_only=True)
class Options:
    """How cards become a model. The fields are the arguments of `load_datacards`."""

    mass: float | None = None
    basedir: str | os.PathLike[str] | None = None
    keywords: Mapping[str, object] = field(default_factory=dict)
    split_signals: bool | Mapping[str, str] = False
    masks: Sequence[str] = ()
    freeze: Sequence[str] = ()
    freeze_groups: Sequence[str] = ()

    def placeholders(self) -> dict[str, str]:
        """Return the text of $MASS and of the user's keywords."""
        for word in {"PROCESS", "CHANNEL", "SYSTEMATIC", "MASS"}.intersection(self.keywords):
            raise InputError.of(f"${word} is not a free keyword", "Choose another word")
        values = {word: str(value) for word, value in self.keywords.items()}
        if self.mass is not None:
            if not math.isfinite(self.mass):
                raise InputError.of(f"the mass is {self.mass}", "Give a finite number")
            values["MASS"] = str(float(self.mass)).removesuffix(".0")
        return values

    def folders(self, card: Card) -> list[Path]:
        """Return where a card's relative paths may start from."""
        if self.basedir is not None:
            return [Path(self.basedir)]
        # combineCards.py writes paths that start from where it was run.
        return [Path(card.place.file).parent, Path()]


def join(parts: Sequence[Part], options: Options, source: str) -> Spec:
    """Return the model of cards, in which equal names are one parameter."""
    cards = [part.card for part in parts]
    strengths = _strengths(cards, options.split_signals)
    placeholders, masked = options.placeholders(), _masked(parts, options.masks)
    check_joined_edits(parts)
    parameters = Parameters(cards, strengths.values(), options.mass)
    groups = _groups(cards, parameters)
    faults = Faults()
    channels: list[Channel] = []
    with HistogramFiles() as files:
        for part in parts:
            templates = Templates(part.card, files, options.folders(part.card), placeholders)
            lowering = Channels(templates, parameters, strengths, faults)
            for channel, name in part.channel_names().items():
                if name not in masked and (lowered := lowering.lower(channel, name)):
                    channels.append(lowered)
            if lowering.bin_parameters:
                groups.setdefault(mc_stats.GROUP, []).extend(lowering.bin_parameters)
    faults.raise_any()

    frozen = _frozen(cards, parameters, groups, options)
    used = {name for channel in channels for each in channel.samples for name in each.parameters}
    if not masked:
        _warn_of_unused(cards, used)
    return Spec(
        channels=tuple(channels),
        parameters=tuple(
            parameter._replace(fixed=True) if name in frozen else parameter
            for name, parameter in parameters.defined.items()
            if name in used
        ),
        constraints={name: term for name, term in parameters.constraints.items() if name in used},
        groups={group: tuple(n for n in names if n in used) for group, names in groups.items()},
        poi=next((name for name in strengths.values() if name in used), POI),
        source=source,
    )


def _strengths(cards: Sequence[Card], split: bool | Mapping[str, str]) -> dict[str, str]:
    """Return the parameter that scales each signal process. Those that no map names have none."""
    is_signal: dict[str, bool] = {}
    for card in cards:
        for process in dict.fromkeys(column.process for column in card.rates):
            if is_signal.setdefault(process, process in card.signals) != (process in card.signals):
                cause = f"{process!r} is a signal in one card and a background in another"
                raise card.place.error(cause, "Give it numbers on one side of 0, or two names")
    signals = [process for process in is_signal if is_signal[process]]
    if not (split and isinstance(split, Mapping)):
        return {process: f"{POI}_{process}" if split else POI for process in signals}
    strengths: dict[str, str] = {}
    for pattern, name in split.items():
        if not isinstance(name, str) or not name or name[0].isdecimal():
            cause = f"{name!r} is not the name of a signal strength"
            raise InputError.of(cause, "Give a name, or leave the signal out to keep it unscaled")
        for process in matching(pattern, signals, "signal process"):
            strengths.setdefault(process, name)
    return strengths


def _masked(parts: Sequence[Part], patterns: Sequence[str]) -> set[str]:
    names: dict[str, None] = {}
    for part in parts:
        for name in part.channel_names().values():
            if name in names:
                cause = f"two cards have a channel called {name!r}"
                remedy = "Give each card its own label, as LABEL=FILE"
                raise InputError.of(cause, remedy, file=part.card.place.file)
            names[name] = None
    masked = _selected(patterns, names, "channel")
    if len(masked) == len(names):
        raise InputError.of("every channel is masked", "Leave at least one")
    return masked


def _groups(cards: Sequence[Card], parameters: Parameters) -> dict[str, list[str]]:
    # A line with no effect defines no parameter, but a group may still name it.
    known = {name for card in cards for name in card.names()}.union(parameters.defined)
    faults = Faults()
    groups: dict[str, dict[str, None]] = {}
    for card in cards:
        for group, members in card.groups.items():
            groups.setdefault(group, {}).update(dict.fromkeys(members))
            faults.problems += [
                place.problem(f"the member {name!r} is not a parameter", suggest(name, known))
                for name, place in members.items()
                if name not in known
            ]
    faults.raise_any()
    return {group: list(members) for group, members in groups.items()}


def _frozen(
    cards: Sequence[Card], parameters: Parameters, groups: dict[str, list[str]], options: Options
) -> set[str]:
    frozen = _selected(options.freeze, parameters.defined, "parameter")
    frozen.update(*(groups[name] for name in _selected(options.freeze_groups, groups, "group")))
    return frozen.union(*(card.frozen for card in cards))


def _selected(patterns: Iterable[str], names: Collection[str], meaning: str) -> set[str]:
    return {name for pattern in patterns for name in matching(pattern, names, meaning)}


def _warn_of_unused(cards: Sequence[Card], used: set[str]) -> None:
    for card in cards:
        lines = {d.parameter.name: d.place for d in card.declarations if d.kind == "param"}
        for name, place in (card.flat | lines).items():
            if name not in used:
                remedy = "Check its spelling against the rateParam or extArg that it is meant for"
                place.warn(f"{name!r} acts on no process, so this line has no effect", remedy)
