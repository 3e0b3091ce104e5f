"""Bad requests, exhausted memory, failed devices and missing libraries."""

import socket
from concurrent.futures import ThreadPoolExecutor

import networks
import numpy as np
from client import Tensors
from comparison import Comparison, Gpu, Pair, needs_standin
from graph import Graph, ints
from waiting import PATIENCE, eventually


class Requests(Comparison):
    def test_an_index_out_of_range_spares_its_batch(self) -> None:
        pair = self.pair(self.gpu(), networks.transformer(), 1e-4)
        requests = [networks.text(1, 4 + turn % 3, turn) for turn in range(24)]
        bad = {2: networks.VOCABULARY, 9: -networks.VOCABULARY - 1, 16: 1 << 40, 22: -(1 << 63)}
        for turn, index in bad.items():
            requests[turn]["ids"][0, 3] = index
        for turn, reply in enumerate(pair.send_in_batches(requests)):
            if turn in bad:
                self.assertEqual(reply.error()[:2], (400, "execution_failed"))
                self.assertIn(f"index {bad[turn]} is out of range", reply.error()[2])
            else:
                pair.check(requests[turn], reply)

    def test_a_replayed_graph_reports_a_fault_as_the_cpu_does_and_forgets_it(self) -> None:
        gpu = self.gpu()
        for op, good, bad in ("Gather", 1, 3), ("GatherElements", 1, -4), ("GatherND", 1, 3), ("Div", 1, 0):
            with self.subTest(op):
                g = Graph("int64")
                pair = self.pair(gpu, g.program(g(op, g.input("x", [3, 1]), g.input("y", [3, 1]))))
                self.assertEqual(pair.devices(), ["cuda"])
                fine, wrong = ({"x": ints(4, 5, 6)[:, None], "y": ints(2, y, 2)[:, None]} for y in (good, bad))
                for _ in range(6):
                    pair.check(fine)
                    self.assertEqual(pair.send(wrong).error()[:2], (400, "execution_failed"))
                reasons = [reply.error()[2] for reply in (pair.send(wrong), self.cpu.send(pair.on_cpu, wrong))]
                self.assertEqual(*(reason.rpartition(": ")[2] for reason in reasons))

    def test_a_request_with_no_rows(self) -> None:
        self.pair(self.gpu(), networks.residual_network()).check(networks.image(0, 16, 16))


