"""Pictures and speech, from the file to the answer, beside transformers."""

import difflib
import io
import json
import re
import shutil
import statistics
import subprocess
import time
import wave
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from latency import alternate
from loopback import Server, call
from setting import ROOT, Row, Setting
from zoo import CACHE

CLASSIFIERS = {"resnet50": ("ResNet-50", "microsoft/resnet-50"), "vit": ("ViT", "google/vit-base-patch16-224")}
PHOTOS = [(640, 480), (4000, 3000)]
RATE, SECONDS = 16_000, 60
BOUNDARY = "what-no-recording-holds"
SENTENCES = [
    "The river rose in the night, and the miller went out with a lamp.",
    "He had to shut the gate before the water broke the wheel.",
    "His daughter woke up and followed him across the yard.",
    "Together they pulled on the rope until their hands were sore.",
    "By morning the rain had stopped, and the fields were covered with water.",
    "People came from the village to see whether the bridge was still standing.",
    "The baker wanted to know when he could have more flour.",
    "Nobody could tell him, because the road to the farm was closed.",
    "On the third day the sun came out, and the children played in the street.",
    "A carpenter brought new boards and worked until the evening.",
    "When the wheel began to turn again, everyone stopped to listen.",
    "That winter they built a higher wall along the bank of the river.",
    "It has kept the house dry for more than forty years.",
    "Visitors can still buy bread there on Saturday mornings.",
    "The old lamp hangs beside the door, although it is never used.",
    "If you ask about it, somebody will tell you the whole story.",
]

# Answers some files at once, and gives the seconds that that took and the answers.
Ask = Callable[[list[Path]], tuple[float, list[Any]]]


@dataclass
class Side:
    ask: Ask
    files: list[Path]

    def time_ms(self, seconds: float) -> float:
        times: list[float] = []
        while not times or sum(times) < seconds:
            times.append(self.ask(self.files)[0])
        return 1e3 * statistics.median(times)


def photo(setting: Setting, width: int, height: int) -> Path:
    file = CACHE / f"photo-{width}x{height}.jpg"
    if not file.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        python, partial = setting.python("exporters/torch.txt"), file.with_suffix(".partial")
        command = [python, ROOT / "bench/exporters/export_photo.py", width, height, partial]
        subprocess.run(list(map(str, command)), check=True)
        partial.rename(file)
    return file


def recording(folder: Path, first: int) -> Path:
    """A minute of speech, from that sentence on. It is at Whisper's rate, since the peer cannot resample."""
    if not shutil.which("espeak-ng"):
        subprocess.run([ROOT / "tests/install", "espeak-ng"], check=True)
    text = " ".join(SENTENCES[first:] + SENTENCES)
    with wave.open(io.BytesIO(subprocess.check_output(["espeak-ng", "-v", "en-us", "--stdout", text]))) as spoken:
        rate = spoken.getframerate()
        samples = np.frombuffer(spoken.readframes(SECONDS * rate), np.int16)
    resampled = np.fft.irfft(np.fft.rfft(samples, SECONDS * rate), SECONDS * RATE) * RATE / rate
    # A microphone's hiss. Digital silence would lie on the features' floor, which transformers sets for the whole file
    # and Millrace for each window.
    resampled += np.random.default_rng(first).normal(0, 100, len(resampled))
    file = folder / f"speech-{first}.wav"
    with wave.open(str(file), "wb") as sound:
        sound.setparams((1, 2, RATE, 0, "NONE", ""))
        sound.writeframes(resampled.clip(-32768, 32767).astype(np.int16).tobytes())
    return file


def picture_request(file: bytes) -> tuple[str, bytes, dict[str, str]]:
    return "/v1/models/m/predict", file, {}


def speech_request(file: bytes) -> tuple[str, bytes, dict[str, str]]:
    parts = {'"model"': b"m", '"temperature"': b"0", '"file"; filename="speech.wav"': file}
    head = "--" + BOUNDARY + "\r\nContent-Disposition: form-data; name={}\r\n\r\n"
    body = b"".join(head.format(name).encode() + content + b"\r\n" for name, content in parts.items())
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    return "/v1/audio/transcriptions", body + f"--{BOUNDARY}--\r\n".encode(), headers


