"""A simplified likelihood in the form that workspaces and scans pass around."""

from __future__ import annotations

from dataclasses import dataclass, replace

from histforge.errors import Problem
from histforge.simplified_spec.background import NUISANCE, Background
from histforge.spec import BinFactors, Sample, Spec


@dataclass(frozen=True, kw_only=True)
class SimplifiedSpec(Spec):
    """One channel with a sample that only stands for `background`. Any other sample is signal."""

    background: Background

    @property
    def shape_key(self) -> str:
        """What Specs must share, beyond their bins, to be compiled together."""
        return self.background.digest

    def impossible_bins(self) -> list[Problem]:
        if self.background.gaussian:
            return []
        # An uncertain background can explain events even where its nominal yield is 0.
        reach = Sample(name="", nominal=tuple(abs(self.background.coefficients).sum(0).tolist()))
        channels = tuple(replace(each, samples=(*each.samples, reach)) for each in self.channels)
        return Spec.impossible_bins(replace(self, channels=channels))


def background_sample(background: Background) -> Sample:
    """Return the sample that shows a background's yields and parameters to those who list them."""
    factors = BinFactors(NUISANCE, background.parameters, "staterror")
    return Sample(
        name="background",
        nominal=tuple(background.yields.tolist()),
        bin_factors=(factors,) if factors.parameters else (),
    )
