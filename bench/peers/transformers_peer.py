"""Runs one of transformers' pipelines in process: `transformers_peer.py TASK REPOSITORY THREADS`.

Each line of standard input is a JSON list of files. They are read, and then decoded and answered together, and a line
of JSON gives the seconds that that took and the answers.
"""

import io
import json
import sys
import time
import wave
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

# More than Millrace gives, so that its last class is among them though two nearly tie.
CLASSES = 10


def classify(pipeline: Any, files: list[bytes]) -> Any:
    return pipeline([Image.open(io.BytesIO(file)) for file in files], top_k=CLASSES)


def samples(file: bytes) -> dict[str, Any]:
    """Given the bytes, the pipeline would start ffmpeg, which takes longer."""
    with wave.open(io.BytesIO(file)) as sound:
        raw = np.frombuffer(sound.readframes(sound.getnframes()), np.int16).astype(np.float32) / 32768
        return {"raw": raw, "sampling_rate": sound.getframerate()}


def transcribe(pipeline: Any, files: list[bytes]) -> Any:
    # The pipeline's own default is a search with five beams.
    options = {"batch_size": len(files), "return_timestamps": True, "generate_kwargs": {"num_beams": 1}}
    return [answer["text"] for answer in pipeline(list(map(samples, files)), **options)]


TASKS: dict[str, Callable[[Any, list[bytes]], Any]] = {
    "image-classification": classify,
    "automatic-speech-recognition": transcribe,
}


def main(task: Any, repository: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    pipeline = transformers.pipeline(task, repository, device="cpu", dtype=torch.float32)
    for line in sys.stdin:
        files, start = [Path(name).read_bytes() for name in json.loads(line)], time.perf_counter()
        answers = TASKS[task](pipeline, files)
        print(json.dumps([time.perf_counter() - start, answers]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
