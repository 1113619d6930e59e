"""Asymptotic CLs and p0 (Cowan, Cranmer, Gross and Vitells, arXiv:1007.1727).

Tail probabilities are kept as logarithms, so that none underflows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.special import erfcx, log_ndtr

from histforge.inference.fitter import Fitter
from histforge.inference.hypothesis import (
    Asimov,
    Expectation,
    Hypothesis,
    blinded,
    check_choice,
    check_strength,
)
from histforge.model import Model
from histforge.result import (
    SIGMA_LABELS,
    Result,
    Table,
    plain,
    probability_text,
    second_minimum_note,
)

SIGMAS = (-2.0, -1.0, 0.0, 1.0, 2.0)
_FIT_NAMES = ("background", "free", "tested", "asimov")
UpperStatistic = Literal["qtilde", "q"]


@dataclass(frozen=True, kw_only=True, repr=False)
class CLs(Result):
    """The test of one signal strength.

    Attributes:
        log_expected: The natural logarithms of CLs at −2, −1, 0, +1 and +2σ of the background.
        best: The best-fit POI within the statistic's range.
        half_deviance: The minima of the "background", "free", "tested" and "asimov" fits. Where
            another tool disagrees, these show whose minimum is the lower.
        second_minimum: The parameters in which a fit found more than one minimum.
    """

    poi: str
    mu: float
    log_observed: float
    log_expected: tuple[float, ...]
    clsb: float
    clb: float
    q: float
    q_asimov: float
    best: float
    half_deviance: dict[str, float]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def observed(self) -> float:
        """The observed CLs."""
        return math.exp(self.log_observed)

    @property
    def expected(self) -> tuple[float, ...]:
        """The expected CLs at −2, −1, 0, +1 and +2σ."""
        return tuple(map(math.exp, self.log_expected))

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "poi": self.poi,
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
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        labels = ["observed", *(f"expected {label}" for label in SIGMA_LABELS)]
        values = map(probability_text, (self.log_observed, *self.log_expected))
        notes = second_minimum_note(self.second_minimum) + self.notes
        rows = list(zip(labels, values, strict=True))
        return Table(f"CLs at {self.poi} = {self.mu:g}", ("", "CLs"), rows, notes)

    def __repr__(self) -> str:
        observed, median = (
            probability_text(x, 4) for x in (self.log_observed, self.log_expected[2])
        )
        return f"<CLs {observed} at {self.poi} = {self.mu:g}, median expected {median}>"


@dataclass(frozen=True, kw_only=True, repr=False)
class Discovery(Result):
    """The test of the background-only hypothesis.

    Attributes:
        expected_z: The median significance if the signal is there at the strength `mu`.
    """

    poi: str
    mu: float
    z: float
    log_p0: float
    expected_z: float
    log_expected_p0: float
    best: float
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def p0(self) -> float:
        """The observed p-value."""
        return math.exp(self.log_p0)

    @property
    def expected_p0(self) -> float:
        """The median p-value if the signal is there."""
        return math.exp(self.log_expected_p0)

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "poi": self.poi,
                "mu": self.mu,
                "p0": self.p0,
                "Z": self.z,
                "log_p0": self.log_p0,
                "p0_exp": self.expected_p0,
                "Z_exp": self.expected_z,
                "log_p0_exp": self.log_expected_p0,
                "mu_hat": self.best,
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        label = f"expected at {self.poi} = {self.mu:g}"
        rows = [
            ("observed", probability_text(self.log_p0), self.z),
            (label, probability_text(self.log_expected_p0), self.expected_z),
        ]
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table("Test of the background-only hypothesis", ("", "p0", "Z"), rows, notes)

    def __repr__(self) -> str:
        observed = f"p0 = {probability_text(self.log_p0, 3)}, Z = {self.z:.3f}"
        return f"<Discovery {observed}, expected Z = {self.expected_z:.3f}>"


def log_tails(q: Tensor, q_asimov: Tensor, statistic: str) -> tuple[Tensor, Tensor]:
    """Return ln CLs and ln CLb (eqs. 57 and 65 of the paper)."""
    root, width = q.sqrt(), q_asimov.sqrt()
    log_clb = log_ndtr(width - root)
    log_cls = log_ndtr(-root) - log_clb
    if statistic == "qtilde":
        # Both tails can be far out here; their exponents differ by exactly q/2.
        scale = 2 * math.sqrt(2) * width.clamp(min=1e-100)
        near, far = (q - q_asimov).clamp(min=0) / scale, (q + q_asimov) / scale
        deficit = q > q_asimov
        log_cls = ((erfcx(far) / erfcx(near)).log() - q / 2).where(deficit, log_cls)
        log_clb = log_ndtr(-math.sqrt(2) * near).where(deficit, log_clb)
    return log_cls.clamp(max=0), log_clb


def log_band(q_asimov: Tensor) -> Tensor:
    """Return the expected ln CLs at each of `SIGMAS`, along a new last axis."""
    sigmas = q_asimov.new_tensor(SIGMAS)
    return log_ndtr(sigmas - q_asimov.sqrt().unsqueeze(-1)) - log_ndtr(sigmas)


def cls_results(hypothesis: Hypothesis) -> list[CLs]:
    """Return each member's CLs. Those of members with a failure mean nothing."""
    fitter, mu = hypothesis.fitter, hypothesis.mu or 0.0
    model, q, q_asimov = fitter.model, hypothesis.q, hypothesis.q_asimov
    log_cls, log_clb = log_tails(q, q_asimov, hypothesis.statistic)
    band = log_band(q_asimov)
    notes = model.notes(hypothesis.background.point, model.observed, torch.full_like(q, mu))
    columns = [log_cls, (log_cls + log_clb).exp(), log_clb.exp(), q, q_asimov, hypothesis.best]
    minima = [hypothesis.background, hypothesis.free, hypothesis.tested, hypothesis.expected]
    columns += [minimum.value for minimum in minima]
    return [
        CLs(
            poi=model.poi or "",
            mu=mu,
            log_observed=row[0],
            log_expected=tuple(row[10:]),
            clsb=row[1],
            clb=row[2],
            q=row[3],
            q_asimov=row[4],
            best=row[5],
            half_deviance=dict(zip(_FIT_NAMES, row[6:10], strict=True)),
            second_minimum=fitter.second_minimum(member),
            notes=notes[member],
        )
        for member, row in enumerate(torch.cat([torch.stack(columns, 1), band], 1).tolist())
    ]


