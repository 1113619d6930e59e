"""Upper limits: the observed one and the whole band of every member in one root search."""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor
from torch.special import ndtri

from histforge.inference.asymptotics import log_tails, significance_of_log
from histforge.inference.crossings import Crossings, Plan
from histforge.inference.fitter import Fits
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.results import UpperLimit
from histforge.inference.statistics import one_sided
from histforge.solver import Minimum, solve_newton
from histforge.solver.roots import End

NO_LIMIT = (
    "An infinite limit does not exist: nuisance parameters can hide the signal at any strength, "
    "so CLs levels out above the threshold."
)
PAST_BOUND = (
    "An infinite limit does not exist: CLs is still above the threshold at the POI's bound."
)
# The formulae are cheap, so their slope comes from a second value, this far off in ln μ.
_NUDGE = 1e-6


class LimitSearch(Crossings):
    """The searches of every member: the observed limit, then one per quantile.

    Every search has a fit to Asimov data. The observed ones also have a fit to the data.
    """

    def __init__(self, hypothesis: Hypothesis, cl: float, quantiles: Sequence[float]) -> None:
        self.hypothesis, self.cl, self.quantiles = hypothesis, cl, tuple(quantiles)
        model, normal = hypothesis.fitter.model, NormalDist()
        # These solve Φ(z_p − z) = (1 − cl) p. The observed CLs is put on the median's scale.
        targets = [normal.inv_cdf(p) - normal.inv_cdf((1 - cl) * p) for p in (0.5, *quantiles)]
        order = torch.arange(model.members * len(targets), device=model.device)
        self.member, self.is_observed = order // len(targets), order % len(targets) == 0
        target = model.tensor(targets).repeat(model.members)
        self.share = model.tensor([0.5, *quantiles]).repeat(model.members)
        super().__init__(
            hypothesis.profile,
            column=torch.full_like(order, hypothesis.column),
            sign=torch.ones_like(target),
            target=target,
            owner=torch.cat([order, order[self.is_observed]]),
            guide=order.where(~self.is_observed, len(order) + self.member),
        )

    def results(self) -> list[UpperLimit]:
        """Return each member's limits. Those of members with a failure mean nothing."""
        fitter, members = self.fitter, self.fitter.model.members
        healthy = self.member.new_tensor([not failure for failure in fitter.failures]).bool()
        value, end = self.find(healthy[self.member])
        for member in self.member[(end == End.FAILED) | (value <= 0)].tolist():
            fitter.failures[member] = fitter.failures[member] or (
                "the search for the limit did not converge. Look for bins whose yield turns "
                "negative as the signal grows"
            )
        limits = value.masked_fill(end == End.BOUND, math.inf).view(members, -1).tolist()
        reasons = {End.LEVEL: NO_LIMIT, End.BOUND: PAST_BOUND}
        return [
            UpperLimit(
                cl=self.cl,
                observed=row[0],
                expected=tuple(row[1:]),
                quantiles=self.quantiles,
                **self.hypothesis.remarks(
                    member, *(text for why, text in reasons.items() if why in ends)
                ),
            )
            for member, (row, ends) in enumerate(
                zip(limits, end.view(members, -1).tolist(), strict=True)
            )
        ]

    def plan(self) -> Plan:
        hypothesis, profile = self.hypothesis, self.profile
        rows = torch.cat([self.member + len(hypothesis.best), self.member[self.is_observed]])
        fits = profile.fits.rows(rows)._replace(start=profile.free.point[rows])
        best = hypothesis.asimov_best[self.member]
        best = best.maximum(hypothesis.best[self.member] * self.is_observed).clamp(min=0)
        # Along a curved POI the search walks in small steps, and CLs ≥ 1/2 up to the best fit.
        walks = hypothesis.column in self.fitter.curved and self.cl > 0.5
        origin = best * walks
        return Plan(fits, origin, self._parabolic_distance() + best - origin)

    def significance(
        self, searches: Tensor, fits: Fits, minimum: Minimum, rise: Tensor
    ) -> tuple[Tensor, Tensor]:
        statistic, size = self.hypothesis.statistic, len(searches)
        column, free = self.hypothesis.column, self.profile.free
        values = torch.stack([minimum.value, torch.add(minimum.value, rise, alpha=_NUDGE)])
        q = (2 * (values - free.value[fits.row])).clamp(min=0)
        q = one_sided(q, free.point[fits.row, column], minimum.point[:, column], statistic)
        z, observed = q[:, :size].sqrt(), self.is_observed[searches]
        if len(rise) > size:
            log_cls, _ = log_tails(q[:, size:], q[:, :size][:, observed], statistic)
            own = significance_of_log(log_cls + math.log(0.5))
            z[:, observed] = own.masked_fill(q[:, size:].isinf(), math.inf)
        log_z = z.clamp(min=1e-9).log()
        log_z, slope = log_z[0], (log_z[1] - log_z[0]) / _NUDGE
        if self.hypothesis.counting is not None:
            counted = self.hypothesis.counting.chosen[self.member[searches]] & log_z.isfinite()
            log_z = log_z.where(~counted, self._counted(searches, counted, fits, minimum))
            # The sums have no slope of their own, but lie close to the formulae.
            secant = self.roots.secant(searches, self.target[searches].log() - log_z)
            slope = secant.where(counted & (secant > 0.2 * slope) & secant.isfinite(), slope)
        return log_z, slope

    def _counted(self, searches: Tensor, wanted: Tensor, fits: Fits, minimum: Minimum) -> Tensor:
        """Return the ln z at which the formulae would give the CLs that the sums over counts do."""
        counting, observed = self.hypothesis.counting, self.is_observed[searches]
        members, share = self.member[searches], self.share[searches]
        log_cls = torch.zeros_like(share)
        if len(rows := (wanted & ~observed).nonzero()[:, 0]):
            log_cls[rows] = counting.log_expected(members[rows], minimum.point[rows], share[rows])[
                1
            ]
        if len(rows := (wanted & observed).nonzero()[:, 0]):
            on_data = len(searches) + observed.cumsum(0)[rows] - 1
            rise = self.profile.rise(fits, minimum)[on_data]
            log_cls[rows] = counting.log_cls(members[rows], minimum.point[on_data], rise)[0]
        return (ndtri(share) + significance_of_log(log_cls + share.log())).clamp(min=1e-9).log()

    def _parabolic_distance(self) -> Tensor:
        """Return the μ at which the expansion around the Asimov fit reaches each target."""
        hypothesis, column, members = (
            self.hypothesis,
            self.hypothesis.column,
            len(self.profile.stamp),
        )
        asimov, points = self.profile.fits.rows(slice(members // 2, None)), hypothesis.asimov.point
        problem, parts = self.fitter.problem(asimov), []
        for rows in asimov.members.split(problem.chunk):
            point = points[rows]
            expansion = problem.expand(rows, point, None, None)
            unit = torch.zeros_like(point)
            unit[:, column] = 1
            free = ((point > asimov.low[rows]) & (point < asimov.high[rows])) | (unit > 0)
            profiled = 1 / solve_newton(expansion, unit, free, 0.0, 2)[1][:, 0]
            alone = expansion.hessian_product(unit)[:, column]
            parts.append((profiled.fmax(1e-6 * alone).fmin(alone), expansion.gradient[:, column]))
        curvature, slope = (
            torch.cat(x)[self.member].clamp(min=0) for x in zip(*parts, strict=True)
        )
        square = self.target.square()
        guess = square / (slope + (slope * slope + curvature * square).sqrt())
        # A nearly empty bin is only quadratic for a moment: q never outgrows twice the signal.
        point = points.clone()
        point[:, column] = 1
        events = (self.fitter.model.expected_data(point) - asimov.data).abs().sum(1)[self.member]
        guess = guess.fmax((square / (2 * events)).where(events > 0, 0.0))
        return guess.where((guess > 0) & (guess < 1e30), 1.0)
