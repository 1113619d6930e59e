"""Loading, checking and patching pyhf workspaces."""

import copy
import gzip
import io
import json
import math
import warnings

import jsonpatch
import numpy as np
import pyhf
import pytest

import histforge as hf
from histforge.formats import schema, text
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

ADD = [{"op": "add", "path": "/channels/0/samples/-", "value": sample("extra", [1, 2])}]


def problems(document):
    with pytest.raises(hf.InputError) as caught:
        hf.load(document).validate()
    return {problem.pointer: problem.cause for problem in caught.value.problems}


def patchset(background, **metadata):
    header = {"description": "", "labels": ["m", "kind"], "references": {"hepdata": "ins0000000"}}
    return {
        "metadata": header | {"digests": {"sha256": pyhf.utils.digest(background)}} | metadata,
        "patches": [{"metadata": {"name": "point", "values": [100, "a"]}, "patch": ADD}],
        "version": "1.0.0",
    }


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_files_as_people_save_them(encode, tmp_path):
    document = counting([12, 11], [50, 52], [51, 48], modifier("σ_stät", "shapesys", [3, 7]))
    path = tmp_path / "wörk space.json"
    path.write_bytes(encode(json.dumps(document, indent=1, ensure_ascii=False)))
    assert hf.load(path).to_dict() == hf.load(io.BytesIO(path.read_bytes())).to_dict() == document
    assert hf.load(path).digest() == pyhf.utils.digest(document)


