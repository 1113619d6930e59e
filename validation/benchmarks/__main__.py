"""`python -m validation.benchmarks [NAME...]` prints the timings as a Markdown table.

The process is pinned to one core, unless the module sets `CORES`.
"""

import importlib
import os
import pkgutil
import sys
import warnings

from validation import benchmarks


def main():
    for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"):
        os.environ[variable] = "1"
    os.environ["SPEY_CHECKUPDATE"] = "OFF"
    warnings.simplefilter("ignore")
    cores = sorted(os.sched_getaffinity(0))
    names = [info.name for info in pkgutil.iter_modules(benchmarks.__path__)]
    print("| Job | histforge | Peer | Peer's time | Ratio | Target |\n|---|---|---|---|---|---|")
    for name in sys.argv[1:] or [name for name in names if not name.startswith("_")]:
        module = importlib.import_module(f"{benchmarks.__name__}.{name}")
        os.sched_setaffinity(0, cores[: getattr(module, "CORES", 1)])
        for row in module.run():
            cells = [row.job, duration(row.seconds), row.peer, "", "", ""]
            if row.peer_seconds is not None:
                ratio = row.peer_seconds / row.seconds
                cells[3:5] = duration(row.peer_seconds), f"{float(f'{ratio:.3g}'):g}"
                if row.target is not None:
                    cells[5] = f"{row.target:g}" + (" MISSED" if ratio < row.target else "")
            print("| " + " | ".join(cells) + " |", flush=True)


def duration(seconds):
    unit, name = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{float(f'{seconds / unit:.3g}'):g} {name}"


if __name__ == "__main__":
    main()
