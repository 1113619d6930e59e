"""The sums over counts beside the asymptotic formulae on the same inputs."""

import math

from numpy.testing import assert_allclose

import histforge as hf
from validation.benchmarks import Comparison, timed
from validation.few_events import counting_model
from validation.reference import DATA


def counting_experiment(uncertainty):
    def limits(calctype):
        return timed(
            lambda model: hf.upper_limit(model, calctype=calctype),
            lambda: counting_model(0.5, 0, uncertainty),
            10,
        )

    (seconds, limit), (formulae, _) = limits("auto"), limits("asymptotics")
    assert limit.calctype == "counting"
    assert_allclose(limit.observed, math.log(20), rtol=0.02)
    job = f"Six limits, no event on a background of 0.5 ± {0.5 * uncertainty:g}"
    return Comparison(job, seconds, "0.3 s or 10 × the formulae", max(0.3, 10 * formulae), 1)


def cms_scan(limits):
    folder = DATA / "few-events" / "cms-sus-20-004"
    files = folder / "background.json", folder / "yields.json"
    seconds, result = timed(lambda _: hf.scan(*files, limits=limits))
    formulae, _ = timed(lambda _: hf.scan(*files, limits=limits, calctype="asymptotics"))
    assert not result.failed
    job = f"CMS-SUS-20-004: {'CLs and limits' if limits else 'CLs'} of {len(result)} points"
    return Comparison(job, seconds, "30 × the formulae", 30 * formulae, 1)


def run():
    yield from map(counting_experiment, (0, 0.3))
    yield from map(cms_scan, (False, True))
