"""The command for Bayesian limits and intervals."""

from __future__ import annotations

from typing import Any

import click

import histforge as hf
from histforge.cli.measuring import plots
from histforge.cli.options import takes_model
from histforge.cli.output import prints_result
from histforge.result import Result


def _range(_: click.Context, __: click.Parameter, text: str | None) -> tuple[Any, Any] | None:
    if text is None:
        return None
    try:
        low, high = (float(end) if end else None for end in text.replace(",", ":").split(":"))
    except ValueError:
        raise click.BadParameter("write LOW:HIGH, such as 0:20; an end may be empty") from None
    return low, high


@click.command()
@prints_result
@plots("posterior")
@takes_model
@click.option("--cl", default=0.95, help="The probability in the limit.", show_default=True)
@click.option(
    "--prior",
    default="flat",
    help="flat, jeffreys, reference, or a formula such as '1/sqrt(x)'.",
    show_default=True,
)
@click.option("--prior-range", callback=_range, metavar="LOW:HIGH", help="[default: 0 upwards]")
@click.option("--effective-samples", default=10_000, help="Of the POI.", show_default=True)
@click.option("--chains", type=int, help="[default: one per 64 effective samples]")
@click.option("--max-draws", default=4000, help="Per chain, before giving up.", show_default=True)
@click.option("--seed", default=0, show_default=True)
def bayes(model: hf.Model, **options: Any) -> Result:
    """Compute a Bayesian upper limit and credible intervals."""
    return hf.posterior(model, **options)


COMMANDS = [bayes]
