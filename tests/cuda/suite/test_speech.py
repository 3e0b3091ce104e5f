"""Whisper: the GPU makes the features, fills the pages and decodes, and hears what the CPU hears."""

import json
import tempfile
from pathlib import Path
from typing import Any

import checkpoints
from client import Server
from comparison import Comparison
from plain_media import transcriptions, wav, write_whisper


def hear(server: Server, model: str) -> list[Any]:
    replies = transcriptions(server, model, [wav(0.7), wav(2.5)])
    return [segment for reply in replies for segment in reply.json()["segments"]]


class Speech(Comparison):
    def test_transcripts_are_the_cpus(self) -> None:
        folder = write_whisper(Path(self.enterContext(tempfile.TemporaryDirectory())), "Bon", "jour")
        gpu = self.gpu()
        # This one's words do not hang on the last bits, so 16 of them will do.
        halved = checkpoints.upload(gpu, folder, precision="fp16")
        self.assertEqual("".join(segment["text"] for segment in hear(gpu, halved)[-2:]), "Bonjour")

        with (folder / "model.safetensors").open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        shapes = {name: tuple(tensor["shape"]) for name, tensor in header.items()}
        config = json.loads((folder / "config.json").read_text()) | {"max_target_positions": 12}
        shapes["model.decoder.embed_positions.weight"] = (12, config["d_model"])
        checkpoints.write_network(folder, config, shapes, "float32", 0)
        model = checkpoints.upload(gpu, folder)
        self.assertEqual({step["device"] for step in gpu.plan(model)["steps"] if "Attention" in step["op"]}, {"cuda"})
        wanted = hear(self.cpu, checkpoints.upload(self.cpu, folder))
        self.assertGreater(len({segment["avg_logprob"] for segment in wanted}), 1)
        for got, want in zip(hear(gpu, model), wanted, strict=True):
            self.assertEqual(got["tokens"], want["tokens"])
            self.assertAlmostEqual(got["avg_logprob"], want["avg_logprob"], delta=1e-4)
