"""Checks an encoder against PyTorch, and times both. Usage: encoders.py MODEL [--rehearse]

Both sides are timed from inputs in host memory to outputs in host memory. On /v2 that is the `run` of Server-Timing.
Text, and many clients, are timed over HTTP.
"""

import base64
import copy
import json
import sys
from collections.abc import Sequence
from functools import cached_property

import load_generator
import numpy as np
import torch
from client import Array, Message, Reply, Server, encode
from export import export, upload_checkpoint
from kernel_times import profile
from measuring import (
    DEVICE,
    EXACT,
    FP16,
    PRECISIONS,
    REHEARSAL,
    WARM_UP,
    Precision,
    attempt,
    check_close,
    check_regions,
    graphed,
    median,
    report,
    running,
    seconds_of,
    wait_for_turn,
)
from models import MODELS, Bert, Embedder, Inputs, padded

# By batch size, how many times as fast as eager PyTorch Millrace must be.
BARS = {1: 1.5, 3 if REHEARSAL else 32: 1.2}
CLIENTS, MIXED_BAR = 64, 1.2
LENGTHS, MIXED_LENGTHS = ((8, 20), range(4, 12)) if REHEARSAL else ((128, 512), range(8, 257))


class Eager:
    """The model in PyTorch, in one precision."""

    def __init__(self, model: torch.nn.Module, precision: Precision) -> None:
        self.model, self.precision = copy.deepcopy(model).to(DEVICE, precision.dtype), precision

    def uploaded(self, inputs: Inputs) -> Inputs:
        # With no mask, PyTorch may use its quickest attention.
        return {name: x.to(DEVICE) for name, x in inputs.items() if name != "mask" or not x.all()}

    def forward(self, inputs: Inputs) -> torch.Tensor:
        narrowed = {name: x.to(self.precision.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        return self.model(**narrowed).float()

    def __call__(self, inputs: Inputs) -> Array:
        self.precision.choose()
        output: Array = self.forward(self.uploaded(inputs)).cpu().numpy()
        return output

    def seconds_with_graphs(self, inputs: Inputs) -> float:
        held = self.uploaded(inputs)
        replay = graphed(lambda: self.forward(held))

        def run() -> None:
            for name, x in held.items():
                x.copy_(inputs[name])
            torch.as_tensor(replay()).cpu()

        return median(lambda: seconds_of(run))


class Exported:
    """An ONNX export in FP32, on /v2. It has a model on the server for each precision."""

    precisions = PRECISIONS

    def __init__(self, name: str) -> None:
        self.name, self.model, self.server = name, MODELS[name](REHEARSAL).eval(), Server("--device", "cuda")
        self.lengths = LENGTHS if isinstance(self.model, Bert) else (0,)

    @cached_property
    def program(self) -> bytes:
        return export(self.model, self.model.example([4, 2]))

    def served(self, precision: Precision) -> str:
        return f"{self.name}-{precision.setting}"

    def upload(self, precision: Precision) -> None:
        self.server.try_upload(self.served(precision), self.program, precision=precision.setting).json()

    def path(self, precision: Precision) -> str:
        return f"/v2/models/{self.served(precision)}/infer"

    def message(self, precision: Precision, inputs: Inputs) -> Message:
        return encode({name: x.numpy() for name, x in inputs.items()})

    def answer(self, reply: Reply) -> Array:
        return reply.tensors()["output"]

    def send(self, precision: Precision, message: Message) -> Reply:
        reply = self.server.exchange("POST", self.path(precision), [message])[0]
        assert reply.status == 200, f"{reply.status} {reply.body[:1000]!r}"
        return reply

    def seconds(self, precision: Precision, message: Message) -> float:
        return self.send(precision, message).run_seconds()

    def case(self, precision: Precision, batch: int, length: int) -> str:
        return f"{self.name} {precision.setting} batch {batch}" + (f" of {length} tokens" if length else "")

    def check(self, precision: Precision) -> None:
        """The server launches the first run, captures the second and replays the third."""
        exact, eager = Eager(self.model, EXACT), Eager(self.model, precision)
        for length, batch in ((length, batch) for length in self.lengths for batch in BARS):
            for run in "first", "captured", "replayed":
                inputs = self.model.example([length, *np.random.randint(length // 2, length + 1, batch - 1).tolist()])
                got = self.answer(self.send(precision, self.message(precision, inputs)))
                check_close(
                    got, exact(inputs), eager(inputs), precision, f"{self.case(precision, batch, length)}, {run}"
                )

    def measure(self, eager: Eager, batch: int, length: int) -> None:
        precision, inputs = eager.precision, self.model.example([length] * batch)
        message = self.message(precision, inputs)
        ours = median(lambda: self.seconds(precision, message), WARM_UP)
        over_http = median(lambda: seconds_of(lambda: self.send(precision, message)), 0)
        theirs = median(lambda: seconds_of(lambda: eager(inputs)))
        remark = f"HTTP {1000 * over_http:.2f}; PyTorch's graphs {1000 * eager.seconds_with_graphs(inputs):.2f}"
        report(self.case(precision, batch, length), ours, theirs, BARS[batch], remark)

    def measure_mixed(self, eager: Eager) -> None:
        """PyTorch has the same requests, already padded, in batches of whichever size suits it."""
        precision, lengths = eager.precision, np.random.default_rng(0).choice(MIXED_LENGTHS, 64 if REHEARSAL else 512)
        requests = [self.model.example([length]) for length in lengths.tolist()]
        messages = [self.message(precision, inputs) for inputs in requests]
        load = load_generator.generate(self.server.address, self.path(precision), messages, CLIENTS, 2)
        case = f"{self.name} {precision.setting} mixed from {CLIENTS} clients"

        places = sorted(load.replies)[:CLIENTS]
        got = np.concatenate([self.answer(Reply(200, *load.replies[place])) for place in places])
        batch = padded([requests[place] for place in places])
        check_close(got, Eager(self.model, EXACT)(batch), eager(batch), precision, case)

        theirs = min(self.seconds_in_batches(eager, requests, size) for size in (CLIENTS // 2, CLIENTS))
        remark = f"{load.per_second:.0f}/s; the clients were {load.busy_share:.0%} busy"
        report(case, 1 / max(load.per_second, 1e-3), theirs / len(requests), MIXED_BAR, remark)

    def seconds_in_batches(self, eager: Eager, requests: Sequence[Inputs], size: int) -> float:
        # Few shapes suit tensor cores, and spare cuDNN a new plan for each batch.
        batches = [padded(requests[start : start + size], 16) for start in range(0, len(requests), size)]
        return min(seconds_of(lambda: [*map(eager, batches)]) for _ in range(2))

    def run(self) -> None:
        uploaded = []
        for precision in self.precisions:
            # A start for each, so that a device that fails spoils only one.
            with attempt(precision.setting), running(self.server):
                self.upload(precision)
                uploaded.append(precision)
                check_regions(self.server, self.served(precision))
                with torch.inference_mode():
                    self.check(precision)
        wait_for_turn()
        torch.backends.cudnn.benchmark = True
        with running(self.server), torch.inference_mode():
            for precision in uploaded:
                eager = Eager(self.model, precision)
                with attempt(f"timing {precision.setting}"):
                    for length, batch in ((length, batch) for length in self.lengths for batch in BARS):
                        self.measure(eager, batch, length)
                    if isinstance(self.model, Bert):
                        self.measure_mixed(eager)

    def profile(self) -> None:
        batch, length = max(BARS), self.lengths[0]
        message = self.message(FP16, self.model.example([length] * batch))
        wait_for_turn()
        profile(self.server, self.case(FP16, batch, length), lambda: [self.send(FP16, message) for _ in range(3)])


class Checkpoint(Exported):
    """A checkpoint in FP32, on /v1/embeddings. Millrace's time has the tokeniser's in it, and PyTorch's has not."""

    precisions = [FP16, EXACT]

    def upload(self, precision: Precision) -> None:
        settings = {"precision": precision.setting, "pooling": "mean", "normalize": True}
        files = {"vocab.txt": "\n".join(self.model.tokens).encode()}
        config, tensors = self.model.checkpoint()
        upload_checkpoint(self.server, self.served(precision), config, tensors, files, settings)

    def path(self, precision: Precision) -> str:
        return "/v1/embeddings"

    def message(self, precision: Precision, inputs: Inputs) -> Message:
        body = {"model": self.served(precision), "input": self.model.texts(inputs), "encoding_format": "base64"}
        return json.dumps(body).encode(), {}

    def answer(self, reply: Reply) -> Array:
        return np.stack([np.frombuffer(base64.b64decode(it["embedding"]), np.float32) for it in reply.json()["data"]])

    def seconds(self, precision: Precision, message: Message) -> float:
        return seconds_of(lambda: self.send(precision, message))


if __name__ == "__main__":
    torch.manual_seed(0)
    np.random.seed(0)
    torch.set_grad_enabled(False)
    if MODELS[sys.argv[1]] is Embedder:
        Checkpoint(sys.argv[1]).run()
    else:
        exported = Exported(sys.argv[1])
        exported.run()
        exported.profile()
