"""A full workspace as a simplified likelihood, with the limits of both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError, suggest
from histforge.formats.names import as_names
from histforge.formats.text import Source
from histforge.inference.calculators import upper_limit
from histforge.inference.fit import fit
from histforge.inference.grids import Array
from histforge.inference.results import UpperLimit
from histforge.model import ChannelModel, compile_specs
from histforge.result import SIGMA_LABELS, Result, Table, plain
from histforge.simplified_spec import MAX_BINS, check_kind, inputs_for
from histforge.spec import Channel, Sample, Spec
from histforge.workspace import Workspace, load

MAX_DRAWS = 2**20
# A channel is a control region if its signal share is below this fraction of the largest.
_CONTAMINATION = 0.2
_NOTABLE_DIFFERENCE = 0.1


@dataclass(frozen=True, kw_only=True, repr=False)
class Simplification(Result):
    """A simplified likelihood, and its limits beside those of the model it was made from.

    Attributes:
        workspace: The simplified likelihood, to compile, scan or save.
        channels: The channels whose bins it holds, in order, with the number of bins of each.
        control_channels: The others, whose data went into the background's moments.
    """

    workspace: Workspace
    channels: dict[str, int]
    control_channels: tuple[str, ...]
    full: UpperLimit
    simplified: UpperLimit
    notes: tuple[str, ...] = ()

    @property
    def ratios(self) -> tuple[float, ...]:
        """The simplified limits over the full ones: the observed, then the expected."""
        return tuple(row[3] for row in self._rows())

    def to_dict(self) -> dict[str, Any]:
        return plain(
            {
                "model": self.workspace.to_dict(),
                "channels": list(self.channels.items()),
                "control_channels": self.control_channels,
                "full": self.full.to_dict(),
                "simplified": self.simplified.to_dict(),
                "ratio_obs": self.ratios[0],
                "ratio_exp": self.ratios[1:],
                "notes": self.notes,
            }
        )

    def table(self) -> Table:
        title = f"Limits on {self.full.poi} at {100 * self.full.cl:g}% CL"
        kept = f"Bins of {', '.join(self.channels)}."
        controls = f"Control regions: {', '.join(self.control_channels) or 'none'}."
        header = ("", "full", "simplified", "ratio")
        return Table(title, header, self._rows(), (kept, controls, *self.notes))

    def __repr__(self) -> str:
        limits = f"limit {self.simplified.observed:.4g} against {self.full.observed:.4g} in full"
        return f"<Simplification: {sum(self.channels.values())} bins, {limits}>"

    def _rows(self) -> list[tuple[str, float, float, float]]:
        labels = ["observed", *(f"expected {label}" for label in SIGMA_LABELS)]
        both = [(each.observed, *each.expected) for each in (self.full, self.simplified)]
        return [
            (name, full, own, own / full) for name, full, own in zip(labels, *both, strict=True)
        ]


def simplify(
    workspace: Source | Workspace,
    kind: str = "correlated_background",
    *,
    control_channels: Sequence[str] | None = None,
    measurement: str | None = None,
    poi: str | None = None,
    draws: int = 2**12,
    seed: int = 0,
    cl: float = 0.95,
    device: str | torch.device = "cpu",
) -> Simplification:
    """Return a workspace with a signal as a simplified likelihood (arXiv:1809.05548).

    The background is fitted to the control regions alone, so that no count is used twice. Its
    moments in the other bins come from parameters drawn from that fit's covariance. They leave
    out the counts' own variance, which the Poisson terms bring.

    Args:
        control_channels: By default none if every nuisance parameter has a constraint, and
            otherwise those whose share of signal is under a fifth of the largest.
        draws: How many parameter vectors to draw.
    """
    check_kind(kind)
    if not 100 <= draws <= MAX_DRAWS or seed < 0:
        remedy = f"Give 100 to {MAX_DRAWS} draws, and a seed of 0 or more"
        raise InputError.of(f"{draws} draws with the seed {seed} cannot be made", remedy)
    spec = load(workspace).spec(measurement, poi)
    if type(spec) is not Spec:
        raise InputError.of("this is a simplified likelihood already", file=spec.source)
    model = compile_specs([spec], device=device)
    controls = _choose_controls(model, control_channels)
    kept = {name: bins for name, bins in model.channels.items() if name not in controls}
    bins = [index for part in kept.values() for index in range(part.start, part.stop)]
    if not 0 < len(bins) <= MAX_BINS:
        cause = f"{len(bins)} bins are left outside the control regions"
        raise InputError.of(cause, f"Leave 1 to {MAX_BINS}", file=spec.source)

    points = _draw(model, controls, bins, draws, seed)
    background, signal = _yields(model, points, bins)
    counts = model.observed[0, bins].tolist()
    moments = _moments(background, gaussian=kind.endswith("normal"))
    document = inputs_for(kind, moments | _signal(signal) | {"observations": counts})
    sizes = {name: part.stop - part.start for name, part in kept.items()}
    listed = ", ".join(f"{name} ({size})" for name, size in sizes.items())
    result = load(document | {"poi": model.poi, "description": f"The bins of {listed}."})
    full = upper_limit(model, cl)
    own = upper_limit(result.compile(device=device), cl)
    return Simplification(
        workspace=result,
        channels=sizes,
        control_channels=controls,
        full=full,
        simplified=own,
        notes=_difference_note(full, own),
    )


def _choose_controls(model: ChannelModel, given: Sequence[str] | None) -> tuple[str, ...]:
    column = model.poi_index
    if given is not None:
        given = as_names(given)
        for name in set(given).difference(model.channels):
            raise InputError.of(f"no channel {name!r}", suggest(name, model.channels))
        return tuple(name for name in model.channels if name in given)
    free = {name for name, fixed in zip(model.names, model.fixed[0], strict=True) if not fixed}
    if not free.difference(model.spec.constraints, [model.poi]):
        return ()
    points = model.prefit_point().repeat(2, 1)
    points[:, column] = model.tensor([0.0, 1.0])
    background, total = model.rates(points)
    shares = {
        name: float((total - background)[bins].abs().sum() / (background[bins].sum() + 1e-9))
        for name, bins in model.channels.items()
    }
    largest = max(shares.values())
    return tuple(name for name, share in shares.items() if share < _CONTAMINATION * largest)


def _draw(
    model: ChannelModel, controls: tuple[str, ...], bins: list[int], draws: int, seed: int
) -> Tensor:
    """Return parameters of the full model, drawn around a background fit to the control regions."""
    from scipy.stats import qmc  # Slow to import.

    # A constant bin, so that there is a model even with only the constraints to fit.
    blank = Channel(name="", samples=(Sample(name="", nominal=(1.0,)),), observed=(1.0,))
    channels = tuple(channel for channel in model.spec.channels if channel.name in controls)
    control = compile_specs(
        [replace(model.spec, channels=channels or (blank,))], device=model.device
    )
    best = fit(control, fixed={model.poi or "": 0.0})
    order = [best.names.index(name) for name in model.names]
    centre = model.tensor([best.values[name] for name in model.names])
    covariance = best.covariance[np.ix_(order, order)]
    unknown = np.flatnonzero(~np.isfinite(covariance.diagonal()) | (covariance.diagonal() < 0))
    nudged = centre + model.tensor(np.vstack([np.zeros(len(order)), np.eye(len(order))[unknown]]))
    rates = model.rates(nudged)[:, bins]
    acts = ((rates[1:] - rates[0]).abs().sum(1) > 1e-20).tolist()
    if names := [model.names[index] for index in compress(unknown, acts)]:
        raise InputError.of(
            f"the control regions ({', '.join(controls) or 'none'}) do not determine "
            f"{', '.join(names[:8])}, so the background has no moments",
            "Name the channels that do with control_channels= or --control-channel",
            file=model.spec.source,
        )
    covariance[unknown], covariance[:, unknown] = 0, 0
    values, vectors = np.linalg.eigh(covariance)
    root = (vectors * np.sqrt(values.clip(0)))[:, ::-1]
    # Quasi-random points in mirrored pairs leave little noise in the odd moments.
    normal = qmc.MultivariateNormalQMC(np.zeros(len(centre)), seed=seed)
    noise = normal.random(2 ** math.ceil(math.log2(draws / 2)))[: draws // 2] @ root.T
    points = centre + model.tensor(np.concatenate([noise, -noise]))
    return centre.where(model.fixed, points.clamp(*model.fit_bounds()))


def _yields(model: ChannelModel, points: Tensor, bins: list[int]) -> tuple[Array, Array]:
    """Return the background and the signal of each draw, shape (draw, bin)."""

    def rates(points: Tensor, mu: float) -> Array:
        points = points.clone()
        points[:, model.poi_index] = mu
        parts = [model.rates(part)[:, bins] for part in points.split(4 * model.chunk)]
        return torch.cat(parts).cpu().numpy()

    with model.running():
        background, total, doubled = rates(points, 0.0), rates(points, 1.0), rates(points[:1], 2.0)
    signal = total - background
    if not np.allclose(doubled, total[:1] + signal[:1], rtol=1e-6):
        cause = f"the yields are not linear in {model.poi!r}"
        raise InputError.of(cause, "Choose a POI that scales the signal", file=model.spec.source)
    # What is below 1e-30 is left over from the tiny numbers that stand in for zero factors.
    return background * (background > 1e-30), signal * (np.abs(signal) > 1e-30)


def _moments(background: Array, gaussian: bool) -> dict[str, Any]:
    # Measuring from the first draw keeps the variance of a constant bin at exactly 0.
    offsets = background - background[0]
    mean, offsets = background[0] + offsets.mean(0), offsets - offsets.mean(0)
    covariance = offsets.T @ offsets / len(offsets)
    low, high = np.quantile(offsets, [0.158655, 0.841345], axis=0)
    largest = 0.95 * math.sqrt(8) * covariance.diagonal() ** 1.5
    if gaussian:  # These kinds have no Poisson terms to bring the counts' variance.
        covariance = covariance + np.diag(mean)
    return plain(
        {
            "background": mean,
            "covariance": covariance,
            "third_moments": (offsets**3).mean(0).clip(-largest, largest),
            "envelopes": np.stack([high, low], 1),
        }
    )


def _signal(signal: Array) -> dict[str, Any]:
    """Return the mean signal, with the spread of its sum as one uncertainty."""
    mean, sums = signal.mean(0), signal.sum(1)
    inputs = {"signal": mean.tolist()}
    if sums.std() > 1e-4 * abs(sums.mean()) > 0:
        sizes = (mean * sums.std() / abs(sums.mean())).tolist()
        entry = {"name": "signal_normalization", "type": "normalization", "uncertainties": sizes}
        inputs["signal_uncertainties"] = [entry]
    return inputs


def _difference_note(full: UpperLimit, own: UpperLimit) -> tuple[str, ...]:
    pairs = ((full.observed, own.observed), (full.expected[2], own.expected[2]))
    if all(math.isclose(*pair, rel_tol=_NOTABLE_DIFFERENCE) for pair in pairs):
        return ()
    return (
        f"The limits differ by more than {_NOTABLE_DIFFERENCE:.0%}. Try an asymmetric kind, or "
        "other control regions: signal in them, and its correlation with the background, are lost.",
    )
