"""What the solver asks of the functions it minimises."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Penalty(NamedTuple):
    """The augmented Lagrangian of inequalities `slack ≥ 0`. All shapes are (batch, inequality).

    It is exactly zero while nothing is violated, and finite everywhere.
    """

    multiplier: Tensor
    stiffness: Tensor
    scale: Tensor

    def force(self, slack: Tensor) -> Tensor:
        """Return minus the derivative by the slack, which is also the next multiplier."""
        return (self.multiplier - self.stiffness * slack).clamp(min=0)

    def terms(self, slack: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the value of each term, and its first and second derivative by the slack."""
        force = self.force(slack)
        value = (force - self.multiplier) * (force + self.multiplier) / (2 * self.stiffness)
        return value, -force, self.stiffness * (force > 0)


class Restarts(NamedTuple):
    """Starting points that may lead to other minima. `owner` is each one's place in the batch."""

    owner: Tensor
    point: Tensor


class Expansion(ABC):
    """A batch of functions to second order, each around its own point.

    Attributes:
        value: Shape (batch,).
        gradient: Shape (batch, parameter).
        outside: Which points lie outside the function's domain. There the expansion is that of
            a positive stand-in that leads back in.
        slack: What the penalty keeps ≥ 0, shape (batch, inequality).
    """

    value: Tensor
    gradient: Tensor
    outside: Tensor | None = None
    slack: Tensor | None = None

    @abstractmethod
    def hessian_product(self, vector: Tensor) -> Tensor:
        """Return the exact Hessian times a vector, shape (batch, parameter)."""

    @abstractmethod
    def preconditioner(self, free: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a solve with a positive definite likeness of the Hessian's free block.

        `free` holds 1.0 or 0.0 for each parameter. Solutions are 0 in those that are not free.
        """

    @abstractmethod
    def hessian(self) -> Tensor:
        """Return the exact Hessian, shape (batch, parameter, parameter)."""

    def step_range(self) -> tuple[Tensor, Tensor] | None:
        """Return how far each parameter may fall and rise in one step, if that is limited."""
        return None

    def trusted_share(self, step: Tensor) -> Tensor | None:
        """Return the share of a step, shape (batch, 1), that should stay inside the domain."""
        return None

    def slack_scale(self) -> Tensor:
        """Return the size against which a violated inequality counts as small."""
        if self.slack is None:
            raise TypeError("there are no inequalities")
        return torch.ones_like(self.slack)

    def restarts(self, low: Tensor, high: Tensor) -> Restarts | None:
        """Given that the points are minima, return where to look for others within bounds."""
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """Many minimisations over the same parameters, one per row.

    Attributes:
        expand: Takes rows, their points, their penalty, and whether the points are first guesses.
        low: Bounds, shape (row, parameter). A parameter is fixed where they equal `high`.
        chunk: How many points to expand at once.
        inequalities: The length of an expansion's slack; 0 for none.
        kinks: Which parameters have a discontinuous derivative at 0.
    """

    expand: Callable[[Tensor, Tensor, Penalty | None, bool], Expansion]
    low: Tensor
    high: Tensor
    chunk: int
    inequalities: int = 0
    kinks: Tensor | None = None


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the scalar product of each row, shape (batch, 1)."""
    return (first * second).sum(-1, keepdim=True)
