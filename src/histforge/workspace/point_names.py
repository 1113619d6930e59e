"""The values, such as masses, that the name of a signal point holds."""

from __future__ import annotations

import re

_DIGITS = r"(?:\d+(?:[p.]\d+)?|\.\d+)(?:[eE][+-]?\d{1,2})?"
_BARE = re.compile(rf"(?P<sign>[+-]|minus|neg)?(?P<digits>{_DIGITS})(?:GeV)?", re.A)
_LABELLED = re.compile(rf"(?:\w+=|[A-Za-z]*?(?![+-])){_BARE.pattern}", re.A)
# A hyphen after a word may be a sign or a separator, and other units cannot be compared.
_UNCLEAR = re.compile(
    rf"[A-Za-z]+[+-]{_DIGITS}|[A-Za-z]*[+-]?{_DIGITS}(?:,\d+|em\d+|[MT]eV|[npf]s|[mc]m|%)", re.A
)
_INDEXED_LABEL = re.compile(r"[A-Za-z]+(?<!minus)(?<!neg)(\d\d?)", re.A)
_LONGEST_WORD = 100


def values_in(name: str) -> tuple[float | str, ...]:
    """Return the numbers between a name's underscores: 400 and 12.5 for C1N2_m400_12p5.

    A word that could be read as several numbers stays text, so that the others keep their places.
    """
    words = name.replace("\N{MINUS SIGN}", "-").split("_")
    words = [word for word in words if len(word) <= _LONGEST_WORD]
    labels = _labels_among(words)
    values: list[float | str] = []
    for index, word in enumerate(words):
        if index in labels:
            continue
        if match := _BARE.fullmatch(word) or _LABELLED.fullmatch(word):
            sign = 1 if match["sign"] in (None, "+") else -1
            values.append(sign * float(match["digits"].replace("p", ".")))
        elif _UNCLEAR.fullmatch(word):
            values.append(word)
    return tuple(values)


def _labels_among(words: list[str]) -> set[int]:
    """Return the places of words that name the next number, as m1 does in m1_400."""
    digits = {
        index: len(match[1])
        for index, word in enumerate(words[:-1])
        if (match := _INDEXED_LABEL.fullmatch(word)) and _BARE.fullmatch(words[index + 1])
    }
    # Beside a label with one digit, one with two is a label too: m0_500_m12_300.
    return set(digits) if 1 in digits.values() else set()
