"""A slice of `random_starts`."""

import pytest

from histforge.model.screen import _Screen
from validation.random_starts import shifts

pytestmark = pytest.mark.filterwarnings("default:.*is ignored:histforge.errors.HistforgeWarning")


@pytest.mark.parametrize("seed", range(10))
def test_a_model_with_interference(seed):
    assert next(shifts("formulas", [seed])) < 0.01


def test_a_slepton_signal_that_needs_a_small_pull_flipped(data, monkeypatch):
    assert next(shifts("sleptons", [7])) < 0.01
    monkeypatch.setattr(_Screen, "flips", lambda _: [])
    assert next(shifts("sleptons", [7])) > 0.01
