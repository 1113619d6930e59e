"""Variations that add up before they act: interpolation codes 0, 1, 2 and 4p.

Each is α·S + g(α)·A, with S and A the odd and even half of the variation, and g(α) = |α| apart
from a join near 0. The sum over parameters is one matrix product, [α, g(α)] @ [S; A].
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from histforge.model.jacobian import Jacobian
from histforge.model.rates import TINY, Factors, Piece
from histforge.model.shifts import Shifts
from histforge.spec import Curve


def even_part(alpha: Tensor, curve: Curve) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return g(α) with its first and second derivative."""
    if curve.join == "kink":
        slope = 1 - 2 * (alpha < 0).to(alpha.dtype)
        return alpha * slope, slope, None
    width = curve.width
    t = (alpha if width == 1 else alpha / width).clamp(-1, 1)
    square = t * t
    if curve.join == "parabola":
        return t * (2 * alpha - width * t), 2 * t, (square < 1).to(alpha.dtype) * (2 / width)
    # g = α·h(t), with the smooth step h(t) = (15t − 10t³ + 3t⁵)/8.
    step = ((0.375 * square - 1.25) * square + 1.875) * t
    slope = ((2.25 * square - 5.0) * square + 3.75) * t
    bend = (11.25 * square - 15.0) * square + 3.75
    return alpha * step, slope, bend if width == 1 else bend / width


@dataclass(frozen=True, kw_only=True)
class Morphing(Piece):
    """One layer: a base plus shifts, then perhaps an exponential or a floor.

    Attributes:
        base: Shape (member, cell), as are `floor` and `softness`.
        floor: Far below any yield for cells that have none.
        softness: The half width over which the corner at the floor is rounded.
    """

    base: Tensor
    shifts: tuple[Shifts, ...]
    exponential: bool = False
    floor: Tensor | None = None
    softness: Tensor | None = None

    def at(self, theta: Tensor) -> Factors:
        return _Morphed(self, theta)

    @property
    def can_floor(self) -> bool:
        return not self.exponential and (self.floor is None or bool((self.floor < 0).any()))

    def mark_kinks(self, kinks: Tensor) -> None:
        for shifts in self.shifts:
            if shifts.curve.join == "kink":
                bent = (shifts.summed_products(torch.ones_like(self.base))[2] > 0).any(0)
                shifts.own(kinks).logical_or_(bent)


class _Morphed(Factors):
    def __init__(self, piece: Morphing, theta: Tensor) -> None:
        self._piece = piece
        self._curves = []
        total = piece.base
        for shifts in piece.shifts:
            alpha = shifts.own(theta)
            even, slope, bend = even_part(alpha, shifts.curve)
            total = total + shifts.on_cells(alpha, even)
            self._curves.append((shifts, alpha, even, slope, bend))
        # x′/x, and x·x″/x′², as functions of the summed shifts.
        self._relative: Tensor | float = 1.0
        self._convexity: Tensor | float | None = 1.0
        if piece.exponential:
            total = total.exp()
        elif piece.floor is not None and (softness := piece.softness) is not None:
            ramp = ((total - piece.floor) / (2 * softness) + 0.5).clamp(0, 1)
            total = torch.where(ramp < 1, piece.floor + softness * ramp * ramp, total) + TINY
            rounding = (ramp > 0) & (ramp < 1)
            self._relative = ramp / total
            self._convexity = (total / (2 * softness * ramp * ramp)).where(rounding, 0.0)
        else:
            total = total + TINY
            self._relative, self._convexity = total.reciprocal(), None
        self.value = total.unsqueeze(0)

    def floored(self) -> Tensor:
        # A yield that is negative to begin with, as interference is, has a right to be.
        return self.value.clamp(min=TINY).where(self._piece.base >= 0, self.value)

    def add_gradient(self, weight: Tensor, gradient: Tensor) -> None:
        weight = weight[0] * self._relative
        for shifts, _, _, slope, _ in self._curves:
            odd, even = shifts.summed(weight)
            shifts.own(gradient).add_(odd).addcmul_(even, slope)

    def add_jacobian(self, rate: Tensor, jacobian: Jacobian) -> None:
        partial = rate * self._relative
        for shifts, _, _, slope, _ in self._curves:
            shifts.add_jacobian(partial, slope, jacobian)

    def add_diagonal(self, weight: Tensor, diagonal: Tensor) -> None:
        self._weight = weight
        self._even_weights = []
        for shifts, _, _, _, bend in self._curves:
            even = shifts.summed(weight * self._relative)[1]
            self._even_weights.append(even)
            if bend is not None:
                shifts.own(diagonal).addcmul_(even, bend)

    def push(self, vector: Tensor) -> Tensor:
        changes = []
        for shifts, _, _, slope, _ in self._curves:
            part = shifts.own(vector)
            changes.append(shifts.on_cells(part, part * slope))
        return (sum(changes[1:], changes[0]) * self._relative).unsqueeze(0)

    def pull(self, weight: Tensor, vector: Tensor, pushed: Tensor, product: Tensor) -> None:
        if self._convexity is not None:
            weight = torch.addcmul(weight, self._weight * self._convexity, pushed)
        self.add_gradient(weight, product)

    def add_sweep(self, grid: Tensor, change: Tensor) -> None:
        for curve, weight in zip(self._curves, self._even_weights, strict=True):
            shifts, alpha, even, slope, _ = curve
            move = grid - alpha.unsqueeze(-1)
            even_move = even_part(grid, shifts.curve)[0] - even.unsqueeze(-1)
            bend = even_move - move * slope.unsqueeze(-1)
            shifts.own(change).addcmul_(bend, weight.unsqueeze(-1))
            if self._piece.exponential:
                # To second order in the exponent, which is enough to flag a large variation.
                moves = move * move / 2, move * even_move, even_move * even_move / 2
                for product, summed in zip(
                    moves, shifts.summed_products(self._weight), strict=True
                ):
                    shifts.own(change).addcmul_(product, summed.unsqueeze(-1))
