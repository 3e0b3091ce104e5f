"""Plain completions and their options, against transformers."""

import itertools
from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from generation_case import CONTEXT, PROMPT, GenerationCase, Oracle, scored, scripted, usual
from text_case import assert_near
from tiny_models import decoder, edit
from tiny_tokenizers import LONG, TEXTS


class Completions(GenerationCase):
    def test_greedy_words_and_logprobs(self) -> None:
        # With a tied head, a random model only repeats its last token.
        gpt2 = Oracle(decoder("gpt2", max_position_embeddings=CONTEXT, tie_word_embeddings=False))
        for family, oracle in ("llama", usual()), ("gpt2", gpt2):
            model = self.push(oracle.folder)
            self.assertEqual(self.version(model)["task"], "generate")
            # The long one takes several steps to read.
            for prompt in TEXTS[2], LONG:
                with self.subTest(family, prompt=prompt[:20]):
                    self.assert_greedy(model, oracle, prompt)

    def test_a_reply_has_sixteen_tokens_by_default(self) -> None:
        model = self.push(usual().folder)
        reply = self.client().completions.create(model=f"owner/{model}:1", prompt=PROMPT, temperature=0)
        (choice,), usage, length = reply.choices, reply.usage, len(usual().ids(PROMPT))
        self.assertEqual((reply.object, reply.model), ("text_completion", model))
        self.assertEqual((choice.finish_reason, choice.logprobs), ("length", None))
        self.assertEqual((usage.prompt_tokens, usage.completion_tokens, usage.total_tokens), (length, 16, length + 16))

    def test_the_likeliest_tokens_are_the_models_own_whatever_the_sampling(self) -> None:
        options = {"temperature": 0.5, "top_k": 2, "repetition_penalty": 2, "logit_bias": {40: 100}}
        (choice,) = self.complete(self.push(usual().folder), count=1, logprobs=5, **options).choices
        want = usual().logits(usual().ids(PROMPT))[-1].log_softmax(-1)
        self.assertEqual(choice.logprobs.tokens, [usual().text([40])])
        assert_near(choice.logprobs.token_logprobs, [want[40]])
        assert_near(list(choice.logprobs.top_logprobs[0].values()), [*want.topk(5).values, want[40]])

    def test_prompts_may_be_several_and_may_be_ids(self) -> None:
        model, ids = self.push(usual().folder), [usual().ids(text) for text in TEXTS]
        want = [scored(self.complete(model, text)) for text in TEXTS]
        self.assertEqual(scored(self.complete(model, ids[0])), want[0])
        for prompts in TEXTS, ids:
            reply = self.complete(model, prompts, n=2)
            self.assertEqual([choice.index for choice in reply.choices], list(range(8)))
            self.assertEqual(scored(reply), [token for each in want for token in each * 2])
            self.assertEqual((reply.usage.prompt_tokens, reply.usage.completion_tokens), (sum(map(len, ids)), 8 * 12))

    def test_echo_scores_the_prompt_even_if_it_is_cached(self) -> None:
        model, ids = self.push(usual().folder), usual().ids(LONG)
        plain = self.complete(model, LONG, 3)
        for count in 0, 3:
            reply = self.complete(model, LONG, count, echo=True)
            (choice,), logprobs = reply.choices, reply.choices[0].logprobs
            self.assertEqual(choice.text, LONG + (plain.choices[0].text if count else ""))
            self.assertEqual((logprobs.token_logprobs[0], logprobs.top_logprobs[0]), (None, None))
            assert_near(logprobs.token_logprobs[1 : len(ids)], usual().logprobs(ids))
            self.assertEqual(scored(reply)[len(ids) :], scored(plain)[:count])
            self.assertEqual(reply.usage.completion_tokens, count)

    def test_echo_keeps_the_special_tokens_that_were_sent(self) -> None:
        model = self.push(usual().folder)
        for prompt in "<|im_start|>a<|im_end|>b", "<s><s>a":
            (choice,) = self.complete(model, prompt, 0, echo=True).choices
            self.assertEqual((choice.text, choice.logprobs.text_offset[-1]), (prompt, len(prompt) - 1))

    def test_a_schema_may_stand_beside_json_object(self) -> None:
        form = {"type": "json_object", "schema": {"const": {"a": 7}}}
        reply = self.complete(self.push(usual().folder), count=60, response_format=form)
        self.assertEqual("".join(reply.choices[0].text.split()), '{"a":7}')

    def test_offsets_point_into_the_echoed_text(self) -> None:
        (choice,) = self.complete(self.push(usual().folder), count=0, echo=True).choices
        # The first token is special, and is not in the text.
        starts = choice.logprobs.text_offset[1:]
        pieces = [choice.text[start:end] for start, end in itertools.pairwise([*starts, None])]
        self.assertEqual(pieces, choice.logprobs.tokens[1:])

    def test_a_stream_is_the_whole_reply_in_pieces(self) -> None:
        ask = partial(self.complete, self.push(usual().folder), TEXTS[:2], 30, n=2, echo=True, temperature=1, seed=3)
        whole, (*chunks, last) = ask(), ask(stream=True, stream_options={"include_usage": True})
        for choice in whole.choices:
            pieces = [piece for chunk in chunks for piece in chunk.choices if piece.index == choice.index]
            self.assertEqual("".join(piece.text for piece in pieces), choice.text)
            self.assertEqual([piece.finish_reason for piece in pieces], [None] * (len(pieces) - 1) + ["length"])
            for field, want in choice.logprobs:
                self.assertEqual([each for piece in pieces for each in getattr(piece.logprobs, field)], want)
        self.assertEqual((last.choices, last.usage.total_tokens), ([], whole.usage.total_tokens))

    def test_what_ends_a_reply(self) -> None:
        folder = scripted("alpha", " beta", " gamma")
        model, beta = self.push(folder), Oracle(folder).ids(" beta")[-1]
        cases: list[tuple[dict[str, Any], tuple[str, str, int]]] = [
            ({}, ("alpha beta gamma", "stop", 4)),
            ({"count": 2}, ("alpha beta", "length", 2)),
            ({"count": 5, "ignore_eos": True}, ("alpha beta gammaalpha", "length", 5)),
            ({"stop_token_ids": [beta], "ignore_eos": True}, ("alpha", "stop", 2)),
            ({"stop": ["mma", "ha b"]}, ("alp", "stop", 2)),
        ]
        for options, want in cases:
            with self.subTest(options):
                reply = self.complete(model, **{"ignore_eos": False} | options)
                (choice,) = reply.choices
                self.assertEqual((choice.text, choice.finish_reason, reply.usage.completion_tokens), want)

    def test_the_context_may_be_filled_and_a_longer_prompt_cut(self) -> None:
        model, ids = self.push(usual().folder, max_input_tokens=40), usual().ids(LONG)
        want = self.complete(model, ids[:30], 10)
        self.assertEqual(want.usage.total_tokens, 40)
        too_long = partial(self.complete, model, ids[:30], 11)
        self.assert_bad(too_long, r"context_length_exceeded", "prompt", "context_length_exceeded")
        cut = self.complete(model, LONG, 10, truncate=True, truncation_direction="right")
        self.assertEqual(scored(cut), scored(want))
        self.assertEqual(scored(self.complete(model, LONG, None, truncate=True)), scored(want))


