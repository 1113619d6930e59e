"""What each parameter of a Spec is to ROOT: its kind of element, its name and its range."""

from __future__ import annotations

import math
from collections import Counter

from histforge.formats.modifiers import Modifiers, Vector, width_of
from histforge.formats.xml.reach import reaches
from histforge.formats.xml.variables import (
    ALPHA_RANGE,
    SHAPE_FACTOR_RANGE,
    UNIFORM_WIDTH,
    gamma_range,
)
from histforge.formula import PerBin, walk
from histforge.spec import Gaussian, Poisson

TARGET = "HistFactory XML"
_UNIT, _UNIFORM = Gaussian(0.0, 1.0), Gaussian(0.0, UNIFORM_WIDTH)


class Roles:
    """The parameters of a model as XML can declare them.

    Attributes:
        lumi: The factor that <Measurement> can state, which ROOT gives to every sample.
        alphas: The parameters of systematics, and `free` those of <NormFactor> and <Function>.
        gammas: The per-bin factors of <StatError> and <ShapeSys>.
        stat_errors: By channel, the vector that its <StatError> elements make.
        names: ROOT's name for each parameter, and `ranges` the range that it will have.
    """

    def __init__(self, modifiers: Modifiers) -> None:
        self.modifiers = modifiers
        spec = modifiers.spec
        self._reaches = reaches(spec)
        only_there = sorted(modifiers.in_formulas - modifiers.factors.keys())
        self.lumi = next(filter(self._can_be_lumi, modifiers.factors), None)
        self.alphas = modifiers.alphas | {n: None for n in only_there if n in spec.constraints}
        self.uniform = [name for name in self.alphas if spec.constraints.get(name) == _UNIFORM]
        self.free = {
            name: None
            for name in (*modifiers.factors, *only_there)
            if name != self.lumi and name not in self.alphas
        }
        self.names = {name: name for name in self.free} | {n: f"alpha_{n}" for n in self.alphas}
        self.ranges = {name: self._free_range(name) for name in self.free}
        self.ranges |= dict.fromkeys(self.alphas, ALPHA_RANGE)
        if self.lumi:
            self.names[self.lumi] = "Lumi"
            self.ranges[self.lumi] = (0.0, 10 * self.lumi_term(self.lumi).observed)
        self.stat_errors: dict[str, Vector] = {}
        self.gammas: set[str] = set()
        for vector in sorted(modifiers.vectors, key=lambda vector: -len(vector.carriers)):
            self._add_vector(vector)

    def check(self) -> None:
        """Raise all that XML cannot express."""
        modifiers = self.modifiers
        for name in self.names:
            if not modifiers.parameters[name].fixed and not self.keeps_constraint(name):
                modifiers.refuse(self._constraint_text(name), "constraints")
            if not self.keeps_bounds(name):
                _, init, low, high, fixed = modifiers.parameters[name]
                what = f"fixed value {init:g}" if fixed else f"bounds [{low:g}, {high:g}]"
                modifiers.refuse(f"the {what} of {name!r}", "" if fixed else "bounds")
        for name, count in Counter([*self.names.values(), "" if self.lumi else "Lumi"]).items():
            if count > 1:
                modifiers.refuse(f"two parameters that ROOT would both call {name!r}")
        for vector in modifiers.vectors:
            if vector.constraint is type(None) and "" in vector.parameters:
                modifiers.refuse(f"the free factors {vector.name!r} on only some bins")
            if not modifiers.in_formulas.isdisjoint(vector.parameters):
                modifiers.refuse(f"the per-bin factors {vector.name!r} in a formula")
        for sample in modifiers.spec.samples():
            for name, expression in sample.formulas:
                nodes = [type(node) for node in walk(expression)]
                if PerBin in nodes or str not in nodes:
                    modifiers.refuse(f"the formula {name!r}, which is not one of parameters alone")
        self._check_derived_names()
        modifiers.check(floor=0.0)

    def lumi_term(self, name: str | None) -> Gaussian:
        """Return the luminosity with its uncertainty, if the named factor were to be it."""
        term = self.modifiers.spec.constraints.get(name or "")
        if isinstance(term, Gaussian):
            return term
        return Gaussian(self.modifiers.parameters[name].init if name else 1.0, 0.0)

    def keeps_constraint(self, name: str) -> bool:
        """Return whether ROOT will give a parameter the constraint that it has."""
        term = self.modifiers.spec.constraints.get(name)
        if name in self.alphas:
            return isinstance(term, Gaussian) and term in (_UNIT, _UNIFORM)
        if name in self.gammas and term:
            return math.isclose(term.observed, term.scale if isinstance(term, Poisson) else 1)
        return term is None or name == self.lumi

    def keeps_bounds(self, name: str) -> bool:
        """Return whether ROOT's range differs from a parameter's only where no fit should get."""
        _, init, low, high, fixed = self.modifiers.parameters[name]
        new_low, new_high = self.ranges[name]
        if fixed or name in self.free:
            return new_low <= init <= new_high
        term = self.modifiers.spec.constraints.get(name)
        if term is None:
            is_far = self._reaches.get(name, 0.0) <= new_high and init <= new_high
            return low == new_low and (high == new_high or (high > new_high and is_far))
        centre = term.observed / term.scale if isinstance(term, Poisson) else term.observed
        reach = 5 * width_of(term) * (1 - 1e-9)
        same_low = abs(low - new_low) < 1e-9 or max(low, new_low) <= centre - reach
        same_high = math.isclose(high, new_high) or min(high, new_high) >= centre + reach
        return same_low and same_high and new_low <= init <= new_high

    def moved_bounds(self) -> list[str]:
        """Return the floating parameters whose range will not be the one that they have."""
        return [
            name
            for name, (_, _, *bounds, fixed) in self.modifiers.parameters.items()
            if name in self.ranges and not fixed
            if not all(map(math.isclose, bounds, self.ranges[name]))
        ]

    def _constraint_text(self, name: str) -> str:
        if name not in self.modifiers.spec.constraints:
            return f"the lack of a constraint on {name!r}"
        if name in self.free:
            return f"the constrained factor {name!r}: its only one is Lumi, on every sample"
        return f"the constraint of {name!r}"

    def _can_be_lumi(self, name: str) -> bool:
        spec, parameter = self.modifiers.spec, self.modifiers.parameters[name]
        is_constant = parameter.fixed and name.lower() == "lumi"
        if not (is_constant or isinstance(spec.constraints.get(name), Gaussian)):
            return False
        is_everywhere = all(name in sample.factors for sample in spec.samples())
        is_one = is_constant and parameter.init == 1
        return self.lumi_term(name).observed > 0 and (is_everywhere or is_one)

    def _free_range(self, name: str) -> tuple[float, float]:
        """Return a range with some extent and with finite ends, since ROOT reads no others.

        An open end goes well beyond what the counts allow, but no further: Minuit's precision
        is relative to the range.
        """
        _, init, low, high, _ = self.modifiers.parameters[name]
        if low == high:
            return min(low, 0.0), max(high, 0.0) + 1
        least = max(SHAPE_FACTOR_RANGE[1] * max(abs(init), 1), 10 * self._reaches.get(name, 0.0))
        far = 10.0 ** math.ceil(math.log10(min(least, 1e99)))
        return (low if math.isfinite(low) else -far, high if math.isfinite(high) else far)

    def _check_derived_names(self) -> None:
        """Refuse names from which ROOT would make one object for two samples or two ShapeSys."""
        owners: dict[tuple[str, str], str] = {}
        for channel in self.modifiers.spec.channels:
            for sample in channel.samples:
                derived = {("sample", f"{sample.name}_{channel.name}"): sample.name}
                for vector, _ in self.modifiers.on(channel.name, sample):
                    if vector is not self.stat_errors.get(channel.name):
                        derived["factors", f"{channel.name}_{vector.name}"] = vector.name
                for key, name in derived.items():
                    owner = f"{name!r} in channel {channel.name!r}"
                    if (first := owners.setdefault(key, owner)) != owner:
                        self.modifiers.refuse(f"{first} and {owner}, both {key[1]!r} to ROOT")

    def _add_vector(self, vector: Vector) -> None:
        widths, stem = self.modifiers.widths(vector), f"gamma_{vector.name}"
        constrained = vector.constraint is not type(None)
        (channel, *others) = {carrier.channel for carrier in vector.carriers}
        # Errors on a histogram say nothing relative where there is no yield.
        is_stated = all(total or not w for total, w in zip(vector.totals, widths, strict=True))
        is_stat = constrained and (vector.kind == "staterror" or len(vector.carriers) > 1)
        if is_stat and is_stated and not others and channel not in self.stat_errors:
            self.stat_errors[channel] = vector
            stem = f"gamma_stat_{channel}"
        for index, (name, width) in enumerate(zip(vector.parameters, widths, strict=True)):
            if name:
                self.names[name] = f"{stem}_bin_{index}"
                self.ranges[name] = gamma_range(width or 1.0) if constrained else SHAPE_FACTOR_RANGE
        self.gammas.update(vector.parameters if constrained else ())
