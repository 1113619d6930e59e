"""Expected yields before and after the fit, with their uncertainties."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError, suggest
from histforge.inference.best_fit import BestFit, Bounds
from histforge.inference.grids import Array
from histforge.inference.hypothesis import Expectation, check_choice
from histforge.model import Model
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
        return f"<YieldTable {self.title.lower()} in {len(self.channels)} channels: {events}>"


def yields(
    model: Model,
    stage: Expectation = "postfit",
    *,
    bounds: Bounds | None = None,
    global_search: bool = True,
) -> YieldTable:
    """Return the yields by channel, sample and bin, with linearly propagated uncertainties.

    Args:
        stage: "postfit" uses the best fit and its covariance. "prefit" uses the starting values
            and the constraints' widths. The other arguments are those of `interval`.
    """
    check_choice(stage, Expectation, "a stage of the fit")
    with model.running():
        if stage == "prefit":
            return _yields(model, stage, model.init[0], _prior_covariance(model))
        best = BestFit(model, bounds, global_search)
        remarks = {"second_minimum": best.fitter.second_minimum(), "notes": best.covariance_notes()}
        return _yields(model, stage, best.point, best.covariance, **remarks)


def _prior_covariance(model: Model) -> Tensor:
    priors = model.priors()
    widths = model.tensor([priors.get(name, (0, 0))[1] for name in model.names])
    return torch.diag(widths.masked_fill(model.fixed[0], 0.0).square())


def _yields(
    model: Model, stage: Expectation, point: Tensor, covariance: Tensor, **remarks: Any
) -> YieldTable:
    sigma = covariance.diagonal().sqrt()
    step = (_STEP * sigma.minimum(1 + point.abs())).nan_to_num(0)
    slopes = _slopes(model, point, step)
    nominal, matrix = _rates(model, point.unsqueeze(0)), covariance.cpu().numpy()

    def propagated(bins: Array, slope: Array) -> Yield:
        used = slope.any(1) | np.isnan(matrix.diagonal())
        slope = np.column_stack([slope[used], slope[used].sum(1)])
        errors = np.sqrt((slope * (matrix[np.ix_(used, used)] @ slope)).sum(0).clip(0))
        return Yield(bins, errors[:-1], float(bins.sum()), float(errors[-1]))

    channels = {}
    for name, bins in model.bin_labels().items():
        own = {sample: (rate[0], slopes[name][sample]) for sample, rate in nominal[name].items()}
        total = propagated(*(np.sum(parts, 0) for parts in zip(*own.values(), strict=True)))
        samples = {sample: propagated(*pair) for sample, pair in own.items() if sample is not None}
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
    for samples in _rates(model, model.init[:1]).values():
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


def _slopes(model: Model, point: Tensor, step: Tensor) -> dict[str, dict[Any, Array]]:
    """Return ∂(yield)/∂θ, shape (parameter, bin). On a kink it is the mean of the two sides."""
    # One row that moves nothing keeps the batch from being empty.
    step = torch.cat([step, step.new_zeros(1)])
    moves = torch.diag(step)[:, :-1].split(max(model.chunk, 64))
    pairs = [(_rates(model, point + part), _rates(model, point - part)) for part in moves]
    span = (2 * step).where(step > 0, math.inf).unsqueeze(1).cpu().numpy()

    def slope(name: str, sample: Any) -> Array:
        change = np.concatenate([up[name][sample] - down[name][sample] for up, down in pairs])
        return (change / span)[:-1]

    return {
        name: {sample: slope(name, sample) for sample in samples}
        for name, samples in pairs[0][0].items()
    }
