"""The installed wheel: its files, and its client against its server. tests/wheel/run installs it."""

import contextlib
import importlib.metadata
import io
import json
import os
import pickle
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import unittest
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import millrace
import ml_dtypes
import numpy as np
from client import Server
from plain_checkpoints import write_bert
from served import ADMIN_KEY, EXTREMES, ROOT, STATE, bearer, call, echo, floats, program, running_sum, times


def onnx_with_external_data(file: str) -> bytes:
    """`y = x * k`, where `k` is two floats in that file. The numbers are those of the fields in onnx.proto."""

    def message(*fields: tuple[int, int | str | bytes]) -> bytes:
        encoded = b""
        for number, value in fields:
            value = value.encode() if isinstance(value, str) else value
            encoded += bytes([number << 3, value] if isinstance(value, int) else [number << 3 | 2, len(value), *value])
        return encoded

    two_floats = message((1, message((1, 1), (2, message((1, message((1, 2))))))))
    k = message((1, 2), (2, 1), (8, "k"), (13, message((1, "location"), (2, file))), (14, 1))
    node = message((1, "x"), (1, "k"), (2, "y"), (4, "Mul"))
    x, y = (message((1, name), (2, two_floats)) for name in "xy")
    return message((1, 8), (7, message((1, node), (5, k), (11, x), (12, y))), (8, message((2, 17))))


@contextlib.contextmanager
def impatient_proxy(address: str) -> Iterator[tuple[str, bytearray]]:
    """Gives the URL of a proxy that asks for an upload's 202 at once, and all that the server has sent through it."""
    host, port = address.split(":")
    replies = bytearray()

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            with socket.create_connection((host, int(port))) as server, ThreadPoolExecutor() as pool:
                pool.submit(self.pass_replies, server)
                with contextlib.suppress(ConnectionError):
                    while data := self.request.recv(1 << 16):
                        server.sendall(data.replace(b"respond-async, wait=", b"respond-async, none="))
                server.shutdown(socket.SHUT_RDWR)

        def pass_replies(self, server: socket.socket) -> None:
            while data := server.recv(1 << 16):
                replies.extend(data)
                self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        threading.Thread(target=proxy.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}", replies
        finally:
            proxy.shutdown()


class Files(unittest.TestCase):
    def test_the_command_is_the_binary_itself(self) -> None:
        binary = Path(sys.prefix, "bin/millrace")
        with binary.open("rb") as file:
            self.assertEqual(file.read(4), b"\x7fELF")
        version = subprocess.check_output([binary, "--version"], text=True)
        self.assertEqual(version.split(), ["millrace", importlib.metadata.version("millrace")])

    def test_it_has_its_types_and_licences(self) -> None:
        self.assertTrue(Path(millrace.__file__).is_relative_to(sys.prefix))
        files = {file.name: file for file in importlib.metadata.files("millrace") or ()}
        self.assertIn("py.typed", files)
        self.assertIn("Apache License", files["LICENSE"].read_text())
        self.assertRegex(files["THIRD-PARTY-LICENSES"].read_text(), r"(?m)^tokio .*: MIT$")


class WithServer(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)
        # A developer's own variables must not reach a test.
        kept = {name: value for name, value in os.environ.items() if name == "MILLRACE_BIN" or "MILLRACE" not in name}
        environment = mock.patch.dict(os.environ, kept, clear=True)
        environment.start()
        self.addCleanup(environment.stop)

    def start(self, *flags: str) -> Server:
        server = Server(*flags, env={"MILLRACE_ADMIN_KEY": ADMIN_KEY})
        self.addCleanup(server.close)
        server.start()
        return server

    def connect(self, url: str | None = None, **options: Any) -> millrace.Client:
        client = millrace.Client(url, **options)
        self.addCleanup(client.close)
        return client

    def file(self, content: bytes, name: str = "program.json") -> Path:
        (self.folder / name).write_bytes(content)
        return self.folder / name

    def fails(self, code: str | None, words: str, function: Callable[..., object], *arguments: Any) -> millrace.Error:
        with self.assertRaisesRegex(millrace.Error, words) as caught:
            function(*arguments)
        self.assertEqual(caught.exception.code, code)
        return caught.exception


