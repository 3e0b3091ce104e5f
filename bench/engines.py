"""Runs a case on Millrace, through HTTP, and on its peers, each called directly in a process of its own."""

import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

from loopback import Server, encode, resident_mib
from zoo import Case, Tensors

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
Run = Callable[[Tensors], Tensors]


def median_ms(send: Callable[[int], object], count: int, seconds: float, untimed: int = 0) -> float:
    """Sends requests 0 to `count - 1` in turn: for this long and at least five, or with no time at all just one."""
    times: list[float] = []
    total = 0.0
    for index in itertools.cycle(range(count)):
        start = time.perf_counter()
        send(index)
        if index >= untimed:
            times.append(time.perf_counter() - start)
            total += times[-1]
        if total >= seconds and len(times) >= (5 if seconds else 1):
            break
    return 1e3 * statistics.median(times)


class Runner:
    def __init__(self, case: Case) -> None:
        self.case, self.requests = case, case.requests()

    def send(self, index: int) -> None:
        raise NotImplementedError

    def outputs(self) -> Tensors:
        raise NotImplementedError

    def time_ms(self, seconds: float) -> float:
        return median_ms(self.send, len(self.requests), seconds, untimed=1 if self.case.state else 0)

    def warm_up(self) -> Tensors:
        """Runs two requests, and gives the second's outputs."""
        for index in 0, 1 % len(self.requests):
            self.send(index)
        return self.outputs()


class Served(Runner):
    """The server holds a decoder's state."""

    def __init__(self, case: Case, server: Server) -> None:
        super().__init__(case)
        self.server = server
        self.bodies = [
            encode(tensors, sequence_id=1, sequence_start=index == 0) if case.state else encode(tensors)
            for index, tensors in enumerate(self.requests)
        ]

    def send(self, index: int) -> None:
        self.server.infer(self.bodies[index])

    def outputs(self) -> Tensors:
        return self.server.last_outputs()

    def time_ms(self, seconds: float) -> float:
        # The server may have closed it while the peers ran.
        self.server.connection.close()
        return super().time_ms(seconds)


def onnxruntime_loader() -> Callable[[Path, int, Case], Run]:
    import onnxruntime

    def load(file: Path, threads: int, _: Case) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))

    return load


def openvino_loader() -> Callable[[Path, int, Case], Run]:
    import openvino

    def load(file: Path, threads: int, case: Case) -> Run:
        # By default it would round to BF16 on a CPU that has that.
        config = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
        model = openvino.Core().compile_model(file, "CPU", config)
        # Two take turns on a decoder, so that one's outputs can be the other's inputs with no copy.
        requests = itertools.cycle([model.create_infer_request() for _ in range(2 if case.state else 1)])

        def run(inputs: Tensors) -> Any:
            return next(requests).infer(inputs, share_inputs=True, share_outputs=True)

        return run

    return load


class InProcess(Runner):
    def __init__(self, case: Case, engine: str, file: Path, threads: int) -> None:
        super().__init__(case)
        self.state, self.python_mib = case.state, resident_mib(os.getpid())
        load = {ONNX_RUNTIME: onnxruntime_loader, OPENVINO: openvino_loader}[engine]()
        start = time.perf_counter()
        self.run = load(file, threads, case)
        self.loaded_in = time.perf_counter() - start
        self.last: Tensors = {}

    def send(self, index: int) -> None:
        inputs = self.requests[index]
        if self.state and index == 0:
            inputs = inputs | self.case.empty_state()
        elif self.state:
            inputs = inputs | {past: self.last[present] for past, present in self.state.items()}
        self.last = {}
        self.last = self.run(inputs)

    def outputs(self) -> Tensors:
        return {name: array for name, array in self.last.items() if isinstance(name, str)}

    def load_ms(self) -> float:
        return 1e3 * self.loaded_in

    def peak_mib(self) -> float:
        """Without what Python, NumPy and the requests held before the engine was imported."""
        return resident_mib(os.getpid(), peak=True) - self.python_mib


hosted: InProcess


def host(case: Case, engine: str, file: Path, threads: int) -> None:
    global hosted
    hosted = InProcess(case, engine, file, threads)


def call_hosted(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(hosted, *arguments)


class Peer:
    """An InProcess in another process, which shares no threads or memory with the rest."""

    def __init__(self, case: Case, engine: str, file: Path, threads: int) -> None:
        self.arguments = case, engine, file, threads

    def __enter__(self) -> Self:
        self.process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self.process.submit(host, *self.arguments).result()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.shutdown()

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.process.submit(call_hosted, method, *arguments).result()

    def time_ms(self, seconds: float) -> float:
        return float(self.call(InProcess.time_ms, seconds))
