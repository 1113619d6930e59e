"""A CUDA GPU beside one CPU core of its machine, with equal answers. Without one, nothing runs."""

from functools import partial

import torch
from numpy.testing import assert_allclose

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.benchmarks._synthetic import fifty_channels, large_workspace
from validation.benchmarks.scans import grid_files, random_yields
from validation.reference import DATA

ONE_CORE = "one core"


def numbers(result):
    return [result.observed, *result.expected]


def scans(job, background, signals, stride=1, target=None):
    """One core scans every `stride`-th point."""
    names = signals.names[::stride]
    ours, result = timed(lambda _: hf.scan(background, signals, device="cuda"), repeats=2)
    core, wanted = timed(lambda _: hf.scan(background, signals, names=names), repeats=1)
    for row in wanted:
        assert_allclose(numbers(result[row.name].cls), numbers(row.cls), rtol=2e-4, atol=1e-6)
    return Comparison(job, ours, ONE_CORE + ", scaled" * (stride > 1), core * stride, target)


def toys(name, workspace, count, fewer):
    def job(count, device):
        call = partial(hf.cls, toys=count, workers=1)
        return timed(call, partial(workspace.compile, device=device), repeats=1)

    (core, wanted), (_, found) = job(fewer, "cpu"), job(fewer, "cuda")
    # The same toys are drawn, and at most a tie or two may fall the other way.
    assert_allclose([found.clsb, found.clb], [wanted.clsb, wanted.clb], atol=2.5 / fewer)
    seconds, title = job(count, "cuda")[0], f"CLs from {count:,} toys, {name}"
    return Comparison(title, seconds, f"{ONE_CORE}, scaled", core * count / fewer, 30)


def single(name, workspace):
    (ours, found), (core, wanted) = (
        timed(hf.cls, partial(workspace.compile, device=device), repeats=2)
        for device in ("cuda", "cpu")
    )
    assert_allclose(numbers(found), numbers(wanted), rtol=2e-4, atol=1e-6)
    return Comparison(f"One CLs, {name}", ours, ONE_CORE, core)


def run():
    if not torch.cuda.is_available():
        return
    background, patchset = grid_files("1Lbb")
    four_top = hf.load(DATA / "pyhf/four-top/workspace.json")
    yield single("four-top", four_top)
    yield scans("1Lbb: 10,000 yield-only signals", background, random_yields(10_000), 5, 30)
    yield scans("1Lbb: its 125 patches", background, hf.load_signals(patchset))
    yield toys("four-top", four_top, 50_000, 400)
    yield toys("50 channels of 4 bins", hf.load(fifty_channels()), 100_000, 5000)
    yield single("5,000 bins", hf.load(large_workspace(50)))
