"""Writes the example in this folder: a made-up search for a pair of heavy particles.

Two control regions fix the top and W backgrounds, and a third gives the shape of the fakes. The
signal grid is in the masses of the heavy particle and of its invisible decay product.
"""

import json
from pathlib import Path

import numpy as np

import histforge as hf

OBSERVED = {"CR_top": [412], "CR_W": [655], "CR_fakes": [61, 27, 12, 6], "SR": [108, 47, 22, 8]}
YIELDS = {
    "CR_top": {"top": [355.0], "W": [38.0], "diboson": [6.5]},
    "CR_W": {"top": [72.0], "W": [590.0], "diboson": [21.0]},
    "CR_fakes": {"W": [6.0, 2.5, 1.0, 0.4], "fakes": [50.0, 25.0, 12.0, 5.0]},
    "SR": {
        "top": [52.0, 21.0, 7.4, 2.3],
        "W": [38.0, 18.5, 8.1, 3.4],
        "diboson": [7.0, 4.4, 2.6, 1.7],
        "fakes": [5.0, 2.5, 1.2, 0.5],
    },
}


def rounded(values):
    return np.round(values, 3).tolist()


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def simulated(name, channel, yields, jet_energy):
    """Return a sample with the uncertainties that all simulated ones share."""
    yields = np.array(yields)
    shift = jet_energy * (np.linspace(0.5, 2.0, 4) if len(yields) > 1 else 0.4)
    varied = {
        "lo_data": rounded(yields * (1 - 0.9 * shift)),
        "hi_data": rounded(yields * (1 + shift)),
    }
    modifiers = [
        modifier("lumi", "lumi"),
        modifier("jet_energy", "histosys", varied),
        modifier("lepton_id", "normsys", {"lo": 0.975, "hi": 1.025}),
        modifier(f"stat_{channel}", "staterror", rounded(0.2 * np.sqrt(yields))),
    ]
    return {"name": name, "data": rounded(yields), "modifiers": modifiers}


def background(name, channel, yields):
    if name == "fakes":
        modifiers = [modifier("fake_shape", "shapefactor")]
        if channel == "SR":
            modifiers.append(modifier("fake_transfer", "shapesys", rounded(0.3 * np.array(yields))))
        return {"name": name, "data": yields, "modifiers": modifiers}
    sample = simulated(name, channel, yields, {"top": 0.07, "W": 0.05, "diboson": 0.04}[name])
    if name == "diboson":
        sample["modifiers"].append(modifier("diboson_xsec", "normsys", {"lo": 0.8, "hi": 1.25}))
    else:
        sample["modifiers"].append(modifier(f"norm_{name}", "normfactor"))
        if channel == "SR":
            sample["modifiers"].append(
                modifier(f"{name}_model", "normsys", {"lo": 0.9, "hi": 1.12})
            )
    return sample


def signal_patch(heavy, light):
    gap = heavy - light
    events = 2600 * np.exp(-heavy / 115) * (1 - np.exp(-((gap / 220) ** 2)))
    spectrum = np.exp(-0.5 * (np.arange(4) - gap / 150) ** 2 / 1.2**2)
    operations = []
    for channel, yields in (
        ("CR_top", [0.05 * events]),
        ("SR", events * spectrum / spectrum.sum()),
    ):
        sample = simulated("signal", channel, yields, 0.03)
        sample["modifiers"] += [
            modifier("mu", "normfactor"),
            modifier("signal_xsec", "normsys", {"lo": 0.92, "hi": 1.08}),
        ]
        path = f"/channels/{list(YIELDS).index(channel)}/samples/0"
        operations.append({"op": "add", "path": path, "value": sample})
    return operations


def main():
    lumi = {
        "name": "lumi",
        "auxdata": [1.0],
        "sigmas": [0.017],
        "inits": [1.0],
        "bounds": [[0.9, 1.1]],
    }
    workspace = {
        "channels": [
            {"name": channel, "samples": [background(n, channel, y) for n, y in samples.items()]}
            for channel, samples in YIELDS.items()
        ],
        "observations": [{"name": name, "data": counts} for name, counts in OBSERVED.items()],
        "measurements": [{"name": "search", "config": {"poi": "mu", "parameters": [lumi]}}],
        "version": "1.0.0",
    }
    grid = [(heavy, light) for heavy in range(300, 900, 100) for light in range(0, heavy, 100)]
    patchset = {
        "metadata": {
            "description": "A made-up signal grid",
            "digests": {"sha256": hf.load(workspace).digest()},
            "labels": ["m_heavy", "m_light"],
            "references": {"hepdata": "ins0000000"},
        },
        "patches": [
            {"metadata": {"name": f"m{m}_{n}", "values": [m, n]}, "patch": signal_patch(m, n)}
            for m, n in grid
            if n <= 400
        ],
        "version": "1.0.0",
    }
    files = {"background": workspace, "patchset": patchset, "signal": signal_patch(500, 100)}
    for name, document in files.items():
        text = json.dumps(document, indent=None if name == "patchset" else 1)
        (Path(__file__).parent / f"{name}.json").write_text(text + "\n")


if __name__ == "__main__":
    main()
