"""Channels as histfactory_dist, in the forms that ROOT 6.38 reads."""

from __future__ import annotations

import math
from collections import Counter
from typing import Any

from histforge.errors import InputError
from histforge.formats.hs3.curves import DEFAULT_CURVES, ROOT_CODES
from histforge.formats.hs3.names import Names
from histforge.formats.hs3.offsets import NO_ERROR, offset_for, split
from histforge.formats.modifiers import inexact
from histforge.formats.names import unused_name
from histforge.formats.numbers import shared_out
from histforge.formula import Call, Expression, PerBin, to_text, walk
from histforge.spec import (
    CODE1,
    BinFactors,
    Channel,
    Curve,
    Gaussian,
    Morph,
    Poisson,
    Sample,
    Scale,
    Spec,
)

Json = dict[str, Any]
# A longer formula is split into several functions.
_MOST_NODES = 100


class ModelWriter:
    """Writes the distributions and functions of one Spec.

    Args:
        variant: What tells these objects from those of another Spec in the same file.

    Attributes:
        channels: A histfactory_dist for each channel.
        terms: The other distributions, by the parameter that each constrains.
        implied: The parameters whose constraint is given by a type and a width alone.
        offsets: By distribution and raised sample, the sample that cancels its offset.
        external: The names of the terms that no modifier refers to.
    """

    def __init__(self, spec: Spec, names: Names, variant: int) -> None:
        self._spec, self._names, self._variant = spec, names, variant
        self._fixed = {parameter.name for parameter in spec.parameters if parameter.fixed}
        self._scalars = {
            name
            for sample in spec.samples()
            for name in [*sample.factors, *(v.parameter for v in sample.morphs + sample.scales)]
        }
        self._groups = Counter(
            name
            for channel in spec.channels
            for group in {each.parameters for s in channel.samples for each in s.bin_factors}
            for name in group
        )
        self.terms: dict[str, Json] = {}
        self.functions: dict[object, Json] = {}
        self.offsets: dict[str, dict[str, str]] = {}
        self.implied: set[str] = set()
        self._silent: set[str] = set()
        self._shape_names: dict[tuple[str, ...], str] = {}
        self.channels = [self._channel(channel) for channel in spec.channels]
        covered = self.implied | self._silent | self.terms.keys()
        self.external = [self._term(name) for name in spec.constraints if name not in covered]

    def _channel(self, channel: Channel) -> Json:
        label = self._names.claim("channel", channel.name, variant=self._variant or None)
        bins = len(channel.observed)
        axes = [{"name": f"obs_x_{label}", "min": 0.0, "max": float(bins), "nbins": bins}]
        entry: Json = {"name": f"model_{label}", "type": "histfactory_dist", "axes": axes}
        samples = [self._sample(sample, channel, label, axes) for sample in channel.samples]
        group, kind, errors = self._staterror(channel)
        for sample, written in zip(channel.samples, samples, strict=True):
            for factors in sample.bin_factors:
                if factors.parameters != group:
                    written["modifiers"] += self._shapesys(factors, label)
                    continue
                # ROOT 6.38 takes the type from the channel, and other readers from the modifier.
                entry["staterror"] = {"constraint_type": kind}
                written["data"]["errors"] = errors[id(sample)]
                written["modifiers"].append(self._per_bin(factors, "staterror", group, kind))
        for index, sample in enumerate(channel.samples):
            if offset := offset_for(sample):
                name = samples[index]["name"]
                other = unused_name([f"{name}_offset"], {each.name for each in channel.samples})
                other = self._names.claim("sample", other, label)
                samples.append(split(samples[index], offset, other))
                self.offsets.setdefault(entry["name"], {})[name] = samples[-1]["name"]
        return entry | {"samples": samples}

    def _sample(self, sample: Sample, channel: Channel, label: str, axes: list[Json]) -> Json:
        owner = f"sample {sample.name!r} of channel {channel.name!r}"
        if sample.quadrature:
            raise self._refusal(f"the additive MC statistics in {owner}", "mc-statistics")
        if sample.renormalised and sample.morphs:
            raise self._refusal(f"the renormalisation of {owner}", "interpolation")
        modifiers = [self._scalar(name, "normfactor") for name in sample.factors]
        variations: list[Morph | Scale] = [*sample.scales, *sample.morphs]
        # Readers apply them in order, and the model adds before it multiplies.
        variations.sort(key=lambda each: each.curve.multiplies)
        modifiers += [self._variation(each, sample, owner) for each in variations]
        modifiers += [
            {"name": self._function(formula.expression, formula.name, axes), "type": "custom"}
            for formula in sample.formulas
        ]
        name = self._names.claim("sample", sample.name, label)
        data = {"contents": list(sample.nominal)}
        return {"name": name, "data": data, "modifiers": modifiers}

    def _scalar(self, name: str, kind: str) -> Json:
        modifier = {"name": self._names(name), "type": kind, "parameter": self._names(name)}
        if name in self._spec.constraints or kind != "normfactor":
            modifier["constraint_name"] = self._term(name)
        return modifier

    def _variation(self, variation: Morph | Scale, sample: Sample, owner: str) -> Json:
        kind = "histosys" if isinstance(variation, Morph) else "normsys"
        modifier = self._scalar(variation.parameter, kind)
        curve = variation.curve
        if curve not in ROOT_CODES[kind]:
            curve = _equal_curve(variation, sample)
        if curve not in ROOT_CODES[kind]:
            what = f"the interpolation of {variation.parameter!r} on {owner}"
            raise self._refusal(what, "interpolation")
        if curve != DEFAULT_CURVES[kind]:
            modifier["interpolation"] = ROOT_CODES[kind][curve]
        sides = {"lo": variation.low, "hi": variation.high}
        return modifier | {
            "data": {
                side: {"contents": list(value)} if isinstance(value, tuple) else value
                for side, value in sides.items()
            }
        }

    def _term(self, name: str) -> str:
        """Return the name of the distribution that constrains a parameter."""
        if name not in self.terms:
            written, term = self._names(name), self._spec.constraints.get(name)
            stem = f"{written}_{self._variant}" if self._variant else written
            # Without any, ROOT would add a unit Gaussian.
            body: Json = {"type": "uniform_dist", "x": [written]}
            if isinstance(term, Poisson):
                mean = {"name": f"{stem}_mean", "type": "product", "factors": [written, term.scale]}
                self.functions[name] = mean
                body = {"type": "poisson_dist", "x": f"nom_{written}", "mean": mean["name"]}
                body["integer"] = False
            elif term:
                body = {"type": "gaussian_dist", "x": written, "mean": f"nom_{written}"}
                if term.sigma_below is None:
                    body["sigma"] = term.sigma
                else:
                    body["type"] = "bifurkated_gaussian_dist"
                    body |= {"sigmaL": term.sigma_below, "sigmaR": term.sigma}
            self.terms[name] = {"name": f"{stem}Constraint"} | body
        return str(self.terms[name]["name"])

    def _width(self, name: str) -> tuple[str, float]:
        """Return the type and width that a per-bin modifier can give a parameter, if any."""
        term = self._spec.constraints.get(name)
        if name not in self._scalars:
            if isinstance(term, Poisson):
                return "Poisson", term.scale**-0.5
            if isinstance(term, Gaussian) and term.sigma_below is None:
                return "Gauss", term.sigma
        return "", 0.0

    def _staterror(self, channel: Channel) -> tuple[tuple[str, ...], str, dict[int, list[float]]]:
        """Return the parameters, type and samples' errors of the one staterror that ROOT allows."""
        uses = [(sample, each) for sample in channel.samples for each in sample.bin_factors]
        group = next((each.parameters for _, each in uses if each.kind == "staterror"), ())
        carriers = [(sample, each) for sample, each in uses if each.parameters == group]
        totals = list(map(sum, zip(*(sample.nominal for sample, _ in carriers), strict=True)))
        if 0 in totals:  # ROOT divides by them, while a shapesys states its widths.
            return (), "", {}
        kinds, wanted = set(), []
        for name, total in zip(group, totals, strict=True):
            kind, sigma = self._width(name)
            if name and (
                self._groups[name] > 1 or not (name in self._fixed or (kind and total > 0))
            ):
                return (), "", {}
            kinds.add(kind if total > 0 else "")
            wanted.append(sigma * max(total, 0))
        if len(kinds - {""}) != 1 or len({id(sample) for sample, _ in carriers}) < len(carriers):
            return (), "", {}
        for name, error in zip(group, wanted, strict=True):
            # The term of a fixed parameter is a constant, which a bin with no error cannot carry.
            (self.implied if error else self._silent).add(name)
        return group, max(kinds), _sample_errors(wanted, carriers)

    def _shapesys(self, factors: BinFactors, label: str) -> list[Json]:
        """Return a shapesys for each type of constraint among the bins. Without one it is free."""
        widths = [self._width(name) for name in factors.parameters]
        bins = list(zip(factors.parameters, widths, strict=True))
        kinds = sorted({kind for name, (kind, _) in bins if kind or self._is_loose(name)}) or [""]
        modifiers = []
        for wanted in kinds:
            own = [
                name if kind == wanted or (kind not in kinds and wanted == kinds[0]) else ""
                for name, (kind, _) in bins
            ]
            values = [sigma if kind == wanted else 0.0 for kind, sigma in widths]
            self.implied.update(name for name, value in zip(own, values, strict=True) if value)
            modifier = self._per_bin(factors, "shapesys", tuple(own), wanted)
            # Samples of a channel share ROOT's object only if they share the parameters.
            key = (label, factors.name, *own)
            if key not in self._shape_names:
                self._shape_names[key] = self._names.claim("shapesys", factors.name, label)
            modifiers.append(modifier | {"name": self._shape_names[key], "data": {"vals": values}})
        return modifiers

    def _is_loose(self, name: str) -> bool:
        return bool(name) and name not in self._fixed

    def _per_bin(self, factors: BinFactors, kind: str, own: tuple[str, ...], shape: str) -> Json:
        name = self._names(factors.name)
        modifier = {"name": name, "type": kind, "parameters": list(map(self._names, own))}
        return modifier | ({"constraint": shape, "constraint_type": shape} if shape else {})

    def _function(self, expression: Expression, name: str, axes: list[Json]) -> str:
        """Return the name of a function with this expression."""
        per_bin = any(isinstance(node, PerBin) for node in walk(expression))
        key = (expression, axes[0]["name"] if per_bin else "", self._variant)
        if key not in self.functions:
            body: Json
            if isinstance(expression, PerBin):
                data = {"axes": axes, "contents": list(expression.values)}
                body = {"type": "histogram", "data": data}
            else:
                text = to_text(self._for_root(expression, name, axes))
                body = {"type": "generic_function", "expression": text}
            self.functions[key] = {"name": self._names(name, key)} | body
        return str(self.functions[key]["name"])

    def _for_root(self, expression: Expression, name: str, axes: list[Json]) -> Expression:
        """Return a tree whose text ROOT reads, with its tables and long parts as functions."""
        if isinstance(expression, str):
            return self._names(expression)
        if isinstance(expression, PerBin):
            return self._function(expression, name, axes)
        if not isinstance(expression, Call):
            return expression
        arguments = [self._for_root(each, name, axes) for each in expression.arguments]
        for index, argument in enumerate(arguments):
            if sum(1 for _ in walk(argument)) > _MOST_NODES:
                arguments[index] = self._function(expression.arguments[index], name, axes)
        return Call(expression.function, tuple(arguments))

    def _refusal(self, what: str, approximation: str) -> InputError:
        return inexact("HS3", {approximation: [what]}, self._spec.source)