class Calls(WithServer):
    def setUp(self) -> None:
        super().setUp()
        self.server = self.start()
        self.url = f"http://{self.server.address}"
        self.client = self.connect(self.url, key=ADMIN_KEY)

    def test_every_datatype_comes_back_whole(self) -> None:
        arrays = EXTREMES | {"BF16": np.array([0.1, -3e38, np.inf], ml_dtypes.bfloat16)}
        inputs = {name: (name, [f"n_{name}"]) for name in arrays}
        self.client.push("all", self.file(program(inputs, *(("Identity", [name], name.lower()) for name in arrays))))
        for sent in (arrays, {name: array[:0] for name, array in arrays.items()}):
            outputs = self.client.infer("all", sent)
            for name, want in sent.items():
                with self.subTest(name):
                    got = outputs[name.lower()]
                    self.assertEqual((got.dtype, repr(got.tolist())), (want.dtype, repr(want.tolist())))
                    self.assertTrue(got.flags.writeable and got.flags.aligned)
        self.assertEqual(list(self.client.infer("all", {"BOOL": [True]}, outputs=["bool"])), ["bool"])

    def test_any_layout_is_sent_in_row_order(self) -> None:
        self.client.push("grid", self.file(echo("FP32", ("n", "m"))))
        grid = np.arange(12, dtype=np.float32).reshape(3, 4)
        for x in (grid.T, grid[::-1, ::2], grid.astype(">f4")):
            self.assertEqual(self.client.infer("grid", {"x": x})["y"].tolist(), x.tolist())
        self.client.push("scalar", self.file(echo("FP32", ())))
        self.assertEqual(self.client.infer("scalar", {"x": np.float32(2)})["y"].tolist(), 2)
        self.client.push("text", self.file(echo("BYTES", ("n", "m"))))
        words = self.client.infer("text", {"x": np.array([["a", "字"], ["c", ""]]).T})["y"]
        self.assertEqual(words.tolist(), [[b"a", b"c"], ["字".encode(), b""]])
        self.assertEqual(self.client.infer("text", {"x": [[b"\xff\0"]]})["y"].tolist(), [[b"\xff\0"]])
        for wrong in (np.array([1j]), np.array([1], object)):
            self.assertRaisesRegex(TypeError, "input 'x'", self.client.infer, "text", {"x": wrong})

    def test_threads_share_a_client(self) -> None:
        self.client.push("double", self.file(times(2)))
        with ThreadPoolExecutor(8) as pool:
            answers = pool.map(lambda x: self.client.infer("double", {"x": floats(x)})["y"][0], range(64))
            self.assertEqual(list(answers), list(range(0, 128, 2)))

    def test_settings_and_parameters_reach_the_server(self) -> None:
        os.environ["MILLRACE_SET"] = "max_queue=7"
        version = self.client.push("sum", self.file(running_sum()), settings={"state": STATE, "max_queue": 9})
        self.assertEqual((version.settings["max_queue"], version), (9, self.client.version("sum")))
        self.assertEqual(version.inputs, [millrace.TensorInfo("x", "FP32", [1], False)])
        for is_first, total in ((True, 2), (False, 4)):
            parameters = {"sequence_id": 5, "sequence_start": is_first}
            self.assertEqual(self.client.infer("sum", {"x": floats(2)}, parameters=parameters)["y"][0], total)

    def test_external_data_and_checkpoints_go_with_their_programs(self) -> None:
        self.file(floats(2, 3).tobytes(), "k.bin")
        self.assertEqual(
            self.client.push("onnx", self.file(onnx_with_external_data("k.bin"), "m.onnx")).files, ["k.bin"]
        )
        self.assertEqual(self.client.infer("onnx", {"x": floats(5, 5)})["y"].tolist(), [10, 15])
        version = self.client.push("bert", write_bert(self.folder / "bert"))
        self.assertEqual((version.task, version.files), ("embed", ["model.safetensors", "vocab.txt"]))

    def test_an_upload_draws_a_bar_only_if_it_is_wanted(self) -> None:
        for progress in (True, False, None):
            with contextlib.redirect_stderr(io.StringIO()) as drawn:
                self.client.push(f"bar-{progress}", self.file(times(2)), progress=progress)
            self.assertRegex(
                drawn.getvalue(), r"\AUploading bar-True [^\x1b\n]* B/[^\x1b\n]*\r +\r\Z" if progress else r"\A\Z"
            )

    def test_an_upload_is_followed_after_a_202(self) -> None:
        with impatient_proxy(self.server.address) as (url, replies):
            client = self.connect(url, key=ADMIN_KEY)
            self.assertEqual(client.push("bert", write_bert(self.folder / "bert")).version, 1)
            unknown = self.file(program({"x": ("FP32", [1])}, ("Levitate", ["x"], "y")))
            self.assertRaisesRegex(millrace.Error, "Levitate", client.push, "unknown", unknown)
        self.assertIn(b" 202 Accepted", replies)

    def test_the_manuals_example_runs(self) -> None:
        os.environ.update(MILLRACE_URL=self.url, MILLRACE_KEY=ADMIN_KEY)
        (self.folder / "examples").symlink_to(ROOT / "examples")
        example = (ROOT / "docs/sdks.md").read_text().split("```python\n")[1].split("```")[0]
        said = subprocess.check_output([sys.executable, "-c", example], cwd=self.folder, text=True)
        self.assertEqual(said, "[7] 1\n")

    def test_a_rollout(self) -> None:
        def answering(version: int | None = None) -> int:
            outputs = self.client.infer("m", {"x": floats(1)}, version=version)
            self.assertEqual(outputs["y"][0], outputs.version)
            return outputs.version

        self.client.push("m", self.file(times(1)))
        self.fails(None, "no version before 1", self.client.rollback, "m")
        self.assertEqual([self.client.push("m", self.file(times(k))).version for k in (2, 3, 3)], [2, 3, 3])
        self.assertEqual((answering(), answering(1)), (3, 1))
        self.assertEqual((self.client.rollback("m").weights, answering()), ({2: 100}, 2))
        self.assertEqual(self.client.set_traffic("m", {1: 50, 3: 50}), millrace.Model("m", [1, 2, 3], {1: 50, 3: 50}))
        self.assertEqual({answering() for _ in range(40)}, {1, 3})
        self.fails("conflict", "traffic", self.client.delete_version, "m", 3)
        self.assertEqual((self.client.rollback("m").weights, answering()), ({1: 100}, 1))
        self.assertEqual(self.client.rollback("m", 2), self.client.model("m"))
        self.client.set_traffic("m", {})
        self.client.delete_version("m", 3)
        self.assertEqual((self.client.models(), answering()), ([millrace.Model("m", [1, 2], {})], 2))
        self.client.delete_model("m")
        self.assertEqual(self.client.models(), [])

    def test_errors_have_the_servers_code_and_message(self) -> None:
        self.client.push("m", self.file(times(1)))
        error = self.fails("invalid_request", "FP32", self.client.infer, "m", {"x": [1.0]})
        self.assertEqual(vars(pickle.loads(pickle.dumps(error))), vars(error))
        self.fails("not_found", "absent", self.client.model, "absent")
        self.fails("invalid_request", "name", self.client.delete_model, "m/versions/1")
        self.fails(None, r"\Acannot push absent.onnx: No such file", self.client.push, "m", "absent.onnx")
        self.fails(None, r"\Ainvalid value '-m=", self.client.push, "-m", self.file(times(1)))
        self.fails(None, "check the URL", self.connect(f"{self.url}/docs?", key=ADMIN_KEY).models)
        self.server.stop()
        self.fails(None, "refused; start `millrace serve`", self.client.models)

    def test_the_binary_passes_on_the_servers_code(self) -> None:
        self.fails("not_found", "absent", self.client.rollback, "absent")
        self.fails("invalid_program", "cannot push", self.client.push, "m", self.file(b"{}"))
        self.fails("unauthenticated", "key", self.connect(self.url).push, "m", self.file(times(1)))

    def test_keys_and_their_limits(self) -> None:
        path = self.file(times(1))
        for client in (self.connect(self.url), self.connect(self.url, key="wrong")):
            self.fails("unauthenticated", "key", client.models)
            # The server refuses this before it has all been sent.
            self.fails("unauthenticated", "key", client.infer, "m", {"x": np.zeros(8 << 20, np.float32)})
            self.assertRaisesRegex(millrace.Error, "key", client.push, "m", path)
        self.assertRaisesRegex(ValueError, "one line", millrace.Client, self.url, key="two\nlines")
        self.client.push("m", path)
        wanted = {"name": "slow", "role": "infer", "limits": {"requests_per_minute": 1}}
        key = json.loads(call(self.server, "POST", "/v1/keys", wanted, bearer(ADMIN_KEY)).body)["key"]
        os.environ.update(MILLRACE_URL=self.url, MILLRACE_KEY_FILE=str(self.file(f"{key}\n".encode(), "key")))
        client = self.connect()
        error = self.fails("overloaded", "requests_per_minute", lambda: [client.model("m") for _ in range(9)])
        self.assertIn(error.retry_after, range(1, 61))


