"""Template cards against Combine's formulas, written out one bin at a time."""

import numpy as np
import pytest
from pytest import approx

import histforge as hf
from histforge.spec import Gaussian, Poisson
from tests.datacards import (
    HISTOGRAMS,
    TEMPLATES,
    load,
    log_normal,
    parameters,
    rates,
    smooth_step,
    write_histograms,
)

POINTS = [(0, 0), (0.2, -0.3), (-0.8, 0.7), (1.4, -2.5), (3.5, 1.5)]


@pytest.fixture
def card(tmp_path):
    """Loads the lines below the header, with some histograms replaced."""

    def make(lines="", header=TEMPLATES, **histograms):
        write_histograms(tmp_path / "shapes.root", HISTOGRAMS | histograms)
        return load(header + lines, basedir=tmp_path)

    return make


def background(thetas, scales, logarithmic=False, mode=None, histograms=HISTOGRAMS):
    """Return the morphed background. `mode` is that of autoMCStats, if the channel has it."""
    nominal = np.array(histograms["bkg"], float)
    total, change, norm = nominal.sum(), 0.0, 1.0
    for name, theta, scale in zip(("tilt", "bump"), thetas, scales, strict=True):
        down, up = (np.array(histograms[f"bkg_{name}{side}"], float) for side in ("Down", "Up"))
        if mode != 2:
            norm *= log_normal(theta, (down.sum() / total) ** scale, (up.sum() / total) ** scale)
            down, up = down * total / down.sum(), up * total / up.sum()
        down, up = (np.log(s / nominal) if logarithmic else s - nominal for s in (down, up))
        x = scale * theta
        change += x / 2 * (up - down + (up + down) * smooth_step(x / min(1, *scales)))
    shape = nominal * np.exp(change) if logarithmic else np.maximum(nominal + change, 0)
    return norm * shape * (total / shape.sum() if logarithmic or mode is None else 1)


@pytest.mark.parametrize("scales", [(1, 1), (0.5, 2)])
@pytest.mark.parametrize("kind", ["shape", "shapeN"])
@pytest.mark.parametrize("mode", [None, 1, 2])
def test_morphing(card, kind, scales, mode, device):
    lines = f"tilt {kind} - {scales[0]}\nbump {kind} - {scales[1]}\n"
    workspace = card(lines + (f"a autoMCStats -1 0 {mode}" if mode else ""))
    for tilt, bump in POINTS:
        expected = background((tilt, bump), scales, kind == "shapeN", mode)
        found = rates(workspace, device, r=0, tilt=tilt, bump=bump)
        assert found == approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize("lines", ["", "tilt shape - 1\nbump shape - 1"])
def test_a_negative_bin_is_floored_and_the_rest_rescaled(card, lines):
    changed = {"bkg": [20, 12, -2]}
    expected = background((0, 0), (1, 1), histograms=HISTOGRAMS | changed)
    assert rates(card(lines, **changed), r=0) == approx(expected, abs=1e-6)


def test_a_count_where_all_templates_are_empty_leaves_the_fit_alone(card):
    empty = {"sig": [1, 4, 0], "bkg": [20, 12, 0]}
    fits = [hf.fit(card(data_obs=[22, 14, n], **empty).compile()) for n in (0, 1)]
    # The floor is a share of each process, so such a count pulls as one more event would.
    assert fits[0].values["r"] < fits[1].values["r"] < fits[0].values["r"] + 0.2


def test_the_rate_sets_the_yield_except_with_auto_mc_stats(card):
    header = TEMPLATES.replace("-1   -1", "7 36.3")
    assert rates(card(header=header), r=0).sum() == approx(36.3)
    assert rates(card("a autoMCStats -1", header), r=0).sum() == approx(36)


@pytest.mark.parametrize("more", ["", "a autoMCStats -1"])
def test_a_sideband_scales_a_template(card, more):
    found = rates(card(f"n gmN 9 - 4\n{more}"), r=0, n=4.5)
    assert found == approx(np.array(HISTOGRAMS["bkg"]) / 2)


def test_a_tiny_change_of_the_integral_is_ignored(card):
    workspace = card("tilt shape - 1", bkg_tiltUp=[21, 11, 4.03], bkg_tiltDown=[19, 13, 3.97])
    assert rates(workspace, r=0, tilt=3).sum() == approx(36)


def test_an_optional_shape_is_a_log_normal_where_it_has_no_template(card):
    workspace = card("tilt shape? 0.8/1.1 1")
    expected = background((0.9, 0), (1, 1)) + 1.1**0.9 * np.array(HISTOGRAMS["sig"])
    assert rates(workspace, tilt=0.9) == approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "reach"), [("shape", 4), ("shapeN", 7), ("shape?", 7), ("shapeN2", 7), ("shapeU", 1)]
)
def test_ranges(card, kind, reach):
    workspace = card(f"tilt {kind} - 1")
    assert parameters(workspace)["tilt"][2:4] == (-reach, reach)
    assert ("tilt" in workspace.spec().constraints) == (kind != "shapeU")


@pytest.mark.parametrize("edit", ["tilt new", "bkg a tilt new"])
def test_a_renamed_shape_keeps_its_templates(card, edit):
    workspace = card(f"tilt shape - 1\nnuisance edit rename {edit}")
    assert rates(workspace, r=0, new=1) == approx(HISTOGRAMS["bkg_tiltUp"], rel=1e-5)


