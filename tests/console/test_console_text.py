"""Trying models that take text in the console: the box for each task, and the chat."""

import json
import re
import subprocess
from pathlib import Path
from typing import Any

import numpy as np
from browser import ConsoleCase
from plain_checkpoints import POSITIONS, write_bert, write_llama
from playwright.sync_api import Locator, expect
from waiting import PATIENCE, eventually

MARKUP = ["<b>bold</b>", "<img src=x onerror=alert(1)>", "&amp; it's"]
REPLY = ["The ", "naïve ", "mill 🙂"]


class CheckpointCase(ConsoleCase):
    @property
    def folder(self) -> Path:
        return self.server.folder / "checkpoint"

    def push(self, folder: Path) -> None:
        """Stores a version of the model `m`, and opens the page that tries it."""
        command = [self.server.command[0], "push", f"m={folder}", "--url", self.url, "--json"]
        pushed = subprocess.run(command, stdout=subprocess.PIPE, env=self.server.env, timeout=PATIENCE, check=True)
        version = json.loads(pushed.stdout)["version"]
        self.page.goto(f"/#/models/m/try/{version}")
        expect(self.page.get_by_label("Version", exact=True)).to_have_value(str(version))

    def column(self, number: int) -> Locator:
        return self.page.locator(f"tbody td:nth-child({number})")

    def assert_no_markup(self) -> None:
        expect(self.page.locator("main :is(b, img)")).to_have_count(0)


class TextBoxes(CheckpointCase):
    def test_texts_are_embedded_and_compared(self) -> None:
        self.push(write_bert(self.folder))
        self.press("Send")
        expect(self.column(1)).to_have_count(3)
        self.check_looks("embed")

        self.page.get_by_label("Texts").fill("\n \n".join(MARKUP))
        self.page.keyboard.press("Control+Enter")
        expect(self.column(1)).to_have_text(MARKUP)
        self.assert_no_markup()
        want = self.api("POST", "/v1/embeddings", data={"model": "m:1", "input": MARKUP})
        vectors = np.array([item["embedding"] for item in want["data"]])
        units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        expect(self.column(2)).to_have_text([f"{cosine:.4f}" for cosine in units @ units[0]])
        expect(self.column(3)).to_contain_text([f"{vector[0]:.4f}, {vector[1]:.4f}" for vector in vectors])

        command = str(self.page.locator("details pre").text_content())
        pasted = subprocess.run(command, shell=True, capture_output=True, timeout=PATIENCE, check=True)
        self.assertEqual(json.loads(pasted.stdout), want)

    def test_documents_are_ranked_and_a_long_one_does_not_hide_the_scores(self) -> None:
        self.push(write_bert(self.folder, ["relevance"]))
        documents = [*MARKUP, "the wheel turns " * 10, "w" * 90]
        self.page.get_by_label("Query").fill("mill")
        self.page.get_by_label("Documents").fill("\n".join(documents))
        self.press("Send")
        results = self.api("POST", "/v1/rerank", data={"model": "m", "query": "mill", "documents": documents})[
            "results"
        ]
        expect(self.column(1)).to_have_text([documents[result["index"]] for result in results])
        expect(self.column(2)).to_have_text([f"{result['relevance_score']:.4f}" for result in results])
        self.assert_no_markup()
        expect(self.column(2).first).to_be_in_viewport()
        self.check_looks("rerank")

    def test_labels_stay_text_and_a_refusal_is_shown(self) -> None:
        self.push(write_bert(self.folder, MARKUP))
        box = self.page.get_by_role("textbox", name="Text")
        box.fill("mill")
        self.press("Send")
        (classes,) = self.api("POST", "/v1/models/m/predict", data={"inputs": "mill"})
        expect(self.column(1)).to_have_text([each["label"] for each in classes])
        expect(self.column(2)).to_have_text([f"{each['score']:.4f}" for each in classes])
        self.assertCountEqual(self.column(1).all_inner_texts(), MARKUP)
        self.assert_no_markup()

        box.fill("a " * POSITIONS)
        self.press("Send")
        expect(self.page.get_by_role("alert")).to_contain_text(f"limit is {POSITIONS}")
        expect(self.column(1)).to_have_count(0)

        self.follow("Tensors")
        self.sees("input_ids")
        self.press("Send")
        self.sees("logits")

    def test_entities_and_answers_are_the_words_that_were_sent(self) -> None:
        self.push(write_bert(self.folder, ["B-PER", "B-LOC"], "TokenClassification"))
        self.page.get_by_role("textbox", name="Text").fill("🙂 A É")
        self.press("Send")
        expect(self.column(1)).to_have_text(["🙂", "A", "É"])

        self.push(write_bert(self.folder, ["start", "end"], "QuestionAnswering"))
        self.page.get_by_label("Context").fill("Water")
        self.press("Send")
        expect(self.column(1)).to_have_text(["Water"])

    def test_a_checkpoint_is_uploaded_from_its_files(self) -> None:
        self.page.goto("/")
        self.press("Choose files")
        files = sorted(write_llama(self.folder).iterdir(), reverse=True)
        self.page.get_by_role("dialog").get_by_label("Files").set_input_files(files)
        self.sees("config.json and 3 more files")
        self.page.get_by_label("Model name").fill("m")
        self.press("Upload")
        expect(self.page.locator(".facts .badge")).to_have_text("generate")


