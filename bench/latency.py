"""One request at a time, beside the peers."""

import statistics
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Protocol

import numpy as np
from engines import ONNX_RUNTIME, OPENVINO, InProcess, Peer, Served
from loopback import Server
from setting import Row, Setting
from zoo import CASES, MODELS, Case, Tensors, find

# Lets the last engine's threads stop spinning.
PAUSE_SECONDS = 0.2


class Timed(Protocol):
    def time_ms(self, seconds: float) -> float: ...


def check(case: Case, ours: Tensors, theirs: Tensors) -> None:
    """The time of a wrong answer means nothing."""
    for name, actual in ours.items():
        expected = theirs[name]
        allowed = MODELS[case.model].tolerance * np.abs(expected).max()
        if actual.shape != expected.shape or not np.abs(actual - expected).max() <= allowed:
            raise RuntimeError(f"{case}: output {name} is not ONNX Runtime's")


def alternate(setting: Setting, engines: Sequence[Timed]) -> list[float]:
    """Each engine's best median."""

    def measure(engine: Timed) -> float:
        time.sleep(PAUSE_SECONDS)
        return engine.time_ms(setting.seconds)

    rounds = [[measure(engine) for engine in engines] for _ in range(setting.rounds)]
    return [min(times) for times in zip(*rounds, strict=True)]


def compare(setting: Setting, cases: list[Case], names: list[str]) -> Iterator[tuple[Row, Served]]:
    """The first peer is ONNX Runtime. Any other that cannot run a case is left out of its row."""
    for threads in setting.threads:
        for case in (case for case in cases if setting.wants(case.model)):
            with ExitStack() as stack:
                file, server = find(setting, case.model), stack.enter_context(Server(setting.binary, threads))
                server.push(file, state=case.state)
                ours, peers = Served(case, server), {names[0]: stack.enter_context(Peer(case, names[0], file, threads))}
                check(case, ours.warm_up(), peers[names[0]].call(InProcess.warm_up))
                for name in names[1:]:
                    try:
                        peer = stack.enter_context(Peer(case, name, file, threads))
                        peer.call(InProcess.warm_up)
                        peers[name] = peer
                    except RuntimeError as error:
                        print(f"{name} cannot run {case}: {error}", file=sys.stderr)
                ours_ms, *theirs = alternate(setting, [ours, *peers.values()])
                times = dict.fromkeys(names) | dict(zip(peers, theirs, strict=True))
                row: Row = {**case.labels, "threads": threads, "Millrace ms": ours_ms}
                yield row | {f"{name} ms": ms for name, ms in times.items()} | {"ratio": min(theirs) / ours_ms}, ours


def latency(setting: Setting) -> Iterator[Row]:
    """One request at a time through HTTP, beside ONNX Runtime and OpenVINO in process."""
    ratios = []
    for row, _ in compare(setting, CASES, [ONNX_RUNTIME, OPENVINO]):
        ratios.append(row["ratio"])
        yield row
    if ratios:
        yield {"model": "geometric mean", "ratio": statistics.geometric_mean(ratios)}


def trees(setting: Setting) -> Iterator[Row]:
    """Tree ensembles from scikit-learn, on 1 and 1,000 rows, beside ONNX Runtime in process."""
    cases = [Case(model, (rows,)) for model in ("forest", "boosting") for rows in (1, 1000)]
    for row, ours in compare(setting, cases, [ONNX_RUNTIME]):
        runs = []
        for index in range(100):
            ours.send(index % len(ours.requests))
            runs.append(ours.server.last_run_ms())
        yield row | {"Millrace without HTTP ms": statistics.median(runs)}
