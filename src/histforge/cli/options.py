"""The options that every command on a workspace shares."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import click

import histforge as hf
from histforge.errors import suggest

Command = Callable[..., Any]


def _apply(command: Command, *decorators: Callable[[Command], Command]) -> Command:
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


class Source(NamedTuple):
    """The argument WORKSPACE, with the options that say how to read it."""

    path: str
    basedir: str | None
    mass: float | None
    with_card: tuple[str, ...]
    keyword_value: dict[str, str]
    split_signals: bool
    point: str | None

    @property
    def is_archive(self) -> bool:
        """Whether it is a tar, a zip, a folder or a DOI."""
        from histforge.workspace.archive import is_archive

        found = not self._has_card_options and is_archive(self.path)
        if found and self.point is not None:
            raise click.UsageError("--point is for one HS3 file: unpack the archive first")
        return found

    def load(self, region: str | None = None, signal: str | None = None) -> hf.Workspace:
        """Return the workspace: of an archive, the chosen region's, perhaps with one signal."""
        if self.is_archive:
            return self._from_archive(region, signal)
        if region is not None:
            raise click.UsageError("only an archive has regions: leave --region out")
        if signal is not None:
            raise click.UsageError("--patchset and --name go together, except with an archive")
        if not self._has_card_options:
            return hf.load(self.path, basedir=self.basedir, mass=self.mass, point=self.point)
        cards = hf.load_datacards(
            self.path,
            *self.with_card,
            mass=self.mass,
            basedir=self.basedir,
            split_signals=self.split_signals,
            keywords=self.keyword_value,
        )
        return hf.load(cards, point=self.point)

    @property
    def _has_card_options(self) -> bool:
        return bool(self.with_card or self.keyword_value or self.split_signals)

    def _from_archive(self, name: str | None, signal: str | None) -> hf.Workspace:
        archive = hf.open_archive(self.path)
        (region,) = archive.choose([name] if name else None, with_signals=signal is not None)
        workspace = region.workspace
        if signal is None:
            return workspace
        if isinstance(region.signals, hf.PatchSet):
            patch = region.signals[signal]
        else:
            files = {file.name: file for file in region.signals}
            if signal not in files:
                raise hf.InputError.of(
                    f"no point {signal!r}", suggest(signal, files), file=self.path
                )
            patch = files[signal].parse()
        given = click.get_current_context().params
        return workspace.patch(patch, verify=given["verify"], measurement=given.get("measurement"))


def takes_source(command: Command) -> Command:
    """Turn the argument `workspace` into a `source`, and add `measurement`, `poi` and `verify`."""

    @wraps(command)
    def gathering(workspace: str, **options: Any) -> Any:
        if workspace == "-" and (sys.stdin is None or sys.stdin.isatty()):
            raise click.UsageError("name a WORKSPACE, or pipe one in")
        reading = {name: options.pop(name) for name in Source._fields[1:]}
        return command(source=Source(workspace, **reading), **options)

    return _apply(
        gathering,
        click.option("--measurement", help="The measurement, or in HS3 the analysis, to use."),
        click.option("--point", help="The parameter point of an HS3 file to start from."),
        click.option("--poi", help="A parameter of interest in place of the file's."),
        click.option("--verify/--no-verify", default=True, help="Check a patchset's digest."),
        click.option("--basedir", help="Where the paths in XML or a datacard start from."),
        click.option("--mass", type=float, help="The value of $MASS in a datacard."),
        click.option(
            "--with-card", multiple=True, metavar="[LABEL=]FILE", help="A datacard to join."
        ),
        _pairs_option("--keyword-value", "WORD=VALUE", "The value of $WORD in a datacard."),
        click.option("--split-signals", is_flag=True, help="Give each signal of a datacard a POI."),
    )


