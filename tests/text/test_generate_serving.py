"""Generation in company: the same words, the cache of prefixes, short memory, and streams that meet trouble."""

import contextlib
import http.client
import json
import os
import signal
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from generation_case import BULKY_COUNT, CONTEXT, PAGE_TOKENS, PROMPT, GenerationCase, bulky, crowd, scored, user, usual
from plain_checkpoints import write_llama
from served import ADMIN_KEY
from tiny_models import checkpoint, decoder
from tiny_tokenizers import CHAT_TEMPLATE, LONG
from waiting import PATIENCE, eventually

# TEST_STREAMS=200 tests/text/run test_generate_serving.ShortMemory
STREAMS = int(os.environ.get("TEST_STREAMS", "24"))


def cached(reply: Any) -> int:
    return int(reply.usage.prompt_tokens_details.cached_tokens)


class SameWords(GenerationCase):
    def test_alone_cached_in_a_crowd_and_on_one_thread(self) -> None:
        bodies = [body | {"prompt": body["prompt"] + LONG[: 50 * body["seed"]]} for body in crowd("same", 8, 20)]
        self.push(usual().folder, "same")
        want = self.alone(bodies)
        self.assertEqual(self.metric("cached_prompt_tokens_total", "same"), 0)
        self.assertEqual(self.together(bodies), want)
        self.assertGreater(self.metric("cached_prompt_tokens_total", "same"), 0)
        self.use_own_server("--threads", "1", f"same={usual().folder}")
        self.assertEqual(self.together(bodies * 2), want * 2)

    def test_tensors_are_answered_between_steps(self) -> None:
        model, ids = self.push(usual().folder), {"input_ids": np.array([[5, 6, 7]])}
        want, logits = scored(self.complete(model, count=200)), self.server.infer(model, ids)["logits"]
        chunks = []
        for chunk in self.complete(model, count=200, stream=True):
            chunks.append(chunk)
            np.testing.assert_array_equal(self.server.infer(model, ids)["logits"], logits)
        self.assertEqual(scored(*chunks), want)
        self.assertNotIn("panicked", self.server.log())
        for dims, op in ("tokens:4", "PagedAttention"), ("batch:1,sequence:4", "Attention"):
            plan = self.call("GET", f"/v1/models/{model}/versions/1/plan?dims={dims}").json()
            self.assertIn(op, [step["op"] for step in plan["steps"]])

    def test_quantised_weights_are_near_and_the_same_in_a_crowd(self) -> None:
        # Narrower matrices would be left exact.
        folder = decoder(hidden_size=64, intermediate_size=96)
        exact = self.complete(self.push(folder), count=0, echo=True).choices[0].logprobs.token_logprobs[1:]
        errors = []
        for quantize in "int8", "int4":
            fresh, model = (self.push(folder, quantize=quantize) for _ in range(2))
            want = self.alone(crowd(model, 6, 20))
            self.assertEqual([len(tokens) for tokens in want], [20] * 6)
            self.assertEqual([self.together(crowd(each, 6, 20)) for each in (fresh, model)], [want] * 2)
            got = self.complete(model, count=0, echo=True).choices[0].logprobs.token_logprobs[1:]
            errors.append(np.abs(np.subtract(got, exact)).mean() / np.std(exact))
        self.assertTrue(0 < errors[0] < 0.1 and errors[0] < errors[1] < 0.5, errors)