class Sampling(GenerationCase):
    def test_a_seed_repeats_its_choices_and_they_differ(self) -> None:
        model = self.push(usual().folder)

        def texts(**options: Any) -> list[str]:
            return [choice.text for choice in self.complete(model, temperature=1, **options).choices]

        first = texts(n=3, seed=1)
        self.assertEqual((texts(n=3, seed=1), texts(seed=1)), (first, first[:1]))
        self.assertEqual(len({*first, *texts(n=3, seed=2), *texts(seed=-1), *texts(n=2), *texts(n=2)}), 11)

    def test_draws_follow_the_odds_that_transformers_leaves(self) -> None:
        model, logits = self.push(usual().folder), usual().logits(usual().ids(PROMPT))[-1:]
        cooled = transformers.TemperatureLogitsWarper(0.5)(None, logits)
        for option, value, warper in [
            ("top_k", 3, transformers.TopKLogitsWarper),
            ("top_p", 0.3, transformers.TopPLogitsWarper),
            ("min_p", 0.4, transformers.MinPLogitsWarper),
        ]:
            with self.subTest(option):
                odds = warper(value)(None, cooled)[0].softmax(-1)
                kept = odds.argsort(descending=True)[: odds.count_nonzero()]
                self.assertIn(len(kept), range(2, 20))
                ask = partial(self.complete, model, count=1, n=128, temperature=0.5, **{option: value})
                # A token is known by its log-probability.
                drawn = Counter(logprob for seed in range(3) for _, logprob in scored(ask(seed=seed)))
                logprobs, counts = zip(*sorted(drawn.items(), reverse=True), strict=True)
                assert_near(logprobs, logits[0].log_softmax(-1)[kept].tolist())
                np.testing.assert_allclose(np.array(counts) / drawn.total(), odds[kept].tolist(), atol=0.08)

    def test_penalties_and_biases(self) -> None:
        model, ids = self.push(usual().folder), usual().ids(PROMPT)
        plain, repetition = usual().greedy(ids, 24), transformers.RepetitionPenaltyLogitsProcessor(1.8)

        def counts(row: Any, tokens: list[int]) -> Any:
            return torch.tensor(tokens, dtype=torch.long).bincount(minlength=len(row))

        cases: list[tuple[str, Any, Any]] = [
            ("repetition_penalty", 1.8, lambda row, reply: repetition(torch.tensor([ids + reply]), row[None])[0]),
            ("frequency_penalty", -0.6, lambda row, reply: row + 0.6 * counts(row, reply)),
            ("presence_penalty", -0.6, lambda row, reply: row + 0.6 * counts(row, reply).sign()),
            ("logit_bias", {plain[0]: -100}, lambda row, _: row - 100 * counts(row, plain[:1])),
        ]
        for option, value, adjust in cases:
            with self.subTest(option):
                want = usual().greedy(ids, 24, adjust)
                self.assertNotEqual(want, plain)
                (choice,) = self.complete(model, count=24, **{option: value}).choices
                assert_near(choice.logprobs.token_logprobs, usual().logprobs(ids + want)[-24:])

    def test_defaults_come_from_the_checkpoint(self) -> None:
        folder, defaults = decoder(), {"temperature": 0.6, "top_k": 4, "repetition_penalty": 1.5}
        plain = self.push(folder)
        edit(folder / "generation_config.json", do_sample=True, max_new_tokens=20, **defaults)
        model = self.push(folder)
        ask = partial(self.complete, temperature=None, seed=5)
        want, unset = scored(ask(plain, count=20, **defaults)), scored(ask(plain, count=20))
        self.assertNotEqual(want, unset)
        self.assertEqual(scored(ask(model, count=None)), want)
        self.assertEqual(scored(ask(model, count=20, temperature=1, top_k=0, repetition_penalty=1)), unset)
