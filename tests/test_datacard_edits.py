"""Each `nuisance edit` against the card that one would write without it."""

import io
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
        ("add sig a x lnN 1.0/1.0 overwrite", Y + "x lnN - 1.2 - 0.9 0.8/1.3"),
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
    card = COUNTING + "x1 lnN 1.1 - - - -\nk rateParam a bkg 2\nnuisance edit freeze x.*\n"
    found = parameters(load(card + "x2 lnN - 1.1 - - -"))
    assert [name for name in found if found[name].fixed] == ["x1"]


def test_a_pattern_that_matches_a_free_parameter_freezes_no_nuisance():
    with pytest.warns(hf.HistforgeWarning, match="'x' is not frozen"):
        found = parameters(
            load(COUNTING + LINES + "xk rateParam a bkg 2\nnuisance edit freeze x.*")
        )
    assert [name for name in found if found[name].fixed] == ["xk"]


def test_a_plus_in_a_channel_stands_for_itself():
    card = COUNTING.replace(" b ", " W+j1 ").replace(" b ", " W+j1 ").replace(" b\n", " W+j1\n")
    edited = effects(card + LINES + "nuisance edit drop * W+j.* x ifexists")
    assert edited == effects(card + "x lnN 1.1 1.2 - - -\n" + Y)


def test_a_renamed_parameter_keeps_its_uses():
    lines = "k param 1 0.1\nf rateParam b top 2*k k\ng group = k\n"
    edited = load(COUNTING + lines + "nuisance edit freeze k\nnuisance edit rename k m")
    plain = lines.replace("k p", "m p").replace("k k", "m m")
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
        ("rename * * x y", "erase the entry that 'y' has"),
        ("merge * * x [xy]", "Combine would erase it"),
        ("split * * x x z 1.1 1.1", "Combine would erase it"),
        ("add sig a z shape 1", "Combine ignores"),
        ("add sig b x lnU 1.2", "already a lnN"),
        ("drop b|bkg * x", "would miss 'bkg'"),
        ("freeze z", "no parameter above this line"),
    ],
)
def test_a_faulty_edit(edit, words):
    with pytest.raises(hf.InputError, match=f"line 9: .*{words}"):
        load(f"{COUNTING}{LINES}nuisance edit {edit}")


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ("x lnN - 0.7/1.0 - - -\nnuisance edit add bkg a x lnN 1.3 addq", "as 1/1.3"),
        ("k rateParam a bkg 1\nk param 1 0.1\nnuisance edit rename k m", "does not rename"),
        ("x shape 1 - - - -\nnuisance edit merge * * y x", "'x' is a shape"),
        ("x shape 1 - - - -\nnuisance edit split * * x y z 0.6 0.8", "'x' is a shape"),
        ("x shape 1 - - - -\ny shape 1 - - - -\nnuisance edit rename x y", "of 'x' twice"),
        ("x shape 1 - - - -\nnuisance edit rename x y\nnuisance edit rename y z", "renamed twice"),
        ("k rateParam a b?g 1", "no process matches"),
    ],
)
def test_what_combine_would_silently_read_otherwise_is_refused(lines, words):
    with pytest.raises(hf.InputError, match=words):
        load(COUNTING + lines)


def test_the_definitions_that_hold_are_those_of_combine():
    lines = (
        "u rateParam a bkg 1\nk rateParam b bkg 2 [0,5]\nk rateParam a bkg 3 [1,4]\n"
        "c extArg 1 [const]\nc extArg 2 [const]\nf rateParam b top @0 c"
    )
    with pytest.warns(hf.HistforgeWarning, match="line 10: this extArg is replaced"):
        found = parameters(load(COUNTING + lines))
    assert (found["k"][1:4], found["c"].init) == ((3, 1, 4), 2)


ONE_CHANNEL = "observation 9\nbin c c\nprocess sig bkg\nprocess 0 1\nrate 1 8\nx lnN 1.1 1.4\n"


def joined(first, second):
    cards = io.StringIO(COUNTING + LINES + first), io.StringIO(ONE_CHANNEL + second)
    return hf.load_datacards(*cards).spec()


@pytest.mark.parametrize(
    ("first", "second", "names"),
    [
        ("nuisance edit rename x z", "nuisance edit rename x z", {"z"}),
        ("nuisance edit rename * * x z", "", {"x"}),
        ("nuisance edit drop bkg a x", "nuisance edit rename bkg * x z", {"z"}),
        ("nuisance edit freeze x", "nuisance edit add bkg * x lnN 1.2 addq", {"x"}),
    ],
)
def test_edits_that_mean_the_same_in_the_joined_card(first, second, names):
    assert joined(first, second).channels[2].samples[1].parameters == names


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ("nuisance edit rename x z", "", "line 9: .*another effect on 'x'"),
        ("nuisance edit changepdf x lnU", "", "another effect on 'x'"),
        ("nuisance edit freeze x.*", "x2 lnN - 1.1", "another effect on 'x2'"),
        ("", "nuisance edit drop bkg c x ifexists", "line 7: .*another effect on 'x'"),
        ("nuisance edit drop * * z ifexists\nz lnN 1.1 - - - -", "", "another effect on 'z'"),
        ("nuisance edit drop sig a y\nnuisance edit add sig a y lnN 2", "", "there 'y' already"),
        ("y lnN - 1.1 - - -", "", "line 9: combineCards.py keeps only this 'y'"),
    ],
)
def test_edits_that_mean_something_else_in_the_joined_card(first, second, words):
    with pytest.raises(hf.InputError, match=words):
        joined(first, second)


def test_the_last_card_gives_an_extarg_its_value():
    with pytest.warns(hf.HistforgeWarning, match="extArg is replaced"):
        spec = joined("c extArg 1 [const]\nf rateParam a bkg @0 c", "c extArg 0.8 [const]")
    assert [each.init for each in spec.parameters if each.name == "c"] == [0.8]
