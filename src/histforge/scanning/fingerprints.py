"""Hashes of the inputs of a scan, by which stored rows are recognised."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any

from histforge import __version__
from histforge.formats.lowered import SpecReading
from histforge.scanning.background import Background
from histforge.scanning.batch import Settings
from histforge.scanning.signals import Point
from histforge.scanning.yields import Yields
from histforge.workspace.patch_files import PatchFile


def fingerprint_of_backgrounds(backgrounds: Iterable[Background]) -> str:
    """Return a hash of the likelihoods that the signals join, whichever version reads them."""
    return _hash(sorted(map(_likelihood, backgrounds)))


def fingerprint_of_job(background: Background, settings: Settings) -> str:
    """Return a hash of everything but the point that decides a row."""
    return _hash(__version__, _likelihood(background), background.verify, vars(settings))


def fingerprint(job: str, point: Point) -> str:
    """Return a hash of everything that decides a row."""
    content: Any
    if isinstance(point, Yields):
        content = [point.yields, point.uncertainties, point.norm_uncertainty]
    elif isinstance(point, PatchFile):
        content = point.content and hashlib.sha256(point.content).hexdigest()
    else:
        content = [point.operations, dict(point.digests)]
    return _hash(job, point.name, point.values, content)


def _likelihood(background: Background) -> str:
    workspace = background.workspace
    reading = workspace.reading
    content = repr(reading.specs) if isinstance(reading, SpecReading) else workspace.digest()
    choices = [background.measurement, background.poi, sorted(background.drop)]
    patches = [patch.operations for patch in background.patches]
    return _hash(content, choices, patches, background.interpolation, background.floor)


def _hash(*values: Any) -> str:
    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return dict(value) if isinstance(value, Mapping) else repr(value)

    text = json.dumps(values, default=plain, skipkeys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]
