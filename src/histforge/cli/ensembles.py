"""The commands that always use toys, and the options of all that can."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any

import click
from click.core import ParameterSource

import histforge as hf
from histforge.cli.measuring import measures, parameter_option, plots
from histforge.cli.options import (
    Command,
    Source,
    device_option,
    floor_option,
    interpolation_option,
    numbers,
    region_option,
    search_option,
    takes_source,
)
from histforge.cli.output import prints_result
from histforge.result import Result


def toy_options(
    count_help: str, count: int | None = None, where: bool = True
) -> Callable[[Command], Command]:
    """Return what adds `toys` and `seed`, and if `where`, `workers` and `scheduler`."""
    options = (
        click.option("--scheduler", metavar="ADDRESS", help="Fit the toys on this Dask cluster."),
        click.option("--workers", type=int, help="Processes for the toys. [default: as needed]"),
        click.option("--seed", default=0, help="Of the toys.", show_default=True),
        click.option(
            "--ntoys", "toys", type=int, default=count, help=count_help, show_default=True
        ),
    )

    def decorate(command: Command) -> Command:
        for option in options if where else options[2:]:
            command = option(command)
        return command

    return decorate


def calculator_options(*for_toys: str) -> Callable[[Command], Command]:
    """Return what adds --calctype, and refuses the options of toys where there are none.

    Args:
        for_toys: Which of "plot", "workers" and "scheduler" are options of toys in this command.
    """
    names = ("toys", "seed", "precision", "max_toys", *for_toys)

    def decorate(command: Command) -> Command:
        @wraps(command)
        def choosing(**options: Any) -> Any:
            context, calctype = click.get_current_context(), options["calctype"]
            if calctype == "asymptotics" or (calctype == "auto" and options["toys"] is None):
                for option in context.command.params:
                    source = context.get_parameter_source(option.name or "")
                    if option.name in names and source is not ParameterSource.DEFAULT:
                        raise click.UsageError(f"{option.opts[0]} needs --calctype toybased")
            return command(**options)

        calctype = click.option(
            "--calctype",
            type=click.Choice(["auto", "asymptotics", "toybased"]),
            default="auto",
            help="auto uses the formulae unless nearly empty bins matter, or --ntoys is given.",
            show_default=True,
        )
        text = "Toys per hypothesis; in a scan, the most that a point gets. [default: 2000]"
        return calctype(toy_options(text, where="workers" in for_toys)(choosing))

    return decorate


expected_option = click.option(
    "--expected",
    type=click.Choice(["postfit", "prefit"]),
    default="postfit",
    help="Whether expected values use the background fitted to the data.",
)


def _ranges(_: click.Context, __: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    parts = (item.rpartition("=") for item in items)
    try:
        return {name: [float(end) for end in ends.split(":")] for name, _, ends in parts}
    except ValueError:
        raise click.BadParameter("write NAME=LOW:HIGH") from None


@click.command("feldman-cousins")
@prints_result
@plots("belt")
@measures
@parameter_option("the POI")
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@click.option(
    "--range", "ranges", multiple=True, metavar="NAME=LOW:HIGH", callback=_ranges, help="To test."
)
@click.option("--points", default=15, help="Of the first grid, per axis.", show_default=True)
@toy_options("Toys at each point.", 2000)
def feldman_cousins(model: hf.Model, **options: Any) -> Result:
    """Compute a Feldman–Cousins interval or region."""
    return hf.feldman_cousins(model, **options)


def _draw_injection(result: Any) -> Any:
    from histforge.plot.common import new_figure

    axes = new_figure(15, 4.5).subplots(1, 3)
    for ax, show in zip(axes, ("bias", "pulls", "coverage"), strict=True):
        hf.plot.injection(result, ax, show=show)  # type: ignore[arg-type]
    return axes[0]


@click.command()
@prints_result
@plots(_draw_injection)
@measures
@click.option(
    "--inject", "mu", default="0,1,2", callback=numbers, help="Signal strengths.", show_default=True
)
@click.option("--cl", type=float, help="Of the intervals whose coverage is found. [default: 1σ]")
@click.option("--truth", metavar="WORKSPACE", help="Draw the toys from another workspace.")
@expected_option
@toy_options("Toys at each strength.", 1000)
def injection(model: hf.Model, cl: float | None, truth: str | None, **options: Any) -> Result:
    """Measure the bias and coverage with a known signal."""
    if cl is not None:
        options["cl"] = cl
    if truth is not None:
        given = click.get_current_context().params
        workspace = hf.load(truth, basedir=given["basedir"], mass=given["mass"])
        options["truth"] = workspace.compile(
            *(given[name] for name in ("measurement", "poi", "device")),
            interpolation=given["interpolation"],
            floor=given["floor"],
            mask=given["mask"],
        )
    return hf.injection_test(model, **options)


@click.command("look-elsewhere")
@prints_result
@plots("distributions")
@click.argument("workspace")
@click.argument("signals", nargs=-1, required=True)
@click.option("-p", "--patch", multiple=True, help="A JSON Patch for every signal; repeatable.")
@click.option("--name", "names", multiple=True, help="Look only at this point; repeatable.")
@region_option
@takes_source
@interpolation_option
@floor_option
@device_option
@click.option(
    "--method",
    type=click.Choice(["toys", "upcrossings"]),
    default="toys",
    help="Count toys with a larger excess, or extrapolate along one parameter.",
)
@click.option("--level", default=0.5, help="Where q0 upcrossings count.", show_default=True)
@search_option
@toy_options("Background toys. [default: 1000, or 200 for upcrossings]")
def look_elsewhere(
    source: Source, signals: tuple[str, ...], names: tuple[str, ...], **options: Any
) -> Result:
    """Compute the global significance of the largest excess.

    SIGNALS are as for `scan`.
    """
    loaded = source.load(options.pop("region"))
    keys = ("measurement", "poi", "device", "verify", "interpolation", "floor")
    preparation = {key: options.pop(key) for key in keys}
    background = hf.prepare(loaded, patches=options.pop("patch"), **preparation)
    points = hf.load_signals(*signals)
    chosen = points.select(names) if names else points
    return hf.look_elsewhere(background, chosen, **options)


COMMANDS = [feldman_cousins, injection, look_elsewhere]
