"""Small inputs with known right answers, each run as a user would run it."""

import json
import shutil
import warnings
from functools import reduce

import pytest

import histforge as hf
from validation.reference import DATA, read

KINDS = ("inference", "few events", "input")
ALL = read(DATA / "cases" / "expected.json") if DATA.is_dir() else [{"kind": "input"}]
CASES = {index: case for index, case in enumerate(ALL) if case["kind"] in KINDS}


def entry(result, path):
    def step(value, key):
        return value[int(key) if isinstance(value, list) else key]

    return reduce(step, path.split("/"), result)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_case(data, case, command, tmp_path, monkeypatch):
    shutil.copytree(data / "cases", tmp_path / "cases", copy_function=shutil.copyfile)
    (tmp_path / "cases").chmod(0o755)
    (tmp_path / "combine").symlink_to(data / "combine")
    monkeypatch.chdir(tmp_path / "cases")
    warnings.simplefilter("default", hf.HistforgeWarning)
    for arguments in case.get("before", ()):
        assert command(*arguments).exit_code == 0
    if "python" in case:
        exec(case["python"], scope := {"hf": hf})
        result = scope["result"]
    else:
        done = command(*case["command"])
        if case.get("refused") or (case.get("or_refused") and done.exit_code):
            assert done.exit_code == 1
            assert done.stderr.startswith("Error: ")
            return
        assert done.exit_code == 0, done.stderr
        assert all(word in done.stderr for word in case.get("says", ()))
        result = json.loads(done.stdout) if case.get("right", True) else None
    for path, value in case.get("right", {}).items():
        if isinstance(value, int | float):
            value = pytest.approx(value, case.get("tolerance", 2e-3), case.get("absolute", 1e-12))
        assert entry(result, path) == value, path
    if window := case.get("toy_cls_at_limit"):
        model = hf.load(case["command"][1]).compile()
        toys = hf.cls(model, result["limit_obs"], toys=20_000, workers=1)
        assert window[0] < toys.observed < window[1]
