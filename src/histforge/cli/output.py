"""Results as tables for a terminal, and as JSON for everything else."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from histforge.formats.output import indented_json, replacing
from histforge.result import Result, Table, cell_text

_INPUTS = ("workspace", "patch", "patchset", "signals", "with_card", "scan_file", "archive")

output_file_option = click.option(
    "-o", "--output-file", type=click.Path(dir_okay=False), help="Write JSON to a file."
)


def wants_json(choice: bool | None) -> bool:
    """Return what --json or --table chose, and otherwise whether stdout is no terminal."""
    return not sys.stdout.isatty() if choice is None else choice


def check_output(path: str | None, option: str = "--output-file") -> None:
    """Refuse, before any work, a result's file that cannot be written or that holds an input."""
    if path is None:
        return
    if not Path(path).absolute().parent.is_dir():
        raise click.BadParameter("its folder does not exist", param_hint=option)
    given = click.get_current_context().params
    values = (given.get(name) or () for name in _INPUTS)
    inputs = (file for value in values for file in ([value] if isinstance(value, str) else value))
    if any(Path(path).resolve() == Path(file).resolve() for file in inputs):
        raise click.BadParameter("it is one of the inputs", param_hint=option)


def prints_result(command: Callable[..., Result]) -> Callable[..., None]:
    """Give a command that returns a result the options and the code to print it."""

    @output_file_option
    @click.option("--json/--table", "as_json", default=None, help="Choose the form of the output.")
    @wraps(command)
    def printing(output_file: str | None, as_json: bool | None, **options: Any) -> None:
        check_output(output_file)
        result = command(**options)
        if output_file or wants_json(as_json):
            write_json(result.to_dict(), output_file)
        if wants_json(as_json):
            for note in getattr(result, "notes", ()):
                click.echo(f"Note: {note}", err=True)
        else:
            print_table(result.table())

    return printing


def write_json(value: Any, output_file: str | None = None) -> None:
    """Write JSON to a file, or else to stdout."""
    text = indented_json(value)
    if output_file:
        with replacing(output_file) as draft:
            draft.write_text(text + "\n", encoding="utf-8")
    else:
        click.echo(text)


def print_table(table: Table) -> None:
    """Print a table in which names stay text, whatever escapes they hold."""

    def text(value: object) -> str:
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in cell_text(value))

    header, *rows = ([*map(text, row)] for row in (table.header, *table.rows))
    click.echo(str(Table(text(table.title), header, rows, [*map(text, table.notes)])))
