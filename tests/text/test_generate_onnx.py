"""Decoders that PyTorch has exported with past and present tensors."""

# mypy runs without PyTorch, so its classes are Any.
# mypy: allow-subclassing-any

import shutil
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from generation_case import PROMPT, GenerationCase, Oracle, crowd, said, user
from tiny_models import decoder, new_folder
from tiny_tokenizers import LONG

POSITIONS = 96
# Narrower matrices would not be quantised.
SIZES: dict[str, Any] = {"hidden_size": 64, "num_hidden_layers": 2, "max_position_embeddings": POSITIONS}
SLOTS = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


class Exported(torch.nn.Module):
    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        # A mask of four axes is used as it is, and the code that would make one does not trace.
        keys = torch.arange(mask.shape[1])
        is_seen = (keys <= keys[past[0].shape[2] :, None]) & mask[:, None, None, :].bool()
        bias = torch.where(is_seen, 0.0, torch.finfo(torch.float32).min)
        logits = self.network(ids, attention_mask=bias, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))


@cache
def exported(family: str) -> tuple[Oracle, Path]:
    """The ONNX file is in a copy of the checkpoint that lacks its weights."""
    oracle, path = Oracle(decoder(family, tie_word_embeddings=False, **SIZES)), new_folder() / "model.onnx"
    shutil.copytree(oracle.folder, path.parent, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    new, total = {0: "batch", 1: "sequence"}, {0: "batch", 1: "total"}
    inputs = {"input_ids": new, "attention_mask": total, "position_ids": new}
    inputs |= {f"past_key_values.{slot}": {0: "batch", 2: "past"} for slot in SLOTS}
    outputs = {"logits": new} | {f"present.{slot}": {0: "batch", 2: "total"} for slot in SLOTS}
    heads = getattr(oracle.network.config, "num_key_value_heads", 2)
    sample = [torch.ones(2, length, dtype=torch.long) for length in (3, 8, 3)]
    sample += [torch.zeros(2, heads, 5, 32) for _ in SLOTS]
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Exported(oracle.network).eval(), tuple(sample), path, dynamo=False, **names)
    return oracle, path


class OnnxDecoders(GenerationCase):
    def test_it_says_what_its_checkpoint_says(self) -> None:
        for family in "gpt2", "llama":
            with self.subTest(family):
                oracle, path = exported(family)
                model = self.push(path)
                self.assertEqual(self.version(model)["task"], "generate")
                self.assert_greedy(model, oracle)
                want = oracle.text(oracle.greedy(oracle.chat_ids(user(PROMPT)), 12))
                self.assertEqual(self.chat(model, extra={"ignore_eos": True}).choices[0].message.content, want)

    def test_the_same_words_in_a_crowd_however_it_is_quantised(self) -> None:
        for family in "gpt2", "llama":
            with self.subTest(family):
                (oracle, path), errors = exported(family), []
                exact = oracle.logprobs(oracle.ids(PROMPT))
                for quantize in "none", "int8", "int4":
                    model = self.push(path, quantize=quantize)
                    got = self.together(crowd(model, 4, 16))
                    self.assertEqual([len(tokens) for tokens in got], [16] * 4)
                    self.assertEqual(got, self.alone(crowd(model, 4, 16)))
                    scores = self.complete(model, count=0, echo=True).choices[0].logprobs.token_logprobs[1:]
                    errors.append(np.abs(np.subtract(scores, exact)).mean() / np.std(exact))
                self.assertTrue(errors[0] < 1e-4 < errors[1] < 0.1 and errors[1] < errors[2] < 0.6, errors)

    def test_past_its_positions_it_is_refused_and_others_go_on(self) -> None:
        oracle, path = exported("gpt2")
        ids, bare = oracle.ids(LONG), new_folder()
        for name in "model.onnx", "tokenizer.json":
            shutil.copy(path.parent / name, bare)
        # With no config.json, only the graph's table of positions tells the limit.
        for what, file in ("described", path), ("bare", bare / "model.onnx"):
            with self.subTest(what):
                model = self.push(file)
                good = crowd(model, 3, 40)
                long_prompt = good[0] | {"prompt": ids[: POSITIONS + 1], "max_tokens": 1}
                long_reply = good[0] | {"prompt": ids[: POSITIONS - 4], "max_tokens": 8}
                *replies, first, second = self.send_together([*good, long_prompt, long_reply])
                self.assertEqual([said(reply) for reply in replies], self.alone(good))
                for reply in first, second:
                    self.assert_too_long(reply, rf"\b{POSITIONS}\b")
                fill = partial(self.complete, model, ids[: POSITIONS - 4], 4)
                self.assertEqual(fill().usage.total_tokens, POSITIONS)
