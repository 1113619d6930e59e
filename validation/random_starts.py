"""The global search beside random starts, on made-up signals and on models with formulas.

Run `python -m validation.random_starts [NAME ...]` with names of backgrounds, or "formulas". It
prints each case in which a lower physical minimum moves CLs by over 1%. The tests run a slice.
"""

import math
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

import histforge as hf
from histforge.inference.asymptotics import log_tails
from histforge.inference.fitter import Fitter, join
from histforge.solver import minimise
from validation.reference import DATA, read

FITS = ("background", "free", "tested", "asimov")
BACKGROUNDS = ("sleptons", "compressed", "3L-offshell")


def lowest_of_random_starts(model, mu, seed, count=100, spread=(0.1, 1.2), iterations=150):
    """Return by fit the lowest physical minimum that random starts find, and the best-fit POI."""
    rng, column = np.random.default_rng(seed), model.poi_index
    asimov = hf.asimov_data(model)
    with model.running():
        fitter = Fitter(model)
        observed = fitter.fits()
        fits = join(
            observed.fixing(column, 0.0),
            observed.within(column, 0.0, math.inf),
            observed.fixing(column, mu),
            fitter.fits(asimov[None]).fixing(column, mu),
        )
        rows, shape = torch.arange(4).repeat_interleave(count), (4 * count, len(model.names))
        widths = np.tile(np.geomspace(*spread, count), 4)[:, None]
        noise = model.tensor(widths * rng.normal(size=shape))
        starts = torch.where(model.init == 0, noise, model.init * (noise / 6).exp())
        starts[:, column] = model.tensor(mu * 10 ** rng.uniform(-3, 2, len(rows)))
        problem = fitter.problem(fits)
        found = minimise(problem, starts, rows, iterations=iterations)
        nearest = minimise(problem, fits.start)
        floored = found.value + model.floor_cost(found.point, fits.data[rows])
        ceiling = nearest.value + model.floor_cost(nearest.point, fits.data)
        counts = floored <= ceiling.nan_to_num(math.inf, math.inf)[rows]
        lowest, place = found.value.where(counts, math.inf).view(4, count).min(1)
        return dict(zip(FITS, lowest.tolist(), strict=True)), found.point[count + place[1], column]


def shift_in_cls(model, seed, mu=1.0, **effort):
    """Return by what share CLs would move if the random starts' lower minima were taken."""
    result = hf.cls(model, mu, calctype="asymptotics")
    theirs, best = lowest_of_random_starts(model, mu, seed, **effort)
    ours = result.half_deviance
    if theirs["background"] < ours["background"] - 1e-3:  # The Asimov data would change too.
        return math.inf
    best = best if theirs["free"] < ours["free"] - 1e-6 else result.best
    lowest = {fit: min(ours[fit], theirs[fit]) for fit in FITS}
    q = max(2 * (lowest["tested"] - lowest["free"]), 0.0) * float(best <= mu)
    log_cls, _ = log_tails(*model.tensor([q, 2 * lowest["asimov"]]).clamp(min=0), "qtilde")
    return abs(math.expm1(float(log_cls) - result.log_observed))


def made_up_signal(folder, seed):
    """Return yields in the signal regions, of 0.5 to 4 standard deviations in all."""
    rng, observations = np.random.default_rng(seed), read(folder / "BkgOnly.json")["observations"]
    widths = {
        o["name"]: np.sqrt(np.array(o["data"]) + 1) for o in observations if "SR" in o["name"]
    }
    # Every other signal is concentrated in a few bins.
    shapes = {
        name: rng.exponential(size=len(row)) ** (1 + seed % 2) for name, row in widths.items()
    }
    strength = rng.uniform(0.5, 4) / np.linalg.norm(np.concatenate([*shapes.values()]))
    return {name: (strength * shapes[name] * row).tolist() for name, row in widths.items()}


def formula_model(seed):
    """Return a random card whose signal interferes, in √μ or as a quadratic, and a μ to test."""
    rng = np.random.default_rng(seed)
    bins, size = int(rng.integers(1, 5)), 10 ** rng.uniform(0.5, 2.5)
    continuum, other = size * rng.uniform(0.3, 1, (2, bins))
    signal = continuum * 10 ** rng.uniform(-2, -0.3, bins)
    mixed = 2 * rng.uniform(-0.95, 0.5, bins) * np.sqrt(signal * continuum)
    amplitude = rng.choice([0, 1, rng.uniform(0, 6)])
    counts = rng.poisson(amplitude**2 * signal + amplitude * mixed + continuum + other)
    root, square = ("sqrt(@0)", "@0") if seed % 2 else ("@0", "@0*@0")
    rates = np.column_stack([signal, signal + mixed + continuum, continuum, other])
    lines = [
        "bin " + " ".join(f"b{i}" for i in range(bins)),
        "observation " + " ".join(map(str, counts)),
        "bin " + " ".join(f"b{i}" for i in range(bins) for _ in range(4)),
        "process" + " sig full cont other" * bins,
        "process" + " 1 2 3 4" * bins,
        "rate " + " ".join(map(str, rates.ravel())),
        "norm lnN" + f" - - - {rng.uniform(1.02, 1.5):.3f}" * bins,
        "scale lnN" + " {0:.3f} {0:.3f} {0:.3f} -".format(rng.uniform(1.01, 1.3)) * bins,
        "mu extArg 1 [0,50]",
        f"k_sig rateParam * sig {square}-{root} mu",
        f"k_full rateParam * full {root} mu",
        f"k_cont rateParam * cont 1-{root} mu",
    ]
    if seed % 3 == 0:  # A free factor lets the shape alone decide.
        lines += [f"k rateParam * {name} 1 [0,100]" for name in ("sig", "full", "cont")]
    with tempfile.TemporaryDirectory() as folder:
        (card := Path(folder) / "card.txt").write_text("\n".join(lines), encoding="utf-8")
        return hf.load(card).compile(poi="mu"), float(10 ** rng.uniform(-1, 1.5))


def shifts(name, seeds):
    """Yield the shift in CLs for each seed of a background, or of "formulas"."""
    if name == "formulas":
        for seed in seeds:
            model, mu = formula_model(seed)
            yield shift_in_cls(model, seed, mu)
        return
    background = hf.prepare(DATA / "pyhf" / name / "BkgOnly.json")
    for seed in seeds:
        model = background.compile(made_up_signal(DATA / "pyhf" / name, seed))
        # Wider starts make the steepest samples explode, and find nothing in any number of steps.
        yield shift_in_cls(model, seed, spread=(0.1, 0.8), iterations=40)


def main(*names):
    warnings.simplefilter("ignore", hf.HistforgeWarning)
    for name in names or (*BACKGROUNDS, "formulas"):
        found = list(shifts(name, range(200 if name == "formulas" else 30)))
        missed = {seed: shift for seed, shift in enumerate(found) if not shift <= 0.01}
        print(f"{name}: {len(missed)} of {len(found)} miss {missed}; at most {max(found):.2g}")


if __name__ == "__main__":
    main(*sys.argv[1:])
