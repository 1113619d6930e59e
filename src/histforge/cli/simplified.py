"""The commands that make simplified likelihoods."""

from __future__ import annotations

from typing import Any

import click

import histforge as hf
from histforge.cli.options import device_option, takes_workspace
from histforge.cli.output import output_file_option, prints_result, writable, write_json
from histforge.result import Result

_kind = click.option(
    "--kind",
    default="correlated_background",
    show_default=True,
    help="Or poisson, normal, multivariate_normal, uncorrelated_background, "
    "third_moment_expansion, effective_sigma.",
)


def _columns(flag: str) -> Any:
    return click.option(
        flag,
        multiple=True,
        metavar="[TABLE:]HEADER",
        callback=lambda _, __, names: names or None,
        help="Its column; repeat to add several up.",
    )


@click.command()
@prints_result
@takes_workspace
@_kind
@click.option(
    "--control-channel",
    "controls",
    multiple=True,
    help="A control region; repeatable. '' for none.",
)
@click.option(
    "--save",
    type=click.Path(dir_okay=False),
    callback=writable,
    help="Write the simplified model here.",
)
@click.option("--draws", default=2**12, help="Parameter vectors to draw.", show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@device_option
def simplify(controls: tuple[str, ...], save: str | None, **options: Any) -> Result:
    """Make a simplified likelihood, and compare its limits."""
    named = [name for name in controls if name] if controls else None
    result = hf.simplify(control_channels=named, **options)
    if save:
        write_json(result.workspace.to_dict(), save)
    return result


@click.command()
@click.argument("sources", nargs=-1, required=True)
@_kind
@_columns("--observations")
@_columns("--background")
@_columns("--signal")
@_columns("--third-moments")
@click.option("--covariance", metavar="TABLE", help="Its table.")
@click.option("--correlation", metavar="TABLE", help="Its table.")
@click.option("--convention", type=click.Choice(["histforge", "spey"]), default="histforge")
@output_file_option
def tables2json(
    sources: tuple[str, ...], convention: str, output_file: str | None, **options: Any
) -> None:
    """Make a simplified likelihood from HEPData's YAML tables."""
    document = hf.load_hepdata_tables(sources, **options) | {"convention": convention}
    write_json(hf.load(document).to_dict(), output_file)


COMMANDS = [simplify, tables2json]
