"""The options that the commands for intervals and diagnostics share."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

import click

import histforge as hf
from histforge.cli.options import Command, search_option, takes_model
from histforge.cli.output import check_output, writable
from histforge.errors import is_out_of_memory
from histforge.extras import require
from histforge.formats.output import replacing

_PICTURES = (".pdf", ".png", ".svg", ".eps", ".jpg")


def measures(command: Command) -> Command:
    """Pass a command the `model` and `global_search`."""

    @click.option(
        "--asimov", type=float, metavar="MU", help="Use pre-fit Asimov data with this signal."
    )
    @wraps(command)
    def bounded(model: hf.Model, asimov: float | None, **options: Any) -> Any:
        if asimov is not None:
            model = model.with_data(hf.asimov_data(model, asimov, expected="prefit"))
        return command(model=model, **options)

    return takes_model(search_option(bounded))


def parameter_option(text: str, default: str | None = None) -> Callable[[Command], Command]:
    """Return the option that chooses `parameters`."""
    return click.option(
        "-P",
        "--parameter",
        "parameters",
        multiple=True,
        callback=lambda _, __, values: values or default,
        help=f"A name, group or pattern; repeatable. [default: {text}]",
    )


def plots(draw: str | Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Give a command --plot, which draws its result by a function, or by that name in `hf.plot`."""

    def decorate(command: Command) -> Command:
        @click.option(
            "--plot",
            type=click.Path(dir_okay=False),
            callback=writable,
            help="Draw to a PDF, PNG or SVG.",
        )
        @wraps(command)
        def drawing(plot: str | None, **options: Any) -> Any:
            if plot is None:
                return command(**options)
            if Path(plot).suffix.lower() not in _PICTURES:
                raise click.BadParameter(f"end it in {', '.join(_PICTURES)}", param_hint="--plot")
            prepare_drawing(plot, "--plot")
            result = command(**options)
            # The result is printed or written first, so that a failed plot cannot lose it.
            click.get_current_context().call_on_close(partial(_save_plot, draw, result, plot))
            return result

        return drawing

    return decorate


def prepare_drawing(path: str, option: str) -> None:
    """Find out before any fit whether a file can be drawn, and keep windows shut."""
    check_output(path, option)
    require("matplotlib", "plot").use("agg")


def _save_plot(draw: str | Callable[[Any], Any], result: Any, path: str) -> None:
    try:
        figure = (getattr(hf.plot, draw) if isinstance(draw, str) else draw)(result).figure
        with replacing(path) as draft:
            figure.savefig(draft, dpi=150, format=Path(path).suffix[1:].lower())
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise click.ClickException(f"The plot {path} was not drawn: {error}") from None
    require("matplotlib.pyplot", "plot").close(figure)
