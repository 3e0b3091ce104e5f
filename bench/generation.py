"""Text generation: beside llama.cpp, beside the memory's bandwidth, and with and without drafts."""

import http.client
import json
import random
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from latency import PAUSE_SECONDS
from llama_peer import gguf, llama_server
from loopback import Server, call, resident_mib
from media import SENTENCES
from setting import ROOT, TARGET, Row, Setting

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With llama.cpp's types of that size, of which the faster counts.
PRECISIONS = {"bf16": ["F16", "BF16"], "int8": ["Q8_0"], "int4": ["Q4_0"]}
CLIENTS, SHORT_PROMPT, LONG_PROMPT, TOKENS = 8, 32, 512, 128
# Each is one token.
WORDS = (
    "apple bird boat book bridge castle city cloud dog door dream farm fire fish forest friend garden gold hill horse "
    "house island king lake letter light market moon mountain music night ocean rain river road ship snow song star "
    "stone storm summer sun teacher train tree village water wind winter"
)
# What the chat template and the fixed words of `conversation` add.
FIXED_TOKENS = 22
STORY = " ".join(SENTENCES)
TASKS = {
    "an edit": "Correct the spelling in this text, and write all of it out again.\n\n"
    + STORY.replace("daughter", "dauter").replace("bridge", "brige").replace("carpenter", "carpinter"),
    "a summary": f"{STORY}\n\nSummarise this story.",
    "an open question": "Why do some animals sleep through the winter, while others travel south?",
}

Messages = list[dict[str, str]]


class Reply(NamedTuple):
    text: str
    prompt_tokens: int
    tokens: int
    first_token_ms: float
    # Tokens a second, after the first.
    rate: float


@dataclass
class Engine:
    port: int
    pid: int
    model: str = "m"

    def weights_bytes(self) -> int:
        return int(json.loads(call(self.port, f"/v1/models/{self.model}/versions/1/plan"))["memory"]["weights_bytes"])

    def counter(self, name: str) -> float:
        start = f'millrace_{name}_total{{model="{self.model}"}} '
        (line,) = (line for line in call(self.port, "/metrics").decode().splitlines() if line.startswith(start))
        return float(line.removeprefix(start))

    def chat(self, messages: Messages, tokens: int, may_end: bool = False) -> Reply:
        request = {"model": self.model, "messages": messages, "max_tokens": tokens, "ignore_eos": not may_end}
        body = json.dumps(request | {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}})
        with closing(http.client.HTTPConnection("127.0.0.1", self.port)) as connection:
            start = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", body.encode(), {"Content-Type": "application/json"})
            reply = connection.getresponse()
            if reply.status != 200:
                raise RuntimeError(reply.read().decode())
            # They are parsed later, to leave the cores to the server.
            lines = [(time.perf_counter(), line) for line in reply]
        events = [(at, json.loads(line[5:])) for at, line in lines if line.startswith(b"data: {")]
        end, usage = events[-1][0], events[-1][1].get("usage")
        if not usage or not (may_end or usage["completion_tokens"] == tokens):
            raise RuntimeError(f"the reply ended in {events[-1][1]}")
        pieces = [(at, text) for at, event in events for it in event["choices"] if (text := it["delta"].get("content"))]
        first, count, whole = pieces[0][0], usage["completion_tokens"], "".join(text for _, text in pieces)
        return Reply(whole, usage["prompt_tokens"], count, 1e3 * (first - start), (count - 1) / (end - first))

    def tokens_a_second(self, clients: int, tokens: int, seed: str) -> float:
        """From the first request to the last token, so the short prompts are paid for too."""
        prompts = [conversation(SHORT_PROMPT, f"{seed} {client} of {clients}") for client in range(clients)]
        start = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(lambda messages: self.chat(messages, tokens), prompts))
        return clients * tokens / (time.perf_counter() - start)


def conversation(tokens: int, seed: str) -> Messages:
    """A prompt of exactly this length. Those of two seeds share only the template's first few tokens."""
    words = random.Random(seed).choices(WORDS.split(), k=tokens - FIXED_TOKENS)
    return [
        {"role": "system", "content": "Themes " + " ".join(words[:4])},
        {"role": "user", "content": "Write a long story about " + " ".join(words[4:]) + "."},
    ]


def scaled(setting: Setting, tokens: int) -> int:
    """With no seconds, it is only a check that the part runs."""
    return tokens if setting.seconds else tokens // 8


def precisions(setting: Setting) -> list[str]:
    return [name for name in PRECISIONS if setting.wants("smollm") or setting.wants(f"smollm-{name}")]


@contextmanager
def millrace(setting: Setting, precision: str, *drafts: bool) -> Iterator[list[Engine]]:
    """One server, with a model that is warm for each value of `speculative_decoding`."""
    with Server(setting.binary, max(setting.threads)) as server:
        engines = [
            Engine(server.port, server.process.pid, "drafts" if has_drafts else "plain") for has_drafts in drafts
        ]
        for engine, has_drafts in zip(engines, drafts, strict=True):
            quantize = "none" if precision == "bf16" else precision
            settings = f"--set=quantize={quantize}", f"--set=speculative_decoding={json.dumps(has_drafts)}"
            server.command("push", f"{engine.model}=hf://{REPOSITORY}", *settings)
            engine.tokens_a_second(1, 4, "warm-up")
        yield engines


