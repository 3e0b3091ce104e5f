"""Starts the real binary on loopback and talks to it, with only the standard library and NumPy."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from waiting import PATIENCE

Array = NDArray[Any]
Tensors = dict[str, Array]
Message = tuple[bytes, dict[str, str]]

DATATYPES = {
    "bool": "BOOL",
    "object": "BYTES",
    "bfloat16": "BF16",  # NumPy knows it once onnx is imported
    **{f"float{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind.upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}


def to_bytes(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    texts = (text if isinstance(text, bytes) else text.encode() for text in array.flat)
    return b"".join(len(text).to_bytes(4, "little") + text for text in texts)


def from_bytes(raw: bytes, dtype: str) -> Array:
    if dtype != "object":
        return np.frombuffer(raw, dtype)
    texts = []
    while raw:
        end = 4 + int.from_bytes(raw[:4], "little")
        texts.append(raw[4:end].decode())
        raw = raw[end:]
    return np.array(texts, object)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self) -> Any:
        assert self.status in (200, 201), f"{self.status} {self.body[:2000]!r}"
        return json.loads(self.body[: int(self.headers.get("Inference-Header-Content-Length", len(self.body)))])

    def tensors(self) -> Tensors:
        outputs, tensors = self.json()["outputs"], {}
        offset = int(self.headers["Inference-Header-Content-Length"])
        for output in outputs:
            end = offset + output["parameters"]["binary_data_size"]
            flat = from_bytes(self.body[offset:end], DTYPES[output["datatype"]])
            tensors[output["name"]], offset = flat.reshape(output["shape"]), end
        return tensors

    def error(self) -> tuple[int, str, str]:
        assert self.status >= 400, "the request should have failed"
        body = json.loads(self.body)
        return self.status, body["code"], body["error"]

    def run_seconds(self) -> float:
        return float(self.headers["Server-Timing"].split("run;dur=")[1].split(",")[0]) / 1000


def encode(inputs: Tensors) -> Message:
    data = {name: to_bytes(array) for name, array in inputs.items()}
    described = [
        {
            "name": name,
            "datatype": DATATYPES[array.dtype.name],
            "shape": array.shape,
            "parameters": {"binary_data_size": len(data[name])},
        }
        for name, array in inputs.items()
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *data.values()])
    return body, {"Inference-Header-Content-Length": str(len(head))}


class Server:
    """`millrace serve` with a data folder of its own, which lasts from one start to the next."""

    def __init__(self, *flags: str, launcher: Sequence[str] = (), env: Mapping[str, str] | None = None) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="millrace-"))
        self.launcher = launcher
        self.command = [os.environ["MILLRACE_BIN"], "serve", "--listen", "127.0.0.1:0", *flags]
        self.command += ["--data-dir", str(self.folder / "data")]
        if "--request-timeout" not in flags:
            self.command += ["--request-timeout", f"{PATIENCE}s"]
        # Every flag is also a variable, and a developer's own database or collector must not reach a test.
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(("MILLRACE_", "OTEL_"))}
        self.env |= env or {}
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        with (self.folder / "log").open("wb") as log:
            self.process = subprocess.Popen([*self.launcher, *self.command], stdout=log, stderr=log, env=self.env)
        deadline = time.monotonic() + PATIENCE
        while not (listening := re.search(r"listening on https?://(\S+)\n", self.log())):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise ChildProcessError(f"the server did not start (status {self.process.poll()}):\n{self.log()}")
            time.sleep(0.02)
        self.address = listening[1]

    def launched_pid(self) -> int | None:
        """A launcher reports only when the server under it ends. The data folder tells which process that is."""
        for path in Path("/proc").glob("[0-9]*/cmdline") if self.launcher else ():
            with contextlib.suppress(OSError):
                if path.read_bytes().split(b"\0")[:-1] == [os.fsencode(part) for part in self.command]:
                    return int(path.parent.name)
        return None

    def stop(self) -> None:
        if self.process and self.process.poll() is None:
            os.kill(self.launched_pid() or self.process.pid, signal.SIGTERM)
            try:
                self.process.wait(30)
            finally:
                self.process.kill()

    def close(self) -> None:
        self.stop()
        shutil.rmtree(self.folder)

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def exchange(self, method: str, path: str, messages: Sequence[Message]) -> list[Reply]:
        """Each message's last byte is held back until all the rest is sent, so that they arrive together."""
        connections = [http.client.HTTPConnection(self.address, timeout=PATIENCE + 10) for _ in messages]
        try:
            for connection, (body, headers) in zip(connections, messages, strict=True):
                connection.request(method, path, memoryview(body)[:-1], headers | {"Content-Length": str(len(body))})
            for connection, (body, _) in zip(connections, messages, strict=True):
                connection.send(body[-1:])
            replies = (connection.getresponse() for connection in connections)
            return [Reply(reply.status, reply.headers, reply.read()) for reply in replies]
        except OSError as error:
            raise ConnectionError(f"{method} {path} got no reply. The log ends:\n{self.log()[-2000:]}") from error
        finally:
            for connection in connections:
                connection.close()

    def request(self, method: str, path: str) -> Reply:
        return self.exchange(method, path, [(b"", {})])[0]

    def try_upload(
        self, name: str, program: bytes, files: Mapping[str, bytes] | None = None, /, **settings: Any
    ) -> Reply:
        boundary, form = uuid.uuid4().hex, []
        parts = [('name="settings"', json.dumps(settings).encode()), ('name="program"', program)]
        parts += [(f'name="file"; filename="{file}"', content) for file, content in (files or {}).items()]
        for part, content in parts:
            form += [
                f"--{boundary}\r\nContent-Disposition: form-data; {part}\r\n\r\n".encode(),
                content,
                b"\r\n",
            ]
        body = b"".join([*form, f"--{boundary}--\r\n".encode()])
        headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
        return self.exchange("POST", f"/v1/models/{name}/versions", [(body, headers)])[0]

    def upload(self, program: bytes, **settings: Any) -> str:
        name = uuid.uuid4().hex
        self.try_upload(name, program, **settings).json()
        return name

    def plan(self, model: str) -> Any:
        return self.request("GET", f"/v1/models/{model}/versions/latest/plan").json()

    def send_together(self, model: str, requests: Sequence[Tensors]) -> list[Reply]:
        return self.exchange("POST", f"/v2/models/{model}/infer", [encode(inputs) for inputs in requests])

    def send(self, model: str, inputs: Tensors) -> Reply:
        return self.send_together(model, [inputs])[0]

    def infer(self, model: str, inputs: Tensors) -> Tensors:
        return self.send(model, inputs).tensors()

    def metric(self, name: str, label: str = "") -> float:
        """The sum of the series whose labels contain `label`."""
        lines = self.request("GET", "/metrics").body.decode().splitlines()
        series = [line for line in lines if re.match(name + r"\b", line)]
        assert series or label, f"there is no metric {name}"
        return sum(float(line.split()[-1]) for line in series if label in line)


def assert_close(got: Array, want: Array, tolerance: float, what: str) -> None:
    """Floats may differ by `tolerance` of the largest expected magnitude. All else must be equal."""
    assert (got.dtype, got.shape) == (want.dtype, want.shape), (
        f"{what}: {got.dtype}{got.shape}, not {want.dtype}{want.shape}"
    )
    if want.dtype.kind == "f":
        scale = float(np.abs(want[np.isfinite(want)]).max(initial=0))
        np.testing.assert_allclose(got.astype(float), want.astype(float), rtol=0, atol=tolerance * scale, err_msg=what)
    else:
        np.testing.assert_array_equal(got, want, err_msg=what)
