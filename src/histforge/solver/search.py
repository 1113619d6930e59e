"""From a local minimum to the lowest one, by restarts where the function suggests them."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from histforge.solver.newton import Minimum, minimise
from histforge.solver.problem import Penalty, Problem, Restarts
from histforge.solver.slices import starts_on_slices
from histforge.solver.trial import MAX_ITERATIONS, Trial

MAX_ROUNDS = 8
# Restarts only have to show which basin they are in, and roughly how deep it is.
_ROUGH_TOLERANCE = 1e-4
_ROUGH_ERROR = 2e-5
# The `separation` from which two minima are different ones.
DISTINCT = 0.1
# A surcharge below this, the rise of half a standard deviation, never rules a minimum out.
SMALL_SURCHARGE = 0.125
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
        if restarts is None:
            break
        if not len(rows := try_restarts(problem, best, restarts)):
            break
    return best


def try_restarts(problem: Problem, best: Minimum, restarts: Restarts) -> Tensor:
    """Put into `best` what restarts find below it, and return the rows that improved.

    A row fails if a restart gets below it and then never converges.
    """
    if not len(owner := restarts.owner):
        return owner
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
        row, point = owner[index], found.point[index]
        unset = found.multiplier.new_zeros(1, problem.inequalities)
        wall = Penalty(unset, unset + _WALL, unset) if problem.inequalities else None
        there = problem.expand(row, point, wall, None)
        inside = there.outside is None or not there.outside.any()
        lower = inside and -math.inf < there.value - best.value[row] < -_CLEARLY
        if lower and _counts(problem, best, row, point, there.value):
            best[row] = found[index]
    return improved[~best.value[improved].isnan()]


def _counts(problem: Problem, best: Minimum, rows: Tensor, point: Tensor, value: Tensor) -> Tensor:
    """Return which points may stand beside the nearest minima of their rows."""
    if problem.surcharge is None:
        return torch.ones_like(rows, dtype=torch.bool)
    if len(new := rows[best.ceiling[rows].isnan()].unique()):
        ceiling = best.value[new] + problem.surcharge(new, best.point[new])
        best.ceiling[new] = ceiling.nan_to_num(math.inf, math.inf)
    surcharge = problem.surcharge(rows, point)
    return (surcharge < SMALL_SURCHARGE) | (value + surcharge < best.ceiling[rows])


def _adopt(problem: Problem, best: Minimum, owner: Tensor, found: Minimum) -> Tensor:
    """Polish each row's lowest new minimum, keep it if it wins, and return those rows."""
    known, known_value = best.point[owner], best.value[owner].nan_to_num(math.inf, math.inf)
    value = found.value.nan_to_num(math.inf, math.inf)
    distance, parameter = separation(found.point, known).max(1)
    lower = value < known_value - _ROUGH_ERROR - 1e-9 * value.abs()
    elsewhere = (((distance > DISTINCT) | lower) & value.isfinite()).nonzero()[:, 0]
    if not len(elsewhere):
        return owner[:0]
    counts = _counts(problem, best, owner[elsewhere], found.point[elsewhere], value[elsewhere])
    elsewhere = elsewhere[counts]
    winner = elsewhere[lowest_of_each(owner[elsewhere], value[elsewhere])]
    noted = winner[known_value[winner].isfinite() & (distance[winner] > DISTINCT)]
    noted = noted[best.rival[owner[noted]] < 0]
    best.rival[owner[noted]] = parameter[noted]
    best.other[owner[noted]] = found.point[noted].where(~lower[noted, None], known[noted])

    margin = _CLEARLY + 1e-9 * value.abs()
    winner = winner[value[winner] < (known_value + margin)[winner]]
    rows, polished = owner[winner], minimise(problem, found.point[winner], owner[winner])
    # Along a valley with no end the polish fails. The rough minimum still beats the known one.
    beaten = (value < known_value - margin) & known_value.isfinite()
    if len(rough := (polished.value.isnan() & beaten[winner]).nonzero()[:, 0]):
        polished[rough] = found[winner[rough]]
    lower = polished.value < known_value[winner] - 1e-9
    kept = {name: getattr(best, name)[rows] for name in ("rival", "other", "ceiling")}
    best[rows[lower]] = replace(polished, **kept)[lower]
    return rows[lower]


def separation(points: Tensor, reference: Tensor) -> Tensor:
    """Return how far apart points are in each parameter: relatively, where that is large."""
    return (points - reference).abs() / (1 + reference.abs())


def lowest_of_each(group: Tensor, value: Tensor) -> Tensor:
    """Return the position of each group's lowest value; of equal ones, the first."""
    order = value.argsort(stable=True)
    order = order[group[order].argsort(stable=True)]
    return order[group[order].diff(prepend=group.new_full((1,), -1)) != 0]


def _suggested(problem: Problem, best: Minimum, rows: Tensor) -> Restarts | None:
    found = starts_on_slices(problem, rows, best.point[rows], best.value[rows])
    for part in rows.split(problem.chunk) if len(rows) else ():
        penalty = None
        if problem.inequalities:
            multiplier = best.multiplier[part]
            penalty = Penalty(multiplier, torch.ones_like(multiplier), multiplier)
        expansion = problem.expand(part, best.point[part], penalty, None)
        restarts = expansion.restarts(problem.low[part], problem.high[part], best.rival[part] >= 0)
        if restarts is not None:
            found.append(Restarts(part[restarts.owner], restarts.point))
    return Restarts(*map(torch.cat, zip(*found, strict=True))) if found else None