def takes_workspace(command: Command) -> Command:
    """Pass a command the patched `workspace`, with the chosen `measurement` and `poi`."""

    @wraps(command)
    def loading(
        source: Source,
        patch: tuple[str, ...],
        patchset: str | None,
        name: str | None,
        region: str | None,
        verify: bool,
        **options: Any,
    ) -> Any:
        if patchset is not None and name is None:
            raise click.UsageError("--patchset and --name go together; `scan` tests every point")
        loaded = source.load(region, None if patchset else name)
        points = [hf.load_patchset(patchset)[name]] if patchset and name is not None else []
        loaded = loaded.patch(*points, *patch, verify=verify, measurement=options["measurement"])
        return command(workspace=loaded, **options)

    return _apply(
        loading,
        click.argument("workspace", default="-"),
        click.option("-p", "--patch", multiple=True, help="A JSON Patch to apply; repeatable."),
        click.option("--patchset", help="A patchset to take the signal from."),
        click.option("--name", help="The point of the patchset, or of the archive."),
        region_option,
        takes_source,
    )


def takes_model(command: Command) -> Command:
    """Pass a command the compiled `model`."""

    @wraps(command)
    def compiling(
        workspace: hf.Workspace,
        measurement: str | None,
        poi: str | None,
        device: str,
        threads: int,
        interpolation: dict[str, str],
        floor: bool,
        mask: tuple[str, ...],
        fix: tuple[str, ...],
        bound: dict[str, str],
        **options: Any,
    ) -> Any:
        model = workspace.compile(
            measurement,
            poi,
            device,
            interpolation=interpolation,
            floor=floor,
            threads=threads,
            mask=mask,
        )
        try:
            fixed = dict(_fixed(model, item) for item in fix)
            bounds = {name: _bounds(value) for name, value in bound.items()}
        except hf.InputError:
            raise
        except ValueError:
            raise click.UsageError("write --fix NAME=1.5 and --bound NAME=-2:2") from None
        return command(model=model.with_parameters(fixed, bounds), **options)

    return _apply(
        compiling,
        takes_workspace,
        device_option,
        click.option("--threads", default=1, help="CPU threads per fit.", show_default=True),
        click.option("--mask", multiple=True, metavar="CHANNEL", help="Leave a channel out."),
        click.option(
            "--fix",
            multiple=True,
            metavar="NAME[=VALUE]",
            help="Hold a parameter or a group, by default at its start.",
        ),
        _pairs_option("--bound", "NAME=LOW:HIGH", "Bound a parameter; either end may be empty."),
        interpolation_option,
        floor_option,
        *(
            click.option(flag, multiple=True, hidden=True, expose_value=False, callback=_notice)
            for flag in ("--backend", "--optimizer", "--optconf")
        ),
    )


def interpolation_option(command: Command) -> Command:
    """Add `interpolation`, as a dict by modifier type."""
    text = "Such as normsys=code1 or histosys=code0."
    return _pairs_option("--interpolation", "TYPE=CODE", text)(command)


region_option = click.option("--region", help="The workspace of an archive to use.")
device_option = click.option("--device", default="cpu", help="cpu, cuda or cuda:N.")
floor_option = click.option("--floor", is_flag=True, help="Floor samples at 0, as ROOT does.")
search_option = click.option(
    "--global-search/--single-start",
    default=True,
    help="Find the lowest minimum, or the nearest one as other tools do.",
)


conventional_option = click.option(
    "--conventional",
    is_flag=True,
    help="Compute only what pyhf and Combine would: nearest minima, asymptotic formulae.",
)


def numbers(_: click.Context, __: click.Parameter, text: str | None) -> list[float] | None:
    """Parse an option that is a list of numbers with commas."""
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter("write numbers with commas between them") from None


def _pairs_option(flag: str, metavar: str, text: str) -> Callable[[Command], Command]:
    return click.option(flag, multiple=True, metavar=metavar, callback=_pairs, help=text)


def _pairs(_: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, str]:
    if not all("=" in item for item in items):
        raise click.BadParameter(f"write {parameter.metavar}")
    return {item.rpartition("=")[0]: item.rpartition("=")[2] for item in items}


def _fixed(model: hf.Model, item: str) -> tuple[str, Any]:
    name, _, value = item.rpartition("=")
    return (name, float(value)) if name else (item, model.init[0, model.columns(item)])


def _bounds(text: str) -> tuple[float | None, float | None]:
    low, high = (float(end) if end else None for end in text.split(":"))
    return low, high


def _notice(_: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> None:
    if values:
        click.echo(f"Note: {parameter.opts[0]} is ignored: histforge has one engine.", err=True)