class Tls(WithServer):
    def test_only_the_named_authority_is_trusted(self) -> None:
        new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        authority = "-addext keyUsage=critical,keyCertSign"
        extensions = "subjectAltName=IP:127.0.0.1\nauthorityKeyIdentifier=keyid\n"
        self.file(extensions.encode(), "extensions")
        for arguments in (
            f"{new} {authority} -subj /CN=ours -keyout ca.key -out ca.pem",
            f"{new} {authority} -subj /CN=other -keyout other.key -out other.pem",
            f"{new.replace('-x509', '-new')} -subj /CN=server -keyout key.pem -out request.pem",
            "x509 -req -in request.pem -CA ca.pem -CAkey ca.key -set_serial 1 -extfile extensions -out cert.pem",
        ):
            subprocess.run(["openssl", *arguments.split()], cwd=self.folder, check=True, capture_output=True)
        server = self.start(f"--tls-cert={self.folder}/cert.pem", f"--tls-key={self.folder}/key.pem")
        url, path = f"https://{server.address}", self.file(times(2))

        client = self.connect(url, key=ADMIN_KEY, tls_ca=self.folder / "ca.pem")
        client.push("m", path)
        self.assertEqual(client.infer("m", {"x": floats(3)})["y"].tolist(), [6])
        for tls_ca in (None, self.folder / "other.pem"):
            wary = self.connect(url, key=ADMIN_KEY, tls_ca=tls_ca)
            self.fails(None, "authority as tls_ca", wary.models)
            self.fails(None, "authority", wary.push, "m", path)
        os.environ["MILLRACE_TLS_CA"] = str(self.folder / "ca.pem")
        self.assertEqual(len(self.connect(url, key=ADMIN_KEY).models()), 1)
        self.fails(None, "mismatch", self.connect(url.replace("127.0.0.1", "localhost")).models)
        self.assertRaisesRegex(ValueError, "PEM", millrace.Client, url, tls_ca=path)
        self.assertRaisesRegex(ValueError, "https://", millrace.Client, server.address)
