"""Writes tiny random checkpoints that take text, with only the standard library. They are the same on every run."""

import json
import math
import random
import string
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

WIDTH, INNER, POSITIONS = 16, 32, 256
SIZES = {
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": POSITIONS,
}
CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
Shapes = dict[str, tuple[int, ...]]


def write_bert(folder: Path, labels: Sequence[str] = (), head: str = "SequenceClassification") -> Path:
    """It embeds; with one label it reranks, and with more it classifies. Each character is a token.

    With labels, the `head` TokenClassification tags, and QuestionAnswering, which takes two, answers.
    """
    characters = string.ascii_lowercase + string.digits + string.punctuation
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *(f"##{each}" for each in characters)]
    rows = {"word": len(tokens), "position": POSITIONS, "token_type": 2}
    shapes: Shapes = {f"bert.embeddings.{kind}_embeddings.weight": (count, WIDTH) for kind, count in rows.items()}
    layer = "bert.encoder.layer.0"
    with_bias: Shapes = {
        "bert.embeddings.LayerNorm": (WIDTH,),
        **{f"{layer}.attention.self.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (WIDTH, WIDTH),
        f"{layer}.attention.output.LayerNorm": (WIDTH,),
        f"{layer}.intermediate.dense": (INNER, WIDTH),
        f"{layer}.output.dense": (WIDTH, INNER),
        f"{layer}.output.LayerNorm": (WIDTH,),
        "bert.pooler.dense": (WIDTH, WIDTH),
    }
    config = SIZES | {"model_type": "bert", "architectures": ["BertModel"], "vocab_size": len(tokens)}
    if labels:
        with_bias["qa_outputs" if head == "QuestionAnswering" else "classifier"] = (len(labels), WIDTH)
        config |= {"architectures": [f"BertFor{head}"], "id2label": dict(enumerate(labels))}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    write_network(folder, config, shapes, {})
    (folder / "vocab.txt").write_text("\n".join(tokens) + "\n")
    return folder


def write_llama(
    folder: Path, says: Sequence[str] = (), ends: bool = True, chat_template: str | None = CHAT_TEMPLATE
) -> Path:
    """It generates. Each byte is a token, whose id is its value.

    If it `says` some pieces, each is one more token, and they are its reply to everything. Unless that `ends`, it then
    goes on with a token that has no text, for longer than any test waits.
    """
    letters = spellings()
    special, layer = {"<|im_start|>": 256, "<|im_end|>": 257}, "model.layers.0"
    pieces = ["".join(letters[byte] for byte in piece.encode()) for piece in says]
    vocabulary = {token: number for number, token in enumerate([*letters, *special, *pieces])}
    shapes: Shapes = {
        "model.embed_tokens": (len(vocabulary), WIDTH),
        f"{layer}.input_layernorm": (WIDTH,),
        **{f"{layer}.self_attn.{part}_proj": (WIDTH, WIDTH) for part in "qkvo"},
        f"{layer}.post_attention_layernorm": (WIDTH,),
        **{f"{layer}.mlp.{part}_proj": (INNER, WIDTH) for part in ("gate", "up")},
        f"{layer}.mlp.down_proj": (WIDTH, INNER),
        "model.norm": (WIDTH,),
        "lm_head": (len(vocabulary), WIDTH),
    }
    config = SIZES | {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": len(vocabulary)}
    config |= {"bos_token_id": 256, "eos_token_id": 257}
    if not ends:
        config["max_position_embeddings"] = 1 << 17
    chosen = reciting([*map(vocabulary.__getitem__, pieces), 257 if ends else 256], len(vocabulary)) if says else {}
    write_network(folder, config, {f"{name}.weight": shape for name, shape in shapes.items()}, chosen)
    write_bpe(folder, vocabulary, special, chat_template)
    return folder


def spellings() -> list[str]:
    """By byte. Byte-level BPE spells those that do not print with the characters from 256 on."""
    unprintable = [byte for byte in range(256) if byte <= 32 or 127 <= byte <= 160 or byte == 173]
    return [chr(256 + unprintable.index(byte) if byte in unprintable else byte) for byte in range(256)]


def write_bpe(folder: Path, vocabulary: Mapping[str, int], special: Mapping[str, int], template: str | None) -> None:
    """A byte-level tokeniser with no merges."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": number, "content": token, **flags} for token, number in special.items()],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    options = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


def reciting(tokens: Sequence[int], vocabulary_size: int) -> dict[str, list[float]]:
    """Weights with which each of `tokens` follows the one before, the last follows itself, and the first any other.

    The layer adds nothing, and a token's embedding is 1 on the axis of the token that is to follow it.
    """
    assert len(set(tokens)) == len(tokens) <= WIDTH
    embeddings, head = [0.0] * (vocabulary_size * WIDTH), [0.0] * (vocabulary_size * WIDTH)
    for token in range(vocabulary_size):
        following = min(tokens.index(token) + 1, len(tokens) - 1) if token in tokens else 0
        embeddings[token * WIDTH + following] = 1
    for axis, token in enumerate(tokens):
        head[token * WIDTH + axis] = 100
    return {
        "model.embed_tokens.weight": embeddings,
        "model.layers.0.self_attn.o_proj.weight": [0.0] * (WIDTH * WIDTH),
        "model.layers.0.mlp.down_proj.weight": [0.0] * (WIDTH * INNER),
        "model.norm.weight": [1.0] * WIDTH,
        "lm_head.weight": head,
    }


def write_network(folder: Path, config: dict[str, Any], shapes: Shapes, chosen: Mapping[str, list[float]]) -> None:
    """The weights that are not `chosen` are random."""
    numbers, header, data = random.Random(0), {}, b""
    for name, shape in shapes.items():
        count, mean = math.prod(shape), float(name.lower().endswith("norm.weight"))
        values = struct.pack(f"<{count}f", *chosen.get(name, (numbers.gauss(mean, 0.25) for _ in range(count))))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
        data += values
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    (folder / "config.json").write_text(json.dumps(config))
