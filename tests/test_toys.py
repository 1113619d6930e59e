"""CLs, p0 and limits from toys, against exact sums, the asymptotic formulae and pyhf."""

import json
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.optimize import brentq
from scipy.stats import poisson

import histforge as hf
from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.inference.toys import ratios
from histforge.inference.toys.ensemble import Ensemble, ToyRunner, draw
from histforge.inference.toys.experiment import Experiment
from tests.workspaces import counting, modifier, normsys, random_workspace, two_bin


def map_toys(model, theta, count, seed, function, stream=0):
    return ToyRunner(seed).run(model, [Ensemble(theta, count, function, stream)])[0]


def one_bin(signal, background, observed, *modifiers, device="cpu"):
    return hf.load(counting([signal], [background], [observed], *modifiers)).compile(device=device)


def exact_cls(signal, background, observed):
    return poisson.cdf(observed, signal + background) / poisson.cdf(observed, background)


def assert_within_errors(values, errors, truth, sigmas=3.5):
    assert np.all(np.abs(np.subtract(values, truth)) <= sigmas * np.array(errors))


def the_data(fitter, data):
    return data


@pytest.mark.parametrize("statistic", ["qtilde", "q", "lep", "tevatron"])
def test_cls_equals_poisson_sums(statistic, device):
    result = hf.cls(one_bin(5, 3.2, 2, device=device), toys=50_000, seed=1, statistic=statistic)
    assert_within_errors(result.observed, result.error, exact_cls(5, 3.2, 2))
    assert result.error < 0.05 * result.observed
    band = exact_cls(5, 3.2, poisson.ppf(SIGMA_QUANTILES, 3.2))
    assert_within_errors(result.expected, result.expected_errors, band)
    assert result.clb == pytest.approx(poisson.cdf(2, 3.2), abs=0.01)


def test_ties_count_where_there_is_no_background(device):
    result = hf.cls(one_bin(2.5, 0, 0, device=device), toys=20_000)
    assert_within_errors(result.observed, result.error, math.exp(-2.5))
    assert result.clb == 1


def test_toys_with_other_auxiliary_data_still_tie():
    # With no event, q̃ is 2s whatever the auxiliary measurement, up to the fits' rounding.
    result = hf.cls(one_bin(3, 0.5, 0, normsys("norm", 0.7, 1.3)), toys=4000)
    assert_within_errors(result.observed, result.error, math.exp(-3))
    assert result.clb > 0.55


@pytest.mark.parametrize("statistic", ["q0", "lep", "tevatron"])
def test_p0_equals_poisson_sums(statistic, device):
    result = hf.discovery(one_bin(4, 3.2, 8, device=device), toys=50_000, statistic=statistic)
    assert_within_errors(result.p0, result.error, poisson.sf(7, 3.2))
    median = poisson.median(7.2)
    assert_within_errors(result.expected_p0, result.expected_error, poisson.sf(median - 1, 3.2))
    assert result.z == pytest.approx(2.12, abs=0.04)


@pytest.mark.parametrize("expected", ["postfit", "prefit"])
def test_large_counts_follow_the_asymptotic_formulae(expected):
    document = counting([90, 60], [4000, 3000], [4130, 2990], modifier("s", "shapesys", [40, 60]))
    model = hf.load(document).compile()
    toys, formula = (hf.cls(model, expected=expected, toys=n) for n in (20_000, None))
    assert_within_errors(toys.observed, toys.error, formula.observed)
    assert_within_errors(toys.expected[:4], toys.expected_errors[:4], formula.expected[:4])
    # Over 2.3% of background toys fit more signal than is tested, and tie at q̃ = 0.
    assert toys.expected[4] == 1
    toys, formula = (hf.discovery(model, expected=expected, toys=n) for n in (20_000, None))
    assert_within_errors(toys.p0, toys.error, formula.p0)
    assert_within_errors(toys.expected_p0, toys.expected_error, formula.expected_p0)


def test_errors_match_the_scatter_between_seeds():
    model = hf.load(two_bin()).compile()
    results = [hf.cls(model, 0.6, toys=1500, seed=seed) for seed in range(40)]
    scatter = np.std([(r.observed, *r.expected[1:4]) for r in results], 0, ddof=1)
    claimed = np.mean([(r.error, *r.expected_errors[1:4]) for r in results], 0)
    assert np.all((scatter > 0.6 * claimed) & (scatter < 1.35 * claimed))


def test_each_toy_has_pyhfs_statistic():
    pyhf = pytest.importorskip("pyhf")
    model, theirs = hf.load(two_bin()).compile(), pyhf.Workspace(two_bin()).model()
    settings = theirs.config.suggested_init(), theirs.config.suggested_bounds(), [False] * 3
    for ensemble in Experiment(model, 1.0, "qtilde", True).ensembles(12, 12, 0, 0):
        ours = map_toys(model, ensemble.theta, 12, 0, ensemble.function, stream=ensemble.stream)
        data = draw(model, ensemble, 0).tolist()
        found = [pyhf.infer.test_statistics.qmu_tilde(1.0, x, theirs, *settings) for x in data]
        assert ours[:, 0] == pytest.approx(np.ravel(found), abs=1e-4)


