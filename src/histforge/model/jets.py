"""Formulas evaluated together with their first two derivatives, by the rules of calculus."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Jet(NamedTuple):
    """Values of shape (..., 1, 1) with their gradient (..., k, 1) and Hessian (..., k, k).

    Derivatives that are zero may have axes of length 1, so constants cost little.
    """

    value: Tensor
    slope: Tensor
    bend: Tensor


class Node(NamedTuple):
    """A formula without its leaves: "constant" and "parameter" nodes only hold a position."""

    function: str
    arguments: tuple[Node, ...] = ()
    position: int = 0

    def varies(self) -> bool:
        """Return whether any parameter is among the leaves."""
        return self.function == "parameter" or any(each.varies() for each in self.arguments)

    def has_branches(self) -> bool:
        """Return whether the formula is made of pieces, which need not join smoothly."""
        branches = self.function in ("abs", "floor", "ceil", "min", "max", "atan2", *_COMPARISONS)
        return branches or any(each.has_branches() for each in self.arguments)


# Each function, and its two derivatives from the argument x and the value f.
_UNARY: dict[str, tuple[Callable[..., Tensor], Callable[..., tuple[Tensor, Tensor]]]] = {
    "abs": (torch.abs, lambda x, f: (x.sign(), 0 * x)),
    "floor": (torch.floor, lambda x, f: (0 * x, 0 * x)),
    "ceil": (torch.ceil, lambda x, f: (0 * x, 0 * x)),
    "expm1": (torch.expm1, lambda x, f: (x.exp(), x.exp())),
    "log1p": (torch.log1p, lambda x, f: (1 / (1 + x), -1 / (1 + x) ** 2)),
    "exp": (torch.exp, lambda x, f: (f, f)),
    "log": (torch.log, lambda x, f: (1 / x, -1 / x**2)),
    "log10": (torch.log10, lambda x, f: (1 / (x * math.log(10)), -1 / (x**2 * math.log(10)))),
    "sqrt": (torch.sqrt, lambda x, f: (0.5 / f, -0.25 / (f * x))),
    "sin": (torch.sin, lambda x, f: (x.cos(), -f)),
    "cos": (torch.cos, lambda x, f: (-x.sin(), -f)),
    "tan": (torch.tan, lambda x, f: (1 + f * f, 2 * f * (1 + f * f))),
    "asin": (torch.asin, lambda x, f: ((1 - x * x) ** -0.5, x * (1 - x * x) ** -1.5)),
    "acos": (torch.acos, lambda x, f: (-((1 - x * x) ** -0.5), -x * (1 - x * x) ** -1.5)),
    "atan": (torch.atan, lambda x, f: (1 / (1 + x * x), -2 * x / (1 + x * x) ** 2)),
    "sinh": (torch.sinh, lambda x, f: (x.cosh(), f)),
    "cosh": (torch.cosh, lambda x, f: (x.sinh(), f)),
    "tanh": (torch.tanh, lambda x, f: (1 - f * f, -2 * f * (1 - f * f))),
    "asinh": (torch.asinh, lambda x, f: ((x * x + 1) ** -0.5, -x * (x * x + 1) ** -1.5)),
    "acosh": (torch.acosh, lambda x, f: ((x * x - 1) ** -0.5, -x * (x * x - 1) ** -1.5)),
    "atanh": (torch.atanh, lambda x, f: (1 / (1 - x * x), 2 * x / (1 - x * x) ** 2)),
    "lgamma": (torch.lgamma, lambda x, f: (x.digamma(), _trigamma(x))),
    "tgamma": (
        lambda x: x.lgamma().exp() * (1 - 2 * (x.clamp(max=0).floor() % 2)),
        lambda x, f: (f * x.digamma(), f * (x.digamma() ** 2 + _trigamma(x))),
    ),
    "erfc": (torch.erfc, lambda x, f: (-_bell(x), 2 * x * _bell(x))),
    "erf": (torch.erf, lambda x, f: (_bell(x), -2 * x * _bell(x))),
    "reciprocal": (torch.reciprocal, lambda x, f: (-f * f, 2 * f**3)),
}
_COMPARISONS = {"<": torch.lt, "<=": torch.le, ">": torch.gt, ">=": torch.ge}


def evaluate(node: Node, parameters: Sequence[Jet], constants: Sequence[Jet]) -> Jet:
    """Return a formula's jet from those of its leaves."""
    name = node.function
    if not node.arguments:
        return (parameters if name == "parameter" else constants)[node.position]
    a, *others = (evaluate(each, parameters, constants) for each in node.arguments)
    if not others:
        return _apply(name, a)
    b = others[0]
    match name:
        case "+":
            return Jet(*map(torch.add, a, b))
        case "-":
            return Jet(*map(torch.sub, a, b))
        case "*":
            return _product(a, b)
        case "/":
            return _product(a, _apply("reciprocal", b))
        case "pow":
            return _power(a, b, node.arguments[1].varies())
        case "atan2":
            return _angle(a, b)
        case "min":
            return _choose(a.value <= b.value, a, b)
        case "max":
            return _choose(a.value >= b.value, a, b)
        case "where":
            return _choose(a.value != 0, b, others[1])
    zero = a.value.new_zeros(())
    return Jet(_COMPARISONS[name](a.value, b.value).to(zero.dtype), zero[None, None], zero)


