"""The results of tests of the POI: CLs, upper limits and p0."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.result import (
    SIGMA_LABELS,
    Result,
    Table,
    plain,
    probability_text,
    second_minimum_note,
)

# The difference in ln CLs, ln(limit) or Z from which the conventional number is another one.
_SAME = 1e-4


@dataclass(frozen=True, kw_only=True, repr=False)
class PoiResult(Result):
    """What every test of the POI reports.

    Attributes:
        calctype: What gave the numbers: "asymptotics" for the formulae, "counting" for sums over
            the counts of nearly empty bins, or "toybased".
        second_minimum: The parameters in which a fit found more than one minimum.
        at_bound: The parameters that ended on a bound in one of the fits.
        conventional: The same result from the minima nearest the start and the asymptotic
            formulae, as pyhf and Combine give it; None if its numbers are these.
    """

    poi: str
    calctype: str = "asymptotics"
    second_minimum: tuple[str, ...] = ()
    at_bound: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    conventional: Self | None = field(default=None, compare=False)

    # The fields that hold expected values.
    _BAND: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _numbers(self) -> Sequence[float]:
        """Return the answers on a scale on which `_SAME` is a small difference."""

    @abstractmethod
    def _keys(self) -> dict[str, Any]:
        """Return the result's own part of the JSON form."""

    @abstractmethod
    def _table(self) -> Table:
        """Return the table of the result's own numbers."""

    def to_dict(self) -> dict[str, Any]:
        names = ("calctype", "second_minimum", "at_bound", "notes")
        remarks = {name: getattr(self, name) for name in names}
        conventional = self.conventional and self.conventional.to_dict()
        return plain({"poi": self.poi, **self._keys(), **remarks}) | {"conventional": conventional}

    def table(self) -> Table:
        title, header, rows, _ = self._table()
        title += ", from sums over the counts" * (self.calctype == "counting")
        if self.conventional is not None:
            _, names, others, _ = self.conventional._table()
            header = (*header, *(f"conventional {name}" for name in names[1:]))
            rows = [(*row, *other[1:]) for row, other in zip(rows, others, strict=True)]
        return Table(title, header, rows, second_minimum_note(self.second_minimum) + self.notes)

    def beside(self, conventional: Any) -> Self:
        """Return the result with a conventional one, if the numbers of that differ."""
        pairs = zip(self._numbers(), conventional._numbers(), strict=True)
        differs = any(abs(a - b) > _SAME + 1e-7 * min(abs(a), abs(b)) for a, b in pairs)
        return replace(self, conventional=conventional) if differs else self

    def with_band_of(self, other: Self) -> Self:
        """Return the result with the expected values, and the remarks, of another."""
        changes: dict[str, Any] = {name: getattr(other, name) for name in self._BAND}
        for name in ("second_minimum", "at_bound", "notes"):
            changes[name] = tuple(dict.fromkeys(getattr(self, name) + getattr(other, name)))
        if other.calctype != "asymptotics":
            changes["calctype"] = other.calctype
        return replace(self, **changes)


