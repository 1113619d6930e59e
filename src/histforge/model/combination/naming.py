"""What the parameters and channels of each model are called in a combination."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from histforge.errors import InputError, Problem, suggest
from histforge.model.base import Model, vector_families
from histforge.spec import Parameter


class Part(NamedTuple):
    """One model, with the new name of each of its parameters and channels, in its own order."""

    label: str
    model: Model
    names: dict[str, str]
    channels: dict[str, str]

    def parameters(self) -> list[Parameter]:
        """Return the parameters under their new names, as `with_parameters` may have left them."""
        model = self.model
        columns = (each[0].tolist() for each in (model.init, model.low, model.high, model.fixed))
        return [Parameter(*row) for row in zip(self.names.values(), *columns, strict=True)]


def name_parts(models: Mapping[str, Model], shared: Sequence[str], poi: str | None) -> list[Part]:
    """Keep each name, but put the label before those that clash and are not shared."""
    common = _shared_names(models, shared)
    # A model with no POI of its own may still have a parameter of that name.
    aliases = [{model.poi or poi: poi} for model in models.values()]
    for alias, model, label in zip(aliases, models.values(), models, strict=True):
        alias.update({name: name for name in common[label] if name != model.poi})
    families = [vector_families(model.names) for model in models.values()]
    stems = Counter(
        stem
        for model, family in zip(models.values(), families, strict=True)
        for stem in family
        if stem != model.poi
    )
    stems[poi or ""] += 1
    channels = Counter(name for model in models.values() for name in model.bin_labels())
    parts = []
    for (label, model), alias, family in zip(models.items(), aliases, families, strict=True):
        clashing = {model.names[i] for stem in family if stems[stem] > 1 for i in family[stem]}
        names = {
            name: alias.get(name) or (f"{label}.{name}" if name in clashing else name)
            for name in model.names
        }
        own = {
            name: f"{label}.{name}" if channels[name] > 1 else name for name in model.bin_labels()
        }
        parts.append(Part(label, model, names, own))
    _check_distinct(parts, {poi or ""}.union(*common.values()))
    return parts


def joint_parameters(parts: Sequence[Part], poi: str | None) -> list[Parameter]:
    """Return each parameter once, within the bounds of every model that has it."""
    found: dict[str, tuple[str, Parameter]] = {}
    problems = []
    for part in parts:
        for new in part.parameters():
            label, old = found.setdefault(new.name, (part.label, new))
            if old is new:
                continue
            low, high = max(old.low, new.low), min(old.high, new.high)
            where = f"in {label!r} and {part.label!r}"
            remedy = "Make them agree with with_parameters"
            remedy += "" if new.name == poi else ", or do not share it"
            if old.fixed != new.fixed or (old.fixed and not math.isclose(old.init, new.init)):
                cause = f"{new.name!r} is not fixed alike {where}"
                problems.append(Problem(cause=cause, remedy=remedy))
            elif low > high:
                cause = f"the bounds of {new.name!r} {where} do not overlap"
                problems.append(Problem(cause=cause, remedy=remedy))
            init = old.init if old.fixed else min(max(old.init, low), high)
            found[new.name] = label, Parameter(new.name, init, low, high, old.fixed)
    if problems:
        raise InputError(*problems)
    return [parameter for _, parameter in found.values()]


def joint_groups(parts: Sequence[Part]) -> dict[str, tuple[str, ...]]:
    """Return the models' groups of parameters, with those of the same name joined."""
    groups: dict[str, tuple[str, ...]] = {}
    for part in parts:
        for group, members in part.model.groups.items():
            renamed = (part.names[name] for name in members if name in part.names)
            groups[group] = tuple(dict.fromkeys((*groups.get(group, ()), *renamed)))
    return groups


def require_same_constraint(
    name: str, labels: tuple[str, str], first: tuple[float, ...], second: tuple[float, ...]
) -> None:
    """Refuse to share a parameter that two models constrain with different numbers."""
    pairs = zip(first, second, strict=False)
    if len(first) != len(second) or not all(math.isclose(*p, abs_tol=1e-12) for p in pairs):
        raise InputError.of(
            f"the shared parameter {name!r} has different constraints: {first} in {labels[0]!r} "
            f"and {second} in {labels[1]!r}",
            "A shared constraint counts once, so make them the same, or do not share it",
        )


def _shared_names(models: Mapping[str, Model], shared: Sequence[str]) -> dict[str, set[str]]:
    """Return, by label, the scalar parameters that the names of vectors and groups stand for."""
    known = {
        label: {*model.names, *vector_families(model.names), *model.groups}
        for label, model in models.items()
    }
    for name in shared:
        if (count := sum(name in names for names in known.values())) < 2:
            uses = Counter(each for names in known.values() for each in names)
            raise InputError.of(
                f"{name!r} cannot be shared: {'only one' if count else 'no'} model has it",
                suggest(str(name), sorted(each for each in uses if uses[each] > 1)),
            )
    return {
        label: {model.names[i] for name in known[label] & set(shared) for i in model.columns(name)}
        for label, model in models.items()
    }


def _check_distinct(parts: Sequence[Part], shared: set[str]) -> None:
    def check(names: Iterable[str], noun: str) -> None:
        for name, count in Counter(names).items():
            if count > 1:
                remedy = "Give the models other labels, or the POI another name"
                raise InputError.of(f"two {noun}s would be called {name!r}", remedy)

    check((name for part in parts for name in part.channels.values()), "channel")
    check((name for p in parts for name in p.names.values() if name not in shared), "parameter")
    for part in parts:
        check(part.names.values(), "parameter")
