"""The tensor model against a scalar one, against autograd, and a batch against its members."""

import pickle
from dataclasses import replace

import numpy as np
import pyhf
import pytest
import torch
from numpy.testing import assert_allclose

import histforge as hf
from histforge.formula import Formula, PerBin, parse
from histforge.inference.arguments import SIGMA_QUANTILES
from histforge.inference.hypothesis import Hypothesis
from histforge.inference.limits import LimitSearch
from histforge.inference.p_values import cls_results
from histforge.model import compile_specs
from histforge.model import sparse as sparse_tables
from histforge.spec import CURVES, BinFactors, Curve, Gaussian, Parameter, Sample, Scale
from tests import scalar
from tests.workspaces import modifier, normsys, random_workspace, sample, signal, two_bin

ALL_CURVES = [*CURVES.values(), Curve("smooth", True, 0.5), Curve("smooth", False, 0.7)]
FORMULAS = [
    "1 + 0.3*c + 0.2*c^2*x",
    "exp(0.1*c*d) / (1 + d^2) + abs(c - 5)/5",
    "sqrt(2 + sin(c) * cos(d)) * pow(2 + tanh(c), d) + log(3 + atan(x*d))",
    "max(-2, erf(c)) + min(20, cosh(d)) + 1 + where(d > 0, sinh(d), 0.1*tan(d/2)^2) + log10(5 + c)",
]


def plain_spec(seed):
    return hf.load(random_workspace(seed)).spec()


def general_spec(seed):
    """Return a Spec that also has what other formats need: every curve, floor and formula."""
    rng, spec = np.random.default_rng(seed), plain_spec(seed)
    extra = {"c": None, "d": Gaussian(0.1, 0.5, 0.3)}

    def varied(original):
        def bent(modifiers):
            return tuple(m._replace(curve=ALL_CURVES[rng.integers(7)]) for m in modifiers)

        centres = PerBin(tuple(rng.uniform(0, 1, len(original.nominal))))
        formulas = [
            Formula("f", parse(text, lambda name: centres if name == "x" else name))
            for text in FORMULAS
            if rng.random() < 0.15
        ]
        return replace(
            original,
            morphs=bent(original.morphs),
            scales=bent(original.scales),
            formulas=tuple(formulas),
            floor=0.9 * min(original.nominal) if original.morphs and rng.random() < 0.3 else None,
            renormalised=rng.random() < 0.4,
        )

    def with_errors(channel):
        samples = tuple(map(varied, channel.samples))
        names = ("", *(f"{channel.name}_x{i}" for i in range(1, len(channel.observed))))
        extra.update(dict.fromkeys(names[1:], Gaussian(0.0, 1.0)))
        errors = [
            replace(
                each,
                nominal=tuple(0.02 * np.array(each.nominal)),
                morphs=(),
                bin_factors=(),
                floor=None,
            )
            for each in samples
        ]
        width = Sample(
            name="errors",
            nominal=(1.0,) * len(names),
            bin_factors=(BinFactors("x", names, "staterror"),),
            quadrature=tuple(errors),
        )
        return replace(channel, samples=(*samples, width))

    channels = tuple(map(with_errors, spec.channels))
    return replace(
        spec,
        channels=channels,
        parameters=spec.parameters + tuple(Parameter(name, 0.0, -3, 3) for name in extra),
        constraints=spec.constraints | {name: term for name, term in extra.items() if term},
    )


def random_points(model, seed, count=3):
    noise = model.tensor(np.random.default_rng(seed).uniform(-1, 1, (count, len(model.names))))
    return model.init + noise * model.tensor(0.3).where(model.init != 0, 1.4)


SPECS = pytest.mark.parametrize("make", [plain_spec, general_spec])
SEEDS = pytest.mark.parametrize("seed", range(15))


@SPECS
@SEEDS
def test_nll_equals_the_scalar_one(make, seed, device):
    spec = make(seed)
    model = compile_specs([spec], device=device)
    theta = random_points(model, seed)
    expected = [
        scalar.nll(spec, dict(zip(model.names, row, strict=True))) for row in theta.tolist()
    ]
    assert_allclose(model.nll(theta).cpu(), expected, rtol=1e-10)


