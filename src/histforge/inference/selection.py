"""Parameters chosen by name, by group or by a pattern."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from histforge.errors import InputError, check_type, suggest
from histforge.formats.names import as_names
from histforge.inference.arguments import check_model
from histforge.model import Model
from histforge.model.base import vector_families

Names = str | Sequence[str]


def select(model: Model, patterns: Names | None) -> list[int]:
    """Return the positions of parameters, each once and in the order given; by default the POI.

    Each entry is a parameter, a vector, one of the model's groups, "constrained" for all that
    have a constraint, or a pattern with the wildcards * and ?.
    """
    check_model(model)
    check_type(patterns, Iterable | None, "the parameters", "a name or a list of names")
    if patterns is None:
        return [model.poi_index]
    position = {name: index for index, name in enumerate(model.names)}
    known = {"constrained": [position[name] for name in model.priors()]}
    known["*"] = list(position.values())
    known |= vector_families(model.names) | {name: model.columns(name) for name in model.groups}
    known |= {name: [index] for name, index in position.items()}
    columns: list[int] = []
    for pattern in as_names(patterns):
        if not isinstance(pattern, str):
            raise InputError.of(f"{pattern!r} is not a parameter's name", "Give names as text")
        if pattern in known:
            columns += known[pattern]
            continue
        # Brackets belong to the names of components, so they are no character class.
        literal = pattern.replace("[", "[[]")
        if not (found := [index for name, index in position.items() if fnmatchcase(name, literal)]):
            raise InputError.of(f"no parameter matches {pattern!r}", suggest(pattern, known))
        columns += found
    return list(dict.fromkeys(columns))


def measured_column(model: Model, poi: str | None) -> int:
    """Return the position of the one parameter that a diagnostic is about."""
    columns = select(model, poi)
    if len(columns) != 1:
        raise InputError.of(f"{poi!r} names {len(columns)} parameters", "Name exactly one")
    return columns[0]


def mask_of(model: Model, patterns: Names) -> Tensor:
    """Return which parameters `select` chooses, shape (parameter,)."""
    columns = select(model, patterns)
    mask = torch.zeros_like(model.fixed[0])
    mask[index_tensor(model, columns)] = True
    return mask


def index_tensor(model: Model, columns: Sequence[int]) -> Tensor:
    """Return positions as a tensor on the model's device."""
    return torch.tensor(columns, dtype=torch.long, device=model.device)
