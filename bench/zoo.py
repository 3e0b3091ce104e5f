"""The models that are measured, where they come from, and their requests."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from setting import ROOT, Setting

Tensors = dict[str, NDArray[Any]]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "millrace/bench-models")
VARIANTS = 8
DECODED_TOKENS = 32


def tokens(random: Generator, batch: int, length: int) -> Tensors:
    ids = random.integers(1000, 30000, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def noise(name: str, shape: tuple[int, ...], random: Generator, batch: int) -> Tensors:
    return {name: random.standard_normal((batch, *shape), np.float32)}


def phonemes(random: Generator, batch: int, length: int) -> Tensors:
    """Letters with blanks between them. The voice's own noise is off, so that every engine speaks the same."""
    ids = random.integers(14, 39, (batch, length))
    ids[:, 1::2] = 0
    return {"input": ids, "input_lengths": np.full(batch, length), "scales": np.array([0, 1, 0], np.float32)}


def decoder_step(random: Generator, batch: int, past: int, new: int) -> Tensors:
    return {
        "input_ids": random.integers(1000, 30000, (batch, new)),
        "attention_mask": np.ones((batch, past + new), np.int64),
        "position_ids": np.tile(np.arange(past, past + new), (batch, 1)),
    }


def download(repository: str, name: str, _: Setting, file: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, name), file)


def export(exporter: str, setting: Setting, file: Path) -> None:
    script = ROOT / f"bench/exporters/export_{exporter}.py"
    command = [setting.python(f"exporters/{exporter}.txt"), script, file.parent.name, file]
    subprocess.run(list(map(str, command)), stdout=sys.stderr, check=True)


@dataclass(frozen=True)
class Model:
    title: str
    write: Callable[[Setting, Path], None]
    # Takes a generator and a case's sizes.
    inputs: Callable[..., Tensors]
    # How far an answer may be from ONNX Runtime's, as a share of the largest value. It is there to catch gross faults.
    tolerance: float = 1e-2


minilm = partial(download, "Xenova/all-MiniLM-L6-v2")
voice = partial(download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
from_torch, from_trees = partial(export, "torch"), partial(export, "trees")
pixels, rows = partial(noise, "pixel_values", (3, 224, 224)), partial(noise, "X", (30,))
MODELS = {
    "minilm": Model("MiniLM", partial(minilm, "onnx/model.onnx"), tokens),
    "minilm-int8": Model("MiniLM int8", partial(minilm, "onnx/model_quantized.onnx"), tokens, tolerance=0.3),
    "distilbert-sst2": Model("DistilBERT", from_torch, tokens),
    "gpt2": Model("distilgpt2", from_torch, decoder_step),
    "resnet18": Model("ResNet-18", from_torch, pixels),
    "resnet50": Model("ResNet-50", from_torch, pixels),
    "vit": Model("ViT", from_torch, pixels),
    "whisper-encoder": Model("Whisper's encoder", from_torch, partial(noise, "input_features", (80, 3000))),
    "piper": Model("Piper", voice, phonemes, tolerance=5e-2),
    "forest": Model("random forest", from_trees, rows),
    "boosting": Model("gradient boosting", from_trees, rows),
}


def find(setting: Setting, name: str) -> Path:
    """The model's file, in --models or else in the cache, where it is put on first use."""
    if setting.models and (given := setting.models / name / "model.onnx").exists():
        return given.resolve()
    file = CACHE / name / "model.onnx"
    if not file.exists():
        print(f"Making {file}", file=sys.stderr)
        file.parent.mkdir(parents=True, exist_ok=True)
        MODELS[name].write(setting, file.with_stem("partial"))
        file.with_stem("partial").rename(file)
    return file


def write_text_model(file: Path, graph: str, **weights: NDArray[Any]) -> Path:
    """A small model, from ONNX's text syntax."""
    import onnx

    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> main {graph}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, file)
    return file


@dataclass(frozen=True)
class Case:
    model: str
    sizes: tuple[int, ...]

    @property
    def state(self) -> dict[str, str]:
        """A decoder's inputs that are its last request's outputs."""
        slots = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
        return {f"past_key_values.{slot}": f"present.{slot}" for slot in slots if self.model == "gpt2"}

    def empty_state(self) -> Tensors:
        return {name: np.zeros((self.sizes[0], 12, 0, 64), np.float32) for name in self.state}

    @property
    def labels(self) -> dict[str, str]:
        batch, *length = self.sizes
        shape = f"{batch} × {length[0]}" if length else f"batch of {batch:,}"
        if self.state:
            shape = f"1 token after {length[0]}"
        return {"model": MODELS[self.model].title, "shape": shape}

    def requests(self) -> list[Tensors]:
        """They are sent in turn, again and again. A decoder's first is its prompt, and is not timed."""
        make = partial(MODELS[self.model].inputs, np.random.default_rng(0))
        if self.state:
            batch, prompt = self.sizes
            return [make(batch, 0, prompt), *(make(batch, prompt + step, 1) for step in range(DECODED_TOKENS))]
        # How long Piper speaks depends on what it says.
        return [make(*self.sizes) for _ in range(1 if self.model == "piper" else VARIANTS)]


CASES = [
    Case("minilm", (1, 16)),
    Case("minilm", (1, 128)),
    Case("minilm", (8, 128)),
    Case("minilm-int8", (1, 128)),
    Case("resnet50", (1,)),
    Case("resnet50", (8,)),
    Case("vit", (1,)),
    Case("whisper-encoder", (1,)),
    Case("piper", (1, 64)),
    Case("gpt2", (1, 128)),
]
