"""Generation by checkpoints with several ranks, each a server with a sidecar: on CPUs, and on GPUs."""

import json
import os
import signal
import tempfile
import unittest
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
from client import Server
from comparison import Gpu, needs_standin
from generating import ENDLESS, Generating, asking, cached, send
from waiting import eventually

DATABASE = os.environ.get("TEST_RANKS_DATABASE_URL", "")
# On each of two ranks, a page then takes PAGE_BYTES.
DEEP = {"head_dim": 256, "num_attention_heads": 2, "num_key_value_heads": 2}
PAGE_BYTES = 64 << 10


def kill(server: Server) -> None:
    assert server.process
    server.process.kill()
    server.process.wait()


def resident(server: Server) -> float:
    return server.metric("millrace_resident_bytes", "cpu")


@unittest.skipUnless(DATABASE, "several ranks need a Postgres database, which TEST_RANKS_DATABASE_URL names")
class Ranks(Generating):
    device = "cpu"

    def cluster(self, *flags_of_each: list[str]) -> list[Gpu]:
        shared = ["--database-url", DATABASE, "--cluster-secret", uuid.uuid4().hex]
        self.nodes = []
        for flags in flags_of_each:
            self.nodes.append(self.gpu(*shared, "--sidecar", self.sidecar(*shared), *flags, device=self.device))
        return self.nodes

    def share(self, folder: Path, **settings: Any) -> str:
        model = self.publish(self.nodes[0], folder, ranks=2, **settings)
        self.addCleanup(self.delete, model)
        eventually(lambda: all(it.request("GET", f"/v2/models/{model}/ready").status == 200 for it in self.nodes))
        return model

    def delete(self, model: str) -> None:
        next(it for it in self.nodes if it.process and it.process.poll() is None).request(
            "DELETE", f"/v1/models/{model}"
        )

    def members(self) -> list[Gpu]:
        return [node for node in self.nodes if node.metric("millrace_collective_sent_bytes_total") > 0]


