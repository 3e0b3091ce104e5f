"""What quantising costs a decoder, beside llama.cpp's types."""

import json
import math
import re
import statistics
import subprocess
import tempfile
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

from generation import REPOSITORY, Engine, millrace, precisions
from llama_peer import gguf, tool
from loopback import call
from setting import Row, Setting

KINDS = {"bf16": ["F16"], "int8": ["Q8_0"], "int4": ["Q4_0", "Q4_K_M"]}
# As llama.cpp does, each chunk is read alone, and only the tokens that follow one of its second half are scored.
CHUNK, CHUNKS = 512, 12


def prose() -> str:
    """From the manual that comes with Python, without its code."""
    names = ["objects", "types", "execmodel", "import", "exceptions", "calls", "function"]
    paragraphs = (" ".join(each.split()) for name in names for each in topics[name].split("\n\n") if each[:1].isalpha())
    return "\n\n".join(paragraph for paragraph in paragraphs if len(paragraph) > 150)


def post(engine: Engine, path: str, request: dict[str, Any]) -> Any:
    return json.loads(call(engine.port, path, json.dumps(request)))


def ours(engine: Engine, chunks: int) -> float:
    tokens, scores = post(engine, f"/v1/models/{engine.model}/tokenize", {"text": prose()})["tokens"], []
    if len(tokens) < chunks * CHUNK:
        raise RuntimeError(f"the text has only {len(tokens)} tokens")
    for start in range(0, chunks * CHUNK, CHUNK):
        request = {"model": engine.model, "prompt": tokens[start : start + CHUNK], "max_tokens": 1}
        (choice,) = post(engine, "/v1/completions", request | {"echo": True, "logprobs": 1})["choices"]
        scores += choice["logprobs"]["token_logprobs"][CHUNK // 2 + 1 : CHUNK]
    return math.exp(-statistics.fmean(scores))


def theirs(setting: Setting, kind: str, chunks: int) -> float:
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as text:
        text.write(prose())
        text.flush()
        flags = f"--offline --no-escape -c {CHUNK} -b {CHUNK} --chunks {chunks} --threads {max(setting.threads)}"
        command = [tool(setting, "llama-perplexity"), "--model", gguf(setting, REPOSITORY, kind), "--file", text.name]
        log = subprocess.check_output([*map(str, command), *flags.split()], stderr=subprocess.STDOUT, text=True)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", log)[0])


def perplexity(setting: Setting) -> Iterator[Row]:
    """SmolLM2's size and perplexity in each encoding, beside llama.cpp's. Lower is better."""
    chunks = CHUNKS if setting.seconds else 1
    for precision in precisions(setting):
        with millrace(setting, precision, False) as (engine,):
            rows = [("Millrace", precision, engine.weights_bytes(), ours(engine, chunks))]
        for kind in KINDS[precision]:
            size = gguf(setting, REPOSITORY, kind).stat().st_size
            rows.append(("llama.cpp", kind, size, theirs(setting, kind, chunks)))
        for name, weights, size, value in rows:
            yield {"engine": name, "weights": weights, "MiB": size / 2**20, "perplexity": f"{value:.2f}"}
