"""Many signals on one background, or on each background of an archive."""

from __future__ import annotations

import numbers
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from histforge.errors import InputError, check_type, explaining_lack_of_memory, suggest
from histforge.formats.names import as_names
from histforge.inference.arguments import (
    Calctype,
    Expectation,
    UpperStatistic,
    check_choice,
    checked_quantiles,
)
from histforge.inference.conventional import chosen_method
from histforge.inference.toys.ensemble import check_count, check_seed
from histforge.model.base import resolve_device
from histforge.result import plain
from histforge.scanning.background import Background, prepare
from histforge.scanning.batch import Settings
from histforge.scanning.cross_sections import CrossSections
from histforge.scanning.fingerprints import fingerprint_of_backgrounds
from histforge.scanning.results import Scan
from histforge.scanning.rows import Row
from histforge.scanning.running import Runner, progress_bar
from histforge.scanning.scan_files import Plan
from histforge.scanning.signals import Signals, load_signals
from histforge.scanning.store import open_store
from histforge.scanning.yields import Yields
from histforge.workspace import Patch
from histforge.workspace.archive import Region, is_archive, open_archive

Jobs = dict[str, tuple[Background, Signals]]

_FLAG = (bool | np.bool_ | numbers.Integral | None, "True or False")
_NAMES = (Iterable | None, "a name or a list of names")
_ARGUMENT_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(
        ("limits", "global_search", "conventional", "overwrite", "progress", "floor", "verify"),
        _FLAG,
    ),
    **dict.fromkeys(("measurement", "poi"), (str | None, "a name")),
    **dict.fromkeys(("statistic", "expected"), (str, "a name")),
    "region": _NAMES,
    "names": (Iterable, _NAMES[1]),
    "drop": (Iterable, _NAMES[1]),
    "patches": (Iterable | os.PathLike | Patch, "a list of patches"),
    "quantiles": (Iterable | None, "a list of numbers"),
    "output": (str | os.PathLike | None, "the path of a file"),
    "device": (str | torch.device, "'cpu', 'cuda' or 'cuda:N'"),
    "interpolation": (Mapping | None, "a dict such as {'normsys': 'code1'}"),
}


@explaining_lack_of_memory()
def scan(
    workspace: Any,
    signals: Any = None,
    *,
    limits: bool = False,
    mu: float = 1.0,
    cl: float = 0.95,
    quantiles: Sequence[float] | None = None,
    statistic: UpperStatistic = "qtilde",
    expected: Expectation = "postfit",
    global_search: bool = True,
    calctype: Calctype = "auto",
    conventional: bool = False,
    toys: int | None = None,
    seed: int = 0,
    region: str | Sequence[str] | None = None,
    names: Collection[str] = (),
    cross_sections: Any = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    batch_size: int | None = None,
    measurement: str | None = None,
    poi: str | None = None,
    device: str | torch.device = "cpu",
    drop: Collection[str] = (),
    patches: Sequence[Any] = (),
    interpolation: Mapping[str, str] | None = None,
    floor: bool = False,
    verify: bool = True,
) -> Scan:
    """Return CLs, its band, the best fit and p0 for every signal, and on request upper limits.

    A point that fails has the reason as its status, and neither stops nor alters the others.

    Args:
        workspace: A workspace or its file, a `Background`, or an archive: a tar, a zip, a folder
            or a DOI.
        signals: Anything that `load_signals` takes; by default the archive's.
        limits: Whether to find limits at `cl`. The statistical options are those of `cls` and
            `upper_limit`.
        toys: With `calctype="toybased"`, the most per hypothesis that a point's CLs gets; by
            default 2000. Points that are far from the threshold stop after a few hundred.
        region: Which of an archive's workspaces to use. With several, or "best" for all, each
            point gets the one with the lowest expected CLs.
        names: The only points to scan.
        cross_sections: By name or by leading values, as a dict or a file; or a function of the
            values. They imply `limits`.
        output: A JSON or CSV file. Finished points survive a kill, and the same call resumes.
            A stored result stays until a good one replaces it.
        overwrite: Whether the output may lose the stored results that this run does not replace.
        progress: Whether to show a bar on stderr; by default if that is a terminal.
        workers: Local processes; by default one per core, or one for a GPU.
        executor: A `concurrent.futures` executor to use in their place.
        scheduler: The address of a Dask scheduler to use in their place.
        batch_size: How many points are fitted together. The rest are arguments of `prepare`.
    """
    for name, value in dict(locals()).items():
        if name in _ARGUMENT_TYPES:
            kind, wanted = _ARGUMENT_TYPES[name]
            check_type(value, kind, name, wanted)
    names, drop = _checked_names(names, "names"), _checked_names(drop, "drop")
    if not isinstance(region, str | None):
        region = _checked_names(region, "region")
    check_choice(statistic, UpperStatistic, "a statistic for upper limits")
    choices = (bool(global_search), calctype, bool(conventional), toys)
    method, toys = chosen_method(statistic, expected, *choices)
    if toys is not None:
        check_count(toys)
        check_seed(seed)
    settings = Settings(
        mu=_number(mu, "mu"),
        limits=bool(limits),
        cl=_number(cl, "cl"),
        quantiles=None if quantiles is None else tuple(_number(q, "a quantile") for q in quantiles),
        statistic=statistic,
        expected=expected,
        global_search=method.global_search,
        calctype="toybased" if toys else method.calctype,
        toys=toys and int(toys),
        seed=toys and int(seed),
    )
    runner = Runner(workers, executor, scheduler, batch_size)
    preparation: dict[str, Any] = {
        "measurement": measurement,
        "poi": poi,
        "device": device,
        "drop": drop,
        "patches": patches,
        "interpolation": interpolation,
        "floor": floor,
        "verify": verify,
    }
    if executor is None and scheduler is None:
        resolve_device(workspace.device if isinstance(workspace, Background) else device)
    with open_store(output, overwrite) as store:
        jobs = _select(_jobs(workspace, signals, region, preparation), names)
        sigmas = _cross_sections(cross_sections, [each for _, each in jobs.values()])
        settings = replace(settings, limits=settings.limits or sigmas is not None)
        if store:
            settings = store.with_stored_limits(settings)
            store.begin(_plan(jobs, settings, sigmas is not None))
        with progress_bar(sum(len(each) for _, each in jobs.values()), progress) as advance:
            runner = replace(runner, store=store, advance=advance)
            scans = {
                name: Scan(
                    rows=tuple(runner.rows(name, background, each, settings)),
                    labels=each.labels,
                    limits=settings.limits,
                    settings=_recorded(settings),
                )
                for name, (background, each) in jobs.items()
            }
        result = scans[""] if "" in scans else Scan.best_of(scans)
        result = sigmas.attach(result) if sigmas else result
        if store:
            store.finish(result)
    return result


