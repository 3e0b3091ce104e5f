"""What the command line does with text: `chat`, `bench`, the start-up message, and an ONNX file from the hub."""

import json
import os
import pty
import re
import subprocess
import tempfile
import threading
import unittest
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from client import Server, assert_close
from onnx import TensorProto, helper, numpy_helper
from plain_checkpoints import CHAT_TEMPLATE, POSITIONS, write_bert, write_llama
from served import ADMIN_KEY, ROOT, call
from waiting import PATIENCE

SCRATCH = tempfile.TemporaryDirectory(prefix="millrace-commands-")
REPLY = ["The ", "naïve ", "mill 🙂"]
STEERING = ["\x1b[2J", "\x1b]0;title\x07", "a\rb\x08", "\x9b1m\u202e", "\n\tend"]
# The model's reply never changes, so the template is what tells which messages the server was sent.
RECALLING = (
    "{% if messages[-1].content.endswith('recall') %}{% set all = namespace(text='') %}"
    "{% for it in messages %}{% set all.text = all.text ~ '(' ~ it.role ~ ': ' ~ it.content ~ ')' %}{% endfor %}"
    "{{ raise_exception(all.text) }}{% endif %}" + CHAT_TEMPLATE
)
Ended = subprocess.CompletedProcess[str]


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def one_for_each_task() -> dict[str, Path]:
    return {
        "embed": write_bert(new_folder()),
        "rerank": write_bert(new_folder(), ["relevance"]),
        "classify": write_bert(new_folder(), ["no", "yes"]),
        "tag": write_bert(new_folder(), ["B-PER", "B-LOC"], "TokenClassification"),
        "answer": write_bert(new_folder(), ["start", "end"], "QuestionAnswering"),
        "generate": write_llama(new_folder(), REPLY, chat_template=RECALLING),
    }


def named(models: dict[str, Path]) -> list[str]:
    return [f"{name}={path}" for name, path in models.items()]


class Commands(unittest.TestCase):
    """Its tests share a server, and change nothing on it."""

    server: ClassVar[Server]

    @classmethod
    def setUpClass(cls) -> None:
        models = one_for_each_task() | {
            "steering": write_llama(new_folder(), STEERING),
            "thinking": write_llama(new_folder(), ["<think>", "Hmm.", "</think>", "Yes."], chat_template=RECALLING),
            "random": write_llama(new_folder()),
            "tensors": ROOT / "examples/digits.json",
        }
        cls.server = Server("--device", "cpu", "--threads", "1", *named(models))
        cls.addClassCleanup(cls.server.close)
        cls.server.start()

    def command(self, *arguments: str) -> list[str]:
        return [os.environ["MILLRACE_BIN"], *arguments, "--url", f"http://{self.server.address}"]

    def millrace(self, *arguments: str, stdin: bytes | int = b"") -> Ended:
        """`stdin` is what to pipe, or a file descriptor."""
        command = self.command(*arguments)
        source: dict[str, Any] = {"input" if isinstance(stdin, bytes) else "stdin": stdin}
        ended = subprocess.run(command, capture_output=True, env=self.server.env, timeout=PATIENCE, **source)
        # Text mode would turn a carriage return into a new line.
        return subprocess.CompletedProcess(command, ended.returncode, ended.stdout.decode(), ended.stderr.decode())

    def output(self, *arguments: str) -> str:
        ended = self.millrace(*arguments)
        self.assertEqual(ended.returncode, 0, ended.stderr)
        return ended.stdout

    def assert_fails(self, ended: Ended, pattern: str) -> None:
        self.assertEqual((ended.returncode, ended.stdout), (1, ""), ended.stderr)
        self.assertRegex(ended.stderr, pattern)


