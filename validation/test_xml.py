"""HistFactory XML against ROOT's results."""

from functools import cache

import pytest
from numpy.testing import assert_allclose

import histforge as hf
from validation.pyhf_json import rises
from validation.reference import DATA, read

ENTRIES = read(DATA / "xml" / "expected.json") if DATA.is_dir() else []


@cache
def load(file, basedir):
    return hf.load(DATA / "xml" / file, basedir=DATA / "xml" / basedir)


@pytest.mark.filterwarnings("ignore:.*the setting for .alpha_syst1. has no effect")
@pytest.mark.parametrize("entry", ENTRIES, ids=lambda e: f"{e['basedir']}-{e['measurement']}")
def test_results_are_those_of_root(entry):
    def check(ours, key):
        assert_allclose(ours, entry[key], entry["tolerance"], entry["abs_tolerance"], err_msg=key)

    model, poi = load(entry["file"], entry["basedir"]).compile(entry["measurement"]), entry["poi"]
    best = hf.fit(model).to_dict()
    check(best["mle_parameters"][poi][0], "mu_hat")
    check(best["uncertainties"][poi][0], "mu_err")
    for mu, rise in entry["delta_nll"].items():
        held = hf.fit(model.with_parameters({poi: float(mu)})).to_dict()
        ours = (held["twice_nll"] - best["twice_nll"]) / 2
        assert_allclose(ours, rise, entry["tolerance"], entry["abs_tolerance"], err_msg=mu)
    ends = zip(hf.interval(model).to_dict()["interval"], entry["mu_interval"], strict=True)
    for (ours, theirs), bound in zip(ends, entry["poi_bounds"], strict=True):
        if theirs is None:
            assert ours in (None, bound)
        else:
            assert_allclose(ours, theirs, entry["tolerance"], entry["abs_tolerance"])
    if "cls_obs" in entry:
        check(hf.cls(model).observed, "cls_obs")
        check(hf.discovery(model).z, "z")
    if "limit_obs" in entry:
        limit = hf.upper_limit(model)
        check(limit.observed, "limit_obs")
        check(limit.expected, "limit_exp")


def test_the_base_folder_is_found_without_being_given(data):
    file = "shapesys-gauss/config/examples/example_ShapeSys.xml"
    assert hf.load(data / "xml" / file).spec() == load(file, "shapesys-gauss").spec()


@pytest.mark.filterwarnings("ignore::histforge.errors.HistforgeWarning")
@pytest.mark.parametrize("entry", ENTRIES[:7], ids=lambda entry: entry["basedir"])
def test_pyhf_sees_our_likelihood_in_the_json(entry):
    workspace = load(entry["file"], entry["basedir"])
    ours, theirs = rises(hf.convert(workspace, "pyhf", approximate=["constraints", "floors"]))
    assert_allclose(ours, theirs, rtol=1e-9)
