"""The commands of reinterpretation: from a HEPData archive to an exclusion plot."""

from __future__ import annotations

import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

import histforge as hf
from histforge.cli.ensembles import calculator_options
from histforge.cli.measuring import plots
from histforge.cli.options import (
    Command,
    Source,
    conventional_option,
    device_option,
    floor_option,
    interpolation_option,
    numbers,
    region_option,
    search_option,
    takes_source,
)
from histforge.cli.output import (
    check_output,
    output_file_option,
    print_table,
    printed_instead,
    prints_result,
    wants_json,
    write_json,
    write_text,
)
from histforge.errors import OutputError
from histforge.result import Result, Table

_APPROVED_HOSTS = ("doi.org", "www.hepdata.net")
_PLANE_KEYS = ("x_axis", "y_axis", "where", "colour")

_as_json = click.option("--json/--table", "as_json", default=None, help="The form of the output.")
_drop = click.option(
    "--drop", "--mask", "drop", multiple=True, metavar="CHANNEL", help="Leave a channel out."
)
_overwrite = click.option("--overwrite", is_flag=True, help="Replace files with other content.")
_norm = click.option(
    "--norm-uncertainty", default=0.0, help="For yields, a relative uncertainty on all bins."
)


def _plane_options(command: Command) -> Command:
    """Add the options that only a plot reads, through `_plane`."""
    for flag, settings in (
        ("--colour", {"is_flag": True, "help": "Show the observed limit as a colour."}),
        ("--where", {"multiple": True, "metavar": "LABEL=VALUE", "help": "Hold a third value."}),
        ("--y-axis", {"default": "1", "help": "The label or position of the plot's y."}),
        ("--x-axis", {"default": "0", "help": "The label or position of the plot's x."}),
    ):
        command = click.option(flag, **settings)(command)
    return command


@click.command()
@click.argument("workspace")
@click.argument("signals", nargs=-1)
@click.option("--limits", is_flag=True, help="Also find upper limits.")
@click.option("--test-poi", "mu", default=1.0, help="The signal strength.", show_default=True)
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@click.option("--quantiles", callback=numbers, help="Of the band of limits, with commas.")
@click.option("--test-stat", "statistic", type=click.Choice(["qtilde", "q"]), default="qtilde")
@click.option("--expected", type=click.Choice(["postfit", "prefit"]), default="postfit")
@search_option
@conventional_option
@calculator_options()
@click.option(
    "--region",
    multiple=True,
    help="A workspace of the archive. With several, or 'best', each point gets its best expected.",
)
@click.option("--patchset", multiple=True, help="One more source of signals.")
@click.option("--name", "names", multiple=True, help="Scan only this point; repeatable.")
@click.option("-p", "--patch", "patches", multiple=True, help="A JSON Patch for every point.")
@_drop
@_norm
@click.option("--cross-sections", metavar="FILE", help="Give limits on these; JSON or CSV.")
@takes_source
@interpolation_option
@floor_option
@device_option
@click.option("--workers", type=int, help="Local processes. [default: one per core]")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask scheduler.")
@click.option("--batch-size", type=int, help="How many points are fitted together.")
@click.option("--progress/--no-progress", default=None, help="[default: on a terminal]")
@click.option("-o", "--output-file", "output", help="A JSON or CSV file, from which it resumes.")
@click.option("--overwrite", is_flag=True, help="Discard stored results that are not replaced.")
@_as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@plots(lambda result: _draw(result))
@_plane_options
def scan(
    source: Source,
    signals: tuple[str, ...],
    patchset: tuple[str, ...],
    region: tuple[str, ...],
    norm_uncertainty: float,
    as_json: bool | None,
    as_csv: bool,
    **options: Any,
) -> hf.Scan:
    """Test many signals on one background.

    WORKSPACE is a file, or an archive with its signals: a tar, a zip, a folder or a DOI.
    SIGNALS are patchsets, patch files, folders of them, or JSON or CSV tables of yields.
    """
    _plane()
    options = {key: value for key, value in options.items() if key not in _PLANE_KEYS}
    sources = (*signals, *patchset)
    if norm_uncertainty and not sources:
        raise click.UsageError("--norm-uncertainty needs a table of yields")
    unwritten = None
    try:
        result = hf.scan(
            source.path if source.is_archive else source.load(),
            hf.load_signals(*sources, norm_uncertainty=norm_uncertainty) if sources else None,
            region=region[0] if len(region) == 1 else region or None,
            **options,
        )
    except OutputError as error:
        if error.result is None:
            raise
        result, unwritten = error.result, error
    if as_csv:
        write_text(result.to_csv())
    elif unwritten or (wants_json(as_json) and not options["output"]):
        write_json(result.to_list())
    elif not wants_json(as_json):
        print_table(result.table()._replace(notes=()))
    for note in result.notes:
        click.echo(f"Note: {note}", err=True)
    if unwritten:
        raise printed_instead(unwritten)
    if len(result.failed) == len(result):
        raise click.ClickException("No point has a result.")
    return result