class Chat(Commands):
    def converse(self, model: str, typed: bytes, *flags: str) -> Ended:
        """Types at a terminal, and then presses Ctrl+D."""
        keyboard, terminal = pty.openpty()
        self.addCleanup(os.close, keyboard)
        self.addCleanup(os.close, terminal)
        os.write(keyboard, typed + b"\x04")
        return self.millrace("chat", model, *flags, stdin=terminal)

    def test_one_message_gets_its_reply_and_nothing_else(self) -> None:
        for ended in self.millrace("chat", "generate:1", "Hello"), self.millrace("chat", "generate", stdin=b"Hello\n"):
            self.assertEqual((ended.returncode, ended.stdout, ended.stderr), (0, "The naïve mill 🙂\n", ""))

    def test_all_that_is_piped_is_one_message(self) -> None:
        for encoding in "utf-8", "utf-8-sig", "utf-16":
            ended = self.millrace("chat", "generate", "--system", "Be brief.", stdin="é\nrecall\n".encode(encoding))
            self.assert_fails(ended, re.escape(r"(system: Be brief.)(user: é\u000arecall)"))

    def test_an_empty_pipe_is_no_message(self) -> None:
        self.assert_fails(self.millrace("chat", "generate", stdin=b"\n"), "standard input.*empty")

    def test_a_conversation_keeps_its_turns_but_not_a_refused_one(self) -> None:
        ended = self.converse("generate", b"one\n\nrecall\ntwo\nrecall\n", "--system", "Be brief.")
        reply = "".join(REPLY)
        self.assertEqual((ended.returncode, ended.stdout), (0, f"> {reply}\n> > > {reply}\n> > \n"))
        turns = f"(system: Be brief.)(user: one)(assistant: {reply})(user: two)(assistant: {reply})(user: recall)"
        self.assertIn(turns, ended.stderr.splitlines()[-1])

    def test_reasoning_is_neither_printed_nor_sent_back(self) -> None:
        ended = self.converse("thinking", b"one\nrecall\n")
        self.assertEqual(ended.stdout, "> Yes.\n> > \n")
        self.assertIn("(user: one)(assistant: Yes.)(user: recall)", ended.stderr)

    def test_options_mean_what_they_do_on_the_route(self) -> None:
        options = {"temperature": 1.5, "seed": 7, "max_tokens": 12}
        body = {"model": "random", "messages": [{"role": "user", "content": "Hello"}], **options}
        want = call(self.server, "POST", "/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        lines = self.output("chat", "random", "Hello", "--json", *flags).splitlines()
        self.assertEqual("".join(json.loads(line)["choices"][0]["delta"].get("content") or "" for line in lines), want)

    def test_a_reply_that_is_cut_says_so(self) -> None:
        ended = self.millrace("chat", "generate", "Hello", "--max-tokens", "2")
        self.assertEqual((ended.returncode, ended.stdout), (0, "The naïve \n"))
        self.assertIn("cut at its limit", ended.stderr)

    def test_it_stops_when_its_reader_has_left(self) -> None:
        reader, writer = os.pipe()
        os.close(reader)
        self.addCleanup(os.close, writer)
        command = self.command("chat", "generate", "Hello", "--max-tokens", "2")
        ended = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=self.server.env, timeout=PATIENCE)
        # If it read the reply to its end, it would warn of the cut.
        self.assertEqual((ended.returncode, ended.stderr), (0, b""))

    def test_a_model_cannot_steer_the_terminal(self) -> None:
        shown = r"\u001b[2J\u001b]0;title\u0007a\u000db\u0008\u009b1m\u202e" + "\n\tend\n"
        self.assertEqual(self.output("chat", "steering", "Hello"), shown)
        lines = self.output("chat", "steering", "Hello", "--json").removesuffix("\n").split("\n")
        self.assertTrue(all(line.isprintable() for line in lines), lines)
        deltas = (json.loads(line)["choices"][0]["delta"] for line in lines)
        self.assertEqual("".join(delta.get("content") or "" for delta in deltas), "".join(STEERING))
        self.assert_fails(self.millrace("chat", "generate", "\x1b[2Jrecall"), r"user: \\u001b\[2Jrecall")

    def test_errors_name_their_cause(self) -> None:
        for arguments, cause in [
            (["absent", "Hello"], 'no model "absent"'),
            (["generate:9", "Hello"], "version 9"),
            (["embed", "Hello"], "/v1/embeddings"),
            (["generate", "x" * POSITIONS], str(POSITIONS)),
            (["generate", "Hello", "--temperature", "3"], "temperature"),
            (["generate", "Hello", "--temperature", "nan"], "--temperature"),
        ]:
            with self.subTest(cause):
                self.assert_fails(self.millrace("chat", *arguments), cause)
        self.assert_fails(self.millrace("chat", "generate", stdin=b"\xff\x00\xfe"), "standard input")

    def test_a_model_that_cannot_chat_is_refused_before_anything_is_typed(self) -> None:
        for model, cause in ("absent", 'no model "absent"'), ("embed", "generate"):
            with self.subTest(model):
                self.assert_fails(self.converse(model, b""), cause)


