"""Simplified likelihoods beside Spey, and the Spey plug-in beside spey-pyhf."""

import math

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

    def limit_with(backend, repeats):
        def build():
            document = read(folder / "BkgOnly.json")
            return spey.get_backend(backend)(signal_patch=patch, background_only_model=document)

        return timed(lambda model: model.poi_upper_limit(), build, repeats)

    (seconds, ours), (peer_seconds, theirs) = limit_with("histforge", 3), limit_with("pyhf", 1)
    assert math.isclose(ours, theirs, rel_tol=2e-3), (ours, theirs)
    return Comparison("A 1Lbb limit through Spey", seconds, "spey-pyhf", peer_seconds, 50)


def run():
    spey.set_log_level(0)
    yield six_limits()
    yield plug_in()
