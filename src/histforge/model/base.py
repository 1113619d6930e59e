"""The protocol through which inference sees every likelihood."""

from __future__ import annotations

import copy
import math
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from histforge.errors import InputError, Problem, check_type, explaining_lack_of_memory, suggest
from histforge.model.probing import find_poisson_data
from histforge.solver import Expansion, Penalty, autograd_expansion
from histforge.spec import Parameter


def resolve_device(device: str | torch.device) -> torch.device:
    """Return a torch device that exists and has double precision, or say why not."""
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        resolved = None
    if resolved is None or resolved.type not in ("cpu", "cuda"):
        raise InputError.of(f"{device!r} is not a usable device", "Use cpu, cuda or cuda:N")
    if resolved.type == "cuda" and (resolved.index or 0) >= torch.cuda.device_count():
        raise InputError.of(
            f"the device {str(device)!r} is absent: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} CUDA GPUs",
            "Use the device cpu, or a CUDA build of torch on a machine with a GPU",
        )
    return resolved


class Model(ABC):
    """A likelihood of a vector of data. A subclass needs only `nll` and `expected_data`.

    Methods take `theta` of shape (batch, parameter) and `data` of shape (batch, datum), and treat
    each row alone. Auxiliary measurements are part of the data.

    A scan's model stands for many likelihoods of one shape, its members; any other has one.

    Attributes:
        names: The parameters, in the order of `theta`.
        init: Starting values, shape (member, parameter), as are `low`, `high` and `fixed`.
        observed: Shape (member, datum).
        chunk: How many rows the solver expands at once.
        kinks: Which parameters have a discontinuous derivative at 0, if any.
        perfect_fit: A half deviance that no other minimum can beat or equal, if one is known.
        unimodal: Set it if there can be no second minimum, to save the search for one.
        can_floor: Whether a sample can fall below 0, so that `floor_cost` need not be 0.
        bounded_by_user: The parameters whose bounds `with_parameters` has set.
        groups: Named sets of parameters.
        asimov_is_best_fit: Whether `expected_data` keeps its promise. If not, as when it leaves
            the auxiliary data where they are, Asimov data get a free fit of their own.
    """

    chunk: int = 256
    kinks: Tensor | None = None
    unimodal: bool = False
    perfect_fit: float = -math.inf
    can_floor: bool = False
    bounded_by_user: frozenset[str] = frozenset()
    asimov_is_best_fit: bool = True

    def __init__(
        self,
        parameters: Sequence[Parameter],
        observed: Any,
        poi: str | None = None,
        device: str | torch.device = "cpu",
        threads: int = 1,
    ) -> None:
        if threads < 1:
            raise InputError.of(f"{threads} is not a number of threads", "Give 1 or more")
        self.device = resolve_device(device)
        self.threads = threads
        self.poi = poi
        self.groups: dict[str, tuple[str, ...]] = {}
        self.names = tuple(parameter.name for parameter in parameters)
        self.observed = torch.atleast_2d(self.tensor(observed))
        self._set_ranges([parameters])

    @abstractmethod
    def nll(self, theta: Tensor, data: Tensor | None = None) -> Tensor:
        """Return −ln L, shape (batch,), in a way that autograd can differentiate twice."""

    @abstractmethod
    def expected_data(self, theta: Tensor) -> Tensor:
        """Return the data for which `theta` is the best fit: its Asimov data."""

    def half_deviance(self, theta: Tensor, data: Tensor) -> Tensor:
        """Return what fits minimise: the NLL less a constant, ideally the saturated model's."""
        return self.nll(theta, data)

    def asimov_minimum(self, theta: Tensor, data: Tensor) -> Tensor:
        """Return the half deviance at `theta`, given that `data` are its Asimov data."""
        return self.half_deviance(theta, data)

    def sample(self, theta: Tensor, generator: np.random.Generator) -> Tensor:
        """Return one pseudo-data set for each row."""
        raise InputError.of(f"{type(self).__name__} cannot make toys", "Give it a sample method")

    def inequalities(self, data: Tensor) -> int:
        """Return the length of `slack`, or 0 if fits to these data need none."""
        return 0

    def slack(self, theta: Tensor, data: Tensor) -> Tensor | None:
        """Return quantities that fits must keep ≥ 0, shape (batch, inequality)."""
        return None

    def expand(
        self,
        theta: Tensor,
        data: Tensor,
        penalty: Penalty | None = None,
        hint: Tensor | None = None,
    ) -> Expansion:
        """Return the half deviance plus the penalty on the slack, to second order.

        Args:
            hint: During a fit, what the last expansion passed on; it may trade the exact Hessian
                for one that gives better steps.
        """
        return autograd_expansion(
            lambda *rows: (self.half_deviance(*rows), self.slack(*rows)), theta, data, penalty
        )

    def value_and_gradient(self, theta: Tensor, data: Tensor) -> tuple[Tensor, Tensor]:
        """Return the half deviance, infinite where the slack is negative, and its gradient."""
        with torch.inference_mode(False), torch.enable_grad():
            theta, data = theta.clone().requires_grad_(), data.clone()
            value = self.half_deviance(theta, data)
            (gradient,) = torch.autograd.grad(value.sum(), theta)
        value, slack = value.detach(), self.slack(theta.detach(), data)
        return value if slack is None else value.masked_fill((slack < 0).any(1), np.inf), gradient

    def floor_cost(self, theta: Tensor, data: Tensor) -> Tensor:
        """Return what the NLL would gain if samples were floored at 0, as ROOT floors them."""
        return torch.zeros_like(theta[:, 0])

    def curved_parameters(self) -> Tensor:
        """Return along which parameters the expected data may turn back, shape (parameter,)."""
        priors = self.priors()
        return self.tensor([name not in priors and not self.unimodal for name in self.names]) > 0

    def constraint_centres(self) -> Tensor:
        """Return `init` with each constrained parameter at the centre of its constraint."""
        return self.vector({name: centre for name, (centre, _) in self.priors().items()})[None]

    def prefit_point(self, mu: float | None = None) -> Tensor:
        """Return the parameters before any fit, shape (member, parameter), with the POI at `mu`.

        A constrained one is at the centre of its constraint, and any other at its starting value.
        """
        point = self.init.where(self.fixed, self.constraint_centres().clamp(self.low, self.high))
        if mu is not None and (mu or self.poi in self.names):
            point[:, self.poi_index if mu else self.names.index(self.poi)] = mu
        return point

    def fit_bounds(self) -> tuple[Tensor, Tensor]:
        """Return the bounds that fits keep. A file's upper one on the POI is a search range."""
        if self.poi not in self.names or self.poi in self.bounded_by_user:
            return self.low, self.high
        high = self.high.clone()
        high[:, self.names.index(self.poi)] = np.inf
        return self.low, high

    def priors(self) -> dict[str, tuple[float, float]]:
        """Return the centre and the width of each constrained parameter's constraint."""
        return {}

    def bin_labels(self) -> dict[str, slice]:
        """Return, by channel, the part of the data that is not auxiliary."""
        return {"data": slice(0, self.observed.shape[1])}

    def select(self, members: Tensor) -> Self:
        """Return a view in which row i of every argument belongs to `members[i]`."""
        return self

    def background_twins(self) -> Tensor:
        """Return for each member the first one whose likelihood is the same when the POI is 0."""
        return torch.arange(self.members, device=self.device)

    def names_of(self, member: int) -> tuple[str, ...]:
        """Return what one member calls the parameters; "" for those it does not have."""
        return self.names

    def diagnose(self, theta: Tensor, data: Tensor) -> str:
        """Return why the likelihood is zero or a fit ended badly at one point, if known."""
        return ""

    def poisson_data(self) -> Tensor:
        """Return which data are Poisson counts, shape (datum,). By default `nll` is probed."""
        point = self.prefit_point(1.0)[:1]
        uneven = 2 + self.tensor(range(len(self.names))).sin()
        points = torch.cat([point, point + 0.02 * uneven * point.abs().where(point != 0, 1.0)])
        return find_poisson_data(self.nll, points, self.expected_data(points))

    def poi_problem(self) -> Problem | None:
        """Return why no hypothesis on the parameter of interest can be tested, if so."""
        if self.poi in self.names:
            return None
        cause = f"the POI {self.poi!r} is not a parameter" if self.poi else "the model has no POI"
        return Problem(cause=cause, remedy=suggest(self.poi or "", self.names))

    @property
    def members(self) -> int:
        """How many likelihoods this model stands for."""
        return self.observed.shape[0]

    @property
    def poi_index(self) -> int:
        """The position of the parameter of interest. Raises InputError if it cannot be tested."""
        if problem := self.poi_problem():
            raise InputError(problem)
        return self.names.index(self.poi)

    def tensor(self, values: Any) -> Tensor:
        """Return values as a float64 tensor on the model's device."""
        try:
            return torch.as_tensor(values, dtype=torch.float64, device=self.device)
        except (TypeError, ValueError):
            cause = f"{reprlib.repr(values)} is not an array of numbers"
            raise InputError.of(cause, "Give numbers, in rows of equal length") from None

    def columns(self, name: str) -> list[int]:
        """Return the position of a parameter, or those of a vector or a group."""
        if name in self.names:
            return [self.names.index(name)]
        if name in self.groups:
            return [self.names.index(each) for each in self.groups[name] if each in self.names]
        families = vector_families(self.names)
        if name not in families:
            raise InputError.of(f"no parameter {name!r}", suggest(name, [*families, *self.groups]))
        return families[name]

    def vector(self, values: Mapping[str, Any] | None = None) -> Tensor:
        """Return the starting values, shape (parameter,), with some replaced by name."""
        theta = self.init[0].clone()
        for name, value in (values or {}).items():
            columns, given = self.columns(name), self.tensor(value).flatten()
            if len(given) not in (1, len(columns)) or not given.isfinite().all():
                cause = f"{value!r} is not a value for {name!r}"
                raise InputError.of(cause, f"Give 1 or {len(columns)} finite numbers")
            theta[columns] = given
        return theta

    def with_data(self, data: Any) -> Self:
        """Return the same model with other observed data, such as Asimov data or a toy."""
        data = self.tensor(data)
        if data.numel() != self.observed.numel() or not data.isfinite().all():
            remedy = f"Give {self.observed.numel()} finite numbers, laid out as model.observed"
            raise InputError.of(f"these {data.numel()} values are not data of the model", remedy)
        model = copy.copy(self)
        model.observed = data.reshape(self.observed.shape).clone()
        return model

    def with_parameters(
        self,
        fixed: Mapping[str, Any] | None = None,
        bounds: Mapping[str, tuple[float | None, float | None]] | None = None,
        init: Mapping[str, Any] | None = None,
    ) -> Self:
        """Return the same model with parameters fixed, bounded or started elsewhere, by name.

        Args:
            fixed: The value to hold each at. None releases a parameter that the file fixes.
            bounds: None for either end means no bound. They hold in every call, even the POI's.
        """
        for name, given in {"fixed": fixed, "bounds": bounds, "init": init}.items():
            check_type(given, Mapping | None, name, "a dict by the name of a parameter")
        model = copy.copy(self)
        model.low, model.high, model.fixed = self.low.clone(), self.high.clone(), self.fixed.clone()
        for name, ends in (bounds or {}).items():
            low, high = _checked_bounds(name, ends)
            if not low <= high:
                raise InputError.of(f"the bounds of {name!r} are not in order", "Give (low, high)")
            model.low[:, self.columns(name)], model.high[:, self.columns(name)] = low, high
            model.bounded_by_user |= {self.names[column] for column in self.columns(name)}
        held = {name: value for name, value in (fixed or {}).items() if value is not None}
        for name in fixed or {}:
            model.fixed[:, self.columns(name)] = name in held
        values = {**(init or {}), **held}
        columns = [column for name in values for column in self.columns(name)]
        model.init = self.init.clone()
        model.init[:, columns] = self.vector(values)[columns]
        model.init = model.init.where(model.fixed, model.init.clamp(*model.fit_bounds()))
        return model

    @contextmanager
    def running(self) -> Iterator[None]:
        """Compute on the model's number of threads, with no autograd bookkeeping."""
        before = torch.get_num_threads()
        torch.set_num_threads(self.threads)
        try:
            with torch.inference_mode(), explaining_lack_of_memory():
                yield
        finally:
            torch.set_num_threads(before)

    def _set_ranges(self, members: Sequence[Sequence[Parameter]]) -> None:
        table = np.array([[parameter[1:] for parameter in row] for row in members], dtype=float)
        table = table.reshape(len(members), -1, 4).transpose(2, 0, 1).copy()
        self.init, self.low, self.high, fixed = self.tensor(table)
        self.fixed = fixed != 0


def _checked_bounds(name: str, ends: Any) -> tuple[float, float]:
    try:
        low, high = ends
        return -np.inf if low is None else float(low), np.inf if high is None else float(high)
    except (TypeError, ValueError):
        cause = f"{ends!r} are not bounds for {name!r}"
        raise InputError.of(cause, "Give (low, high), with None for an open end") from None


def vector_families(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the positions of the parameters, with `name[0]`, `name[1]`... gathered as `name`."""
    families: dict[str, list[tuple[int, int]]] = {}
    for position, name in enumerate(names):
        stem, _, index = name.removesuffix("]").rpartition("[")
        if not (name.endswith("]") and stem and index.isdecimal()):
            stem, index = name, "0"
        families.setdefault(stem, []).append((int(index), position))
    return {stem: [position for _, position in sorted(items)] for stem, items in families.items()}
