"""The writers and the approximations: converted models against the originals and against pyhf."""

import json
from dataclasses import replace

import numpy as np
import pyhf
import pyhf.readxml
import pytest
from numpy.testing import assert_allclose

import histforge as hf
from histforge.formats.lowered import SpecReading
from histforge.spec import (
    CODE1,
    BinFactors,
    Channel,
    Gaussian,
    Parameter,
    Poisson,
    Sample,
    Scale,
    Spec,
)
from tests import workspaces as w

pytestmark = pytest.mark.filterwarnings("ignore:ROOT's ranges")
EVERY = ["mc-statistics", "interpolation", "constraints", "floors", "bounds"]


def band(workspace):
    result = hf.cls(workspace.compile())
    return [result.observed, *result.expected]


def pyhf_cls(document):
    workspace = pyhf.Workspace(document)
    model = workspace.model()
    return float(pyhf.infer.hypotest(1.0, workspace.data(model), model))


def from_parts(samples, parameters, constraints):
    signal = Sample(name="signal", nominal=(12.0, 11.0), factors=("mu",))
    spec = Spec(
        channels=(Channel(name="SR", samples=(signal, *samples), observed=(51.0, 48.0)),),
        parameters=(Parameter("mu", 1.0, 0.0, 10.0), *parameters),
        constraints=constraints,
        poi="mu",
    )
    return hf.Workspace(SpecReading("test", "", {"m": spec}))


def background(**modifiers):
    return Sample(name="background", nominal=(50.0, 52.0), **modifiers)


def with_gammas(terms, carriers=1, fixed=(False, False)):
    factors = (BinFactors("g", ("g0", "g1"), "shapesys"),)
    samples = [
        Sample(name=f"b{i}", nominal=(50 / carriers, 52 / carriers), bin_factors=factors)
        for i in range(carriers)
    ]
    gammas = [Parameter(f"g{i}", 1.0, 0.0, 10.0, fixed[i]) for i in range(2)]
    return from_parts(samples, gammas, {f"g{i}": t for i, t in enumerate(terms) if t})


@pytest.mark.parametrize("seed", range(6))
def test_the_pyhf_writer_gives_back_the_model(seed):
    original = hf.load(w.random_workspace(seed))
    again = hf.convert(original, "pyhf", measurement="main")
    assert [p[:3] for p in again.spec().parameters] == [p[:3] for p in original.spec().parameters]
    assert pyhf.Workspace(again.to_dict()).model().config.npars == len(original.spec().parameters)
    assert_allclose(band(again), band(original), rtol=1e-7)


