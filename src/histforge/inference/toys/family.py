"""Background toys that are shared by the models of many signals."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError
from histforge.inference.fitter import Fitter
from histforge.inference.toys.ensemble import ToyFunction
from histforge.model import BinnedModel, Model


class _View(NamedTuple):
    """A model's data as `offset + scale × shared[places]`, and which of them it draws itself."""

    model: Model
    point: Tensor
    places: Tensor
    scale: Tensor
    offset: Tensor
    own: Tensor


class Family:
    """One set of data for models that differ in their signal.

    Bins and auxiliary measurements are matched by name. Each is drawn by the first model that has
    it. A signal can change the width of a shared Gaussian constraint, as it does for a channel's
    MC statistics; that measurement then moves by the same number of σ in every model.
    """

    def __init__(
        self, models: Mapping[str, Model], points: Sequence[Tensor], tests: Sequence[ToyFunction]
    ) -> None:
        self.tests, self.views = tests, []
        # By label: its place, and the centre, width and count in the model that draws it.
        known: dict[Hashable, tuple[int, float, float, float]] = {}
        for (name, model), point in zip(models.items(), points, strict=True):
            centres = model.expected_data(point.unsqueeze(0))[0].tolist()
            bins = sum(part.stop - part.start for part in model.bin_labels().values())
            rows, own = [], []
            entries = zip(_labels(model), centres, model.observed[0].tolist(), strict=True)
            for column, ((label, width), centre, seen) in enumerate(entries):
                if label not in known:
                    known[label] = len(known), centre, width, seen
                    own.append(column)
                place, first_centre, first_width, first_seen = known[label]
                if column < bins and seen != first_seen:
                    cause = f"the observed data of {name!r} differ from those of the other signals"
                    raise InputError.of(cause, "Give signals that were tested on the same data")
                scale = 1.0 if width == first_width else width / first_width
                rows.append((place, scale, first_centre * (1 - scale)))
            index, scales, offsets = model.tensor(rows).T
            drawn = model.tensor(own).long()
            self.views.append(_View(model, point, index.long(), scales, offsets, drawn))

    def sample(self, theta: Tensor, generator: np.random.Generator) -> Tensor:
        """Return the shared data of as many toys as `theta` has rows."""
        parts = [
            view.model.sample(view.point.expand(len(theta), -1), generator)[:, view.own]
            for view in self.views
            if len(view.own)
        ]
        return torch.cat(parts, 1)

    def __call__(self, fitter: Fitter, data: Tensor) -> Tensor:
        """Return what each model's test gives, shape (toy, model, column)."""
        found = []
        for view, test in zip(self.views, self.tests, strict=True):
            own = torch.addcmul(view.offset, view.scale, data[:, view.places])
            found.append(test(Fitter(view.model, fitter.global_search), own)[:, :2])
        return torch.stack(found, 1)


def _labels(model: Model) -> list[tuple[Hashable, float]]:
    """Return what identifies each datum across models, and its width if that may differ."""
    size = model.observed.shape[1]
    labels: list[tuple[Hashable, float]] = [(("datum", size, i), 1.0) for i in range(size)]
    for channel, part in model.bin_labels().items():
        count = part.stop - part.start
        labels[part] = [(("bin", channel, count, i), 1.0) for i in range(count)]
    if isinstance(model, BinnedModel):
        terms, priors = model.constraints, model.priors()
        poisson = zip(terms.poisson.index.tolist(), terms.scale[0].tolist(), strict=True)
        gaussian = [model.names[column] for column in terms.gaussian.index.tolist()]
        labels[model.bins :] = [
            *((("poisson", model.names[column], scale), 1.0) for column, scale in poisson),
            *((("gaussian", name), priors[name][1]) for name in gaussian),
        ]
    return labels
