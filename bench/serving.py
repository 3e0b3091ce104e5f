"""Requests a second under a closed loop of clients, beside Triton."""

import asyncio
import http.client
import itertools
import re
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import numpy as np
from loopback import Server, encode
from setting import ROOT, Row, Setting
from zoo import Tensors, find, tokens, write_text_model

# The model, the clients, and whether tensors are binary.
LOADS = [("relu", 1, True), ("relu", 16, True), ("minilm", 16, True), ("minilm", 16, False)]
PATIENCE_SECONDS = 120


def workload(model: str) -> list[Tensors]:
    random = np.random.default_rng(0)
    if model == "relu":
        return [{"x": random.standard_normal((1, 16), np.float32)}]
    return [tokens(random, 1, int(length)) for length in random.permutation(np.arange(8, 129))]


def on_the_wire(tensors: Tensors, binary: bool) -> bytes:
    body, headers = encode(tensors, binary)
    headers |= {"Host": "127.0.0.1", "Content-Length": str(len(body))}
    head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"POST /v2/models/m/infer HTTP/1.1\r\n{head}\r\n".encode() + body


async def client(port: int, requests: Iterator[bytes], deadline: float) -> list[float]:
    """It shares the cores with the server, so it parses no reply."""
    reader, writer = await asyncio.open_connection("127.0.0.1", port, limit=1 << 22)
    latencies: list[float] = []
    while (start := time.perf_counter()) < deadline or not latencies:
        writer.write(next(requests))
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"\ncontent-length: *(\d+)", head.lower())
        body = await reader.readexactly(int(length[1])) if length else b""
        if not length or head.split()[1] != b"200":
            raise RuntimeError(f"a request failed: {head!r} {body[:300]!r}")
        latencies.append(time.perf_counter() - start)
    writer.close()
    return latencies


async def load(port: int, encoded: list[bytes], clients: int, seconds: float) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in milliseconds."""
    requests, start = itertools.cycle(encoded), time.perf_counter()
    running = asyncio.gather(*(client(port, requests, start + seconds) for _ in range(clients)))
    latencies = np.concatenate(await asyncio.wait_for(running, seconds + PATIENCE_SECONDS))
    return len(latencies) / (time.perf_counter() - start), 1e3 * float(np.percentile(latencies, 99))


def is_ready(port: int) -> bool:
    with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port, timeout=5)) as connection:
        connection.request("GET", "/v2/models/m/ready")
        return connection.getresponse().status == 200
    return False


@contextmanager
def triton(setting: Setting, file: Path, copies: int, folder: Path) -> Iterator[int]:
    with ExitStack() as stack:
        ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(2)]
    command = [setting.python("peers/triton.txt"), ROOT / "bench/peers/triton_peer.py", file, *ports, copies]
    log, give_up = folder / "triton.log", time.monotonic() + PATIENCE_SECONDS
    with log.open("w") as out, subprocess.Popen(list(map(str, command)), cwd=folder, stdout=out, stderr=out) as process:
        try:
            while not is_ready(ports[0]):
                if process.poll() is not None or time.monotonic() > give_up:
                    raise RuntimeError(f"Triton did not start:\n{log.read_text()[-2000:]}")
                time.sleep(0.2)
            yield ports[0]
        finally:
            process.terminate()


def serving(setting: Setting) -> Iterator[Row]:
    """Requests a second from 1 and 16 clients, beside Triton with ONNX Runtime."""
    threads = max(setting.threads)
    for model, clients, binary in (each for each in LOADS if setting.wants(each[0])):
        encoded = [on_the_wire(tensors, binary) for tensors in workload(model)]
        with Server(setting.binary, threads) as server:
            folder, relu = Path(server.folder.name), "(float[batch, 16] x) => (float[batch, 16] y) { y = Relu(x) }"
            file = write_text_model(folder / "relu.onnx", relu) if model == "relu" else find(setting, model)
            server.push(file)
            with triton(setting, file, 1 if model == "relu" else threads, folder) as port:
                # The first round only warms up.
                _, *rounds = [
                    [asyncio.run(load(each, encoded, clients, seconds)) for each in (server.port, port)]
                    for seconds in [setting.seconds, *[3 * setting.seconds] * setting.rounds]
                ]
        ours, theirs = map(max, zip(*rounds, strict=True))
        yield {
            "model": "one Relu" if model == "relu" else "MiniLM, 8 to 128 tokens",
            "clients": clients,
            "tensors": "binary" if binary else "JSON",
            "Millrace requests/s": ours[0],
            "Triton requests/s": theirs[0],
            "ratio": ours[0] / theirs[0],
            "Millrace p99 ms": ours[1],
            "Triton p99 ms": theirs[1],
        }
