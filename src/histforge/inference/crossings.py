"""The values of the POI at which CLs falls to a threshold.

Each search follows μ upwards with warm starts. It solves z(μ) = z*, where z is a significance
that is close to a power of μ, by Newton's method on the logarithms: the envelope theorem makes
the slope free. The global search runs where a root search ends, and may send it on.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from statistics import NormalDist

import torch
from torch import Tensor
from torch.special import ndtri

from histforge.inference.asymptotics import log_tails
from histforge.inference.fitter import Fits, join, twice_difference
from histforge.inference.hypothesis import Hypothesis, one_sided, out_of_order
from histforge.solver import Minimum, solve_newton

MAX_STEPS = 250
# The error after a Newton step in ln μ is about the square of the step.
_LAST_STEP = 7e-4
_NARROW = 1e-6
# How far past the first guess z must still be level for the limit not to exist.
_FAR = math.log(1e6)
_LEAP = math.log(12.0)


class Crossings:
    """The root searches of every member: the observed limit, then one per quantile.

    Every search has a fit to Asimov data. The observed ones also have a fit to the data, and
    these come after all the others in `fits` and `minimum`.
    """

    def __init__(self, hypothesis: Hypothesis, size: float, quantiles: Sequence[float]) -> None:
        self.hypothesis, self.fitter, self.column = hypothesis, hypothesis.fitter, hypothesis.column
        model, normal = self.fitter.model, NormalDist()
        targets = [normal.inv_cdf(p) - normal.inv_cdf(size * p) for p in (0.5, *quantiles)]
        self.count = model.members * len(targets)
        order = torch.arange(self.count, device=model.device)
        self.member, self.is_observed = order // len(targets), order % len(targets) == 0
        self.target = model.tensor(targets).repeat(model.members)
        on_data = self.fitter.fits(start=hypothesis.free.point)
        self.fits = join(hypothesis.asimov.fits.rows(self.member), on_data)
        self.first = self._first_guess()
        self.position = self.first.clone()
        self.low = torch.full_like(self.first, -math.inf)
        self.high = torch.full_like(self.first, math.inf)
        # The last position, ln z there, and its slope over the step that led there.
        self.last, self.last_z, self.last_rise = self.first - 1, self.low.clone(), self.high.clone()
        self.failed_high = torch.zeros_like(self.is_observed)
        # The fits at `low`, from which a search that has overshot can start again.
        self.below = self.fits.start.clone()
        # The minima on which the searches last acted.
        self.values = torch.full_like(self.below[:, 0], math.nan)

    def find(self) -> Tensor:
        """Return the limits, shape (member, 1 + quantile)."""
        limits = torch.full_like(self.first, math.nan)
        healthy = [not failure for failure in self.fitter.failures]
        pending = torch.tensor(healthy, device=limits.device)[self.member].nonzero()[:, 0]
        steps = 0
        while len(pending) and steps < MAX_STEPS:
            active, arrived, waiting = pending, [], []
            while len(active) and steps < MAX_STEPS:
                steps += 1
                rows, fits = self._fits_at(active)
                minimum = self.fitter.run(fits, search=False)
                ended, found = self._advance(active, rows, minimum)
                limits[active[ended]] = found[ended]
                arrived.append(active[ended & found.isfinite()])
                active = active[~ended]
                following = self._following(active)
                waiting.append(active[following])
                active = active[~following]
            pending = self._overturned(torch.cat(arrived))
            limits[pending] = math.nan
            pending = torch.cat([pending, self._after_waiting(torch.cat(waiting), limits)])
            if not len(pending):
                pending = torch.cat([self._undercut(limits), self._too_hasty(limits)])
                limits[pending] = math.nan
        for member in self.member[limits.isnan()].tolist():
            self.fitter.failures[member] = self.fitter.failures[member] or (
                "the search for the limit did not converge. Look for bins whose yield turns "
                "negative as the signal grows"
            )
        return limits.view(self.fitter.model.members, -1)

    def _first_guess(self) -> Tensor:
        """Return ln μ at which the expansion around the Asimov fit reaches each target."""
        asimov, column = self.hypothesis.asimov.fits, self.column
        problem, parts = self.fitter.problem(asimov), []
        for rows in torch.arange(len(asimov.data), device=asimov.data.device).split(problem.chunk):
            point = asimov.start[rows]
            expansion = problem.expand(rows, point, None, None)
            unit = torch.zeros_like(point)
            unit[:, column] = 1
            free = ((point > asimov.low[rows]) & (point < asimov.high[rows])) | (unit > 0)
            profiled = 1 / solve_newton(expansion, unit, free, 0.0, 2)[1][:, 0]
            alone = expansion.hessian_product(unit)[:, column]
            parts.append((profiled.fmax(1e-6 * alone).fmin(alone), expansion.gradient[:, column]))
        curvature, slope = (
            torch.cat(x)[self.member].clamp(min=0) for x in zip(*parts, strict=True)
        )
        square = self.target.square()
        guess = square / (slope + (slope * slope + curvature * square).sqrt())
        # A nearly empty bin is only quadratic for a moment: q never outgrows twice the signal.
        point = asimov.start.clone()
        point[:, column] = 1
        events = (self.fitter.model.expected_data(point) - asimov.data).abs().sum(1)[self.member]
        guess = guess.fmax((square / (2 * events)).where(events > 0, 0.0))
        guess = guess.where((guess > 0) & (guess < 1e30), 1.0)
        best = self.hypothesis.asimov.best[self.member]
        best = best.maximum(self.hypothesis.best[self.member] * self.is_observed)
        return (guess + best.clamp(min=0)).log()

    def _fits_at(self, searches: Tensor) -> tuple[Tensor, Fits]:
        """Return the rows that some searches own, and their fits at the current positions."""
        observed = searches[self.is_observed[searches]]
        rows = torch.cat([searches, self.count + self.member[observed]])
        mu = self.position[torch.cat([searches, observed])].exp()
        return rows, self.fits.rows(rows).fixing(self.column, mu)

    def _significance(self, searches: Tensor, minimum: Minimum) -> tuple[Tensor, Tensor]:
        """Return ln z and its derivative by ln μ."""
        hypothesis, size = self.hypothesis, len(searches)
        member, observed = self.member[searches], self.is_observed[searches]
        mu, best = minimum.point[:, self.column], hypothesis.best[member[observed]]
        base = torch.cat([hypothesis.asimov.value[member], hypothesis.free.value[member[observed]]])
        # The formulae are cheap, so their slope comes from a second, nearby value.
        nudge = 1e-6
        nearby = minimum.value + nudge * mu * minimum.gradient[:, self.column]
        q = twice_difference(torch.stack([minimum.value, nearby]), base)
        q[:, :size] = one_sided(q[:, :size], hypothesis.asimov.best[member], mu[:size], "q")
        z = q[:, :size].sqrt()
        if len(best):
            on_data = one_sided(q[:, size:], best, mu[size:], hypothesis.statistic)
            log_cls, _ = log_tails(on_data, q[:, :size][:, observed], hypothesis.statistic)
            far_out = (-2 * log_cls).sqrt()
            z[:, observed] = far_out.where(log_cls < -600, -ndtri(log_cls.exp() / 2))
            z[:, observed] = z[:, observed].masked_fill(on_data.isinf(), math.inf)
        log_z = z.clamp(min=1e-9).log()
        return log_z[0], (log_z[1] - log_z[0]) / nudge

    def _advance(self, searches: Tensor, rows: Tensor, minimum: Minimum) -> tuple[Tensor, Tensor]:
        """Move the searches on, and return which have ended and with what limits."""
        self._mend_free_fit(rows, minimum)
        self.values[rows] = minimum.value
        log_z, slope = self._significance(searches, minimum)
        position, gap = self.position[searches], self.target[searches].log() - log_z
        # A failed fit counts as too far, so the search backs off, but it cannot end one.
        short = gap > 0
        failed = self.failed_high[searches] = self.failed_high[searches].where(short, gap.isnan())
        low = self.low[searches] = position.where(short, self.low[searches])
        high = self.high[searches] = self.high[searches].where(short, position)
        observed = self.is_observed[searches]
        far = gap < -0.5  # A fit far past the crossing may lie in another basin.
        usable = (minimum.value.isfinite() & ~torch.cat([far, far[observed]])).unsqueeze(1)
        self.fits.start[rows] = minimum.point.where(usable, self.below[rows])
        raised = torch.cat([short, short[observed]]).unsqueeze(1)
        self.below[rows] = minimum.point.where(raised, self.below[rows])

        # z grows no faster than μ, so going up by the gap cannot pass the crossing.
        stride = gap.clamp(math.log(2.0), math.log(30.0)).masked_fill(slope < 0.1, math.log(4.0))
        stride = stride.masked_fill(slope < 0.01, _LEAP)
        newton = (gap / slope).where(slope > 0, gap.sign() * 3).nan_to_num(-1.0)
        proposal = position + newton.clamp(min=-5).minimum(stride)
        close = (newton.abs() < _LAST_STEP) & (slope > 0)
        inside = close | ((proposal > low) & (proposal < high))
        narrow = high - low < _NARROW
        travelled = position - self.first[searches]
        # Towards a true plateau the rise dies away. A trace of signal that cannot hide revives it.
        rise = (log_z - self.last_z[searches]) / (position - self.last[searches])
        self.last[searches] = position
        fading = (rise < 0.003 * gap) & ((rise <= self.last_rise[searches]) | (rise < 1e-7))
        self.last_z[searches], self.last_rise[searches] = log_z, rise
        level = fading | (log_z < -9) | (travelled > 100)
        endless = short & high.isinf() & (travelled > _FAR) & level
        ended = close | narrow | endless
        # The upper end may stem from a fit in a worse basin than the present one: look again.
        stale = short & ~ended & ~failed & (proposal >= high)
        self.high[searches] = high.masked_fill(stale, math.inf)
        proposal = proposal.where(inside, high.where(stale, (low + high) / 2))
        self.position[searches] = position.where(ended, proposal)
        found = proposal.exp().masked_fill(endless, math.inf)
        return ended, found.masked_fill(failed & ~close, math.nan)

    def _mend_free_fit(self, rows: Tensor, minimum: Minimum) -> None:
        """Refit where a conditional fit on the way has beaten the free one."""
        free, member = self.hypothesis.free, (rows - self.count).clamp(min=0)
        lower = (rows >= self.count) & out_of_order(minimum.value, free.value[member])
        if lower.any():
            self.hypothesis.refit_free(member[lower], minimum.point[lower])
            mended = self.is_observed & torch.isin(self.member, member[lower])
            self.low[mended] = -math.inf

    def _following(self, searches: Tensor) -> Tensor:
        """Return which expected limits can wait for a lower one that is on the same plateau."""
        level = (self.last_rise[searches] < 0.1) & self.high[searches].isinf()
        level &= ~self.is_observed[searches]
        if not level.any():
            return level
        return level & (self.target[searches] > self._lowest_target(searches[level])[searches])

    def _after_waiting(self, searches: Tensor, limits: Tensor) -> Tensor:
        """End the searches above a limit that does not exist, and return the others."""
        if not len(searches):
            return searches
        endless = (limits.isinf() & ~self.is_observed).nonzero()[:, 0]
        ended = self.target[searches] > self._lowest_target(endless)[searches]
        limits[searches[ended]] = math.inf
        return searches[~ended]

    def _lowest_target(self, searches: Tensor) -> Tensor:
        """Return for every search the lowest target that its member has among some searches."""
        lowest = self.target.new_full((self.fitter.model.members,), math.inf)
        lowest.scatter_reduce_(0, self.member[searches], self.target[searches], "amin")
        return lowest[self.member]

    def _undercut(self, limits: Tensor) -> Tensor:
        """Return the ended searches whose Asimov fit is lower in the basin of a sibling's."""
        rivals = torch.tensor(list(map(bool, self.fitter.rivals)), device=limits.device)
        searches = (rivals[self.member] & limits.isfinite()).nonzero()[:, 0]
        if not len(searches):
            return searches
        fits = self.fits.rows(searches).fixing(self.column, self.position[searches].exp())
        minimum = self.fitter.run(fits, search=False)
        width = self.count // self.fitter.model.members
        siblings = [self.member[searches] * width + (searches + step) % width for step in (1, -1)]
        rows = torch.arange(len(searches), device=limits.device).repeat(2)
        self.fitter.restart(fits, minimum, rows, self.fits.start[torch.cat(siblings)])
        self.fits.start[searches] = minimum.point
        undercut = searches[minimum.value < self.values[searches] - 1e-6]
        self.high[undercut] = math.inf
        return undercut

    def _too_hasty(self, limits: Tensor) -> Tensor:
        """Return the searches that gave up short of where a sibling found a limit."""
        if not limits.isinf().any():
            return self.member[:0]
        finite = limits.nan_to_num(0, 0).view(self.fitter.model.members, -1)
        furthest = finite.amax(1).log()[self.member]
        again = (limits.isinf() & (furthest > self.first + _FAR / 2)).nonzero()[:, 0]
        self.first[again] = furthest[again]
        return again

    def _overturned(self, searches: Tensor) -> Tensor:
        """Search globally where the searches ended, and return those that must go on."""
        if not len(searches) or not self.fitter.global_search:
            return searches[:0]
        rows, fits = self._fits_at(searches)
        minimum = self.fitter.run(fits, search=False)
        jumped = (self.high - self.low)[searches] < _NARROW
        observed = self.is_observed[searches]
        if len(again := torch.cat([jumped, jumped[observed]]).nonzero()[:, 0]):
            self.fitter.restart(fits, minimum, again, self.below[rows[again]])
        self.fitter.search(fits, minimum)
        self.fits.start[rows] = minimum.point
        owners = torch.cat([searches, searches[observed]])
        overturned = owners[minimum.value < self.values[rows] - 1e-6].unique()
        self.high[overturned] = math.inf
        return overturned
