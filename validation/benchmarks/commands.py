"""Whole commands, from the start of the process."""

import subprocess
import sys
from pathlib import Path

from validation.benchmarks import Comparison, timed
from validation.reference import DATA


def seconds(program, *arguments, repeats=5):
    command = [Path(sys.executable).with_name(program), *arguments]
    return timed(
        lambda _: subprocess.run(command, check=True, capture_output=True), repeats=repeats
    )[0]


def run():
    background = DATA / "pyhf/1Lbb/BkgOnly.json"
    torch = seconds("python", "-c", "import torch")
    for arguments in (["--help"], ["validate", background], ["inspect", background]):
        job = f"`histforge {arguments[0]}`" + " on 1Lbb" * (len(arguments) > 1)
        yield Comparison(job, seconds("histforge", *arguments), "`import torch`", torch, 2)
    for name, arguments in (
        ("1Lbb", ["sort", background]),
        ("1Lbb", ["digest", background]),
        ("one bin", ["cls", DATA / "hard/limit-plain.json"]),
        ("ttZ-3l", ["fit", DATA / "pyhf/ttZ-3l/workspace.json"]),
    ):
        ours, theirs = seconds("histforge", *arguments), seconds("pyhf", *arguments, repeats=1)
        yield Comparison(f"`histforge {arguments[0]}` on {name}", ours, "`pyhf`", theirs)
