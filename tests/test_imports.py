"""Imports run one way, and every public name exists."""

import ast
from pathlib import Path

import pytest

import histforge as hf

SOURCE = Path(hf.__file__).parent
LAYERS = [
    {"errors", "extras", "result", "formula", "spec", "renaming", "simplified_spec", "executors"},
    {"formats"},
    {"workspace"},
    {"solver"},
    {"model"},
    {"inference"},
    {"scanning", "citing"},
    {"plot", "spey_plugin"},
    {"cli", "__main__", "__init__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
# `Workspace.compile` is the one door from documents to tensors.
DOORS = {("workspace/workspace.py", "model")}


def test_imports_run_one_way():
    upward = set()
    for path in SOURCE.rglob("*.py"):
        relative = path.relative_to(SOURCE)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("histforge."):
                target = node.module.split(".")[1]
                if LEVEL[target] > LEVEL[relative.parts[0].removesuffix(".py")]:
                    upward.add((relative.as_posix(), target))
    assert upward == DOORS


@pytest.mark.parametrize("name", hf.__all__)
def test_a_public_name_exists_and_is_documented(name):
    assert getattr(hf, name).__doc__