class ShortMemory(GenerationCase):
    def check(self, is_chat: bool) -> None:
        # Wide heads make a cache that is large beside the weights and the work.
        folder = decoder(head_dim=256, num_attention_heads=4, num_key_value_heads=4, max_position_embeddings=256)
        bodies = crowd(self.push(folder), STREAMS, 64, is_chat)
        model, want = bodies[0]["model"], self.alone(bodies)
        self.assertEqual([len(tokens) for tokens in want], [64] * STREAMS)
        self.assertEqual(self.metric("preemptions_total", model), 0)
        # With room to spare, each full page is still there. The limit must hold the weights and the steps as well.
        caches = int(self.metric("cache_idle_bytes", model))
        self.use_own_server("--threads", "2", "--memory-limit", str(caches // 4), f"{model}={folder}")
        self.assertEqual(self.together(bodies), want)
        self.assertGreater(self.metric("preemptions_total", model), 0)
        self.assertEqual(self.metric("generated_tokens_total", model), 64 * STREAMS)
        eventually(lambda: self.metric("cache_used_bytes", model) == 0, "the pages were given up")

    def test_completions_with_room_for_a_quarter_of_their_caches_say_what_they_say_alone(self) -> None:
        self.check(is_chat=False)

    def test_chats_do_too(self) -> None:
        self.check(is_chat=True)

    def test_versions_that_do_not_fit_together_take_turns(self) -> None:
        self.use_own_server("--threads", "2", "--memory-limit", "6MiB")
        wide = partial(decoder, head_dim=512, num_key_value_heads=2, max_position_embeddings=CONTEXT)
        model = self.push(wide(seed=1), self.push(wide()))
        # A token has 8 KiB of keys and values.
        bodies = [crowd(f"{model}:{number}", 1, 440)[0] for number in (1, 2)]
        self.assertTrue(self.together(bodies) == self.alone(bodies), "the words differ")
        self.assertGreater(self.metric("preemptions_total", model), 0)

    def test_a_whole_reply_that_outgrows_the_memory_ends(self) -> None:
        self.use_own_server("--memory-limit", "6MiB")
        model = self.push(decoder(head_dim=512, num_key_value_heads=2, max_position_embeddings=2 * CONTEXT))
        (reply,) = self.send_together([crowd(model, 1, 560)[0] | {"stream": False, "logprobs": 20}])
        self.assert_refused(reply, "--memory-limit", 429, "overloaded")
        self.assertEqual(self.complete(model).usage.completion_tokens, 12)

    def test_a_reply_that_could_never_fit_is_refused(self) -> None:
        self.use_own_server("--memory-limit", "8MiB")
        model = self.push(decoder(head_dim=256, max_position_embeddings=8192))
        (reply,) = self.send_together(crowd(model, 1, 8000))
        self.assert_refused(reply, "--memory-limit leaves room", 413, "too_large")
        self.assertEqual(self.complete(model).usage.completion_tokens, 12)


class Prefixes(GenerationCase):
    admin_key = ADMIN_KEY

    def test_whole_pages_of_a_prefix_are_reused(self) -> None:
        model, ids = self.push(usual().folder), usual().ids(LONG)
        for prompt, pages in [
            (ids[:70], 0),
            (ids[:70], 4),
            (ids[:40] + ids[:30], 2),
            # The last token is computed for its logits.
            (ids[:64], 3),
            # The same tokens after another start have other keys and values.
            ([9, *ids[1:70]], 0),
        ]:
            self.assertEqual(cached(self.complete(model, prompt, 1, n=2)), pages * PAGE_TOKENS)

    def test_they_are_not_shared_between_keys_or_versions(self) -> None:
        model = self.push(usual().folder)
        keys = [self.call("POST", "/v1/keys", {"name": name, "role": "infer"}).json()["key"] for name in "ab"]
        replies = [self.complete(model, LONG, key=key) for key in keys * 2]
        self.assertEqual([cached(reply) > 0 for reply in replies], [False, False, True, True])
        self.assertEqual([scored(reply) for reply in replies], [scored(replies[0])] * 4)
        self.push(decoder(seed=1, max_position_embeddings=CONTEXT), model)
        self.assertEqual(cached(self.complete(f"{model}:2", LONG, key=keys[0])), 0)


class Metrics(GenerationCase):
    def test_a_client_that_leaves_after_the_first_token_counts_as_gone(self) -> None:
        folder = write_llama(Path(self.enterContext(tempfile.TemporaryDirectory())), says=["On"], ends=False)
        for stream in True, False:
            model = self.push(folder)
            body = {"model": model, "messages": [{"role": "user", "content": "Go"}], "stream": stream, "temperature": 0}
            with contextlib.closing(http.client.HTTPConnection(self.server.address)) as connection:
                connection.request("POST", "/v1/chat/completions", json.dumps(body))
                eventually(partial(self.is_above, 2, "generated_tokens_total", model), "it began")
            eventually(partial(self.is_above, 0, "requests_total", model), "it was counted")
            self.assertEqual(self.server.metric("millrace_requests_total", f'{model}",version="1",status="499"'), 1)

    def is_above(self, count: int, metric: str, model: str) -> bool:
        return self.metric(metric, model) > count

    def test_tokens_times_and_pages_are_counted(self) -> None:
        model, ids = self.push(decoder(head_dim=64)), usual().ids(LONG)[:40]
        self.complete(model, ids, 5)
        list(self.complete(model, ids, 3, n=2, stream=True))
        eventually(lambda: self.metric("cache_used_bytes", model) == 0, "the pages were given up")
        want = {
            "requests_total": 2,
            "prompt_tokens_total": 80,
            "cached_prompt_tokens_total": 32,
            "generated_tokens_total": 11,
            "time_to_first_token_seconds_count": 2,
            "time_between_tokens_seconds_count": 8,
            "preemptions_total": 0,
            # Each token of the two full pages has one key and one value, in FP32.
            "cache_idle_bytes": 32 * 2 * 64 * 4,
        }
        self.assertEqual({name: self.metric(name, model) for name in want}, want)


class StreamsInTrouble(GenerationCase):
    want: Any

    def setUp(self) -> None:
        super().setUp()
        if not hasattr(self, "want"):
            type(self).want = scored(self.bulky_reply(self.push(bulky().folder)))

    def assert_whole(self, stream: Any) -> None:
        chunks = list(stream)
        self.assertEqual(chunks[-1].choices[0].finish_reason, "length")
        # A difference would take too long to print.
        self.assertTrue(scored(*chunks) == self.want, "the stream is not the whole reply")

    def test_a_client_that_leaves_frees_its_pages(self) -> None:
        model = self.push(bulky().folder)
        with self.bulky_reply(model, stream=True) as stream:
            next(stream)
            self.assertGreater(self.metric("cache_used_bytes", model), 0)
        eventually(lambda: self.metric("cache_used_bytes", model) == 0, "the pages were given up")
        self.assertLess(self.metric("generated_tokens_total", model), BULKY_COUNT)

    def test_a_slow_reader_holds_up_nobody_and_outlives_its_version(self) -> None:
        model = self.push(bulky().folder)
        stream = self.stalled_stream(model)
        self.assert_greedy(model, bulky())
        self.push(bulky(seed=1).folder, model)
        newest = scored(self.complete(f"{model}:2"))
        eventually(lambda: scored(self.complete(model)) == newest, "the newest answered")
        self.assertEqual(self.call("DELETE", f"/v1/models/{model}/versions/1").status, 204)
        self.assertEqual(self.send_together(crowd(f"{model}:1", 1, 1))[0].status, 404)
        self.assert_whole(stream)
        self.assert_greedy(model, bulky(seed=1))

    def test_a_stop_lets_a_stream_end(self) -> None:
        self.use_own_server(f"bulky={bulky().folder}")
        stream, process = self.stalled_stream("bulky"), self.server.process
        assert process
        process.send_signal(signal.SIGTERM)
        eventually(lambda: "finishing the requests in flight" in self.server.log(), "it began to stop")
        self.assert_whole(stream)
        self.assertEqual(process.wait(PATIENCE), 0)

    def test_bad_requests_are_refused_and_a_stream_goes_on(self) -> None:
        spin = "{% for a in range(99999) %}{% for b in range(99999) %}{{ '' }}{% endfor %}{% endfor %}"
        template = (
            "{% if messages[0].content == 'spin' %}" + spin + "{% elif messages[0].content == 'raise' %}"
            "{{ raise_exception('not that') }}{% endif %}" + CHAT_TEMPLATE
        )
        model = self.push(bulky().folder, chat_template=template)
        stream = self.stalled_stream(model)

        def schema(schema: Any) -> Any:
            return {"type": "json_schema", "json_schema": {"name": "bad", "schema": schema}}

        cases: list[tuple[str, Any, str]] = [
            ("temperature", -1, "from 0 to 2"),
            ("temperature", "hot", "hot"),
            ("top_p", 2, "from 0 to 1"),
            ("n", 0, "from 1 to 128"),
            ("max_tokens", -1, "-1"),
            ("logit_bias", {"99999": 1}, "outside the vocabulary"),
            ("stop", [1], "string"),
            ("best_of", 2, "best_of"),
            ("guided_regex", "a+", "guided_regex"),
            ("response_format", {"type": "json_schema"}, "schema"),
            ("response_format", schema({"type": "sack"}), "sack"),
            ("response_format", schema({"$ref": "#/$defs/absent"}), "absent"),
            ("response_format", schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        ]
        for field, value, pattern in cases:
            with self.subTest(field, value=value):
                self.assert_bad(partial(self.complete, model, **{field: value}), pattern, field)
                self.assert_bad(partial(self.chat, model, extra={field: value}, stream=True), pattern, field)
        for prompt, pattern in ([], "at least one"), ([5, 99999], "outside the vocabulary"), ({}, "string"):
            with self.subTest(prompt=prompt):
                self.assert_bad(partial(self.complete, model, prompt), pattern, "prompt")
        picture = user([{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}])
        for messages, pattern in ("spin", "template"), ("raise", "not that"), (picture, "image_url"), ([], "messages"):
            with self.subTest(messages=messages):
                body = {"model": model, "messages": user(messages) if isinstance(messages, str) else messages}
                self.assert_refused(self.call("POST", "/v1/chat/completions", body), pattern)
        for ask, field in (self.complete, "prompt"), (self.chat, "messages"):
            self.assert_bad(partial(ask, model, PROMPT * 100, stream=True), "1024", field, "context_length_exceeded")
        self.assert_refused(self.send_together(crowd(self.push(checkpoint()), 1, 1))[0], "/v1/embeddings")
        self.assert_whole(stream)