def _number(value: Any, name: str) -> float:
    value = value.item() if getattr(value, "shape", None) == () else value
    check_type(value, numbers.Real, name, "a number")
    return float(value)


def _checked_names(given: Any, name: str) -> tuple[str, ...]:
    names = as_names(given)
    for each in names:
        check_type(each, str, f"an entry of {name}", _NAMES[1])
    return names


def _recorded(settings: Settings) -> dict[str, Any]:
    """Return the settings that a row's own keys do not give."""
    shown = ("mu", "limits", "cl", "quantiles", "toys", "seed")
    return plain({key: value for key, value in vars(settings).items() if key not in shown})


def _plan(jobs: Jobs, settings: Settings, cross_sections: bool) -> Plan:
    chosen = _recorded(settings) | {"mu": settings.mu}
    if settings.limits:
        quantiles = checked_quantiles(settings.cl, settings.quantiles)
        chosen |= {"cl": settings.cl, "quantiles": list(quantiles)}
    points = {
        point.name: Row(name=point.name, values=point.values)
        for _, signals in jobs.values()
        for point in signals
    }
    return Plan(
        points=list(points.values()),
        labels=next((signals.labels for _, signals in jobs.values() if signals.labels), ()),
        settings=chosen,
        backgrounds=fingerprint_of_backgrounds(background for background, _ in jobs.values()),
        limits=settings.limits,
        cross_sections=cross_sections,
    )


def _jobs(workspace: Any, signals: Any, region: Any, preparation: dict[str, Any]) -> Jobs:
    """Return each region's background and signals. A lone one has the name ""."""
    if is_archive(workspace):
        regions = open_archive(workspace).choose(region, with_signals=signals is None)
    elif region is not None:
        raise InputError.of("only an archive has regions", "Leave the region out")
    else:
        regions = [workspace]
    given = None if signals is None else load_signals(signals)
    drop = as_names(preparation["drop"])
    if len(regions) == 1:
        return {"": _job(regions[0], given, preparation)}
    # A channel to drop need only be in one of the regions.
    channels = {each.name: prepare(each, preparation["measurement"]).bins for each in regions}
    for name in set(drop).difference(*channels.values()):
        known = [channel for bins in channels.values() for channel in bins]
        raise InputError.of(f"no region has a channel {name!r}", suggest(name, known))
    return {
        each.name: _job(each, given, preparation | {"drop": channels[each.name].keys() & drop})
        for each in regions
    }


def _job(source: Any, signals: Signals | None, options: Any) -> tuple[Background, Signals]:
    if signals is None and not (isinstance(source, Region) and source.points):
        raise InputError.of("there are no signals", "Give a patchset, patches or yields")
    if not isinstance(source, Background):
        background = prepare(source, **options)
    elif str(options["device"]) != "cpu" or not options["verify"] or _any_given(options):
        raise InputError.of("this background is prepared already", "Give these options to prepare")
    else:
        background = source
    signals = (signals or load_signals(source)).bind(background.all_bins, background.drop)
    for part in signals.parts:  # What is wrong for every point is an error, not a status.
        first = next(iter(part), None)  # type: ignore[arg-type]
        if isinstance(first, Yields):
            background.host  # noqa: B018
        elif isinstance(first, Patch) and background.verify:
            background.workspace.verify(first.digests, first.file)
    return background, signals


def _cross_sections(given: Any, signals: Sequence[Signals]) -> CrossSections | None:
    own = {name: value for each in signals for name, value in each.cross_sections.items()}
    if given is None and not own:
        return None
    sigmas = CrossSections(own if given is None else given)
    for each in signals:
        sigmas.check(each)
    return sigmas


def _any_given(options: Mapping[str, Any]) -> bool:
    return any(value for key, value in options.items() if key not in ("device", "verify"))


def _select(jobs: Jobs, names: Collection[str]) -> Jobs:
    wanted = set(as_names(names))
    if not wanted:
        return jobs
    known = [name for _, signals in jobs.values() for name in signals.names]
    for name in sorted(wanted.difference(known)):
        raise InputError.of(f"no point {name!r}", suggest(name, known))
    return {
        region: (background, signals.select(wanted.intersection(signals.names)))
        for region, (background, signals) in jobs.items()
    }
