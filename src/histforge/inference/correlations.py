"""The correlations between fitted parameters."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from histforge.errors import InputError, quantity, suggest
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.selection import Names, mask_of
from histforge.model import Model
from histforge.result import Result, Table, plain

_PAIRS_SHOWN = 30


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class Correlations(Result):
    """The correlation matrix of the free parameters. `result[a, b]` is one entry."""

    names: tuple[str, ...]
    matrix: NDArray[np.float64]
    notes: tuple[str, ...] = ()

    def __getitem__(self, pair: tuple[str, str]) -> float:
        for name in set(pair) - set(self.names):
            raise InputError.of(f"no free parameter {name!r}", suggest(name, self.names))
        return float(self.matrix[self.names.index(pair[0]), self.names.index(pair[1])])

    def strongest(self, count: int = _PAIRS_SHOWN) -> list[tuple[str, str, float]]:
        """Return the most correlated pairs."""
        rows, columns = np.triu_indices(len(self.names), 1)
        values = self.matrix[rows, columns]
        order = np.argsort(-np.abs(values), kind="stable")[:count]
        return [(self.names[rows[i]], self.names[columns[i]], float(values[i])) for i in order]

    def reduced(self, count: int) -> Correlations:
        """Return the matrix of the parameters that have the strongest correlations."""
        strength = np.nan_to_num(np.abs(self.matrix - np.eye(len(self.names)))).max(1, initial=0)
        kept = np.sort(np.argsort(-strength, kind="stable")[:count])
        names = tuple(self.names[index] for index in kept)
        return replace(self, names=names, matrix=self.matrix[np.ix_(kept, kept)])

    def to_dict(self) -> dict[str, Any]:
        return plain({"names": self.names, "correlation": self.matrix, "notes": self.notes})

    def table(self) -> Table:
        return Table("The strongest correlations", ("", "", "ρ"), self.strongest(), self.notes)

    def __repr__(self) -> str:
        top = "".join(f", strongest {x:+.2f} in {a} and {b}" for a, b, x in self.strongest(1))
        return f"<Correlations of {quantity(len(self.names), 'parameter')}{top}>"


def correlations(
    model: Model,
    parameters: Names = "*",
    *,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> Correlations:
    """Return the correlations at the best fit. The arguments are those of `interval`."""
    with model.running():
        chosen = mask_of(model, parameters)
        best = BestFit(model, bounds, global_search)
        chosen &= best.floating
        covariance, sigma = best.covariance.matrix[chosen][:, chosen], best.uncertainties[chosen]
        sigma = sigma.where(sigma.isfinite(), torch.nan)
        matrix = (covariance / torch.outer(sigma, sigma)).clamp(-1, 1).fill_diagonal_(1.0)
        return Correlations(
            names=best.named(chosen), matrix=matrix.cpu().numpy(), notes=best.covariance_notes()
        )
