"""Writes tiny checkpoints that take pictures and sound, and files for them."""

import io
import json
import random
import struct
import wave
import zlib
from collections.abc import Sequence
from pathlib import Path

from client import Reply, Server
from plain_checkpoints import INNER, SIZES, WIDTH, Shapes, spellings, write_bpe, write_network

SIDE, PATCH = 16, 8
RATE, WINDOW_SECONDS, BANDS, MAX_TOKENS = 16_000, 3, 8, 32


def png(seed: int = 0, width: int = 40, height: int = 30) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    numbers = random.Random(seed)
    rows = b"".join(b"\0" + numbers.randbytes(3) * width for _ in range(height))
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")


def wav(seconds: float = 2.5) -> bytes:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(random.Random(0).randbytes(2 * int(RATE * seconds)))
    return file.getvalue()


def transcriptions(server: Server, model: str, sounds: Sequence[bytes]) -> list[Reply]:
    """Sends them together, and asks for their segments."""

    def form(sound: bytes) -> bytes:
        fields = {"model": model.encode(), "response_format": b"verbose_json", 'file"; filename="sound': sound}
        head = '--parted\r\nContent-Disposition: form-data; name="{}"\r\n\r\n'
        return (
            b"".join(head.format(name).encode() + data + b"\r\n" for name, data in fields.items()) + b"--parted--\r\n"
        )

    headers = {"Content-Type": "multipart/form-data; boundary=parted"}
    return server.exchange("POST", "/v1/audio/transcriptions", [(form(sound), headers) for sound in sounds])


def with_biases(layers: Shapes) -> Shapes:
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}


def write_vit(folder: Path, labels: Sequence[str] = ()) -> Path:
    """It embeds, or with labels it classifies."""
    layer = "vit.encoder.layer.0"
    layers: Shapes = {
        "vit.embeddings.patch_embeddings.projection": (WIDTH, 3, PATCH, PATCH),
        **{f"{layer}.layernorm_{when}": (WIDTH,) for when in ("before", "after")},
        **{f"{layer}.attention.attention.{part}": (WIDTH, WIDTH) for part in ("query", "key", "value")},
        f"{layer}.attention.output.dense": (WIDTH, WIDTH),
        f"{layer}.intermediate.dense": (INNER, WIDTH),
        f"{layer}.output.dense": (WIDTH, INNER),
        "vit.layernorm": (WIDTH,),
        **({"classifier": (len(labels), WIDTH)} if labels else {"vit.pooler.dense": (WIDTH, WIDTH)}),
    }
    tokens = {"cls_token": 1, "position_embeddings": 1 + (SIDE // PATCH) ** 2}
    shapes = with_biases(layers) | {f"vit.embeddings.{name}": (1, count, WIDTH) for name, count in tokens.items()}
    config = SIZES | {"model_type": "vit", "architectures": ["ViTModel"], "image_size": SIDE, "patch_size": PATCH}
    if labels:
        config |= {"architectures": ["ViTForImageClassification"], "id2label": dict(enumerate(labels))}
    write_network(folder, config, shapes, {})
    processor = {"image_processor_type": "ViTImageProcessor", "size": {"height": SIDE, "width": SIDE}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def write_whisper(folder: Path, first: str, second: str) -> Path:
    """Whatever it hears is French, and says `first` in its first second and `second` in the next."""
    letters = spellings()
    pieces = ["".join(letters[byte] for byte in piece.encode()) for piece in (first, second)]
    names = ["endoftext", "startoftranscript", "en", "fr", "translate", "transcribe", "startofprev", "nospeech"]
    ids = {name: number for number, name in enumerate([*names, "notimestamps"], 258)}
    vocabulary = {token: number for number, token in enumerate([*letters, *pieces])}
    special = {f"<|{name}|>": number for name, number in ids.items()}
    write_network(folder, *whisper_network(ids))
    write_bpe(folder, vocabulary | special, special, None)
    files = {
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast"},
        "preprocessor_config.json": {"feature_size": BANDS, "chunk_length": WINDOW_SECONDS, "sampling_rate": RATE},
        "generation_config.json": {
            "decoder_start_token_id": ids["startoftranscript"],
            "eos_token_id": ids["endoftext"],
            "no_timestamps_token_id": ids["notimestamps"],
            "prev_sot_token_id": ids["startofprev"],
            "is_multilingual": True,
            "lang_to_id": {f"<|{name}|>": ids[name] for name in ("en", "fr")},
            "task_to_id": {name: ids[name] for name in ("translate", "transcribe")},
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def whisper_network(ids: dict[str, int]) -> tuple[dict[str, object], Shapes, dict[str, list[float]]]:
    """Each position is large on an axis of its own, on which only the token that is to follow it has anything."""
    at = [ids["notimestamps"] + 1 + 50 * second for second in range(WINDOW_SECONDS + 1)]
    script, size = [ids["fr"], ids["transcribe"], at[0], 256, at[1], at[1], 257, at[2], ids["endoftext"]], at[-1] + 1
    embeddings, positions = [0.0] * (size * WIDTH), [0.0] * (MAX_TOKENS * WIDTH)
    for axis, token in enumerate(script):
        embeddings[token * WIDTH + axis] = 10
    for position in range(MAX_TOKENS):
        positions[position * WIDTH + min(position, len(script) - 1)] = 1e4
    layers: Shapes = {"model.encoder.conv1": (WIDTH, BANDS, 3), "model.encoder.conv2": (WIDTH, WIDTH, 3)}
    for side, attentions in {"encoder": ["self_attn"], "decoder": ["self_attn", "encoder_attn"]}.items():
        layer = f"model.{side}.layers.0"
        layers |= {
            f"{layer}.{name}.{part}_proj": (WIDTH, WIDTH) for name in attentions for part in ("q", "k", "v", "out")
        }
        layers |= {f"{layer}.{name}_layer_norm": (WIDTH,) for name in [*attentions, "final"]}
        layers |= {f"{layer}.fc1": (INNER, WIDTH), f"{layer}.fc2": (WIDTH, INNER), f"model.{side}.layer_norm": (WIDTH,)}
    shapes = {name: shape for name, shape in with_biases(layers).items() if not name.endswith("k_proj.bias")}
    tables = {"encoder.embed_positions": 50 * WINDOW_SECONDS, "decoder.embed_positions": MAX_TOKENS}
    shapes |= {
        f"model.{name}.weight": (rows, WIDTH) for name, rows in (tables | {"decoder.embed_tokens": size}).items()
    }
    config: dict[str, object] = {
        "model_type": "whisper",
        "architectures": ["WhisperForConditionalGeneration"],
        "d_model": WIDTH,
        "vocab_size": size,
        "num_mel_bins": BANDS,
        "max_source_positions": 50 * WINDOW_SECONDS,
        "max_target_positions": MAX_TOKENS,
    }
    for side in "encoder", "decoder":
        config |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": INNER}
    chosen = {"model.decoder.embed_tokens.weight": embeddings, "model.decoder.embed_positions.weight": positions}
    return config, shapes, chosen
