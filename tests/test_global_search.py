"""Minima that the nearest one hides, each against a fine grid of the plain likelihood."""

import math

import numpy as np
import pytest
import torch
from scipy.special import xlogy

import histforge as hf
from histforge.solver import search
from tests.workspaces import (
    counting,
    histosys,
    modifier,
    normsys,
    sample,
    signal,
    workspace,
)


def deviance(count, rate):
    with np.errstate(all="ignore"):
        return np.where(rate >= 0, rate - count - xlogy(count, rate) + xlogy(count, count), np.inf)


def shift(alpha, down, up):
    """Code 4p for a change of `down` at −1 and of `up` at +1."""
    t = np.clip(alpha, -1, 1)
    return alpha * (up - down + (up + down) * (15 * t - 10 * t**3 + 3 * t**5) / 8) / 2


def minimum(document, mu):
    return hf.fit(hf.load(document).compile(), fixed={"mu": mu}).half_deviance


@pytest.mark.parametrize("count", [0, 3])
def test_two_equal_factors_leave_their_saddle(count):
    errors = [modifier(name, "staterror", [20]) for name in "ab"]
    a, b = np.meshgrid(*[np.linspace(0, 1.1, 1101)] * 2)
    grid = deviance(count, 100 * a * b) + ((a - 1) ** 2 + (b - 1) ** 2) / 0.08
    assert minimum(counting([5], [100], [count], *errors), 0) == pytest.approx(grid.min(), abs=1e-3)


def test_two_free_factors_that_start_at_zero():
    factors = [modifier(name, "normfactor") for name in "jk"]
    channels = {
        "CR": ([60], [sample("b", [50], *factors), sample("other", [10])]),
        "SR": ([35], [signal([10]), sample("b", [20], *factors), sample("other", [10])]),
    }
    document = workspace(channels, [{"name": name, "inits": [0]} for name in "jk"])
    assert hf.fit(hf.load(document).compile()).values["mu"] == pytest.approx(0.5)


def test_a_variation_together_with_a_wide_factor():
    variations = [histosys("shape", [102.7], [12.5]), modifier("stat", "staterror", [54.7])]
    alpha, gamma = np.meshgrid(np.linspace(-3, 3, 1201), np.linspace(0, 3, 1201))
    rate = 100 + gamma * (57.6 + shift(alpha, 45.1, -45.1))
    grid = deviance(57, rate) + alpha**2 / 2 + ((gamma - 1) * 57.6 / 54.7) ** 2 / 2
    document = counting([100], [57.6], [57], *variations)
    assert minimum(document, 1) == pytest.approx(grid.min(), abs=1e-3)


@pytest.mark.parametrize("up", [1e-4, 0.01, 1.0])
def test_an_allowed_region_in_two_pieces(up):
    # The empty bin is negative for −1 < α < 0.
    document = counting([0, 2], [0, 5], [0, 5], histosys("shape", [0, 4], [up, 6]))
    assert minimum(document, 1) == pytest.approx(2 - 5 * math.log(1.4), abs=1e-5)


def test_a_wide_factor_does_not_excuse_a_negative_total():
    variations = [histosys("shape", [25, 103], [16, 73]), modifier("stat", "shapesys", [31, 0])]
    # The first bin is empty at α = 21/5, and α can go no further.
    expected = (88 - 15 * 4.2) + 4.2**2 / 2
    document = counting([4, 7], [21, 88], [0, 0], *variations)
    assert minimum(document, 0) == pytest.approx(expected, abs=1e-4)


def test_a_sample_that_many_variations_inflate():
    # Twelve small pulls together turn 0.05 events into the excess; alone none is worth its cost.
    steep = [normsys(f"s{index}", 0.1, 1.9) for index in range(12)]
    padding = [normsys(f"p{index}", 0.999, 1.001) for index in range(30)]
    samples = [signal([1]), sample("b", [100], *padding), sample("tiny", [0.05], *steep)]
    result = hf.fit(hf.load(workspace({"SR": ([160], samples)})).compile(), fixed={"mu": 0})
    assert result.half_deviance < 0.5 * deviance(160, np.array(100.05))
    assert result.second_minimum


