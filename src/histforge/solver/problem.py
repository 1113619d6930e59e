"""What the solver asks of the functions it minimises."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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

    def terms(self, slack: Tensor, barrier: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """Return each term's value, its force (minus its slope) and its curvature.

        Args:
            barrier: Makes the terms stand for −barrier · ln(slack / barrier), which is too steep
                a wall for Newton's method when the barrier is small.
        """
        push = self.multiplier - self.stiffness * slack
        logarithm: Tensor | float
        if barrier is None or not barrier.any():
            force, logarithm, curvature = push.clamp(min=0), 0.0, self.stiffness * (push > 0)
        else:
            pull = self.stiffness * barrier
            root = (push * push + 4 * pull).sqrt() + 1e-150
            force = torch.where(push > 0, (push + root) / 2, 2 * pull / (root - push))
            logarithm, curvature = barrier.xlogy(force), self.stiffness * force / root
        value = (force - self.multiplier) * (force + self.multiplier) / (2 * self.stiffness)
        return value + logarithm, force, curvature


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
        direct: Whether the preconditioner is the Hessian's inverse, up to its regularisation.
        force: That of each term of the penalty, if there is one. It is the next multiplier.
    """

    value: Tensor
    gradient: Tensor
    outside: Tensor | None = None
    direct: bool = False
    force: Tensor | None = None

    @abstractmethod
    def hessian_product(self, vector: Tensor) -> Tensor:
        """Return the Hessian times a vector, shape (batch, parameter)."""

    @abstractmethod
    def preconditioner(self, free: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a solve with a positive definite likeness of the Hessian's free block.

        `free` holds 1.0 or 0.0 for each parameter. Solutions are 0 in those that are not free.
        """

    @abstractmethod
    def hessian(self) -> Tensor:
        """Return the Hessian, shape (batch, parameter, parameter)."""

    def damp(self, damping: Tensor) -> None:  # noqa: B027
        """Stiffen the parameters that have a reach, by a factor of about 1 + damping."""

    def stretch(self, step: Tensor) -> Tensor:
        """Return the length of a step in units of what the expansion is good for, (batch, 1)."""
        return torch.zeros_like(step[:, :1])

    def step_range(self) -> tuple[Tensor, Tensor] | None:
        """Return how far each parameter may fall and rise in one step, if that is limited."""
        return None

    def trusted_share(self, step: Tensor) -> Tensor | None:
        """Return the share of a step, shape (batch, 1), that should stay inside the domain."""
        return None

    def hint(self, step: Tensor) -> Tensor:
        """Return what the next expansion should know of this Newton step, shape (batch, any)."""
        return step[:, :0]

    def slack_scale(self) -> Tensor:
        """Return the size against which a violated inequality counts as small."""
        if self.force is None:
            raise TypeError("there are no inequalities")
        return torch.ones_like(self.force)

    def restarts(self, low: Tensor, high: Tensor, thorough: Tensor) -> Restarts | None:
        """Given that the points are minima, return where to look for others within bounds.

        Args:
            thorough: Which functions are known to have several minima, and deserve more starts.
        """
        return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Problem:
    """Many minimisations over the same parameters, one per row.

    Attributes:
        expand: Takes rows, their points, their penalty, and the last expansion's hint. That is
            empty at the start of a fit, and None when the exact Hessian is wanted.
        evaluate: Takes rows and their points, and returns the plain values.
        low: Bounds, shape (row, parameter). A parameter is fixed where they equal `high`.
        chunk: How many points to expand at once.
        inequalities: How many terms the penalty has; 0 for none.
        kinks: Which parameters have a discontinuous derivative at 0.
        curved: The typical size of each parameter along which the function may turn back at any
            scale, by column. The first is the one that matters most.
        stiffness: Of the first penalty, in units of each inequality's scale, or of 1 if smaller.
        surcharge: Takes rows and their points, and returns what a stricter version of the function
            adds there. Another minimum replaces the nearest one only if that version agrees.
    """

    expand: Callable[[Tensor, Tensor, Penalty | None, Tensor | None], Expansion]
    evaluate: Callable[[Tensor, Tensor], Tensor]
    low: Tensor
    high: Tensor
    chunk: int
    inequalities: int = 0
    kinks: Tensor | None = None
    curved: Mapping[int, float] = field(default_factory=dict)
    stiffness: float = 30.0
    surcharge: Callable[[Tensor, Tensor], Tensor] | None = None


def dot(first: Tensor, second: Tensor) -> Tensor:
    """Return the scalar product of each row, shape (batch, 1)."""
    return (first * second).sum(-1, keepdim=True)
