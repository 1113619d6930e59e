"""The small models on which peers are silently wrong, crash, or accept bad input."""

import pytest
from numpy.testing import assert_allclose

import histforge as hf
from validation import random_workspaces
from validation.reference import DATA, read

CASES = read(DATA / "hard" / "expected.json") if DATA.is_dir() else [{"file": "absent"}]


def compute(folder, case):
    call, workspace = case["call"], hf.load(folder / case["file"])
    if "patch" in call:
        workspace = workspace.patch(folder / call["patch"])
    if "patchset" in call:
        workspace = workspace.patch(hf.load_patchset(folder / call["patchset"])[call["patch_name"]])
    match call:
        case {"op": "cls", "calculator": "toys"}:
            return hf.cls(workspace.compile(), call["mu"], toys=40_000, seed=1, workers=1)
        case {"op": "cls"}:
            return hf.cls(workspace.compile(), call["mu"], calctype="asymptotics")
        case {"op": "limit"}:
            return hf.upper_limit(workspace.compile(), call["cl"])
        case {"op": "p0"}:
            return hf.discovery(workspace.compile())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["file"])
def test_a_hard_case(data, case):
    right = case["right"]
    if "must_name" in right:
        refusal = "refuse" in right
        with (
            pytest.raises(hf.HistforgeError)
            if refusal
            else pytest.warns(hf.HistforgeWarning) as caught
        ):
            compute(data / "hard", case)
        message = str(caught.value if refusal else caught[0].message).replace(case["file"], "")
        assert all(name in message for name in right["must_name"])
        return
    result = {key.lower(): value for key, value in compute(data / "hard", case).to_dict().items()}
    # Three standard errors of the toys; otherwise every digit that the reference gives.
    tolerance = 0.05 if "calculator" in case["call"] else 2e-6
    for key, value in right.items():
        assert_allclose(result[key], value, rtol=tolerance)


@pytest.mark.parametrize("seed", range(24))
def test_a_harsh_random_workspace(seed):
    assert random_workspaces.check(seed) == []
