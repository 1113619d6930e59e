"""The look-elsewhere effect (Gross and Vitells, arXiv:1005.1891)."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from histforge.errors import FitError, InputError, quantity
from histforge.inference.arguments import check_choice
from histforge.inference.few_events import rests_on_few_events
from histforge.inference.grids import Array
from histforge.inference.toys.ensemble import Ensemble, ToyRunner, check_count
from histforge.inference.toys.experiment import RESOLUTION, Experiment
from histforge.inference.toys.family import Family
from histforge.inference.toys.ratios import VALUE
from histforge.inference.toys.tails import Distribution, Probability, significance, tail_note
from histforge.model import Model
from histforge.result import Result, Table, bound_note, plain, second_minimum_note

Method = Literal["toys", "upcrossings"]
_DEFAULT_TOYS = {"toys": 1000, "upcrossings": 200}
_FEW_EVENTS = (
    "The local p-value and upcrossings rest on asymptotic formulae, which are doubtful with so few "
    "events. A global p-value that counts toys does not."
)


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class LookElsewhere(Result):
    """The largest excess among several signals, and how often the background gives one as large.

    Attributes:
        name: The signal with the largest excess. `q0` has the discovery statistic of each.
        is_bound: Whether no toy had such an excess, so that `global_p` is only an upper bound.
        upcrossings: The mean number per toy with which q0 rises through `level`, if counted.
        maxima: The largest q0 of each toy.
    """

    name: str
    q0: dict[str, float]
    method: str
    global_p: float
    error: float
    is_bound: bool
    upcrossings: float | None
    level: float | None
    maxima: Distribution
    seed: int
    second_minimum: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def local_z(self) -> float:
        """The asymptotic significance of the largest excess on its own."""
        return math.sqrt(self.q0[self.name])

    @property
    def local_p(self) -> float:
        """The p-value of `local_z`."""
        return _local_p(self.q0[self.name])

    @property
    def global_z(self) -> float:
        """The significance of `global_p`; 0 if that is a half or more."""
        return significance(self.global_p)

    @property
    def trials_factor(self) -> float:
        """The global p-value over the local one."""
        return self.global_p / self.local_p if self.local_p else math.inf

    def to_dict(self) -> dict[str, Any]:
        names = ("name", "q0", "method", "trials_factor", "upcrossings", "level", "seed")
        return plain(
            {name: getattr(self, name) for name in (*names, "second_minimum", "notes")}
            | {"p_local": self.local_p, "Z_local": self.local_z}
            | {"p_global": self.global_p, "Z_global": self.global_z}
            | {"p_global_error": self.error, "p_global_is_bound": self.is_bound}
            | {"ntoys": self.maxima.counts.total, "toys": self.maxima.counts._asdict()}
        )

    def table(self) -> Table:
        found = Probability(self.global_p, self.error, self.is_bound)
        rows = [
            ("local", f"{self.local_p:.4g}", f"{self.local_z:.3f}"),
            (f"global, from {self.method}", str(found), found.significance_text()),
        ]
        title = f"The largest excess of {quantity(len(self.q0), 'signal')} is at {self.name}"
        notes = second_minimum_note(self.second_minimum) + self.notes
        return Table(title, ("", "p", "Z"), rows, notes)

    def __repr__(self) -> str:
        found = Probability(self.global_p, self.error, self.is_bound)
        text = f"local Z {self.local_z:.3f}, global Z {found.significance_text()}"
        return f"<LookElsewhere at {self.name!r}: {text}, global p {found}>"


def look_elsewhere(
    models: Mapping[str, Model] | Sequence[Model],
    *,
    method: Method = "toys",
    toys: int | None = None,
    seed: int = 0,
    level: float = 0.5,
    global_search: bool = True,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
) -> LookElsewhere:
    """Return the global p-value of the largest excess over a set of signals.

    Args:
        models: One for each signal, by name, all with the same background and data.
        method: "toys" counts background toys with as large an excess anywhere. "upcrossings"
            reaches any significance with few toys, but needs the models in the order of one
            continuous parameter, such as a mass.
        toys: By default 1000, or 200 for upcrossings.
        level: The value of q0 at which upcrossings are counted.
        workers: As in `cls`, with `executor` and `scheduler`.
    """
    check_choice(method, Method, "a method for the look-elsewhere effect")
    toys = _DEFAULT_TOYS[method] if toys is None else toys
    check_count(toys)
    if not 0 < level < math.inf:
        raise InputError.of(f"upcrossings of {level} cannot be counted", "Give a level above 0")
    runner, (named, notes) = (
        ToyRunner(seed, global_search, workers, executor, scheduler),
        _testable(models),
    )
    experiments = {name: _experiment(name, model, global_search) for name, model in named.items()}
    q0 = {name: experiment.observed for name, experiment in experiments.items()}
    name = max(q0, key=q0.__getitem__)
    with named[name].running():
        points = [each.background[0] for each in experiments.values()]
        family = Family(named, points, [each.function for each in experiments.values()])
        is_doubtful = rests_on_few_events(experiments[name].hypothesis) is not None
    (rows,) = runner.run(named[name], [Ensemble(points[0], toys, family, sampler=family.sample)])
    maxima = Distribution.of(rows.max(1), RESOLUTION)
    found, mean = maxima.tail(q0[name]), None
    if method == "upcrossings" and q0[name] > level:
        found, mean = _from_upcrossings(rows[..., VALUE], q0[name], level)
    notes += [_FEW_EVENTS] * is_doubtful
    bounded = {name for each in experiments.values() for name in each.fitter.at_bound()}
    notes += bound_note(sorted(bounded))
    rivals = {rival for each in experiments.values() for rival in each.fitter.second_minimum()}
    return LookElsewhere(
        name=name,
        q0=q0,
        method="toys" if mean is None else method,
        global_p=found.value,
        error=found.error,
        is_bound=found.is_bound,
        upcrossings=mean,
        level=None if mean is None else level,
        maxima=maxima,
        seed=int(seed),
        second_minimum=tuple(sorted(rivals)),
        notes=(*notes, *tail_note([found], toys), *maxima.counts.notes()),
    )


def _testable(models: Mapping[str, Model] | Sequence[Model]) -> tuple[dict[str, Model], list[str]]:
    """Return by name the models that have a signal, and a note on the others."""
    if isinstance(models, Sequence):
        models = {str(index): model for index, model in enumerate(models)}
    if not (isinstance(models, Mapping) and all(isinstance(m, Model) for m in models.values())):
        raise InputError.of(
            "these are not models", "Give a workspace and signals, or one model each"
        )
    if not models:
        raise InputError.of("there is no signal to look at", "Give one or more")
    if len({model.device for model in models.values()}) > 1:
        raise InputError.of("the models are on different devices", "Compile them for one")
    problems = {name: found for name, model in models.items() if (found := model.poi_problem())}
    if len(problems) == len(models):
        raise InputError(next(iter(problems.values())))
    notes = [f"{name!r} is left out: {problem.cause}." for name, problem in problems.items()]
    return {str(name): model for name, model in models.items() if name not in problems}, notes


def _experiment(name: str, model: Model, global_search: bool) -> Experiment:
    try:
        return Experiment(model, 1.0, "q0", global_search, discovery=True)
    except FitError as error:
        raise FitError(f"The signal {name!r} cannot be tested. {error}") from None


def _local_p(q0: float) -> float:
    return math.erfc(math.sqrt(q0 / 2)) / 2


def _from_upcrossings(q0: Array, largest: float, level: float) -> tuple[Probability, float]:
    """Return Davies's bound for a one-sided test, and the mean number of upcrossings."""
    # A failed fit counts as both below and above the level, so it can only add a crossing.
    counts = (~(q0[:, :-1] >= level) & ~(q0[:, 1:] < level)).sum(1)
    mean, fall = float(counts.mean()), math.exp(-(largest - level) / 2)
    error = max(float(np.std(counts)) / math.sqrt(len(counts)), 1 / len(counts))
    return Probability(min(_local_p(largest) + mean * fall, 1.0), error * fall), mean
