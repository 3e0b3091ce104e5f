"""Bad requests and bad files get a refusal that names the cause, and files as other systems save them are read."""

import codecs
import json
from collections.abc import Callable
from typing import Any

import numpy as np
from sentence_transformers.sentence_transformer.modules import Dense, Pooling
from text_case import TextCase
from tiny_models import (
    MAX_TOKENS,
    WIDTH,
    checkpoint,
    classifier,
    decoder,
    edit,
    reranker,
    sentence_model,
    tagger,
    with_bare_vocabulary,
)
from tiny_tokenizers import LONG, TEXTS

SAVED_AS: dict[str, Callable[[str], bytes]] = {
    "a byte order mark": lambda text: codecs.BOM_UTF8 + text.encode(),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


class BadRequests(TextCase):
    def test_embeddings(self) -> None:
        model = self.push(checkpoint())
        cases: list[tuple[dict[str, Any], str]] = [
            ({"input": []}, "input.* 0,.*2048"),
            ({"input": ["a"] * 2049}, "input.*2049.*2048"),
            ({"input": None}, "input"),
            ({"input": True}, "input.*string"),
            ({"input": ["a", None]}, "input.*string"),
            ({"input": [["a"]]}, "input.*string"),
            ({"input": {"text": "a"}}, "input.*string"),
            ({"input": "\ud83d"}, "body.*column"),
            ({"model": None}, "model"),
            ({"model": 7}, "model.*string"),
            ({"model": f"{model}:first"}, "model.*first"),
            ({"dimensions": -1}, "dimensions"),
            ({"dimensions": "4"}, "dimensions"),
            ({"encoding_format": "int8"}, "encoding_format.*float.*base64"),
            ({"truncate": "END"}, "truncate"),
            ({"truncation_direction": "up"}, "truncation_direction"),
            ({"input_type": "query"}, "input_type.*not supported"),
            ({"add_special_tokens": False}, "add_special_tokens.*not supported"),
            ({"truncate_prompt_tokens": 4}, "truncate_prompt_tokens.*not supported"),
        ]
        for fields, pattern in cases:
            with self.subTest(pattern):
                reply = self.call("POST", "/v1/embeddings", {"model": model, "input": "a"} | fields)
                self.assert_refused(reply, pattern)
                self.assertEqual(set(json.loads(reply.body)["error"]), {"message", "type", "code", "param"})
        np.testing.assert_array_equal(self.embed(model, add_special_tokens=True, input_type=None), self.embed(model))

    def test_rerank(self) -> None:
        model = self.push(reranker())
        cases: list[tuple[dict[str, Any], str]] = [
            ({"documents": []}, "documents.* 0,"),
            ({"documents": ["a"] * 2049}, "documents.*2049.*2048"),
            ({"documents": "a"}, "documents"),
            ({"documents": ["a", {"title": "b"}]}, r"documents\[1\].*text"),
            ({"documents": [["a"]]}, r"documents\[0\].*string"),
            ({"query": None}, "query"),
            ({"query": ["a"]}, "query.*string"),
            ({"top_n": 0}, "top_n"),
            ({"max_tokens_per_doc": 0}, "max_tokens_per_doc"),
            ({"rank_fields": ["title"]}, "rank_fields.*not supported"),
            ({"max_chunks_per_doc": 10}, "max_chunks_per_doc.*not supported"),
        ]
        for fields, pattern in cases:
            with self.subTest(pattern):
                reply = self.call("POST", "/v2/rerank", {"model": model, "query": "a", "documents": ["b"]} | fields)
                self.assert_refused(reply, pattern)
                self.assertIsInstance(reply.error()[2], str)

    def test_predict(self) -> None:
        embeds, classifies, tags = (self.push(it) for it in (checkpoint(), classifier("no", "yes"), tagger()))
        answers, question = self.push(checkpoint("bert", "QuestionAnswering")), {"question": "a", "context": "b"}
        cases: list[tuple[str, Any, dict[str, Any], str]] = [
            *((model, [], {}, "inputs.* 0,") for model in (embeds, classifies, tags, answers)),
            *((model, None, {}, "inputs") for model in (embeds, classifies, tags, answers)),
            (embeds, {"source_sentence": "a"}, {}, "sentences"),
            (embeds, "a", {"top_k": 1}, "top_k.*does not take"),
            (classifies, [["a", "b", "c"]], {}, "inputs.*text_pair"),
            (classifies, {"text": "a", "text_pair": 1}, {}, "inputs.*text_pair"),
            (classifies, "a", {"top_k": 0}, "top_k"),
            (classifies, "a", {"function_to_apply": "tanh"}, "function_to_apply.*softmax"),
            (classifies, "a", {"candidate_labels": ["b"]}, "candidate_labels"),
            (tags, "a", {"aggregation_strategy": "last"}, "aggregation_strategy.*simple"),
            (tags, "a", {"stride": 4}, "stride"),
            (answers, "a", {}, "question.*context"),
            (answers, question, {"doc_stride": 4}, "doc_stride"),
            (answers, question, {"top_k": 10**9}, "top_k"),
        ]
        for model, inputs, parameters, pattern in cases:
            with self.subTest(pattern, inputs=inputs):
                self.assert_refused(self.try_predict(model, inputs, **parameters), pattern)

    def test_a_prompt_beside_the_inputs_is_not_ignored(self) -> None:
        body = {"inputs": "a", "prompt": "query: "}
        self.assert_refused(self.call("POST", f"/v1/models/{self.push(checkpoint())}/predict", body), "prompt")

    def test_a_sentence_that_is_too_long_is_named_by_its_own_place(self) -> None:
        reply = self.try_predict(self.push(checkpoint()), {"source_sentence": "a", "sentences": ["b", LONG]})
        self.assert_too_long(reply, r"sentences\[1\]")

    def test_bodies_that_are_no_object(self) -> None:
        model = self.push(checkpoint())
        for path in "/v1/embeddings", "/v1/rerank", f"/v1/models/{model}/predict", f"/v1/models/{model}/tokenize":
            for body in b"", b"mill", b"[]", b'{"input": "a"', b'{"input": "\xff"}', b'{"input": ' + b"[" * 9999:
                with self.subTest(path=path, body=body[:20]):
                    self.assert_refused(self.call("POST", path, body), "body")

    def test_the_wrong_route_names_the_task_and_the_right_one(self) -> None:
        embeds, reranks, tags, generates = (self.push(it) for it in (checkpoint(), reranker(), tagger(), decoder()))
        self.assert_refused(self.try_rerank(embeds, "a", ["b"]), "embed.*/v1/embeddings")
        self.assert_refused(self.try_predict(reranks, "a"), "rerank.*/v1/rerank")
        self.assert_refused(self.try_embed(tags), f"tag.*/v1/models/{tags}/predict")
        self.assert_refused(self.try_embed(generates), "generate.*/v1/chat/completions")

    def test_a_text_with_no_tokens(self) -> None:
        self.assert_refused(self.try_embed(self.push(checkpoint("gpt2")), ["a", ""]), r"input\[1\].*no tokens")

    def test_a_text_of_megabytes(self) -> None:
        model, vast = self.push(checkpoint()), " ".join([LONG] * 10_000)
        self.assert_too_long(self.try_embed(model, ["a", vast]), rf"input\[1\].*over \d+ tokens.* {MAX_TOKENS}\b")
        for side in "left", "right":
            got, want = (self.embed(model, text, truncate=True, truncation_direction=side) for text in (vast, LONG))
            np.testing.assert_array_equal(got, want)

    def test_a_long_text_with_few_tokens_is_cut_if_that_is_asked(self) -> None:
        model, blob = self.push(checkpoint()), "data " + "QUJD" * 20_000 + " "
        got, want = (self.embed(model, text + LONG, truncate=True) for text in (blob, blob[:200] + " "))
        np.testing.assert_array_equal(got, want)

    def test_a_body_over_the_limit(self) -> None:
        self.use_own_server("--max-request-bytes", "4KiB")
        reply = self.try_embed("any", "a" * 5000)
        self.assertEqual(reply.status, 413)
        self.assertIn("--max-request-bytes", json.loads(reply.body)["error"]["message"])


class BadFiles(TextCase):
    def test_a_damaged_file_is_named(self) -> None:
        folder = sentence_model(Pooling(WIDTH), Dense(WIDTH, 5))
        for path in sorted([*folder.rglob("*.json"), folder / "2_Dense/model.safetensors"]):
            name, whole = path.relative_to(folder).as_posix(), path.read_bytes()
            with self.subTest(name):
                path.write_bytes(whole[: len(whole) // 2])
                self.assert_push_refused(folder, name)
            path.write_bytes(whole)

    def test_a_git_lfs_pointer(self) -> None:
        folder = checkpoint()
        (folder / "tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")
        self.assert_push_refused(folder, r"tokenizer\.json.*git lfs pull")

    def test_a_sentencepiece_model_alone_says_why_it_takes_no_text(self) -> None:
        folder = checkpoint("xlm-roberta")
        (folder / "tokenizer.json").rename(folder / "sentencepiece.bpe.model")
        self.assert_push_refused(folder, "SentencePiece.*save_pretrained")

    def test_an_incomplete_vocabulary(self) -> None:
        folder = with_bare_vocabulary(checkpoint("roberta"))
        (folder / "merges.txt").unlink()
        self.assert_push_refused(folder, r"merges\.txt")
        folder = with_bare_vocabulary(checkpoint())
        (folder / "vocab.txt").write_text("")
        self.assert_push_refused(folder, r"vocab\.txt")

    def test_a_tokeniser_with_more_tokens_than_the_network(self) -> None:
        reply = self.try_embed(self.push(checkpoint(vocab_size=20)), "wheel")
        self.assert_refused(reply, r"\b20\b", code="execution_failed")

    def test_modules_that_are_not_built(self) -> None:
        folder = sentence_model(Pooling(WIDTH))
        modules = json.loads((folder / "modules.json").read_text())
        for kind in "sentence_transformers.models.LSTM", "mine.Normalize":
            (folder / "modules.json").write_text(json.dumps([*modules, {"path": "2", "type": kind}]))
            self.assert_push_refused(folder, kind)

    def test_modules_with_faults(self) -> None:
        cases: list[tuple[str, dict[str, Any], str]] = [
            ("1_Pooling", {"pooling_mode": "median"}, "pooling_mode"),
            ("1_Pooling", {"pooling_mode": ["mean", "max"]}, "2_Dense"),
            ("2_Dense", {"activation_function": "torch.nn.Mish"}, "activation_function"),
            ("2_Dense", {"out_features": 6}, r"2_Dense.*linear\."),
            ("2_Dense", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ]
        for module, changes, pattern in cases:
            with self.subTest(pattern):
                folder = sentence_model(Pooling(WIDTH), Dense(WIDTH, 5))
                edit(folder / module / "config.json", **changes)
                self.assert_push_refused(folder, pattern)

    def test_dense_weights_in_a_pickle(self) -> None:
        folder = sentence_model(Pooling(WIDTH), Dense(WIDTH, 5))
        (folder / "2_Dense/model.safetensors").rename(folder / "2_Dense/pytorch_model.bin")
        self.assert_push_refused(folder, r"2_Dense/model\.safetensors")

    def test_a_default_prompt_that_is_not_there(self) -> None:
        folder = sentence_model(Pooling(WIDTH), prompts={"query": "query: "})
        edit(folder / "config_sentence_transformers.json", default_prompt_name="qeury")
        self.assert_push_refused(folder, "default_prompt_name")


class OtherEncodings(TextCase):
    def test_a_checkpoints_text_files(self) -> None:
        for kind, folder in {
            "modules": sentence_model(Pooling(WIDTH), Dense(WIDTH, 5), prompts={"a": "é "}, default_prompt_name="a"),
            "vocab.txt": with_bare_vocabulary(checkpoint()),
            "merges.txt": with_bare_vocabulary(checkpoint("roberta")),
        }.items():
            want = self.embed(self.push(folder))
            texts = {path: path.read_text("utf-8") for path in folder.rglob("*") if path.suffix in (".json", ".txt")}
            for form, save in SAVED_AS.items():
                with self.subTest(kind=kind, form=form):
                    for path, text in texts.items():
                        path.write_bytes(save(text))
                    np.testing.assert_array_equal(self.embed(self.push(folder)), want)

    def test_a_body(self) -> None:
        model = self.push(checkpoint())
        body = json.dumps({"model": model, "input": TEXTS}, indent=2, ensure_ascii=False)
        for form, save in SAVED_AS.items():
            with self.subTest(form):
                self.assertEqual(self.call("POST", "/v1/embeddings", save(body)).json(), self.try_embed(model).json())
