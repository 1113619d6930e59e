"""Posteriors against closed forms and numerical integration."""

import json
import math
import pickle

import numpy as np
import pytest
from scipy import optimize, stats
from scipy.integrate import cumulative_trapezoid

import histforge as hf
from tests.user_models import Measurement
from tests.workspaces import counting, histosys, modifier, sample, signal, two_bin, workspace

FEW = {"effective_samples": 3000, "chains": 64}


def no_background(count, strength=1.0):
    return hf.load(workspace({"SR": ([count], [signal([strength])])}))


def integrated(density, mu, *nuisances, cl=0.95):
    """Return a quantile of the POI from a density on a grid."""
    values = density(*np.meshgrid(mu, *nuisances, indexing="ij", sparse=True))
    cumulative = cumulative_trapezoid(values.reshape(len(mu), -1).sum(1), mu, initial=0)
    return np.interp(cl, cumulative / cumulative[-1], mu)


def poisson(count, rate):
    return np.where(rate >= 0, stats.poisson.pmf(count, np.abs(rate)), 0.0)


def assert_limit(result, wanted):
    assert result.upper_limit == pytest.approx(wanted, abs=3.5 * result.upper_limit_error)
    assert 0 < result.upper_limit_error < 0.06 * wanted


@pytest.fixture(scope="module")
def five():
    return hf.posterior(no_background(5).compile())


def test_no_events_and_no_background(device):
    result = hf.posterior(no_background(0).compile(device=device))
    assert_limit(result, 2.996)
    assert result.shortest == (0.0, pytest.approx(result.upper_limit, rel=1e-3))
    assert result.effective_samples >= 10_000
    assert result.rhat["mu"] <= 1.01


def test_intervals_are_those_of_the_gamma_distribution(five):
    exact = stats.gamma(6)
    assert (five.mean, five.median, five.std) == pytest.approx((6, exact.median(), 6**0.5), abs=0.1)
    for cl in (0.68, 0.95):
        result = five.at(cl)
        assert_limit(result, exact.ppf(cl))
        tail = optimize.minimize_scalar(
            lambda p, cl=cl: exact.ppf(p + cl) - exact.ppf(p), bounds=(0, 1 - cl)
        ).x
        for kind, wanted in (
            ("central", exact.interval(cl)),
            ("shortest", exact.ppf([tail, tail + cl])),
        ):
            errors = np.array(getattr(result, f"{kind}_error"))
            assert (np.abs(np.subtract(getattr(result, kind), wanted)) < 3.5 * errors).all()
            assert (errors < 0.2).all()
    with pytest.raises(hf.InputError, match="too few for a level"):
        five.at(0.99999)


def test_the_shortest_interval_touches_a_bound_only_where_it_should():
    low, _ = hf.posterior(no_background(1).compile()).shortest
    assert low == pytest.approx(0.042, abs=0.03)
    rising = hf.posterior(no_background(5).compile(), prior_range=(0, 2), **FEW)
    assert rising.shortest[1] == 2


def test_the_errors_describe_the_scatter():
    model = no_background(0, 1e-5).compile()
    results = [hf.posterior(model, effective_samples=2000, chains=48, seed=s) for s in range(16)]
    pulls = np.array([(r.upper_limit - 2.9957e5) / r.upper_limit_error for r in results])
    assert abs(pulls.mean()) < 0.8
    assert 0.55 < pulls.std() < 1.5


@pytest.mark.parametrize(
    ("prior", "exact"),
    [
        ("jeffreys", stats.gamma(2.5)),
        ("reference", stats.gamma(2.5)),
        ("1/sqrt(mu)", stats.gamma(2.5)),
        ("x^2", stats.gamma(5)),
        (stats.expon(scale=0.01).pdf, stats.gamma(3, scale=1 / 101)),
    ],
)
def test_priors(prior, exact):
    assert_limit(hf.posterior(no_background(2).compile(), prior=prior, **FEW), exact.ppf(0.95))


