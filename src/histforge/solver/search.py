"""From a local minimum to the lowest one, by restarts where the function suggests them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from histforge.solver.newton import Minimum, Trial, minimise
from histforge.solver.problem import Penalty, Problem, Restarts

MAX_ROUNDS = 8
# Restarts only have to show which basin they are in, and roughly how deep it is.
_ROUGH_TOLERANCE = 1e-4
_ROUGH_ERROR = 2e-5
_DISTINCT = 0.1
_NEAR = 0.15
_HOPELESS = 2.0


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
    """Put into `best` what restarts find below it, and return the rows that improved."""
    owner = restarts.owner
    known, known_value = best.point[owner], best.value[owner].nan_to_num(math.inf, math.inf)
    scale = 1 / (1 + known.abs())
    near = (0.3 * ((restarts.point - known).abs() * scale).amax(1)).clamp(max=_NEAR)

    def give_up(iteration: int, places: Tensor, trial: Trial) -> Tensor:
        """Drop restarts that are heading home, or that stay far above it."""
        distance = ((trial.target - known[places]).abs() * scale[places]).amax(1)
        excess = trial.merit[:, 0] - known_value[places]
        # A saddle has its true minima close by.
        gains = (excess + trial.slope[:, 0] / 2 < -_ROUGH_ERROR) & (distance > _NEAR / 5)
        home = (distance < near[places]) & (excess > -1e-3) & ~gains
        hopeless = (excess - 2 * trial.decrement[:, 0] > _HOPELESS) & (iteration > 0)
        return (home | hopeless).unsqueeze(1) & (trial.merit < 1e90)

    found = minimise(problem, restarts.point, owner, _ROUGH_TOLERANCE, give_up)
    value = found.value.nan_to_num(math.inf, math.inf)
    distance, parameter = ((found.point - known).abs() * scale).max(1)
    margin = 1e-3 + 1e-9 * value.abs()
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

    winner = winner[value[winner] < known_value[winner] + margin[winner]]
    polished = minimise(problem, found.point[winner], owner[winner])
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
