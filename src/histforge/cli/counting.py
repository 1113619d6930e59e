"""The command that makes a workspace from a few numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

import histforge as hf
from histforge.cli.edit import emit
from histforge.cli.options import Command, numbers
from histforge.cli.output import output_file_option


def _per_bin(*flags: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*flags, callback=numbers, metavar="X[,X...]", **settings)


@click.command()
@_per_bin("-s", "--signal", required=True, help="The signal's events at μ = 1.")
@_per_bin("-b", "--background", required=True, help="The background's events.")
@_per_bin("-u", "--uncertainty", help="Of the background, in events. [default: none]")
@_per_bin("-n", "--observed", required=True, help="The events seen.")
@click.option("--correlated", is_flag=True, help="One uncertainty moves all bins together.")
@output_file_option
def counting(output_file: str | None, **options: Any) -> None:
    """Write the workspace of a counting experiment.

    Give a number for each bin, with commas between them. Pipe the result into `limit`, `cls` or
    `p0`.
    """
    if len({len(value) for value in options.values() if isinstance(value, list)}) > 1:
        raise click.UsageError("give each option the same number of bins")
    emit(hf.counting_experiment(**options), output_file)


COMMANDS = [counting]
