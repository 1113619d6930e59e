"""The JSON form of a simplified likelihood, as schemas/simplified.json defines it."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from histforge.errors import HistforgeWarning, InputError, Problem
from histforge.formats.base import Reading
from histforge.formats.schema import pointer_to, validate
from histforge.simplified_spec import (
    NUISANCE,
    SimplifiedSpec,
    background_sample,
    check_bins,
    describe_background,
)
from histforge.simplified_spec.background import MOMENTS
from histforge.simplified_spec.matrices import Array
from histforge.spec import CODE1, Channel, Gaussian, Morph, Parameter, Sample

_LARGEST = 1e50


class SimplifiedReading(Reading):
    """A checked simplified likelihood. It has one measurement, named after its kind."""

    format = "simplified"

    def __init__(self, document: dict[str, Any], file: str, parent: Self | None = None) -> None:
        super().__init__(document, file)
        check_bins(document.get("observations"), file, "/observations")
        validate(document, "simplified", file)
        self._bins = len(document["observations"])
        self._spey = document.get("convention") == "spey"
        self._arrays = self._read_arrays()
        self._background = describe_background(document["kind"], self._spey, self._arrays, file)
        self._poi = document.get("poi", "mu")
        self._morphs = self._read_signal_uncertainties()

    @property
    def measurements(self) -> tuple[str, ...]:
        return (self.document["kind"],)

    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> SimplifiedSpec:
        if measurement is not None:
            self.measurement_index(measurement)
        if interpolation:
            cause = "a simplified likelihood has no interpolation codes"
            raise self._error("", cause, "Leave the option out")
        samples = [background_sample(self._background)]
        constrained = [*self._background.parameters] + [morph.parameter for morph in self._morphs]
        parameters = [Parameter(name, 0.0) for name in constrained]
        if (signal := self._arrays.get("signal")) is not None:
            nominal, factors = tuple(signal.tolist()), (self._poi,)
            samples.append(
                Sample(name="signal", nominal=nominal, factors=factors, morphs=self._morphs)
            )
            # As far down as the nominal totals stay ≥ 0, so that a deficit can be fitted.
            ratios = self._background.yields[signal > 0] / signal[signal > 0]
            low = 0.0 - float(ratios.min()) if len(ratios) else 0.0
            low = -math.inf if self._background.gaussian else low  # Gaussian counts have no floor.
            parameters.insert(0, Parameter(self._poi, 1.0, low))
        channel = Channel(
            name=self.document.get("channel", "SR"),
            samples=tuple(samples),
            observed=tuple(self._arrays["observations"].tolist()),
        )
        return SimplifiedSpec(
            channels=(channel,),
            parameters=tuple(parameters),
            constraints=dict.fromkeys(constrained, Gaussian(0.0, 1.0)),
            poi=self._poi if poi is None else poi,
            source=self.file,
            background=self._background,
        )

    def _read_arrays(self) -> dict[str, Array]:
        arrays = {}
        problems: list[Problem] = []
        for key in ("observations", "background", "signal", *MOMENTS):
            if key in self.document:
                try:
                    arrays[key] = self._array(key, self.document[key])
                except InputError as error:
                    problems += error.problems
        if problems:
            raise InputError(*problems)
        return arrays

    def _array(self, key: str, values: list[Any]) -> Array:
        """Return finite numbers with an entry, or for a matrix a row and a column, per bin."""
        lists = {f"/{key}": values}
        if key in ("covariance", "correlation"):
            lists |= {f"/{key}/{index}": row for index, row in enumerate(values)}
        for pointer, entries in lists.items():
            if len(entries) != self._bins:
                cause = f"{len(entries)} entries, but there are {self._bins} observations"
                raise self._error(pointer, cause, "Give one entry per bin")
        try:
            array = np.array(values, dtype=float)
        except OverflowError:
            raise self._error(f"/{key}", "a number is too large", "Correct it") from None
        # Gaussian counts may be what is left after a subtraction.
        gaussian = self.document["kind"].endswith("normal")
        unsigned = key == "uncertainties" or (
            key in ("observations", "background") and not gaussian
        )
        for wrong, cause, remedy in (
            (~(np.abs(array) < _LARGEST), f"is not a number below {_LARGEST:g}", "Correct it"),
            ((array < 0) & unsigned, "is negative", "Give 0 or more"),
        ):
            if wrong.any():
                place = np.argwhere(wrong)[0]
                cause = f"{array[tuple(place)]:g} {cause}"
                raise self._error(f"/{key}{pointer_to(place)}", cause, remedy)
        return array

    def _read_signal_uncertainties(self) -> tuple[Morph, ...]:
        entries = self.document.get("signal_uncertainties", [])
        if entries and "signal" not in self._arrays:
            raise self._error("/signal_uncertainties", "there is no signal", "Add 'signal'")
        taken = {self._poi}
        if self._poi.partition("[")[0] == NUISANCE:
            raise self._error("/poi", f"the name {NUISANCE!r} is the background's", "Use another")
        morphs = []
        for index, entry in enumerate(entries):
            name, key = entry["name"], f"signal_uncertainties/{index}"
            stem = name.partition("[")[0]
            if stem == NUISANCE or stem in taken:
                raise self._error(f"/{key}/name", f"the name {stem!r} is in use", "Use another")
            taken.add(stem)
            signal = self._arrays["signal"]
            up, down = self._factors(f"{key}/uncertainties", entry["uncertainties"])
            varied = {name: np.ones(self._bins, dtype=bool)}
            if entry["type"] == "shape":
                bins = np.arange(self._bins)
                varied = {f"{name}[{i}]": bins == i for i in bins[(up != 1) | (down != 1)]}
            for parameter, mask in varied.items():
                low, high = (np.where(mask, signal * side, signal) for side in (1 / down, up))
                morphs.append(Morph(parameter, tuple(low.tolist()), tuple(high.tolist()), CODE1))
        return tuple(morphs)

    def _factors(self, key: str, values: list[Any]) -> tuple[Array, Array]:
        """Return the bases of the factor base^θ on the signal, for θ above and below 0."""
        signal = self._arrays["signal"]
        pairs = [value if isinstance(value, list) else [value, value] for value in values]
        shifts = self._array(key, pairs).T
        if not self._spey:  # The second of a pair is a size, whichever sign it is written with.
            shifts[1] = np.abs(shifts[1]) * np.where(shifts[0] < 0, -1, 1)
        bases = 1 + np.divide(shifts, signal, out=np.zeros_like(shifts), where=signal != 0)
        if self._spey and (bases < 1).any():
            cause = "negative uncertainties have no effect under Spey's convention"
            problem = Problem(file=self.file, pointer=f"/{key}", cause=cause)
            warnings.warn(str(problem), HistforgeWarning, stacklevel=2)
            bases = bases.clip(1)
        if (bases <= 0).any():
            pointer = f"/{key}/{bases.min(0).argmin()}"
            raise self._error(pointer, "this shift removes the whole signal", "Give a smaller one")
        return bases[0], bases[1]

    def _error(self, pointer: str, cause: str, remedy: str) -> InputError:
        return InputError.of(cause, remedy, file=self.file, pointer=pointer)
