"""HEPData's YAML tables as the inputs of a simplified likelihood."""

import json
from itertools import pairwise

import numpy as np
import pytest
import yaml

import histforge as hf

COVARIANCE = [[9.0, 1.5, 0.2], [1.5, 4.0, -0.3], [0.2, -0.3, 1.0]]
EXPECTED = {
    "kind": "correlated_background",
    "observations": [31, 12, 2],
    "background": [30, 10, 2.5],
    "signal": [4, 3, 2],
    "covariance": COVARIANCE,
}


def variable(name, values):
    entries = [value if isinstance(value, dict) else {"value": value} for value in values]
    return {"header": {"name": name}, "values": entries}


def table(axes, columns):
    return {
        "independent_variables": [variable(*item) for item in axes.items()],
        "dependent_variables": [variable(*item) for item in columns.items()],
    }


def yields(**more):
    columns = {"Data": [31, 12, 2], "Total background": [30, "1e1", 2.5], "Signal": [4, 3, 2]}
    return table({"Region": "ABC"}, columns | more)


def by_pair(pairs):
    axes = {side: ["ABC"[pair[i]] for pair in pairs] for i, side in enumerate(["row", "column"])}
    return table(axes, {"Covariance": [COVARIANCE[i][j] for i, j in pairs]})


SQUARE = table({"Region": "ABC"}, dict(zip("ABC", COVARIANCE, strict=True)))
TRIANGLE = [(2, 2), (2, 1), (2, 0), (1, 1), (1, 0), (0, 0)]


@pytest.fixture
def record(tmp_path):
    def write(counts, matrix=SQUARE):
        entries = []
        for index, (name, content) in enumerate([("Yields", counts), ("Covariance", matrix)]):
            (tmp_path / f"t{index}.yaml").write_text(yaml.safe_dump(content))
            entries.append({"name": name, "data_file": f"t{index}.yaml"})
        (tmp_path / "submission.yaml").write_text(yaml.safe_dump_all([{"comment": ""}, *entries]))
        return tmp_path

    return write


@pytest.mark.parametrize(
    "matrix",
    [SQUARE, by_pair([(i, j) for i in range(3) for j in range(3)]), by_pair(TRIANGLE)],
    ids=["square", "pairs", "reversed triangle"],
)
def test_each_layout_of_a_matrix_is_read(record, matrix):
    assert hf.load_hepdata_tables(record(yields(), matrix), "correlated_background") == EXPECTED


def test_files_saved_on_windows_are_read(record):
    folder = record(yields())
    for path in folder.iterdir():
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert hf.load_hepdata_tables(folder, "correlated_background") == EXPECTED


def test_errors_add_in_quadrature(record):
    errors = [{"symerror": "10%"}, {"asymerror": {"plus": 4, "minus": ""}}]
    counts = yields(**{"Total background": [{"value": 30, "errors": errors}] * 3})
    found = hf.load_hepdata_tables(record(counts))
    assert (found["envelopes"], found["uncertainties"]) == ([[5, 3]] * 3, [4] * 3)


def test_columns_are_chosen_by_name_and_added(record):
    folder = record(yields(**{"Signal 2": [1, 1, 1], "Top": [5, 5, 5]}))
    with pytest.raises(hf.InputError, match=r"meant as the signal.*'Yields:Signal 2'"):
        hf.load_hepdata_tables(folder)
    found = hf.load_hepdata_tables(
        folder, signal="Yields:Signal 2", background=["Top", "Total background"]
    )
    assert (found["signal"], found["background"]) == ([1, 1, 1], [35, 15, 7.5])
    assert "signal" not in hf.load_hepdata_tables(folder, signal="")


