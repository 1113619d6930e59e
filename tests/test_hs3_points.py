"""HS3 files that were saved with their nuisance parameters held, and the choice of a point."""

import json
import pickle

import pytest
from pytest import approx

import histforge as hf
from tests.hs3_documents import document, normsys
from tests.workspaces import two_bin

FACTOR = {"name": "k", "type": "normfactor"}


def point(name, alpha, const, **constants):
    parameters = [{"name": "alpha_a", "value": alpha, "const": const}]
    parameters += [{"name": key, "value": each, "const": True} for key, each in constants.items()]
    return {"name": name, "parameters": parameters}


def saved(*points, modifiers=(), listed=False):
    points = [point("default_values", 0.6, True), *points]
    file = document(normsys(), *modifiers, parameter_points=points)
    if listed:
        axes = [{"name": "alpha_a", "min": -5, "max": 5}]
        file["domains"].append({"name": "main_nuisance_parameters", "axes": axes})
        file["analyses"][0]["domains"] = ["main_nuisance_parameters"]
    return file


def alpha(workspace):
    return next((p.init, p.fixed) for p in workspace.spec().parameters if p.name == "alpha_a")


@pytest.mark.parametrize("modifiers", [(), (FACTOR,)], ids=["all held", "a factor floats"])
def test_the_point_that_frees_the_nuisances_is_used(modifiers):
    file = saved(point("nominal", 0, False), point("fitted", 0.3, False), modifiers=modifiers)
    with pytest.warns(hf.HistforgeWarning, match="the point 'nominal' is used"):
        workspace = hf.load(file)
    plain = hf.fit(hf.load(document(normsys(), *modifiers)).compile())
    assert hf.fit(workspace.compile()).uncertainties == approx(plain.uncertainties)


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (
            saved(point("one", 0, False), point("two", 0, False, nom_alpha_a=0.4)),
            "the points that free them differ: 'one', 'two'",
        ),
        (saved(listed=True), "no other point frees them"),
    ],
)
def test_an_open_choice_is_refused(file, words):
    with pytest.raises(hf.InputError, match=words):
        hf.load(file).compile()
    assert alpha(hf.load(file, point="default_values")) == (0.6, True)


def test_constants_that_nothing_calls_nuisances_stay():
    assert alpha(hf.load(saved())) == (0.6, True)


def test_a_file_with_no_default_point_needs_a_choice():
    file = document(normsys(), parameter_points=[point("one", 1, False), point("two", 2, True)])
    with pytest.raises(hf.InputError, match="--point"):
        hf.load(file).spec()
    assert alpha(hf.load(file, point="two")) == (2, True)


def test_the_choice_outlasts_patches_copies_and_files():
    file = saved(point("one", 0.1, False), point("two", 0.2, False, nom_alpha_a=0.4))
    workspace = hf.load(file, point="two")
    workspace.verify({"sha256": hf.load(file).digest()})
    workspace.verify({"sha256": workspace.digest()})
    with pytest.raises(hf.DigestError):
        workspace.verify({"sha256": "0"})
    patched = workspace.patch([{"op": "replace", "path": "/data/0/contents/0", "value": 9}])
    for copy in (patched, pickle.loads(pickle.dumps(workspace)), hf.load(workspace.to_dict())):
        assert alpha(copy) == (0.2, False)


def test_the_command_line(command):
    text = json.dumps(saved(point("nominal", 0, False)))
    held = command("fit", "--point", "default_values", stdin=text)
    assert json.loads(held.stdout)["mle_parameters"]["alpha_a"] == [0.6]
    assert "Did you mean 'nominal'" in command("fit", "--point", "nominl", stdin=text).stderr
    assert "only HS3 has" in command("fit", "--point", "a", stdin=json.dumps(two_bin())).stderr
