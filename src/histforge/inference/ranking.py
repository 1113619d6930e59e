"""Nuisance parameters ranked by their impact on the POI."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from histforge.errors import quantity
from histforge.inference.arguments import check_choice
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.interval_ends import interval_ends
from histforge.inference.pulls import Pull, pulls_at
from histforge.inference.refits import refit
from histforge.inference.selection import Names, mask_of, measured_column
from histforge.model import Model
from histforge.result import Result, Table, plain, second_minimum_note

RankingMethod = Literal["refit", "profile", "covariance"]

# A refit that rises by no more than this can only be beaten by a basin about as deep as the best
# fit's, and the global search of the best fit has looked for those.
_SAFE_RISE = 0.75


class Impact(NamedTuple):
    """The shifts of the POI with one parameter held below and above its best fit.

    Attributes:
        fit: The parameter's own best fit, uncertainty and constraint.
        held: Where it was held for `postfit`. That is never past a bound.
        prefit: For a move by the width of its constraint; None if not asked for, or without one.
    """

    name: str
    fit: Pull
    held: tuple[float, float]
    postfit: tuple[float, float]
    prefit: tuple[float, float] | None

    @property
    def size(self) -> float:
        """The larger post-fit shift; NaN if one is unknown."""
        return math.nan if any(map(math.isnan, self.postfit)) else max(map(abs, self.postfit))


@dataclass(frozen=True, kw_only=True, repr=False)
class Ranking(Result):
    """The impacts on the POI, the largest first and unknown ones last. `result[name]` is one."""

    poi: str
    best: float
    uncertainty: float
    poi_at_bound: bool
    method: str
    impacts: tuple[Impact, ...]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters in the order of their impact."""
        return tuple(impact.name for impact in self.impacts)

    def __getitem__(self, name: str) -> Impact:
        return dict(zip(self.names, self.impacts, strict=True))[name]

    def to_dict(self) -> dict[str, Any]:
        impacts = [
            {
                "name": each.name,
                **each.fit.to_dict(),
                "held": each.held,
                "impact": each.size,
                "postfit": each.postfit,
                "prefit": each.prefit,
            }
            for each in self.impacts
        ]
        return plain({**vars(self), "impacts": impacts})

    def table(self) -> Table:
        header = ["parameter", "pull", "constraint", "shift at −1σ", "shift at +1σ"]
        rows: list[tuple[object, ...]]
        rows = [(x.name, x.fit.pull, x.fit.constraint, *x.postfit) for x in self.impacts]
        if any(each.prefit for each in self.impacts):
            header += ["pre-fit −1σ", "pre-fit +1σ"]
            extra = (each.prefit or (None, None) for each in self.impacts)
            rows = [(*row, *more) for row, more in zip(rows, extra, strict=True)]
        title = f"Impacts on {self.poi} = {self.best:.4g} ± {self.uncertainty:.3g}"
        return Table(title, header, rows, second_minimum_note(self.second_minimum) + self.notes)

    def __repr__(self) -> str:
        top = "".join(f", first {each.name} ({each.size:.3g})" for each in self.impacts[:1])
        return f"<Ranking of {quantity(len(self.impacts), 'parameter')} for {self.poi}{top}>"


