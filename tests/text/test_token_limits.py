"""What a key's tokens come to, and what OpenAI's client sees of its limits."""

import contextlib
import http.client
import json
import tempfile
import unittest
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import openai
from client import Server
from plain_checkpoints import write_bert, write_llama
from plain_media import wav, write_whisper
from served import ADMIN_KEY, bearer, call, key_metric, make_key
from waiting import PATIENCE, eventually

TEXT = "some words to read"
MESSAGES = [{"role": "user", "content": TEXT}]


def chat(client: Any, **options: Any) -> Any:
    options = {"model": "talk", "max_tokens": 6, "temperature": 0} | options
    return client.chat.completions.create(messages=MESSAGES, extra_body={"ignore_eos": True}, **options)


def embedded(client: Any) -> Any:
    return client.embeddings.create(model="embed", input=[TEXT, "more"]).usage


def streamed(client: Any) -> Any:
    *_, last = chat(client, n=2, stream=True, stream_options={"include_usage": True})
    return last.usage


def completed(client: Any) -> Any:
    body = {"model": "talk", "prompt": [TEXT, "more"], "n": 2, "echo": True, "max_tokens": 6, "ignore_eos": True}
    return client.post("/completions", body=body, cast_to=openai.types.Completion).usage


# Each gives its reply's usage.
ASKS: dict[str, Callable[[Any], Any]] = {
    "embeddings": embedded,
    "chat": lambda client: chat(client).usage,
    "stream": streamed,
    "prompts": completed,
}


