"""A test case for the routes that generate, with transformers as its oracle."""

import json
import warnings
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import openai
import tiny_tokenizers
import torch
import transformers
from client import Reply
from text_case import TextCase, assert_near
from tiny_models import WIDTH, checkpoint, decoder
from waiting import PATIENCE, eventually

CONTEXT = 512
PAGE_TOKENS = 16
PROMPT = tiny_tokenizers.SENTENCES[0]
# So many tokens of this size are more than the sockets and the server will hold for a client that does not read.
BULKY_TOKEN, BULKY_COUNT = "~" * 8192, 800

Scored = list[tuple[str, float]]


class Oracle:
    """What transformers makes of a checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.network = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
        self.network.requires_grad_(False)

    def ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text))

    def chat_ids(self, messages: Any, **options: Any) -> list[int]:
        options = {"add_generation_prompt": True, "return_dict": False} | options
        return list(self.tokenizer.apply_chat_template(messages, **options))

    def text(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))

    def logits(self, ids: list[int]) -> Any:
        """A row for each token."""
        return self.network(torch.tensor([ids])).logits[0]

    def logprobs(self, ids: list[int]) -> list[float]:
        """Those of each token but the first."""
        return list(self.logits(ids).log_softmax(-1)[range(len(ids) - 1), ids[1:]].tolist())

    def greedy(self, prompt: list[int], count: int, adjust: Callable[[Any, list[int]], Any] | None = None) -> list[int]:
        """It goes on past an end token. `adjust` is given a row of logits and the reply so far."""
        reply: list[int] = []
        for _ in range(count):
            row = self.logits(prompt + reply)[-1]
            reply.append(int((adjust(row, reply) if adjust else row).argmax()))
        return reply


@cache
def usual() -> Oracle:
    return Oracle(decoder(num_hidden_layers=2, max_position_embeddings=CONTEXT))


@cache
def bulky(seed: int = 0) -> Oracle:
    """Its last token is BULKY_TOKEN."""
    tokenizer = tiny_tokenizers.llama_bytes(chat_template=tiny_tokenizers.CHAT_TEMPLATE)
    tokenizer.add_tokens([BULKY_TOKEN])
    return Oracle(checkpoint("llama", "CausalLM", tokenizer, seed, max_position_embeddings=2 * CONTEXT))


def scripted(*pieces: str, chat_template: str = tiny_tokenizers.CHAT_TEMPLATE) -> Path:
    """A decoder that says the pieces and ends. An ASCII piece is one token, and any other has one for each byte."""
    tokenizer = tiny_tokenizers.llama_bytes(chat_template=chat_template)
    tokenizer.add_tokens([piece for piece in pieces if piece.isascii()])
    script = [token for piece in pieces for token in tokenizer.encode(piece, add_special_tokens=False)]
    script.append(tokenizer.eos_token_id)
    assert len(set(script)) == len(script) <= WIDTH, "each token must tell which comes next"
    folder = checkpoint("llama", "CausalLM", tokenizer, max_position_embeddings=2 * CONTEXT)
    network = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    for name, values in network.named_parameters():
        values.fill_(float("norm" in name))
    # With its layers idle, a token's embedding is the place in the script that follows it.
    places = torch.zeros(len(tokenizer), dtype=torch.long)
    places[script[:-1]] = torch.arange(1, len(script))
    network.get_input_embeddings().weight.copy_(torch.eye(WIDTH)[places])
    network.get_output_embeddings().weight[script, range(len(script))] = 10
    network.save_pretrained(folder)
    return folder


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def content(chunks: Iterable[Any]) -> str:
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


def scored(*replies: Any) -> Scored:
    """The tokens of a completion, or of its chunks."""
    parts = [choice.logprobs for reply in replies for choice in reply.choices]
    return [pair for part in parts for pair in zip(part.tokens, part.token_logprobs, strict=True)]


def events(reply: Reply) -> list[Any]:
    """Those of a stream that ended well."""
    assert (reply.status, reply.headers["content-type"]) == (200, "text/event-stream"), reply.body[:500]
    *parts, last, rest = reply.body.decode().split("\n\n")
    assert (last, rest) == ("data: [DONE]", "") and all(part.startswith("data: ") for part in parts)
    chunks = [json.loads(part.removeprefix("data: ")) for part in parts]
    assert "error" not in chunks[-1], chunks[-1]
    return chunks


def said(reply: Reply) -> Scored:
    """The tokens of a stream, from either route."""
    tokens: Scored = []
    for part in filter(None, (choice["logprobs"] for chunk in events(reply) for choice in chunk["choices"])):
        if "content" in part:
            tokens += [(each["token"], each["logprob"]) for each in part["content"]]
        else:
            tokens += zip(part["tokens"], part["token_logprobs"], strict=True)
    return tokens


def crowd(model: str, size: int, count: int, is_chat: bool = False) -> list[dict[str, Any]]:
    """Bodies that ask for streams of `count` tokens. No two prompts start alike, and every other one samples."""
    bodies = []
    for number in range(size):
        text = f"{number} {tiny_tokenizers.SENTENCES[number % 5][: 5 + 7 * number % 40]}"
        asked = {"messages": user(text), "logprobs": True} if is_chat else {"prompt": text, "logprobs": 0}
        options = {"max_tokens": count, "temperature": number % 2, "seed": number, "ignore_eos": True, "stream": True}
        bodies.append({"model": model} | asked | options)
    return bodies


class GenerationCase(TextCase):
    """Requests are greedy unless they say otherwise."""

    def setUp(self) -> None:
        self.clients: dict[tuple[str, str], Any] = {}
        # The SDK says only this of plain completions.
        self.enterContext(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "deprecated$")

    def client(self, key: str = "") -> Any:
        url, key = f"http://{self.server.address}/v1", key or self.admin_key or "none"
        if (url, key) not in self.clients:
            client = openai.OpenAI(base_url=url, api_key=key, max_retries=0, timeout=PATIENCE)
            self.clients[url, key] = self.enterContext(client)
        return self.clients[url, key]

    def complete(self, model: str, prompt: Any = PROMPT, count: Any = 12, **fields: Any) -> Any:
        """It goes on past an end token, and asks for log-probabilities."""
        fields = {"temperature": 0, "logprobs": 0, "ignore_eos": True} | fields
        create, stream = self.client(fields.pop("key", "")).completions.create, fields.pop("stream", False)
        return create(model=model, prompt=prompt, max_tokens=count, stream=stream, extra_body=fields)

    def chat(self, model: str, messages: Any = PROMPT, extra: Any = None, **options: Any) -> Any:
        messages = user(messages) if isinstance(messages, str) else messages
        options = {"temperature": 0, "max_tokens": 12} | options
        return self.client().chat.completions.create(model=model, messages=messages, extra_body=extra, **options)

    def send_together(self, bodies: list[dict[str, Any]]) -> list[Reply]:
        """Without the SDK, whose threads could not make them arrive at once."""
        path = "/v1/chat/completions" if "messages" in bodies[0] else "/v1/completions"
        return self.server.exchange("POST", path, [(json.dumps(body).encode(), {}) for body in bodies])

    def together(self, bodies: list[dict[str, Any]]) -> list[Scored]:
        return [said(reply) for reply in self.send_together(bodies)]

    def alone(self, bodies: list[dict[str, Any]]) -> list[Scored]:
        return [self.together([body])[0] for body in bodies]

    def metric(self, name: str, model: str) -> float:
        return self.server.metric(f"millrace_{name}", f'"{model}"')

    def bulky_reply(self, model: str, **fields: Any) -> Any:
        bias = {bulky().tokenizer.convert_tokens_to_ids(BULKY_TOKEN): 100}
        return self.complete(model, count=BULKY_COUNT, logit_bias=bias, **fields)

    def stalled_stream(self, model: str) -> Any:
        """A `bulky_reply` that the server has stopped working on, part of the way, since nobody reads it."""
        start = self.metric("generated_tokens_total", model)
        stream, others = self.enterContext(self.bulky_reply(model, stream=True)), 0

        def is_passed() -> bool:
            nonlocal others
            before = self.metric("generated_tokens_total", model)
            others += self.complete(model, count=32).usage.completion_tokens
            return self.metric("generated_tokens_total", model) == before + 32

        eventually(is_passed, "another request had the steps to itself")
        self.assertLess(self.metric("generated_tokens_total", model) - start - others, BULKY_COUNT)
        return stream

    def assert_greedy(self, model: str, oracle: Oracle, prompt: str = PROMPT, count: int = 20) -> None:
        ids = oracle.ids(prompt)
        want, (choice,) = oracle.greedy(ids, count), self.complete(model, prompt, count).choices
        self.assertGreater(len(set(want)), 2, "a reply that only repeats itself would show little")
        self.assertEqual(choice.text, oracle.text(want))
        assert_near(choice.logprobs.token_logprobs, oracle.logprobs(ids + want)[-count:])

    def assert_bad(
        self, ask: Callable[[], Any], pattern: str, param: str | None, code: str = "invalid_request"
    ) -> None:
        with self.assertRaises(openai.BadRequestError) as caught:
            ask()
        error = caught.exception.response.json()["error"]
        self.assertRegex(error.pop("message"), pattern)
        self.assertEqual(error, {"type": "invalid_request_error", "code": code, "param": param})
