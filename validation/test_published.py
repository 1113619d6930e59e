"""Published ATLAS likelihoods, one point at a time."""

import json

import pyhf
import pytest

import histforge as hf
from validation.reference import GRIDS, assert_matches, grid_points, read

pytestmark = pytest.mark.filterwarnings("ignore::histforge.errors.HistforgeWarning")


def all_results(model, expected):
    result = hf.cls(model).to_dict() | {"Z": hf.discovery(model).z}
    if "limit_obs" in expected or "limit_exists" in expected:
        return hf.upper_limit(model).to_dict() | result
    return result


@pytest.mark.parametrize("grid", GRIDS)
def test_every_point_of_a_grid(data, grid):
    points = grid_points(grid)
    for name, expected in read(data / "pyhf" / grid / "expected.json").items():
        model = points[name].compile()
        if expected.get("no_signal"):
            with pytest.raises(hf.InputError, match="no signal"):
                hf.cls(model)
        else:
            assert_matches(all_results(model, expected), expected)


def test_four_top(data):
    expected = read(data / "pyhf/four-top/expected.json")["test"]
    result = all_results(hf.load(data / "pyhf/four-top/workspace.json").compile(), expected)
    assert_matches(result, expected)


@pytest.mark.parametrize(
    ("grid", "name"),
    [("1Lbb", "C1N2_Wh_hbb_400_150"), ("3L-eRJR", "ERJR_200p0_1p0"), ("staus", "DS_260_1_Staus")],
)
def test_pyhf_confirms_a_minimum_below_the_reference(data, grid, name):
    workspace = grid_points(grid)[name]
    theirs = pyhf.Workspace(workspace.to_dict(), validate=False)
    pdf, model = theirs.model(validate=False), workspace.compile()

    def pyhf_nll(mu):
        values = hf.fit(model, fixed={model.poi: mu}).values
        return -pdf.logpdf([values[key] for key in pdf.config.par_names], theirs.data(pdf))[0]

    listed = read(data / "pyhf" / grid / "expected.json")[name]["half_deviance"]
    assert pyhf_nll(1) - pyhf_nll(0) < listed["tested"] - listed["background"] - 0.3


def test_the_command_on_a_patchset(data, command):
    def run(folder, name, *flags):
        files = data / "pyhf" / folder
        patchset = ("--patchset", files / "patchset.json", "--name", name)
        return command("cls", files / "BkgOnly.json", *patchset, *flags)

    result = json.loads(run("1Lbb", "C1N2_Wh_hbb_1000_0").stdout)
    assert result["CLs_obs"] == pytest.approx(0.585679, abs=5e-7)
    name = next(iter(hf.load_patchset(data / "pyhf/stale-digest/patchset.json"))).name
    assert "digest" in run("stale-digest", name).stderr
    assert run("stale-digest", name, "--no-verify").exit_code == 0


@pytest.mark.parametrize(
    ("grid", "name"), [("sbottom-A", "sbottom_700_680_550"), ("sbottom-B", "sbottom_700_131_1")]
)
def test_a_signal_with_no_limit_is_not_excluded_at_a_huge_strength(data, grid, name):
    folder = data / "pyhf" / grid
    model = hf.load(folder / "BkgOnly.json").patch(folder / f"patches/patch.{name}.json").compile()
    for mu in (1e2, 1e3, 1e4):
        result = hf.cls(model, mu)
        assert min(result.observed, result.expected[2]) > 0.05
