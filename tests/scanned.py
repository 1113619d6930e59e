"""A small background with signals, for the tests of scans."""

import hashlib
import json
from pathlib import Path

from numpy.testing import assert_allclose

from tests.workspaces import histosys, modifier, normsys, sample, signal, workspace

EXAMPLES = Path(__file__).parents[1] / "examples"
YIELDS = {
    "m300_0": {"SR": [9.0, 6.0], "CR": [2.0]},
    "m400_0": {"SR": [4.0, 3.5]},
    "m400_100": {"SR": [2.5, 0.0], "CR": [0.5]},
}


def background(observed=(22, 7)):
    top = modifier("mu_top", "normfactor")
    in_signal_region = [
        sample("top", [14, 5], top, histosys("jes", [12.5, 4.2], [15, 6])),
        sample("other", [6, 3], normsys("xsec", 0.8, 1.25), modifier("st", "staterror", [1, 0.6])),
    ]
    in_control_region = [sample("top", [200], top, normsys("jes", 0.97, 1.03))]
    return workspace({"CR": ([210], in_control_region), "SR": (observed, in_signal_region)})


def patch(yields, *modifiers):
    return [
        {
            "op": "add",
            "path": f"/channels/{['CR', 'SR'].index(channel)}/samples/-",
            "value": signal(values, *modifiers),
        }
        for channel, values in yields.items()
    ]


def patchset(document, points=YIELDS):
    digest = hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()
    metadata = {
        "description": "",
        "digests": {"sha256": digest},
        "labels": ["m1", "m2"],
        "references": {"hepdata": "ins0000000"},
    }
    patches = [
        {"metadata": {"name": name, "values": [*map(int, name[1:].split("_"))]}, "patch": patch(y)}
        for name, y in points.items()
    ]
    return {"version": "1.0.0", "metadata": metadata, "patches": patches}


def numbers(row):
    limits = [row.limit.observed, *row.limit.expected] if row.limit else []
    return [row.cls.observed, *row.cls.expected, row.z, *limits]


def assert_same(found, wanted):
    assert len(found) == len(wanted)
    for ours, theirs in zip(found, wanted, strict=True):
        assert ours.status == "ok"
        assert_allclose(numbers(ours), numbers(theirs), rtol=1e-5, atol=1e-7)
