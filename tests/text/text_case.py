"""A test case whose tests share a server, and the oracles that several files use."""

import json
import logging
import os
import subprocess
import unittest
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from client import Array, Reply, Server, assert_close
from sentence_transformers import SentenceTransformer
from served import bearer, call
from tiny_tokenizers import TEXTS
from waiting import PATIENCE

TOLERANCE = 2e-5

logging.getLogger("sentence_transformers").setLevel(logging.ERROR)


def encoded(folder: Path, texts: list[str] = TEXTS, **options: Any) -> Array:
    """One text at a time, since padding on the left would move a decoder's positions."""
    return np.array(SentenceTransformer(str(folder), device="cpu").encode(texts, batch_size=1, **options))


def unit(vectors: Array) -> Array:
    return np.array(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def assert_near(got: Any, want: Any, what: str = "") -> None:
    assert_close(np.array(got, float), np.array(want, float), TOLERANCE, what)


class TextCase(unittest.TestCase):
    """Each test gives its models new names, so none sees another's."""

    admin_key = ""
    server: Server

    @classmethod
    def setUpClass(cls) -> None:
        cls.server = Server("--threads", "2", *(["--admin-key", cls.admin_key] if cls.admin_key else []))
        cls.addClassCleanup(cls.server.close)
        cls.server.start()

    def use_own_server(self, *flags: str) -> None:
        self.server = Server(*flags)
        self.addCleanup(self.server.close)
        self.server.start()

    def try_push(self, name: str, path: Path, **settings: Any) -> subprocess.CompletedProcess[str]:
        command = [os.environ["MILLRACE_BIN"], "push", f"{name}={path}", "--url", f"http://{self.server.address}"]
        command += ["--settings", json.dumps(settings), *(["--key", self.admin_key] if self.admin_key else [])]
        return subprocess.run(command, capture_output=True, text=True, env=self.server.env, timeout=PATIENCE)

    def push(self, path: Path, name: str = "", **settings: Any) -> str:
        name = name or uuid.uuid4().hex
        ended = self.try_push(name, path, **settings)
        self.assertEqual(ended.returncode, 0, ended.stderr)
        return name

    def assert_push_refused(self, path: Path, pattern: str, **settings: Any) -> None:
        name = uuid.uuid4().hex
        ended = self.try_push(name, path, **settings)
        self.assertEqual(ended.returncode, 1, ended.stdout + ended.stderr)
        self.assertRegex(ended.stderr, pattern)
        self.assertEqual(self.call("GET", f"/v1/models/{name}").status, 404)

    def call(self, method: str, path: str, body: Any = b"", key: str = "") -> Reply:
        key = key or self.admin_key
        return call(self.server, method, path, body, bearer(key) if key else {})

    def version(self, model: str) -> Any:
        return self.call("GET", f"/v1/models/{model}/versions/latest").json()

    def try_embed(self, model: str, texts: Any = TEXTS, **fields: Any) -> Reply:
        return self.call("POST", "/v1/embeddings", {"model": model, "input": texts, **fields})

    def embed(self, model: str, texts: Any = TEXTS, **fields: Any) -> Array:
        data = self.try_embed(model, texts, **fields).json()["data"]
        self.assertEqual([item["index"] for item in data], list(range(len(data))))
        return np.array([item["embedding"] for item in data], np.float32)

    def try_rerank(self, model: str, query: Any, documents: Any, **fields: Any) -> Reply:
        return self.call("POST", "/v1/rerank", {"model": model, "query": query, "documents": documents, **fields})

    def try_predict(self, model: str, inputs: Any, **parameters: Any) -> Reply:
        return self.call("POST", f"/v1/models/{model}/predict", {"inputs": inputs, "parameters": parameters})

    def predict(self, model: str, inputs: Any, **parameters: Any) -> Any:
        return self.try_predict(model, inputs, **parameters).json()

    def tokens(self, model: str, text: str, **fields: Any) -> Any:
        reply = self.call("POST", f"/v1/models/{model}/tokenize", {"text": text, **fields}).json()
        self.assertEqual(reply["count"], len(reply["tokens"]))
        return reply["tokens"]

    def assert_refused(self, reply: Reply, pattern: str, status: int = 400, code: str = "invalid_request") -> None:
        """The body may have either form."""
        self.assertEqual(reply.status, status, reply.body[:500])
        body = json.loads(reply.body)
        error = body["error"] if isinstance(body["error"], dict) else {"message": body["error"], "code": body["code"]}
        self.assertRegex(error["message"], pattern)
        self.assertEqual(error["code"], code)

    def assert_too_long(self, reply: Reply, pattern: str) -> None:
        self.assert_refused(reply, pattern, code="context_length_exceeded")

    def assert_scored_alike(self, got: list[dict[str, Any]], want: list[dict[str, Any]]) -> None:
        """Scores must be near, and all else equal."""
        self.assertEqual([item | {"score": 0} for item in got], [item | {"score": 0} for item in want])
        assert_near([item["score"] for item in got], [item["score"] for item in want])
