"""The points of one background in batches, on workers, with finished ones kept on disk."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from histforge.errors import InputError, check_count
from histforge.executors import check_workers, count_workers, run_tasks
from histforge.scanning.background import Background
from histforge.scanning.batch import Settings, compute_rows
from histforge.scanning.fingerprints import fingerprint, fingerprint_of_job
from histforge.scanning.rows import Row
from histforge.scanning.signals import Point, Signals
from histforge.scanning.store import Store
from histforge.workspace.patch_files import PatchFile

# Below the first a batch is mostly overhead; past the second it gains nothing.
_BATCH_SIZES = {"cpu": (8, 250), "cuda": (256, 20_000)}
# A point's own tables hold about bins × parameters entries.
_BATCH_ENTRIES = {"cpu": 2**23, "cuda": 2**26}
_BATCHES_FOR_A_CLUSTER = 16
_BATCHES_FOR_A_JOURNAL = 4


@dataclass(frozen=True)
class Runner:
    """Where and how the batches run. The fields are arguments of `scan`."""

    workers: int | None
    executor: Executor | None
    scheduler: str | None
    batch_size: int | None
    store: Store | None = None
    advance: Callable[[int], None] = lambda _: None

    def __post_init__(self) -> None:
        check_workers(self.workers, self.executor, self.scheduler)
        check_count(self.batch_size, "a batch size")

    def rows(
        self, region: str, background: Background, signals: Signals, settings: Settings
    ) -> list[Row]:
        """Return the row of each signal, in order."""
        rows: list[Any] = [None] * len(signals)
        places: dict[int, list[int]] = {}
        job = fingerprint_of_job(background, settings) if self.store else ""
        workers = self._workers(background)

        def tasks() -> Iterator[list[Point]]:
            # The cuts do not depend on what is stored, so a resumed scan has the same batches.
            size = 1 if settings.toys else self._size(background, len(signals), workers)
            points = enumerate(signals)
            while batch := [(place, _read(point)) for place, point in islice(points, size)]:
                for place, point in batch if self.store else ():
                    rows[place] = self._recall(region, job, point)
                if missing := [(place, point) for place, point in batch if rows[place] is None]:
                    places[len(places)] = [place for place, _ in missing]
                    yield [point for _, point in missing]
                self.advance(len(batch) - len(missing))

        function = partial(compute_rows, background, settings)
        options: dict[str, Any] = {"executor": self.executor, "scheduler": self.scheduler}
        with closing(run_tasks(function, tasks(), workers=workers, **options)) as finished:
            for index, found in finished:
                if self.store:
                    self.store.record(region, found)
                for place, row in zip(places[index], found, strict=True):
                    rows[place] = row
                self.advance(len(found))
        return rows

    def _recall(self, region: str, job: str, point: Point) -> Row | None:
        return (
            self.store.recall(region, point.name, fingerprint(job, point)) if self.store else None
        )

    def _workers(self, background: Background) -> int | None:
        if self.executor or self.scheduler:
            return self.workers
        return count_workers(self.workers) if _kind(background) == "cpu" else self.workers or 1

    def _size(self, background: Background, count: int, workers: int | None) -> int:
        if self.batch_size is not None:
            return self.batch_size
        kind, workers = _kind(background), workers or _BATCHES_FOR_A_CLUSTER
        least, most = _BATCH_SIZES[kind]
        most = max(1, min(most, _BATCH_ENTRIES[kind] // background.size))
        batches = max(math.ceil(count / most), _BATCHES_FOR_A_JOURNAL if self.store else 1)
        # Equal batches, and as many for each worker, end together.
        batches = workers * math.ceil(batches / workers)
        return max(math.ceil(count / batches), min(least, most))


@contextmanager
def progress_bar(total: int, show: bool | None) -> Iterator[Callable[[int], None]]:
    """Yield the function that counts finished points, on stderr; by default if it is a terminal."""
    if not (sys.stderr.isatty() if show is None else show):
        yield lambda _: None
        return
    from rich import console, progress

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    # With no thread to refresh it, workers can be forked safely.
    with progress.Progress(
        *columns, console=console.Console(stderr=True), auto_refresh=False, redirect_stdout=False
    ) as bar:
        task = bar.add_task("Scanning", total=total)
        yield lambda count: bar.update(task, advance=count, refresh=True)


def _kind(background: Background) -> str:
    return "cuda" if str(background.device).startswith("cuda") else "cpu"


def _read(point: Point) -> Point:
    """Read a patch file here, since a worker may not see this machine's files."""
    if isinstance(point, PatchFile) and point.content is None:
        with suppress(InputError):  # The worker tries again, and reports it as the status.
            return replace(point, content=point.read())
    return point
