"""Ranking and post-fit yields beside cabinetry's: `python -m validation.cabinetry_agreement`.

It needs cabinetry and the reference data. Each of cabinetry's refits takes seconds, so it ranks
only the parameters with the largest impacts, unless a larger count is given after the name of a
measurement.
"""

import sys
from collections import defaultdict
from unittest import mock

import cabinetry
import numpy as np

import histforge as hf
from validation.reference import DATA, read


def positions(model, peer):
    """Return our name of each of pyhf's parameters."""
    return [model.names[i] for name in peer.config.par_order for i in model.columns(name)]


def compare_yields(model, peer, peer_fit=None):
    stage = "prefit" if peer_fit is None else "postfit"
    ours = hf.yields(model, stage)
    theirs = cabinetry.model_utils.prediction(peer, fit_results=peer_fit)
    chords = None if peer_fit is None else errors_from_chords(model)
    gaps = defaultdict(list)
    for index, name in enumerate(peer.config.channels):
        _, total, samples = ours[name]
        for sample, bins in zip(peer.config.samples, theirs.model_yields[index], strict=True):
            own = samples[sample].bins if sample in samples else 0
            gaps["yields", 0.01].extend((own - np.array(bins)) / total.errors)
        errors = theirs.total_stdev_model_bins[index][-1]
        # Derivatives and chords over ±1σ differ where a yield is not linear in a parameter.
        gaps["errors, from derivatives", 0.1].extend(total.errors / errors - 1)
        if chords is not None:
            gaps["errors, from chords", 0.01].extend(chords[model.channels[name]] / errors - 1)
    for (what, tolerance), values in gaps.items():
        yield f"{stage} {what}", np.abs(values).max(), tolerance


def errors_from_chords(model):
    """Propagate our covariance to the bin totals in cabinetry's way."""
    fit = hf.fit(model)
    best, moves = model.vector(fit.values), model.vector(fit.uncertainties).diag()
    chords = (model.rates(best + moves) - model.rates(best - moves)).numpy() / 2
    return np.sqrt((chords * (fit.correlation @ chords)).sum(0))


def compare_ranking(model, peer, data, peer_fit, options, count):
    ours, names = hf.ranking(model), positions(model, peer)
    # cabinetry skips each move by an uncertainty of 0: here all pre-fit ones, and most others.
    chosen = np.isin(names, ours.names[:count])
    widths = np.zeros(len(names))
    few = peer_fit._replace(uncertainty=peer_fit.uncertainty * chosen)
    with mock.patch.object(cabinetry.model_utils, "prefit_uncertainties", return_value=widths):
        theirs = cabinetry.fit.ranking(peer, data, fit_results=few, **options)
    names.remove(model.poi)
    for name in ours.names[:count]:
        found = ours[name].postfit
        columns = theirs.postfit_down, theirs.postfit_up
        other = [column[names.index(name)] for column in columns]
        yield f"impacts of {name}", np.abs(np.subtract(found, other)).max() / ours.uncertainty, 0.01


def main(name="ttZ-3l", count=3):
    document = read(DATA / "pyhf" / name / "workspace.json")
    model = hf.load(document).compile()
    peer, data = cabinetry.model_utils.model_and_data(document)
    fit, names = hf.fit(model), positions(model, peer)
    # Starting at our minimum saves MINUIT time. It still finds its own minimum and Hessian.
    start = [fit.values[each] for each in names]
    # MINUIT calls a minimum invalid if the Hessian curves down at a bound, so both hold those.
    fitted = model.with_parameters({each: fit.values[each] for each in fit.at_bound})
    held = [each in fit.at_bound + fit.fixed for each in names]
    options = {"init_pars": start, "fix_pars": held, "tolerance": 0.02}
    peer_fit = cabinetry.fit.fit(peer, data, **options)
    agree = True
    for rows in (
        compare_yields(model, peer),
        compare_yields(fitted, peer, peer_fit),
        compare_ranking(fitted, peer, data, peer_fit, options, int(count)),
    ):
        for what, difference, tolerance in rows:
            agree &= difference < tolerance
            print(f"{what}: within {difference:.1e} of the uncertainty", flush=True)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
