import io
import json
import pickle

import numpy as np
import pandas as pd
import pyhf
import pytest
import torch
from numpy.testing import assert_allclose

import histforge as hf
from histforge import Yields
from tests.scanned import YIELDS, assert_same, background, numbers, patch, patchset
from tests.workspaces import counting, modifier, normsys, two_bin

BINS = {"CR": 1, "SR": 2}
ARRAY = [[2.0, 9.0, 6.0], [0.0, 4.0, 3.5], [0.5, 2.5, 0.0]]
CSV = "name,m1,CR,SR[0],SR[1]\na,300,2,9,6\nb,400,0,4,3.5\nc,400,0.5,2.5,0\n"
UNCERTAIN = Yields(
    yields={"SR": [4.0, 3.5], "CR": [1.0]}, uncertainties={"SR": [0.8, 0.0]}, norm_uncertainty=0.2
)


def read(text):
    return hf.load_signals(io.BytesIO(text.encode())).bind(BINS)


@pytest.mark.parametrize(
    "signals",
    [
        ARRAY,
        np.array(ARRAY),
        torch.tensor(ARRAY, requires_grad=True),
        {"SR": np.array(ARRAY)[:, 1:], "CR": np.array(ARRAY)[:, :1]},
        pd.read_csv(io.StringIO(CSV)),
        {name: {"yields": yields, "values": [1]} for name, yields in YIELDS.items()},
        [Yields(name=name, yields=yields) for name, yields in YIELDS.items()],
    ],
    ids=lambda signals: type(signals).__name__,
)
def test_every_form_of_yields_equals_the_patches(signals):
    assert_same(hf.scan(background(), signals), hf.scan(background(), patchset(background())))


