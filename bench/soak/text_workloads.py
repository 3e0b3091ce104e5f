"""Embeddings and chat. Each answer must have the same bits as that of the same request, made alone before the load."""

import json
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from plain_checkpoints import write_bert, write_llama
from replica import Client, Failure, Reply
from workloads import Shared

# The versions of `embed` and `chat`, whose weights differ. Each version of `rolling-embed` or `rolling-chat` has one's.
VARIANTS = (1, 2, 3)
WORDS = ["water", "turns", "the", "wheel", "and", "a", "stone", "grinds", "flour", "café", "水", "🙂"]
# Prompts share these, so that some of their pages come from the cache.
SYSTEM_PROMPTS = ["You are a miller. Answer in a few words.", "You keep the sluice. Say how high the water stands."]

Files = dict[str, bytes]


def sentence(seed: int) -> str:
    numbers = random.Random(seed)
    return " ".join(numbers.choices(WORDS, k=numbers.randint(1, 14)))


def conversation(seed: int) -> dict[str, Any]:
    """Half are greedy, and half are sampled from a seed."""
    messages = [
        {"role": "system", "content": SYSTEM_PROMPTS[seed // 2 % 2]},
        {"role": "user", "content": sentence(seed)},
    ]
    return {"messages": messages, "max_tokens": 4 + 5 * seed, "temperature": seed % 2, "seed": seed, "logprobs": True}


TEXTS = [sentence(seed) for seed in range(24)]
CHATS = [conversation(seed) for seed in range(12)]


def checkpoint(write: Callable[[Path], Path]) -> Files:
    with tempfile.TemporaryDirectory() as folder:
        return {file.name: file.read_bytes() for file in write(Path(folder)).iterdir()}


def varied(files: Files, variant: int, serial: int = 0) -> tuple[bytes, Files]:
    """A program and its files. `variant` changes the weights, and `serial` only the bytes that are stored."""
    files, tensors = dict(files), files["model.safetensors"]
    start = 8 + int.from_bytes(tensors[:8], "little")
    header = json.dumps(json.loads(tensors[8:start]) | {"__metadata__": {"serial": str(serial)}}).encode()
    header += b" " * (-len(header) % 8)
    weights = np.frombuffer(tensors[start:], np.float32)
    weights = weights * np.random.default_rng(variant).uniform(0.5, 1.5, weights.size).astype(np.float32)
    files["model.safetensors"] = len(header).to_bytes(8, "little") + header + weights.tobytes()
    return files.pop("config.json"), files


def vectors(reply: Reply) -> list[Any]:
    return [each["embedding"] for each in reply.expect(200)["data"]]


def said(reply: Reply) -> tuple[str, list[Any], str]:
    """The text, each token with its log-probability, and why it ended, from a whole reply or a stream."""
    if reply.headers.get_content_type() != "text/event-stream":
        (choice,) = reply.expect(200)["choices"]
        return choice["message"]["content"], choice["logprobs"]["content"], choice["finish_reason"]
    lines = [line.removeprefix(b"data: ") for line in reply.body.split(b"\n") if line.startswith(b"data: ")]
    events = [json.loads(line) for line in lines[:-1]]
    if lines[-1:] != [b"[DONE]"] or any("error" in event for event in events):
        raise Failure(f"the stream of {reply.request} ended with {reply.body[-300:]!r}")
    choices = [choice for event in events for choice in event["choices"]]
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    tokens = [token for choice in choices if choice.get("logprobs") for token in choice["logprobs"]["content"]]
    return text, tokens, choices[-1]["finish_reason"]


class TextModels:
    def __init__(self, shared: Shared, admins: list[Client]) -> None:
        """Uploads the models, and takes the first replica's answers as the right ones."""
        self.shared, self.files = shared, {"embed": checkpoint(write_bert), "chat": checkpoint(write_llama)}
        endless = checkpoint(partial(write_llama, says=["On", " and", " on"], ends=False))
        program = endless.pop("config.json")
        for kind, files in self.files.items():
            for variant in VARIANTS:
                shared.upload(admins[0], kind, *varied(files, variant))
        for admin in admins:
            shared.upload(admin, "endless", program, endless)
            for kind, files in self.files.items():
                shared.upload(admin, f"rolling-{kind}", *varied(files, VARIANTS[0]))

        embed, chat = partial(admins[0].post, "/v1/embeddings"), partial(admins[0].post, "/v1/chat/completions")
        self.vectors = {v: [vectors(embed(model=f"embed:{v}", input=text))[0] for text in TEXTS] for v in VARIANTS}
        self.replies = {v: [said(chat(model=f"chat:{v}", **asked)) for asked in CHATS] for v in VARIANTS}
        for answers in self.vectors, self.replies:
            if len({repr(answer) for each in answers.values() for answer in each}) <= len(answers[1]):
                raise Failure("versions with different weights gave the same answers")
        for admin in admins:
            for kind in self.files:
                for variant in VARIANTS:
                    self.ask_new(admin, kind, f"{kind}:{variant}", variant)

    def question(self, client: Client, kind: str, model: str) -> tuple[Callable[[], Reply], dict[int, Any]]:
        """A request, and each variant's answer to it."""
        if kind == "embed":
            chosen = random.choices(range(len(TEXTS)), k=random.randint(1, 8))
            ask = partial(client.post, "/v1/embeddings", model=model, input=[TEXTS[index] for index in chosen])
            return ask, {variant: [each[index] for index in chosen] for variant, each in self.vectors.items()}
        index = random.randrange(len(CHATS))
        ask = partial(client.post, "/v1/chat/completions", model=model, stream=True, **CHATS[index])
        return ask, {variant: each[index] for variant, each in self.replies.items()}

    def check(self, reply: Reply, kind: str, *allowed: Any) -> None:
        got = vectors(reply) if kind == "embed" else said(reply)
        if got not in allowed:
            raise Failure(f"{reply.request} gave {got!r:.600}, but alone {allowed[0]!r:.600}")
        self.shared.tally("embeddings checked" if kind == "embed" else "streams checked")

    def ask_new(self, client: Client, kind: str, model: str, variant: int) -> None:
        ask, answers = self.question(client, kind, model)
        self.check(self.shared.persist(ask, 404), kind, answers[variant])

    def ask_either(self, client: Client, kind: str) -> None:
        """A reply does not name its version, so the rolling model's may be any one variant's."""
        variant, is_rolling = random.choice(VARIANTS), random.random() < 0.5
        ask, answers = self.question(client, kind, f"rolling-{kind}" if is_rolling else f"{kind}:{variant}")
        self.check(ask(), kind, *(answers.values() if is_rolling else [answers[variant]]))

    def embeddings(self, clients: list[Client]) -> None:
        self.ask_either(random.choice(clients), "embed")

    def streams(self, clients: list[Client]) -> None:
        self.ask_either(random.choice(clients), "chat")

    def rollouts(self, admins: list[Client]) -> None:
        kind, variant = random.choice(list(self.files)), random.choice(VARIANTS)
        model, upload = f"rolling-{kind}", varied(self.files[kind], variant, next(self.shared.serials))
        outcome = self.shared.upload_and_follow(admins, model, *upload)
        if "version" not in outcome:
            raise Failure(f"an upload to {model} ended with {outcome}")
        for admin in admins:
            self.ask_new(admin, kind, f"{model}:{outcome['version']}", variant)
        self.shared.roll(admins, model, outcome["version"])
        self.shared.tally("text versions rolled")
