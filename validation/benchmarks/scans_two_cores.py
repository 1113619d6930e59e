"""A scan on two cores beside one, and beside a busy process."""

import subprocess
import sys

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.benchmarks.scans import grid_files, timed_yield_scan

CORES = 2


def run(count=3000):
    def grid():
        return timed(lambda _: hf.scan(*grid_files("sbottom-A")), repeats=2)[0]

    job = f"1Lbb: {count:,} yield-only signals on two cores"
    quiet_grid, quiet = grid(), timed_yield_scan(count)
    yield Comparison(job, quiet, "one core", timed_yield_scan(count, workers=1), 1.6)
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            busy_grid, beside = grid(), timed_yield_scan(count)
        finally:
            busy.kill()
    peer = "2.5 × the time without it"
    yield Comparison(f"{job}, beside a busy process", beside, peer, 2.5 * quiet, 1)
    yield Comparison("sbottom-A beside a busy process", busy_grid, peer, 2.5 * quiet_grid, 1)
