"""The core commands."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.workspaces import counting, normsys, two_bin

EXAMPLES = Path(__file__).parents[1] / "examples"
POINT = (
    EXAMPLES / "background.json",
    "--patchset",
    EXAMPLES / "patchset.json",
    "--name",
    "m500_100",
)


def test_results_are_json_when_not_on_a_terminal(command, save):
    def output(*arguments):
        return json.loads(command(*arguments, stdin=json.dumps(two_bin())).stdout)

    assert output("cls")["CLs_obs"] == pytest.approx(0.0525155, abs=1e-7)
    assert output("cls", "--test-poi", 1.01157)["CLs_obs"] == pytest.approx(0.05, abs=1e-5)
    limit = output("limit", save(two_bin()), "--quantiles", "0.5")
    assert [limit["limit_obs"], *limit["limit_exp"]] == pytest.approx([1.01157, 1.06235], abs=1e-5)
    assert (output("p0")["p0"], output("p0")["Z"]) == (0.5, 0)
    fit = output("fit", "--fix", "stat", "--bound", "mu=-1:")
    assert fit["mle_parameters"]["stat"] == [1, 1] and fit["mle_parameters"]["mu"][0] < 0
    assert fit["uncertainties"].keys() == fit["mle_parameters"].keys()
    assert output("inspect")["channels"] == [["SR", 2]]


def test_a_patch_and_a_point_of_the_patchset_agree(command, tmp_path):
    by_patch = command("cls", POINT[0], "-p", EXAMPLES / "signal.json").stdout
    command("cls", *POINT, "--output-file", tmp_path / "out.json")
    assert json.loads(by_patch) == json.loads((tmp_path / "out.json").read_text())


def test_a_masked_channel_has_no_effect(command):
    assert "fake_transfer" not in command("fit", *POINT, "--mask", "SR").stdout


def test_names_stay_text_in_a_table(command, save):
    path = save(counting([5], [20], [20], normsys("[red]x\x1b[2J", 0.9, 1.1)))
    assert "[red]x\\x1b[2J" in command("fit", path, "--table").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("validate", "absent.json"), "absent.json: cannot be read"),
        (("cls", POINT[0]), "Apply a signal patch"),
        (("cls", *POINT[:3]), "go together"),
        (("cls", *POINT[:4], "m500_10"), "Did you mean"),
        (("cls", POINT[0], "-p", POINT[2]), "this is a patchset"),
        (("cls", *POINT, "--device", "cuda:7"), "is absent"),
        (("fit", *POINT, "--fix", "mu=one"), "NAME=1.5"),
        (("limit", *POINT, "--cl", "95"), "between 0 and 1"),
        (("cls", *POINT, "--output-file", "absent/out.json"), "does not exist"),
    ],
)
def test_bad_input_gets_a_message_and_a_status(command, arguments, cause):
    result = command(*arguments)
    assert result.exit_code != 0 and cause in result.stderr and not result.stdout


def test_commands_that_do_not_fit_load_no_heavy_library():
    script = """
import sys
from histforge.cli import main
for arguments in (["--help"], ["validate", *sys.argv[1:]], ["inspect", *sys.argv[1:]]):
    assert not main(arguments, standalone_mode=False)
assert not sys.modules.keys() & {"torch", "scipy", "matplotlib", "pandas"}
"""
    subprocess.run([sys.executable, "-c", script, *POINT], check=True, capture_output=True)
