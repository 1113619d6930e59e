"""The conventions on minima, bounds, pre-fit values and uncertainties, against closed forms."""

import json
import math
from functools import partial

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import xlogy

import histforge as hf
from tests.workspaces import (
    counting,
    histosys,
    modifier,
    normsys,
    sample,
    signal,
    two_bin,
    workspace,
)

ALPHA = np.linspace(-5, 5, 200_001)


def compiled(document, **options):
    return hf.load(document).compile(**options)


def deviance(count, rate):
    with np.errstate(all="ignore"):
        return np.where(rate > 0, rate - count - xlogy(count, rate) + xlogy(count, count), np.inf)


def shift(down, up):
    """Code 4p on `ALPHA`, for a change of `down` at −1 and of `up` at +1."""
    t = np.clip(ALPHA, -1, 1)
    return ALPHA * (up - down + (up + down) * (15 * t - 10 * t**3 + 3 * t**5) / 8) / 2


def inflatable(nominal):
    """Return a deficit that a tiny sample can absorb, if it changes sign and is inflated."""
    steep = [normsys(f"s{index}", 0.1, 1.9) for index in range(12)]
    flip = histosys("flip", [3 * nominal], [-nominal])
    return workspace(
        {"SR": ([20], [signal([40]), sample("b", [20]), sample("z", [nominal], flip, *steep)])}
    )


def test_a_minimum_that_rests_on_negative_events_does_not_count():
    model = compiled(inflatable(0.02))
    start = {"flip": 1.5} | {f"s{index}": 0.9 for index in range(12)}
    nearest = hf.fit(model, fixed={"mu": 1}, global_search=False)
    unphysical = hf.fit(model, fixed={"mu": 1}, init=start, global_search=False)
    assert model.expected_yields(unphysical.values)["SR"]["z"] < -20
    assert unphysical.half_deviance < nearest.half_deviance - 5
    assert nearest.half_deviance == pytest.approx(deviance(20, np.array(60.0)), abs=0.02)
    assert hf.fit(model, fixed={"mu": 1}).half_deviance == pytest.approx(nearest.half_deviance)
    # From a start next to it, it is the nearest minimum, which always counts.
    from_there = hf.fit(model, fixed={"mu": 1}, init=start)
    assert from_there.half_deviance <= unphysical.half_deviance + 1e-6


def test_a_sample_that_is_negative_to_begin_with_is_never_floored():
    for floor in (False, True):
        model = compiled(inflatable(-0.02), floor=floor)
        result = hf.fit(model, fixed={"mu": 1})
        assert model.expected_yields(result.values)["SR"]["z"] < -20
        assert result.half_deviance < 0.6 * deviance(20, np.array(60.0))


def test_the_floor_is_roots(command, save):
    document = workspace(
        {
            "SR": (
                [30],
                [signal([30]), sample("b", [40]), sample("z", [2], histosys("a", [12], [-8]))],
            )
        }
    )
    rates = 2 - 10 * ALPHA
    plain, floored = (deviance(30, 70 + x) + ALPHA**2 / 2 for x in (rates, rates.clip(0)))
    assert floored.min() > plain.min() + 1
    for flags, values in (((), plain), (("--floor",), floored)):
        result = json.loads(command("cls", save(document), *flags).stdout)
        assert result["half_deviance"]["tested"] == pytest.approx(values.min(), abs=2e-3)
    background = hf.load(document).to_dict()
    del background["channels"][0]["samples"][0]
    (row,) = hf.scan(background, {"SR": [30]}, floor=True)
    assert row.cls.half_deviance["tested"] == pytest.approx(floored.min(), abs=2e-3)


def one_sided_excess():
    """Return an excess that a one-sided variation explains best on its far side."""
    shape = histosys("a", [130, 101], [103, 104])
    document = counting([20, 0], [100, 100], [150, 104], shape)
    profile = deviance(150, 100 + shift(30, 3)) + deviance(104, 100 + shift(1, 4)) + ALPHA**2 / 2
    return document, profile