class Memory(Comparison):
    def outer_sum(self, gpu: Gpu, **settings: int) -> Pair:
        g = Graph()
        x = g.input("x", ["n", 1])
        square = g("Softmax", g("Add", x, g("Reshape", x, ints(1, -1))))
        return self.pair(gpu, g.program(g("ReduceMax", square, ints(1))), None, **settings)

    def rows(self, count: int) -> Tensors:
        return {"x": np.linspace(0, 1, count, dtype=np.float32)[:, None]}

    def test_a_run_over_the_limit_fails_alone(self) -> None:
        pair = self.outer_sum(self.gpu("--gpu-memory-limit", "512MiB"))
        requests = [self.rows(count) for count in (3, 5, 4, 7, 8, 13000, 6, 9)]
        for inputs, reply in zip(requests, pair.gpu.send_together(pair.on_gpu, requests), strict=True):
            if inputs["x"].size < 10:
                pair.check(inputs, reply)
            else:
                self.assertEqual(reply.error()[:2], (413, "too_large"))
                self.assertIn("--gpu-memory-limit", reply.error()[2])

    def test_runs_that_fit_only_alone_take_turns(self) -> None:
        # Each needs two squares of 1 MB.
        pair = self.outer_sum(self.gpu("--gpu-memory-limit", "3MiB"), max_batch_requests=1)
        requests = [self.rows(500 + turn) for turn in range(9)]
        for inputs, reply in zip(requests, pair.gpu.send_together(pair.on_gpu, requests), strict=True):
            pair.check(inputs, reply)

    def test_models_take_turns_when_their_weights_do_not_all_fit(self) -> None:
        gpu, pairs = self.gpu("--gpu-memory-limit", "1MiB"), []
        for width in 2000, 2001, 2002:
            g = Graph()
            pairs.append(
                self.pair(gpu, g.program(g("Neg", g("MatMul", g.input("x", ["n", 48]), g.weights(48, width)))))
            )
        for pair in [pair for pair in pairs for _ in range(4)] * 2:
            pair.check({"x": g.weights(1, 48)})
            self.assertLessEqual(gpu.metric("millrace_resident_bytes", "cuda:0"), 1 << 20)
        # Destroying any of these would break the captures of other threads.
        for name in "cublasLtDestroy", "cudnnDestroy", "cuStreamDestroy_v2", "cublasLtCreate":
            self.assertEqual(gpu.calls(name), [], name)

    def test_a_request_waits_for_the_room_that_a_loading_model_has(self) -> None:
        gpu, g = self.gpu("--gpu-memory-limit", "1MiB"), Graph()
        asked, loading = (
            self.pair(gpu, g.program(g("MatMul", x, g.weights(48, width))))
            for x in [g.input("x", ["n", 48])]
            for width in (3000, 3001)
        )
        with ThreadPoolExecutor(1) as thread:
            load = f"/v2/repository/models/{loading.on_gpu}/load"
            loads = thread.submit(lambda: [gpu.request("POST", load).json() for _ in range(60)])
            while not loads.done():
                asked.check({"x": g.weights(1, 48)})
        loads.result()

    @needs_standin
    def test_when_the_driver_has_no_memory_one_request_fails(self) -> None:
        pair = self.outer_sum(gpu := self.gpu())
        pair.check(self.rows(3))
        with gpu.fault("out-of-memory"):
            status, _, message = pair.send(self.rows(6000)).error()
        self.assertEqual(status, 413)
        self.assertIn("out of memory", message)
        self.assertEqual(gpu.request("GET", "/v2/health/ready").status, 200)
        pair.check(self.rows(300))

    @needs_standin
    def test_a_model_that_cannot_load_loads_when_there_is_room(self) -> None:
        gpu = self.gpu()
        with gpu.fault("out-of-memory"):
            self.assertIn("out of memory", gpu.try_upload("first", networks.transformer()).error()[2])
        self.pair(gpu, networks.transformer(), 1e-4).check(networks.text(1, 5))

    @needs_standin
    def test_a_failed_capture_costs_only_speed(self) -> None:
        pair = self.outer_sum(gpu := self.gpu())
        with gpu.fault("capture"):
            for _ in range(12):
                pair.check(self.rows(5))
        self.assertTrue(gpu.calls("cuStreamEndCapture"))
        self.assertEqual(gpu.calls("cuGraphLaunch"), [])

    @needs_standin
    def test_a_failed_capture_is_tried_again(self) -> None:
        pair = self.outer_sum(gpu := self.gpu())
        with gpu.fault("capture"):
            for _ in range(2):
                pair.check(self.rows(5))
        for _ in range(2):
            pair.check(self.rows(5))
        self.assertEqual([call["status"] for call in gpu.calls("cuStreamEndCapture")], ["901", "0"])
        self.assertEqual(len(gpu.calls("cuGraphLaunch")), 2)

    @needs_standin
    def test_when_nothing_can_be_pinned_one_request_fails(self) -> None:
        g, gpu = Graph(), self.gpu()
        pair = self.pair(gpu, g.program(g("Neg", g.input("x", ["n", 1]))))
        with gpu.fault("out-of-pinned-memory"):
            self.assertEqual(pair.send(self.rows(3)).error()[:2], (413, "too_large"))
        pair.check(self.rows(3))


