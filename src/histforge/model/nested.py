"""The inner blocks behind renormalised samples and sums in quadrature."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from histforge.model.rates import Block, all_but_one
from histforge.model.sums import PowerOfSum
from histforge.spec import Sample

# Builds a block from samples by member and channel, and the channels' edges.
Build = Callable[[list[list[list[Sample]]], tuple[int, ...]], Block]


class Placed(NamedTuple):
    """A sample at its cells in a block."""

    member: int
    cells: slice
    sample: Sample


def renormalisation(placed: Sequence[Placed], shape: tuple[int, int], build: Build) -> PowerOfSum:
    """Return the factors that keep the sum of each sample's morphed yields at the nominal sum.

    In the inner block each sample is one bin, and each of its bins is a sample.
    """
    members: list[list[list[Sample]]] = [[] for _ in range(shape[0])]
    source = np.full(shape, -1)
    for member, cells, sample in placed:
        source[member, cells] = len(members[member])
        members[member].append([_share(sample, index) for index in range(len(sample.nominal))])
    inner = build(members, tuple(range(1 + max(map(len, members)))))
    return PowerOfSum.of(inner, -1.0, torch.as_tensor(source, device=inner.constant.device))


def quadrature(placed: Sequence[Placed], shape: tuple[int, int], build: Build) -> PowerOfSum:
    """Return the factors that are sums in quadrature. Each sample has an inner channel."""
    inner_channels: dict[tuple[int, int], int] = {}
    for _, cells, _ in placed:
        inner_channels.setdefault((cells.start, cells.stop), len(inner_channels))
    edges = (0, *np.cumsum([stop - start for start, stop in inner_channels]).tolist())
    members: list[list[list[Sample]]] = [[[] for _ in inner_channels] for _ in range(shape[0])]
    source = np.full(shape, -1)
    for member, cells, sample in placed:
        channel = inner_channels[cells.start, cells.stop]
        members[member][channel] = list(sample.quadrature)
        source[member, cells] = range(edges[channel], edges[channel + 1])
    plain = build(members, edges)
    layers = len(plain.pieces) if plain.others is None else plain.others.shape[1]
    squared = replace(
        plain,
        constant=plain.constant.square(),
        pieces=plain.pieces * 2,
        others=all_but_one(2 * layers, plain.constant.device),
    )
    return PowerOfSum.of(squared, 0.5, torch.as_tensor(source, device=plain.constant.device))


def _share(sample: Sample, index: int) -> Sample:
    """Return one bin of a sample's morphing, as a share of the sample's nominal sum."""
    total = sum(sample.nominal)
    return Sample(
        name=sample.name,
        nominal=(sample.nominal[index] / total,),
        morphs=tuple(
            morph._replace(low=(morph.low[index] / total,), high=(morph.high[index] / total,))
            for morph in sample.morphs
        ),
        floor=None if sample.floor is None else sample.floor / total,
    )
