"""No run loses a result that is stored or finished."""

import csv
import errno
import json
import os
from pathlib import Path

import pytest

import histforge as hf
from histforge.scanning import running
from histforge.scanning.scan_files import OUTDATED
from histforge.scanning.store import open_store
from tests.scanned import YIELDS, assert_same, background
from tests.workspaces import two_bin

BROKEN = {name: {"SRR": [1, 2]} for name in YIELDS}


def scan(signals, output, document=None, **options):
    return hf.scan(document or background(), signals, output=output, workers=1, **options)


def rows_in(path):
    text = path.read_text(encoding="utf-8")
    return json.loads(text) if path.suffix == ".json" else list(csv.DictReader(text.splitlines()))


@pytest.fixture(params=["out.json", "out.csv"])
def output(request, tmp_path):
    return tmp_path / request.param


@pytest.fixture
def fitted(monkeypatch):
    """The names of the points that have been fitted."""
    names, real = [], running.compute_rows

    def compute(background, settings, points):
        names.extend(point.name for point in points)
        return real(background, settings, points)

    monkeypatch.setattr(running, "compute_rows", compute)
    return names


@pytest.fixture
def full_disk(monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)


def test_a_run_in_which_every_point_fails_changes_nothing(output):
    result = scan(YIELDS, output)
    before = output.read_text()
    assert output.suffix == ".json" or before == result.to_csv()
    with pytest.warns(hf.HistforgeWarning, match="keeps the earlier results of 3 points"):
        assert len(scan(BROKEN, output).failed) == 3
    assert output.read_text() == before
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.filterwarnings("ignore:.*keeps the earlier results")
def test_a_failed_point_keeps_its_result_with_a_note(output):
    first = scan(YIELDS, output)
    for _ in range(2):
        assert not scan(YIELDS | {"m400_0": {"SR": [1]}}, output)[1].ok
    rows = rows_in(output)
    assert [float(row["CLs_obs"]) for row in rows] == [row.cls.observed for row in first]
    assert [str(row["notes"]).count(OUTDATED) for row in rows] == [0, 1, 0]
    assert scan(YIELDS, output)[1].cls.notes == first[1].cls.notes


def test_the_output_of_a_failed_run_can_be_replaced(output):
    scan(BROKEN, output)
    scan(YIELDS, output)
    assert [row["status"] for row in rows_in(output)] == ["ok"] * 3


def test_scanning_one_point_keeps_the_others(tmp_path, fitted):
    output = tmp_path / "out.json"
    first = scan(YIELDS, output)
    assert [row.name for row in scan(YIELDS, output, names=["m400_0"])] == ["m400_0"]
    assert hf.load_scan(output) == first and fitted == list(YIELDS)
    with pytest.warns(hf.HistforgeWarning, match="1 stored rows were replaced"):
        scan(YIELDS, output, names=["m400_0"], limits=True)
    assert ["limit_obs" in row for row in hf.load_scan(output).to_list()] == [False, True, False]
    scan(YIELDS, output, names=["m400_0"], limits=True, overwrite=True)
    assert [row["name"] for row in rows_in(output)] == ["m400_0"]


def test_other_masses_under_generated_names_are_added(tmp_path):
    for mass in (100, 200):
        signals = hf.load_signals([[0, 4, 300 / mass]], values=[[mass]], labels=["m"])
        scan(signals, tmp_path / "out.json")
    stored = hf.load_scan(tmp_path / "out.json")
    assert [(row.name, row.values) for row in stored] == [("signal", (100,)), ("signal0", (200,))]


def test_forgotten_limits_and_cross_sections_are_kept(tmp_path, fitted):
    output = tmp_path / "out.json"
    first = scan(YIELDS, output, cl=0.9, cross_sections={300: 2.0, 400: 0.5})
    scan(YIELDS, output)
    assert hf.load_scan(output) == first and fitted == list(YIELDS)
    more = {"m500_0": {"SR": [1, 2]}}
    scan(more, output)
    assert_same([hf.load_scan(output)[3]], scan(more, None, limits=True, cl=0.9))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("out.json", {"names": ["m400_0"], "mu": 2}, "mu is 1.0 and 2.0"),
        ("out.json", {"names": ["m400_0"], "statistic": "q"}, "statistic is 'qtilde' and 'q'"),
        ("out.json", {"names": ["m400_0"], "document": background((9, 9))}, "the workspace"),
        ("out.csv", {"names": ["m400_0"], "limits": True}, "2 other points"),
        ("out.csv", {}, "holds limits"),
    ],
)
def test_a_run_that_would_lose_or_mix_results_is_refused(tmp_path, fitted, name, options, cause):
    scan(YIELDS, tmp_path / name, limits=True)
    before = (tmp_path / name).read_text()
    with pytest.raises(hf.InputError, match=f"{cause}.*--overwrite"):
        scan(YIELDS, tmp_path / name, **options)
    assert (tmp_path / name).read_text() == before and fitted == list(YIELDS)


