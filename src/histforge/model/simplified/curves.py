"""The background of each bin as a function of its own variable t, with two derivatives."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Curve = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_SPEY_FLOOR = 1e-10
# The distance in t over which the edge of that floor is rounded.
_EDGE = 1e-5
# No fit goes this far out in t to reach another branch.
_FAR = 4.0


def quadratic(t: Tensor, p: Tensor, q: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return p + q t + r t²."""
    bend = r * t
    return p + t * (q + bend), q + 2 * bend, 2 * r


def barlow(t: Tensor, p: Tensor, q: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return p + x, where x = t √(q + r x): a variance that is linear in the yield."""
    half = r * t / 2
    root = (half * half + q + 1e-200).sqrt()
    width, tilt = root + half, half / root
    return p + t * width, width * (1 + tilt), r * (1 + tilt * (3 - tilt * tilt) / 2)


def spey(t: Tensor, p: Tensor, q: Tensor, r: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return p + t √(q + r t), with Spey's floor under the root."""
    # A minimum can sit on the floor's edge, where Newton's method needs a derivative.
    excess, blur = q + r * t - _SPEY_FLOOR, _EDGE * r.abs() + 1e-30
    root = (excess * excess + blur * blur).sqrt()
    above = excess.clamp(min=0) + blur * blur / (2 * (root + excess.abs()))
    width = (above + _SPEY_FLOOR).sqrt()
    growth = r * above / (2 * root * width)
    bend = ((r * blur) ** 2 / (4 * root**3) - growth * growth) / width
    return p + t * width, width + t * growth, 2 * growth + t * bend


def other_branches(curve: str, t: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """Return values of t that may lie in other basins, (try, batch, bin), or NaN for none."""
    if curve == "quadratic":  # The same yield on the other side of the vertex.
        mirrored = -q / r - t
        worthwhile = (mirrored.abs() < t.abs() + 1) & ((mirrored - t).abs() > 0.3)
        return mirrored.where(worthwhile, torch.nan).unsqueeze(0)
    # Spey's curve turns back at 2/3 of the way to its floor, and a fit on the floor feels nothing.
    floor = -q / r
    lost = ((t - 2 * floor / 3) * r < 0) | (q <= 0)
    nearest = (floor / 3).where(q > 0, floor.where((t - floor) * r < 0, 0.0))
    tries = torch.stack([nearest.expand_as(t), nearest + r.sign()])
    return tries.where(lost & (floor.abs() < _FAR), torch.nan)


CURVES: dict[str, Curve] = {"quadratic": quadratic, "barlow": barlow, "spey": spey}
