"""Workspaces built in Python."""

import pickle

import hist
import numpy as np
import pyhf
import pytest
import uproot
from numpy.testing import assert_allclose

import histforge as hf
from tests import workspaces as w


def weighted(weights, edges=(0, 1, 2)):
    axis = hist.axis.Variable(edges)
    return hist.Hist(axis, storage="weight").fill([0.5, 0.5, 1.5], weight=weights)


def test_every_modifier_gives_the_json_that_one_would_write():
    builder = hf.WorkspaceBuilder(measurement="main", lumi_uncertainty=0.02)
    channel = builder.channel("SR", np.array([7, 3]))
    channel.sample("signal", (1, 2)).normfactor("mu").lumi()
    background = channel.sample("background", weighted([3, 4, 2])).staterror()
    background.normsys("a", 0.9, 1.2).histosys("a", [6, 1], weighted([4, 4, 3]))
    background.shapesys("b", [1, 0.5]).shapefactor("c")
    builder.parameter("c", init=2, bounds=(0, 5))
    modifiers = [
        w.modifier("staterror_SR", "staterror", [5, 2]),
        w.normsys("a", 0.9, 1.2),
        w.histosys("a", [6, 1], [8, 3]),
        w.modifier("b", "shapesys", [1, 0.5]),
        w.modifier("c", "shapefactor"),
    ]
    samples = [
        w.signal([1, 2], w.modifier("lumi", "lumi")),
        w.sample("background", [7, 2], *modifiers),
    ]
    settings = [
        {"name": "lumi", "auxdata": [1], "sigmas": [0.02], "inits": [1], "bounds": [[0, 10]]},
        {"name": "c", "inits": [2, 2], "bounds": [[0, 5], [0, 5]], "fixed": False},
    ]
    document = builder.build().to_dict()
    assert document == w.workspace({"SR": ([7, 3], samples)}, settings)
    assert pyhf.Workspace(document).model().config.npars == 9


def test_histograms_from_uproot(tmp_path):
    with uproot.recreate(tmp_path / "h.root") as file:
        file["h"] = weighted([3, 4, 2])
    builder = hf.WorkspaceBuilder(poi="")
    with uproot.open(tmp_path / "h.root") as file:
        builder.channel("SR", weighted([1, 1, 1])).sample("b", file["h"]).shapesys("s")
    (sample,) = builder.build().to_dict()["channels"][0]["samples"]
    assert sample == w.sample("b", [7, 2], w.modifier("s", "shapesys", [5, 2]))


@pytest.mark.parametrize("correlated", [False, True])
def test_counting_experiments_are_the_simple_models_of_pyhf(correlated):
    if correlated:
        model = pyhf.simplemodels.correlated_background([12, 11], [50, 52], [53, 59], [47, 45])
    else:
        model = pyhf.simplemodels.uncorrelated_background([12, 11], [50, 52], [3, 7])
    theirs = pyhf.infer.hypotest(1.0, [51, 48, *model.config.auxdata], model)
    workspace = hf.counting_experiment([12, 11], [50, 52], [51, 48], [3, 7], correlated=correlated)
    assert_allclose(hf.cls(workspace.compile()).observed, theirs, rtol=1e-4)


def test_one_bin_needs_no_lists():
    best = hf.fit(hf.counting_experiment(signal=4, background=10, observed=18).compile())
    assert_allclose(best.to_dict()["mle_parameters"]["mu"], [2], rtol=1e-6)


def test_a_formula_with_coefficients_per_bin(device, tmp_path):
    builder = hf.WorkspaceBuilder(poi="c").parameter("c")
    sample = builder.channel("SR", [100 * 0.6, 10 * 1.2]).sample("ttZ", [100, 10])
    sample.formula("one + a * c + b * c^2", one=1, a=[0.5, 0.1], b=np.array([0.1, 0.3]))
    workspace = pickle.loads(pickle.dumps(builder.build()))
    workspace.save(tmp_path / "eft.json")
    for each in (workspace, hf.load(tmp_path / "eft.json")):
        best = hf.fit(each.compile(device=device)).to_dict()
        assert_allclose(best["mle_parameters"]["c"], [-1], rtol=1e-5)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda b, c, s: c.sample("x", [1, np.nan]), "not a number for each bin"),
        (lambda b, c, s: c.sample("x", "many"), "not a number for each bin"),
        (lambda b, c, s: c.sample("x", [1, 2, 3]), "3"),
        (lambda b, c, s: c.sample("x", weighted([1, 1, 1], (0, 1, 3))), "other bin edges"),
        (lambda b, c, s: s.staterror(), "without variances"),
        (lambda b, c, s: s.lumi(), "lumi_uncertainty="),
        (lambda b, c, s: s.normsys("a", "low", 1), "finite number"),
        (lambda b, c, s: s.formula("nu * 2"), "unknown name 'nu'"),
        (lambda b, c, s: s.formula("mu * a", a=[1, 2, 3]), "3 values for 2 bins"),
        (lambda b, c, s: s.shapefactor("f").formula("f"), "one parameter per bin"),
        (lambda b, c, s: b.parameter("muu", init=1), "Did you mean 'mu'"),
    ],
)
def test_faults_are_refused_with_their_cause(step, message):
    builder = hf.WorkspaceBuilder()
    channel = builder.channel("SR", weighted([1, 1, 1]))
    with pytest.raises(hf.InputError, match=message):
        step(builder, channel, channel.sample("signal", [1, 2]).normfactor("mu"))
        builder.build()


def test_one_channel_to_mask_needs_no_list():
    builder = hf.WorkspaceBuilder()
    for name in ("SR", "CR"):
        builder.channel(name, [5]).sample("signal", [4]).normfactor("mu")
    assert list(builder.build().compile(mask="CR").channels) == ["SR"]
