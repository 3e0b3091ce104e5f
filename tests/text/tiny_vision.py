"""Saves tiny random checkpoints that take pictures, and makes pictures for them."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tiny_models import new_folder, shaken

TRANSFORMER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
# Each family's configuration, and its processor with that one's options.
FAMILIES: dict[str, tuple[dict[str, Any], str, dict[str, Any]]] = {
    "vit": (TRANSFORMER | {"intermediate_size": 24, "image_size": 32}, "ViT", {"size": {"height": 32, "width": 32}}),
    "resnet": (
        {"embedding_size": 8, "hidden_sizes": [16, 24, 24], "depths": [1, 2, 1]},
        "ConvNext",
        {"size": {"shortest_edge": 40}},
    ),
    "dinov2": (
        TRANSFORMER | {"image_size": 56},
        "Bit",
        {"size": {"shortest_edge": 36}, "crop_size": {"height": 32, "width": 32}},
    ),
}
LABELS = ["mill", "race", "wheel", "weir", "sluice", "<b>pond</b>", "Mühle"]


def auto_class(classifies: bool) -> Any:
    return transformers.AutoModelForImageClassification if classifies else transformers.AutoModel


def vision_model(family: str, classifies: bool = True, dtype: Any = torch.float32, **config: Any) -> Path:
    usual, processor, options = FAMILIES[family]
    config = usual | {"id2label": dict(enumerate(LABELS))} | config
    torch.manual_seed(0)
    network = shaken(auto_class(classifies).from_config(transformers.AutoConfig.for_model(family, **config)))
    for name, values in network.named_buffers():
        if "running" in name:
            values.add_(torch.rand_like(values))
    folder = new_folder()
    network.to(dtype).save_pretrained(folder)
    getattr(transformers, f"{processor}ImageProcessorPil")(**options).save_pretrained(folder)
    return folder


def loaded(folder: Path, classifies: bool = True) -> Any:
    return auto_class(classifies).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def picture(seed: int = 0, size: tuple[int, int] = (75, 50), form: str = "PNG") -> bytes:
    coarse = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (5, 7, 3), np.uint8))
    file = io.BytesIO()
    coarse.resize(size).save(file, form)
    return file.getvalue()


def processor_of(folder: Path) -> Any:
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")


def seen(folder: Path, file: bytes, classifies: bool = True) -> Any:
    """The network's outputs for a picture."""
    with torch.no_grad():
        return loaded(folder, classifies)(**processor_of(folder)(Image.open(io.BytesIO(file)), return_tensors="pt"))


def classes(folder: Path, file: bytes, **parameters: Any) -> Any:
    oracle = transformers.pipeline("image-classification", loaded(folder), image_processor=processor_of(folder))
    return oracle(Image.open(io.BytesIO(file)), **parameters)
