"""Lack of memory, narrow terminals and wrong argument types end in a message."""

import gzip
import io
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import histforge as hf
from histforge.errors import explaining_lack_of_memory, is_out_of_memory
from tests.scanned import YIELDS, background
from tests.workspaces import two_bin

ROOT = Path(__file__).parents[1]


def test_lack_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as refused:
        torch.empty(2**58)
    for error in (refused.value, MemoryError(), torch.OutOfMemoryError("CUDA out of memory.")):
        assert is_out_of_memory(error)
        with (
            pytest.raises(hf.HistforgeError, match="not enough memory"),
            explaining_lack_of_memory(),
        ):
            raise error
    for error in (RuntimeError("CUDA error: device-side assert"), hf.FitError("out of memory")):
        assert not is_out_of_memory(error)


def test_a_failed_allocation_in_a_command_is_one_line(command, save, monkeypatch):
    monkeypatch.setattr(hf, "pulls", lambda *_, **__: torch.empty(2**58))
    done = command("pulls", save(two_bin()))
    assert done.exit_code == 1 and done.stderr.count("\n") == 1
    assert "not enough memory" in done.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on the address space")
def test_a_small_file_that_fills_the_memory_is_one_line(tmp_path):
    (tmp_path / "lists.json.gz").write_bytes(gzip.compress(b"[" + b"[]," * 20_000_000 + b"[]]", 1))
    script = (
        "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))\n"
        "from histforge.cli import main; main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "validate", tmp_path / "lists.json.gz"],
        capture_output=True,
        text=True,
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    assert done.returncode == 1 and done.stderr.count("\n") == 1
    assert "lists.json.gz: there is not enough memory to read it" in done.stderr


def test_a_table_is_printed_on_a_cp1252_stream(save):
    done = subprocess.run(
        [sys.executable, "-m", "histforge", "cls", save(two_bin()), "--table"],
        capture_output=True,
        check=True,
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
    )
    assert b"0.0525155" in done.stdout and rb"2\u03c3" in done.stdout


def test_a_result_is_printed_on_a_cp1252_stream(monkeypatch):
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "cp1252"))
    print(hf.cls(hf.load(two_bin()).compile()), flush=True)
    assert rb"2\u03c3" in stream.buffer.getvalue()


def test_a_checkout_needs_no_symbolic_link(tmp_path, save):
    assert not any(path.is_symlink() for path in (ROOT / "src").rglob("*"))
    for folder in ("src", "schemas"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    command = [sys.executable, "-m", "histforge", "digest", save(two_bin())]
    done = subprocess.run(command, cwd=tmp_path / "src", capture_output=True, text=True)
    assert hf.load(two_bin()).digest() in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        {"workers": -3},
        {"workers": -3, "executor": ThreadPoolExecutor(1)},
        {"workers": 1.5},
        {"workers": "2"},
        {"executor": 4},
        {"executor": ThreadPoolExecutor},
        {"scheduler": 8786},
        {"batch_size": 2.5},
        {"mu": [1, 2]},
        {"cl": "high"},
        {"quantiles": 0.5},
        {"quantiles": ["median"]},
        {"names": 3},
        {"drop": [0]},
        {"region": 1},
        {"patches": 1},
        {"output": 1},
        {"limits": "no"},
        {"cross_sections": 0.5},
        {"interpolation": "code1"},
        {"poi": 0},
    ],
    ids=lambda options: ", ".join(options),
)
def test_wrong_arguments_of_a_scan_raise_our_error(options):
    with pytest.raises(hf.InputError):
        hf.scan(background(), YIELDS, **options)
