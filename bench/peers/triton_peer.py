"""Serves an ONNX file as "m" on loopback with Triton, until it is stopped: triton_peer.py FILE PORT GRPC_PORT COPIES.

This is the tritonserver in PyTriton's wheel. It has only the Python back end, so ONNX Runtime runs inside that, on one
thread for each copy.
"""

import os
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import Any

import onnxruntime

TYPES = {"tensor(float)": "TYPE_FP32", "tensor(int64)": "TYPE_INT64"}


def open_session(file: str) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


class TritonPythonModel:
    def initialize(self, _: dict[str, str]) -> None:
        self.session = open_session(os.environ["PEER_MODEL"])
        self.names = [output.name for output in self.session.get_outputs()]

    def execute(self, requests: list[Any]) -> list[Any]:
        import triton_python_backend_utils as backend

        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        results = [self.session.run(self.names, feed) for feed in feeds]
        return [backend.InferenceResponse(list(map(backend.Tensor, self.names, result))) for result in results]


def configuration(file: str, copies: str) -> str:
    session = open_session(file)
    lines = ['backend: "python"', f"instance_group {{ kind: KIND_CPU count: {copies} }}"]
    for side, tensors in ("input", session.get_inputs()), ("output", session.get_outputs()):
        lines += [
            f'{side} {{ name: "{t.name}" data_type: {TYPES[t.type]} dims: {[-1] * len(t.shape)} }}' for t in tensors
        ]
    return "\n".join(lines)


def main(file: str, port: str, grpc_port: str, copies: str) -> None:
    """Writes the repository in the current folder, and becomes the server."""
    packages = Path(sysconfig.get_path("platlib"))
    home = packages / "pytriton/tritonserver"
    backend = shutil.copytree(home / "backends/python", Path("backends/python").resolve())
    shutil.copy(home / "python_backend_stubs" / sysconfig.get_python_version() / "triton_python_backend_stub", backend)
    model = Path("models/m").resolve()
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").write_text(
        f"import sys\nsys.path[:0] = {sys.path}\nfrom triton_peer import TritonPythonModel\n"
    )
    (model / "config.pbtxt").write_text(configuration(file, copies))
    flags = {
        "model-repository": model.parent,
        "backend-directory": backend.parent,
        "http-address": "127.0.0.1",
        "http-port": port,
        "grpc-address": "127.0.0.1",
        "grpc-port": grpc_port,
        "allow-metrics": "false",
        "exit-timeout-secs": 2,
    }
    libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
    command = [str(home / "bin/tritonserver"), *(f"--{flag}={value}" for flag, value in flags.items())]
    os.execve(command[0], command, os.environ | {"LD_LIBRARY_PATH": libraries, "PEER_MODEL": file})


if __name__ == "__main__":
    main(*sys.argv[1:])
