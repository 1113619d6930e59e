"""The binned likelihood: Poisson counts in bins, and constraints on parameters."""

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
from histforge.model.blocks import BlockBuilder
from histforge.model.channels import ChannelModel
from histforge.model.expansion import BinnedExpansion
from histforge.model.layout import lay_out
from histforge.model.linear import Linear
from histforge.model.rates import GRID, Cells
from histforge.model.terms import (
    NO_RATE,
    SCARCE,
    Columns,
    Constraints,
    poisson_half_deviance,
    poisson_saturated,
)
from histforge.solver import Penalty
from histforge.spec import Gaussian, Poisson, Spec

# Tensor entries per chunk of fits: on a CPU what stays in cache, on a GPU what fills it.
_CHUNK_ENTRIES = {"cpu": 3 * 2**18, "cuda": 2**26}
# The furthest that an α moves in one step.
_REACH = 1.5


class BinnedModel(ChannelModel):
    """A HistFactory likelihood, or any other that is a sum of samples with modifiers.

    Attributes:
        shared: How many parameters come before the local ones, which act on one bin each.
        probe_of: Numbers the parameters so that those with one number act on different bins.
        reach: How far each parameter may move in a step, shape (1, parameter); finite for an α.
        grid: The values of α at which to look for second minima, if there is any α.
        varied_factors: Which parameters multiply a sample that has variations.
        nuisances: Which parameters are not the POI.
        linear: Whether the bin totals are linear in the parameters.
        one_background: Set it if all members have one fit when the POI is 0, up to fixed values.
    """

    one_background = False

    def __init__(self, specs: Sequence[Spec], device: str | torch.device, threads: int) -> None:
        layout = lay_out(specs)
        rows = [layout.parameters(spec, member) for member, spec in enumerate(specs)]
        poisson, gaussian = layout.constrained(Poisson), layout.constrained(Gaussian)
        terms = np.array(
            [
                [_numbers(spec.constraints.get(row[column].name)) for column in poisson + gaussian]
                for spec, row in zip(specs, rows, strict=True)
            ],
            dtype=float,
        ).reshape(len(specs), -1, 3)
        counts = [[n for channel in spec.channels for n in channel.observed] for spec in specs]
        observed = np.concatenate([np.array(counts, dtype=float), terms[..., 0]], 1)
        super().__init__(specs[0], rows, observed, device, threads)
        self.shared = layout.shared
        self.constraints = Constraints(
            poisson=Columns.of(poisson, self.device),
            scale=self.tensor(terms[:, : len(poisson), 1].copy()),
            gaussian=Columns.of(gaussian, self.device),
            precision=self.tensor(terms[:, len(poisson) :, 1] ** -2.0),
            precision_below=self.tensor(terms[:, len(poisson) :, 2] ** -2.0)
            if (terms[..., 1] != terms[..., 2]).any()
            else None,
        )
        builders = [
            BlockBuilder(members, positions, layout.edges, self.shared, self.device)
            for members, positions in (
                ([layout.common], layout.positions[:1]),
                (layout.own, layout.positions),
            )
            if any(map(any, members))
        ]
        self.blocks = tuple(builder.build() for builder in builders)
        found = (builder.inflations(observed[0, : self.bins]) for builder in builders)
        self.inflations = tuple(filter(None, found))
        local_bin = [column.bin for column in layout.columns[self.shared :]]
        self.local_bin = torch.tensor(local_bin, dtype=torch.long, device=self.device)
        probes = [*range(self.shared), *(self.shared + rank for rank in _ranks(local_bin))]
        self.probe_of = torch.tensor(probes, dtype=torch.long, device=self.device)
        alphas = layout.interpolating()
        self.reach = self.tensor([[_REACH if alpha else math.inf for alpha in alphas]])
        self.varied_factors = self.tensor([layout.varied_factors()]) > 0
        self.nuisances = self.tensor([[name != self.poi for name in self.names]]) > 0
        self.grid = self.tensor(GRID) if any(alphas) else None
        self.kinks = self._find_kinks()
        self.has_formulas = any(builder.formulas for builder in builders)
        self.in_formulas = torch.zeros_like(self.fixed[0])
        for piece in (piece for block in self.blocks for piece in block.pieces):
            piece.mark_curved(self.in_formulas)
        self.can_floor = any(piece.can_floor for block in self.blocks for piece in block.pieces)
        own = (sample for channels in layout.own for samples in channels for sample in samples)
        self._only_signals_differ = all(self.poi in sample.factors for sample in own)
        # Only a formula can give the same yields elsewhere at no cost.
        self.perfect_fit = -math.inf if self.has_formulas else 1e-9
        self.unimodal = self.linear = all(
            block.others is None and all(isinstance(piece, Linear) for piece in block.pieces)
            for block in self.blocks
        )
        slots = sum(block.slots for block in self.blocks)
        entries = (self.bins + slots * len(self.channels)) * sum(alphas)
        entries += self.bins * (self.shared + 4 * slots) + 4 * len(self.names)
        self.chunk = max(1, _CHUNK_ENTRIES[self.device.type] // entries)

    def __repr__(self) -> str:
        counts = {"channel": len(self.channels), "bin": self.bins, "parameter": len(self.names)}
        sizes = ", ".join(quantity(count, noun) for noun, count in counts.items())
        return f"<BinnedModel: {sizes}, POI {self.poi!r}, on {self.device}>"

    def rates(self, theta: Tensor) -> Tensor:
        flat = self._flat(theta)
        total = torch.stack([Cells(block, flat).total for block in self.blocks]).sum(0)
        return total.view(*theta.shape[:-1], self.bins)

    def expected_yields(
        self, values: Mapping[str, Any] | Tensor | None = None
    ) -> dict[str, dict[str, NDArray[np.float64]]]:
        theta = values if isinstance(values, Tensor) else self.vector(values)
        rate = Cells(self.blocks[0], self._flat(theta).detach()).rate
        cells = rate.where(rate.abs() > NO_RATE, 0.0).cpu().numpy()
        cells = cells.reshape(*theta.shape[:-1], -1, self.bins)
        return {
            channel.name: {
                sample.name: cells[..., slot, self.channels[channel.name]]
                for slot, sample in enumerate(channel.samples)
            }
            for channel in self.spec.channels
        }

    def nll(self, theta: Tensor, data: Tensor | None = None) -> Tensor:
        """Return −ln L with all its constants, for theta of any shape (*batch, parameter)."""
        data = self.observed[0] if data is None else data
        counted = self.bins + len(self.constraints.poisson)
        above, below = self.constraints.widths()
        widths = (math.sqrt(math.pi / 2) * (above + below)).log().sum(-1)
        saturated = poisson_saturated(data[..., :counted]).sum(-1) + widths
        return self.half_deviance(theta, data) + saturated

    def half_deviance(self, theta: Tensor, data: Tensor) -> Tensor:
        means = self._means(theta)
        counted = self.bins + len(self.constraints.poisson)
        poisson = poisson_half_deviance(means[..., :counted], data[..., :counted]).sum(-1)
        offset = means[..., counted:] - data[..., counted:]
        return poisson + (offset * offset * self.constraints.precision_at(offset)).sum(-1) / 2

    def floor_cost(self, theta: Tensor, data: Tensor) -> Tensor:
        blocks = [Cells(block, theta) for block in self.blocks]
        gain = torch.stack([block.negative_events() for block in blocks]).sum(0)
        total = torch.stack([block.total for block in blocks]).sum(0)
        counts = data[:, : self.bins]
        change = gain - counts * (gain / total.clamp(min=NO_RATE)).log1p()
        return change.where(gain != 0, 0.0).sum(1)

    def expected_data(self, theta: Tensor) -> Tensor:
        flat = self._flat(theta)
        means = self._means(flat)
        if (means[:, : self.bins] < 1e-2).any():
            # A fit that presses a total against zero leaves it within rounding of zero.
            with torch.no_grad():
                scale = self.expand(flat, means.abs() + 1).slack_scale()
            rates, auxiliary = means[:, : self.bins], means[:, self.bins :]
            pressed = (rates < (1e-6 * scale).clamp(NO_RATE, 1e-2)) & (rates > -1e-3 * scale - 1e-4)
            means = torch.cat([rates.masked_fill(pressed, 0.0), auxiliary], 1)
        return means.view(*theta.shape[:-1], -1)

    def sample(self, theta: Tensor, generator: np.random.Generator) -> Tensor:
        counted = self.bins + len(self.constraints.poisson)
        means = self._means(theta).cpu().numpy()
        above, below = (width.cpu().numpy() for width in self.constraints.widths())
        counts = generator.poisson(means[..., :counted].clip(0))
        centres = means[..., counted:]
        noise = generator.standard_normal(centres.shape)
        if self.constraints.precision_below is None:
            values = centres + above * noise
        else:  # Each side has a share of the draws in proportion to its width.
            is_above = generator.random(centres.shape) * (above + below) < above
            values = centres - np.abs(noise) * np.where(is_above, above, -below)
        return self.tensor(np.concatenate([counts, values], -1))

    def split_data(self, data: Tensor) -> tuple[Tensor, ...]:
        """Return the bin counts, the Poisson and the Gaussian auxiliary data."""
        sizes = [self.bins, len(self.constraints.poisson), len(self.constraints.gaussian)]
        return data.split_with_sizes(sizes, -1)

    def with_data(self, data: Any) -> Self:
        model = super().with_data(data)
        if any((part < 0).any() for part in self.split_data(model.observed)[:2]):
            raise InputError.of("the data have a negative count", "Give counts of 0 or more")
        return model

    def inequalities(self, data: Tensor) -> int:
        return self.bins if (data[:, : self.bins] < SCARCE).any() else 0

    def expand(
        self,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None = None,
        hint: Tensor | None = None,
    ) -> BinnedExpansion:
        return BinnedExpansion(self, theta, data, penalty, hint)

    def value_and_gradient(self, theta: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        expansion = BinnedExpansion(self, theta, data, None, None, second_order=False)
        impossible = (expansion.total < -NO_RATE).any(1)
        if expansion.outside is not None:
            impossible |= expansion.outside
        return expansion.value.masked_fill(impossible, math.inf), expansion.gradient

    def poisson_data(self) -> Tensor:
        places = torch.arange(self.observed.shape[1], device=self.device)
        return places < self.bins + len(self.constraints.poisson)

    def curved_parameters(self) -> Tensor:
        return self.in_formulas

    def constraint_centres(self) -> Tensor:
        _, counts, values = self.split_data(self.observed)
        poisson, gaussian = self.constraints.poisson.index, self.constraints.gaussian.index
        centres = self.init.index_copy(1, poisson, counts / self.constraints.scale)
        return centres.index_copy_(1, gaussian, values)

    def priors(self) -> dict[str, tuple[float, float]]:
        _, counts, centres = self.split_data(self.observed[0])
        scale, (above, below) = self.constraints.scale[0], self.constraints.widths()
        columns = torch.cat([self.constraints.poisson.index, self.constraints.gaussian.index])
        centres = torch.cat([counts / scale, centres])
        widths = torch.cat([counts.where(counts > 0, 1.0).sqrt() / scale, (above + below) / 2])
        priors = zip(centres.tolist(), widths.tolist(), strict=True)
        return dict(zip((self.names[index] for index in columns.tolist()), priors, strict=True))

    def select(self, members: Tensor) -> Self:
        if self.members == 1:
            return self
        view = copy.copy(self)
        view.blocks = tuple(
            block.select(members) if len(block.constant) > 1 else block for block in self.blocks
        )
        view.inflations = tuple(each.select(members) for each in self.inflations)
        view.constraints = self.constraints.select(members)
        return view

    def copies(self, members: Tensor) -> Self:
        """Return a model whose members are copies of these, with ranges and data of their own."""
        model = copy.copy(self.select(members))
        for name in ("init", "low", "high", "fixed", "observed"):
            setattr(model, name, getattr(self, name)[members])
        model._member_names = [self._member_names[member] for member in members.tolist()]
        return model

    def background_twins(self) -> Tensor:
        order = super().background_twins()
        if self.one_background:
            return torch.zeros_like(order)
        if self.members == 1 or not self._only_signals_differ:
            return order
        above, below = self.constraints.widths()
        ranges = [self.init, self.low, self.high, self.fixed]
        settings = torch.cat([*ranges, self.observed, self.constraints.scale, above, below], 1)
        _, kind = settings.unique(dim=0, return_inverse=True)
        return order.scatter_reduce(0, kind, order, "amin", include_self=False)[kind]

    def diagnose(self, theta: Tensor, data: Tensor) -> str:
        rates, counts = self.rates(theta)[0], data[0, : self.bins]
        impossible = (rates <= NO_RATE) & (counts > 0)
        if not impossible.any():
            impossible = rates < -1e-6
        if not impossible.any():
            return ""
        index = int(rates.where(impossible, math.inf).argmin())
        rate = float(rates[index])
        expected = f"negative ({rate:.3g})" if rate < -NO_RATE else "0"
        cause = f"the expected yield is {expected} and the count {counts[index]:g}"
        return f"{self.bin_name(index)}: {cause}"

    def _means(self, theta: Tensor) -> Tensor:
        flat, constraints = self._flat(theta), self.constraints
        counts = constraints.poisson.take(flat) * constraints.scale
        means = torch.cat([self.rates(flat), counts, constraints.gaussian.take(flat)], 1)
        return means.view(*theta.shape[:-1], -1)

    def _find_kinks(self) -> Tensor | None:
        kinks = torch.zeros_like(self.reach, dtype=torch.bool)
        for piece in (piece for block in self.blocks for piece in block.pieces):
            piece.mark_kinks(kinks)
        return kinks if kinks.any() else None


def _numbers(term: Gaussian | Poisson | None) -> tuple[float, float, float]:
    """Return a constraint's datum, and its scale or its widths above and below."""
    if term is None:  # A column that a member does not use holds 1 and measures 1.
        return 1.0, 1.0, 1.0
    return term[0], term[1], term[-1] or term[1]


def _ranks(groups: list[int]) -> list[int]:
    """Return how many earlier entries equal each one."""
    seen: dict[int, int] = {}
    ranks = []
    for group in groups:
        ranks.append(seen.setdefault(group, 0))
        seen[group] += 1
    return ranks
