"""Tiny random Whisper checkpoints whose windows last 2 s, and what transformers hears with them."""

import io
import struct
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers
from client import Array
from plain_checkpoints import spellings
from tiny_models import new_folder

RATE, HOP, WINDOW_SECONDS, MAX_TOKENS = 16_000, 160, 2, 24
LANGUAGES = ["en", "de", "fr"]
SPECIAL = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech"]
IDS = {name: number for number, name in enumerate([*SPECIAL, "notimestamps"], 256)}


@cache
def whisper(is_multilingual: bool = True, has_timestamps: bool = True) -> Path:
    """Unlike a trained one, it gives timestamps even when it is told not to, unless it has none."""
    folder, first_timestamp, positions = new_folder(), IDS["notimestamps"] + 1, 50 * WINDOW_SECONDS
    vocabulary = {token: number for number, token in enumerate([*spellings(), *(f"<|{name}|>" for name in IDS)])}
    tokenizer = transformers.WhisperTokenizer(vocab=vocabulary, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [f"<|{name}|>" for name in IDS]})
    tokenizer.save_pretrained(folder)
    transformers.WhisperFeatureExtractor(feature_size=16, chunk_length=WINDOW_SECONDS).save_pretrained(folder)

    ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), IDS["endoftext"])
    ends["decoder_start_token_id"] = IDS["startoftranscript"]
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
    config = transformers.WhisperConfig(
        vocab_size=first_timestamp + positions + 1,
        num_mel_bins=16,
        d_model=32,
        max_source_positions=positions,
        max_target_positions=MAX_TOKENS,
        init_std=0.5,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **ends,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    with torch.no_grad():
        # It should mostly give text, and sometimes end by itself.
        model.proj_out.weight[first_timestamp:] *= 0.85
        model.proj_out.weight[IDS["endoftext"]] = 1.5 * torch.randn(32) * config.init_std
    languages = {
        "lang_to_id": {f"<|{name}|>": IDS[name] for name in LANGUAGES},
        "task_to_id": {name: IDS[name] for name in ("translate", "transcribe")},
    }
    model.generation_config = transformers.GenerationConfig(
        max_length=MAX_TOKENS,
        no_timestamps_token_id=IDS["notimestamps"],
        prev_sot_token_id=IDS["startofprev"],
        max_initial_timestamp_index=10,
        suppress_tokens=[*range(IDS["startoftranscript"], first_timestamp if has_timestamps else config.vocab_size)],
        begin_suppress_tokens=[IDS["endoftext"]],
        is_multilingual=is_multilingual,
        forced_decoder_ids=[[1, None], [2, IDS["transcribe"]]] if is_multilingual else None,
        **(languages if is_multilingual else {}),
        **ends,
    )
    model.save_pretrained(folder)
    return folder


def tune(seconds: float, seed: int = 0) -> Array:
    """A new note every tenth of a second."""
    notes = np.random.default_rng(seed).uniform(100, 4000, int(10 * seconds) + 1).repeat(RATE // 10)
    return np.array(0.5 * np.sin(2 * np.pi * np.cumsum(notes[: round(RATE * seconds)]) / RATE), np.float32)


def recorded(samples: Array) -> bytes:
    """As a WAV file of floats, which loses nothing."""
    file, data = io.BytesIO(), samples.astype("<f4").tobytes()
    file.write(b"RIFF" + struct.pack("<I", 36 + len(data)) + b"WAVEfmt ")
    file.write(struct.pack("<IHHIIHH", 16, 3, 1, RATE, 4 * RATE, 4, 32) + b"data" + struct.pack("<I", len(data)) + data)
    return file.getvalue()


@cache
def pipeline(source: Path | str) -> Any:
    return transformers.pipeline("automatic-speech-recognition", str(source), device="cpu")


def heard(source: Path | str, samples: Array, return_timestamps: bool = False, prompt: str = "", **options: Any) -> Any:
    if prompt:
        options["prompt_ids"] = pipeline(source).tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    return pipeline(source)(
        samples, return_timestamps=return_timestamps or None, generate_kwargs=options | {"num_beams": 1}
    )


def segments(folder: Path, samples: Array, **options: Any) -> list[Any]:
    """By transformers' own loop, but with each window's features made of its samples alone."""
    model, extractor = pipeline(folder).model, pipeline(folder).feature_extractor

    def features(start: int, **options: Any) -> Any:
        return extractor(samples[start:], sampling_rate=RATE, return_tensors="pt", **options).input_features

    whole = features(0, truncation=False, padding="longest")
    language = model.detect_language(features(0), num_segment_frames=100 * WINDOW_SECONDS)
    options.setdefault("language", pipeline(folder).tokenizer.convert_ids_to_tokens(language)[0])
    with mock.patch.object(model, "_get_input_segment", lambda seek, **_: features(HOP * int(seek[0]))):
        found = model.generate(whole, return_timestamps=True, return_segments=True, **options)["segments"][0]
    return [each for each in found if (each["tokens"] < IDS["endoftext"]).any()]
