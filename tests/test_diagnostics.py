"""Pulls, ranking, breakdowns, yields and the goodness of fit, against closed forms."""

import json
import math
import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import histforge as hf
from tests.workspaces import counting, histosys, modifier, normsys, random_workspace, two_bin

# One bin that the signal fills exactly: the POI is (n − b − 6α − 8β) / s.
COUNT, SIGNAL = 400, 50


@pytest.fixture
def linear(device):
    shifts = histosys("alpha", [294], [306]), histosys("beta", [292], [308])
    return hf.load(counting([SIGNAL], [300], [COUNT], *shifts)).compile(device=device)


@pytest.fixture
def pulled(device):
    """A Gaussian count of 130 ± 10 that measures a background of 100 ± 20, with no signal."""
    document = counting(
        [1], [10**8], [10**8 + 30_000], histosys("alpha", [99_980_000], [100_020_000])
    )
    return hf.load(document).compile(device=device).with_parameters({"mu": 0})


def test_pulls_are_a_weighted_mean(pulled):
    pull = hf.pulls(pulled)["alpha"]
    assert (pull.pull, pull.constraint) == pytest.approx((1.2, 0.2**0.5), rel=1e-3)
    assert pull.significance == pytest.approx(30 / 500**0.5, rel=1e-3)


def test_pulls_of_a_poisson_constraint_use_its_width():
    model = hf.load(two_bin()).compile()
    result, fit = hf.pulls(model), hf.fit(model)
    assert result["stat[1]"].pull == pytest.approx((fit.values["stat[1]"] - 1) * 52 / 7)
    assert result["stat[1]"].uncertainty == pytest.approx(fit.uncertainties["stat[1]"])
    assert result["mu"].pull is None
    assert result.largest() == ["stat[1]", "stat[0]"]


def test_correlations(linear):
    result = hf.correlations(linear)
    assert result["mu", "beta"] == pytest.approx(-8 / 500**0.5)
    assert result.strongest(1) == [("mu", "beta", result["mu", "beta"])]
    assert result.reduced(2).names == ("mu", "beta")


@pytest.mark.parametrize("method", ["refit", "profile", "covariance"])
def test_ranking_of_linear_shifts(linear, method):
    result = hf.ranking(linear, method=method, prefit=True)
    assert result.names == ("beta", "alpha")
    assert result["beta"].postfit == pytest.approx((8 / SIGNAL, -8 / SIGNAL))
    assert result["alpha"].prefit == pytest.approx((6 / SIGNAL, -6 / SIGNAL))


@pytest.mark.parametrize(("seed", "harsh"), [(4, False), (5, False), (9, True)])
@pytest.mark.parametrize("free", [{"mu": (None, None)}, {"mu": (0, None)}])
@pytest.mark.parametrize("chunk", [1, 1000])  # Only refits that fill many chunks use gradients.
def test_ranking_is_the_single_refits(seed, harsh, free, chunk, device):
    model = hf.load(random_workspace(seed, harsh=harsh)).compile(device=device)
    model.chunk = chunk
    result, fit = hf.ranking(model, prefit=True, bounds=free), hf.fit(model, bounds=free)
    for impact in result.impacts[:3]:
        assert impact.fit.uncertainty == pytest.approx(fit.uncertainties[impact.name], rel=1e-4)
        for value, shift in zip(impact.held, impact.postfit, strict=True):
            refit = hf.fit(model, fixed={impact.name: value}, bounds=free)
            assert shift == pytest.approx(refit.values["mu"] - fit.values["mu"], abs=1e-4)


def test_ranking_warns_of_a_poi_on_its_bound():
    assert "hides impacts" in hf.ranking(hf.load(two_bin()).compile()).notes[-1]


def test_undetermined_parameters_get_no_impact():
    model = hf.load(counting([5], [10], [20], modifier("k", "normfactor"))).compile()
    result = hf.ranking(model)
    assert result.to_dict()["impacts"][0]["postfit"] == [None, None]
    assert "do not determine" in " ".join(result.notes)
    # The total is determined all the same.
    assert hf.yields(model)["SR"].total.sum_error == pytest.approx(20**0.5, rel=1e-3)


@pytest.mark.parametrize("sequential", [False, True])
def test_breakdown_from_the_covariance(linear, sequential):
    groups = {"A": "al*", "B": ["beta"]}
    result = hf.breakdown(linear, groups, method="covariance", sequential=sequential)
    sizes = {name: errors[1] * SIGNAL for name, errors in result.parts()}
    expected = {"A": 6, "B": 8, "systematic": 10, "statistical": 20, "total": 500**0.5}
    assert sizes == pytest.approx(expected)
    assert result.members == {"A": ("alpha",), "B": ("beta",)}


def test_breakdown_by_refits(linear):
    result = hf.breakdown(linear, {"A": "alpha", "B": "beta"}, sequential=True)
    alone = hf.interval(linear.with_parameters({"alpha": 0, "beta": 0}))["mu"].errors
    assert result.statistical == pytest.approx(np.abs(alone))
    assert result.total == pytest.approx(np.abs(hf.interval(linear)["mu"].errors))
    assert np.hypot(*result.groups.values()) == pytest.approx(result.systematic)
    assert result.groups["B"] == pytest.approx([8 / SIGNAL] * 2, rel=0.03)


def test_breakdown_has_no_side_that_the_interval_lacks():
    result = hf.breakdown(hf.load(two_bin()).compile())
    assert (result.total[0], result.systematic[0]) == (None, None)
    assert result.systematic[1] > 0


