import csv
import io
import json
import math
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyhf
import pytest
from numpy.testing import assert_allclose

import histforge as hf
from histforge.scanning import batch
from tests.scanned import EXAMPLES, YIELDS, assert_same, background, numbers, patch, patchset
from tests.workspaces import modifier, normsys, two_bin

VARIED = {
    "plain": patch(YIELDS["m300_0"]),
    "own_systematic": patch(YIELDS["m400_0"], normsys("theory", 0.7, 1.3)),
    "shared": patch(
        YIELDS["m400_0"], normsys("jes", 0.9, 1.2), modifier("st", "staterror", [1, 1])
    ),
    "no_control": [*patch(YIELDS["m400_0"]), {"op": "remove", "path": "/channels/0"}],
    "no_other": [*patch(YIELDS["m300_0"]), {"op": "remove", "path": "/channels/1/samples/1"}],
}


@pytest.fixture(scope="module")
def grid():
    return hf.scan(EXAMPLES / "background.json", EXAMPLES / "patchset.json", limits=True, workers=1)


def test_points_with_other_channels_and_parameters_match_single_calls(device):
    workspace = hf.load(background())
    result = hf.scan(workspace, VARIED, limits=True, device=device)
    assert [row.name for row in result] == list(VARIED)
    for row in result:
        model = workspace.patch(VARIED[row.name]).compile(device=device)
        cls, limit, excess = hf.cls(model), hf.upper_limit(model), hf.discovery(model)
        wanted = [cls.observed, *cls.expected, excess.z, limit.observed, *limit.expected]
        assert_allclose(numbers(row), wanted, rtol=1e-5, atol=1e-6)
        assert row.p0 == pytest.approx(excess.p0, rel=1e-5)


def test_cls_matches_pyhf():
    for row in hf.scan(background(), YIELDS, mu=1.5):
        theirs = pyhf.Workspace(background())
        model = theirs.model(patches=[patch(YIELDS[row.name])])
        observed, band = pyhf.infer.hypotest(
            1.5, theirs.data(model), model, return_expected_set=True
        )
        assert_allclose([row["CLs_obs"], *row["CLs_exp"]], [observed, *band], rtol=2e-3)


@pytest.mark.parametrize("options", [{"expected": "prefit"}, {"statistic": "q"}])
def test_statistical_options_mean_what_they_do_in_single_calls(options):
    row = hf.scan(background(), YIELDS, limits=True, cl=0.9, quantiles=[0.3], **options)["m400_0"]
    model = hf.load(background()).patch(patch(YIELDS["m400_0"])).compile()
    cls, limit = hf.cls(model, **options), hf.upper_limit(model, 0.9, quantiles=[0.3], **options)
    assert_allclose([row.cls.observed, *row.cls.expected], [cls.observed, *cls.expected], rtol=1e-5)
    assert_allclose(
        [row.limit.observed, *row.limit.expected], [limit.observed, *limit.expected], 1e-5
    )


def test_bad_points_get_a_status_and_leave_the_others_alone(tmp_path, save):
    for name, yields in YIELDS.items():
        save(patch(yields), f"patch.{name}.json")
    (tmp_path / "patch.cut.json").write_text('[{"op": "add", ')
    save([{"op": "remove", "path": "/channels/7"}], "patch.astray.json")
    save([], "patch.empty.json")
    save(patch({"SR": [0.0, 0.0]}), "patch.zeros.json")
    unscaled = {"name": "signal", "data": [1.0, 2.0], "modifiers": []}
    save([patch({"SR": [1.0, 2.0]})[0] | {"value": unscaled}], "patch.unscaled.json")
    save(patch({"SR": [1.0]}), "patch.short.json")
    fixed = {"name": "mu_top", "fixed": True}
    setting = {"op": "add", "path": "/measurements/0/config/parameters/-", "value": fixed}
    save([*patch({"CR": [-1e9]}), setting], "patch.negative.json")
    result = hf.scan(background(), tmp_path, limits=True)
    reasons = {row.name: row.status for row in result.failed}
    wanted = {"cut": "JSON", "astray": "/channels/7", "unscaled": "POI", "short": "bins"}
    assert reasons.keys() == {*wanted, "negative"}
    assert all(part in reasons[name] for name, part in wanted.items())
    for row in (result["empty"], result["zeros"]):
        assert (row.status, row["CLs_obs"], row["limit_obs"], row.z) == ("ok", 1, None, 0)
    assert all(row["CLs_obs"] is None and row.limit is None for row in result.failed)
    assert_same([result[name] for name in YIELDS], hf.scan(background(), YIELDS, limits=True))


