"""The likelihood of a Spec in plain Python floats, written from its definition alone."""

import math
import operator

import numpy as np

from histforge.formula import Call, PerBin
from histforge.spec import Gaussian

FUNCTIONS = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "abs": abs,
    "min": min,
    "max": max,
    "where": lambda a, b, c: b if a else c,
}


def shift(alpha, down, up, curve):
    """Return the additive change for a variation that is `-down` at −1 and `up` at +1."""
    odd, even, width = (up + down) / 2, (up - down) / 2, curve.width
    if curve.join == "parabola":
        if abs(alpha) <= 1:
            return odd * alpha + even * alpha**2
        return (
            up + (odd + 2 * even) * (alpha - 1)
            if alpha > 0
            else -down + (odd - 2 * even) * (alpha + 1)
        )
    if curve.join == "kink" or abs(alpha) >= width:
        return alpha * (up if alpha > 0 else down)
    t = alpha / width
    return alpha * (odd + even * (15 * t - 10 * t**3 + 3 * t**5) / 8)


def factor(alpha, low, high, curve):
    if curve.join != "polynomial":
        return math.exp(shift(alpha, -math.log(low), math.log(high), curve))
    if abs(alpha) >= 1:
        return high**alpha if alpha > 0 else low**-alpha
    ups = [high * math.log(high) ** order for order in range(3)]
    downs = [low * (-math.log(low)) ** order for order in range(3)]
    s0, s1, s2 = ((up + down) / 2 for up, down in zip(ups, downs, strict=True))
    a0, a1, a2 = ((up - down) / 2 for up, down in zip(ups, downs, strict=True))
    terms = [
        (15 * a0 - 7 * s1 + a2) / 8,
        (24 * (s0 - 1) - 9 * a1 + s2) / 8,
        (-5 * a0 + 5 * s1 - a2) / 4,
        (-12 * (s0 - 1) + 7 * a1 - s2) / 4,
        (3 * a0 - 3 * s1 + a2) / 8,
        (8 * (s0 - 1) - 5 * a1 + s2) / 8,
    ]
    return 1 + sum(term * alpha**power for power, term in enumerate(terms, 1))


def formula_value(expression, values, index):
    if isinstance(expression, Call):
        function = FUNCTIONS.get(expression.function) or getattr(math, expression.function)
        return function(*(formula_value(each, values, index) for each in expression.arguments))
    if isinstance(expression, PerBin):
        return expression.values[index]
    return values[expression] if isinstance(expression, str) else expression


def morphed(sample, values, index):
    nominal = value = sample.nominal[index]
    product = 1.0
    for name, low, high, curve in sample.morphs:
        if not curve.multiplies:
            value += shift(values[name], nominal - low[index], high[index] - nominal, curve)
        elif nominal:
            product *= factor(values[name], low[index] / nominal, high[index] / nominal, curve)
    return product * (value if sample.floor is None else max(value, sample.floor))


def sample_yields(sample, values):
    yields = np.array([morphed(sample, values, index) for index in range(len(sample.nominal))])
    if sample.renormalised:
        yields *= sum(sample.nominal) / yields.sum()
    added = 1.0
    for name, low, high, curve in sample.scales:
        if curve.multiplies:
            yields *= factor(values[name], low, high, curve)
        else:
            added += shift(values[name], 1 - low, high - 1, curve)
    yields *= max(added, 0) * math.prod(values[name] for name in sample.factors)
    for each in sample.bin_factors:
        yields *= [values[name] if name else 1.0 for name in each.parameters]
    for each in sample.formulas:
        yields *= [formula_value(each.expression, values, i) for i in range(len(yields))]
    if sample.quadrature:
        yields *= np.sqrt(sum(sample_yields(each, values) ** 2 for each in sample.quadrature))
    return yields


def poisson(count, rate):
    return rate - (count * math.log(rate) if count else 0) + math.lgamma(count + 1)


def nll(spec, values):
    total = 0.0
    for channel in spec.channels:
        rates = sum(sample_yields(sample, values) for sample in channel.samples)
        total += sum(map(poisson, channel.observed, rates))
    for name, term in spec.constraints.items():
        if isinstance(term, Gaussian):
            below = term.sigma_below or term.sigma
            sigma = below if values[name] < term.observed else term.sigma
            total += ((values[name] - term.observed) / sigma) ** 2 / 2
            total += math.log(math.sqrt(2 * math.pi) * (term.sigma + below) / 2)
        else:
            total += poisson(term.observed, values[name] * term.scale)
    return total
