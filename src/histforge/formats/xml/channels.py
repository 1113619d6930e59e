"""<Channel> and <Sample> elements as channels, with parameters under ROOT's names."""

from __future__ import annotations

from dataclasses import dataclass, replace

from histforge.errors import InputError, Problem
from histforge.formats.numbers import relative_widths
from histforge.formats.xml.elements import Element
from histforge.formats.xml.files import Files, Histogram, Location
from histforge.formats.xml.terms import Systematics
from histforge.formats.xml.variables import SHAPE_FACTOR_RANGE, Variables, ranged
from histforge.formula import Formula
from histforge.spec import BinFactors, Channel, Morph, Parameter, Sample, Scale

_IS_POISSON = {"Poisson": True, "Pois": True, "Gaussian": False, "Gauss": False}


@dataclass
class ChannelReader:
    """Reads channels for one measurement, and defines their parameters on the way."""

    files: Files
    variables: Variables
    systematics: Systematics

    def read(self, element: Element) -> Channel:
        """Return a channel. Without a <Data> element it has no observed counts."""
        entries, location = element.distinct("Sample"), Location().within(element)
        if not entries:
            raise element.error("has no <Sample>", "Add one, or remove the channel")
        bins = len(self.files.histogram(entries[0], location).contents)
        samples: list[Sample] = []
        carriers: dict[int, Histogram] = {}
        problems: list[Problem] = []
        for entry in entries:
            try:
                nominal = self.files.histogram(entry, location, bins)
                inherited = location.within(entry)._replace(name="")
                if errors := self._stat_errors(entry, inherited, nominal):
                    carriers[len(samples)] = nominal._replace(errors=errors)
                samples.append(self._sample(entry, inherited, nominal.contents))
            except InputError as error:
                problems += error.problems
        if problems:
            raise InputError(*problems)
        gammas = self._stat_gammas(element, list(carriers.values()))
        for index, histogram in carriers.items():
            factors = BinFactors(f"staterror_{element.name}", gammas, "staterror", histogram.errors)
            sample = samples[index]
            samples[index] = replace(sample, bin_factors=(factors, *sample.bin_factors))
        observed = self._observed(element, location, bins)
        return Channel(name=element.name, samples=tuple(samples), observed=observed)

    def _observed(self, channel: Element, location: Location, bins: int) -> tuple[float, ...]:
        entries = channel.find_all("Data")
        for extra in entries[1:]:
            extra.warn("only the first <Data> of a channel is fitted", "Put this first to use it")
        if not entries or entries[0].attributes.get("HistoName") == "":
            return ()
        counts = self.files.histogram(entries[0], location, bins).contents
        if min(counts) < 0:
            raise entries[0].error(f"has the count {min(counts):g}", "Give counts of 0 or more")
        return counts

    def _sample(self, element: Element, location: Location, nominal: tuple[float, ...]) -> Sample:
        bins = len(nominal)
        overall = [self._overall(child) for child in element.distinct("OverallSys")]
        free = [self._norm_factor(child) for child in element.distinct("NormFactor")]
        morphs = tuple(
            Morph(
                self.systematics.alpha(child.name),
                self.files.histogram(child, location, bins, "Low").contents,
                self.files.histogram(child, location, bins, "High").contents,
            )
            for child in element.distinct("HistoSys")
        )
        constrained = [self._shape_sys(c, location, nominal) for c in element.distinct("ShapeSys")]
        shapes = [self._shape_factor(c, location, bins) for c in element.distinct("ShapeFactor")]
        element.flag("NormalizeByTheory")  # Checked only: ROOT applies Lumi either way.
        return Sample(
            name=element.name,
            nominal=nominal,
            morphs=morphs,
            scales=tuple(factor for factor in overall if isinstance(factor, Scale)),
            factors=("Lumi", *(factor for factor in free if isinstance(factor, str))),
            formulas=tuple(factor for factor in overall + free if isinstance(factor, Formula)),
            bin_factors=(*constrained, *shapes),
            floor=0.0 if morphs else None,
        )

    def _overall(self, element: Element) -> Scale | Formula | None:
        low, high = element.number("Low"), element.number("High")
        if min(low, high) < 0:
            remedy = "Give factors of 0 or more; a <HistoSys> can change a sign"
            raise element.error(f"{element.name!r} has the factor {min(low, high):g}", remedy)
        return self.systematics.overall(element.name, low, high)

    def _norm_factor(self, element: Element) -> str | Formula:
        name = element.name
        if name in self.variables.functions:
            return Formula(name, self.variables.functions[name])
        low, high = (
            element.to_number(element.required(key), key, is_bound=True) for key in ("Low", "High")
        )
        parameter = ranged(name, element.number("Val"), low, high, element)
        if element.flag("Const"):
            remedy = f'To fix it, add <ParamSetting Const="True">{name}</ParamSetting>'
            element.warn(f"Const has no effect on {name!r}: ROOT has dropped it", remedy)
        first = self.variables.parameters.get(name, parameter)
        if (first.low, first.high) != (low, high):
            element.warn(f"{name!r} keeps its first range, [{first.low:g}, {first.high:g}]")
        return self.variables.define(parameter)

    def _shape_sys(
        self, element: Element, location: Location, nominal: tuple[float, ...]
    ) -> BinFactors:
        name, stem = element.name, f"gamma_{element.name}"
        widths = [abs(w) for w in self.files.histogram(element, location, len(nominal)).contents]
        poisson = element.choice("ConstraintType", _IS_POISSON, "Gaussian")
        alone = Variables(())
        gammas = alone.define_gammas(stem, name, widths, poisson)
        known = [gamma for gamma in gammas if gamma in self.variables.parameters]
        if any(self.variables.constraints.get(g) != alone.constraints.get(g) for g in known):
            cause = f"{name!r} shares its parameters with an earlier one of other uncertainties"
            raise element.error(cause, "Rename it, or give both the same histogram and constraint")
        self.variables.define_gammas(stem, name, widths, poisson)
        errors = tuple(width * abs(value) for width, value in zip(widths, nominal, strict=True))
        return BinFactors(name, gammas, "shapesys", errors)

    def _shape_factor(self, element: Element, location: Location, bins: int) -> BinFactors:
        name, starts = element.name, (1.0,) * bins
        if element.attributes.get("HistoName"):
            starts = self.files.histogram(element, location, bins).contents
        gammas = []
        for index, start in enumerate(starts):
            gamma: Parameter = ranged(
                f"gamma_{name}_bin_{index}", start, *SHAPE_FACTOR_RANGE, element
            )._replace(fixed=element.flag("Const"))
            gammas.append(self.variables.define(gamma, f"{name}[{index}]"))
        return BinFactors(name, tuple(gammas), "shapefactor")

    def _stat_errors(
        self, sample: Element, location: Location, nominal: Histogram
    ) -> tuple[float, ...]:
        """Return a sample's absolute uncertainties, if it takes part in the channel's."""
        element = sample.single("StatError")
        if element is None or not element.flag("Activate"):
            return ()
        if not element.attributes.get("HistoName"):
            return nominal.errors
        widths = self.files.histogram(element, location, len(nominal.contents)).contents
        return tuple(abs(w * value) for w, value in zip(widths, nominal.contents, strict=True))

    def _stat_gammas(self, channel: Element, carriers: list[Histogram]) -> tuple[str, ...]:
        config = channel.single("StatErrorConfig") or replace(channel, attributes={})
        widths = relative_widths((c.contents for c in carriers), (c.errors for c in carriers))
        return self.variables.define_gammas(
            f"gamma_stat_{channel.name}",
            f"staterror_{channel.name}",
            widths,
            poisson=config.choice("ConstraintType", _IS_POISSON, "Poisson"),
            threshold=config.number("RelErrorThreshold", 0.05),
        )