@pytest.mark.parametrize("seed", [3, 9])
def test_toy_fits_equal_those_of_observed_data(seed, device):
    model = hf.load(random_workspace(seed, harsh=True)).compile(device=device)
    for ensemble in Experiment(model, 1.0, "qtilde", True).ensembles(3, 3, 0, 0):
        ours = map_toys(model, ensemble.theta, 3, 0, ensemble.function, stream=ensemble.stream)
        alone = [hf.statistic(model.with_data(row)) for row in draw(model, ensemble, 0)]
        assert ours[:, 0] == pytest.approx(alone, rel=1e-5, abs=1e-4)


def test_lep_and_tevatron_ratios_on_the_data():
    model = hf.load(two_bin()).compile()
    lep = 2 * (23 - 51 * math.log(62 / 50) - 48 * math.log(63 / 52))
    assert hf.cls(model, toys=10, statistic="lep").q == pytest.approx(lep)
    profiles = [hf.fit(model, fixed={"mu": mu}).twice_nll for mu in (1, 0)]
    assert hf.cls(model, toys=10, statistic="tevatron").q == pytest.approx(-np.diff(profiles)[0])


def test_a_toy_depends_on_its_seed_stream_and_place_alone():
    model = hf.load(two_bin()).compile()
    theta = model.init[0]
    whole = map_toys(model, theta, 9000, 5, the_data)
    assert np.array_equal(map_toys(model, theta, 100, 5, the_data), whole[:100])
    assert np.array_equal(
        draw(model, Ensemble(theta, 300, the_data, first=4000), 5), whole[4000:4300]
    )
    assert not np.array_equal(map_toys(model, theta, 100, 5, the_data, stream=1), whole[:100])
    assert not np.array_equal(map_toys(model, theta, 100, 6, the_data), whole[:100])
    # Counts and auxiliary data both fluctuate, as Poisson variables.
    assert whole.var(0) == pytest.approx([62, 63, 2500 / 9, 2704 / 49], rel=0.06)


def test_results_do_not_depend_on_chunks_or_workers():
    model = hf.load(two_bin()).compile()
    alone = hf.cls(model, toys=5000, seed=3, workers=1)
    assert hf.cls(model, toys=5000, seed=3, workers=2) == alone
    with ThreadPoolExecutor(2) as executor:
        assert hf.cls(model, toys=5000, seed=3, executor=executor) == alone
    model.chunk = 200
    assert hf.cls(model, toys=5000, seed=3) == alone
    assert hf.cls(model, toys=5000, seed=4).observed != alone.observed
    assert pickle.loads(pickle.dumps(alone)) == alone


def test_an_empty_tail_gives_a_bound():
    result = hf.discovery(one_bin(5, 1, 20), toys=1000)
    assert result.is_bound
    assert (1 - result.p0) ** 1000 == pytest.approx(0.05)
    assert "p0 < 0.00299" in repr(result)
    assert "upper bound" in result.notes[0]
    exclusion = hf.cls(one_bin(60, 3, 3), toys=1000).to_dict()
    assert exclusion["CLs_obs_is_bound"]
    assert exclusion["CLs_obs"] == pytest.approx(0.003 / exclusion["CLb"], rel=0.01)
    assert exclusion["CLs_exp"] == pytest.approx([0.003] * 5, rel=0.06)


def test_a_band_from_few_toys_stays_in_order():
    model = hf.load(two_bin()).compile()
    results = [hf.cls(model, toys=200, seed=seed) for seed in range(10)]
    assert all(list(result.expected) == sorted(result.expected) for result in results)
    assert all(result.expected_is_bound[0] and result.notes for result in results)


def test_a_deficit_beyond_all_toys_excludes_nothing():
    result = hf.cls(one_bin(5, 100, 20), toys=500)
    assert (result.observed, result.is_bound) == (1, True)


def test_a_simple_ratio_refuses_data_that_the_background_cannot_give():
    model = one_bin(2.5, 0, 2)
    result = hf.cls(model, toys=4000)
    assert_within_errors(result.observed, result.error, poisson.cdf(2, 2.5))
    with pytest.raises(hf.FitError, match="cannot rank these data"):
        hf.cls(model, toys=10, statistic="lep")


def test_no_signal_is_never_excluded():
    result = hf.cls(hf.load(two_bin()).compile(), 0.0, toys=100)
    assert (result.observed, *result.expected) == (1,) * 6


class Fragile(hf.Model):
    """A unit Gaussian whose likelihood is not a number for data above a threshold."""

    def __init__(self, threshold):
        super().__init__([hf.Parameter("mu", 0.0, 0.0, 10.0, False)], [0.0], "mu")
        self.threshold = threshold

    def nll(self, theta, data):
        return (theta - data).square().sum(1) / 2 + 0 * (self.threshold - data[:, 0]).sqrt()

    def expected_data(self, theta):
        return theta

    def sample(self, theta, generator):
        return theta + self.tensor(generator.standard_normal(theta.shape))


