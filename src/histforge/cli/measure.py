"""The commands that measure parameters."""

from __future__ import annotations

from functools import wraps
from typing import Any

import click

import histforge as hf
from histforge.cli.options import Command, search_option, takes_model
from histforge.cli.output import prints_result
from histforge.result import Result


def measures(command: Command) -> Command:
    """Pass a command the `model`, `global_search`, and the `bounds` that --bound made physical."""

    @wraps(command)
    def bounded(model: hf.Model, **options: Any) -> Any:
        bounds = {
            model.names[column]: (float(model.low[0, column]), float(model.high[0, column]))
            for name in click.get_current_context().params["bound"]
            for column in model.columns(name)
        }
        return command(model=model, bounds=bounds, **options)

    return takes_model(search_option(bounded))


def parameter_option(text: str) -> Command:
    """Return the option that chooses parameters, which gives None if it is absent."""
    return click.option(
        "-P", "--parameter", "parameters", multiple=True, callback=_or_none, help=text
    )


def _or_none(_: click.Context, __: click.Parameter, values: tuple[Any, ...]) -> Any:
    return values or None


@click.command()
@prints_result
@measures
@parameter_option("A name, group or pattern; repeatable. [default: the POI]")
@click.option("--cl", type=float, help="The confidence level. [default: 1σ]")
def interval(model: hf.Model, cl: float | None, **options: Any) -> Result:
    """Compute profile-likelihood intervals."""
    return hf.interval(model, **options, **({} if cl is None else {"cl": cl}))


COMMANDS = [interval]
