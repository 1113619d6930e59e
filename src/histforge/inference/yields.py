"""Expected yields before and after the fit, with their uncertainties."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError, quantity, suggest
from histforge.inference.arguments import Expectation, check_choice, check_model
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.covariance import Covariance
from histforge.inference.grids import Array
from histforge.model import BinnedModel, Model
from histforge.result import Result, Table, plain, second_minimum_note

# The step of a central difference, in σ: small against curvature, large against rounding.
_STEP = 1e-4


class Yield(NamedTuple):
    """Expected events in each bin of a channel and in all of them, with uncertainties."""

    bins: Array
    errors: Array
    sum: float
    sum_error: float


class ChannelYields(NamedTuple):
    """One channel. A model that has no samples gives only the total."""

    data: Array
    total: Yield
    samples: dict[str, Yield]


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class YieldTable(Result):
    """Data and prediction by channel, as `result[channel]`.

    Attributes:
        samples: All samples, the largest before the fit first, so both stages share an order.
        signals: The samples that the POI changes.
        by_bin: Whether `table` lists every bin unless told otherwise.
    """

    stage: Expectation
    channels: dict[str, ChannelYields]
    samples: tuple[str, ...] = ()
    signals: tuple[str, ...] = ()
    by_bin: bool = False
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def __getitem__(self, channel: str) -> ChannelYields:
        if channel not in self.channels:
            raise InputError.of(f"no channel {channel!r}", suggest(channel, self.channels))
        return self.channels[channel]

    @property
    def title(self) -> str:
        """The stage, for people."""
        return "Pre-fit" if self.stage == "prefit" else "Post-fit"

    def to_dict(self) -> dict[str, Any]:
        channels = {
            name: {
                "data": channel.data,
                "total": channel.total._asdict(),
                "samples": {sample: each._asdict() for sample, each in channel.samples.items()},
            }
            for name, channel in self.channels.items()
        }
        fields = {key: value for key, value in vars(self).items() if key != "by_bin"}
        return plain(fields | {"channels": channels})

    def table(self, by_bin: bool | None = None) -> Table:
        """Return the sum over each channel, or every bin."""
        by_bin = self.by_bin if by_bin is None else by_bin
        rows: list[tuple[object, ...]] = []
        for name, (data, total, samples) in self.channels.items():
            for index in range(len(data)) if by_bin else [None]:
                place = (name,) if index is None else (name, index)
                for sample, x in (*samples.items(), ("Total", total)):
                    numbers = x[2:] if index is None else (x.bins[index], x.errors[index])
                    rows.append((*place, sample, *numbers))
                rows.append((*place, "Data", data.sum() if index is None else data[index], None))
        header = ("channel", *["bin"] * by_bin, "sample", "events", "uncertainty")
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(f"{self.title} yields by {header[by_bin]}", header, rows, notes)

    def __repr__(self) -> str:
        expected = sum(channel.total.sum for channel in self.channels.values())
        observed = sum(channel.data.sum() for channel in self.channels.values())
        events = f"{expected:.6g} events expected, {observed:.6g} observed"
        channels = quantity(len(self.channels), "channel")
        return f"<YieldTable {self.title.lower()} in {channels}: {events}>"


def yields(
    model: Model,
    stage: Expectation = "postfit",
    *,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> YieldTable:
    """Return the yields by channel, sample and bin, with linearly propagated uncertainties.

    Args:
        stage: "postfit" uses the best fit and its covariance. "prefit" uses the centres and
            widths of the constraints. The other arguments are those of `interval`.
    """
    check_model(model)
    check_choice(stage, Expectation, "a stage of the fit")
    with model.running():
        if stage == "prefit":
            return _yields(model, stage, model.prefit_point()[0], _prior_covariance(model))
        best = BestFit(model, bounds, global_search)
        remarks = {"second_minimum": best.fitter.second_minimum(), "notes": best.covariance_notes()}
        return _yields(model, stage, best.point, best.covariance, **remarks)


def _prior_covariance(model: Model) -> Covariance:
    priors = model.priors()
    widths = model.tensor([priors.get(name, (0, 0))[1] for name in model.names])
    matrix = torch.diag(widths.masked_fill(model.fixed[0], 0.0).square())
    return Covariance(matrix, matrix[:0], widths)


def _yields(
    model: Model, stage: Expectation, point: Tensor, covariance: Covariance, **remarks: Any
) -> YieldTable:
    step = _STEP * covariance.sigma.fmin(1 + point.abs())
    probe_of, sole_bin = _probes(model)
    differences, nominal = _differences(model, point, step, probe_of), _rates(model, point[None])
    span = (2 * step).where(step > 0, math.inf).cpu().numpy()

    channels = {}
    for name, bins in model.bin_labels().items():
        acts = (sole_bin[:, None] < 0) | (sole_bin[:, None] == np.arange(bins.start, bins.stop))
        used = acts.any(1)
        propagated, per_unit = partial(_propagated, covariance, used), acts[used] / span[used, None]
        own = {
            sample: (rate[0], differences[name][sample][probe_of[used]] * per_unit)
            for sample, rate in nominal[name].items()
        }
        total = propagated(*(np.sum(x, 0) for x in zip(*own.values(), strict=True)))
        samples = {key: propagated(*pair) for key, pair in own.items() if key is not None}
        channels[name] = ChannelYields(model.observed[0, bins].cpu().numpy().copy(), total, samples)
    specified = model.spec.samples() if hasattr(model, "spec") else ()
    processes = [sample for sample in specified if not sample.quadrature]
    signals = dict.fromkeys(sample.name for sample in processes if model.poi in sample.parameters)
    order = _by_importance(model)
    return YieldTable(
        stage=stage, channels=channels, samples=order, signals=tuple(signals), **remarks
    )


def _by_importance(model: Model) -> tuple[str, ...]:
    """Return the samples by the largest share that each has of a channel before the fit."""
    share: dict[str, float] = {}
    for samples in _rates(model, model.prefit_point()).values():
        sizes = {name: np.abs(rate).sum() for name, rate in samples.items() if name is not None}
        total = sum(sizes.values()) or 1
        share |= {name: max(share.get(name, 0), size / total) for name, size in sizes.items()}
    return tuple(sorted(share, key=lambda name: -share[name]))


def _rates(model: Model, theta: Tensor) -> dict[str, dict[Any, Array]]:
    """Return the yields by channel and sample, which is None for a model that has no samples."""
    if hasattr(model, "expected_yields"):
        return model.expected_yields(theta)
    totals = model.expected_data(theta).cpu().numpy()
    return {name: {None: totals[:, bins]} for name, bins in model.bin_labels().items()}


def _propagated(covariance: Covariance, columns: Any, bins: Array, slope: Array) -> Yield:
    used, device = slope.any(1), covariance.matrix.device
    slope = np.column_stack([slope[used], slope[used].sum(1)])
    index = torch.as_tensor(np.flatnonzero(columns)[used], device=device)
    errors = covariance.propagated(index, torch.as_tensor(slope, device=device)).cpu().numpy()
    return Yield(bins, errors[:-1], float(bins.sum()), float(errors[-1]))


def _probes(model: Model) -> tuple[Any, Any]:
    """Return the move that each parameter shares with others, and its only bin or else −1."""
    sole_bin = np.full(len(model.names), -1)
    if not isinstance(model, BinnedModel):
        return np.arange(len(model.names)), sole_bin
    sole_bin[model.shared :] = model.local_bin.cpu().numpy()
    return model.probe_of.cpu().numpy(), sole_bin


def _differences(
    model: Model, point: Tensor, step: Tensor, probe_of: Any
) -> dict[str, dict[Any, Array]]:
    """Return central differences of the yields, shape (move, bin). A kink gives its sides' mean."""
    # One more move, of nothing, keeps the batch from being empty.
    numbers = np.arange(probe_of.max(initial=-1) + 2)
    moves = (model.tensor(numbers[:, None] == probe_of) * step).split(max(model.chunk, 4))
    pairs = [(_rates(model, point + part), _rates(model, point - part)) for part in moves]
    return {
        channel: {
            sample: np.concatenate(
                [up[channel][sample] - down[channel][sample] for up, down in pairs]
            )
            for sample in samples
        }
        for channel, samples in pairs[0][0].items()
    }
