"""Checks single operators, mostly of com.microsoft, against ONNX Runtime. Usage: compare_fused.py HOST:PORT"""

import sys
from collections.abc import Iterator, Sequence
from itertools import count, product
from typing import Any

import numpy as np
from beside_onnxruntime import Array, Case, check_all
from onnx import ValueInfoProto, helper, numpy_helper, parser

RANDOM, NUMBERS = np.random.default_rng(0), count()


def noise(*shape: int) -> Array:
    return RANDOM.normal(size=shape).astype(np.float32)


def levels(*shape: int) -> Array:
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def ints(values: Any) -> Array:
    return np.array(values, np.int32)


def node(
    op: str, operands: Sequence[Array | None], fixed: str = "", results: int = 1, steps: str = "", **more: Any
) -> Case:
    """`fixed` lists the positions of the constants. Inputs with 3 axes have their first two symbolic."""
    named = {f"x{index}": x for index, x in enumerate(operands) if x is not None}
    constants = [numpy_helper.from_array(named.pop(f"x{index}"), f"x{index}") for index in fixed.split()]
    inputs = []
    for name, x in named.items():
        shape = ["batch", f"length{x.shape[1]}", x.shape[2]] if x.ndim == 3 else x.shape
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    tolerance, outputs = more.pop("tolerance", 1e-4), [f"y{index}" for index in range(results)]
    names = ["" if x is None else f"x{index}" for index, x in enumerate(operands)]
    written = helper.make_node(op, names, outputs, domain=more.pop("domain", "com.microsoft"), **more)
    graph = helper.make_graph([written], op, inputs, [ValueInfoProto(name=name) for name in outputs], constants)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return Case(f"{op}-{next(NUMBERS)}", model, [named], tolerance, steps=steps)


def layers() -> Iterator[Case]:
    x, row = noise(2, 3, 8), noise(8)
    yield from (node(op, [x]) for op in ("Gelu", "QuickGelu"))
    yield from (node(op, [x, row], "1") for op in ("BiasGelu", "FastGelu"))
    yield node("SimplifiedLayerNormalization", [x, row], "1", 2, "RMSNormalization", domain="")
    yield node("SkipLayerNormalization", [x, noise(3, 8), row, noise(8), noise(8)], "2 3 4", steps="LayerNormalization")
    yield node("SkipSimplifiedLayerNormalization", [x, noise(2, 3, 8), row, noise(8)], "2 3", steps="RMSNormalization")
    ids, tables = ints([[1, 4, 0], [2, 2, 3]]), [noise(5, 8), noise(6, 8), noise(2, 8), row, noise(8)]
    yield node(
        "EmbedLayerNormalization", [ids, ids % 2, *tables, ints([[1, 1, 0], [1, 0, 0]]), 4 - ids], "2 3 4 5 6", 3
    )
    for flags in product([0, 1], repeat=4):
        flipped: dict[str, Any] = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
        yield node("FusedMatMul", [noise(2, 2, 2, 2), noise(2, 2, 2, 2)], alpha=0.5, **flipped)
    hard: dict[str, Any] = {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4}
    yield node("FusedGemm", [noise(3, 8), noise(8, 8), row], "1 2", transB=1, **hard)
    image = [noise(1, 2, 5, 5), noise(8, 2, 3, 3), row, noise(1, 8, 3, 3)]
    yield node("FusedConv", image, "1 2", activation="LeakyRelu", activation_params=[0.2])
    yield node("CDist", [noise(3, 11), noise(4, 11)], metric="euclidean")


def attention() -> Iterator[Case]:
    x, weights, flags = noise(2, 3, 8), [noise(8, 24), noise(24)], ints([[1, 1, 0], [0, 1, 1]])
    fused: dict[str, Any] = {"num_heads": 2, "steps": "Attention"}
    for mask in [None, flags, np.stack([flags] * 3, 1)]:
        yield node("Attention", [x, *weights, mask], "1 2", **fused)
    yield from (node("Attention", [x, *weights, ints(mask)], "1 2", num_heads=2) for mask in ([2, 3], [3, 2, 1, 0]))
    yield node("Attention", [x, *weights, None, None, noise(1, 2, 3, 3)], "1 2", qkv_hidden_sizes=[6, 6, 12], **fused)
    padded = ints([[0, 1, 1, 1, 1], [1] * 5])
    yield node("Attention", [x, *weights, padded, noise(2, 2, 2, 2, 4)], "1 2", 2, unidirectional=1, scale=0.3, **fused)

    k, v, past = noise(2, 5, 8), noise(2, 5, 12), [noise(2, 2, 2, 4), noise(2, 2, 2, 4)]
    yield node("MultiHeadAttention", [x, k, v, noise(28), padded, noise(2, 1, 3, 5)], "3", **fused)
    yield node("MultiHeadAttention", [x, *past, noise(24)], "3", **fused)
    yield node("MultiHeadAttention", [x, x + 1, -x, None, None, None, *past], results=3, unidirectional=1, **fused)


