"""Latency and bus bandwidth of an FP32 sum between two ranks on loopback, for Millrace and for Gloo.

Millrace's ranks are two servers with their sidecars. It runs a chain of sums, and a chain of one; the difference
between their times, as the server gives them, leaves out all that a request costs apart from its collectives.
"""

import argparse
import http.client
import json
import os
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4 * KIB * 4**power for power in range(8)]


def repeats_at(size: int) -> int:
    return 100 if size <= MIB else 10


def start(stack: ExitStack, *command: str | Path, **settings: str) -> subprocess.Popen[str]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MILLRACE_")} | settings
    process = stack.enter_context(
        subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    )
    stack.callback(process.kill)
    return process


def next_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    return process.stdout.readline().strip() or sys.exit(f"{process.args!r} has ended")


def chain(sums: int) -> dict[str, Any]:
    """Fills a tensor with `x`, sums it over the ranks again and again, and gives its last element."""
    return {
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [1]}, {"name": "n", "datatype": "INT64", "shape": [1]}],
        "constants": [{"name": "last", "datatype": "INT64", "shape": [1], "data": [-1]}],
        "ops": [
            {"op": "Expand", "inputs": ["x", "n"], "outputs": ["h0"]},
            *(
                {"op": "AllReduce", "domain": "millrace", "inputs": [f"h{i}"], "outputs": [f"h{i + 1}"]}
                for i in range(sums)
            ),
            {"op": "Gather", "inputs": [f"h{sums}", "last"], "outputs": ["y"]},
        ],
        "outputs": ["y"],
    }


class Millrace:
    def __init__(self, stack: ExitStack, folder: Path, binary: str, database_url: str) -> None:
        settings = {
            "MILLRACE_LISTEN": "127.0.0.1:0",
            "MILLRACE_DATABASE_URL": database_url,
            "MILLRACE_CLUSTER_SECRET": secrets.token_hex(),
            "MILLRACE_LOG": "error",
        }
        for rank in range(2):
            sidecar = next_line(start(stack, binary, "sidecar", **settings)).split()[-1]
            flags = ["--sidecar", sidecar, "--device", "cpu", "--threads", "1", "--data-dir", str(folder / str(rank))]
            self.address = next_line(start(stack, binary, "serve", *flags, **settings)).rsplit("/", 1)[1]
        give_up = time.monotonic() + 60
        while sum(node["sidecar"] is not None for node in self.call("GET", "/v1/nodes")[0]["nodes"]) < 2:
            assert time.monotonic() < give_up, "the nodes did not find each other"
            time.sleep(0.1)
        for sums in {1, *(1 + repeats_at(size) for size in SIZES)}:
            parts = {"program": chain(sums), "settings": {"ranks": 2}}
            form = "".join(
                f'--part\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{json.dumps(part)}\r\n'
                for name, part in parts.items()
            )
            path = f"/v1/models/chain-{sums}/versions"
            self.call("POST", path, form + "--part--\r\n", "multipart/form-data; boundary=part")

    def call(self, method: str, path: str, body: str = "", content_type: str = "application/json") -> tuple[Any, str]:
        """The reply, and its Server-Timing."""
        connection = http.client.HTTPConnection(self.address, timeout=120)
        connection.request(method, path, body, {"Content-Type": content_type})
        reply = connection.getresponse()
        content = json.load(reply)
        connection.close()
        assert reply.status < 300, content
        return content, reply.getheader("Server-Timing", "")

    def chain_seconds(self, sums: int, elements: int) -> float:
        inputs = [
            {"name": "x", "datatype": "FP32", "shape": [1], "data": [2.0**-sums]},
            {"name": "n", "datatype": "INT64", "shape": [1], "data": [elements]},
        ]
        reply, timing = self.call("POST", f"/v2/models/chain-{sums}/infer", json.dumps({"inputs": inputs}))
        assert reply["outputs"][0]["data"] == [1], "Millrace gave a wrong sum"
        return float(timing.rsplit("run;dur=", 1)[1]) / 1e3

    def seconds(self, elements: int, repeats: int) -> float:
        # The first run warms the arena, as Gloo's first sum does its buffers.
        _, long, short = (self.chain_seconds(sums, elements) for sums in (1, 1 + repeats, 1))
        return (long - short) / repeats


class Gloo:
    def __init__(self, stack: ExitStack, folder: Path) -> None:
        script, loopback = Path(__file__).with_name("gloo_rank.py"), "lo0" if sys.platform == "darwin" else "lo"
        self.ranks = [
            start(stack, sys.executable, script, str(rank), folder / "meeting", GLOO_SOCKET_IFNAME=loopback)
            for rank in range(2)
        ]
        self.version, _ = map(next_line, self.ranks)

    def seconds(self, elements: int, repeats: int) -> float:
        for rank in self.ranks:
            print(elements, repeats, file=rank.stdin, flush=True)
        first, _ = map(next_line, self.ranks)
        return float(first)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", required=True)
    parser.add_argument("--database-url", required=True)
    parser.add_argument("--rounds", type=int, default=7, help="the peers take turns, and each figure is a median")
    parser.add_argument("--largest", type=int, default=SIZES[-1], metavar="BYTES")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        millrace, gloo = Millrace(stack, folder, arguments.binary, arguments.database_url), Gloo(stack, folder)
        print(f"Gloo from PyTorch {gloo.version}, on {os.cpu_count()} cores\n")
        print("| size | Millrace, µs | Gloo, µs | Millrace, GB/s | Gloo, GB/s | bandwidth ratio |")
        print("|--:" * 6 + "|")
        for size in (size for size in SIZES if size <= arguments.largest):
            work = (size // 4, repeats_at(size))
            rounds = [(millrace.seconds(*work), gloo.seconds(*work)) for _ in range(arguments.rounds)]
            ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
            name = f"{size // MIB} MiB" if size >= MIB else f"{size // KIB} KiB"
            # C20's factor, 2(n - 1)/n, is 1 for two ranks.
            bandwidths = f"{size / ours / 1e9:.2f} | {size / theirs / 1e9:.2f}"
            print(
                f"| {name} | {ours * 1e6:.0f} | {theirs * 1e6:.0f} | {bandwidths} | {theirs / ours:.2f} |", flush=True
            )


if __name__ == "__main__":
    main()
