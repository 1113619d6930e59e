"""Datacards against the results that Combine printed for them."""

import json
import math

import pytest
from pytest import approx

import histforge as hf
from validation.reference import DATA, read

FOLDER = DATA / "combine"
ENTRIES = read(FOLDER / "expected.json") if FOLDER.is_dir() else []
QUANTILES = (0.025, 0.16, 0.5, 0.84, 0.975)


def entries_with(*keys, printed=None):
    chosen = [
        entry
        for entry in ENTRIES
        if entry.keys() & set(keys) or printed in entry.get("combine_printed", ())
    ]
    return pytest.mark.parametrize("entry", chosen, ids=[entry["file"] for entry in chosen])


def model_of(entry):
    model = hf.load(FOLDER / entry["file"], mass=entry.get("mass")).compile()
    return model.with_parameters(bounds={"r": entry["poi_bounds"]} if "poi_bounds" in entry else {})


def near(entry, value):
    return approx(value, rel=entry["tolerance"], abs=entry.get("abs_tolerance", 0))


@entries_with("limit_obs")
def test_limits(entry):
    limit = hf.upper_limit(model_of(entry), quantiles=QUANTILES, calctype="asymptotics")
    assert limit.observed == near(entry, entry["limit_obs"])
    assert list(limit.expected) == near(entry, entry["limit_exp"])


@entries_with("z")
def test_significance(entry):
    assert hf.discovery(model_of(entry)).z == near(entry, entry["z"])


@entries_with("mu_hat")
def test_best_fit(entry):
    assert hf.fit(model_of(entry)).values["r"] == near(entry, entry["mu_hat"])


@entries_with("mu_interval")
def test_interval(entry):
    assert list(hf.interval(model_of(entry)).interval) == near(entry, entry["mu_interval"])


@entries_with("delta_nll")
def test_profile(entry):
    model = model_of(entry)
    best = hf.fit(model).half_deviance
    found = {
        r: hf.fit(model, fixed={"r": float(r)}).half_deviance - best for r in entry["delta_nll"]
    }
    assert found == near(entry, entry["delta_nll"])


@entries_with("twin")
def test_best_fit_of_the_pyhf_twin(entry):
    twin = hf.fit(hf.load(FOLDER / entry["twin"]).compile())
    assert hf.fit(model_of(entry)).values["r"] == near(entry, twin.values[twin.poi])


@entries_with("refuse")
def test_refusal(entry):
    with pytest.raises(hf.InputError, match=r"line \d+: .*not supported"):
        model_of(entry)


@entries_with(printed="toy_limit")
def test_toy_limit(entry):
    printed = entry["combine_printed"]
    limit = hf.upper_limit(model_of(entry), toys=500, seed=1, quantiles=[0.5])
    assert abs(limit.observed - printed["toy_limit"]) < 3 * math.hypot(
        limit.error, printed["error"]
    )


@entries_with(printed="bayesian_limit")
def test_bayesian_limit(entry):
    printed = entry["combine_printed"]
    posterior = hf.posterior(model_of(entry), prior_range=(0, 20), effective_samples=40_000, seed=1)
    error = math.hypot(posterior.upper_limit_error, printed["error"])
    assert abs(posterior.upper_limit - printed["bayesian_limit"]) < 3 * error


@entries_with(printed="r_ggH")
def test_a_strength_for_each_signal(entry):
    names = {"ggH.*": "r_ggH", "qqH.*": "r_qqH"}
    model = hf.load_datacards(FOLDER / entry["file"], split_signals=names).compile()
    intervals = hf.interval(model, list(names.values()))
    for name, printed in entry["combine_printed"].items():
        # Combine prints three decimals, and minimises with a tolerance of 0.1.
        expected = approx([printed["mu_hat"], *printed["mu_interval"]], rel=1e-3, abs=1e-3)
        assert list(intervals[name]) == expected


def test_the_limit_command(data, command):
    result = json.loads(command("limit", data / "combine/longexercise/datacard_part1.txt").stdout)
    assert (result["limit_obs"], result["limit_exp"][2]) == approx((10.82, 14.56), rel=0.005)
