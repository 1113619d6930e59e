"""Results as tables for a terminal, and as JSON for everything else."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from histforge.formats.output import replacing
from histforge.result import Result, Table, cell_text


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Give a command that returns a result the options and the code to print it."""

    @click.option("--output-file", type=click.Path(dir_okay=False), help="Write JSON to a file.")
    @click.option("--json/--table", "as_json", default=None, help="Choose the form of the output.")
    @wraps(command)
    def printing(output_file: str | None, as_json: bool | None, **options: Any) -> None:
        if output_file and not Path(output_file).absolute().parent.is_dir():
            raise click.BadParameter("its folder does not exist", param_hint="--output-file")
        result = command(**options)
        if output_file or (not sys.stdout.isatty() if as_json is None else as_json):
            write_json(result.to_dict(), output_file)
            for note in getattr(result, "notes", ()):
                click.echo(f"Note: {note}", err=True)
        else:
            print_table(result.table())

    return printing


def write_json(value: Any, output_file: str | None = None) -> None:
    """Write JSON to a file, or else to stdout."""
    text = json.dumps(value, indent=4, sort_keys=True)
    if output_file:
        with replacing(output_file) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    else:
        click.echo(text)


def print_table(table: Table) -> None:
    """Print a table in which names stay text, whatever markup or escapes they hold."""
    from rich import box, console
    from rich import table as rich_table

    def text(value: object) -> str:
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in cell_text(value))

    grid = rich_table.Table(box=box.SIMPLE_HEAD)
    for heading in table.header:
        grid.add_column(text(heading), overflow="fold")
    for row in table.rows:
        grid.add_row(*map(text, row))
    terminal = console.Console(markup=False, emoji=False, highlight=False)
    terminal.print(text(table.title), style="bold")
    terminal.print(grid)
    for note in table.notes:
        terminal.print(text(note))
