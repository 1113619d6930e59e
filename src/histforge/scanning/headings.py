"""What the headings of a table of signals or of cross sections mean."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

NORM, CROSS_SECTION = "norm_uncertainty", "cross_section"
_SYNONYMS = {
    "xsec": CROSS_SECTION,
    "norm_unc": NORM,
    **dict.fromkeys(("unc", "uncertainties", "yield_unc", "yield_uncertainty"), "uncertainty"),
}
_UNCERTAINTY_SUFFIX = re.compile(r"[\s_]unc(?:ertainty)?$", re.I)
_BIN_SUFFIX = re.compile(r"\[\s*+(\d{1,9})\s*+\]$")
_BIN_IN_OTHER_NOTATION = re.compile(r"[\W_]*+(?:(?:bin|b|yield)[\W_]*+)?\d++[\W_]*+")
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_UNCERTAINTY_WORD = re.compile(
    r"(rel|abs|mc|norm|tot|total|stat|syst?|std|sr|yield|[xy])?"
    r"(unc|uncert\w*|errs?|errors?|stats?|statistical|syst?|systematics?|sd|std|std?dev|sigma)"
    r"|variance|sumw|dy|dyield",
)
_UNCERTAINTY_SIGN = re.compile(r"±|\+/?-|σ")


class BinHeading(NamedTuple):
    """The parts of a heading such as "SR[0] unc". `bin` is None if it has no index."""

    channel: str
    bin: int | None
    is_uncertainty: bool


def keyword(heading: object) -> str:
    """Return a heading as it is compared with those that have a meaning of their own."""
    key = re.sub(r"[\s-]+", "_", str(heading).strip().lower())
    return _SYNONYMS.get(key, key)


def headings_of(bins: Mapping[str, int]) -> list[str]:
    """Return the heading of every bin."""
    return [f"{channel}[{index}]" for channel, count in bins.items() for index in range(count)]


def split_heading(heading: str) -> BinHeading:
    """Return the channel and the bin that a heading names, if it is a bin's."""
    suffix = _UNCERTAINTY_SUFFIX.search(heading)
    rest = heading[: suffix.start()].rstrip("_ \t") if suffix else heading
    index = _BIN_SUFFIX.search(rest)
    channel = rest[: index.start()].rstrip() if index else rest
    return BinHeading(channel, int(index[1]) if index else None, bool(suffix))


def suggests_bin(heading: str, channel: str) -> bool:
    """Return whether a heading reads as a bin of a channel in another notation, as "SR bin 1"."""
    rest = heading.lower().removeprefix(channel.lower())
    return len(rest) < len(heading) and bool(_BIN_IN_OTHER_NOTATION.fullmatch(rest))


def suggests_uncertainty(heading: str) -> bool:
    """Return whether a heading reads as that of an uncertainty, and so is no mass or the like."""
    words = (word.lower() for word in (*_WORDS.findall(heading), heading))
    return bool(_UNCERTAINTY_SIGN.search(heading)) or any(map(_UNCERTAINTY_WORD.fullmatch, words))
