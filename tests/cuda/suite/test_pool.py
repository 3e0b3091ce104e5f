"""The pool of devices: graphs, weights, precision, cubins and several GPUs."""

import json

import networks
import numpy as np
from client import encode
from comparison import ON_STANDIN, Comparison, needs_standin
from graph import Graph, ints
from run_tests import NEEDS_GPU
from waiting import eventually


class Pool(Comparison):
    def test_a_replayed_graph_reads_new_inputs(self) -> None:
        gpu = self.gpu()
        pair = self.pair(gpu, networks.transformer(), 1e-4)
        # The long request makes the arena grow under the graphs that exist.
        for turn, length in enumerate([7] * 12 + [9, 7] * 6 + [150] + [7, 9] * 6):
            pair.check(networks.text(2, length, turn))
        if ON_STANDIN:
            self.assertGreater(len(gpu.calls("cuGraphLaunch")), len(gpu.calls("cuGraphInstantiateWithFlags")))

    @needs_standin
    def test_a_warm_request_only_copies_and_replays(self) -> None:
        gpu = self.gpu()
        pair = self.pair(gpu, networks.transformer(), 1e-4)
        for turn in range(16):
            pair.check(networks.text(1, 8, turn))
        gpu.call_log.write_text("")
        pair.check(networks.text(1, 8))
        self.assertEqual(len(gpu.calls("cuGraphLaunch")), 1)
        for name in "cuLaunchKernel", "cublasLtMatmul", "cuMemAlloc_v2", "cuMemHostAlloc", "cuModuleLoadData":
            self.assertEqual(gpu.calls(name), [], name)
        copies = gpu.calls("cuMemcpyHtoDAsync_v2") + gpu.calls("cuMemcpyDtoHAsync_v2")
        self.assertTrue(copies and not any("pageable" in copy for copy in copies), copies)

    @needs_standin
    def test_a_detector_replays_its_head_for_any_number_of_boxes(self) -> None:
        gpu, g = self.gpu(), Graph()
        features = g("Tanh", g("MatMul", g.input("x", ["n", 512]), g.weights(512, 512, fan_in=512)))
        boxes, scores = g.input("boxes", [1, "n", 4]), g.input("scores", [1, 1, "n"])
        picked = g("NonMaxSuppression", boxes, scores, ints(16), g.number(0.5), g.number(0))
        head = g("Gather", features, g("Gather", picked, np.array(2), axis=1))
        for _ in range(2):
            head = g("Tanh", g("MatMul", head, g.weights(512, 512, fan_in=512)))
        pair = self.pair(gpu, g.program(head), 1e-4)
        self.assertEqual(pair.devices(), ["cpu", "cuda"])

        def detect(count: int) -> None:
            apart = np.arange(16, dtype=np.float32)[None, :, None] + np.array([0, 0, 1, 1], np.float32)
            scores = np.array([[count - 0.5 - np.arange(16)]], np.float32)
            pair.check({"x": g.weights(16, 512), "boxes": apart, "scores": scores})

        for turn in range(16):
            detect(16 - turn % 5)
        gpu.call_log.write_text("")
        detect(11)
        self.assertEqual(len(gpu.calls("cuGraphLaunch")), 1)
        for name in "cuLaunchKernel", "cublasLtMatmul", "cuMemAlloc_v2", "cuStreamBeginCapture_v2":
            self.assertEqual(gpu.calls(name), [], name)

    def test_every_device_works_and_gets_the_weights_once(self) -> None:
        gpu, g = self.gpu(env={"STANDIN_DEVICES": "2"}), Graph()
        if "cuda:1" not in gpu.log():
            self.assertFalse(ON_STANDIN, gpu.log())
            self.skipTest(f"{NEEDS_GPU}, and a second one")
        weights = g.weights(64, 2048)
        pair = self.pair(gpu, g.program(g("MatMul", g.input("x", ["n", 64]), weights)), max_batch_requests=1)
        requests = [{"x": g.weights(17, 64)} for _ in range(48)]
        for inputs, reply in zip(requests, gpu.send_together(pair.on_gpu, requests), strict=True):
            pair.check(inputs, reply)
        for device in "01":
            self.assertGreaterEqual(gpu.metric("millrace_resident_bytes", f"cuda:{device}"), weights.nbytes)
            if ON_STANDIN:
                self.assertIn(device, {call["device"] for call in gpu.calls("cublasLtMatmul")})
                sent = sum(int(call["bytes"]) for call in gpu.calls("cuMemcpyHtoDAsync_v2") if call["device"] == device)
                self.assertEqual(sent // weights.nbytes, 1)

    def test_a_deadline_ends_a_run(self) -> None:
        gpu, g = self.gpu(), Graph()
        turns, x = g.input("turns", [], "int64"), g.input("x", ["n", 256])
        wide, narrow = g.operand(g.weights(256, 1024, fan_in=256)), g.operand(g.weights(1024, 256, fan_in=1024))
        ops = [
            {"op": "MatMul", "inputs": ["state", wide], "outputs": ["hidden"]},
            {"op": "MatMul", "inputs": ["hidden", narrow], "outputs": ["next"]},
        ]
        body = {"inputs": ["turn", "go", "state"], "ops": ops, "outputs": ["go", "next"]}
        model = gpu.upload(g.program(g("Loop", turns, None, x, body=body)))
        endless = {"turns": np.array(2**62), "x": np.zeros((17, 256), np.float32)}
        sent, headers = encode(endless)
        end_of_head = int(headers["Inference-Header-Content-Length"])
        head = json.loads(sent[:end_of_head]) | {"parameters": {"timeout": 3_000_000}}
        impatient = json.dumps(head).encode()
        message = impatient + sent[end_of_head:], {"Inference-Header-Content-Length": str(len(impatient))}
        self.assertEqual(gpu.exchange("POST", f"/v2/models/{model}/infer", [message])[0].status, 504)
        stats = f"/v2/models/{model}/stats"
        # A run's time is counted when it ends.
        eventually(
            lambda: gpu.request("GET", stats).json()["model_stats"][0]["batch_stats"][0]["compute_infer"]["ns"] > 0
        )
        self.assertEqual(gpu.send(model, endless | {"turns": np.array(1)}).status, 200)
        if ON_STANDIN:
            self.assertTrue(gpu.calls("cublasLtMatmul"))

    def test_fp32_is_rounded_only_when_the_settings_allow(self) -> None:
        gpu, g = self.gpu(), Graph()
        # Tensor cores would round this to 1. The sums are exact in any order.
        fine, identity = np.float32(1 + 2**-12), np.eye(64, dtype=np.float32)
        x = g.input("x", ["n", 64, 16, 64])
        taps = identity[:, :, None, None] * np.array([1, 1], np.float32)
        program = g.program(g("MatMul", x, identity), g("Conv", x, taps))
        inputs = {"x": np.full((2, 64, 16, 64), fine)}
        for precision, tolerance in ("exact", 1e-5), ("tf32", 1e-3):
            gpu.call_log.write_text("")
            self.pair(gpu, program, tolerance, precision=precision).check(inputs)
            for name in ["cublasLtMatmul", "cudnnConvolutionForward"] if ON_STANDIN else []:
                self.assertEqual({call["math"] for call in gpu.calls(name)}, {precision}, name)
        # FP16 holds the second of these, and BF16 neither. Outputs stay FP32.
        inputs["x"][1] = coarse = 1 + 2**-9
        for precision, rounded in ("fp16", [1, coarse]), ("bf16", [1, 1]):
            product, convolution = gpu.infer(gpu.upload(program, precision=precision), inputs).values()
            for result, terms in (product, 1), (convolution, 2):
                self.assertEqual(result.dtype, np.float32)
                self.assertEqual([np.unique(image).tolist() for image in result], [[terms * x] for x in rounded])

    def test_networks_in_16_bits_are_one_region_with_casts_only_at_their_ends(self) -> None:
        gpu = self.gpu()
        cases = (networks.transformer(), networks.text(2, 9)), (networks.residual_network(), networks.image(2, 20, 17))
        for precision, tolerance in ("fp16", 1e-2), ("bf16", 6e-2):
            for program, inputs in cases:
                pair = self.pair(gpu, program, tolerance, precision=precision)
                added = [step for step in gpu.plan(pair.on_gpu)["steps"] if step["op"] == "Cast" and not step["nodes"]]
                self.assertEqual((pair.devices(), 2 <= len(added) <= 3), (["cuda"], True))
                pair.check(inputs)

    def test_a_restart_reuses_plans_and_cubins(self) -> None:
        gpu = self.gpu()
        pair = self.pair(gpu, networks.transformer(), 1e-4)
        pair.check(networks.text(2, 7))
        if ON_STANDIN:
            self.assertEqual([len(gpu.calls("nvrtcCompileProgram", at_start)) for at_start in (True, False)], [1, 1])
        gpu.stop()
        gpu.call_log.write_text("")
        gpu.start()
        pair.check(networks.text(3, 11))
        self.assertEqual(gpu.metric("millrace_plan_compilations_total"), 0)
        self.assertEqual(gpu.calls("nvrtcCompileProgram", at_start=True) + gpu.calls("nvrtcCompileProgram"), [])

    @needs_standin
    def test_weights_are_on_every_gpu_before_a_model_is_ready(self) -> None:
        gpu, g = self.gpu(env={"STANDIN_DEVICES": "2"}), Graph()
        weights = g.weights(64, 1000)
        pair = self.pair(gpu, g.program(g("MatMul", g.input("x", ["n", 64]), weights)))

        def copies_sent() -> list[int]:
            sent = gpu.calls("cuMemcpyHtoDAsync_v2", at_start=True) + gpu.calls("cuMemcpyHtoDAsync_v2")
            return [
                sum(it["device"] == device and int(it["bytes"]) == weights.nbytes for it in sent) for device in "01"
            ]

        self.assertEqual(copies_sent(), [1, 1])
        for action in "unload", "load":
            gpu.request("POST", f"/v2/repository/models/{pair.on_gpu}/{action}").json()
        self.assertEqual(copies_sent(), [2, 2])
        for _ in range(4):
            pair.check({"x": g.weights(1, 64)})
        self.assertEqual(copies_sent(), [2, 2])

        gpu.stop()
        (named := gpu.folder / "named.json").write_bytes(g.program("MatMul0"))
        gpu.command.append(str(named))
        gpu.call_log.write_text("")
        gpu.start()
        eventually(lambda: gpu.request("GET", "/v2/health/ready").status == 200)
        self.assertEqual(copies_sent(), [1, 1])

    def test_unloading_a_model_takes_its_weights_off_the_gpu(self) -> None:
        gpu, g = self.gpu(), Graph()
        weights = g.weights(64, 1000)
        pair = self.pair(gpu, g.program(g("MatMul", g.input("x", ["n", 64]), weights)))
        pair.check({"x": g.weights(1, 64)})
        before = gpu.metric("millrace_resident_bytes", "cuda")
        gpu.request("POST", f"/v2/repository/models/{pair.on_gpu}/unload").json()
        eventually(lambda: gpu.metric("millrace_resident_bytes", "cuda") <= before - weights.nbytes)
        gpu.request("POST", f"/v2/repository/models/{pair.on_gpu}/load").json()
        pair.check({"x": g.weights(1, 64)})

    @needs_standin
    def test_deleting_a_model_frees_its_weights(self) -> None:
        gpu, g = self.gpu(), Graph()
        weights = g.weights(64, 1000)
        pair = self.pair(gpu, g.program(g("MatMul", g.input("x", ["n", 64]), weights)))
        for _ in range(6):
            pair.check({"x": g.weights(1, 64)})
        self.assertEqual(gpu.request("DELETE", f"/v1/models/{pair.on_gpu}").status, 204)
        eventually(lambda: any(int(call["bytes"]) // weights.nbytes == 1 for call in gpu.calls("cuMemFree_v2")))
