"""Toy CLs beside NextStat's. A toy here is one under each hypothesis."""

import json
import math

import nextstat

import histforge as hf
from tests.workspaces import two_bin
from validation.benchmarks import Comparison, timed
from validation.benchmarks._synthetic import fifty_channels
from validation.reference import DATA, read


def compare(name, document, toys, peer_toys, target):
    def ours(model):
        return hf.cls(model, toys=toys, seed=1, workers=1)

    def theirs(count):
        return timed(
            lambda model: nextstat.hypotest_toys(1.0, model, n_toys=count, return_meta=True),
            lambda: nextstat.from_pyhf(json.dumps(document)),
            repeats=1,
        )

    seconds, result = timed(ours, lambda: hf.load(document).compile(), repeats=2)
    # The peer runs fewer toys. Its fits to the observed data are counted once, not scaled.
    (setup, _), (whole, peer) = theirs(1), theirs(peer_toys)
    assert abs(result.q - peer["q_obs"]) < 1e-3, name
    # NextStat's toys keep the observed auxiliary data, so its formulae are the check on the tails.
    if result.q > 0:
        model = nextstat.from_pyhf(json.dumps(document))
        _, tails = nextstat.hypotest(1.0, model, return_tail_probs=True)
        for tail, formula in zip((result.clsb, result.clb), tails, strict=True):
            assert abs(tail - formula) < 4 * math.sqrt(tail * (1 - tail) / toys) + 0.02 * tail, name
    scaled = setup + (whole - setup) * (toys - 1) / (peer_toys - 1)
    return Comparison(f"CLs from {toys:,} toys, {name}", seconds, "NextStat", scaled, target)


def run(scale=1.0):
    nextstat.set_threads(1)
    jobs = [
        ("four-top", read(DATA / "pyhf/four-top/workspace.json"), 1000, 30, 30),
        ("50 channels of 4 bins", fifty_channels(), 5000, 1500, 5),
        ("two bins", two_bin(), 100_000, 100_000, 3),
    ]
    for name, document, toys, peer_toys, target in jobs:
        yield compare(name, document, int(toys * scale), max(2, int(peer_toys * scale)), target)
    model = hf.load(two_bin()).compile
    toys = int(2000 * scale)
    seconds, _ = timed(lambda fresh: hf.upper_limit(fresh, toys=toys, workers=1), model, repeats=1)
    yield Comparison("Six limits from toys to 5%, two bins", seconds)
