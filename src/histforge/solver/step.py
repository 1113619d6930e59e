"""One Newton step within bounds."""

from __future__ import annotations

import torch
from torch import Tensor

from histforge.solver.problem import Expansion, dot


def newton_step(
    expansion: Expansion, point: Tensor, low: Tensor, high: Tensor, negligible: Tensor, effort: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the point to try next, the decrement gᵀH⁻¹g, shape (batch, 1), and the uncut step.

    The decrement is twice the fall in value that the expansion predicts.

    Args:
        negligible: The decrement below which a rough step will do.
        effort: The most conjugate-gradient iterations to spend.
    """
    gradient = expansion.gradient
    at_low, at_high = point <= low, point >= high
    held = (at_low & (gradient >= 0)) | (at_high & (gradient <= 0))
    for _ in range(3):
        step, decrement = solve_newton(expansion, gradient, ~held, negligible, effort)
        blocked = (at_low & (step < 0)) | (at_high & (step > 0))
        if not blocked.any():
            break
        held = held | blocked

    if (step_range := expansion.step_range()) is not None:
        low, high = low.maximum(point - step_range[0]), high.minimum(point + step_range[1])
    wanted = point + step
    target = wanted.clamp(low, high)
    if not torch.equal(target, wanted):
        # Either cut back only the parameters that overshoot, or stop all where the first does.
        projected = target - point
        share = torch.where(target != wanted, projected / step, 1.0).amin(-1, keepdim=True)
        bend = dot(projected, expansion.hessian_product(projected)).clamp(min=0)
        stop = dot(gradient, projected) + bend / 2 > decrement * share * (share / 2 - 1)
        # The excess makes rounding land on the bound, not next to it.
        stopped = torch.addcmul(point, step, share * (1 + 1e-12)).clamp(low, high)
        target = torch.where(stop & (share > 0) & (share < 1), stopped, target)
    if (trusted := expansion.trusted_share(target - point)) is not None:
        target = torch.lerp(point, target, trusted)
    return target, decrement, step


def solve_newton(
    expansion: Expansion, gradient: Tensor, free: Tensor, negligible: Tensor | float, effort: int
) -> tuple[Tensor, Tensor]:
    """Return −H⁻¹g over the free parameters, and gᵀH⁻¹g, by preconditioned conjugate gradients.

    Each row stops by its own criterion, and where it meets negative curvature it goes downhill.
    """
    solve = expansion.preconditioner(free.to(gradient.dtype))
    residual = -gradient
    direction = solve(residual)
    size = dot(residual, direction).abs()
    if not effort or not (active := size > negligible).any():
        return direction, size
    # Solving more exactly as the minimum nears keeps Newton's quadratic convergence.
    goal = (size * size.clamp(max=1e-2)).clamp(min=negligible * 0.1)
    step, decrement = direction * ~active, size * ~active
    for _ in range(effort):
        product = expansion.hessian_product(direction)
        curvature = dot(direction, product)
        convex = curvature > 1e-10 * size
        curvature = torch.where(convex, curvature, curvature.abs().maximum(0.25 * size))
        length = torch.where(active, size / curvature, 0.0)
        step = torch.addcmul(step, length, direction)
        decrement = torch.addcmul(decrement, length, size)
        residual = torch.addcmul(residual, length, product, value=-1)
        improvement = solve(residual)
        previous, size = size, dot(residual, improvement)
        active = active & convex & (size > goal)
        if not active.any():
            break
        direction = torch.where(active, torch.addcmul(improvement, size / previous, direction), 0.0)
    return step, decrement
