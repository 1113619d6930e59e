"""The work of one task: a list of points to their rows, in as few batches of fits as possible."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from histforge.errors import HistforgeError
from histforge.formats.text import collector_paused
from histforge.inference.asymptotics import UpperStatistic, cls_results
from histforge.inference.fitter import Fitter
from histforge.inference.hypothesis import (
    Expectation,
    Hypothesis,
    blinded,
    check_choice,
    check_strength,
)
from histforge.inference.limits import checked_quantiles, limit_results
from histforge.model import Model, compile_specs
from histforge.model.base import resolve_device
from histforge.model.layout import shape_of
from histforge.scanning.background import Background, has_template, template_for
from histforge.scanning.rows import Row, noted
from histforge.scanning.signals import Point
from histforge.scanning.template import Kind
from histforge.scanning.yields import Checked, require_testable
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

    def __post_init__(self) -> None:
        check_strength(self.mu)
        checked_quantiles(self.cl, self.quantiles)
        check_choice(self.statistic, UpperStatistic, "a statistic for upper limits")
        check_choice(self.expected, Expectation, "a kind of expectation")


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
    for group in groups.values():
        rows.update(zip(group, _fit(background, list(group.values()), settings), strict=True))
    return [
        replace(rows[i], name=point.name, values=point.values) for i, point in enumerate(points)
    ]


def _sorted_out(background: Background, point: Point) -> tuple[object, Checked | Spec]:
    """Return what points must share to be fitted together, and what to compile of this one."""
    if has_template(point, background):
        checked = background.host.check(point)
        return Kind.of(checked), checked
    spec = background.spec(point)
    require_testable(spec)
    return shape_of(spec), spec


def _fit(background: Background, signals: list[Any], settings: Settings) -> list[Row]:
    try:
        if isinstance(signals[0], Checked):
            model: Model = template_for(background, signals).model(signals)
        else:
            model = compile_specs(signals, device=background.device)
        rows = _test(model, settings)
        if settings.expected == "prefit":
            blind = blinded(model)
            rows = list(map(_with_band, rows, _test(blind, settings)))
    except (HistforgeError, RuntimeError, MemoryError) as error:
        # Whether one point is at fault or the batch is too large, halves find out.
        if len(signals) == 1:
            return [_failure(error)]
    else:
        return rows
    half = len(signals) // 2
    return _fit(background, signals[:half], settings) + _fit(background, signals[half:], settings)


def _test(model: Model, settings: Settings) -> list[Row]:
    with model.running():
        fitter = Fitter(model, settings.global_search)
        hypothesis = Hypothesis(fitter, settings.mu, settings.statistic, with_asimov=True)
        # First, since the search for a limit may come across a better free fit.
        limits: Sequence[Any] = [None] * model.members
        if settings.limits:
            limits = limit_results(hypothesis, settings.cl, settings.quantiles)
        results = cls_results(hypothesis)
        significances = hypothesis.q0.sqrt().tolist()
    return [
        _failure(f"{failure}.") if failure else noted(Row(name="", cls=cls, limit=limit, z=z))
        for failure, cls, limit, z in zip(
            fitter.failures, results, limits, significances, strict=True
        )
    ]


def _with_band(row: Row, blind: Row) -> Row:
    if row.cls is None or blind.cls is None:
        return blind if row.ok else row
    cls = replace(row.cls, log_expected=blind.cls.log_expected)
    limit = row.limit and blind.limit and replace(row.limit, expected=blind.limit.expected)
    return noted(replace(row, cls=cls, limit=limit), *blind.cls.notes)


def _failure(reason: object) -> Row:
    return Row(name="", status=" ".join(str(reason).splitlines()[:5]) or repr(reason))