@SPECS
@SEEDS
def test_closed_form_derivatives_equal_autograd(make, seed, device):
    model = compile_specs([make(seed)], device=device)
    theta = random_points(model, seed)
    theta[0, model.poi_index] = 0  # A zero factor is the usual start, and the hardest case.
    data = model.observed.expand(len(theta), -1)
    ours, oracle = model.expand(theta, data), hf.Model.expand(model, theta, data)
    assert_allclose(ours.value.cpu(), oracle.value.cpu(), rtol=1e-11)
    assert_allclose(ours.gradient.cpu(), oracle.gradient.cpu(), rtol=1e-8, atol=1e-9)
    assert_allclose(ours.hessian().cpu(), oracle.hessian().cpu(), rtol=1e-7, atol=1e-7)
    value, gradient = model.value_and_gradient(theta, data)
    assert_allclose(value[value.isfinite()].cpu(), oracle.value[value.isfinite()].cpu(), rtol=1e-11)
    assert_allclose(gradient.cpu(), oracle.gradient.cpu(), rtol=1e-8, atol=1e-9)
    alone = model.expand(theta[:1], data[:1]).hessian()
    assert_allclose(alone.cpu(), oracle.hessian()[:1].cpu(), rtol=1e-7, atol=1e-7)


@SPECS
@pytest.mark.parametrize("seed", range(8))
def test_sparse_tables_equal_dense_ones(make, seed, device, monkeypatch):
    dense = compile_specs([make(seed)], device=device)
    monkeypatch.setitem(sparse_tables._LEAST_ENTRIES, device, 0)
    monkeypatch.setattr(sparse_tables, "_MOST_FILLED", 10.0)
    sparse = pickle.loads(pickle.dumps(compile_specs([make(seed)], device=device)))
    theta, data = random_points(dense, seed), dense.observed.expand(3, -1)
    oracle, bounds = dense.expand(theta, data), (dense.low.expand(3, -1), dense.high.expand(3, -1))
    for ours in (sparse.expand(theta, data), hf.Model.expand(sparse, theta, data)):
        assert_allclose(ours.gradient.cpu(), oracle.gradient.cpu(), rtol=1e-8, atol=1e-9)
        assert_allclose(ours.hessian().cpu(), oracle.hessian().cpu(), rtol=1e-7, atol=1e-7)
    assert_allclose(sparse.nll(theta[0]).cpu(), dense.nll(theta[0]).cpu(), rtol=1e-12)
    assert_allclose(sparse.value_and_gradient(theta, data)[1].cpu(), oracle.gradient.cpu(), 1e-8)
    assert str(sparse.kinks) == str(dense.kinks)
    thorough = theta[:, 0].isnan()
    found, wanted = (m.expand(theta, data).restarts(*bounds, thorough) for m in (sparse, dense))
    assert_allclose(found.point.cpu(), wanted.point.cpu(), rtol=1e-8, atol=1e-9)


