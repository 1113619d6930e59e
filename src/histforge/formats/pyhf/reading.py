"""A whole pyhf workspace: every check beyond the schema, and its Spec."""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from histforge.errors import HistforgeWarning, InputError, Problem, suggest
from histforge.formats import schema
from histforge.formats.base import Reading, read_again
from histforge.formats.names import components
from histforge.formats.numbers import check_numbers
from histforge.formats.pyhf.parameters import Family, ReadChannel, Resolved, find_families, resolve
from histforge.formats.pyhf.samples import ReadSample, read_sample
from histforge.spec import Channel, Sample, Spec

_VALID_SAMPLE = {"name": "", "data": [0], "modifiers": []}


class PyhfReading(Reading):
    """A checked pyhf workspace."""

    format = "pyhf"

    def __init__(self, document: dict[str, Any], file: str, parent: Self | None = None) -> None:
        super().__init__(document, file)
        self._problems: list[Problem] = []
        self._samples: dict[int, ReadSample] = dict(parent._samples) if parent else {}
        self._resolved: dict[tuple[str, Family, int], tuple[object, Resolved]] = (
            dict(parent._resolved) if parent else {}
        )
        self._setting_names: set[str] = set(parent._setting_names) if parent else set()
        schema.validate_model(
            document,
            "workspace",
            file,
            channels="channels",
            stand_in=_VALID_SAMPLE,
            known=self._samples,
        )
        for key in ("channels", "observations", "measurements"):
            self._check_unique(document[key], f"/{key}", key[:-1])
        read = [self._read_channel(index) for index in range(len(document["channels"]))]
        self._families = find_families(read, self._report)
        observed = self._read_observations(read)
        self._settings = [self._read_settings(i) for i in range(len(document["measurements"]))]
        self._channels = tuple(
            Channel(
                name=channel.name,
                samples=tuple(_renumbered(sample, channel.offsets) for sample in channel.samples),
                observed=observed[channel.name],
            )
            for channel in read
            if channel.name in observed
        )
        # pyhf's combine leaves measurements without the other side's settings, perhaps unused.
        if self._problems or all(problems for _, problems in self._settings):
            self._problems += [problem for _, problems in self._settings for problem in problems]
            raise InputError(*self._problems, *self._problems_of_a_compiled_model())

    def __reduce__(self) -> tuple[Any, ...]:
        return read_again, (type(self), self.document, self.file)

    @property
    def measurements(self) -> tuple[str, ...]:
        return tuple(entry["name"] for entry in self.document["measurements"])

    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> Spec:
        index = 0 if measurement is None else self.measurement_index(measurement)
        if poi is None:
            poi = self.document["measurements"][index]["config"]["poi"]
            if problem := self._several_pois(index):
                raise InputError(problem)
        resolved, problems = self._settings[index]
        if problems:
            raise InputError(*problems)
        if poi in self._families and self._families[poi].kind.startswith(("shape", "stat")):
            if len(self._families[poi].widths) > 1:
                cause = f"the POI {poi!r} has one component per bin"
                raise InputError.of(cause, f"Choose one, such as '{poi}[0]'", file=self.file)
            poi = f"{poi}[0]"
        return Spec(
            channels=self._channels,
            parameters=tuple(parameter for parameter, _ in resolved),
            constraints={p.name: constraint for p, constraint in resolved if constraint},
            poi=poi or None,
            source=self.file,
        ).with_curves(interpolation or {})

    def _report(self, pointer: str, cause: str, remedy: str) -> None:
        self._add_problem(self._problems, pointer, cause, remedy)

    def _add_problem(self, problems: list[Problem], pointer: str, cause: str, remedy: str) -> None:
        problems.append(Problem(file=self.file, pointer=pointer, cause=cause, remedy=remedy))

    def _check_unique(self, entries: list[dict[str, Any]], pointer: str, noun: str) -> None:
        seen = set()
        for index, entry in enumerate(entries):
            if entry["name"] in seen:
                cause = f"{noun} {entry['name']!r} appears twice"
                self._report(f"{pointer}/{index}", cause, "Rename or remove one")
            seen.add(entry["name"])

    def _read_channel(self, index: int) -> ReadChannel:
        entry, pointer = self.document["channels"][index], f"/channels/{index}"
        name = entry["name"]
        self._check_unique(entry["samples"], f"{pointer}/samples", f"in channel {name!r}, sample")
        samples = []
        for position, sample in enumerate(entry["samples"]):
            if id(sample) not in self._samples:
                here = f"{pointer}/samples/{position}"
                self._samples[id(sample)] = read_sample(sample, name, here, self._report)
            samples.append(self._samples[id(sample)])
        return ReadChannel(name, pointer, samples, {})

    def _read_observations(self, channels: list[ReadChannel]) -> dict[str, tuple[float, ...]]:
        """Return the counts of each channel whose lengths all agree."""
        entries = self.document["observations"]
        positions = {entry["name"]: index for index, entry in enumerate(entries)}
        observed = {}
        for channel in channels:
            name, known_problems = channel.name, len(self._problems)
            if name not in positions:
                cause = f"channel {name!r} has no observation"
                self._report(channel.pointer, cause, f"Add one. {suggest(name, positions)}")
                continue
            counts, here = entries[positions[name]]["data"], f"/observations/{positions[name]}/data"
            check_numbers(counts, here, f"the observation of channel {name!r}", self._report)
            if min(counts) < 0:
                cause = f"channel {name!r} has the negative count {min(counts)}"
                self._report(f"{here}/{counts.index(min(counts))}", cause, "Give 0 or more")
            lengths = [len(read.sample.nominal) for read in channel.samples]
            if len(counts) not in lengths:
                cause = f"channel {name!r} has {channel.bins} bins but {len(counts)} observations"
                self._report(here, cause, "Give one count per bin")
            bins = len(counts) if len(counts) in lengths else channel.bins
            for index, length in enumerate(lengths):
                if length != bins:
                    self._report(
                        f"{channel.pointer}/samples/{index}/data",
                        f"sample {channel.samples[index].sample.name!r} has {length} bins "
                        f"but channel {name!r} has {bins}",
                        "Give one yield per bin, or check that the patch is for this workspace",
                    )
            if len(self._problems) == known_problems:
                observed[name] = tuple(counts)
        return observed

    def _read_settings(self, measurement: int) -> tuple[Resolved, list[Problem]]:
        """Return a measurement's parameters, and the problems that concern it alone."""
        config = self.document["measurements"][measurement]["config"]
        pointer = f"/measurements/{measurement}/config/parameters"
        self._check_unique(config["parameters"], pointer, "the setting for")
        settings = {s["name"]: (s, f"{pointer}/{i}") for i, s in enumerate(config["parameters"])}
        # Converters always write a lumi setting, and a signal patch brings the POI.
        expected = {config["poi"], "lumi", *self._setting_names}
        for name in sorted(settings.keys() - self._families.keys() - expected):
            cause = f"the setting for {name!r} is ignored, since no modifier has that name"
            remedy = suggest(name, sorted(self._families))
            problem = Problem(file=self.file, pointer=settings[name][1], cause=cause, remedy=remedy)
            warnings.warn(str(problem), HistforgeWarning, stacklevel=2)
        self._setting_names.update(settings)
        resolved: Resolved = []
        problems: list[Problem] = []
        report = partial(self._add_problem, problems)
        for name, family in sorted(self._families.items()):
            setting, here = settings.get(name, (None, pointer))
            key = (name, family, id(setting))
            known = self._resolved.get(key)
            parameters = known[1] if known else resolve(name, family, setting or {}, here, report)
            if not problems:  # Another measurement with the same fault must report it too.
                self._resolved[key] = (setting, parameters)
            resolved += parameters
        if len({parameter.name for parameter, _ in resolved}) < len(resolved):
            cause = "a modifier has the name of another one's component, such as 'name[0]'"
            self._report("/channels", cause, "Rename it")
        return resolved, problems

    def _several_pois(self, measurement: int) -> Problem | None:
        poi = self.document["measurements"][measurement]["config"]["poi"]
        parts = re.findall(r"[^\s,;]+", poi)
        if poi in self._families or len(parts) < 2 or self._families.keys().isdisjoint(parts):
            return None
        return Problem(
            file=self.file,
            pointer=f"/measurements/{measurement}/config/poi",
            cause=f"{poi!r} names several parameters of interest",
            remedy=f"Choose one with poi= or --poi, such as {parts[0]!r}",
        )

    def _problems_of_a_compiled_model(self) -> list[Problem]:
        """Return what compiling would go on to refuse, so that one message has it all."""
        problems = [self._several_pois(index) for index in range(len(self.measurements))]
        if not any("/modifiers/" in problem.pointer for problem in self._problems):
            spec = Spec(channels=self._channels, parameters=(), constraints={}, source=self.file)
            problems += spec.impossible_bins()
        return [problem for problem in problems if problem]


def _renumbered(read: ReadSample, offsets: dict[str, int]) -> Sample:
    """Return the sample with the components of a staterror numbered across its channels."""
    sample = read.sample
    if not offsets:
        return sample
    starts = tuple(offsets.get(factors.name, 0) for factors in sample.bin_factors)
    if starts not in read.renumbered:
        bin_factors = tuple(
            factors._replace(parameters=components(factors.name, start, len(sample.nominal)))
            for factors, start in zip(sample.bin_factors, starts, strict=True)
        )
        read.renumbered[starts] = replace(sample, bin_factors=bin_factors)
    return read.renumbered[starts]