@pytest.mark.parametrize("seed", range(6))
def test_round_trip_through_hs3(seed):
    original = hf.load(w.random_workspace(seed))
    back = hf.convert(hf.convert(original, "hs3"), "pyhf")
    assert_allclose(band(back), band(original), rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_xml_keeps_the_results_for_us_and_for_pyhf(seed, tmp_path):
    original = hf.load(w.random_workspace(seed))
    xml = hf.convert(original, "xml", approximate=EVERY, folder=tmp_path)
    assert_allclose(band(xml), band(original), rtol=2e-3)
    document = pyhf.readxml.parse(tmp_path / "FitConfig.xml", tmp_path)
    pyhf.readxml.clear_filecache()
    assert_allclose(band(hf.load(document)), band(original), rtol=2e-3)


@pytest.mark.parametrize("to", ["pyhf", "xml"])
@pytest.mark.parametrize(
    "workspace",
    [
        with_gammas([Gaussian(1, 0.1), Gaussian(1, 0.2)]),
        with_gammas([Gaussian(1, 0.1), Poisson(25, 25)]),
        with_gammas([Gaussian(1, 0.1), Gaussian(1, 0.2)], carriers=2, fixed=(True, False)),
        with_gammas([Poisson(25, 25), None], fixed=(False, True)),
    ],
    ids=["gaussian", "mixed", "one-fixed", "one-certain"],
)
def test_per_bin_factors_are_written_exactly(workspace, to, tmp_path):
    converted = hf.convert(workspace, to, folder=tmp_path if to == "xml" else None)
    assert_allclose(band(converted), band(workspace), rtol=1e-6)
    if to == "pyhf":
        assert_allclose(pyhf_cls(converted.to_dict()), band(workspace)[0], rtol=1e-3)


ALPHA = [Parameter("a", 0.0, -5.0, 5.0)]
SHIFTS = [Parameter(name, 0.0, -7.0, 7.0) for name in ("x0", "x1")]
TERM = Sample(
    name="term", nominal=(3.0, 4.0), bin_factors=(BinFactors("x", ("x0", "x1"), "staterror"),)
)
UNITS = dict.fromkeys(("x0", "x1"), Gaussian(0.0, 1.0))
FACTOR = [Parameter("k", 1.0, 0.0, 2.0)]
ERRORS = (Sample(name="errors", nominal=(3.0, 4.0)),)


def counting(*modifiers):
    return w.counting([12, 11], [50, 52], [51, 48], *modifiers)


# A model, the approximation that it needs, and what it then becomes.
INEXACT = {
    "curve": (
        from_parts(
            [background(scales=(Scale("a", 0.9, 1.1, CODE1),))], ALPHA, {"a": Gaussian(0, 1)}
        ),
        "interpolation",
        counting(w.normsys("a", 0.9, 1.1)),
    ),
    "two-piece": (
        with_gammas([Gaussian(1, 0.1, 0.2), Gaussian(1, 0.25)]),
        "constraints",
        counting(w.modifier("g", "staterror", [7.5, 13])),
    ),
    "sideband": (
        from_parts([background(factors=("k",))], FACTOR, {"k": Poisson(400, 400)}),
        "constraints",
        counting(w.normsys("k", 0.95, 1.05)),
    ),
    "floor": (from_parts([background(floor=51.0)], [], {}), "floors", counting()),
    "own-term": (
        from_parts([background(), TERM], SHIFTS, UNITS),
        "mc-statistics",
        counting(w.histosys("x0", [47, 52], [53, 52]), w.histosys("x1", [50, 48], [50, 56])),
    ),
    "shared-term": (
        from_parts(
            [background(), replace(TERM, nominal=(1.0, 1.0), quadrature=ERRORS)], SHIFTS, UNITS
        ),
        "mc-statistics",
        w.workspace(
            {
                "SR": (
                    [51, 48],
                    [
                        w.signal([12, 11], w.modifier("x", "staterror", [0, 0])),
                        w.sample("b", [50, 52], w.modifier("x", "staterror", [3, 4])),
                    ],
                )
            }
        ),
    ),
}


@pytest.mark.parametrize("to", ["pyhf", "xml"])
@pytest.mark.parametrize("case", INEXACT)
def test_an_approximation_must_be_asked_for(case, to, tmp_path):
    workspace, name, nearest = INEXACT[case]
    folder = tmp_path if to == "xml" else None
    with pytest.raises(hf.InputError, match=f"--approximate {name}"):
        hf.convert(workspace, to, folder=folder)
    assert not list(tmp_path.iterdir())
    converted = hf.convert(workspace, to, approximate=name, folder=folder)
    assert_allclose(band(converted), band(hf.load(nearest)), rtol=1e-6)


def test_pyhf_has_no_shared_poisson_factors_but_xml_has(tmp_path):
    workspace = with_gammas([Poisson(400, 400), Poisson(100, 100)], carriers=2)
    assert_allclose(band(hf.convert(workspace, "xml", folder=tmp_path)), band(workspace), rtol=1e-6)
    with pytest.raises(hf.InputError, match="Poisson constraint of 'g' on several samples"):
        hf.convert(workspace, "pyhf")
    terms = hf.convert(workspace, "pyhf", approximate=["constraints"]).spec().constraints
    assert_allclose([term.sigma for term in terms.values()], [0.05, 0.1])


@pytest.mark.parametrize(
    ("modifier", "settings", "name"),
    [
        (w.histosys("a", [20, 20], [80, 80]), [], "floors"),
        (w.normsys("a", 0.9, 1.1), [{"name": "a", "bounds": [[-1, 1]]}], "bounds"),
        (
            w.modifier("lumi", "lumi"),
            [{"name": "lumi", "auxdata": [1], "sigmas": [0.1]}],
            "constraints",
        ),
    ],
)
def test_where_root_would_read_another_model(modifier, settings, name, tmp_path):
    document = w.counting([12, 11], [50, 52], [51, 48], modifier, settings=settings)
    with pytest.raises(hf.InputError, match=f"--approximate {name}"):
        hf.convert(document, "xml", folder=tmp_path)
    assert hf.convert(document, "xml", approximate=[name], folder=tmp_path).format == "xml"


def test_the_unused_branch_of_a_formula_may_have_no_value(tmp_path):
    builder = hf.WorkspaceBuilder().parameter("k", init=-1, fixed=True)
    channel = builder.channel("SR", [51, 48])
    channel.sample("signal", [12, 11]).formula("mu * (k > 0 ? sqrt(k) : 2)")
    channel.sample("background", [50, 52])
    model = hf.convert(builder.parameter("mu").build(), "xml", folder=tmp_path).compile()
    assert_allclose(model.expected_data(model.vector({"mu": 1})[None])[0], [74, 74])


def test_several_pois_pass_through_xml(tmp_path):
    source = from_parts([background(factors=("k",))], [Parameter("k", 1.0, 0.0, 5.0)], {})
    spec = replace(source.spec(), poi=None, pois=("mu", "k"))
    xml = hf.convert(hf.Workspace(SpecReading("test", "", {"m": spec})), "xml", folder=tmp_path)
    assert xml.spec().pois == hf.convert(xml, "hs3").spec().pois == ("mu", "k")
    with pytest.raises(hf.InputError, match="several parameters of interest: mu, k"):
        hf.cls(xml.compile())


def test_formulas_go_to_xml_but_not_to_pyhf(tmp_path):
    builder = hf.WorkspaceBuilder().parameter("k", init=0.5, fixed=True)
    channel = builder.channel("SR", [51, 48])
    channel.sample("signal", [12, 11]).formula("where(k > 0, mu * (k + 1), 0) * exp(0.1 * a)")
    channel.sample("background", [50, 52]).normsys("a", 0.9, 1.1)
    workspace = builder.build()
    assert_allclose(band(hf.convert(workspace, "xml", folder=tmp_path)), band(workspace), rtol=1e-6)
    with pytest.raises(hf.InputError, match="cannot express the formula"):
        hf.convert(workspace, "pyhf", approximate=EVERY)


def test_names_stay_text_and_inside_the_folder(tmp_path):
    names = ['../a<b>&"', "..?A<B>&'"]
    document = w.workspace({name: ([5], [w.signal([1]), w.sample("b/;1", [4])]) for name in names})
    spec = hf.convert(document, "xml", folder=tmp_path / "out").spec()
    assert [channel.name for channel in spec.channels] == names
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_measurements_keep_their_own_settings(tmp_path):
    document = w.counting([12, 11], [50, 52], [51, 48], w.normsys("a", 0.9, 1.1))
    config = {"poi": "mu", "parameters": [{"name": "a", "inits": [1.0], "fixed": True}]}
    document["measurements"].append({"name": "shifted", "config": config})
    xml = hf.convert(document, "xml", folder=tmp_path)
    for workspace in (xml, hf.convert(xml, "pyhf")):
        assert workspace.spec("main").parameters[0] == Parameter("a", 0, -5, 5)
        assert workspace.spec("shifted").parameters[0] == Parameter("a", 1, -5, 5, True)


def test_histograms_of_other_files_are_not_overwritten(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "data.root").write_text("precious")
    with pytest.raises(hf.InputError, match="would be overwritten"):
        hf.convert(w.two_bin(), "xml", folder=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "json"}, "cannot convert to 'json'"),
        ({"to": "xml"}, "folder="),
        ({"to": "hs3", "approximate": ["floor"]}, "Did you mean 'floors'"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(hf.InputError, match=message):
        hf.convert(w.two_bin(), **options)


@pytest.mark.filterwarnings("always")
def test_the_commands_name_their_approximations(command, save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    document = w.counting([12, 11], [50, 52], [51, 48], w.histosys("a", [30, 30], [70, 70]))
    assert "floors" in command("convert", save(document), "--to", "xml", "--output-dir", "x").stderr
    assert (
        "approximation 'floors'" in command("json2xml", save(document), "--output-dir", "x").stderr
    )
    (tmp_path / "x").rename("moved")
    result = command("xml2json", "moved/FitConfig.xml", "-v", "moved:x", "--hide-progress")
    assert "approximation 'floors'" in result.stderr
    assert json.loads(result.stdout)["channels"] == document["channels"]
    assert np.isclose(pyhf_cls(json.loads(result.stdout)), pyhf_cls(document), rtol=1e-3)
