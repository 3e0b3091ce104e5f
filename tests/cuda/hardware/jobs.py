"""A process of the hardware command, and the lines by which it reports."""

import contextlib
import os
import re
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

HERE = Path(__file__).resolve().parent
START = time.monotonic()
FAILED, SKIPPED, SPEED, NOTE = "FAILED: ", "SKIPPED: ", "SPEED: ", "NOTE: "
# A job that prints this leaves the GPU alone until it reads a line.
WAITING = "Waiting for a turn on the GPU.\n"


def now() -> float:
    return time.monotonic() - START


def library_logs(folder: Path) -> dict[str, str]:
    """NVIDIA's libraries say why they refused a call only when asked."""
    return {
        "CUBLASLT_LOG_LEVEL": "1",
        "CUBLASLT_LOG_FILE": f"{folder}/cublaslt-%i.log",
        "CUDNN_LOGLEVEL_DBG": "1",
        "CUDNN_LOGDEST_DBG": f"{folder}/cudnn-%i.log",
        "NCCL_DEBUG": "WARN",
        "NCCL_DEBUG_FILE": f"{folder}/nccl-%p.log",
    }


class Job:
    log: TextIO
    printing = threading.Lock()

    def __init__(
        self, name: str, command: Sequence[str], env: Mapping[str, str] | None = None, room: Path | None = None
    ) -> None:
        """Its temporary files go in `room`, and are removed however it ends."""
        self.name, self.command, self.env, self.room = name, command, env or {}, room
        self.child: subprocess.Popen[bytes] | None = None
        self.output, self.turns, self.has_ended = "", 0, False
        self.failures: list[str] = []
        self.skips: list[str] = []

    def start(self) -> None:
        self.scratch = tempfile.TemporaryDirectory(dir=self.room, ignore_cleanup_errors=True)
        folder = Path(self.scratch.name)
        self.printed = folder / "output"
        env = library_logs(folder) | os.environ | dict(self.env) | {"TMPDIR": str(folder)}
        with self.printed.open("wb") as file:
            self.child = subprocess.Popen(
                self.command, cwd=HERE, env=env, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
            )

    def is_waiting(self) -> bool:
        return bool(self.child) and not self.has_ended and self.read().count(WAITING) > self.turns

    def read(self) -> str:
        return self.printed.read_text(errors="replace")

    def advance(self, end: float) -> bool:
        """Lets it run until it ends or waits for a turn, and says whether that was before `end`."""
        if not self.child and now() < end:
            self.start()
        while self.child and not self.has_ended and not self.is_waiting():
            if self.child.poll() is not None:
                self.finish()
            elif now() >= end:
                return False
            else:
                time.sleep(0.05)
        return bool(self.child)

    def run(self, end: float, is_needed: bool = True) -> None:
        """As `advance`, but at `end` it is stopped. That is a failure only if it `is_needed`."""
        if not self.advance(end):
            if is_needed:
                self.failures.append("it ran out of time" if self.child else "no time was left to start it")
            else:
                self.skips.append("a run under a sanitizer or the profiler, for want of time")
            self.finish()

    def take_turn(self, end: float, is_needed: bool = True) -> None:
        if not self.has_ended:
            self.run(end, is_needed)
        if self.child and self.child.stdin and self.is_waiting():
            self.turns += 1
            with contextlib.suppress(BrokenPipeError):
                os.write(self.child.stdin.fileno(), b"\n")
            self.run(end, is_needed)

    def reported(self, kind: str) -> list[str]:
        return [line.removeprefix(kind) for line in self.output.splitlines() if line.startswith(kind)]

    def finish(self) -> None:
        if self.has_ended:
            return
        self.has_ended, status, libraries = True, 0, []
        if self.child:
            status = self.child.poll() or 0
            # The group holds the job's servers too.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.child.pid, signal.SIGKILL)
            self.child.wait()
            self.output = self.read()
            for path in sorted(Path(self.scratch.name).glob("*.log")):
                libraries += [
                    f"---- {path.name}\n{text[-8000:]}" for text in [path.read_text(errors="replace")] if text
                ]
            self.scratch.cleanup()
        self.failures += self.reported(FAILED)
        self.skips += self.reported(SKIPPED) + re.findall(r" \.\.\. skipped ['\"](.*)['\"]", self.output)
        self.skips += set(re.findall(r"\bskipped: (.*)", self.output))
        if status and not self.failures:
            errors = re.findall(r"^[\w.]*Error\b.*|(?<=:\n).*(?=\nnote: run with)", self.output, re.MULTILINE)
            self.failures.append(errors[0][:300] if errors else f"it ended with status {status}")
        outcome = "FAIL" if self.failures else "skip" if self.skips else "ok"
        with self.printing:
            print(f"==== {self.name}: {outcome}", self.output, *libraries, sep="\n", file=self.log, flush=True)
            print(f"{now():4.0f} s  {outcome:4}  {self.name}", flush=True)
