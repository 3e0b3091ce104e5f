"""Speculative decoding changes no bit of a reply."""

from pathlib import Path
from typing import Any

from generation_case import GenerationCase, crowd, events, scripted, usual
from test_generate_onnx import POSITIONS, exported
from tiny_models import decoder
from tiny_tokenizers import LONG

# With so few tokens to choose from, a random model often repeats itself and often does not.
FEW = {"logit_bias": {40: 100, 41: 100, 42: 100}}
COUNT = 60


class Speculation(GenerationCase):
    def compare(self, path: Path, *bodies: dict[str, Any], **settings: Any) -> tuple[float, float]:
        """Gives the tokens that were drafted, and those that were accepted."""

        def replies(model: str) -> list[Any]:
            plain = {"model": model, "prompt": LONG[:60], "max_tokens": COUNT, "temperature": 0, "ignore_eos": True}
            answers = [reply.json() for reply in self.send_together([plain | {"logprobs": 3} | it for it in bodies])]
            return [(answer["choices"], answer["usage"]["completion_tokens"]) for answer in answers]

        # A new model knows nothing of what a row costs, so it drafts however busy the machine is.
        on, off = self.push(path, **settings), self.push(path, speculative_decoding=False, **settings)
        self.assertEqual(replies(on), replies(off))
        self.assertEqual(self.metric("drafted_tokens_total", off), 0)
        for name in "generated_tokens_total", "time_between_tokens_seconds_count":
            self.assertEqual(self.metric(name, on), self.metric(name, off))
        drafted, accepted = (self.metric(f"{name}_tokens_total", on) for name in ("drafted", "accepted"))
        self.assertTrue(drafted >= accepted > 0, (drafted, accepted))
        return drafted, accepted

    def test_whatever_the_options(self) -> None:
        rows = {"type": "array", "items": {"enum": ["river mill", "river bank"]}, "minItems": 9}
        cases: dict[str, dict[str, Any]] = {
            "greedy": FEW,
            "seeded": FEW | {"temperature": 0.7, "seed": 1},
            "choices": FEW | {"temperature": 0.3, "seed": 2, "n": 2},
            "penalties": FEW | {"frequency_penalty": 0.2, "presence_penalty": 0.5, "repetition_penalty": 1.001},
            "echo": FEW | {"echo": True},
            "grammar": {"response_format": {"type": "json_object", "schema": rows}, "max_tokens": 120},
        }
        rejected = 0.0
        for name, body in cases.items():
            with self.subTest(name):
                drafted, accepted = self.compare(usual().folder, body)
                rejected += drafted - accepted
        self.assertGreater(rejected, 0)

    def test_whatever_the_model(self) -> None:
        wide, body = decoder(hidden_size=64, intermediate_size=96, max_position_embeddings=128), FEW | {"prompt": "a"}
        with self.subTest("quantised"):
            self.compare(wide, body, quantize="int4")
        with self.subTest("a sliding window"):
            self.compare(decoder("mistral", sliding_window=5), body)
        with self.subTest("ONNX, up to its last position"):
            self.compare(exported("gpt2")[1], FEW | {"prompt": [5] * (POSITIONS - COUNT)})

    def test_a_reply_may_end_within_a_draft(self) -> None:
        words = "alpha", " beta", " gamma", " delta", " epsilon", " zeta"
        folder, prompt = scripted(*words), "".join(words) + "."
        # The prompt has the whole reply, so every guess is right.
        endings: list[dict[str, Any]] = [{"stop": ["a del"]}, {"max_tokens": 4}, {"ignore_eos": False}]
        for ending in endings:
            with self.subTest(ending):
                self.compare(folder, {"prompt": prompt} | ending)

    def test_a_stream_has_the_same_chunks_and_its_pages_are_reused(self) -> None:
        def chunks(model: str) -> list[Any]:
            (reply,) = self.send_together([crowd(model, 1, COUNT)[0] | {"prompt": [5] * 4, "logit_bias": {40: 100}}])
            again = self.complete(model, [5] * 4 + [40] * COUNT)
            self.assertEqual(again.usage.prompt_tokens_details.cached_tokens, 48)
            return [*(chunk["choices"] for chunk in events(reply)), again.choices]

        on, off = (self.push(usual().folder, speculative_decoding=is_on) for is_on in (True, False))
        self.assertEqual(chunks(on), chunks(off))
        self.assertGreater(self.metric("accepted_tokens_total", on), 0)

    def test_in_a_crowd_with_little_memory(self) -> None:
        folder = decoder(head_dim=256, num_attention_heads=4, num_key_value_heads=4, max_position_embeddings=256)
        model = self.push(folder, speculative_decoding=False)
        bodies = [body | FEW for body in crowd(model, 16, 100)]
        want, caches = self.together(bodies), int(self.metric("cache_idle_bytes", model))
        self.use_own_server("--threads", "2", "--memory-limit", str(caches // 4), f"{model}={folder}")
        # The first has the memory to itself.
        self.assertEqual(self.alone(bodies[:1]) + self.together(bodies), want[:1] + want)
        for name in "preemptions_total", "accepted_tokens_total":
            self.assertGreater(self.metric(name, model), 0)
