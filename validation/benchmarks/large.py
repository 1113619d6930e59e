"""Large inputs: 5,000 bins, a 100 MB file, and how cost grows with bins and with points."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.benchmarks._synthetic import large_workspace
from validation.benchmarks.scans import timed_yield_scan

# A peer that is still running at this multiple of our time is stopped.
PATIENCE = 20


def run():
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"{name}.json") for name in ("small", "large", "huge")]
        for file, channels, shapes in zip(files, (5, 50, 50), (20, 20, 115), strict=True):
            file.write_text(json.dumps(large_workspace(channels, shapes=shapes)))
        (few, few_memory), (many, memory), (most, most_memory) = (apart("cls", f) for f in files)
        assert memory < 2000
        job = "CLs, 5,000 bins × 10 samples, 500 systematics and staterror"
        peer = f"NextStat, stopped at {PATIENCE} times ours"
        yield Comparison(f"{job}, in {memory} MB", many, *nextstat(files[1], many, peer), 10)
        yield Comparison("The same", many, f"13 × 500 bins, in {few_memory} MB", 13 * few, 1)
        size = f"{files[2].stat().st_size / 1e6:.0f} MB"
        yield Comparison(f"The same from a file of {size}, in {most_memory} MB", most)
        yield Comparison(
            "Loading and checking that file", timed(lambda _: hf.load(files[2]), repeats=1)[0]
        )
        for call in ("fit", "upper_limit"):
            seconds, memory = apart(call, files[1])
            yield Comparison(f"`{call}`, 5,000 bins, in {memory} MB", seconds)
    few, many = timed_yield_scan(250), timed_yield_scan(2500)
    yield Comparison("1Lbb: 2,500 yield-only signals", many, "13 × 250 signals", 13 * few, 1)


def apart(call, file, timeout=None):
    """Return the seconds of a call and the peak MB of a process that does nothing else."""
    command = [sys.executable, "-m", "validation.benchmarks.large", call, str(file)]
    return json.loads(subprocess.check_output(command, timeout=timeout))


def nextstat(file, ours, stopped):
    try:
        return "NextStat", apart("nextstat", file, PATIENCE * ours + 10)[0]
    except subprocess.TimeoutExpired:
        return stopped, PATIENCE * ours


def main(call, file):
    if call == "nextstat":
        import nextstat

        model, job = nextstat.from_pyhf(Path(file).read_text()), lambda m: nextstat.hypotest(1.0, m)
    else:
        model, job = hf.load(file).compile(), getattr(hf, call)
    start = time.perf_counter()
    job(model)
    seconds = time.perf_counter() - start
    peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
    print(json.dumps([seconds, int(peak) // 1024]))


if __name__ == "__main__":
    main(*sys.argv[1:])
