"""Formulas: their parser, and fits in which they make a second minimum."""

from dataclasses import replace

import pytest

import histforge as hf
from histforge.formula import Formula, evaluate, parse, to_text
from histforge.model import compile_specs
from histforge.spec import Parameter
from tests.scalar import formula_value
from tests.workspaces import counting


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1 + 2*lambda^2", 19),
        ("-lambda^2 + 2**-1", -8.5),
        ("TMath::Power(@0, 2) / 1e-1 - .5", 39.5),
        ("where(x[1] >= 2, max(x[1], lambda), 0) * 010", 50),
    ],
)
def test_text_means_its_arithmetic(text, value):
    values = {"lambda": 3.0, "@0": 2.0, "x[1]": 5.0}
    assert formula_value(parse(text), values, 0) == pytest.approx(value)
    assert evaluate(parse(text), values) == pytest.approx(value)
    assert parse(to_text(parse(text))) == parse(text)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "a +",
        "open('x')",
        "a if b else c",
        "[a]",
        "exp(1, 2)",
        "a # b",
        "a; b",
        "-" * 9000 + "a",
    ],
    ids=range(9),
)
def test_anything_else_is_refused(text):
    with pytest.raises(hf.InputError, match="formula"):
        parse(text)


@pytest.mark.parametrize("start", [-0.25, 0.0, 1.0])
def test_a_fit_crosses_the_vertex_of_an_interference_term(start):
    # The data are those of c = −2; the first bin alone would be as happy with c = 1.5.
    spec = hf.load(counting([100, 0], [50, 50], [450, 40])).spec()
    signal, background = spec.channels[0].samples
    curved = replace(signal, factors=(), formulas=(Formula("eft", parse("1 + 0.5*c + c^2")),))
    linear = replace(background, name="linear", nominal=(0, 5), factors=("c",))
    channel = replace(spec.channels[0], samples=(curved, background, linear))
    spec = replace(spec, channels=(channel,), parameters=(Parameter("c", start, -5, 5),), poi="c")
    assert hf.fit(compile_specs([spec])).values["c"] == pytest.approx(-2)
