"""The commands that measure parameters."""

from __future__ import annotations

from typing import Any

import click

import histforge as hf
from histforge.cli.ensembles import calculator_options
from histforge.cli.measuring import measures, parameter_option, plots
from histforge.cli.options import conventional_option, numbers, search_option, takes_model
from histforge.cli.output import prints_result
from histforge.result import Result


@click.command()
@prints_result
@measures
@parameter_option("the POI")
@click.option("--cl", type=float, help="The confidence level. [default: 1σ]")
def interval(model: hf.Model, cl: float | None, **options: Any) -> Result:
    """Compute profile-likelihood intervals."""
    options |= {} if cl is None else {"cl": cl}
    return hf.interval(model, **options)


@click.command("likelihood-scan")
@prints_result
@plots("likelihood_scan")
@measures
@parameter_option("the POI")
@click.option(
    "--range", "ranges", multiple=True, metavar="NAME=LOW:HIGH", help="[default: about ±3σ]"
)
@click.option("--points", type=int, help="Along each axis. [default: 41 in 1-D, 21 in 2-D]")
@click.option("--freeze", multiple=True, help="Hold these at their best fit, e.g. constrained.")
def likelihood_scan(model: hf.Model, ranges: tuple[str, ...], **options: Any) -> Result:
    """Scan the profile likelihood in one or two parameters."""
    try:
        pairs = (item.rsplit("=", 1) for item in ranges)
        ends = {name: tuple(map(float, text.split(":"))) for name, text in pairs}
    except ValueError:
        raise click.BadParameter("write NAME=LOW:HIGH", param_hint="--range") from None
    return hf.likelihood_scan(model, ranges=ends, **options)


@click.command("two-sided")
@prints_result
@measures
@click.option("--test-poi", "mu", type=float, help="The value to test. [default: 1]")
@click.option("--at", multiple=True, metavar="NAME=VALUE", help="Test other parameters instead.")
def two_sided(model: hf.Model, mu: float | None, at: tuple[str, ...], **options: Any) -> Result:
    """Test a value of one or more parameters against any other."""
    if at and mu is not None:
        raise click.UsageError("give either --test-poi or --at")
    try:
        point = {name: float(value) for name, value in (item.rsplit("=", 1) for item in at)}
    except ValueError:
        raise click.BadParameter("write NAME=VALUE", param_hint="--at") from None
    return hf.two_sided_test(model, point or (1.0 if mu is None else mu), **options)


@click.command("cls-curve")
@prints_result
@plots("cls_curve")
@takes_model
@click.option("--values", callback=numbers, help="Of the POI, with commas. [default: to the limit]")
@click.option("--points", default=41, help="Of the default grid.", show_default=True)
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@click.option("--test-stat", "statistic", type=click.Choice(["qtilde", "q"]), default="qtilde")
@click.option("--expected", type=click.Choice(["postfit", "prefit"]), default="postfit")
@search_option
@conventional_option
@calculator_options("workers", "scheduler")
def cls_curve(model: hf.Model, **options: Any) -> Result:
    """Compute CLs and its band as a function of the POI."""
    return hf.cls_curve(model, **options)


COMMANDS = [interval, likelihood_scan, two_sided, cls_curve]
