"""Harsh random workspaces against 50 random starts, and against their own symmetries.

Run `python -m validation.random_workspaces [COUNT]`; the tests run a slice.
"""

import copy
import math
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import histforge as hf
from tests.workspaces import random_workspace
from validation.random_starts import lowest_of_random_starts

STARTS = 50
FORMULAE = {"calctype": "asymptotics"}


def lower_minima(model, result, seed):
    """Return the fits of a CLs result in which random starts find a lower minimum."""
    theirs, _ = lowest_of_random_starts(model, 1.0, seed, STARTS, spread=(1.2, 1.2))
    ours = result.half_deviance
    return [fit for fit in ours if theirs[fit] < ours[fit] - 1e-4 - 1e-8 * abs(theirs[fit])]


def shuffled(document, seed):
    """Return the same model with other names, and with every list in another order."""
    document, rng = copy.deepcopy(document), np.random.default_rng(seed)
    names = {"mu": "mu", "lumi": "lumi"}

    def rename(entries):
        rng.shuffle(entries)
        for entry in entries:
            entry["name"] = names.setdefault(entry["name"], f"n{rng.integers(10**9)}")
        return entries

    rename(document["observations"])
    for channel in rename(document["channels"]):
        for sample in rename(channel["samples"]):
            rename(sample["modifiers"])
    return document


def with_signal_scaled(document, factor):
    document = copy.deepcopy(document)
    for sample in (s for c in document["channels"] for s in c["samples"] if s["name"] == "signal"):
        sample["data"] = [factor * value for value in sample["data"]]
        for modifier in sample["modifiers"]:
            if modifier["type"] == "histosys":
                modifier["data"] = {k: [factor * x for x in v] for k, v in modifier["data"].items()}
    return document


def numbers(result):
    return np.array([result.observed, *result.expected])


def crosses_at(model, limit):
    """Return whether CLs, computed afresh, passes 0.05 at the observed and the median limit."""
    for index in (0, 3):
        if math.isfinite(mu := numbers(limit)[index]):
            below, above = (
                numbers(hf.cls(model, mu * k, **FORMULAE))[index] for k in (0.999, 1.001)
            )
            if not below > 0.05 > above:
                return False
    return True


def check(seed):
    """Return what is wrong on one workspace. A refusal is noted; any other exception is a crash."""
    document = random_workspace(seed, harsh=True, signal_staterror=seed % 2 == 1)
    model, faults = hf.load(document).compile(), []
    try:
        result = hf.cls(model, **FORMULAE)
        if lower_minima(model, result, seed):
            faults.append("lower minimum")
        again = hf.cls(hf.load(shuffled(document, seed)).compile(), **FORMULAE)
        if not np.allclose(numbers(again), numbers(result), rtol=2e-4, atol=1e-6):
            faults.append("order matters")
        limit = hf.upper_limit(model, **FORMULAE)
        if np.isnan([*numbers(result), *numbers(limit), hf.discovery(model).z]).any():
            faults.append("NaN")
        if not crosses_at(model, limit):
            faults.append("limit is no crossing")
        if seed % 2 == 0:
            factor = 10.0 ** (seed % 13 - 6)
            scaled = hf.upper_limit(
                hf.load(with_signal_scaled(document, factor)).compile(), **FORMULAE
            )
            if not np.allclose(numbers(scaled) * factor, numbers(limit), rtol=1e-3):
                faults.append("scale matters")
    except hf.FitError as error:
        faults.append(f"refused: {str(error)[:40]}")
    return faults


def main(count=2000, first=0, workers=None):
    totals = Counter()
    with ProcessPoolExecutor(workers) as pool:
        for seed, faults in enumerate(
            pool.map(check, range(first, first + count), chunksize=5), first
        ):
            totals.update(fault.partition(":")[0] for fault in faults)
            if faults:
                print(seed, faults, flush=True)
    print(f"{count} workspaces: {dict(totals) or 'no faults'}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
