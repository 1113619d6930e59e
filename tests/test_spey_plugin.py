"""The plug-in through the real Spey, and our simplified likelihoods against Spey's own."""

import pickle

import numpy as np
import pytest

import histforge as hf
from tests.workspaces import modifier, normsys, sample, signal, workspace

spey = pytest.importorskip("spey")

MODIFIERS = modifier("stat", "shapesys", [3, 7]), normsys("theory", 0.9, 1.1)
BACKGROUND = workspace({"SR": ([58, 55], [sample("background", [50, 52], *MODIFIERS)])})
PATCH = [{"op": "add", "path": "/channels/0/samples/1", "value": signal([12, 11])}]
MODEL = hf.load(BACKGROUND).patch(PATCH).compile()


def through_spey(patch=PATCH, **options):
    return spey.get_backend("histforge")(
        signal_patch=patch, background_only_model=BACKGROUND, **options
    )


def test_limits_equal_our_own():
    model, ours = through_spey(), hf.upper_limit(MODEL)
    assert model.poi_upper_limit() == pytest.approx(ours.observed, rel=1e-3)
    band = model.poi_upper_limit("aposteriori", expected_pvalue="2sigma")
    assert sorted(band) == pytest.approx(ours.expected, rel=1e-3)
    prefit = hf.upper_limit(MODEL, expected="prefit").expected[2]
    assert model.poi_upper_limit(spey.ExpectationType.apriori) == pytest.approx(prefit, rel=1e-3)


def test_tests_equal_pyhfs():
    pyhf = pytest.importorskip("pyhf")
    document = pyhf.Workspace(BACKGROUND)
    pdf = document.model(patches=[PATCH])
    model = through_spey()
    cls = pyhf.infer.hypotest(1.5, document.data(pdf), pdf)
    assert 1 - model.exclusion_confidence_level(1.5)[0] == pytest.approx(float(cls), rel=1e-3)
    p0 = pyhf.infer.hypotest(0, document.data(pdf), pdf, test_stat="q0")
    assert model.significance()[2][0] == pytest.approx(float(p0), rel=1e-3)


def test_fits_and_speys_own_optimiser_agree():
    model, best = through_spey(), hf.fit(MODEL)
    assert model.maximize_likelihood() == pytest.approx(
        (best.values["mu"], best.twice_nll / 2), 1e-5
    )
    found, _ = model.maximize_likelihood(poi_indices=["theory"], fixed_poi_value=0.0)
    assert found["theory"] == pytest.approx(hf.fit(MODEL, fixed={"mu": 0}).values["theory"], 1e-4)
    held = hf.fit(MODEL, fixed={"mu": 1, "theory": 0.5}).twice_nll / 2
    assert model.likelihood({"mu": 1, "theory": 0.5}) == pytest.approx(held)
    assert model.generate_asimov_data() == pytest.approx(hf.asimov_data(MODEL).tolist(), abs=0.05)
    assert model.sigma_mu(best.values["mu"]) == pytest.approx(best.uncertainties["mu"], rel=1e-2)
    assert model.fixed_poi_sampler(1.0, 5).shape == (5, MODEL.observed.shape[1])


def test_combinations_equal_ours():
    first, second = through_spey(analysis="a"), through_spey(analysis="b")
    cls = hf.cls(hf.combine_models(MODEL, MODEL)).observed
    for both in (spey.UnCorrStatisticsCombiner(first, second), first @ second):
        assert 1 - both.exclusion_confidence_level()[0] == pytest.approx(cls, rel=1e-3)


def test_an_empty_signal_has_no_limit():
    model = through_spey([PATCH[0] | {"value": signal([0, 0])}])
    assert model.poi_upper_limit() == np.inf


def test_the_backend_pickles():
    backend = through_spey().backend
    assert pickle.loads(pickle.dumps(backend)).negative_loglikelihood() == pytest.approx(
        hf.fit(MODEL, fixed={"mu": 1}).twice_nll / 2
    )


def test_signal_uncertainties_equal_speys():
    inputs = {"data": [58, 21], "background_yields": [50.0, 22.0], "signal_yields": [12.0, 7.0]}
    covariance = np.array([[16.0, 3.0], [3.0, 9.0]])
    modifiers = [
        {"name": "scale", "type": "normalization", "uncertainties": [(2.0, 1.0), (1.5, 0.7)]},
        {"name": "stat", "type": "shape", "uncertainties": [1.0, 2.0]},
    ]
    theirs = spey.get_backend("default.correlated_background")(
        **inputs, covariance_matrix=covariance, modifiers=modifiers
    )
    ours = hf.simplified(
        "correlated_background",
        **dict(zip(["observations", "background", "signal"], inputs.values(), strict=True)),
        covariance=covariance,
        signal_uncertainties=modifiers,
        convention="spey",
    )
    expected = 1 - theirs.exclusion_confidence_level(2.0)[0]
    assert hf.cls(ours, 2.0).observed == pytest.approx(expected, rel=3e-3)


def test_spey_gets_the_likelihood_itself_when_it_asks_for_that():
    model = through_spey()
    tested, free = (hf.fit(MODEL, fixed=fixed).twice_nll / 2 for fixed in ({"mu": 1}, None))
    assert model.likelihood(1.0, return_nll=False) == pytest.approx(np.exp(-tested))
    assert model.likelihood(1.0) == pytest.approx(tested)
    options = {"allow_negative_signal": False, "return_nll": False}
    assert model.maximize_likelihood(**options)[1] == pytest.approx(np.exp(-free))
    for call in (model.asimov_likelihood, lambda **x: model.maximize_asimov_likelihood(**x)[1]):
        assert call(return_nll=False) == pytest.approx(np.exp(-call(return_nll=True)))
