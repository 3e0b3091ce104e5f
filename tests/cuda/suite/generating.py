"""Asks a server for generated text, and compares that with another's."""

import http.client
import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
from client import Reply, Server
from comparison import Comparison
from waiting import PATIENCE

Body = dict[str, Any]
ROUTE = "/v1/completions"
# A stream of so many tokens outlasts any test.
ENDLESS = 60_000


def asking(model: str, seed: int, length: int, count: int) -> Body:
    """A greedy reply of `count` tokens to a prompt of `length`. Only prompts with one seed start alike."""
    prompt = np.random.default_rng(seed).integers(0, 256, length).tolist()
    return {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True, "logprobs": 0}


def send(server: Server, bodies: Sequence[Body]) -> list[Reply]:
    return server.exchange("POST", ROUTE, [(json.dumps(body).encode(), {}) for body in bodies])


def cached(reply: Any) -> int:
    return int(reply["usage"]["prompt_tokens_details"]["cached_tokens"])


class Generating(Comparison):
    """The CPU's server has each checkpoint under the same name, on one rank."""

    def checkpoint(self, **config: Any) -> Path:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        return checkpoints.llama(folder, max_position_embeddings=1 << 16, **config)

    def publish(self, server: Server, folder: Path, **settings: Any) -> str:
        model = checkpoints.upload(server, folder, **settings)
        return checkpoints.upload(self.cpu, folder, model)

    def assert_same(self, got: Sequence[Any], bodies: Sequence[Body]) -> None:
        for one, other in zip(got, send(self.cpu, bodies), strict=True):
            mine, theirs = (reply["choices"][0]["logprobs"] for reply in (one, other.json()))
            self.assertEqual(mine["tokens"], theirs["tokens"])
            np.testing.assert_allclose(mine["token_logprobs"], theirs["token_logprobs"], atol=1e-3)

    def check(self, server: Server, *bodies: Body) -> list[Any]:
        """They arrive together."""
        replies = [reply.json() for reply in send(server, bodies)]
        self.assert_same(replies, bodies)
        return replies

    def stream(self, server: Server, body: Body) -> Iterator[Any]:
        """Its events after the first, which has come."""
        connection = http.client.HTTPConnection(server.address, timeout=PATIENCE)
        self.addCleanup(connection.close)
        connection.request("POST", ROUTE, json.dumps(body | {"stream": True}))
        reply = connection.getresponse()
        self.assertEqual(reply.status, 200)
        events = (json.loads(line.removeprefix(b"data: ")) for line in reply if line.startswith(b"data: {"))
        self.assertNotIn("error", next(events))
        return events

    def assert_ends_unavailable(self, events: Iterator[Any], words: str) -> None:
        *_, last = events
        self.assertEqual(last["error"]["code"], "unavailable")
        self.assertIn(words, last["error"]["message"])

    def assert_too_large(self, server: Server, body: Body, words: str) -> None:
        (reply,) = send(server, [body])
        self.assertEqual(reply.status, 413, reply.body[:500])
        self.assertIn(words, json.loads(reply.body)["error"]["message"])
