"""Programs that call checkpoints and ONNX files, against their publishers' libraries."""

import json
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from onnx import parser
from plain_media import write_whisper
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling
from text_case import TextCase, assert_near, encoded
from tiny_models import WIDTH, classifier, decoder, new_folder, sentence_model
from tiny_tokenizers import TEXTS

TEXT = {"name": "text", "datatype": "BYTES", "shape": ["n"]}
TOKENIZE = {"op": "Tokenize", "domain": "millrace", "inputs": ["text"], "outputs": ["ids", "mask"]}
FEED = {"text": np.array(TEXTS, object)}


def call(model: str, operands: list[str], result: str, **attributes: Any) -> dict[str, Any]:
    attributes = {"model": model, **attributes}
    return {"op": "Call", "domain": "millrace", "inputs": operands, "outputs": [result], "attributes": attributes}


def program(*ops: dict[str, Any], tokenizer_of: Path | None = None) -> Path:
    """From `text` to the results of the last of the ops."""
    path = new_folder() / "program.json"
    path.write_text(json.dumps({"inputs": [TEXT], "ops": ops, "outputs": ops[-1]["outputs"]}))
    for file in tokenizer_of.glob("tokenizer*.json") if tokenizer_of else ():
        shutil.copy(file, path.parent)
    return path


class Pipelines(TextCase):
    def test_texts_are_classified_as_by_transformers(self) -> None:
        folder = classifier("mill", "race", "weir")
        model = self.push(program(TOKENIZE, call(self.push(folder), ["ids", "mask"], "logits"), tokenizer_of=folder))
        tokens = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS, padding=True, return_tensors="pt")
        network = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        assert_near(self.server.infer(model, FEED)["logits"], network(**tokens).logits.detach().numpy())

    def test_each_callee_tokenises_with_its_own_files(self) -> None:
        self.use_own_server()
        folders = [
            sentence_model(Pooling(WIDTH, "mean"), Normalize(), body=classifier("a", family=family))
            for family in ("bert", "roberta")
        ]
        calls = []
        for result, folder in zip("ab", folders, strict=True):
            embed = call(self.push(folder), ["ids", "mask"], "sentence_embedding", outputs=["sentence_embedding"])
            calls.append(call(self.push(program(TOKENIZE, embed, tokenizer_of=folder)), ["text"], result))
        both = {"op": "Concat", "inputs": ["a", "b"], "outputs": ["both"], "attributes": {"axis": 1}}
        model, want = self.push(program(*calls, both)), np.hstack([encoded(folder) for folder in folders])
        self.assertEqual(self.version(model)["files"], [])
        assert_near(self.server.infer(model, FEED)["both"], want)
        self.server.stop()
        self.server.start()
        assert_near(self.server.infer(model, FEED)["both"], want)

    def test_a_function_of_an_onnx_file_calls_a_model_of_an_older_opset(self) -> None:
        def push(text: str) -> str:
            path = new_folder() / "model.onnx"
            path.write_bytes(parser.parse_model(text).SerializeToString())
            return self.push(path)

        # Before opset 13, Softmax takes all axes from the second as one.
        head = "g (float[n, 2, 2] x) => (float[n, 2, 2] y)"
        old = push(f'<ir_version: 6, opset_import: ["": 11]> {head} {{ y = Softmax(x) }}')
        model = push(f"""
            <ir_version: 10, opset_import: ["": 21, "local": 1, "millrace": 1]>
            {head} {{ h = local.Wrap<which = "{old}">(x) y = Softmax(h) }}
            <domain: "local", opset_import: ["millrace": 1]>
            Wrap <which> (a) => (b) {{ b = millrace.Call<model: string = @which>(a) }}""")
        x = np.log(np.array([[[1, 2], [3, 4]]], np.float32))
        inner = np.exp(np.exp(x) / 10)
        assert_near(self.server.infer(model, {"x": x})["y"], inner / inner.sum(-1, keepdims=True))

    def test_a_model_that_generates_or_transcribes_is_refused(self) -> None:
        for task, folder in ("generate", decoder()), ("transcribe", write_whisper(new_folder(), "one", "two")):
            model = self.push(folder)
            self.assert_push_refused(program(call(model, ["text"], "y")), f"{model}.* cannot be called.* {task}")