def causal_edges() -> Iterator[Case]:
    causal: dict[str, Any] = {"num_heads": 2, "unidirectional": 1, "steps": "Attention"}
    for queries, keys, held, masked in product([1, 2, 4], [1, 3], [0, 2], [False, True]):
        qkv = [noise(2, length, 8) for length in (queries, keys, keys)]
        mask = ints([np.arange(held + keys) > 0, np.zeros(held + keys)]) if masked else None
        past = [noise(2, 2, held, 4), noise(2, 2, held, 4)] if held else []
        # Whole scores would lose their last digits beside the default of -10000.
        yield node("MultiHeadAttention", [*qkv, None, mask, None, *past], "", 3, mask_filter_value=-30.0, **causal)
    yield node("MultiHeadAttention", [noise(2, 1, 8), noise(2, 2, 3, 4), noise(2, 2, 3, 4)], **causal)
    x, bias = noise(1, 3, 8), noise(1, 2, 3, 3)
    bias[0, 0, 0, 0], bias[0, 1, 2, 1] = -np.inf, np.nan
    yield node("MultiHeadAttention", [x, x, x, None, None, bias], **causal)
    step = [noise(2, 1, 8), noise(8, 24), noise(24), ints([[0, 1, 1], [1, 1, 1]]), noise(2, 2, 2, 2, 4)]
    yield node("Attention", step, "1 2", 2, **causal)


def decoders() -> Iterator[Case]:
    angles, positions = [noise(9, 8), noise(9, 8)], np.array([[0, 3, 8], [5, 1, 1]])
    for interleaved in (0, 1):
        yield node("RotaryEmbedding", [noise(2, 3, 32), positions, *angles], "2 3", interleaved=interleaved)
    yield node("RotaryEmbedding", [noise(2, 2, 3, 16), np.array([4]), *angles], "2 3")
    yield node("RotaryEmbedding", [noise(2, 3, 48), positions, *angles], "2 3", num_heads=2, rotary_embedding_dim=16)

    def grouped(new: int, held: int, last: list[int], *rest: Array | None, packed: bool = False, **more: Any) -> Case:
        batch = len(last)
        qkv: list[Array | None] = [noise(batch, new, width) for width in (64, 32, 32)]
        qkv = [noise(batch, new, 128), None, None] if packed else qkv
        past = [noise(batch, 2, held, 16), noise(batch, 2, held, 16)]
        operands = [*qkv, *past, ints(last), ints(max(last) + 1), *rest]
        return node("GroupQueryAttention", operands, "", 3, "Attention", num_heads=4, kv_num_heads=2, **more)

    yield grouped(5, 0, [4, 4])
    yield grouped(1, 0, [0, 0])
    yield grouped(1, 4, [4, 0], local_window_size=2)
    padded = grouped(5, 0, [4, 1])
    # ONNX Runtime leaves the cache's padding unspecified.
    del padded.model.graph.output[1:]
    yield padded
    yield grouped(5, 0, [4], *angles, packed=True, do_rotary=1, local_window_size=2)
    yield grouped(1, 4, [4, 2], *angles, do_rotary=1, rotary_interleaved=1, scale=0.2)
    yield grouped(1, 8, [4, 2], *angles, np.array([[7], [1]]), do_rotary=1)
    yield grouped(3, 0, [2, 2], *angles, positions, do_rotary=1)
    yield grouped(3, 4, [6], *angles, None, noise(1, 4, 3, 7), do_rotary=1, local_window_size=3)
    yield grouped(3, 0, [2], causal=0)
    capped = grouped(3, 2, [4], softcap=2.0)
    capped.steps = "Softmax"
    yield capped


