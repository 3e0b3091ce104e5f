"""What each further replica costs the one Postgres that they share."""

import json
import random
import re
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
from loopback import JSON_LENGTH, Server, encode
from setting import ROOT, Row, Setting
from zoo import write_text_model

COUNTS = (1, 4, 16)
# 16 MiB of weights in a table, so that asking which version answers takes next to no CPU from the loads.
ROWS, WIDTH = 4096, 1024
GRAPH = f"(int64[n] x) => (float[n, {WIDTH}] y) {{ y = Gather(table, x) }}"
ASKING_PAUSE_SECONDS, IDLE_SECONDS, PATIENCE_SECONDS = 0.02, 8, 120


@dataclass
class Load:
    seconds: float = 0
    statements: int = 0
    sent_bytes: int = 0
    cpu_seconds: float = 0


class Postgres:
    """A throwaway one, which counts its statements."""

    def __init__(self, stack: ExitStack) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="millrace-postgres."))
        stack.callback(self.manage, "remove")
        self.url = self.manage("create")
        self.query("ALTER SYSTEM SET shared_preload_libraries = pg_stat_statements")
        self.manage("crash")
        self.manage("start")
        self.query("CREATE EXTENSION pg_stat_statements")

    def manage(self, verb: str) -> str:
        return subprocess.check_output([ROOT / "tests/postgres", verb, self.folder], text=True).strip()

    def query(self, statement: str) -> str:
        return subprocess.check_output(["psql", "-XAt", "-c", statement, self.url], text=True)

    def statements(self) -> int:
        return int(self.query("SELECT sum(calls) FROM pg_stat_statements WHERE query NOT LIKE '%pg_stat_statements%'"))

    def sent_bytes(self) -> dict[str, int]:
        """On each open connection, as the kernel counts them."""
        port = (self.folder / "port").read_text().strip()
        sockets = subprocess.check_output(["ss", "-HOtin", "state", "established", f"sport = :{port}"], text=True)
        return {peer: int(sent) for peer, sent in re.findall(r"(?m)^\d+ +\d+ +\S+ +(\S+).*bytes_acked:(\d+)", sockets)}

    def cpu_seconds(self) -> dict[str, float]:
        """Of each of its processes."""
        first, used = (self.folder / "data/postmaster.pid").read_text().split()[0], {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with suppress(OSError):
                if first in (stat.parent.name, stat.read_text().rsplit(")", 1)[1].split()[1]):
                    used[stat.parent.name] = int(stat.with_name("schedstat").read_text().split()[0]) / 1e9
        return used

    @contextmanager
    def measuring(self) -> Iterator[Load]:
        """The statements are counted outermost, so that the counting is in no other figure."""
        load, statements, sent, used = Load(), self.statements(), self.sent_bytes(), self.cpu_seconds()
        start = time.perf_counter()
        yield load
        load.seconds = time.perf_counter() - start
        load.cpu_seconds = sum(now - used.get(pid, 0) for pid, now in self.cpu_seconds().items())
        load.sent_bytes = sum(now - sent.get(peer, 0) for peer, now in self.sent_bytes().items())
        load.statements = self.statements() - statements


def await_version(servers: list[Server], version: int) -> None:
    """The requests name no version, since one that a replica does not know would make it poll at once."""
    request, give_up = encode({"x": np.zeros(1, np.int64)}), time.monotonic() + PATIENCE_SECONDS

    def answering(server: Server) -> int:
        server.infer(request)
        return int(json.loads(server.content[: int(server.reply.headers[JSON_LENGTH])])["model_version"])

    while servers := [server for server in servers if answering(server) != version]:
        if time.monotonic() > give_up:
            raise RuntimeError(f"version {version} did not reach {len(servers)} replicas")
        time.sleep(ASKING_PAUSE_SECONDS)


def roll_out(database: Postgres, servers: list[Server]) -> tuple[float, Load]:
    """How long the upload took, and the load until every replica answered with its version."""
    file = Path(servers[0].folder.name, "model.onnx")
    write_text_model(file, GRAPH, table=np.random.default_rng().random((ROWS, WIDTH), np.float32))
    program, connection = file.read_bytes(), servers[0].connection
    # Or else each upload would begin at the same point between two polls.
    time.sleep(random.random() / 2)
    with database.measuring() as load:
        start = time.perf_counter()
        connection.request("POST", "/v1/models/m/versions", program)
        reply = json.load(connection.getresponse())
        uploading = time.perf_counter() - start
        if "version" not in reply:
            raise RuntimeError(reply)
        await_version(servers, reply["version"])
    return uploading, load


def measure_fleet(setting: Setting, database: Postgres, servers: list[Server]) -> Row:
    # The first opens the pools' connections.
    _, *rollouts = (roll_out(database, servers) for _ in range(1 + 2 * setting.rounds))
    loads = [load for _, load in rollouts]
    with database.measuring() as idle:
        time.sleep(max(1, IDLE_SECONDS * setting.seconds))
    return {
        "replicas": len(servers),
        "upload ms": 1e3 * median(uploading for uploading, _ in rollouts),
        "until all answer ms": 1e3 * median(load.seconds for load in loads),
        "at worst ms": 1e3 * max(load.seconds for load in loads),
        "rollout statements": round(median(load.statements for load in loads)),
        "rollout MiB sent": median(load.sent_bytes for load in loads) / 2**20,
        "rollout CPU ms": 1e3 * median(load.cpu_seconds for load in loads),
        "idle statements/s": idle.statements / idle.seconds,
        "idle kB/s sent": idle.sent_bytes / idle.seconds / 1e3,
        "idle CPU ms/s": 1e3 * idle.cpu_seconds / idle.seconds,
        "connections": len(database.sent_bytes()),
    }


def replicas(setting: Setting) -> Iterator[Row]:
    """A 16 MiB upload's way to 1, 4 and 16 replicas, and their Postgres's load in that rollout and when idle."""
    if not setting.wants("layer"):
        return
    if not shutil.which("ss"):
        subprocess.run([ROOT / "tests/install", "iproute2"], check=True)
    with ExitStack() as stack:
        database, servers = Postgres(stack), list[Server]()
        for count in COUNTS:
            while len(servers) < count:
                server = Server(setting.binary, threads=1)
                server.environment["MILLRACE_DATABASE_URL"] = database.url
                servers.append(stack.enter_context(server))
            yield measure_fleet(setting, database, servers)
