"""The image and the Compose files, on a real engine. tests/docker/run builds the images."""

import json
import os
import subprocess
import tempfile
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from constant_load import Question, constant_load
from plain_checkpoints import write_bert, write_llama
from project import PAUSE, Project, run
from waiting import PATIENCE, eventually

SEVEN = [1, 1, 1, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0, 1, 0]
NODES = [f"{part}-{number}" for part in ("server", "sidecar") for number in (1, 2, 3)]

# Two layers, which the compiler splits. Small whole numbers keep every sum exact, in any order.
WIDTH, HIDDEN = 96, 384
UP = [[(row * 7 + column * 3) % 5 - 2 for column in range(HIDDEN)] for row in range(WIDTH)]
DOWN = [[(row * 5 + column) % 7 - 3 for column in range(WIDTH)] for row in range(HIDDEN)]
X = [index % 4 for index in range(WIDTH)]
LAYERS = {
    "inputs": [{"name": "x", "datatype": "FP32", "shape": ["batch", WIDTH]}],
    "constants": [
        {"name": "up", "datatype": "FP32", "shape": [WIDTH, HIDDEN], "data": UP},
        {"name": "down", "datatype": "FP32", "shape": [HIDDEN, WIDTH], "data": DOWN},
    ],
    "ops": [
        {"op": "MatMul", "inputs": ["x", "up"], "outputs": ["raised"]},
        {"op": "Relu", "inputs": ["raised"], "outputs": ["hidden"]},
        {"op": "MatMul", "inputs": ["hidden", "down"], "outputs": ["y"]},
    ],
    "outputs": ["y"],
}

SUMS = {
    "inputs": [{"name": name, "datatype": "FP32", "shape": [1]} for name in ("x", "past")],
    "ops": [
        {"op": "Add", "inputs": ["past", "x"], "outputs": ["present"]},
        {"op": "Identity", "inputs": ["present"], "outputs": ["y"]},
    ],
    "outputs": ["y", "present"],
}


def product(row: list[int], matrix: list[list[int]]) -> list[int]:
    return [sum(a * b for a, b in zip(row, column, strict=True)) for column in zip(*matrix, strict=True)]


def request(name: str, shape: list[int], data: list[int], **parameters: int) -> str:
    inputs = [{"name": name, "datatype": "FP32", "shape": shape, "data": data}]
    return json.dumps({"inputs": inputs, "parameters": parameters})


@contextmanager
def running(name: str, *flags: str) -> Iterator[Project]:
    project = Project(name, *flags)
    try:
        project.up()
        yield project
    except BaseException:
        print(project.compose("logs", "--tail=30"))
        raise
    finally:
        project.compose("down", "--volumes", "--timeout=1")


