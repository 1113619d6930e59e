"""From a local minimum to the lowest one, by restarts where the function suggests them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from histforge.solver.newton import Minimum, minimise
from histforge.solver.problem import Penalty, Problem, Restarts

MAX_ROUNDS = 8
# Restarts only have to show which basin they are in, and roughly how deep it is.
_ROUGH_TOLERANCE = 1e-4
_DISTINCT = 0.1


def search_globally(problem: Problem, best: Minimum) -> Minimum:
    """Improve the minimum of each row of a problem in place, and return it."""
    rows = (~best.value.isnan()).nonzero()[:, 0]
    for _ in range(MAX_ROUNDS):
        thorough = best.rival >= 0
        restarts = _suggested(problem, best, rows, thorough)
        if restarts is None:
            break
        again = torch.zeros_like(thorough)
        again[try_restarts(problem, best, restarts)] = True
        rows = (again | ((best.rival >= 0) & ~thorough)).nonzero()[:, 0]
    return best


def try_restarts(problem: Problem, best: Minimum, restarts: Restarts) -> Tensor:
    """Put into `best` what restarts find below it, and return the rows that improved."""
    owner = restarts.owner
    found = minimise(problem, restarts.point, owner, _ROUGH_TOLERANCE)
    value = found.value.nan_to_num(math.inf, math.inf)
    known, known_value = best.point[owner], best.value[owner].nan_to_num(math.inf, math.inf)
    moved = (found.point - known).abs() / (1 + known.abs())
    distance, parameter = moved.max(-1)
    margin = 1e-3 + 1e-9 * value.abs()
    elsewhere = ((distance > _DISTINCT) | (value < known_value - margin)) & value.isfinite()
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


def _suggested(problem: Problem, best: Minimum, rows: Tensor, thorough: Tensor) -> Restarts | None:
    found = []
    for part in rows.split(problem.chunk) if len(rows) else ():
        penalty = None
        if problem.inequalities:
            multiplier = best.multiplier[part]
            penalty = Penalty(multiplier, torch.ones_like(multiplier), multiplier)
        expansion = problem.expand(part, best.point[part], penalty, None)
        restarts = expansion.restarts(problem.low[part], problem.high[part], thorough[part])
        if restarts is not None:
            found.append((part[restarts.owner], restarts.point))
    return Restarts(*map(torch.cat, zip(*found, strict=True))) if found else None
