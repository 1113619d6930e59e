"""Check that ROOT builds the XML that we write, and finds our best fit to 1% of its error.

micromamba create -y -p root -c conda-forge root_base=6.38
python -m validation.root_xml --run "micromamba run -p $PWD/root"
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import warnings

import histforge as hf
from tests.workspaces import random_workspace
from validation.reference import DATA, grid_points

FIT = """
import glob, ROOT
file = ROOT.TFile(glob.glob("config/FitConfig_combined_*_model.root")[0])
workspace = file["combined"]
config = workspace["ModelConfig"]
nll = config.GetPdf().createNLL(
    workspace["obsData"], Offset=True, GlobalObservables=config.GetGlobalObservables()
)
minimiser = ROOT.RooMinimizer(nll)
minimiser.setEps(1e-3)
minimiser.minimize("Minuit2", "Migrad")
open("answer", "w").write(repr(config.GetParametersOfInterest()[0].getVal()))
"""


def workspaces():
    yield "random", hf.load(random_workspace(3))
    yield "open-data-ttbar", hf.load(DATA / "pyhf" / "open-data-ttbar" / "workspace.json")
    yield "sbottom-A", next(iter(grid_points("sbottom-A").values()))
    yield "abcd", hf.load(DATA / "combine" / "CAT23001" / "datacard-4-abcd.txt")
    yield (
        "log-normal",
        hf.convert(
            DATA / "xml" / "staterror-poisson" / "config" / "example.xml",
            "hs3",
            measurement="LogNormExample",
        ),
    )


def root_best_fit(run, folder):
    for command in (["hist2workspace", "FitConfig.xml"], ["python", "-c", FIT]):
        words = [*shlex.split(run), *command]
        done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(f"ROOT failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    with open(f"{folder}/answer", encoding="utf-8") as answer:
        return float(answer.read())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", default="", help="What runs a command where ROOT is installed.")
    run, shifts = parser.parse_args().run, []
    warnings.simplefilter("ignore", hf.HistforgeWarning)
    accepted = ["interpolation", "constraints", "floors", "bounds"]
    for name, original in workspaces():
        with tempfile.TemporaryDirectory() as folder:
            model = hf.convert(original, "xml", approximate=accepted, folder=folder).compile()
            theirs = root_best_fit(run, folder)
        best = hf.fit(model)
        ours, error = best.values[model.poi], best.uncertainties[model.poi]
        shifts.append(abs(ours - theirs) / error)
        print(f"{name:16} {ours:.6g} ± {error:.3g}, in ROOT {theirs:.6g}", flush=True)
    sys.exit(not all(shift < 0.01 for shift in shifts))


if __name__ == "__main__":
    main()
