"""Kernels on the ends of each type's range, on empty tensors, and on the shapes that choose their rarer paths."""

import itertools
import os

import numpy as np
import operator_cases as cases
from client import DATATYPES, Array, Tensors
from comparison import Comparison
from graph import Graph, ints

# Each type is a compilation, so only a few are tried unless this is set.
# The GPU has no text, and NumPy has no BF16.
PLAIN = {dtype: name for dtype, name in DATATYPES.items() if name not in ("BYTES", "BF16")}
TYPES = sorted(PLAIN.keys() - {"bool"}) if "TEST_EVERY_TYPE" in os.environ else ["float32", "int8", "uint64"]
TOLERANCES = {"float16": 2e-3, "float32": 2e-5, "float64": 1e-12}

FOR_NUMBERS = "Abs Sign Shrink", "Add Sub Mul Min Max Div Mod Pow PRelu Equal Less GreaterOrEqual"
FOR_INTEGERS = "BitwiseNot", "BitwiseAnd BitwiseXor"
FOR_FLOATS = (
    "Acos Acosh Asinh Atanh Ceil Celu Cosh Elu Erf Exp Expm1 HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log "
    "Log1p Mish Neg Reciprocal Relu Round Selu Sigmoid Softplus Softsign Sqrt Swish Tanh ThresholdedRelu",
    "Sum Mean",
)


def extremes(dtype: str) -> Array:
    if "float" in dtype:
        info = np.finfo(dtype)
        return np.array([np.nan, np.inf, -np.inf, info.max, info.min, info.tiny, 0, -0.0, 1, -1, 2.5, -3, 300], dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, -1, 2, 3, -7, limits.bits - 1, limits.bits]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


