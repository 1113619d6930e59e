"""A whole HS3 document: its analyses, and the Spec of each."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, Self

from histforge.errors import HistforgeWarning, InputError, Problem, suggest
from histforge.formats import schema
from histforge.formats.base import Reading, read_again
from histforge.formats.hs3.binning import count_bins, read_axes, read_counts
from histforge.formats.hs3.channels import ChannelBuilder, ReadChannel
from histforge.formats.hs3.constraints import factors_of
from histforge.formats.hs3.curves import DEFAULT_CURVES, Interpolation, interpolation_of
from histforge.formats.hs3.dialect import tell_conventions
from histforge.formats.hs3.document import CHANNEL_TYPES, Declarations, Document, Entry, listed
from histforge.formats.hs3.offsets import cancellations
from histforge.formats.hs3.parameters import ParameterBuilder
from histforge.formats.hs3.points import OpenPointError, lower_at_point
from histforge.formats.hs3.samples import Context, ReadSample, read_sample
from histforge.formats.names import unused_name
from histforge.spec import Spec

_VALID_SAMPLE = {"name": "", "data": {"contents": [0]}}
_GENERATED = re.compile(r"(?i)asimov|pseudo|toy|expected")


class Hs3Reading(Reading):
    """A checked HS3 document. It has at least one analysis that can be read."""

    format = "hs3"

    def __init__(self, document: dict[str, Any], file: str, parent: Self | None = None) -> None:
        super().__init__(document, file)
        self._samples: dict[tuple[int, Context], ReadSample] = {}
        self._specs: dict[str, Spec] = {}
        self._is_patched = parent is not None
        self._check_schema(parent)
        with self._naming_the_file():
            self._tables = Document(document)
            self._check_kind()
            self._analyses = self._find_analyses()
            self._default = self._default_analysis()
        if parent and parent._tables.choices.get("names") == self._tables.choices.get("names"):
            self._samples.update(parent._samples)
        problems: list[Problem] = []
        for name in self.measurements:
            try:
                self._lowered(name)
                return
            except OpenPointError:  # It is raised again on use, unless a point is chosen first.
                return
            except InputError as error:
                problems += error.problems
        raise InputError(*dict.fromkeys(problems))

    def __reduce__(self) -> tuple[Any, ...]:
        return read_again, (type(self), self.document, self.file)

    @property
    def measurements(self) -> tuple[str, ...]:
        """The names of the analyses, with the default first."""
        return tuple(sorted(self._analyses, key=lambda name: name != self._default))

    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> Spec:
        name = self._default if measurement is None else measurement
        if name is None:
            raise InputError.of(
                f"it is not clear which of the analyses {', '.join(map(repr, self._analyses))} "
                "is the one on observed data",
                "Choose one with measurement= or --measurement",
                file=self.file,
            )
        self.measurement_index(name)
        spec = self._lowered(name).with_curves(interpolation or {})
        return spec if poi is None else replace(spec, poi=self._tables.own_name(poi) or None)

    @contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise type(error)(*(replace(p, file=self.file) for p in error.problems)) from None

    def _check_schema(self, parent: Self | None) -> None:
        checked = parent.document if parent else {}
        seen = {id(read.entry) for read in parent._samples.values()} if parent else set()
        changed = {
            key: value
            for key, value in self.document.items()
            if key == "metadata" or key not in checked or value is not checked[key]
        }
        schema.validate_model(
            changed, "hs3", self.file, channels="distributions", stand_in=_VALID_SAMPLE, known=seen
        )

    def _check_kind(self) -> None:
        types = {entry.value["type"] for entry in self._tables.named["distributions"].values()}
        if types.isdisjoint(CHANNEL_TYPES):
            raise InputError.of(
                "the file has no histfactory_dist"
                + (f"; its distributions are {', '.join(sorted(types))}" if types else ""),
                "Only binned HistFactory models are supported",
                pointer="/distributions",
            )

    def _find_analyses(self) -> dict[str, Entry]:
        named, own = self._tables.named, self._tables.own_name
        if not named["likelihoods"]:
            remedy = "Add one that pairs each histfactory_dist with its data"
            raise InputError.of("the file has no likelihood", remedy, pointer="/likelihoods")
        return {own(name): entry for name, entry in named["analyses"].items()} or {
            own(name): Entry({"name": name, "likelihood": name}, entry.pointer)
            for name, entry in named["likelihoods"].items()
        }

    def _default_analysis(self) -> str | None:
        """Return the analysis on observed data, if the names show which one that is."""
        if chosen := self._tables.choices.get("default_analysis"):
            if (name := self._tables.own_name(chosen)) not in self._analyses:
                cause, remedy = f"no analysis {chosen!r}", suggest(name, self._analyses)
                raise InputError.of(cause, remedy, pointer="/misc/histforge/default_analysis")
            return name
        labels = {}
        for name, analysis in self._analyses.items():
            likelihood = self._tables.named["likelihoods"].get(analysis.value["likelihood"])
            data = likelihood.value["data"] if likelihood else []
            labels[name] = [name, *(each for each in data if isinstance(each, str))]
        # A channel may well be called "toy", so a data set counts only if all of them agree.
        real = [
            name
            for name, (label, *data) in labels.items()
            if not (_GENERATED.search(label) or (data and all(map(_GENERATED.search, data))))
        ]
        observed = [name for name in real if re.search(r"(?i)obs", " ".join(labels[name]))]
        return next((names[0] for names in (list(labels), real, observed) if len(names) == 1), None)

    def _lowered(self, name: str) -> Spec:
        if name not in self._specs:
            with self._naming_the_file():
                self._specs[name] = self._at_its_point(self._analyses[name])
        return self._specs[name]

    def _at_its_point(self, analysis: Entry) -> Spec:
        if analysis.value.get("prior"):
            message = f"{self.file}: {analysis.pointer}: the prior is no part of the likelihood"
            warnings.warn(f"{message}, and is not used.", HistforgeWarning, stacklevel=2)
        spec, point = lower_at_point(self._tables, analysis, partial(self._lower, analysis))
        if point and not self._is_patched:
            warnings.warn(
                f"{self.file}: every nuisance parameter is constant in 'default_values', as after "
                f"a conditional fit, so the point {point!r} is used.",
                HistforgeWarning,
                stacklevel=2,
            )
        return spec

    def _lower(self, analysis: Entry, declared: Declarations) -> Spec:
        tables = self._tables
        seen: set[str] = set()
        read, terms = self._read_likelihood(analysis, seen)
        samples = [sample for channel in read for sample in channel.samples.values()]
        conventions = tell_conventions(tables, samples, declared)
        builder = ChannelBuilder(tables, declared, conventions, samples)
        channels = tuple(map(builder.build, read))
        if len({channel.name for channel in channels}) < len(channels):
            cause = "two channels have the same name but for the prefix 'model_'"
            raise analysis.refusal(cause, "Rename one")
        settled = ParameterBuilder(tables, declared, conventions, builder.uses, terms, seen)
        named = listed(analysis.value, "parameters_of_interest", "parameter_of_interest")
        floating = [name for name in named if name not in declared.constant]
        pois = tuple(dict.fromkeys(map(tables.own_name, floating or named)))
        groups = tables.choices.get("groups", {})
        return Spec(
            channels=channels,
            parameters=settled.parameters(),
            constraints=settled.constraints(),
            poi=pois[0] if len(pois) == 1 else None,
            pois=pois if len(pois) > 1 else (),
            groups={name: tuple(map(tables.own_name, each)) for name, each in groups.items()},
            source=self.file,
        )

    def _read_likelihood(
        self, analysis: Entry, seen: set[str]
    ) -> tuple[list[ReadChannel], list[Entry]]:
        """Return the channels of an analysis, and its other terms."""
        tables = self._tables
        likelihood = tables.find("likelihoods", analysis.value["likelihood"], analysis)
        names, data = likelihood.value["distributions"], likelihood.value["data"]
        if len(names) != len(data) or len(set(names)) < len(names):
            cause = "the likelihood does not pair each distribution with one data set"
            raise likelihood.refusal(cause, "List each once, with its data at the same position")
        channels, terms = [], []
        problems: list[Problem] = []
        for name, datum in zip(names, data, strict=True):
            entry = tables.find("distributions", name, likelihood)
            source = tables.find("data", datum, likelihood) if isinstance(datum, str) else datum
            factors = list(factors_of(tables, entry, seen))
            own = [each for each in factors if each.value["type"] in CHANNEL_TYPES]
            if not own:
                terms += [_with_data(each, source, len(factors)) for each in factors]
                continue
            if len(own) > 1 or not isinstance(source, Entry):
                cause = f"{name!r} is not one histfactory_dist with a data set"
                raise likelihood.refusal(cause, "Pair each channel with the name of its data")
            terms += [each for each in factors if each is not own[0]]
            try:
                channels.append(self._read_channel(own[0], source))
            except InputError as error:
                problems += error.problems
        for name in likelihood.value.get("aux_distributions") or ():
            terms += factors_of(tables, tables.find("distributions", name, likelihood), seen)
        if problems:
            raise InputError(*problems)
        if not channels:
            kinds = ", ".join(sorted({term.value["type"] for term in terms}))
            cause = f"the likelihood has no histfactory_dist; its distributions are {kinds}"
            raise likelihood.refusal(cause, "Choose another analysis")
        return channels, terms

    def _read_channel(self, entry: Entry, data: Entry) -> ReadChannel:
        value, name = entry.value, entry.value["name"].removeprefix("model_")
        lengths = [len(sample["data"]["contents"]) for sample in value["samples"]]
        bins = count_bins(value["axes"], entry)
        axes = read_axes(value["axes"], entry, bins if bins in lengths else lengths[0])
        curves = self._default_curves(entry)
        problems: list[Problem] = []

        def report(pointer: str, cause: str, remedy: str) -> None:
            problems.append(Problem(pointer=pointer, cause=cause, remedy=remedy))

        pairs = self._tables.choices.get("offsets", {}).get(value["name"], {})
        offsets = cancellations(entry, pairs)
        samples, names = {}, set()
        given = {sample.get("name") for sample in value["samples"]}
        for index, sample in enumerate(value["samples"]):
            label = sample["name"] if "name" in sample else unused_name([f"sample_{index}"], given)
            context = Context(name, label, bins, curves, offsets.get(label, ()))
            key, pointer = (id(sample), context), f"{entry.pointer}/samples/{index}"
            if label in names:
                cause = f"in channel {name!r}, sample {label!r} appears twice"
                report(pointer, cause, "Rename or remove one")
            names.add(label)
            read = self._samples.get(key) or read_sample(sample, context, pointer, report)
            if not problems:
                self._samples[key] = read
            if label not in pairs.values():
                samples[pointer] = read
        try:
            observed = read_counts(data, axes)
        except InputError as error:
            problems += error.problems
        if problems:
            raise InputError(*problems)
        return ReadChannel(entry, name, axes, samples, observed)

    def _default_curves(self, entry: Entry) -> tuple[Interpolation | None, Interpolation | None]:
        stated = entry.value.get("default_interpolation", 4)
        if "default_interpolation" not in entry.value and self._tables.version >= (0, 3):
            return None, None
        histosys, normsys = (interpolation_of(stated, kind) for kind in DEFAULT_CURVES)
        if histosys is None:
            cause = f"the default interpolation {str(stated)[:80]} is not supported"
            raise entry.refusal(cause, "Use one of ROOT's codes 0 to 6, or its structure")
        return histosys, normsys


def _with_data(term: Entry, source: Entry | float, siblings: int) -> Entry:
    """Return a constraint that the likelihood pairs with data, with that measurement as its x."""
    if isinstance(source, Entry):
        value = source.value
        entries = value["entries"] if value["type"] == "unbinned" else []
        if len(entries) == 1 and value.get("weights", [1]) == [1]:
            given = dict(zip((axis["name"] for axis in value["axes"]), entries[0], strict=False))
            x = term.value.get("x")
            if isinstance(x, str) and x in given:
                return Entry(term.value | {"x": given[x]}, term.pointer)
        if value["type"] == "point":
            source = value["value"]
    if isinstance(source, Entry) or siblings > 1:
        cause = f"a {term.value['type']} with data of its own, {term.value['name']!r}, is"
        remedy = "Only histfactory_dist, and constraints with a single measurement, are"
        raise term.refusal(f"{cause} not supported", remedy)
    return Entry(term.value | {"x": source}, term.pointer)
