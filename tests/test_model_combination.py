"""Combinations of models, against the same likelihood written as one document."""

import copy
import pickle

import numpy as np
import pyhf
import pytest
import torch
from scipy.stats import norm

import histforge as hf
from histforge.model.combination import CombinedModel
from tests.user_models import Counting, Measurement
from tests.workspaces import (
    counting,
    histosys,
    modifier,
    normsys,
    random_workspace,
    sample,
    signal,
    two_bin,
    workspace,
)


class Opaque(hf.BinnedModel):
    """A binned model that a combination does not merge with others."""


def opaque(document, device="cpu"):
    return Opaque([hf.load(document).spec()], device, 1)


def compiled(document, device="cpu"):
    return hf.load(document).compile(device=device)


def joined(first, second, shared=()):
    """Return one document for two, with the second's other names changed."""
    second = copy.deepcopy(second)
    modifiers = (m for c in second["channels"] for s in c["samples"] for m in s["modifiers"])
    for entry in (*second["channels"], *second["observations"], *modifiers):
        if entry["name"] not in ("mu", *shared):
            entry["name"] += "_2"
    return first | {key: first[key] + second[key] for key in ("channels", "observations")}


def common_names(first, second):
    names = set(compiled(first).names) & set(compiled(second).names)
    return [name for name in sorted(names) if name.startswith(("syst", "theory", "lumi"))]


def without_lumi(document):
    for channel in document["channels"]:
        for each in channel["samples"]:
            each["modifiers"] = [m for m in each["modifiers"] if m["type"] != "lumi"]
    document["measurements"][0]["config"]["parameters"] = []
    return document


def assert_same_inference(model, reference):
    found, wanted = hf.cls(model), hf.cls(reference)
    assert found.half_deviance == pytest.approx(wanted.half_deviance, abs=2e-6)
    assert found.log_expected == pytest.approx(wanted.log_expected, rel=1e-4, abs=1e-5)
    assert hf.fit(model).twice_nll == pytest.approx(hf.fit(reference).twice_nll, abs=1e-5)


@pytest.mark.parametrize("share", [False, True])
@pytest.mark.parametrize("make", [compiled, opaque])
@pytest.mark.parametrize("seed", range(4))
def test_models_combine_as_their_documents_do(seed, make, share, device):
    first, second = (without_lumi(random_workspace(s, harsh=seed > 1)) for s in (seed, seed + 50))
    shared = common_names(first, second) if share else []
    model = hf.combine_models(compiled(first, device), make(second, device), shared=shared)
    assert isinstance(model, hf.BinnedModel if make is compiled else CombinedModel)
    assert_same_inference(model, compiled(joined(first, second, shared), device))


def test_the_combination_of_documents_here_and_in_pyhf_agrees():
    first = counting([5, 3], [40, 20], [44, 19], normsys("jes", 0.9, 1.1))
    samples = [
        signal([6.0]),
        sample("top", [30.0], normsys("jes", 0.8, 1.2), normsys("b", 0.9, 1.1)),
    ]
    second = workspace({"other": ([38], samples)})
    limit = hf.upper_limit(hf.combine_models(compiled(first), compiled(second), shared="jes"))
    theirs = pyhf.Workspace.combine(pyhf.Workspace(first), pyhf.Workspace(second), join="outer")
    for document in (dict(theirs), hf.combine(first, second, join="outer")):
        wanted = hf.upper_limit(compiled(document))
        assert (limit.observed, *limit.expected) == pytest.approx(
            (wanted.observed, *wanted.expected)
        )


def mixed(device="cpu"):
    """Return three kinds of model that share a parameter, and the document that they make."""
    binned = counting([5], [40], [47], histosys("jes", [36], [44]), modifier("s", "shapesys", [3]))
    own = Counting([8, 5], [50, 30], [5, 2], [58, 30], "jes", device)
    given = {"observations": [25], "background": [20], "signal": [4], "uncertainties": [2]}
    moments = hf.simplified("uncorrelated_background", **given, device=device)
    models = {"atlas": compiled(binned, device), "own": own, "cms": moments}
    document = joined(
        binned, counting([8, 5], [50, 30], [58, 30], histosys("jes", [45, 28], [55, 32])), ["jes"]
    )
    third = workspace({"C": ([25], [signal([4]), sample("b", [20], histosys("t", [18], [22]))])})
    return hf.combine_models(models, shared=["jes"]), compiled(joined(document, third), device)


