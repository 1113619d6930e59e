"""Reading HS3: every generation and dialect against likelihoods written out by hand."""

import json
import math
import pickle
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats

import histforge as hf
from histforge.formats.hs3 import write_hs3
from histforge.spec import CODE0, CODE1, CODE2, CODE4, CODE4P, Gaussian, Parameter, Poisson
from tests.hs3_documents import AXES, document, gaussian, histosys, normsys, shapesys

STATERROR = {"name": "staterror", "type": "staterror"}
POLY6 = {"type": "mult", "in": "poly6", "out": "exp"}
SIGNAL, BACKGROUND = np.array([3.0, 4.0]), np.array([20.0, 30.0])


def spec(*modifiers, **keys):
    return hf.load(document(*modifiers, **keys)).spec()


def parameter(found, name):
    return next(each for each in found.parameters if each.name == name)


def background(source, device="cpu", **values):
    model = hf.load(source).compile(device=device)
    return model.rates(model.vector(values | {"mu": 0.0})).cpu().numpy()


def refusal(source):
    with pytest.raises(hf.InputError) as caught:
        hf.load(source).spec()
    return caught.value


def test_likelihood_written_out_by_hand(device):
    lumi = {"name": "Lumi", "type": "normfactor", "constraint_name": "lumiConstraint"}
    source = document(
        lumi,
        normsys(),
        histosys(),
        shapesys([0.1, 0.2], constraint_type="Gauss"),
        STATERROR | {"constraint_type": "Poisson"},
        terms=[gaussian("lumiConstraint", "Lumi", "nominalLumi", 0.05)],
        constants={"nominalLumi": 1.01, "nom_alpha_a": 0.2},
    )
    model = hf.load(source).compile(device=device)
    shape, stat = np.array([1.1, 0.8]), np.array([0.95, 1.2])
    values = {"mu": 1.3, "Lumi": 0.97, "alpha_a": 1.5, "g0": shape[0], "g1": shape[1]}
    values |= {f"gamma_stat_SR_bin_{index}": value for index, value in enumerate(stat)}
    rates = 1.3 * SIGNAL + (BACKGROUND + 1.5 * np.array([3, 2])) * 1.2**1.5 * 0.97 * shape * stat
    expected = (
        stats.poisson.logpmf([25, 31], rates).sum()
        + stats.poisson.logpmf([100, 25], stat * [100, 25]).sum()
        + stats.norm.logpdf([1, 1, 1.01, 0.2], [*shape, 0.97, 1.5], [0.1, 0.2, 0.05, 1]).sum()
    )
    assert float(model.nll(model.vector(values))) == pytest.approx(-expected, rel=1e-12)


@pytest.mark.parametrize(
    ("stated", "of_histosys", "of_normsys"),
    [
        (0, CODE0, CODE0),
        (1, CODE1, CODE1),
        (2, CODE2, CODE2),
        (4, CODE4P, CODE4),
        (5, CODE4, CODE4),
        ("lin", CODE0, CODE0),
        ("poly6", CODE4P, CODE4),
        (POLY6, CODE4, CODE4),
        ({"type": "add", "in": "poly2", "out": "poly1"}, CODE2, CODE2),
        ({"type": "mult", "in": "exp", "out": None}, CODE1, CODE1),
    ],
)
def test_interpolation_on_the_modifier_or_the_channel(stated, of_histosys, of_normsys):
    for found in (
        spec(histosys(interpolation=stated), normsys(interpolation=stated)),
        spec(histosys(), normsys(), channel={"default_interpolation": stated}, version="0.3"),
    ):
        sample = found.channels[0].samples[1]
        assert (sample.morphs[0].curve, sample.scales[0].curve) == (of_histosys, of_normsys)


def test_additive_normsys_are_summed_and_code_6_multiplies(device):
    source = document(normsys("a", interpolation=0), normsys("b", interpolation=0))
    assert background(source, device, alpha_a=1, alpha_b=-2) == pytest.approx(BACKGROUND)
    source = document(histosys("a", interpolation=6), histosys("b", interpolation=6))
    halfway = background(document(histosys("a")), device, alpha_a=0.5)
    found = background(source, device, alpha_a=0.5, alpha_b=-2)
    assert found == pytest.approx(halfway * [16 / 20, 28 / 30])