def test_the_conventional_result_stands_beside_the_careful_one(command, save):
    document, profile = one_sided_excess()
    nearest = profile[ALPHA > 0].min()
    assert profile.min() < nearest - 1
    model = compiled(document).with_parameters(init={"a": 0.5})
    for call in (hf.cls, hf.upper_limit, hf.discovery, partial(hf.cls_curve, values=[0, 1, 3])):
        careful, alone = call(model), call(model, conventional=True)
        assert alone.conventional is None
        assert careful.conventional.to_dict() == careful.to_dict()["conventional"]
        assert careful.to_dict().keys() == alone.to_dict().keys()
        assert careful.conventional._numbers() == pytest.approx(alone._numbers(), 1e-4, 1e-6)
        assert "conventional" in str(careful)
    result = hf.cls(model)
    assert result.half_deviance["background"] == pytest.approx(profile.min(), abs=1e-5)
    assert result.conventional.half_deviance["background"] == pytest.approx(nearest, abs=1e-5)
    assert json.loads(command("cls", save(two_bin())).stdout)["conventional"] is None


def test_a_scan_keeps_its_conventional_numbers(tmp_path):
    document, _ = one_sided_excess()
    document["measurements"][0]["config"]["parameters"] = [{"name": "a", "inits": [0.5]}]
    del document["channels"][0]["samples"][0]
    options = {"limits": True, "cross_sections": {"p": 2.0}, "output": tmp_path / "scan.json"}
    result = hf.scan(document, {"p": {"SR": [20, 0]}}, **options)
    (alone,) = hf.scan(document, {"p": {"SR": [20, 0]}}, limits=True, conventional=True)
    (row,) = hf.load_scan(tmp_path / "scan.json")
    assert row.to_dict() == result[0].to_dict()
    for key in ("CLs_obs", "limit_obs", "Z"):
        assert row["conventional"][key] == pytest.approx(alone[key], 1e-5)
        assert row[key] != pytest.approx(alone[key], 1e-2)
    assert row["conventional"]["xsec_limit_obs"] == pytest.approx(2 * alone["limit_obs"], 1e-5)
    assert "conventional limit" in str(result)
    assert "conventional_limit_obs" in result.to_csv()


def past_the_range():
    return counting([1], [10], [40], settings=[{"name": "mu", "bounds": [[0, 10]]}])


def test_a_files_upper_bound_on_the_poi_is_a_search_range():
    model = compiled(past_the_range())
    best = [hf.fit(model).values["mu"], hf.interval(model).best, hf.cls(model).best]
    assert [*best, hf.yields(model)["SR"].samples["signal"].sum] == pytest.approx([30] * 4)


def test_a_bound_that_the_user_sets_holds_in_every_call():
    model = compiled(past_the_range()).with_parameters(bounds={"mu": (0, 5)})
    control = compiled(counting([1e-9], [10], [10], settings=[{"name": "mu", "bounds": [[0, 2]]}]))
    for each in (model, hf.combine_models(model, control)):
        results = hf.cls(each), hf.discovery(each), hf.interval(each)
        assert [hf.fit(each).values["mu"], *(x.best for x in results)] == [5] * 4
        assert results[0].at_bound == results[1].at_bound == ("mu",)
    assert hf.discovery(model).z ** 2 == pytest.approx(2 * (40 * math.log(1.5) - 5))
    limit = hf.upper_limit(model)
    assert limit.observed == math.inf and "POI's bound" in " ".join(limit.notes)
    assert hf.posterior(model).prior_range == (0, 5)
    with pytest.raises(hf.InputError, match="5 or less"):
        hf.cls(model, 6)


def test_every_result_names_a_parameter_on_its_bound():
    k = modifier("k", "normfactor")
    channels = {
        "SR": ([150], [signal([10]), sample("b", [10], k)]),
        "CR": ([1450], [sample("b", [100], k)]),
    }
    model = compiled(workspace(channels, [{"name": "k", "bounds": [[0, 10]]}]))
    tests = [hf.cls(model), hf.upper_limit(model), hf.discovery(model), hf.cls(model, toys=50)]
    assert all(result.at_bound == ("k",) for result in (*tests, hf.cls_curve(model), hf.fit(model)))
    calls = (hf.interval, hf.pulls, hf.ranking, hf.yields, hf.two_sided_test, hf.likelihood_scan)
    for result in (*tests, *(call(model) for call in calls), hf.posterior(model)):
        assert "bound of k" in " ".join(result.notes)


