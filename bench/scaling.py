"""How time and memory grow at ten times the usual size."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from engines import ONNX_RUNTIME, InProcess, Peer, Served, median_ms
from footprint import first_answer_ms
from generation import conversation, millrace, precisions, scaled
from latency import alternate
from loopback import Server, encode, resident_mib
from setting import Row, Setting
from zoo import Case, find, write_text_model

GROWTHS = [
    ("batch", Case("minilm", (8, 128)), Case("minilm", (80, 128))),
    ("length", Case("minilm", (1, 50)), Case("minilm", (1, 500))),
    ("batch", Case("resnet50", (1,)), Case("resnet50", (10,))),
]
WIDTH = 512


def growth(usual: Row, tenfold: Row) -> Row:
    return {name: f"× {tenfold[name] / figure:.1f}" for name, figure in usual.items() if isinstance(figure, float)}


def measure_size(setting: Setting, case: Case) -> Row:
    file, threads = find(setting, case.model), max(setting.threads)
    with Server(setting.binary, threads) as server, Peer(case, ONNX_RUNTIME, file, threads) as peer:
        server.push(file)
        # The upload's own peak would hide the request's.
        server.restart()
        ours_ms, theirs_ms = alternate(replace(setting, rounds=1), [Served(case, server), peer])
        return {
            **case.labels,
            "Millrace ms": ours_ms,
            "ONNX Runtime ms": theirs_ms,
            "Millrace peak MiB": resident_mib(server.process.pid, peak=True),
            "ONNX Runtime peak MiB": peer.call(InProcess.peak_mib),
        }


def scaling(setting: Setting) -> Iterator[Row]:
    """Time and peak memory at ten times the usual batch and length, beside ONNX Runtime."""
    for what, *cases in GROWTHS:
        if setting.wants(cases[0].model):
            rows = [measure_size(setting, case) for case in cases]
            yield from rows
            yield {"model": rows[0]["model"], "shape": f"10 times the {what}"} | growth(*rows)


def measure_context(setting: Setting, precision: str, length: int) -> Row:
    with millrace(setting, precision, False) as (engine,):
        reply = engine.chat(conversation(length, "context"), scaled(setting, 64))
        return {
            "weights": precision,
            "prompt's tokens": length,
            "first token ms": reply.first_token_ms,
            "each later token ms": 1e3 / reply.rate,
            "resident MiB": resident_mib(engine.pid),
        }


def context(setting: Setting) -> Iterator[Row]:
    """SmolLM2's time and memory after a prompt of 400 tokens, and of ten times that."""
    for precision in (precision for precision in precisions(setting) if precision == "int8"):
        rows = [measure_context(setting, precision, scaled(setting, length)) for length in (400, 4000)]
        yield from rows
        yield {"weights": precision, "prompt's tokens": "10 times as many"} | growth(*rows)


def measure_count(setting: Setting, count: int) -> Row:
    random, request = np.random.default_rng(0), encode({"x": np.ones((1, WIDTH), np.float32)})
    graph = f"(float[batch, {WIDTH}] x) => (float[batch, {WIDTH}] y) {{ h = MatMul(x, w)  y = Relu(h) }}"
    with Server(setting.binary, max(setting.threads)) as server:
        file, pushing = Path(server.folder.name, "model.onnx"), 0.0
        for index in range(count):
            write_text_model(file, graph, w=random.standard_normal((WIDTH, WIDTH), np.float32))
            start = time.perf_counter()
            server.push(file, str(index))
            pushing += time.perf_counter() - start

        def ask(index: int) -> None:
            server.infer(request, str(index))

        def ask_all() -> None:
            for index in range(count):
                ask(index)

        return {
            "models": count,
            "push of one ms": 1e3 * pushing / count,
            "restart to one answer ms": first_answer_ms(server, lambda: ask(count - 1)),
            "restart to an answer from each ms": first_answer_ms(server, ask_all),
            "request ms": median_ms(ask, count, setting.seconds),
            "resident MiB": resident_mib(server.process.pid),
        }


def many(setting: Setting) -> Iterator[Row]:
    """Time and memory with 10 and 100 models, each a layer with 1 MiB of its own weights, asked in turn."""
    if setting.wants("layer"):
        rows = [measure_count(setting, count) for count in (10, 100)]
        yield from rows
        yield {"models": "10 times as many"} | growth(*rows)
