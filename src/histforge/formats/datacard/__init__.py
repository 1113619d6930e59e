"""Datacards of CMS Combine, with counts or with histograms (arXiv:2404.06614)."""

from __future__ import annotations

import os
from collections.abc import Sequence

from histforge.formats.base import Reading
from histforge.formats.datacard.card import KEEP_NAMES, Part
from histforge.formats.datacard.joining import Options, join
from histforge.formats.datacard.statements import parse_card
from histforge.formats.lowered import SpecReading

__all__ = ["KEEP_NAMES", "Options", "Part", "parse_card", "read_datacard", "read_parts"]


def read_parts(parts: Sequence[Part], options: Options) -> Reading:
    """Return the reading of parsed cards that form one model."""
    file = " + ".join(filter(None, (part.card.place.file for part in parts)))
    return SpecReading("datacard", file, {"datacard": join(parts, options, file)})


def read_datacard(
    content: bytes, file: str, basedir: str | os.PathLike[str] | None, mass: float | None
) -> Reading:
    """Return the reading of a single card."""
    part = Part(KEEP_NAMES, parse_card(content, file))
    return read_parts([part], Options(basedir=basedir, mass=mass))
