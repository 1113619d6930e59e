"""How far the counts can pull a free factor, which XML must give a finite range."""

from __future__ import annotations

import math
from collections import defaultdict

from histforge.spec import Spec


def reaches(spec: Spec) -> dict[str, float]:
    """Return for each free parameter a value at which its samples far exceed the counts."""
    free = {p.name for p in spec.parameters if not p.fixed and p.name not in spec.constraints}
    starts = {parameter.name: abs(parameter.init) or 1.0 for parameter in spec.parameters}
    # A sample with no other free factor sets a bound. The others only show the scale.
    bounds: dict[str, list[float]] = defaultdict(list)
    scales: dict[str, list[float]] = defaultdict(list)
    for channel in spec.channels:
        for sample in channel.samples:
            own = free & sample.parameters
            weight = math.prod(starts[name] for name in sample.factors)
            whole = sum(channel.observed), weight * sum(map(abs, sample.nominal))
            uses = dict.fromkeys(own, whole)
            for factors in sample.bin_factors:
                bins = zip(factors.parameters, channel.observed, sample.nominal, strict=True)
                uses |= {
                    name: (n, weight * abs(nominal)) for name, n, nominal in bins if name in own
                }
            in_formulas = {name for formula in sample.formulas for name in formula.parameters}
            for name, (count, events) in uses.items():
                if events:
                    is_alone = not own & in_formulas and own & set(sample.factors) <= {name}
                    start = starts[name] if name in sample.factors else 1.0
                    (bounds if is_alone else scales)[name].append(start * _excess(count) / events)
    return {name: max(each) for name, each in scales.items()} | {
        name: min(each) for name, each in bounds.items()
    }


def _excess(count: float) -> float:
    """Return twice the yield that is 5σ above a count, so that other factors have room to fall."""
    return 2 * (count + 5 * math.sqrt(count) + 25)
