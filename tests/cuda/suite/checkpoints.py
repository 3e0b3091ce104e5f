"""Writes random checkpoints of any size and type, with only NumPy. They are the same on every run."""

import itertools
import json
import math
import string
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from client import Array, Server
from plain_checkpoints import CHAT_TEMPLATE, write_bpe
from plain_media import png

Shapes = dict[str, tuple[int, ...]]

DTYPES = {"float32": ("F32", 4), "float16": ("F16", 2), "bfloat16": ("BF16", 2)}
# A larger tensor repeats so many numbers, which is far quicker than drawing each. A prime, so that rows differ.
PERIOD = 1_048_573
START, END = 256, 257


def llama(folder: Path, dtype: str = "float32", seed: int = 0, tokens: int | None = None, **changes: Any) -> Path:
    """`changes` replace keys of `config.json`. The tokeniser has `tokens` ids, by default one for each logit.

    Each byte is a token whose id is its value. START and END follow, and then words that no text is split into.
    """
    config: dict[str, Any] = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 320,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "tie_word_embeddings": False,
        "bos_token_id": START,
        "eos_token_id": END,
    }
    config |= changes
    width, inner, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    depth = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = depth * config["num_attention_heads"], depth * config["num_key_value_heads"]
    of_layer: Shapes = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    shapes: Shapes = {"model.embed_tokens": (vocabulary, width), "model.norm": (width,)}
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in of_layer.items()}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = (vocabulary, width)
    write_network(folder, config, {f"{name}.weight": shape for name, shape in shapes.items()}, dtype, seed)
    write_byte_tokenizer(folder, tokens or vocabulary)
    return folder


def bert(folder: Path, dtype: str = "float32", seed: int = 0, **changes: Any) -> Path:
    """It embeds. `changes` replace keys of `config.json`. Each character is a token."""
    config: dict[str, Any] = {
        "model_type": "bert",
        "architectures": ["BertModel"],
        "vocab_size": 160,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "max_position_embeddings": 512,
    }
    config |= changes
    width, inner = config["hidden_size"], config["intermediate_size"]
    rows = {"word": config["vocab_size"], "position": config["max_position_embeddings"], "token_type": 2}
    shapes: Shapes = {f"embeddings.{kind}_embeddings.weight": (count, width) for kind, count in rows.items()}
    of_layer: Shapes = {
        **{f"attention.self.{part}": (width, width) for part in ("query", "key", "value")},
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
        "output.LayerNorm": (width,),
    }
    with_bias: Shapes = {"embeddings.LayerNorm": (width,), "pooler.dense": (width, width)}
    for layer in range(config["num_hidden_layers"]):
        with_bias |= {f"encoder.layer.{layer}.{name}": shape for name, shape in of_layer.items()}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    write_network(folder, config, shapes, dtype, seed)
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{each}" for each in characters)]
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return folder


