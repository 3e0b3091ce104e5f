"""Embeddings, against sentence-transformers."""

from pathlib import Path
from typing import Any

import numpy as np
import tiny_tokenizers
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize, Pooling
from text_case import TextCase, assert_near, encoded, unit
from tiny_models import MAX_TOKENS, WIDTH, checkpoint, decoder, edit, older_sentence_model, reranker, sentence_model
from tiny_tokenizers import LONG, TEXTS

# With what releases before 6 call them.
MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
PROMPTS = {"query": "A query: ", "document": "passage "}


class Embedding(TextCase):
    def check(self, folder: Path, texts: list[str] = TEXTS, **fields: Any) -> str:
        model = self.push(folder)
        assert_near(self.embed(model, texts, **fields), encoded(folder, texts))
        return model


class Modules(Embedding):
    def test_a_bare_encoder_takes_the_mean(self) -> None:
        for family in "bert", "distilbert", "mpnet", "roberta", "xlm-roberta":
            with self.subTest(family):
                self.assertEqual(self.version(self.check(checkpoint(family), [*TEXTS, ""]))["task"], "embed")

    def test_each_pooling_mode(self) -> None:
        for mode in MODES:
            with self.subTest(mode):
                self.check(sentence_model(Pooling(WIDTH, mode)))

    def test_modes_are_joined_in_the_order_of_their_list(self) -> None:
        self.check(sentence_model(Pooling(WIDTH, ["lasttoken", "mean", "cls"])))

    def test_the_older_flags(self) -> None:
        for chosen in ["cls"], ["lasttoken", "max"], list(MODES):
            with self.subTest(chosen):
                flags = {f"pooling_mode_{flag}": mode in chosen for mode, flag in reversed(MODES.items())}
                self.check(older_sentence_model(flags))

    def test_modules_win_over_the_head_that_was_saved(self) -> None:
        self.check(older_sentence_model({"pooling_mode_mean_tokens": True}, checkpoint("mpnet", "MaskedLM")))

    def test_dense_activations(self) -> None:
        for activation in "Identity", "Tanh", "Sigmoid", "ReLU", "GELU", "SiLU":
            with self.subTest(activation):
                self.check(sentence_model(Pooling(WIDTH), Dense(WIDTH, 7, True, getattr(torch.nn, activation)())))

    def test_dense_takes_tanh_if_it_names_nothing(self) -> None:
        folder = sentence_model(Pooling(WIDTH), Dense(WIDTH, 7))
        edit(folder / "2_Dense/config.json", "activation_function")
        self.check(folder)

    def test_dense_with_no_bias_and_with_residuals(self) -> None:
        layers = Dense(WIDTH, 9, bias=False), Dense(9, 9, use_residual=True), Dense(9, 5, use_residual=True)
        self.check(sentence_model(Pooling(WIDTH), *layers))

    def test_layers_run_in_their_order(self) -> None:
        layers = Normalize(), Dense(2 * WIDTH, 12), Dropout(0.5), LayerNorm(12), Normalize()
        self.check(sentence_model(Pooling(WIDTH, ["cls", "max"]), *layers))

    def test_a_decoder_with_modules(self) -> None:
        for family, mode in ("llama", "lasttoken"), ("gpt2", "weightedmean"):
            with self.subTest(family):
                self.check(sentence_model(Pooling(WIDTH, mode), Normalize(), body=checkpoint(family)))

    def test_a_chat_template_is_not_used_unless_a_module_says_so(self) -> None:
        self.check(older_sentence_model({"pooling_mode_lasttoken": True}, decoder(), max_seq_length=60))

    def test_truncate_dim_does_not_scale_again(self) -> None:
        model = self.check(sentence_model(Pooling(WIDTH), Normalize(), truncate_dim=6))
        self.assertEqual(self.embed(model).shape, (len(TEXTS), 6))

    def test_do_lower_case(self) -> None:
        cased = checkpoint(tokenizer=tiny_tokenizers.word_piece(do_lower_case=False))
        for family, body in ("roberta", checkpoint("roberta")), ("bert", cased):
            with self.subTest(family):
                model = self.check(older_sentence_model({"pooling_mode_mean_tokens": True}, body, do_lower_case=True))
                np.testing.assert_array_equal(self.embed(model, "The MILL"), self.embed(model, "the mill"))


class Prompts(Embedding):
    def test_a_prompt_by_name_and_by_default(self) -> None:
        for default in None, "document":
            with self.subTest(default):
                folder = sentence_model(Pooling(WIDTH), prompts=PROMPTS, default_prompt_name=default)
                model = self.check(folder)
                assert_near(self.embed(model, prompt_name="query"), encoded(folder, prompt_name="query"))
                self.assert_refused(self.try_embed(model, prompt_name="title"), "prompt_name.*title.*document.*query")

    def test_a_prompt_may_be_left_out_of_the_pooling(self) -> None:
        for family in "bert", "roberta", "llama", "gpt2":
            with self.subTest(family):
                pooling = Pooling(WIDTH, list(MODES), include_prompt=False)
                folder = sentence_model(pooling, body=checkpoint(family), prompts=PROMPTS)
                model, texts = self.check(folder), TEXTS[2:]
                assert_near(self.embed(model, texts, prompt_name="query"), encoded(folder, texts, prompt_name="query"))

    def test_a_prompt_counts_towards_the_length(self) -> None:
        folder = sentence_model(Pooling(WIDTH), prompts=PROMPTS, default_prompt_name="query")
        model = self.check(folder, [LONG], truncate=True)
        self.assert_too_long(self.try_embed(model, "mill " * (MAX_TOKENS - 2)), f"{MAX_TOKENS + 3} tokens")


