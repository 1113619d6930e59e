"""Workspace operations, against pyhf's."""

import gzip
import json
import math

import pyhf
import pytest

import histforge as hf
from histforge.workspace.operations import JOINS
from tests import workspaces as w


def example(first="SR", second="CR", measurement="main", count=50, bound=2):
    shared = [
        w.normsys("xs", 0.9, 1.1),
        w.histosys("xs", [45], [55]),
        w.modifier("k", "normfactor"),
    ]
    document = w.workspace(
        {
            first: ([count], [w.signal([5]), w.sample(f"top{count}", [50], *shared)]),
            second: ([20], [w.sample("z", [10], w.normsys("jes", 0.8, 1.2)), w.sample("w", [9])]),
        },
        [{"name": "xs", "inits": [0.5]}, {"name": "k", "bounds": [[0, bound]]}],
    )
    document["measurements"][0]["name"] = measurement
    document["measurements"].append(
        {"name": f"{measurement}2", "config": {"poi": "k", "parameters": []}}
    )
    return document


@pytest.mark.parametrize(
    ("operation", "names"),
    [
        ("prune", {"channels": ["CR"], "measurements": ["main2"]}),
        ("prune", {"samples": ["z"], "modifiers": ["xs"]}),
        ("prune", {"modifier_types": ["normfactor"]}),
        ("rename", {"channels": {"SR": "CR", "CR": "SR"}, "samples": {"z": "dy"}}),
        ("rename", {"modifiers": {"k": "norm", "jes": "xs"}, "measurements": {"main": "m"}}),
    ],
)
def test_prune_and_rename(operation, names):
    workspace = hf.load(example())
    theirs = getattr(pyhf.Workspace(example()), operation)(**names)
    assert getattr(hf, operation)(workspace, **names).to_dict() == dict(theirs)
    assert workspace.to_dict() == example()


def test_sort_takes_a_pyhf_workspace():
    theirs = pyhf.Workspace(example())
    assert hf.sort(theirs).digest() == pyhf.utils.digest(pyhf.Workspace.sorted(theirs))


@pytest.mark.filterwarnings("ignore:.*were kept")
@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    "right",
    [
        example(),
        example("A", "B", "other"),
        example("A", "CR"),
        example("A", "B", bound=3),
        example(count=60),
        hf.rename(example(), samples={"w": "diboson"}).to_dict(),
        hf.rename(example("A", "B"), modifiers={"xs": "other"}).to_dict(),
        hf.rename(example("A", "B"), modifiers={"mu": "r"}).to_dict(),
    ],
)
def test_combine(right, join, merge):
    try:
        theirs = pyhf.Workspace.combine(*map(pyhf.Workspace, (example(), right)), join, merge)
    except (ValueError, pyhf.exceptions.InvalidWorkspaceOperation):
        with pytest.raises(hf.InputError):
            hf.combine(example(), right, join, merge_channels=merge)
    else:
        ours = hf.combine(example(), right, join, merge_channels=merge).to_dict()
        # Unlike pyhf, a one-sided join keeps the settings of modifiers that only the other has.
        for own, other in zip(ours["measurements"], theirs["measurements"], strict=True):
            if join in ("left outer", "right outer"):
                del own["config"]["parameters"][len(other["config"]["parameters"]) :]
        assert ours == dict(theirs)


def run(name, *settings, background=("k",)):
    factors = [w.modifier(each, "normfactor") for each in background]
    channels = {name: ([18], [w.signal([6]), w.sample("b", [20], *factors)])}
    document = w.workspace(channels, list(settings))
    document["measurements"][0]["name"] = name
    return document


def parameters_of(workspace, measurement=None):
    return {each.name: each[1:] for each in workspace.spec(measurement).parameters}


HELD = {"name": "k", "fixed": True, "inits": [0.9]}


@pytest.mark.parametrize("join", JOINS)
@pytest.mark.parametrize(
    "left",
    [run("A", background=()), run("A"), run("A", {"name": "k", "inits": [2]})],
    ids=["absent", "shared", "with a start"],
)
def test_every_measurement_has_the_settings_of_both(left, join):
    both = hf.combine(left, run("B", HELD), join)
    for measurement in both.measurements:
        assert parameters_of(both, measurement)["k"] == (0.9, 0, math.inf, True)


def test_a_one_sided_join_keeps_the_settings_of_a_measurement_that_it_drops():
    right = hf.rename(run("B", HELD), measurements={"B": "A"})
    with pytest.warns(hf.HistforgeWarning, match="the measurement 'A'"):
        both = hf.combine(run("A", background=()), right, "left outer")
    assert parameters_of(both)["k"] == (0.9, 0, math.inf, True)


