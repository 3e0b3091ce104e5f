"""Generation whose cache is on a GPU: short memory, several GPUs, and one that fails."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from client import Array, Server
from comparison import needs_standin
from generating import ENDLESS, Generating, asking, cached, send
from graph import Graph, ints

# A page then takes 32 KiB.
DEEP = {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
PAGE_BYTES = 32 << 10
LIMIT = 2 << 20
TWO = {"STANDIN_DEVICES": "2"}


def resident(server: Server, device: str) -> float:
    return server.metric("millrace_resident_bytes", device)


def held(server: Server) -> Array:
    return np.array([resident(server, f"cuda:{index}") for index in range(2)])


class ShortMemory(Generating):
    def test_streams_that_do_not_all_fit_take_turns(self) -> None:
        gpu = self.gpu("--gpu-memory-limit", str(LIMIT))
        model = self.publish(gpu, self.checkpoint(**DEEP))
        self.check(gpu, *(asking(model, seed, 30, 36) for seed in range(16)))
        self.assertIn(gpu.metric("millrace_preemptions_total", model), range(1, 40))
        self.assertLessEqual(resident(gpu, "cuda:0"), LIMIT)
        self.assert_too_large(gpu, asking(model, 0, 16 * LIMIT // PAGE_BYTES, 1), "--gpu-memory-limit leaves room")

    def test_two_models_whose_streams_do_not_fit_together_both_finish(self) -> None:
        gpu = self.gpu("--gpu-memory-limit", str(LIMIT))
        models = [self.publish(gpu, self.checkpoint(seed=seed, **DEEP)) for seed in range(2)]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda model: self.check(gpu, asking(model, 0, 200, 30)), models))

    def test_pages_are_the_gpus_and_idle_ones_give_way_to_a_run(self) -> None:
        gpu = self.gpu("--gpu-memory-limit", str(LIMIT))
        model = self.publish(gpu, self.checkpoint(**DEEP))
        self.check(gpu, asking(model, 1, 70, 2))
        before = [resident(gpu, device) for device in ("cpu", "cuda:0")]
        for found in 0, 176:
            self.assertEqual(cached(*self.check(gpu, asking(model, 0, 180, 2))), found)
        self.assertLess(resident(gpu, "cpu"), before[0] + 5 * PAGE_BYTES)
        self.assertGreater(resident(gpu, "cuda:0"), before[1] + 10 * PAGE_BYTES)

        # Its two squares take nearly all of the limit.
        g = Graph()
        x = g.input("x", ["n", 1])
        square = g("Softmax", g("Add", x, g("Reshape", x, ints(1, -1))))
        pair = self.pair(gpu, g.program(g("ReduceMax", square, ints(1))))
        pair.check({"x": np.linspace(0, 1, 480, dtype=np.float32)[:, None]})
        self.assertEqual(cached(*self.check(gpu, asking(model, 0, 180, 2))), 0)


@needs_standin
class TwoGpus(Generating):
    def test_a_request_goes_to_its_prefix_and_a_crowd_to_both(self) -> None:
        gpu = self.gpu(env=TWO)
        model = self.publish(gpu, self.checkpoint())
        before = held(gpu)
        for found in 0, 32, 32, 32:
            self.assertEqual(cached(*self.check(gpu, asking(model, 0, 40, 2))), found)
        self.assertEqual(sum(held(gpu) > before), 1)
        self.check(gpu, *(asking(model, 0, 40 + turn, 20) for turn in range(8)))
        self.assertEqual(sum(held(gpu) > before), 2)

    def test_a_failed_gpu_ends_only_its_own_streams(self) -> None:
        gpu = self.gpu(env=TWO)
        model = self.publish(gpu, self.checkpoint())
        doomed = self.stream(gpu, asking(model, 0, 5, ENDLESS))
        index = held(gpu).argmax()
        spared = self.stream(gpu, asking(model, 1, 5, ENDLESS))
        with gpu.fault(f"fatal-{index}"):
            self.assert_ends_unavailable(doomed, f"cuda:{index}")
            for seed in range(3):
                self.check(gpu, asking(model, seed, 5, 3))
            self.assertNotIn("error", next(spared))
            with gpu.fault(f"fatal-{1 - index}"):
                self.assert_ends_unavailable(spared, f"cuda:{1 - index}")
                (reply,) = send(gpu, [asking(model, 0, 5, 3)])
        self.assertEqual((reply.status, json.loads(reply.body)["error"]["code"]), (503, "unavailable"))