@pytest.mark.parametrize(
    ("counts", "matrix", "message"),
    [
        (yields(Data=[31, "-", 2]), SQUARE, r"t0.yaml: /dependent_variables/0/values/1/value: '-'"),
        (yields(Data=[31, 12]), SQUARE, "have 2 and 3 values"),
        (yields(), by_pair(TRIANGLE[:2] + TRIANGLE[3:]), "no value for the bins A and C"),
        (yields(), by_pair(TRIANGLE[3:]), "has 2 bins and 'Yields' 3"),
        ({"dependent_variables": 3}, SQUARE, "not a list of variables"),
        (table({}, {"x": [1, 2, 3]}), SQUARE, "no column looks like the observations"),
    ],
)
def test_bad_tables_are_refused(record, counts, matrix, message):
    with pytest.raises(hf.InputError, match=message):
        hf.load_hepdata_tables(record(counts, matrix))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: [1", "not valid YAML"),
        ("[" * 200 + "]" * 200, "nested deeper"),
        ("".join(f"- &a{i} [{f'*a{i - 1},' * 9 * (i > 0)}1]\n" for i in range(12)), "aliases"),
        ("data_file: ../other.yaml", "not a plain file name"),
        ("", "there is no table"),
    ],
    ids=["syntax", "depth", "aliases", "path", "empty"],
)
def test_bad_files_are_refused(tmp_path, text, message):
    (tmp_path / "table.yaml").write_text(text)
    with pytest.raises(hf.InputError, match=message):
        hf.load_hepdata_tables(tmp_path / "table.yaml")


def test_the_command_writes_the_json_form(record, command):
    written = json.loads(command("tables2json", record(yields())).stdout)
    assert written == EXPECTED | {"convention": "histforge"}


def labelled(labels, matrix_labels, order=(2, 0, 1)):
    """Return yields, and a matrix by pairs whose rows come in another order."""
    counts = yields() | {"independent_variables": [variable("bin", labels)]}
    pairs = [(i, j) for i in order for j in order]
    axes = [
        variable(side, [matrix_labels[pair[i]] for pair in pairs]) for i, side in enumerate("ij")
    ]
    return counts, by_pair(pairs) | {"independent_variables": axes}


def edges(*values):
    return [{"low": low, "high": high} for low, high in pairwise(values)]


@pytest.mark.parametrize(
    ("labels", "matrix_labels"),
    [
        (["SR1", "SR2", "SR3"], ["sr 1", "SR-2", "$\\mathrm{SR}_{3}$"]),
        (["low", "mid", "high"], [1, 2, 3]),
        (["low", "mid", "high"], ["Bin 0", "Bin 1", "Bin 2"]),
        (["low", "mid", "high"], edges(0.5, 1.5, 2.5, 3.5)),
        ([3, 1, 2], [2, 0, 1]),
        (edges(100, 200, 400, 900), ["100-200", "200 - 400", "400 to 900"]),
        (edges(100, 200, 400, 900)[::-1], [650, 300, 150]),
    ],
)
def test_bins_are_matched_across_spellings(record, labels, matrix_labels):
    assert hf.load_hepdata_tables(record(*labelled(labels, matrix_labels)))["covariance"] == (
        COVARIANCE
    )


@pytest.mark.parametrize(
    ("labels", "matrix_labels"),
    [
        (["low", "mid", "high"], ["A", "B", "C"]),
        (["SR1", "SR2", "SR3"], ["SR1", "SR2", "SR4"]),
        (["SR3", "SR1", "SR2"], [1, 2, 3]),
        ([1, 2, 3], ["low", "mid", "high"]),
        (edges(100, 200, 400, 900), edges(100, 300, 500, 900)),
    ],
)
def test_labels_that_do_not_match_are_refused(record, labels, matrix_labels):
    with pytest.raises(hf.InputError, match="cannot be matched with those of 'Yields'"):
        hf.load_hepdata_tables(record(*labelled(labels, matrix_labels)))


def test_the_columns_of_a_square_matrix_may_come_in_any_order(record):
    matrix = SQUARE | {"dependent_variables": SQUARE["dependent_variables"][::-1]}
    assert hf.load_hepdata_tables(record(yields(), matrix))["covariance"] == COVARIANCE


def with_errors(*errors):
    return yields(**{"Total background": [{"value": 30, "errors": list(errors)}] * 3})


