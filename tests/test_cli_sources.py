"""What all commands share: their help, their kinds of input and their output."""

import json
import shutil
from pathlib import Path

import click
import pytest

import histforge as hf
from histforge.cli import main

EXAMPLES = Path(__file__).parents[1] / "examples"
BACKGROUND, PATCHSET = EXAMPLES / "background.json", EXAMPLES / "patchset.json"
CARD = """
bin {0}
observation {1}
bin {0} {0}
process signal top
process 0 1
rate 3 10
lumi lnN - 1.3
"""


def test_help_lists_every_command_once_with_its_whole_summary(command):
    text = command("--help").stdout
    context = click.Context(main)
    for name in main.list_commands(context):
        summary = main.get_command(context, name).help.splitlines()[0]
        assert text.count(f"\n  {name} ") == 1 and summary in " ".join(text.split())
    assert "Did you mean 'limit'?" in command("limits").stderr


@pytest.mark.parametrize("loose", [False, True])
def test_a_command_on_one_model_takes_a_point_of_an_archive(loose, command, tmp_path):
    folder = tmp_path / "search"
    folder.mkdir()
    shutil.copy(BACKGROUND, folder)
    if loose:
        operations = hf.load_patchset(PATCHSET)["m500_100"].operations
        (folder / "patch.m500_100.json").write_text(json.dumps(operations))
    else:
        shutil.copy(PATCHSET, folder)
    archive = shutil.make_archive(str(folder), "gztar", folder)
    apart = command("digest", BACKGROUND, "--patchset", PATCHSET, "--name", "m500_100")
    assert command("digest", archive, "--name", "m500_100").stdout == apart.stdout != ""
    assert command("digest", archive).stdout == command("digest", BACKGROUND).stdout
    assert "Did you mean 'm500_100'?" in command("cls", archive, "--name", "m500_1000").stderr
    assert "only an archive" in command("cls", BACKGROUND, "--region", "A").stderr


def test_scan_takes_an_interpolation(command):
    point = (BACKGROUND, "--patchset", PATCHSET, "--name", "m500_100")
    curves = ("--interpolation", "normsys=code1", "--interpolation", "histosys=code0")
    (default,), (row,) = (json.loads(command("scan", *point, *x).stdout) for x in ((), curves))
    alone = json.loads(command("cls", *point, *curves).stdout)
    assert row["CLs_obs"] == pytest.approx(alone["CLs_obs"], rel=1e-5)
    assert row["CLs_obs"] != pytest.approx(default["CLs_obs"], rel=1e-4)


@pytest.mark.filterwarnings("ignore::histforge.HistforgeWarning")
def test_scan_joins_datacards(command, save, tmp_path):
    for name, count in (("a", 12), ("b", 8)):
        (tmp_path / f"{name}.txt").write_text(CARD.format(name, count))
    cards = (f"a={tmp_path}/a.txt", "--with-card", f"b={tmp_path}/b.txt")
    signals = save({"same": {"a": [3], "b": [3]}})
    (row,) = json.loads(command("scan", *cards, signals).stdout)
    alone = json.loads(command("cls", *cards).stdout)
    assert row["CLs_obs"] == pytest.approx(alone["CLs_obs"], rel=1e-5)


def test_a_counting_experiment_pipes_into_a_test(command):
    made = command("counting", "-s", "12,11", "-b", "50,52", "-u", "3,7", "-n", "51,48")
    result = json.loads(command("cls", stdin=made.stdout).stdout)
    assert result["CLs_obs"] == pytest.approx(0.0525155, abs=1e-6)  # pyhf's first example
    assert "number of bins" in command("counting", "-s", "1,2", "-b", 5, "-n", 4).stderr


def test_a_table_is_printed_beside_the_file(command, tmp_path):
    output = tmp_path / "out.json"
    for name in ("scan", "cls"):
        point = ("--patchset", PATCHSET, "--name", "m500_100")
        assert "CLs" in command(name, BACKGROUND, *point, "-o", output, "--table").stdout
        assert "CLs_obs" in output.read_text()


@pytest.mark.parametrize("name", ["limit", "report", "make-patchset"])
def test_a_result_never_replaces_an_input(name, command, tmp_path):
    signal = shutil.copy(EXAMPLES / "signal.json", tmp_path)
    arguments = [signal] if name == "make-patchset" else ["-p", signal]
    assert "one of the inputs" in command(name, BACKGROUND, *arguments, "-o", signal).stderr
    assert Path(signal).read_bytes() == (EXAMPLES / "signal.json").read_bytes()
