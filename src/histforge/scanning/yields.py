"""Signals that are given as yields by channel, and their place in a Spec."""

from __future__ import annotations

import numbers
import reprlib
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats.names import components
from histforge.formats.numbers import is_usable, usable_width
from histforge.formats.pyhf.parameters import DEFAULTS
from histforge.spec import BinFactors, Gaussian, Parameter, Sample, Scale, Spec

Bins = dict[str, tuple[float, ...]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Yields:
    """One signal, as events per bin at μ = 1. A channel that is not named has none.

    Attributes:
        uncertainties: Absolute, and independent from bin to bin, as those of MC statistics are.
        norm_uncertainty: Relative, and common to all bins: 0.1 is a normsys of 0.9 and 1.1.
        file: What messages call the table that it came from.
    """

    yields: Mapping[str, Any]
    uncertainties: Mapping[str, Any] = field(default_factory=dict)
    norm_uncertainty: float = 0.0
    name: str = "signal"
    values: tuple[float | str, ...] = ()
    file: str = ""


class Checked(NamedTuple):
    """A signal that fits its background: the channels with a yield, and relative uncertainties."""

    yields: Bins
    widths: Bins
    norm: float


def bins_of(spec: Spec) -> dict[str, int]:
    """Return the number of bins of each channel."""
    return {channel.name: len(channel.observed) for channel in spec.channels}


def check(signal: Yields, bins: Mapping[str, int], dropped: Collection[str] = ()) -> Checked:
    """Return a signal's numbers, or refuse those that do not fit the channels."""
    given = _by_channel(signal, signal.yields, "yields", bins, dropped)
    errors = _by_channel(signal, signal.uncertainties, "uncertainties", bins, dropped)
    for channel, row in errors.items():
        if min(row) < 0 or channel not in given:
            cause = f"the uncertainties in channel {channel!r} are negative or have no yields"
            raise _error(signal, cause, "Give each yield an uncertainty of 0 or more")
    norm = signal.norm_uncertainty
    if not (_is_number(norm) and 0 <= norm < 1):
        cause = f"{reprlib.repr(norm)} is not a relative uncertainty"
        raise _error(signal, cause, "Give a fraction from 0 to below 1, such as 0.1 for 10%")
    yields = {channel: row for channel, row in given.items() if any(row)}
    widths = {
        channel: row
        for channel in errors
        if any(row := tuple(map(_width, errors[channel], given[channel])))
    }
    return Checked(yields, widths, float(norm))


class Host:
    """A background that takes signals.

    Args:
        whole: The model before channels were dropped. Signals may still name those.

    Attributes:
        spec: The model without any signal of its own, and with the POI among its parameters.
        sample: A name that no sample has; `prefix` starts the name of no parameter.
    """

    def __init__(self, spec: Spec, whole: Spec) -> None:
        names = [parameter.name for parameter in spec.parameters]
        self.poi = spec.poi or _unused("mu", names)
        spec = _without_signal(spec, self.poi) if self.poi in names else spec
        poi = Parameter(self.poi, *DEFAULTS["normfactor"])
        kept = spec.parameters if self.poi in names else (*spec.parameters, poi)
        self.spec = replace(spec, poi=self.poi, parameters=kept)
        self.sample = _unused("signal", [sample.name for sample in spec.samples()])
        self.prefix = _unused("signal", names)
        self._bins, self._source = bins_of(spec), whole.source or "workspace"
        self._dropped = bins_of(whole).keys() - self._bins.keys()
        self.explains_all_events = not spec.impossible_bins()

    @property
    def norm_name(self) -> str:
        """The parameter of the common uncertainty."""
        return f"{self.prefix}_norm"

    def stat_name(self, channel: str) -> str:
        """Return the name of the vector of a channel's independent uncertainties."""
        return f"{self.prefix}_stat_{channel}"

    def check(self, signal: Yields, testable: bool = True) -> Checked:
        """Return a signal's numbers, or refuse them; if `testable`, also if they allow no test."""
        checked = check(signal, self._bins, self._dropped)
        if testable and not (checked.yields and self.explains_all_events):
            require_testable(self.inject(checked, signal.name))
        return checked

    def inject(self, signal: Checked, name: str = "") -> Spec:
        """Return the Spec with a signal. All of the background's objects are shared."""
        spec = self.spec
        parameters: list[Parameter] = []
        constraints: dict[str, Any] = {}
        scales: tuple[Scale, ...] = ()
        if signal.norm:
            scales = (Scale(self.norm_name, 1 - signal.norm, 1 + signal.norm),)
            parameters.append(Parameter(self.norm_name, *DEFAULTS["alpha"]))
            constraints[self.norm_name] = Gaussian(0.0, 1.0)
        channels = []
        for channel in spec.channels:
            factors: tuple[BinFactors, ...] = ()
            if widths := signal.widths.get(channel.name):
                names = components(stat := self.stat_name(channel.name), 0, len(widths))
                factors = (BinFactors(stat, names, "staterror"),)
                for gamma, width in zip(names, widths, strict=True):
                    parameters.append(Parameter(gamma, *DEFAULTS["staterror"], fixed=not width))
                    constraints[gamma] = Gaussian(1.0, width or 1.0)
            if nominal := signal.yields.get(channel.name):
                sample = Sample(
                    name=self.sample,
                    nominal=nominal,
                    scales=scales,
                    factors=(self.poi,),
                    bin_factors=factors,
                )
                channel = replace(channel, samples=(*channel.samples, sample))
            channels.append(channel)
        return replace(
            spec,
            channels=tuple(channels),
            parameters=spec.parameters + tuple(parameters),
            constraints=spec.constraints | constraints if constraints else spec.constraints,
            source=f"{self._source} + {name}" if name else spec.source,
        )


def require_testable(spec: Spec) -> None:
    """Refuse a model with no signal, or with events that no sample can explain."""
    if problems := [*filter(None, [spec.poi_problem()]), *spec.impossible_bins()]:
        raise InputError(*problems)


def _without_signal(spec: Spec, poi: str) -> Spec:
    """Return the model without the samples that the POI multiplies, and their own parameters."""
    old = [sample for sample in spec.samples() if poi in sample.parameters]
    if poi in spec.constraints or any(poi not in sample.factors for sample in old):
        raise InputError.of(
            f"the POI {poi!r} is more than a free factor on samples, so yields cannot replace them",
            "Give the new signal a POI of its own, with poi= or --poi",
            file=spec.source,
        )
    if names := sorted({sample.name for sample in old if sample.filled_bins}):
        warnings.warn(
            f"{spec.source or 'The workspace'} has a signal already. The given yields replace "
            f"{', '.join(map(repr, names))}. To keep it as a background, name a new POI.",
            HistforgeWarning,
            stacklevel=2,
        )
    channels = tuple(
        replace(channel, samples=tuple(s for s in channel.samples if poi not in s.parameters))
        for channel in spec.channels
    )
    bare = replace(spec, channels=channels).without(())
    own = next(parameter for parameter in spec.parameters if parameter.name == poi)
    return replace(bare, parameters=(*bare.parameters, own))


def _by_channel(
    signal: Yields, given: Any, noun: str, bins: Mapping[str, int], dropped: Collection[str]
) -> Bins:
    if not isinstance(given, Mapping):
        raise _error(signal, f"the {noun} are not by channel", 'Write {"channel": [1.5, 0.2]}')
    rows = {}
    for channel, value in given.items():
        if channel in dropped:
            continue
        if channel not in bins:
            raise _error(signal, f"no channel {channel!r}", suggest(str(channel), bins))
        row = value.tolist() if hasattr(value, "tolist") else value
        row = row if isinstance(row, list | tuple) else [row]
        if len(row) != bins[channel]:
            cause = f"channel {channel!r} has {bins[channel]} bins but {len(row)} {noun}"
            raise _error(signal, cause, "Give one number per bin")
        if not (all(map(_is_number, row)) and is_usable(row)):
            cause = (
                f"the {noun} {reprlib.repr(row)} of channel {channel!r} are not all finite numbers"
            )
            raise _error(signal, cause, "Correct the step that produced them")
        rows[channel] = tuple(map(float, row))
    return rows


def _is_number(value: Any) -> bool:
    return type(value) is float or (isinstance(value, numbers.Real) and type(value) is not bool)


def _width(error: float, value: float) -> float:
    return usable_width(error / abs(value)) if value else 0.0


def _unused(name: str, taken: Collection[str]) -> str:
    while any(other.startswith(name) for other in taken):
        name = f"new_{name}"
    return name


def _error(signal: Yields, cause: str, remedy: str) -> InputError:
    return InputError.of(cause, remedy, file=signal.file, pointer=f"point {signal.name!r}")