def test_mixed_kinds_count_a_shared_constraint_once(device):
    model, reference = mixed(device)
    assert_same_inference(model, reference)
    found, wanted = hf.upper_limit(model), hf.upper_limit(reference)
    assert (found.observed, *found.expected) == pytest.approx((wanted.observed, *wanted.expected))
    found, wanted = hf.fit(model).uncertainties, hf.fit(reference).uncertainties
    assert (found["mu"], found["jes"]) == pytest.approx((wanted["mu"], wanted["jes"]), rel=1e-5)
    assert hf.goodness_of_fit(model).statistic == pytest.approx(
        hf.goodness_of_fit(reference).statistic, rel=1e-5
    )
    assert model.priors().keys() == {"jes", "s[0]", "theta[0]"}
    counts = {name: model.observed[0, bins].tolist() for name, bins in model.bin_labels().items()}
    assert counts == {"atlas.SR": [47], "own.SR": [58, 30], "cms.SR": [25]}


def test_toys_draw_a_shared_measurement_once(device):
    model, reference = mixed(device)
    theta = model.vector({"jes": 0.5}).expand(4000, -1)
    toys = model.sample(theta, np.random.default_rng(0)).cpu().numpy()
    assert toys.shape[1] == reference.observed.shape[1]
    assert toys.mean(0) == pytest.approx(model.expected_data(theta[:1])[0].tolist(), abs=0.5)


def test_toys_of_a_combination_follow_the_asymptotic_formulae():
    model, reference = mixed()
    assert hf.cls(model, 2.0, toys=500).observed == pytest.approx(
        hf.cls(reference, 2.0).observed, abs=0.05
    )


def test_the_posterior_of_a_combination():
    found, wanted = (hf.posterior(each, effective_samples=1000) for each in mixed())
    error = np.hypot(found.upper_limit_error, wanted.upper_limit_error)
    assert found.upper_limit == pytest.approx(wanted.upper_limit, abs=4 * error)


def test_the_expansion_is_that_of_autograd(device):
    model, _ = mixed(device)
    theta = model.init + model.tensor(np.random.default_rng(0).uniform(0, 0.3, (3, 4)))
    data = model.observed.expand(3, -1)
    found, wanted = model.expand(theta, data), hf.Model.expand(model, theta, data)
    torch.testing.assert_close(
        model.value_and_gradient(theta, data), (wanted.value, wanted.gradient)
    )
    torch.testing.assert_close((found.value, found.gradient), (wanted.value, wanted.gradient))
    torch.testing.assert_close(found.hessian(), wanted.hessian())
    torch.testing.assert_close(found.hessian_product(theta), wanted.hessian_product(theta))


def test_the_preconditioner_is_exact_where_those_of_the_parts_are(device):
    parts = [Counting([8, 5], [50, 30], [k, 2], [58, 30], n, device) for k, n in enumerate("aab")]
    model = hf.combine_models(parts, shared="a")
    expansion, vector = model.expand(model.init, model.observed), model.tensor([[1, -2, 3]])
    for free in model.tensor([[[1, 1, 1]], [[0, 1, 1]], [[1, 0, 0]]]):
        solution = expansion.preconditioner(free)(vector)
        torch.testing.assert_close(expansion.hessian_product(solution) * free, vector * free)
        assert not (solution * (1 - free)).any()


def test_measurements_average(device):
    parts = Measurement(1.0, 0.3, "r", device), Measurement(2.0, 0.4, "k", device)
    result = hf.fit(pickle.loads(pickle.dumps(hf.combine_models(*parts, poi="mu"))))
    assert (result.values["mu"], result.uncertainties["mu"]) == pytest.approx((1.36, 0.24))
    limit = hf.upper_limit(hf.combine_models(parts)).expected[2]
    assert limit == pytest.approx(0.24 * norm.isf(0.025), rel=1e-5)


def test_a_combination_can_be_combined_again():
    model, reference = mixed()
    extra = counting([3], [10], [9], normsys("jes", 0.8, 1.2))
    again = hf.combine_models(model.with_data(hf.asimov_data(model)), compiled(extra), shared=[])
    assert {"model1.jes", "model2.jes"} < set(again.names)
    found, wanted = (
        hf.combine_models(m, compiled(extra), shared="jes") for m in (model, reference)
    )
    assert_same_inference(found, wanted)