class Chat(CheckpointCase):
    def setUp(self) -> None:
        super().setUp()
        self.box, self.said = self.page.get_by_label("Message"), self.page.locator("[role=log] .turn > pre")

    def send(self, text: str) -> Any:
        """Gives the request's body."""
        expect(self.page.locator("form[aria-busy]")).to_have_count(0)
        self.box.fill(text)
        with self.page.expect_request("**/completions") as sent:
            self.box.press("Control+Enter")
        return sent.value.post_data_json

    def history(self, text: str) -> list[tuple[str, str]]:
        return [(message["role"], message["content"]) for message in self.send(text)["messages"]]

    def test_it_keeps_its_history_until_it_is_cleared(self) -> None:
        self.push(write_llama(self.folder, REPLY))
        reply = "".join(REPLY)
        self.send("one")
        self.sees("4 tokens in")
        expect(self.box).to_be_empty()

        self.send("x" * POSITIONS)
        expect(self.page.get_by_role("alert")).to_contain_text(str(POSITIONS))
        expect(self.box).to_have_value("x" * POSITIONS)

        self.page.get_by_label("Most tokens").fill("1")
        self.assertEqual(self.history("two"), [("user", "one"), ("assistant", reply), ("user", "two")])
        expect(self.page.get_by_role("log")).to_contain_text(re.compile("1 token in .*, cut at the limit"))
        expect(self.said).to_have_text(["one", reply, "two", REPLY[0]])
        self.check_looks("chat")

        self.press("Clear")
        expect(self.said).to_have_count(0)
        self.assertEqual(self.history("three"), [("user", "three")])

    def test_a_reply_shows_as_it_comes_and_can_be_stopped(self) -> None:
        reply = "line\n" * 60
        self.push(write_llama(self.folder, [reply], ends=False))
        self.send("one")
        expect(self.said).to_have_text(["one", reply])
        expect(self.page.locator("form")).to_have_attribute("aria-busy", "true")
        expect(self.page.get_by_role("button", name="Stop")).to_be_in_viewport()
        self.press("Stop")
        expect(self.page.get_by_text("Stopped")).to_be_in_viewport()
        expect(self.page.get_by_role("alert")).to_have_count(0)
        self.wait_for_ended_requests(1)

        self.assertEqual(self.history("two"), [("user", "one"), ("assistant", reply), ("user", "two")])
        expect(self.said).to_have_count(4)
        self.follow("Overview")
        self.wait_for_ended_requests(2)

    def wait_for_ended_requests(self, count: int) -> None:
        eventually(lambda: self.server.metric("millrace_requests_total", 'model="m"') == count, "the server stopped")

    def test_versions_are_compared_by_their_first_tokens(self) -> None:
        self.push(write_llama(self.folder, REPLY))
        self.follow("Versions and traffic")
        expect(self.compared("Requests a second, now")).to_have_text(["0"])
        self.api("POST", "/v1/completions", data={"model": "m", "prompt": "Once"})
        for figure in "First token, median", "First token, 99th percentile":
            expect(self.compared(figure)).to_have_text([re.compile(r"\d m?s")])

    def test_a_reply_that_breaks_off_says_so(self) -> None:
        self.push(write_llama(self.folder, REPLY, ends=False))
        self.send("one")
        expect(self.said).to_have_text(["one", "".join(REPLY)])
        assert self.server.process
        self.server.process.kill()
        self.server.process.wait()
        expect(self.page.get_by_role("alert")).to_have_text("The reply broke off.")

    def test_markup_stays_text_and_reasoning_stays_apart(self) -> None:
        asked, reply = "<b>mine</b>", "".join(MARKUP) + "\n\ndata: [DONE]\n\n."
        self.push(write_llama(self.folder, ["<think>", "<b>hmm</b>", "</think>", reply]))
        self.send(asked)
        self.sees("tokens in")
        self.assertEqual(self.said.all_text_contents(), [asked, reply])
        self.page.get_by_text("Reasoning").click()
        self.sees("<b>hmm</b>")
        self.assert_no_markup()
        self.assertEqual(self.history("two")[1], ("assistant", reply))

    def test_a_model_with_no_template_continues_a_text(self) -> None:
        self.push(write_llama(self.folder, REPLY, chat_template=None))
        self.send("Once")
        expect(self.page.get_by_role("alert")).to_contain_text("no chat template")
        self.page.get_by_role("combobox", name="Mode").select_option("Continue the text")
        self.press("Send")
        expect(self.said).to_have_text(["Once", "".join(REPLY)])
