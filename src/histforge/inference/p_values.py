"""CLs and p0 from the fits of a hypothesis."""

from __future__ import annotations

import math

import torch
from torch.special import log_ndtr

from histforge.inference.asymptotics import log_band, log_tails, significance_of_log
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.results import CLs, Discovery

_FIT_NAMES = ("background", "free", "tested", "asimov")


def cls_results(hypothesis: Hypothesis) -> list[CLs]:
    """Return each member's CLs. Those of members with a failure mean nothing."""
    q, q_asimov = hypothesis.q, hypothesis.q_asimov
    log_cls, log_clb = log_tails(q, q_asimov, hypothesis.statistic)
    band = log_band(q_asimov)
    if (counting := hypothesis.counting) and len(members := counting.members()):
        tested = hypothesis.tested[members]
        rise = 2 * (tested.value - hypothesis.free.value[members])
        log_cls[members], log_clb[members] = counting.log_cls(members, tested.point, rise)
        band[members] = counting.log_band(members, hypothesis.expected.point[members])
    columns = [log_cls, (log_cls + log_clb).exp(), log_clb.exp(), q, q_asimov, hypothesis.best]
    minima = [hypothesis.background, hypothesis.free, hypothesis.tested, hypothesis.expected]
    columns += [minimum.value for minimum in minima]
    return [
        CLs(
            mu=hypothesis.mu or 0.0,
            log_observed=row[0],
            log_expected=tuple(row[10:]),
            clsb=row[1],
            clb=row[2],
            q=row[3],
            q_asimov=row[4],
            best=row[5],
            half_deviance=dict(zip(_FIT_NAMES, row[6:10], strict=True)),
            **hypothesis.remarks(member),
        )
        for member, row in enumerate(torch.cat([torch.stack(columns, 1), band], 1).tolist())
    ]


def discovery_results(hypothesis: Hypothesis) -> list[Discovery]:
    """Return each member's p0. Only a test for discovery has expected values; others get NaN."""
    fitter, q0, background = hypothesis.fitter, hypothesis.q0, hypothesis.background
    z = torch.stack([q0, hypothesis.q_asimov if hypothesis.discovery else q0 * math.nan], 1).sqrt()
    log_p = log_ndtr(-z)
    if (counting := hypothesis.counting) and len(members := counting.members()):
        counted = log_p[members]
        counted[:, 0] = counting.log_p0(members)
        if hypothesis.discovery:
            point, half = hypothesis.expected.point[members], torch.full_like(q0[members], 0.5)
            counted[:, 1] = counting.log_expected(members, point, half)[0]
        # With no excess, and with data that the background cannot give, the formulae are right.
        usual = (z[members] > 0) & z[members].isfinite()
        log_p[members] = counted.clamp(max=math.log(0.5)).where(usual, log_p[members])
        z[members] = significance_of_log(log_p[members]).where(usual, z[members])
    table = torch.cat([z, log_p, torch.stack([hypothesis.best, background.value], 1)], 1)

    def impossible(member: int) -> str:
        view, row = (
            fitter.model.select(table.new_tensor([member]).long()),
            slice(member, member + 1),
        )
        cause = view.diagnose(background.point[row], fitter.model.observed[row])
        return f"The background alone cannot give these data: {cause}."

    return [
        Discovery(
            mu=hypothesis.mu or 0.0,
            z=row[0],
            expected_z=row[1],
            log_p0=row[2],
            log_expected_p0=row[3],
            best=row[4],
            **hypothesis.remarks(member, *([impossible(member)] if row[5] == math.inf else ())),
        )
        for member, row in enumerate(table.tolist())
    ]
