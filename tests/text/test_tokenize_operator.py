"""The operator millrace.Tokenize against the publishers' tokenisers."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tiny_tokenizers
import transformers
from onnx import TensorProto, helper
from text_case import TextCase
from tiny_models import edit, new_folder, with_bare_vocabulary
from tiny_tokenizers import LONG, TEXTS
from waiting import eventually

RESULTS = ["input_ids", "attention_mask", "token_type_ids"]


def saved(tokenizer: Any, folder: Path | None = None) -> Path:
    folder = folder or new_folder()
    tokenizer.save_pretrained(folder)
    return folder


def program(folder: Path, inputs: tuple[str, ...] = ("text",), /, **attributes: Any) -> Path:
    node = {"op": "Tokenize", "domain": "millrace", "inputs": inputs, "outputs": RESULTS, "attributes": attributes}
    described = [{"name": name, "datatype": "BYTES", "shape": ["n"]} for name in inputs]
    path = folder / "program.json"
    path.write_text(json.dumps({"inputs": described, "ops": [node], "outputs": RESULTS}))
    return path


def feeds(*columns: list[str]) -> dict[str, Any]:
    return {name: np.array(texts, object) for name, texts in zip(("text", "pair"), columns, strict=False)}


class TokenizeOperator(TextCase):
    def assert_tokenises_as(self, model: str, folder: Path, *columns: list[str], **options: Any) -> None:
        got = self.server.infer(model, feeds(*columns))
        want = transformers.AutoTokenizer.from_pretrained(folder)(*columns, padding=True, **options)
        for name, rows in want.items():
            self.assertEqual(got[name].tolist(), rows, name)

    def test_each_kind_of_tokeniser_pads_and_cuts_as_its_publisher_s_does(self) -> None:
        kinds = ["word_piece", "mpnet_word_piece", "unigram", "roberta_bytes", "gpt2_bytes", "llama_bytes"]
        for kind, side in [*((kind, "right") for kind in kinds), ("word_piece", "left"), ("llama_bytes", "left")]:
            with self.subTest(kind=kind, side=side):
                make = getattr(tiny_tokenizers, kind)
                folder = saved(make(model_max_length=64, padding_side=side, truncation_side=side))
                self.assert_tokenises_as(self.push(program(folder)), folder, [*TEXTS, ""])
                pairs = self.push(program(folder, ("text", "pair"), truncate=True))
                self.assert_tokenises_as(pairs, folder, [*TEXTS, LONG], [LONG, *TEXTS], truncation=True)

    def test_an_onnx_file_takes_an_older_tokeniser_from_a_folder(self) -> None:
        top = new_folder()
        folder = with_bare_vocabulary(saved(tiny_tokenizers.word_piece(), top / "words"))
        (top / "notes.txt").write_text("not the program's")
        node = helper.make_node("Tokenize", ["text"], RESULTS, domain="millrace", folder="words")
        inputs = [helper.make_tensor_value_info("text", TensorProto.STRING, ["n"])]
        outputs = [helper.make_tensor_value_info(name, TensorProto.INT64, ["n", "length"]) for name in RESULTS]
        model = helper.make_model(helper.make_graph([node], "tokens", inputs, outputs))
        (top / "model.onnx").write_bytes(model.SerializeToString())
        name = self.push(top / "model.onnx")
        self.assert_tokenises_as(name, folder, TEXTS)
        files = [file["name"] for file in self.version(name)["files"]]
        self.assertEqual(files, ["words/tokenizer_config.json", "words/vocab.txt"])

    def test_a_stored_plan_has_its_own_version_s_tokeniser(self) -> None:
        self.use_own_server()
        folder = saved(tiny_tokenizers.word_piece())
        model, cased = self.push(program(folder)), saved(tiny_tokenizers.word_piece(do_lower_case=False))
        self.push(program(cased), model)
        self.server.stop()
        self.server.start()
        self.assert_tokenises_as(f"{model}/versions/1", folder, TEXTS)
        self.assert_tokenises_as(f"{model}/versions/2", cased, TEXTS)
        self.assertEqual(self.server.metric("millrace_plan_compilations_total"), 0)
        self.assertNotIn("miller", json.dumps(self.server.plan(model)))

    def test_serve_brings_the_files(self) -> None:
        folder = saved(tiny_tokenizers.word_piece())
        self.use_own_server(f"tokens={program(folder)}")
        self.assert_tokenises_as("tokens", folder, TEXTS)

    def test_the_tokeniser_is_charged_once_and_goes_with_its_model(self) -> None:
        self.use_own_server()
        folder, words = new_folder(), ["[UNK]", "[CLS]", "[SEP]", *(f"w{index}" for index in range(30_000))]
        (folder / "vocab.txt").write_text("\n".join(words))
        before, path = self.server.metric("millrace_resident_bytes"), program(folder)
        model = self.push(path)
        self.assertEqual(self.server.infer(model, feeds(["w7"]))["input_ids"].tolist(), [[1, 10, 2]])
        charged = self.server.metric("millrace_resident_bytes") - before
        # Each word is in two tables.
        self.assertGreater(charged, 100 * len(words))

        self.assertEqual(self.call("DELETE", f"/v1/models/{model}").status, 204)
        eventually(lambda: self.server.metric("millrace_resident_bytes") < before + charged / 2)
        source = json.loads(path.read_text())
        source["ops"].append(source["ops"][0] | {"outputs": ["bare"], "attributes": {"add_special_tokens": False}})
        path.write_text(json.dumps(source | {"outputs": ["input_ids", "bare"]}))
        self.assertEqual(self.server.infer(self.push(path), feeds(["w7"]))["bare"].tolist(), [[10]])
        self.assertLess(self.server.metric("millrace_resident_bytes"), before + 1.5 * charged)

    def test_a_long_text_is_refused_and_fails_no_other_request(self) -> None:
        tokenizer = tiny_tokenizers.word_piece(model_max_length=48)
        model = self.push(program(saved(tokenizer)))
        short, long = self.server.send_together(model, [feeds(TEXTS), feeds(["mill", LONG])])
        self.assertEqual(short.status, 200)
        self.assert_refused(long, f"text 1: it has {len(tokenizer(LONG).input_ids)} tokens, and the limit is 48")

    def test_a_missing_or_damaged_tokeniser_is_refused_at_upload(self) -> None:
        self.assert_push_refused(program(new_folder()), "'tokenizer.json', which must be uploaded")
        folder = saved(tiny_tokenizers.word_piece())
        edit(folder / "tokenizer.json", "model")
        self.assert_push_refused(program(folder), "tokenizer.json is damaged")
