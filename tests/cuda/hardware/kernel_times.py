"""Where a run's time goes on the GPU, by Nsight Compute. It runs kernels one at a time, so the gaps do not show."""

import csv
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable

from client import Server
from jobs import NOTE, SKIPPED
from measuring import REHEARSAL, running

SHOWN = 8


def launches_in(lines: Iterable[str]) -> list[tuple[str, float]]:
    """Each kernel's name, less its hash, and its nanoseconds."""
    rows = csv.DictReader(line for line in lines if line.startswith('"'))
    return [
        (re.sub("_[0-9a-f]{24}.*", "", it["Kernel Name"]), float(it["Metric Value"].replace(",", ""))) for it in rows
    ]


def last_run(launches: list[tuple[str, float]]) -> list[tuple[str, float]]:
    """The longest end of the list that comes twice in a row."""
    names = [name for name, _ in launches]
    repeats = (size for size in range(len(names) // 2, 0, -1) if names[-size:] == names[-2 * size : -size])
    return launches[-next(repeats, 0) :]


def profile(server: Server, what: str, three_runs: Callable[[], object]) -> None:
    """`server` must be stopped. What the profiler cannot do is no failure of Millrace's."""
    if REHEARSAL or not shutil.which("ncu"):
        return print(f"{SKIPPED}times by kernel, which need a GPU and Nsight Compute's ncu")
    times = server.folder / "times.csv"
    options = "--metrics gpu__time_duration.sum --clock-control none --cache-control none --print-units base --csv"
    server.launcher = ["ncu", *options.split(), "--log-file", str(times)]
    try:
        with running(server):
            three_runs()
        launches = last_run(launches_in(times.read_text().splitlines()))
        assert launches, times.read_text()[-200:]
    except Exception as error:
        return print(f"{SKIPPED}times by kernel, since ncu gave none: {error!r:.200}")
    counts, totals = Counter(name for name, _ in launches), Counter[str]()
    for name, nanoseconds in launches:
        totals[name] += round(nanoseconds)
    print(f"{NOTE}{what}: {len(launches)} kernels take {totals.total() / 1e6:.3f} ms")
    for place, (name, total) in enumerate(totals.most_common()):
        print(f"{NOTE if place < SHOWN else ''}  {total / 1e6:8.3f} ms {counts[name]:4} x {name:.70}")
