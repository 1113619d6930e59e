"""Statistics against closed forms, published numbers and SciPy."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import histforge as hf
from tests import scalar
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


def compiled(document, **options):
    return hf.load(document).compile(**options)


def deviance(count, rate):
    """Twice the Poisson half deviance, which keeps its digits when the two are close."""
    excess = (rate - count) / count if count else 0
    return 2 * count * (excess - math.log1p(excess)) if count else 2 * rate


def exact_log_cls(mu, s, b, n):
    """Asymptotic CLs of one bin with no nuisance parameter."""
    best = max((n - b) / s, 0)
    q = deviance(n, b + mu * s) - deviance(n, b + best * s) if best <= mu else 0
    width = math.sqrt(deviance(b, b + mu * s))
    t = math.sqrt(q) - width if q <= width**2 else (q - width**2) / (2 * width)
    return stats.norm.logsf(t + width) - stats.norm.logsf(t)


def test_the_two_bin_example(device):
    model = compiled(two_bin(), device=device)
    result = hf.cls(model)
    assert result.observed == pytest.approx(0.0525155, abs=5e-8)
    assert result.expected[2] == pytest.approx(0.0644552, abs=5e-8)
    assert hf.upper_limit(model).observed == pytest.approx(1.01157, abs=5e-6)


@pytest.mark.parametrize(
    ("s", "b", "n"),
    [(5, 20, 18), (5, 20, 60), (3, 0.01, 0), (2, 1e-6, 3), (40, 1e3, 500), (3e4, 1e9, 1e9 + 2e4)],
)
def test_counting_experiments_equal_the_closed_form(s, b, n, device):
    model = compiled(counting([s], [b], [n]), device=device)
    formulae = {"calctype": "asymptotics"}
    assert hf.cls(model, **formulae).log_observed == pytest.approx(exact_log_cls(1, s, b, n), 1e-6)
    for cl in (0.68, 0.95, 0.9999):
        root = optimize.brentq(
            lambda mu, cl=cl: exact_log_cls(mu, s, b, n) - math.log(1 - cl), 1e-3, 1e3
        )
        assert hf.upper_limit(model, cl, **formulae).observed == pytest.approx(root, 1e-5)
    result = hf.discovery(model, **formulae)
    assert result.z == pytest.approx(math.sqrt(deviance(n, b)) * (n > b), abs=1e-5)
    assert result.expected_z == pytest.approx(math.sqrt(deviance(s + b, b)), 1e-5)


@pytest.mark.parametrize("scale", [1e-9, 1e-6, 1e-3, 1e3, 1e6, 1e9])
def test_a_limit_is_inverse_to_the_scale_of_the_signal(scale):
    def limits(k):
        document = counting([6 * k, 2 * k], [40, 9], [47, 8], normsys("xsec", 0.8, 1.3))
        result = hf.upper_limit(compiled(document))
        return np.array([result.observed, *result.expected]) * k

    assert_allclose(limits(scale), limits(1), 1e-5)


def test_probabilities_below_the_smallest_float_keep_their_logarithm():
    result = hf.cls(compiled(counting([1e4], [100], [100])))
    assert result.observed == 0
    assert result.log_observed == pytest.approx(exact_log_cls(1, 1e4, 100, 100), 1e-9)
    assert "e-4" in repr(result)
    excess = hf.discovery(compiled(counting([1], [100], [5000])))
    assert excess.log_p0 == pytest.approx(stats.norm.logsf(math.sqrt(deviance(5000, 100))), 1e-9)


@pytest.mark.parametrize(("n", "mu"), [(12, 1.0), (25, 0.5), (25, 2.0)])
def test_the_four_statistics(n, mu):
    model = compiled(counting([5], [20], [n], settings=[{"name": "mu", "bounds": [[-3, 1]]}]))
    tested, best = deviance(n, 20 + 5 * mu), (n - 20) / 5
    assert hf.statistic(model, mu, "t") == pytest.approx(tested)
    assert hf.statistic(model, mu, "q") == pytest.approx(tested * (best < mu))
    bounded = tested - deviance(n, 20) * (best < 0)
    assert hf.statistic(model, mu, "qtilde") == pytest.approx(bounded * (best < mu))
    assert hf.statistic(model, kind="q0") == pytest.approx(deviance(n, 20) * (best > 0))


def test_q_lets_the_best_fit_go_negative():
    result = hf.cls(compiled(counting([5], [20], [12])), statistic="q")
    root, width = math.sqrt(deviance(12, 25)), math.sqrt(deviance(20, 25))
    assert result.observed == pytest.approx(stats.norm.sf(root) / stats.norm.cdf(width - root))


def test_asimov_data_move_the_auxiliary_data():
    model = compiled(counting([5], [20], [30], modifier("stat", "shapesys", [4])))
    gamma = (30 + 25) / (20 + 25)
    assert_allclose(hf.asimov_data(model), [20 * gamma, 25 * gamma])
    assert_allclose(hf.asimov_data(model, 2.0, expected="prefit"), [30, 25])
    blind = model.with_data(hf.asimov_data(model, expected="prefit"))
    assert hf.cls(model, expected="prefit").expected[2] == pytest.approx(hf.cls(blind).observed)
    limit = hf.upper_limit(model, expected="prefit")
    assert limit.expected[2] == pytest.approx(hf.upper_limit(blind).observed, 1e-5)
    assert limit.observed == pytest.approx(hf.upper_limit(model).observed)


def test_a_fit_gives_the_closed_form_covariance(device):
    document = workspace(
        {
            "CR": ([200], [sample("b", [100], modifier("k", "normfactor"))]),
            "SR": ([50], [signal([10]), sample("b", [10], modifier("k", "normfactor"))]),
        }
    )
    model = compiled(document, device=device)
    result = hf.fit(model)
    assert result.values == pytest.approx({"k": 2, "mu": 3})
    assert_allclose(result.covariance, [[0.02, -0.02], [-0.02, 0.52]], 1e-7)
    assert hf.fit(model, fixed={"k": 1}).values["mu"] == pytest.approx(4)
    bounded = hf.fit(model, bounds={"mu": (None, 1.5)})
    assert (bounded.values["mu"], bounded.at_bound) == (1.5, ("mu",))
    with pytest.raises(hf.InputError, match="Did you mean 'mu'"):
        hf.fit(model, fixed={"mu_": 1})


def test_a_flat_direction_has_an_infinite_uncertainty_and_no_limit():
    model = compiled(
        workspace({"SR": ([25], [signal([5], modifier("k", "normfactor")), sample("b", [20])])})
    )
    result = hf.fit(model)
    assert result.values["mu"] * result.values["k"] == pytest.approx(1)
    assert result.uncertainties["mu"] == math.inf
    assert hf.upper_limit(model).observed == math.inf


@pytest.mark.parametrize("seed", range(4))
def test_no_fit_by_scipy_is_lower(seed):
    spec = hf.load(random_workspace(seed)).spec()
    names = [parameter.name for parameter in spec.parameters]
    found = optimize.minimize(
        lambda x: scalar.nll(spec, dict(zip(names, x, strict=True))),
        [parameter.init for parameter in spec.parameters],
        bounds=[(max(p.low, 0.05 * p.init or -5), p.high) for p in spec.parameters],
    )
    result = hf.fit(compiled(random_workspace(seed)))
    assert result.twice_nll / 2 == pytest.approx(scalar.nll(spec, result.values), 1e-10)
    assert result.twice_nll / 2 < found.fun + 1e-7


def test_a_saddle_is_left_and_both_minima_are_seen():
    # Both variations go up, so the gradient at 0 vanishes; the data want more.
    model = compiled(counting([5], [100], [150], histosys("up", [125], [125])))
    alphas = np.linspace(0, 3, 300_001)
    rates = 100 + 25 * alphas * np.where(
        alphas < 1, (15 * alphas - 10 * alphas**3 + 3 * alphas**5) / 8, 1
    )
    lowest = (rates - 150 - 150 * np.log(rates / 150) + alphas**2 / 2).min()
    result = hf.fit(model, fixed={"mu": 0})
    assert result.half_deviance == pytest.approx(lowest)
    assert result.second_minimum == ("up",)
    assert hf.fit(model, fixed={"mu": 0}, global_search=False).values["up"] == 0


def test_a_minimum_on_a_kink():
    document = counting([5], [100], [80], histosys("up", [110], [120]))
    result = hf.fit(compiled(document, interpolation={"histosys": "code0"}), fixed={"mu": 0})
    assert result.values["up"] == pytest.approx(0, abs=1e-12)
    assert result.half_deviance == pytest.approx(deviance(80, 100) / 2)


@pytest.mark.parametrize("scale", [1e-5, 1, 1e3])
@pytest.mark.parametrize("count", [0, 1e-9])
def test_an_empty_bin_stops_at_a_total_of_zero(scale, count):
    shape = histosys("shape", [-scale, 70], [3 * scale, 130])
    result = hf.fit(compiled(counting([0, 1], [scale, 100], [count, 40], shape)), fixed={"mu": 0})
    assert result.values["shape"] == pytest.approx(-0.5, abs=1e-4)


def test_a_signal_that_can_be_switched_off_has_no_limit():
    off = histosys("off", [0.0], [20.0])
    result = hf.upper_limit(
        compiled(workspace({"SR": ([50], [signal([10], off), sample("b", [50])])}))
    )
    # q levels out at 1, the cost of α = −1, which is below every target.
    assert {result.observed, *result.expected} == {math.inf}
    assert result.to_dict()["limit_obs"] is None
    assert "does not exist" in result.notes[0]


def test_events_that_only_the_signal_explains():
    model = compiled(counting([2], [0], [3]))
    assert hf.fit(model).values["mu"] == pytest.approx(1.5)
    assert (hf.discovery(model).p0, hf.discovery(model).z) == (0, math.inf)
    result = hf.cls(model, 4)
    assert result.observed == pytest.approx(stats.poisson.cdf(3, 8), 1e-3)
    assert result.conventional.log_observed == pytest.approx(exact_log_cls(4, 2, 0, 3))


def test_a_start_with_a_negative_total_is_no_obstacle():
    samples = [signal([1]), sample("b", [5], modifier("k", "normfactor")), sample("minus", [-30])]
    assert hf.fit(compiled(workspace({"SR": ([20], samples)})), fixed={"mu": 0}).values[
        "k"
    ] == pytest.approx(10)


def test_a_negative_signal_is_limited_and_an_impossible_strength_refused():
    model = compiled(counting([-10], [100], [100]))
    expected = optimize.brentq(lambda mu: deviance(100, 100 - 10 * mu) - 1.959964**2, 0, 9)
    assert hf.upper_limit(model).observed == pytest.approx(expected, 1e-5)
    with pytest.raises(hf.FitError, match="'SR', bin 0: the expected yield is negative"):
        hf.cls(model, 11)


def test_a_model_with_no_poi_fits_but_is_not_tested():
    model = compiled(workspace({"SR": ([30], [sample("b", [20], modifier("k", "normfactor"))])}))
    assert hf.fit(model).values == pytest.approx({"k": 1.5})
    with pytest.raises(hf.InputError, match="POI 'mu' is not a parameter"):
        hf.cls(model)
    constant = compiled(workspace({"SR": ([30], [sample("b", [20])])}, poi=""))
    assert hf.fit(constant).twice_nll == pytest.approx(-2 * stats.poisson.logpmf(30, 20))


@pytest.mark.parametrize(
    "call",
    [
        lambda model: hf.cls(model, -1),
        lambda model: hf.cls(model, math.nan),
        lambda model: hf.cls(model, statistic="q1"),
        lambda model: hf.upper_limit(model, 95),
        lambda model: hf.upper_limit(model, quantiles=[0]),
        lambda model: model.with_data([1, 2]),
        lambda model: model.with_data([-1, 2, 3, 4]),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(hf.InputError):
        call(compiled(two_bin()))


def test_names_stay_text_in_the_notebook_view():
    model = compiled(counting([5], [20], [20], normsys("<b>x</b>", 0.9, 1.1)))
    assert "&lt;b&gt;x" in hf.fit(model)._repr_html_()


def test_an_excess_is_tested_where_the_nominal_signal_is_impossible():
    result = hf.discovery(compiled(counting([-1, 1], [1, 10], [3, 10])))
    assert result.z == 0 and math.isnan(result.expected_z)
    assert "no expected value" in result.notes[0]


def test_a_factor_on_its_bound_leaves_the_other_uncertainties():
    norm, transfer = modifier("n", "normfactor"), modifier("x", "normfactor")
    channels = {
        "A": ([30], [sample("b", [1], norm)]),
        "B": ([0], [sample("b", [1], norm, transfer)]),
    }
    result = hf.fit(compiled(workspace(channels, poi="")))
    assert result.uncertainties["n"] == pytest.approx(math.sqrt(30))
    assert math.isnan(result.uncertainties["x"]) and result.at_bound == ("x",)