def sizes(given):
    return with_errors(*({"label": label, "symerror": size} for label, size in given.items()))


@pytest.mark.parametrize(
    ("given", "size"),
    [
        ({"stat": 3, "syst": 4, "total": 5}, 5),
        ({"Total uncertainty": 4.5, "stat": 3, "syst": 4}, 4.5),
        ({"stat": 3, "syst": 4, "stat. $\\oplus$ syst.": 5}, 5),
        ({"stat": 12, "JES": 3, "JER": 4, "total systematic": 5}, 13),
        ({"stat": 12, "sys,JES": 3, "sys,JER": 4, "sys": 5}, 13),
        ({"stat": 3, "sys,total": 4}, 5),
        ({"stat": 3, "syst": 4, "lumi": 5}, 50**0.5),
    ],
)
def test_a_total_error_replaces_its_parts(record, given, size):
    assert hf.load_hepdata_tables(record(sizes(given)))["uncertainties"] == [size] * 3


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"total prefit": 5, "total postfit": 3}, "look like the total"),
        ({"stat": 1, "JES": 3, "lumi": 1, "total syst": 5}, "which of the other errors"),
        ({"stat": 3, "syst": 4, "": 5}, "no label is the sum"),
    ],
)
def test_an_unclear_total_is_refused(record, given, words):
    with pytest.raises(hf.InputError, match=f"values/0/errors: .*{words}"):
        hf.load_hepdata_tables(record(sizes(given)))


def test_both_sides_of_an_error_may_go_one_way(record):
    counts = with_errors({"asymerror": {"plus": 1, "minus": 4}}, {"symerror": 3})
    assert hf.load_hepdata_tables(record(counts))["envelopes"] == [[5, 3]] * 3


def test_errors_that_never_go_down_give_a_warning(record):
    with pytest.warns(hf.HistforgeWarning, match="Give 'minus' its sign"):
        found = hf.load_hepdata_tables(record(with_errors({"asymerror": {"plus": 2, "minus": 1}})))
    assert found["envelopes"] == [[2, 0]] * 3


def with_header(**header):
    counts = yields() | {"independent_variables": [variable("mass", edges(0, 20, 40, 60))]}
    counts["dependent_variables"][1]["header"] |= header
    return counts, labelled("ABC", [1, 2, 3])[1]


@pytest.mark.parametrize(
    "header",
    [
        {"units": "1/GeV"},
        {"units": "GeV$^{-1}$"},
        {"units": "Events / 10 GeV"},
        {"units": "Events / 0.1"},
        {"name": "Background, events per bin width"},
        {"name": "Background $\\mathrm{d}N/\\mathrm{d}m$"},
        {"name": "Background (events/unit)"},
    ],
)
def test_a_density_is_refused(record, header):
    with pytest.raises(hf.InputError, match="is a density"):
        hf.load_hepdata_tables(record(*with_header(**header)))


@pytest.mark.parametrize(
    "header",
    [
        {"units": "Events / bin"},
        {"units": "Events / 20 GeV"},
        {"name": "Background for 139 fb$^{-1}$, m > 500 GeV"},
        {"name": "Background" + " " * 3000 + "events"},
    ],
    ids=range(4),
)
def test_counts_are_no_density(record, header):
    assert hf.load_hepdata_tables(record(*with_header(**header)))["background"] == [30, 10, 2.5]


def test_too_many_bins_are_refused_before_a_matrix_is_made(record):
    counts = table({}, {"Data": [1] * 2001, "Background": [1] * 2001})
    with pytest.raises(hf.InputError, match="2001 bins are more than the limit of 2000"):
        hf.load_hepdata_tables(record(counts))
    row = np.ones(40_000)
    dense = {
        "observations": row,
        "background": row,
        "covariance": np.broadcast_to(row, [40_000] * 2),
    }
    with pytest.raises(hf.InputError, match="40000 bins are more than the limit"):
        hf.load(dense | {"kind": "correlated_background"})
