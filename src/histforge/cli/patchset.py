"""The commands on patchsets, with pyhf's flags and output."""

from __future__ import annotations

import click

import histforge as hf
from histforge.cli.edit import emit
from histforge.cli.output import output_file_option, write_json

_background = click.argument("background", default="-")
_patchset = click.argument("source", metavar="[PATCHSET]", default="-")
_name = click.option("--name", required=True, help="The point of the patchset.")


@click.group()
def patchset() -> None:
    """List, extract, verify and apply the points of a patchset."""


@patchset.command()
@_patchset
@_name
@click.option("--with-metadata/--without-metadata", help="Add the point's and the set's metadata.")
@output_file_option
def extract(source: str, name: str, with_metadata: bool, output_file: str | None) -> None:
    """Print one point's JSON Patch."""
    points = hf.load_patchset(source)
    operations = points[name].operations
    (own,) = (e["metadata"] for e in points.document["patches"] if e["metadata"]["name"] == name)
    described = {"metadata": own | points.document["metadata"], "patch": operations}
    write_json(described if with_metadata else operations, output_file)


@patchset.command()
@_background
@_patchset
@_name
@click.option("--verify/--no-verify", default=True, help="Check the patchset's digest.")
@output_file_option
def apply(background: str, source: str, name: str, verify: bool, output_file: str | None) -> None:
    """Print the background workspace with one point's signal."""
    emit(hf.load(background).patch(hf.load_patchset(source)[name], verify=verify), output_file)


@patchset.command()
@_background
@_patchset
def verify(background: str, source: str) -> None:
    """Check that a patchset was made for a workspace."""
    workspace, points = hf.load(background), hf.load_patchset(source)
    workspace.verify(points.digests, points.file)
    click.echo("All good.")


@patchset.command()
@_patchset
def inspect(source: str) -> None:
    """List the names of the points."""
    names = [point.name for point in hf.load_patchset(source)]
    # Scripts skip these four lines of pyhf's to get at the names.
    click.echo("\n".join(["", f"    {len(names)} patches found in Patchset", "-" * 33, "", *names]))


COMMANDS = [patchset]
