"""Runs the onnx package's operator tests through a server: each case whose inputs and outputs the protocol can carry.

A wrong answer or a server fault fails the run, and so does a refusal that is not expected.
"""

import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from fnmatch import fnmatch
from functools import partial
from typing import Any

import numpy as np
import onnx
from client import DATATYPES, Array, Server, Tensors
from onnx.backend.test.case.node import collect_testcases

# Cases that are refused: training, and JPEG 2000.
LEFT_OUT = ("test_adagrad*", "test_adam*", "test_momentum*", "test_nesterov*", "test_training_*", "*_decode_jpeg2k_*")
# Cases whose expected values a right answer may miss.
EXCUSED = (
    "test_bernoulli*",  # one generator's numbers
    # Counts the overhang of `ceil_mode` as padding, which PyTorch and ONNX Runtime do not.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
)


def is_carried(value: onnx.ValueInfoProto) -> bool:
    code = value.type.tensor_type.elem_type
    return bool(code) and onnx.helper.tensor_dtype_to_np_dtype(code).name in DATATYPES


def named(values: Sequence[onnx.ValueInfoProto], data: Sequence[Any]) -> Tensors:
    arrays = (onnx.numpy_helper.to_array(it) if isinstance(it, onnx.TensorProto) else np.asarray(it) for it in data)
    typed = (array.astype(object) if array.dtype.kind in "US" else array for array in arrays)
    return {value.name: array for value, array in zip(values, typed, strict=False)}


def agrees(got: Array, want: Array, rtol: float, atol: float) -> bool:
    if (got.dtype, got.shape) != (want.dtype, want.shape):
        return False
    if want.dtype.kind in "biuO":
        return np.array_equal(got, want)
    if want.dtype.itemsize == 2:  # a step of these types is coarser than the cases' own tolerance
        rtol = max(rtol, 2 * float(np.spacing(np.ones(1, want.dtype))[0]))
    return np.allclose(got.astype(float), want.astype(float), rtol, max(atol, 1e-6), equal_nan=True)


def verdict(server: Server, case: Any) -> tuple[str, str]:
    """A word, in capitals if it fails the run, and why."""
    graph = case.model.graph
    reply = server.try_upload(case.name, case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        if reply.status < 300:
            reply = server.send(case.name, named(graph.input, inputs))
        if reply.status >= 300:
            refusal = "refused" if any(fnmatch(case.name, it) for it in LEFT_OUT) else "REFUSED"
            return refusal if reply.status == 400 else "FAULT", reply.error()[2]
        got = reply.tensors()
        for name, want in named(graph.output, outputs).items():
            is_fourier = graph.node[-1].op_type in ("DFT", "STFT")  # its zeros are sums of large terms
            if not agrees(got[name], want, case.rtol, 1e-6 * np.abs(want).max() if is_fourier else case.atol):
                return "excused" if any(fnmatch(case.name, it) for it in EXCUSED) else "WRONG", f"output '{name}'"
    return "passed", ""


def run_case(server: Server, case: Any) -> tuple[str, str]:
    try:
        return verdict(server, case)
    finally:
        server.request("DELETE", f"/v1/models/{case.name}")


def main(word: str = "") -> int:
    with warnings.catch_warnings(action="ignore"):
        cases: list[Any] = [case for case in collect_testcases() if word in case.name]
    cases = [case for case in cases if all(map(is_carried, [*case.model.graph.input, *case.model.graph.output]))]
    counts = Counter[str]()
    with closing(Server()) as server, ThreadPoolExecutor(3) as pool:
        server.start()
        for case, (result, why) in zip(cases, pool.map(partial(run_case, server), cases), strict=True):
            counts[result] += 1
            if result.isupper() or (word and why):
                print(result, case.name, why[:200])
    summary = ", ".join(f"{count} {result}" for result, count in counts.most_common())
    print(f"Of {len(cases)} cases in onnx {onnx.__version__}: {summary}")
    return int(not cases or any(result.isupper() for result in counts))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
