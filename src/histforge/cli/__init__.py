"""The command line: parse, call, print. No module here imports torch until a command fits."""

from __future__ import annotations

import importlib
import pkgutil
import sys
import warnings
from functools import cached_property
from typing import Any

import click

from histforge import __version__
from histforge.errors import HistforgeError


class _Commands(click.Group):
    """Offers the commands that the modules of this package list in their `COMMANDS`."""

    @cached_property
    def _found(self) -> dict[str, click.Command]:
        modules = (f"{__name__}.{info.name}" for info in pkgutil.iter_modules(__path__))
        return {
            command.name: command
            for module in map(importlib.import_module, modules)
            for command in getattr(module, "COMMANDS", ())
        }

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self._found)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return self._found.get(cmd_name)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                return super().invoke(ctx)
            except HistforgeError as error:
                raise click.ClickException(str(error)) from None
            except BrokenPipeError:
                raise
            except OSError as error:
                where = f"{error.filename}: " if error.filename else ""
                raise click.ClickException(f"{where}{error.strerror or error}") from None


def _show_warning(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="histforge")
def main() -> None:
    """CLs, limits and p0 from published binned likelihoods.

    Results are tables on a terminal and JSON anywhere else.
    """
