"""HEPData's YAML tables as the inputs of a simplified likelihood."""

import json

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
