"""Models with two ranks, each a server with one GPU and a sidecar."""

import os
import re
import signal
import subprocess
import tempfile
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import networks
import numpy as np
from client import DATATYPES, Tensors
from comparison import Comparison, Gpu, Pair, needs_standin
from graph import Graph
from waiting import eventually

DATABASE = os.environ.get("TEST_RANKS_DATABASE_URL", "")
STAGED = "staged through the ring"
X = {"x": np.arange(24, dtype=np.float32).reshape(4, 6)}


def collective(name: str, dtype: str = "float32", **attributes: Any) -> bytes:
    """Each rank's operand is `x` times one more than the rank. The results of all ranks are gathered."""
    g = Graph(dtype)
    factor = g("Add", g("Cast", g("Rank"), to=DATATYPES[dtype]), g.number(1))
    result = g("AllGather", g(name, g("Mul", g.input("x", ["n", "m"]), factor), **attributes))
    for op in g.ops:
        op["domain"] = "millrace" if op["op"] in ("Rank", "AllGather", name) else ""
    return g.program(result)


@unittest.skipUnless(DATABASE, "several ranks need a Postgres database, which TEST_RANKS_DATABASE_URL names")
class TwoRanks(Comparison):
    def cluster(self, second_lacks: str = "") -> list[Gpu]:
        flags = ["--database-url", DATABASE, "--cluster-secret", uuid.uuid4().hex]
        self.nodes = []
        for without in "", second_lacks:
            command = [os.environ["MILLRACE_BIN"], "sidecar", "--listen", "127.0.0.1:0", *flags]
            sidecar = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
            self.addCleanup(sidecar.communicate)
            self.addCleanup(sidecar.kill)
            assert sidecar.stdout
            address = sidecar.stdout.readline().split()[-1]
            self.nodes.append(self.gpu(*flags, "--sidecar", address, without=without))
        return self.nodes

    def upload(self, program: bytes, **settings: Any) -> str:
        first = self.nodes[0]
        model = first.upload(program, ranks=2, **settings)
        self.addCleanup(first.request, "DELETE", f"/v1/models/{model}")
        eventually(lambda: all(it.request("GET", f"/v2/models/{model}/ready").status == 200 for it in self.nodes))
        return model

    def sharded(self, program: bytes) -> Pair:
        return Pair(self.nodes[0], self.cpu, self.upload(program), self.cpu.upload(program), 1e-4)

    def check_sum(self, model: str) -> None:
        (got,) = self.nodes[0].infer(model, X).values()
        np.testing.assert_array_equal(got, np.tile(3 * X["x"], (2, 1)))

    def logged(self, words: str) -> list[int]:
        return [node.log().count(words) for node in self.nodes]

    def check_each_collective(self) -> None:
        def halves(x: Any, axis: int) -> Any:
            return np.split(x, 2, axis)

        x = X["x"]
        cases: list[tuple[str, str, dict[str, Any], list[Any], bool]] = [
            ("AllReduce", "float32", {}, [3 * x] * 2, True),
            ("AllReduce", "float16", {"reduction": "prod"}, [2 * x * x] * 2, True),
            ("AllReduce", "int64", {"reduction": "min"}, [x] * 2, True),
            ("AllReduce", "int64", {"reduction": "max"}, [2 * x] * 2, True),
            ("AllReduce", "float32", {"reduction": "mean"}, [1.5 * x] * 2, False),
            ("AllGather", "float32", {"axis": -1}, [np.hstack([x, 2 * x])] * 2, True),
            ("ReduceScatter", "float32", {"axis": 1}, halves(3 * x, 1), True),
            ("AllToAll", "float32", {"axis": 1}, [np.hstack([half, 2 * half]) for half in halves(x, 1)], True),
            ("Broadcast", "float32", {"root": 1}, [2 * x] * 2, True),
        ]
        for name, dtype, attributes, by_rank, is_on_gpu in cases:
            with self.subTest(name=name, dtype=dtype, **attributes):
                model = self.upload(collective(name, dtype, **attributes))
                (got,) = self.nodes[1].infer(model, {"x": x.astype(dtype)}).values()
                np.testing.assert_array_equal(got, np.vstack(by_rank))
                (empty,) = self.nodes[1].infer(model, {"x": x[:0].astype(dtype)}).values()
                self.assertEqual(empty.size, 0)
                step = next(step for step in self.nodes[0].plan(model)["steps"] if step["op"] == name)
                self.assertEqual(step["device"], "cuda" if is_on_gpu else "cpu")

    def check_two_transformers_under_load(self) -> None:
        pairs = [self.sharded(networks.transformer(causal=causal)) for causal in (False, True)]
        requests: list[Tensors] = [networks.text(1, 3 + turn % 3, turn) for turn in range(12)]
        requests[7]["ids"][0, 1] = networks.VOCABULARY
        pairs[0].check(requests[0])
        pairs[1].check(requests[0])
        with ThreadPoolExecutor() as pool:
            replies = pool.map(lambda node, pair: node.send_together(pair.on_gpu, requests), self.nodes, pairs)
        for pair, batch in zip(pairs, replies, strict=True):
            self.assertEqual(batch[7].error()[:2], (400, "execution_failed"))
            for inputs, reply in zip(requests[:7] + requests[8:], batch[:7] + batch[8:], strict=True):
                pair.check(inputs, reply)

    def test_answers(self) -> None:
        """Two servers on one real GPU are refused by NCCL, and so show the fallback."""
        nodes = self.cluster()
        self.check_two_transformers_under_load()
        self.check_each_collective()
        self.assertTrue(all(re.search(f"GPU tensors go through NCCL|{STAGED}", node.log()) for node in nodes))

    @needs_standin
    def test_nccl_carries_the_tensors_after_one_trial(self) -> None:
        nodes = self.cluster()
        model = self.upload(collective("AllReduce"))
        for _ in range(3):
            self.check_sum(model)
        self.assertEqual(self.logged("GPU tensors go through NCCL 2.28.0"), [1, 1])
        for node in nodes:
            self.assertEqual([call["count"] for call in node.calls("ncclAllReduce")], ["512", "24", "24", "24"])
            self.assertEqual(node.metric("millrace_collective_sent_bytes_total"), 0)
        nodes[0].request("DELETE", f"/v1/models/{model}")
        eventually(lambda: all(node.calls("ncclCommAbort") for node in nodes))

    @needs_standin
    def test_without_nccl_on_one_node_all_is_staged(self) -> None:
        first, second = self.cluster(second_lacks="nccl")
        self.check_two_transformers_under_load()
        self.check_each_collective()
        self.assertRegex(first.log(), STAGED + ".*cannot use NCCL")
        self.assertRegex(second.log(), STAGED + ".*libnccl.so has no ncclGetVersion")
        self.assertEqual(first.calls("ncclCommInitRankConfig"), [])

    @needs_standin
    def test_a_failed_start_or_trial_falls_back(self) -> None:
        nodes = self.cluster()
        for turn, (fault, why) in enumerate([("nccl-init", "gave error 2"), ("nccl-wrong-sum", "a wrong result")]):
            with nodes[turn].fault(fault):
                model = self.upload(collective("AllReduce"))
                self.check_sum(model)
                self.check_sum(model)
            self.assertEqual(self.logged(STAGED), [turn + 1] * 2)
            self.assertIn(why, nodes[turn].log())
            eventually(lambda: all(len(it.calls("ncclCommAbort")) == self.logged(STAGED)[0] for it in nodes))

    @needs_standin
    def test_the_watchdog_aborts_and_the_request_runs_again_in_a_new_group(self) -> None:
        nodes = self.cluster()
        for turn, (node, fault) in enumerate([(0, "nccl-error"), (1, "nccl-error"), (1, "nccl-hang")], start=1):
            model = self.upload(collective("AllReduce"))
            self.check_sum(model)
            with nodes[node].fault(fault):
                self.check_sum(model)
            # The new group's trial meets the same fault.
            self.assertEqual((self.logged("through NCCL"), self.logged(STAGED)), ([turn] * 2, [turn] * 2))
            eventually(lambda: all(len(it.calls("ncclCommAbort")) == 2 * self.logged(STAGED)[0] for it in nodes))
        self.assertIn("NCCL did not finish in 10 s", nodes[0].log() + nodes[1].log())

    @needs_standin
    def test_a_peer_that_dies_inside_nccl_frees_the_other(self) -> None:
        first, second = self.cluster()
        model = self.upload(collective("AllReduce"))
        self.check_sum(model)
        with second.fault("nccl-hang"), ThreadPoolExecutor() as pool:
            reply = pool.submit(first.send, model, X)
            eventually(lambda: all(len(node.calls("ncclAllReduce")) == 3 for node in self.nodes))
            assert second.process
            second.process.send_signal(signal.SIGKILL)
            second.process.wait()
            self.assertEqual(reply.result().error()[:2], (503, "unavailable"))
        eventually(lambda: bool(first.calls("ncclCommAbort")))
        self.assertNotIn("did not finish", first.log())


class OneMachine(unittest.TestCase):
    def test_nccl_passes_a_trial_of_each_collective(self) -> None:
        """The real library takes one GPU as a group of one."""
        program = Path(os.environ["MILLRACE_BIN"]).parent / "examples/try_nccl"
        with tempfile.TemporaryDirectory() as folder:
            env = os.environ | {"STANDIN_DEVICES": "3", "STANDIN_FAULTS": folder}
            trial = subprocess.run([program], env=env, capture_output=True, text=True, timeout=120)
        self.assertIn("passed every trial", trial.stdout, trial.stderr)
        self.assertNotIn("CUDA stand-in:", trial.stderr)
