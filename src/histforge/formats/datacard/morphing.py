"""Combine's vertical morphing of templates, as the Spec's general pieces."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from histforge.errors import InputError
from histforge.formats.datacard.card import Column, McStats, Nuisance
from histforge.formats.datacard.parameters import WIDEST
from histforge.formats.datacard.templates import Template
from histforge.formats.histograms import Values
from histforge.spec import Curve, Morph, Sample, Scale

FLOOR = 1e-9
LOG_NORMAL = Curve("smooth", multiplies=True, width=0.5)
# Combine ignores a variation's effect on the integral if it is below this on both sides.
_LEAST_NORMALISATION = 1e-3


class Variation(NamedTuple):
    """A nuisance's templates for one column, which lie at ±1/`scale` of its parameter."""

    nuisance: Nuisance
    scale: float
    down: Template
    up: Template

    def check(self, nominal: Template, column: Column) -> None:
        """Refuse templates that cannot be morphed."""
        for side, template in (("nominal", nominal), ("Down", self.down), ("Up", self.up)):
            what = f"the {side} histogram of {self.nuisance.name!r} for {column}"
            if len(template.contents) != len(nominal.contents):
                cause = f"{what} has {len(template.contents)} bins, not {len(nominal.contents)}"
                raise InputError.of(cause, "Use one binning in a channel")
            if not min(template.integral, template.contents.sum()) > 0:
                cause = f"{what} has the integral {template.integral:g}"
                raise InputError.of(cause, "Make it positive, or put - in this column")

    def normalisation(self, nominal: Template) -> Scale | None:
        """Return the effect on the integral, which is a log-normal of its own."""
        ratios = np.array([self.down.integral, self.up.integral]) / nominal.integral
        if np.abs(ratios - 1).max() < _LEAST_NORMALISATION:
            return None
        low, high = np.maximum((ratios**self.scale).round(6), 1e-6).tolist()
        return Scale(self.nuisance.name, low, high, LOG_NORMAL)


def morphed_sample(
    name: str,
    nominal: Template,
    variations: Sequence[Variation],
    weight: float,
    mc_stats: McStats | None,
) -> Sample:
    """Return a process with its shape nuisances and no other factor.

    Args:
        weight: What multiplies the template. That is in counts with autoMCStats, and otherwise
            has unit sum, to which it returns after morphing.
    """
    raw = bool(mc_stats and mc_stats.raw_variations)
    total = nominal.contents.sum() if mc_stats else 1.0

    def scaled(template: Template) -> Values:
        if raw or (mc_stats and template is nominal):
            return template.contents
        return template.contents * (total / template.contents.sum())

    multiplies = _multiplies(variations, name)
    base = scaled(nominal)
    sides = np.array([(scaled(each.down), scaled(each.up)) for each in variations])
    sides = sides.reshape(-1, 2, len(base))
    scales = np.array([each.scale for each in variations]).reshape(-1, 1, 1)
    if multiplies:
        ratios = np.divide(sides, base, out=np.ones_like(sides), where=(sides > 0) & (base > 0))
        base = _floored(base, rescaled=True)
        shifts = base * (ratios**scales - 1)
    else:
        shifts = scales * (sides - base)
    # Rescaling leaves rounding errors where a variation only changes the integral.
    acts = (np.abs(shifts) > 1e-14 * np.abs(base)).any((1, 2))
    if not acts.any():
        base = _floored(base, rescaled=not mc_stats)
    # A sample that cannot reach the floor needs neither it nor the rescaling.
    floored = not multiplies and acts.any() and _can_reach_floor(base, shifts)
    # An empty bin is on the floor, so a count there is improbable but not impossible.
    base = np.where(base == 0, FLOOR, base)
    width = float(scales.min(initial=1.0))
    morphs = [
        Morph(
            each.nuisance.name,
            tuple(low),
            tuple(high),
            Curve("smooth", multiplies, width / each.scale),
        )
        for each, (low, high) in compress(
            zip(variations, (weight * (base + shifts)).tolist(), strict=True), acts
        )
    ]
    return Sample(
        name=name,
        nominal=tuple((weight * base).tolist()),
        morphs=tuple(morphs),
        scales=() if raw else tuple(filter(None, (v.normalisation(nominal) for v in variations))),
        floor=weight * FLOOR if floored else None,
        renormalised=bool(morphs and (multiplies or (floored and not mc_stats))),
    )


def _multiplies(variations: Sequence[Variation], process: str) -> bool:
    lines = {"N" in each.nuisance.kind: each.nuisance for each in variations}
    if len(lines) > 1:
        cause = (
            f"{process!r} has the shapeN {lines[True].name!r} and the shape {lines[False].name!r}"
        )
        raise lines[True].place.error(cause, "Use one of the two types for a process")
    return True in lines


def _floored(contents: Values, rescaled: bool) -> Values:
    floored = np.maximum(contents, FLOOR)
    return floored * (contents.sum() / floored.sum()) if rescaled else floored


def _can_reach_floor(base: Values, shifts: Values) -> bool:
    """Return whether a bin that moves may fall to the floor, or one starts below it."""
    # The curve moves a bin by no more than |θ| times the larger of its two shifts.
    reach = WIDEST * np.abs(shifts).max(1).sum(0)
    return bool(((base - reach < FLOOR) & ((reach > 0) | (base < 0))).any())