@pytest.mark.parametrize("setting", [HELD | {"inits": [1.1]}, {"name": "k", "fixed": False}])
def test_settings_that_contradict_each_other(setting):
    with pytest.raises(hf.InputError, match="differ in the setting for 'k'"):
        hf.combine(run("A", HELD), run("B", setting))
    with pytest.warns(hf.HistforgeWarning, match="the setting for 'k'"):
        both = hf.combine(run("A", HELD), run("B", setting), "left outer")
    assert parameters_of(both)["k"] == (0.9, 0, math.inf, True)


def test_each_measurement_keeps_the_range_of_its_poi():
    ranges = [{"name": "mu", "bounds": [[0, end]]} for end in (5, 50)]
    both = hf.combine(run("A", ranges[0]), run("B", ranges[1]))
    assert [parameters_of(both, name)["mu"][2] for name in "AB"] == [5, 50]


def test_a_one_sided_join_says_what_it_dropped():
    with pytest.warns(hf.HistforgeWarning, match="channel 'SR', the observation 'SR'.* right one"):
        hf.combine(example(), example(count=60), "right outer")


def test_faults_are_refused_with_their_cause():
    with pytest.raises(hf.InputError, match=r"no sample 'Z'. Did you mean 'z'"):
        hf.prune(example(), samples="Z")
    with pytest.raises(hf.InputError, match="channel 'CR' has no sample"):
        hf.prune(example(), samples=["z", "w"])
    with pytest.raises(hf.InputError, match="channel 'CR' appears twice"):
        hf.rename(example(), channels={"SR": "CR"})


def test_another_format_is_converted_first():
    pruned = hf.prune(hf.convert(example(), "hs3"), channels=["CR"])
    assert hf.inspect(pruned).channels == {"SR": 1}


def test_saving(tmp_path):
    workspace = hf.load(example())
    workspace.save(tmp_path / "a.json.gz")
    assert json.loads(gzip.decompress((tmp_path / "a.json.gz").read_bytes())) == example()
    with pytest.raises(hf.InputError, match="cannot be written"):
        workspace.save(tmp_path / "absent" / "a.json")
    assert [path.name for path in tmp_path.iterdir()] == ["a.json.gz"]


def test_commands_take_patches_beside_the_flags_of_pyhf(command, save):
    patch = save([{"op": "remove", "path": "/measurements/1"}], "patch.json")
    patched = hf.load(example()).patch(patch)
    assert command("digest", save(example()), "--patch", patch, "-p").stdout == (
        f"sha256:{patched.digest()}\n"
    )
    result = command(
        "rename", "-p", patch, "--measurement", "main", "m", stdin=json.dumps(example())
    )
    assert hf.load(json.loads(result.stdout)).measurements == ("m",)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions(command, shell):
    assert f"_HISTFORGE_COMPLETE={shell}_complete" in command("completions", shell).stdout


def test_a_measurement_that_lacks_the_other_sides_settings_does_not_stop_the_others():
    lumi = {"name": "lumi", "auxdata": [1.0], "sigmas": [0.05], "bounds": [[0, 2]], "inits": [1]}
    left = w.counting([9], [50], [52], w.modifier("lumi", "lumi"), settings=[lumi])
    right = hf.rename(w.counting([3], [9], [8]), channels={"SR": "B"}, measurements={"main": "b"})
    theirs = pyhf.Workspace.combine(pyhf.Workspace(left), pyhf.Workspace(right.to_dict()))
    model = theirs.model(measurement_name="main")
    wanted = pyhf.infer.hypotest(1.0, theirs.data(model), model)
    for both in (hf.combine(left, right), hf.load(theirs).patch([])):
        assert hf.cls(both.compile()).observed == pytest.approx(wanted, rel=1e-3)
    assert hf.cls(hf.combine(left, right).compile("b")).observed == pytest.approx(wanted, rel=1e-3)
    for use in (both.validate, lambda: both.compile("b")):
        with pytest.raises(hf.InputError, match=r"(?s)/measurements/1/.*lumi modifier has no"):
            use()
    with pytest.raises(hf.InputError, match="lumi modifier has no"):
        hf.prune(theirs, measurements="main")


def test_saved_text_is_what_the_standard_library_writes(tmp_path, command):
    document = example(first='é "\x7f\ud800 😀', bound=float("inf"))
    hf.load(document).save(tmp_path / "saved.json")
    assert (tmp_path / "saved.json").read_text() == json.dumps(
        document, indent=4, sort_keys=True
    ) + "\n"
    printed = command("sort", tmp_path / "saved.json").stdout
    assert json.loads(printed) == hf.sort(document).to_dict()