@SPECS
@pytest.mark.parametrize("seed", range(4))
def test_a_batch_gives_what_its_members_give_alone(make, seed, device):
    background = make(seed)
    specs = []
    for index, scale in enumerate((0.3, 1.0, 4.0)):
        # Each member has a signal of its own, with a parameter that the others lack.
        own = Parameter(f"own{index}", 0.0, -5, 5)

        def changed(original, scale=scale, own=own):
            if original.name != "signal":
                return original
            morphs = [
                m._replace(low=tuple(scale * np.array(m.low)), high=tuple(scale * np.array(m.high)))
                for m in original.morphs
            ]
            return replace(
                original,
                nominal=tuple(scale * np.array(original.nominal)),
                morphs=tuple(morphs),
                floor=None,
                scales=(*original.scales, Scale(own.name, 0.9, 1 + scale / 10)),
            )

        channels = [replace(c, samples=tuple(map(changed, c.samples))) for c in background.channels]
        specs.append(
            replace(
                background,
                channels=tuple(channels),
                parameters=(*background.parameters, own),
                constraints=background.constraints | {own.name: Gaussian(0.0, 1.0)},
            )
        )
    model = compile_specs(specs, device=device)
    model.chunk = 2
    with model.running():
        hypothesis = Hypothesis(model, 1.0)
        hypothesis.start_over(global_search=True)
        tests = cls_results(hypothesis)
        search = LimitSearch(hypothesis, 0.95, SIGMA_QUANTILES)
        limits = search.results() if make is plain_spec else []
    assert hypothesis.fitter.failures == [""] * 3
    for spec, test in zip(specs, tests, strict=True):
        alone = hf.cls(compile_specs([spec], device=device), calctype="asymptotics")
        assert_allclose([test.observed, *test.expected], [alone.observed, *alone.expected], 1e-5)
    for spec, limit in zip(specs, limits, strict=False):
        alone = hf.upper_limit(compile_specs([spec], device=device), calctype="asymptotics")
        assert_allclose([limit.observed, *limit.expected], [alone.observed, *alone.expected], 1e-5)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("histosys", "normsys"), [("code4p", "code4"), ("code0", "code1")])
@pytest.mark.parametrize("seed", range(6))
def test_nll_and_yields_equal_pyhf(seed, histosys, normsys):
    document = random_workspace(seed)
    document["measurements"][0]["config"]["parameters"][0] |= {"inits": [1], "bounds": [[0, 2]]}
    codes = {"histosys": histosys, "normsys": normsys}
    model = hf.load(document).compile(interpolation=codes)
    workspace = pyhf.Workspace(document)
    theirs = workspace.model(modifier_settings={k: {"interpcode": v} for k, v in codes.items()})
    theta = random_points(model, seed, 1)[0]
    values = [float(theta[model.names.index(name)]) for name in theirs.config.par_names]
    assert model.nll(theta) == pytest.approx(
        -theirs.logpdf(values, workspace.data(theirs))[0], 1e-9
    )
    by_sample = theirs.main_model.expected_data(values, return_by_sample=True)
    for channel, samples in model.expected_yields(theta).items():
        for name, yields in samples.items():
            row = by_sample[theirs.config.samples.index(name)]
            assert_allclose(yields, row[theirs.config.channel_slices[channel]], 1e-10)


def test_nll_takes_any_batch_shape_and_autograd():
    model = hf.load(two_bin()).compile()
    theta = random_points(model, 0, 6).view(2, 3, -1).requires_grad_()
    assert model.nll(theta).shape == (2, 3)
    assert torch.autograd.gradgradcheck(model.nll, theta)


def test_toys_have_the_expected_mean_and_spread():
    document = two_bin()
    document["channels"][0]["samples"][0] = signal([12, 11], normsys("xsec", 0.9, 1.1))
    model = hf.load(document).compile()
    theta = model.vector({"xsec": 0.5, "stat": [1.1, 0.9]})
    toys = model.sample(theta.expand(40_000, -1), np.random.default_rng(1)).numpy()
    mean = model.expected_data(theta).numpy()
    assert_allclose(toys.mean(0), mean, rtol=3e-3, atol=0.02)
    assert_allclose(toys.var(0), [*mean[:-1], 1.0], rtol=0.03)


def test_workspaces_models_and_results_pickle():
    workspace = pickle.loads(pickle.dumps(hf.load(two_bin())))
    extra = sample("other", [1, 2], modifier("k", "shapesys", [0.5, 0.5]))
    patched = workspace.patch([{"op": "add", "path": "/channels/0/samples/-", "value": extra}])
    result = hf.cls(pickle.loads(pickle.dumps(patched.compile())))
    assert pickle.loads(pickle.dumps(result)) == hf.cls(patched.compile())


def test_an_absent_device_is_named():
    with pytest.raises(hf.InputError, match="'cuda:99' is absent"):
        hf.load(two_bin()).compile(device="cuda:99")
