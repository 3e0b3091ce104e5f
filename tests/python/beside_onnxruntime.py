"""Uploads models to a server, and compares its answers with ONNX Runtime's."""

import json
import sys
import urllib.error
import urllib.request
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnxruntime
import tritonclient.http as triton
from numpy.typing import NDArray
from tritonclient.utils import np_to_triton_dtype

Array = NDArray[Any]
Feeds = dict[str, Array]


@dataclass
class Case:
    name: str
    model: onnx.ModelProto
    requests: list[Feeds]
    # Of an output's largest element, or of 1. Integers must be equal, unless this is at least 1 and counts their steps.
    tolerance: float = 1e-4
    # Operators that the model must have, so that a change in an exporter cannot empty a case.
    holds: str = ""
    # Steps that the plan must have.
    steps: str = ""
    # Stands in for ONNX Runtime, where that refuses the model.
    oracle: Callable[[Feeds], list[Array]] | None = None


def call(address: str, path: str, body: bytes | None = None) -> Any:
    try:
        with urllib.request.urlopen(f"http://{address}/v1/models/{path}", body) as reply:
            return json.load(reply)
    except urllib.error.HTTPError as error:
        raise AssertionError(error.read().decode()) from None


def served(address: str, name: str, feeds: Feeds, outputs: list[str]) -> list[Array]:
    def tensor(name: str, x: Array) -> triton.InferInput:
        return triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)

    with triton.InferenceServerClient(address, network_timeout=300) as client:
        reply = client.infer(name, [tensor(*feed) for feed in feeds.items()])
    return [np.asarray(reply.as_numpy(output)) for output in outputs]


def assert_agrees(got: Array, expected: Any, tolerance: float, model: onnx.ModelProto) -> None:
    if isinstance(expected, list):
        (zip_map,) = (node for node in model.graph.node if node.op_type == "ZipMap")
        labels = [*zip_map.attribute[0].ints, *(label.decode() for label in zip_map.attribute[0].strings)]
        expected = np.array([[row[label] for label in labels] for row in expected], np.float32)
    if expected.dtype == object:
        assert got.shape == expected.shape, (got.shape, expected.shape)
        assert [text.decode() for text in got.flat] == list(expected.flat), (got, expected)
        return
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (got.dtype, got.shape, expected.shape)
    scale = np.nanmax(np.abs(expected), initial=1)
    most = tolerance * scale if expected.dtype.kind == "f" else int(tolerance)
    np.testing.assert_allclose(got.astype(float), expected.astype(float), rtol=0, atol=most)


def check(address: str, case: Case) -> None:
    written = {node.op_type for node in case.model.graph.node}
    assert written >= set(case.holds.split()), f"the model has only {written}"
    program = case.model.SerializeToString()
    version = call(address, f"{case.name}/versions", program)["version"]
    steps = {step["op"] for step in call(address, f"{case.name}/versions/{version}/plan")["steps"]}
    assert steps >= set(case.steps.split()), f"the plan has only {steps}"

    oracle, outputs = case.oracle or onnx_runtime(program), [output.name for output in case.model.graph.output]
    for feeds in case.requests:
        for got, expected in zip(served(address, case.name, feeds, outputs), oracle(feeds), strict=True):
            assert_agrees(got, expected, case.tolerance, case.model)


def onnx_runtime(program: bytes) -> Callable[[Feeds], Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    # Otherwise its 8-bit products saturate on CPUs without VNNI.
    options.add_session_config_entry("session.x64quantprecision", "1")
    session = onnxruntime.InferenceSession(program, options)
    return lambda feeds: session.run(None, feeds)


def check_all(address: str, families: Iterable[Callable[[], Iterable[Case]]]) -> None:
    """Reports every case that fails, and then exits."""
    faults = []
    for case in (case for family in families for case in family()):
        try:
            check(address, case)
        except Exception as error:
            faults.append(f"{case.name}: {error}")
    sys.exit("\n".join(faults) or None)