def decoder_layer() -> Iterator[Case]:
    """As ONNX Runtime's model builder writes one, with the lengths computed from the mask."""
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        layer (float[b, s, 64] x, int64[b, t] mask, float[b, 2, p, 16] past_k, float[b, 2, p, 16] past_v)
            => (float[b, s, 64] y, float[b, s, 64] sum, float[b, 2, t, 16] k, float[b, 2, t, 16] v)
        <int64[1] axes = {1}, int64 one = {1}> {
            lengths = ReduceSum(mask, axes)
            last = Sub(lengths, one)
            last32 = Cast<to = 6>(last)
            shape = Shape(mask)
            total = Gather(shape, one)
            total32 = Cast<to = 6>(total)
            qkv = com.microsoft.MatMulNBits<K = 64, N = 128, block_size = 32>(x, w, scales)
            heads, k, v = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
                qkv, "", "", past_k, past_v, last32, total32, cos, sin)
            out = MatMul(heads, o)
            y, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(out, x, gamma)
        }""")
    weights = {"w": levels(128, 2, 16), "scales": noise(128, 2) / 32, "o": noise(64, 64), "gamma": noise(64)}
    weights |= {"cos": noise(9, 8), "sin": noise(9, 8)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    requests = [
        {"x": noise(batch, new, 64), "mask": np.ones((batch, held + new), np.int64)}
        | {name: noise(batch, 2, held, 16) for name in ("past_k", "past_v")}
        for batch, new, held in [(2, 5, 0), (2, 1, 5), (1, 3, 6)]
    ]
    yield Case("decoder-layer", model, requests, steps="MatMulNBits Attention RMSNormalization")


def no_turns() -> Iterator[Case]:
    """Only the body's declaration tells how many elements a turn would keep."""
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        idle (int64 turns, bool yes, float[n] x, bool[n] keep) => (float[t, 2] rows) {
            rows = Loop(turns, yes) <body = turn (int64 i, bool go) => (bool on, float[2] row) {
                on = Identity(go)
                both = And(keep, go)
                row = Compress(x, both)
            }>
        }""")
    fixed = {"yes": np.array(True), "x": noise(3), "keep": np.array([True, False, True])}
    yield Case("no-turns", model, [fixed | {"turns": np.array(turns)} for turns in (0, 2)])


def few_bits() -> Iterator[Case]:
    for bits, (depth, block), length in product([2, 4, 8], [(96, 32), (40, 16)], [1, 7]):
        sizes: dict[str, Any] = {"K": depth, "N": 37, "bits": bits, "block_size": block, "steps": "MatMulNBits"}
        operands: list[Array | None] = [noise(1, length, depth), levels(37, 3, block * bits // 8), noise(37, 3)]
        yield node("MatMulNBits", operands, "1 2", **sizes)
        yield node("MatMulNBits", [*operands, levels(37, -(-3 * bits // 8)), None, noise(37)], "1 2 3 5", **sizes)
        if bits == 4:
            yield node("MatMulNBits", [*operands, noise(37, 3) + 8], "1 2 3", **sizes)
            yield node("MatMulNBits", operands, "1 2", accuracy_level=4, tolerance=2e-2, **sizes)
    halves: list[Array | None] = [noise(1, 2, 32).astype("f2"), levels(5, 1, 16), noise(5, 1).astype("f2")]
    yield node("MatMulNBits", halves, "1 2", steps="MatMulNBits", K=32, N=5, block_size=32, tolerance=2e-3)
    for bits in (4, 8):
        table: list[Array | None] = [levels(5, 6 * bits), np.array([[4, -2, 0]]), noise(5, 3)]
        yield node("GatherBlockQuantized", table, "0 2", bits=bits, block_size=16)
        yield node("GatherBlockQuantized", [*table, levels(5, -(-3 * bits // 8))], "0 2 3", bits=bits, block_size=16)


def eight_bits() -> Iterator[Case]:
    def quantized(*shape: int) -> list[Array]:
        return [levels(*shape), np.array(0.02, np.float32), np.array(120, np.uint8)]

    x = quantized(1, 4, 4, 4)
    result: list[Array] = [np.array(0.03, np.float32), np.array(100, np.uint8)]
    yield from (node(op, [*x, *quantized(4), *result], tolerance=1) for op in ("QLinearAdd", "QLinearMul"))
    unary: dict[str, dict[str, Any]] = {
        "QLinearSigmoid": {},
        "QLinearLeakyRelu": {"alpha": 0.3},
        "QLinearGlobalAveragePool": {"channels_last": 1},
        "QLinearAveragePool": {"kernel_shape": [2, 2]},
    }
    yield from (node(op, [*x, *result], tolerance=1, **attributes) for op, attributes in unary.items())
    shares: list[Array] = [np.array(1 / 256, np.float32), np.array(0, np.uint8)]
    yield from (node("QLinearSoftmax", [*x, *shares], tolerance=1, axis=2, opset=opset) for opset in (11, 13))
    yield node("QLinearConcat", [*result, *x, *quantized(1, 2, 4, 4)], tolerance=1, axis=1)
    gemm = [*quantized(3, 8), *quantized(5, 8), ints([900, -700, 0, 5, 60])]
    yield from (
        node("QGemm", [*gemm, *to], "3 4 5", tolerance=1 if to else 1e-4, transB=1, alpha=0.5) for to in ([], result)
    )
    weights = [levels(8, 5), noise(5), levels(5), noise(5)]
    yield node("DynamicQuantizeMatMul", [noise(2, 3, 8), *weights], "1 2 3 4")
    yield node("MatMulIntegerToFloat", [levels(3, 8), weights[0], result[0], weights[1], result[1], *weights[2:]], "1")


if __name__ == "__main__":
    check_all(sys.argv[1], [layers, attention, causal_edges, decoders, decoder_layer, no_turns, few_bits, eight_bits])
