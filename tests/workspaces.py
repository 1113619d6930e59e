"""Workspaces for tests: short-hand builders and seeded random ones."""

import numpy as np


def modifier(name, kind, data=None):
    return {"name": name, "type": kind, "data": data}


def normsys(name, low, high):
    return modifier(name, "normsys", {"lo": low, "hi": high})


def histosys(name, low, high):
    return modifier(name, "histosys", {"lo_data": list(low), "hi_data": list(high)})


def sample(name, yields, *modifiers):
    return {"name": name, "data": list(yields), "modifiers": list(modifiers)}


def signal(yields, *modifiers):
    return sample("signal", yields, modifier("mu", "normfactor"), *modifiers)


def workspace(channels, settings=(), poi="mu"):
    """Build a document from {channel: (observed, samples)}."""
    return {
        "channels": [{"name": name, "samples": list(s)} for name, (_, s) in channels.items()],
        "observations": [{"name": name, "data": list(n)} for name, (n, _) in channels.items()],
        "measurements": [{"name": "main", "config": {"poi": poi, "parameters": list(settings)}}],
        "version": "1.0.0",
    }


def counting(signals, backgrounds, observed, *modifiers, settings=()):
    samples = [signal(signals), sample("background", backgrounds, *modifiers)]
    return workspace({"SR": (observed, samples)}, settings)


def two_bin():
    return counting([12, 11], [50, 52], [51, 48], modifier("stat", "shapesys", [3, 7]))


def random_workspace(seed, *, harsh=False, signal_staterror=True):
    """Return a workspace with every kind of modifier.

    A harsh one adds one-sided and large systematics, empty bins and extreme scales.
    """
    rng = np.random.default_rng(seed)
    extreme = harsh and rng.random() < 0.3
    scale = 10 ** (rng.uniform(-1, 8.5) if extreme else rng.uniform(0.3, 2.5))
    strength = 10 ** (
        rng.uniform(-6, 6) if harsh and rng.random() < 0.2 else rng.uniform(-0.5, 0.7)
    )
    shared = [f"syst{index}" for index in range(rng.integers(1, 7))]
    channels = {}
    for channel in range(rng.integers(1, 4)):
        bins = int(rng.integers(1, 5))
        nominals = scale * 10 ** rng.uniform(-1.3, 0.3, (rng.integers(1, 4), bins))
        if harsh:
            nominals[1:][rng.random(nominals[1:].shape) < 0.15] = 0
        samples = [
            sample(
                f"background{index}",
                nominal.tolist(),
                *_variations(rng, nominal, shared, harsh),
                *_factors(rng, nominal, channel, index),
            )
            for index, nominal in enumerate(nominals)
        ]
        total = nominals.sum(0)
        spread = np.sqrt(total + (0.1 * total) ** 2)
        if channel == 0 or rng.random() < 0.6:
            nominal = strength * spread * rng.uniform(0.1, 2, bins)
            modifiers = _variations(rng, nominal, [*shared[:2], "theory"], harsh)
            if rng.random() < 0.3 and signal_staterror:
                modifiers.append(modifier(f"stat{channel}", "staterror", (0.1 * nominal).tolist()))
            samples.append(signal(nominal.tolist(), *modifiers))
        observed = rng.poisson(total * rng.lognormal(0, 0.2 if harsh else 0.1, bins))
        if harsh and scale < 300:
            observed[rng.random(bins) < 0.1] = 0
        channels[f"region{channel}"] = (observed.tolist(), samples)
    return workspace(channels, [{"name": "lumi", "auxdata": [1.0], "sigmas": [0.02]}])


def _variations(rng, nominal, names, harsh):
    def shifts(shape):
        large = harsh and rng.random() < 0.2
        up = rng.normal(0, 0.6 if large else 0.1, shape)
        one_sided = harsh and rng.random() < 0.25
        mirror = rng.choice([1.0, 0.0, rng.uniform(0.2, 1.5)]) if one_sided else -1.0
        return mirror * up * (1 if one_sided else rng.uniform(0.8, 1.2, shape)), up

    found = []
    for name in names:
        if rng.random() < 0.45:
            found.append(normsys(name, *(max(1 + float(shift), 0.01) for shift in shifts(()))))
        if rng.random() < 0.35:
            sides = ((nominal * (1 + shift)).tolist() for shift in shifts(nominal.shape))
            found.append(histosys(name, *sides))
    return found


def _factors(rng, nominal, channel, index):
    errors = (nominal * rng.uniform(0.02, 0.4, nominal.shape)).tolist()
    choices = [
        (0.4, modifier(f"stat{channel}", "staterror", errors)),
        (0.25, modifier(f"shape{channel}_{index}", "shapesys", errors)),
        (0.3, modifier("lumi", "lumi")),
        (0.25 * (channel > 0), modifier(f"norm{index}", "normfactor")),
        (0.08 * (channel > 0 and index == 0), modifier(f"free{len(nominal)}", "shapefactor")),
    ]
    return [entry for chance, entry in choices if rng.random() < chance]
