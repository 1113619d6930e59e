"""Toys beside pyhf's, and their memory."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import histforge as hf
from tests.workspaces import two_bin


def test_the_two_bin_example_agrees_with_pyhfs_toys(toys=150):
    pyhf = pytest.importorskip("pyhf")
    theirs = pyhf.Workspace(two_bin())
    model = theirs.model()
    np.random.seed(1)
    calculator = pyhf.infer.calculators.ToyCalculator(
        theirs.data(model), model, ntoys=toys, track_progress=False
    )
    tails = calculator.pvalues(calculator.teststatistic(0.6), *calculator.distributions(0.6))
    ours = hf.cls(hf.load(two_bin()).compile(), 0.6, toys=50_000)
    for tail, peer in zip((ours.clsb, ours.clb), tails, strict=False):
        assert abs(tail - peer) < 3.5 * math.sqrt(tail * (1 - tail) * (1 / toys + 1 / 50_000))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory that Linux reports")
def test_a_million_toys_stay_under_two_gigabytes():
    script = (
        "import histforge as hf; from tests.workspaces import counting;"
        "model = hf.load(counting([4, 3], [5, 2], [4, 2])).compile();"
        "assert hf.cls(model, toys=10**6, workers=1).counts.total == 2 * 10**6;"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    root = Path(__file__).parents[1]
    kilobytes = subprocess.check_output([sys.executable, "-c", script], cwd=root)
    assert int(kilobytes) < 2 * 2**20
