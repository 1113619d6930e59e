"""The command line: parse, call, print. No module here imports torch until a command fits."""

from __future__ import annotations

import difflib
import importlib
import io
import pkgutil
import sys
import warnings
from functools import cached_property
from typing import Any

import click

from histforge import __version__
from histforge.errors import HistforgeError, explaining_lack_of_memory

# The order of --help. A command that no section names comes last.
_SECTIONS = {
    "Test a signal": "cls limit p0 cls-curve bayes",
    "Reinterpret a search": "download regions bins scan exclusion make-patchset",
    "Measure": "fit interval likelihood-scan two-sided",
    "Diagnose a fit": "report pulls ranking breakdown correlations yields gof",
    "Study with toys": "feldman-cousins look-elsewhere injection",
    "Make, check and edit workspaces": (
        "counting inspect validate patchset prune rename combine sort digest"
    ),
    "Convert": "convert xml2json json2xml simplify tables2json",
}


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

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        near = difflib.get_close_matches(name, self._found, n=1)
        if near and name not in self._found and not ctx.resilient_parsing:
            ctx.fail(f"No such command {name!r}. Did you mean {near[0]!r}?")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rest, width = dict(self._found), max(map(len, self._found))
        sections = {
            title: [rest.pop(name) for name in names.split()] for title, names in _SECTIONS.items()
        }
        for title, commands in (*sections.items(), ("Other", rest.values())):
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{c.name:{width}}", c.get_short_help_str(sys.maxsize)) for c in commands]
                )

    def main(self, *args: Any, **options: Any) -> Any:
        # Tables and help have Greek letters, which a stream such as Windows' cp1252 lacks.
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        return super().main(*args, **options)

    def invoke(self, ctx: click.Context) -> Any:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            try:
                with explaining_lack_of_memory():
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

    Results are tables on a terminal and JSON anywhere else. `histforge COMMAND -h` lists a
    command's options.

    \b
      histforge limit workspace.json -p signal.json
      histforge scan archive.tar.gz yields.csv --limits --plot exclusion.pdf
      histforge counting -s 6 -b 35 -u 6 -n 33 | histforge limit
    """
