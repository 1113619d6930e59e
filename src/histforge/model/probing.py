"""Which data of a likelihood are Poisson counts, found from its values alone."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

_ROWS_AT_ONCE = 256


def find_poisson_data(
    nll: Callable[[Tensor, Tensor], Tensor], points: Tensor, expected: Tensor
) -> Tensor:
    """Return for which data one more unit changes the ratio of two points as one more event would.

    Args:
        points: Two sets of parameters that differ in all; `expected` has the data of each.
    """
    size = expected.shape[1]
    more = torch.eye(size + 1, size, dtype=expected.dtype, device=expected.device)
    ratios = [
        nll(points[0].expand(len(data), -1), data) - nll(points[1].expand(len(data), -1), data)
        for data in (expected[0] + more).split(_ROWS_AT_ONCE)
    ]
    ratio, weight = torch.cat(ratios), (expected[1] / expected[0]).log()
    return (ratio[:-1] - ratio[-1] - weight).abs() < 1e-6 * weight.abs()