@click.command()
@prints_result
@plots(lambda _: _draw(click.get_current_context().obj))
@click.argument("scan_file", metavar="SCAN", default="-")
@click.option("--cl", default=0.95, help="The confidence level.", show_default=True)
@_plane_options
def exclusion(scan_file: str, cl: float, **_: Any) -> Result:
    """Find or draw the exclusion contours of a scan's JSON."""
    result = click.get_current_context().obj = hf.load_scan(scan_file)
    return hf.contours(result, cl=cl, **_plane())


@click.command()
@prints_result
@click.argument("archive")
def regions(archive: str) -> Result:
    """List the workspaces and signals of an archive.

    ARCHIVE is a tar, a zip, a folder or a DOI.
    """
    return hf.open_archive(archive)


@click.command()
@click.argument("workspace", default="-")
@region_option
@_drop
@takes_source
@_as_json
@click.option("--csv", "as_csv", is_flag=True, help="Print a table of yields to fill in.")
def bins(source: Source, as_json: bool | None, as_csv: bool, **options: Any) -> None:
    """List the channels and bins that a signal's yields fill."""
    from histforge.scanning.headings import headings_of
    from histforge.scanning.spreadsheet import write_csv
    from histforge.scanning.yields import bins_of

    spec = source.load(options["region"]).reading.spec(options["measurement"], options["poi"])
    spec = spec.without(options["drop"])
    headings = headings_of(bins_of(spec))
    if as_csv:
        write_text(write_csv([["name", *headings], ["signal", *[0] * len(headings)]]))
    elif wants_json(as_json):
        write_json([{"channel": name, "bins": count} for name, count in bins_of(spec).items()])
    else:
        rows = [
            (count, float(sum(sample.nominal[index] for sample in samples)))
            for channel in spec.channels
            for samples in [[each for each in channel.samples if spec.poi not in each.parameters]]
            for index, count in enumerate(channel.observed)
        ]
        named = [(heading, *row) for heading, row in zip(headings, rows, strict=True)]
        print_table(Table("Bins", ("column", "observed", "nominal background"), named))


@click.command("make-patchset")
@click.argument("workspace")
@click.argument("signals", nargs=-1, required=True)
@region_option
@_drop
@_norm
@click.option("--description", default="Signals given as yields")
@click.option("--hepdata", default="ins0000000", help="The record, which the format requires.")
@takes_source
@output_file_option
def make_patchset(source: Source, signals: tuple[str, ...], **options: Any) -> None:
    """Write yields or loose patches as a patchset."""
    check_output(options["output_file"])
    loaded = hf.load_signals(*signals, norm_uncertainty=options["norm_uncertainty"])
    keys = ("description", "hepdata", "measurement", "poi", "drop")
    patchset = loaded.to_patchset(
        source.load(options["region"]), **{key: options[key] for key in keys}
    )
    write_json(patchset.document, options["output_file"])


@click.command()
@click.argument("doi")
@click.argument("folder", required=False)
@click.option("--cache", help="[default: $HISTFORGE_CACHE, or the user's cache folder]")
@click.option("--refresh", is_flag=True, help="Download again what is cached.")
@_overwrite
def download(doi: str, folder: str | None, **options: Any) -> None:
    """Download and unpack a HEPData archive.

    DOI may be a web address too. The folder is printed.
    """
    click.echo(hf.download(doi, folder, **options))


@click.group()
def contrib() -> None:
    """Commands under the names that pyhf gives them."""


@contrib.command("download")
@click.argument("archive_url")
@click.argument("output_directory", type=click.Path(path_type=Path))
@click.option("-v", "--verbose", is_flag=True, help="List the files.")
@click.option("-f", "--force", is_flag=True, help="Allow hosts other than HEPData and doi.org.")
@click.option("-c", "--compress", is_flag=True, help="Save the archive as it is, not unpacked.")
@_overwrite
def contrib_download(
    archive_url: str, output_directory: Path, verbose: bool, force: bool, **options: Any
) -> None:
    """Download a HEPData archive, with the arguments and the layout of pyhf's command."""
    from histforge.workspace.download import fetch, is_doi
    from histforge.workspace.packed import read_files, write_files

    if not (force or is_doi(archive_url) or urlsplit(archive_url).hostname in _APPROVED_HOSTS):
        cause = f"{archive_url!r} is not at {' or '.join(_APPROVED_HOSTS)}"
        raise hf.InputError.of(cause, "Pass --force to download it anyway")
    archive, folder = fetch(archive_url), output_directory
    if options["compress"]:
        files, folder = {folder.name: archive.read_bytes()}, folder.parent
    else:
        files = read_files(archive, keep_top=not zipfile.is_zipfile(archive))
    write_files(files, folder, overwrite=options["overwrite"])
    for name in files if verbose else ():
        click.echo(folder / name)


def _plane() -> dict[str, Any]:
    options = click.get_current_context().params
    where: dict[str, float | str] = {}
    for item in options["where"]:
        label, _, value = item.rpartition("=")
        if not label:
            raise click.BadParameter("write LABEL=VALUE", param_hint="--where")
        try:
            where[label] = float(value)
        except ValueError:
            where[label] = value
    return {"x": options["x_axis"], "y": options["y_axis"], "where": where}


def _draw(result: hf.Scan) -> Any:
    options = click.get_current_context().params
    return hf.plot.exclusion(result, cl=options["cl"], colour=options["colour"], **_plane())


COMMANDS = [scan, exclusion, regions, bins, make_patchset, download, contrib]