@dataclass(frozen=True, kw_only=True, repr=False)
class CLs(PoiResult):
    """The test of one signal strength.

    Attributes:
        log_expected: The natural logarithms of CLs at −2, −1, 0, +1 and +2σ of the background.
        best: The best-fit POI within the statistic's range.
        half_deviance: The minima of the "background", "free", "tested" and "asimov" fits. Where
            another tool disagrees, these show whose minimum is the lower.
    """

    mu: float
    log_observed: float
    log_expected: tuple[float, ...]
    clsb: float
    clb: float
    q: float
    q_asimov: float
    best: float
    half_deviance: dict[str, float]

    _BAND = ("log_expected",)

    @property
    def observed(self) -> float:
        """The observed CLs."""
        return math.exp(self.log_observed)

    @property
    def expected(self) -> tuple[float, ...]:
        """The expected CLs at −2, −1, 0, +1 and +2σ."""
        return tuple(map(math.exp, self.log_expected))

    def __repr__(self) -> str:
        observed, median = (
            probability_text(x, 4) for x in (self.log_observed, self.log_expected[2])
        )
        return f"<CLs {observed} at {self.poi} = {self.mu:g}, median expected {median}>"

    def _numbers(self) -> Sequence[float]:
        return self.log_observed, *self.log_expected

    def _keys(self) -> dict[str, Any]:
        return {
            "mu": self.mu,
            "CLs_obs": self.observed,
            "CLs_exp": self.expected,
            "log_CLs_obs": self.log_observed,
            "log_CLs_exp": self.log_expected,
            "CLsb": self.clsb,
            "CLb": self.clb,
            "q": self.q,
            "q_asimov": self.q_asimov,
            "half_deviance": self.half_deviance,
            "mu_hat": self.best,
        }

    def _table(self) -> Table:
        labels = ["observed", *(f"expected {label}" for label in SIGMA_LABELS)]
        rows = list(zip(labels, map(probability_text, self._numbers()), strict=True))
        return Table(f"CLs at {self.poi} = {self.mu:g}", ("", "CLs"), rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class UpperLimit(PoiResult):
    """CLs upper limits on the POI. One that does not exist is infinite, and a note says why.

    Attributes:
        expected: At the `quantiles` of the background; by default −2, −1, 0, +1 and +2σ.
    """

    cl: float
    observed: float
    expected: tuple[float, ...]
    quantiles: tuple[float, ...] = SIGMA_QUANTILES

    _BAND = ("expected", "quantiles")

    def __repr__(self) -> str:
        text = f"{self.poi} < {self.observed:.4g} at {100 * self.cl:g}% CL"
        if 0.5 in self.quantiles:
            text += f", median expected {self.expected[self.quantiles.index(0.5)]:.4g}"
        return f"<UpperLimit {text}>"

    def _numbers(self) -> Sequence[float]:
        return [math.log(limit or 1e-300) for limit in (self.observed, *self.expected)]

    def _keys(self) -> dict[str, Any]:
        return {
            "cl": self.cl,
            "limit_obs": self.observed,
            "limit_exp": self.expected,
            "quantiles": self.quantiles,
        }

    def _table(self) -> Table:
        labels: Sequence[str] = [f"{100 * quantile:g}%" for quantile in self.quantiles]
        labels = SIGMA_LABELS if self.quantiles == SIGMA_QUANTILES else labels
        rows = [("observed", self.observed)]
        rows += zip((f"expected {label}" for label in labels), self.expected, strict=True)
        return Table(f"Upper limits at {100 * self.cl:g}% CL", ("", self.poi), rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class Discovery(PoiResult):
    """The test of the background-only hypothesis.

    Attributes:
        expected_z: The median significance if the signal is there at the strength `mu`.
    """

    mu: float
    z: float
    log_p0: float
    expected_z: float
    log_expected_p0: float
    best: float

    _BAND = ("expected_z", "log_expected_p0")

    @property
    def p0(self) -> float:
        """The observed p-value."""
        return math.exp(self.log_p0)

    @property
    def expected_p0(self) -> float:
        """The median p-value if the signal is there."""
        return math.exp(self.log_expected_p0)

    def __repr__(self) -> str:
        observed = f"p0 = {probability_text(self.log_p0, 3)}, Z = {self.z:.3f}"
        return f"<Discovery {observed}, expected Z = {self.expected_z:.3f}>"

    def _numbers(self) -> Sequence[float]:
        return self.z, self.expected_z

    def _keys(self) -> dict[str, Any]:
        return {
            "mu": self.mu,
            "p0": self.p0,
            "Z": self.z,
            "log_p0": self.log_p0,
            "p0_exp": self.expected_p0,
            "Z_exp": self.expected_z,
            "log_p0_exp": self.log_expected_p0,
            "mu_hat": self.best,
        }

    def _table(self) -> Table:
        label = f"expected at {self.poi} = {self.mu:g}"
        rows = [
            ("observed", probability_text(self.log_p0), self.z),
            (label, probability_text(self.log_expected_p0), self.expected_z),
        ]
        return Table("Test of the background-only hypothesis", ("", "p0", "Z"), rows)
