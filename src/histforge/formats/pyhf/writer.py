"""Specs as pyhf JSON."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from histforge.formats.modifiers import Modifiers, Vector, differing_measurements, width_of
from histforge.formats.names import unused_name
from histforge.formats.pyhf.parameters import DEFAULTS
from histforge.spec import Gaussian, Parameter, Poisson, Sample, Spec

TARGET = "pyhf JSON"
# JSON has no infinity.
FAR = 1e10
# Where a free factor has no bounds in the file, pyhf itself ends it here.
_PYHF_HIGH = 10.0
_TYPES: dict[type, str] = {Gaussian: "staterror", Poisson: "shapesys", type(None): "shapefactor"}

Json = dict[str, Any]


def write_pyhf(specs: Mapping[str, Spec]) -> Json:
    """Return one workspace with a measurement for each Spec, or refuse what it cannot express.

    The likelihood is the same up to the constant terms of fixed parameters.
    """
    document: Json = {"measurements": [], "version": "1.0.0"}
    for name, spec in specs.items():
        writer = _Writer(spec)
        for key, value in writer.model().items():
            if document.setdefault(key, value) != value:
                raise differing_measurements(next(iter(specs)), name, TARGET, spec.source)
        document["measurements"].append({"name": name, "config": writer.config()})
    return document


def lumi_of(modifiers: Modifiers) -> str | None:
    """Return the factor that best takes the place of the only constrained one, "lumi"."""
    terms = modifiers.spec.constraints
    return min(
        (name for name in modifiers.factors if isinstance(terms.get(name), Gaussian)),
        key=lambda name: (name.lower() != "lumi", modifiers.parameters[name].fixed),
        default=None,
    )


class _Writer:
    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.modifiers = modifiers = Modifiers(spec, TARGET)
        self.lumi = lumi_of(modifiers)
        self.names = {name: name for name in modifiers.alphas | modifiers.factors}
        if self.lumi:
            self.names |= {"lumi": unused_name(["lumi"], ["lumi", *self.names]), self.lumi: "lumi"}
        self._check()
        self.shares = {v.name: v.shares(self._stated_widths(v)) for v in modifiers.vectors}

    def model(self) -> Json:
        channels = self.spec.channels
        return {
            "channels": [
                {"name": c.name, "samples": [self._sample(c.name, s) for s in c.samples]}
                for c in channels
            ],
            "observations": [{"name": c.name, "data": list(c.observed)} for c in channels],
        }

    def config(self) -> Json:
        modifiers = self.modifiers
        settings = [self._scalar_setting(name) for name in modifiers.factors | modifiers.alphas]
        settings += map(self._vector_setting, modifiers.vectors)
        names = self.names | {
            name: f"{vector.name}[{index}]" if len(vector.parameters) > 1 else vector.name
            for vector in modifiers.vectors
            for index, name in enumerate(vector.parameters)
            if name
        }
        poi = self.spec.poi or ""
        if poi in modifiers.parameters and poi not in names:  # A signal patch will bring it.
            settings.append(_setting(poi, [modifiers.parameters[poi]], "normfactor"))
        return {"poi": names.get(poi, poi), "parameters": [s for s in settings if len(s) > 1]}

    def _check(self) -> None:
        modifiers = self.modifiers
        for name in modifiers.alphas | modifiers.factors:
            term = self.spec.constraints.get(name)
            if name in modifiers.alphas:
                is_exact = isinstance(term, Gaussian) and term.sigma == 1
            else:
                is_exact = term is None or name == self.lumi
            if not is_exact and not modifiers.parameters[name].fixed:
                what = "constraint" if term else "lack of a constraint"
                modifiers.refuse(f"the {what} of {name!r}", "constraints")
        for vector in modifiers.vectors:
            if vector.constraint is type(None):
                continue
            if len({carrier.channel for carrier in vector.carriers}) > 1:
                modifiers.refuse(f"the constrained factors {vector.name!r} in several channels")
            elif _TYPES[vector.constraint] != self._type(vector) and not self._all_fixed(vector):
                what = f"the Poisson constraint of {vector.name!r} on several samples"
                modifiers.refuse(what, "constraints")
        for sample in self.spec.samples():
            for formula in sample.formulas:
                modifiers.refuse(f"the formula {formula.name!r} on sample {sample.name!r}")
        modifiers.check(floor=None)

    def _type(self, vector: Vector) -> str:
        kind = _TYPES[vector.constraint]
        return "staterror" if kind == "shapesys" and len(vector.carriers) > 1 else kind

    def _all_fixed(self, vector: Vector) -> bool:
        return all(self.modifiers.parameters[name].fixed for name in vector.parameters if name)

    def _stated_widths(self, vector: Vector) -> list[float]:
        """Return the relative uncertainties to write. Only 0 fixes a component by itself."""
        if not self._all_fixed(vector):
            return self.modifiers.widths(vector)
        widths = [width_of(self.spec.constraints.get(name)) for name in vector.parameters]
        # A width of 1 is what the reader gives a component with no uncertainty.
        return [0.0 if width == 1 else width for width in widths]

    def _sample(self, channel: str, sample: Sample) -> Json:
        entries: list[tuple[str, str, Any]] = [
            (self.names[name], "lumi" if name == self.lumi else "normfactor", None)
            for name in sample.factors
        ]
        for vector, place in self.modifiers.on(channel, sample):
            kind = self._type(vector)
            data = None if kind == "shapefactor" else self.shares[vector.name][place]
            entries.append((vector.name, kind, data))
        entries += [
            (self.names[s.parameter], "normsys", {"lo": s.low, "hi": s.high}) for s in sample.scales
        ]
        entries += [
            (self.names[m.parameter], "histosys", {"lo_data": [*m.low], "hi_data": [*m.high]})
            for m in sample.morphs
        ]
        modifiers = [{"name": name, "type": kind, "data": data} for name, kind, data in entries]
        return {"name": sample.name, "data": list(sample.nominal), "modifiers": modifiers}

    def _scalar_setting(self, name: str) -> Json:
        parameter, term = self.modifiers.parameters[name], self.spec.constraints.get(name)
        kind = "alpha" if name in self.modifiers.alphas else "normfactor"
        if name == self.lumi and term and math.isinf(parameter.high):  # pyhf needs its bounds.
            parameter = parameter._replace(high=10 * (abs(term.observed) + width_of(term)))
        setting = _setting(self.names[name], [parameter], kind, name == self.lumi)
        if isinstance(term, Gaussian) and name == self.lumi:
            setting |= {"auxdata": [term.observed], "sigmas": [term.sigma]}
        elif isinstance(term, Gaussian) and kind == "alpha" and term.observed:
            setting["auxdata"] = [term.observed]
        return setting

    def _vector_setting(self, vector: Vector) -> Json:
        kind, widths = self._type(vector), self._stated_widths(vector)
        unit = Parameter("", *DEFAULTS[kind], fixed=True)
        components = [self.modifiers.parameters.get(name, unit) for name in vector.parameters]
        # A bin with no yield states no relative uncertainty, though a histosys may fill it.
        hidden = any(
            width and not total and index in carrier.sample.filled_bins
            for index, (width, total) in enumerate(zip(widths, vector.totals, strict=True))
            for carrier in vector.carriers
        )
        if (hidden or kind == "shapefactor") and not self._all_fixed(vector):
            components = [p._replace(low=p.init, high=p.init) if p.fixed else p for p in components]
        setting = _setting(vector.name, components, kind)
        if kind == "shapefactor" or self._all_fixed(vector):
            return setting
        usual = [width**-2 if width and kind == "shapesys" else 1.0 for width in widths]
        observed = [
            self.spec.constraints[name].observed if width else 1.0
            for name, width in zip(vector.parameters, widths, strict=True)
        ]
        if hidden or any(abs(a - b) > 1e-9 * b for a, b in zip(observed, usual, strict=True)):
            setting["auxdata"] = observed
        if hidden and kind == "shapesys":
            setting |= {"factors": usual, "fixed": False}
        elif hidden:
            setting |= {"sigmas": [width or 1.0 for width in widths], "fixed": False}
        return setting


def _setting(name: str, components: list[Parameter], kind: str, in_full: bool = False) -> Json:
    """Return the starts and bounds of a modifier, where they are not the defaults of its type."""
    init, low, high = DEFAULTS[kind]
    setting: Json = {"name": name}
    if in_full or any(p.init != init for p in components):
        setting["inits"] = [p.init for p in components]
    if in_full or any((p.low, p.high) != (low, high) or p.init > _PYHF_HIGH for p in components):
        setting["bounds"] = [[max(p.low, -FAR), min(p.high, FAR)] for p in components]
    if all(p.fixed for p in components):
        setting["fixed"] = True
    return setting