class TokenLimits(unittest.TestCase):
    """The tests share a server, and each gives its keys new names."""

    server: Server

    @classmethod
    def setUpClass(cls) -> None:
        folder = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        models = [
            write_bert(folder / "embed"),
            write_bert(folder / "rerank", ["score"]),
            write_whisper(folder / "ear", "one", "two"),
            write_llama(folder / "talk"),
            write_llama(folder / "endless", says=["One", " two"], ends=False),
        ]
        cls.server = Server("--admin-key", ADMIN_KEY, "--threads", "2", *map(str, models))
        cls.addClassCleanup(cls.server.close)
        cls.server.start()

    def client(self, name: str, **limits: int) -> Any:
        key = make_key(self.server, name, limits=limits)
        url = f"http://{self.server.address}/v1"
        return self.enterContext(openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE))

    def tokens(self, name: str) -> int:
        return key_metric(self.server, "tokens", name)

    @contextlib.contextmanager
    def is_past(self, limit: str, least_wait: int = 1) -> Iterator[None]:
        with self.assertRaises(openai.RateLimitError) as caught:
            yield
        error, seconds = caught.exception, int(caught.exception.response.headers["retry-after"])
        self.assertEqual((error.type, error.code), ("rate_limit_error", "overloaded"))
        self.assertIn(f"{limit}; try again in {seconds} s", error.message)
        self.assertGreaterEqual(seconds, least_wait)

    def test_a_keys_tokens_are_those_that_its_replies_report(self) -> None:
        for name, ask in ASKS.items():
            with self.subTest(name):
                client = self.client(f"counted {name}")
                reported = [ask(client).total_tokens for _ in range(2)]
                self.assertGreater(min(reported), 10)
                self.assertEqual(self.tokens(f"counted {name}"), sum(reported))

    def test_the_request_that_passes_the_limit_is_finished_and_later_ones_are_refused(self) -> None:
        free = self.client("free")
        for name, ask in ASKS.items():
            with self.subTest(name):
                client = self.client(f"limited {name}", tokens_per_minute=1)
                used = ask(client).total_tokens
                # A debt of so many tokens takes minutes to pay.
                with self.is_past("1 tokens_per_minute", least_wait=61):
                    ask(client)
                self.assertEqual(ask(free).total_tokens, used)
                counted = [
                    key_metric(self.server, what, f"limited {name}") for what in ("requests", "refusals", "tokens")
                ]
                self.assertEqual(counted, [1, 1, used])

    def answered(self, status: int) -> float:
        lines = call(self.server, "GET", "/metrics", headers=bearer(ADMIN_KEY)).body.decode().splitlines()
        series = [line for line in lines if line.startswith("millrace_requests_total") and f'status="{status}"' in line]
        return sum(float(line.split()[-1]) for line in series)

    def test_a_refusal_for_tokens_is_no_failure_of_the_version(self) -> None:
        client, body = self.client("late", tokens_per_minute=1), json.dumps({"model": "embed", "input": TEXT}).encode()
        late = self.enterContext(contextlib.closing(http.client.HTTPConnection(self.server.address, timeout=PATIENCE)))
        late.request("POST", "/v1/embeddings", headers=bearer(client.api_key) | {"Content-Length": str(len(body))})
        eventually(lambda: key_metric(self.server, "requests", "late") == 1, "it was admitted")
        embedded(client)
        late.send(body)
        self.assertEqual((late.getresponse().status, self.answered(429)), (429, 0))

    def test_requests_that_arrive_together_cannot_all_pass_it(self) -> None:
        for path, body in [
            ("/v1/embeddings", {"model": "embed", "input": TEXT}),
            ("/v1/chat/completions", {"model": "talk", "messages": MESSAGES, "max_tokens": 2}),
        ]:
            key = make_key(self.server, "burst", limits={"tokens_per_minute": 1})
            replies = self.server.exchange("POST", path, [(json.dumps(body).encode(), bearer(key))] * 8)
            self.assertEqual(sorted(reply.status for reply in replies), [200] + [429] * 7, path)

    def test_nor_can_recordings(self) -> None:
        create = self.client("hearers", tokens_per_minute=1).audio.transcriptions.create
        with ThreadPoolExecutor(8) as pool:
            calls = [pool.submit(create, model="ear", file=("talk.wav", wav(8))) for _ in range(8)]
        refusals = [type(call.exception()) for call in calls if call.exception()]
        self.assertEqual(refusals, [openai.RateLimitError] * 7)

    def test_a_transcript_of_several_windows_is_finished_and_its_tokens_count(self) -> None:
        create = self.client("listener", tokens_per_minute=1).audio.transcriptions.create
        segments = create(model="ear", file=("talk.wav", wav(8)), response_format="verbose_json").segments
        self.assertGreater(len({segment.seek for segment in segments}), 1)
        self.assertGreater(self.tokens("listener"), sum(len(segment.tokens) for segment in segments))

    def test_reranking_counts_and_tokenising_and_bad_requests_do_not(self) -> None:
        client = self.client("mixed", tokens_per_minute=1)
        headers = bearer(client.api_key)
        counted = call(self.server, "POST", "/v1/models/embed/tokenize", {"text": TEXT}, headers).json()["count"]
        with self.assertRaises(openai.BadRequestError):
            chat(client, temperature=-1)
        self.assertEqual(self.tokens("mixed"), 0)
        body = {"model": "rerank", "query": TEXT, "documents": [TEXT, TEXT]}
        call(self.server, "POST", "/v1/rerank", body, headers).json()
        # The texts of a pair share their first token.
        self.assertEqual(self.tokens("mixed"), 2 * (2 * counted - 1))

    def test_a_stream_is_charged_as_it_goes_and_for_good(self) -> None:
        prompt = chat(self.client("measure"), model="endless").usage.prompt_tokens
        client = self.client("leaver", tokens_per_minute=1)
        with chat(client, model="endless", max_tokens=None, stream=True) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content == " two")
            self.assertGreaterEqual(self.tokens("leaver"), prompt + 2)
        with self.is_past("1 tokens_per_minute"):
            chat(client)

    def test_a_stream_holds_its_place_until_its_client_leaves(self) -> None:
        client = self.client("single", concurrent_requests=1)

        def is_answered() -> bool:
            with contextlib.suppress(openai.RateLimitError):
                return bool(embedded(client))
            return False

        with chat(client, model="endless", max_tokens=None, stream=True) as stream:
            next(stream)
            for ask in ASKS.values():
                with self.is_past("1 concurrent_requests"):
                    ask(client)
            streamed(self.client("another", concurrent_requests=1))
        eventually(is_answered, "its place was free")

    def test_requests_in_turn_need_one_place(self) -> None:
        client = self.client("in turn", concurrent_requests=1)
        for ask in [*ASKS.values()] * 10:
            ask(client)
        self.assertEqual(key_metric(self.server, "refusals", "in turn"), 0)