def test_root_floors_a_morphed_sample_and_pyhs3_does_not():
    steep = histosys(low=(10, 29))
    assert background(document(steep), alpha_a=-3) == pytest.approx([0, 27])
    steep["data"]["interpolation"] = "code4p"
    assert background(document(steep, packages=[]), alpha_a=-3) == pytest.approx([-10, 27])


def test_negative_normsys_factor_is_its_limit_at_zero():
    assert spec(normsys(low=-0.3)).channels[0].samples[1].scales[0].low == 0


@pytest.mark.parametrize(
    ("keys", "version", "term"),
    [
        ({}, "0.1.90", Gaussian(0, 1)),
        ({}, "0.2.9", Gaussian(0, 1)),
        ({}, "0.3", None),
        ({"constraint": "Gauss"}, "0.3", Gaussian(0, 1)),
        ({"constraint_type": "Gauss"}, "0.2", Gaussian(0, 1)),
        ({"constraints": [None]}, "0.2", None),
        ({"constraint": "wide"}, "0.2", Gaussian(0, 3)),
        ({"constraint_name": "wide", "constraint": "Gauss"}, "0.2", Gaussian(0, 3)),
        ({"constraints": ["wide"], "constraint_name": "missing"}, "0.3", Gaussian(0, 3)),
    ],
)
def test_constraint_of_a_variation(keys, version, term):
    terms = [gaussian("wide", "nom_alpha_a", "alpha_a", 3)]
    found = spec(normsys(interpolation=4, **keys), version=version, terms=terms)
    assert found.constraints.get("alpha_a") == term


def test_a_constraint_counts_once_and_another_adds_to_it():
    terms = [gaussian("c", "alpha_a", 0, 1), gaussian("other", 1, "alpha_a", 1)]
    modifiers = normsys(constraint_name="c"), histosys(constraint_name="c"), normsys("b")
    assert spec(*modifiers, terms=terms, aux=["c"]).constraints["alpha_a"] == Gaussian(0, 1)
    both = spec(*modifiers, terms=terms, aux=["other"]).constraints["alpha_a"]
    assert both[:2] == pytest.approx((0.5, math.sqrt(0.5)))


def test_constraints_in_arrays_products_and_with_data_of_their_own():
    array = {"name": "all", "type": "array_dist", "component_type": "poisson_continuous_dist"}
    array["components"] = [{"x": "n0", "mean": "m0"}, {"x": "nom_g1", "mean": "m1"}]
    means = [
        {"name": "m0", "type": "product", "factors": ["g0", 12.5]},
        {"name": "m1", "type": "generic_function", "expression": "g1 / 0.5^2"},
    ]
    factor = {"type": "shapefactor", "parameters": ["g0", "g1"], "constraints": ["all", "all"]}
    product = {"name": "whole", "type": "product_dist", "factors": ["model_SR", "all"]}
    source = document(
        factor,
        {"type": "normfactor", "parameters": ["k"]},
        version="0.3",
        terms=[array, product, gaussian("measured", "y", "k", 0.3)],
        functions=means,
        constants={"n0": 11.5},
    )
    source["likelihoods"][0] |= {"distributions": ["whole", "measured"], "data": ["obsData_SR", 2]}
    expected = {"g0": Poisson(11.5, 12.5), "g1": Poisson(4, 4), "k": Gaussian(2, 0.3)}
    assert hf.load(source).spec().constraints == expected


@pytest.mark.parametrize(
    ("keys", "block", "kind"),
    [
        ({}, None, Poisson),
        ({"constraint": "Gauss"}, None, Gaussian),
        ({}, {"constraint": "Gauss"}, Gaussian),
        ({"constraint_type": "Poisson"}, {"constraint_type": "Gauss"}, Poisson),
    ],
)
def test_staterror_type(keys, block, kind):
    found = spec(STATERROR | keys, channel={"staterror": block} if block else {})
    assert set(map(type, found.constraints.values())) == {kind}


