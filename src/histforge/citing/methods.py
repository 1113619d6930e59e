"""The papers behind the methods that a result or a model used."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from histforge.citing.references import REFERENCES, Reference
from histforge.errors import InputError
from histforge.model import BinnedModel, Model
from histforge.model.combination import CombinedModel
from histforge.model.simplified.model import SimplifiedModel
from histforge.result import Result, Table

_CLS, _ASYMPTOTIC = ("Junk:1999kv", "Read:2002hq"), "Cowan:2010js"
_TOYS, _WILKS = "ATLAS:2011tau", "Wilks:1938dza"
# By the name of a result's class, what it cites, and what it cites instead if it used toys.
_METHODS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    **dict.fromkeys(
        ("CLs", "UpperLimit", "CLsCurve", "Scan", "Contours", "LimitGradient", "Simplification"),
        ((*_CLS, _ASYMPTOTIC), (*_CLS, _TOYS)),
    ),
    "Discovery": ((_ASYMPTOTIC,), (_TOYS,)),
    "TwoSidedTest": ((_WILKS, _ASYMPTOTIC),) * 2,
    **dict.fromkeys(("Interval", "LikelihoodScan", "Breakdown", "Injection"), ((_WILKS,),) * 2),
    "GoodnessOfFit": (("Baker:1983tu",),) * 2,
    "FeldmanCousins": (("Feldman:1997qc",),) * 2,
    "LookElsewhere": (("Gross:2010qma",),) * 2,
    "Posterior": (("Neal:2011mrf", "Vehtari:2021", "Kumar:2019"),) * 2,
}
_PRIORS = {"jeffreys": "Jeffreys:1946", "reference": "Demortier:2010sn"}
_KINDS = {
    "uncorrelated_background": ("CMS-NOTE-2017-001",),
    "correlated_background": ("CMS-NOTE-2017-001",),
    "third_moment_expansion": ("CMS-NOTE-2017-001", "Buckley:2018vdr"),
    "effective_sigma": ("Barlow:2004wg", "Araz:2023bwx"),
}


@dataclass(frozen=True, repr=False)
class Citations(Result):
    """References, each with the method that it stands for."""

    references: tuple[Reference, ...]

    def __iter__(self) -> Iterator[Reference]:
        return iter(self.references)

    def __len__(self) -> int:
        return len(self.references)

    def bibtex(self) -> str:
        """Return the text of a .bib file."""
        return "\n".join(reference.bibtex() for reference in self)

    def to_dict(self) -> dict[str, Any]:
        return {"references": [asdict(reference) for reference in self]}

    def table(self) -> Table:
        return Table("References", ("method", "reference"), [(r.method, str(r)) for r in self])

    def __repr__(self) -> str:
        return "\n".join(f"{r.method}: {r}" for r in self) or "<Citations: none>"


def citations(*used: Result | Model) -> Citations:
    """Return the references for results and models, each once. `.bibtex()` gives BibTeX.

    A result does not hold its model, so give both: `citations(limit, model)`.
    """
    keys: list[str] = []
    for each in used:
        if not isinstance(each, Result | Model):
            cause = f"a {type(each).__name__} has no citations"
            raise InputError.of(cause, "Give results and compiled models")
        keys += _of_model(each) if isinstance(each, Model) else _of_result(each)
    return Citations(tuple(REFERENCES[key] for key in dict.fromkeys(keys)))


def _of_result(result: Result) -> Iterator[str]:
    lineage = [kind.__name__ for kind in type(result).__mro__]
    used_toys = lineage[0].startswith("Toy") or bool(getattr(result, "toys", None))
    for name in lineage:
        yield from _METHODS.get(name, ((), ()))[used_toys]
    if (prior := getattr(result, "prior", None)) in _PRIORS:
        yield _PRIORS[prior]


def _of_model(model: Model) -> Iterator[str]:
    if isinstance(model, CombinedModel):
        for part in model.parts:
            yield from _of_model(part.model)
    elif isinstance(model, SimplifiedModel):
        yield from _KINDS.get(model.kind, ())
        if not model.asimov_is_best_fit:
            yield "Araz:2023bwx"
    elif isinstance(model, BinnedModel):
        yield "Cranmer:2012sba"
        samples = list(model.spec.samples())
        kinds = {factors.kind for sample in samples for factors in sample.bin_factors}
        if any(sample.renormalised or sample.quadrature for sample in samples):
            yield "CMS:2024onh"
        if "staterror" in kinds or any(sample.quadrature for sample in samples):
            yield from ("Barlow:1993dm", "Conway:2011in")
