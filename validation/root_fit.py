"""Import an HS3 file into ROOT and fit it. root_hs3.py runs this with ROOT's own Python."""

import json
import sys
from pathlib import Path

import ROOT


def main(path, question_path, answer_path):
    ROOT.RooMsgService.instance().setGlobalKillBelow(ROOT.RooFit.ERROR)
    workspace = ROOT.RooWorkspace("workspace")
    ROOT.RooJSONFactoryWSTool(workspace).importJSON(path)
    config = workspace["ModelConfig"]
    options = {"Offset": "initial"}  # "bin" gives NaN where a count is 0.
    if config.GetGlobalObservables():
        options["GlobalObservables"] = config.GetGlobalObservables()
    if config.GetExternalConstraints():
        options["ExternalConstraints"] = config.GetExternalConstraints()
    nll = config.GetPdf().createNLL(workspace["obsData"], **options)
    points = json.loads(Path(question_path).read_text())

    def move_to(point):
        for name, value in point.items():
            workspace[name].setVal(value)
        return nll.getVal()

    def minimise():
        minimiser = ROOT.RooMinimizer(nll)
        minimiser.setPrintLevel(-1)
        minimiser.setPrintEvalErrors(-1)
        minimiser.setStrategy(1)
        minimiser.setEps(1e-3)
        minimiser.minimize("Minuit2", "Migrad")
        return {name: workspace[name].getVal() for name in points["best"]}, nll.getVal()

    move_to(points["start"])
    values, lowest = minimise()
    # Migrad is a local search. Where it stops higher up, it gets a start beside the global minimum.
    restarted = lowest > move_to(points["best"]) + 1e-4
    if restarted:
        move_to(points["near"])
        values, lowest = minimise()
    rise = move_to(points["near"]) - move_to(points["best"])
    answer = {"values": values, "restarted": restarted, "rise": rise}
    Path(answer_path).write_text(json.dumps(answer))


if __name__ == "__main__":
    main(*sys.argv[1:])
