"""What earlier releases wrote still opens whole."""

import json
import shutil

import pytest

import histforge as hf
from tests.scanned import EXAMPLES


def test_a_scan_of_format_1_opens_with_every_number(data):
    path = data / "stored" / "scan-format-1.json"
    stored, opened = json.loads(path.read_text(encoding="utf-8")), hf.load_scan(path).to_list()
    assert stored
    for theirs, ours in zip(stored, opened, strict=True):
        del theirs["fingerprint"]
        assert {key: ours[key] for key in theirs} == theirs


@pytest.mark.filterwarnings("ignore:.*stored rows were replaced")
def test_a_run_on_a_scan_of_format_1_keeps_its_other_rows(data, tmp_path):
    output = shutil.copyfile(data / "stored" / "scan-format-1.json", tmp_path / "scan.json")
    first, *others = json.loads(output.read_text(encoding="utf-8"))
    files = (EXAMPLES / "background.json", EXAMPLES / "patchset.json")
    hf.scan(*files, names=[first["name"]], output=output)
    refitted, *kept = json.loads(output.read_text(encoding="utf-8"))
    assert kept == others
    assert refitted["limit_obs"] == pytest.approx(first["limit_obs"], rel=1e-3)