class Lengths(Embedding):
    def test_the_limit_counts_special_tokens(self) -> None:
        model = self.check(checkpoint(), ["mill " * (MAX_TOKENS - 2)])
        reply = self.try_embed(model, ["mill", "mill " * (MAX_TOKENS - 1)])
        self.assert_too_long(reply, rf"input\[1\].* {MAX_TOKENS + 1} tokens.* {MAX_TOKENS}\b.*context_length_exceeded")

    def test_max_seq_length_wins_over_the_tokenisers_limit(self) -> None:
        for length in 10, MAX_TOKENS + 8:
            with self.subTest(length):
                folder = older_sentence_model({"pooling_mode_mean_tokens": True}, max_seq_length=length)
                model = self.check(folder, [LONG], truncate=True)
                self.assert_too_long(self.try_embed(model, LONG), rf"limit is {length}\b")

    def test_with_no_stated_limit_the_positions_decide(self) -> None:
        model = self.check(checkpoint(tokenizer=tiny_tokenizers.word_piece()), [LONG], truncate=True)
        self.assert_too_long(self.try_embed(model, LONG), r"limit is 66\b")
        model = self.push(checkpoint("roberta", tokenizer=tiny_tokenizers.roberta_bytes()))
        self.assertEqual(self.try_embed(model, LONG, truncate=True).json()["usage"]["prompt_tokens"], 64)

    def test_either_side_is_cut(self) -> None:
        for family in "bert", "llama":
            folder = sentence_model(Pooling(WIDTH), body=checkpoint(family))
            model, oracle = self.push(folder), SentenceTransformer(str(folder), device="cpu")
            for side in "left", "Right":
                with self.subTest(family=family, side=side):
                    oracle.tokenizer.truncation_side = side.lower()
                    got = self.embed(model, LONG, truncate=True, truncation_direction=side)
                    assert_near(got, oracle.encode([LONG]))

    def test_the_tokeniser_may_choose_the_side(self) -> None:
        folder = checkpoint()
        edit(folder / "tokenizer_config.json", truncation_side="left")
        self.check(folder, [LONG], truncate=True)


class Settings(Embedding):
    def test_pooling(self) -> None:
        body = checkpoint()
        folder = sentence_model(Pooling(WIDTH, "weightedmean"), Normalize(), body=body)
        for setting, mode in {"mean": "mean", "cls": "cls", "last": "lasttoken", "max": "max"}.items():
            with self.subTest(setting):
                want = encoded(sentence_model(Pooling(WIDTH, mode), Normalize(), body=body))
                assert_near(self.embed(self.push(folder, pooling=setting)), want)

    def test_normalize(self) -> None:
        body = checkpoint()
        want = encoded(body)
        assert_near(self.embed(self.push(body, normalize=True)), unit(want))
        scaled = sentence_model(Pooling(WIDTH), Normalize(), body=body)
        assert_near(self.embed(self.push(scaled, normalize=False)), want)

    def test_task_makes_a_classifier_embed(self) -> None:
        folder = reranker()
        assert_near(self.embed(self.push(folder, task="embed")), encoded(folder))

    def test_task_makes_a_decoder_embed_by_its_last_token(self) -> None:
        folder = decoder(chat_template=None)
        self.assertEqual(self.version(self.push(folder))["task"], "generate")
        assert_near(self.embed(self.push(folder, task="embed")), encoded(folder))

    def test_max_input_tokens_and_truncate(self) -> None:
        folder = checkpoint()
        model, oracle = self.push(folder, max_input_tokens=9, truncate=True), SentenceTransformer(str(folder))
        oracle.max_seq_length = 9
        assert_near(self.embed(model), oracle.encode(TEXTS))
        self.assert_too_long(self.try_embed(model, LONG, truncate=False), r"limit is 9\b")

    def test_those_that_cannot_be_met_are_refused(self) -> None:
        folder = checkpoint()
        self.assert_push_refused(folder, "max_input_tokens is 67.* 66", max_input_tokens=67)
        self.assert_push_refused(folder, "max_input_tokens", max_input_tokens=0)
        self.assert_push_refused(folder, "pooling.*embed", task="classify", pooling="cls")
        self.assert_push_refused(folder, "median", pooling="median")
        self.assert_push_refused(folder, "cannot generate", task="generate")
        self.assert_push_refused(folder, r"classifier\.weight", task="tag")


class Requests(Embedding):
    def test_the_reply_has_openais_form(self) -> None:
        model = self.push(checkpoint())
        reply = self.try_embed(model, user="someone", dimensions=None).json()
        count = sum(map(len, tiny_tokenizers.word_piece()(TEXTS).input_ids))
        self.assertEqual({item["object"] for item in reply.pop("data")}, {"embedding"})
        usage = {"prompt_tokens": count, "total_tokens": count}
        self.assertEqual(reply, {"object": "list", "model": model, "usage": usage})

    def test_dimensions_cuts_and_then_scales(self) -> None:
        folder = checkpoint()
        model, want = self.push(folder), encoded(folder)
        assert_near(self.embed(model, dimensions=5), unit(want[:, :5]))
        assert_near(self.embed(model, dimensions=5, normalize=False), want[:, :5])
        assert_near(self.embed(model, normalize=True), unit(want))
        self.assert_refused(self.try_embed(model, dimensions=WIDTH + 1), f"dimensions.*{WIDTH + 1}.*{WIDTH}")
        self.assert_refused(self.try_embed(model, dimensions=0), "dimensions")

    def test_predict_gives_the_same_vectors(self) -> None:
        model = self.push(checkpoint())
        np.testing.assert_array_equal(np.float32(self.predict(model, TEXTS)), self.embed(model))
        self.assertEqual(np.shape(self.predict(model, "mill")), (1, WIDTH))