def asymptotic_cls(
    model: Model,
    mu: float = 1.0,
    *,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
) -> CLs:
    """Return CLs at one value of the POI, with its expected band."""
    check_choice(statistic, UpperStatistic, "a statistic for upper limits")
    check_choice(expected, Expectation, "a kind of expectation")
    check_strength(mu)
    with model.running():
        fitter = Fitter(model, global_search)
        (result,) = cls_results(Hypothesis(fitter, mu, statistic, with_asimov=True))
        fitter.raise_failure()
    if expected == "prefit":
        blind = blinded(model)
        band = asymptotic_cls(blind, mu, statistic=statistic, global_search=global_search)
        return replace(result, log_expected=band.log_expected)
    return result


def _expected_q0(hypothesis: Hypothesis, expected: Expectation) -> Tensor:
    """Return q0 on the Asimov data of the tested signal."""
    fitter = hypothesis.fitter
    if fitter.failures[0]:
        return hypothesis.q0
    if expected == "prefit":
        point = fitter.model.init.clone()
        point[:, hypothesis.column] = hypothesis.mu or 0.0
        hypothesis.asimov = Asimov(fitter, point)
    return hypothesis.q_asimov


def asymptotic_discovery(
    model: Model, mu: float = 1.0, *, expected: Expectation = "postfit", global_search: bool = True
) -> Discovery:
    """Return p0 and Z = √q0, observed and as expected for a signal of strength `mu`."""
    check_choice(expected, Expectation, "a kind of expectation")
    check_strength(mu)
    with model.running():
        fitter = Fitter(model, global_search)
        hypothesis = Hypothesis(fitter, mu, "q0", with_asimov=expected == "postfit")
        q0_asimov, remarks = _expected_q0(hypothesis, expected), []
        if failure := fitter.failures[0]:
            # The observed significance does not need the signal at the strength mu to be possible.
            fitter = Fitter(model, global_search)
            hypothesis, q0_asimov = Hypothesis(fitter, None, "q0"), q0_asimov * math.nan
            fitter.raise_failure()
            remarks.append(f"There is no expected value, since {failure}.")
        z = torch.cat([hypothesis.q0, q0_asimov]).sqrt()
        strength = hypothesis.best.where(hypothesis.best > 0, mu)
        if hypothesis.background.value.isinf().any():
            cause = model.diagnose(hypothesis.background.point, model.observed)
            remarks.append(f"The background alone cannot give these data: {cause}.")
        notes = (*remarks, *model.notes(hypothesis.background.point, model.observed, strength)[0])
        return Discovery(
            poi=model.poi or "",
            mu=mu,
            z=float(z[0]),
            log_p0=float(log_ndtr(-z[0])),
            expected_z=float(z[1]),
            log_expected_p0=float(log_ndtr(-z[1])),
            best=float(hypothesis.best[0]),
            second_minimum=fitter.second_minimum(),
            notes=notes,
        )
