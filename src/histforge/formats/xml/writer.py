"""Specs as XML elements and the histograms that they name."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from histforge.errors import HistforgeWarning, InputError, quantity
from histforge.formats.modifiers import Modifiers, Vector, differing_measurements
from histforge.formats.names import unused_name
from histforge.formats.xml.files import Histogram
from histforge.formats.xml.roles import TARGET, Roles
from histforge.formats.xml.saving import Layout, plain_name, save
from histforge.formula import Formula, to_text
from histforge.spec import Channel, Poisson, Sample, Spec


def write_xml(specs: Mapping[str, Spec], layout: Layout) -> None:
    """Write a combination with a measurement for each Spec, or refuse what XML cannot express.

    The likelihood is the same up to the constant terms of fixed parameters, and up to bounds
    that lie 5σ or more from the centre of a constraint, of which it warns.
    """
    first_name, first_spec = next(iter(specs.items()))
    writers = {name: _Writer(spec, first_spec) for name, spec in specs.items()}
    first = writers[first_name]
    for name, writer in writers.items():
        if writer is not first and writer.model() != first.model():
            raise differing_measurements(first_name, name, TARGET, writer.spec.source)
    measurements = [writer.measurement(name) for name, writer in writers.items()]
    save([*first.functions.values()], first.channels, measurements, first.histograms, layout)
    if moved := first.roles.moved_bounds():
        text = (
            f"ROOT's ranges apply to {quantity(len(moved), 'parameter')}, such as {moved[0]!r}: a "
            "constrained one ends 5σ from its centre, and a free one beyond what the counts allow."
        )
        warnings.warn(text, HistforgeWarning, stacklevel=2)


class _Writer:
    """The elements of one measurement. Channel files state the starts of the `first`."""

    def __init__(self, spec: Spec, first: Spec) -> None:
        self.spec = spec
        self.modifiers = Modifiers(spec, TARGET)
        self.roles = Roles(self.modifiers)
        self.roles.check()
        self.starts = {p.name: p.init for p in (*spec.parameters, *first.parameters)}
        self.histograms: dict[str, Histogram] = {}
        self._names: dict[Histogram, str] = {}
        self.functions: dict[Formula, Element] = {}
        self.channels = [self._channel(channel) for channel in spec.channels]

    def model(self) -> object:
        """Return all that measurements must share."""
        return [tostring(e) for e in (*self.channels, *self.functions.values())], self.histograms

    def measurement(self, name: str) -> Element:
        roles = self.roles
        lumi = roles.lumi_term(roles.lumi)
        element = Element("Measurement", Name=name, ExportOnly="True")
        element.attrib |= _numbers(Lumi=lumi.observed, LumiRelErr=lumi.sigma / lumi.observed)
        pois = [self.spec.poi] if self.spec.poi else self.spec.pois
        SubElement(element, "POI").text = self._words([roles.names.get(p, p) for p in pois])
        constant = []
        for parameter, root_name in roles.names.items():
            _, init, _, _, fixed = self.modifiers.parameters[parameter]
            stated = self.starts[parameter] if parameter in roles.free else 1.0
            stated = 0.0 if parameter in roles.alphas else stated
            if init != (lumi.observed if parameter == roles.lumi else stated):
                setting = SubElement(element, "ParamSetting", _numbers(Val=init))
                setting.text = self._words([root_name])
            if fixed and parameter not in roles.gammas:  # A γ is fixed by having no uncertainty.
                constant.append(root_name)
        if constant:
            SubElement(element, "ParamSetting", Const="True").text = self._words(constant)
        if roles.uniform:
            term = SubElement(element, "ConstraintTerm", Type="Uniform", RelativeUncertainty="1")
            term.text = self._words(roles.uniform)
        return element

    def _words(self, names: Sequence[str]) -> str:
        """Return names as a list in XML, where white space is all that separates them."""
        for name in names:
            if name.split() != [name]:
                cause = f"{TARGET} cannot refer to {name!r}, which holds white space"
                raise InputError.of(cause, "Rename it first", file=self.spec.source)
        return " ".join(names)

    def _histogram(self, stem: str, contents: Sequence[float], errors: Sequence[float] = ()) -> str:
        """Return the name of a histogram. Equal ones, which are common, are written once."""
        histogram = Histogram(tuple(contents), tuple(errors))
        if histogram not in self._names:
            name = unused_name([f"hist{plain_name(stem)}"], self.histograms)
            self._names[histogram], self.histograms[name] = name, histogram
        return self._names[histogram]

    def _channel(self, channel: Channel) -> Element:
        element = Element("Channel", Name=channel.name)
        data = self._histogram(f"{channel.name}_data", channel.observed)
        SubElement(element, "Data", HistoName=data)
        if stat := self.roles.stat_errors.get(channel.name):
            kind = _constraint_type(stat)
            SubElement(element, "StatErrorConfig", RelErrorThreshold="0", ConstraintType=kind)
        shares = stat.shares(self.modifiers.widths(stat)) if stat else []
        for sample in channel.samples:
            stem = f"{channel.name}_{sample.name}"
            vectors = self.modifiers.on(channel.name, sample)
            errors = next((shares[place] for vector, place in vectors if vector is stat), [])
            entry = SubElement(
                element,
                "Sample",
                Name=sample.name,
                HistoName=self._histogram(stem, sample.nominal, errors),
                NormalizeByTheory=str(self.roles.lumi in sample.factors),
            )
            self._add_scalars(entry, sample, stem)
            for vector, _ in vectors:
                entry.append(self._vector(vector, vector is stat, stem))
        return element

    def _add_scalars(self, entry: Element, sample: Sample, stem: str) -> None:
        for name in sample.factors:
            if name != self.roles.lumi:
                low, high = self.roles.ranges[name]
                numbers = _numbers(Val=self.starts[name], Low=low, High=high)
                SubElement(entry, "NormFactor", numbers, Name=name)
        for formula in sample.formulas:
            name = self._function(formula).attrib["Name"]
            SubElement(entry, "NormFactor", _numbers(Val=1, Low=0, High=2), Name=name)
        # ROOT constrains the α of a formula only if a systematic has its name.
        in_formulas = {name for formula in sample.formulas for name in formula.parameters}
        overall = dict.fromkeys(sorted(in_formulas & self.roles.alphas.keys()), (1.0, 1.0))
        overall |= {scale.parameter: (scale.low, scale.high) for scale in sample.scales}
        for name, (low, high) in overall.items():
            SubElement(entry, "OverallSys", _numbers(Low=low, High=high), Name=name)
        for name, low_yields, high_yields, _ in sample.morphs:
            SubElement(
                entry,
                "HistoSys",
                Name=name,
                HistoNameLow=self._histogram(f"{stem}_{name}Low", low_yields),
                HistoNameHigh=self._histogram(f"{stem}_{name}High", high_yields),
            )

    def _vector(self, vector: Vector, is_stat_error: bool, stem: str) -> Element:
        if is_stat_error:
            return Element("StatError", Activate="True")
        if vector.constraint is type(None):
            return Element("ShapeFactor", Name=vector.name)
        widths = self._histogram(f"{stem}_{vector.name}", self.modifiers.widths(vector))
        kind = _constraint_type(vector)
        return Element("ShapeSys", Name=vector.name, HistoName=widths, ConstraintType=kind)

    def _function(self, formula: Formula) -> Element:
        if formula not in self.functions:
            names = self.roles.names
            taken = [*names.values(), *(e.attrib["Name"] for e in self.functions.values())]
            order = sorted(formula.parameters)
            dependents = [
                "{}[{!r},{!r},{!r}]".format(
                    self._words([names[name]]),
                    0.0 if name in self.roles.alphas else self.starts[name],
                    *self.roles.ranges[name],
                )
                for name in order
            ]
            numbered = {name: f"@{index}" for index, name in enumerate(order)}
            self.functions[formula] = Element(
                "Function",
                Name=unused_name([plain_name(formula.name)], taken),
                Expression=to_text(formula.expression, numbered).replace(" ", ""),
                Dependents=",".join(dependents),
            )
        return self.functions[formula]


def _constraint_type(vector: Vector) -> str:
    return "Poisson" if vector.constraint is Poisson else "Gaussian"


def _numbers(**values: float) -> dict[str, str]:
    return {key: repr(float(value)) for key, value in values.items()}
