import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count, islice
from multiprocessing import get_context

import psutil
import pytest

import histforge as hf
from histforge.executors import count_workers, run_tasks

SQUARES = {index: index * index for index in range(9)}


def square(value):
    return value * value


def die_once(marker, value):
    if value == 3 and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return value * value


def refuse(value):
    raise hf.InputError.of(f"task {value} is bad")


class CountsPickles:
    pickled = 0

    def __call__(self, value):
        return value * value

    def __getstate__(self):
        CountsPickles.pickled += 1
        return {}


@pytest.mark.parametrize("workers", [1, 3])
def test_every_task_is_answered_under_its_position(workers):
    assert dict(run_tasks(square, range(9), workers=workers)) == SQUARES


def test_one_task_or_one_worker_needs_no_process():
    assert list(run_tasks(lambda _: os.getpid(), [0], workers=4)) == [(0, os.getpid())]
    assert {pid for _, pid in run_tasks(lambda _: os.getpid(), [0, 1], workers=1)} == {os.getpid()}


def test_endless_tasks_are_drawn_as_needed_and_closing_ends_the_workers():
    tasks = count()
    answers = run_tasks(lambda _: os.getpid(), tasks, workers=2)
    pids = {pid for _, pid in islice(answers, 5)}
    answers.close()
    assert next(tasks) <= 7
    assert not any(map(psutil.pid_exists, pids))


def test_a_lost_worker_is_replaced(tmp_path):
    assert dict(run_tasks(partial(die_once, tmp_path / "died"), range(9), workers=2)) == SQUARES
    assert (tmp_path / "died").exists()


def test_a_task_that_always_kills_its_worker_is_reported():
    with pytest.raises(hf.HistforgeError, match="died on the same task"):
        list(run_tasks(lambda _: os._exit(1), range(4), workers=2))


def test_an_error_in_a_worker_keeps_its_type():
    with pytest.raises(hf.InputError, match="is bad"):
        list(run_tasks(refuse, range(4), workers=2))


def test_executors_get_the_function_pickled_once():
    with ThreadPoolExecutor(2) as threads:
        assert dict(run_tasks(lambda x: x * x, range(9), executor=threads)) == SQUARES
    with ProcessPoolExecutor(2, get_context("fork")) as processes:
        assert dict(run_tasks(CountsPickles(), range(9), executor=processes)) == SQUARES
    assert CountsPickles.pickled == 1


def test_the_work_of_a_broken_executor_is_finished_locally(tmp_path):
    function = partial(die_once, tmp_path / "died")
    with (
        ProcessPoolExecutor(2, get_context("fork")) as processes,
        pytest.warns(hf.HistforgeWarning, match="lost a worker"),
    ):
        assert dict(run_tasks(function, range(9), executor=processes)) == SQUARES


def test_the_default_follows_the_affinity():
    cores = os.sched_getaffinity(0)
    script = (
        f"import os; os.sched_setaffinity(0, [{min(cores)}])\n"
        "from histforge.executors import count_workers; print(count_workers())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).strip() == b"1"
    with pytest.raises(hf.InputError, match="number of workers"):
        count_workers(0)


@pytest.mark.parametrize("forks", [True, False])
def test_a_script_needs_no_main_guard(tmp_path, forks):
    (tmp_path / "script.py").write_text(
        "from histforge import executors\n"
        f"executors._can_fork = lambda: {forks}\n"
        "print(sorted(executors.run_tasks(abs, [-1, -2, -3], workers=2)))\n"
    )
    output = subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True)
    assert output == "[(0, 1), (1, 2), (2, 3)]\n"


def test_workers_end_when_their_parent_is_killed():
    script = (
        "import os, time; from histforge.executors import run_tasks\n"
        "def work(_): os.write(1, b'%d\\n' % os.getpid()); time.sleep(60)\n"
        "list(run_tasks(work, range(2), workers=2))"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        workers = [psutil.Process(int(parent.stdout.readline())) for _ in range(2)]
        parent.kill()

    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(alive, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(alive, workers))
