"""Independent tasks on the local cores, on any `concurrent.futures` executor, or on Dask."""

from __future__ import annotations

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import types
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent import futures
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from itertools import chain, islice
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from histforge.errors import HistforgeError, HistforgeWarning, InputError, check_count, check_type
from histforge.extras import require

Task = TypeVar("Task")
Answer = TypeVar("Answer")
Numbered = Iterator[tuple[int, Any]]

MOST_LOSSES_OF_A_TASK = 3
_LEAST_IN_FLIGHT_ELSEWHERE = 32
_CONNECT_SECONDS = 20


def check_workers(workers: Any, executor: Any = None, scheduler: Any = None) -> None:
    """Refuse wrong arguments of `run_tasks`."""
    check_count(workers, "a number of workers")
    check_type(scheduler, str | None, "scheduler", "an address, such as tcp://HOST:8786")
    if isinstance(executor, type) or not hasattr(executor, "submit"):
        check_type(executor, type(None), "executor", "an executor of concurrent.futures")
    if executor is not None and scheduler is not None:
        raise InputError.of("both an executor and a scheduler are given", "Give one of them")


def count_workers(workers: int | None = None) -> int:
    """Return how many local processes to use: by default one per core of the CPU affinity."""
    check_workers(workers)
    if multiprocessing.current_process().daemon:  # Such a process may have no children.
        return 1
    if workers is not None:
        return workers
    if multiprocessing.parent_process():  # The caller has shared out the cores already.
        return 1
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def run_tasks(
    function: Callable[[Task], Answer],
    tasks: Iterable[Task],
    *,
    workers: int | None = None,
    executor: futures.Executor | None = None,
    scheduler: str | None = None,
) -> Generator[tuple[int, Answer], None, None]:
    """Yield each task's position and `function(task)`, in the order in which they finish.

    Tasks are drawn only as workers need them, and those of a lost worker are run again. An
    exception in a task is raised here, and ends the rest.

    Args:
        function: Holds what the tasks share, as a `partial` or a callable object. It is pickled
            at most once. In local workers it must compute on one thread: OpenMP's pool does not
            survive a fork.
        workers: Local processes; with 1, or with a single task, none is started. Give 1 for
            work on a GPU. With an executor, how many tasks it can run at once.
        executor: Runs the tasks in place of local processes. It is left open.
        scheduler: The address of a Dask scheduler that does so.
    """
    check_workers(workers, executor, scheduler)
    count, numbered = count_workers(workers), enumerate(tasks)
    if scheduler is not None:
        yield from _on_dask(function, numbered, scheduler)
    elif executor is not None:
        room = 2 * workers if workers else max(2 * count, _LEAST_IN_FLIGHT_ELSEWHERE)
        parcel = _Parcel(function)
        lost = yield from _on_executor(
            lambda task: executor.submit(parcel, task), numbered, lambda: room
        )
        if lost:
            message = "The executor lost a worker and stopped, so the rest runs on this machine."
            warnings.warn(message, HistforgeWarning, stacklevel=2)
            yield from _locally(function, chain(lost, numbered), count_workers())
    else:
        yield from _locally(function, numbered, count)


