"""J = ∂(bin total)/∂θ for a batch, and the solve with JᵀWJ plus a diagonal."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

# The rows of a large symmetric product that are computed at once.
_STRIP = 128


class Jacobian(NamedTuple):
    """Local parameters act on one bin each, and come last in θ.

    Attributes:
        flat: The storage of both parts, side by side.
        shared: Shape (batch, bin, shared parameter).
        local: Shape (batch, local parameter), as has `local_bin`, the bin of each.
    """

    flat: Tensor
    shared: Tensor
    local: Tensor
    local_bin: Tensor

    @classmethod
    def zeros(cls, totals: Tensor, shared: int, local_bin: Tensor) -> Jacobian:
        """Make the matrix for totals of the shape (batch, bin)."""
        (batch, bins), local = totals.shape, local_bin.shape[0]
        flat = totals.new_zeros(batch, bins * shared + local)
        parts = flat.split_with_sizes([bins * shared, local], 1)
        return cls(flat, parts[0].view(batch, bins, shared), parts[1], local_bin.expand(batch, -1))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Jacobian:
        """Return the matrix of a function of each entry, for products only."""
        return Jacobian(self.flat, function(self.shared), function(self.local), self.local_bin)

    def times(self, vector: Tensor) -> Tensor:
        """Return J times a vector, shape (batch, bin)."""
        _, shared, local, local_bin = self
        if not local.shape[1]:
            return contract(vector, shared.mT)
        part, local_part = vector.split_with_sizes([shared.shape[2], local.shape[1]], 1)
        return contract(part, shared.mT).scatter_add_(1, local_bin, local * local_part)

    def transposed_times(self, by_bin: Tensor) -> Tensor:
        """Return Jᵀ times a vector, shape (batch, parameter)."""
        _, shared, local, local_bin = self
        if not local.shape[1]:
            return contract(by_bin, shared)
        return torch.cat([contract(by_bin, shared), local * by_bin.gather(1, local_bin)], 1)

    def solver(self, weight: Tensor, diagonal: Tensor, free: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a solve with JᵀWJ plus a positive diagonal, over the parameters that are free."""
        _, shared, local, local_bin = self
        sizes = [shared.shape[2], local.shape[1]]
        inverse = free / diagonal
        shared_inverse, local_inverse = inverse.split_with_sizes(sizes, 1)
        local_gain = local * local_inverse
        # Each local parameter only widens the variance of its bin, and so drops out.
        variance = weight.clamp(min=1e-100).reciprocal()
        variance.scatter_add_(1, local_bin, local * local_gain)

        if shared.shape[1] < shared.shape[2]:  # Woodbury's identity leaves a bins × bins system.
            solve_bins = _definite_solver(shared * shared_inverse.unsqueeze(1), shared, variance)

            def solve_in_bins(vector: Tensor) -> Tensor:
                response = solve_bins(self.times(inverse * vector))
                return inverse * (vector - self.transposed_times(response))

            return solve_in_bins

        mask = free[:, : sizes[0]]
        gain = shared / variance.unsqueeze(2)
        solve_shared = _definite_solver(gain.mT, shared.mT, diagonal[:, : sizes[0]], mask)

        def solve_in_parameters(vector: Tensor) -> Tensor:
            right, local_right = vector.split_with_sizes(sizes, 1)
            shift = torch.zeros_like(variance).scatter_add_(1, local_bin, local_gain * local_right)
            step = solve_shared((right - contract(shift, gain)) * mask)
            response = ((shift + contract(step, shared.mT)) / variance).gather(1, local_bin)
            return torch.cat([step, local_inverse * local_right - local_gain * response], 1)

        return solve_in_parameters


def contract(vectors: Tensor, matrices: Tensor) -> Tensor:
    """Return each row times its own matrix, or times the only one."""
    if matrices.shape[0] == 1:
        return torch.mm(vectors, matrices.squeeze(0))
    return torch.bmm(vectors.unsqueeze(1), matrices).squeeze(1)


def _definite_solver(
    left: Tensor, right: Tensor, diagonal: Tensor, mask: Tensor | None = None
) -> Callable[[Tensor], Tensor]:
    """Return a solve with a diagonal plus the masked block of left @ rightᵀ, which is symmetric."""
    if (size := left.shape[1]) < 2 * _STRIP:
        matrix = torch.bmm(left, right.mT)
    else:  # The factorisation reads only the lower half.
        matrix = left.new_zeros(left.shape[0], size, size)
        for start in range(0, size, _STRIP):
            end = start + _STRIP
            matrix[:, start:end, :end] = torch.bmm(left[:, start:end], right[:, :end].mT)
    if mask is not None:
        matrix.mul_(mask.unsqueeze(1) * mask.unsqueeze(2))
    matrix.diagonal(0, 1, 2).add_(diagonal)
    factor = torch.linalg.cholesky_ex(matrix).L
    return lambda vector: torch.cholesky_solve(vector.unsqueeze(2), factor).squeeze(2)
