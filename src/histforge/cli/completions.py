"""Shell completion."""

from __future__ import annotations

import os
from pathlib import Path

import click
from click.shell_completion import get_completion_class

_SHELLS = ("bash", "fish", "zsh")


@click.command()
@click.argument("shell", required=False, type=click.Choice(_SHELLS))
@click.pass_context
def completions(context: click.Context, shell: str | None) -> None:
    """Print a completion script, by default for $SHELL."""
    completion = get_completion_class(shell or Path(os.environ.get("SHELL", "")).name)
    if completion is None:
        raise click.UsageError(f"name a shell: {', '.join(_SHELLS)}")
    root = context.find_root().command
    click.echo(completion(root, {}, "histforge", "_HISTFORGE_COMPLETE").source())


COMMANDS = [completions]
