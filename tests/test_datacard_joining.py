"""Joined cards, signal strengths, masks and frozen parameters."""

import io
import json

import pytest
from pytest import approx

import histforge as hf
from tests.datacards import (
    COUNTING,
    HISTOGRAMS,
    TEMPLATES,
    load,
    parameters,
    rates,
    write_histograms,
)

FIRST = COUNTING + "lumi lnN 1.1 1.1 1.1 1.1 1.1\nk rateParam b top 1 [0,5]\nexp group = lumi\n"
CONTROL = """\
bin c
observation 70
bin c
process top
process 1
rate 50
lumi lnN 1.2
own lnN 1.05
k rateParam * * 2
exp group = own
"""
BY_HAND = """\
bin          a    b    c
observation  12   30   70
bin          a    a    b    b    b    c
process      sig  bkg  sig  bkg  top  top
process      0    1    0    1    2    2
rate         3    10   1    20   8    50
lumi lnN     1.1  1.1  1.1  1.1  1.1  1.2
own  lnN     -    -    -    -    -    1.05
k rateParam * top 1 [0,5]
exp group = lumi own
"""
TWO_SIGNALS = COUNTING.replace("sig  bkg  sig", "ggH  bkg  qqH")


def test_joined_cards_are_the_card_written_by_hand():
    joined = hf.load_datacards((".", io.StringIO(FIRST)), (".", io.StringIO(CONTROL)))
    assert joined.spec() == load(BY_HAND).spec()


def test_labels(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m=1.txt").write_text(FIRST)
    (tmp_path / "control.txt").write_text(CONTROL)

    def channels(*cards):
        return [channel.name for channel in hf.load_datacards(*cards).spec().channels]

    assert channels("m=1.txt") == ["a", "b"]
    assert channels("m=1.txt", "control.txt") == ["ch1_a", "ch1_b", "ch2"]
    assert channels("sr=m=1.txt", ".=control.txt") == ["sr_a", "sr_b", "c"]


def test_each_card_keeps_its_folder_and_may_share_a_shape_with_a_log_normal(tmp_path):
    write_histograms(tmp_path / "shapes.root", HISTOGRAMS)
    (tmp_path / "card.txt").write_text(TEMPLATES + "tilt shape - 1")
    joined = hf.load_datacards(tmp_path / "card.txt", io.StringIO(CONTROL + "tilt lnN 1.5"))
    assert rates(joined, r=0, tilt=1) == approx([*HISTOGRAMS["bkg_tiltUp"], 150], rel=1e-5)
    assert parameters(joined)["tilt"].high == 7


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (FIRST, "two cards have a channel called 'a'"),
        (CONTROL.replace("process 1", "process 0"), "a signal in one card"),
        (CONTROL.replace("lumi lnN", "lumi lnU"), "line 7: 'lumi' has another constraint"),
    ],
)
def test_cards_that_disagree(second, message):
    with pytest.raises(hf.InputError, match=message):
        hf.load_datacards((".", io.StringIO(FIRST)), (".", io.StringIO(second)))


def test_a_strength_for_each_signal(device):
    model = load(TWO_SIGNALS, split_signals=True).compile(device=device)
    assert model.poi == "r_ggH"
    assert hf.fit(model).values == approx({"r_ggH": (12 - 10) / 3, "r_qqH": 30 - 28}, abs=1e-6)
    named = load(TWO_SIGNALS, split_signals={"q.*": "vbf"})
    assert named.spec().poi == "vbf"
    assert set(parameters(named)) == {"vbf"}
    assert rates(named, vbf=2) == approx([13, 30])


def test_a_masked_channel_is_not_read():
    card = "shapes * * FAKE\nshapes * c absent.root w:$PROCESS\n" + BY_HAND
    assert hf.upper_limit(load(card, masks="c").compile()).observed == approx(
        hf.upper_limit(load(FIRST).compile()).observed
    )


@pytest.mark.parametrize(
    ("options", "fixed"),
    [({"freeze": ["k", "o.*"]}, {"k", "own"}), ({"freeze_groups": "exp"}, {"lumi", "own"})],
)
def test_freezing(options, fixed):
    assert set(hf.fit(load(BY_HAND, **options).compile()).fixed) == fixed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "lumy"}, "Did you mean 'lumi'"),
        ({"freeze_groups": "theory"}, "no group matches"),
        ({"masks": "d"}, "no channel matches"),
        ({"masks": "*"}, "every channel is masked"),
        ({"split_signals": {"top": "mu"}}, "no signal process matches"),
        ({"split_signals": {"sig": "1"}}, "not the name of a signal strength"),
        ({"keywords": {"MASS": 1}}, "not a free keyword"),
        ({"mass": float("nan")}, "the mass is nan"),
    ],
)
def test_faulty_options(options, message):
    with pytest.raises(hf.InputError, match=message):
        load(BY_HAND, **options)


def test_the_command_line(command, tmp_path):
    for name, text in (("first", FIRST), ("control", CONTROL)):
        (tmp_path / name).write_text(text)
    joined = (tmp_path / "first", "--with-card", f"cr={tmp_path / 'control'}", "--split-signals")
    result = command("limit", *joined, "--fix", "exp", "--mask", "ch1_b")
    expected = hf.upper_limit(load(BY_HAND, masks="b", freeze_groups="exp").compile())
    assert json.loads(result.stdout)["limit_obs"] == approx(expected.observed)
    refused = command("limit", stdin=COUNTING + "x discrete")
    assert refused.exit_code == 1
    assert "line 7" in refused.stderr
