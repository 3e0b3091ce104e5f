"""Small transformers and CNNs, and programs that are split between the GPU and the CPU."""

import checkpoints
import networks
import numpy as np
from client import assert_close
from comparison import ON_STANDIN, Comparison, Gpu, Pair, needs_standin
from graph import Graph

# Rounding adds up over the layers.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
# With 1 MiB of weights, a product is on the GPU whatever its other size.
LARGE = 256, 1024


class Transformers(Comparison):
    def compare(self, dtype: str, causal: bool) -> None:
        pair = self.pair(self.gpu(), networks.transformer(dtype, causal), TOLERANCES[dtype])
        self.assertEqual(pair.devices(), ["cuda"])
        self.assertEqual([step["op"] for step in pair.gpu.plan(pair.on_gpu)["steps"]].count("Attention"), 2)
        for batch, length in (1, 1), (3, 37), (1, 130):
            pair.check(networks.text(batch, length))
        mixed = [networks.text(1 + length % 2, length) for length in (5, 66, 9, 32, 17, 3) * 3]
        for inputs, reply in zip(mixed, pair.send_in_batches(mixed), strict=True):
            pair.check(inputs, reply)

    def test_encoder(self) -> None:
        self.compare("float32", causal=False)

    def test_decoder(self) -> None:
        self.compare("float32", causal=True)

    def test_fp16(self) -> None:
        self.compare("float16", causal=False)

    def test_attention_with_odd_heads_and_a_row_that_is_all_masked(self) -> None:
        g, depths, outputs = Graph(), (10, 64, 128), []
        mask = g.input("mask", ["n", 1, "queries", "keys"])
        for depth in depths:
            q, k, v = (g.input(f"{x}{depth}", ["n", 2, "queries" if x == "q" else "keys", depth]) for x in "qkv")
            scores = g("Mul", g("MatMul", q, g("Transpose", k, perm=[0, 1, 3, 2])), g.number(depth**-0.5))
            weights = g("Softmax", g("Add", scores, mask))
            if depth != 64:
                weights = g("Where", g("IsNaN", weights), g.number(0), weights)
            outputs.append(g("MatMul", weights, v))
        pair = self.pair(self.gpu(), g.program(*outputs))
        steps = pair.gpu.plan(pair.on_gpu)["steps"]
        self.assertEqual([(step["op"], step["device"]) for step in steps], [("Attention", "cuda")] * len(depths))
        for queries, keys in (1, 33), (70, 5), (35, 97):
            inputs = {f"{x}{d}": g.weights(2, 2, queries if x == "q" else keys, d) for x in "qkv" for d in depths}
            inputs["mask"] = np.where(g.weights(2, 1, queries, keys) > 0, 0, -np.inf).astype(np.float32)
            inputs["mask"][0, 0, 0] = -np.inf
            pair.check(inputs)

    @needs_standin
    def test_attention_takes_mixed_lengths_in_one_launch(self) -> None:
        gpu = self.gpu()
        pair = self.pair(gpu, networks.transformer())
        for turn in range(4):
            gpu.send_together(pair.on_gpu, [networks.text(1, 8 * turn + length) for length in range(1, 9)])
        runs = gpu.metric("millrace_batch_size_count")
        self.assertLess(runs, 32)
        # A run that replays a graph makes no launch.
        issued = runs - len(gpu.calls("cuGraphLaunch")) + len(gpu.calls("cuStreamEndCapture"))
        self.assertEqual(sum("attention" in call["kernel"] for call in gpu.calls("cuLaunchKernel")), 2 * issued)


class Convolutional(Comparison):
    def compare(self, gpu: Gpu, dtype: str = "float32") -> None:
        pair = self.pair(gpu, networks.residual_network(dtype), TOLERANCES[dtype])
        self.assertEqual(pair.devices(), ["cuda"])
        for size in [(2, 33, 40)] + [(1, 24, 24)] * 4:
            pair.check(networks.image(*size, dtype))
        mixed = [networks.image(1, side, 20, dtype) for side in (16, 16, 21) * 4]
        for inputs, reply in zip(mixed, gpu.send_together(pair.on_gpu, mixed), strict=True):
            pair.check(inputs, reply)

    def test_with_cudnn(self) -> None:
        self.compare(gpu := self.gpu())
        self.compare(gpu, "float16")
        self.assertNotIn("libcudnn", gpu.log(), "cuDNN did not load")
        if ON_STANDIN:
            for name in "cudnnConvolutionForward", "cudnnConvolutionBiasActivationForward":
                self.assertEqual({call["status"] for call in gpu.calls(name)}, {"0"})

    def test_without_cudnn(self) -> None:
        self.compare(gpu := self.gpu(without="cudnn"))
        self.compare(gpu, "float16")
        self.assertIn("libcudnn", gpu.log())

    @needs_standin
    def test_when_cudnn_refuses(self) -> None:
        gpu = self.gpu()
        with gpu.fault("cudnn-refuses"):
            self.compare(gpu)
        self.assertIn("in place of cuDNN", gpu.log())


