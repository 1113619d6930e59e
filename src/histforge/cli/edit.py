"""The commands that make a workspace from others, with pyhf's flags."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

import histforge as hf
from histforge.cli.options import Command, takes_workspace
from histforge.cli.output import output_file_option, printed_instead, write_json
from histforge.errors import OutputError

Pairs = tuple[tuple[str, str], ...]
_TYPES = ("histosys", "lumi", "normfactor", "normsys", "shapefactor", "shapesys", "staterror")


def emit(workspace: hf.Workspace, output_file: str | None) -> None:
    """Write a workspace to a file, or else to stdout."""
    if not output_file:
        write_json(workspace.reading.document)
        return
    try:
        workspace.save(output_file)
    except OutputError as error:
        write_json(workspace.reading.document)
        raise printed_instead(error) from None


def takes_document(*own_flags: str) -> Callable[[Command], Command]:
    """Pass a command the patched `workspace`, leaving it the flags that pyhf gives another use."""

    def decorate(command: Command) -> Command:
        def whole(measurement: str | None, poi: str | None, **options: Any) -> Any:
            return command(**options)

        loading: Any = takes_workspace(whole)
        shared = []
        for parameter in loading.__click_params__:
            parameter.opts = [flag for flag in parameter.opts if flag not in (*own_flags, "--poi")]
            shared += [parameter] if parameter.opts else []

        @wraps(command)
        def calling(**options: Any) -> Any:
            return loading(**{"measurement": None, "poi": None} | options)

        vars(calling)["__click_params__"] = [*vars(command).get("__click_params__", ()), *shared]
        return calling

    return decorate


def _repeatable(*names: str, **settings: Any) -> Callable[[Command], Command]:
    return click.option(*names, multiple=True, **settings)


@click.command()
@takes_document("--measurement")
@_repeatable("-c", "--channel", "channels", help="A channel to remove, with its observation.")
@_repeatable("-s", "--sample", "samples", help="A sample to remove from every channel.")
@_repeatable("-m", "--modifier", "modifiers", help="A modifier name to remove.")
@_repeatable("-t", "--modifier-type", "modifier_types", type=click.Choice(_TYPES))
@_repeatable("--measurement", "measurements", help="A measurement to remove.")
@output_file_option
def prune(workspace: hf.Workspace, output_file: str | None, **names: tuple[str, ...]) -> None:
    """Remove channels, samples, modifiers or measurements."""
    emit(hf.prune(workspace, **names), output_file)


@click.command()
@takes_document("--measurement")
@_repeatable("-c", "--channel", "channels", nargs=2, metavar="OLD NEW")
@_repeatable("-s", "--sample", "samples", nargs=2, metavar="OLD NEW")
@_repeatable("-m", "--modifier", "modifiers", nargs=2, metavar="OLD NEW")
@_repeatable("--measurement", "measurements", nargs=2, metavar="OLD NEW")
@output_file_option
def rename(workspace: hf.Workspace, output_file: str | None, **pairs: Pairs) -> None:
    """Rename channels, samples, modifiers or measurements."""
    emit(hf.rename(workspace, **{key: dict(value) for key, value in pairs.items()}), output_file)


@click.command()
@takes_document()
@output_file_option
def sort(workspace: hf.Workspace, output_file: str | None) -> None:
    """Put every list of a workspace in order of name."""
    emit(hf.sort(workspace), output_file)


@click.command()
@click.argument("left", default="-")
@click.argument("right", default="-")
@click.option(
    "-j",
    "--join",
    default="none",
    type=click.Choice(["none", "outer", "left outer", "right outer"]),
    help="What to do with names that both have: refuse, accept if equal, or prefer one side.",
)
@click.option("--merge-channels/--no-merge-channels", help="Unite same-name channels' samples.")
@output_file_option
def combine(
    left: str, right: str, join: str, merge_channels: bool, output_file: str | None
) -> None:
    """Join two workspaces into one."""
    emit(hf.combine(left, right, join, merge_channels=merge_channels), output_file)


@click.command()
@takes_document("-p")
@_repeatable("-a", "--algorithm", "algorithms", default=["sha256"], show_default=True)
@click.option("-j/-p", "--json/--plaintext", "as_json", help="Choose the form of the output.")
def digest(workspace: hf.Workspace, algorithms: tuple[str, ...], as_json: bool) -> None:
    """Print the hash by which patchsets identify a workspace."""
    digests = {algorithm: workspace.digest(algorithm) for algorithm in algorithms}
    if as_json:
        write_json(digests)
    else:
        click.echo("\n".join(f"{algorithm}:{value}" for algorithm, value in digests.items()))


COMMANDS = [combine, digest, prune, rename, sort]
