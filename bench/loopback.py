"""Starts Millrace on loopback, and talks to it."""

import http.client
import json
import os
import re
import subprocess
import tempfile
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from zoo import Tensors

DATATYPES = {"float32": "FP32", "int64": "INT64"}
JSON_LENGTH = "Inference-Header-Content-Length"

# A body and its headers.
Encoded = tuple[bytes, dict[str, str]]


def encode(tensors: Tensors, binary: bool = True, **parameters: Any) -> Encoded:
    inputs = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in tensors.items()
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": binary} | parameters}).encode()
    if not binary:
        return head, {"Content-Type": "application/json"}
    return head + b"".join(array.tobytes() for array in tensors.values()), {JSON_LENGTH: str(len(head))}


def call(port: int, path: str, body: bytes | str | None = None, headers: dict[str, str] | None = None) -> bytes:
    """One request on a connection of its own: a POST if it has a body."""
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        reply = connection.getresponse()
        if reply.status != 200:
            raise RuntimeError(reply.read().decode())
        return reply.read()


def resident_mib(pid: int, peak: bool = False) -> float:
    """Pages of mapped files count too."""
    field = "VmHWM:" if peak else "VmRSS:"
    return int(Path(f"/proc/{pid}/status").read_text().split(field)[1].split()[0]) / 1024


class Server:
    """It has a data folder of its own, which lasts through restarts."""

    def __init__(self, binary: Path, threads: int) -> None:
        self.binary, self.threads = binary, threads
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("MILLRACE_")}

    def __enter__(self) -> Self:
        self.folder = tempfile.TemporaryDirectory()
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self.folder.cleanup()

    def start(self) -> None:
        flags = ["--device=cpu", "--listen=127.0.0.1:0", f"--data-dir={self.folder.name}", f"--threads={self.threads}"]
        environment = self.environment | {"MILLRACE_LOG": "warn"}
        self.process = subprocess.Popen([self.binary, "serve", *flags], stdout=subprocess.PIPE, env=environment)
        assert self.process.stdout
        listening = re.search(rb"http://127.0.0.1:(\d+)", self.process.stdout.readline())
        if not listening:
            raise RuntimeError("the server did not start")
        self.port = int(listening[1])
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port)

    def stop(self) -> None:
        self.connection.close()
        self.process.kill()
        self.process.communicate()

    def restart(self) -> None:
        self.stop()
        self.start()

    def command(self, *arguments: str) -> Any:
        """A client command's JSON."""
        line = [str(self.binary), *arguments, "--json", f"--url=127.0.0.1:{self.port}"]
        return json.loads(subprocess.check_output(line, env=self.environment))

    def push(self, file: Path, name: str = "m", state: dict[str, str] | None = None) -> Any:
        pairs = [{"input": past, "output": present} for past, present in (state or {}).items()]
        return self.command("push", f"{name}={file}", f"--set=state={json.dumps(pairs)}")

    def infer(self, request: Encoded, name: str = "m") -> None:
        """Reads the whole reply, and keeps it."""
        self.connection.request("POST", f"/v2/models/{name}/infer", *request)
        self.reply = self.connection.getresponse()
        self.content = self.reply.read()
        if self.reply.status != 200:
            raise RuntimeError(self.content.decode())

    def last_outputs(self) -> Tensors:
        offset, outputs = int(self.reply.headers[JSON_LENGTH]), {}
        for output in json.loads(self.content[:offset])["outputs"]:
            dtype = next(name for name, datatype in DATATYPES.items() if datatype == output["datatype"])
            array = np.frombuffer(self.content, dtype, int(np.prod(output["shape"])), offset)
            outputs[output["name"]], offset = array.reshape(output["shape"]), offset + array.nbytes
        return outputs

    def last_run_ms(self) -> float:
        return float(self.reply.headers["Server-Timing"].split("run;dur=")[1].split(",")[0])
