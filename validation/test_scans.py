"""The scan command on the published grids, with its default settings."""

import json
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import histforge as hf
from validation.reference import GRIDS, assert_matches, read

pytestmark = pytest.mark.filterwarnings("default:.*is ignored:histforge.errors.HistforgeWarning")


def files_of(folder):
    choices = (folder / name for name in ("patchset.json", "patches", "yields.json"))
    return folder / "BkgOnly.json", next(path for path in choices if path.exists())


def assert_table(rows, expected):
    for row in rows:
        entry = expected[row["name"]]
        if entry.get("no_signal"):
            assert "no signal" in row["status"]
            assert row["CLs_obs"] is None
        else:
            assert row["status"] == "ok", row["name"]
            assert_matches(row, entry)


@pytest.mark.parametrize("grid", GRIDS)
def test_every_point_matches_its_reference(data, command, grid, device):
    folder = data / "pyhf" / grid
    expected = read(folder / "expected.json")
    rows = json.loads(command("scan", *files_of(folder), "--device", device).stdout)
    assert {row["name"] for row in rows} == expected.keys()
    assert_table(rows, expected)


@pytest.mark.parametrize("grid", GRIDS)
def test_every_listed_limit_matches_its_reference(data, command, grid, device):
    folder = data / "pyhf" / grid
    expected = read(folder / "expected.json")
    names = [name for name, entry in expected.items() if {"limit_obs", "limit_exists"} & {*entry}]
    if not names:
        pytest.skip("this grid has no reference limits")
    options = ["--limits", "--device", device, *(f"--name={name}" for name in names)]
    done = command("scan", *files_of(folder), *options)
    rows = json.loads(done.stdout)
    assert len(rows) == len(names)
    assert_table(rows, expected)


def test_1lbb_excludes_charginos_up_to_740_gev(data):
    """ATLAS's result for a massless neutralino, from the folder as HEPData's archive unpacks."""
    lines = hf.contours(hf.scan(data / "pyhf" / "1Lbb"), "m1", "m2").lines
    chargino, neutralino = np.concatenate(lines["observed"]).T
    assert chargino[neutralino < 1].max() == pytest.approx(740, abs=15)


def test_the_sbottom_regions_are_found_and_the_best_is_picked(data, tmp_path):
    with tarfile.open(tmp_path / "sbottom.tar", "w") as archive:
        for region in "AB":
            archive.add(data / "pyhf" / f"sbottom-{region}", f"likelihoods/Region{region}")
    expected = {f"Region{r}": read(data / "pyhf" / f"sbottom-{r}" / "expected.json") for r in "AB"}
    names = [name for name in expected["RegionA"] if "cls_exp" in expected["RegionB"].get(name, ())]
    result = hf.scan(tmp_path / "sbottom.tar", region="best", names=names[::5])
    assert {row.region for row in result} == expected.keys()
    for row in result:
        best = min(entries[row.name]["cls_exp"][2] for entries in expected.values())
        assert row.cls.expected[2] == pytest.approx(best, rel=1e-2, abs=1e-6)


def test_a_stale_digest_is_refused_unless_waived(data, command):
    files = files_of(data / "pyhf" / "stale-digest")
    assert "--no-verify" in command("scan", *files).stderr
    name = next(iter(hf.load_patchset(files[1]))).name
    (row,) = json.loads(command("scan", *files, "--no-verify", "--name", name).stdout)
    assert row["status"] == "ok"


@pytest.mark.parametrize("grid", ["compressed", "3L-offshell", "displaced"])
def test_a_prepared_background_and_its_gradient(data, grid):
    folder = data / "pyhf" / grid
    background = hf.prepare(folder / "BkgOnly.json")
    name, yields = next(iter(read(folder / "yields.json").items()))
    assert_matches(background.cls(yields).to_dict(), read(folder / "expected.json")[name])

    rng = np.random.default_rng(0)
    step = {channel: 0.01 * rng.uniform(0, 1, len(row)) * row for channel, row in yields.items()}
    sides = {str(sign): {c: yields[c] + sign * step[c] for c in step} for sign in (1, -1)}
    up, down = (row.limit for row in hf.scan(background, sides, limits=True, quantiles=[0.5]))
    found = background.limit_gradient(yields)
    slopes = (found.observed_gradient, found.expected_gradient)
    assert_allclose(
        [2 * sum(np.dot(slope[channel], step[channel]) for channel in step) for slope in slopes],
        [up.observed - down.observed, up.expected[0] - down.expected[0]],
        rtol=2e-3,
    )
