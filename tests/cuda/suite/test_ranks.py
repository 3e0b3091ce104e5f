"""Models with two ranks, on servers that have GPUs and sidecars."""

import os
import re
import signal
import subprocess
import tempfile
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import networks
import numpy as np
from client import DATATYPES, Tensors
from comparison import ON_STANDIN, Comparison, Gpu, Pair, needs_standin
from graph import Graph, ints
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


def stack(layers: int) -> bytes:
    """The compiler splits it, with an all-reduce for each layer."""
    g = Graph()
    x = g("Gather", g.weights(networks.VOCABULARY, networks.WIDTH), g.input("ids", ["batch", "sequence"], "int64"))
    for _ in range(layers):
        x = networks.layer_norm(g, g("Add", x, networks.feed_forward(g, x)))
    return g.program(x)


def tokens(length: int, seed: int = 0) -> Tensors:
    return {"ids": networks.text(1, length, seed)["ids"]}


@unittest.skipUnless(DATABASE, "several ranks need a Postgres database, which TEST_RANKS_DATABASE_URL names")
class TwoRanks(Comparison):
    def cluster(self, second_lacks: str = "", gpus_of_one_node: int = 0) -> list[Gpu]:
        flags = ["--database-url", DATABASE, "--cluster-secret", uuid.uuid4().hex]
        self.nodes = []
        env = {"STANDIN_DEVICES": str(gpus_of_one_node or 1)}
        for without in [""] if gpus_of_one_node else ["", second_lacks]:
            self.nodes.append(self.gpu(*flags, "--sidecar", self.sidecar(*flags), without=without, env=env))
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

    def warm(self, layers: int = 2) -> Pair:
        """A model whose next run of five tokens replays."""
        pair = self.sharded(stack(layers))
        for seed in range(4):
            pair.check(tokens(5, seed))
        return pair

    def calls_for(self, pair: Pair, inputs: Tensors, *names: str) -> list[list[int]]:
        """By node, how often one request makes each call."""

        def counts() -> Any:
            return np.array([[len(node.calls(name)) for name in names] for node in self.nodes])

        before = counts()
        pair.check(inputs)
        return list((counts() - before).tolist())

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

    def test_sizes_that_differ_or_depend_on_data_are_checked(self) -> None:
        first, _ = self.cluster()

        def sum_of_rows(depends_on_data: bool) -> str:
            g = Graph()
            x, rank = g.input("x", ["n", "m"]), g("Unsqueeze", g("Rank"), ints(0))
            end = g("Add", ints(2), g("Mul", rank, g.input("skew", [1], "int64")) if depends_on_data else rank)
            total = g("AllReduce", g("Exp", g("Slice", x, ints(0), end)))
            for op in g.ops:
                op["domain"] = "millrace" if op["op"] in ("Rank", "AllReduce") else ""
            return self.upload(g.program(g("Log", total)))

        fixed, late = sum_of_rows(False), sum_of_rows(True)
        for model, inputs in (fixed, X), (late, X | {"skew": ints(1)}):
            status, _, message = first.send(model, inputs).error()
            self.assertEqual(status, 400)
            self.assertRegex(message, r"AllReduce.*rank 0 has \[2, 6\], and rank 1 has \[3, 6\]")
        (got,) = first.infer(late, X | {"skew": ints(0)}).values()
        np.testing.assert_allclose(got, X["x"][:2] + np.log(2), rtol=1e-5)
        for _ in range(5):
            (again,) = first.infer(late, X | {"skew": ints(0)}).values()
            np.testing.assert_array_equal(again, got)
        # The sizes are checked even when the stage after them has a graph.
        self.assertTrue(not ON_STANDIN or first.calls("cuGraphLaunch"))
        self.assertEqual(first.send(late, X | {"skew": ints(1)}).status, 400)
        for model in fixed, late:
            devices = {step["device"] for step in first.plan(model)["steps"] if step["op"] == "AllReduce"}
            self.assertEqual(devices, {"cuda"})

    @needs_standin
    def test_nccl_carries_the_tensors_after_one_trial(self) -> None:
        nodes = self.cluster()
        model = self.upload(collective("AllReduce"))
        for _ in range(5):
            self.check_sum(model)
        self.assertEqual(self.logged("GPU tensors go through NCCL 2.28.0"), [1, 1])
        for node in nodes:
            self.assertEqual([call["count"] for call in node.calls("ncclAllReduce")], ["512", "24", "24", "24"])
            self.assertEqual(node.metric("millrace_collective_sent_bytes_total"), 0)
        nodes[0].request("DELETE", f"/v1/models/{model}")
        eventually(lambda: all(node.calls("ncclCommAborted") for node in nodes))

    @needs_standin
    def test_waits_do_not_grow_with_the_layers_and_a_warm_run_is_one_replay(self) -> None:
        self.cluster()
        names = "cuStreamSynchronize", "cuGraphLaunch", "cuLaunchKernel", "ncclAllReduce"
        for layers in 1, 4:
            pair = self.warm(layers)
            reductions = sum(step["op"] == "AllReduce" for step in self.nodes[0].plan(pair.on_gpu)["steps"])
            self.assertGreaterEqual(reductions, layers)
            for length in 5, 6:
                self.assertEqual(self.calls_for(pair, tokens(length, 9), *names), [[1, 1, 0, 0]] * 2)
            for waits, replays, _, calls in self.calls_for(pair, tokens(2), *names):
                self.assertEqual((waits, replays, calls), (1, 0, reductions))

    @needs_standin
    def test_if_one_rank_cannot_capture_none_replays_collectives(self) -> None:
        with self.cluster()[1].fault("capture"):
            pair = self.warm()
        self.assertTrue(all(calls >= 2 for (calls,) in self.calls_for(pair, tokens(5), "ncclAllReduce")))
        self.assertEqual((self.logged("out of CUDA graphs"), self.logged("epoch has ended")), ([0, 1], [0, 0]))

    @needs_standin
    def test_a_rank_that_fails_midway_fails_its_batch_and_not_the_group(self) -> None:
        nodes, pair = self.cluster(), self.warm()
        self.assertEqual(pair.send({"ids": np.array([[1, 2, 999, 4, 5]])}).error()[:2], (400, "execution_failed"))
        # Each is too long for the memory that the last left behind.
        for node, long in zip(nodes, [1000, 5000], strict=True):
            for fault, length, status in ("launch", 20, 500), ("out-of-memory", long, 413):
                with node.fault(fault):
                    self.assertEqual(pair.send(tokens(length)).status, status)
                pair.check(tokens(5))
        self.assertEqual((self.logged("through NCCL"), self.logged("epoch has ended")), ([1, 1], [0, 0]))

    @needs_standin
    def test_a_peer_that_dies_frees_a_rank_that_is_stuck_in_the_driver(self) -> None:
        (first, second), pair = self.cluster(), self.warm()
        replays = len(first.calls("cuGraphLaunch"))
        with ThreadPoolExecutor() as pool, first.fault("launch-blocks"):
            reply = pool.submit(pair.send, tokens(5))
            eventually(lambda: len(first.calls("cuGraphLaunch")) > replays)
            assert second.process
            second.process.kill()
            second.process.wait()
            self.assertEqual(reply.result().error()[:2], (503, "unavailable"))
            eventually(lambda: bool(first.calls("ncclCommAborted")))
        self.assertNotIn("did not finish", first.log())

    @needs_standin
    def test_the_gpus_of_one_node_form_groups_and_one_that_fails_leaves_them(self) -> None:
        (node,), pair = self.cluster(gpus_of_one_node=4), self.warm()
        requests = [tokens(5, seed) for seed in range(8)]

        def serves_until(words: str, count: int) -> bool:
            for inputs, reply in zip(requests, node.send_together(pair.on_gpu, requests), strict=True):
                pair.check(inputs, reply)
            return node.log().count(words) >= count

        eventually(lambda: serves_until("through NCCL", 4))
        self.assertTrue(node.calls("cuGraphLaunch"))
        self.assertEqual({call["captured"] for call in node.calls("ncclAllReduce")}, {"0"})
        for device, left in (1, 3), (2, 2):
            with node.fault(f"fatal-{device}"):
                eventually(partial(serves_until, f"cuda:{device} has failed, and leaves", 1))
            listed = [it for it in node.request("GET", "/v1/nodes").json()["nodes"] if it["sidecar"]]
            self.assertEqual([len(it["devices"]) for it in listed], [left])
        pair.check(requests[0])
        with node.fault("fatal-0"):
            self.assertEqual(pair.send(requests[0]).error()[:2], (503, "unavailable"))
        eventually(lambda: node.request("GET", f"/v2/models/{pair.on_gpu}/ready").status == 503)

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
        self.assertRegex(nodes[0].log() + nodes[1].log(), r"NCCL did not finish in \d+ s")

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
