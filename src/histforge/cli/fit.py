"""The command that fits."""

from __future__ import annotations

import click

import histforge as hf
from histforge.cli.options import search_option, takes_model
from histforge.cli.output import prints_result
from histforge.result import Result


@click.command()
@prints_result
@takes_model
@search_option
# pyhf needs this flag to print twice_nll, which is always printed here.
@click.option("--value", is_flag=True, hidden=True, expose_value=False)
def fit(model: hf.Model, global_search: bool) -> Result:
    """Find the best fit and its uncertainties."""
    return hf.fit(model, global_search=global_search)


COMMANDS = [fit]
