"""The main calls on a tiny and a mid-sized model, beside pyhf, cabinetry, Spey and NextStat.

The small ones show the cost of calling torch. The mid-sized one is the example of this repository.
"""

import json
import logging
from functools import partial
from pathlib import Path

import cabinetry
import nextstat
import numpy as np
import pyhf
import spey
from numpy.testing import assert_allclose

import histforge as hf
from tests.workspaces import counting, normsys, two_bin
from validation.benchmarks import Comparison, timed
from validation.reference import grid_points

EXAMPLES = Path(__file__).parents[2] / "examples"


def beside_pyhf(name, document, repeats, calls=None):
    def theirs():
        return cabinetry.model_utils.model_and_data(document)

    def post_fit_yields(model, data):
        return cabinetry.model_utils.prediction(model, fit_results=cabinetry.fit.fit(model, data))

    def limits(model, data):
        grid = np.linspace(0.05, 1, 10) * 1.3 * max(limit.observed, *limit.expected)
        return pyhf.infer.intervals.upper_limits.upper_limit(data, model, grid)

    poi = document["measurements"][0]["config"]["poi"]
    limit = hf.upper_limit(hf.load(document).compile())
    jobs = {
        "cls": ("pyhf", lambda m, d: pyhf.infer.hypotest(1.0, d, m, return_expected_set=True)),
        "discovery": ("pyhf", lambda m, d: pyhf.infer.hypotest(0.0, d, m, test_stat="q0")),
        "upper_limit": ("pyhf, on 10 points", limits),
        "fit": ("cabinetry", cabinetry.fit.fit),
        "interval": ("cabinetry", partial(cabinetry.fit.fit, minos=poi)),
        "goodness_of_fit": ("cabinetry", partial(cabinetry.fit.fit, goodness_of_fit=True)),
        "ranking": ("cabinetry", cabinetry.fit.ranking),
        "yields": ("cabinetry", post_fit_yields),
        "likelihood_scan": (
            "cabinetry",
            partial(cabinetry.fit.scan, par_name=poi, par_range=(0, limit.observed), n_steps=41),
        ),
    }
    for call in calls or jobs:
        peer, job = jobs[call]
        seconds, ours = timed(getattr(hf, call), hf.load(document).compile, 10)
        peer_seconds, answer = timed(lambda pair, job=job: job(*pair), theirs, repeats)
        if call == "cls":
            assert_allclose(ours.observed, answer[0], rtol=1e-2)
        yield Comparison(f"`{call}`, {name}", seconds, peer, peer_seconds, 1)


def beside_spey():
    counts = {"signal": [12.0, 11.0], "background": [50.0, 52.0], "observations": [51, 48]}

    def theirs():
        backend = spey.get_backend("default.uncorrelated_background")
        signal, background, observed = counts.values()
        return backend(signal, background, observed, absolute_uncertainties=[3.0, 7.0])

    def ours():
        kind = "uncorrelated_background"
        return hf.simplified(kind, **counts, uncertainties=[3.0, 7.0], convention="spey")

    for call, method in (("cls", "exclusion_confidence_level"), ("upper_limit", "poi_upper_limit")):
        seconds, result = timed(getattr(hf, call), ours, 10)
        peer, answer = timed(lambda model, method=method: getattr(model, method)(), theirs, 5)
        assert_allclose(result.observed, 1 - answer[0] if call == "cls" else answer, rtol=1e-2)
        yield Comparison(f"`{call}`, two simplified bins", seconds, "Spey", peer, 1)


def beside_nextstat(name, document, repeats):
    def theirs():
        return nextstat.from_pyhf(json.dumps(document))

    seconds, result = timed(hf.cls, hf.load(document).compile, max(repeats, 3))
    peer, answer = timed(partial(nextstat.hypotest, 1.0), theirs, repeats)
    assert_allclose(result.observed, answer, rtol=2e-2)
    return Comparison(f"`cls`, {name}", seconds, "NextStat", peer)


def run():
    logging.disable(logging.WARNING)
    one_bin = counting([6], [35], [41], normsys("xsec", 0.8, 1.25))
    yield from beside_pyhf("one bin", one_bin, 5)
    bare, calls = counting([4], [6], [7]), ("cls", "fit", "interval")
    yield from beside_pyhf("one bin and no nuisance", bare, 5, calls)
    example = hf.load(EXAMPLES / "background.json").patch(EXAMPLES / "signal.json")
    document = example.to_dict()
    settings = document["measurements"][0]["config"]["parameters"]
    settings.append({"name": "mu", "bounds": [[-1, 10]]})
    yield from beside_pyhf("the example", document, 1)
    yield from beside_spey()
    yield beside_nextstat("two bins", two_bin(), 30)
    yield beside_nextstat("44 channels", grid_points("compressed")["signal_1"].to_dict(), 1)
