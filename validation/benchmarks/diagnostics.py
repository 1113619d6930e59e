"""The ranking of four-top beside NextStat's, and the other diagnostics of the same model."""

import json

import nextstat

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.reference import DATA, read


def check(ours, theirs):
    """NextStat moves each parameter by its constraint's width, so compare shifts per width."""
    spans = {row["name"]: row["delta_mu_up"] - row["delta_mu_down"] for row in theirs}
    compared = [x for x in ours.impacts[:10] if x.name in spans and (x.fit.constraint or 0) > 0.9]
    assert compared
    for impact in compared:
        span = (impact.postfit[1] - impact.postfit[0]) / impact.fit.constraint
        assert abs(span / spans[impact.name] - 1) < 0.1, impact.name


def run(name="four-top"):
    document = read(DATA / "pyhf" / name / "workspace.json")
    workspace = hf.load(document)
    seconds, ours = timed(hf.ranking, workspace.compile)
    peer_seconds, theirs = timed(
        nextstat.ranking, lambda: nextstat.from_pyhf(json.dumps(document)), repeats=1
    )
    check(ours, theirs)
    yield Comparison(f"Ranking, {name}", seconds, "NextStat", peer_seconds, 5)
    jobs = {
        "Ranking from the covariance": lambda model: hf.ranking(model, method="covariance"),
        "Profile interval": hf.interval,
        "Likelihood scan of 41 points": hf.likelihood_scan,
        "Post-fit yields": hf.yields,
    }
    for job, call in jobs.items():
        yield Comparison(f"{job}, {name}", timed(call, workspace.compile)[0])
