"""Published searches with nearly empty bins."""

import pytest

import histforge as hf
from validation.few_events import WINDOW, published_ratios, toys_at_limit
from validation.reference import read


@pytest.mark.parametrize("name", ["signal_0", "signal_1", "signal_2"])
def test_toys_agree_with_the_limits_of_the_displaced_lepton_search(data, name):
    folder = data / "pyhf" / "displaced"
    model = hf.prepare(folder / "BkgOnly.json").compile(read(folder / "yields.json")[name])
    method, cls = toys_at_limit(model, 4000)
    assert method == "counting"
    assert WINDOW[0] < cls < WINDOW[1]


def test_the_limits_of_cms_sus_20_004_are_near_the_published_ones(data):
    folder = data / "few-events" / "cms-sus-20-004"
    scan = hf.scan(folder / "background.json", folder / "yields.json", limits=True, workers=1)
    observed, expected = published_ratios(scan, read(folder / "published.json"))
    assert 0.85 < observed < 1.3
    assert 0.7 < expected < 1.25
