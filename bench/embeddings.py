"""Embeddings from text, beside the fastest way that Python has in process."""

import base64
import json
import multiprocessing
import os
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from forms import LEAST_COSINE
from generation import WORDS
from latency import alternate
from loopback import Server, call, resident_mib
from media import SENTENCES
from numpy.typing import NDArray
from setting import Row, Setting
from zoo import find

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"
# With the peer's file. It has none of 4 bits.
PRECISIONS = {"none": "minilm", "int8": "minilm-int8", "int4": "minilm-int8"}
TEXTS, REQUEST_TEXTS, CLIENTS, PEER_BATCH = 256, 32, 4, 8

Vectors = NDArray[np.float32]


@dataclass
class Side:
    embed: Callable[[list[str]], Vectors]
    rounds: int = 0

    def time_ms(self, seconds: float) -> float:
        """Of 5 to 200 words, most of them short. Each round has the same lengths, and other words."""
        self.rounds += 1
        pick = random.Random(0)
        lengths = [round(5 * 40 ** pick.random()) for _ in range(TEXTS)]
        pick.seed(self.rounds)
        texts, start = [" ".join(pick.choices(WORDS.split(), k=length)) for length in lengths], time.perf_counter()
        self.embed(texts)
        return 1e3 * (time.perf_counter() - start)


def served(port: int, texts: list[str]) -> Vectors:
    def post(first: int) -> list[Vectors]:
        request = {"model": "m", "input": texts[first : first + REQUEST_TEXTS], "encoding_format": "base64"}
        data = json.loads(call(port, "/v1/embeddings", json.dumps(request)))["data"]
        return [np.frombuffer(base64.b64decode(each["embedding"]), np.float32) for each in data]

    with ThreadPoolExecutor(CLIENTS) as clients:
        return np.concatenate(list(clients.map(post, range(0, len(texts), REQUEST_TEXTS))))


@cache
def load_peer(file: Path, threads: int) -> tuple[Any, Any]:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    return tokenizer, onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def in_process(file: Path, threads: int, texts: list[str]) -> Vectors:
    """Batches are sorted by length, as sentence-transformers sorts them."""
    tokenizer, session = load_peer(file, threads)
    order, sums = np.argsort([len(text) for text in texts]), []
    for start in range(0, len(texts), PEER_BATCH):
        encoded = tokenizer.encode_batch([texts[index] for index in order[start : start + PEER_BATCH]])
        ids, mask = np.array([it.ids for it in encoded]), np.array([it.attention_mask for it in encoded])
        states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})[0]
        sums.append(np.einsum("bsd,bs->bd", states, mask.astype(np.float32)))
    vectors: Vectors = np.concatenate(sums)[np.argsort(order)]
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors


def ask(peer: ProcessPoolExecutor, file: Path, threads: int, texts: list[str]) -> Vectors:
    return peer.submit(in_process, file, threads, texts).result()


def embeddings(setting: Setting) -> Iterator[Row]:
    """Texts a second through HTTP, beside ONNX Runtime with `tokenizers` in process."""
    threads, exact = max(setting.threads), None
    for quantize, model in PRECISIONS.items() if setting.wants("minilm") else []:
        context = multiprocessing.get_context("spawn")
        with Server(setting.binary, threads) as server, ProcessPoolExecutor(1, context) as peer:
            server.command("push", f"m=hf://{REPOSITORY}", f"--set=quantize={quantize}")
            pid = peer.submit(os.getpid).result()
            python_mib = resident_mib(pid)
            sides = [Side(partial(served, server.port)), Side(partial(ask, peer, find(setting, model), threads))]
            ours, theirs = (side.embed(SENTENCES) for side in sides)
            exact = theirs if exact is None else exact
            if not (cosine := (ours * exact).sum(axis=1).min()) > LEAST_COSINE:
                raise RuntimeError(f"with {quantize}, an embedding's cosine to ONNX Runtime's is {cosine}")
            ours_ms, theirs_ms = alternate(setting, sides)
            yield {
                "`quantize`": quantize,
                "Millrace, a second": 1e3 * TEXTS / ours_ms,
                "ONNX Runtime, a second": 1e3 * TEXTS / theirs_ms,
                "ratio": theirs_ms / ours_ms,
                "least cosine": f"{cosine:.4f}",
                "Millrace peak MiB": resident_mib(server.process.pid, peak=True),
                "ONNX Runtime peak MiB": resident_mib(pid, peak=True) - python_mib,
            }
