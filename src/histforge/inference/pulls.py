"""How far the fit moves each nuisance parameter, and how much it constrains it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from histforge.errors import quantity
from histforge.inference.best_fit import BestFit, Bounds
from histforge.model import Model
from histforge.result import Result, Table, plain, second_minimum_note


class Pull(NamedTuple):
    """A fitted parameter beside its constraint. Without one, `centre` and `width` are None."""

    value: float
    uncertainty: float
    centre: float | None = None
    width: float | None = None

    @property
    def pull(self) -> float | None:
        """(θ̂ − θ₀) / Δθ."""
        if self.centre is None or self.width is None:
            return None
        return (self.value - self.centre) / self.width

    @property
    def constraint(self) -> float | None:
        """The uncertainty after the fit, as a share of that before."""
        return None if self.width is None else self.uncertainty / self.width

    @property
    def significance(self) -> float | None:
        """The pull over its own spread, √(1 − constraint²), if the data constrain enough to say."""
        if self.pull is None or self.constraint is None or not self.constraint < 0.99:
            return None
        return self.pull / math.sqrt(1 - self.constraint**2)

    def to_dict(self) -> dict[str, float | None]:
        """Return the fields and what follows from them."""
        derived = {name: getattr(self, name) for name in ("pull", "constraint", "significance")}
        return self._asdict() | derived


@dataclass(frozen=True, kw_only=True, repr=False)
class Pulls(Result):
    """The `Pull` of each parameter that is not fixed, as `result[name]`."""

    parameters: dict[str, Pull]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __getitem__(self, name: str) -> Pull:
        return self.parameters[name]

    def largest(self) -> list[str]:
        """Return the constrained parameters, the most pulled first."""
        pulled = {name: x.pull for name, x in self.parameters.items() if x.pull is not None}
        return sorted(pulled, key=lambda name: -abs(pulled[name]))

    def to_dict(self) -> dict[str, Any]:
        parameters = {name: each.to_dict() for name, each in self.parameters.items()}
        return plain({**vars(self), "parameters": parameters})

    def table(self) -> Table:
        free = [name for name, each in self.parameters.items() if each.pull is None]
        rows = [
            (name, x.value, x.uncertainty, x.pull, x.constraint, x.significance)
            for name in free + self.largest()
            for x in [self[name]]
        ]
        header = ("parameter", "value", "uncertainty", "pull", "constraint", "significance")
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table("Pulls and constraints", header, rows, notes)

    def __repr__(self) -> str:
        top = "".join(f", largest {self[name].pull:+.2f} in {name}" for name in self.largest()[:1])
        return f"<Pulls of {quantity(len(self.parameters), 'parameter')}{top}>"


def pulls_at(best: BestFit) -> dict[str, Pull]:
    """Return the pulls of the free parameters."""
    priors, names = best.model.priors(), best.model.names
    rows = zip(names, best.point.tolist(), best.uncertainties.tolist(), strict=True)
    free = set(best.named(best.floating))
    return {name: Pull(*fitted, *priors.get(name, ())) for name, *fitted in rows if name in free}


def pulls(model: Model, *, bounds: Bounds | None = None, global_search: bool = True) -> Pulls:
    """Return each parameter's best fit and Hessian uncertainty in units of its constraint.

    The arguments are those of `interval`. Fix the POI at 0 with `model.with_parameters` for the
    pulls of a background-only fit.
    """
    with model.running():
        best = BestFit(model, bounds, global_search)
        return Pulls(
            parameters=pulls_at(best),
            second_minimum=best.fitter.second_minimum(),
            notes=best.covariance_notes(),
        )
