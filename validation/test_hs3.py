"""HS3 files against ROOT's numbers, and published pyhf workspaces through HS3 and back."""

import json
import re

import pytest

import histforge as hf
from histforge.formats.hs3 import write_hs3
from validation.reference import DATA, GRIDS, grid_points, read

EXPECTED = read(DATA / "hs3" / "expected.json") if DATA.is_dir() else []
MEASUREMENTS = ["four-top", "ttZ-3l", "ttbar-ljets", "open-data-ttbar"]


def entries(refused):
    chosen = [entry for entry in EXPECTED if ("refuse" in entry) == refused]
    return pytest.mark.parametrize("entry", chosen, ids=lambda entry: entry["file"])


@entries(refused=False)
def test_reference_numbers(data, entry):
    def close(expected):
        allowed = entry["tolerance"] * abs(expected) + entry["abs_tolerance"]
        return pytest.approx(expected, abs=allowed)

    workspace = hf.load(data / "hs3" / entry["file"])
    workspace.validate()
    assert workspace.measurements[0] == entry.get("analysis", "main")
    model, poi = workspace.compile(), entry["poi"]
    assert model.poi == poi
    best = hf.fit(model)
    assert best.values[poi] == close(entry["mu_hat"])
    if "mu_err" in entry:
        assert best.uncertainties[poi] == close(entry["mu_err"])
    for mu, rise in entry.get("delta_nll", {}).items():
        held = hf.fit(model, fixed={poi: float(mu)})
        assert (held.twice_nll - best.twice_nll) / 2 == close(rise)
    if "mu_interval" in entry:
        ends = hf.interval(model).to_dict()["interval"]
        for end, expected in zip(ends, entry["mu_interval"], strict=True):
            assert expected is None or end == close(expected)
    if "cls_obs" in entry:
        assert hf.cls(model).observed == close(entry["cls_obs"])
    if "limit_obs" in entry:
        limit = hf.upper_limit(model)
        assert limit.observed == close(entry["limit_obs"])
        assert list(limit.expected) == list(map(close, entry["limit_exp"]))
    if "z" in entry:
        assert hf.discovery(model).z == close(entry["z"])


@entries(refused=True)
def test_other_distributions_are_refused_by_name(data, entry):
    with pytest.raises(hf.InputError) as refusal:
        hf.load(data / "hs3" / entry["file"])
    assert all(kind in str(refusal.value) for kind in re.findall(r"\w+_dist", entry["refuse"]))


def through_hs3(workspace):
    specs = {name: workspace.spec(name) for name in workspace.measurements}
    return hf.load(json.loads(json.dumps(write_hs3(specs), allow_nan=False)))


@pytest.mark.filterwarnings("ignore:.*the setting for")
@pytest.mark.parametrize("grid", GRIDS)
def test_searches_keep_their_cls(data, grid):
    original = next(iter(grid_points(grid).values()))
    expected, written = hf.cls(original.compile()), through_hs3(original)
    for copy in (written, hf.convert(written, "pyhf")):
        found = hf.cls(copy.compile())
        assert [found.observed, *found.expected] == pytest.approx(
            [expected.observed, *expected.expected], rel=1e-6, abs=1e-12
        )


@pytest.mark.parametrize("name", MEASUREMENTS)
def test_measurements_keep_their_best_fit(data, name):
    original = hf.load(data / "pyhf" / name / "workspace.json")
    expected, written = hf.fit(original.compile()), through_hs3(original)
    for copy in (written, hf.convert(written, "pyhf")):
        assert hf.fit(copy.compile()).values == pytest.approx(expected.values, abs=1e-6)


@entries(refused=False)
def test_rewriting_keeps_the_best_fit(data, entry):
    original = hf.load(data / "hs3" / entry["file"])
    expected = hf.fit(original.compile()).values
    assert hf.fit(through_hs3(original).compile()).values == pytest.approx(expected, abs=1e-6)
