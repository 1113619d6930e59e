"""The commands that diagnose a fit."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import click

import histforge as hf
from histforge.cli.measuring import measures, parameter_option, plots, prepare_drawing
from histforge.cli.output import prints_result, writable, write_text
from histforge.result import Result

_toys = click.option(
    "--ntoys", "toys", type=click.IntRange(1), help="Take the goodness of fit from toys."
)
_seed = click.option("--seed", type=click.IntRange(0), default=0, show_default=True)


@click.command()
@prints_result
@plots("pulls")
@measures
def pulls(model: hf.Model, **options: Any) -> Result:
    """Show how the fit pulls and constrains each parameter."""
    return hf.pulls(model, **options)


@click.command()
@prints_result
@plots("correlations")
@measures
@parameter_option("all", "*")
def correlations(model: hf.Model, **options: Any) -> Result:
    """Compute the correlations between the parameters."""
    return hf.correlations(model, **options)


@click.command()
@prints_result
@plots(lambda result: hf.plot.channels(result) if result.by_bin else hf.plot.yields(result)[0])
@measures
@click.option("--prefit", is_flag=True, help="Before the fit.")
@click.option("--by-bin", is_flag=True, help="List and draw every bin, not sums over channels.")
@click.option("--channel", "channels", multiple=True, help="Show only this one; repeatable.")
def yields(
    model: hf.Model, prefit: bool, by_bin: bool, channels: tuple[str, ...], **options: Any
) -> Result:
    """Compute the expected yields and their uncertainties."""
    result = hf.yields(model, "prefit" if prefit else "postfit", **options)
    shown = {name: result[name] for name in channels} or result.channels
    return replace(result, channels=shown, by_bin=by_bin)


@click.command()
@prints_result
@plots("ranking")
@measures
@parameter_option("all", "*")
@click.option(
    "--method",
    type=click.Choice(["refit", "profile", "covariance"]),
    default="refit",
    help="Refit at ± the Hessian error or at the profile interval's ends, or do not refit.",
)
@click.option("--prefit", is_flag=True, help="Also move each by the width of its constraint.")
def ranking(model: hf.Model, **options: Any) -> Result:
    """Rank the nuisance parameters by their impact on the POI."""
    return hf.ranking(model, **options)


@click.command()
@prints_result
@plots("breakdown")
@measures
@click.option("--group", multiple=True, metavar="NAME=PATTERN,...", help="A group; repeatable.")
@click.option("--method", type=click.Choice(["refit", "covariance"]), default="refit")
@click.option("--sequential", is_flag=True, help="Keep each group held for those after it.")
def breakdown(model: hf.Model, group: tuple[str, ...], **options: Any) -> Result:
    """Split the POI's uncertainty by its sources."""
    groups: dict[str, list[str]] = {}
    for item in group:
        name, _, patterns = item.partition("=")
        groups.setdefault(name, []).extend(part.strip() for part in (patterns or name).split(","))
    return hf.breakdown(model, groups or None, **options)


@click.command()
@prints_result
@plots("goodness_of_fit")
@measures
@_toys
@_seed
@click.option("--workers", type=int, help="Processes for the toys. [default: as needed]")
def gof(model: hf.Model, **options: Any) -> Result:
    """Compute the saturated goodness of fit."""
    return hf.goodness_of_fit(model, **options)


@click.command()
@measures
@click.option(
    "-o", "--output-file", type=click.Path(dir_okay=False), default="report.html", callback=writable
)
@click.option("--title", help="[default: the workspace's file and point]")
@_toys
@_seed
def report(model: hf.Model, output_file: str, title: str | None, **options: Any) -> None:
    """Write the plots and tables of a fit as one HTML page."""
    prepare_drawing(output_file, "--output-file")
    given = click.get_current_context().params
    files = [Path(name) for name in (given["workspace"], *given["patch"]) if name != "-"]
    names = [file.name for file in files] + [given["name"]] * bool(given["name"])
    page = hf.report(model, title=title or " + ".join(names) or "Fit report", **options)
    write_text(page, output_file)
    click.echo(f"Wrote {output_file}", err=True)


COMMANDS = [pulls, correlations, yields, ranking, breakdown, gof, report]
