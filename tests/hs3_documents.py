"""HS3 documents for tests, and a Spec with all that the writer must take care over."""

from histforge.formula import Call, Formula, PerBin, parse
from histforge.spec import (
    CODE0,
    CODE2,
    BinFactors,
    Channel,
    Curve,
    Gaussian,
    Morph,
    Parameter,
    Poisson,
    Sample,
    Scale,
    Spec,
)
from tests import workspaces as w

AXES = [{"name": "x", "min": 0, "max": 4, "nbins": 2}]
ROOT = [{"name": "ROOT", "version": "6.38.04"}]


def normsys(name="a", low=0.9, high=1.2, **keys):
    return {"name": name, "type": "normsys", "data": {"lo": low, "hi": high}} | keys


def histosys(name="a", low=(18, 29), high=(23, 32), **keys):
    sides = {"lo": {"contents": list(low)}, "hi": {"contents": list(high)}}
    return {"name": name, "type": "histosys", "data": sides} | keys


def shapesys(values, **keys):
    data = {"vals": values}
    return {"name": "s", "type": "shapesys", "parameters": ["g0", "g1"], "data": data} | keys


def gaussian(name, x, mean, sigma):
    return {"name": name, "type": "gaussian_dist", "x": x, "mean": mean, "sigma": sigma}


def document(*modifiers, version="0.2", packages=ROOT, channel=(), terms=(), aux=(), **keys):
    """Return a two-bin document with modifiers on its background.

    `values`, `constants` and `ranges` declare parameters; other keys go to the top level.
    """
    signal = {"contents": [3, 4], "errors": [1, 2]}
    samples = [
        {"name": "signal", "data": signal, "modifiers": [{"name": "mu", "type": "normfactor"}]},
        {
            "name": "background",
            "data": {"contents": [20, 30], "errors": [2, 6]},
            "modifiers": list(modifiers),
        },
    ]
    model = {"name": "model_SR", "type": "histfactory_dist", "axes": AXES, "samples": samples}
    parameters = [
        {"name": name, "value": value, "const": key == "constants"}
        for key in ("values", "constants")
        for name, value in keys.pop(key, {}).items()
    ]
    ranges = [{"name": k, "min": v[0], "max": v[1]} for k, v in keys.pop("ranges", {}).items()]
    likelihood = {"name": "nll", "distributions": ["model_SR"], "data": ["obsData_SR"]}
    return {
        "metadata": {"hs3_version": version, "packages": packages},
        "distributions": [model | dict(channel), *terms],
        "data": [{"name": "obsData_SR", "type": "binned", "axes": AXES, "contents": [25, 31]}],
        "likelihoods": [likelihood | {"aux_distributions": list(aux)}],
        "analyses": [{"name": "main", "likelihood": "nll", "parameters_of_interest": ["mu"]}],
        "domains": [{"name": "default_domain", "type": "product_domain", "axes": ranges}],
        "parameter_points": [{"name": "default_values", "parameters": parameters}],
    } | keys


def unusual_spec():
    tilt = Call("+", (1.0, Call("*", ("c W", PerBin((0.1, -0.1, 0.2))))))
    signal = Sample(
        name="signal",
        nominal=(6.0, 12.0, 20.0),
        factors=("mu",),
        scales=(Scale("theory", 1 / 1.2, 1.2, Curve("smooth", True, 0.5)),),
        bin_factors=(BinFactors("stat", ("stat[0]", "stat[1]", "stat[2]"), "staterror"),),
        formulas=(Formula("tilt", tilt),),
    )
    top = Sample(
        name="t t̄",
        nominal=(50.0, 40.0, 30.0),
        factors=("nom_yield",),
        morphs=(Morph("jes", (45.0, 39.0, 31.0), (54.0, 42.0, 28.0)),),
        scales=(Scale("two-piece", 0.9, 1.15, CODE2), Scale("flat", 0.95, 1.05, CODE0)),
        bin_factors=(
            BinFactors("stat", ("stat[0]", "stat[1]", "stat[2]"), "staterror", (5.0, 1.0, 2.0)),
            BinFactors("mixed", ("m0", "", "m2"), "shapesys"),
        ),
        floor=1e-9,
    )
    fakes = Sample(
        name="fakes",
        nominal=(10.0, 5.0, 2.0),
        morphs=(Morph("jes", (9.0, 5.0, 2.5), (12.0, 5.5, 1.0)),),
        bin_factors=(BinFactors("free", ("f0", "", ""), "shapefactor"),),
        formulas=(Formula("switch", parse("where(k > 1, k^2, 2*k - 1)")),),
    )
    control = Sample(
        name="t t̄", nominal=(200.0,), factors=("nom_yield",), scales=(Scale("flat", 0.8, 1.2),)
    )
    constraints = {
        "theory": Gaussian(0.3, 1.0),
        "jes": Gaussian(0.0, 1.0),
        "two-piece": Gaussian(0.2, 1.5, 0.5),
        "nom_yield": Poisson(40.0, 41.0),
        "c W": Gaussian(0.0, 2.0),
        "k": Gaussian(1.0, 0.2),
        "m0": Gaussian(1.02, 0.1),
        "m2": Poisson(30.5, 25.0),
    } | {f"stat[{index}]": Gaussian(1.0, 0.1 + 0.05 * index) for index in range(3)}
    alphas = ("theory", "jes", "two-piece", "flat", "c W")
    factors = sorted((constraints.keys() | {"mu", "f0"}).difference(alphas))
    return Spec(
        channels=(
            Channel(name="signal region", samples=(signal, top, fakes), observed=(75, 66, 58)),
            Channel(name="1L", samples=(control,), observed=(215,)),
        ),
        parameters=tuple(
            [Parameter(name, 0.0, -5.0, 5.0) for name in alphas]
            + [Parameter(name, 1.0, 0.0, 10.0) for name in factors]
        ),
        constraints=constraints,
        poi="mu",
        groups={"shapes": ("jes", "c W")},
    )


def clashing_workspace():
    """Return pyhf JSON with an empty staterror bin, and names that ROOT joins to equal ones."""
    first = [
        w.signal([4, 3]),
        w.sample("b", [20, 9], w.modifier("A_s", "shapesys", [3, 2])),
        w.sample("A_c", [5, 7], w.normsys("u", 0.8, 1.3)),
        w.sample("x_A", [30, 0], w.modifier("stat", "staterror", [3, 0]), w.normsys("v", 0.9, 1.1)),
        w.sample("y", [10, 0], w.modifier("stat", "staterror", [7**0.5, 0])),
    ]
    second = [
        w.sample("c", [40, 50], w.modifier("s", "shapesys", [5, 4])),
        w.sample("x", [8, 2], w.normsys("u", 0.6, 1.1)),
    ]
    return w.workspace({"A": ([75, 22], first), "A_A": ([45, 55], second)})
