"""Checks generation against PyTorch, and times a decoding step of each. Usage: decoding.py small|large [--rehearse]"""

import dataclasses
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from checkpoints import END, write_byte_tokenizer
from client import Array, Server
from export import upload_checkpoint
from jobs import NOTE
from kernel_times import profile
from llama import Llama, Sizes, random_weights
from measuring import (
    BF16,
    DEVICE,
    EXACT,
    PRECISIONS,
    REHEARSAL,
    Precision,
    attempt,
    check_close,
    check_regions,
    gpu_bytes,
    median,
    report,
    running,
    seconds_of,
    wait_for_turn,
)
from served import call
from torch.nn.attention import SDPBackend, sdpa_kernel

# The sizes of SmolLM2-135M and of Mistral-7B.
SMALL, LARGE = Sizes(30, 576, 1536, 9, 3, 49152), Sizes(32, 4096, 14336, 32, 8, 32000)
TINY = Sizes(2, 128, 256, 2, 1, 320)
BAR, BANDWIDTH_GOAL = 2.0, 0.8
SHORT, LONG, STEPS, STREAMS = (8, 40, 4, 2) if REHEARSAL else (128, 2048, 32, 16)
# The server spools an upload, stores it, and packs its weights.
COPIES_ON_DISK, DISK_OF_OTHER_JOBS = 3.1, 8 << 30
# cuDNN would build a plan for each new length, which a fair PyTorch avoids.
ATTENTIONS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def largest_that_fits() -> Sizes:
    """PyTorch and Millrace each hold the weights, while the other jobs run."""
    on_disk = shutil.disk_usage(tempfile.gettempdir()).free - DISK_OF_OTHER_JOBS
    most_bytes, sizes = min(gpu_bytes() / 5, on_disk / COPIES_ON_DISK), LARGE
    while sizes.layers > 1 and 2 * sizes.parameters() > most_bytes:
        sizes = dataclasses.replace(sizes, layers=sizes.layers - 1)
    if sizes != LARGE:
        print(f"{NOTE}The large decoder has {sizes.layers} layers of {LARGE.layers}: the GPU or the disk is too small.")
    return sizes


def bandwidth() -> float:
    """Bytes a second: the better of a copy, which counts both ways, and a sum."""
    source = torch.ones(1 << (16 if REHEARSAL else 28), device=DEVICE)
    target, turns = torch.empty_like(source), range(20)
    copying = median(lambda: seconds_of(lambda: [target.copy_(source) for _ in turns][-1][0].item()))
    summing = median(lambda: seconds_of(lambda: [source.sum() for _ in turns][-1].item()))
    return float(len(turns) * source.nbytes * max(2 / copying, 1 / summing))


