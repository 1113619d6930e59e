"""Published ATLAS likelihoods, one point at a time."""

import json
from dataclasses import replace

import pyhf
import pytest
from scipy import stats

import histforge as hf
from histforge.model import compile_specs
from validation.reference import (
    GRIDS,
    PINNED_LIMITS,
    assert_matches,
    expectations,
    grid_points,
    method_for,
    read,
)

pytestmark = pytest.mark.filterwarnings("ignore::histforge.errors.HistforgeWarning")


def all_results(model, expected, calctype="auto"):
    result = hf.cls(model, calctype=calctype).to_dict()
    result["Z"] = hf.discovery(model, calctype=calctype).z
    if "limit_obs" in expected or "limit_exists" in expected:
        return hf.upper_limit(model, calctype=calctype).to_dict() | result
    return result


@pytest.mark.parametrize("grid", GRIDS)
def test_every_point_of_a_grid(data, grid):
    points = grid_points(grid)
    for name, expected in expectations(grid).items():
        model = points[name].compile()
        if expected.get("no_signal"):
            with pytest.raises(hf.InputError, match="no signal"):
                hf.cls(model)
        else:
            assert_matches(all_results(model, expected, method_for(grid)), expected)


def test_four_top(data):
    expected = read(data / "pyhf/four-top/expected.json")["test"]
    result = all_results(hf.load(data / "pyhf/four-top/workspace.json").compile(), expected)
    assert_matches(result, expected)


def test_a_wrong_likelihood_fails_the_comparison(data):
    name, expected = next(iter(expectations("sbottom-A").items()))
    spec = grid_points("sbottom-A")[name].spec()
    wide = {key: x._replace(sigma=2 * x.sigma) for key, x in spec.constraints.items()}
    result = hf.cls(compile_specs([replace(spec, constraints=wide)]))
    with pytest.raises(AssertionError):
        assert_matches(result.to_dict(), expected)


@pytest.mark.parametrize("name", PINNED_LIMITS)
def test_pyhf_confirms_a_physical_minimum_below_the_reference(data, name):
    workspace = grid_points("staus")[name]
    pdf = pyhf.Workspace(workspace.to_dict(), validate=False).model(validate=False)
    model = workspace.compile()
    asimov = model.with_data(hf.asimov_data(model))
    background = hf.fit(model, fixed={model.poi: 0}).values
    their_data = pdf.expected_data([background[key] for key in pdf.config.par_names])

    def pyhf_nll(values):
        return -pdf.logpdf([values[key] for key in pdf.config.par_names], their_data)[0]

    listed = read(data / "pyhf/staus/expected.json")[name]["limit_exp"][4]
    values = hf.fit(asimov, fixed={model.poi: listed}).values
    rates = [
        rate for samples in model.expected_yields(values).values() for rate in samples.values()
    ]
    assert min(rate.min() for rate in rates) >= 0
    # At the +2σ limit q would have to be this large.
    target = (2 - stats.norm.ppf(0.05 * stats.norm.cdf(2))) ** 2
    assert 2 * (pyhf_nll(values) - pyhf_nll(background)) < target - 0.05
    floored = hf.upper_limit(workspace.compile(floor=True)).expected
    assert all(floored[i] == pytest.approx(x, 5e-4) for i, x in PINNED_LIMITS[name].items())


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