def test_a_batch_too_large_for_memory_is_halved_with_its_model_released(monkeypatch):
    real, models = batch.computed_rows, []

    def cramped(model, *arguments):
        assert not any(alive() for alive in models)
        if model.members > 1:
            model.itself = model
            models.append(weakref.ref(model))
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")
        return real(model, *arguments)

    whole = hf.scan(background(), YIELDS, workers=1)
    monkeypatch.setattr(batch, "computed_rows", cramped)
    assert_same(hf.scan(background(), YIELDS, workers=1), whole)
    assert models


def test_a_device_that_has_died_is_tried_once(monkeypatch):
    attempts = []

    def dead(*arguments):
        attempts.append(arguments)
        raise RuntimeError("CUDA error: unspecified launch failure")

    monkeypatch.setattr(batch, "computed_rows", dead)
    with pytest.raises(hf.FitError, match="launch failure"):
        hf.scan(background(), YIELDS, workers=1)
    assert len(attempts) == 1


def test_batches_workers_and_executors_change_nothing(grid):
    files = (EXAMPLES / "background.json", EXAMPLES / "patchset.json")
    assert_same(hf.scan(*files, limits=True, workers=2, batch_size=10), grid)
    with ThreadPoolExecutor(2) as threads:
        assert_same(hf.scan(*files, limits=True, executor=threads, batch_size=14), grid)


def test_a_wrong_digest_stops_the_scan_unless_waived():
    stale = patchset(background((23, 7)))
    with pytest.raises(hf.DigestError):
        hf.scan(background(), stale)
    assert_same(hf.scan(background(), stale, verify=False), hf.scan(background(), YIELDS))


def test_dropping_a_channel_equals_removing_it_by_a_patch():
    removal = [{"op": "remove", "path": "/channels/0"}]
    wanted = hf.scan(background(), {n: patch(y) + removal for n, y in YIELDS.items()})
    for signals in (YIELDS, patchset(background())):
        assert_same(hf.scan(background(), signals, drop=["CR"]), wanted)
        assert_same(hf.scan(background(), signals, patches=[removal]), wanted)
    with pytest.raises(hf.InputError, match="Did you mean 'CR'"):
        hf.scan(background(), YIELDS, drop=["CRR"])


def test_yields_replace_a_signal_that_is_there_unless_they_have_their_own_poi():
    with pytest.warns(hf.HistforgeWarning, match="replace 'signal'"):
        (row,) = hf.scan(two_bin(), {"SR": [6, 5.5]})
    assert row.cls.observed == pytest.approx(hf.cls(hf.load(two_bin()).compile(), 0.5).observed)
    (row,) = hf.scan(two_bin(), {"SR": [6, 0]}, poi="mu_new")
    assert row.cls.poi == "mu_new"


def test_an_absent_gpu_is_an_error():
    with pytest.raises(hf.InputError, match="absent"):
        hf.scan(background(), YIELDS, device="cuda:99")


def test_every_form_of_the_table_agrees(grid, tmp_path):
    grid.save(tmp_path / "scan.json")
    assert hf.load_scan(tmp_path / "scan.json") == hf.load_scan(grid.to_dict()) == grid
    assert pickle.loads(pickle.dumps(grid)) == grid
    assert grid["m400_100"] is grid[400, 100] is grid[4]
    frame, lines = grid.to_dataframe(), list(csv.DictReader(io.StringIO(grid.to_csv())))
    assert list(frame["m_light"]) == [row.values[1] for row in grid]
    wanted = [row.limit.expected[1] for row in grid]
    assert [float(line["limit_exp_minus1"]) for line in lines] == wanted
    assert list(frame["limit_exp_minus1"]) == wanted


