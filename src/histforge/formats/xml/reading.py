"""A <Combination> as one Spec for each measurement."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from histforge.formats.histograms import HistogramFiles
from histforge.formats.lowered import SpecReading
from histforge.formats.xml.channels import ChannelReader
from histforge.formats.xml.elements import Element, parse_xml
from histforge.formats.xml.files import Files, Folder
from histforge.formats.xml.terms import Systematics
from histforge.formats.xml.variables import Variables
from histforge.renaming import renamed_sample
from histforge.spec import Channel, Gaussian, Parameter, Spec


def read_xml(
    content: bytes,
    file: str,
    basedir: Folder | None = None,
    *,
    mounts: Mapping[str, str] | None = None,
    gaussian_terms: bool = False,
) -> SpecReading:
    """Read a top-level XML file and all that it points to.

    Args:
        basedir: Where relative paths start. By default the working folder, the file's own or
            one of the two above it: whichever holds the first channel's file.
        mounts: For folders that the XML names, the folders that stand for them here.
        gaussian_terms: Whether to leave out every <ConstraintTerm>, with a warning for each.
    """
    combination = parse_xml(content, file, "Combination")
    measurements = combination.distinct("Measurement")
    if not measurements:
        raise combination.error("has no <Measurement>", "Add one, with its <POI>")
    specs = {}
    with HistogramFiles() as histograms:
        files = Files(combination, basedir, mounts or {}, histograms)
        channels = files.channels()
        for measurement in measurements:
            variables = Variables(combination.distinct("Function"))
            systematics = Systematics(_terms(measurement, gaussian_terms), variables)
            reader = ChannelReader(files, variables, systematics)
            specs[measurement.name] = _read_measurement(measurement, channels, reader)
    if all(map(_lumi_is_one, specs.values())):
        specs = {name: _without_lumi(spec) for name, spec in specs.items()}
    return SpecReading("xml", file, specs)


def _terms(measurement: Element, leave_out: bool) -> list[Element]:
    terms = measurement.find_all("ConstraintTerm")
    for term in terms if leave_out else ():
        names = ", ".join(term.text.split())
        term.warn(f"approximation 'constraints': {names} keeps the unit Gaussian")
    return [] if leave_out else terms


def _read_measurement(element: Element, entries: list[Element], reader: ChannelReader) -> Spec:
    variables = reader.variables
    _define_lumi(element, variables)
    channels = [reader.read(entry) for entry in entries]
    reader.systematics.warn_of_unused()
    for setting in element.find_all("ParamSetting"):
        variables.apply(setting)
    for asimov in element.find_all("Asimov"):
        asimov.warn("no further data set is made", "histforge.asimov_data makes one")
    channels = [
        channel if channel.observed else _with_expected_data(channel, entry, variables)
        for channel, entry in zip(channels, entries, strict=True)
    ]
    labels = variables.labels()
    used = {"Lumi"}.union(*(s.parameters for channel in channels for s in channel.samples))
    named = (name for poi in element.find_all("POI") for name in poi.text.split())
    pois = tuple(dict.fromkeys(labels.get(name, name) for name in named))
    return Spec(
        channels=tuple(
            replace(channel, samples=tuple(renamed_sample(s, labels) for s in channel.samples))
            for channel in channels
        ),
        parameters=tuple(
            sorted(variables.parameters[name]._replace(name=labels[name]) for name in used)
        ),
        constraints={labels[name]: c for name, c in variables.constraints.items() if name in used},
        poi=pois[0] if len(pois) == 1 else None,
        pois=pois if len(pois) > 1 else (),
        source=element.file,
    )


def _define_lumi(measurement: Element, variables: Variables) -> None:
    lumi, error = measurement.number("Lumi", 1.0), measurement.number("LumiRelErr", 0.1)
    if lumi <= 0 or error < 0:
        cause = f"Lumi is {lumi:g} and LumiRelErr is {error:g}"
        raise measurement.error(cause, "Give a positive Lumi and an error of 0 or more")
    constraint = Gaussian(lumi, lumi * error) if error else None
    variables.define(Parameter("Lumi", lumi, 0.0, 10 * lumi, not error), "lumi", constraint)


def _lumi_is_one(spec: Spec) -> bool:
    constant = Parameter("lumi", 1.0, 0.0, 10.0, fixed=True)
    in_formula = any("lumi" in f.parameters for s in spec.samples() for f in s.formulas)
    is_lumi = all(sample.factors[0] == "lumi" for sample in spec.samples())
    return (
        constant in spec.parameters
        and "lumi" not in spec.constraints
        and is_lumi
        and not in_formula
    )


def _without_lumi(spec: Spec) -> Spec:
    channels = tuple(
        replace(channel, samples=tuple(replace(s, factors=s.factors[1:]) for s in channel.samples))
        for channel in spec.channels
    )
    parameters = tuple(parameter for parameter in spec.parameters if parameter.name != "lumi")
    return replace(spec, channels=channels, parameters=parameters)


def _with_expected_data(channel: Channel, element: Element, variables: Variables) -> Channel:
    """Give a channel without <Data> the counts expected at the start, as ROOT does."""
    start = {name: parameter.init for name, parameter in variables.parameters.items()}
    rates = []
    for sample in channel.samples:
        if sample.formulas or any(start[each.parameter] for each in sample.morphs + sample.scales):
            cause = "has no <Data>, which a channel with formulas or shifted systematics needs"
            raise element.error(cause, "Add one")
        per_bin = zip(
            sample.nominal, *(each.parameters for each in sample.bin_factors), strict=True
        )
        rates.append(
            [
                value * math.prod(start[name] for name in (*gammas, *sample.factors))
                for value, *gammas in per_bin
            ]
        )
    element.warn(f"{channel.name!r} has no <Data>, so the expected counts stand for the observed")
    return replace(channel, observed=tuple(max(sum(r), 0.0) for r in zip(*rates, strict=True)))