def vision_transformer(folder: Path, family: str) -> Path:
    """A `vit` or a `dinov2`, which embeds."""
    width, inner, patch, side = 64, 128, 8, 32
    config = {"model_type": family, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    config |= {"intermediate_size": inner, "mlp_ratio": inner // width, "patch_size": patch, "image_size": side}
    *norms, up, down = {
        "vit": ["layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"],
        "dinov2": ["norm1", "norm2", "mlp.fc1", "mlp.fc2"],
    }[family]
    of_layer: Shapes = {up: (inner, width), down: (width, inner), **dict.fromkeys(norms, (width,))}
    for part in "attention.query", "attention.key", "attention.value", "output.dense":
        of_layer[f"attention.{part}"] = (width, width)
    tokens = {"cls_token": 1, "position_embeddings": 1 + (side // patch) ** 2}
    shapes: Shapes = {f"embeddings.{name}": (1, count, width) for name, count in tokens.items()}
    with_bias: Shapes = {"embeddings.patch_embeddings.projection": (width, 3, patch, patch), "layernorm": (width,)}
    for layer in "encoder.layer.0", "encoder.layer.1":
        with_bias |= {f"{layer}.{name}": shape for name, shape in of_layer.items()}
        shapes |= {f"{layer}.layer_scale{number}.lambda1": (width,) for number in (1, 2) if family == "dinov2"}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    write_network(folder, config, shapes, "float32", 0)
    return with_preprocessor(folder, side)


def resnet(folder: Path) -> Path:
    """It has one bottleneck, and embeds."""
    config = {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [64], "depths": [1]}
    filters = {"shortcut": (64, 16, 1), "layer.0": (16, 16, 1), "layer.1": (16, 16, 3), "layer.2": (64, 16, 1)}
    filters = {f"encoder.stages.0.layers.0.{name}": sizes for name, sizes in filters.items()}
    shapes: Shapes = {}
    for name, (outputs, inputs, size) in (filters | {"embedder.embedder": (16, 3, 7)}).items():
        shapes[f"{name}.convolution.weight"] = (outputs, inputs, size, size)
        shapes |= {f"{name}.normalization.{it}": (outputs,) for it in ("weight", "bias", "running_mean", "running_var")}
    write_network(folder, config, shapes, "float32", 0)
    return with_preprocessor(folder, 32)


def with_preprocessor(folder: Path, side: int) -> Path:
    processor = {"image_processor_type": "ViTImageProcessor", "size": side}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def embed_picture(server: Server, model: str) -> Array:
    return np.array(server.exchange("POST", f"/v1/models/{model}/predict", [(png(), {})])[0].json())


def upload(server: Server, folder: Path, name: str = "", **settings: Any) -> str:
    """Gives the model's name. The form is made in memory, so a large checkpoint should go by `millrace push`."""
    name, boundary = name or uuid.uuid4().hex, uuid.uuid4().hex
    parts = [('name="settings"', json.dumps(settings).encode())]
    for path in sorted(folder.iterdir()):
        part = "program" if path.name == "config.json" else "file"
        parts.append((f'name="{part}"; filename="{path.name}"', path.read_bytes()))
    form = [
        f"--{boundary}\r\nContent-Disposition: form-data; {head}\r\n\r\n".encode() + data + b"\r\n"
        for head, data in parts
    ]
    body = b"".join([*form, f"--{boundary}--\r\n".encode()])
    headers = {"Content-Type": f"multipart/form-data; boundary={boundary}"}
    server.exchange("POST", f"/v1/models/{name}/versions", [(body, headers)])[0].json()
    return name


def write_byte_tokenizer(folder: Path, count: int) -> None:
    # Byte-level BPE spells the bytes that do not print with the characters from 256 on.
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    spellings = [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]
    special = {"<|im_start|>": START, "<|im_end|>": END}
    words = ("".join(word) for size in range(2, 6) for word in itertools.product(string.ascii_lowercase, repeat=size))
    vocabulary = dict(zip(itertools.chain(spellings, special, words), range(count), strict=False))
    write_bpe(folder, vocabulary, special, CHAT_TEMPLATE)


def write_network(folder: Path, config: dict[str, Any], shapes: Shapes, dtype: str, seed: int) -> None:
    (code, size), header, start = DTYPES[dtype], {}, 0
    for name, shape in shapes.items():
        end = start + size * math.prod(shape)
        header[name], start = {"dtype": code, "shape": shape, "data_offsets": [start, end]}, end
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": dtype}))
    random = np.random.default_rng(seed)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            file.writelines(piece.data for piece in pieces(random, name, shape, dtype))


def pieces(random: np.random.Generator, name: str, shape: tuple[int, ...], dtype: str) -> Iterator[Array]:
    """No norm is left at 1 and no bias at 0, where a slip would not show. A product keeps its input's scale."""
    count = math.prod(shape)
    spread = 0.1 if len(shape) == 1 else 1.0 if "embed" in name else shape[1] ** -0.5
    values = random.standard_normal(min(count, PERIOD), np.float32) * np.float32(spread)
    values += name.lower().endswith(("norm.weight", "running_var"))
    stored = (values.view(np.uint32) >> 16).astype(np.uint16) if dtype == "bfloat16" else values.astype(dtype)
    for start in range(0, count, PERIOD):
        yield stored[: count - start]