class Compose(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def upload_digits(self, project: Project) -> None:
        project.json("/v1/models/digits/versions", "--data-binary", "@examples/digits.json")

    def assert_reads_digits(self, project: Project) -> None:
        reply = project.json("/v2/models/digits/infer", "-d", request("pixels", [1, 5, 3], SEVEN))
        self.assertEqual(reply["outputs"][0]["data"], [7])

    def sharded_model_answers(self, project: Project) -> bool:
        status, text = project.curl("/v2/models/layers/infer", "-d", request("x", [1, WIDTH], X))
        # The gateway's own 502 and 504 are for a request that was on its way to a server as that died.
        self.assertIn(status, (200, 502, 503, 504), text)
        if status == 200:
            want = product([max(0, each) for each in product(X, UP)], DOWN)
            self.assertEqual(json.loads(text)["outputs"][0]["data"], want)
        return status == 200

    def await_nodes(self, project: Project, count: int) -> None:
        def listed() -> bool:
            status, text = project.curl("/v1/nodes")
            return status == 200 and [bool(node["sidecar"]) for node in json.loads(text)["nodes"]] == [True] * count

        eventually(listed, f"{count} nodes are live", PAUSE)

    def test_one_server_keeps_its_models_and_its_generated_key(self) -> None:
        with running("single") as project:
            self.assertRegex(project.key, "^[0-9a-f]{64}$")
            self.upload_digits(project)
            self.assert_reads_digits(project)
            self.assertIn("<title>Millrace</title>", project.curl("/")[1])
            eventually(lambda: project.is_healthy("server"), "the health check passes", PAUSE)
            server = project.inspect("server")
            self.assertEqual(server["Config"]["User"], "65532:65532")
            self.assertNotIn(project.key, json.dumps(server) + project.compose("logs"))

            generated, project.key = project.key, "a guess"
            self.assertEqual(project.curl("/v1/models")[0], 401)
            project.compose("stop")
            self.assertEqual(project.inspect("server")["State"]["ExitCode"], 0)

            # An engine that restarts brings containers back in any order.
            run("docker", "start", server["Id"])
            eventually(lambda: "--database-wait" in project.compose("logs", "server"), "the server waits", PAUSE)
            project.up()
            self.assertEqual((project.key, project.inspect("server")["RestartCount"]), (generated, 0))
            self.assert_reads_digits(project)

            project.env["MILLRACE_ADMIN_KEY"] = "a-key-of-the-operator's-own"
            project.compose("down")
            project.use_new_certificate(self.folder)
            project.up()
            self.assertEqual(project.key, project.env["MILLRACE_ADMIN_KEY"])
            self.assert_reads_digits(project)
            project.use_new_certificate(self.folder)
            project.compose("run", "--rm", "secrets")
            eventually(lambda: project.curl("/v1/models")[0] == 200, "the new certificate is served", PAUSE)
            eventually(lambda: project.is_healthy("server"), "the health check passes with TLS", PAUSE)
            project.env["MILLRACE_TLS_KEY"] = project.env["MILLRACE_TLS_CERT"]
            with self.assertRaisesRegex(AssertionError, "MILLRACE_TLS_KEY its key"):
                project.compose("run", "--rm", "secrets")

    def test_a_cluster_shards_a_model_and_survives_a_kill_and_restarts(self) -> None:
        with running("cluster", "--profile", "cluster") as project:
            self.await_nodes(project, 3)
            for service in ["postgres", *NODES]:
                (network,) = project.inspect(service)["NetworkSettings"]["Networks"]
                self.assertEqual(run("docker", "network", "inspect", "-f", "{{.Internal}}", network), "true")
            self.upload_digits(project)
            form = ["-F", "program=@-", "-F", 'settings={"ranks": 3}']
            project.json("/v1/models/layers/versions", *form, body=json.dumps(LAYERS))
            plan = project.json("/v1/models/layers/versions/1/plan")
            self.assertIn("AllReduce", [step["op"] for step in plan["steps"]])
            eventually(lambda: self.sharded_model_answers(project), "the sharded model answers", PAUSE)
            self.assert_gateway_routes(project)

            project.compose("kill", "server-2", "sidecar-2")
            self.await_nodes(project, 2)
            self.assertFalse(self.sharded_model_answers(project))
            for _ in range(6):
                self.assert_reads_digits(project)
            project.up()
            eventually(lambda: self.sharded_model_answers(project), "the group forms again", PAUSE)

            project.compose("stop")
            self.assertEqual([project.inspect(node)["State"]["ExitCode"] for node in NODES], [0] * len(NODES))
            project.compose("down")
            project.use_new_certificate(self.folder)
            project.up()
            self.assertEqual([model["name"] for model in project.json("/v1/models")["models"]], ["digits", "layers"])
            self.assert_reads_digits(project)
            eventually(lambda: self.sharded_model_answers(project), "the sharded model answers after a restart", PAUSE)
            self.assert_gateway_routes(project)
            self.assert_no_request_fails_in_a_rolling_restart(project)

            project.use_new_certificate(self.folder)
            project.follow_manual("Renewing the certificate")
            eventually(lambda: project.curl("/v1/models")[0] == 200, "the new certificate is served", PAUSE)

    def assert_no_request_fails_in_a_rolling_restart(self, project: Project) -> None:
        # Two ranks leave a node to spare.
        project.json("/v1/models/layers/versions", "-F", "from=1", "-F", 'settings={"ranks": 2}')
        words = ["Water", " turns", " the", " wheel"]
        for folder in write_bert(self.folder / "embed"), write_llama(self.folder / "chat", words):
            parts = [f"-F{'program' if file.name == 'config.json' else 'file'}=@{file}" for file in folder.iterdir()]
            project.json(f"/v1/models/{folder.name}/versions", *parts)
        chat = {"model": "chat", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
        # So that a stream is nearly always in flight when its server is stopped.
        long_chat = chat | {"ignore_eos": True, "max_tokens": 200}
        embed = json.dumps({"model": "embed", "input": ["water", "flour"]})
        questions = [
            Question("/v1/chat/completions", json.dumps(chat), {}),
            Question("/v1/chat/completions", json.dumps(long_chat), {"Affinity": "one conversation"}),
            Question("/v1/embeddings", embed, {}),
            Question("/v1/embeddings", embed, {}, keeps_alive=False),
            Question("/v2/models/layers/versions/2/infer", request("x", [1, WIDTH], X), {}),
        ]
        before = {project.inspect(node)["Id"] for node in NODES}
        with constant_load(project, questions) as (said, _, vectors, *_):
            self.assertEqual(said, "".join(words))
            self.assertEqual([len(vector["embedding"]) for vector in vectors], [16, 16])
            project.follow_manual("A rolling restart")
            self.await_nodes(project, 3)
        self.assertFalse(before & {project.inspect(node)["Id"] for node in NODES})

    def assert_gateway_routes(self, project: Project) -> None:
        def servers(*flags: str) -> int:
            lines = (line for _ in range(6) for line in project.curl("/metrics", *flags)[1].splitlines())
            return len({line for line in lines if line.startswith("millrace_start_time_seconds")})

        eventually(lambda: servers() == 3, "requests take turns", PAUSE)
        self.assertEqual(servers("-H", "Affinity: one sequence"), 1)
        form = ["-F", "program=@-", "-F", 'settings={"state": [{"input": "past", "output": "present"}]}']
        project.json("/v1/models/sums/versions", *form, body=json.dumps(SUMS))
        for step in range(1, 7):
            body = request("x", [1], [1], sequence_id=1, sequence_start=step == 1)
            self.assertEqual(project.json("/v2/models/sums/infer", "-d", body)["outputs"][0]["data"], [step])
        self.assertEqual(project.curl("/v1/models/sums", "-X", "DELETE")[0], 204)
        grpc = ["--http2-prior-knowledge", "-H", "Content-Type: application/grpc", "--data-binary", "@-"]
        reply = project.curl("/inference.GRPCInferenceService/ServerLive", *grpc, body="\0" * 5)
        self.assertEqual(reply, (200, "\0\0\0\0\2\x08\1"))

    def test_the_gpu_override_merges(self) -> None:
        for profile, names in ("single", ["server"]), ("cluster", NODES):
            project = Project("gpu", "-f", "compose.yaml", "-f", "compose.gpu.yaml", "--profile", profile)
            merged = yaml.safe_load(project.compose("config"))["services"]
            services = [merged[name] for name in names]
            self.assertEqual({service["image"] for service in services}, {f"{project.name}:cuda"})
            self.assertEqual([service["build"]["target"] for service in services if "build" in service], ["cuda"])
            for server in (merged[name] for name in names if name.startswith("server")):
                self.assertEqual(server["deploy"]["resources"]["reservations"]["devices"][0]["driver"], "nvidia")

    def test_the_port_stays_on_loopback_without_the_settings_file(self) -> None:
        with tempfile.NamedTemporaryFile() as empty:
            project = Project("bare", "--env-file", empty.name, "--profile", "single")
            del project.env["MILLRACE_PUBLISH"]
            server = yaml.safe_load(project.compose("config"))["services"]["server"]
        self.assertIn("127.0.0.1", str(server["ports"]))

    def test_a_missing_secret_or_an_unwritable_volume_is_named(self) -> None:
        anonymous = ["-e", "MILLRACE_ALLOW_ANONYMOUS=1"]
        for flags, naming in [
            ([], "--admin-key"),
            (["-e", "MILLRACE_ADMIN_KEY_FILE=/secrets/absent"], "MILLRACE_ADMIN_KEY_FILE /secrets/absent"),
            ([*anonymous, "--tmpfs", "/data:ro"], "--data-dir /data"),
            ([*anonymous, "--user", "1234"], "--data-dir /data"),
        ]:
            command = ["docker", "run", "--rm", "--network=none", *flags, f"{os.environ['MILLRACE_IMAGE']}:cpu"]
            done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
            self.assertEqual(done.returncode, 1, done.stderr)
            self.assertIn(naming, done.stderr)
