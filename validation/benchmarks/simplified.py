"""Simplified likelihoods beside Spey, and the Spey plug-in beside spey-pyhf."""

import math
from unittest import mock

import numpy as np
import spey

import histforge as hf
from histforge.simplified_spec import inputs_for
from validation.benchmarks import Comparison, timed
from validation.reference import DATA, read

POINT = "C1N2_Wh_hbb_350_25"


def six_limits():
    inputs = inputs_for("correlated_background", read(DATA / "simplified" / "sl-paper-90bin.json"))

    def theirs(_):
        model = spey.get_backend("default.correlated_background")(
            signal_yields=inputs["signal"],
            background_yields=inputs["background"],
            data=inputs["observations"],
            covariance_matrix=np.array(inputs["covariance"]),
        )
        # From its default start Spey does not converge, so it gets a good one.
        start = {"optimiser_arguments": {"init_pars": [0.1] + [0.0] * len(inputs["signal"])}}
        band = model.poi_upper_limit("aposteriori", expected_pvalue="2sigma", **start)
        return [model.poi_upper_limit(**start), *sorted(band)]

    seconds, ours = timed(lambda _: hf.upper_limit(hf.simplified(**inputs, convention="spey")))
    peer_seconds, limits = timed(theirs, repeats=1)
    np.testing.assert_allclose([ours.observed, *ours.expected], limits, rtol=1e-2)
    return Comparison("Six limits, 90 correlated bins", seconds, "Spey", peer_seconds, 30)


def plug_in():
    folder = DATA / "pyhf" / "1Lbb"
    patch = hf.load_patchset(folder / "patchset.json")[POINT].operations

    def build(backend="histforge"):
        document = read(folder / "BkgOnly.json")
        return spey.get_backend(backend)(signal_patch=patch, background_only_model=document)

    seconds, limit = timed(lambda model: model.poi_upper_limit(), build)
    counted = build()
    fit = counted.backend.negative_loglikelihood
    with mock.patch.object(counted.backend, "negative_loglikelihood", wraps=fit) as conditional:
        counted.poi_upper_limit()

    # The peer's whole search is slow, so it makes one test, at our limit. That takes five fits:
    # three that the search also makes once, and two conditional ones.
    peer_seconds, (level,) = timed(
        lambda model: model.exclusion_confidence_level(limit), lambda: build("pyhf"), repeats=1
    )
    assert math.isclose(1 - level, 0.05, rel_tol=5e-3), level
    peer_seconds *= (3 + conditional.call_count) / 5
    return Comparison("A 1Lbb limit through Spey", seconds, "spey-pyhf, scaled", peer_seconds, 50)


def run():
    spey.set_log_level(0)
    yield six_limits()
    yield plug_in()