class Pictures(Comparison):
    def test_each_family_embeds_a_picture_and_takes_tensors(self) -> None:
        gpu = self.gpu()
        for folder, size in [
            (checkpoints.vision_transformer(gpu.folder / "vit", "vit"), (32, 32)),
            (checkpoints.vision_transformer(gpu.folder / "dinov2", "dinov2"), (24, 41)),
            (checkpoints.resnet(gpu.folder / "resnet"), (24, 41)),
        ]:
            with self.subTest(folder.name):
                model = checkpoints.upload(self.cpu, folder, checkpoints.upload(gpu, folder))
                pair = Pair(gpu, self.cpu, model, model, TOLERANCES["float32"])
                on_cpu = [step["op"] for step in gpu.plan(model)["steps"] if step["device"] == "cpu"]
                # Two small matrices, which resize the positions, are made there.
                self.assertEqual(on_cpu, ["Resize"] * 2 if folder.name == "dinov2" else [])
                got, want = (checkpoints.embed_picture(server, model) for server in (gpu, self.cpu))
                assert_close(got, want, TOLERANCES["float32"], "the embedding")
                pair.check({"pixel_values": np.random.default_rng(0).standard_normal((2, 3, *size), np.float32)})


class Split(Comparison):
    def compare(self, g: Graph, outputs: list[str], devices: list[str], **settings: object) -> None:
        pair = self.pair(self.gpu(), g.program(*outputs), 1e-4, typical_dims={"n": 1 << 16}, **settings)
        self.assertEqual(sorted(pair.devices()), sorted(devices))
        requests = [{"x": g.random.normal(size=(rows, 256)).astype(np.float32)} for rows in (1, 5, 5, 5, 5, 2) * 2]
        for inputs in requests:
            pair.check(inputs)
        for inputs, reply in zip(requests, pair.gpu.send_together(pair.on_gpu, requests), strict=True):
            pair.check(inputs, reply)

    def start(self) -> tuple[Graph, str]:
        g = Graph()
        return g, self.product(g, g.input("x", ["n", 256]))

    def product(self, g: Graph, x: str) -> str:
        return g("MatMul", x, g.weights(256, 256, fan_in=256))

    def test_a_diamond_leaves_the_gpu_and_comes_back(self) -> None:
        g, a = self.start()
        y = self.product(g, g("Mul", self.product(g, a), g("Softmax", a)))
        self.compare(g, [y, a], ["cuda", "cpu", "cuda"], cpu_ops=["Softmax"])

    def test_a_pipeline_stays_on_the_gpu_from_one_callee_to_the_next(self) -> None:
        gpu, (layer, a), g = self.gpu(), self.start(), Graph()
        for server in gpu, self.cpu:
            server.try_upload("layer", layer.program(a)).json()
        # The width is free, so each request is checked at the border.
        y = g("Call", g("Relu", g("Call", g("Neg", g.input("x", ["n", "width"])), model="layer")), model="layer")
        for op in g.ops:
            op["domain"] = "millrace" if op["op"] == "Call" else ""
        pair = self.pair(gpu, g.program(y), 1e-4, typical_dims={"n": 1 << 16, "width": 256})
        self.assertEqual(pair.devices(), ["cuda"])
        self.assertEqual(gpu.plan(pair.on_gpu)["memory"]["weights_bytes"] // (256 * 256 * 4), 1)
        requests = [{"x": g.weights(rows, 256)} for rows in (1, 5, 5, 5, 5, 2)]
        for inputs in requests:
            pair.check(inputs)
        narrow, *replies = gpu.send_together(pair.on_gpu, [{"x": g.weights(2, 255)}, *requests])
        self.assertIn("input 'x' has shape [2, 255], but the model takes [n, 256]", narrow.error()[2])
        for inputs, reply in zip(requests, replies, strict=True):
            pair.check(inputs, reply)

    def test_independent_regions(self) -> None:
        g, a = self.start()
        self.compare(g, [a, g("Softmax", "x")], ["cuda", "cpu"], cpu_ops=["Softmax"])

    def test_a_size_that_depends_on_the_data(self) -> None:
        g, a = self.start()
        kept = g("Compress", a, g("Greater", g("Gather", "x", np.array(0), axis=1), g.number(0)), axis=0)
        y = g("MatMul", kept, g.weights(*LARGE, fan_in=256))
        self.compare(g, [y], ["cuda", "cpu", "cuda"], cpu_ops=["Gather", "Greater"])

    def test_a_loop_whose_body_is_on_the_gpu(self) -> None:
        g, a = self.start()
        wide, narrow = g.operand(g.weights(*LARGE, fan_in=256)), g.operand(g.weights(*LARGE[::-1], fan_in=1024))
        ops = [
            {"op": "MatMul", "inputs": ["state", wide], "outputs": ["hidden"]},
            {"op": "MatMul", "inputs": ["hidden", narrow], "outputs": ["next"]},
        ]
        body = {"inputs": ["turn", "go", "state"], "ops": ops, "outputs": ["go", "next"]}
        self.compare(g, [g("Loop", np.array(3), None, a, body=body)], ["cuda", "cpu"])