def _equal_curve(variation: Morph | Scale, sample: Sample) -> Curve:
    """Return a standard curve if the variation is symmetric, so that its join has no effect."""
    curve = variation.curve
    if isinstance(variation, Morph):
        bins = list(zip(variation.low, sample.nominal, variation.high, strict=True))
    else:
        bins = [(variation.low, 1.0, variation.high)]
    if curve.multiplies:
        symmetric = all(math.isclose(low * high, c * c, rel_tol=1e-12) for low, c, high in bins)
        return CODE1 if symmetric and curve.join != "polynomial" else curve
    symmetric = all(math.isclose(low + high, 2 * c, rel_tol=1e-12) for low, c, high in bins)
    return curve._replace(join="parabola", width=1.0) if symmetric else curve


def _sample_errors(
    totals: list[float], carriers: list[tuple[Sample, BinFactors]]
) -> dict[int, list[float]]:
    """Return errors, by the `id` of the sample, that add in quadrature to each bin's total."""
    yields = [sample.nominal for sample, _ in carriers]
    rows = shared_out(totals, yields, [f.uncertainties or s.nominal for s, f in carriers])
    return {
        id(sample): [abs(e) or min(total, NO_ERROR) for e, total in zip(row, totals, strict=True)]
        for (sample, _), row in zip(carriers, rows, strict=True)
    }
