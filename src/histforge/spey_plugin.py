"""A Spey backend, so that programs built on Spey run their workspaces on this engine.

Spey imports this module through its entry point. It takes spey-pyhf's arguments, and does every
profile fit itself.
"""

from __future__ import annotations

import inspect
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

import histforge as hf
from histforge.extras import require
from histforge.formats.text import Source
from histforge.inference.profile_cache import ProfileCache

os.environ.setdefault("SPEY_CHECKUPDATE", "OFF")  # Or importing it goes online.
if TYPE_CHECKING:
    import spey
else:
    spey = require("spey", "spey")

Array = NDArray[np.float64]
Held = float | Mapping[int | str, float] | None
Bounds = Sequence[tuple[float | None, float | None]] | None
_OBSERVED = spey.ExpectationType.observed


def _as_asked(nll: float) -> float:
    """Return −ln L, or L if the method of Spey that is calling was given `return_nll=False`.

    Spey 0.2.7 neither passes that argument to a backend nor applies it to the answer, so it can
    only be read from the caller's frame.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is globals():
        frame = frame.f_back
    if frame is None or not frame.f_globals.get("__name__", "").startswith("spey."):
        return nll
    return nll if frame.f_locals.get("return_nll", True) else math.exp(-nll)


class HistforgeBackend(spey.BackendBase):
    """Any likelihood that histforge reads, as `spey.get_backend("histforge")`.

    Args:
        signal_patch: A JSON Patch, its file or a point of a patchset; None if there is a signal.
        background_only_model: A workspace of any format, its file, or a compiled model.
        global_search: False keeps the minimum nearest each start, as spey-pyhf does.
    """

    name = "histforge"
    version = hf.__version__
    author = "histforge"
    spey_requires = ">=0.2.7,<0.3.0"
    doi: ClassVar[list[str]] = []
    arXiv: ClassVar[list[str]] = []

    def __init__(
        self,
        signal_patch: Source | hf.Patch | None = None,
        background_only_model: Source | hf.Workspace | hf.Model | None = None,
        *,
        measurement: str | None = None,
        poi: str | None = None,
        device: str | torch.device = "cpu",
        global_search: bool = True,
    ) -> None:
        model = background_only_model
        if model is None or (isinstance(model, hf.Model) and signal_patch is not None):
            cause = "there is no workspace to work on"
            raise hf.InputError.of(cause, "Give background_only_model=, as a file or a dict")
        if not isinstance(model, hf.Model):
            patches = [] if signal_patch is None else [signal_patch]
            workspace = hf.load(model).patch(*patches, measurement=measurement)
            model = workspace.compile(measurement, poi, device)
        # A signal with no yield is not alive, which Spey asks by itself.
        self._column = model.names.index(model.poi) if model.poi in model.names else model.poi_index
        self.model, self._profiles = model, ProfileCache(model, global_search)
        self._prefit = model.expected_data(self._at_strength(0.0))
        self._minimum_poi = self._lowest_strength()
        self._last_asimov: dict[str, Tensor] = {}

    @property
    def is_alive(self) -> bool:
        """Whether the signal has any yield."""
        return self.model.poi_problem() is None

    def config(self, allow_negative_signal: bool = True, poi_upper_bound: float = 10.0) -> Any:
        """Return the parameters as Spey describes them. Our own fits have no upper POI bound."""
        model = self.model
        bounds = [
            (None if low == -math.inf else low, None if high == math.inf else high)
            for low, high in zip(model.low[0].tolist(), model.high[0].tolist(), strict=True)
        ]
        bounds[self._column] = (
            self._minimum_poi if allow_negative_signal else 0.0,
            poi_upper_bound,
        )
        return spey.base.ModelConfig(
            poi_index=self._column,
            minimum_poi=self._minimum_poi,
            suggested_init=model.init[0].tolist(),
            suggested_bounds=bounds,
            parameter_names=list(model.names),
            suggested_fixed=model.fixed[0].tolist(),
        )

    def expected_data(self, pars: ArrayLike) -> list[float]:
        """Return the counts and the auxiliary data that some parameters predict."""
        return self.model.expected_data(self._row(pars))[0].tolist()

    def get_logpdf_func(
        self, expected: Any = _OBSERVED, data: ArrayLike | None = None
    ) -> Callable[[ArrayLike], float]:
        """Return ln L as a function of the parameters."""
        chosen = self._data(expected, data)
        return lambda pars: -float(self.model.nll(self._row(pars), chosen)[0])

    def get_objective_function(
        self, expected: Any = _OBSERVED, data: ArrayLike | None = None, do_grad: bool = True
    ) -> Callable[[ArrayLike], float | tuple[float, Array]]:
        """Return −ln L, with its gradient if asked, for the few fits that Spey does itself."""
        chosen, logpdf = self._data(expected, data), self.get_logpdf_func(expected, data)

        def objective(pars: ArrayLike) -> float | tuple[float, Array]:
            if not do_grad:
                return -logpdf(pars)
            gradient = self.model.expand(self._row(pars), chosen).gradient
            return -logpdf(pars), gradient[0].cpu().numpy()

        return objective

    def get_hessian_logpdf_func(
        self, expected: Any = _OBSERVED, data: ArrayLike | None = None
    ) -> Callable[[ArrayLike], Array]:
        """Return the Hessian of ln L. Spey inverts it, so fixed parameters get a unit row."""
        chosen, fixed = self._data(expected, data), self.model.fixed[0]

        def hessian(pars: ArrayLike) -> Array:
            matrix = self.model.expand(self._row(pars), chosen).hessian()[0]
            return -(matrix.masked_fill(fixed | fixed[:, None], 0.0) + fixed.diag()).cpu().numpy()

        return hessian

    def get_sampler(self, pars: ArrayLike) -> Callable[[int], Array]:
        """Return a maker of toys. As in Spey's own backends, numpy.random.seed repeats them."""
        theta = self._row(pars)

        def sample(size: int) -> Array:
            generator = np.random.default_rng(np.random.randint(2**31, size=4))
            return self.model.sample(theta.expand(size, -1), generator).cpu().numpy()

        return sample

    def negative_loglikelihood(
        self,
        poi_test: Held = 1.0,
        expected: Any = _OBSERVED,
        data: ArrayLike | None = None,
        return_parameters: bool = False,
        **options: Any,
    ) -> float | tuple[float, Array]:
        """Return the least −ln L with the POI, or the parameters of a mapping, held."""
        rows = self._data(expected, data)
        if data is None and (asimov := self._last_asimov.get(str(expected))) is not None:
            rows = torch.cat([rows, asimov])  # A test asks for the same fit to these next.
        nll, point = self._fit(rows, poi_test, True, **options)
        value = _as_asked(nll)
        return (value, point) if return_parameters else value

    def minimize_negative_loglikelihood(
        self,
        expected: Any = _OBSERVED,
        allow_negative_signal: bool = True,
        data: ArrayLike | None = None,
        poi_indices: Sequence[int | str] | None = None,
        fixed_poi_value: Held = None,
        **options: Any,
    ) -> tuple[float | dict[int | str, float], float]:
        """Return the best-fit POI, or the parameters that are asked for, and −ln L."""
        chosen = self._data(expected, data)
        nll, point = self._fit(chosen, fixed_poi_value, allow_negative_signal, **options)
        if poi_indices is None:
            return float(point[self._column]), _as_asked(nll)
        return {key: float(point[self._index(key)]) for key in poi_indices}, _as_asked(nll)

    def asimov_negative_loglikelihood(
        self,
        poi_test: Held = 1.0,
        expected: Any = _OBSERVED,
        test_statistics: str = "qtilde",
        **options: Any,
    ) -> float | tuple[float, Array]:
        """Return the same as `negative_loglikelihood`, on Asimov data."""
        data = self._asimov(expected, test_statistics, options)
        return self.negative_loglikelihood(poi_test, expected, data, **options)

    def minimize_asimov_negative_loglikelihood(
        self, expected: Any = _OBSERVED, test_statistics: str = "qtilde", **options: Any
    ) -> tuple[float | dict[int | str, float], float]:
        """Return the same as `minimize_negative_loglikelihood`, on Asimov data."""
        data = self._asimov(expected, test_statistics, options)
        negative = test_statistics in ("q", "qmu")
        return self.minimize_negative_loglikelihood(expected, negative, data, **options)

    def combine(self, other: Any, **options: Any) -> HistforgeBackend:
        """Return both likelihoods as one, for Spey's `@`. The options are `combine_models`'."""
        if not isinstance(other, HistforgeBackend):
            raise NotImplementedError("only two histforge backends can be combined")
        model = hf.combine_models(self.model, other.model, **options)
        return HistforgeBackend(None, model, global_search=self._profiles.global_search)

    def _fit(
        self,
        data: Tensor,
        held: Held,
        negative: bool,
        init_pars: ArrayLike | None = None,
        par_bounds: Bounds = None,
        **_for_speys_optimiser: Any,
    ) -> tuple[float, Array]:
        least, most = (float(bound[0, self._column]) for bound in self.model.fit_bounds())
        least = least if self.model.poi in self.model.bounded_by_user else -math.inf
        bounds = {self._column: (max(least, self._minimum_poi if negative else 0.0), most)}
        for column, (low, high) in enumerate(() if par_bounds is None else par_bounds):
            if not self.model.fixed[0, column]:
                bounds[column] = (
                    -math.inf if low is None else low,
                    math.inf if high is None else high,
                )
        if held is not None:
            values = held if isinstance(held, Mapping) else {self._column: held}
            bounds |= {self._index(key): (float(value),) * 2 for key, value in values.items()}
        start = None if init_pars is None else self._row(init_pars)[0]
        nll, point = self._profiles.minimum(data, bounds, start)
        return nll, point.cpu().numpy().copy()

    def _data(self, expected: Any, data: Any) -> Tensor:
        if data is not None:
            return self.model.with_data(data).observed
        if expected == spey.ExpectationType.apriori:
            return self._prefit
        return self.model.observed

    def _asimov(self, expected: Any, statistic: str, options: dict[str, Any]) -> Any:
        fit = {key: options.get(key) for key in ("init_pars", "par_bounds")}
        _, point = self._fit(self._data(expected, None), float(statistic == "q0"), True, **fit)
        self._last_asimov[str(expected)] = self.model.expected_data(self._row(point))
        return self._last_asimov[str(expected)]

    def _lowest_strength(self) -> float:
        """Return the POI below which a nominal total is negative."""
        without, total = self._prefit, self.model.expected_data(self._at_strength(1.0))
        rising = total > without
        ratios = (without / (total - without))[rising]
        return -float(ratios.min().clamp(min=0)) if len(ratios) else 0.0

    def _at_strength(self, mu: float) -> Tensor:
        point = self.model.prefit_point()
        point[:, self._column] = mu
        return point

    def _index(self, key: int | str) -> int:
        return self.model.columns(key)[0] if isinstance(key, str) else int(key)

    def _row(self, values: ArrayLike) -> Tensor:
        return self.model.tensor(np.array(values, dtype=float)).reshape(1, -1)
