"""The commands that change a workspace's format."""

from __future__ import annotations

from pathlib import Path

import click

import histforge as hf
from histforge.cli.edit import emit
from histforge.cli.options import takes_workspace
from histforge.cli.output import output_file_option


@click.command()
@takes_workspace
@click.option("--to", required=True, type=click.Choice(["pyhf", "hs3", "xml"]))
@click.option(
    "--approximate",
    multiple=True,
    metavar="NAME[,NAME]",
    help="Accept mc-statistics, interpolation, constraints, floors or bounds; repeatable.",
)
@output_file_option
@click.option("--output-dir", type=click.Path(file_okay=False), help="The folder for XML.")
def convert(
    workspace: hf.Workspace,
    measurement: str | None,
    poi: str | None,
    to: str,
    approximate: tuple[str, ...],
    output_file: str | None,
    output_dir: str | None,
) -> None:
    """Write the same model in another format."""
    if to == "xml" and output_file:
        raise click.UsageError("XML is several files: give --output-dir, not --output-file")
    names = [name.strip() for item in approximate for name in item.split(",")]
    converted = hf.convert(
        workspace, to, approximate=names, measurement=measurement, poi=poi, folder=output_dir
    )
    if to == "xml":
        click.echo(f"Wrote {converted.reading.file}", err=True)
    else:
        emit(converted, output_file)


@click.command()
@click.argument("xml")
@click.option("--basedir", help="Where the paths in the XML start from.")
@click.option(
    "-v",
    "--mount",
    multiple=True,
    metavar="HERE:THERE",
    help="A folder here that stands for one that the XML names; repeatable.",
)
@click.option("--measurement", help="The only measurement to keep.")
@output_file_option
# There is no progress bar to hide, and a workspace that is not valid is never written.
@click.option("--track-progress/--hide-progress", hidden=True, expose_value=False)
@click.option("--validation-as-error/--validation-as-warning", hidden=True, expose_value=False)
def xml2json(
    xml: str,
    basedir: str | None,
    mount: tuple[str, ...],
    measurement: str | None,
    output_file: str | None,
) -> None:
    """Convert HistFactory XML to pyhf JSON.

    Each approximation that this needs is named on stderr.
    """
    from histforge.formats.text import name_of, read_bytes
    from histforge.formats.xml import read_xml
    from histforge.workspace.convert import nearest_pyhf

    if any(item.count(":") != 1 for item in mount):
        raise click.BadParameter("write HERE:THERE", param_hint="--mount")
    mounts = {item.split(":")[1]: item.split(":")[0] for item in mount}
    reading = read_xml(read_bytes(xml), name_of(xml), basedir, mounts=mounts, gaussian_terms=True)
    emit(nearest_pyhf(hf.Workspace(reading), measurement), output_file)


@click.command()
@takes_workspace
@click.option("--output-dir", default=".", type=click.Path(file_okay=False), show_default=True)
@click.option("--specroot", default="config", show_default=True, help="The channels' subfolder.")
@click.option("--dataroot", default="data", show_default=True, help="The histograms' subfolder.")
@click.option("--resultprefix", default="FitConfig", show_default=True, help="The files' stem.")
def json2xml(
    workspace: hf.Workspace,
    measurement: str | None,
    poi: str | None,
    output_dir: str,
    specroot: str,
    dataroot: str,
    resultprefix: str,
) -> None:
    """Convert a workspace to HistFactory XML.

    Each approximation that this needs is named on stderr.
    """
    from histforge.formats.xml import Layout
    from histforge.workspace.convert import write_nearest_xml

    layout = Layout(Path(output_dir), specroot, dataroot, resultprefix, from_working_folder=True)
    write_nearest_xml(workspace, layout, measurement, poi)


COMMANDS = [convert, json2xml, xml2json]
