"""Recordings share the generator's steps and pages, and no company or shortage changes their transcripts."""

import io
import json
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from plain_media import RATE, transcriptions, write_whisper
from text_case import TextCase
from waiting import eventually

RECORDINGS = 8


def sweep(seed: int, seconds: float) -> bytes:
    time, file = np.arange(int(RATE * seconds)) / RATE, io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(700 * (seed + 1) * time**2)).astype("<i2").tobytes())
    return file.getvalue()


class Sharing(TextCase):
    def setUp(self) -> None:
        self.folder = write_whisper(Path(self.enterContext(tempfile.TemporaryDirectory())), "Bon", "jour")
        # Many layers make a cache that is large beside the work.
        sizes = {"d_model": 64, "decoder_layers": 12, "begin_suppress_tokens": None, "init_std": 0.2}
        tokens = {f"{name}_token_id": 258 for name in ["pad", "bos", "eos", "decoder_start"]}
        generation = (self.folder / "generation_config.json").read_text()
        torch.manual_seed(0)
        config = transformers.WhisperConfig(**json.loads((self.folder / "config.json").read_text()) | sizes | tokens)
        transformers.WhisperForConditionalGeneration(config).save_pretrained(self.folder)
        (self.folder / "generation_config.json").write_text(generation)

    def hear(self, model: str, seeds: Any) -> list[Any]:
        """Some take several windows."""
        replies = transcriptions(self.server, model, [sweep(seed, 1 + seed % 5) for seed in seeds])
        return [reply.json() for reply in replies]

    def test_a_crowd_hears_what_each_does_alone_even_with_room_for_few(self) -> None:
        model = self.push(self.folder)

        def metric(name: str) -> float:
            return self.server.metric(f"millrace_{name}", f'"{model}"')

        want = [self.hear(model, [seed])[0] for seed in range(RECORDINGS)]
        self.assertEqual(len({reply["segments"][0]["avg_logprob"] for reply in want}), RECORDINGS)
        self.assertEqual(self.hear(model, range(RECORDINGS)), want)
        eventually(lambda: metric("cache_used_bytes") + metric("cache_idle_bytes") == 0, "the pages were freed")

        # Their files' readers alone would fill this.
        self.use_own_server("--threads", "2", "--memory-limit", "10MiB", f"{model}={self.folder}")
        self.assertEqual(self.hear(model, range(RECORDINGS)), want)

    def test_several_ranks_are_refused(self) -> None:
        self.assert_push_refused(self.folder, "ranks is 2, but an encoder-decoder", task="transcribe", ranks=2)
