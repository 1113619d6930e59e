"""Readings of the formats that are not JSON, which are lowered to Specs as they are read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from histforge.errors import InputError
from histforge.formats.base import Reading
from histforge.spec import Spec


class SpecReading(Reading):
    """The Spec of each measurement, by name. The first is the default."""

    def __init__(self, format: str, file: str, specs: Mapping[str, Spec]) -> None:
        self.format = format
        self.file = file
        self.specs = dict(specs)

    @cached_property
    def document(self) -> dict[str, Any]:  # type: ignore[override]
        """The model as pyhf JSON where that is exact, and otherwise as HS3."""
        from histforge.formats.pyhf.writer import write_pyhf

        try:
            return write_pyhf(self.specs)
        except InputError as refusal:
            from histforge.formats.hs3 import write_hs3

            try:
                return write_hs3(self.specs)
            except InputError as error:
                reason = InputError.of(
                    "patches and digests need a JSON form, and this model has no exact one",
                    "Convert it first, with the approximations that are named below",
                    file=self.file,
                )
                raise InputError(*reason.problems, *refusal.problems, *error.problems) from None

    @property
    def measurements(self) -> tuple[str, ...]:
        return tuple(self.specs)

    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> Spec:
        index = 0 if measurement is None else self.measurement_index(measurement)
        spec = self.specs[self.measurements[index]]
        return replace(
            spec,
            channels=spec.with_curves(interpolation or {}).channels,
            poi=spec.poi if poi is None else poi or None,
        )
