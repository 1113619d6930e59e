"""Cards with no data, whose expected background stands in for them."""

import pytest
from pytest import approx

import histforge as hf
from tests.datacards import COUNTING, HISTOGRAMS, TEMPLATES, load, write_histograms

LINES = "x lnN - 1.2 - 1.1 -\nk rateParam a bkg 2 [1,3]\nn gmN 16 - - - - 0.5\n"


def blinded(text, **options):
    with pytest.warns(hf.HistforgeWarning, match="is blinded"):
        return load(text, **options)


@pytest.fixture
def no_data(tmp_path):
    histograms = {name: each for name, each in HISTOGRAMS.items() if name != "data_obs"}
    write_histograms(tmp_path / "shapes.root", histograms)
    return tmp_path


def test_the_background_stands_for_the_data():
    workspace = blinded(COUNTING.replace("observation  12   30\n", "") + LINES)
    assert [channel.observed for channel in workspace.spec().channels] == [(20,), (28,)]
    limit = hf.upper_limit(workspace.compile())
    assert limit.observed == approx(limit.expected[2])


@pytest.mark.parametrize("kind", ["prefit", "postfit"])
def test_a_blinded_card_has_the_prefit_limits_of_one_with_data(kind):
    card = COUNTING + "x lnN - 1.2 - 1.1 -"
    expected = hf.upper_limit(load(card).compile(), expected="prefit").expected
    model = blinded(card.replace("observation", "#")).compile()
    assert hf.upper_limit(model, expected=kind).expected == approx(expected)


@pytest.mark.parametrize("word", ["OBSERVATION", "observations", "observed", "Obs", "data"])
def test_a_slip_in_the_keyword_does_not_blind_a_card(word):
    with pytest.raises(hf.InputError, match=r"line 2: .* Write observation"):
        load(COUNTING.replace("observation", word))


def test_other_channels_keep_their_data():
    spec = blinded(COUNTING.replace("12   30", "-1   30")).spec()
    assert [channel.observed for channel in spec.channels] == [(10,), (30,)]


@pytest.mark.parametrize(
    "card",
    [
        TEMPLATES,
        TEMPLATES.replace("observation  -1\n", ""),
        TEMPLATES.replace("shapes * *", "shapes sig * shapes.root sig\nshapes bkg *"),
    ],
    ids=["minus one", "no observation", "no shapes line"],
)
def test_templates_with_no_data_obs(no_data, card):
    (channel,) = blinded(card + "tilt shape1 - 1", basedir=no_data).spec().channels
    assert channel.observed == approx(HISTOGRAMS["bkg"])
    assert [morph.parameter for morph in channel.samples[1].morphs] == ["tilt"]


@pytest.mark.parametrize(
    "card",
    [
        TEMPLATES.replace("observation  -1", "observation  45"),
        "shapes data_obs * shapes.root data_obs\n" + TEMPLATES,
    ],
)
def test_data_that_the_card_promises_must_exist(no_data, card):
    with pytest.raises(hf.InputError, match="data_obs"):
        load(card, basedir=no_data)
