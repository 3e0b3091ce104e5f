"""Trying models that take pictures and sound in the console, uploading their folders, and reading pipelines."""

import json
import subprocess
from pathlib import Path
from typing import Any

from browser import program
from plain_media import png, wav, write_vit, write_whisper
from playwright.sync_api import expect
from test_console_text import MARKUP, CheckpointCase
from waiting import PATIENCE

LABELS = [*MARKUP, "mill", "weir", "sluice, sluice gate, " * 5]
AWKWARD_NAME = 'it\'s <b>; a, "b" $c'


class MediaCase(CheckpointCase):
    def choose(self, label: str, name: str, content: bytes) -> Path:
        file = self.server.folder / name
        file.write_bytes(content)
        self.page.get_by_label(label, exact=True).set_input_files(file)
        return file

    def pasted(self) -> Any:
        """What the page's curl command prints."""
        command = str(self.page.locator("details pre").text_content())
        options: dict[str, Any] = {"cwd": self.server.folder, "capture_output": True, "timeout": PATIENCE}
        return json.loads(subprocess.run(command, shell=True, check=True, **options).stdout)


class Pictures(MediaCase):
    def test_a_picture_is_shown_and_classified(self) -> None:
        self.push(write_vit(self.folder, LABELS))
        self.choose("Picture", AWKWARD_NAME + ".png", png())
        expect(self.page.get_by_role("img", name="The picture")).to_have_js_property("naturalWidth", 40)
        self.press("Send")
        classes = self.api("POST", "/v1/models/m/predict", data=png())
        expect(self.column(1)).to_have_text([each["label"] for each in classes])
        expect(self.column(2)).to_have_text([f"{each['score']:.4f}" for each in classes])
        shares = self.page.locator(".score").evaluate_all("all => all.map(it => +it.style.getPropertyValue('--share'))")
        self.assertEqual(shares, [each["score"] for each in classes])
        expect(self.page.locator("main :is(b, td img)")).to_have_count(0)
        self.assertEqual(self.pasted(), classes)
        self.check_looks("picture")

        self.choose("Picture", "notes.png", b"no picture")
        self.sees("This browser cannot open it")
        expect(self.column(1)).to_have_count(0)
        self.press("Send")
        refusal = self.page.request.post("/v1/models/m/predict", data=b"no picture").json()["error"]
        expect(self.page.get_by_role("alert")).to_have_text(refusal)

    def test_a_dropped_picture_is_embedded_and_a_dropped_program_is_uploaded(self) -> None:
        self.push(write_vit(self.folder))
        self.drop("cat.png", png(1))
        self.sees("cat.png")
        self.press("Send")
        (vector,) = self.api("POST", "/v1/models/m/predict", data=png(1))
        self.sees(", ".join(f"{number:.4f}" for number in vector))
        self.drop("next.json", b"{}")
        expect(self.page.get_by_role("dialog")).to_contain_text("next.json")

    def test_a_folder_brings_its_preprocessor_and_leaves_other_weights_behind(self) -> None:
        write_vit(self.folder, LABELS)
        for name in "pytorch_model.bin", "model.onnx", "README.md", ".git/config.json", "checkpoint-9/config.json":
            (self.folder / name).parent.mkdir(exist_ok=True)
            (self.folder / name).write_text("not needed")
        self.page.goto("/")
        # Only the browser itself can make the drop of a folder.
        self.sees("Drop a model here")
        browser = self.page.context.new_cdp_session(self.page)
        data = {"items": [], "files": [str(self.folder)], "dragOperationsMask": 1}
        for kind in "dragEnter", "dragOver", "drop":
            browser.send("Input.dispatchDragEvent", {"type": kind, "x": 400, "y": 300, "data": data})
        self.sees("config.json and 2 more files")
        self.press("Upload")
        self.sees("Uploaded checkpoint version 1")
        version = self.api("GET", "/v1/models/checkpoint/versions/1")
        self.assertEqual([file["name"] for file in version["files"]], ["model.safetensors", "preprocessor_config.json"])
        self.assertEqual((version["task"], version["takes"]), ("classify", "picture"))


class Sound(MediaCase):
    def test_a_chosen_folder_transcribes_a_recording(self) -> None:
        write_whisper(self.folder, " <b>Le moulin</b>", " tourne déjà.")
        self.page.goto("/")
        self.press("Choose files")
        self.page.get_by_label("Or a folder").set_input_files(self.folder)
        self.check_looks("upload-folder")
        self.press("Upload")
        self.sees("Uploaded checkpoint version 1")
        self.follow("Try it")

        self.choose("Recording", AWKWARD_NAME + ".wav", wav())
        player = self.page.locator("audio")
        expect(player).to_have_js_property("duration", 2.5)
        self.press("Send")
        expect(self.column(1)).to_have_text(["0:00.0", "0:01.0"])
        expect(self.column(2)).to_have_text(["0:01.0", "0:02.0"])
        expect(self.column(3)).to_have_text(["<b>Le moulin</b>", "tourne déjà."])
        expect(self.page.locator(".transcript")).to_have_text("<b>Le moulin</b> tourne déjà.")
        self.assert_no_markup()
        expect(self.page.locator("dd").first).to_have_text(self.pasted()["language"])
        self.check_looks("sound")
        self.press("Play from 0:01.0")
        self.assertGreaterEqual(player.evaluate("it => it.currentTime"), 1)

        self.page.get_by_label("Language").fill("<b>xx")
        self.press("Send")
        expect(self.page.get_by_role("alert")).to_contain_text("<b>xx")
        self.assert_no_markup()


class Pipelines(MediaCase):
    def test_a_pipeline_links_its_models_and_its_plan_shows_them(self) -> None:
        long_name = "a-model-that-has-a-rather-long-name"
        self.upload(long_name, program({"x": ("FP32", ["n", 2])}, ("Softmax", ["x"], "s"), ("Neg", ["s"], "y")))
        for op in "Abs", "Exp":
            self.upload("second", program({"x": ("FP32", ["n", 2])}, (op, ["x"], "e"), ("Softmax", ["e"], "y")))
        whole = json.loads(
            program({"x": ("FP32", ["n", 2])}, ("Call", ["x"], "a"), ("Call", ["a"], "b"), ("LogSoftmax", ["b"], "y"))
        )
        for op, model in zip(whole["ops"], [long_name, "second"], strict=False):
            op |= {"domain": "millrace", "attributes": {"model": model}}
        self.upload("m", json.dumps(whole))

        self.page.goto("/#/models/m/plan")
        steps = self.api("GET", "/v1/models/m/versions/1/plan")["steps"]
        sources = [[f"{each['model']}:{each['version']}" for each in step["models"]] for step in steps]
        self.assertIn(2, map(len, sources))
        expect(self.column(3)).to_have_text(["".join(each) for each in sources])
        legend = self.page.get_by_role("group", name="Models").get_by_role("link")
        expect(legend).to_have_text([f"{long_name} version 1", "second version 2", "m version 1"])
        expect(self.page.locator("rect.block[style*='--model-']")).to_have_count(sum(map(len, sources)))
        self.page.get_by_role("img", name="Live memory").press("ArrowRight")
        self.sees(f"Step 1: Softmax of {long_name}:1 on the CPU")
        self.check_looks("pipeline")

        self.follow("Overview")
        expect(self.page.locator("dd a")).to_have_text([f"{long_name} version 1", "second version 2"])
        self.check_looks("calls")
        self.follow("second version 2")
        expect(self.page.get_by_role("heading", level=1)).to_have_text("second")
