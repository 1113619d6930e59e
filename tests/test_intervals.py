"""Intervals, scans, two-sided tests and the CLs curve, against closed forms and brute force."""

import math
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import histforge as hf
from histforge.inference.two_sided import log_bounded_tail, log_chi2_tail
from tests.workspaces import (
    counting,
    histosys,
    modifier,
    normsys,
    random_workspace,
    sample,
    signal,
    two_bin,
    workspace,
)

FREE = {"mu": (None, None)}
COVARIANCE = np.array([[4.0, 1.2, 0.3], [1.2, 1.0, -0.2], [0.3, -0.2, 0.5]])
MEASURED = np.array([1.0, -2.0, 0.5])


class Normal(hf.Model):
    """Three correlated Gaussian measurements, whose profiles are exact parabolas."""

    def __init__(self, device="cpu"):
        super().__init__([hf.Parameter(name, 0.0) for name in "abc"], MEASURED, "a", device)
        self.precision = self.tensor(np.linalg.inv(COVARIANCE))

    def nll(self, theta, data=None):
        return ((theta - data) @ self.precision * (theta - data)).sum(-1) / 2

    def expected_data(self, theta):
        return theta


class TwoWells(hf.Model):
    """A likelihood whose shallower minimum lies next to the start."""

    def __init__(self):
        super().__init__([hf.Parameter("x", 1.0)], [0.0], "x")

    def nll(self, theta, data=None):
        return (0.3 * (theta**2 - 1) ** 2 + 0.05 * theta).sum(-1)

    def expected_data(self, theta):
        return 0 * theta


def poisson_ends(count, rise=1.0):
    def excess(rate):
        return 2 * (rate - count - count * math.log(rate / count)) - rise

    return np.array([optimize.brentq(excess, 1e-9, count), optimize.brentq(excess, count, 1e4)])


@pytest.mark.parametrize("cl", [0.6826894921370859, 0.95, 0.999])
def test_counting_interval(cl, device):
    model = hf.load(counting([4], [10], [30])).compile(device=device)
    result = hf.interval(model, cl=cl)
    assert result.best == pytest.approx(5)
    expected = (poisson_ends(30, stats.chi2.ppf(cl, 1)) - 10) / 4
    assert result.interval == pytest.approx(expected, rel=1e-6)
    assert pickle.loads(pickle.dumps(result)) == result


def test_only_a_physical_upper_bound_holds():
    settings = [{"name": "mu", "bounds": [[0, 10]]}]
    model = hf.load(counting([1], [10], [30], settings=settings)).compile()
    result = hf.interval(model)
    assert result.interval == pytest.approx(poisson_ends(30) - 10, rel=1e-6)
    assert "search range" in result.notes[0]
    bounded = hf.interval(model, bounds={"mu": (0, 22)})
    assert bounded.interval == (pytest.approx(result.interval[0]), None)
    assert "boundary at 22" in bounded.notes[0]


@pytest.mark.parametrize(("bounds", "best"), [(None, 0.0), (FREE, -1.5)])
def test_no_events_give_no_lower_end(bounds, best):
    result = hf.interval(hf.load(counting([2], [3], [0])).compile(), bounds=bounds)
    assert result.best == pytest.approx(best, abs=1e-5)
    assert result.interval == (None, pytest.approx(best + 0.25, abs=1e-5))
    assert result.to_dict()["interval"][0] is None


def test_a_flat_direction_has_no_ends():
    model = hf.load(counting([5], [10], [20], modifier("k", "normfactor"))).compile()
    result = hf.interval(model, bounds=FREE | {"k": (None, None)})
    assert result.interval == (None, None)
    assert "for ever" in result.notes[-1]


def test_several_parameters_of_a_users_model(device):
    result = hf.interval(Normal(device), ["c", "*"])
    assert list(result.estimates) == ["c", "a", "b"]
    for name, centre, sigma in zip("abc", MEASURED, np.sqrt(COVARIANCE.diagonal()), strict=True):
        assert result[name] == pytest.approx((centre, centre - sigma, centre + sigma))


