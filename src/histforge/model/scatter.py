"""Scattered starts, for the minima that no move of a single parameter reveals.

They are both cheap and telling where a model is small, so there a mere suspicion earns many. A
large model gets a few, and only on evidence.
"""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from histforge.solver import Restarts

if TYPE_CHECKING:
    from histforge.model.expansion import BinnedExpansion

# A model is small with at most this many α and bins. In a large one, this many α are scattered.
_FEW_ALPHAS, _FEW_BINS = 24, 60
_STARTS_IF_LARGE, _STARTS_IF_SMALL, _STARTS_IF_STRAINED = 4, 32, 96
# The share of a constraint's curvature, the half deviance and the pull that raise a suspicion.
_WOBBLE, _STRAIN, _STRONG_PULL = 0.25, 10.0, 2.0
_RETREAT, _MOST_RETREATS = 0.6, 8


def scattered(
    expansion: BinnedExpansion, free: Tensor, convexity: Tensor, suspect: Tensor, thorough: Tensor
) -> list[Restarts]:
    """Return starts with the least convex α, and in a small model every parameter, scattered.

    Args:
        convexity: What each α adds to its constraint's curvature at worst, as a share of it.
        suspect: Which minima have other restarts already.
        thorough: Which functions are known to have several minima.
    """
    model, theta, prior = expansion.model, expansion.theta, expansion.prior
    pattern, centre = _pattern(theta.device), expansion.centres
    is_alpha = model.reach.isfinite()
    alphas, factors = free & is_alpha, free & ~is_alpha
    # The width of each constraint at its centre, which for a Poisson one is not that here.
    width = (prior + 1e-30).rsqrt() * (prior > 0)
    if len(poisson := model.constraints.poisson):
        width[:, poisson.index] = (poisson.take(centre) / model.constraints.scale).sqrt()
    width = width * free
    constrained = factors & (width > 0)
    small = (alphas.sum(1) <= _FEW_ALPHAS) & (model.bins <= _FEW_BINS)
    strained = expansion.value > _STRAIN + 1.5 * model.bins

    # How much the products of parameters bend the function, against what the constraints hold.
    probe = _probe(theta.device, theta.shape[1])
    tension = (width * expansion.bend_along(width * probe)).abs()
    # A free factor at zero may have lost a close contest, or sit on a saddle with another one.
    information = expansion.information
    dead = factors & ~constrained & (theta.abs() < 1e-9) & (theta * theta * information < 1e-12)
    evidence = (dead & (information < 1e-24)) | (constrained & (tension > 1))
    hints = (dead & model.nuisances) | (convexity < -_WOBBLE)
    hints |= (width > 0) & ((theta - centre).abs() > _STRONG_PULL * width)
    hints |= tension > _WOBBLE
    thorough = thorough | evidence.any(1)
    if expansion.force is not None:  # The region where totals are ≥ 0 may come in pieces.
        suspect = suspect | (expansion.force > 0).any(1)
    suspect = suspect | thorough | strained | hints.any(1)
    if not (wanted := suspect.where(small, thorough)).any():
        return []

    count = torch.where(strained, _STARTS_IF_STRAINED, _STARTS_IF_SMALL)
    count = count.where(small, _STARTS_IF_LARGE) * wanted
    owner, index = (torch.arange(len(pattern), device=theta.device) < count[:, None]).nonzero().T
    # A poor fit leaves room for minima further out.
    noise = pattern[index] * (expansion.value / 6).sqrt().clamp(0.8, 2.0)[owner, None]
    rank = convexity.where(alphas, math.inf).argsort(dim=1, stable=True).argsort(dim=1)[owner]
    of_alphas = pad(noise, (0, 1)).gather(1, rank.clamp(max=_FEW_ALPHAS))
    starts = of_alphas.where(alphas[owner] & (rank < _FEW_ALPHAS), theta[owner])

    of_factors = noise.flip(1).gather(1, factors.cumsum(1)[owner] % _FEW_ALPHAS)
    revived = (3 * information.rsqrt()).where(information > 1e-24, 1.0).where(dead, theta)[owner]
    spun = revived * (of_factors * (small[:, None] | dead)[owner]).exp()
    centre = centre[owner]
    varied = centre + of_factors * width[owner]
    varied = varied.maximum(0.02 * centre).where(centre > 0, varied)
    varied = varied.where((small[:, None] | (tension > 1))[owner], starts)
    found = Restarts(owner, varied.where(constrained[owner], spun.where(factors[owner], starts)))
    return [found if small.all() else tamed(expansion, found)]


def tamed(expansion: BinnedExpansion, restarts: Restarts) -> Restarts:
    """Draw back the starts at which a steep sample has exploded.

    Newton's method takes only a factor of e off an exponential in each step.
    """
    if not expansion.model.inflations:
        return restarts
    owner, point = restarts
    rows = torch.arange(len(owner), device=owner.device)
    for _ in range(_MOST_RETREATS):
        now, total = expansion.total[owner[rows]], expansion.totals_at(owner[rows], point[rows])
        wild = (total > 4 * now + 10) | ((total < now / 4) & (now > 1))
        if not len(rows := rows[wild.any(1)]):
            break
        point[rows] = torch.lerp(expansion.theta[owner[rows]], point[rows], _RETREAT)
    return restarts


@lru_cache(maxsize=64)
def _probe(device: torch.device, size: int) -> Tensor:
    """Return a fixed direction in which every parameter moves by about 1."""
    pattern = _pattern(device)
    return (pattern[0].sign() + pattern[2] / 4).repeat(size // _FEW_ALPHAS + 1)[:size]


@cache
def _pattern(device: torch.device) -> Tensor:
    """Return fixed standard normal points, each followed by its mirror image."""
    size = (_STARTS_IF_STRAINED // 2, 1, _FEW_ALPHAS)
    points = np.random.RandomState(0).standard_normal(size) * [[1], [-1]]
    return torch.as_tensor(points.reshape(-1, _FEW_ALPHAS), device=device)
