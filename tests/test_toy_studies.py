"""Feldman–Cousins, the look-elsewhere effect and signal injection, with their plots."""

import json
import math
import pickle

import numpy as np
import pytest
from scipy.stats import norm, poisson

import histforge as hf
from histforge.inference.toys.experiment import Experiment
from histforge.inference.toys.family import Family
from tests.workspaces import counting, modifier, normsys, sample, signal, two_bin, workspace


def compiled(*arguments, device="cpu", **options):
    return hf.load(counting(*arguments, **options)).compile(device=device)


def two_signals():
    second = sample("second", [0, 100], modifier("k", "normfactor"))
    samples = [signal([100, 0]), second, sample("background", [1e4, 1e4])]
    return workspace({"SR": ([10500, 10500], samples)})


@pytest.mark.parametrize(
    ("observed", "background", "ends"),
    [(0, 0, (0, 2.44)), (1, 0, (0.11, 4.36)), (3, 0, (1.10, 7.42)), (6, 3, (0.15, 8.47))],
)
def test_table_iv_of_feldman_and_cousins(observed, background, ends, device):
    model = compiled([1], [background], [observed], device=device)
    result = hf.feldman_cousins(model, cl=0.9, toys=40_000, workers=1)
    assert max(result.errors) < 0.05
    assert np.all(np.abs(np.subtract(result.interval, ends)) < 3 * np.array(result.errors) + 0.01)


def test_a_gaussian_deficit_gives_their_table_x():
    model = compiled([1e3], [1e6], [1e6 - 1e3], settings=[{"name": "mu", "bounds": [[-5, 5]]}])
    result = hf.feldman_cousins(model, cl=0.9, toys=3000)
    assert result.interval[0] == 0
    assert result.interval[1] == pytest.approx(0.81, abs=3 * result.errors[1] + 0.01)


def test_nuisances_at_large_counts_give_the_profile_interval():
    model = compiled([100], [1e4], [11500], normsys("norm", 0.98, 1.02))
    result = hf.feldman_cousins(model, cl=0.68, toys=1000)
    difference = np.subtract(result.interval, hf.interval(model, cl=0.68).interval)
    assert np.all(np.abs(difference) < 3.5 * np.array(result.errors))
    assert pickle.loads(pickle.dumps(result)).interval == result.interval


def test_a_physical_upper_bound_ends_the_interval():
    result = hf.feldman_cousins(compiled([1], [0], [3]), toys=2000, bounds={"mu": (0, 4)})
    assert (result.interval[1], result.errors[1], result.notes) == (4, 0, ())


def test_given_values_are_the_only_ones_tested():
    result = hf.feldman_cousins(compiled([1], [0], [3]), toys=2000, values={"mu": [0, 2, 3]})
    assert result.axes["mu"].tolist() == [0, 2, 3]
    assert result.accepted.tolist() == [False, True, True]
    assert result.interval[1] is None
    assert "runs past mu = 3" in result.notes[0]


def test_a_gaussian_region_is_a_circle(device):
    model = hf.load(two_signals()).compile(device=device)
    result = hf.feldman_cousins(model, ["mu", "k"], 0.9, toys=500, points=7)
    (edge,) = result.contours()
    radius = math.sqrt(-2 * math.log(0.1) * 1.05)
    assert np.hypot(*(edge - 5).T) == pytest.approx(radius, rel=0.15)
    assert len(result.to_dict()["contours"]) == 1


def test_too_few_toys_for_the_level_are_refused():
    with pytest.raises(hf.InputError, match="Give 1000 or more"):
        hf.feldman_cousins(compiled([1], [0], [3]), cl=0.99, toys=500)


def test_independent_bins_give_the_exact_trials_factor(device):
    observed = [4, 11, 6, 3, 5]
    models = [compiled(row, [5] * 5, observed, device=device) for row in np.eye(5).tolist()]
    result = hf.look_elsewhere(models, toys=6000)
    assert result.name == "1"
    assert result.local_z == pytest.approx(hf.discovery(models[1]).z)
    assert result.global_p == pytest.approx(1 - poisson.cdf(10, 5) ** 5, abs=3.5 * result.error)


def test_copies_of_a_signal_add_no_trials():
    models = [compiled([s], [1e4], [10400], normsys("norm", 0.98, 1.02)) for s in (50, 200, 90)]
    result = hf.look_elsewhere(models, toys=4000)
    assert result.global_p == pytest.approx(result.local_p, abs=3.5 * result.error)


def test_signals_share_the_auxiliary_data_of_the_background():
    def with_signal(error, *own):
        stat = [modifier("stat", "staterror", [size]) for size in (error, 10)]
        samples = [signal([20], stat[0], *own), sample("b", [100], stat[1], normsys("n", 0.9, 1.1))]
        return hf.load(workspace({"SR": ([100], samples)})).compile()

    models = {"a": with_signal(0), "b": with_signal(10, normsys("a_theory", 0.8, 1.2))}
    points = [Experiment(m, 1.0, "q0", True, True).background[0] for m in models.values()]
    family = Family(models, points, [])
    shared = family.sample(points[0].expand(4000, -1), np.random.default_rng(0))
    pulls = []
    for view in family.views:
        data, priors = view.offset + view.scale * shared[:, view.places], view.model.priors()
        columns = zip(priors.items(), data.T[1:].numpy(), strict=True)
        pulls.append({name: (x - centre) / width for (name, (centre, width)), x in columns})
    for name, values in pulls[1].items():
        assert values.std() == pytest.approx(1, abs=0.05)
        assert name == "a_theory" or values == pytest.approx(pulls[0][name], abs=1e-6)


