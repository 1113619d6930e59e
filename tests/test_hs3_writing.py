"""Writing HS3: what is read back is the same likelihood."""

import json
import re
from dataclasses import replace

import numpy as np
import pytest

import histforge as hf
from histforge.formats.hs3 import write_hs3
from histforge.formats.hs3.functions import joined
from histforge.formula import Call, Formula
from histforge.model import compile_specs
from histforge.spec import Curve, Gaussian, Sample, Scale
from tests.hs3_documents import clashing_workspace, unusual_spec
from tests.workspaces import histosys, modifier, normsys, random_workspace, two_bin


def written(**specs):
    return hf.load(json.loads(json.dumps(write_hs3(specs), allow_nan=False)))


def assert_same_likelihood(original, copy, device="cpu"):
    """Compare NLL differences, since the term of a fixed γ in an empty bin is not written."""
    assert sorted(copy.parameters) == sorted(original.parameters)
    assert copy.poi == original.poi
    names = [[(c.name, [s.name for s in c.samples]) for c in x.channels] for x in (copy, original)]
    assert names[0] == names[1]
    rng = np.random.default_rng(0)
    points = [
        {p.name: p.init + 0.2 * rng.uniform(-1, 1) for p in original.parameters if not p.fixed}
        for _ in range(4)
    ]
    models = [compile_specs([spec], device=device) for spec in (original, copy)]
    first, second = (np.diff([float(m.nll(m.vector(point))) for point in points]) for m in models)
    assert second == pytest.approx(first, rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("seed", range(12))
def test_random_workspaces(seed):
    original = hf.load(random_workspace(seed, harsh=seed % 2)).spec()
    copy = written(main=original).spec()
    assert_same_likelihood(original, copy)
    assert {sample.floor for sample in copy.samples()} == {None}


def test_unusual_model(device):
    original = unusual_spec()
    copy = written(main=original).spec()
    assert_same_likelihood(original, copy, device)
    assert [s.floor for s in copy.samples()] == [s.floor for s in original.samples()]
    assert copy.groups == original.groups


def test_every_name_is_one_that_root_accepts():
    text = json.dumps(write_hs3({"my fit": unusual_spec()}))
    assert all(re.fullmatch(r"[A-Za-z]\w*", name) for name in re.findall('"name": "(.*?)"', text))


def test_names_that_differ_only_in_punctuation_stay_apart():
    source = two_bin()
    factors = [modifier(name, "normfactor") for name in ("a b", "a_b", "a+b", "nom_a_b")]
    source["channels"][0]["samples"][1]["modifiers"] += factors
    original = hf.load(source).spec()
    assert_same_likelihood(original, written(main=original).spec())


def test_measurements_share_what_they_can():
    first = unusual_spec()
    held = tuple(
        p._replace(fixed=True, init=0.5) if p.name == "jes" else p for p in first.parameters
    )
    specs = {
        "all free": first,
        "held": replace(first, parameters=held, poi="k"),
        "moved": replace(first, constraints=first.constraints | {"jes": Gaussian(0.5, 1.0)}),
        "tight": replace(first, constraints=first.constraints | {"m0": Gaussian(1.0, 0.01)}),
        "other": replace(first, channels=(replace(first.channels[0], observed=(1, 2, 3)),)).without(
            []
        ),
    }
    workspace = written(**specs)
    assert workspace.measurements == tuple(specs)
    for name, spec in specs.items():
        assert_same_likelihood(spec, workspace.spec(name))
    kinds = [entry["type"] for entry in workspace.to_dict()["distributions"]]
    assert kinds.count("histfactory_dist") == 5


def test_background_only_model_takes_a_signal_patch():
    source = two_bin()
    expected = hf.cls(hf.load(source).compile()).observed
    del source["channels"][0]["samples"][0]
    signal = {"name": "signal", "data": {"contents": [12, 11]}}
    signal["modifiers"] = [{"name": "mu", "type": "normfactor"}]
    patch = [{"op": "add", "path": "/distributions/0/samples/-", "value": signal}]
    workspace = written(main=hf.load(source).spec()).patch(patch)
    assert hf.cls(workspace.compile()).observed == pytest.approx(expected, rel=1e-8)


def test_negative_templates_mean_the_same_to_a_reader_that_floors():
    source = two_bin()
    source["channels"][0]["samples"][1]["modifiers"] += [
        histosys("steep", [-10.5, 50], [90, 55]),
        normsys("rate", 0.9, 1.2),
    ]
    original = hf.load(source).spec()
    document = write_hs3({"main": original})
    assert_same_likelihood(original, hf.load(document).spec())
    with pytest.raises(hf.InputError, match="two parts of one"):
        hf.load(document).patch([{"op": "remove", "path": "/distributions/0/samples/1"}])
    del document["misc"]["histforge"]
    models = hf.load(source).compile(), hf.load(document).compile()
    rates = [m.rates(m.vector({"steep": -1.5, "rate": 0.7})).tolist() for m in models]
    assert rates[0][0] < 0
    assert rates[1] == pytest.approx(rates[0])


def with_sample(**changes):
    spec = unusual_spec()
    channel = spec.channels[0]
    samples = (*channel.samples[:2], replace(channel.samples[2], **changes))
    return replace(spec, channels=(replace(channel, samples=samples), spec.channels[1]))


def test_formula_longer_than_the_reader_takes_in_one_piece():
    terms = [Call("*", (index / 3e6, "k")) for index in range(1500)]
    original = with_sample(formulas=(Formula("long", joined("+", terms)),))
    assert_same_likelihood(original, written(main=original).spec())


@pytest.mark.parametrize(
    ("changes", "approximation"),
    [
        ({"renormalised": True}, "interpolation"),
        ({"scales": (Scale("jes", 0.9, 1.3, Curve("smooth", True, 0.5)),)}, "interpolation"),
        ({"quadrature": (Sample(name="error", nominal=(1, 1, 1)),)}, "mc-statistics"),
    ],
)
def test_refusal_names_the_approximation(changes, approximation):
    with pytest.raises(hf.InputError, match=f"'fakes'.*--approximate {approximation}"):
        write_hs3({"main": with_sample(**changes)})


def test_a_staterror_with_an_empty_bin_becomes_a_shapesys():
    original = hf.load(clashing_workspace()).spec()
    channels = write_hs3({"main": original})["distributions"][:2]
    modifiers = [each for c in channels for s in c["samples"] for each in s["modifiers"]]
    assert "staterror" not in {each["type"] for each in modifiers}
    widths = [each["data"]["vals"][0] for each in modifiers if each["name"] == "stat"]
    assert widths == pytest.approx([0.1, 0.1])
    assert_same_likelihood(original, written(main=original).spec())


def test_root_derives_no_name_twice():
    channels = write_hs3({"main": hf.load(clashing_workspace()).spec()})["distributions"][:2]
    samples = [(c["name"].removeprefix("model_"), s) for c in channels for s in c["samples"]]
    assert len({f"{channel}_{sample['name']}" for channel, sample in samples}) == len(samples)
    assert len({f"{sample['name']}_{channel}" for channel, sample in samples}) == len(samples)
    shapes = {
        f"{channel}_{each['name']}"
        for channel, sample in samples
        for each in sample["modifiers"]
        if each["type"] == "shapesys"
    }
    assert len(shapes) == 3