def test_staterror_threshold_range_and_missing_errors():
    found = spec(STATERROR, channel={"staterror": {"relThreshold": 0.15}})
    assert found.parameters[:2] == (
        Parameter("gamma_stat_SR_bin_0", 1, 0, 1.5, True),
        Parameter("gamma_stat_SR_bin_1", 1, 0, 2.0, False),
    )
    assert len(found.constraints) == 2
    source = document(STATERROR | {"constraint": "Gauss"})
    del source["distributions"][0]["samples"][1]["data"]["errors"]
    assert hf.load(source).spec().constraints["gamma_stat_SR_bin_0"].sigma == pytest.approx(
        20**-0.5
    )
    source["metadata"]["hs3_version"] = "0.3"
    assert hf.load(source).spec().constraints == {}


def test_bin_without_uncertainty_is_fixed_but_a_shapefactor_is_free():
    values = {"g0": 1, "g1": 1}
    found = spec(shapesys([0.1, 0]), values=values)
    assert [each.fixed for each in found.parameters] == [False, True, False]
    assert list(found.constraints) == ["g0"]
    for keys in ({}, {"constraint_type": "Gauss"}, {"constraint": "Const"}):
        found = spec(shapesys([0, 0], **keys), values=values)
        assert parameter(found, "g1") == Parameter("g1", 1, 0, math.inf)
        assert not found.constraints
    assert parameter(spec(shapesys([0, 0], constraint="Const")), "g1").fixed


@pytest.mark.parametrize(
    ("keys", "sigma"),
    [
        ({}, 2.0),
        ({"packages": [], "version": "0.1.90"}, 2.0),
        ({"packages": [], "ranges": {"g0": (0, 11)}}, 2.0),
        ({"packages": [], "ranges": {"g0": (0, 1.5)}}, 0.1),
        ({"packages": [{"name": "pyhs3"}]}, 0.1),
        ({"misc": {"histforge": {"shapesys": "absolute"}}}, 0.1),
    ],
)
def test_dialect_of_shapesys(keys, sigma):
    found = spec(shapesys([2, 3], constraint="Poisson"), **keys)
    assert found.constraints["g0"].scale == pytest.approx(sigma**-2)


@pytest.mark.parametrize(
    ("modifier", "keys", "choice"),
    [
        (shapesys([2, 3], constraint="Poisson"), {"packages": []}, '"shapesys": "relative"'),
        (shapesys([2, 3]), {"ranges": {"g0": (0, 1.5)}}, '"shapesys": "relative"'),
        (STATERROR, {"packages": []}, '"staterror": "Poisson"'),
    ],
)
def test_unclear_dialect_is_refused_with_a_remedy_that_works(modifier, keys, choice):
    assert choice in str(refusal(document(modifier, **keys)))
    misc = {"histforge": json.loads(f"{{{choice}}}")}
    assert len(spec(modifier, misc=misc, **keys).constraints) == 2


def test_custom_modifiers_with_the_observable(device):
    functions = [
        {"name": "f", "type": "sum", "summands": [1, "linear", "square"]},
        {"name": "linear", "type": "product", "factors": ["c", "table"]},
        {"name": "table", "type": "histogram", "data": {"contents": [0.1, -0.2]}},
        {"name": "square", "type": "generic_function", "expression": "TMath::Power(c, 2) * x / 10"},
        {"name": "p", "type": "polynomial", "x": "c", "coefficients": [1, 2, "c"]},
    ]
    modifiers = {"name": "f", "type": "custom"}, {"name": "p", "type": "normfactor"}
    source = document(*modifiers, functions=functions, values={"c": 0})
    factor = (1 + 0.5 * np.array([0.1, -0.2]) + 0.25 * np.array([1, 3]) / 10) * 2.125
    assert background(source, device, c=0.5) == pytest.approx(BACKGROUND * factor)


