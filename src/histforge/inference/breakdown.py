"""The uncertainty of the POI, split by groups and into statistical and systematic."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from histforge.inference.arguments import check_choice
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.interval_ends import interval_ends
from histforge.inference.selection import Names, index_tensor, mask_of, measured_column
from histforge.model import BinnedModel, Model
from histforge.result import Result, Table, plain, second_minimum_note

BreakdownMethod = Literal["refit", "covariance"]
# The sizes of an uncertainty downwards and upwards; None on a side where the interval has no end.
Errors = tuple[float | None, float | None]


@dataclass(frozen=True, kw_only=True, repr=False)
class Breakdown(Result):
    """Parts of an uncertainty, each as its sizes (down, up).

    Attributes:
        statistical: What is left with every constrained parameter held at its best fit.
        systematic: The rest of the total, in quadrature.
        groups: What holding each group takes from the total, in quadrature.
        members: The free parameters in each group.
    """

    poi: str
    best: float
    method: str
    sequential: bool
    total: Errors
    statistical: Errors
    systematic: Errors
    groups: dict[str, Errors]
    members: dict[str, tuple[str, ...]]
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def parts(self) -> list[tuple[str, Errors]]:
        """Return the groups, then the systematic, statistical and total uncertainty."""
        sums = [(name, getattr(self, name)) for name in ("systematic", "statistical", "total")]
        return [*self.groups.items(), *sums]

    def to_dict(self) -> dict[str, Any]:
        return plain(vars(self))

    def table(self) -> Table:
        rows = [(name, *errors) for name, errors in self.parts()]
        notes = second_minimum_note(self.second_minimum) + self.notes
        title = f"Uncertainty of {self.poi} = {self.best:.4g}"
        return Table(title, ("source", "down", "up"), rows, notes)

    def __repr__(self) -> str:
        def text(errors: Errors) -> str:
            return "−{} +{}".format(*("none" if x is None else f"{x:.3g}" for x in errors))

        parts = f"{text(self.statistical)} (stat) {text(self.systematic)} (syst)"
        return f"<Breakdown {self.poi} = {self.best:.4g} {parts}>"


def breakdown(
    model: Model,
    groups: Mapping[str, Names] | None = None,
    *,
    poi: str | None = None,
    method: BreakdownMethod = "refit",
    sequential: bool = False,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> Breakdown:
    """Return how much the 1σ interval of the POI shrinks when groups are held at their best fit.

    Args:
        groups: The names or patterns in each group. By default the model's own groups, or else
            its constrained parameters of single bins and all the others.
        poi: Another parameter to study in place of the model's POI.
        method: "refit" uses profile intervals; "covariance" uses the Hessian, with no more fits.
        sequential: Keep each group held for those after it. The parts then add up in quadrature,
            but depend on their order. The other arguments are those of `interval`.
    """
    check_choice(method, BreakdownMethod, "a method of breaking down an uncertainty")
    target = measured_column(model, poi)
    groups = _default_groups(model) if groups is None else groups
    with model.running():
        masks = torch.stack([mask_of(model, x) for x in ((), *groups.values(), "constrained")])
        best = BestFit(model, bounds, global_search, [target])
        masks &= best.floating
        masks[:, target] = False
        frozen = torch.cat([masks[:-1].cumsum(0) > 0, masks[-1:]]) if sequential else masks
        errors = best.settled(lambda: _errors(best, target, frozen, method))
        before = errors[:1].repeat(len(errors) - 1, 1)
        if sequential:
            before[:-1] = errors[:-2]
        parts = (before.square() - errors[1:].square()).clamp(min=0).sqrt()
        total, *_, statistical = map(tuple, plain(errors))
        *by_group, systematic = map(tuple, plain(parts))
        notes = best.covariance_notes() if method == "covariance" else best.notes()
        if None in total:
            notes += ("The total uncertainty has no value on one side, so its parts have none.",)
        return Breakdown(
            poi=model.names[target],
            best=float(best.point[target]),
            method=method,
            sequential=sequential,
            total=total,
            statistical=statistical,
            systematic=systematic,
            groups=dict(zip(groups, by_group, strict=True)),
            members=dict(zip(groups, map(best.named, masks[1:-1]), strict=True)),
            second_minimum=best.fitter.second_minimum(),
            notes=notes,
        )


def _errors(best: BestFit, target: int, frozen: Tensor, method: str) -> Tensor:
    """Return the sizes (down, up) for each set of frozen parameters; NaN for none."""
    if method == "covariance":
        sigma = torch.stack([best.covariance_given(row).sigma[target] for row in frozen])
        return sigma.where((sigma > 0) & sigma.isfinite(), math.nan).unsqueeze(1).expand(-1, 2)
    ends = interval_ends(best, index_tensor(best.model, [target] * len(frozen)), 1.0, frozen)
    return (ends.value - best.point[target]).abs().where(ends.reached, math.nan)


def _default_groups(model: Model) -> Mapping[str, Names]:
    if model.groups or not isinstance(model, BinnedModel):
        return {name: name for name in model.groups}
    priors = model.priors()
    local = [name for name in model.names[model.shared :] if name in priors]
    shared = [name for name in model.names[: model.shared] if name in priors]
    return {"per-bin statistics": local, "other systematics": shared} if local and shared else {}