@pytest.mark.parametrize(
    "text",
    [
        "name,mass,status\na,300,done\n",
        "name,status,CLs_obs\na,ok,0.1\n",
        "name,status,CLs_obs,CLs_exp,mu_hat,p0,checked by\na,ok,0.1,0.1,0,0.5,me\n",
    ],
)
def test_a_foreign_table_is_never_replaced(tmp_path, text):
    (tmp_path / "out.csv").write_text(text)
    with pytest.raises(hf.InputError, match="not overwritten"):
        scan(YIELDS, tmp_path / "out.csv", overwrite=True)
    assert (tmp_path / "out.csv").read_text() == text


def test_a_second_run_on_one_output_is_refused(output):
    with open_store(output, False):
        for _ in range(2):
            with pytest.raises(hf.InputError, match="another scan is writing"):
                scan(YIELDS, output)
    assert not scan(YIELDS, output).failed


def interrupted(output, monkeypatch):
    """Return the journal of a scan that has fitted each point as a batch and written no table."""
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("histforge.scanning.store.Store.finish", lambda *_: 1 / 0)
        scan(YIELDS, output, batch_size=1)
    return Path(f"{output}.partial")


def test_only_intact_lines_of_the_journal_are_reused(output, monkeypatch, fitted):
    journal = interrupted(output, monkeypatch)
    damaged = journal.read_text().replace('"log_CLs_obs": -', '"log_CLs_obs": -1', 1)
    journal.write_text(f'{{"a": 1}}\n[]\n7\n[{{"format_version": 1}}]\n{damaged}')
    result = scan(YIELDS, output)
    assert fitted == [*YIELDS, "m300_0"] and not journal.exists()
    assert_same(result, scan(YIELDS, None))


def test_a_smaller_run_leaves_the_rest_of_the_journal(output, monkeypatch, fitted):
    journal = interrupted(output, monkeypatch)
    scan(YIELDS, output, names=["m400_0"])
    scan(YIELDS, output)
    refitted = ["m400_0"] * (output.suffix == ".csv")  # A finished CSV file is not reused.
    assert fitted == [*YIELDS, *refitted]
    assert len(rows_in(output)) == 3 and not journal.exists()


@pytest.mark.parametrize("name", ["absent/out", "x" * 300])
def test_outputs_are_checked_before_the_work(command, save, tmp_path, fitted, name):
    files = save(background()), save(YIELDS, "yields.json")
    for arguments in (
        ("scan", *files, "-o", tmp_path / f"{name}.json"),
        ("scan", *files, "--plot", tmp_path / f"{name}.png"),
        ("limit", "unread.json", "-o", tmp_path / f"{name}.json"),
        ("report", "unread.json", "-o", tmp_path / f"{name}.html"),
    ):
        done = command(*arguments)
        assert done.exit_code and "cannot be written" in done.stderr
    assert not fitted


@pytest.mark.filterwarnings("default:.*a kill would lose rows")
def test_a_result_that_cannot_be_written_is_printed(command, save, tmp_path, full_disk):
    output = tmp_path / "out.json"
    single = command("cls", save(two_bin()), "-o", output)
    assert json.loads(single.stdout)["CLs_obs"] == pytest.approx(0.0525155, abs=1e-7)
    many = command("scan", save(background()), save(YIELDS, "yields.json"), "-o", output)
    assert_same(hf.load_scan(json.loads(many.stdout)), scan(YIELDS, None))
    for done in (single, many):
        assert done.exit_code == 1 and f"{output}: cannot be written: No space" in done.stderr


def test_a_failed_plot_does_not_lose_the_result(command, save, tmp_path, monkeypatch):
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: 1 / 0)
    arguments = ("pulls", save(two_bin()))
    done = command(*arguments, "--plot", tmp_path / "a.png", "-o", tmp_path / "out.json")
    assert done.exit_code == 1 and "a.png was not drawn" in done.stderr
    assert (tmp_path / "out.json").read_text() == command(*arguments).stdout
