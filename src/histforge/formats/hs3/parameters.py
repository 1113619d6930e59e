"""The parameters and constraints of one analysis."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable

from histforge.errors import HistforgeWarning, InputError, suggest
from histforge.formats.hs3.channels import Gamma, Uses
from histforge.formats.hs3.constraints import Constraint, ConstraintReader, factors_of, multiplied
from histforge.formats.hs3.dialect import GAMMA_REACH, Conventions
from histforge.formats.hs3.document import Declarations, Document, Entry
from histforge.formats.hs3.samples import SILENT, Statement
from histforge.spec import Gaussian, Parameter, Poisson

# Start and bounds of a parameter that the file does not declare.
_UNDECLARED = {
    "argument": (1.0, -math.inf, math.inf),
    "factor": (1.0, -3.0, math.inf),
    "shapefactor": (1.0, 0.0, math.inf),
    "gamma": (1.0, 0.0, 10.0),
    "alpha": (0.0, -5.0, 5.0),
}


class ParameterBuilder:
    """Settles what modifiers, distributions, points and domains say of each parameter.

    Args:
        terms: The distributions that the likelihood has beside its channels.
        seen: The names of the distributions that `terms` covers.
    """

    def __init__(
        self,
        document: Document,
        declared: Declarations,
        conventions: Conventions,
        uses: Uses,
        terms: Iterable[Entry],
        seen: set[str],
    ) -> None:
        self._document, self._declared, self._conventions = document, declared, conventions
        self._seen = seen
        self._roles = (
            dict.fromkeys(uses.arguments, "argument")
            | {name: "factor" for name, _ in uses.factors}
            | {each.parameter: "shapefactor" for each in uses.gammas}
            | {each.parameter: "gamma" for each in uses.gammas if each.sigma}
            | {name: "alpha" for name, _ in uses.alphas}
        )
        self._check_roles(uses)
        centres = {name: _UNDECLARED[role][0] for name, role in self._roles.items()}
        self._reader = ConstraintReader(document, declared, centres)
        self._terms: dict[str, Constraint] = {}
        # The parameters whose modifiers name a distribution, and the terms that types imply.
        self._named: set[str] = set()
        self._implied: dict[str, tuple[Gamma, str]] = {}
        self._held: set[str] = set()
        self._add_terms(terms)
        for gamma, pointer in uses.gammas.items():
            self._add_statement(gamma, pointer)
        for (name, statement), pointer in (uses.factors | uses.alphas).items():
            self._add_statement(Gamma(name, self._of_scalar(name, statement), 1.0), pointer)
        for name, (gamma, pointer) in self._implied.items():
            if name not in self._named:
                self._add(name, self._implied_term(gamma), pointer)
        for name, statement in uses.alphas if document.version < (0, 3) else ():
            if statement == SILENT and name not in self._terms and name not in self._named:
                self._terms[name] = self._implied_term(Gamma(name, "Gauss", 1.0))

    def parameters(self) -> tuple[Parameter, ...]:
        """Return the parameters under the model's own names."""
        return tuple(sorted(self._parameter(name, role) for name, role in self._roles.items()))

    def constraints(self) -> dict[str, Constraint]:
        """Return the constraints under the model's own names."""
        return {self._document.own_name(name): term for name, term in self._terms.items()}

    def _check_roles(self, uses: Uses) -> None:
        for name in self._roles.keys() & self._document.named["functions"].keys():
            raise self._document.named["functions"][name].refusal(
                f"the function {name!r} stands where a modifier needs a plain parameter",
                "Only custom modifiers and unconstrained normfactors can use functions",
            )
        if len(set(map(self._document.own_name, self._roles))) < len(self._roles):
            raise InputError.of(
                "two parameters end up with the same name",
                "Use the file's own spelling of each name",
                pointer="/misc/histforge/names",
            )

    def _of_scalar(self, name: str, statement: Statement) -> Statement:
        """Return the distribution that ROOT takes for a unit Gaussian, if the file has it."""
        implies = statement == "Gauss" or (statement == SILENT and self._roles[name] == "alpha")
        distributions = self._document.named["distributions"]
        if implies and self._document.version < (0, 3) and f"{name}Constraint" in distributions:
            return f"{name}Constraint"
        return statement

    def _add_statement(self, gamma: Gamma, pointer: str) -> None:
        name, statement = gamma.parameter, gamma.statement
        distributions = self._document.named["distributions"]
        if gamma.held or (statement == "Const" and name not in self._declared.values):
            self._held.add(name)
        if not statement or statement == "Const":
            return
        if statement in distributions:
            self._named.add(name)
            self._add_terms(factors_of(self._document, distributions[statement], self._seen))
            if name not in self._terms and distributions[statement].value["type"] != "uniform_dist":
                cause = f"the constraint {statement!r} does not depend on the parameter {name!r}"
                raise InputError.of(cause, "Name the right one", pointer=pointer)
        elif statement == "Gauss" or (statement == "Poisson" and self._roles[name] == "gamma"):
            first = self._implied.setdefault(name, (gamma, pointer))[0]
            if first.statement != statement or not math.isclose(
                first.sigma, gamma.sigma, rel_tol=1e-6
            ):
                cause = f"two modifiers give {name!r} different constraints"
                raise InputError.of(cause, "Give each its own parameters", pointer=pointer)
        elif statement.lower() in ("poisson", "lognormal"):
            cause = f"a {statement} constraint on {name!r} is not supported"
            remedy = "Use Gauss, or name a Gaussian or Poisson distribution"
            raise InputError.of(cause, remedy, pointer=pointer)
        else:
            cause = f"the constraint {statement!r} of {name!r} is no distribution and no known type"
            remedy = suggest(statement, ["Gauss", "Poisson", "Const", *distributions])
            raise InputError.of(cause, remedy, pointer=pointer)

    def _add_terms(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            if found := self._reader.read(entry):
                self._add(*found, entry.pointer)

    def _add(self, name: str, term: Constraint, pointer: str) -> None:
        total = multiplied(self._terms[name], term) if name in self._terms else term
        if total is None:
            cause = f"{name!r} has two constraints of different shapes, which is not supported"
            raise InputError.of(cause, "Keep one", pointer=pointer)
        self._terms[name] = total

    def _implied_term(self, gamma: Gamma) -> Constraint:
        name, stated = gamma.parameter, self._declared.values.get(f"nom_{gamma.parameter}")
        if gamma.statement == "Gauss":
            centre = _UNDECLARED[self._roles[name]][0]
            return Gaussian(centre if stated is None else stated, gamma.sigma)
        counts = gamma.sigma**-2
        if stated is None:
            return Poisson(counts, counts)
        if stated < 0:
            cause = f"the count 'nom_{name}' is negative"
            raise InputError.of(cause, "Give 0 or more", pointer="/parameter_points")
        if not math.isclose(stated, counts, rel_tol=1e-3) and self._document.choices.keys() <= {
            "point"
        }:
            warnings.warn(
                f"'nom_{name}' is {stated:g} but the uncertainties imply {counts:g}, which pulls "
                f"{name!r}. If a patch changed them, let it remove that value too.",
                HistforgeWarning,
                stacklevel=2,
            )
        return Poisson(stated, counts)

    def _parameter(self, name: str, role: str) -> Parameter:
        declared = self._declared
        start, low, high = _UNDECLARED[role]
        if name in declared.values and role in ("alpha", "factor"):
            low, high = -math.inf, math.inf
        narrowed = role == "gamma" and self._conventions.gamma_range == "narrowed"
        low, high = declared.ranges.get(name, (low, math.inf if narrowed else high))
        if narrowed and name in self._implied:
            reach = 1 + GAMMA_REACH * self._implied[name][0].sigma
            if low < reach and high > 0:
                low, high = max(low, 0.0), min(high, reach)
        start = declared.values.get(name, start)
        fixed = name in declared.constant or name in self._held
        if fixed:
            low, high = min(low, start), max(high, start)
        start = min(max(start, low), high)  # For a free parameter it is only a hint.
        return Parameter(self._document.own_name(name), start, low, high, fixed)
