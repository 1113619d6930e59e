"""The scan command on the published grids, with its default settings."""

import json
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import histforge as hf
from validation.reference import GRIDS, assert_matches, expectations, grid_points, method_for, read

pytestmark = pytest.mark.filterwarnings("default:.*is ignored:histforge.errors.HistforgeWarning")


def files_of(folder):
    choices = (folder / name for name in ("patchset.json", "patches", "yields.json"))
    return folder / "BkgOnly.json", next(path for path in choices if path.exists())


def assert_table(rows, expected):
    for row in rows:
        entry = expected[row["name"]]
        if entry.get("no_signal"):
            assert (row["status"], row["CLs_obs"]) == ("ok", 1)
        else:
            assert row["status"] == "ok", row["name"]
            assert_matches(row, entry)


@pytest.mark.parametrize("grid", GRIDS)
def test_every_point_matches_its_reference(data, command, grid, device):
    folder = data / "pyhf" / grid
    expected = expectations(grid)
    options = ["--device", device, "--calctype", method_for(grid)]
    rows = json.loads(command("scan", *files_of(folder), *options).stdout)
    assert {row["name"] for row in rows} == expected.keys()
    assert_table(rows, expected)


@pytest.mark.parametrize("grid", GRIDS)
def test_every_listed_limit_matches_its_reference(data, command, grid, device):
    folder = data / "pyhf" / grid
    expected = expectations(grid)
    names = [name for name, entry in expected.items() if {"limit_obs", "limit_exists"} & {*entry}]
    if not names:
        pytest.skip("this grid has no reference limits")
    options = ["--limits", "--device", device, *(f"--name={name}" for name in names)]
    done = command("scan", *files_of(folder), *options, "--calctype", method_for(grid))
    rows = json.loads(done.stdout)
    assert len(rows) == len(names)
    assert_table(rows, expected)


def test_the_conventional_stau_limits_are_those_that_atlas_published(data, command):
    folder = data / "pyhf" / "staus"
    rows = json.loads(command("scan", *files_of(folder), "--limits").stdout)
    assert_table(rows, expectations("staus"))
    published, by_mass = read(folder / "published.json"), {}
    for row in (row for row in rows if row["name"] in published):
        limit = (row["conventional"] or row)["limit_obs"]
        by_mass.setdefault(row["values"][0], []).append(published[row["name"]] / limit)
    # Each ratio is the cross section, which depends on the stau's mass alone.
    gaps = np.concatenate([np.array(x) / np.median(x) - 1 for x in by_mass.values() if len(x) > 1])
    assert len(gaps) == 54
    assert (np.abs(gaps) < 0.01).sum() >= 52


@pytest.mark.parametrize("grid", ["staus", "1Lbb", "sbottom-A"])
def test_conventional_numbers_are_pyhfs_and_stand_beside_the_careful_ones(data, grid):
    files, expected = files_of(data / "pyhf" / grid), expectations(grid)
    names = [name for name, entry in expected.items() if "pyhf_cls_obs" in entry]
    alone, both = (hf.scan(*files, names=names, conventional=flag) for flag in (True, False))
    for row in alone:
        assert row.conventional is None
        assert row.cls.observed == pytest.approx(expected[row.name]["pyhf_cls_obs"], 1e-2, 1e-6)
        beside = both[row.name].conventional or both[row.name]
        assert beside.cls.observed == pytest.approx(row.cls.observed, 2e-4)


def test_the_floor_gives_the_floored_references(data):
    expected = expectations("staus")
    for row in hf.scan(*files_of(data / "pyhf" / "staus"), floor=True):
        # At two points that reference lacks a physical minimum of the Asimov fit, which the
        # unfloored one has.
        key = "cls_obs" if row.name in ("DS_220_1_Staus", "DS_240_40_Staus") else "floored_cls_obs"
        assert row.cls.observed == pytest.approx(expected[row.name][key], 1e-3)


def test_a_slepton_signal_gives_one_cls_as_yields_and_as_a_patch(data):
    points = grid_points("sleptons")
    for row in hf.scan(*files_of(data / "pyhf" / "sleptons")):
        assert hf.cls(points[row.name].compile()).observed == pytest.approx(row.cls.observed, 1e-4)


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
    formulae = {"calctype": "asymptotics"}
    assert_matches(background.cls(yields, **formulae).to_dict(), expectations(grid)[name])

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