def test_two_axes_inner_edges_and_unbinned_data():
    axes = [{"name": "x", "min": 0, "max": 4, "edges": [1]}, {"name": "y", "edges": [0, 1, 3]}]
    function = {"name": "f", "type": "generic_function", "expression": "10*x + y"}
    source = document(functions=[function])
    samples = source["distributions"][0]["samples"]
    samples[0]["data"] = samples[1]["data"] = {"contents": [1, 1, 1, 1]}
    samples[1]["modifiers"] = [{"name": "f", "type": "custom"}]
    source["distributions"][0]["axes"] = axes
    source["data"][0] = {"name": "obsData_SR", "type": "unbinned", "axes": axes[::-1]}
    source["data"][0] |= {"entries": [[2, 0.5], [0.5, 4], [0, 1]], "weights": [2, 3, 4]}
    assert hf.load(source).spec().channels[0].observed == (0, 2, 7, 0)
    assert background(source) == pytest.approx([5.5, 7, 25.5, 27])


def test_parameters_of_two_axes_go_to_the_bins_that_they_name():
    names = [f"gamma_s_bin_{x}_{y}" for y in range(2) for x in range(2)]
    source = document(shapesys([0.1, 0.2, 0.3, 0.4], parameters=names))
    source["distributions"][0]["axes"] = [AXES[0], AXES[0] | {"name": "y"}]
    for sample in source["distributions"][0]["samples"]:
        sample["data"] = {"contents": [1, 1, 1, 1]}
    source["data"][0] = {"name": "obsData_SR", "type": "binned", "contents": [1, 1, 1, 1]}
    assert background(source, gamma_s_bin_1_0=2) == pytest.approx([1, 1, 2, 1])
    assert hf.load(source).spec().constraints["gamma_s_bin_1_0"].sigma == 0.2


def with_analysis(source, name, counts, **keys):
    source["data"].append({"name": f"{name}_SR", "type": "binned", "contents": counts})
    likelihood = {"name": name, "distributions": ["model_SR"], "data": [f"{name}_SR"]}
    source["likelihoods"].append(likelihood)
    source["analyses"].insert(0, {"name": name, "likelihood": name} | keys)
    return source


def test_default_analysis_is_the_one_on_observed_data():
    workspace = hf.load(with_analysis(document(), "asimovData", [23, 34]))
    assert workspace.measurements == ("main", "asimovData")
    assert workspace.spec().channels[0].observed == (25, 31)
    assert workspace.spec("asimovData").channels[0].observed == (23, 34)
    unclear = with_analysis(document(), "obsData2018", [20, 30])
    assert "'obsData2018', 'main'" in str(refusal(unclear))
    assert hf.load(unclear).spec("main").poi == "mu"


def test_points_and_domains_of_an_analysis():
    source = document(normsys(), ranges={"mu": (0, 1e30)}, constants={"alpha_a": 0.5})
    with_analysis(source, "toy", [1, 2], init="loose", domain="own", parameter_of_interest="mu")
    source["parameter_points"].append(
        {"name": "loose", "parameters": [{"name": "alpha_a", "value": 3}]}
    )
    axes = [{"name": "alpha_a", "min": -2, "max": 2}]
    source["domains"].append({"name": "own", "type": "product_domain", "axes": axes})
    workspace, mu = hf.load(source), Parameter("mu", 1, 0, math.inf)
    assert workspace.spec().parameters == (Parameter("alpha_a", 0.5, fixed=True), mu)
    assert workspace.spec("toy").parameters == (Parameter("alpha_a", 2, -2, 2), mu)


def test_several_pois_fit_together_and_are_tested_one_by_one():
    source = document({"name": "k", "type": "normfactor"})
    source["analyses"][0]["parameters_of_interest"] = ["mu", "k"]
    workspace = hf.load(source)
    best = hf.fit(workspace.compile(poi="k"), bounds={"mu": (-100, 100), "k": (-100, 100)}).values
    assert [best["mu"], best["k"]] == pytest.approx([13, -0.7])
    with pytest.raises(hf.InputError, match="several parameters of interest: mu, k"):
        hf.cls(workspace.compile())
    assert hf.load(write_hs3({"main": workspace.spec()})).spec().pois == ("mu", "k")


