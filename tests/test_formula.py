"""Formulas: their parser, and fits in which they make a second minimum."""

import math
from dataclasses import replace

import pytest
import torch
from scipy import stats

import histforge as hf
from histforge.formula import Call, Formula, evaluate, parse, parse_root, to_text
from histforge.formula.tree import ARITY
from histforge.model import compile_specs, jets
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


def in_root(text, defined=("x", "y")):
    return parse_root(text, str, defined)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("PI * EULER + TRUE - FALSE", math.pi * math.e + 1),
        ("pi + e + sqrt2 + ln10 * loge + true", math.pi + math.e + math.sqrt(2) + 2),
        ("TMath::TwoPi() / TMath::PiOver4() + TMath::E()", 8 + math.e),
        ("ifelse(x === 0.3, 2, 3) + ifelse(x !== 0.3, 20, 30)", 32),
        ("asin(x) + TMath::ACos(x) + atan2(x, y)", math.pi / 2 + math.atan2(0.3, -1.7)),
        ("sinh(TMath::ASinH(y)) + cosh(acosh(2)) + tanh(atanh(x))", 0.6),
        ("floor(y) + 10*ceil(y) + 100*round(y) + 1000*trunc(y)", -1212),
        ("fmod(y, 0.5) + sq(y) + log2(8) + exp2(3) + cbrt(-8) + hypot(3, 4)", 16.69),
        ("TMath::Sign(x, y) + fmax(x, y) + log1p(expm1(y))", -1.7),
        ("TMath::Erfc(x) + TMath::LnGamma(4)", math.erfc(0.3) + math.log(6)),
        ("TMath::Gamma(y)", math.gamma(-1.7)),
        ("TMath::Gaus(x, y, 2)", math.exp(-0.5)),
        ("TMath::Gaus(x, y, 2, true)", stats.norm.pdf(0.3, -1.7, 2)),
        ("ROOT::Math::normal_pdf(x, 2, y)", stats.norm.pdf(0.3, -1.7, 2)),
        ("ROOT::Math::normal_cdf(x, 2, y) + TMath::Freq(-1)", 1),
        ("x*1/2 + 1./2 + 4/2 + 1/2^2 + 1e0/2 + 1/sqrt(4)", 3.9),
        ("(x > y) / 2.0 + (x > y ? 1.0 : 0.0) / 4", 0.75),
    ],
)
def test_the_words_of_hs3_and_root(text, value):
    assert evaluate(in_root(text), {"x": 0.3, "y": -1.7}) == pytest.approx(value)
    assert in_root(to_text(in_root(text))) == in_root(text)


def test_a_parameter_hides_a_constant():
    assert in_root("e * pi", ["e"]) == Call("*", ("e", math.pi))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("1 + 1/2*x", "1/2 is 0 in ROOT"),
        ("2*1/3*x", "2/3 is 0 in ROOT"),
        ("x^(-3 / (1 + 1))", "-3/2 is -1 in ROOT"),
        ("x * (8/2/3)", "4/3 is 1 in ROOT"),
        ("max(1, abs(-3))/2", "3/2 is 1 in ROOT"),
        ("(x > 0)/2", "quotient of integers"),
        ("(x ? 1 : 3)/2", "quotient of integers"),
        ("TMath::Sign(1, x)/2", "quotient of integers"),
        ("1/0", "divides by 0"),
        ("010 * x", "octal"),
        ("gaus(0)", "unknown function"),
    ],
)
def test_what_root_does_not_compute_as_written_is_refused(text, words):
    with pytest.raises(hf.InputError, match=words):
        in_root(text)


def test_other_formulas_divide_real_numbers():
    assert evaluate(parse("1/2"), {}) == 0.5


def jet_of(name, point):
    units, zero = torch.eye(len(point)).double()[..., None], point.new_zeros(1, 1)
    leaves = tuple(jets.Node("parameter", position=index) for index in range(len(point)))
    parameters = [jets.Jet(x.view(1, 1), unit, zero) for x, unit in zip(point, units, strict=True)]
    return jets.evaluate(jets.Node(name, leaves), parameters, [])


@pytest.mark.parametrize("name", [name for name in ARITY if name.isalnum()])
def test_every_function_has_its_two_derivatives(name):
    first = {"acosh": 1.4, "tgamma": -0.6}.get(name, 0.4)
    point = torch.tensor([first, -1.3, 0.7][: ARITY[name]], dtype=torch.float64)
    jet = jet_of(name, point)
    assert float(jet.value) == pytest.approx(evaluate(Call(name, tuple(point.tolist())), {}))
    for index, step in enumerate(1e-5 * torch.eye(len(point)).double()):
        above, below = jet_of(name, point + step), jet_of(name, point - step)
        slope = float(above.value - below.value) / 2e-5
        assert float(jet.slope[index]) == pytest.approx(slope)
        bend = ((above.slope - below.slope) / 2e-5).flatten().tolist()
        assert jet.bend.expand(len(point), -1)[index].expand(len(point)).tolist() == (
            pytest.approx(bend)
        )


@pytest.mark.parametrize(("base", "value", "slope"), [(0.0, 0, 0), (-3.0, 9, -6)])
def test_a_parameter_as_the_exponent_of_a_base_that_is_not_positive(base, value, slope):
    jet = jet_of("pow", torch.tensor([base, 2.0], dtype=torch.float64))
    assert (float(jet.value), jet.slope.flatten().tolist()) == (value, [slope, 0])
    assert jet.bend.tolist() == [[2, 0], [0, 0]]
