"""One sample of a pyhf workspace: its checks and its neutral form."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from histforge.formats.names import components
from histforge.formats.numbers import Report, check_numbers, is_usable
from histforge.spec import BinFactors, Morph, Sample, Scale


@dataclass(slots=True)
class ReadSample:
    """A sample with what its parameters need to know of it.

    Attributes:
        entry: The sample's JSON. Holding it keeps its `id`, the key of the cache, unique.
        names: The modifiers' names, by type.
        uncertainties: The absolute uncertainties of each shapesys and staterror.
        renumbered: Variants of the sample whose staterror components start past 0.
    """

    entry: dict[str, Any]
    sample: Sample
    names: dict[str, set[str]]
    uncertainties: dict[str, list[float]]
    renumbered: dict[tuple[int, ...], Sample] = field(default_factory=dict)


def read_sample(entry: dict[str, Any], channel: str, pointer: str, report: Report) -> ReadSample:
    """Check and convert a sample that fits the schema."""
    nominal = tuple(entry["data"])
    owner = f"sample {entry['name']!r} of channel {channel!r}"
    morphs, scales, factors, bin_factors = [], [], [], []
    names: dict[str, set[str]] = {}
    uncertainties = {}
    numbers = list(nominal)
    lengths = {len(nominal)}
    for modifier in entry["modifiers"]:
        name, kind, data = modifier["name"], modifier["type"], modifier["data"]
        names.setdefault(kind, set()).add(name)
        if kind == "histosys":
            low, high = tuple(data["lo_data"]), tuple(data["hi_data"])
            morphs.append(Morph(name, low, high))
            lengths.update((len(low), len(high)))
            numbers += low + high
        elif kind == "normsys":
            scales.append(Scale(name, data["lo"], data["hi"]))
        elif kind in ("normfactor", "lumi"):
            factors.append(name)
        else:
            labels = components(name, 0, len(nominal))
            bin_factors.append(BinFactors(name, labels, kind, tuple(data or ())))
            if data is not None:
                uncertainties[name] = data
                lengths.add(len(data))
                numbers += data
    scale_factors = [factor for scale in scales for factor in scale[1:3]]
    if (
        len(lengths) > 1
        or sum(map(len, names.values())) < len(entry["modifiers"])
        or not is_usable(numbers + scale_factors)
        or min(scale_factors, default=0) < 0
    ):
        _locate_problems(entry, owner, pointer, report)
    sample = Sample(
        name=entry["name"],
        nominal=nominal,
        morphs=tuple(morphs),
        scales=tuple(scales),
        factors=tuple(factors),
        bin_factors=tuple(bin_factors),
    )
    return ReadSample(entry, sample, names, uncertainties)


def _locate_problems(entry: dict[str, Any], owner: str, pointer: str, report: Report) -> None:
    check_numbers(entry["data"], f"{pointer}/data", owner, report)
    seen = set()
    for index, modifier in enumerate(entry["modifiers"]):
        kind, data, here = modifier["type"], modifier["data"], f"{pointer}/modifiers/{index}"
        label = f"{kind} {modifier['name']!r}"
        if label in seen:
            report(here, f"{label} appears twice on {owner}", "Merge the two, or rename one")
        seen.add(label)
        label = f"{label} on {owner}"
        if kind == "normsys":
            for side, factor in data.items():
                if not is_usable([factor]) or factor < 0:
                    cause = f"{label} has the factor {str(factor)[:24]}"
                    remedy = "Give a finite factor of 0 or more; a histosys can change a sign"
                    report(f"{here}/data/{side}", cause, remedy)
        elif data is not None:
            lists = {f"/{key}": data[key] for key in data} if kind == "histosys" else {"": data}
            for key, values in lists.items():
                check_numbers(values, f"{here}/data{key}", label, report)
                if len(values) != len(entry["data"]):
                    cause = f"{label} has {len(values)} values for {len(entry['data'])} bins"
                    report(f"{here}/data{key}", cause, "Give one value per bin")