@pytest.mark.parametrize(
    "text",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n"),
        "sep=;\n" + CSV.replace(",", ";").replace(".", ","),
        CSV.replace(",", "\t"),
        CSV.replace("\n", ",checked\n").replace("checked", "Remarks", 1),
        "My signals, 2027,,,\n\n" + CSV.replace("\n", ",,\n,,,,\n").replace("name", " Name "),
        CSV.replace("3.5", '"3,5"').replace("0.5", '"0,5"').replace("2.5", '"2,5"'),
        pd.read_csv(io.StringIO(CSV)).to_csv(),
        "name,m1,channel,bin,yield\na,300,CR,0,2\na,300,SR,1,6\na,300,SR,0,9\nb,400,SR,0,4\n"
        "b,400,SR,1,3.5\nb,400,CR,0,0\nc,400,CR,0,0.5\nc,400,SR,0,2.5\nc,400,SR,1,0\n",
    ],
)
def test_csv_is_read_as_spreadsheets_save_it(text):
    signals = read(text)
    assert signals.labels == ("m1",)
    assert [(p.name, p.values) for p in signals] == [("a", (300,)), ("b", (400,)), ("c", (400,))]
    assert [p.yields["CR"] + p.yields["SR"] for p in signals] == ARRAY


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CSV.replace("SR[1]", "SRR[1]"), "Did you mean 'SR'"),
        (CSV.replace("CR", "CRR"), "Did you mean 'CR'"),
        (CSV.replace("SR[1]", "SR[2]"), "none of the 2 bins"),
        (CSV.replace("SR[1]", "SR[0]"), "appears twice"),
        ("name,SR[1]\na,1\n", r"'SR\[0\]' is missing"),
        (CSV.replace("3.5", '"1,234"'), "line 3, column 'SR.1.'.*decimals or thousands"),
        (CSV.replace("3.5", "3,5"), "line 3: a cell has no heading"),
        (CSV.replace("3.5", ""), "empty"),
        (CSV.replace("c,", "a,"), "'a' appears 2 times"),
        ("name,channel,yield\na,CR,1\na,CR,2\n", "repeats a bin"),
        ("1,2,3\n", "header"),
        ("name,SR[0],SR[1],m1\na,1,2,300\n", "before the bins"),
        ('{"a": {"CR": 1}, "a": {"CR": 2}}', "'a' appears twice"),
        (json.dumps(background()), "not a signal"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(text, cause):
    with pytest.raises(hf.InputError, match=cause):
        read(text)


def test_a_row_of_totals_is_no_signal():
    with pytest.warns(hf.HistforgeWarning, match="line 5 is a total"):
        assert read(CSV + "Total,1100,2.5,15.5,9.5\n").names == ("a", "b", "c")


def test_yields_work_on_a_simplified_likelihood():
    inputs = {
        "observations": [36, 33],
        "background": [50, 48],
        "covariance": [[144, 13], [13, 256]],
    }
    wanted = hf.cls(hf.simplified("correlated_background", signal=[12, 15], **inputs)).observed
    document = {"kind": "correlated_background", **inputs}
    assert hf.scan(document, [[12, 15], [1, 2]])[0].cls.observed == pytest.approx(wanted)
    assert hf.prepare(document).cls([12, 15]).observed == pytest.approx(wanted)


def test_wrong_yields_are_a_status_and_a_wrong_array_is_an_error():
    points = {
        "a": {"SR": [1]},
        "b": {"SR": [1, "x"]},
        "d": {"SR": [np.nan, 1]},
    }
    causes = ["2 bins but 1", "finite", "finite"]
    assert all(c in r.status for c, r in zip(causes, hf.scan(background(), points), strict=True))
    with pytest.raises(hf.InputError, match="2 yields for 3 bins"):
        hf.scan(background(), np.ones((4, 2)))


def test_uncertainties_are_a_staterror_and_a_normsys():
    norm = normsys("norm", 0.8, 1.2)
    operations = patch({"SR": [4.0, 3.5]}, norm, modifier("own", "staterror", [0.8, 0]))
    wanted = hf.scan(background(), operations + patch({"CR": [1.0]}, norm), limits=True)
    array = hf.load_signals([[1, 4, 3.5]], uncertainties=[[0, 0.8, 0]], norm_uncertainty=0.2)
    table = read("CR[0],SR[0],SR[1],SR[0] unc,SR[1] unc,Norm uncertainty\n1,4,3.5,0.8,0,20%")
    for signals in (UNCERTAIN, array, table):
        assert_same(hf.scan(background(), signals, limits=True), wanted)


def test_signals_with_different_uncertainties_share_a_batch_and_change_nothing(device):
    rng, prepared = np.random.default_rng(0), hf.prepare(background(), device=device)
    points = [
        hf.Yields(
            name=f"point{index}",
            yields={"SR": rng.uniform(1, 12, 2), "CR": [index % 2]},
            uncertainties=[{}, {"SR": rng.uniform(0, 2, 2)}, {"SR": [0, 1]}][index % 3],
            norm_uncertainty=[0, 0.1, 0.3, 0][index % 4],
        )
        for index in range(12)
    ]
    for point, row in zip(points, hf.scan(prepared, points, limits=True, workers=1), strict=True):
        model = prepared.compile(point)
        cls, limit, excess = hf.cls(model), hf.upper_limit(model), hf.discovery(model)
        wanted = [cls.observed, *cls.expected, excess.z, limit.observed, *limit.expected]
        assert_allclose(numbers(row), wanted, rtol=1e-5, atol=1e-6)
        assert prepared.cls(point).observed == pytest.approx(cls.observed, rel=1e-6)


@pytest.mark.parametrize("drop", [(), ("CR",)])
def test_a_saved_patchset_is_valid_in_pyhf_and_gives_the_same_numbers(drop):
    signals = hf.load_signals(YIELDS, UNCERTAIN)
    saved = signals.to_patchset(background(), drop=drop)
    theirs = pyhf.PatchSet(saved.document)
    assert theirs.apply(pyhf.Workspace(background()), "m400_0").model().config.poi_name == "mu"
    assert_same(hf.scan(background(), saved), hf.scan(background(), signals, drop=drop))


@pytest.mark.filterwarnings("ignore:.*has a signal already")
def test_a_saved_patchset_replaces_a_signal_as_the_scan_does():
    signals = hf.load_signals({"m1.5": {"SR": [3, 9]}})
    saved = signals.to_patchset(two_bin())
    assert saved["m1p5"].values == (1.5,)
    assert_same(hf.scan(two_bin(), saved), hf.scan(two_bin(), signals))


def test_the_commands_list_bins_and_write_a_patchset(command, save, tmp_path):
    workspace = save(background())
    listed = json.loads(command("bins", workspace).stdout)
    assert {entry["channel"]: entry["bins"] for entry in listed} == BINS
    assert "SR[1]" in command("bins", workspace, "--table").stdout
    template = command("bins", workspace, "--csv").stdout
    (tmp_path / "yields.csv").write_text(template.replace("0,0,0", "2,9,6"))
    saved = json.loads(command("make-patchset", workspace, tmp_path / "yields.csv").stdout)
    assert_same(hf.scan(workspace, saved), hf.scan(workspace, YIELDS["m300_0"]))


def test_a_prepared_background_answers_as_the_patched_workspace_does(device):
    prepared = pickle.loads(pickle.dumps(hf.prepare(background(), device=device)))
    assert prepared.bins == BINS
    for yields, flat in zip(YIELDS.values(), ARRAY, strict=True):
        model = hf.load(background()).patch(patch(yields)).compile(device=device)
        for signal in (yields, flat, patch(yields)):
            assert prepared.cls(signal).observed == pytest.approx(hf.cls(model).observed, rel=1e-6)
        assert_allclose(prepared.upper_limit(yields).expected, hf.upper_limit(model).expected, 1e-5)
        assert prepared.discovery(yields).z == pytest.approx(hf.discovery(model).z, abs=1e-5)
    wanted = hf.cls(prepared.compile(UNCERTAIN)).observed
    assert prepared.cls(UNCERTAIN).observed == pytest.approx(wanted, rel=1e-6)
    nothing = {"SR": [0, 0]}
    assert prepared.cls(nothing).observed == 1
    assert prepared.upper_limit(nothing).observed == np.inf
    assert prepared.discovery(nothing).z == 0


@pytest.mark.parametrize("data", ["observed", "prefit", "postfit"])
def test_the_profiled_nll_matches_pyhf(data):
    theirs = pyhf.Workspace(background())
    model = theirs.model(patches=[patch(YIELDS["m300_0"])])
    counts, start = theirs.data(model), model.config.suggested_init()
    start[model.config.poi_index] = 0
    if data != "observed":
        fitted = pyhf.infer.mle.fixed_poi_fit(0, counts, model)
        counts = model.expected_data(np.array(start) if data == "prefit" else fitted)
    fits = [
        pyhf.infer.mle.fixed_poi_fit(mu, counts, model, return_fitted_val=True) for mu in (0, 2)
    ]
    prepared = hf.prepare(background())
    ours = prepared.nll(YIELDS["m300_0"], [0, 2], data=data)
    assert_allclose(ours, [twice / 2 for _, twice in fits], atol=5e-3)
    assert prepared.nll({"SR": [0, 0]}, data=data) == pytest.approx(ours[0])


@pytest.mark.parametrize("observed", [(22, 7), (35, 14), (9, 0)], ids=["even", "excess", "deficit"])
def test_the_gradient_of_the_limits_matches_finite_differences(observed, device):
    prepared, yields = hf.prepare(background(observed), device=device), np.array([0.0, 4.0, 3.5])

    def signal(flat):
        by_channel = {"CR": flat[:1], "SR": flat[1:]}
        return Yields(yields=by_channel, uncertainties={"SR": 0.2 * flat[1:]}, norm_uncertainty=0.1)

    def limits(flat):
        limit = hf.upper_limit(prepared.compile(signal(flat)), quantiles=[0.84])
        return np.array([limit.observed, *limit.expected])

    found = prepared.limit_gradient(signal(yields), quantile=0.84)
    ours = [each["CR"] + each["SR"] for each in (found.observed_gradient, found.expected_gradient)]
    steps = [(limits(yields + h) - limits(yields - h)) / 0.06 for h in 0.03 * np.eye(3)]
    assert_allclose([found.observed, found.expected], limits(yields), rtol=1e-5)
    assert_allclose(ours, np.transpose(steps), rtol=2e-3, atol=2e-5)


@pytest.mark.filterwarnings("ignore:.*has a signal already")
def test_the_gradient_with_no_event_is_that_of_three_events():
    found = hf.prepare(counting([1, 1], [0.2, 0.4], [0, 0])).limit_gradient({"SR": [2.0, 1.0]})
    assert found.observed == pytest.approx(np.log(20) / 3, rel=1e-3)
    assert found.observed_gradient["SR"] == pytest.approx([-np.log(20) / 9] * 2, rel=2e-3)


@pytest.mark.filterwarnings("ignore:.*has a signal already")
def test_the_gradient_of_a_counting_experiment_is_minus_limit_over_yield():
    found = hf.prepare(counting([1], [50], [55])).limit_gradient({"SR": 8.0})
    assert found.observed_gradient["SR"][0] == pytest.approx(-found.observed / 8, rel=1e-5)
    assert found.to_dict()["gradient_exp"]["SR"] == [pytest.approx(-found.expected / 8, rel=1e-5)]