def test_patch_reuses_untouched_samples_and_joins_the_staterror():
    source = document(histosys(), STATERROR | {"parameters": ["g0", "g1"]})
    new = source["distributions"][0]["samples"].pop(0)
    new["modifiers"].append(STATERROR)
    workspace = hf.load(source)
    workspace.validate()
    patched = workspace.patch([{"op": "add", "path": "/distributions/0/samples/-", "value": new}])
    assert patched.spec().channels[0].samples[0] is workspace.spec().channels[0].samples[0]
    assert patched.spec().constraints["g0"].scale == pytest.approx(23**2 / 5)
    assert hf.load(patched.to_dict()).spec().channels == patched.spec().channels
    assert pickle.loads(pickle.dumps(patched)).spec() == patched.spec()
    with pytest.raises(hf.InputError, match="has 2 values for 3 bins"):
        patched.patch(
            [
                {"op": "replace", "path": "/distributions/0/axes/0/nbins", "value": 3},
                {"op": "add", "path": "/distributions/0/samples/1/data/contents/-", "value": 1},
            ]
        )


def test_stale_count_of_a_poisson_constraint_warns():
    with pytest.warns(hf.HistforgeWarning, match="imply 100"):
        spec(shapesys([0.1, 0.1], constraint="Poisson"), constants={"nom_g0": 50})


def custom(*functions):
    return document({"name": "f", "type": "custom"}, functions=list(functions), values={"c": 1})


def formula(text, name="f"):
    return {"name": name, "type": "generic_function", "expression": text}


def test_part_of_a_formula_that_root_may_have_cut_wrongly_warns():
    modifier = {"name": "f_part0", "type": "custom"}
    with pytest.warns(hf.HistforgeWarning, match="cuts a formula"):
        spec(modifier, functions=[formula("1+mu", "f_part0")])
    assert spec(modifier, functions=[formula("(1+mu)", "f_part0")]).channels[0].samples[1].formulas


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("c > 0 ? 2 : 3", [3, 3, 2]),
        ("1 + (c<0?c*c:exp(c))", [2, 2, 1 + math.e]),
        ("c < 0 ? 1 : c == 0 ? 2 : 3", [1, 2, 3]),
        ("c ? c > 0 ? 1 : 2 : 3", [2, 3, 1]),
        ("c > 0 || c != 0 && c > 5 ? 4 : 5", [5, 5, 4]),
        ("!c + 1 + (c && 2)", [2, 2, 2]),
        ("c > 0 ? sqrt(c) : 2", [2, 2, 1]),
    ],
)
def test_conditions_in_the_notation_of_c(text, values):
    source = custom(formula(text))
    for each in (source, write_hs3({"main": hf.load(source).spec()})):
        assert [background(each, c=c)[0] / 20 for c in (-1, 0, 1)] == pytest.approx(values)


def doubling(levels):
    names = ["f", *(f"f{level}" for level in range(levels)), "c"]
    pairs = pairwise(names)
    return [{"name": name, "type": "sum", "summands": [inner, inner]} for name, inner in pairs]


MODIFIER = "/distributions/0/samples/1/modifiers/0"
SAMPLE = "/distributions/0/samples/1"


