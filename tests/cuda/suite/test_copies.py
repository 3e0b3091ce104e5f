"""Tensors and weights on their way between the host and a GPU, and the host's memory that they take."""

import re
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
from client import Array, assert_close
from comparison import ON_STANDIN, Comparison, Gpu, Pair, needs_standin
from graph import Graph

MIB = 1 << 20


class Staging(Comparison):
    def doubling(self, gpu: Gpu) -> Pair:
        g = Graph("int64")
        x = g.input("x", ["n", 1024])
        return self.pair(gpu, g.program(g("Concat", x, x, axis=0)))

    def rows(self, count: int) -> dict[str, Array]:
        return {"x": np.random.default_rng(count).integers(0, 1 << 62, (count, 1024))}

    def test_a_run_far_larger_than_the_ring_pins_nothing_more(self) -> None:
        # The ring is then 2 MiB.
        pair = self.doubling(gpu := self.gpu("--memory-limit", "256MiB"))
        pair.check(self.rows(1))
        self.assertEqual(gpu.calls("cuEventRecord") + gpu.calls("cuEventCreate"), [])
        gpu.call_log.write_text("")
        for count in 700, 450:
            pair.check(self.rows(count))
        self.assertEqual(gpu.calls("cuMemHostAlloc") + gpu.calls("cuMemFreeHost"), [])
        if ON_STANDIN:
            copies = gpu.calls("cuMemcpyHtoDAsync_v2") + gpu.calls("cuMemcpyDtoHAsync_v2")
            self.assertEqual({call.get("pageable") for call in copies}, {None})
            self.assertEqual(max(int(call["bytes"]) for call in copies), MIB)
            self.assertEqual(len(gpu.calls("cuEventCreate")), 2)

    @needs_standin
    def test_a_batch_may_hold_more_than_a_cpus(self) -> None:
        g = Graph()
        x = g.input("x", ["n", 5 * MIB // 4])
        pair = self.pair(self.gpu(), g.program(g("Gather", x, np.array([7]), axis=1)))
        request = {"x": np.arange(5 * MIB // 4, dtype=np.float32)[None]}
        pair.check(request, pair.send_in_batches([request] * 4)[0])


def memory(gpu: Gpu, field: str) -> int:
    assert gpu.process
    return int(re.findall(rf"{field}:\s*(\d+) kB", Path(f"/proc/{gpu.process.pid}/status").read_text())[0]) << 10


def mapped_bytes(gpu: Gpu) -> int:
    return memory(gpu, "RssFile") + memory(gpu, "RssShmem")


@needs_standin
class LargeModels(Comparison):
    """The stand-in's device memory is the server's too, but none of it is mapped from a file."""

    LIMIT, LAYERS, WIDTH = 24 * MIB, 24, 1024
    WEIGHTS = LAYERS * WIDTH * WIDTH * 4

    def write(self, path: Path, seed: int) -> Array:
        """Gives what it makes of a row of ones."""
        from onnx import TensorProto, helper, numpy_helper  # A machine with a real GPU need not have it.

        random, nodes, weights = np.random.default_rng(seed), [], []
        row = np.ones((1, self.WIDTH), np.float32)
        for layer in range(self.LAYERS):
            matrix = (random.random((self.WIDTH, self.WIDTH), np.float32) - np.float32(0.5)) / np.float32(9)
            weights.append(numpy_helper.from_array(matrix, f"w{layer}"))
            nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]))
            row = row @ matrix
        x, y = (helper.make_tensor_value_info(f"x{at}", TensorProto.FLOAT, [1, self.WIDTH]) for at in (0, self.LAYERS))
        graph = helper.make_graph(nodes, "large", [x], [y], weights)
        path.write_bytes(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString())
        return row

    def push(self, gpu: Gpu, name: str) -> subprocess.CompletedProcess[str]:
        command = [gpu.command[0], "push", f"{name}={gpu.folder / name}.onnx", "--url", f"http://{gpu.address}"]
        return subprocess.run(command, env=gpu.env, capture_output=True, text=True)

    def within_limit(self, gpu: Gpu, work: Callable[[], object]) -> None:
        before = most = mapped_bytes(gpu)
        with ThreadPoolExecutor(1) as thread:
            done = thread.submit(work)
            while wait([done], 0.002).not_done:
                most = max(most, mapped_bytes(gpu))
        done.result()
        self.assertLess(most - before, self.LIMIT)
        self.assertLess(gpu.metric("millrace_resident_bytes", "cpu"), 8 * MIB)

    def test_they_go_to_the_gpu_and_come_back_from_their_files(self) -> None:
        gpu = self.gpu("--memory-limit", str(self.LIMIT), "--gpu-memory-limit", str(self.WEIGHTS * 3 // 2))
        expected = {name: self.write(gpu.folder / f"{name}.onnx", seed) for seed, name in enumerate("ab")}
        idle = memory(gpu, "VmHWM")

        def check(name: str) -> None:
            (got,) = gpu.infer(name, {"x0": np.ones((1, self.WIDTH), np.float32)}).values()
            assert_close(got, expected[name], 1e-4, name)

        def push_and_take_turns() -> None:
            for name in "ab":
                pushed = self.push(gpu, name)
                self.assertEqual(pushed.returncode, 0, pushed.stderr)
            for name in "bab":
                check(name)

        self.within_limit(gpu, push_and_take_turns)
        sent = sum(int(call["bytes"]) for call in gpu.calls("cuMemcpyHtoDAsync_v2"))
        self.assertEqual(sent // self.WEIGHTS, 4)
        self.assertLess(memory(gpu, "VmHWM") - idle - self.WEIGHTS, self.LIMIT)

        gpu.stop()
        gpu.start()
        self.within_limit(gpu, lambda: check("a"))
        self.assertIn("read_program=false", gpu.log())

    def test_with_no_file_to_stay_in_they_are_refused(self) -> None:
        gpu = self.gpu("--memory-limit", str(self.LIMIT), "--cache-limit", "1MiB")
        self.write(gpu.folder / "a.onnx", 0)
        self.assertRegex(self.push(gpu, "a").stderr, "--cache-limit.* would take 96.0 MiB, and --memory-limit is")
