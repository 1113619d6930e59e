"""Four-top from HS3 beside its pyhf JSON: reading and compiling, and the fit."""

import math

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.reference import DATA, read

PEER = "histforge on pyhf JSON"


def run():
    paths = DATA / "hs3" / "atlas-4top.json", DATA / "pyhf" / "four-top" / "workspace.json"
    ours, theirs = (timed(lambda _, p=path: hf.load(p).compile(), repeats=7)[0] for path in paths)
    yield Comparison("read and compile four-top from ROOT's HS3", ours, PEER, theirs, 0.5)

    (ours, best), (theirs, _) = (timed(hf.fit, hf.load(path).compile, 7) for path in paths)
    entry = next(e for e in read(DATA / "hs3" / "expected.json") if e["file"] == paths[0].name)
    assert math.isclose(best.values[entry["poi"]], entry["mu_hat"], rel_tol=entry["tolerance"])
    yield Comparison("fit four-top from ROOT's HS3", ours, PEER, theirs, 0.9)
