"""The probability terms of a binned likelihood, each less its saturated value."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from histforge.model.rates import Tables

# A rate below this is zero: it is what is left of the tiny numbers that stand in for zero factors.
NO_RATE = 1e-30
# With fewer events than this, the logarithm is a wall that fits treat as an inequality.
SCARCE = 1e-3


def poisson_half_deviance(rate: Tensor, count: Tensor) -> Tensor:
    """Return λ − n − n ln(λ/n), in a form that keeps its digits for huge counts."""
    counted, possible = count > 0, rate > NO_RATE
    ratio = torch.where(counted & possible, rate, 1.0) / torch.where(counted & possible, count, 1.0)
    deviance = (count * (ratio - 1 - ratio.log())).where(possible, math.inf)
    return deviance.where(counted, rate.masked_fill(count < 0, math.inf))


def poisson_saturated(count: Tensor) -> Tensor:
    """Return −ln P(n | n)."""
    # For huge counts the plain form is a difference of huge numbers; Stirling's series is exact.
    large = count.clamp(min=1e3)
    stirling = (2 * math.pi * large).log() / 2 + 1 / (12 * large) - 1 / (360 * large**3)
    return stirling.where(count > 1e3, count - count.xlogy(count) + (count + 1).lgamma())


class PoissonExpansion(NamedTuple):
    """Half deviances with two derivatives by the rate.

    Attributes:
        empty: The terms with no count, or None if every term is an ordinary one.
        outside: The terms with a count but no rate. They hold a stand-in that raises the rate.
    """

    value: Tensor
    slope: Tensor
    curvature: Tensor
    empty: Tensor | None = None
    outside: Tensor | None = None


def expand_poisson(rate: Tensor, count: Tensor, rough: bool) -> PoissonExpansion:
    """Return the half deviance of each term to second order."""
    ratio, safe_rate = rate / count, rate
    ordinary = not rate.numel() or bool(rate.minimum(count).amin() > NO_RATE)
    if not ordinary:
        empty = count <= NO_RATE
        outside = (rate <= NO_RATE) & ~empty
        special = empty | outside
        ratio, safe_rate = ratio.masked_fill(special, 1.0), rate.masked_fill(special, 1.0)
    excess = ratio - 1
    value, slope = count * (excess - ratio.log()), excess / ratio
    # Far below the count Newton's method only doubles the rate; Fisher's weight goes straight.
    curvature = ((ratio.clamp(min=0.25) if rough else ratio) * safe_rate).reciprocal()
    if ordinary:
        return PoissonExpansion(value, slope, curvature)
    value, slope = rate.where(empty, value), slope.masked_fill(empty, 1.0)
    curvature = curvature.masked_fill(empty, 0.0)
    if not outside.any():
        return PoissonExpansion(value, slope, curvature, empty)
    stiffness, gap = 1e4 * (1 + count) / count.square(), rate - count
    return PoissonExpansion(
        (stiffness * gap * gap / 2).where(outside, value),
        (stiffness * gap).where(outside, slope),
        stiffness.where(outside, curvature),
        empty,
        outside,
    )


@dataclass(frozen=True)
class Columns:
    """Some of the parameters, as a view where they are consecutive."""

    index: Tensor
    start: int | None

    @classmethod
    def of(cls, positions: list[int], device: torch.device) -> Columns:
        """Make the selection from ascending positions."""
        start = positions[0] if positions else 0
        consecutive = positions == list(range(start, start + len(positions)))
        index = torch.tensor(positions, dtype=torch.long, device=device)
        return cls(index, start if consecutive else None)

    def __len__(self) -> int:
        return self.index.shape[0]

    def take(self, by_parameter: Tensor) -> Tensor:
        """Return these columns of a tensor of shape (batch, parameter)."""
        if self.start is None:
            return by_parameter.index_select(1, self.index)
        return by_parameter.narrow(1, self.start, len(self))

    def add(self, by_parameter: Tensor, values: Tensor) -> None:
        """Add values to these columns in place."""
        if self.start is None:
            by_parameter.index_add_(1, self.index, values.expand(len(by_parameter), -1))
        else:
            self.take(by_parameter).add_(values)


@dataclass(frozen=True, kw_only=True)
class Constraints(Tables):
    """The auxiliary measurements. In the data they follow the bins, the Poisson ones first.

    Attributes:
        scale: Each Poisson term's count per unit of its parameter, shape (member, term).
        precision: Each Gaussian term's 1/σ², shape (member, term).
        precision_below: The same for a parameter below its measurement, if any differs.
    """

    poisson: Columns
    scale: Tensor
    gaussian: Columns
    precision: Tensor
    precision_below: Tensor | None

    def precision_at(self, offset: Tensor) -> Tensor:
        """Return 1/σ² for parameters that lie this far above their measurements."""
        if self.precision_below is None:
            return self.precision.squeeze(0)
        return self.precision.squeeze(0).where(offset >= 0, self.precision_below.squeeze(0))

    def with_widths(self, columns: Tensor, widths: Tensor) -> Self:
        """Return the constraints with other σ, (member, column), on parameters that have one."""
        terms = torch.searchsorted(self.gaussian.index, columns)
        above, below = (
            None if old is None else old.expand(len(widths), -1).index_copy(1, terms, widths**-2)
            for old in (self.precision, self.precision_below)
        )
        return replace(self, precision=above, precision_below=below)  # type: ignore[arg-type]

    def widths(self) -> tuple[Tensor, Tensor]:
        """Return σ above and below."""
        below = self.precision if self.precision_below is None else self.precision_below
        return self.precision.squeeze(0).rsqrt(), below.squeeze(0).rsqrt()
