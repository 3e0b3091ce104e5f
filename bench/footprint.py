"""Memory, and the time to start."""

import statistics
import time
from collections.abc import Callable, Iterator

from engines import ONNX_RUNTIME, InProcess, Peer, Served
from loopback import Server, resident_mib
from setting import Row, Setting
from zoo import CASES, MODELS, find

MIB = 1 << 20
ORDERS = ["program", "priority", "memory", "auto"]


def memory(setting: Setting) -> Iterator[Row]:
    """Peak resident memory on each model's largest case, beside ONNX Runtime."""
    threads = max(setting.threads)
    for case in {case.model: case for case in CASES if setting.wants(case.model)}.values():
        file, peaks = find(setting, case.model), []
        with Server(setting.binary, threads) as server:
            server.push(file, state=case.state)
            ours = Served(case, server)
            for _ in "upload", "restart":
                ours.time_ms(setting.seconds / 4)
                peaks.append(resident_mib(server.process.pid, peak=True))
                server.restart()
        with Peer(case, ONNX_RUNTIME, file, threads) as peer:
            peer.time_ms(setting.seconds / 4)
            theirs = peer.call(InProcess.peak_mib)
        yield {
            **case.labels,
            "Millrace with the upload MiB": peaks[0],
            "Millrace after a restart MiB": peaks[1],
            "ONNX Runtime MiB": theirs,
            "ratio": theirs / max(peaks),
        }


def first_answer_ms(server: Server, ask: Callable[[], object]) -> float:
    """From starting the process again."""
    server.stop()
    start = time.perf_counter()
    server.start()
    ask()
    return 1e3 * (time.perf_counter() - start)


def startup(setting: Setting) -> Iterator[Row]:
    """Idle memory, and the time from starting a server to MiniLM's first answer, beside ONNX Runtime's load."""
    case, threads = CASES[0], max(setting.threads)
    if not setting.wants(case.model):
        return
    file, rounds = find(setting, case.model), []
    with Server(setting.binary, threads) as server:
        idle, ours = resident_mib(server.process.pid), Served(case, server)
        server.push(file)
        ours.warm_up()
        loaded = resident_mib(server.process.pid)
        for _ in range(setting.rounds):
            restart = first_answer_ms(server, lambda: ours.send(0))
            with Peer(case, ONNX_RUNTIME, file, threads) as peer:
                rounds.append((restart, peer.call(InProcess.load_ms)))
    restart, load = map(statistics.median, zip(*rounds, strict=True))
    yield {
        "with no model MiB": idle,
        "with MiniLM MiB": loaded,
        "restart to first answer ms": restart,
        "ONNX Runtime's load ms": load,
    }


def arena(setting: Setting) -> Iterator[Row]:
    """Arena MiB under each order, for a batch of 8 with 128 tokens or 224 × 224 pixels."""
    for name in (name for name in MODELS if setting.wants(name) and name not in ("forest", "boosting")):
        with Server(setting.binary, max(setting.threads)) as server:
            shapes = [tensor["shape"] for tensor in server.push(find(setting, name))["inputs"]]
            named = {size: axis for shape in shapes for axis, size in enumerate(shape) if isinstance(size, str)}
            special = {"height": 224, "width": 224, "past": 0}
            dims = [f"--dims={size}:{special.get(size, 128 if axis else 8)}" for size, axis in named.items()]
            plans = {order: server.command("plan", "m", f"--order={order}", *dims) for order in ORDERS}
        sizes = plans["auto"]["memory"]
        yield {
            "model": MODELS[name].title,
            "steps": len(plans["auto"]["steps"]),
            "all intermediates": sizes["intermediates_bytes"] / MIB,
            **{f"`{order}`": plan["memory"]["arena_bytes"] / MIB for order, plan in plans.items()},
            "live peak": sizes["peak_live_bytes"] / MIB,
        }
