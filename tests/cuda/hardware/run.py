"""Tests and times Millrace on this machine's GPU, within 9 minutes. Run it from an unpacked bundle.

The exit status is 1 for a wrong answer or any other failure, 3 if only a speed bar was missed, and otherwise 0.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import unittest
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jobs import HERE, NOTE, SPEED, Job, now

# When each part must have ended, in seconds from the start. What one does not use is left to the next.
SMOKE_END, ANSWERS_END, SPEEDS_END, KERNELS_END, SANITIZERS_END = 60, 220, 420, 470, 540
# These check their answers beside the tests. Then they have the GPU to themselves, for at least so many seconds.
TIMED = {
    "bert": (["encoders.py", "bert"], 50),
    "small decoder": (["decoding.py", "small"], 30),
    "large decoder": (["decoding.py", "large"], 35),
    "resnet50": (["encoders.py", "resnet50"], 20),
    "vit": (["encoders.py", "vit"], 25),
    "bert checkpoint": (["encoders.py", "embedder"], 25),
    "attention": (["attention_alone.py"], 15),
}
SANITIZERS_AT_ONCE = 8
# Millrace's kernels end in a hash. NVIDIA's own are left out of the slow checks.
OURS = "--kernel-name regex=_[0-9a-f]{24}$"
# The tests of kernels whose threads work together.
COOPERATING = "attention|Transformers|generat|paged|sampl|product|quantis|test_operators"
SANITIZED = {"memcheck": "", f"racecheck {OURS}": COOPERATING, f"synccheck {OURS}": COOPERATING}
# They bring no kernel of their own, and some end their servers on purpose.
UNSANITIZED = "test_pool|test_ranks"
PYTHON = [sys.executable, "-uB"]


def prepare_environment() -> None:
    """The server looks for NVIDIA's wheels on PYTHONPATH, so it finds the ones that this Python uses."""
    sites = [path for path in sys.path if (Path(path) / "nvidia").is_dir()]
    os.environ["PYTHONPATH"] = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), *sites])
    os.environ["PATH"] += os.pathsep + "/usr/local/cuda/bin"
    os.environ |= {"MILLRACE_BIN": str(HERE / "millrace"), "TEST_REAL_GPU": "1", "OMP_NUM_THREADS": "2"}