def test_a_dict_may_hold_arrays_and_is_copied():
    document = two_bin()
    document["observations"][0]["data"] = np.array([51, 48])
    loaded = hf.load(document)
    document["channels"].clear()
    assert loaded.to_dict() == two_bin()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b'{"channels": [', "not valid JSON"),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"[" * 100_000, "nested deeper"),
        (b'{"channels": ' + b"[" * 300 + b"]" * 300 + b"}", "nested deeper"),
        (gzip.compress(b"{}" * 99)[:-9], "cannot be read"),
        (json.dumps(ADD).encode(), "a patch or a patchset"),
        (b'{"name": "x", "data": [1], "data": [2]}', "'data' appears twice"),
        (b"PK\x03\x04" + bytes(30), "an archive"),
        (b"3", "not of type object"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unreadable_files_are_explained(content, cause):
    with pytest.raises(hf.InputError, match=cause):
        hf.load(io.BytesIO(content))


def test_input_past_the_size_limit_is_refused(monkeypatch):
    monkeypatch.setattr(text, "MAX_BYTES", 2**20)
    with pytest.raises(hf.InputError, match="limit of 1 MiB"):
        hf.load(io.BytesIO(gzip.compress(b" " * 2**21)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", ["workspace", "patchset"])
def test_the_schemas_accept_what_pyhf_accepts(name):
    rng, verdicts = np.random.default_rng(0), set()
    for _ in range(120):
        document = random_workspace(1) if name == "workspace" else copy.deepcopy(patchset({}))
        parent = document
        while True:
            key = (
                rng.choice(list(parent)) if isinstance(parent, dict) else rng.integers(len(parent))
            )
            if not (isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.85):
                break
            parent = parent[key]
        action = rng.integers(9)
        if action == 7:
            del parent[key]
        elif action == 8 and isinstance(parent, dict):
            parent["more"] = 1
        else:
            parent[key] = [None, 1.5, "lumi", [], [2], {}, "add"][action % 7]
        try:
            accepted = pyhf.schema.validate(document, f"{name}.json") is None
        except pyhf.exceptions.InvalidSpecification:
            accepted = False
        assert schema.is_valid(document, name) == accepted, (key, parent)
        verdicts.add(accepted)
    assert verdicts == {True, False}


def test_a_schema_error_has_file_pointer_cause_and_remedy(save):
    path = save(counting([1], [2], [3], modifier("x", "normsy", {"lo": 1, "hi": 1})))
    with pytest.raises(hf.InputError) as caught:
        hf.load(path)
    assert str(caught.value) == (
        f"{path}: /channels/0/samples/1/modifiers/0/type: 'normsy' is not allowed here. "
        "Did you mean 'normsys'?"
    )


def test_all_problems_are_reported_at_once():
    faulty = [
        histosys("shape", [1], [1, math.inf]),
        normsys("norm", -0.1, 1.1),
        modifier("norm", "normfactor"),
        modifier("lumi", "lumi"),
    ]
    settings = [{"name": "mu", "inits": [1, 2], "bounds": [[3, 1]], "sigmas": [1]}]
    found = problems(counting([1, math.nan], [2, 3], [-1, 4], *faulty, settings=settings))
    settings, background = "/measurements/0/config/parameters", "/channels/0/samples/1"
    assert set(found) == {
        "/channels/0/samples/0/data/1",
        f"{background}/modifiers/0/data/lo_data",
        f"{background}/modifiers/0/data/hi_data/1",
        f"{background}/modifiers/1/data/lo",
        background,
        "/observations/0/data/0",
        settings,
        *(f"{settings}/0/{key}" for key in ("inits", "bounds", "sigmas")),
    }


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (counting([1], [2, 3], [1, 2]), "sample 'signal' has 1 bins"),
        (counting([0], [2], [1]), "changes no bin"),
        (counting([1, 0], [2, 0], [1, 1]), "bin 1 has a count of 1 where every sample is 0"),
        (counting([1, 1], [2, -0.4], [1, 1]), "bin 1 has the negative total"),
        (counting([1], [2], [1], settings=[{"name": "mu", "bounds": [[0, 10**400]]}]), "pairs"),
        (workspace({"SR": ([1], [signal([1])])}, poi="Mu"), "'Mu' is not a parameter"),
        (
            workspace({"SR": ([1], [signal([3]), signal([-3]) | {"name": "minus"}])}),
            "changes no bin",
        ),
        (counting([1], [10**400], [1]), "not a finite number"),
        (workspace({"SR": ([1], [signal([1]), signal([1])])}), "sample 'signal' appears twice"),
        (
            workspace({"SR": ([1], [signal([1], modifier("k", "normfactor"))])}, poi="mu k"),
            "several",
        ),
        (two_bin() | {"observations": [{"name": "sr", "data": [1, 2]}]}, "has no observation"),
        (
            workspace({c: ([1], [signal([1], modifier("u", "shapesys", [1]))]) for c in "AB"}),
            "more than one sample",
        ),
    ],
)
def test_checks_beyond_the_schema(document, cause):
    assert any(cause in text for text in problems(document).values())


def test_a_workspace_in_place_of_a_model_points_to_compile():
    with pytest.raises(hf.InputError, match=r"\.compile\(\)"):
        hf.cls(hf.load(two_bin()))


def test_an_unknown_poi_gets_the_near_match():
    with pytest.raises(hf.InputError, match="Did you mean 'mu'"):
        hf.load(two_bin()).compile(poi="Mu")


def test_an_unknown_setting_warns_once_and_an_absent_poi_never():
    background = workspace(
        {"SR": ([5, 5], [sample("b", [5, 5], normsys("xsec", 0.9, 1.1))])},
        [{"name": "mu", "bounds": [[0, 5]]}, {"name": "x_sec", "fixed": True}],
    )
    with warnings.catch_warnings(record=True, action="always") as caught:
        hf.load(background).patch(ADD).compile()
    assert ["Did you mean 'xsec'" in str(each.message) for each in caught] == [True]


def test_measurements_and_their_settings():
    document = two_bin()
    settings = [
        {"name": "stat", "fixed": True, "inits": [1.1, 0.9]},
        {"name": "mu", "bounds": [[2, 3]]},
    ]
    document["measurements"].append(
        {"name": "other", "config": {"poi": "mu", "parameters": settings}}
    )
    result = hf.fit(hf.load(document).compile("other"))
    assert result.values == {"mu": 2, "stat[0]": 1.1, "stat[1]": 0.9}
    with pytest.raises(hf.InputError, match="Did you mean 'other'"):
        hf.load(document).compile("others")


def test_all_six_operations_equal_jsonpatch_and_change_nothing_else():
    samples = "/channels/0/samples"
    operations = [
        *ADD,
        {"op": "test", "path": f"{samples}/2/name", "value": "extra"},
        {"op": "copy", "from": f"{samples}/2", "path": f"{samples}/0"},
        {"op": "replace", "path": f"{samples}/0/name", "value": "copy"},
        {"op": "replace", "path": f"{samples}/3/data/0", "value": 7},
        {"op": "move", "from": f"{samples}/1/modifiers/0", "path": f"{samples}/2/modifiers/-"},
        {"op": "move", "from": f"{samples}/0", "path": f"{samples}/2"},
        {"op": "remove", "path": f"{samples}/0"},
    ]
    original, patch = hf.load(two_bin()), hf.load_patch(operations)
    assert original.patch(patch).to_dict() == jsonpatch.apply_patch(two_bin(), operations)
    assert (original.to_dict(), patch.operations) == (two_bin(), operations)


@pytest.mark.parametrize(
    ("operation", "cause"),
    [
        ({"op": "remove", "path": "/channels/3"}, "list of 1 entries, with no position '3'"),
        ({"op": "add", "path": "/channel/0", "value": 1}, "no key 'channel'"),
        ({"op": "add", "path": "channels", "value": 1}, "must start with /"),
        ({"op": "add", "path": "/version/a/b", "value": 1}, "no key 'a'"),
        ({"op": "replace", "path": "/channels/-", "value": 1}, "no position '-'"),
        ({"op": "test", "path": "/version", "value": "2"}, "is not '2'"),
        ({"op": "move", "from": "/channels", "path": "/channels/0"}, "into itself"),
        ({"op": "copy", "from": "/nothing", "path": "/channels/0"}, "no key 'nothing'"),
        ({"op": "add", "path": "/channels/0/samples/0"}, "missing key 'value'"),
        ({"op": "add", "path": "/channels/0/samples/0", "value": sample("x", [1])}, "has 1 bins"),
        ({"op": "replace", "path": "/channels/0/samples/0/data/0", "value": "1"}, "type number"),
    ],
)
def test_a_bad_patch_is_explained(operation, cause):
    with pytest.raises(hf.InputError, match=cause):
        hf.load(two_bin()).patch([operation])


def test_a_patch_that_doubles_and_doubles_is_stopped():
    with pytest.raises(hf.InputError, match="copies more than"):
        hf.load(two_bin()).patch([{"op": "copy", "from": "/channels", "path": "/channels/-"}] * 60)


def test_a_patch_for_the_command_line_of_pyhf_reaches_the_settings():
    fix = [{"op": "add", "path": "/parameters/0", "value": {"name": "stat", "fixed": True}}]
    assert hf.fit(hf.load(two_bin()).patch(fix).compile()).fixed == ("stat[0]", "stat[1]")


def test_patchsets_look_up_by_name_or_values_and_check_the_digest():
    points = hf.load_patchset(patchset(two_bin()))
    assert points["point"] is points[100.0, "a"] is points[[100, "a"]]
    assert len(hf.load(two_bin()).patch(points["point"]).spec().channels[0].samples) == 3
    with pytest.raises(hf.InputError, match="Did you mean 'point'"):
        points["pont"]
    other = hf.load(counting([1, 1], [5, 5], [5, 5]))
    extracted = {"metadata": {"digests": points.digests}, "patch": ADD}
    for route in (points["point"], extracted):
        with pytest.raises(hf.DigestError, match=other.digest()):
            other.patch(route)
        assert other.patch(route, verify=False).to_dict() != other.to_dict()


def test_a_patchset_with_repeats_is_refused():
    document = patchset(two_bin(), labels=["m"])
    document["patches"] *= 2
    with pytest.raises(hf.InputError, match=r"(?s)2 values for 1 labels.*appears twice"):
        hf.load_patchset(document)