def test_prefit_values_are_the_centres_of_the_constraints():
    def model(**settings):
        variations = normsys("x", 0.87, 1.15), modifier("g", "shapesys", [5, 4])
        named = [{"name": name, **each} for name, each in settings.items()]
        return compiled(counting([2, 5], [50, 30], [60, 31], *variations, settings=named))

    moved, centred = model(x={"inits": [2.0]}, g={"inits": [1.3, 0.8]}), model()
    assert hf.asimov_data(moved, expected="prefit")[:2].tolist() == pytest.approx([50, 30])
    assert hf.yields(moved, "prefit")["SR"].total.bins == pytest.approx([52, 35])
    for call, key in ((hf.cls, "CLs_exp"), (hf.upper_limit, "limit_exp"), (hf.discovery, "Z_exp")):
        first, second = (call(x, expected="prefit").to_dict()[key] for x in (moved, centred))
        assert first == pytest.approx(second, 1e-5)
    measured = model(x={"auxdata": [1.0]})
    assert hf.asimov_data(measured, expected="prefit")[:2].tolist() == pytest.approx([57.5, 34.5])


@pytest.mark.parametrize("scale", [1, 1e4])
def test_what_the_data_do_not_determine_has_no_error(scale):
    shape = scale * np.array([4.0, 12, 9])
    samples = [
        signal(shape, modifier("eff", "normfactor")),
        sample("b", (5 * shape[::-1]).tolist()),
    ]
    model = compiled(workspace({"SR": ((2 * shape + 5 * shape[::-1]).tolist(), samples)}))
    assert hf.fit(model).to_dict()["uncertainties"] == {"eff": [None], "mu": [None]}
    assert hf.pulls(model)["mu"].uncertainty == math.inf
    assert math.isnan(hf.correlations(model)["mu", "eff"])
    assert hf.breakdown(model, method="covariance").total == (None, None)
    # Their product is determined.
    variance = 1 / (shape**2 / (2 * shape + 5 * shape[::-1])).sum()
    error = hf.yields(model)["SR"].samples["signal"].sum_error
    assert error == pytest.approx(shape.sum() * variance**0.5, 1e-4)


def test_a_strong_correlation_is_no_flat_direction():
    document = counting([1e8], [1e9], [1.1e9], normsys("x", 1 / 1.1, 1.1))
    expected = math.hypot(1e9 * math.log(1.1), 1.1e9**0.5) / 1e8
    assert hf.fit(compiled(document)).uncertainties["mu"] == pytest.approx(expected, 1e-3)


@pytest.mark.parametrize("counts", [[4], [4, 9]])
def test_an_empty_control_region_leaves_the_signal_its_error(counts):
    k, size = modifier("k", "normfactor"), len(counts)
    signals = np.array([2.0, 5.0][:size])
    channels = {
        "SR": (counts, [signal(signals), sample("b", [0.4] * size, k)]),
        "CR": ([0], [sample("b", [3], k)]),
    }
    result = hf.fit(compiled(workspace(channels)))
    assert result.at_bound == ("k",)
    assert result.uncertainties["mu"] == pytest.approx(sum(counts) ** 0.5 / signals.sum(), 1e-5)


def test_gaussian_counts_have_no_positivity_bound():
    given = {"observations": [-3.0], "background": [0.0], "signal": [2.0], "uncertainties": [4.0]}
    model = hf.simplified("normal", **given)
    assert (hf.interval(model).best, *hf.interval(model).interval) == pytest.approx(
        (-1.5, -3.5, 0.5)
    )
    limit = optimize.brentq(
        lambda mu: stats.norm.cdf(-0.75 - mu / 2) / stats.norm.cdf(-0.75) - 0.05, 0, 10
    )
    assert hf.upper_limit(model).observed == pytest.approx(limit, 1e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda model: hf.interval(model, 0.95),
        lambda model: hf.cls(model, "1"),
        lambda model: hf.cls(model, [1, 2]),
        lambda model: hf.upper_limit(model, "0.9"),
        lambda model: hf.upper_limit(model, quantiles=0.5),
        lambda model: hf.fit(model, fixed=["mu"]),
        lambda model: hf.fit(model, fixed={"mu": "one"}),
        lambda model: hf.fit(model, bounds={"mu": 5}),
        lambda model: hf.ranking(model, 3),
        lambda model: hf.cls(model, toys=10, workers=-3),
        lambda model: hf.cls(model, calctype="toys"),
        lambda model: hf.yields("workspace.json"),
        lambda model: hf.asimov_data(None),
        lambda model: hf.statistic({}),
    ],
)
def test_an_argument_of_the_wrong_type_gets_our_own_error(call):
    with pytest.raises(hf.InputError):
        call(compiled(two_bin()))
