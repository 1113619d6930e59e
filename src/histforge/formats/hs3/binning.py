"""The bins of a channel, and the counts that a data set puts in them."""

from __future__ import annotations

import bisect
import math
from itertools import pairwise, product
from typing import Any, NamedTuple

from histforge.formats.hs3.document import Entry
from histforge.formats.numbers import is_usable
from histforge.formula import PerBin


class Axis(NamedTuple):
    """An observable with all its bin edges."""

    name: str
    edges: tuple[float, ...]


def count_bins(axes: list[dict[str, Any]], owner: Entry) -> int:
    """Return the number of bins without making them, since `nbins` can be any number."""
    return math.prod(
        len(_stated_edges(axis, owner)) - 1 if "edges" in axis else int(axis.get("nbins", 0))
        for axis in axes
    )


def read_axes(axes: list[dict[str, Any]], owner: Entry, bins: int) -> tuple[Axis, ...]:
    """Return axes that must have a given number of bins in all."""
    for axis in axes:
        if "edges" not in axis and not {"min", "max", "nbins"} <= axis.keys():
            cause = f"the axis {axis['name']!r} has no binning"
            raise owner.refusal(cause, "Give 'edges', or 'min', 'max' and 'nbins'")
    if (found := count_bins(axes, owner)) != bins:
        cause = f"the axes of {owner.value['name']!r} have {found} bins, for {bins} contents"
        raise owner.refusal(cause, "Give one number per bin")
    return tuple(Axis(axis["name"], _edges(axis, owner)) for axis in axes)


def centres(axes: tuple[Axis, ...]) -> dict[str, PerBin]:
    """Return each observable's value in every bin. The last axis runs fastest."""
    middles = [[(low + high) / 2 for low, high in pairwise(axis.edges)] for axis in axes]
    columns = zip(*product(*middles), strict=True)
    return {axis.name: PerBin(column) for axis, column in zip(axes, columns, strict=True)}


def bin_order(names: list[str], axes: tuple[Axis, ...]) -> list[int] | None:
    """Return the position of each bin's name, where names like `gamma_bin_1_0` are out of order.

    ROOT lists such parameters and their widths with the first axis fastest, unlike the contents.
    """
    if len(axes) == 1:
        return None
    positions = {name.rpartition("_bin_")[2]: index for index, name in enumerate(names)}
    bins = product(*(map(str, range(len(axis.edges) - 1)) for axis in axes))
    order = [positions.get("_".join(indices), -1) for indices in bins]
    return None if -1 in order or order == sorted(order) else order


def read_contents(histogram: dict[str, Any], owner: Entry, axes: tuple[Axis, ...]) -> list[float]:
    """Return the contents of a histogram that must have a channel's bins."""
    contents, name = histogram["contents"], owner.value["name"]
    bins = math.prod(len(axis.edges) - 1 for axis in axes)
    remedy = "Give it the binning of the distribution that uses it"
    if len(contents) != bins:
        raise owner.refusal(f"{name!r} has {len(contents)} contents for {bins} bins", remedy)
    if "axes" in histogram and not _agree(read_axes(histogram["axes"], owner, bins), axes):
        raise owner.refusal(f"the axes of {name!r} are not those of its distribution", remedy)
    if not is_usable(contents):
        cause = f"{name!r} holds a value that is not a finite number below 1e100"
        raise owner.refusal(cause, "Correct the step that produced it")
    return list(contents)


def read_counts(data: Entry, axes: tuple[Axis, ...]) -> tuple[float, ...]:
    """Return the observed count of each bin."""
    name, kind = data.value["name"], data.value["type"]
    if kind == "binned":
        counts = read_contents(data.value, data, axes)
    elif kind == "unbinned":
        counts = _filled(data, axes)
    else:
        cause = f"the data set {name!r} of a channel has the type {kind!r}"
        raise data.refusal(cause, "Give binned or unbinned data")
    if min(counts) < 0:
        raise data.refusal(f"{name!r} has the negative count {min(counts)}", "Give 0 or more")
    return tuple(counts)


def _filled(data: Entry, axes: tuple[Axis, ...]) -> list[float]:
    name, entries = data.value["name"], data.value["entries"]
    columns = [axis["name"] for axis in data.value["axes"]]
    weights = data.value.get("weights", [1.0] * len(entries))
    if missing := [axis.name for axis in axes if axis.name not in columns]:
        raise data.refusal(f"{name!r} has no axis {missing[0]!r}", "Add the observable")
    if len(weights) != len(entries) or any(len(entry) != len(columns) for entry in entries):
        cause = f"the entries of {name!r} do not match its axes or its weights"
        raise data.refusal(cause, "Give each entry one value per axis, and one weight")
    if not is_usable(weights):
        raise data.refusal(f"{name!r} has a weight that is not finite", "Correct it")
    counts = [0.0] * math.prod(len(axis.edges) - 1 for axis in axes)
    for entry, weight in zip(entries, weights, strict=True):
        position = 0
        for observable, edges in axes:
            value = entry[columns.index(observable)]
            if not edges[0] <= value <= edges[-1]:
                cause = f"{name!r} has an entry outside the range of {observable!r}"
                raise data.refusal(cause, "Remove it, or widen the axis")
            bins = len(edges) - 1
            position = position * bins + bisect.bisect(edges, value, hi=bins) - 1
        counts[position] += weight
    return counts


def _stated_edges(axis: dict[str, Any], owner: Entry) -> list[float]:
    """Return all edges. From version 0.3 on, the outer two are `min` and `max` alone."""
    edges = list(axis["edges"])
    if "min" in axis and (not edges or axis["min"] < edges[0]):
        edges.insert(0, axis["min"])
    if "max" in axis and edges and axis["max"] > edges[-1]:
        edges.append(axis["max"])
    if len(edges) < 2:
        raise owner.refusal(f"the axis {axis['name']!r} has no bin", "Give at least two edges")
    return edges


def _edges(axis: dict[str, Any], owner: Entry) -> tuple[float, ...]:
    edges = _stated_edges(axis, owner) if "edges" in axis else [axis["min"], axis["max"]]
    if not is_usable(edges) or any(low >= high for low, high in pairwise(edges)):
        cause = f"the edges of the axis {axis['name']!r} are not finite and rising"
        raise owner.refusal(cause, "Correct them")
    if "edges" in axis:
        return tuple(edges)
    (low, high), bins = edges, int(axis["nbins"])
    return (*(low + (high - low) * index / bins for index in range(bins)), high)


def _agree(first: tuple[Axis, ...], second: tuple[Axis, ...]) -> bool:
    if first == second:
        return True
    shapes = [[len(axis.edges) for axis in axes] for axes in (first, second)]
    names = [[axis.name for axis in axes] for axes in (first, second)]
    if shapes[0] != shapes[1] or (names[0] != names[1] and sorted(names[0]) == sorted(names[1])):
        return False
    return all(
        abs(one - other) <= 1e-5 * (ours.edges[-1] - ours.edges[0])
        for ours, theirs in zip(first, second, strict=True)
        for one, other in zip(ours.edges, theirs.edges, strict=True)
    )
