"""Results as tables for a terminal, and as JSON for everything else."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from histforge.errors import OutputError
from histforge.formats.output import check_writable, indented_json, write_whole
from histforge.result import Result, Table, cell_text

_INPUTS = ("workspace", "patch", "patchset", "signals", "with_card", "scan_file", "archive")


def writable(_: click.Context, parameter: click.Parameter, path: str | None) -> str | None:
    """Refuse, as an option's callback and so before any work, a file that cannot be written."""
    try:
        if path is not None:
            check_writable(path)
    except OutputError as error:
        raise click.BadParameter(str(error), param=parameter) from None
    return path


output_file_option = click.option(
    "-o",
    "--output-file",
    type=click.Path(dir_okay=False),
    callback=writable,
    help="Write JSON to a file.",
)


def wants_json(choice: bool | None) -> bool:
    """Return what --json or --table chose, and otherwise whether stdout is no terminal."""
    return not sys.stdout.isatty() if choice is None else choice


def check_output(path: str | None, option: str = "--output-file") -> None:
    """Refuse, before any work, a result's file that holds an input."""
    if path is None:
        return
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
    write_text(indented_json(value) + "\n", output_file)


def write_text(text: str, output_file: str | None = None) -> None:
    """Write UTF-8 to a file. It goes to stdout if there is none, or if writing fails."""
    if not output_file:
        # Other text is for a program to read back, so it must not take the terminal's encoding.
        click.echo(text if text.isascii() else text.encode("utf-8", "backslashreplace"), nl=False)
        return
    try:
        write_whole(Path(output_file), [text])
    except OutputError as error:
        write_text(text)
        raise printed_instead(error) from None


def printed_instead(error: OutputError) -> click.ClickException:
    """Return the error of a command that could not write its result, and has printed it."""
    return click.ClickException(f"{error} The result was printed instead.")


def print_table(table: Table) -> None:
    """Print a table in which names stay text, whatever escapes they hold."""

    def text(value: object) -> str:
        return "".join(c if c.isprintable() else repr(c)[1:-1] for c in cell_text(value))

    header, *rows = ([*map(text, row)] for row in (table.header, *table.rows))
    click.echo(str(Table(text(table.title), header, rows, [*map(text, table.notes)])))
