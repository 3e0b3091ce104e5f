"""The server's CPU time for an upload, with 10 stored models and with 2,000. It needs Linux, and no packages."""

import argparse
import http.client
import json
import os
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

STORED = (10, 2000)
UPLOADS = 50
# Uploads are spread out, and then left to settle, so that the background work which they set off is counted.
PAUSE_SECONDS, SETTLE_SECONDS = 0.2, 3
FILLING_CLIENTS = 8
WIDTH = 8


def program(seed: int) -> str:
    """One layer, with weights of its own."""
    weights = {"name": "w", "datatype": "FP32", "shape": [WIDTH, WIDTH], "data": [seed, *range(1, WIDTH * WIDTH)]}
    inputs = [{"name": "x", "datatype": "FP32", "shape": ["n", WIDTH]}]
    ops = [{"op": "MatMul", "inputs": ["x", "w"], "outputs": ["y"]}]
    return json.dumps({"inputs": inputs, "constants": [weights], "ops": ops, "outputs": ["y"]})


def cpu_seconds(pid: int) -> float:
    fields = Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def upload(port: int, serial: int) -> None:
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", f"/v1/models/m{serial}/versions", program(serial))
        reply = connection.getresponse()
        if reply.status != 201:
            raise RuntimeError(reply.read().decode())


def measure(pid: int, port: int) -> None:
    have = 0
    for stored in STORED:
        with ThreadPoolExecutor(FILLING_CLIENTS) as clients:
            list(clients.map(partial(upload, port), range(have, stored)))
        have = stored + UPLOADS
        time.sleep(SETTLE_SECONDS)
        before = cpu_seconds(pid)
        for serial in range(stored, have):
            upload(port, serial)
            time.sleep(PAUSE_SECONDS)
        time.sleep(SETTLE_SECONDS)
        print(f"{stored:>5} models: {1e3 * (cpu_seconds(pid) - before) / UPLOADS:.1f} ms of CPU an upload", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--database-url", help="an empty Postgres database, in place of SQLite")
    arguments = parser.parse_args()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MILLRACE_")}
    with tempfile.TemporaryDirectory() as folder:
        command = [arguments.binary, "serve", "--device=cpu", "--listen=127.0.0.1:0", f"--data-dir={folder}"]
        command += [f"--database-url={arguments.database_url}"] if arguments.database_url else []
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment | {"MILLRACE_LOG": "warn"}) as server:
            try:
                assert server.stdout
                measure(server.pid, int(server.stdout.readline().rsplit(b":", 1)[1]))
            finally:
                server.kill()


if __name__ == "__main__":
    main()