def cases(setting: Setting, engine: Engine, seed: str) -> dict[str, float]:
    time.sleep(PAUSE_SECONDS)
    length, tokens = scaled(setting, LONG_PROMPT), scaled(setting, TOKENS)
    messages = conversation(length, seed)
    first = engine.chat(messages, tokens // 8)
    if first.prompt_tokens != length:
        raise RuntimeError(f"the prompt came to {first.prompt_tokens} tokens, not {length}")
    messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Now give it a title."}]
    return {
        f"first token after a prompt of {length}, ms": first.first_token_ms,
        "first token of that chat's second turn, ms": engine.chat(messages, 4).first_token_ms,
        "one client, tokens a second": engine.tokens_a_second(1, tokens, seed),
        "eight clients, tokens a second": engine.tokens_a_second(CLIENTS, tokens // 2, seed),
    }


def generation(setting: Setting) -> Iterator[Row]:
    """Streams of greedy chats in three precisions, with and without drafts, beside llama.cpp's server."""
    for precision in precisions(setting):
        files = [gguf(setting, REPOSITORY, kind) for kind in PRECISIONS[precision]]
        with ExitStack() as stack:
            engines = stack.enter_context(millrace(setting, precision, False, True))
            for file in files:
                peer = llama_server(setting, file, CLIENTS, "--ctx-size", str(1024 * CLIENTS))
                engines.append(Engine(*stack.enter_context(peer)))
                engines[-1].tokens_a_second(1, 4, "warm-up")
            rounds = [[cases(setting, engine, str(seed)) for engine in engines] for seed in range(setting.rounds)]
        for case in rounds[0][0]:
            best, power = (min, -1) if case.endswith("ms") else (max, 1)
            plain, drafts, *peers = (best(each[case] for each in engine) for engine in zip(*rounds, strict=True))
            yield {
                "weights": precision,
                "case": case,
                "Millrace": drafts,
                "with no drafts": plain,
                "llama.cpp": best(peers),
                "ratio": (drafts / best(peers)) ** power,
                "ratio with no drafts": (plain / best(peers)) ** power,
            }


def read_bytes_a_second(threads: int) -> float:
    return float(subprocess.check_output([TARGET / "debug/examples/bandwidth", str(threads)]))


def bandwidth(setting: Setting) -> Iterator[Row]:
    """The weights that one stream reads with no drafts, beside what a bare loop reads on as many threads."""
    if precisions(setting):
        subprocess.run(["cargo", "build", "--quiet", "--workspace", "--example", "bandwidth"], cwd=ROOT, check=True)
    for precision in precisions(setting):
        rates, ceilings = [], []
        with millrace(setting, precision, False) as (engine,):
            # The head is tied to the embeddings, so a token reads every weight.
            size = engine.weights_bytes()
            for seed in range(setting.rounds):
                time.sleep(PAUSE_SECONDS)
                ceilings.append(read_bytes_a_second(max(setting.threads)))
                rates.append(engine.chat(conversation(SHORT_PROMPT, str(seed)), scaled(setting, TOKENS)).rate)
        yield {
            "weights": precision,
            "MB": size / 1e6,
            "tokens a second": max(rates),
            "GB/s": size * max(rates) / 1e9,
            "memory's GB/s": max(ceilings) / 1e9,
            "share, %": 100 * size * max(rates) / max(ceilings),
        }


def chat_memory(setting: Setting) -> Iterator[Row]:
    """Peak resident memory through the cases of `generation`, with the upload, beside llama.cpp's server."""
    for precision in precisions(setting):
        with millrace(setting, precision, True) as (engine,):
            cases(setting, engine, "memory")
            ours = resident_mib(engine.pid, peak=True)
        file = gguf(setting, REPOSITORY, PRECISIONS[precision][0])
        # It clears its whole cache when it starts, so this one is no larger than the cases need.
        with llama_server(setting, file, CLIENTS, "--kv-unified", "--ctx-size", "1536") as (port, pid):
            cases(setting, Engine(port, pid), "memory")
            theirs = resident_mib(pid, peak=True)
        yield {"weights": precision, "Millrace MiB": ours, "llama.cpp MiB": theirs, "ratio": theirs / ours}


def drafting(setting: Setting) -> Iterator[Row]:
    """One stream's tokens a second after its first, with and without speculative decoding."""
    for precision in precisions(setting):
        with millrace(setting, precision, False, True) as engines:
            for task, prompt in TASKS.items():
                messages, tokens = [{"role": "user", "content": prompt}], scaled(setting, 2 * TOKENS)
                before = {name: engines[1].counter(f"{name}_tokens") for name in ("drafted", "accepted")}
                rounds = [[it.chat(messages, tokens, may_end=True) for it in engines] for _ in range(setting.rounds)]
                if len({reply.text for replies in rounds for reply in replies}) > 1:
                    raise RuntimeError(f"the replies to {task} differ")
                plain, drafts = (max(reply.rate for reply in replies) for replies in zip(*rounds, strict=True))
                row: Row = {"weights": precision, "task": task, "tokens": rounds[0][0].tokens}
                for name, count in before.items():
                    row[name] = round((engines[1].counter(f"{name}_tokens") - count) / setting.rounds)
                yield row | {"with drafts": drafts, "with none": plain, "ratio": drafts / plain}