@contextmanager
def millrace(
    setting: Setting, repository: str, threads: int, request: Callable[[bytes], tuple[str, bytes, dict[str, str]]]
) -> Iterator[Ask]:
    """Each file is a request of its own, on a new connection."""
    with Server(setting.binary, threads) as server, ThreadPoolExecutor(8) as clients:
        server.command("push", f"m=hf://{repository}")

        def post(sent: tuple[str, bytes, dict[str, str]]) -> Any:
            return json.loads(call(server.port, *sent))

        def ask(files: list[Path]) -> tuple[float, list[Any]]:
            requests, start = [request(file.read_bytes()) for file in files], time.perf_counter()
            answers = list(clients.map(post, requests))
            return time.perf_counter() - start, answers

        yield ask


@contextmanager
def transformers(setting: Setting, repository: str, threads: int, task: str) -> Iterator[Ask]:
    command = [setting.python("exporters/torch.txt"), ROOT / "bench/peers/transformers_peer.py", task, repository]
    pipe = subprocess.PIPE
    with subprocess.Popen([*map(str, command), str(threads)], stdin=pipe, stdout=pipe, text=True) as peer:

        def ask(files: list[Path]) -> tuple[float, list[Any]]:
            assert peer.stdin and peer.stdout
            print(json.dumps(list(map(str, files))), file=peer.stdin, flush=True)
            if not (line := peer.stdout.readline()):
                raise RuntimeError("transformers has failed")
            seconds, answers = json.loads(line)
            return seconds, answers

        yield ask


def compare(setting: Setting, sides: list[Side], check: Callable[[Any, Any], None]) -> Row:
    """The first answers also warm both up."""
    for ours, theirs in zip(*(side.ask(side.files)[1] for side in sides), strict=True):
        check(ours, theirs)
    ours_ms, theirs_ms = alternate(setting, sides)
    return {"Millrace ms": ours_ms, "transformers ms": theirs_ms, "ratio": theirs_ms / ours_ms}


def check_classes(ours: list[dict[str, Any]], theirs: list[dict[str, Any]]) -> None:
    """JPEG decoders differ a little, and so do transformers' own two ways to resize."""
    scores, allowed = {each["label"]: each["score"] for each in theirs}, 0.1 * theirs[0]["score"]
    gaps = [each["score"] - scores.get(each["label"], 0) for each in ours] + [ours[0]["score"] - theirs[0]["score"]]
    if max(map(abs, gaps)) > allowed:
        raise RuntimeError(f"the classes {ours} are not transformers' {theirs}")


def check_transcript(ours: dict[str, str], theirs: str) -> None:
    """One token that nearly ties with another may change the few after it."""
    words = [re.findall(r"\w+", text.lower()) for text in (ours["text"], theirs)]
    if not words[0] or difflib.SequenceMatcher(None, words[0], words[1], autojunk=False).ratio() < 0.9:
        raise RuntimeError(f"the transcript {ours['text']!r} is not transformers' {theirs!r}")


def pictures(setting: Setting) -> Iterator[Row]:
    """A JPEG to its classes through HTTP, beside transformers' pipeline in process."""
    threads = max(setting.threads)
    for title, repository in (model for name, model in CLASSIFIERS.items() if setting.wants(name)):
        with (
            millrace(setting, repository, threads, picture_request) as ours,
            transformers(setting, repository, threads, "image-classification") as theirs,
        ):
            for width, height in PHOTOS:
                file = photo(setting, width, height)
                row = {"model": title, "photo": f"{width} × {height}", "KiB": file.stat().st_size // 1024}
                sides = [Side(ask, [file]) for ask in (ours, theirs)]
                yield row | {"threads": threads} | compare(setting, sides, check_classes)


def speech(setting: Setting) -> Iterator[Row]:
    """A minute of speech to text through HTTP, alone and four at once, beside transformers' pipeline in process."""
    if not setting.wants("whisper"):
        return
    threads, repository = max(setting.threads), "openai/whisper-tiny"
    CACHE.mkdir(parents=True, exist_ok=True)
    files = [recording(CACHE, first) for first in range(0, len(SENTENCES), 4)]
    with (
        millrace(setting, repository, threads, speech_request) as ours,
        transformers(setting, repository, threads, "automatic-speech-recognition") as theirs,
    ):
        for count in 1, len(files):
            row = {"model": "Whisper tiny", "recordings": count, "threads": threads}
            yield row | compare(setting, [Side(ask, files[:count]) for ask in (ours, theirs)], check_transcript)