def test_yields_of_linear_shifts(linear):
    before, after = hf.yields(linear, "prefit")["SR"], hf.yields(linear)["SR"]
    assert before.total[2:] == pytest.approx((350, 10))
    assert before.samples["signal"][2:] == (SIGNAL, 0)
    assert after.total[2:] == pytest.approx((COUNT, 20))
    assert after.samples["signal"][2:] == pytest.approx((100, 500**0.5))
    assert hf.yields(linear).signals == ("signal",)


def test_yield_errors_follow_the_autograd_jacobian():
    model = hf.load(random_workspace(4)).compile()
    fit, result = hf.fit(model), hf.yields(model)
    slopes = torch.autograd.functional.jacobian(model.rates, model.vector(fit.values)).numpy()
    covariance = slopes @ fit.covariance @ slopes.T
    for name, bins in model.channels.items():
        assert result[name].total.errors == pytest.approx(covariance.diagonal()[bins] ** 0.5)
        assert result[name].total.sum_error == pytest.approx(covariance[bins, bins].sum() ** 0.5)


def test_goodness_is_the_poisson_deviance(device):
    counts, rates = np.array([25, 14, 40, 0]), np.array([20, 20, 30, 0])
    document = counting([1, 1, 1, 0], rates.tolist(), counts.tolist())
    result = hf.goodness_of_fit(hf.load(document).compile(device=device).with_parameters({"mu": 0}))
    deviance = (
        2 * (stats.poisson.logpmf(counts, counts) - stats.poisson.logpmf(counts, rates)).sum()
    )
    assert (result.statistic, result.degrees_of_freedom) == (pytest.approx(deviance), 3)
    assert result.p_value == pytest.approx(stats.chi2.sf(deviance, 3))


def test_goodness_toys_match_an_exact_sum(device):
    model = hf.load(counting([1], [2.5], [5])).compile(device=device).with_parameters({"mu": 0})
    result, n = hf.goodness_of_fit(model, toys=4000, seed=1), np.arange(40)
    deviance = stats.poisson.logpmf(n, n) - stats.poisson.logpmf(n, 2.5)
    exact = stats.poisson.pmf(n, 2.5)[deviance >= deviance[5]].sum()
    assert result.p_value == pytest.approx(exact, abs=3 * result.p_error)
    assert "doubtful" in hf.goodness_of_fit(model).notes[-1]


@pytest.mark.parametrize("fixed", [{}, {"norm": 0.5}])
def test_goodness_toys_reach_chi2_at_large_counts(fixed):
    shifts = normsys("norm", 0.99, 1.01), modifier("stat", "staterror", [20, 20, 20])
    document = counting([200, 100, 0], [1000] * 3, [1460, 1150, 1020], *shifts)
    result = hf.goodness_of_fit(hf.load(document).compile().with_parameters(fixed), toys=1500)
    assert result.degrees_of_freedom == 2
    assert result.toy_statistics.mean() == pytest.approx(2, abs=0.2)
    assert result.p_value == pytest.approx(result.asymptotic_p, abs=3 * result.p_error)


def test_an_empty_tail_gives_a_bound():
    result = hf.goodness_of_fit(hf.load(counting([1, 0], [20, 20], [20, 70])).compile(), toys=100)
    assert result.is_bound and result.p_error is None
    assert (1 - result.p_value) ** 100 == pytest.approx(0.05)
    assert "p < 0.03" in repr(result)


def test_a_perfect_fit_by_construction_has_no_p_value(linear):
    assert math.isnan(hf.goodness_of_fit(linear).p_value)


@pytest.mark.parametrize("convention", ["histforge", "spey"])
def test_simplified_likelihoods(convention):
    covariance = np.array([[4e4, 1e4], [1e4, 9e4]])
    inputs = {"observations": [1_000_900, 999_000], "background": [1e6, 1e6], "signal": [500, 0]}
    model = hf.simplified(
        "correlated_background", covariance=covariance, convention=convention, **inputs
    )
    assert hf.yields(model, "prefit")["SR"].total.sum_error == pytest.approx(
        covariance.sum() ** 0.5
    )
    assert hf.goodness_of_fit(model).statistic == pytest.approx(1000**2 / 1.09e6, rel=2e-3)
    assert hf.cls_curve(model, [2.0]).observed == pytest.approx([hf.cls(model, 2.0).observed])


CALLS = [
    *(hf.interval, hf.likelihood_scan, hf.two_sided_test, hf.cls_curve, hf.pulls),
    *(hf.correlations, hf.ranking, hf.breakdown, hf.yields, hf.goodness_of_fit),
]


@pytest.mark.parametrize("call", CALLS)
def test_results_of_a_model_with_no_nuisance_parameter(call):
    result = call(hf.load(counting([4, 1], [10, 9], [20, 9])).compile())
    document = json.loads(json.dumps(result.to_dict(), allow_nan=False))
    assert pickle.loads(pickle.dumps(result)).to_dict() == document
    assert repr(result).startswith(f"<{type(result).__name__} ")
    table = result.table()
    assert all(len(row) == len(table.header) for row in table.rows)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hf.ranking(m, method="hesse"), "method of ranking"),
        (lambda m: hf.ranking(m, poi="stat"), "exactly one"),
        (lambda m: hf.breakdown(m, {"jets": "JES*"}), "no parameter matches 'JES"),
        (lambda m: hf.yields(m, "post-fit"), "Did you mean 'postfit'"),
        (lambda m: hf.yields(m)["sr"], "Did you mean 'SR'"),
        (lambda m: hf.goodness_of_fit(m, toys=0), "number of toys"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(hf.InputError, match=message):
        call(hf.load(two_bin()).compile())


def test_a_misspelt_option_of_the_goodness_of_fit_is_refused():
    with pytest.raises(TypeError, match="ntoys"):
        hf.goodness_of_fit(hf.counting_experiment([5], [50], [53]).compile(), ntoys=100)
