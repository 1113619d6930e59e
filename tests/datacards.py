"""Small datacards and ROOT files for the tests."""

import io

import hist
import numpy as np
import uproot

import histforge as hf

# Statements that follow it start on line 7.
COUNTING = """\
bin          a    b
observation  12   30
bin          a    a    b    b    b
process      sig  bkg  sig  bkg  top
process      0    1    0    1    2
rate         3    10   1    20   8
"""
TEMPLATES = """\
shapes * * shapes.root $PROCESS $PROCESS_$SYSTEMATIC
bin          a
observation  -1
bin          a    a
process      sig  bkg
process      0    1
rate         -1   -1
"""
HISTOGRAMS = {
    "data_obs": [22, 14, 9],
    "sig": [1, 4, 2],
    "bkg": [20, 12, 4],
    "bkg_tiltUp": [26, 11, 1],
    "bkg_tiltDown": [17, 12, 5],
    "bkg_bumpUp": [19, 15, 4],
    "bkg_bumpDown": [21, 8, 4.5],
}


def load(text, **options):
    return hf.load_datacards(io.StringIO(text), **options)


def write_histograms(path, histograms):
    """Write contents, or pairs of contents and errors, by name."""
    with uproot.recreate(path) as file:
        for name, given in histograms.items():
            contents, errors = given if isinstance(given, tuple) else (given, np.zeros(len(given)))
            histogram = hist.Hist.new.Reg(len(contents), 0, 1).Weight()
            histogram[...] = np.stack([contents, np.square(errors)], -1)
            file[name] = histogram


def rates(workspace, device="cpu", **values):
    """Return the expected count in each bin, with parameters moved from their starts by name."""
    model = workspace.compile(device=device)
    bins = sum(len(channel.observed) for channel in workspace.spec().channels)
    return model.expected_data(model.vector(values)[None])[0, :bins].cpu().numpy()


def parameters(workspace):
    return {parameter.name: parameter for parameter in workspace.spec().parameters}


def smooth_step(t):
    return np.sign(t) if abs(t) >= 1 else (15 * t - 10 * t**3 + 3 * t**5) / 8


def log_normal(theta, down, up):
    above, below = np.log(up), -np.log(down)
    return np.exp(theta * ((above + below) / 2 + smooth_step(2 * theta) * (above - below) / 2))