@pytest.mark.parametrize("prior", ["flat", "jeffreys", "reference"])
def test_a_gaussian_background_is_marginalised(prior):
    model = hf.load(counting([2], [10], [8], histosys("a", [8], [12]))).compile()
    fitted = 10 + 2 * hf.fit(model).values["a"]
    # The information on the signal is s²/(total), and s²/(total + σ²) with the background free.
    variance = {"flat": 1e30, "jeffreys": fitted, "reference": fitted + 4}[prior]

    def density(mu, a):
        return poisson(8, 2 * mu + 10 + 2 * a) * stats.norm.pdf(a) / np.sqrt(2 * mu + variance)

    wanted = integrated(density, np.linspace(0, 15, 600), np.linspace(-5, 5, 200))
    assert_limit(hf.posterior(model, prior=prior, **FEW), wanted)


def test_poisson_constraints_are_gamma_priors():
    model = hf.load(counting([3, 1], [2, 5], [1, 7], modifier("s", "shapesys", [2, 2]))).compile()

    def density(mu, first, second):
        constraints = poisson(1, first) * stats.gamma.pdf(6.25 * second, 7.25)
        return poisson(1, 3 * mu + 2 * first) * poisson(7, mu + 5 * second) * constraints

    gamma = np.linspace(0.02, 6, 150)
    assert_limit(
        hf.posterior(model, **FEW), integrated(density, np.linspace(0, 6, 150), gamma, gamma)
    )


def empty_bin(kind, device="cpu"):
    if kind == "binned":
        return hf.load(counting([3], [4], [0], histosys("a", [1], [7]))).compile(device=device)
    given = {"observations": [0], "background": [4], "signal": [3], "uncertainties": [3]}
    model = hf.simplified("uncorrelated_background", **given, device=device)
    return hf.combine_models(model, Measurement(0.0, 1e3, device=device))


def two_basins(device="cpu"):
    document = counting([6, 0], [20, 1000], [25, 1300], histosys("a", [18, 1100], [21, 1100]))
    return hf.load(document).compile(device=device)


@pytest.mark.parametrize("kind", ["binned", "combined"])
def test_yields_stay_positive_in_an_empty_bin(kind):
    def density(mu, a):
        allowed = (kind == "binned") | (4 + 3 * a >= 0)
        return poisson(0, 3 * mu + 4 + 3 * a) * stats.norm.pdf(a) * allowed

    wanted = integrated(density, np.linspace(0, 6, 500), np.linspace(-5, 5, 1000))
    assert_limit(hf.posterior(empty_bin(kind), **FEW), wanted)


def test_two_basins_with_a_high_barrier_get_their_weights():
    def density(mu, a):  # Only |a| > 1 matters, where the variations are linear.
        first = 6 * mu + 20 + np.where(a > 0, a, 2 * a)
        return poisson(25, first) * poisson(1300, 1000 + 100 * np.abs(a)) * stats.norm.pdf(a)

    mu, a = np.linspace(0, 8, 200), np.linspace(-5, 5, 500)
    result = hf.posterior(two_basins(), **FEW)
    assert_limit(result, integrated(density, mu, a))
    weights = density(mu[:, None], a).sum(0)
    assert (result["a"] > 0).mean() == pytest.approx(weights[a > 0].sum() / weights.sum(), abs=0.04)


def test_an_improper_posterior_needs_a_range():
    samples = [signal([5.0], histosys("efficiency", [2.5], [7.5])), sample("b", [3.0])]
    model = hf.load(workspace({"SR": ([10], samples)})).compile()
    with pytest.raises(hf.InputError, match=r"improper.*prior_range"):
        hf.posterior(model)

    def density(mu, a):
        return poisson(10, mu * (5 + 2.5 * a) + 3) * stats.norm.pdf(a)

    mu, a = np.linspace(0, 15, 500), np.linspace(-2.5, 5, 1000)
    assert_limit(hf.posterior(model, prior_range=(0, 15), **FEW), integrated(density, mu, a))
    wanted = integrated(lambda mu, a: density(mu, a) * np.exp(-mu), mu, a)
    assert_limit(hf.posterior(model, prior="exp(-mu)", **FEW), wanted)