class Bench(Commands):
    def bench(self, *arguments: str) -> Any:
        return json.loads(self.output("bench", *arguments, "--duration", "20ms", "--json"))

    def test_each_task_is_sent_text(self) -> None:
        for task in "embed", "rerank", "classify", "tag", "answer":
            with self.subTest(task):
                report = self.bench(task, "--texts", "3", "--text", "a mill")
                self.assertEqual(report["inputs"], [{"name": "text", "shape": [3]}])
                (measured,) = report["measurements"]
                self.assertGreater(measured["run_p50_seconds"], 0)
                self.assertNotIn("tokens_per_second", measured)
        table = self.output("bench", "embed", "--duration", "20ms")
        self.assertRegex(table, r"embed version 1, on 1 text of \d+ characters\n\n.*REQUESTS/S")

    def test_generation_is_counted_in_tokens(self) -> None:
        # The model would end its reply after four.
        report = self.bench("generate", "--text", "a", "--texts", "2", "--tokens", "7", "--concurrency", "1,3")
        self.assertEqual([measured["concurrency"] for measured in report["measurements"]], [1, 3])
        for measured in report["measurements"]:
            self.assertAlmostEqual(measured["tokens_per_second"] / measured["requests_per_second"], 2 * 7)
            self.assertLessEqual(measured["first_token_p50_seconds"], measured["p50_seconds"])
        table = self.output("bench", "generate", "--duration", "20ms")
        self.assertRegex(table, r"with 64 tokens for each\n\n.*TOKENS/S.*FIRST TOKEN")

    def test_a_step_of_generation_is_profiled(self) -> None:
        steps = self.bench("generate", "--texts", "2", "--tokens", "1", "--profile")["profile"]["steps"]
        self.assertIn("PagedAttention", [step["op"] for step in steps])

    def test_a_model_with_a_task_still_takes_tensors(self) -> None:
        for flags in ["--dims", "batch:2"], ["--profile"]:
            self.assertIn("input_ids", [each["name"] for each in self.bench("embed", *flags)["inputs"]])

    def test_errors_name_their_cause(self) -> None:
        for arguments, cause in [
            (["tensors", "--text", "a"], "takes no text"),
            (["embed", "--tokens", "4"], "--tokens is for a model that generates"),
            (["embed", "--text", "a", "--profile"], "--dims"),
            (["embed", "--text", "a " * POSITIONS], f"limit is {POSITIONS}"),
        ]:
            with self.subTest(cause):
                self.assert_fails(self.millrace("bench", *arguments, "--duration", "20ms"), cause)

    def test_it_does_not_claim_more_tokens_than_the_context_holds(self) -> None:
        ended = self.millrace("bench", "generate", "--tokens", str(POSITIONS), "--duration", "20ms")
        self.assert_fails(ended, "tokens")


class Greeting(unittest.TestCase):
    def replies(self, models: dict[str, Path], *flags: str) -> dict[str, Any]:
        """What each line of the start-up message prints when it is pasted into a shell."""
        server = Server("--device", "cpu", "--threads", "1", *flags, *named(models))
        self.addCleanup(server.close)
        server.start()
        self.assertNotIn(ADMIN_KEY, server.log())
        env = server.env | {"MILLRACE_ADMIN_KEY": ADMIN_KEY}
        lines = re.findall(r"^Try: (curl .*)", server.log(), re.MULTILINE)
        ended = (subprocess.run(line, shell=True, capture_output=True, env=env, timeout=PATIENCE) for line in lines)
        return dict(zip(models, (json.loads(each.stdout) for each in ended), strict=True))

    def test_the_line_for_each_task_works(self) -> None:
        replies = self.replies(one_for_each_task(), "--admin-key", ADMIN_KEY)
        self.assertEqual(len(replies["embed"]["data"]), 1)
        self.assertEqual(len(replies["rerank"]["results"]), 2)
        self.assertIn(replies["classify"][0][0]["label"], ["no", "yes"])
        self.assertIn(replies["tag"][0]["entity_group"], ["PER", "LOC"])
        self.assertIn(replies["answer"]["answer"], "Water turns the mill.")
        self.assertEqual(replies["generate"]["choices"][0]["message"]["content"], "".join(REPLY))

    def test_the_line_works_for_a_model_with_no_chat_template(self) -> None:
        reply = self.replies({"base": write_llama(new_folder(), REPLY, chat_template=None)})["base"]
        self.assertNotIn("error", reply)
        self.assertEqual(reply["choices"][0]["text"], "".join(REPLY))


class Hub(ThreadingHTTPServer):
    """Serves `files` as the repository acme/bert, and fails for those that are `down`."""

    def __init__(self, files: dict[str, bytes]) -> None:
        super().__init__(("127.0.0.1", 0), HubRequest)
        self.files = files
        self.down: set[str] = set()
        self.asked: list[str] = []


