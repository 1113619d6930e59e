"""What written XML must keep of a model, or else refuse."""

import pytest

import histforge as hf
from tests import workspaces as w
from tests.hs3_documents import clashing_workspace


def from_the_data(kind, count):
    background = w.sample("b", [1], w.modifier("k", kind))
    return w.workspace(
        {"SR": ([count + 80], [w.signal([80]), background]), "CR": ([count], [background])}
    )


@pytest.mark.parametrize("count", [3000, 4e6])
def test_the_range_of_a_free_factor_covers_the_counts(tmp_path, count):
    with pytest.warns(hf.HistforgeWarning, match="beyond what the counts allow"):
        written = hf.convert(from_the_data("normfactor", count), "xml", folder=tmp_path)
    assert hf.fit(written.compile()).values == pytest.approx({"mu": 1, "k": count})


def test_a_shapefactor_that_could_reach_the_end_of_roots_range_is_refused(tmp_path):
    with pytest.raises(hf.InputError, match=r"bounds \[0, inf\] of 'k\[0\]'"):
        hf.convert(from_the_data("shapefactor", 3000), "xml", folder=tmp_path)
    with pytest.warns(hf.HistforgeWarning, match="beyond what the counts allow"):
        written = hf.convert(from_the_data("shapefactor", 30), "xml", folder=tmp_path)
    assert hf.fit(written.compile()).values == pytest.approx({"mu": 1, "k[0]": 30})


def test_names_that_root_would_join_to_one_are_refused(tmp_path):
    with pytest.raises(hf.InputError, match=r"both 'A_A_s' to ROOT \(and 1 more"):
        hf.convert(clashing_workspace(), "xml", folder=tmp_path)