def test_lookup_order_and_placeholders(tmp_path):
    (tmp_path / "card.txt").write_text(
        "shapes * * $ERA.root any/$PROCESS\nshapes sig * $ERA.root sig$MASS\n"
        "shapes * b $ERA.root $CHANNEL_$PROCESS\nshapes bkg b $ERA.root exact\nshapes * c FAKE\n"
        "bin a b c\nobservation -1 -1 9\nbin a a b b c\nprocess sig bkg sig bkg bkg\n"
        "process 0 1 0 1 1\nrate -1 -1 -1 -1 7\n"
    )
    names = ["any/data_obs", "sig125", "any/bkg", "b_data_obs", "b_sig", "exact", "sig125.5"]
    write_histograms(tmp_path / "2018.root", {name: [i] for i, name in enumerate(names, 1)})
    for mass, signal in ((125.0, 2), (125.5, 7)):
        workspace = hf.load_datacards(tmp_path / "card.txt", mass=mass, keywords={"ERA": 2018})
        assert [
            (channel.observed, *(sample.nominal for sample in channel.samples))
            for channel in workspace.spec().channels
        ] == [((1,), (signal,), (3,)), ((4,), (5,), (6,)), ((9,), (7,))]


WEIGHTED = {
    "data_obs": [110, 5, 2, 3],
    "sig": ([8, 4, 0.5, 1], [2, 0.5, 1, 1]),
    "bkg": ([100, 3, 1, 2], [5, 1.5, 2, 0]),
}


def test_auto_mc_stats_chooses_a_term_for_each_bin(card, device):
    workspace = card("norm lnN - 1.5\na autoMCStats 10", **WEIGHTED)
    spec = workspace.spec()
    terms = {name.removeprefix("prop_bina_"): spec.constraints[name] for name in spec.constraints}
    assert terms == {
        "norm": Gaussian(0, 1),
        "bin0": Gaussian(0, 1),  # 400 events.
        "bin1_bkg": Poisson(4, 4),
        "bin1_sig": Gaussian(0, 1),  # 64 events.
        "bin2_bkg": Gaussian(0, 1),  # The error exceeds the content.
        "bin2_sig": Gaussian(0, 1),
    }
    assert set(spec.groups["autoMCStats"]) == set(spec.constraints) - {"norm"}
    moved = {"bin0": -0.7, "bin1_bkg": 1.2, "bin1_sig": 0.5, "bin2_bkg": -0.1, "bin2_sig": 2}
    values = {f"prop_bina_{name}": value for name, value in moved.items()}
    assert rates(workspace, device, r=3, norm=1, **values) == approx(
        [
            3 * 8 + 1.5 * 100 - 0.7 * np.hypot(3 * 2, 1.5 * 5),
            3 * (4 + 0.5 * 0.5) + 1.5 * 3 * 1.2,
            3 * (0.5 + 2 * 1) + 1.5 * (1 - 0.1 * 2),
            3 * 1 + 1.5 * 2,
        ]
    )


def test_the_choice_counts_the_signal_on_request_at_its_starting_yield(card):
    def whole_bins(lines):
        return [j for j in range(4) if f"prop_bina_bin{j}" in parameters(card(lines, **WEIGHTED))]

    assert whole_bins("* autoMCStats 10") == [0]
    assert whole_bins("* autoMCStats 10 1") == [0, 1]
    assert whole_bins("* autoMCStats 10 1\nk extArg 0.1\nf rateParam a sig @0^2 k") == [0, 3]


def test_a_whole_bin_term_is_fitted_to_its_closed_form(card):
    fit = hf.fit(card("a autoMCStats 10", **WEIGHTED).compile(), fixed={"r": 2})
    total, sigma = 116, np.hypot(4, 5)
    root = max(np.roots([1, sigma + total / sigma, total - 110]))
    assert fit.values["prop_bina_bin0"] == approx(root, abs=1e-6)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("shapes.root", "other.root", "line 1: .*other.root: no such ROOT file"),
        ("shapes.root", "shapes.csv", "line 1: shapes from data frames"),
        ("$PROCESS ", "w:$PROCESS ", "line 1: .*parametric and unbinned shapes are not supported"),
        ("$PROCESS ", "$PROCESS$MASS ", r"line 1: \$MASS has no value"),
        ("$PROCESS ", "$ERA ", r"line 1: \$ERA has no value"),
        ("sig  bkg", "sig  bkgd", "line 1: .*no histogram 'bkgd'. Did you mean 'bkg'"),
        ("observation  -1", "observation 46", "line 3: the observation in 'a' is 46, but data_obs"),
        ("-1   -1", "-1 37", "line 7: the rate of process 'bkg' .* but its histogram has 36"),
        (" $PROCESS_$SYSTEMATIC", "", "line 8: line 1 has no pattern for the variations"),
        ("tilt shape - 1", "tilt shape 1 1", "line 8: .*no histogram 'sig_tiltDown'"),
        ("tilt shape - 1", "tilt shape? - 1/2", "line 8: .*both histograms and two numbers"),
        ("tilt shape - 1", "tilt shapeN - 1\nbump shape - 1", "line 8: 'bkg' has the shapeN"),
    ],
)
def test_a_faulty_card(card, old, new, message):
    with pytest.raises(hf.InputError, match=message):
        card(header=(TEMPLATES + "tilt shape - 1").replace(old, new))


@pytest.mark.parametrize(
    ("histograms", "message"),
    [
        ({"sig": [1, 2]}, "line 7: process 'sig' in channel 'a' has 2 bins, but the data have 3"),
        ({"bkg_tiltUp": [1, 2]}, "line 8: the Up histogram .* has 2 bins"),
        ({"bkg_tiltDown": [0, 0, 0]}, "line 8: the Down histogram .* has the integral 0"),
        ({"data_obs": [3, -1, 2]}, "line 3: data_obs in channel 'a' has a negative bin"),
    ],
)
def test_faulty_histograms(card, histograms, message):
    with pytest.raises(hf.InputError, match=message):
        card("tilt shape - 1", **histograms)
