"""Hamiltonian Monte Carlo (Neal, arXiv:1206.1901) for many chains that step together."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from histforge.errors import FitError
from histforge.inference.bayes.survey import Landmarks
from histforge.inference.bayes.target import State, Target
from histforge.solver.problem import dot

_WANTED_ACCEPTANCE = 0.78
_MOST_STEPS = 40
_LARGEST_STEP = 1.3
# A single step that changes the total energy by more than this has met a wall.
_WALL = 8.0
# A step that is spent on a bounce counts as this share of one that moves.
_USE_OF_A_BOUNCE = 0.7
# Per draw, how many show that walls shape the posterior.
_MANY_BOUNCES = 0.2
# The share of trajectories with much smaller steps, which lead in and out of narrow funnels.
_CAREFUL = 0.08
_WINDOWS, _SETTLED = (6, 8, 12, 16, 24, 32), 1.5


class Chains:
    """A batch of chains, which start around the landmarks.

    Velocities are standard normal in whitened coordinates: a move is `velocity @ frame`.
    """

    def __init__(
        self, target: Target, landmarks: Landmarks, count: int, generator: np.random.Generator
    ) -> None:
        self.target, self.landmarks, self.count = target, landmarks, count
        self._generator, self._tensor = generator, target.model.tensor
        self.frame = landmarks.root[0] * landmarks.unit
        self.step = len(self.frame) ** -0.25
        self.duration = math.pi / 2
        self.state = self._start()
        self._bounces = 0

    def warm_up(self) -> None:
        """Tune the step and the frame, until the frame stops changing."""
        for length in _WINDOWS:
            states = self._tune_step(length)[length // 4 :]
            if self._tune_frame(states) < _SETTLED and length > _WINDOWS[0]:
                break
        self._tune_step(_WINDOWS[1])

    def draw(self, count: int, thinning: int) -> Tensor:
        """Return the model's parameters at further draws, shape (chain, draw, parameter)."""
        draws = []
        for _ in range(count):
            for _ in range(thinning):
                self._advance()
            draws.append(self.target.parameters(self.state.position))
        return torch.stack(draws, 1)

    def _start(self) -> State:
        """Scatter the chains, and pull in those that land where no draw would."""
        marks = self.landmarks
        chance = (-marks.height / 2).softmax(0).cpu().numpy()
        drawn = self._generator.choice(len(chance), self.count, p=chance)
        mark = torch.as_tensor(drawn, device=self.frame.device)
        centres = self.target.at(marks.centre)
        ceiling = centres.energy[mark] + 5 + 0.75 * len(self.frame)
        state = self.target.at(marks.centre[mark])
        placed = torch.zeros_like(ceiling, dtype=torch.bool)
        for attempt in range(40):
            noise = 0.8**attempt * self._normal()
            trial = self.target.at(self._from_standard(noise, mark))
            good = (trial.energy < ceiling) & ~placed
            state, placed = trial.where(good, state), placed | good
            if placed.all():
                return state
        usable = state.energy[:, 0].isfinite().nonzero()[:, 0]
        if not len(usable):
            raise FitError(
                "No chain can start: the posterior is 0 around the best fit. If the prior is 0 "
                "there, give the range in which it is not as the prior range."
            )
        copies = usable[torch.arange(self.count, device=usable.device) % len(usable)]
        return state.where(state.energy.isfinite(), State(*(part[copies] for part in state)))

    def _advance(self) -> Tensor:
        """Move every chain once, and return how well that went, from 0 to 1."""
        success = self._trajectory()
        if len(self.landmarks.centre) > 1:
            self._jump()
        return success

    def _trajectory(self) -> Tensor:
        random, size = self._generator, (self.count, 1)
        length = self.duration * random.uniform(0.75, 1.25) / self.step
        steps = min(_MOST_STEPS, max(1, int(length + random.random())))
        careful = random.random(size) < _CAREFUL
        jitter = np.where(careful, 30 ** -random.random(size), random.uniform(0.8, 1.2, size))
        step = self._tensor(self.step * jitter)
        half = step / 2
        state, velocity = self.state, self._normal()
        force = state.gradient @ self.frame.T
        initial = total = state.energy + velocity.square().sum(1, keepdim=True) / 2
        useful = torch.zeros_like(total)
        for _ in range(steps):
            midway = torch.addcmul(velocity, half, force, value=-1)
            trial = self.target.at(torch.addcmul(state.position, step, midway @ self.frame))
            trial_force = trial.gradient @ self.frame.T
            after = torch.addcmul(midway, half, trial_force, value=-1)
            trial_total = torch.add(trial.energy, after.square().sum(1, keepdim=True), alpha=0.5)
            # Turning back is reversible, since the test is the same from either end.
            clear = (trial_total - total).abs() < _WALL
            useful += clear
            if clear.all():
                state, velocity, force, total = trial, after, trial_force, trial_total
                continue
            after = after.where(clear, -velocity)
            if len(rows := trial.energy[:, 0].isinf().nonzero()[:, 0]):
                here = (part[rows] for part in (state.position, velocity, force, step))
                bounced, new = self._bounce(*here)
                after[rows[bounced]] = new
                self._bounces += len(new)
                useful[rows[bounced]] += _USE_OF_A_BOUNCE
            state, velocity = trial.where(clear, state), after
            force, total = trial_force.where(clear, force), trial_total.where(clear, total)
        acceptance = (initial - total).exp().clamp(max=1)
        self.state = state.where(self._tensor(random.random(size)) < acceptance, self.state)
        return (acceptance * useful).mean() / steps

    def _bounce(
        self, position: Tensor, velocity: Tensor, force: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return which chains can mirror their velocities in the wall ahead, and the new ones.

        That is reversible only if the way back is barred by the same wall.
        """

        def wall_ahead(velocity: Tensor) -> Tensor:
            move = step * (velocity - step / 2 * force) @ self.frame
            return self.target.crossed_wall(position + move)

        wall = wall_ahead(velocity)
        normal = self.target.wall_normal(position, wall.clamp(min=0)) @ self.frame.T
        mirrored = velocity - 2 * normal * dot(velocity, normal) / dot(normal, normal)
        bounced = (wall >= 0) & (wall_ahead(-mirrored) == wall) & mirrored.isfinite().all(1)
        return bounced, mirrored[bounced]

    def _jump(self) -> None:
        """Offer each chain the same place in the Gaussian of another landmark."""
        marks, random = self.landmarks, self._generator
        here, standard = self._nearest(self.state.position)
        shift = random.integers(1, len(marks.centre), self.count)
        there = (here + torch.as_tensor(shift, device=here.device)) % len(marks.centre)
        trial = self.target.at(self._from_standard(standard, there))
        growth = (marks.log_volume[there] - marks.log_volume[here]).unsqueeze(1)
        chance = (self.state.energy - trial.energy + growth).exp()
        reversible = (self._nearest(trial.position)[0] == there).unsqueeze(1)
        accepted = reversible & (self._tensor(random.random((self.count, 1))) < chance)
        self.state = trial.where(accepted, self.state)

    def _nearest(self, position: Tensor) -> tuple[Tensor, Tensor]:
        """Return the landmark that each point belongs to, and its standard coordinates there."""
        marks = self.landmarks
        standard = ((position - marks.centre.unsqueeze(1)) / marks.unit) @ marks.inverse
        mark = standard.square().sum(2).argmin(0)
        return mark, standard[mark, torch.arange(len(mark), device=mark.device)]

    def _from_standard(self, standard: Tensor, mark: Tensor) -> Tensor:
        marks = self.landmarks
        offset = (standard @ marks.root)[mark, torch.arange(len(mark), device=mark.device)]
        return marks.centre[mark] + offset * marks.unit

    def _tune_step(self, length: int) -> list[State]:
        states, self._bounces = [], 0
        for iteration in range(length):
            miss = float(self._advance()) - _WANTED_ACCEPTANCE
            self.step = min(_LARGEST_STEP, self.step * math.exp(2 * miss / (1 + iteration / 3)))
            states.append(self.state)
        return states

    def _tune_frame(self, states: list[State]) -> float:
        """Change the frame to the one in which positions and gradients have the same covariance.

        For a Gaussian that is exact however noisy the two are. Returns the largest rescaling.
        """
        position, _, gradient = (torch.cat(part) for part in zip(*states, strict=True))
        position, gradient = position - position.mean(0), gradient - gradient.mean(0)
        whitened = torch.linalg.solve(self.frame, position, left=False)
        spread, stiffness = (_covariance(x) for x in (whitened, gradient @ self.frame.T))
        lower = torch.linalg.cholesky(stiffness)
        values, vectors = torch.linalg.eigh(lower.T @ spread @ lower)
        width = values.abs() ** 0.25
        if self._bounces > _MANY_BOUNCES * len(position):
            # Gradients do not feel a wall. The frame must still be no wider than the positions.
            width = width.minimum(width.square())
        change = torch.linalg.solve_triangular(lower, (vectors * width).T, upper=False, left=False)
        self.frame = change @ self.frame
        # Heavy tails and several basins are wider than the frame, and take longer to cross.
        excess = position.std(0) / self.frame.norm(dim=0)
        # The largest of many noisy ratios is too large.
        excess = excess[self.target.poi].maximum(excess.max() / 1.3)
        self.duration = math.pi / 2 * float(excess.clamp(1, 4))
        return float(change.square().sum(0).log().abs().max().div(2).exp())

    def _normal(self) -> Tensor:
        return self._tensor(self._generator.standard_normal((self.count, len(self.frame))))


def _covariance(rows: Tensor) -> Tensor:
    """Return the covariance of centred rows, drawn towards the identity where they are few."""
    # One chain that is stuck far out must not set the frame of all.
    size = rows.norm(dim=1, keepdim=True)
    rows = rows * (4 * size.median() / size).clamp(max=1).nan_to_num(1.0)
    count, dimension = rows.shape
    identity = torch.eye(dimension, dtype=rows.dtype, device=rows.device)
    return (rows.T @ rows + dimension * identity) / (count + dimension)
