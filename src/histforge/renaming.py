"""Parts of a Spec under other names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from histforge.formula import Call, Expression
from histforge.spec import Sample


def renamed_sample(sample: Sample, names: Mapping[str, str]) -> Sample:
    """Return a sample with each of its parameters under the name that `names` gives it."""

    def convert(expression: Expression) -> Expression:
        if isinstance(expression, Call):
            return expression._replace(arguments=tuple(map(convert, expression.arguments)))
        return names[expression] if isinstance(expression, str) else expression

    return replace(
        sample,
        morphs=tuple(each._replace(parameter=names[each.parameter]) for each in sample.morphs),
        scales=tuple(each._replace(parameter=names[each.parameter]) for each in sample.scales),
        factors=tuple(names[name] for name in sample.factors),
        formulas=tuple(f._replace(expression=convert(f.expression)) for f in sample.formulas),
        bin_factors=tuple(
            each._replace(parameters=tuple(name and names[name] for name in each.parameters))
            for each in sample.bin_factors
        ),
        quadrature=tuple(renamed_sample(each, names) for each in sample.quadrature),
    )
