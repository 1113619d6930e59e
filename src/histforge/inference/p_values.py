"""CLs and p0 from the fits of a hypothesis."""

from __future__ import annotations

import math

import torch
from torch.special import log_ndtr

from histforge.inference.asymptotics import log_band, log_tails
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.results import CLs, Discovery

_FIT_NAMES = ("background", "free", "tested", "asimov")


def cls_results(hypothesis: Hypothesis) -> list[CLs]:
    """Return each member's CLs. Those of members with a failure mean nothing."""
    fitter, q, q_asimov = hypothesis.fitter, hypothesis.q, hypothesis.q_asimov
    log_cls, log_clb = log_tails(q, q_asimov, hypothesis.statistic)
    band = log_band(q_asimov)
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
            poi=fitter.model.poi or "",
            **fitter.remarks(member),
        )
        for member, row in enumerate(torch.cat([torch.stack(columns, 1), band], 1).tolist())
    ]


def discovery_results(hypothesis: Hypothesis) -> list[Discovery]:
    """Return each member's p0. Only a test for discovery has expected values; others get NaN."""
    fitter, q0, background = hypothesis.fitter, hypothesis.q0, hypothesis.background
    z = torch.stack([q0, hypothesis.q_asimov if hypothesis.discovery else q0 * math.nan], 1).sqrt()
    table = torch.cat([z, log_ndtr(-z), torch.stack([hypothesis.best, background.value], 1)], 1)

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
            poi=fitter.model.poi or "",
            **fitter.remarks(member, *([impossible(member)] if row[5] == math.inf else ())),
        )
        for member, row in enumerate(table.tolist())
    ]
