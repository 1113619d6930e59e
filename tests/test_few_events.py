"""Nearly empty bins, against exact Poisson sums and toys."""

import json
import math
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.special import xlogy
from scipy.stats import norm, poisson

import histforge as hf
from histforge.inference import soft_bins
from histforge.scanning import batch
from tests.workspaces import counting, modifier, normsys, sample, signal, two_bin, workspace
from validation.few_events import WINDOW, counting_model, random_model, toys_at_limit


def compiled(document, **options):
    return hf.load(document).compile(**options)


def exact_cls(background, count, events):
    return poisson.cdf(count, background + events) / poisson.cdf(count, background)


def exact_limit(background, count):
    return optimize.brentq(lambda s: exact_cls(background, count, s) - 0.05, 0.1, 100)


@pytest.mark.parametrize(("background", "count"), [(0, 0), (0.01, 0), (0.3, 1), (1, 5), (4, 15)])
def test_one_bin_gets_the_exact_poisson_answers(background, count, device):
    model = compiled(counting([1], [background], [count]), device=device)
    limit, test = hf.upper_limit(model), hf.cls(model, 30)
    counts = [count, *(poisson.ppf(p, background) if background else 0 for p in limit.quantiles)]
    assert (limit.calctype, test.calctype) == ("counting", "counting")
    assert_allclose(
        [limit.observed, *limit.expected], [exact_limit(background, n) for n in counts], 1e-4
    )
    assert_allclose(
        [test.observed, *test.expected], exact_cls(background, np.array(counts), 30), 2e-4
    )
    assert limit.conventional.observed == hf.upper_limit(model, calctype="asymptotics").observed
    assert hf.cls(model, 0).observed == 1


@pytest.mark.parametrize(("background", "count"), [(0.001, 1), (0.3, 2), (1, 5), (0.1, 15)])
def test_p0_is_the_exact_poisson_tail(background, count):
    result = hf.discovery(counting_model(background, count, 0), 3)
    median = poisson.ppf(0.5, background + 3)
    assert_allclose(
        [result.p0, result.expected_p0], poisson.sf([count - 1, median - 1], background), 2e-4
    )
    assert result.z == pytest.approx(norm.isf(result.p0))


def test_the_limit_of_any_counting_experiment_has_about_the_right_cls():
    for background, count in product((0, 0.2, 1, 2, 3, 4.4, 4.6, 7, 10), (0, 1, 2, 4, 7, 15)):
        limit = hf.upper_limit(counting_model(background, count, 0), quantiles=[]).observed
        assert WINDOW[0] < exact_cls(background, count, limit) < WINDOW[1]


@pytest.mark.parametrize(
    "case", [(0.1, 1, 0.05), (0.1, 1, 0.5), (1, 5, 0.5), (2, 1, 0.05), (3, 2, 0.2)]
)
def test_toys_agree_with_the_limit_of_an_uncertain_background(case):
    assert WINDOW[0] < toys_at_limit(counting_model(*case))[1] < WINDOW[1]


@pytest.mark.parametrize("seed", range(4))
def test_toys_agree_with_the_limit_of_several_bins(seed):
    model = random_model(seed)
    method, cls = toys_at_limit(model, 3000)
    assert method == "counting"
    assert WINDOW[0] < cls < WINDOW[1]
    assert hf.upper_limit(model).conventional.observed < 0.9 * hf.upper_limit(model).observed


@pytest.mark.parametrize("background", [[0.3], [25], [2, 0.5, 0.01], [0.02] * 150])
def test_with_no_event_seen_the_limit_is_three_events(background):
    size = len(background)
    errors = modifier("stat", "staterror", [0.5 * each for each in background])
    model = compiled(counting([1 / size] * size, background, [0] * size, errors))
    assert hf.upper_limit(model, quantiles=[]).observed == pytest.approx(math.log(20), 5e-3)


def test_a_bin_with_no_background_multiplies_cls_by_exp_of_minus_its_signal():
    both = hf.cls(compiled(counting([2, 100], [0, 10_000], [0, 10_000])))
    busy = hf.cls(compiled(counting([100], [10_000], [10_000])))
    assert (both.calctype, busy.calctype) == ("counting", "asymptotics")
    assert both.observed == pytest.approx(math.exp(-2) * busy.observed, 0.01)


def test_two_bins_get_the_sum_over_all_counts_ordered_by_qtilde():
    signals, backgrounds, seen = np.array([3, 2.0]), np.array([0.1, 1.0]), (0, 2)
    counts = np.array([*product(range(25), repeat=2)])
    rates = np.linspace(0, 1, 2001)[:, None] * signals + backgrounds
    nll = (rates - xlogy(counts[:, None], rates)).sum(2)
    q = nll[:, -1] - nll.min(1)
    tail = q >= q[25 * seen[0] + seen[1]] - 1e-9
    clsb, clb = (poisson.pmf(counts[tail], x).prod(1).sum() for x in (rates[-1], rates[0]))
    result = hf.cls(compiled(counting(signals, backgrounds, seen)))
    assert (result.clsb, result.clb) == pytest.approx((clsb, clb), 0.02)