class HubRequest(BaseHTTPRequestHandler):
    server: Hub

    def do_GET(self) -> None:
        name = self.path.removeprefix("/acme/bert/resolve/main/")
        self.server.asked.append(name)
        status = 503 if name in self.server.down else 200 if name in self.server.files else 404
        body = self.server.files[name] if status == 200 else b""
        self.send_response(status)
        self.send_header("X-Repo-Commit", "c0" * 20)
        self.send_header("Content-Length", str(len(body)))
        if status == 404:
            self.send_header("X-Error-Code", "EntryNotFound")
        if status == 503:
            # Longer than anyone waits, so that no test does.
            self.send_header("Retry-After", "86400")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass


class OnnxFromTheHub(unittest.TestCase):
    VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "water", "mill"]
    TABLE = np.random.default_rng(0).normal(size=(len(VOCABULARY), 4)).astype(np.float32)

    def setUp(self) -> None:
        """The model looks each token up in the table. Its modules take the largest of each column, and normalise."""
        graph = helper.make_graph(
            [helper.make_node("Gather", ["table", "input_ids"], ["last_hidden_state"])],
            "lookup",
            [helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"])],
            [helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, ["batch", "sequence", 4])],
            [numpy_helper.from_array(self.TABLE, "table")],
        )
        modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
        described = {
            "config.json": {"model_type": "bert"},
            "modules.json": [
                {"path": path, "type": f"sentence_transformers.models.{it}"} for it, path in modules.items()
            ],
            "1_Pooling/config.json": {"pooling_mode_max_tokens": True, "pooling_mode_mean_tokens": False},
        }
        self.descriptions = {name: json.dumps(content).encode() for name, content in described.items()}
        self.descriptions["vocab.txt"] = "\n".join(self.VOCABULARY).encode()
        program = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
        self.hub = Hub(self.descriptions | {"onnx/model.onnx": program, "README.md": b"A model."})
        self.addCleanup(self.hub.server_close)
        threading.Thread(target=self.hub.serve_forever, args=[0.01]).start()
        self.addCleanup(self.hub.shutdown)
        self.home = new_folder()

    def serve(self, path: str = "/onnx/model.onnx", **variables: str) -> Server:
        server = Server("--device", "cpu", "--threads", "1", f"m=hf://acme/bert{path}")
        self.addCleanup(server.close)
        # A developer's own token and cache stay out of it.
        theirs = ("HF_", "HUGGING", "TRANSFORMERS_")
        server.env = {name: value for name, value in server.env.items() if not name.startswith(theirs)}
        server.env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.hub.server_port}", "HF_HOME": str(self.home)} | variables
        server.start()
        return server

    def version(self, server: Server) -> Any:
        return server.request("GET", "/v1/models/m/versions/latest").json()

    def assert_embeds(self, server: Server) -> None:
        reply = call(server, "POST", "/v1/embeddings", {"model": "m", "input": "Water mill"}).json()
        want = self.TABLE[[2, 5, 6, 3]].max(axis=0)
        assert_close(np.array(reply["data"][0]["embedding"], np.float32), want / np.linalg.norm(want), 1e-6, "pooled")

    def test_it_brings_its_tokeniser_and_modules(self) -> None:
        for path in "/onnx/model.onnx", "":
            with self.subTest(path):
                self.home = new_folder()
                server = self.serve(path)
                self.assertCountEqual([file["name"] for file in self.version(server)["files"]], self.descriptions)
                self.assert_embeds(server)

    def test_the_cache_is_enough_afterwards(self) -> None:
        self.serve().stop()
        self.hub.asked.clear()
        self.assert_embeds(self.serve(HF_HUB_OFFLINE="1"))
        self.assertEqual(self.hub.asked, [])
        self.hub.down = set(self.hub.files)
        self.assert_embeds(self.serve())

    def test_it_takes_all_of_them_or_none(self) -> None:
        self.hub.down = {"1_Pooling/config.json"}
        server = self.serve()
        self.assertIn("going without the tokeniser", server.log())
        self.assertEqual((self.version(server)["task"], self.version(server)["files"]), (None, []))
        server.stop()
        self.hub.down = set()
        server.start()
        self.assert_embeds(server)

    def test_half_a_download_gives_no_other_vectors_offline(self) -> None:
        self.hub.files["tokenizer.json"] = self.tokenizer()
        self.hub.down = {"modules.json"}
        self.serve().stop()
        self.assertIsNone(self.version(self.serve(HF_HUB_OFFLINE="1"))["task"])

    def tokenizer(self) -> bytes:
        vocabulary = {token: number for number, token in enumerate(self.VOCABULARY)}
        model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": "[UNK]"}
        return json.dumps({"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}).encode()
