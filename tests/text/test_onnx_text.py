"""ONNX files that have a tokeniser beside them."""

# mypy runs without PyTorch, so its classes are Any.
# mypy: allow-subclassing-any

import json
import shutil
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from served import ROOT
from text_case import TextCase, assert_near, encoded, unit
from tiny_models import WIDTH, checkpoint, classifier, edit, new_folder, sentence_model
from tiny_tokenizers import LONG, TEXTS

INPUTS = ["input_ids", "attention_mask", "token_type_ids"]
TENSORS = {name: np.array([row]) for name, row in zip(INPUTS, ([2, 9, 30, 3], [1] * 4, [0] * 4), strict=True)}


class Exported(torch.nn.Module):
    def __init__(self, network: Any, outputs: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.outputs = network, outputs

    def forward(self, ids: Any, mask: Any, types: Any) -> Any:
        # A mask of four axes is used as it is, and the code that would make one does not trace.
        bias = (1 - mask[:, None, None, :].float()) * -1e9
        first = self.network(input_ids=ids.long(), attention_mask=bias, token_type_ids=types.long())[0]
        return tuple(first[:, 0].tanh() if name == "sentence_embedding" else first for name in self.outputs)


def export(folder: Path, *outputs: str, dtype: Any = torch.int64, length: int | None = None) -> bytes:
    """`sentence_embedding` is the tanh of the first token, and any other output is the network's first."""
    auto = transformers.AutoModelForSequenceClassification if "logits" in outputs else transformers.AutoModel
    network = Exported(auto.from_pretrained(folder, attn_implementation="eager"), outputs).eval()
    axes = dict.fromkeys(INPUTS, {0: "batch"} if length else {0: "batch", 1: "sequence"})
    sample, path = tuple(torch.ones(2, length or 5, dtype=dtype) for _ in INPUTS), new_folder() / "model.onnx"
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network, sample, path, input_names=INPUTS, output_names=list(outputs), dynamic_axes=axes, dynamo=False
        )
    return path.read_bytes()


@cache
def usual_export() -> bytes:
    return export(checkpoint(), "last_hidden_state")


def repository(folder: Path, program: bytes | None = None, place: str = "model.onnx") -> Path:
    """The path of an ONNX file, in a copy of a checkpoint that lacks the network's weights."""
    copy = Path(shutil.copytree(folder, new_folder(), dirs_exist_ok=True))
    (copy / "model.safetensors").unlink(missing_ok=True)
    (copy / place).parent.mkdir(exist_ok=True)
    (copy / place).write_bytes(program or usual_export())
    return copy / place