def test_a_better_conditional_fit_replaces_the_best_fit():
    result = hf.interval(TwoWells())
    x = np.linspace(-2, 2, 400_001)
    nll = TwoWells().nll(torch.tensor(x).unsqueeze(1)).numpy()
    inside = x[nll < nll.min() + 0.5]
    assert result["x"] == pytest.approx((x[nll.argmin()], inside[0], inside[-1]), abs=1e-4)


@pytest.mark.parametrize("seed", [1, 2, 5, 21])
def test_ends_lie_where_separate_fits_say(seed):
    model = hf.load(random_workspace(seed, harsh=True)).compile()
    model = model.with_parameters(bounds={"mu": (0, None)})
    lowest, checked = hf.fit(model).half_deviance, 0
    for name, (_, *ends) in list(hf.interval(model, "*").estimates.items())[:4]:
        for end in filter(None, ends):
            rise = hf.fit(model, fixed={name: end}).half_deviance - lowest
            assert rise == pytest.approx(0.5, abs=1e-4)
            checked += 1
    assert checked


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: hf.interval(m, "mu_"), "Did you mean 'mu'"),
        (lambda m: hf.interval(m, cl=95), "confidence level"),
        (lambda m: hf.interval(m, []), "no free parameter"),
        (lambda m: hf.interval(m.with_parameters({"stat": 1}), "stat[0]"), "is fixed"),
        (lambda m: hf.likelihood_scan(m, "*"), "one or two"),
        (lambda m: hf.likelihood_scan(m, values={"mu": [-1, 1]}), "outside"),
        (lambda m: hf.likelihood_scan(m, values={"mu": [0, math.nan]}), "finite"),
        (lambda m: hf.likelihood_scan(m, ranges={"mu": (1, 1)}), "two different ends"),
        (lambda m: hf.likelihood_scan(m, "stat", points=10**4), "100,000"),
        (lambda m: hf.likelihood_scan(m, points=3).contours(), "no contours"),
        (lambda m: hf.two_sided_test(m, -1), "outside"),
        (lambda m: hf.two_sided_test(m, math.inf), "finite"),
        (lambda m: hf.cls_curve(m, [-1, 1]), "0 or more"),
        (lambda m: hf.cls_curve(m, points=1), "points"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(hf.InputError, match=message):
        call(hf.load(two_bin()).compile())


def test_scan_of_a_count(device):
    model = hf.load(counting([4], [10], [30])).compile(device=device)
    scan = hf.likelihood_scan(model)
    rate = 10 + 4 * scan.axes["mu"]
    assert scan.twice_delta_nll == pytest.approx(2 * (rate - 30 - 30 * np.log(rate / 30)), abs=1e-8)
    assert scan.twice_delta_nll[[0, -1]] == pytest.approx(9, abs=1e-4)
    assert scan.intervals() == [pytest.approx((poisson_ends(30) - 10) / 4, rel=1e-5)]


def test_scan_marks_impossible_points():
    model = hf.load(counting([4], [10], [3])).compile()
    scan = hf.likelihood_scan(model, values={"mu": [0, -3, -1.75]}, bounds=FREE)
    assert scan.to_dict()["twice_delta_nll"][:2] == [None, pytest.approx(0, abs=1e-8)]
    assert scan.twice_delta_nll[0] == math.inf


def test_scan_finds_both_pieces_of_a_split_interval():
    model = hf.load(counting([1], [100], [140], histosys("both_up", [130], [130]))).compile()
    model = model.with_parameters({"mu": 0})
    low, high = hf.likelihood_scan(model, ranges={"both_up": (-2, 2)}, points=81).intervals()
    assert low == pytest.approx((-high[1], -high[0]), abs=1e-3)
    assert high == pytest.approx(np.sort(np.abs(hf.interval(model, "both_up").interval)), abs=1e-3)


def test_contours_of_a_gaussian_are_its_ellipses(device):
    scan = hf.likelihood_scan(Normal(device), ["a", "b"])
    for cl in (0.68, 0.95):
        (line,) = scan.contours(cl)
        offset = line - MEASURED[:2]
        q = (offset @ np.linalg.inv(COVARIANCE[:2, :2]) * offset).sum(1)
        assert q == pytest.approx(stats.chi2.ppf(cl, 2), rel=2e-3)
        assert line[0] == pytest.approx(line[-1])


def test_frozen_scan_has_the_conditional_width():
    ((low, high),) = hf.likelihood_scan(Normal(), freeze=["b", "c"]).intervals()
    assert (high - low) / 2 == pytest.approx(np.linalg.inv(COVARIANCE)[0, 0] ** -0.5)


def test_two_sided_without_bounds_is_chi2(device):
    one = hf.two_sided_test(Normal(device), 5.0)
    assert (one.t, one.z, one.p_value) == pytest.approx((4, 2, stats.chi2.sf(4, 1)))
    two = hf.two_sided_test(Normal(device), {"a": 0, "b": 0})
    t = MEASURED[:2] @ np.linalg.solve(COVARIANCE[:2, :2], MEASURED[:2])
    assert two.p_value == pytest.approx(stats.chi2.sf(t, 2))


@pytest.mark.parametrize(
    ("tested", "low", "high"), [(3, 2, 4), (-1, -1, None), (-2, -2.5, 0), (4, 0, 4), (3, 2.5, None)]
)
def test_two_sided_with_bounds_matches_gaussian_draws(tested, low, high, device):
    result = hf.two_sided_test(Normal(device), tested, bounds={"a": (low, high)})
    draws = stats.norm.ppf((np.arange(200_000) + 0.5) / 200_000, tested, 2)

    def t(x):
        return ((x - tested) ** 2 - (x - np.clip(x, low, high)) ** 2) / 4

    assert result.t == pytest.approx(t(1.0))
    assert result.p_value == pytest.approx((t(draws) >= result.t).mean(), abs=1e-4)


def test_two_sided_at_zero_is_the_discovery_test():
    model = hf.load(counting([4], [10], [30], normsys("n", 0.9, 1.1))).compile()
    assert hf.two_sided_test(model, 0).log_p == pytest.approx(hf.discovery(model).log_p0)


def test_far_tails_do_not_underflow():
    assert log_chi2_tail(4000, 2) == pytest.approx(-2000)
    assert log_chi2_tail(4000, 1) == pytest.approx(log_bounded_tail(4000, math.inf, math.inf))


@pytest.mark.parametrize("options", [{}, {"statistic": "q"}, {"expected": "prefit"}])
def test_cls_curve_is_the_single_tests(options, device):
    model = hf.load(two_bin()).compile(device=device)
    curve = hf.cls_curve(model, points=4, **options)
    assert curve.mu[-1] > curve.limit.expected[-1]
    assert curve.observed[0] == pytest.approx(1)
    for index in (1, 3):
        single = hf.cls(model, float(curve.mu[index]), **options)
        assert curve.observed[index] == pytest.approx(single.observed, rel=1e-6)
        assert curve.expected[index] == pytest.approx(single.expected, rel=1e-6)
        assert curve.clb[index] == pytest.approx(single.clb, rel=1e-6)


def test_two_signals_are_measured_together():
    second = sample("other", [0, 5], modifier("mu_other", "normfactor"))
    samples = [signal([4, 0]), second, sample("background", [10, 10])]
    result = hf.interval(hf.load(workspace({"SR": ([30, 25], samples)})).compile(), "mu*")
    assert result["mu"][1:] == pytest.approx((poisson_ends(30) - 10) / 4, rel=1e-6)
    assert result["mu_other"][1:] == pytest.approx((poisson_ends(25) - 10) / 5, rel=1e-6)
