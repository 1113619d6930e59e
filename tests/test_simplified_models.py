"""Simplified likelihoods against closed forms, autograd, SciPy and equivalent workspaces."""

import json
import pickle

import numpy as np
import pytest
import torch
from scipy import optimize, stats

import histforge as hf
from histforge.inference.fitter import Fitter
from histforge.model import compile_specs
from histforge.simplified_spec import INPUTS, inputs_for
from tests import workspaces

COVARIANCE = np.array([[36.0, 6.0, -1.0], [6.0, 9.0, 0.8], [-1.0, 0.8, 1.0]])
EVERYTHING = {
    "observations": [55, 17, 3],
    "background": [50.0, 20.0, 4.0],
    "signal": [8.0, 6.0, 3.0],
    "covariance": COVARIANCE.tolist(),
    "third_moments": [60.0, -8.0, 0.9],
    "envelopes": [[7.0, -5.0], [2.5, -3.5], [1.4, -0.7]],
}
ON_SIGNAL = [
    {"name": "scale", "type": "normalization", "uncertainties": [[2, 1], [1, 0.5], [0.6, 0.3]]},
    {"name": "stat", "type": "shape", "uncertainties": [0.8, 0.0, 0.6]},
]
every_kind = pytest.mark.parametrize("kind", INPUTS)


def document(kind="correlated_background", **changes):
    merged = inputs_for(kind, EVERYTHING) | changes
    return {key: value for key, value in merged.items() if value is not None}


def backgrounds(model, theta):
    return model.expected_yields({"theta": theta})["SR"]["background"]


@every_kind
@pytest.mark.parametrize("convention", ["histforge", "spey"])
def test_closed_forms_equal_autograd(kind, convention, device):
    inputs = document(kind, signal_uncertainties=ON_SIGNAL, convention=convention)
    model = hf.simplified(**inputs, device=device)
    theta = model.init + model.tensor(
        np.random.default_rng(1).normal(0, 0.3, (4, len(model.names)))
    )
    data = model.observed.expand(4, -1)
    ours, oracle = model.expand(theta, data), hf.Model.expand(model, theta, data)
    for pair in (
        (ours.value, oracle.value),
        (ours.gradient, oracle.gradient),
        (ours.hessian(), oracle.hessian()),
        *zip(
            *(m.value_and_gradient(model, theta, data) for m in (type(model), hf.Model)),
            strict=True,
        ),
    ):
        np.testing.assert_allclose(*(part.cpu().numpy() for part in pair), rtol=1e-9, atol=1e-10)


@every_kind
def test_cls_falls_to_the_threshold_at_the_limit(kind, device):
    model = hf.simplified(**document(kind, signal_uncertainties=ON_SIGNAL), device=device)
    model = pickle.loads(pickle.dumps(model))
    assert hf.cls(model, hf.upper_limit(model).observed).observed == pytest.approx(0.05, rel=1e-3)


def test_gaussian_counts_have_the_least_squares_fit():
    counts, background, signal = (np.array(EVERYTHING[key]) for key in list(EVERYTHING)[:3])
    weighted = np.linalg.solve(COVARIANCE, signal)
    best, sigma = (
        weighted @ (counts - background) / (weighted @ signal),
        (weighted @ signal) ** -0.5,
    )
    fit = hf.fit(hf.simplified(**document("multivariate_normal")))
    assert (fit.values["mu"], fit.uncertainties["mu"]) == pytest.approx((best, sigma))
    density = stats.multivariate_normal(background + best * signal, COVARIANCE).logpdf(counts)
    assert fit.twice_nll == pytest.approx(-2 * density)


def test_a_singular_covariance_equals_one_shared_variation():
    counts, background, signal = (np.array(EVERYTHING[key]) for key in list(EVERYTHING)[:3])
    shift = np.array([6.0, -2.0, 0.5])
    variation = workspaces.histosys("all", background - shift, background + shift)
    full = hf.load(workspaces.counting(signal, background, counts, variation)).compile()
    ours = hf.upper_limit(hf.simplified(**document(covariance=np.outer(shift, shift))))
    theirs = hf.upper_limit(full)
    assert (ours.observed, *ours.expected) == pytest.approx(
        (theirs.observed, *theirs.expected), 1e-5
    )


@pytest.mark.parametrize("mu", [0.0, 1.5])
def test_backgrounds_stay_at_or_above_zero(mu):
    counts, background, signal = np.array([0, 1]), np.array([1.0, 2.0]), np.array([1.0, 3.0])
    covariance = np.array([[4.0, 1.0], [1.0, 9.0]])
    model = hf.simplified(
        **document(observations=counts, background=background, signal=signal, covariance=covariance)
    )

    def nll(yields):
        pull = (yields - background) @ np.linalg.solve(covariance, yields - background) / 2
        return pull - stats.poisson.logpmf(counts, mu * signal + yields).sum()

    best = optimize.minimize(nll, background, bounds=[(1e-12, None)] * 2, tol=1e-14)
    fit = hf.fit(model, fixed={"mu": mu})
    assert best.x.min() < 1e-9
    assert model.expected_yields(fit.values)["SR"]["background"] == pytest.approx(best.x, abs=1e-5)
    assert fit.twice_nll == pytest.approx(2 * best.fun + 2 * np.log(2 * np.pi), abs=1e-6)


