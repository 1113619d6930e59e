"""From a local minimum to the lowest one, by restarts where the function suggests them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from histforge.solver.newton import Minimum, minimise
from histforge.solver.problem import Penalty, Problem, Restarts
from histforge.solver.trial import MAX_ITERATIONS, Trial

MAX_ROUNDS = 8
# Restarts only have to show which basin they are in, and roughly how deep it is.
_ROUGH_TOLERANCE = 1e-4
_ROUGH_ERROR = 2e-5
_DISTINCT = 0.1
_NEAR = 0.15
_HOPELESS = 2.0
# A restart that is this far below the known minimum has refuted it, and gets longer to converge.
_CLEARLY, _PATIENCE = 1e-3, 6 * MAX_ITERATIONS
# A stiffness with which a point that violates an inequality refutes nothing.
_WALL = 1e12


def search_globally(problem: Problem, best: Minimum) -> Minimum:
    """Improve the minimum of each row of a problem in place, and return it."""
    rows = (~best.value.isnan()).nonzero()[:, 0]
    for _ in range(MAX_ROUNDS):
        restarts = _suggested(problem, best, rows)
        if restarts is None or not len(restarts.owner):
            break
        rows = try_restarts(problem, best, restarts)
    return best


def try_restarts(problem: Problem, best: Minimum, restarts: Restarts) -> Tensor:
    """Put into `best` what restarts find below it, and return the rows that improved.

    A row fails if a restart gets below it and then never converges.
    """
    owner = restarts.owner
    known, known_value = best.point[owner], best.value[owner].nan_to_num(math.inf, math.inf)
    scale = 1 / (1 + known.abs())
    near = (0.3 * ((restarts.point - known).abs() * scale).amax(1)).clamp(max=_NEAR)
    late = torch.zeros_like(owner, dtype=torch.bool)

    def give_up(iteration: int, places: Tensor, trial: Trial) -> Tensor:
        """Drop restarts that are heading home, or that stay far above it."""
        distance = ((trial.target - known[places]).abs() * scale[places]).amax(1)
        merit = trial.merit[:, 0]
        excess = merit - known_value[places]
        # A saddle has its true minima close by.
        gains = (excess + trial.slope[:, 0] / 2 < -_ROUGH_ERROR) & (distance > _NEAR / 5)
        home = (distance < near[places]) & (excess > -_CLEARLY) & ~gains
        hopeless = (excess - 2 * trial.decrement[:, 0] > _HOPELESS) & (iteration > 0)
        dropped = (home | hopeless) & (merit < 1e90)
        if iteration >= MAX_ITERATIONS:
            late[places] = True
            dropped |= ~((excess < -_CLEARLY) & excess.isfinite())
        return dropped.unsqueeze(1)

    found = minimise(problem, restarts.point, owner, _ROUGH_TOLERANCE, give_up, _PATIENCE)
    improved = _adopt(problem, best, owner, found)
    if not (late := late & found.value.isnan()).any():
        return improved
    for index in late.nonzero():
        row = owner[index]
        unset = found.multiplier.new_zeros(1, problem.inequalities)
        wall = Penalty(unset, unset + _WALL, unset) if problem.inequalities else None
        there = problem.expand(row, found.point[index], wall, None)
        inside = there.outside is None or not there.outside.any()
        if inside and -math.inf < there.value - best.value[row] < -_CLEARLY:
            best[row] = found[index]
    return improved[~best.value[improved].isnan()]


def _adopt(problem: Problem, best: Minimum, owner: Tensor, found: Minimum) -> Tensor:
    """Polish each row's lowest new minimum, keep it if it wins, and return those rows."""
    known, known_value = best.point[owner], best.value[owner].nan_to_num(math.inf, math.inf)
    value = found.value.nan_to_num(math.inf, math.inf)
    distance, parameter = ((found.point - known).abs() / (1 + known.abs())).max(1)
    lower = value < known_value - _ROUGH_ERROR - 1e-9 * value.abs()
    elsewhere = ((distance > _DISTINCT) | lower) & value.isfinite()
    if not elsewhere.any():
        return owner[:0]
    value = value.where(elsewhere, math.inf)
    lowest = torch.full_like(best.value, math.inf).scatter_reduce(0, owner, value, "amin")
    order = torch.arange(len(owner), device=owner.device)
    order = order.where(elsewhere & (value == lowest[owner]), len(owner))
    winner = torch.full_like(best.rival, len(owner)).scatter_reduce(0, owner, order, "amin")
    winner = winner[winner < len(owner)]
    noted = winner[known_value[winner].isfinite() & (distance[winner] > _DISTINCT)]
    noted = noted[best.rival[owner[noted]] < 0]
    best.rival[owner[noted]] = parameter[noted]

    margin = _CLEARLY + 1e-9 * value.abs()
    winner = winner[value[winner] < (known_value + margin)[winner]]
    polished = minimise(problem, found.point[winner], owner[winner])
    # Along a valley with no end the polish fails. The rough minimum still beats the known one.
    beaten = (value < known_value - margin) & known_value.isfinite()
    if len(rough := (polished.value.isnan() & beaten[winner]).nonzero()[:, 0]):
        polished[rough] = found[winner[rough]]
    lower = polished.value < known_value[winner] - 1e-9
    polished.rival[:] = best.rival[owner[winner]]
    best[owner[winner[lower]]] = polished[lower]
    return owner[winner[lower]]


def _suggested(problem: Problem, best: Minimum, rows: Tensor) -> Restarts | None:
    found = []
    for part in rows.split(problem.chunk) if len(rows) else ():
        penalty = None
        if problem.inequalities:
            multiplier = best.multiplier[part]
            penalty = Penalty(multiplier, torch.ones_like(multiplier), multiplier)
        expansion = problem.expand(part, best.point[part], penalty, None)
        restarts = expansion.restarts(problem.low[part], problem.high[part], best.rival[part] >= 0)
        if restarts is not None:
            found.append((part[restarts.owner], restarts.point))
    return Restarts(*map(torch.cat, zip(*found, strict=True))) if found else None