class OnCpus(Ranks):
    def test_any_node_answers_as_one_rank_does(self) -> None:
        nodes = self.cluster([], [], [])
        model = self.share(self.checkpoint(dtype="bfloat16", tie_word_embeddings=True))
        crowds = [[asking(model, seed, 3 + 20 * seed, 20) for seed in range(4)] for _ in nodes]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda node, bodies: self.check(node, *bodies), nodes, crowds))
        self.assertEqual(len(self.members()), 2)
        for node in nodes:
            self.assertEqual(cached(*self.check(node, asking(model, 3, 70, 3))), 48)
        ids = {"input_ids": np.array([[5, 6, 7]])}
        got, want = (server.infer(model, ids)["logits"] for server in (nodes[2], self.cpu))
        np.testing.assert_allclose(got, want, atol=1e-4)

        encoder = self.share(checkpoints.bert(Path(self.enterContext(tempfile.TemporaryDirectory()))))
        body = json.dumps({"model": encoder, "input": ["a mill", "by the river"]}).encode()
        replies = (server.exchange("POST", "/v1/embeddings", [(body, {})])[0] for server in (nodes[1], self.cpu))
        got, want = (np.array([item["embedding"] for item in reply.json()["data"]]) for reply in replies)
        np.testing.assert_allclose(got, want, atol=1e-4)

    def test_a_picture_is_embedded_as_on_one_rank(self) -> None:
        nodes, folder = self.cluster([], []), Path(self.enterContext(tempfile.TemporaryDirectory()))
        for checkpoint, sums in [
            (checkpoints.vision_transformer(folder / "vit", "vit"), 4),
            (checkpoints.vision_transformer(folder / "dinov2", "dinov2"), 4),
            (checkpoints.resnet(folder / "resnet"), 0),
        ]:
            with self.subTest(checkpoint.name):
                model = self.share(checkpoint)
                self.assertEqual([step["op"] for step in nodes[0].plan(model)["steps"]].count("AllReduce"), sums)
                got, want = (checkpoints.embed_picture(server, model) for server in (nodes[1], self.cpu))
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)

    def test_drafts_change_no_bit(self) -> None:
        node, folder = self.cluster([], [])[0], self.checkpoint()
        on, off = (self.share(folder, speculative_decoding=is_on) for is_on in (True, False))
        few = {"logit_bias": {40: 100, 41: 100}}
        got, want = (send(node, [asking(model, 0, 5, 60) | few])[0].json()["choices"] for model in (on, off))
        self.assertEqual(got, want)
        self.assertGreater(node.metric("millrace_accepted_tokens_total", on), 0)

    def test_a_crowd_spreads_over_groups_and_a_prefix_is_found(self) -> None:
        nodes = self.cluster([], [], [], [])
        model = self.share(self.checkpoint())

        def all_take_part() -> bool:
            self.check(nodes[0], *(asking(model, seed, 40, 20) for seed in range(6)))
            return len(self.members()) == 4

        eventually(all_take_part)
        for seed in range(6):
            self.assertEqual(cached(*self.check(nodes[0], asking(model, seed, 40, 2))), 32)

    def test_a_lost_node_ends_its_streams_and_the_group_heals(self) -> None:
        first, second = self.cluster([], [])
        model = self.share(self.checkpoint())
        # One of them is rank 0.
        for driver, victim in (first, second), (second, first):
            events = self.stream(driver, asking(model, 0, 40, ENDLESS))
            kill(victim)
            self.assert_ends_unavailable(events, "lost rank")
            victim.start()
            eventually(lambda: all(send(it, [asking(model, 1, 1, 1)])[0].status == 200 for it in self.nodes))
            self.assertEqual(cached(*self.check(driver, asking(model, 0, 40, 8))), 0)

    def test_a_stream_moves_to_a_spare_when_a_node_stops(self) -> None:
        nodes = self.cluster([], [], [])
        model = self.share(self.checkpoint())
        self.check(nodes[0], asking(model, 0, 5, 2))
        stays, leaves = self.members()
        (spare,) = (node for node in nodes if node not in (stays, leaves))
        body = asking(model, 0, 5, ENDLESS)
        events = self.stream(stays, body)
        assert leaves.process
        leaves.process.send_signal(signal.SIGTERM)
        chunks: list[Any] = []
        while leaves.process.poll() is None:
            chunks += [next(events) for _ in range(20)]
        self.assertGreater(spare.metric("millrace_collective_sent_bytes_total"), 0)
        got = [each for chunk in chunks for each in chunk["choices"][0]["logprobs"]["token_logprobs"]]
        # It has had one event, which may have held several tokens.
        want = send(self.cpu, [body | {"max_tokens": len(got) + 8}])[0].json()["choices"][0]["logprobs"]
        shifted = (want["token_logprobs"][first : first + len(got)] for first in range(1, 9))
        self.assertTrue(any(np.allclose(got, each, atol=1e-3) for each in shifted))

    def test_a_rank_with_little_memory_bounds_the_cache(self) -> None:
        large, small = self.cluster([], ["--memory-limit", "8MiB"])
        model = self.share(self.checkpoint(**DEEP))
        # Together they need twice the small node's limit.
        self.check(large, *(asking(model, seed, 140, 100) for seed in range(16)))
        self.assertGreater(large.metric("millrace_preemptions_total", model), 0)
        self.assertLessEqual(resident(small), 8 << 20)
        self.assert_too_large(large, asking(model, 0, 2100, 1), "--memory-limit leaves a rank room")
        self.check(large, asking(model, 0, 40, 4))

    def test_an_idle_cache_is_evicted_and_computed_again_and_a_deleted_one_is_freed(self) -> None:
        large, small = self.cluster([], ["--memory-limit", "8MiB"])
        before, folder = resident(small), self.checkpoint(**DEEP)
        first, second = self.share(folder), self.share(folder)
        # Each fills over half of the small node.
        for model, found in (first, 0), (first, 1040), (second, 0), (first, 0):
            self.assertEqual(cached(*self.check(large, asking(model, 0, 1050, 2))), found)
        self.assertGreater(resident(small), before + 65 * PAGE_BYTES)
        self.delete(first)
        eventually(lambda: resident(small) < before + 65 * PAGE_BYTES)


class OnGpus(Ranks):
    device = "cuda"

    def test_each_gpu_has_its_own_heads(self) -> None:
        nodes = self.cluster([], [])
        model = self.share(self.checkpoint())
        for node in nodes:
            self.check(node, *(asking(model, seed, 3 + 15 * seed, 6) for seed in range(3)))
            self.assertEqual(cached(*self.check(node, asking(model, 2, 33, 2))), 32)
        plan = nodes[0].request("GET", f"/v1/models/{model}/versions/1/plan?dims=tokens:4").json()
        self.assertEqual([step["device"] for step in plan["steps"] if step["op"] == "PagedAttention"], ["cuda"] * 2)
        self.check(nodes[0], asking(model, 0, 5, 12) | {"logit_bias": {40: 100}})
        self.assertEqual(nodes[0].metric("millrace_drafted_tokens_total", model), 0)

    def test_narrow_ranks_score_a_prompt_nearly_as_the_cpu_does(self) -> None:
        first, _ = self.cluster([], [])
        model = self.share(self.checkpoint(dtype="bfloat16"), precision="fp16", quantize="int8")
        body = asking(model, 0, 40, 1) | {"echo": True}
        got, want = (send(it, [body])[0].json()["choices"][0]["logprobs"]["token_logprobs"] for it in (first, self.cpu))
        np.testing.assert_allclose(got[1:-1], want[1:-1], atol=0.1)
        self.assertGreater(np.std(want[1:-1]), 0.5)

    @needs_standin
    def test_a_failed_gpu_ends_the_streams_of_its_group(self) -> None:
        first, second = self.cluster([], [])
        events = self.stream(first, asking(self.share(self.checkpoint()), 0, 5, ENDLESS))
        with second.fault("fatal-0"):
            self.assert_ends_unavailable(events, "rank")
