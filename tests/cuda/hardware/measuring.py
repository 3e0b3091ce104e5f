"""What the jobs that compare Millrace with PyTorch share."""

import contextlib
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from client import Array, Server
from jobs import FAILED, SPEED, WAITING

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
# Shapes that keep coming have had their last capture after so many runs.
WARM_UP = 12


@dataclass(frozen=True)
class Precision:
    setting: str
    dtype: torch.dtype
    # An error that is always allowed, as a share of the largest answer.
    tolerance: float

    def choose(self) -> None:
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.setting == "tf32"


FP16 = Precision("fp16", torch.float16, 1e-2)
EXACT = Precision("exact", torch.float32, 2e-4)
BF16 = Precision("bf16", torch.bfloat16, 3e-2)
PRECISIONS = [FP16, EXACT, BF16, Precision("tf32", torch.float32, 1e-2)]


def gpu_bytes() -> int:
    return 8 << 30 if REHEARSAL else int(torch.cuda.get_device_properties(0).total_memory)


@contextlib.contextmanager
def attempt(what: str) -> Iterator[None]:
    """One failure does not stop the rest."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        print(f"{FAILED}{what}: {' '.join(f'{type(error).__name__}: {error}'.split()):.300}")


@contextlib.contextmanager
def running(server: Server) -> Iterator[Server]:
    """A server that starts again has its models still, and a fresh context on the GPU."""
    server.start()
    try:
        yield server
    finally:
        server.stop()
        print(server.log()[-6000:])


def wait_for_turn() -> None:
    torch.cuda.empty_cache()
    print(WAITING, end="")
    if not sys.stdin.readline():
        sys.exit("no turn came")


def check_regions(server: Server, model: str) -> None:
    if (devices := [region["device"] for region in server.plan(model)["regions"]]) != ["cuda"]:
        print(f"{FAILED}{model} is not one region on the GPU, but {len(devices)}, starting {devices[:4]}")


def check_close(got: Array, exact: Array, theirs: Array, precision: Precision, what: str) -> None:
    """Against PyTorch's answer in FP32, ours may be four times as far off as its own in the same precision."""
    assert got.shape == exact.shape, f"{what}: the shape is {got.shape}, not {exact.shape}"
    error, their_error = (float(np.abs(each - exact).max()) for each in (got, theirs))
    assert np.isfinite(their_error), f"{what}: PyTorch's own answer is not finite"
    allowed = max(precision.tolerance * float(np.abs(exact).max()), 4 * their_error)
    print(f"{what}: off by {error:.2g}, where PyTorch is by {their_error:.2g} and {allowed:.2g} is allowed")
    assert error <= allowed, f"{what}: off by {error:.2g}, where {allowed:.2g} is allowed"


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def median(measure: Callable[[], float], warm_up: int = 3) -> float:
    """Of 20 turns, or of at least 3 if those would take long."""
    for _ in range(0 if REHEARSAL else warm_up):
        measure()
    end, times = time.monotonic() + 0.4, [measure()]
    while not REHEARSAL and len(times) < 20 and (len(times) < 3 or time.monotonic() < end):
        times.append(measure())
    return statistics.median(times)


def graphed(work: Callable[[], object]) -> Callable[[], object]:
    """`work` must have run before, and must stay on the GPU."""
    if REHEARSAL:
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = work()
    return lambda: (graph.replay(), result)[1]


def report(case: str, ours: float, theirs: float, bar: float | None, remark: str = "") -> None:
    assert ours > 0 or REHEARSAL, f"{case}: the measurement was too noisy"
    row = {"case": case, "ours": ours or 1e-9, "theirs": theirs, "bar": None if REHEARSAL else bar, "remark": remark}
    print(SPEED + json.dumps(row))