def test_names_stay_text():
    result = hf.scan(background(), {"=cmd|<b>": YIELDS["m400_0"]})
    assert result.to_csv().splitlines()[1].startswith("'=cmd")
    assert "<b>" not in result._repr_html_()


def test_a_limit_that_does_not_exist_survives_saving(tmp_path):
    points = {"hidden": patch(YIELDS["m400_0"], normsys("off", 0.0, 2.0))}
    result = hf.scan(background(), points, limits=True, output=tmp_path / "out.json")
    assert result[0].ok and result[0]["limit_obs"] is None
    assert hf.load_scan(tmp_path / "out.json")[0].limit.observed == math.inf


def test_cross_sections_scale_the_limits(tmp_path):
    (tmp_path / "xs.csv").write_text("m1;Cross section\n300;0,5\n400;0,125\n")
    by_name = {"m300_0": 0.5, "m400_0": 0.125, "m400_100": 0.125}
    by_mass = {300: 0.5, 400: 0.125}
    for given in (by_name, by_mass, lambda m1, _: by_mass[m1], tmp_path / "xs.csv"):
        for row in hf.scan(background(), patchset(background()), cross_sections=given):
            assert row["xsec_limit_obs"] == by_name[row.name] * row.limit.observed
    with pytest.warns(hf.HistforgeWarning, match="2 points have no cross section"):
        hf.scan(background(), YIELDS, cross_sections={300: 1.0})
    with pytest.raises(hf.InputError, match="above 0"):
        hf.scan(background(), YIELDS, cross_sections={300: -1.0})


def test_stored_rows_are_reused_until_their_inputs_change(tmp_path):
    output = tmp_path / "out.json"
    first = hf.scan(background(), YIELDS, output=output)
    rows = json.loads(output.read_text())
    for row in rows:
        row["mu_hat"] = 77.0
    output.write_text(json.dumps(rows))
    changed = YIELDS | {"m400_0": {"SR": [4.0, 3.6]}}
    with pytest.warns(hf.HistforgeWarning, match="1 stored rows"):
        second = hf.scan(background(), changed, output=output)
    assert [row.cls.best == 77 for row in second] == [True, False, True]
    assert second[1].cls.observed < first[1].cls.observed
    for document, mu in ((background((23, 7)), 1.0), (background((23, 7)), 2.0)):
        with pytest.warns(hf.HistforgeWarning, match="3 stored rows"):
            found = hf.scan(document, changed, mu=mu, output=output)
        assert found == hf.scan(document, changed, mu=mu)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("out.json", '{"channels": []}', "not overwritten"),
        ("out.csv", "name,SR[0]\na,1\n", "not overwritten"),
        ("out.json", '[{"format_version": 2}]', "format version 2"),
    ],
)
def test_a_file_that_is_no_known_scan_is_not_overwritten(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    with pytest.raises(hf.InputError, match=cause):
        hf.scan(background(), YIELDS, output=tmp_path / name)
    assert (tmp_path / name).read_text() == text


def test_a_killed_scan_resumes_to_the_same_table(tmp_path, command, monkeypatch):
    from histforge.scanning import running

    files = [EXAMPLES / "background.json", EXAMPLES / "patchset.json"]
    arguments = ["scan", *files, "--workers", "1", "--batch-size", "9", "-o"]
    script = (
        "import os, sys; from histforge.cli import main; from histforge.scanning import running\n"
        "real = running.compute_rows\n"
        "def compute(b, s, points):\n"
        "    if points[0].name == 'm700_100': os.kill(os.getpid(), 9)\n"
        "    return real(b, s, points)\n"
        "running.compute_rows = compute; main()"
    )
    killed = subprocess.run([sys.executable, "-c", script, *arguments, tmp_path / "a.json"])
    assert killed.returncode == -9
    with (tmp_path / "a.json.partial").open("a") as journal:
        journal.write('[{"format_version": 1, "na')
    command(*arguments, tmp_path / "b.json")
    fitted, real = [], running.compute_rows
    monkeypatch.setattr(running, "compute_rows", lambda *a: fitted.extend(a[2]) or real(*a))
    assert command(*arguments, tmp_path / "a.json").exit_code == 0
    assert len(fitted) == 9
    assert (tmp_path / "a.json").read_text() == (tmp_path / "b.json").read_text()
    assert not (tmp_path / "a.json.partial").exists()


def test_a_dask_worker_can_be_killed_part_way(grid, monkeypatch):
    import os
    from contextlib import nullcontext

    from distributed import Client, LocalCluster

    from histforge.scanning import scan as module

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster) as client:
        victims = list(client.run(os.getpid).values())[:1]

        def kill_once_under_way(count):
            if count and victims:
                os.kill(victims.pop(), 9)

        monkeypatch.setattr(module, "progress_bar", lambda *_: nullcontext(kill_once_under_way))
        files = (EXAMPLES / "background.json", EXAMPLES / "patchset.json")
        found = hf.scan(*files, limits=True, scheduler=cluster.scheduler_address, batch_size=4)
    assert not victims
    assert_same(found, grid)