def test_the_effective_sigma_reaches_the_envelopes():
    envelopes = [[7.0, -5.0], [2.5, 3.5], [1.4, 0.0]]
    inputs = document(
        "effective_sigma", correlation=np.eye(3), envelopes=envelopes, covariance=None
    )
    model = hf.simplified(**inputs)
    assert backgrounds(model, 1) == pytest.approx([57, 22.5, 5.4], rel=1e-6)
    assert backgrounds(model, -1) == pytest.approx([45, 16.5, 4], rel=1e-6)


def test_a_one_sided_uncertainty_absorbs_an_excess():
    inputs = {"observations": [30], "background": [10], "signal": [1], "envelopes": [[8, 0]]}
    model = hf.simplified("effective_sigma", correlation=[[1]], **inputs)
    # With B = 10 + 8θ², the minimum has 30/B = 1 + 1/16.
    fitted = model.expected_yields(hf.fit(model, fixed={"mu": 0}).values)["SR"]["background"]
    assert fitted == pytest.approx([30 / (1 + 1 / 16)], rel=1e-5)


def test_the_expansion_has_the_three_moments():
    model = hf.simplified(**document("third_moment_expansion"))
    nodes, weights = np.polynomial.hermite_e.hermegauss(5)
    grid = np.stack(np.meshgrid(*[nodes] * 3), -1).reshape(-1, 3)
    weight = np.prod(np.meshgrid(*[weights / weights.sum()] * 3), 0).ravel()
    offsets = model.rates(model.tensor(np.c_[0 * weight, grid])).numpy() - EVERYTHING["background"]
    assert weight @ offsets == pytest.approx(0, abs=1e-10)
    assert (offsets.T * weight) @ offsets == pytest.approx(COVARIANCE)
    assert weight @ offsets**3 == pytest.approx(EVERYTHING["third_moments"])


def test_third_moments_come_from_envelopes():
    up, down = np.array([6.2, 3.0, 1.05]), np.array([5.8, 3.1, 0.95])
    half = stats.halfnorm.moment(3)
    moments = half * (up**4 - down**4) / (up + down)
    given = hf.simplified(**document("third_moment_expansion", third_moments=moments))
    inputs = document("third_moment_expansion", third_moments=None, envelopes=np.c_[up, -down])
    assert backgrounds(hf.simplified(**inputs), 1) == pytest.approx(backgrounds(given, 1))


def test_signal_uncertainties_are_powers():
    model = hf.simplified(**document(signal_uncertainties=ON_SIGNAL))

    def signal(values):
        return model.expected_yields(values)["SR"]["signal"]

    assert signal({"scale": 1}) == pytest.approx([10, 7, 3.6])
    assert signal({"scale": -1}) == pytest.approx([64 / 9, 36 / 6.5, 9 / 3.3])
    assert signal({"stat[2]": 2}) == pytest.approx([8, 6, 3 * 1.2**2])


@pytest.mark.parametrize(("convention", "spread"), [("histforge", 1), ("spey", 0)])
def test_conventions_differ_in_the_auxiliary_data(convention, spread, device):
    model = hf.simplified(**document(convention=convention), device=device)
    fitted = list(hf.fit(model, fixed={"mu": 0}).values.values())[1:]
    assert hf.asimov_data(model)[3:].tolist() == pytest.approx(spread * np.array(fitted), abs=1e-6)
    toys = model.sample(model.init.expand(4000, -1), np.random.default_rng(0)).cpu().numpy()
    assert toys.var(0) == pytest.approx([58, 26, 7, *[spread] * 3], rel=0.1)


def test_gaussian_toys_have_the_covariance():
    model = hf.simplified(**document("multivariate_normal"))
    toys = model.sample(model.init.expand(40000, -1), np.random.default_rng(0))
    error = np.sqrt((np.outer(*[COVARIANCE.diagonal()] * 2) + COVARIANCE**2) / len(toys))
    assert (abs(np.cov(toys.numpy().T) - COVARIANCE) < 4 * error).all()


def test_members_do_not_depend_on_their_neighbours():
    variants = [{}, {"signal": [1, 0, 5]}, {"signal_uncertainties": ON_SIGNAL}]
    loaded = [hf.load(document(**changes)) for changes in variants]
    model = compile_specs([workspace.spec() for workspace in loaded])
    with model.running():
        fitter = Fitter(model)
        values = fitter.run(fitter.fits().fixing(0, 2.0)).value.tolist()
    alone = [hf.fit(each.compile(), fixed={"mu": 2}).half_deviance for each in loaded]
    assert values == pytest.approx(alone)


