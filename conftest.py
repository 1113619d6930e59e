"""Fixtures for tests/ and validation/."""

import json
import os
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from histforge.cli import main
from validation.reference import DATA

os.environ["SPEY_CHECKUPDATE"] = "OFF"
os.environ["MPLBACKEND"] = "Agg"
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def data() -> Path:
    """The folder of reference data."""
    if not DATA.is_dir():
        pytest.skip(f"no reference data at {DATA}; set HISTFORGE_DATA to its folder")
    return DATA


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    """Each device at hand. Meanwhile a tensor that is made with no device fails on first use."""
    with torch.device("meta"):
        yield request.param


@pytest.fixture
def command():
    """Runs the command line in this process and returns click's result."""

    def run(*arguments, stdin=None):
        return CliRunner().invoke(main, [*map(str, arguments)], input=stdin, catch_exceptions=False)

    return run


@pytest.fixture
def save(tmp_path):
    """Writes a value as JSON and returns the path."""

    def write(value, name="workspace.json"):
        (tmp_path / name).write_text(json.dumps(value), encoding="utf-8")
        return tmp_path / name

    return write