@pytest.mark.parametrize(
    ("source", "pointer", "words"),
    [
        (document(version="1.0"), "/metadata/hs3_version", "not supported"),
        (document(normsys(constrain="Gauss")), MODIFIER, "Did you mean 'constraint'"),
        (document({"name": "a", "type": "lumi"}), f"{MODIFIER}/type", "not allowed"),
        (document(normsys(), version="0.3"), MODIFIER, "has no interpolation"),
        (document(normsys(interpolation=9)), MODIFIER, "interpolation 9"),
        (document(normsys(), normsys("b", interpolation=0)), f"{MODIFIER[:-1]}1", "adds after"),
        (document(normsys(), normsys()), f"{SAMPLE}/modifiers", "two normsys"),
        (document(normsys(low=math.nan)), MODIFIER, "not a finite number"),
        (document(histosys(low=[1])), f"{MODIFIER}/data/lo/contents", "1 values for 2 bins"),
        (document(normsys(constraint="LogNormal")), SAMPLE, "LogNormal constraint"),
        (document(normsys(constraint_name="c")), SAMPLE, "no distribution"),
        (
            document(normsys(constraint_name="c"), terms=[gaussian("c", "mu", 1, 1)]),
            SAMPLE,
            "does not depend on",
        ),
        (
            document(terms=[{"name": "c", "type": "landau_dist"}], aux=["c"]),
            "/distributions/1",
            "'landau_dist'",
        ),
        (
            document(terms=[gaussian("c", "mu", 1, "w")], aux=["c"], values={"w": 1}),
            "/distributions/1",
            "'w' is neither constant",
        ),
        (
            document(normsys(), terms=[gaussian("c", "mu", "alpha_a", 1)], aux=["c"]),
            "/distributions/1",
            "ties",
        ),
        (document(shapesys([1, 1]), shapesys([1, 2])), SAMPLE, "different constraints"),
        (document(ranges={"mu": (2, 1)}), "/domains/0/axes/0", "empty range"),
        (document(channel={"axes": [AXES[0] | {"nbins": 10**15}]}), "/distributions/0", "bins"),
        (document(channel={"axes": [AXES[0] | {"max": 5}]}), "/data/0", "axes"),
        (document(likelihoods=[]), "/likelihoods", "no likelihood"),
        (custom(), SAMPLE, "'f' is no function"),
        (custom(formula("cc + 1")), "/functions/0", "Did you mean 'c'"),
        (custom(formula("f + 1")), "/functions/0", "depends on itself"),
        (custom(formula("__import__('os')")), "/functions/0", "the formula"),
        (custom(formula("c^(1/2)")), "/functions/0", "1/2 is 0 in ROOT"),
        (custom({"name": "f", "type": "spline"}), "/functions/0", "'spline'"),
        (custom(*doubling(30)), "/functions/17", "more than 20000 terms"),
    ],
)
def test_refusals_name_the_file_the_place_and_the_cause(save, source, pointer, words):
    path = save(source)
    problem = refusal(path).problems[0]
    assert (problem.file, problem.pointer) == (str(path), pointer)
    assert words in str(problem)


def places(value, path=()):
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from places(child, (*path, key))


@pytest.mark.filterwarnings("ignore::histforge.errors.HistforgeWarning")
def test_no_damage_gives_another_error_than_input_error():
    clean = document(
        normsys(constraint_name="c", interpolation=POLY6),
        histosys(),
        shapesys([0.1, 0.2], constraint="Poisson"),
        STATERROR,
        {"name": "f", "type": "custom"},
        terms=[gaussian("c", "alpha_a", "n", 1)],
        aux=["c"],
        functions=[formula("1 + mu * x")],
        constants={"n": 0},
        ranges={"mu": (0, 5), "g0": (0, 1.5)},
    )
    text, refused = json.dumps(clean), 0
    rng = np.random.default_rng(0)
    wrong = [None, [], {}, "", "mu", "f", -1, 0, 10**400, math.nan, 1e-320, True, ..., ...]
    for *path, key in places(clean):
        for choice in rng.choice(len(wrong), 4, replace=False):
            parent = damaged = json.loads(text)
            for step in path:
                parent = parent[step]
            if wrong[choice] is ...:
                del parent[key]
            else:
                parent[key] = wrong[choice]
            try:
                hf.load(damaged).validate()
            except hf.InputError:
                refused += 1
    assert refused > 300


def test_samples_need_no_name_and_empty_lists_may_be_null():
    file = document(functions=None)
    file["domains"][0]["axes"] = file["parameter_points"][0]["parameters"] = None
    signal, background = file["distributions"][0]["samples"]
    signal["name"], background["modifiers"] = "sample_1", None
    del background["name"]
    samples = hf.load(file).spec().channels[0].samples
    assert {each.name: each.nominal for each in samples} == {
        "sample_1": (3, 4),
        "sample_1_2": (20, 30),
    }


@pytest.mark.parametrize(
    ("declared", "value"), [({}, math.pi + math.e), ({"PI": 3, "e": 1}, 4)], ids=["built in", "own"]
)
def test_constants_in_formulas(declared, value):
    function = {"name": "f", "type": "generic_function", "expression": "PI + e"}
    file = document({"name": "f", "type": "custom"}, functions=[function], constants=declared)
    model = hf.load(file).compile()
    rates = model.expected_data(model.vector({"mu": 0})[None])[0, :2]
    assert rates.tolist() == pytest.approx([20 * value, 30 * value])