def test_a_range_may_reach_below_zero():
    model = Measurement(-1.0, 2.0)
    result = hf.posterior(model, prior_range=(None, None), **FEW)
    assert_limit(result, -1 + 2 * stats.norm.isf(0.05))
    assert not result.notes
    assert "leaves out mu < 0" in hf.posterior(model, effective_samples=400).notes[0]


def test_fixed_and_idle_parameters_are_not_sampled():
    idle = sample("empty", [0.0], modifier("k", "normfactor"))
    samples = [signal([1.0]), sample("b", [2.0], histosys("a", [1], [3])), idle]
    model = hf.load(workspace({"SR": ([0], samples)})).compile().with_parameters({"a": 1.0})
    result = hf.posterior(model, **FEW)
    assert_limit(result, 2.996)
    assert list(result.rhat) == list(result.to_arviz().posterior) == ["mu"]
    assert (result["a"] == 1).all()


def test_unconverged_chains_give_no_answer(device):
    for model, prior in (
        (empty_bin("combined", device), "1/sqrt(x)"),
        (two_basins(device), "reference"),
    ):
        with pytest.raises(hf.FitError, match=r"not converged after 20 draws.*R-hat"):
            hf.posterior(model, prior=prior, chains=8, max_draws=20)


def test_a_result_repeats_pickles_and_exports():
    model = hf.load(two_bin()).compile()
    first, again, other = (hf.posterior(model, effective_samples=400, seed=s) for s in (1, 1, 2))
    assert first.upper_limit == again.upper_limit != other.upper_limit
    assert pickle.loads(pickle.dumps(first)).to_dict() == first.to_dict()
    assert repr(first).startswith("<Posterior mu < ")
    assert "shortest interval" in first._repr_html_()
    exported = first.to_arviz()
    import arviz

    assert exported.posterior["stat"].shape == (*first["mu"].shape, 2)
    assert float(arviz.rhat(exported)["mu"]) == pytest.approx(first.rhat["mu"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cl": 95}, "not a confidence level"),
        ({"cl": 1 - 1e-9}, "as a level of"),
        ({"prior": "jefreys"}, "Did you mean 'jeffreys'"),
        ({"prior": "1/"}, "cannot be parsed"),
        ({"prior": 3}, "not a prior"),
        ({"prior": "1 - x"}, "prior is negative"),
        ({"prior": math.exp}, "fails on an array"),
        ({"prior": "jeffreys", "prior_range": (None, 5)}, "needs a lower end"),
        ({"prior_range": (2, 1)}, "not a prior range"),
        ({"prior_range": 20}, "not a prior range"),
        ({"effective_samples": 10**12}, "effective samples"),
        ({"chains": 1}, "1 chains"),
        ({"seed": -1}, "not a seed"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(hf.InputError, match=message):
        hf.posterior(no_background(2).compile(), **options)


def test_the_command(command, save, tmp_path):
    path, picture = save(no_background(0).to_dict()), tmp_path / "posterior.png"
    options = ["--prior", "1/sqrt(x)", "--prior-range", "0:30", "--cl", 0.9, "--plot", picture]
    answer = json.loads(command("bayes", path, *options, "--effective-samples", 2000).stdout)
    error = answer["upper_limit_error"]
    assert answer["upper_limit"] == pytest.approx(stats.gamma(0.5).ppf(0.9), abs=3.5 * error)
    assert answer["prior_range"] == [0, 30]
    assert picture.read_bytes().startswith(b"\x89PNG")
    assert "LOW:HIGH" in command("bayes", path, "--prior-range", "20").stderr


def test_the_plot_shows_the_density_and_the_limit(five):
    from matplotlib.figure import Figure

    ax = hf.plot.posterior(five, Figure().add_subplot())
    density, edges, _ = ax.patches[0].get_data()
    assert density == pytest.approx(stats.gamma(6).pdf((edges[1:] + edges[:-1]) / 2), abs=0.025)
    assert ax.lines[0].get_xdata()[0] == five.upper_limit
    with pytest.raises(hf.InputError, match="Did you mean 'mu'"):
        hf.plot.posterior(five, ax, parameter="muu")