def test_a_bin_split_in_two_gives_the_same_limit():
    whole, halves = counting([2], [0.6], [1]), counting([1, 1], [0.3, 0.3], [1, 0])
    first, second = (hf.upper_limit(compiled(each)) for each in (whole, halves))
    assert_allclose([second.observed, *second.expected], [first.observed, *first.expected], 1e-4)


def test_a_busy_bin_with_a_large_systematic_hides_nothing():
    samples = [
        signal([3, 300]),
        sample("b", [0.05, 0]),
        sample("c", [0, 2000], normsys("x", 0.7, 1.3)),
    ]
    assert hf.cls(compiled(workspace({"SR": ([0, 2000], samples)}))).calctype == "counting"


def test_an_empty_bin_with_little_signal_leaves_the_formulae_digit_for_digit():
    model = compiled(counting([0.05, 12], [0.1, 50], [0, 51]))
    for call in (hf.cls, hf.upper_limit, hf.discovery):
        assert call(model).to_dict() == call(model, calctype="asymptotics").to_dict()
    assert hf.cls(compiled(two_bin())).calctype == "asymptotics"


def test_events_where_none_are_expected_make_p0_count():
    result = hf.discovery(compiled(counting([0.2, 30], [0.001, 100], [2, 100])))
    assert result.calctype == "counting"


def test_an_event_weighs_less_where_the_background_can_rise_to_it(monkeypatch):
    empty = {"observations": [0] * 8, "background": [0.5] * 8, "uncertainties": [1.5] * 8}
    given = {
        key: [*row, each] for (key, row), each in zip(empty.items(), (100, 100, 1), strict=True)
    }
    model = hf.simplified("uncorrelated_background", signal=[0.25] * 8 + [15], **given)
    toys = hf.cls(model, toys=4000, workers=1).observed
    assert hf.cls(model).observed == pytest.approx(toys, 0.3)
    monkeypatch.setattr(soft_bins, "MOST_EVENTS", 0)
    assert hf.cls(model).observed < 0.65 * toys


class OwnCount(hf.Model):
    def __init__(self):
        super().__init__([hf.Parameter("mu", 1.0, 0.0), hf.Parameter("x", 0.0)], [0, 0], "mu")

    def expected_data(self, theta):
        return torch.stack([theta[:, 0] + 0.3 * 1.2 ** theta[:, 1], theta[:, 1]], 1)

    def nll(self, theta, data=None):
        count, measured = (self.observed if data is None else data).unbind(1)
        rate, x = self.expected_data(theta).unbind(1)
        return rate - count.xlogy(rate) + (x - measured) ** 2 / 2


def test_every_kind_of_model_counts():
    given = {"observations": [0], "background": [0.4], "signal": [1]}
    moments = hf.simplified("uncorrelated_background", uncertainties=[0.2], **given)
    for model in (OwnCount(), moments, hf.simplified("poisson", **given)):
        assert hf.upper_limit(model).observed == pytest.approx(math.log(20), 1e-3)
    joint = hf.combine_models(OwnCount(), moments, compiled(counting([1], [0.1], [0])))
    assert hf.upper_limit(joint).observed == pytest.approx(math.log(20) / 3, 1e-3)
    gaussian = hf.simplified("normal", uncertainties=[0.2], **given)
    assert hf.upper_limit(gaussian).calctype == "asymptotics"


def sparse_background():
    errors = modifier("stat", "staterror", [0.1, 0.5, 3])
    return workspace({"SR": ([0, 1, 40], [sample("b", [0.2, 1, 40], errors)])})


SIGNALS = {"a": {"SR": [3, 1, 2]}, "busy": {"SR": [0, 0, 15]}, "c": {"SR": [20, 9, 0]}}


@pytest.mark.parametrize("expected", ["postfit", "prefit"])
def test_scans_curves_and_single_calls_agree(expected):
    background, options = hf.prepare(sparse_background()), {"expected": expected}
    scan = hf.scan(background, SIGNALS, limits=True, **options)
    assert [row["calctype"] for row in scan] == ["counting", "asymptotics", "counting"]
    for row in scan:
        model = background.compile(SIGNALS[row.name])
        test, limit = hf.cls(model, **options), hf.upper_limit(model, **options)
        assert_allclose(row.cls._numbers(), test._numbers(), atol=1e-4)
        assert_allclose(row.limit._numbers(), limit._numbers(), atol=1e-3)
        curve = hf.cls_curve(model, [0, 1, limit.observed, limit.expected[2]], **options)
        at = dict(
            zip(curve.mu, zip(curve.observed, curve.expected[:, 2], strict=True), strict=True)
        )
        assert at[1] == pytest.approx((test.observed, test.expected[2]), 1e-4)
        assert (at[limit.observed][0], at[limit.expected[2]][1]) == pytest.approx(
            (0.05, 0.05), 2e-3
        )


