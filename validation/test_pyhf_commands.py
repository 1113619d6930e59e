"""pyhf's command and ours, given the same arguments."""

import json
import shutil
from pathlib import Path

import pyhf
import pyhf.cli
import pyhf.readxml
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

import histforge as hf
from tests import workspaces as w
from validation.reference import read

pytestmark = pytest.mark.filterwarnings("always::histforge.errors.HistforgeWarning")
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def both(command, save, tmp_path, monkeypatch):
    """Runs a line through both commands in a folder of small files, and returns their output."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(EXAMPLES, tmp_path, dirs_exist_ok=True)
    lumi = {"name": "lumi", "auxdata": [1], "sigmas": [0.02], "inits": [1], "bounds": [[0.9, 1.1]]}
    for name, channel in (("one", "SR"), ("two", "VR")):
        modifiers = [
            w.normsys("xs", 0.9, 1.1),
            w.histosys("xs", [47, 50], [53, 55]),
            w.modifier(f"staterror_{channel}", "staterror", [4, 5]),
            w.modifier("lumi", "lumi"),
        ]
        samples = [w.signal([12, 11], modifiers[-1]), w.sample("top", [50.0, 52.0], *modifiers)]
        control = [w.sample("z", [90], modifiers[-1], w.modifier("stat", "shapesys", [9]))]
        channels = {channel: ([51, 48], samples), "CR": ([100], control)}
        save(w.workspace(channels, [lumi]), f"{name}.json")
    save([{"op": "replace", "path": "/channels/0/samples/0/data", "value": [9, 4]}], "patch.json")
    negative = {"name": "mu", "bounds": [[-3, 10]]}
    save([{"op": "add", "path": "/parameters/-", "value": negative}], "negative.json")

    def run(line, written=None):
        arguments = [word.replace("+", " ") for word in line.split()]
        outputs = []
        for invoke in (command, lambda *words: CliRunner().invoke(pyhf.cli.cli, words)):
            result = invoke(*arguments)
            assert result.exit_code == 0, result.output
            outputs.append(Path(written).read_text() if written else result.stdout)
        return outputs

    yield run
    pyhf.set_backend("numpy", "scipy")
    pyhf.readxml.clear_filecache()


@pytest.mark.parametrize(
    "line",
    [
        "sort one.json",
        "digest one.json",
        "digest one.json -a md5 --algorithm sha512 --json",
        "digest one.json -a md5 -a sha1 -p",
        "prune one.json -c CR -m xs",
        "prune one.json --sample top --modifier-type shapesys",
        "rename one.json -c SR A -s top t -m mu r --measurement main m",
        "combine one.json two.json -j outer",
        "combine one.json two.json --join left+outer",
        "combine one.json two.json --join right+outer --merge-channels",
        "patchset inspect patchset.json",
        "patchset verify background.json patchset.json",
        "patchset extract patchset.json --name m400_100",
        "patchset extract patchset.json --name m400_100 --with-metadata",
        "patchset apply background.json patchset.json --name m400_100",
    ],
)
def test_the_text_is_the_same(both, line):
    ours, theirs = both(line)
    assert ours == theirs


@pytest.mark.parametrize("line", ["inspect one.json", "sort one.json"])
def test_the_file_is_the_same(both, line):
    ours, theirs = both(f"{line} --output-file out.json", "out.json")
    assert json.loads(ours) == json.loads(theirs)


@pytest.mark.parametrize("line", ["inspect", "sort", "prune -t normsys -t staterror"])
def test_on_a_published_workspace(both, data, line):
    shutil.copy(data / "pyhf" / "ttZ-3l" / "workspace.json", "published.json")
    ours, theirs = both(f"{line} published.json --output-file out.json", "out.json")
    assert json.loads(ours) == json.loads(theirs)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "-p patch.json --test-poi 1.5 --measurement main",
        "-p negative.json --test-stat q --calctype asymptotics",
        "--backend numpy --optimizer scipy --optconf maxiter=1000",
    ],
)
def test_cls(both, flags):
    ours, theirs = map(json.loads, both(f"cls one.json {flags}"))
    for key in theirs:
        assert_allclose(ours[key], theirs[key], rtol=1e-3)


def test_fit(both):
    ours, theirs = map(
        json.loads, both("fit one.json -p patch.json --value --optconf tolerance=1.0e-10")
    )
    assert_allclose(ours["twice_nll"], theirs["twice_nll"], rtol=1e-8)
    assert ours["mle_parameters"].keys() == theirs["mle_parameters"].keys()
    for name, values in theirs["mle_parameters"].items():
        assert_allclose(ours["mle_parameters"][name], values, atol=1e-3)


def modifiers_of(document):
    return {
        (channel["name"], sample["name"], modifier["name"], modifier["type"]): modifier["data"]
        for channel in document["channels"]
        for sample in channel["samples"]
        for modifier in [*sample["modifiers"], {"name": "", "type": "", "data": sample["data"]}]
    }


def test_json2xml_writes_the_same_files_and_each_reads_the_other(both, command):
    listings, flags = [], "--specroot spec --dataroot histograms --resultprefix Run -p patch.json"
    original = hf.load("one.json").patch("patch.json")
    for folder, invoke in (("a", command), ("b", lambda *x: CliRunner().invoke(pyhf.cli.cli, x))):
        Path(folder).mkdir()
        assert invoke("json2xml", "one.json", "--output-dir", folder, *flags.split()).exit_code == 0
        listings.append(
            {p.relative_to(folder) for p in Path(folder).rglob("*") if p.suffix != ".dtd"}
        )
        ours, theirs = map(
            json.loads, both(f"xml2json {folder}/Run.xml --basedir . --hide-progress")
        )
        expected = modifiers_of(original.to_dict())
        for document in (ours, theirs):
            assert modifiers_of(document).keys() >= {k for k in expected if k[3] != "staterror"}
        if folder == "a":  # pyhf leaves out the StatErrorConfig that ROOT's meaning needs.
            assert modifiers_of(ours) == modifiers_of(theirs) == expected
    assert listings[0] == listings[1]


@pytest.mark.parametrize("index", range(8))
def test_xml2json_on_files_of_root(both, data, index):
    entry = read(data / "xml" / "expected.json")[index]
    shutil.copytree(data / "xml" / entry["basedir"], entry["basedir"])
    line = f"xml2json {entry['file']} --basedir {entry['basedir']} --hide-progress"
    ours, theirs = map(json.loads, both(line))
    assert ours["observations"] == theirs["observations"]
    pois = [[(m["name"], m["config"]["poi"]) for m in d["measurements"]] for d in (ours, theirs)]
    assert pois[0] == pois[1]
    # Per-bin factors and the luminosity follow ROOT, where pyhf departs from it.
    shared = [
        {k: v for k, v in modifiers_of(d).items() if k[3] not in ("lumi", "staterror", "shapesys")}
        for d in (ours, theirs)
    ]
    assert shared[0] == shared[1]
    pyhf.Workspace(ours)
    best = hf.fit(hf.load(ours).compile(entry["measurement"])).to_dict()["mle_parameters"]
    assert abs(best[entry["poi"]][0] - entry["mu_hat"]) < 0.01 * entry["mu_err"]