def tests_in(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for member in suite:
        yield from tests_in(member) if isinstance(member, unittest.TestSuite) else [member]


def python_tests() -> tuple[list[str], list[str]]:
    """The tests to run, and why the others cannot run here."""
    chosen, reasons = [], []
    for test in tests_in(unittest.defaultTestLoader.discover(str(HERE))):
        method = getattr(test, test.id().rpartition(".")[2], None)
        if reason := getattr(test, "__unittest_skip_why__", "") or getattr(method, "__unittest_skip_why__", ""):
            reasons.append(reason)
        else:
            # A module that cannot be imported gets a job too, which fails with the cause.
            chosen.append(test.id().removeprefix("unittest.loader._FailedTest."))
    return chosen, reasons


def rust_tests() -> list[Job]:
    binary = str(HERE / "device-tests")
    listed = subprocess.check_output([binary, "--list", "--format", "terse"], text=True)
    return [
        Job(name, [binary, "--nocapture", "--exact", name])
        for name in re.findall(r"^(\S+): test$", listed, re.MULTILINE)
    ]


def sanitized(job: Job, tool: str) -> Job:
    """A Rust test runs under it, and a Python test starts its servers under it."""
    name = f"{job.name} under {tool.split()[0]}"
    launcher = f"compute-sanitizer --report-api-errors no --max-connections 64 --error-exitcode 9 --tool {tool}"
    if job.command[0] == sys.executable:
        return Job(name, job.command, {"SANITIZER": launcher})
    return Job(name, [*launcher.split(), *job.command])


def roomiest_folder() -> Path:
    """The large decoder is written three times. Memory is far quicker than a disk, if there is plenty."""
    available = re.findall(r"MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text())
    shared = Path("/dev/shm")
    is_plenty = shared.is_dir() and shutil.disk_usage(shared).free > 56 << 30 and int(available[0]) > 100 << 20
    return shared if is_plenty else Path(tempfile.gettempdir())


def side_by_side(count: int, jobs: Sequence[Job], run: Callable[[Job], object]) -> None:
    pool = ThreadPoolExecutor(max(1, min(count, len(os.sched_getaffinity(0)))))
    try:
        list(pool.map(run, jobs))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def in_turns(shares: dict[Job, float], end: float, is_needed: bool) -> None:
    """Each leaves the later ones their shares. One that is still preparing goes last."""
    order = sorted((job for job in shares if not job.has_ended), key=lambda job: not job.is_waiting())
    for place, job in enumerate(order):
        job.take_turn(end - sum(shares[later] for later in order[place + 1 :]), is_needed)


def run_parts(options: argparse.Namespace, jobs: list[Job]) -> list[str]:
    """Adds to `jobs` as it goes, and gives the reasons for what it left out."""

    def chosen(candidates: list[Job]) -> list[Job]:
        wanted = [job for job in candidates if re.search(options.only, job.name)]
        jobs.extend(wanted)
        return wanted

    slack, flags = (10, ["--rehearse"]) if options.rehearse else (1, [])
    jobs.append(smoke := Job("smoke test", [*PYTHON, "smoke.py", *flags]))
    smoke.run(slack * SMOKE_END)
    if smoke.failures:
        print(smoke.output)
        return ["all the rest, since the smoke test failed"]
    # A job has up to two contexts on the GPU, and a model in each.
    at_once = int(re.findall(r"(\d+) GiB of GPU memory", smoke.output)[0]) // 5

    (tests, skips), room = python_tests(), roomiest_folder()
    timed = chosen([Job(name, [*PYTHON, *command, *flags], room=room) for name, (command, _) in TIMED.items()])
    # A job for each test, so that all the cores compile kernels, and a test that hangs holds up no other.
    checks = chosen([*(Job(test, [*PYTHON, "-m", "unittest", "-v", test]) for test in tests), *rust_tests()])
    end = slack * ANSWERS_END
    side_by_side(at_once, timed + checks, lambda job: job.advance(end) if job in timed else job.run(end))
    late = [job.name for job in timed if not job.has_ended and not job.is_waiting()]
    skips += [f"a quiet machine for the timings: {name} was still loading" for name in late]

    in_turns({job: TIMED[job.name][1] for job in timed}, slack * SPEEDS_END, is_needed=True)
    in_turns(dict.fromkeys(timed, 10), slack * KERNELS_END, is_needed=False)

    if options.rehearse or not shutil.which("compute-sanitizer"):
        return [*skips, "compute-sanitizer is not installed or there is no GPU, so nothing ran under it"]
    passed = [job for job in checks if not (job.failures or job.skips or re.match(UNSANITIZED, job.name))]
    # The stand-in cannot show races, so the tests that could have some come first.
    passed.sort(key=lambda job: not re.search(COOPERATING, job.name))
    again = [sanitized(job, tool) for job in passed for tool, names in SANITIZED.items() if re.search(names, job.name)]
    jobs += again
    side_by_side(min(at_once, SANITIZERS_AT_ONCE), again, lambda job: job.run(SANITIZERS_END, is_needed=False))
    return skips


def speed_table(jobs: Sequence[Job]) -> tuple[list[str], int]:
    """The table's lines, and how many bars were missed."""
    lines, missed = [f"{'':44}{'Millrace':>9} {'PyTorch':>9} {'times':>6} {'bar':>4}"], 0
    for row in (json.loads(line) for job in jobs for line in job.reported(SPEED)):
        times, bar = row["theirs"] / row["ours"], row["bar"]
        is_missed = bool(bar and times < bar)
        missed += is_missed
        figures = f"{1000 * row['ours']:9.3f} {1000 * row['theirs']:9.3f} {times:6.2f} {bar or '':4}"
        lines.append(f"{row['case']:44}{figures} {'MISSED' * is_missed:6} {row['remark']}")
    return lines, missed


def summary(jobs: Sequence[Job], skips: list[str], options: argparse.Namespace) -> tuple[list[str], int]:
    """Its lines, with the speeds last, and the exit status."""
    skips = [*skips, *(skip for job in jobs for skip in job.skips)]
    failures = [f"{job.name}: {failure.strip()}" for job in jobs for failure in job.failures]
    speeds, missed = speed_table(jobs)
    lines = [note for job in jobs for note in job.reported(NOTE)]
    lines += ["", *(f"skipped, {skips.count(skip)} times: {skip}" for skip in sorted(set(skips)))]
    lines += ["", "Wrong answers and other failures:", *(failures or ["none"])]
    lines += ["", "Milliseconds for a request or a decoding step, beside eager PyTorch:", *speeds, ""]
    lines.append(f"{len(failures)} failures and {missed} missed speed bars in {now():.0f} s. See {options.log}.")
    if options.rehearse:
        lines.append("This was a rehearsal, and says nothing about a GPU.")
    return lines, 1 if failures else 3 if missed else 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="tiny models, PyTorch on the CPU and no speed bars")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the smoke test and the jobs with such names")
    parser.add_argument("--log", type=Path, default=Path("millrace-gpu.log"), help="where all the output goes")
    options = parser.parse_args()
    if "STANDIN" in os.environ and not options.rehearse:
        parser.error("the stand-in is no GPU, so only --rehearse may run on it")
    prepare_environment()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    jobs: list[Job] = []
    with options.log.open("w") as Job.log:
        try:
            skips = run_parts(options, jobs)
        except KeyboardInterrupt:
            skips = []
            for job in (job for job in jobs if job.child and not job.has_ended):
                job.failures.append("it was interrupted")
        finally:
            for job in (job for job in jobs if job.child):
                job.finish()
        lines, status = summary(jobs, skips, options)
        for file in sys.stdout, Job.log:
            print("", *lines, sep="\n", file=file)
    return status


if __name__ == "__main__":
    sys.exit(main())
