"""What the command line does with pictures and sound: `infer`, `bench`, `models` and the start-up message."""

import json
import os
import re
import subprocess
import unittest
from pathlib import Path
from typing import Any, ClassVar

from client import Server
from plain_media import png, wav, write_vit, write_whisper
from served import call
from test_text_commands import named, new_folder
from waiting import PATIENCE, eventually

LABELS = ["mill", "race", "wheel", "\x1b[2Jweir", "sluice", "pond"]


def models() -> list[str]:
    folders = {
        "classes": write_vit(new_folder(), LABELS),
        "vectors": write_vit(new_folder()),
        "speech": write_whisper(new_folder(), " Le moulin", " tourne\x1b[2J déjà."),
    }
    return named(folders)


class MediaCommands(unittest.TestCase):
    server: ClassVar[Server]
    folder: ClassVar[Path]

    @classmethod
    def setUpClass(cls) -> None:
        cls.server, cls.folder = Server("--device", "cpu", "--threads", "1", *models()), new_folder()
        cls.addClassCleanup(cls.server.close)
        cls.server.start()
        # These are the names in the start-up message. A file is told by its content.
        (cls.folder / "picture.jpg").write_bytes(png())
        (cls.folder / "recording.mp3").write_bytes(wav())

    def run_command(self, line: str, stdin: bytes = b"") -> subprocess.CompletedProcess[bytes]:
        command = [os.environ["MILLRACE_BIN"], *line.split(), "--url", f"http://{self.server.address}"]
        return subprocess.run(command, input=stdin, capture_output=True, cwd=self.folder, timeout=PATIENCE)

    def says(self, line: str, stdin: bytes = b"") -> str:
        ended = self.run_command(line, stdin)
        self.assertEqual(ended.returncode, 0, ended.stderr)
        self.assertNotIn(b"\x1b", ended.stdout)
        return ended.stdout.decode()

    def predict(self, model: str) -> Any:
        return call(self.server, "POST", f"/v1/models/{model}/predict", png()).json()

    def test_a_picture_gets_its_classes_or_its_embedding(self) -> None:
        classes, (vector,) = self.predict("classes"), self.predict("vectors")
        rows = [[f"{each['score']:.4f}", each["label"].replace("\x1b", "\\u001b")] for each in classes]
        lines = self.says("infer classes picture.jpg").splitlines()
        self.assertEqual([line.split() for line in lines], [["SCORE", "LABEL"], *rows])
        self.assertEqual(json.loads(self.says("infer classes:1 - --json", png())), classes)
        self.assertEqual(json.loads(self.says("infer vectors picture.jpg --json")), [vector])
        count, first = re.findall(r"^(\d+) dimensions: ([^,]+),", self.says("infer vectors picture.jpg"))[0]
        self.assertEqual((int(count), float(first)), (len(vector), vector[0]))

    def test_a_recording_gets_its_transcript_in_each_format(self) -> None:
        self.assertEqual(self.says("infer speech recording.mp3").strip(), "Le moulin tourne\\u001b[2J déjà.")
        self.assertIn(
            "1\n00:00:00,000 --> 00:00:01,000\nLe moulin\n\n2\n", self.says("infer speech - --format srt", wav())
        )
        self.assertRegex(self.says("infer speech:1 recording.mp3 --format vtt"), r"^WEBVTT\n[^M]*01\.000\nLe moulin\n")
        detected, chosen = (
            json.loads(self.says(f"infer speech recording.mp3 --json {it}")) for it in ("", "--language en")
        )
        self.assertEqual([(each["start"], each["end"]) for each in detected["segments"]], [(0, 1), (1, 2)])
        self.assertEqual((detected["language"][:2], chosen["language"][:2]), ("fr", "en"))

    def test_a_mistake_is_named(self) -> None:
        for line, naming in {
            "infer classes recording.mp3": "picture",
            "infer speech picture.jpg": "sound|audio",
            "infer classes -": "empty",
            "infer classes absent.jpg": "absent.jpg",
            "infer classes picture.jpg --format srt": "a model that transcribes",
            "infer speech recording.mp3 --format srt --json": "--format or --json",
            "infer speech recording.mp3 --language xx": "xx",
            "bench classes --text hello": "takes no text",
            "bench classes --input picture.jpg --profile": "--profile takes tensors",
        }.items():
            with self.subTest(line):
                ended = self.run_command(line)
                self.assertEqual(ended.returncode, 1)
                self.assertRegex(ended.stderr.decode(), naming)

    def test_bench_sends_a_file_or_makes_one_up(self) -> None:
        for model, medium, file in ("classes", "picture", "picture.jpg"), ("speech", "sound", "recording.mp3"):
            self.assertIn("made-up", self.says(f"bench {model} --duration 1ms"))
            report = json.loads(self.says(f"bench {model} --input {file} --duration 1ms --concurrency 2 --json"))
            self.assertEqual(report["inputs"], [{"name": medium, "shape": [(self.folder / file).stat().st_size]}])
            self.assertGreaterEqual(report["measurements"][0]["requests"], 2)
            self.assertGreater(report["measurements"][0]["run_p50_seconds"], 0)
        self.assertIn("pixel_values [1, 3, 16, 16]", self.says("bench vectors --profile --duration 1ms"))

    def test_the_samples_run_as_they_are_printed(self) -> None:
        for model in "classes", "vectors", "speech":
            self.says(re.findall(r"^Try: millrace (.*)", self.says(f"models {model}"), re.MULTILINE)[0])
        eventually(lambda: self.server.log().count("Try: curl ") == 3)
        lines = re.findall(r"Try: (curl .*)", self.server.log())
        pasted = [subprocess.check_output(f"{it} -sf", shell=True, cwd=self.folder, timeout=PATIENCE) for it in lines]
        classes, vectors, transcript = map(json.loads, pasted)
        self.assertEqual((classes, vectors), (self.predict("classes"), self.predict("vectors")))
        self.assertIn("Le moulin", transcript["text"])
