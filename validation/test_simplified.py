"""Simplified likelihoods against Spey's results and those under our conventions."""

import numpy as np
import pytest

import histforge as hf
from histforge.simplified_spec import inputs_for
from histforge.simplified_spec.background import third_moments_of
from validation.reference import DATA, read

FOLDER = DATA / "simplified"
ENTRIES = read(FOLDER / "expected.json") if FOLDER.is_dir() else []


def each(entries):
    names = [f"{entry['file'].removesuffix('.json')}-{entry['backend']}" for entry in entries]
    return pytest.mark.parametrize("entry", entries, ids=names)


def build(entry, **options):
    return hf.simplified(**inputs_for(entry["backend"], read(FOLDER / entry["file"])), **options)


def assert_holds(found, expected, entry):
    for key in found.keys() & expected.keys():
        close = pytest.approx(expected[key], rel=entry["tolerance"], abs=entry["abs_tolerance"])
        assert found[key] == close, key


def results_of(model, **method):
    cls, limit = hf.cls(model, **method).observed, hf.upper_limit(model, **method)
    return {
        "mu_hat": hf.fit(model).values["mu"],
        "cls_obs": cls,
        "one_minus_cls_obs": 1 - cls,
        "limit_obs": limit.observed,
        "limit_exp": list(limit.expected),
        "limit_exp_median": limit.expected[2],
    }


@each(ENTRIES)
def test_speys_convention_gives_speys_numbers(entry):
    model = build(entry, convention="spey")
    best, prefit = hf.fit(model), hf.upper_limit(model, expected="prefit").expected
    found = results_of(model) | {
        "mu_interval": hf.interval(model).to_dict()["interval"],
        "limit_exp_apriori": list(prefit),
        "limit_exp_apriori_median": prefit[2],
        "delta_nll": {
            mu: hf.fit(model, fixed={"mu": float(mu)}).half_deviance - best.half_deviance
            for mu in entry["delta_nll"]
        },
    }
    assert_holds(found, entry, entry)


@each(ENTRIES)
def test_defaults_move_the_auxiliary_data(entry):
    expected = entry.get("width_barlow", entry)
    # Kinds without nuisance parameters have nothing to move.
    expected = {"mu_hat": expected["mu_hat"]} | expected.get("asimov_aux_moved", expected)
    assert_holds(results_of(build(entry), calctype="asymptotics"), expected, entry)


def test_third_moments_follow_from_the_envelopes(data):
    published = read(FOLDER / "cms-sus-20-004.json")
    found = third_moments_of(np.array(published["envelopes"]))
    assert found == pytest.approx(published["third_moments"], rel=1e-5, abs=1e-6)


def test_hepdata_tables_hold_the_90_bin_model(data):
    found = hf.load_hepdata_tables(FOLDER / "sl-paper-90bin", "third_moment_expansion")
    assert found == read(FOLDER / "sl-paper-90bin.json") | {"kind": "third_moment_expansion"}
