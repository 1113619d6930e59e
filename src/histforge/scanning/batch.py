"""The work of one task: a list of points to their rows, in as few batches of fits as possible."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.linalg import LinAlgError

from histforge.errors import FitError, HistforgeError, explaining_lack_of_memory
from histforge.formats.text import collector_paused
from histforge.inference.arguments import (
    Calctype,
    Expectation,
    UpperStatistic,
    check_choice,
    check_strength,
    checked_quantiles,
)
from histforge.inference.conventional import Method, Outcome
from histforge.inference.formulae import computed_rows
from histforge.model.base import resolve_device
from histforge.model.layout import shape_of
from histforge.scanning.background import Background
from histforge.scanning.no_signal import without_signal
from histforge.scanning.rows import Row, row_of
from histforge.scanning.signals import Point
from histforge.scanning.template import Kind
from histforge.scanning.toy_rows import toy_row
from histforge.scanning.yields import Checked
from histforge.spec import Spec
from histforge.workspace.patch_files import PatchFile


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What is computed for each point. The fields are arguments of `scan`."""

    mu: float
    limits: bool
    cl: float
    quantiles: tuple[float, ...] | None
    statistic: UpperStatistic
    expected: Expectation
    global_search: bool
    calctype: Calctype = "auto"
    toys: int | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        check_strength(self.mu)
        checked_quantiles(self.cl, self.quantiles)
        check_choice(self.statistic, UpperStatistic, "a statistic for upper limits")
        check_choice(self.expected, Expectation, "a kind of expectation")

    @property
    def levels(self) -> tuple[float, tuple[float, ...]] | None:
        """The confidence level and the quantiles of the limits, if any are wanted."""
        return (self.cl, checked_quantiles(self.cl, self.quantiles)) if self.limits else None

    @property
    def method(self) -> Method:
        """How each point is tested."""
        return Method(
            statistic=self.statistic,
            expected=self.expected,
            global_search=self.global_search,
            calctype="auto" if self.toys else self.calctype,
        )


def compute_rows(background: Background, settings: Settings, points: Sequence[Point]) -> list[Row]:
    """Return a row for each point. One that fails has the reason, and leaves the others alone."""
    resolve_device(background.device)
    rows: dict[int, Row] = {}
    groups: dict[object, dict[int, Any]] = {}
    points = list(points)
    with collector_paused():
        for index, point in enumerate(points):
            try:
                point = points[index] = point.parse() if isinstance(point, PatchFile) else point
                kind, signal = _sorted_out(background, point)
            except HistforgeError as error:
                rows[index] = _failure(error)
            else:
                groups.setdefault(kind, {})[index] = signal
    for index in groups.pop(None, ()):
        rows[index] = _row(without_signal(background.poi_name, settings.mu, settings.levels))
    batches = [*groups.values()]
    if settings.toys:  # Toys share nothing between points, so a failure must not repeat the others.
        batches = [{index: signal} for group in batches for index, signal in group.items()]
    for group in batches:
        rows.update(zip(group, _fit(background, list(group.values()), settings), strict=True))
    return [
        replace(rows[i], name=point.name, values=point.values) for i, point in enumerate(points)
    ]


def _sorted_out(background: Background, point: Point) -> tuple[object, Checked | Spec]:
    """Return what points must share to be fitted together, and what to compile of this one.

    The first is None for a point with no signal, which needs no fit.
    """
    signal = background.signal(point)
    if not background.has_signal(signal):
        return None, signal
    return Kind.of(signal) if isinstance(signal, Checked) else shape_of(signal), signal


def _fit(background: Background, signals: list[Any], settings: Settings) -> list[Row]:
    """Return the rows of a batch. Halves find out whether it is too large, or one point is bad."""
    try:
        return _test(background, signals, settings)
    except (HistforgeError, RuntimeError) as error:
        if not isinstance(error, HistforgeError | LinAlgError):
            # A device that has died would fail every half too.
            raise FitError(f"The scan cannot go on: {_failure(error).status}") from error
        if len(signals) == 1:
            return [_failure(error)]
    gc.collect()  # The failed model's objects refer to each other, and would stay in memory.
    half = len(signals) // 2
    return _fit(background, signals[:half], settings) + _fit(background, signals[half:], settings)


@explaining_lack_of_memory()
def _test(background: Background, signals: list[Any], settings: Settings) -> list[Row]:
    if settings.toys:
        quantiles = settings.levels and settings.levels[1]
        options = (settings.cl, quantiles, settings.method, settings.toys, settings.seed or 0)
        return [toy_row(background.model([each]), settings.mu, *options) for each in signals]
    outcomes = computed_rows(
        background.model(signals), settings.mu, settings.method, settings.levels
    )
    return list(map(_row, outcomes))


def _row(outcome: Outcome) -> Row:
    return _failure(f"{outcome}.") if isinstance(outcome, str) else row_of(*outcome)


def _failure(reason: object) -> Row:
    return Row(name="", status=" ".join(str(reason).splitlines()[:5]) or repr(reason))