def _apply(name: str, inner: Jet) -> Jet:
    function, derivatives = _UNARY[name]
    value = function(inner.value)
    return _chain(inner, value, *derivatives(inner.value, value))


def _chain(inner: Jet, value: Tensor, slope: Tensor, bend: Tensor) -> Jet:
    # An infinite slope, as of a square root at 0, must stay large without making NaN of zeros.
    slope, bend = (part.nan_to_num(0, 1e15, -1e15) for part in (slope, bend))
    return Jet(value, slope * inner.slope, slope * inner.bend + bend * inner.slope * inner.slope.mT)


def _chain_of_two(a: Jet, b: Jet, by_a: Jet, by_b: Jet, mixed: Tensor) -> Jet:
    """Return the jet of f(a, b), from those with b and with a held, and from ∂²f/∂a∂b."""
    cross = mixed.nan_to_num(0, 1e15, -1e15) * a.slope * b.slope.mT
    return Jet(by_a.value, by_a.slope + by_b.slope, by_a.bend + by_b.bend + cross + cross.mT)


def _power(base: Jet, exponent: Jet, exponent_varies: bool) -> Jet:
    x, power = base.value, exponent.value
    value, factor = x**power, power * (power - 1)
    slope = (power * x ** (power - 1)).where(power != 0, 0.0)
    by_base = _chain(base, value, slope, (factor * x ** (power - 2)).where(factor != 0, 0.0))
    if not exponent_varies:
        return by_base
    # Where the base is not positive, the exponent has no slope.
    log = x.where(x > 0, 1.0).log()
    by_exponent = _chain(exponent, value, value * log, value * log * log)
    mixed = (x ** (power - 1) * (1 + power * log)).where(x > 0, 0.0)
    return _chain_of_two(base, exponent, by_base, by_exponent, mixed)


def _angle(rise: Jet, run: Jet) -> Jet:
    y, x = rise.value, run.value
    value, square = torch.atan2(y, x), x * x + y * y
    by_rise = _chain(rise, value, x / square, -2 * x * y / square**2)
    by_run = _chain(run, value, -y / square, 2 * x * y / square**2)
    return _chain_of_two(rise, run, by_rise, by_run, (y * y - x * x) / square**2)


def _product(a: Jet, b: Jet) -> Jet:
    cross = a.slope * b.slope.mT
    bend = a.value * b.bend + b.value * a.bend + cross + cross.mT
    return Jet(a.value * b.value, a.value * b.slope + b.value * a.slope, bend)


def _choose(first: Tensor, a: Jet, b: Jet) -> Jet:
    return Jet(*(torch.where(first, *pair) for pair in zip(a, b, strict=True)))


def _bell(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * (-x * x).exp()


def _trigamma(x: Tensor) -> Tensor:
    return torch.polygamma(1, x)
