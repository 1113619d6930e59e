"""Samples that can go negative, written so that ROOT's floor at 0 leaves them alone.

Such a sample is raised by a whole number of events, and a second sample with the same factors
takes them away again. The sum is right for every reader, and ours merges the two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from histforge.formats.hs3.document import Entry
from histforge.formats.numbers import is_usable
from histforge.spec import Sample

# A raised bin stays positive until the variations are pulled this far in quadrature.
_REACH = 5
# ROOT takes the square root of the content for an error of exactly 0.
NO_ERROR = 1e-30


def offset_for(sample: Sample) -> list[float]:
    """Return what to add to the bins that are within one σ of 0; nothing if none is."""
    if sample.floor is not None or any(morph.curve.multiplies for morph in sample.morphs):
        return []
    offset = []
    for index, nominal in enumerate(sample.nominal):
        sides = ((morph.low[index], morph.high[index]) for morph in sample.morphs)
        spread = math.hypot(*(max(abs(low - nominal), abs(high - nominal)) for low, high in sides))
        is_near = sample.morphs and spread > nominal
        offset.append(float(math.ceil(_REACH * spread - nominal)) if is_near else 0.0)
    return offset if any(offset) else []


def split(written: dict[str, Any], offset: list[float], name: str) -> dict[str, Any]:
    """Raise a sample's JSON in place, and return the sample that cancels the offset."""
    histosys = [each["data"] for each in written["modifiers"] if each["type"] == "histosys"]
    for data in (written["data"], *(side for sides in histosys for side in sides.values())):
        data["contents"] = list(plus(data["contents"], offset))
    factors = [each for each in written["modifiers"] if each["type"] != "histosys"]
    data = {"contents": [0.0 - each for each in offset]}
    if "errors" in written["data"]:
        data["errors"] = [min(error, NO_ERROR) for error in written["data"]["errors"]]
    return {"name": name, "data": data, "modifiers": factors}


def cancellations(channel: Entry, pairs: dict[str, str]) -> dict[str, tuple[float, ...]]:
    """Return, for each raised sample of a channel, the contents of the one that cancels it."""
    contents = {each.get("name"): each["data"]["contents"] for each in channel.value["samples"]}
    for pair in pairs.items():
        if len({len(contents.get(name, ())) for name in pair}) > 1 or pair[1] in pairs:
            cause = (
                f"the samples {pair[0]!r} and {pair[1]!r} are two parts of one, but do not match"
            )
            raise channel.refusal(cause, "Change or remove both, or their entry under 'offsets'")
        if not is_usable(contents.get(pair[1], ())):
            raise channel.refusal(
                f"sample {pair[1]!r} has a yield that is not finite", "Correct it"
            )
    return {name: tuple(contents[other]) for name, other in pairs.items() if name in contents}


def plus(values: Sequence[float], offset: Sequence[float]) -> tuple[float, ...]:
    """Return the sum bin by bin."""
    return tuple(value + each for value, each in zip(values, offset, strict=True))
