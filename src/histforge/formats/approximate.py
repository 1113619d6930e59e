"""Named changes that bring a model within reach of a format. None is applied unless asked for."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

from histforge.errors import InputError, suggest
from histforge.formats.modifiers import Modifiers, width_of
from histforge.formats.names import unused_name
from histforge.formats.pyhf.writer import lumi_of
from histforge.formats.xml.roles import Roles
from histforge.formats.xml.variables import ALPHA_RANGE
from histforge.spec import (
    CODE4,
    CODE4P,
    CURVES,
    BinFactors,
    Channel,
    Gaussian,
    Morph,
    Parameter,
    Poisson,
    Sample,
    Scale,
    Spec,
)

_UNIT = Gaussian(0.0, 1.0)


def _mc_statistics(spec: Spec, to: str) -> Spec:
    starts = {parameter.name: parameter.init for parameter in spec.parameters}
    widths: dict[str, float] = {}
    channels = tuple(_without_shifts(channel, spec, starts, widths) for channel in spec.channels)
    return _with(
        replace(spec, channels=channels),
        {name: Parameter(name, 1.0, 0.0, 1 + 7 * width) for name, width in widths.items()},
        {name: Gaussian(1.0, width) for name, width in widths.items()},
    )


def _interpolation(spec: Spec, to: str) -> Spec:
    known = set(CURVES.values()) if to == "hs3" else set()

    def convert(sample: Sample) -> Sample:
        scales: dict[str, Scale] = {}
        for name, low, high, curve in sample.scales:
            _, other_low, other_high, _ = scales.get(name, Scale(name, 1.0, 1.0))
            curve = curve if curve in known - {CODE4P} else CODE4
            scales[name] = Scale(name, low * other_low, high * other_high, curve)
        morphs = tuple(m if m.curve in known else m._replace(curve=CODE4P) for m in sample.morphs)
        return replace(sample, morphs=morphs, scales=tuple(scales.values()), renormalised=False)

    return _map_samples(spec, convert)


def _constraints(spec: Spec, to: str) -> Spec:
    symmetric: dict[str, Gaussian | Poisson] = {
        name: Gaussian(term.observed, (term.sigma + term.sigma_below) / 2)
        for name, term in spec.constraints.items()
        if isinstance(term, Gaussian) and term.sigma_below is not None
    }
    spec = _with(spec, {}, symmetric)
    if to == "hs3":
        return spec
    modifiers = Modifiers(spec, to)
    lumi = lumi_of(modifiers) if to == "pyhf" else Roles(modifiers).lumi
    parameters, terms = {}, _gamma_constraints(modifiers, to)
    low, high = ALPHA_RANGE
    for name in modifiers.alphas:
        term = spec.constraints.get(name)
        if not isinstance(term, Gaussian) or term.sigma != 1 or (term.observed and to == "xml"):
            parameters[name] = modifiers.parameters[name]._replace(low=low, high=high)
            terms[name] = _UNIT
    spec = _with(spec, parameters, terms)
    kept = {lumi, spec.poi, *modifiers.in_formulas, *modifiers.alphas}
    for name in modifiers.factors:
        if name in spec.constraints and name not in kept:
            spec = _factor_as_normsys(spec, modifiers.parameters[name])
    return spec


def _floors(spec: Spec, to: str) -> Spec:
    def convert(sample: Sample) -> Sample:
        is_floored = sample.morphs and (to == "xml" or (to == "hs3" and sample.floor is not None))
        return replace(sample, floor=0.0 if is_floored else None)

    return _map_samples(spec, convert)


def _bounds(spec: Spec, to: str) -> Spec:
    if to != "xml":
        return spec
    roles, changed = Roles(Modifiers(spec, to)), {}
    for name, (low, high) in roles.ranges.items():
        _, init, _, _, fixed = roles.modifiers.parameters[name]
        if not fixed and not roles.keeps_bounds(name):
            changed[name] = Parameter(name, min(max(init, low), high), low, high)
    return _with(spec, changed, {})


class Approximation(NamedTuple):
    """A change to a model, given the target format, and what to tell the user of it."""

    apply: Callable[[Spec, str], Spec]
    effect: str


# In the order of use, since each can make work for the later ones.
APPROXIMATIONS = {
    "mc-statistics": Approximation(
        _mc_statistics,
        "terms that add to a bin become a staterror, or a histosys if they belong to one sample",
    ),
    "interpolation": Approximation(
        _interpolation,
        "variations follow the format's curves, and morphed shapes are not renormalised",
    ),
    "constraints": Approximation(
        _constraints,
        "constraints take the format's nearest shape, and constrained factors become normsys",
    ),
    "floors": Approximation(
        _floors,
        "samples are floored as the format has it: never in pyhf, at 0 after histosys in ROOT",
    ),
    "bounds": Approximation(
        _bounds, "parameters whose range XML cannot state get the one that ROOT gives them"
    ),
}


def check_names(names: Collection[str]) -> None:
    """Refuse a name that is not an approximation's."""
    for name in names:
        if name not in APPROXIMATIONS:
            raise InputError.of(f"no approximation {name!r}", suggest(name, APPROXIMATIONS))


