"""A pipeline of two models, beside the same graph in one file, and beside a client that asks each model in turn."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from engines import median_ms
from latency import alternate
from loopback import Server, encode
from setting import Row, Setting
from zoo import Tensors, find, tokens, write_text_model

WIDTH, CLASSES = 384, 16


@dataclass
class Way:
    server: Server
    send: Callable[[], None]

    def outputs(self) -> Tensors:
        self.send()
        return self.server.last_outputs()

    def time_ms(self, seconds: float) -> float:
        self.server.connection.close()
        return median_ms(lambda _: self.send(), 1, seconds)


def matrix(columns: int) -> Tensors:
    return {"w": (np.random.default_rng(columns).standard_normal((WIDTH, columns)) / WIDTH**0.5).astype(np.float32)}


def write_layer(file: Path) -> Path:
    form = f"float[batch, sequence, {WIDTH}]"
    graph = f"({form} x) => ({form} last_hidden_state) {{ last_hidden_state = MatMul(x, first) }}"
    return write_text_model(file, graph, first=matrix(WIDTH)["w"])


def write_head(file: Path) -> Path:
    """Its operators mean the same in the opsets of both first models."""
    graph = f"""(float[batch, sequence, {WIDTH}] last_hidden_state) => (float[batch, {CLASSES}] scores) {{
        kept = Relu(last_hidden_state)
        pooled = ReduceMean<axes = [1], keepdims = 0>(kept)
        logits = MatMul(pooled, w)
        scores = Softmax<axis = 1>(logits)
    }}"""
    return write_text_model(file, graph, **matrix(CLASSES))


def write_whole(first: Path, second: Path, file: Path) -> Path:
    import onnx

    whole, head = onnx.load(first), onnx.load(second).graph
    whole.graph.node.extend(head.node)
    whole.graph.initializer.extend(head.initializer)
    del whole.graph.output[:]
    whole.graph.output.extend(head.output)
    onnx.save(whole, file)
    return file


def write_calls(inputs: list[dict[str, object]], file: Path) -> Path:
    calls = [("first", [each["name"] for each in inputs], "hidden"), ("second", ["hidden"], "scores")]
    ops = [
        {"op": "Call", "domain": "millrace", "inputs": operands, "outputs": [result], "attributes": {"model": model}}
        for model, operands, result in calls
    ]
    described = [{key: each[key] for key in ("name", "datatype", "shape")} for each in inputs]
    file.write_text(json.dumps({"inputs": described, "ops": ops, "outputs": ["scores"]}))
    return file


def compare(setting: Setting, server: Server, request: Tensors) -> Row:
    body = encode(request)

    def in_turn() -> None:
        server.infer(body, "first")
        server.infer(encode(server.last_outputs()), "second")

    sends = [lambda: server.infer(body, "pipeline"), lambda: server.infer(body, "whole"), in_turn]
    ways = [Way(server, send) for send in sends]
    ours, *others = (way.outputs()["scores"] for way in ways)
    if not all(np.allclose(ours, other, atol=1e-5) for other in others):
        raise RuntimeError("the pipeline does not answer as its parts do")
    ours_ms, whole_ms, apart_ms = alternate(setting, ways)
    return {"pipeline ms": ours_ms, "whole ms": whole_ms, "ratio": whole_ms / ours_ms, "two requests ms": apart_ms}


def pipeline(setting: Setting) -> Iterator[Row]:
    """Two models in a pipeline, beside the same graph uploaded whole, and beside two requests."""
    threads, random = max(setting.threads), np.random.default_rng(0)
    for model in filter(setting.wants, ["minilm", "layer"]):
        with Server(setting.binary, threads) as server:
            folder = Path(server.folder.name)
            first = find(setting, model) if model == "minilm" else write_layer(folder / "first.onnx")
            second = write_head(folder / "second.onnx")
            inputs = server.push(first, "first")["inputs"]
            server.push(second, "second")
            server.push(write_whole(first, second, folder / "whole.onnx"), "whole")
            server.push(write_calls(inputs, folder / "calls.json"), "pipeline")
            steps = [len(server.command("plan", name)["steps"]) for name in ("pipeline", "whole")]
            for length in 16, 128:
                rows = {"x": random.standard_normal((1, length, WIDTH), np.float32)}
                title, request = ("MiniLM", tokens(random, 1, length)) if model == "minilm" else ("one layer", rows)
                row = {"models": f"{title}, then a head", "shape": f"1 × {length}", "threads": threads}
                yield (
                    row | compare(setting, server, request) | {"pipeline's steps": steps[0], "whole's steps": steps[1]}
                )
