"""The background of each bin as a function of its own variable t, with two derivatives."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

Curve = Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]

_SPEY_FLOOR = 1e-10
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
    variance = q + r * t
    width = variance.clamp(min=_SPEY_FLOOR).sqrt()
    growth = r / (2 * width) * (variance > _SPEY_FLOOR)
    return p + t * width, width + t * growth, growth * (2 - t * growth / width)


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