def approximated(spec: Spec, to: str, names: Collection[str]) -> Spec:
    """Return a model under the named approximations, for the format "pyhf", "hs3" or "xml"."""
    for name, approximation in APPROXIMATIONS.items():
        if name in names:
            spec = approximation.apply(spec, to)
    return spec


def _map_samples(spec: Spec, convert: Callable[[Sample], Sample]) -> Spec:
    channels = (replace(c, samples=tuple(map(convert, c.samples))) for c in spec.channels)
    return replace(spec, channels=tuple(channels))


def _with(
    spec: Spec, parameters: dict[str, Parameter], terms: dict[str, Gaussian | Poisson]
) -> Spec:
    """Return a model with some parameters and constraints replaced."""
    changed = tuple(parameters.get(parameter.name, parameter) for parameter in spec.parameters)
    return replace(spec, parameters=changed, constraints=spec.constraints | terms)


def _gamma_constraints(modifiers: Modifiers, to: str) -> dict[str, Gaussian | Poisson]:
    """Return Gaussians for pyhf's shared factors, and terms centred on 1 for XML."""
    terms: dict[str, Gaussian | Poisson] = {}
    for vector in modifiers.vectors:
        for name in vector.parameters:
            term = modifiers.spec.constraints.get(name)
            if isinstance(term, Poisson) and to == "pyhf" and len(vector.carriers) > 1:
                terms[name] = Gaussian(term.observed / term.scale, width_of(term))
            elif term and to == "xml":
                terms[name] = term._replace(observed=getattr(term, "scale", 1.0))
    return terms


def _factor_as_normsys(spec: Spec, parameter: Parameter) -> Spec:
    """Return a model in which a constrained factor is its mean times a normsys of its width."""
    old, term = parameter.name, spec.constraints[parameter.name]
    if isinstance(term, Poisson):
        count = max(term.observed, 1.0)
        mean, error = count / term.scale, count**-0.5
    elif term.observed:
        mean, error = term.observed, term.sigma / abs(term.observed)
    else:
        return spec
    # pyhf's XML reader keeps the name "lumi" for its own parameter.
    name = unused_name(["luminosity"], [p.name for p in spec.parameters]) if old == "lumi" else old
    scale = Scale(name, 1 - error if error < 0.5 else 1 / (1 + error), 1 + error)

    def times_mean(values: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(mean * value for value in values)

    def convert(sample: Sample) -> Sample:
        if old not in sample.factors:
            return sample
        return replace(
            sample,
            nominal=times_mean(sample.nominal),
            morphs=tuple(
                m._replace(low=times_mean(m.low), high=times_mean(m.high)) for m in sample.morphs
            ),
            bin_factors=tuple(
                b._replace(uncertainties=times_mean(b.uncertainties)) for b in sample.bin_factors
            ),
            scales=sample.scales + (scale,) * sample.factors.count(old),
            factors=tuple(factor for factor in sample.factors if factor != old),
        )

    init = (parameter.init / mean - 1) / error if parameter.fixed else 0.0
    spec = replace(spec, constraints={n: t for n, t in spec.constraints.items() if n != old})
    alpha = Parameter(name, init, *ALPHA_RANGE, parameter.fixed)
    return _with(_map_samples(spec, convert), {old: alpha}, {name: _UNIT})


def _without_shifts(
    channel: Channel, spec: Spec, starts: dict[str, float], widths: dict[str, float]
) -> Channel:
    """Fold a channel's additive terms into its samples, and note the `widths` of the new γ."""
    samples: list[Sample] = []
    for sample in channel.samples:
        names = sample.bin_factors[0].parameters if len(sample.bin_factors) == 1 else ()
        if not samples or {spec.constraints.get(name) for name in names if name} != {_UNIT}:
            samples.append(sample)
        elif sample.quadrature:
            samples = _with_staterror(samples, sample, starts, widths)
        else:  # The term of one sample follows that sample.
            owner = samples[-1]
            shifts = tuple(
                _shift(owner, name, i, sample.nominal[i]) for i, name in enumerate(names)
            )
            samples[-1] = replace(
                owner, morphs=owner.morphs + tuple(m for m in shifts if m.parameter)
            )
    return replace(channel, samples=tuple(samples))


def _shift(sample: Sample, name: str, index: int, size: float) -> Morph:
    before, (value, *after) = sample.nominal[:index], sample.nominal[index:]
    return Morph(name, (*before, value - size, *after), (*before, value + size, *after))


def _with_staterror(
    samples: list[Sample], term: Sample, starts: dict[str, float], widths: dict[str, float]
) -> list[Sample]:
    def at_start(group: Collection[Sample], index: int) -> list[float]:
        return [s.nominal[index] * math.prod(starts[name] for name in s.factors) for s in group]

    name, parameters, _, _ = term.bin_factors[0]
    gammas = []
    for index, parameter in enumerate(parameters):
        total = abs(sum(at_start(samples, index)))
        error = math.hypot(*at_start(term.quadrature, index))
        gammas.append(parameter if total and error else "")
        if gammas[-1]:
            widths[parameter] = error * term.nominal[index] / total
    factors = BinFactors(name, tuple(gammas), "staterror")
    return [replace(sample, bin_factors=(*sample.bin_factors, factors)) for sample in samples]