def test_cls_falls_smoothly_with_the_signal():
    curve = hf.cls_curve(hf.prepare(sparse_background()).compile(SIGNALS["a"]), points=200)
    steps = np.diff(np.log(curve.observed))
    assert (steps < 0).all() and np.abs(np.diff(steps[10:])).max() < 0.2 * np.abs(steps).mean()


def test_the_command_chooses_the_method(command, save):
    file = save(counting([1], [0.3], [0]))

    def limit(*flags):
        result = json.loads(command("limit", file, "--quantiles", "0.5", *flags).stdout)
        return result["calctype"], result["limit_obs"], result["conventional"] is None

    assert limit() == ("counting", pytest.approx(math.log(20), 1e-4), False)
    assert limit("--calctype", "asymptotics") == limit("--conventional")
    assert limit("--conventional")[::2] == ("asymptotics", True)
    assert limit("--calctype", "toybased") == ("toybased", pytest.approx(math.log(20), 0.15), False)
    assert "no toys" in command("cls", file, "--conventional", "--ntoys", 10).stderr


def exact_tails(signal, background, observed, mu):
    """Return CLs and p0 of two bins from the statistic of every pair of counts."""
    signal, background = np.array(signal), np.array(background)
    counts = np.array([*product(range(30), range(220)), observed])
    strengths = np.append(np.linspace(0, 40, 1001), mu)[:, None, None]
    rates = background + strengths * signal
    nll = (rates - counts * np.log(rates)).sum(2)
    lowest, best = nll.min(0), strengths.flat[nll.argmin(0)]
    q, q0 = (nll[-1] - lowest) * (best <= mu), nll[0] - lowest

    def tail(statistic, strength):
        chance = stats.poisson.pmf(counts[:-1], background + strength * signal).prod(1)
        return chance[statistic[:-1] >= statistic[-1]].sum()

    return tail(q, mu) / tail(q, 0), tail(q0, 0)


@pytest.mark.parametrize(
    "case",
    [([1, 1], [0.1, 15], [0, 30]), ([1, 3], [0.1, 100], [0, 133]), ([1, 1], [0.1, 5], [0, 16])],
)
def test_an_empty_bin_beside_an_excess(case):
    model = hf.counting_experiment(*case).compile()
    limit, excess = hf.upper_limit(model), hf.discovery(model)
    cls, p0 = exact_tails(*case, limit.observed)
    assert limit.calctype == "counting" and cls == pytest.approx(0.05, 0.15)
    assert excess.p0 == pytest.approx(p0 if case[2] == [0, 16] else 0.5, 0.3)


def test_a_prefit_band_is_counted_where_the_observed_limit_is():
    limit = hf.upper_limit(counting_model(1.3, 0, 0.1), expected="prefit")
    assert limit.calctype == "counting"
    # Both are quantiles of the outcomes with no event, which the auxiliary measurement orders.
    assert 2.75 < limit.expected[0] < limit.expected[1] < 3.05


def test_a_curve_from_toys():
    curve = hf.cls_curve(counting_model(0.3, 0, 0), [0, 1, 2], calctype="toybased", workers=1)
    assert curve.calctype == curve.limit.calctype == "toybased"
    assert_allclose(curve.observed, np.exp(-curve.mu), 0.15)
    assert curve.conventional.calctype == "asymptotics"


def test_a_toy_scan_spends_its_toys_near_the_threshold_and_resumes(tmp_path, monkeypatch):
    document = workspace({"SR": ([1], [sample("b", [0.8])])})
    events = {"weak": 0.5, "near": 4.2, "strong": 20.0}
    signals = {name: {"SR": [each]} for name, each in events.items()}
    options = {"calctype": "toybased", "toys": 4000, "seed": 3, "limits": True, "quantiles": [0.5]}
    result = hf.scan(document, signals, output=tmp_path / "scan.json", workers=1, **options)
    assert [row["ntoys"] for row in result] == [250, 4000, 250]
    for row in result:
        assert row["calctype"] == "toybased" and row.conventional.cls.calctype == "asymptotics"
        exact = exact_cls(0.8, 1, events[row.name])
        assert abs(row.cls.observed - exact) < 4 * row["CLs_obs_error"]
        assert row.limit.observed * events[row.name] == pytest.approx(exact_limit(0.8, 1), 0.2)
    with ThreadPoolExecutor(1) as executor:
        assert (
            hf.scan(document, signals, executor=executor, **options).to_list() == result.to_list()
        )
    assert "< 0." in str(result)
    monkeypatch.setattr(batch, "toy_row", None)
    resumed = hf.scan(document, signals, output=tmp_path / "scan.json", workers=1, **options)
    assert resumed.to_list() == result.to_list()
