"""The values at which a scan tests a parameter."""

from __future__ import annotations

import math

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from histforge.errors import InputError

Array = NDArray[np.float64]
MOST_POINTS = 10**5


def checked_axis(values: ArrayLike, name: str) -> Array:
    """Return the values of a scan in order, or refuse them."""
    try:
        axis = np.unique(np.asarray(values, dtype=float))
    except (TypeError, ValueError):
        axis = np.array([math.nan])
    if not (0 < len(axis) <= MOST_POINTS and np.isfinite(axis).all()):
        remedy = f"Give from 1 to {MOST_POINTS:,} finite numbers"
        raise InputError.of(f"{name!r} cannot be scanned over these values", remedy)
    return axis


def check_points(count: int) -> None:
    """Refuse a number of points that makes no scan."""
    if not (isinstance(count, int | np.integer) and 2 <= count <= MOST_POINTS):
        remedy = f"Give a whole number from 2 to {MOST_POINTS:,} in all"
        raise InputError.of(f"a scan cannot have {count!r} points", remedy)


def neighbours(rows: Tensor) -> Tensor:
    """Return the entries of a grid that lie side by side, shape (2, pair)."""
    lines = (rows.movedim(axis, 0) for axis in range(rows.dim()))
    return torch.cat([torch.stack([line[:-1], line[1:]]).flatten(1) for line in lines], 1)
