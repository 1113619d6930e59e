"""The default limits of searches with few events, judged by toys and by CMS's published limits.

Run `python -m validation.few_events [counting] [random] [displaced] [cms]`. The tests run a slice.
"""

import sys
from itertools import product

import numpy as np

import histforge as hf
from tests.workspaces import modifier, normsys, sample, signal, workspace
from validation.reference import DATA, read

# Where CLs from toys must lie at a 95% CL limit.
WINDOW = (0.03, 0.075)


def toys_at_limit(model, toys=10_000):
    """Return the default limit's method, and CLs from toys there; NaN if toys cannot tell."""
    limit = hf.upper_limit(model, quantiles=[])
    clb = hf.cls(model, limit.observed).clb
    if clb < 0.01:
        return limit.calctype, np.nan
    found = hf.cls(model, limit.observed, toys=round(toys / (2 * clb)), workers=1)
    return limit.calctype, found.observed


def counting_model(background, observed, uncertainty):
    """Return one bin with a unit signal and a relative uncertainty on its background."""
    return hf.counting_experiment(
        signal=1, background=background, observed=observed, uncertainty=uncertainty * background
    ).compile()


def random_model(seed):
    """Return two to six bins, some nearly empty, with systematics or with a covariance."""
    rng = np.random.default_rng(seed)
    bins = int(rng.integers(2, 7))
    background = 10 ** rng.uniform(-2, 2, bins)
    background[0] = 10 ** rng.uniform(-2, 0)
    yields = np.sqrt(background + 2) * rng.exponential(size=bins)
    counts = rng.poisson(background + yields * rng.choice([0, 0, 1]))
    errors = background * rng.uniform(0.05, 0.5, bins) * rng.choice([1, 2])
    if seed % 2:
        covariance = np.outer(errors, errors) * (0.3 + 0.7 * np.eye(bins))
        given = {"observations": counts, "background": background, "signal": yields}
        return hf.simplified("correlated_background", covariance=covariance, **given)
    kind = rng.choice(["shapesys", "staterror"])
    modifiers = [modifier("stat", str(kind), errors.tolist()), normsys("norm", 0.8, 1.25)]
    samples = [signal(yields, normsys("eff", 0.9, 1.1)), sample("b", background, *modifiers)]
    return hf.load(workspace({"SR": (counts.tolist(), samples)})).compile()


def published_ratios(scan, published):
    """Return the medians of our observed and expected limits over the published ones."""
    ratios = [
        [row.limit.observed / entry["limit_obs"], median / entry["limit_exp"]]
        for row in scan
        for median in [row.limit.expected[row.limit.quantiles.index(0.5)]]
        for entry in [published[row.name]]
    ]
    return np.median(ratios, 0)


def report(name, models):
    found = {key: toys_at_limit(model) for key, model in models}
    found = {key: pair for key, pair in found.items() if not np.isnan(pair[1])}
    for method in sorted({method for method, _ in found.values()}):
        values = {key: cls for key, (own, cls) in found.items() if own == method}
        outside = {key: cls for key, cls in values.items() if not WINDOW[0] < cls < WINDOW[1]}
        low, median, high = np.quantile([*values.values()], [0, 0.5, 1])
        print(f"{name}, {len(values)} by {method}: {low:.3f}, {median:.3f}, {high:.3f} {outside}")


def cms():
    for name, step in (("cms-sus-20-004", 1), ("cms-sus-16-050", 1)):
        folder = DATA / "few-events" / name
        files = folder / "background.json", folder / "yields.json"
        names = [*read(files[1])][::step]
        scans = {
            calctype: hf.scan(*files, limits=True, names=names, calctype=calctype, workers=1)
            for calctype in ("asymptotics", "auto")
        }
        print(name, sum(row.cls.calctype == "counting" for row in scans["auto"]), "of", len(names))
        for calctype, scan in scans.items():
            if (folder / "published.json").exists():
                print(calctype, published_ratios(scan, read(folder / "published.json")))
        background = hf.prepare(files[0])
        report(name, ((key, background.compile(read(files[1])[key])) for key in names[::6]))


def cms_by_toys():
    folder = DATA / "few-events" / "cms-sus-20-004"
    files, published = (
        (folder / "background.json", folder / "yields.json"),
        folder / "published.json",
    )
    scan = hf.scan(*files, limits=True, quantiles=[0.5], calctype="toybased", workers=1)
    print("toybased", published_ratios(scan, read(published)))


def main(*parts):
    parts = parts or ("counting", "random", "displaced", "cms", "cms-toys")
    if "counting" in parts:
        grid = product((0.1, 0.5, 1.3, 2, 3, 5, 10), (0, 1, 2, 3, 5, 8, 15), (0, 0.05, 0.2, 0.5))
        report("counting", ((key, counting_model(*key)) for key in grid))
    if "random" in parts:
        report("random", ((seed, random_model(seed)) for seed in range(100)))
    if "displaced" in parts:
        background = hf.prepare(DATA / "pyhf/displaced/BkgOnly.json")
        signals = read(DATA / "pyhf/displaced/yields.json").items()
        report("displaced", ((name, background.compile(yields)) for name, yields in signals))
    if "cms" in parts:
        cms()
    if "cms-toys" in parts:
        cms_by_toys()


if __name__ == "__main__":
    main(*sys.argv[1:])
