"""Results and models cite the methods that they used."""

import re

import pytest

import histforge as hf
from histforge.citing import methods, references
from tests.user_models import Measurement
from tests.workspaces import counting, modifier, two_bin


def keys(*used):
    return [reference.key for reference in hf.citations(*used)]


def test_results_cite_their_calculator():
    model = hf.load(two_bin()).compile()
    assert keys(hf.upper_limit(model)) == ["Junk:1999kv", "Read:2002hq", "Cowan:2010js"]
    assert keys(hf.cls(model, toys=100)) == ["Junk:1999kv", "Read:2002hq", "ATLAS:2011tau"]
    assert keys(hf.discovery(model), model, hf.discovery(model)) == [
        "Cowan:2010js",
        "Cranmer:2012sba",
    ]
    assert keys(hf.goodness_of_fit(model)) == ["Baker:1983tu"]
    assert (
        keys(hf.posterior(model, prior="reference", effective_samples=400))[-1]
        == "Demortier:2010sn"
    )


def test_a_combination_cites_its_parts():
    binned = hf.load(counting([1], [9], [9], modifier("s", "staterror", [1]))).compile()
    given = {"observations": [25], "background": [20], "signal": [4], "covariance": [[4]]}
    skewed = hf.simplified("third_moment_expansion", **given, third_moments=[1])
    found = keys(hf.combine_models(binned, skewed, Measurement(1, 1)))
    assert found[:3] == ["Cranmer:2012sba", "Barlow:1993dm", "Conway:2011in"]
    assert found[3:] == ["CMS-NOTE-2017-001", "Buckley:2018vdr"]
    with pytest.raises(hf.InputError, match="a Workspace has no citations"):
        hf.citations(hf.load(two_bin()))


def test_bibtex_has_one_balanced_entry_for_each_reference():
    every = methods.Citations(tuple(references.REFERENCES.values()))
    text = every.bibtex()
    assert re.findall(r"^@(?:article|misc)\{(.+),$", text, re.MULTILINE) == list(
        references.REFERENCES
    )
    assert all(entry.count("{") == entry.count("}") for entry in text.split("@"))
    assert "    eprint = {1007.1727},\n    archivePrefix = {arXiv},\n" in text
    assert "Cowan et al., " in repr(every)
    assert "Eur. Phys. J. C 71 (2011) 1554" in every._repr_html_()


def test_every_cited_key_exists():
    cited = {key for pair in methods._METHODS.values() for each in pair for key in each}
    cited.update(methods._PRIORS.values(), *methods._KINDS.values())
    assert cited <= references.REFERENCES.keys()