class Decoder:
    def __init__(self, sizes: Sizes, stored: torch.dtype) -> None:
        self.sizes, self.weights = sizes, random_weights(sizes, stored, DEVICE)
        self.name, self.server = f"llama {sizes.parameters() / 1e9:.2g}B", Server("--device", "cuda")
        self.random, folder = np.random.default_rng(0), Path(tempfile.mkdtemp())
        write_byte_tokenizer(folder, sizes.vocabulary)
        self.files = {path.name: path.read_bytes() for path in folder.iterdir()}
        words = json.loads(self.files["tokenizer.json"])["model"]["vocab"]
        self.ids = {word: number for word, number in words.items() if number > END}
        self.ids |= {chr(byte) if byte < 128 else f"bytes:\\x{byte:02x}": byte for byte in range(256)}

    def upload(self, precision: Precision) -> None:
        tensors, settings = {f"{name}.weight": x for name, x in self.weights.items()}, {"precision": precision.setting}
        start = time.monotonic()
        upload_checkpoint(self.server, precision.setting, self.sizes.config(), tensors, self.files, settings)
        print(f"{self.name} {precision.setting} was uploaded in {time.monotonic() - start:.0f} s")
        check_regions(self.server, precision.setting)

    def prompts(self, *lengths: int) -> list[list[int]]:
        return [self.random.integers(END + 1, self.sizes.vocabulary, length).tolist() for length in lengths]

    def generate(self, precision: Precision, prompts: list[list[int]], tokens: int, **options: Any) -> Any:
        body = {"model": precision.setting, "prompt": prompts, "max_tokens": tokens, "temperature": 0, **options}
        reply = call(self.server, "POST", "/v1/completions", body | {"ignore_eos": True}).json()
        assert reply["usage"]["completion_tokens"] == len(prompts) * tokens, reply["usage"]
        return sorted(reply["choices"], key=lambda choice: choice["index"])

    def log_probabilities(self, precision: Precision, prompt: list[int], reply: list[int]) -> Array:
        """PyTorch's, of every token at each place in the reply."""
        precision.choose()
        ids = torch.tensor([prompt + reply[:-1]], device=DEVICE)
        logits = Llama(self.sizes, self.weights, precision.dtype, 1, ids.shape[1])(ids, rows=len(reply))
        scores: Array = logits[0].float().log_softmax(-1).cpu().numpy()
        return scores

    def check(self, precision: Precision) -> None:
        """Near ties may fall either way, so PyTorch scores the tokens that Millrace chose."""
        for prompts in self.prompts(SHORT), self.prompts(LONG), self.prompts(1, 15, 17, SHORT + 3):
            for prompt, choice in zip(prompts, self.generate(precision, prompts, STEPS, logprobs=1), strict=True):
                reply = [self.ids[token] for token in choice["logprobs"]["tokens"]]
                got = np.array(choice["logprobs"]["token_logprobs"])
                exact, theirs = (self.log_probabilities(each, prompt, reply) for each in (EXACT, precision))
                what, chosen = f"{precision.setting} after {len(prompt)} tokens", (range(len(reply)), reply)
                check_close(got, exact[chosen], theirs[chosen], precision, f"{what}, the log-probabilities")
                check_close(got, exact.max(1), theirs.max(1), precision, f"{what}, the likeliest tokens")

    def their_step(self, precision: Precision, prompts: list[list[int]]) -> float:
        precision.choose()
        weights, context = {name: x.to(precision.dtype) for name, x in self.weights.items()}, len(prompts[0])
        model = Llama(self.sizes, weights, precision.dtype, len(prompts), context + STEPS)
        first = model(torch.tensor(prompts, device=DEVICE)).argmax(-1)

        def decode() -> None:
            tokens = first
            for step in range(STEPS):
                tokens = model(tokens, context + step).argmax(-1)
                # As a server does, it has each token on the host before the next.
                tokens.tolist()

        return median(lambda: seconds_of(decode), 0) / STEPS

    def measure(self, precision: Precision, streams: int, context: int) -> float:
        """Our step is the difference between a long reply and a short one, whose prompt is cached."""
        prompts = self.prompts(*[context] * streams)

        def seconds(tokens: int) -> float:
            return median(lambda: seconds_of(lambda: self.generate(precision, prompts, tokens)), 2)

        ours = (seconds(1 + 2 * STEPS) - seconds(1)) / (2 * STEPS)
        case = f"{self.name} {precision.setting} {streams} x after {context} tokens"
        theirs = self.their_step(precision, prompts)
        report(case, ours, theirs, BAR if streams == 1 else None, f"{streams / ours:.0f} tokens/s")
        return ours


def small() -> None:
    """Saved in FP32, and run in each precision."""
    decoder, uploaded = Decoder(TINY if REHEARSAL else SMALL, torch.float32), []
    for precision in PRECISIONS:
        with attempt(precision.setting), running(decoder.server):
            decoder.upload(precision)
            uploaded.append(precision)
            decoder.check(precision)
    wait_for_turn()
    with running(decoder.server):
        for precision in uploaded:
            with attempt(f"timing {precision.setting}"):
                decoder.measure(precision, 1, SHORT)
    wait_for_turn()
    prompts = decoder.prompts(SHORT)
    profile(decoder.server, f"{decoder.name} bf16, a step", lambda: decoder.generate(BF16, prompts, 4))


def large() -> None:
    """Saved and run in BF16."""
    decoder = Decoder(TINY if REHEARSAL else largest_that_fits(), torch.bfloat16)
    with running(decoder.server):
        decoder.upload(BF16)
        with attempt(BF16.setting):
            decoder.check(BF16)
        wait_for_turn()
        peak = bandwidth()
        for context in SHORT, LONG:
            reached = 2 * decoder.sizes.read_in_a_step(context + STEPS) / decoder.measure(BF16, 1, context)
            print(
                f"{NOTE}{decoder.name} decodes after {context} tokens at {reached / 1e9:.0f} GB/s: {reached / peak:.0%}"
                f" of the {peak / 1e9:.0f} GB/s that PyTorch copies or sums at. The goal is {BANDWIDTH_GOAL:.0%}."
            )
        decoder.measure(BF16, STREAMS, SHORT)


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.inference_mode(), sdpa_kernel(ATTENTIONS):
        {"small": small, "large": large}[sys.argv[1]]()