class _Parcel:
    """A value that is pickled once however often it is sent, and unpickled once per process."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __call__(self, task: Any) -> Any:
        return self.value(task)

    @cached_property
    def content(self) -> bytes:
        return pickle.dumps(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.content,)


@lru_cache(maxsize=1)
def _unpack(content: bytes) -> _Parcel:
    return _Parcel(pickle.loads(content))


def _on_executor(
    submit: Callable[[Any], futures.Future[Any]], tasks: Numbered, room: Callable[[], int]
) -> Generator[tuple[int, Any], None, list[tuple[int, Any]]]:
    """Yield answers, and return the unfinished tasks if the executor breaks."""
    running: dict[futures.Future[Any], int] = {}
    unfinished: dict[int, Any] = {}
    try:
        while True:
            for index, task in islice(tasks, max(room() - len(running), 0)):
                unfinished[index] = task
                running[submit(task)] = index
            if not running:
                return []
            for future in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                answer, index = future.result(), running.pop(future)
                del unfinished[index]
                yield index, answer
    except futures.BrokenExecutor:
        return list(unfinished.items())
    finally:
        for future in running:
            future.cancel()


def _on_dask(function: Callable[[Any], Any], tasks: Numbered, address: str) -> Numbered:
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        remedy = "Give the address of a running scheduler, such as tcp://HOST:8786"
        raise InputError.of(f"no Dask scheduler answers at {address!r}: {error}", remedy) from None
    with client, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")
        # Unlike scattered data, the result of a task is made again if its workers are lost.
        shared = client.submit(bytes, pickle.dumps(function), pure=False)
        executor = client.get_executor(pure=False)
        try:
            yield from _on_executor(
                lambda task: executor.submit(_call_pickled, shared, pickle.dumps(task)),
                tasks,
                lambda: max(2 * sum(client.nthreads().values()), _LEAST_IN_FLIGHT_ELSEWHERE),
            )
        except (distributed.KilledWorker, futures.CancelledError, OSError) as error:
            cause = f"The Dask cluster at {address} could not finish a task: {error}"
            raise HistforgeError(f"{cause}. Look at its logs, and run this again.") from error


def _call_pickled(function: bytes, task: bytes) -> Any:
    return _unpack(function)(pickle.loads(task))


def _locally(function: Callable[[Any], Any], tasks: Numbered, count: int) -> Numbered:
    first = list(islice(tasks, 2 if count > 1 else 0))
    tasks, parcel = chain(first, tasks), _Parcel(function)
    # A spawned worker does not run the user's script, so it knows nothing that is defined there.
    if len(first) < 2 or (not _can_fork() and b"__main__" in parcel.content):
        yield from ((index, function(task)) for index, task in tasks)
        return
    pool = _Pool(parcel, tasks)
    try:
        for _ in range(count):
            pool.feed()
        while pool.busy:
            yield from pool.collect()
    finally:
        for connection in list(pool.processes):
            pool.stop(connection)


def _can_fork() -> bool:
    torch = sys.modules.get("torch")
    return sys.platform == "linux" and not (torch and torch.cuda.is_initialized())


class _Pool:
    """Processes with a pipe each.

    The standard library's pools share one queue, so a killed worker breaks or hangs them all.
    """

    def __init__(self, function: _Parcel, tasks: Numbered) -> None:
        self.function, self.tasks = function, tasks
        self.processes: dict[Connection, Any] = {}
        self.busy: dict[Connection, tuple[int, Any]] = {}
        self.losses: Counter[int] = Counter()

    def feed(self, connection: Connection | None = None, job: Any = None) -> None:
        """Give a job, by default the next, to a worker, by default a new one."""
        if job := job or next(self.tasks, None):
            connection = connection or self._start()
            self.busy[connection] = job
            with suppress(OSError):  # A dead worker shows when its answer is read.
                # Plain pickle, since that of multiprocessing moves tensors to shared memory.
                connection.send_bytes(pickle.dumps(job[1]))

    def collect(self) -> Numbered:
        """Wait for a worker, and yield its answer unless it was lost."""
        connection: Any = wait(list(self.busy))[0]
        job = self.busy.pop(connection)
        try:
            content = connection.recv_bytes()
        except (EOFError, OSError):
            self.stop(connection)
            self.losses[job[0]] += 1
            if self.losses[job[0]] >= MOST_LOSSES_OF_A_TASK:
                raise HistforgeError(
                    f"{MOST_LOSSES_OF_A_TASK} workers in a row died on the same task. They may "
                    "have run out of memory: use fewer workers."
                ) from None
            self.feed(job=job)
            return
        answer, error = pickle.loads(content)
        if error:
            raise error
        self.feed(connection)
        yield job[0], answer

    def stop(self, connection: Connection) -> None:
        """End a worker."""
        process = self.processes.pop(connection)
        process.kill()
        process.join()
        connection.close()

    def _start(self) -> Connection:
        context: Any = multiprocessing.get_context("fork" if _can_fork() else "spawn")
        ours, theirs = context.Pipe()
        arguments = (self.function, theirs, os.getpid())
        process = context.Process(target=_serve, args=arguments, daemon=True)
        with theirs, _script_hidden(not _can_fork()):
            process.start()
        self.processes[ours] = process
        return ours


@contextmanager
def _script_hidden(hide: bool) -> Iterator[None]:
    """Keep a spawned process from running the user's script again."""
    script = sys.modules["__main__"]
    if hide:
        sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _serve(function: _Parcel, connection: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent hears Ctrl-C, and ends its workers.
    gc.freeze()  # Collecting the parent's objects would copy every page that they are on.
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    with suppress(EOFError, OSError):
        while True:
            task = connection.recv_bytes()
            try:
                content = pickle.dumps((function(pickle.loads(task)), None))
            except Exception as error:
                error.add_note(f"In a worker process:\n{traceback.format_exc()}")
                content = pickle.dumps((None, error))
            connection.send_bytes(content)


def _exit_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(1)
