"""The commands that test a hypothesis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

import histforge as hf
from histforge.cli.ensembles import calculator_options, expected_option
from histforge.cli.measuring import plots
from histforge.cli.options import Command, conventional_option, numbers, search_option, takes_model
from histforge.cli.output import prints_result
from histforge.result import Result

_calculator = calculator_options("plot", "workers", "scheduler")


def _statistic(*names: str) -> Callable[[Command], Command]:
    return click.option(
        "--test-stat",
        "statistic",
        type=click.Choice([*names, "lep", "tevatron"]),
        default=names[0],
        help="The last two need toys.",
        show_default=True,
    )


@click.command()
@prints_result
@plots("distributions")
@takes_model
@click.option("--test-poi", "mu", default=1.0, help="The signal strength.", show_default=True)
@_statistic("qtilde", "q")
@expected_option
@search_option
@conventional_option
@_calculator
def cls(model: hf.Model, **options: Any) -> Result:
    """Compute CLs and its expected band."""
    return hf.cls(model, **options)


@click.command()
@prints_result
@takes_model
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@click.option("--quantiles", callback=numbers, help="Of the band, with commas. [default: exact σ]")
@_statistic("qtilde", "q")
@expected_option
@search_option
@conventional_option
@_calculator
@click.option("--precision", type=float, help="The relative error from toys. [default: 0.05]")
@click.option("--max-toys", type=int, help="Where the search with toys stops regardless.")
def limit(model: hf.Model, **options: Any) -> Result:
    """Compute upper limits on the signal strength."""
    return hf.upper_limit(model, **options)


@click.command()
@prints_result
@plots("distributions")
@takes_model
@click.option("--test-poi", "mu", default=1.0, help="The signal that the expected Z assumes.")
@_statistic("q0")
@expected_option
@search_option
@conventional_option
@_calculator
def p0(model: hf.Model, **options: Any) -> Result:
    """Compute the p-value and significance of an excess."""
    return hf.discovery(model, **options)


COMMANDS = [cls, limit, p0]
