"""A check that joined cards mean the same to us as the card that combineCards.py writes.

That script does not apply a card's edits. It moves them to the end of the joined card, in another
order, and rewrites their patterns. So an edit may reach other cards or miss its own, and nothing
shows which of the two models the author wants.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from histforge.errors import HistforgeWarning, InputError
from histforge.formats.datacard.card import KEEP_NAMES, SHAPE_KINDS, Card, Column, Entry, Line, Part
from histforge.formats.datacard.edits import apply_edit
from histforge.formats.datacard.patterns import combine_matches
from histforge.formats.datacard.statements import parse_card

_MOVED = "combineCards.py moves every edit to the end of the joined card and sorts them"
_REMEDY = (
    "Write the edit's result into the lines above it. Or else give * as the channel of a card that "
    "has only one, and repeat an edit that names no channel in every card"
)


def check_joined_edits(parts: Sequence[Part]) -> None:
    """Refuse cards whose edits or repeated lines would act otherwise after combineCards.py."""
    if len(parts) == 1 and parts[0].label == KEEP_NAMES:
        return
    with warnings.catch_warnings(action="ignore", category=HistforgeWarning):
        unedited = [part._replace(card=_without_edits(part.card)) for part in parts]
    for _, card in unedited:
        _check_repeats(card)
    moved = {_as_moved(edit.words, part): edit for part in parts for edit in part.card.edits}
    if not moved:
        return
    joined = _merged(unedited)
    for words in sorted(moved, key=lambda words: (len(words), " ".join(words)), reverse=True):
        try:
            apply_edit(joined, moved[words].place, list(words), is_moved=True)
        except InputError as error:
            cause = f"{_MOVED}, and there {error.problems[0].cause}"
            raise moved[words].place.error(cause, _REMEDY) from None
    ours, theirs = _effects(_merged(parts)), _effects(joined)
    if differing := sorted(name for name, *_ in (ours - theirs) + (theirs - ours)):
        cause = f"{_MOVED}, and there they have another effect on {differing[0]!r}"
        raise _culprit(list(moved.values()), differing).place.error(cause, _REMEDY)


def _without_edits(card: Card) -> Card:
    return parse_card(card.content, card.place.file, with_edits=False) if card.edits else card


def _check_repeats(card: Card) -> None:
    first: dict[str, int] = {}
    for line in card.nuisances:
        if line.name in first:
            cause = f"combineCards.py keeps only this {line.name!r}, not line {first[line.name]}"
            raise line.place.error(cause, "Join the two lines into one")
        if line.entries:
            first[line.name] = line.place.line


def _as_moved(words: list[str], part: Part) -> tuple[str, ...]:
    """Return the words of an edit as the script writes them."""
    if words[0] in ("changepdf", "freeze") or len(words) == 3:
        return tuple(words)
    command, process, channel, *rest = words
    own = list(part.card.observations)
    prefix = part.channel_names()[own[0]]
    if len(own) > 1:
        prefix = prefix.removesuffix(own[0])
    if "*" in (process, channel) and "ifexists" not in rest:
        rest.append("ifexists")
    if channel == "*":
        channel = f"({'|'.join(own)})" if len(own) > 1 else ""
    if process == "*":
        process = f"({'|'.join(dict.fromkeys(column.process for column in part.card.rates))})"
    return command, process, prefix + channel, *rest


def _merged(parts: Sequence[Part]) -> Card:
    """Return one card with all that edits can see or change, and the channels' joined names."""
    first = parts[0].card
    merged = Card(
        place=first.place,
        observation_place=first.observation_place,
        observations={},
        rates={},
        signals=frozenset(),
        shapes={},
    )
    for part in parts:
        card, names = part.card, part.channel_names()
        columns = {column: Column(names[column.channel], column.process) for column in card.rates}
        merged.observations |= dict.fromkeys(names.values())
        merged.rates |= {columns[column]: rate for column, rate in card.rates.items()}
        for line in card.nuisances:
            entries = {columns[column]: entry for column, entry in line.entries.items()}
            merged.nuisances.append(replace(line, entries=entries))
        merged.declarations += map(replace, card.declarations)
        merged.functions += map(replace, card.functions)
        merged.flat |= card.flat
        merged.frozen |= card.frozen
    return merged


def _effects(card: Card) -> Counter[tuple[str, object]]:
    """Return by name all that edits can change, to the digits that their order leaves alone."""
    entries = [
        (line.name, (line.kind, column, _described(entry, line.kind)))
        for line in card.nuisances
        for column, entry in line.entries.items()
    ]
    declared = [(each.parameter.name, each.place) for each in card.declarations]
    return Counter([*entries, *declared, *((name, "frozen") for name in card.frozen)])


def _described(entry: Entry, kind: str) -> str:
    down, up = entry.factors
    return f"{down:.9g}/{up:.9g} {entry.template if kind in SHAPE_KINDS else ''}"


def _culprit(edits: list[Line], names: list[str]) -> Line:
    """Return the first edit that selects one of the names, or else the first of all."""
    for edit in edits:
        patterns = (word for word in edit.words[1:] if word != "*")
        if any(combine_matches(pattern, name) for pattern in patterns for name in names):
            return edit
    return edits[0]
