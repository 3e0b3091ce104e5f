"""Small programs, and a test case with a server of its own."""

import json
import unittest
from pathlib import Path
from typing import Any

import numpy as np
from client import Array, Reply, Server

ROOT = Path(__file__).parents[2]
ADMIN_KEY = "the-admin-key-of-the-tests"
STATE = [{"input": "sum", "output": "next"}]
EXTREMES: dict[str, Array] = {
    "BOOL": np.array([True, False]),
    **{
        kind.upper(): np.array([np.iinfo(kind).min, np.iinfo(kind).max], kind)
        for kind in ("uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64")
    },
    **{f"FP{bits}": np.array([0.1, np.nan, np.inf, -np.inf], f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.array([b"", "naïve 字".encode()], object),
}


def program(inputs: dict[str, tuple[str, list[Any]]], *ops: tuple[str, list[str], str], **more: Any) -> bytes:
    """Every operator's result is an output, unless `outputs` is given."""
    described = [{"name": name, "datatype": datatype, "shape": shape} for name, (datatype, shape) in inputs.items()]
    nodes = [{"op": op, "name": result, "inputs": operands, "outputs": [result]} for op, operands, result in ops]
    return json.dumps({"inputs": described, "ops": nodes, "outputs": [op[2] for op in ops], **more}).encode()


def echo(datatype: str = "FP32", shape: tuple[Any, ...] = ("n",)) -> bytes:
    return program({"x": (datatype, list(shape))}, ("Identity", ["x"], "y"))


def times(factor: float, shape: tuple[Any, ...] = ("n",)) -> bytes:
    constants = [{"name": "k", "datatype": "FP32", "shape": [], "data": [factor]}]
    return program({"x": ("FP32", list(shape))}, ("Mul", ["x", "k"], "y"), constants=constants)


def running_sum() -> bytes:
    """With STATE, `y` is the sum of a sequence's `x` so far."""
    inputs = dict.fromkeys(("x", "sum"), ("FP32", [1]))
    return program(inputs, ("Add", ["sum", "x"], "next"), ("Identity", ["next"], "y"))


def counter() -> bytes:
    """Counts up to `x`, which takes as long as a test likes."""
    constants = [
        {"name": "zero", "datatype": "INT64", "shape": [], "data": [0]},
        {"name": "one", "datatype": "INT64", "shape": [], "data": [1]},
    ]
    inputs: dict[str, tuple[str, list[Any]]] = {"turn": ("INT64", []), "go": ("BOOL", []), "count": ("INT64", [])}
    body = json.loads(program(inputs, ("Identity", ["go"], "go_on"), ("Add", ["count", "one"], "next")))
    whole = json.loads(program({"x": ("INT64", [])}, ("Loop", ["x", "", "zero"], "y"), constants=constants))
    whole["ops"][0]["attributes"] = {"body": body}
    return json.dumps(whole).encode()


def floats(*values: Any) -> Array:
    return np.array(values, np.float32)


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


def call(server: Server, method: str, path: str, body: Any = b"", headers: dict[str, str] | None = None) -> Reply:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    return server.exchange(method, path, [(content, headers or {})])[0]


def make_key(server: Server, name: str, role: str = "infer", **fields: Any) -> str:
    return str(
        call(server, "POST", "/v1/keys", {"name": name, "role": role, **fields}, bearer(ADMIN_KEY)).json()["key"]
    )


def key_metric(server: Server, what: str, name: str) -> int:
    """The requests, refusals or tokens of the keys that have this name."""
    lines = call(server, "GET", "/metrics", headers=bearer(ADMIN_KEY)).body.decode().splitlines()
    (line,) = (line for line in lines if line.startswith(f'millrace_key_{what}_total{{key="{name}"}} '))
    return int(line.split()[-1])


class Served(unittest.TestCase):
    """Each test has a fresh server."""

    def start(self, *flags: str, **variables: str) -> Server:
        server = Server(*flags, env=variables)
        self.addCleanup(server.close)
        server.start()
        return server

    def setUp(self) -> None:
        self.server = self.start()