def liveness(gpu: Gpu) -> tuple[int, bool]:
    """Over HTTP, and over gRPC. The suite has no gRPC client, so that call is framed by hand."""
    data, headers, settings, end_stream, end_headers = 0, 1, 4, 1, 4
    fields = {":method": "POST", ":scheme": "http", ":path": "/inference.GRPCInferenceService/ServerLive"}
    fields |= {":authority": gpu.address, "content-type": "application/grpc"}
    head = "".join(f"\0{chr(len(name))}{name}{chr(len(value))}{value}" for name, value in fields.items()).encode()
    frames = [(settings, 0, 0, b""), (headers, end_headers, 1, head), (data, end_stream, 1, bytes(5))]
    with socket.create_connection(("127.0.0.1", int(gpu.address.split(":")[1])), PATIENCE) as connection:
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        for kind, flags, stream, body in frames:
            connection.sendall(len(body).to_bytes(3, "big") + bytes([kind, flags]) + stream.to_bytes(4, "big") + body)
        with connection.makefile("rb") as reply:
            while (start := reply.read(9))[3] != data:
                reply.read(int.from_bytes(start[:3], "big"))
            message = reply.read(int.from_bytes(reply.read(5)[1:], "big"))
    return gpu.request("GET", "/v2/health/live").status, {b"\x08\x01": True, b"": False}[message]


@needs_standin
class Devices(Comparison):
    def test_failed_devices_leave_the_pool(self) -> None:
        gpu = self.gpu(env={"STANDIN_DEVICES": "2"})
        pair = self.pair(gpu, networks.transformer(), 1e-4, max_batch_requests=1)
        requests = [networks.text(1, 6, turn) for turn in range(12)]

        def has_failed(device: int) -> bool:
            for inputs, reply in zip(requests, gpu.send_together(pair.on_gpu, requests), strict=True):
                if reply.status == 200:
                    pair.check(inputs, reply)
                else:
                    self.assertEqual(reply.error()[:2], (503, "unavailable"))
            return f"cuda:{device} has failed" in gpu.log()

        with gpu.fault("fatal-0"):
            eventually(lambda: has_failed(0))
        self.assertIn("CUDA_ERROR_ECC_UNCORRECTABLE", gpu.log())
        self.assertEqual(liveness(gpu), (200, True))
        self.assertEqual(gpu.request("GET", "/v2/health/ready").status, 200)
        for inputs, reply in zip(requests, gpu.send_together(pair.on_gpu, requests), strict=True):
            pair.check(inputs, reply)

        with gpu.fault("fatal-1"):
            eventually(lambda: has_failed(1))
        self.assertEqual(pair.send(requests[0]).error()[:2], (503, "unavailable"))
        self.assertEqual(gpu.request("GET", "/v2/health/ready").status, 503)
        self.assertEqual(liveness(gpu), (503, False))

    def test_what_is_missing_is_explained(self) -> None:
        for without, env, expected in [
            ("cuda", {}, "libcuda.so"),
            ("nvrtc", {}, "libnvrtc.so"),
            ("cublasLt", {}, "libcublasLt.so"),
            ("", {"STANDIN_DEVICES": "0"}, "CUDA_ERROR_NO_DEVICE"),
            ("", {"STANDIN_DRIVER_VERSION": "11080"}, "CUDA 12 or later"),
            ("", {"STANDIN_DRIVER_VERSION": "12080"}, "runs only CUDA 12"),
        ]:
            with self.subTest(expected):
                with self.assertRaisesRegex(ChildProcessError, rf"(?s)status 1\).*{expected}"):
                    self.gpu(without=without, env=env)
                automatic = self.gpu(without=without, device="auto", env=env)
                self.assertIn(expected, automatic.log())
                self.assertEqual(self.pair(automatic, networks.residual_network()).devices(), ["cpu"])

    def test_the_toolkits_stub_does_not_hide_the_driver(self) -> None:
        gpu = self.gpu(without="cuda", start=False)
        # As in the toolkit's folder of stubs, only the name with no version is left.
        (gpu.folder / "libcuda.so.1").unlink()
        gpu.start()
        self.assertIn("running on CUDA", gpu.log())

    def test_an_absent_library_names_its_wheel(self) -> None:
        gpu = self.gpu(start=False)
        (gpu.folder / "libcuda.so").symlink_to(f"{gpu.env['STANDIN']}/libcuda.so")
        gpu.env = {"LD_LIBRARY_PATH": str(gpu.folder)}
        try:
            gpu.start()
        except ChildProcessError as error:
            self.assertIn("pip install nvidia-", str(error))
        else:
            self.skipTest("this machine has NVIDIA's libraries installed for everyone")