def test_an_uncertain_background_of_zero_explains_events():
    inputs = {"observations": [2], "background": [0], "signal": [1], "uncertainties": [1]}
    fit = hf.fit(hf.simplified("uncorrelated_background", **inputs), fixed={"mu": 0})
    assert fit.values["theta[0]"] == pytest.approx(1)  # θ² + θ = 2


def test_arrays_of_any_library_are_taken():
    inputs = document(signal=torch.tensor([8, 6, 3]), observations=(np.int64(55), 17, 3))
    assert hf.cls(hf.simplified(**inputs)) == hf.cls(hf.simplified(**document()))


def test_rounding_of_a_singular_matrix_is_repaired_with_a_warning():
    inputs = document(covariance=[[1, 1.002, 0], [1.002, 1, 0], [0, 0, 1]])
    with pytest.warns(hf.HistforgeWarning, match="nearest valid"):
        model = hf.simplified(**inputs)
    exact = hf.simplified(**document(covariance=[[1, 1, 0], [1, 1, 0], [0, 0, 1]]))
    assert hf.cls(model).observed == pytest.approx(hf.cls(exact).observed)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"kind": "corelated_background"}, "Did you mean 'correlated_background'"),
        ({"kind": "poisson"}, "takes no uncertainties, but has 'covariance'"),
        ({"covariance": None}, "takes 'covariance'"),
        ({"covariance": [[1, 0], [0, 1]]}, "/covariance: 2 entries, but there are 3"),
        ({"covariance": np.diag([1, -1, 1])}, "/covariance/1/1: the variance -1 is negative"),
        ({"covariance": np.triu(COVARIANCE)}, "not symmetric"),
        ({"covariance": 2 - np.eye(3)}, "correlation 2, beyond"),
        ({"covariance": 1.9 * np.eye(3) - 0.9}, "not positive semi-definite.*eigenvalue -0.8"),
        ({"kind": "multivariate_normal", "covariance": np.ones((3, 3))}, "singular"),
        ({"background": [50, -1, 4]}, "/background/1: -1 is negative"),
        ({"signal": [1, np.nan, 1]}, "/signal/1"),
        ({"signal": "many"}, "/signal: 'many' is not of type array"),
        ({"signal": object()}, "/signal: .* not made of numbers"),
        ({"observations": [1] * 2001}, "limit of 2000"),
        ({"signal_uncertainties": ON_SIGNAL * 2}, "the name 'scale' is in use"),
        ({"convention": "Spey"}, "Did you mean 'spey'"),
        (
            {"kind": "poisson", "covariance": None, "background": [1, 1, 0], "signal": [1, 1, 0]},
            "bin 2 has a count of 3 where every sample is 0",
        ),
    ],
)
def test_bad_input_is_refused_with_the_reason(changes, message):
    with pytest.raises(hf.InputError, match=message):
        hf.simplified(**document() | changes)


def test_commands_take_the_json_form(command, save):
    path, expected = save(document()), hf.upper_limit(hf.simplified(**document()))
    assert json.loads(command("limit", path).stdout)["limit_obs"] == expected.observed
    assert json.loads(command("inspect", path).stdout)["channels"] == [["SR", 3]]
    assert command("validate", path).exit_code == 0
    patch = save([{"op": "replace", "path": "/signal", "value": [16, 12, 6]}], "patch.json")
    halved = json.loads(command("limit", path, "-p", patch).stdout)["limit_obs"]
    assert halved == pytest.approx(expected.observed / 2, rel=1e-5)


def test_a_background_alone_can_be_fitted_but_not_tested():
    model = hf.simplified(**document(signal=None))
    with_signal = hf.fit(hf.simplified(**document()), fixed={"mu": 0})
    assert hf.fit(model).twice_nll == pytest.approx(with_signal.twice_nll)
    with pytest.raises(hf.InputError, match="there is no signal"):
        hf.cls(model)


def test_a_scan_of_yields_equals_single_models():
    errors = [0.8, 0.0, 0.6]
    table = {
        "plain": {"SR": [1, 0, 5]},
        "uncertain": {"yields": {"SR": [8, 6, 3]}, "uncertainties": {"SR": errors}},
    }
    rows = hf.scan(document(signal=None), table, limits=True, workers=1).to_list()
    shape = [{"name": "stat", "type": "shape", "uncertainties": errors}]
    singles = document(signal=[1, 0, 5]), document(signal_uncertainties=shape)
    for row, single in zip(rows, singles, strict=True):
        model = hf.simplified(**single)
        assert row["CLs_obs"] == pytest.approx(hf.cls(model).observed)
        assert row["limit_obs"] == pytest.approx(hf.upper_limit(model).observed, rel=1e-5)


def test_a_huge_excess_over_an_empty_background_is_fitted():
    inputs = {"observations": [460, 170], "background": [0, 0], "uncertainties": [0.004, 0.004]}
    fit = hf.fit(hf.simplified("uncorrelated_background", **inputs))
    expected = [max(np.roots([1, 0.004, -count])) for count in inputs["observations"]]
    assert list(fit.values.values()) == pytest.approx(expected, rel=1e-5)
