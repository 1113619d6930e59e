"""Binned models as one binned model: their Specs are merged and compiled again."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from histforge.model.binned import BinnedModel
from histforge.model.combination.naming import (
    Part,
    joint_groups,
    joint_parameters,
    require_same_constraint,
)
from histforge.model.compile import compile_specs
from histforge.renaming import renamed_sample
from histforge.spec import Channel, Gaussian, Poisson, Spec


def merge_binned(parts: Sequence[Part], poi: str | None) -> Part:
    """Return one part for several binned ones, with the data and the ranges they have now."""
    channels: list[Channel] = []
    constraints: dict[str, tuple[str, Gaussian | Poisson]] = {}
    for part in parts:
        model = part.model
        if not isinstance(model, BinnedModel):
            raise TypeError(f"{model!r} has no Spec")
        data = model.observed[0].tolist()
        channels += [
            replace(
                channel,
                name=part.channels[channel.name],
                samples=tuple(renamed_sample(sample, part.names) for sample in channel.samples),
                observed=tuple(data[model.channels[channel.name]]),
            )
            for channel in model.spec.channels
        ]
        columns = (
            model.constraints.poisson.index.tolist() + model.constraints.gaussian.index.tolist()
        )
        for column, datum in zip(columns, data[model.bins :], strict=True):
            term = model.spec.constraints[model.names[column]]._replace(observed=datum)
            name = part.names[model.names[column]]
            label, known = constraints.setdefault(name, (part.label, term))
            require_same_constraint(name, (label, part.label), _numbers(known), _numbers(term))
    spec = Spec(
        channels=tuple(channels),
        parameters=tuple(joint_parameters(parts, poi)),
        constraints={name: term for name, (_, term) in constraints.items()},
        poi=poi,
        groups=joint_groups(parts),
    )
    first = parts[0].model
    merged = compile_specs([spec], device=first.device, threads=first.threads)
    names, labels = ({name: name for name in each} for each in (merged.names, merged.channels))
    return Part(" + ".join(part.label for part in parts), merged, names, labels)


def _numbers(term: Gaussian | Poisson) -> tuple[float, ...]:
    """Return the datum with a Poisson term's scale, or with a Gaussian's two widths."""
    if isinstance(term, Poisson):
        return tuple(term)
    return term.observed, term.sigma, term.sigma_below or term.sigma
