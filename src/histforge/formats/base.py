"""What a workspace needs from the format of its document."""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.spec import Spec


class Reading(ABC):
    """A JSON document that has passed its format's checks. Making one raises InputError if not.

    Args:
        document: The parsed file. It is never changed.
        file: What messages call it.
        parent: The reading of the document that this one was patched from. Containers that the
            patch left alone are the same objects in both, and need no second look. Samples that
            two Specs share as objects are compiled once in a scan.
    """

    format: str

    def __init__(self, document: dict[str, Any], file: str, parent: Self | None = None) -> None:
        self.document = document
        self.file = file

    @property
    @abstractmethod
    def measurements(self) -> tuple[str, ...]:
        """The names of the measurements or analyses."""

    @abstractmethod
    def spec(
        self,
        measurement: str | None = None,
        poi: str | None = None,
        interpolation: Mapping[str, str] | None = None,
    ) -> Spec:
        """Return the model of one measurement, by default the format's own choice."""

    def measurement_index(self, measurement: str) -> int:
        """Return the position of a measurement, or refuse an unknown name."""
        if measurement not in self.measurements:
            remedy = suggest(measurement, self.measurements)
            raise InputError.of(f"no measurement {measurement!r}", remedy, file=self.file)
        return self.measurements.index(measurement)


def read_again(kind: type[Reading], document: dict[str, Any], file: str) -> Reading:
    """Unpickle a reading whose caches are keyed by object identity, which a copy does not keep."""
    with warnings.catch_warnings(action="ignore", category=HistforgeWarning):
        return kind(document, file)
