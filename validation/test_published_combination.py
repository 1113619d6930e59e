"""Two published searches combine as models just as they do as documents."""

import pytest

import histforge as hf

POINT = "patch.sbottom_1000_205_60.json"


def test_sbottom_regions_combine_alike(data):
    folders = (data / "pyhf" / f"sbottom-{region}" for region in "AB")
    first, second = (hf.load(f / "BkgOnly.json").patch(f / "patches" / POINT) for f in folders)
    channels = [channel["name"] for channel in second.to_dict()["channels"]]
    own = {name.partition("[")[0] for name in second.compile().names if "staterror" in name}
    second = hf.rename(
        second,
        channels={name: f"B_{name}" for name in channels},
        modifiers={name: f"B_{name}" for name in own},
    )
    models = first.compile(), second.compile()
    shared = set(models[0].names) & set(models[1].names)
    assert len(shared) > 40
    found = hf.upper_limit(hf.combine_models(models, shared=shared))
    wanted = hf.upper_limit(hf.combine(first, second, join="outer").compile())
    assert (found.observed, *found.expected) == pytest.approx((wanted.observed, *wanted.expected))
