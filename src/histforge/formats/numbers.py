"""The numbers that a model may hold, whichever format gives them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Protocol

# Far above any real yield, and low enough that squares and products stay finite.
LARGEST_NUMBER = 1e100
# Below this the curvature of a constraint drowns in rounding, and its factor is a constant.
_LEAST_WIDTH = 1e-8
_GREATEST_WIDTH = 1e50

Rows = Iterable[Sequence[float]]


class Report(Protocol):
    """Records a problem at a JSON pointer."""

    def __call__(self, pointer: str, cause: str, remedy: str) -> None: ...


def is_usable(numbers: Iterable[float]) -> bool:
    """Return whether all numbers are finite and of a sane size."""
    try:
        return sum(map(abs, numbers)) < LARGEST_NUMBER
    except OverflowError:
        return False


def check_numbers(numbers: list[float], pointer: str, owner: str, report: Report) -> None:
    """Report the first NaN, infinity or absurdly large number in a list."""
    if not is_usable(numbers):
        index = next((i for i, number in enumerate(numbers) if not is_usable([number])), 0)
        report(
            f"{pointer}/{index}",
            f"{owner} holds {str(numbers[index])[:24]}, which is not a finite number below 1e100",
            "Correct the step that produced it",
        )


def usable_width(width: float) -> float:
    """Return a relative uncertainty as a constraint can have it; 0 for one too small to matter."""
    return min(width, _GREATEST_WIDTH) if width > _LEAST_WIDTH else 0.0


def relative_widths(yields: Rows, errors: Rows) -> list[float]:
    """Return by bin the errors of some samples in quadrature, over their absolute total yield."""
    totals = map(sum, zip(*yields, strict=False))
    return [
        math.hypot(*own) / abs(total) if total else 0.0
        for total, own in zip(totals, zip(*errors, strict=False), strict=False)
    ]


def shared_out(
    totals: Iterable[float], yields: Sequence[Sequence[float]], errors: Sequence[Sequence[float]]
) -> list[list[float]]:
    """Return for each of some samples the errors that add in quadrature to each bin's total.

    They are in proportion to the samples' own errors, which may be empty, or else to their yields.
    """
    columns = []
    for index, total in enumerate(totals):
        weights = [own[index] if own else 0.0 for own in errors]
        if not any(weights):
            weights = [abs(own[index]) for own in yields]
        ratio = total / (math.hypot(*weights) or 1.0)
        is_same = math.isclose(ratio, 1, rel_tol=1e-14)
        columns.append(weights if is_same else [weight * ratio for weight in weights])
    return [list(row) for row in zip(*columns, strict=True)]