def test_contours_lie_where_the_limit_is_one():
    prepared = hf.prepare(background())
    limit = prepared.upper_limit({"SR": [1.0, 1.0]})
    masses = [(x, y) for x in range(11) for y in range(5)]
    yields = np.array([[1.0, 1.0]]) * np.exp([[4 - 0.3 * x - 0.1 * y] for x, y in masses])
    signals = hf.load_signals({"SR": yields}, values=masses, labels=["a", "b"])
    lines = hf.contours(hf.scan(prepared, signals, workers=1), "a", "b").lines
    wanted = {"observed": limit.observed, "expected": limit.expected[2], "plus1": limit.expected[3]}
    for curve, strength in wanted.items():
        ((x, y),) = (np.array(piece).T for piece in lines[curve])
        assert_allclose(4 - 0.3 * x - 0.1 * y, math.log(strength), atol=0.01)


def test_the_plot_draws_on_given_axes_and_refuses_what_is_no_plane(grid):
    from matplotlib.figure import Figure

    for colour in (False, True):
        ax = Figure().add_subplot()
        assert hf.plot.exclusion(grid, "m_heavy", lambda a, b: a - b, colour=colour, ax=ax) is ax
        assert ax.get_xlabel() == "m_heavy"
        assert {"Observed", "Expected", "Expected ±1σ"} <= set(ax.get_legend_handles_labels()[1])
        ax.figure.savefig(io.BytesIO())
    for options, cause in (
        ({"x": "m_hevy"}, "Did you mean 'm_heavy'"),
        ({"y": 0}, "are both at"),
        ({"where": {"m_light": 0}}, "do not span a plane"),
    ):
        with pytest.raises(hf.InputError, match=cause):
            hf.plot.exclusion(grid, **options)


def test_the_commands_lead_from_files_to_a_plot(command, tmp_path, grid):
    files = (EXAMPLES / "background.json", EXAMPLES / "patchset.json")
    done = command("scan", *files, "--limits", "--progress", "--plot", tmp_path / "a.png")
    assert_same(hf.load_scan(json.loads(done.stdout)), grid)
    assert "27/27" in done.stderr
    drawn = command("exclusion", "--plot", tmp_path / "b.png", "--colour", stdin=done.stdout)
    assert json.loads(drawn.stdout)["lines"]["observed"]
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("a.png", "b.png"))
    for form in ("--table", "--csv"):
        assert "m400_100" in command("scan", *files, "--name", "m400_100", form).stdout


def test_the_command_fails_only_if_no_point_has_a_result(command, save):
    workspace, wrong = save(background()), {"bad": {"SRR": [1, 2]}}
    some = command("scan", workspace, save(YIELDS | wrong, "some.json"))
    assert some.exit_code == 0 and "1 of 4 points FAILED" in some.stderr
    none = command("scan", workspace, save(wrong, "none.json"))
    assert none.exit_code == 1 and "Did you mean 'SR'?" in none.stderr
