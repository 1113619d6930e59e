"""Whole grids on one core, from the files to the table, beside NextStat."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from numpy.testing import assert_allclose

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.reference import DATA, assert_matches, expectations, grid_points

# The least ratio to NextStat, and of every how many points it is timed on one.
GRIDS = {"1Lbb": (40, 32), "sbottom-A": (10, 16), "staus": (3, 6)}


def grid_files(grid):
    folder = DATA / "pyhf" / grid
    return folder / "BkgOnly.json", next(folder.glob("patch[es]*"))


def run():
    for grid, (target, stride) in GRIDS.items():
        yield from published(grid, target, stride)
    yield from yield_only(10_000)


def published(grid, target, stride):
    files, expected = grid_files(grid), expectations(grid)
    seconds, result = timed(lambda _: hf.scan(*files), repeats=2)
    with_limits, limits = timed(lambda _: hf.scan(*files, limits=True), repeats=1)
    for row in result.to_list() + limits.to_list():
        assert_matches(row, expected[row["name"]])
    peer = "NextStat, scaled from a subset"
    job = f"{grid}: CLs of {len(result)} points"
    yield Comparison(job, seconds, peer, nextstat_seconds(grid, stride), target)
    yield Comparison(f"{grid}: limits too", with_limits, "6 × the CLs scan", 6 * seconds, 1)


def nextstat_seconds(grid, stride):
    """Return its time for the grid. It is given each patched workspace as text for free."""
    import nextstat

    points = list(grid_points(grid).values())
    texts = [json.dumps(point.to_dict()) for point in points[stride // 2 :: stride]]
    start = time.perf_counter()
    for text in texts:
        nextstat.hypotest(1.0, nextstat.from_pyhf(text))
    return (time.perf_counter() - start) * len(points) / len(texts)


def random_yields(count):
    """Return signals in the nine signal bins of 1Lbb, from far too weak to clearly excluded."""
    rng = np.random.default_rng(0)
    yields = rng.uniform(0, 1, (count, 9)) * 10 ** rng.uniform(-0.5, 1.3, (count, 1))
    return hf.load_signals(yields, channels=["SRHMEM_mct2", "SRMMEM_mct2", "SRLMEM_mct2"])


def timed_yield_scan(count, **options):
    """Return the time of a scan of yields on 1Lbb, of which some rows are checked."""
    file, signals = grid_files("1Lbb")[0], random_yields(count)
    scan = hf.scan  # Imports torch, which is not timed.
    seconds, result = timed(lambda _: scan(file, signals, **options), repeats=1)
    assert not result.failed
    background = hf.prepare(file)
    for point in list(signals.bind(background.bins))[:: count // 3]:
        alone = hf.cls(background.compile(point))
        assert_allclose(result[point.name].cls.observed, alone.observed, rtol=2e-4, atol=1e-6)
    return seconds


def yield_only(count):
    # In a process of its own, so that the peak of memory is the scan's.
    command = [sys.executable, "-m", "validation.benchmarks.scans", str(count)]
    seconds, megabytes = json.loads(subprocess.check_output(command))
    assert megabytes < 2000
    job = f"1Lbb: {count:,} yield-only signals, in {megabytes} MB"
    yield Comparison(job, seconds, "5 ms each", 5e-3 * count, 1)

    background = hf.prepare(grid_files("1Lbb")[0])
    points = iter(random_yields(12).bind(background.bins))
    seconds, _ = timed(background.cls, lambda: next(points), repeats=12)
    yield Comparison("1Lbb: CLs of one new signal on a prepared background", seconds)


if __name__ == "__main__":
    elapsed = timed_yield_scan(int(sys.argv[1]))
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([elapsed, int(peak) // 1024]))