def test_failed_toys_are_counted_against_the_exclusion():
    sound, fragile = (hf.cls(Fragile(threshold), toys=600) for threshold in (99.0, 3.2))
    assert_within_errors(sound.observed, sound.error, 0.3173)
    assert sound.counts == (1200, 0, 0)
    assert fragile.counts.failed > 0
    assert fragile.observed > sound.observed
    assert f"{fragile.counts.failed} of 1200 toys failed" in fragile.notes[-1]
    with pytest.raises(hf.FitError, match="of 100 toys failed"):
        hf.cls(Fragile(1.0), toys=100)


def test_a_toy_that_fails_once_is_retried(monkeypatch):
    model = hf.load(two_bin()).compile()
    sound, minimise = hf.cls(model, toys=200), ratios.minimise

    def failing(*arguments, **options):
        minimum = minimise(*arguments, **options)
        minimum.value[:5] = torch.nan
        return minimum

    monkeypatch.setattr(ratios, "minimise", failing)
    retried = hf.cls(model, toys=200)
    assert (retried.observed, retried.counts.failed) == (sound.observed, 0)
    assert retried.counts.retried >= 10


@pytest.mark.parametrize(("background", "observed"), [(0, 0), (3.2, 1), (5.5, 11)])
def test_limits_equal_poisson_sums(background, observed, device):
    result = hf.upper_limit(
        one_bin(2, background, observed, device=device), toys=2000, precision=0.03
    )
    counts = [observed, *poisson.ppf(SIGMA_QUANTILES, background)]
    exact = [brentq(lambda s, n=n: exact_cls(s, background, n) - 0.05, 0, 99) / 2 for n in counts]
    limits, errors = (result.observed, *result.expected), (result.error, *result.expected_errors)
    assert_within_errors(limits, errors, exact)
    assert max(np.divide(errors, limits)) <= 0.03


def test_limits_reach_a_fine_precision_near_the_crossing():
    result = hf.upper_limit(one_bin(1, 0, 0), 0.9, toys=1000, quantiles=(), precision=0.003)
    assert result.error <= 0.003 * result.observed
    assert_within_errors(result.observed, result.error, math.log(10))
    near = sum(x.counts.total for x in result.points if abs(x.mu / result.observed - 1) < 0.1)
    assert near > 0.8 * result.counts.total


@pytest.mark.parametrize("expected", ["postfit", "prefit"])
def test_limits_at_large_counts_follow_the_formulae(expected):
    model = one_bin(100, 1e4, 10300, normsys("norm", 0.98, 1.02))
    options = {"quantiles": [0.5, 0.84], "expected": expected}
    toys, formula = hf.upper_limit(model, toys=2000, **options), hf.upper_limit(model, **options)
    assert_within_errors(toys.observed, toys.error, formula.observed)
    assert_within_errors(toys.expected, toys.expected_errors, formula.expected)


def test_a_limit_says_when_the_toys_ran_out():
    options = {"toys": 1000, "quantiles": (), "max_toys": 20_000}
    result = hf.upper_limit(one_bin(1, 0, 0), precision=0.001, **options)
    assert result.counts.total <= 20_000
    assert "not 0.001" in result.notes[0]
    with pytest.raises(hf.FitError, match="too few to enclose the observed limit"):
        hf.upper_limit(one_bin(1, 100, 30), **options)


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (hf.cls, {"toys": 0}, "number of toys"),
        (hf.cls, {"toys": 2.5}, "number of toys"),
        (hf.cls, {"toys": 10**12}, "number of toys"),
        (hf.cls, {"toys": 10, "seed": -1}, "not a seed"),
        (hf.cls, {"toys": 10, "workers": 0}, "number of workers"),
        (hf.cls, {"toys": 10, "mu": -1}, "cannot be tested"),
        (hf.cls, {"statistic": "lep"}, "needs toys"),
        (hf.discovery, {"toys": 10, "statistic": "qtilde"}, "statistic for discovery"),
        (hf.upper_limit, {"toys": 10, "precision": 0}, "not a precision"),
        (hf.upper_limit, {"precision": 0.1}, "toys only"),
    ],
)
def test_bad_arguments_are_refused(call, options, message):
    with pytest.raises(hf.InputError, match=message):
        call(one_bin(1, 1, 1), **options)


@pytest.mark.parametrize(
    ("name", "call"), [("cls", hf.cls), ("p0", hf.discovery), ("limit", hf.upper_limit)]
)
def test_commands_keep_the_asymptotic_keys(name, call, command, save):
    path = save(counting([3], [2], [4]))
    arguments = (name, path, "--calctype", "toybased", "--ntoys", 500, "--seed", 7)
    found = json.loads(command(*arguments).stdout)
    assert found == call(hf.load(path).compile(), toys=500, seed=7).to_dict()
    assert found.keys() > json.loads(command(name, path).stdout).keys()
    assert "toys" in command(*arguments, "--table").stdout


@pytest.mark.parametrize("flags", [["--seed", 1], ["--calctype", "asymptotics", "--ntoys", 9]])
def test_toy_flags_need_toys(flags, command, save):
    result = command("cls", save(two_bin()), *flags)
    assert result.exit_code == 2
    assert "needs --calctype toybased" in result.stderr
