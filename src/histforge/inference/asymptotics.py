"""The asymptotic formulae (Cowan, Cranmer, Gross and Vitells, arXiv:1007.1727).

Tail probabilities are kept as logarithms, so that none underflows.
"""

from __future__ import annotations

import math

from torch import Tensor
from torch.special import erfcx, log_ndtr, ndtri

from histforge.inference.arguments import SIGMAS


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


def significance_of_log(log_p: Tensor) -> Tensor:
    """Return the Z with Φ(−Z) = p, from ln p."""
    square = -2 * log_p
    far_out = (square - (2 * math.pi * square).log()).sqrt()
    return far_out.where(log_p < -600, 0.0 - ndtri(log_p.exp()))
