"""Seeded workspaces of any size."""

import numpy as np

from tests.workspaces import histosys, modifier, normsys, sample, signal, workspace


def fifty_channels():
    rng, channels = np.random.default_rng(0), {}
    for index in range(50):
        events = rng.uniform(50, 200, 4)
        stat = modifier(f"stat{index}", "shapesys", (0.1 * events).tolist())
        samples = [signal((0.015 * events).tolist()), sample("background", events.tolist(), stat)]
        channels[f"region{index}"] = (rng.poisson(events).tolist(), samples)
    return workspace(channels)


def large_workspace(channels, bins=100, samples=10, systematics=500, shapes=20):
    """Every sample has a staterror, 100 of the systematics as normsys, and `shapes` as histosys."""
    rng, built = np.random.default_rng(channels), {}
    position = np.linspace(-1, 1, bins)
    for channel in range(channels):
        nominals = rng.uniform(5, 50, (samples, 1)) * np.exp(
            rng.normal(0, 0.7, (samples, 1)) * position
        )
        nominals[0] *= 0.02
        entries = []
        for index, nominal in enumerate(nominals.round(4)):
            modifiers = [modifier(f"stat{channel}", "staterror", (0.1 * nominal).round(4).tolist())]
            for name in rng.choice(systematics, 100, replace=False):
                size = rng.normal(0, 0.01)
                modifiers.append(normsys(f"syst{name}", 1 - size, 1 + size))
            for name in rng.choice(systematics, shapes, replace=False):
                shift = nominal * rng.normal(0, 0.02) * np.sin(rng.uniform(1, 4) * position)
                sides = ((nominal + sign * shift).round(4).tolist() for sign in (-0.9, 1))
                modifiers.append(histosys(f"syst{name}", *sides))
            yields = nominal.tolist()
            entries.append(
                sample(f"b{index}", yields, *modifiers) if index else signal(yields, *modifiers)
            )
        built[f"region{channel}"] = (rng.poisson(nominals[1:].sum(0)).tolist(), entries)
    return workspace(built)