def ranking(
    model: Model,
    parameters: Names = "*",
    *,
    poi: str | None = None,
    method: RankingMethod = "refit",
    prefit: bool = False,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> Ranking:
    """Return how far the POI moves when each other parameter is held 1σ from its best fit.

    Args:
        parameters: Those to rank, by name, group or pattern.
        poi: Another parameter to study in place of the model's POI.
        method: "refit" holds each at ± its Hessian uncertainty, and "profile" at the ends of its
            profile interval, as Combine does. "covariance" predicts the refits without fitting.
        prefit: Also move each by the width of its constraint. The other arguments are those of
            `interval`.
    """
    check_choice(method, RankingMethod, "a method of ranking")
    target = measured_column(model, poi)
    with model.running():
        chosen = mask_of(model, parameters)
        chosen[target] = False
        best = BestFit(model, bounds, global_search, [target])
        columns = (chosen & best.floating).nonzero()[:, 0]

        def move() -> tuple[Tensor, Tensor]:
            held = _held_values(best, columns, method, prefit)
            return held, _shifts(best, target, columns, held, method)

        held, shifts = best.settled(move)
        fitted, impacts = pulls_at(best), []
        for column, at, shift in zip(columns.tolist(), held.tolist(), shifts.tolist(), strict=True):
            name = model.names[column]
            before = tuple(shift[2:]) if prefit and fitted[name].width else None
            impacts.append(Impact(name, fitted[name], tuple(at[:2]), tuple(shift[:2]), before))
        impacts.sort(key=lambda each: math.inf if math.isnan(each.size) else -each.size)
        return Ranking(
            poi=model.names[target],
            best=float(best.point[target]),
            uncertainty=float(best.uncertainties[target]),
            poi_at_bound=bool(best.at_bound[target]),
            method=method,
            impacts=tuple(impacts),
            second_minimum=best.fitter.second_minimum(),
            notes=best.covariance_notes() + _notes(best, target, impacts, method),
        )


def _held_values(best: BestFit, columns: Tensor, method: str, prefit: bool) -> Tensor:
    """Return (parameter, move): down and up after the fit, then before it. NaN is no move."""
    centre, sides = best.point[columns].unsqueeze(1), best.model.tensor([-1.0, 1.0])
    held = centre + sides * best.uncertainties[columns].unsqueeze(1)
    # On a bound the Hessian may give no uncertainty, but the profile still does.
    profiled = (held.isnan().any(1) & (method == "refit")) | (method == "profile")
    if profiled.any():
        held[profiled] = interval_ends(best, columns[profiled], 1.0).value
    if prefit:
        priors, names = best.model.priors(), best.model.names
        widths = [priors.get(names[column], (0, math.nan))[1] for column in columns.tolist()]
        held = torch.cat([held, centre + sides * best.model.tensor(widths).unsqueeze(1)], 1)
    held = held.where(held.isfinite(), math.nan)
    return held.clamp(best.low[columns].unsqueeze(1), best.high[columns].unsqueeze(1))


def _shifts(best: BestFit, target: int, columns: Tensor, held: Tensor, method: str) -> Tensor:
    if method == "covariance":
        matrix, undetermined = best.covariance.matrix, best.covariance.undetermined[target]
        response = matrix[target, columns] / matrix[columns, columns]
        response = response.masked_fill(undetermined, math.nan)
        return response.unsqueeze(1) * (held - best.point[columns].unsqueeze(1))
    shifts, wanted = torch.full_like(held, math.nan), held.isfinite()
    if not wanted.any():
        return shifts
    owners = columns.unsqueeze(1).expand_as(held)
    fits = best.predicted(owners[wanted].unsqueeze(1), held[wanted].unsqueeze(1))
    minimum = refit(best, owners[wanted], fits)
    doubtful = (minimum.value > best.value + _SAFE_RISE) | bool(best.fitter.second_minimum())
    if len(rows := doubtful.nonzero()[:, 0]):
        minimum[rows] = best.lowest(fits.rows(rows), minimum[rows])
    found = minimum.value.isfinite() & ~best.covariance.undetermined[target]
    shifts[wanted] = (minimum.point[:, target] - best.point[target]).where(found, math.nan)
    return shifts


def _notes(best: BestFit, target: int, impacts: list[Impact], method: str) -> tuple[str, ...]:
    notes = []
    if best.at_bound[target]:
        name = best.model.names[target]
        effect = "which these impacts ignore" if method == "covariance" else "which hides impacts"
        notes.append(
            f"{name} is on a bound, {effect}. Remove it with bounds= or --bound {name}=:, or rank "
            "on Asimov data."
        )
    unknown = [x.name for x in impacts if any(map(math.isnan, x.postfit + (x.prefit or ())))]
    if unknown:
        remedy = "" if method == "profile" else " The method 'profile' may give them one."
        notes.append(
            "These parameters lack an impact, since they have no finite uncertainty or the model "
            f"cannot be fitted that far out: {', '.join(unknown)}.{remedy}"
        )
    return tuple(notes)
