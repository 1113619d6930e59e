"""Every statistic works on a user's own likelihood, and agrees with the same model in bins."""

import pickle

import pytest
from scipy.stats import norm

import histforge as hf
from tests.user_models import Counting, Measurement
from tests.workspaces import counting, histosys

# Each takes a model and returns numbers.
EXACT = {
    "cls": lambda m: [(r := hf.cls(m)).observed, *r.expected],
    "cls_q": lambda m: [(r := hf.cls(m, statistic="q", expected="prefit")).observed, *r.expected],
    "limit": lambda m: [(r := hf.upper_limit(m)).observed, *r.expected],
    "discovery": lambda m: [hf.discovery(m).z],
    "fit": lambda m: [(r := hf.fit(m)).twice_nll, *r.values.values(), *r.uncertainties.values()],
    "statistic": lambda m: [hf.statistic(m, 2.0, "t")],
    "interval": lambda m: hf.interval(m).interval,
    "cls_curve": lambda m: hf.cls_curve(m, [0.5, 1.0, 2.0]).observed.tolist(),
    "two_sided": lambda m: numbers(hf.two_sided_test(m, 2.0)),
    "scan": lambda m: numbers(hf.likelihood_scan(m, points=5)),
    "ranking": lambda m: numbers(hf.ranking(m)),
    "pulls": lambda m: numbers(hf.pulls(m)),
    "correlations": lambda m: numbers(hf.correlations(m)),
    "breakdown": lambda m: numbers(hf.breakdown(m, {"all": "alpha"})),
    "goodness": lambda m: [(r := hf.goodness_of_fit(m)).statistic, r.asymptotic_p],
    "yields": lambda m: hf.yields(m).channels["SR"].total[0].tolist(),
}
# Both models draw the same numbers from a generator, so even these agree closely.
RANDOM = {
    "cls": lambda m: [hf.cls(m, toys=100).observed],
    "discovery": lambda m: [hf.discovery(m, toys=100).p0],
    "limit": lambda m: [hf.upper_limit(m, 0.8, quantiles=[0.5], toys=100, precision=0.5).observed],
    "goodness": lambda m: hf.goodness_of_fit(m, toys=20).toy_statistics.tolist(),
    "feldman_cousins": lambda m: hf.feldman_cousins(m, cl=0.68, toys=40, points=4).interval,
    "injection": lambda m: numbers(hf.injection_test(m, 1.0, toys=30)),
    "posterior": lambda m: [hf.posterior(m, effective_samples=400).upper_limit],
}


def numbers(result):
    def walk(value):
        if isinstance(value, dict):
            return walk([value[key] for key in sorted(value)])
        if isinstance(value, list):
            return [number for item in value for number in walk(item)]
        return [value] if isinstance(value, float) else []

    found = walk(result.to_dict())
    assert found
    return found


def twins(device):
    own = Counting([8, 5], [50, 30], [5, 2], [58, 36], device=device)
    document = counting([8, 5], [50, 30], [58, 36], histosys("alpha", [45, 28], [55, 32]))
    return own, hf.load(document).compile(device=device)


@pytest.mark.parametrize("name", EXACT)
def test_a_statistic_agrees_with_the_binned_twin(name, device):
    own, binned = twins(device)
    assert EXACT[name](own) == pytest.approx(EXACT[name](binned), rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("name", RANDOM)
def test_a_sampled_statistic_agrees_with_the_binned_twin(name):
    own, binned = twins("cpu")
    assert RANDOM[name](own) == pytest.approx(RANDOM[name](binned), rel=0.02, abs=1e-3)


def test_two_methods_are_enough(device):
    model = pickle.loads(pickle.dumps(Measurement(0.7, 0.5, device=device)))
    assert hf.interval(model).interval == pytest.approx((0.2, 1.2), abs=1e-5)
    assert hf.discovery(model).z == pytest.approx(1.4)
    # For a Gaussian, CLs and a flat prior on positive values give the same limit.
    limit = 0.7 + 0.5 * norm.isf(0.05 * norm.cdf(1.4))
    assert hf.upper_limit(model).observed == pytest.approx(limit, rel=1e-5)
    result = hf.posterior(model, effective_samples=2000)
    assert result.upper_limit == pytest.approx(limit, abs=4 * result.upper_limit_error)
    with pytest.raises(hf.InputError, match="Measurement cannot make toys"):
        hf.cls(model, toys=100)
    with pytest.raises(hf.InputError, match="Measurement has no saturated model"):
        hf.goodness_of_fit(model)
