"""Check that pyhf loads the JSON that we write, and sees our likelihood in it.

python -m validation.pyhf_json [NAME...]
"""

import sys
import warnings

import numpy as np
import pyhf

import histforge as hf
from validation.reference import DATA, GRIDS, grid_points

MEASUREMENTS = ["four-top", "ttZ-3l", "ttbar-ljets", "open-data-ttbar"]
# pyhf loses this much on 3L-eRJR, where an auxiliary count is 2e11.
ALLOWED = 1e-3


def rises(workspace):
    """Return the rise of the NLL from the best fit to the start, for us and for pyhf."""
    ours, document = workspace.compile(), pyhf.Workspace(workspace.to_dict())
    theirs = document.model(validate=False)
    best = hf.fit(ours, global_search=False)
    by_name = best.to_dict()["mle_parameters"]
    points = [
        theirs.config.suggested_init(),
        [v for n in theirs.config.par_order for v in by_name[n]],
    ]
    start, lowest = (-theirs.logpdf(np.array(point), document.data(theirs))[0] for point in points)
    return float(ours.nll(ours.vector()) - ours.nll(ours.vector(best.values))), start - lowest


def through_hs3(name):
    if name in GRIDS:
        original = next(iter(grid_points(name).values()))
    else:
        original = hf.load(DATA / "pyhf" / name / "workspace.json")
    return hf.convert(hf.convert(original, "hs3"), "pyhf")


def main():
    warnings.simplefilter("ignore", hf.HistforgeWarning)
    gaps = []
    for name in sys.argv[1:] or [*GRIDS, *MEASUREMENTS]:
        ours, theirs = rises(through_hs3(name))
        print(f"{name:16} the NLL rises by {ours:.8g}, in pyhf by {theirs:.8g}", flush=True)
        gaps.append(abs(ours - theirs))
    sys.exit(not all(gap < ALLOWED for gap in gaps))


if __name__ == "__main__":
    main()
