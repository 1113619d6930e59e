"""Profile-likelihood (MINOS) intervals."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, NamedTuple

from histforge.errors import InputError
from histforge.inference.arguments import checked_quantiles
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.interval_ends import Ends, interval_ends
from histforge.inference.selection import Names, index_tensor, select
from histforge.model import Model
from histforge.result import Result, Table, plain, second_minimum_note

ONE_SIGMA = math.erf(1 / math.sqrt(2))


class Estimate(NamedTuple):
    """A best fit and its interval. An end that the profile does not reach is None."""

    best: float
    low: float | None
    high: float | None

    @property
    def errors(self) -> tuple[float | None, float | None]:
        """The signed distances to the lower and the upper end."""
        low, high = (None if end is None else end - self.best for end in self[1:])
        return low, high


@dataclass(frozen=True, kw_only=True, repr=False)
class Interval(Result):
    """Intervals of one or more parameters, each with all others profiled.

    `poi`, `best` and `interval` describe the first, and `result[name]` any of them.
    """

    cl: float
    estimates: dict[str, Estimate]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def poi(self) -> str:
        """The first parameter that was asked for."""
        return next(iter(self.estimates))

    @property
    def best(self) -> float:
        """Its best fit."""
        return self[self.poi].best

    @property
    def interval(self) -> tuple[float | None, float | None]:
        """Its lower and upper end; None for one that the profile does not reach."""
        return self[self.poi][1:]

    def __getitem__(self, name: str) -> Estimate:
        return self.estimates[name]

    def to_dict(self) -> dict[str, Any]:
        each = {name: {"best": x.best, "interval": x[1:]} for name, x in self.estimates.items()}
        return plain(
            {
                "poi": self.poi,
                **each[self.poi],
                "cl": self.cl,
                "parameters": each,
                "second_minimum": self.second_minimum,
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        rows = [(name, *each, *each.errors) for name, each in self.estimates.items()]
        header = ("parameter", "best fit", "lower end", "upper end", "down", "up")
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"Profile intervals at {100 * self.cl:.4g}% CL", header, rows, notes)

    def __repr__(self) -> str:
        ends = ", ".join("none" if end is None else f"{end:.4g}" for end in self.interval)
        more = f", and {len(self.estimates) - 1} more" if len(self.estimates) > 1 else ""
        return f"<Interval {self.poi} = {self.best:.4g} [{ends}] at {100 * self.cl:.4g}% CL{more}>"


def significance_of(cl: float) -> float:
    """Return the number of σ that a central interval of this confidence level spans each way."""
    checked_quantiles(cl, ())
    return -NormalDist().inv_cdf((1 - cl) / 2)


def estimates_from(centres: list[float], ends: Ends) -> list[Estimate]:
    """Return the estimates that root searches found around best-fit values."""
    rows = zip(centres, ends.value.tolist(), ends.reached.tolist(), strict=True)
    return [
        Estimate(centre, *(end if real else None for end, real in zip(values, found, strict=True)))
        for centre, values, found in rows
    ]


def interval(
    model: Model,
    parameters: Names | None = None,
    cl: float = ONE_SIGMA,
    *,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> Interval:
    """Return where the profile of −2 ln L has risen by the χ² quantile (Wilks's theorem).

    Args:
        parameters: Names, groups or patterns such as "mu_*"; by default the POI.
        cl: The confidence level; by default that of 1σ.
        bounds: By name, as in `Model.with_parameters`. A file's upper bound on the POI is only a
            search range.
        global_search: False keeps the minimum nearest each start, as other tools do.
    """
    z, columns = significance_of(cl), select(model, parameters)
    if len(columns) > 1:  # A pattern may well cover some fixed parameters.
        columns = [c for c in columns if not model.fixed[0, c] or model.names[c] == model.poi]
    if not columns:
        raise InputError.of("there is no free parameter to measure", "Name one")
    with model.running():
        best, index = BestFit(model, bounds, global_search, columns), index_tensor(model, columns)
        ends = interval_ends(best, index, z)
        names = [model.names[column] for column in columns]
        estimates = dict(zip(names, estimates_from(best.point[index].tolist(), ends), strict=True))
        notes = [
            f"The interval of {name} has no {side} end: the profile stays below the threshold "
            + (f"as far as the boundary at {stop:.6g}." if math.isfinite(stop) else "for ever.")
            for (name, estimate), stops in zip(estimates.items(), ends.value.tolist(), strict=True)
            for side, end, stop in zip(("lower", "upper"), estimate[1:], stops, strict=True)
            if end is None
        ]
        rivals = best.fitter.second_minimum()
        if split := [name for name in names if name in rivals]:
            notes.append(f"A likelihood scan may show a further interval of {', '.join(split)}.")
        reach = estimates[model.poi].high if model.poi in estimates else None
        notes[:0] = best.notes() if reach is None else best.notes(reach)
        return Interval(cl=cl, estimates=estimates, second_minimum=rivals, notes=tuple(notes))