class Extremes(Comparison):
    def compare(self, g: Graph, outputs: list[str], *requests: Tensors, floor: float = 1) -> None:
        """Each element is held to its own magnitude, or to `floor` if that is more."""
        gpu, program, failures = self.gpu(), g.program(*outputs), []
        on_gpu, on_cpu = gpu.upload(program), self.cpu.upload(program)
        self.assertEqual([step["op"] for step in gpu.plan(on_gpu)["steps"] if step["device"] != "cuda"], [])
        for inputs in requests:
            got = gpu.infer(on_gpu, inputs)
            for name, want in self.cpu.infer(on_cpu, inputs).items():
                tolerance, what = TOLERANCES.get(want.dtype.name), f"{name} of {[x.shape for x in inputs.values()]}"
                try:
                    if tolerance:
                        np.testing.assert_allclose(
                            got[name], want, tolerance, tolerance * floor, True, what, strict=True
                        )
                    else:
                        np.testing.assert_array_equal(got[name], want, what, strict=True)
                except AssertionError as error:
                    failures.append(str(error))
        self.assertFalse(failures, "\n".join(failures))

    def test_pointwise_operators_on_every_pair_of_extremes(self) -> None:
        for dtype in TYPES:
            g, values, is_float = Graph(dtype, cases.OPSET), extremes(dtype), "float" in dtype
            a, b = g.input("a", ["n", "m"]), g.input("b", ["m"])
            own = FOR_FLOATS if is_float else FOR_INTEGERS
            unary = [g(op, a) for op in f"{FOR_NUMBERS[0]} {own[0]}".split()]
            binary = [g(op, a, b) for op in f"{FOR_NUMBERS[1]} {own[1]}".split()]
            others = [g("Mod", a, b, fmod=1), *(g("Cast", a, to=to) for to in PLAIN.values())]
            others.append(g("Cast", g("Cast", a, to="BF16"), to="FP32"))
            if is_float:
                others.append(g("GeGLU", a, a))
            if dtype.startswith("uint"):
                others += [g("BitShift", a, b, direction=direction) for direction in ("LEFT", "RIGHT")]
            # Integer zeros would be faults.
            values = values if is_float else values[values != 0]
            with self.subTest(dtype):
                grid = np.repeat(values[:, None], len(values), 1)
                self.compare(g, unary + binary + others, {a: grid, b: values}, floor=1e-30)

    def test_rows_of_extremes(self) -> None:
        for dtype in TYPES:
            g, ops = Graph(dtype, cases.OPSET), ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceL1", "ReduceProd"]
            x = g.input("x", ["n", 2])
            ops += ["ReduceLogSumExp"] * ("float" in dtype) + ["ReduceMean", "ReduceL2"] * (dtype in cases.FLOATS)
            outputs = [g(op, x, ints(1)) for op in ops] + [g("CumSum", x, np.array(1))]
            outputs += [g(op, x, axis=1, select_last_index=last) for op in ("ArgMax", "ArgMin") for last in (0, 1)]
            if dtype in cases.FLOATS:
                outputs += [g("Softmax", x), g("LogSoftmax", x)]
                outputs += g.results("LayerNormalization", 3, x, np.ones(2, dtype))
                outputs += g.results("MaxPool", 2, g("Unsqueeze", x, ints(1)), kernel_shape=[2])
                outputs += [g("AveragePool", g("Unsqueeze", x, ints(1)), kernel_shape=[2])]
            with self.subTest(dtype):
                self.compare(g, outputs, {x: np.array([*itertools.product(extremes(dtype), repeat=2)], dtype)})

    def test_rows_of_every_length(self) -> None:
        g = Graph(opset=cases.OPSET)
        x, scale = g.input("x", ["a", "b", "c"]), g.input("scale", ["a", 1, "c"])
        axes = [ints(0), ints(2), ints(0, 2), ints(0, 1, 2)]
        outputs = [g(op, x, along) for op in ("ReduceSum", "ReduceMax", "ReduceLogSumExp") for along in axes]
        outputs += [g("Softmax", x, axis=axis) for axis in (1, 2)] + [g("LayerNormalization", x, scale, axis=1)]
        outputs += [g("CumSum", x, np.array(axis), reverse=axis % 2) for axis in (1, 2)]
        outputs += [g("ArgMax", x, axis=1), g("Transpose", x), g("Pad", x, ints(1, 0, 0, 0, 2, 1))]
        shapes = [(1, 1, 1), (0, 3, 2), (2, 3, 0), (3, 9, 7), (9, 2, 130), (2, 1, 20011), (1, 20011, 2), (2, 300, 33)]
        requests = [{x: g.weights(*shape), scale: g.weights(shape[0], 1, shape[2])} for shape in shapes]
        self.compare(g, outputs, *requests)

    def test_norms_of_equal_offset_and_vast_rows(self) -> None:
        g = Graph(opset=cases.OPSET)
        x, row, pair = g.input("x", ["n", 2, 384]), g.weights(384), g.weights(2)
        outputs = [g("LayerNormalization", x, row, row, epsilon=1e-12), g("RMSNormalization", x, row)]
        outputs += [g("InstanceNormalization", x, pair, pair), g("GroupNormalization", x, pair, pair, num_groups=1)]
        noise, most = np.tanh(g.weights(1, 2, 384)), np.finfo("float32").max
        rows = [noise * 0 + 7.3, noise * 0 + most, noise + 1e6, noise * most, noise * 1e-30]
        self.compare(g, outputs, {x: np.concatenate(rows).astype("float32")})

    def test_an_odd_number_reaches_only_the_windows_that_hold_it(self) -> None:
        g = Graph()
        x = g.input("x", [3, 32, 12, 12])
        y, images = g("Conv", x, g.weights(32, 32, 3, 3, fan_in=288), pads=[1] * 4), g.weights(3, 32, 12, 12)
        images[:, 0, 5, 5] = np.nan, np.inf, 1e9
        self.compare(g, [y], {x: images})

    def test_products_with_empty_and_broadcast_axes(self) -> None:
        g = Graph()
        a, b, c = g.input("a", ["p", 1, "m", "k"]), g.input("b", ["q", "k", "n"]), g.input("c", ["n"])
        left, right = g.input("left", ["m", "k"]), g.input("right", ["k", "n"])
        outputs = [g("MatMul", a, b), g("MatMul", left, b), g("MatMul", a, right), g("MatMul", c, c)]
        outputs += [g("Gemm", left, right, c, beta=beta) for beta in (0.0, 1.0, 0.5)]
        requests = []
        for p, q, m, k, n in (2, 3, 4, 0, 5), (2, 3, 0, 4, 5), (2, 3, 4, 5, 0), (1, 1, 1, 1, 1), (20, 2, 3, 4, 5):
            shapes = {a: (p, 1, m, k), b: (q, k, n), c: (n,), left: (m, k), right: (k, n)}
            requests.append({name: g.weights(*shape) for name, shape in shapes.items()})
        self.compare(g, outputs, *requests)

    def test_windows_that_overhang(self) -> None:
        g = Graph(opset=cases.OPSET)
        x = g.input("x", ["n", 8, "height", "width"])
        window = {"kernel_shape": [3, 2], "strides": [2, 3], "dilations": [2, 1], "pads": [2, 1, 3, 0], "ceil_mode": 1}
        spread = g("ConvTranspose", x, g.weights(8, 9, 3, 2, fan_in=16), strides=[2, 3], dilations=[2, 1])
        padded = g("Conv", x, g.weights(70, 4, 2, 3, fan_in=24), g.weights(70), group=2, pads=[0, 2, 3, 1])
        outputs = [spread, padded, *g.results("MaxPool", 2, x, storage_order=1, **window), g("GlobalMaxPool", padded)]
        for image in x, padded:
            outputs += [g("AveragePool", image, count_include_pad=counts, **window) for counts in (0, 1)]
        shapes = (1, 8, 1, 1), (0, 8, 4, 4), (3, 8, 6, 11)
        self.compare(g, outputs, *({x: g.weights(*shape)} for shape in shapes))

    def test_attention_zeroes_only_the_queries_with_no_key(self) -> None:
        g = Graph(opset=cases.OPSET)
        q, k, mask = g.input("q", [1, 2, "s", 8]), g.input("k", [1, 2, "t", 8]), g.input("mask", [1, 1, "s", "t"])
        inputs = {q: g.weights(1, 2, 5, 8), k: g.weights(1, 2, 40, 8), mask: g.weights(1, 1, 5, 40)}
        inputs[q][0, 0, 1:3, 0], inputs[mask][0, 0, 2:4], inputs[mask][0, 0, 4, :35] = np.nan, -np.inf, -np.inf
        self.compare(g, [g("Attention", q, k, k, mask)], inputs)

    def test_attention_with_windows_lengths_and_shared_heads(self) -> None:
        g = Graph(opset=cases.OPSET)
        q, k, v = g.input("q", ["n", 4, "s", 8]), g.input("k", ["n", 2, "t", 8]), g.input("v", ["n", 2, "t", 5])
        mask, lengths = g.input("mask", ["n", 1, 1, "t"]), g.input("lengths", ["n"], "int64")
        outputs = [
            g("Attention", q, k, v, is_causal=1),
            g("Attention", q, k, v, mask, left_window_size=40, right_window_size=3),
            g("Attention", q, k, v, None, k, v, is_causal=1, left_window_size=70),
            g("Attention", q, k, v, mask, None, None, lengths, is_causal=1),
        ]
        requests = []
        for n, s, t in (2, 150, 150), (1, 1, 70), (2, 70, 3), (1, 3, 0):
            shapes = {q: (n, 4, s, 8), k: (n, 2, t, 8), v: (n, 2, t, 5), mask: (n, 1, 1, t)}
            inputs = {name: g.weights(*shape) for name, shape in shapes.items()}
            inputs[mask][0, ..., :5], inputs[v][0, 0, 100:101, 0], inputs[k][0, 1, 120:121, 0] = -np.inf, np.nan, np.nan
            requests.append(inputs | {lengths: np.array([t, t // 2][:n])})
        self.compare(g, outputs, *requests)

    def test_rotary_embedding(self) -> None:
        g = Graph(opset=cases.OPSET)
        x, heads = g.input("x", ["n", "s", 24]), g.input("heads", ["n", 2, "s", 8])
        cos, sin = g.input("cos", ["n", "s", 4]), g.input("sin", [1, "s", 4])
        outputs = [
            g("RotaryEmbedding", x, cos, sin, num_heads=2, rotary_embedding_dim=8),
            g("RotaryEmbedding", heads, cos, sin, interleaved=1),
        ]
        shapes = [{x: (n, s, 24), heads: (n, 2, s, 8), cos: (n, s, 4), sin: (1, s, 4)} for n, s in [(3, 7), (1, 1)]]
        self.compare(g, outputs, *({name: g.weights(*shape) for name, shape in each.items()} for each in shapes))

    def test_attention_whose_operands_broadcast(self) -> None:
        g = Graph()
        q, k, v = g.input("q", ["n", 3, "s", 6]), g.input("k", ["n", 1, 6, "t"]), g.input("v", [1, "t", 3, 70])
        weights = g("Softmax", g("Add", g("MatMul", q, k), mask := g.input("mask", ["t"])))
        result = g("Transpose", g("MatMul", weights, g("Transpose", v, perm=[0, 2, 1, 3])), perm=[2, 0, 3, 1])
        requests = []
        for n, s, t in (2, 65, 33), (1, 1, 1), (2, 3, 0), (2, 0, 3), (1, 4, 70):
            shapes = {q: (n, 3, s, 6), k: (n, 1, 6, t), v: (1, t, 3, 70), mask: (t,)}
            requests.append({name: g.weights(*shape) for name, shape in shapes.items()})
        requests[-1][mask][:64] = -np.inf
        self.compare(g, [result], *requests)
