"""The two ensembles behind a test of the parameter of interest."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch

from histforge.errors import FitError
from histforge.inference.arguments import Statistic
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.toys.ensemble import Ensemble, ToyRunner
from histforge.inference.toys.ratios import TOLERANCE, VALUE, ProfileRatio, SimpleRatio
from histforge.inference.toys.tails import Distribution, Pair
from histforge.model import Model

ExclusionStatistic = Literal["qtilde", "q", "lep", "tevatron"]
DiscoveryStatistic = Literal["q0", "lep", "tevatron"]

# The difference in the root of a statistic below which two toys tie.
RESOLUTION = 1e-4
# A signal this weak in q on Asimov data has toys that only exact fits can tell apart.
_WEAK = 0.1


class Experiment:
    """The observed fits at one value of the POI, and the toys that are drawn at them.

    Args:
        discovery: Whether the background is tested against the signal, not the other way round.
    """

    def __init__(
        self, model: Model, mu: float, statistic: str, global_search: bool, discovery: bool = False
    ) -> None:
        self.model, self.mu, self.statistic, self.discovery = model, mu, statistic, discovery
        kind: Statistic = "q0" if discovery else "q" if statistic == "q" else "qtilde"
        with model.running():
            self.hypothesis = hypothesis = Hypothesis(model, mu, kind)
            self.fitter = fitter = hypothesis.fitter
            hypothesis.start_over(global_search)
            fitter.raise_failure()
            self.background, self.signal = hypothesis.background.point, hypothesis.tested.point
            self.best = float(hypothesis.best[0])
            self.resolution = RESOLUTION if hypothesis.q_asimov > _WEAK else RESOLUTION / 100
            self.function = self._function()
            if isinstance(self.function, ProfileRatio):
                observed = hypothesis.q0 if discovery else hypothesis.q
            else:
                observed = replace(self.function, tolerance=1e-10)(fitter, model.observed)[:, VALUE]
            self.observed = float(observed[0])
        # An infinite ratio ties with toys that have any number of events where it arises.
        if math.isnan(self.observed) or self.observed == -math.inf:
            raise FitError(
                f"The statistic {statistic!r} cannot rank these data, which are impossible "
                "under one of its hypotheses. Use the default statistic."
            )

    def ensembles(self, null: int, alternative: int, stream: int, first: int) -> list[Ensemble]:
        """Return so many toys of the tested hypothesis and of its alternative, from `first` on."""
        points = (self.signal[0], self.background[0])[:: -1 if self.discovery else 1]
        return [
            Ensemble(point, count, replace(self.function, start=point), 2 * stream + index, first)
            for index, (point, count) in enumerate(zip(points, (null, alternative), strict=True))
        ]

    def _function(self) -> ProfileRatio | SimpleRatio:
        model, hypothesis, column = self.model, self.hypothesis, self.hypothesis.column
        basins = hypothesis.profile.basins.of(0)
        start = self.background[0]
        tolerance = TOLERANCE * (self.resolution / RESOLUTION) ** 2
        null, alternative = (0.0, self.mu) if self.discovery else (self.mu, 0.0)
        if self.statistic in ("lep", "tevatron"):
            return SimpleRatio(
                start=start,
                basins=basins,
                tolerance=tolerance,
                null=null,
                alternative=alternative,
                profiled=self.statistic == "tevatron",
            )
        free = hypothesis.profile.fits
        held = hypothesis.expected.point
        shift = self.signal - held if self.discovery else held - self.background
        return ProfileRatio(
            start=start,
            basins=basins,
            tolerance=tolerance,
            columns=torch.tensor([column], device=model.device),
            values=model.tensor([null]),
            low=free.low[0],
            high=free.high[0],
            one_sided=not self.discovery,
            slope=shift / self.mu if self.mu and basins is None else None,
        )


def run_experiments(
    runner: ToyRunner,
    experiments: Sequence[Experiment],
    sizes: Sequence[tuple[int, int]],
    first_stream: int = 0,
    first: int = 0,
) -> list[Pair]:
    """Run the toys of several experiments on one model as a single job."""
    ensembles = [
        ensemble
        for stream, (each, size) in enumerate(zip(experiments, sizes, strict=True), first_stream)
        for ensemble in each.ensembles(*size, stream, first)
    ]
    rows = runner.run(experiments[0].model, ensembles)
    return [
        Pair(
            Distribution.of(null, each.resolution),
            Distribution.of(alternative, each.resolution, failed_in_tail=False),
            each.observed,
        )
        for each, null, alternative in zip(experiments, rows[::2], rows[1::2], strict=True)
    ]
