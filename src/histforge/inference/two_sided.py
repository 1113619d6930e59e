"""Two-sided asymptotic tests, with physical boundaries on the tested parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from scipy.special import gammaincc, gammaln, log_ndtr, logsumexp, ndtri_exp
from torch import Tensor

from histforge.errors import FitError, InputError
from histforge.inference.arguments import check_model
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.fitter import join, twice_difference
from histforge.inference.selection import index_tensor
from histforge.model import Model
from histforge.result import Result, Table, plain, probability_text, second_minimum_note


@dataclass(frozen=True, kw_only=True, repr=False)
class TwoSidedTest(Result):
    """The test of a point against any other value.

    Attributes:
        t: −2 ln of the profile likelihood ratio, with the best fit inside the bounds.
        boundary_sigmas: For one parameter, how many σ its lower and upper bound are away.
    """

    tested: dict[str, float]
    best: dict[str, float]
    t: float
    log_p: float
    boundary_sigmas: tuple[float, ...] = ()
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def p_value(self) -> float:
        """The chance of a larger `t` if the tested point is true."""
        return math.exp(self.log_p)

    @property
    def z(self) -> float:
        """The number of σ whose two Gaussian tails together hold the p-value."""
        return abs(float(ndtri_exp(self.log_p - math.log(2))))

    def to_dict(self) -> dict[str, Any]:
        return plain({**vars(self), "p_value": self.p_value, "Z": self.z})

    def table(self) -> Table:
        rows = [(name, value, self.best[name]) for name, value in self.tested.items()]
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"Two-sided test: {self._text()}", ("", "tested", "best fit"), rows, notes)

    def __repr__(self) -> str:
        point = ", ".join(f"{name} = {value:g}" for name, value in self.tested.items())
        return f"<TwoSidedTest of {point}: {self._text()}>"

    def _text(self) -> str:
        return f"t = {self.t:.4g}, p = {probability_text(self.log_p, 4)} ({self.z:.3g}σ)"


def log_chi2_tail(value: float, degrees: int) -> float:
    """Return the logarithm of a χ² p-value, even of one that a float cannot hold."""
    shape, x = degrees / 2, value / 2
    if (tail := gammaincc(shape, x)) > 1e-300:
        return math.log(tail)
    if math.isinf(x):
        return -math.inf
    # The leading term of the continued fraction.
    return shape * math.log(x) - x - math.log(x + 1 - shape) - float(gammaln(shape))


def log_bounded_tail(t: float, below: float, above: float) -> float:
    """Return ln p for a Gaussian estimate that bounds this many σ away keep from going further.

    A lower bound gives the t̃ of Cowan et al., arXiv:1007.1727, and an upper one mirrors it.
    """
    if t <= 0:
        return 0.0

    def deviation(room: float) -> float:
        """The estimate, in σ towards a bound, that gives this t."""
        if t <= room * room:
            return math.sqrt(t)
        return (t + room * room) / (2 * room) if room else math.inf

    tails = [log_ndtr(-deviation(below)), log_ndtr(-deviation(above))]
    return min(0.0, float(logsumexp(tails)))


def two_sided_test(
    model: Model,
    mu: float | Mapping[str, float] = 1.0,
    *,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> TwoSidedTest:
    """Return the asymptotic p-value of a value of the POI, or of several parameters at once.

    One parameter's lower and upper bounds enter the distribution of t, with their distances
    taken from Asimov data at the tested value. Several parameters use the χ² distribution.

    Args:
        mu: A value of the POI, or values by name. The other arguments are those of `interval`.
    """
    check_model(model)
    given = mu if isinstance(mu, Mapping) else {model.names[model.poi_index]: mu}
    columns = list(dict.fromkeys(column for name in given for column in model.columns(name)))
    if not columns:
        raise InputError.of("there is nothing to test", "Give a value of at least one parameter")
    names, index = [model.names[column] for column in columns], index_tensor(model, columns)
    values = model.vector(given)[index]
    with model.running():
        best = BestFit(model, bounds, global_search, columns)
        for column, value in zip(columns, values.tolist(), strict=True):
            best.check_range(column, [value])
        tested = best.lowest(best.predicted(index[None], values[None]))
        t = float(twice_difference(tested.value, best.value)[0])
        if math.isnan(t):
            raise FitError("The fit at the tested point did not converge.")
        notes, sigmas, log_p = best.notes(), [], log_chi2_tail(t, len(columns))
        if len(columns) == 1 and math.isfinite(t):
            sigmas = _boundary_sigmas(best, columns[0], tested.point)
            log_p = log_bounded_tail(t, *sigmas)
        elif len(columns) > 1:
            room = (values - best.low[index]).minimum(best.high[index] - values)
            if (room < math.sqrt(t) * best.uncertainties[index]).any():
                notes += ("The χ² p-value of several parameters ignores their nearby bounds.",)
        return TwoSidedTest(
            tested=dict(zip(names, values.tolist(), strict=True)),
            best=dict(zip(names, best.point[index].tolist(), strict=True)),
            t=t,
            log_p=log_p,
            boundary_sigmas=tuple(sigmas),
            second_minimum=best.fitter.second_minimum(),
            notes=notes,
        )


def _boundary_sigmas(best: BestFit, column: int, point: Tensor) -> list[float]:
    """Return √t of the lower and the upper bound, on the Asimov data of a point."""
    ends = torch.stack([best.low[column], best.high[column]])
    sigmas, finite = torch.full_like(ends, math.inf), ends.isfinite()
    if finite.any():
        free = best.fitter.fits(best.model.expected_data(point), point)
        fits = join(free, *(free.fixing(column, end) for end in ends[finite]))
        value = best.explained(fits, best.fitter.run(fits)).value
        sigmas[finite] = twice_difference(value[1:], value[:1]).sqrt()
    if sigmas.isnan().any():
        name = best.model.names[column]
        raise FitError(
            f"The fit at a bound of {name!r} did not converge. Move or remove the bound."
        )
    return sigmas.masked_fill(ends == point[0, column], 0.0).tolist()