@pytest.mark.parametrize("make", [compiled, opaque])
def test_changed_data_and_parameters_are_kept(make):
    first = make(two_bin())
    first = first.with_data(first.observed * 1.1).with_parameters(fixed={"stat[0]": 1.05})
    second = compiled(two_bin()).with_parameters(bounds={"stat": (1.0, 1.2), "mu": (0, 3)})
    model = hf.combine_models({"a": first, "b": second})
    theta = model.vector({"mu": 0.4, "a.stat[1]": 0.9, "b.stat": [1.1, 1.0]})[None]
    wanted = first.nll(first.vector({"mu": 0.4, "stat[1]": 0.9}))
    wanted += second.nll(second.vector({"mu": 0.4, "stat": [1.1, 1.0]}))
    assert float(model.nll(theta)) == pytest.approx(float(wanted))
    result = hf.fit(model)
    assert result.fixed == ("a.stat[0]",)
    assert "b.stat[1]" in result.at_bound
    assert model.high[0, model.poi_index] == 3


def test_a_second_minimum_in_one_part_is_found(device):
    document = counting([6, 0], [20, 1000], [15, 1300], histosys("a", [18, 1095], [23, 1100]))
    model = hf.combine_models(compiled(document, device), Measurement(0.2, 1.0, device=device))
    result = hf.fit(model, init={"a": 2.0})
    assert (
        result.values["a"]
        < -2
        < 2
        < hf.fit(model, init={"a": 2.0}, global_search=False).values["a"]
    )
    assert result.second_minimum == ("a",)


def test_a_control_measurement_needs_no_poi():
    control = workspace({"CR": ([120], [sample("b", [100], modifier("k", "normfactor"))])})
    search = counting([5], [10], [14], modifier("k", "normfactor"))
    model = hf.combine_models(hf.load(control).compile(poi=""), compiled(search), shared="k")
    assert hf.fit(model).values == pytest.approx({"mu": 0.4, "k": 1.2})
    no_signal = hf.combine_models(compiled(control), compiled(search), shared="k")
    assert hf.fit(no_signal).values == pytest.approx({"mu": 0.4, "k": 1.2})
    misspelt = workspace({"CR": ([120], [sample("b", [100], modifier("Mu", "normfactor"))])})
    with pytest.raises(hf.InputError, match=r"'model1' lacks its POI 'mu'.*'Mu'"):
        hf.combine_models(compiled(misspelt), compiled(search))


def test_what_cannot_be_combined_is_refused():
    model = compiled(two_bin())
    other = compiled(counting([1, 1], [50, 52], [51, 48], modifier("stat", "shapesys", [4, 7])))
    own = Counting([8], [50], [5], [58])
    given = {"observations": [25], "background": [20], "signal": [4], "uncertainties": [2]}
    spey = hf.simplified("uncorrelated_background", **given, convention="spey")
    for models, shared, message in [
        ([], (), "nothing to combine"),
        ([model, hf.load(two_bin())], (), "'model2' is a Workspace, not a model"),
        ([model, model], ["stst"], "no model has it. Did you mean 'stat'"),
        ([model, own], ["stat"], "only one model has it"),
        ([model, other], ["stat"], r"'stat\[0\]' has different constraints"),
        ([own, own.with_data([58, 0.5])], ["alpha"], "'alpha' has different constraints"),
        ([own, own.with_parameters({"alpha": 1})], ["alpha"], "not fixed alike"),
        ([own, own.with_parameters(bounds={"alpha": (6, 7)})], ["alpha"], "do not overlap"),
        ([model, opaque(two_bin())], ["stat"], "is not a Gaussian of its own"),
        ([spey, spey], ["theta"], "is not a Gaussian of its own"),
        ([own, own, Counting([8], [50], [5], [58], "model1.alpha")], (), "two parameters"),
    ]:
        with pytest.raises(hf.InputError, match=message):
            hf.combine_models(models, shared=shared)
    with pytest.raises(hf.InputError, match="negative count"):
        (combined := hf.combine_models(model, own)).with_data(-combined.observed)
