"""Check that ROOT imports the HS3 that we write, and finds our best fit to 1% of its error.

micromamba create -y -p root -c conda-forge root_base=6.38
python -m validation.root_hs3 --python "micromamba run -p root python" [NAME...]
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import histforge as hf
from histforge.formats.hs3 import write_hs3
from tests.hs3_documents import unusual_spec
from validation.reference import DATA, GRIDS, grid_points

MEASUREMENTS = ["four-top", "ttZ-3l", "ttbar-ljets", "open-data-ttbar"]
ALLOWED = 0.01


def spec_of(name):
    if name == "unusual":
        return unusual_spec()
    if name in GRIDS:
        return next(iter(grid_points(name).values())).spec()
    return hf.load(DATA / "pyhf" / name / "workspace.json").spec()


def ask_root(python, document, points):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder) / f"{stem}.json" for stem in ("model", "question", "answer")]
        paths[0].write_text(json.dumps(document))
        paths[1].write_text(json.dumps(points))
        command = [*shlex.split(python), Path(__file__).with_name("root_fit.py"), *paths]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if not paths[2].exists():
            sys.exit(f"ROOT failed:\n{run.stdout[-2000:]}{run.stderr[-2000:]}")
        return json.loads(paths[2].read_text())


def compare(name, python, warm):
    """Print one model's line, and return whether ROOT agrees."""
    spec = spec_of(name)
    document = write_hs3({"main": spec})
    model = hf.load(document).compile()
    best = hf.fit(model)
    written = {own: name for name, own in document["misc"]["histforge"].get("names", {}).items()}
    rng = np.random.default_rng(0)
    # On a bound the curvature can be negative, and then there is no error to measure by.
    errors = {key: 1.0 if np.isnan(error) else error for key, error in best.uncertainties.items()}
    values, near = {}, {}
    for each in spec.parameters:
        if not each.fixed:
            values[each.name] = best.values[each.name]
            step = 0.02 * min(errors[each.name], 1) * rng.normal()
            near[each.name] = float(np.clip(values[each.name] + step, each.low, each.high))
    points = {
        label: {written.get(key, key): value for key, value in point.items()}
        for label, point in (("best", values), ("near", near), ("start", near if warm else {}))
    }
    answer = ask_root(python, document, points)
    shifts = {
        key: abs(answer["values"][written.get(key, key)] - value) / errors[key]
        for key, value in values.items()
    }
    worst = max(shifts, key=shifts.get)
    rise = float(model.nll(model.vector(near)) - model.nll(model.vector(values)))
    print(
        f"{name:16} POI off by {shifts[spec.poi]:.3%} of its error, "
        f"{worst} by {shifts[worst]:.3%}; "
        f"the NLL rises by {rise:.6g}, in ROOT by {answer['rise']:.6g}"
        + ("; ROOT first stopped higher up" if answer["restarted"] else ""),
        flush=True,
    )
    return shifts[worst] < ALLOWED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", required=True, help="The command of a Python that has ROOT.")
    parser.add_argument("--warm", action="store_true", help="Start ROOT near our fit: quicker.")
    parser.add_argument("names", nargs="*", default=["unusual", *GRIDS, *MEASUREMENTS])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", hf.HistforgeWarning)
    agreed = [compare(name, arguments.python, arguments.warm) for name in arguments.names]
    sys.exit(not all(agreed))


if __name__ == "__main__":
    main()
