"""The reference data: where it is, and the published grids in it."""

import json
import os
from pathlib import Path

import histforge as hf

DATA = Path(os.environ.get("HISTFORGE_DATA", Path(__file__).parents[2] / "shared" / "data"))
GRIDS = [
    "1Lbb",
    "3L-eRJR",
    "sbottom-A",
    "sbottom-B",
    "staus",
    "compressed",
    "3L-offshell",
    "displaced",
]


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def grid_points(grid):
    """Return the patched workspace of every point of a grid, by name."""
    folder = DATA / "pyhf" / grid
    background = hf.load(folder / "BkgOnly.json")
    if (folder / "patchset.json").exists():
        patches = {patch.name: patch for patch in hf.load_patchset(folder / "patchset.json")}
    elif (folder / "patches").exists():
        files = sorted((folder / "patches").iterdir())
        patches = {path.stem.removeprefix("patch."): path for path in files}
    else:
        document = background.to_dict()
        points = read(folder / "yields.json")
        patches = {name: _yields_patch(document, yields) for name, yields in points.items()}
    return {name: background.patch(patch) for name, patch in patches.items()}


def _yields_patch(document, yields):
    channels = [channel["name"] for channel in document["channels"]]
    poi = {"name": document["measurements"][0]["config"]["poi"], "type": "normfactor", "data": None}
    return [
        {
            "op": "add",
            "path": f"/channels/{channels.index(channel)}/samples/-",
            "value": {"name": "signal", "data": values, "modifiers": [poi]},
        }
        for channel, values in yields.items()
    ]