def bump_hunt():
    bins, masses = np.arange(24), np.arange(3, 21)
    observed = np.round(1e4 + 170 * np.exp(-((bins - 11) ** 2) / 8))
    background = workspace({"SR": (observed.tolist(), [sample("background", [1e4] * 24)])})
    # Out of order, as the files of a folder are.
    masses = np.random.default_rng(0).permutation(masses)
    yields = 100 * np.exp(-((bins - masses[:, None]) ** 2) / 8)
    return background, hf.load_signals(
        yields, names=[f"m{m}" for m in masses], values=masses[:, None]
    )


def test_upcrossings_follow_rices_formula():
    result = hf.look_elsewhere(*bump_hunt(), method="upcrossings", toys=1000)
    # The significance is a Gaussian process with the correlation exp(−Δm² / 16).
    rice = 17 / (2 * math.pi * math.sqrt(8)) * math.exp(-0.5 / 2)
    assert result.name == "m11"
    assert result.upcrossings == pytest.approx(rice, rel=0.1)
    tail = norm.sf(result.local_z) + result.upcrossings * math.exp((0.5 - result.local_z**2) / 2)
    assert result.global_p == pytest.approx(tail)
    counted = result.maxima.tail(6.0)
    bound = norm.sf(math.sqrt(6)) + result.upcrossings * math.exp((0.5 - 6) / 2)
    assert counted.value == pytest.approx(bound, abs=3.5 * counted.error)


def test_upcrossings_refuse_a_plane():
    background, _ = bump_hunt()
    plane = hf.load_signals(np.eye(24)[:4], values=[[1, 1], [1, 2], [2, 1], [2, 2]])
    with pytest.raises(hf.InputError, match="follow one parameter"):
        hf.look_elsewhere(background, plane, method="upcrossings")


def test_signals_on_other_data_are_refused():
    with pytest.raises(hf.InputError, match="observed data of 'b' differ"):
        hf.look_elsewhere({"a": compiled([1], [5], [7]), "b": compiled([1], [5], [8])})


def test_injection_at_large_counts_is_unbiased_and_covers(device):
    model = compiled([100], [1e4], [1e4], normsys("norm", 0.99, 1.01), device=device)
    for point in hf.injection_test(model, [0, 2], toys=4000, expected="prefit").points:
        assert abs(point.bias) < 3.5 * point.bias_error
        assert point.spread == pytest.approx(math.sqrt(2), rel=0.05)
        assert point.pull_width == pytest.approx(1, abs=0.04)
        assert point.coverage == pytest.approx(0.6827, abs=3.5 * point.coverage_error)


def test_coverage_with_few_events_equals_the_poisson_sum():
    (point,) = hf.injection_test(compiled([1], [0], [1]), 1.5, toys=20_000).points
    counts = np.arange(30)
    inside = 2 * (poisson.logpmf(counts, counts) - poisson.logpmf(counts, 1.5)) <= 1
    exact = poisson.pmf(counts[inside], 1.5).sum()
    assert point.coverage == pytest.approx(exact, abs=3.5 * point.coverage_error)


def test_a_signal_that_makes_a_yield_negative_is_refused():
    with pytest.raises(hf.InputError, match="a signal of -2 makes a yield negative"):
        hf.injection_test(compiled([1], [1], [0]), [-2, 1], expected="prefit")


def test_a_wrong_background_shows_as_a_bias(command, save):
    fitted, truth = (counting([100], [events], [1e4]) for events in (1e4, 10150))
    output = command("injection", save(fitted), "--truth", save(truth, "truth.json"), "--inject", 1)
    (point,) = json.loads(output.stdout)["points"]
    assert point["bias"] == pytest.approx(1.5, abs=3.5 * point["bias_error"])
    assert point["coverage"] < 0.4
    with pytest.raises(hf.InputError, match="other data"):
        hf.injection_test(hf.load(fitted).compile(), truth=hf.load(two_bin()).compile())


@pytest.mark.parametrize(
    ("arguments", "key"),
    [
        (["cls", "--ntoys", 200], "CLs_obs_error"),
        (["p0", "--ntoys", 200, "--test-stat", "lep"], "p0_error"),
        (["feldman-cousins", "--ntoys", 200, "--points", 5], "interval"),
        (["feldman-cousins", "--ntoys", 200, "--points", 3, "-P", "*"], "contours"),
        (["injection", "--ntoys", 200], "points"),
    ],
)
def test_commands_draw_names_as_text(arguments, key, command, save, tmp_path):
    pytest.importorskip("matplotlib")
    document = json.loads(json.dumps(two_signals()).replace('"mu"', r'"$\\nosuch{$"'))
    result = command(*arguments, save(document), "--plot", tmp_path / "plot.svg")
    assert key in json.loads(result.stdout)
    assert r"$\nosuch{$" in (tmp_path / "plot.svg").read_text(encoding="utf-8")


def test_the_look_elsewhere_command(command, save):
    background = workspace({"SR": ([4, 11], [sample("background", [5, 5])])})
    signals = {"low": {"SR": [3, 0]}, "high": {"SR": [0, 3]}}
    output = command("look-elsewhere", save(background), save(signals, "signals.json"), "--seed", 2)
    assert json.loads(output.stdout) == hf.look_elsewhere(background, signals, seed=2).to_dict()
    assert json.loads(output.stdout)["name"] == "high"


def test_the_shaded_tails_are_the_p_values():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    result = hf.cls(hf.load(two_bin()).compile(), toys=1000)
    ax = hf.plot.distributions(result, figure.add_subplot())
    areas = [patch.get_data().values.sum() for patch in ax.patches]
    assert areas == pytest.approx([1, result.clb, 1, result.clsb])