class Exports(TextCase):
    def test_the_files_may_be_beside_it_or_above_its_folder(self) -> None:
        folder = sentence_model(Pooling(WIDTH, "max"), Dense(WIDTH, 6), Normalize())
        for place in "model.onnx", "onnx/model.onnx":
            with self.subTest(place):
                assert_near(self.embed(self.push(repository(folder, place=place))), encoded(folder))
        self.assertEqual(self.version(self.push(repository(folder, place="other/model.onnx")))["files"], [])

    def test_tokenizer_json_is_enough(self) -> None:
        folder, path = checkpoint(), repository(new_folder())
        shutil.copy(folder / "tokenizer.json", path.parent)
        assert_near(self.embed(self.push(path)), encoded(folder))

    def test_int32_inputs(self) -> None:
        folder = checkpoint()
        path = repository(folder, export(folder, "last_hidden_state", dtype=torch.int32))
        assert_near(self.embed(self.push(path)), encoded(folder))

    def test_one_length_is_padded_to_and_is_the_limit(self) -> None:
        folder = sentence_model(Pooling(WIDTH, ["mean", "max", "lasttoken", "weightedmean"]))
        model = self.push(repository(folder, export(folder, "last_hidden_state", length=40)))
        assert_near(self.embed(model), encoded(folder))
        self.assert_too_long(self.try_embed(model, LONG), r"limit is 40\b")

    def test_its_own_sentence_embedding_is_not_pooled_again(self) -> None:
        body = checkpoint()
        want = np.tanh(encoded(sentence_model(Pooling(WIDTH, "cls"), body=body)))
        path = repository(
            sentence_model(Pooling(WIDTH), body=body), export(body, "token_embeddings", "sentence_embedding")
        )
        assert_near(self.embed(self.push(path)), want)
        assert_near(self.embed(self.push(path, normalize=True)), unit(want))
        assert_near(self.embed(self.push(path, pooling="mean")), encoded(body))

    def test_a_classifier(self) -> None:
        folder = classifier("no", "yes", "maybe")
        want = transformers.pipeline("text-classification", str(folder), device="cpu")(TEXTS[0], top_k=None)
        path = repository(folder, export(folder, "logits"))
        self.assert_scored_alike(self.predict(self.push(path), TEXTS[0])[0], want)
        (path.parent / "config.json").unlink()
        self.assert_refused(self.try_predict(self.push(path), "mill"), "no task.*setting task")
        self.assertEqual(len(self.predict(self.push(path, task="classify"), "mill")[0]), 3)

    def test_its_tensors_are_as_they_are_with_no_tokeniser(self) -> None:
        bare, described = self.push(repository(new_folder())), self.push(repository(checkpoint()))
        self.assertEqual([self.version(model)["task"] for model in (bare, described)], [None, "embed"])
        for route in "/v2/models/{}", "/v2/models/{}/config":
            metadata = [self.call("GET", route.format(model)).json() | {"name": ""} for model in (bare, described)]
            self.assertEqual(*metadata)
        want, got = (self.server.infer(model, TENSORS) for model in (bare, described))
        self.assertEqual(list(got), ["last_hidden_state"])
        np.testing.assert_array_equal(got["last_hidden_state"], want["last_hidden_state"])
        self.assert_refused(self.try_embed(bare), f"no task.*/v2/models/{bare}/infer.*tokeniser")

    def test_a_model_without_input_ids_brings_no_files(self) -> None:
        renamed = onnx.compose.add_prefix(onnx.load_from_string(usual_export()), "x_").SerializeToString()
        for program in renamed, (ROOT / "examples/digits.json").read_bytes():
            version = self.version(self.push(repository(checkpoint(), program)))
            self.assertEqual((version["files"], version["task"]), ([], None))


class FaultsBesideAnExport(TextCase):
    """None stops it from serving tensors, unless its settings ask for text."""

    def check(self, path: Path, cause: str) -> None:
        model = self.push(path)
        self.assertEqual(self.server.infer(model, TENSORS)["last_hidden_state"].shape, (1, 4, WIDTH))
        self.assert_refused(self.try_embed(model), cause)
        self.assert_push_refused(path, cause, task="embed")

    def test_a_damaged_tokeniser(self) -> None:
        path = repository(checkpoint())
        (path.parent / "tokenizer.json").write_text('{"model": ')
        self.check(path, r"tokenizer\.json is damaged")

    def test_only_a_sentencepiece_model(self) -> None:
        path = repository(checkpoint())
        (path.parent / "tokenizer.json").rename(path.parent / "spiece.model")
        self.check(path, "SentencePiece")

    def test_an_unknown_module(self) -> None:
        path = repository(checkpoint())
        (path.parent / "modules.json").write_text(json.dumps([{"path": "", "type": "mine.Module"}]))
        self.check(path, r"mine\.Module")

    def test_missing_dense_weights(self) -> None:
        path = repository(sentence_model(Pooling(WIDTH), Dense(WIDTH, 6)))
        (path.parent / "2_Dense/model.safetensors").unlink()
        self.check(path, r"2_Dense/model\.safetensors")

    def test_a_damaged_tokeniser_beside_dense_weights(self) -> None:
        path = repository(sentence_model(Pooling(WIDTH), Dense(WIDTH, 6)))
        edit(path.parent / "tokenizer.json", "model")
        self.check(path, r"tokenizer\.json is damaged")

    def test_a_link_that_leads_nowhere(self) -> None:
        path = repository(checkpoint())
        (path.parent / "tokenizer.json").unlink()
        (path.parent / "tokenizer.json").symlink_to("gone.json")
        self.check(path, "tokeni[sz]er")
