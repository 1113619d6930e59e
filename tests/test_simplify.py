"""Workspaces turned into simplified likelihoods."""

import json
import pickle

import numpy as np
import pytest

import histforge as hf
from tests.workspaces import counting, histosys, modifier, sample, signal, workspace

NOMINAL, SHIFTS = np.array([100.0, 40.0]), np.array([[8.0, 2.0], [-3.0, 4.0]])
VARIATIONS = [histosys(f"s{i}", NOMINAL - shift, NOMINAL + shift) for i, shift in enumerate(SHIFTS)]
LINEAR = counting([10, 12], NOMINAL.tolist(), [104, 35], *VARIATIONS)
NORM = modifier("norm", "normfactor")
CONTROLLED = workspace(
    {
        "search": ([30], [signal([10]), sample("top", [20], NORM)]),
        "side": ([400], [sample("top", [320], NORM)]),
    }
)


def test_linear_variations_are_reproduced(device):
    result = pickle.loads(pickle.dumps(hf.simplify(LINEAR, device=device)))
    model = result.workspace.to_dict()
    assert model["background"] == pytest.approx(NOMINAL)
    assert model["covariance"] == pytest.approx(SHIFTS.T @ SHIFTS, abs=0.3)
    assert result.ratios == pytest.approx([1] * 6, abs=2e-3)
    assert (result.control_channels, result.notes) == ((), ())


def test_only_control_regions_determine_the_background():
    result = hf.simplify(CONTROLLED)
    model = result.workspace.to_dict()
    assert (result.control_channels, model["observations"]) == (("side",), [30])
    assert model["background"] == pytest.approx([25])
    assert model["covariance"][0] == pytest.approx([25**2 / 400], rel=5e-3)


@pytest.mark.parametrize("kind", ["third_moment_expansion", "effective_sigma", "normal"])
def test_other_kinds_come_close(kind):
    assert hf.simplify(LINEAR, kind).ratios[3] == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"control_channels": []}, r"control regions \(none\) do not determine norm"),
        ({"control_channels": ["sides"]}, "Did you mean 'side'"),
        ({"control_channels": ["side", "search"]}, "0 bins are left"),
        ({"kind": "gauss"}, "not a kind"),
        ({"draws": 10**9}, "draws"),
    ],
)
def test_impossible_requests_are_refused(options, message):
    with pytest.raises(hf.InputError, match=message):
        hf.simplify(CONTROLLED, **options)


def test_the_command_saves_a_model_that_others_take(command, save, tmp_path):
    report = command("simplify", save(CONTROLLED), "--save", tmp_path / "simple.json")
    limit = command("limit", tmp_path / "simple.json")
    assert json.loads(report.stdout)["simplified"] == json.loads(limit.stdout)
    assert "simplified" in command("simplify", save(CONTROLLED), "--table").stdout
