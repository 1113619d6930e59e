"""Each `nuisance edit` against the card that one would write without it."""

import math

import pytest
from pytest import approx

import histforge as hf
from tests.datacards import COUNTING, load, parameters

LINES = "x lnN 1.1 1.2 - 0.9 0.8/1.3\ny lnN 1.2 - - - 1.1\n"
Y = "y lnN 1.2 - - - 1.1\n"


def quadrature(*factors):
    return math.exp(math.copysign(math.hypot(*map(math.log, factors)), factors[0] - 1))


def effects(card):
    spec = load(card).spec()
    factors = {
        (channel.name, sample.name, scale.parameter, side): scale[side]
        for channel in spec.channels
        for sample in channel.samples
        for scale in sample.scales
        for side in (1, 2)
    }
    return factors, set(spec.parameters), spec.constraints


@pytest.mark.parametrize(
    ("edit", "plain"),
    [
        ("add bkg|top b z lnN 0.9/1.2", LINES + "z lnN - - - 0.9/1.2 0.9/1.2"),
        ("add sig b x lnN 1.5", Y + "x lnN 1.1 1.2 1.5 0.9 0.8/1.3"),
        ("add sig * x lnN 1.5 overwrite", Y + "x lnN 1.5 1.2 1.5 0.9 0.8/1.3"),
        ("add bkg b x lnN 0.8 addq", Y + f"x lnN 1.1 1.2 - {quadrature(0.9, 0.8)} 0.8/1.3"),
        ("drop b.* * x", Y + "x lnN 1.1 - - - 0.8/1.3"),
        ("drop * a [xy]", "x lnN - - - 0.9 0.8/1.3\ny lnN - - - - 1.1"),
        ("drop * * z ifexists", LINES),
        ("rename x z", LINES.replace("x", "z")),
        ("rename z w ifexists", LINES),
        ("rename bkg * x z", Y + "x lnN 1.1 - - - 0.8/1.3\nz lnN - 1.2 - 0.9 -"),
        ("rename bkg a x y", "x lnN 1.1 - - 0.9 0.8/1.3\ny lnN 1.2 1.2 - - 1.1"),
        (
            "merge * * x y",
            f"x lnN {quadrature(1.1, 1.2)} 1.2 - 0.9 "
            f"{quadrature(0.8, 1 / 1.1)}/{quadrature(1.3, 1.1)}",
        ),
        (
            "split * b y u v 1.06 0.9/1.08",
            LINES.replace("- 1.1", "- -") + "u lnN - - - - 1.06\nv lnN - - - - 0.9/1.08",
        ),
        ("changepdf y lnU", LINES.replace("y lnN", "y lnU")),
        ("flip * * x p2n", Y + f"x lnN {1 / 1.1} {1 / 1.2} - 0.9 1.25/{1 / 1.3}"),
        ("flip * * x n2p", Y + f"x lnN 1.1 1.2 - {1 / 0.9} 0.8/1.3"),
    ],
)
def test_edit(edit, plain):
    factors, *rest = effects(f"kmax 2\n{COUNTING}{LINES}nuisance edit {edit}")
    plain_factors, *plain_rest = effects(COUNTING + plain)
    assert factors == approx(plain_factors)
    assert rest == plain_rest


def test_an_edit_acts_only_on_the_lines_above():
    card = COUNTING + "x1 lnN 1.1 - - - -\nk rateParam a bkg 2\nnuisance edit freeze x.*|k\n"
    found = parameters(load(card + "x2 lnN - 1.1 - - -"))
    assert [name for name in found if found[name].fixed] == ["x1", "k"]


def test_a_renamed_parameter_keeps_its_uses():
    lines = "k rateParam a bkg 1\nk param 1 0.1\nf rateParam b top 2*k k\ng group = k\n"
    edited = load(COUNTING + lines + "nuisance edit freeze k\nnuisance edit rename k m")
    plain = lines.replace("k r", "m r").replace("k p", "m p").replace("k k", "m m")
    assert edited.spec() == load(COUNTING + plain.replace("= k", "= m"), freeze="m").spec()


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ("remove * * x", "not an edit"),
        ("drop * x", "PROCESS CHANNEL NAME"),
        ("drop * * x quietly", "not the form of drop"),
        ("drop * * z", "no nuisance above this line matches 'z'.*ifexists"),
        ("drop top a x", "no process there matches 'top'"),
        ("drop *g * x", "not a regular expression"),
        ("add sig a x lnN 1.5", "addq or overwrite"),
        ("add sig a x lnN 0.5 addq", "opposite directions"),
        ("add sig a z gmN 3", "cannot add the type"),
        ("changepdf x shape", "cannot change from lnN to shape"),
        ("flip * * x", "no direction"),
        ("freeze z", "no parameter above this line"),
    ],
)
def test_a_faulty_edit(edit, words):
    with pytest.raises(hf.InputError, match=f"line 9: .*{words}"):
        load(f"{COUNTING}{LINES}nuisance edit {edit}")
