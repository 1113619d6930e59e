"""Expansions from a whole Hessian matrix, given in closed form or by autograd."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from histforge.solver.problem import Expansion, Penalty, Restarts


class DenseExpansion(Expansion):
    """An expansion that holds its Hessian, shape (batch, parameter, parameter)."""

    def __init__(
        self, value: Tensor, gradient: Tensor, hessian: Tensor, force: Tensor | None = None
    ) -> None:
        self.value, self.gradient, self._hessian, self.force = value, gradient, hessian, force

    def hessian(self) -> Tensor:
        return self._hessian

    def hessian_product(self, vector: Tensor) -> Tensor:
        return (vector.unsqueeze(1) @ self._hessian).squeeze(1)

    def preconditioner(self, free: Tensor) -> Callable[[Tensor], Tensor]:
        size = self._hessian.diagonal(dim1=1, dim2=2).abs()
        scale = free * torch.where(size > 1e-200, size, 1.0).rsqrt()
        matrix = (self._hessian * scale.unsqueeze(1) * scale.unsqueeze(2)).nan_to_num(0, 0, 0)
        matrix = matrix + torch.diag_embed(1 - free + 1e-12)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        if failed.any():
            bent = failed.nonzero()[:, 0]
            values, vectors = torch.linalg.eigh(matrix[bent])
            values = values.abs() + 1e-8 * values.abs().amax(-1, keepdim=True)
            factor[bent] = torch.linalg.cholesky_ex((vectors * values.unsqueeze(1)) @ vectors.mT).L

        def solve(vector: Tensor) -> Tensor:
            return scale * torch.cholesky_solve((scale * vector).unsqueeze(-1), factor).squeeze(-1)

        return solve


class _Opaque(DenseExpansion):
    """The expansion of a function of which nothing else is known."""

    point: Tensor

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts:
        """Return each minimum's mirror image, and fixed points on the scale of its values."""
        noise = np.random.RandomState(0).standard_normal((2, 1, self.point.shape[1]))
        moves = torch.as_tensor(noise, device=low.device) * self.point.abs().clamp(min=1)
        starts = torch.cat([-self.point, *(self.point + moves), *(self.point - moves)])
        return Restarts(torch.arange(len(low), device=low.device).repeat(5), starts)


def autograd_expansion(
    function: Callable[..., tuple[Tensor, Tensor | None]],
    point: Tensor,
    data: Tensor,
    penalty: Penalty | None,
) -> DenseExpansion:
    """Expand `function(point, data)`, which returns a value and a slack for each row."""
    # Tensors made in inference mode can only enter a graph as copies.
    with torch.inference_mode(False), torch.enable_grad():
        point = point.clone().requires_grad_()
        value, slack = function(point, data.clone())
        force = None
        if penalty is not None and slack is not None:
            terms, force, _ = Penalty(*(part.clone() for part in penalty)).terms(slack)
            value, force = value + terms.sum(-1), force.detach()
        # The vanishing term keeps every parameter in the graph of the second derivative.
        total = value.sum() + 0 * point.square().sum()
        (gradient,) = torch.autograd.grad(total, point, create_graph=True)
        units = torch.eye(point.shape[1], dtype=point.dtype, device=point.device)
        (hessian,) = torch.autograd.grad(
            gradient, point, units.unsqueeze(1).expand(-1, *point.shape), is_grads_batched=True
        )
    expansion = _Opaque(value.detach(), gradient.detach(), hessian.transpose(0, 1), force)
    expansion.point = point.detach()
    return expansion