@pytest.mark.parametrize("tail", [1e-2, 1e-5, 1e-7])
def test_a_limit_beyond_a_plateau(tail):
    # The first bin's signal can be switched off at a cost of α² = 1, so the limit is the tail's.
    samples = [signal([10, tail], histosys("off", [0, tail], [20, tail])), sample("b", [50, 10])]
    limit = hf.upper_limit(hf.load(workspace({"SR": ([50, 10], samples)})).compile()).expected[2]
    assert 1 + 2 * deviance(10, np.array(10 + limit * tail)) == pytest.approx(1.959964**2, 0.01)


@pytest.mark.parametrize("placeholder", [1e-9, 1e-28])
def test_a_placeholder_background_is_as_good_as_none(placeholder):
    def limit(background):
        return hf.upper_limit(hf.load(counting([3, 0.5], [10, background], [9, 0])).compile())

    assert limit(placeholder).observed == pytest.approx(limit(0).observed, 1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_limits_are_crossings_of_the_global_cls(seed):
    rng = np.random.default_rng(seed)
    signals, backgrounds = rng.uniform(3, 10, 2), rng.uniform(10, 60, 2)
    down, up = rng.uniform(0.7, 0.9, 2)
    samples = [
        signal(signals, normsys("both_down", down, up)),
        sample("b", backgrounds, histosys("one_sided", backgrounds, backgrounds * (2 - up))),
    ]
    model = hf.load(
        workspace({"SR": (rng.poisson(backgrounds + signals).tolist(), samples)})
    ).compile()
    limit = hf.upper_limit(model)
    assert hf.cls(model, limit.observed).observed == pytest.approx(0.05, 1e-3)
    for index, mu in enumerate(limit.expected):
        assert hf.cls(model, mu).expected[index] == pytest.approx(0.05, 1e-3)


class LongSlope(hf.Model):
    """A minimum at x = 2, and a lower one at −10⁶⁰, to which each Newton step only doubles x."""

    def nll(self, theta, data=None):
        x = theta[:, 0]
        slope = (1e-60 * x) ** 2 / 2 - torch.nn.functional.softplus(-x).log1p()
        return slope - 3 * (-((x - 2) ** 2)).exp()

    def expected_data(self, theta):
        return theta


def test_a_slow_restart_that_falls_below_the_minimum_is_never_ignored(monkeypatch):
    model = LongSlope([hf.Parameter("x", 2.0)], [0.0])
    assert hf.fit(model, global_search=False).values["x"] == pytest.approx(2, abs=0.05)
    assert hf.fit(model).values["x"] == pytest.approx(-1e60, rel=1e-3)
    monkeypatch.setattr(search, "_PATIENCE", 160)
    with pytest.raises(hf.FitError, match="did not converge"):
        hf.fit(model)


@pytest.mark.parametrize("combined", [False, True])
@pytest.mark.parametrize("scale", [1, 30, 1000])
def test_a_total_pressed_against_zero_leaves_a_weak_signal_its_sensitivity(scale, combined):
    # The second bin pulls until the first is empty. The third alone has the signal: q = s²/b.
    pull = histosys("pull", [1.8 * scale, 80, 100], [0.1 * scale, 110, 100])
    document = counting([0, 0, 0.002], [scale, 100, 100], [0, 190, 100], pull)
    model = hf.load(document).compile()
    if combined:
        other = hf.load(counting([0.001], [25], [25])).compile()
        model = hf.combine_models({"first": model, "second": other})
    result = hf.cls(model)
    assert result.q_asimov == pytest.approx(4e-8 * (1 + combined), rel=1e-3)
