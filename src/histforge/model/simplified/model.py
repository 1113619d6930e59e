"""The simplified likelihood as a model."""

from __future__ import annotations

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from histforge.errors import InputError, quantity
from histforge.model.base import resolve_device
from histforge.model.channels import ChannelModel
from histforge.model.simplified.curves import CURVES
from histforge.model.simplified.expansion import SimplifiedExpansion
from histforge.model.simplified.signal import lower_signals
from histforge.model.terms import NO_RATE, SCARCE, poisson_half_deviance, poisson_saturated
from histforge.simplified_spec import SimplifiedSpec
from histforge.solver import Penalty
from histforge.spec import Parameter

# Hessian entries per chunk of fits: on a CPU what stays in cache, on a GPU what fills it.
_CHUNK_ENTRIES = {"cpu": 2**18, "cuda": 2**25}
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class SimplifiedModel(ChannelModel):
    """Counts whose background is known through its moments. Make one with `simplified`.

    The parameters are the signal strength, `theta[i]` for the background, then those of the
    signal's uncertainties. All but the first are independent and standard normal: correlations
    sit in `mixing`, so a singular covariance does no harm. The data are the counts, then one
    measurement for each nuisance parameter.

    Attributes:
        scale: By bin, the yield against which a negative total counts as rounding.
    """

    spec: SimplifiedSpec

    def __init__(
        self, specs: Sequence[SimplifiedSpec], device: str | torch.device, threads: int
    ) -> None:
        background = specs[0].background
        self.signal, signal_names = lower_signals(specs, resolve_device(device))
        widest = max(map(len, signal_names))
        rows = [_parameters(*pair, widest) for pair in zip(specs, signal_names, strict=True)]
        self._sizes = [len(rows[0]) - len(background.parameters) - widest]
        self._sizes += [len(background.parameters), widest]
        auxiliary = (0.0,) * sum(self._sizes[1:])
        observed = [spec.channels[0].observed + auxiliary for spec in specs]
        super().__init__(specs[0], rows, observed, device, threads)
        self.kind, self.asimov_is_best_fit = background.kind, background.moves_auxiliary

        self.curve, self.mixing = CURVES[background.curve], self.tensor(background.mixing)
        self.coefficients = self.tensor(background.coefficients).unbind()
        self.whitening = self.tensor(background.whitening) if background.gaussian else None
        centre, _, bend = self.coefficients
        self.is_curved = bool(bend.any())
        self.scale = centre.abs() + self.curve(torch.ones_like(centre), *self.coefficients)[1].abs()
        self.inequality_count = 0 if background.gaussian else self.bins + self._sizes[1]
        if background.curve == "quadratic" and self.is_curved and not background.moves_auxiliary:
            self._start_at_mean()
        self._mean = self.init[:, self._sizes[0] :].clone()
        self.kinks = self._find_kinks()
        entries = (self.bins + len(self.names)) * max(len(self.names), 1)
        self.chunk = max(1, _CHUNK_ENTRIES[self.device.type] // entries)

    def __repr__(self) -> str:
        sizes = (
            f"{self.kind}, {quantity(self.bins, 'bin')}, {quantity(len(self.names), 'parameter')}"
        )
        return f"<SimplifiedModel: {sizes}, POI {self.poi!r}, on {self.device}>"

    def split_parameters(self, theta: Tensor) -> tuple[Tensor, ...]:
        """Return views of the signal strength, the background's parameters and the signal's."""
        return theta.split_with_sizes(self._sizes, -1)

    def split_data(self, data: Tensor) -> tuple[Tensor, ...]:
        """Return views of the counts and of the auxiliary data."""
        return data.split_with_sizes([self.bins, sum(self._sizes[1:])], -1)

    def rates(self, theta: Tensor) -> Tensor:
        background, signal = self._yields(theta)
        return background + signal

    def expected_yields(
        self, values: Mapping[str, Any] | Tensor | None = None
    ) -> dict[str, dict[str, NDArray[np.float64]]]:
        theta = values if isinstance(values, Tensor) else self.vector(values)
        parts = [part.cpu().numpy() for part in self._yields(theta.detach())]
        (channel,) = self.spec.channels
        return {channel.name: {each.name: parts[bool(each.factors)] for each in channel.samples}}

    def nll(self, theta: Tensor, data: Tensor | None = None) -> Tensor:
        """Return −ln L with all its constants, for theta of any shape (*batch, parameter)."""
        data = self.observed[0] if data is None else data
        counts, auxiliary = self.split_data(data)
        if self.whitening is None:
            saturated = poisson_saturated(counts).sum(-1)
        else:
            saturated = self.bins * _LOG_ROOT_TWO_PI - self.whitening.slogdet()[1]
        return self.half_deviance(theta, data) + saturated + auxiliary.shape[-1] * _LOG_ROOT_TWO_PI

    def half_deviance(self, theta: Tensor, data: Tensor) -> Tensor:
        counts, auxiliary = self.split_data(data)
        if self.whitening is None:
            main = poisson_half_deviance(self.rates(theta), counts)
        else:
            main = ((self.rates(theta) - counts) @ self.whitening.T).square() / 2
        return main.sum(-1) + (theta[..., self._sizes[0] :] - auxiliary).square().sum(-1) / 2

    def expected_data(self, theta: Tensor) -> Tensor:
        background, signal = self._yields(theta)
        rates = background + signal
        if self.whitening is None:
            # A fit that presses a total against zero leaves it within rounding of zero.
            slack = self.scale * self.mixing.any(1) + signal.abs()
            pressed = (rates < (1e-6 * slack).clamp(NO_RATE, 1e-2)) & (rates > -1e-3 * slack - 1e-4)
            rates = rates.masked_fill(pressed, 0.0)
        nuisances = theta[..., self._sizes[0] :]
        return torch.cat([rates, nuisances if self.asimov_is_best_fit else 0 * nuisances], -1)

    def sample(self, theta: Tensor, generator: np.random.Generator) -> Tensor:
        means, auxiliary = (
            part.cpu().numpy() for part in self.split_data(self.expected_data(theta))
        )
        if (whitening := self.spec.background.whitening) is None:
            counts = generator.poisson(means.clip(0))
        else:
            counts = means + generator.standard_normal(means.shape) @ np.linalg.inv(whitening).T
        if self.asimov_is_best_fit:
            auxiliary = auxiliary + generator.standard_normal(auxiliary.shape)
        return self.tensor(np.concatenate([counts, auxiliary], -1))

    def with_data(self, data: Any) -> Self:
        model = super().with_data(data)
        if self.whitening is None and (self.split_data(model.observed)[0] < 0).any():
            raise InputError.of("the data have a negative count", "Give counts of 0 or more")
        return model

    def inequalities(self, data: Tensor) -> int:
        needed = self._sizes[1] or (data[:, : self.bins] < SCARCE).any()
        return self.inequality_count if needed else 0

    def slack(self, theta: Tensor, data: Tensor) -> Tensor | None:
        """Return the totals, then the backgrounds if they vary."""
        background, signal = self._yields(theta)
        both = torch.cat([background + signal, background], -1)
        return both[..., : self.inequality_count] if self.inequality_count else None

    def expand(
        self,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None = None,
        hint: Tensor | None = None,
    ) -> SimplifiedExpansion:
        return SimplifiedExpansion(self, theta, data, penalty, hint)

    def value_and_gradient(self, theta: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        expansion = SimplifiedExpansion(self, theta, data, None, None, second_order=False)
        return expansion.value.masked_fill(expansion.impossible(), math.inf), expansion.gradient

    def select(self, members: Tensor) -> Self:
        if self.members == 1:
            return self
        view = copy.copy(self)
        view.signal = self.signal.select(members)
        return view

    def curved_parameters(self) -> Tensor:
        return torch.zeros_like(self.fixed[0])

    def constraint_centres(self) -> Tensor:
        nuisances = self.split_data(self.observed)[1]
        if not self.asimov_is_best_fit:  # Spey's convention has its own expectation before a fit.
            nuisances = self._mean
        return torch.cat([self.split_parameters(self.init)[0], nuisances], 1)

    def priors(self) -> dict[str, tuple[float, float]]:
        centres = self.split_data(self.observed[0])[1].tolist()
        pairs = zip(self.names[self._sizes[0] :], centres, strict=True)
        return {name: (centre, 1.0) for name, centre in pairs if name}

    def poisson_data(self) -> Tensor:
        places = torch.arange(self.observed.shape[1], device=self.device)
        return places < self.bins * (self.whitening is None)

    def diagnose(self, theta: Tensor, data: Tensor) -> str:
        rates, counts = self.rates(theta)[0], data[0, : self.bins]
        impossible = ((rates <= NO_RATE) & (counts > 0)) | (rates < -1e-6 * (1 + self.scale))
        if self.whitening is not None or not impossible.any():
            return ""
        index = int(impossible.nonzero()[0, 0])
        return f"bin {index} expects {rates[index]:.3g} events and has the count {counts[index]:g}"

    def _yields(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the background and the signal, each of shape (*batch, bin)."""
        batch = theta.shape[:-1]
        mu, own, of_signal = self.split_parameters(self._flat(theta))
        background = self.curve(own @ self.mixing.T, *self.coefficients)[0]
        signal = mu.sum(1, keepdim=True) * self.signal.at(of_signal)[0]
        return background.view(*batch, self.bins), signal.view(*batch, self.bins)

    def _start_at_mean(self) -> None:
        """Start where the background has its mean, which is Spey's expectation before a fit."""
        _, linear, bend = self.spec.background.coefficients
        total = linear + np.sqrt(linear**2 + 4 * bend**2)
        t = np.divide(2 * bend, total, out=np.zeros_like(bend), where=total > 0)
        own = np.linalg.lstsq(self.spec.background.mixing, t, rcond=1e-4)[0]
        self.split_parameters(self.init)[1].copy_(self.tensor(own))

    def _find_kinks(self) -> Tensor | None:
        bent = (self.signal.above - self.signal.below).abs() > 1e-12
        kinks = torch.zeros_like(self.init[:1], dtype=torch.bool)
        self.split_parameters(kinks)[2].index_fill_(1, self.signal.column[bent], True)
        return kinks if kinks.any() else None


def _parameters(spec: SimplifiedSpec, signal_names: list[str], widest: int) -> list[Parameter]:
    """Return a member's parameters by column, with a nameless constant where it has none."""
    factors = {name for sample in spec.samples() for name in sample.factors}
    row = [parameter for parameter in spec.parameters if parameter.name in factors]
    row += [Parameter(name, 0.0) for name in (*spec.background.parameters, *signal_names)]
    return row + [Parameter("", 0.0, 0.0, 0.0, True)] * (widest - len(signal_names))
