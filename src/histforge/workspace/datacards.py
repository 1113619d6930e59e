"""Datacards with the choices that Combine takes on its command lines."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

from histforge.errors import InputError
from histforge.formats.datacard import KEEP_NAMES, Options, Part, parse_card, read_parts
from histforge.formats.names import as_names
from histforge.formats.text import Source, collector_paused, name_of, read_bytes
from histforge.workspace.workspace import Workspace

_LABELLED = re.compile(r"([\w.+-]+)=(.+)", re.DOTALL)


def load_datacards(
    *cards: Source | tuple[str, Source],
    mass: float | None = None,
    basedir: str | os.PathLike[str] | None = None,
    keywords: Mapping[str, object] | None = None,
    split_signals: bool | Mapping[str, str] = False,
    masks: str | Iterable[str] = (),
    freeze: str | Iterable[str] = (),
    freeze_groups: str | Iterable[str] = (),
) -> Workspace:
    """Read one Combine datacard, or join several as combineCards.py does.

    Names in `split_signals`, `masks`, `freeze` and `freeze_groups` may be regular expressions.

    Args:
        cards: Paths or streams, each perhaps labelled as "label=path" or (label, source). Several
            cards get the labels ch1, ch2... by default. A card's only channel is renamed to the
            label, several get it as a prefix, and the label "." keeps their names.
        mass: The value of $MASS, and of MH in formulas.
        basedir: Where the paths in the cards start from; by default each card's own folder.
        keywords: The values of other placeholders: {"ERA": 2018} for $ERA.
        split_signals: True gives each signal process the strength `r_<process>` in place of `r`.
            A mapping gives the name for each process, and leaves any other signal unscaled. The
            first one is the default POI.
        masks: Channels to leave out. Their histograms are not read.
        freeze: Parameters to fix at their starting values.
        freeze_groups: Groups whose members to fix.
    """
    if not cards:
        raise InputError.of("no datacard is given", "Give at least one")
    options = Options(
        mass=mass,
        basedir=basedir,
        keywords=keywords or {},
        split_signals=split_signals,
        masks=as_names(masks),
        freeze=as_names(freeze),
        freeze_groups=as_names(freeze_groups),
    )
    parts = []
    with collector_paused():
        for index, card in enumerate(cards, 1):
            label, source = _labelled(card, f"ch{index}" if len(cards) > 1 else KEEP_NAMES)
            parts.append(Part(label, parse_card(read_bytes(source), name_of(source))))
        return Workspace(read_parts(parts, options))


def _labelled(card: Source | tuple[str, Source], default: str) -> tuple[str, Source]:
    if isinstance(card, tuple):
        return card
    if isinstance(card, str) and not os.path.exists(card) and (found := _LABELLED.fullmatch(card)):
        return found[1], found[2]
    return default, card
