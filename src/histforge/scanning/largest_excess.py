"""The look-elsewhere effect over the signal points of a scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from histforge.errors import InputError
from histforge.inference import look_elsewhere as on_models
from histforge.inference.look_elsewhere import LookElsewhere, Method
from histforge.scanning.background import Background, prepare
from histforge.scanning.signals import Point, load_signals


def look_elsewhere(
    workspace: Any, signals: Any = None, *, method: Method = "toys", **options: Any
) -> LookElsewhere:
    """Return the global p-value of the largest excess over a set of signals.

    Args:
        workspace: A workspace, its file or a `Background`. With no `signals`, one compiled model
            for each signal, in a list or a dict by name.
        signals: Anything that `load_signals` takes.
        method: "toys" counts background toys with as large an excess anywhere. "upcrossings"
            reaches any significance with few toys, if the signals follow one continuous
            parameter. They are put in the order of their values, if they have any.
        options: `toys`, by default 1000, or 200 for upcrossings; `level`, the value of q0 at
            which those are counted; `seed`, `global_search`, `workers`, `executor`, `scheduler`.
    """
    if signals is None:
        return on_models.look_elsewhere(workspace, method=method, **options)
    background = workspace if isinstance(workspace, Background) else prepare(workspace)
    points = list(load_signals(signals).bind(background.all_bins, background.drop))
    points = _along_a_line(points) if method == "upcrossings" else points
    models = {point.name: background.compile(point) for point in points}
    return on_models.look_elsewhere(models, method=method, **options)


def _along_a_line(points: Sequence[Point]) -> list[Point]:
    """Return the points in order, or refuse a family that is not one-dimensional."""
    places = [tuple(point.values) for point in points]
    if not any(places):
        return list(points)
    if len({tuple(isinstance(value, str) for value in place) for place in places}) == 1:
        varying = [column for column in zip(*places, strict=True) if len(set(column)) > 1]
        # Along a line in a plane of masses, each value that varies tells the points apart.
        if varying and all(len(set(column)) == len(points) for column in varying):
            return sorted(points, key=lambda point: tuple(point.values))
    raise InputError.of(
        "upcrossings need signals that follow one parameter, and these do not",
        "Select the points of one line, or use the method toys",
    )
