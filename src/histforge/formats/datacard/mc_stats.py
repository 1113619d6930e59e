"""autoMCStats: the statistical uncertainty of the templates, bin by bin.

The method is that of Barlow and Beeston, Comput. Phys. Commun. 77 (1993) 219, with one parameter
for a well-filled bin as in Conway, arXiv:1103.0354.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from histforge.formats.datacard.card import McStats
from histforge.formats.datacard.morphing import FLOOR
from histforge.formats.datacard.parameters import WIDEST
from histforge.formats.histograms import Values
from histforge.formula import evaluate
from histforge.spec import BinFactors, Gaussian, Parameter, Poisson, Sample

GROUP = "autoMCStats"


class Process(NamedTuple):
    """A sample with the errors of its nominal yields."""

    sample: Sample
    errors: Values
    is_signal: bool

    def uncertainty(self, bins: NDArray[np.bool_]) -> Sample:
        """Return the errors in some bins as a sample, which follows the process's factors."""
        sample = self.sample
        return Sample(
            name=f"{sample.name} (MC statistics)",
            nominal=tuple(np.where(bins, self.errors, 0.0).tolist()),
            scales=sample.scales,
            factors=sample.factors,
            formulas=sample.formulas,
        )


class BinTerms:
    """The samples of a channel with its per-bin terms, and the parameters that these bring.

    Args:
        starts: The starting value of every parameter, at which each bin's treatment is chosen.
    """

    def __init__(
        self, channel: str, processes: Sequence[Process], line: McStats, starts: Mapping[str, float]
    ) -> None:
        self.samples: list[Sample] = []
        self.parameters: list[tuple[Parameter, Gaussian | Poisson]] = []
        self._prefix = f"prop_bin{channel}"
        total, variance = np.zeros((2, len(processes[0].errors)))
        for sample, errors, is_signal in processes:
            if line.include_signal or not is_signal:
                factor = factor_at(sample, starts)
                total += factor * np.maximum(sample.nominal, FLOOR)
                variance += (factor * errors) ** 2
        if not np.isfinite(total).all():
            cause = f"a formula in channel {channel!r} is not finite at the starting values"
            raise line.place.error(cause, "Start its arguments elsewhere")
        uncertain = variance > 0
        whole = uncertain & (_events(total, variance) > line.threshold)
        for process in processes:
            self._add_process(process, uncertain & ~whole & (process.errors > 0), line.threshold)
        if whole.any():
            self.samples.append(
                Sample(
                    name="MC statistics",
                    nominal=tuple(whole.astype(float).tolist()),
                    bin_factors=(self._shifts(whole, ""),),
                    quadrature=tuple(
                        process.uncertainty(whole)
                        for process in processes
                        if process.errors[whole].any()
                    ),
                )
            )

    def _add_process(self, process: Process, alone: NDArray[np.bool_], threshold: float) -> None:
        """Add a process with its own terms in the bins that are too poorly filled to share one."""
        sample, errors, _ = process
        contents, suffix = np.maximum(sample.nominal, FLOOR), f"_{sample.name}"
        events = _events(contents, errors**2)
        counted = alone & (contents >= 0.999 * errors) & (events <= threshold)
        if counted.any():
            names = self._names(counted, suffix)
            self.parameters += [
                (Parameter(name, 1.0, 1e-10), Poisson(count, count))
                for name, count in zip(names, events.tolist(), strict=True)
                if name
            ]
            factors = BinFactors(f"{self._prefix}{suffix}", names, "shapesys")
            sample = replace(sample, bin_factors=(factors,))
        self.samples.append(sample)
        if (shifted := alone & ~counted).any():
            shifts = self._shifts(shifted, suffix)
            self.samples.append(replace(process.uncertainty(shifted), bin_factors=(shifts,)))

    def _shifts(self, bins: NDArray[np.bool_], suffix: str) -> BinFactors:
        names = self._names(bins, suffix)
        self.parameters += [
            (Parameter(name, 0.0, -WIDEST, WIDEST), Gaussian(0.0, 1.0)) for name in names if name
        ]
        return BinFactors(f"{self._prefix}{suffix}{suffix and '_shift'}", names, "staterror")

    def _names(self, bins: NDArray[np.bool_], suffix: str) -> tuple[str, ...]:
        return tuple(f"{self._prefix}_bin{j}{suffix}" if has else "" for j, has in enumerate(bins))


def _events(total: Values, variance: Values) -> Values:
    """Return the whole number of unweighted events that have this relative error."""
    return np.floor(0.5 + total**2 / np.where(variance > 0, variance, np.inf))


def factor_at(sample: Sample, values: Mapping[str, float]) -> float:
    """Return the product of a sample's factors while every log-normal is 1."""
    factors = [values[name] for name in sample.factors]
    return math.prod(factors + [float(evaluate(f.expression, values)) for f in sample.formulas])
