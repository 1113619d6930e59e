"""The commands that look at a workspace without fitting it."""

from __future__ import annotations

import click

import histforge as hf
from histforge.cli.options import takes_workspace
from histforge.cli.output import prints_result
from histforge.result import Result


@click.command()
@prints_result
@takes_workspace
def inspect(workspace: hf.Workspace, measurement: str | None, poi: str | None) -> Result:
    """List the channels, samples and parameters."""
    return hf.inspect(workspace, measurement, poi)


@click.command()
@takes_workspace
def validate(workspace: hf.Workspace, measurement: str | None, poi: str | None) -> None:
    """Report every problem of a workspace, with no fit."""
    workspace.validate(measurement, poi)
    click.echo(f"{workspace.reading.file}: valid", err=True)


COMMANDS = [inspect, validate]
