"""`python -m validation.benchmarks._every_job [INPUT...] [COMMAND...]` times jobs on four inputs.

A cell gives the Python call, the whole command, and in brackets the peer's time over the call's.
"""

import logging
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

from tests.workspaces import counting, normsys
from validation.benchmarks import timed
from validation.benchmarks.__main__ import duration
from validation.benchmarks._jobs import DOCUMENT_JOBS, MODEL_JOBS, Input
from validation.benchmarks._synthetic import large_workspace
from validation.reference import grid_points

# We are stopped after so many seconds, and a peer at this multiple of our time or a few seconds.
PATIENCE, LEAD = 60, 3
INPUTS = {
    "one bin": lambda: counting([9], [52], [66], normsys("xsec", 0.85, 1.2)),
    "44 channels": lambda: grid_points("compressed")["signal_2"].to_dict(),
    "5,000 bins": lambda: large_workspace(50),
    "110 MB": lambda: large_workspace(50, shapes=115),
}


def apart(call, seconds):
    """Return the time of a call in a process of its own, "refused", or None if it was stopped."""

    def child():
        try:
            first, _ = timed(lambda _: call(), repeats=1)
            sender.send(first)
            sender.send(
                timed(lambda _: call(), repeats=3 if first < 0.3 else 1)[0] if first < 3 else first
            )
        except Exception as error:
            print(repr(error)[:200], file=sys.stderr)
            sender.send("refused")

    receiver, sender = multiprocessing.Pipe(duplex=False)
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    answer = receiver.recv() if receiver.poll(seconds) else None
    if isinstance(answer, float) and receiver.poll(seconds):
        answer = receiver.recv()
    process.kill()
    process.join()
    return answer


def command_seconds(job, given):
    name, *options = job.command.format(channel=given.channel).split()
    program = [Path(sys.executable).with_name("histforge"), name, "ws.json", *options]
    start = time.perf_counter()
    subprocess.run(program, check=True, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    return time.perf_counter() - start


def cell(job, given):
    ours = apart(partial(job.call, given), PATIENCE)
    if not isinstance(ours, float):
        return ours or f"> {PATIENCE} s"
    text = f"{duration(ours)}, {duration(command_seconds(job, given))}"
    if not job.peer or (job.needs == "pyhf" and given.model.bins > 1000):
        return text
    getattr(given, job.needs)
    limit = max(LEAD * ours, 5)
    theirs = apart(partial(job.peer_call, given), limit)
    ratio = theirs if theirs == "refused" else f"{float(f'{(theirs or limit) / ours:.2g}'):g}"
    return f"{text} ({'' if theirs else '> '}{ratio})"


def main(*names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    inputs = [name for name in INPUTS if name in names] or INPUTS
    jobs = DOCUMENT_JOBS + MODEL_JOBS
    rows = {job: [] for job in [job for job in jobs if job.command.split()[0] in names] or jobs}
    for name in inputs:
        with tempfile.TemporaryDirectory() as folder:
            document = INPUTS[name]()
            os.chdir(folder)
            given = Input(document)
            for job, cells in rows.items():
                wanted = name != "110 MB" or job in DOCUMENT_JOBS
                cells.append(cell(job, given) if wanted else "")
                print(name, job.command, cells[-1], file=sys.stderr)
    print(f"| Job | Peer | {' | '.join(inputs)} |\n|---|---|{'---|' * len(inputs)}")
    for job, cells in rows.items():
        print(f"| `{job.command}` | {job.peer} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
