"""Fits for a caller that asks for one at a time, and often for the same one again."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from histforge.inference.fitter import Fitter
from histforge.model import Model

_MOST_KEPT = 512


class ProfileCache:
    """Remembers minima, and starts each new fit from the nearest one on the same data."""

    def __init__(self, model: Model, global_search: bool = True) -> None:
        self.model, self.global_search = model, global_search
        self._column = model.names.index(model.poi or "")
        self._known: dict[tuple[bytes, object], tuple[float, Tensor]] = {}

    def minimum(
        self, data: Tensor, bounds: Mapping[int, tuple[float, float]], start: Tensor | None = None
    ) -> tuple[float, Tensor]:
        """Return −ln L and the parameters of a fit to the first row of data, or raise FitError.

        Args:
            data: Further rows will probably be asked for next, and share the batch.
            bounds: By column, in place of the model's; the POI's are required.
            start: By default the known minimum whose POI is nearest.
        """
        settings = (*bounds.items(), None if start is None else tuple(start.tolist()))
        keys = [(row.tobytes(), settings) for row in data.cpu().numpy()]
        if keys[0] not in self._known:
            strength = max(bounds[self._column][0], 0.0)
            starts = [self._nearest(key[0], strength) if start is None else start for key in keys]
            found = self._fit(data, bounds, torch.stack(starts))
            if len(self._known) >= _MOST_KEPT:
                self._known.clear()
            for key, (nll, point) in zip(keys, found, strict=True):
                if not math.isnan(nll):
                    self._known.setdefault(key, (nll, point))
        return self._known[keys[0]]

    def _nearest(self, data: bytes, strength: float) -> Tensor:
        known = [
            point
            for (fitted, _), (nll, point) in self._known.items()
            if fitted == data and math.isfinite(nll)
        ]
        return min(
            known or [self.model.init[0]], key=lambda p: abs(float(p[self._column]) - strength)
        )

    def _fit(
        self, data: Tensor, bounds: Mapping[int, tuple[float, float]], starts: Tensor
    ) -> list[tuple[float, Tensor]]:
        with self.model.running():
            fitter = Fitter(self.model, self.global_search)
            fits = fitter.fits(data, starts)
            for column, (low, high) in bounds.items():
                fits = fits.within(column, low, high)
            minimum, first = fitter.run(fits), slice(1)
            # An infinite value is an answer: these data are impossible at this POI.
            fitter.require(fits.rows(first), minimum[first], "the fit", ~minimum.value[:1].isnan())
            fitter.raise_failure()
            nll = self.model.nll(minimum.point, data).where(minimum.value.isfinite(), minimum.value)
        return list(zip(nll.tolist(), minimum.point.clone(), strict=True))
