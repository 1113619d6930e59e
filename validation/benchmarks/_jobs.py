"""Every job on one workspace: its command, its Python call, and the fastest peer's call.

The calls take an `Input`. A peer that needs pyhf's model is left out where that cannot be built.
"""

import json
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import cabinetry
import jsonpatch
import nextstat
import numpy as np
import pyhf
import pyhf.writexml

import histforge as hf
from histforge.formats.xml import Layout
from histforge.workspace.convert import write_nearest_xml

TOYS, SIGNALS = 200, 20


class Input:
    """A workspace in the current folder, with the files that some jobs need beside it."""

    def __init__(self, document):
        Path("ws.json").write_text(text := json.dumps(document))
        self.text, self.document = text, document
        self.workspace = hf.load("ws.json")
        self.model = self.workspace.compile()
        self.poi, channel = self.model.poi, self.workspace.spec().channels[0]
        self.channel, self.bins = channel.name, len(channel.observed)
        Path("yields.json").write_text(json.dumps(self.yields))
        other = hf.counting_experiment(1, 10, 10).to_dict()
        other["channels"][0]["name"] = other["observations"][0]["name"] = "another"
        other["measurements"][0]["name"] = "another"
        Path("other.json").write_text(json.dumps(other))
        Path("patch.json").write_text(json.dumps(self.patch))
        self.other = other

    @property
    def yields(self):
        return {f"s{i}": {self.channel: [1.0 + i] * self.bins} for i in range(SIGNALS)}

    @property
    def patch(self):
        value = {"name": "added", "data": [0.1] * self.bins, "modifiers": []}
        return [{"op": "add", "path": "/channels/0/samples/0", "value": value}]

    @cached_property
    def nextstat(self):
        return nextstat.from_pyhf(self.text)

    @cached_property
    def pyhf_workspace(self):
        return pyhf.Workspace(self.document, validate=False)

    @cached_property
    def pyhf(self):
        return cabinetry.model_utils.model_and_data(self.document)


class Job(NamedTuple):
    """`needs` names the attribute of an `Input` that the peer is given for free."""

    command: str
    call: object
    peer: str = ""
    needs: str = "text"
    peer_call: object = None


def _on_model(name, **options):
    return lambda x: getattr(hf, name)(x.model, **options)


def _nextstat(call):
    return "NextStat", "nextstat", lambda x: call(x.nextstat)


def _pyhf(call):
    return "pyhf", "pyhf_workspace", lambda x: call(x.pyhf_workspace, x)


def _cabinetry(**options):
    return "cabinetry", "pyhf", lambda x: cabinetry.fit.fit(*x.pyhf, **options)


def _cabinetry_yields(x):
    return cabinetry.model_utils.prediction(x.pyhf[0], fit_results=cabinetry.fit.fit(*x.pyhf))


def _write_xml(workspace, _):
    Path("pyhf").mkdir(exist_ok=True)
    return pyhf.writexml.writexml(workspace, "pyhf", "pyhf", "config")


_GRID = np.linspace(0.1, 4, 41).tolist()
_FEW = {"toys": TOYS, "workers": 1}
_TOYS = f"--ntoys {TOYS} --workers 1"

DOCUMENT_JOBS = [
    Job(
        "validate",
        lambda x: hf.load("ws.json").validate(),
        "pyhf",
        "text",
        lambda x: pyhf.Workspace(json.loads(x.text)),
    ),
    Job("inspect", lambda x: hf.inspect(x.workspace)),
    Job(
        "inspect -p patch.json",
        lambda x: x.workspace.patch(x.patch),
        "pyhf",
        "text",
        lambda x: pyhf.Workspace(jsonpatch.apply_patch(x.document, x.patch)),
    ),
    Job("bins", lambda x: hf.prepare(x.workspace).bins),
    Job(
        "digest",
        lambda x: hf.Workspace(x.workspace.reading).digest(),
        *_pyhf(lambda ws, _: pyhf.utils.digest(ws)),
    ),
    Job("sort", lambda x: hf.sort(x.workspace), *_pyhf(lambda ws, _: pyhf.Workspace.sorted(ws))),
    Job(
        "prune -t normsys",
        lambda x: hf.prune(x.workspace, modifier_types="normsys"),
        *_pyhf(lambda ws, _: ws.prune(modifier_types=["normsys"])),
    ),
    Job(
        "rename -c {channel} new",
        lambda x: hf.rename(x.workspace, channels={x.channel: "new"}),
        *_pyhf(lambda ws, x: ws.rename(channels={x.channel: "new"})),
    ),
    Job(
        "combine other.json",
        lambda x: hf.combine(x.workspace, x.other),
        *_pyhf(lambda ws, x: ws.combine(ws, pyhf.Workspace(x.other))),
    ),
    Job("convert --to hs3", lambda x: hf.convert(x.workspace, "hs3")),
    Job(
        "json2xml --output-dir xml",
        lambda x: write_nearest_xml(x.workspace, Layout(Path("call"))),
        *_pyhf(_write_xml),
    ),
    Job("make-patchset yields.json", lambda x: hf.load_signals(x.yields).to_patchset(x.workspace)),
    Job("cls", _on_model("cls"), *_nextstat(lambda m: nextstat.hypotest(1.0, m))),
]
MODEL_JOBS = [
    Job("limit", _on_model("upper_limit"), *_nextstat(nextstat.upper_limit)),
    Job("p0", _on_model("discovery"), *_nextstat(lambda m: nextstat.profile_scan(m, [0.0]))),
    Job("cls-curve", _on_model("cls_curve"), *_nextstat(lambda m: nextstat.cls_curve(m, _GRID))),
    Job("scan yields.json", lambda x: hf.scan(x.workspace, x.yields, workers=1)),
    Job("fit", _on_model("fit"), *_nextstat(nextstat.fit)),
    Job(
        "interval",
        _on_model("interval"),
        "cabinetry",
        "pyhf",
        lambda x: cabinetry.fit.fit(*x.pyhf, minos=x.poi),
    ),
    Job(
        "likelihood-scan",
        _on_model("likelihood_scan"),
        *_nextstat(lambda m: nextstat.profile_scan(m, _GRID)),
    ),
    Job(
        "two-sided",
        _on_model("two_sided_test"),
        *_nextstat(lambda m: nextstat.profile_scan(m, [1.0])),
    ),
    Job("pulls", _on_model("pulls"), *_nextstat(nextstat.fit)),
    Job("ranking", _on_model("ranking"), *_nextstat(nextstat.ranking)),
    Job("breakdown", _on_model("breakdown")),
    Job("correlations", _on_model("correlations"), *_cabinetry()),
    Job("yields", _on_model("yields"), "cabinetry", "pyhf", _cabinetry_yields),
    Job("gof", _on_model("goodness_of_fit"), *_cabinetry(goodness_of_fit=True)),
    Job("report -o report.html", _on_model("report")),
    Job("simplify", lambda x: hf.simplify(x.workspace)),
    Job("bayes --effective-samples 1000", _on_model("posterior", effective_samples=1000)),
    Job(
        f"cls --calctype toybased {_TOYS}",
        _on_model("cls", **_FEW),
        *_nextstat(lambda m: nextstat.hypotest_toys(1.0, m, n_toys=TOYS)),
    ),
    Job(f"injection {_TOYS}", _on_model("injection_test", **_FEW)),
    Job(f"feldman-cousins {_TOYS}", _on_model("feldman_cousins", **_FEW)),
    Job(
        f"look-elsewhere yields.json {_TOYS}",
        lambda x: hf.look_elsewhere(x.workspace, x.yields, **_FEW),
    ),
]
