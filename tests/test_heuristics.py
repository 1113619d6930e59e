"""For each heuristic of the searches, a case that is right with it and wrong without it."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize

import histforge as hf
from histforge.inference import crossings
from histforge.inference.basins import Basins
from histforge.inference.fitter import Fitter
from histforge.inference.profile import Profile
from histforge.model import scatter, screen
from histforge.solver import roots, slices
from tests.test_global_search import deviance, shift
from tests.workspaces import (
    counting,
    histosys,
    modifier,
    normsys,
    random_workspace,
    sample,
    signal,
    workspace,
)
from validation.random_starts import formula_model, lowest_of_random_starts

FORMULAE = {"calctype": "asymptotics"}
ALPHA = np.linspace(-5, 5, 2001)
# These make a model too large for scattered starts, which would find the same minima.
PADDING = [normsys(f"p{index}", 0.99999, 1.00001) for index in range(30)]
STEEP = [normsys(f"s{index}", 0.1, 1.9) for index in range(12)]


def model_of(counts, *samples):
    return hf.load(workspace({"SR": (counts, samples)})).compile()


def card(folder, text, poi):
    (path := folder / "card.txt").write_text(text, encoding="utf-8")
    return hf.load(path).compile(poi=poi)


def harsh(seed):
    return hf.load(random_workspace(seed, harsh=True, signal_staterror=seed % 2 == 1)).compile()


def minima(model, mu=1.0):
    return hf.cls(model, mu, **FORMULAE).half_deviance


def the_far_side_of_a_variation(_):
    background = sample("b", [100, 100], histosys("a", [100, 115], [125, 100]), *PADDING)
    profile = deviance(120, 100 + shift(ALPHA, 0, 25)) + deviance(130, 100 + shift(ALPHA, 15, 0))
    found = minima(model_of([120, 130], signal([1, 1]), background))["background"]
    assert found == pytest.approx((profile + ALPHA**2 / 2).min(), abs=1e-3)


def a_weak_signal_that_pays_once_it_is_reshaped(_):
    weak = signal([0.3, 0.1], histosys("a", [0.55, -0.15], [0.05, 0.35]))
    alpha, mu = np.meshgrid(np.linspace(0, 1.2, 241), np.linspace(0, 200, 401))
    grid = deviance(70, 100 + mu * (0.3 - alpha / 4)) + deviance(130, 100 + mu * (0.1 + alpha / 4))
    found = minima(model_of([70, 130], weak, sample("b", [100, 100], *PADDING)))["free"]
    assert found <= (grid + alpha**2 / 2).min() + 1e-3


def inflatable():
    return model_of([160], signal([1]), sample("b", [100], *PADDING), sample("t", [0.05], *STEEP))


def a_sample_that_many_variations_inflate(_):
    # With all twelve at 0.91, the tiny sample has over 50 events.
    assert minima(inflatable())["background"] < deviance(160, np.array(150.0)) + 6 * 0.91**2


def starts_at_which_no_sample_has_exploded(_):
    # Newton's method would spend a step on each factor of e.
    steep = [normsys(f"s{index}", 40, 60) for index in range(6)]
    model = model_of([110], signal([1]), sample("b", [100], *PADDING), sample("t", [0.1], *steep))
    with model.running():
        fitter = Fitter(model)
        fits = fitter.fits().fixing(model.poi_index, 0.0)
        expansion = model.expand(fitter.run(fits, search=False).point, fits.data)
        restarts = expansion.restarts(fits.low, fits.high, torch.tensor([True]))
        assert expansion.totals_at(*restarts).max() < 500


def a_saddle_between_two_equal_factors(_):
    errors = [modifier(name, "staterror", [20]) for name in "ab"]
    a, b = np.meshgrid(*[np.linspace(0, 1.1, 1101)] * 2)
    grid = deviance(3, 100 * a * b) + ((a - 1) ** 2 + (b - 1) ** 2) / 0.08
    found = minima(hf.load(counting([5], [100], [3], *errors)).compile())["background"]
    assert found == pytest.approx(grid.min(), abs=1e-3)


def two_couplings_that_change_sign_together(folder):
    text = """
        bin x y z w
        observation 500 500 500 90
        bin x x y y z z w w
        process s b s b s b s b
        process 1 2 1 2 1 2 1 2
        rate 400 100 400 100 400 100 10 100
        a extArg 1 [-5,5]
        c extArg 1 [-5,5]
        k1 rateParam x s @0*@0 a
        k2 rateParam y s @0*@0 c
        k3 rateParam z s @0*@1 a,c
        k4 rateParam w s @0+0 a
    """
    values = hf.fit(card(folder, text, "a")).values
    assert [values["a"], values["c"]] == pytest.approx([-1, -1], abs=1e-4)


def a_narrow_excluded_range_behind_one_that_a_nuisance_hides(folder):
    text = """
        bin a b
        observation 100 100
        bin a a b b
        process s1 b1 s2 b2
        process 1 2 3 4
        rate 1 100 1 100
        loose lnN - 2 - -
        mu extArg 1 [0,50]
        k1 rateParam a s1 40*exp(-pow(log((@0+1e-9)/0.01),2)*8) mu
        k2 rateParam b s2 @0+40*exp(-pow(log((@0+1e-9)/0.04),2)*8) mu
    """

    def excess(mu):
        rate = 100 + mu + 40 * math.exp(-8 * math.log(mu / 0.04) ** 2)
        return 2 * deviance(100, np.array(rate)) - 1.959964**2

    limit = hf.upper_limit(card(folder, text, "mu"), **FORMULAE)
    assert limit.observed == pytest.approx(optimize.brentq(excess, 0.02, 0.04), 1e-3)


def a_conditional_minimum_that_the_free_fit_lacks(_):
    found = minima(harsh(30))
    assert found["free"] <= found["tested"] < found["background"]


def free_fit_as_low_as_random_starts(seed):
    def case(_):
        model, mu = formula_model(seed)
        assert minima(model, mu)["free"] < lowest_of_random_starts(model, mu, 0)[0]["free"] + 1e-3

    return case


def limit_where_cls_crosses(seed, index, step=1.001):
    def case(_):
        model = harsh(seed)
        limit = hf.upper_limit(model, **FORMULAE)
        mu = [limit.observed, *limit.expected][index]
        below, above = (hf.cls(model, mu * k, **FORMULAE) for k in (1 / step, step))
        assert [below.observed, *below.expected][index] > 0.05
        assert [above.observed, *above.expected][index] < 0.05

    return case


class Wells(hf.Model):
    """A unit Gaussian in μ, and a wide one in x with wells in it that depend on μ."""

    asimov_is_best_fit = False

    def __init__(self, wells, centre):
        super().__init__([hf.Parameter("mu", 1.0), hf.Parameter("x", 0.1)], [0.0, centre], poi="mu")
        self.wells = wells

    def nll(self, theta, data=None):
        data = self.observed if data is None else data
        mu, x = theta.T
        value = (mu - data[:, 0]) ** 2 / 2 + (x - data[:, 1]) ** 2 / 20
        for place, width, depth in self.wells(mu):
            value = value - depth * (-(((x - place) / width) ** 2) / 2).exp()
        return value

    def expected_data(self, theta):
        return theta

    def curved_parameters(self):
        return torch.zeros_like(self.fixed[0])


def a_basin_that_only_another_fit_can_find(_):
    model = Wells(lambda mu: [(0, 0.3, 1), (2.345, 1e-2 + 0.5 * mu * mu, 3)], 0.0)
    found = minima(model)
    assert found["tested"] - found["background"] == pytest.approx(0.5, abs=0.01)


def a_basin_that_only_the_models_own_start_can_find(_):
    def wells(mu):
        return (0.1, 1e-3, 1.5 * (40 * (mu - 1.6)).sigmoid()), (3, 0.5, 0.5), (1.2, 0.3, 0.5)

    model = Wells(wells, 3.3)
    limit = hf.upper_limit(model, quantiles=[], **FORMULAE)
    assert hf.cls(model, limit.observed, **FORMULAE).observed == pytest.approx(0.05, 1e-3)


def nothing(*_):
    return []


def no_rungs(rise, _):
    return torch.zeros_like(rise, dtype=torch.bool)


# Each has the case, and the owner, name and stand-in that turn the heuristic off.
HEURISTICS = [
    (the_far_side_of_a_variation, screen._Screen, "single_moves", nothing),
    (a_weak_signal_that_pays_once_it_is_reshaped, screen._Screen, "revivals", nothing),
    (a_sample_that_many_variations_inflate, screen._Screen, "inflations", nothing),
    (starts_at_which_no_sample_has_exploded, scatter, "_MOST_RETREATS", 0),
    (a_saddle_between_two_equal_factors, screen, "scattered", nothing),
    (two_couplings_that_change_sign_together, screen, "_mirrored", nothing),
    (free_fit_as_low_as_random_starts(138), slices, "_dips", no_rungs),
    (free_fit_as_low_as_random_starts(567), slices, "_slopes", no_rungs),
    (a_conditional_minimum_that_the_free_fit_lacks, Profile, "_replace_free", nothing),
    (a_basin_that_only_another_fit_can_find, Basins, "add", nothing),
    (a_basin_that_only_the_models_own_start_can_find, Basins, "has_any", lambda _, rows: rows < 0),
    (a_narrow_excluded_range_behind_one_that_a_nuisance_hides, roots, "_SMALL_STRIDE", 3.0),
    (
        a_narrow_excluded_range_behind_one_that_a_nuisance_hides,
        *(crossings.Crossings, "_reach", lambda _, __, first, room: (first, room, 0 * first)),
    ),
    (limit_where_cls_crosses(51, 0), Fitter, "_vet_warm_starts", nothing),
    (
        limit_where_cls_crosses(1005, 5, 1.3),
        roots.RootSearch,
        "past_jump",
        lambda _, rows: rows[:0],
    ),
    (limit_where_cls_crosses(1005, 0), crossings, "_MOST_SURPRISES", 10**6),
]


@pytest.mark.parametrize(
    ("case", "owner", "name", "stand_in"), HEURISTICS, ids=[entry[2] for entry in HEURISTICS]
)
def test_a_case_is_right_only_with_its_heuristic(
    case, owner, name, stand_in, tmp_path, monkeypatch
):
    case(tmp_path)
    monkeypatch.setattr(owner, name, stand_in)
    with pytest.raises((AssertionError, hf.FitError)):
        case(tmp_path)
