"""The commands that test a hypothesis."""

from __future__ import annotations

from typing import Any

import click

import histforge as hf
from histforge.cli.options import numbers, search_option, takes_model
from histforge.cli.output import prints_result
from histforge.result import Result

_statistic = click.option(
    "--test-stat", "statistic", type=click.Choice(["qtilde", "q"]), default="qtilde"
)
_expected = click.option(
    "--expected",
    type=click.Choice(["postfit", "prefit"]),
    default="postfit",
    help="Whether expected values use the background fitted to the data.",
)


@click.command()
@prints_result
@takes_model
@click.option("--test-poi", "mu", default=1.0, help="The signal strength.", show_default=True)
@_statistic
@_expected
@search_option
def cls(model: hf.Model, **options: Any) -> Result:
    """Compute CLs and its expected band."""
    return hf.cls(model, **options)


@click.command()
@prints_result
@takes_model
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@click.option("--quantiles", callback=numbers, help="Of the band, with commas. [default: exact σ]")
@_statistic
@_expected
@search_option
def limit(model: hf.Model, **options: Any) -> Result:
    """Compute upper limits on the signal strength."""
    return hf.upper_limit(model, **options)


@click.command()
@prints_result
@takes_model
@click.option("--test-poi", "mu", default=1.0, help="The signal that the expected Z assumes.")
@_expected
@search_option
def p0(model: hf.Model, **options: Any) -> Result:
    """Compute the p-value and significance of an excess."""
    return hf.discovery(model, **options)


COMMANDS = [cls, limit, p0]
