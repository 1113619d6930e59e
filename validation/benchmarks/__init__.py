"""Timings beside the peers. Each module here has a function `run()` that yields `Comparison`s."""

import time
from typing import NamedTuple


class Comparison(NamedTuple):
    """One job, timed in histforge and in a peer. `target` is the least ratio that we aim for."""

    job: str
    seconds: float
    peer: str = ""
    peer_seconds: float | None = None
    target: float | None = None


def timed(job, prepare=lambda: None, repeats=3):
    """Return the shortest time of `job(prepare())`, not counting `prepare`, and its last answer."""
    times = []
    for _ in range(repeats):
        fresh = prepare()
        start = time.perf_counter()
        answer = job(fresh)
        times.append(time.perf_counter() - start)
    return min(times), answer
