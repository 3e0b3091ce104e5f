"""Cases for every operator that runs on the GPU. A family of cases is one program, and so one compilation."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from client import Array
from graph import ints

OPSET = 29
FLOATS = ("float32", "float16")
NUMBERS = (*FLOATS, "int64")
INTEGERS = ("int32", "uint8")
BOOL = ("bool",)


@dataclass(frozen=True)
class Input:
    """Random elements from `low` up to `high`, of the case's type unless it names one. Requests differ in "n"."""

    shape: Sequence[int | str]
    low: float = -3
    high: float = 3
    dtype: str = ""
    # Whether it is spared the request that has NaN and infinities.
    is_finite: bool = False


@dataclass(frozen=True)
class Weights(Input):
    """The same, as a constant."""


@dataclass(frozen=True)
class ShapeOf(Input):
    """The shape of such an input."""


@dataclass
class Case:
    """A float operand is a scalar constant of the case's type."""

    op: str
    operands: Sequence[Input | Array | float | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    dtypes: Sequence[str] = FLOATS
    results: int = 1
    # A view is in no step of a plan, so it is put between two that are.
    is_view: bool = False


def each(ops: str, *operands: Any, dtypes: Sequence[str] = FLOATS, results: int = 1, **attributes: Any) -> list[Case]:
    return [Case(op, operands, attributes, dtypes, results) for op in ops.split()]


def indices(size: int, *shape: int | str, dtype: str = "int64") -> Input:
    return Input(shape, -size, size, dtype)


ROWS, ROW, CUBE, LONG = Input(["n", 37]), Input([37]), Input(["n", 5, 12]), Input(["n", 1300])
POSITIVE, SMALL = Input(["n", 37], 1, 4), Input(["n", 37], -0.9, 0.9)
IMAGE, WAVE = Input(["n", 4, 9, 10]), Input(["n", 4, 21])
CHANNELS = Weights([4], 0.5, 2)
SINGLE = ("float32",)

UNARY = [
    *each("Abs Neg Sign Relu", ROWS, dtypes=NUMBERS),
    *each("Asinh Atan Ceil Cos Cosh Erf Exp Expm1 Floor IsInf IsNaN Round Sin Sinh Tanh", ROWS),
    *each("Acosh Log Log1p Reciprocal Sqrt", POSITIVE),
    *each("Acos Asin Atanh Tan", SMALL),
    *each("Exp Sqrt", POSITIVE, dtypes=["float64"]),
    *each("IsInf", ROWS, detect_negative=0, dtypes=SINGLE),
    *each("Not", ROWS, dtypes=BOOL),
    *each("BitwiseNot", ROWS, dtypes=INTEGERS),
]

ACTIVATIONS = [
    # At minus infinity the CPU's kernel gives the limit, 0, and the GPU's gives the formula's NaN.
    *each("Gelu", Input(["n", 37], is_finite=True)),
    *each("HardSigmoid HardSwish Mish Selu Sigmoid Softplus Softsign", ROWS),
    *each("Celu Elu LeakyRelu Swish ThresholdedRelu", ROWS, alpha=0.75),
    *each("Gelu", ROWS, approximate="tanh"),
    *each("Shrink", ROWS, bias=0.25, lambd=1.0),
    *each("Clip", ROWS, -1.0, 2.0, dtypes=NUMBERS),
    *each("Clip", ROWS, None, Input([])),
    *each("PRelu", ROWS, Weights([37])),
    *each("SwiGLU GeGLU", ROWS, ROWS),
]

BINARY = [
    *each("Add Sub Mul Max Min", ROWS, ROW, dtypes=NUMBERS),
    *each("Add", Input(["n", 1, 12]), Input([5, 1]), dtypes=["float32", "float64", "int8"]),
    *each("Div", ROWS, POSITIVE, dtypes=NUMBERS),
    *each("Mod", ROWS, POSITIVE, dtypes=["int64"]),
    *each("Mod", ROWS, POSITIVE, fmod=1),
    *each("Pow", POSITIVE, ROWS),
    *each("Pow", ROWS, 2.0, dtypes=NUMBERS),
    *each("Sum Mean Max", ROWS, ROW, ROWS),
    *each("Equal Greater GreaterOrEqual Less LessOrEqual", ROWS, ROW, dtypes=["float32", "int64"]),
    *each("And Or Xor", ROWS, ROW, dtypes=BOOL),
    *each("BitwiseAnd BitwiseOr BitwiseXor", ROWS, ROW, dtypes=INTEGERS),
    *each("BitShift", Input(["n", 37], 0, 200), Input([37], 0, 8), direction="LEFT", dtypes=["uint8"]),
    *each("BitShift", Input(["n", 37], 0, 200), Input([37], 0, 8), direction="RIGHT", dtypes=["uint32"]),
    *each("Where", Input(["n", 1], dtype="bool"), ROWS, ROW, dtypes=NUMBERS),
]

CONVERSIONS = [
    *each("BitCast", ROWS, to="INT32", dtypes=SINGLE),
    *each("QuantizeLinear", ROWS, 0.02, np.array(7, np.int8)),
    *each("QuantizeLinear", IMAGE, CHANNELS, Weights([4], 0, 9, "uint8"), dtypes=SINGLE),
    *each("DequantizeLinear", Input(["n", 4, 9], -128, 128, "int8"), CHANNELS, Weights([4], dtype="int8")),
    *(Case("Cast", [ROWS], {"to": to}, SINGLE) for to in ["FP16", "FP64", "INT32", "INT64", "BOOL"]),
    *each("Cast", ROWS, to="FP32", dtypes=["float16", "int64", "uint8", "bool"]),
    *each("DynamicQuantizeLinear", LONG, dtypes=SINGLE, results=3),
    *each("CastLike", ROWS, Input([1], dtype="float64"), dtypes=SINGLE),
]

REDUCTIONS = [
    *each("ReduceSum ReduceMax ReduceMin", CUBE, ints(1), dtypes=NUMBERS),
    *each("ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp", CUBE, ints(-1), keepdims=0),
    *each("ReduceSum ReduceMean ReduceMax ReduceLogSumExp", LONG, ints(1), dtypes=SINGLE),
    *each("ReduceSum", IMAGE, ints(0, 2), dtypes=SINGLE),
    *each("ReduceMax", CUBE, dtypes=SINGLE),
    *each("ReduceLogSum", POSITIVE, ints(1)),
    *each("ReduceProd", Input(["n", 5, 12], 0.5, 1.5), ints(1)),
    *each("ArgMax ArgMin", CUBE, axis=1, dtypes=NUMBERS),
    *each("ArgMax ArgMin", LONG, axis=1, select_last_index=1, keepdims=0, dtypes=["int64"]),
    *each("CumSum", CUBE, np.array(1), dtypes=NUMBERS),
    *each("CumProd", Input(["n", 5, 12], 0.5, 1.5), np.array(2)),
    *each("CumSum", LONG, np.array(-1), exclusive=1, reverse=1, dtypes=SINGLE),
]

NORMALISATIONS = [
    *each("Softmax LogSoftmax", ROWS),
    *each("Softmax LogSoftmax", LONG, dtypes=SINGLE),
    *each("Softmax", CUBE, axis=1),
    *each("LayerNormalization", ROWS, Weights([37]), Weights([37])),
    *each("LayerNormalization", Input(["n", 1300], 9, 11), Weights([1300]), dtypes=SINGLE),
    *each("LayerNormalization", CUBE, Input([5, 12]), Input([5, 12]), axis=1, dtypes=SINGLE),
    *each("RMSNormalization", ROWS, Weights([37])),
    *each("BatchNormalization", IMAGE, CHANNELS, CHANNELS, CHANNELS, CHANNELS),
    *each("InstanceNormalization", IMAGE, CHANNELS, CHANNELS),
    *each("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=2),
]

POOLS = [
    *each("GlobalAveragePool GlobalMaxPool", IMAGE),
    *each("MaxPool AveragePool", IMAGE, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], ceil_mode=1),
    *each("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1, dtypes=SINGLE),
    *each("MaxPool", WAVE, kernel_shape=[3], dilations=[2], dtypes=SINGLE),
]

MOVEMENT = [
    *each("Transpose", CUBE, perm=[0, 2, 1], dtypes=[*NUMBERS, "bool"]),
    *each("Transpose", IMAGE, perm=[2, 0, 3, 1]),
    *each("Transpose", Input(["n", 70, 45]), perm=[0, 2, 1]),
    *each("Concat", CUBE, Input(["n", 2, 12]), CUBE, axis=1, dtypes=NUMBERS),
    *each("Concat", ROWS, Weights([2, 37]), axis=0),
    *each("Split", CUBE, ints(1, 4, 7), axis=2, results=3),
    *each("Slice", CUBE, ints(1, -1), ints(4, -100), ints(1, 2), ints(2, -3), dtypes=NUMBERS),
    *each("Expand", Input(["n", 1, 12]), ints(2, 1, 5, 1), dtypes=NUMBERS),
    *each("Tile", CUBE, ints(2, 1, 3)),
    *each("Pad", CUBE, ints(0, 1, -2, 0, 2, 3), 1.5),
    *(Case("Pad", [CUBE, ints(0, 1, 3, 0, 2, 0)], {"mode": mode}, SINGLE) for mode in ["reflect", "edge", "wrap"]),
    *each("Trilu", CUBE, np.array(1), upper=0),
    *each("DepthToSpace", IMAGE, blocksize=2, mode="CRD"),
    *each("DepthToSpace", Input(["n", 8, 3, 5]), blocksize=2, dtypes=SINGLE),
    *each("SpaceToDepth", Input(["n", 2, 4, 6]), blocksize=2),
    *each("ConstantOfShape", ShapeOf(["n", 37]), value=np.array([1.5], np.float32), dtypes=SINGLE),
    *each("Range", -3.0, Input([], 200, 400), 2.0, dtypes=["float32", "int64"]),
    *each("Gather", Weights([11, 37]), indices(11, "n", 3), dtypes=NUMBERS),
    *each("Gather", CUBE, indices(12, 2, 3, dtype="int32"), axis=2),
    *each("GatherElements", CUBE, indices(5, "n", 7, 12), axis=1),
    *each("GatherND", CUBE, indices(5, "n", 4, 1), batch_dims=1),
    *each("GatherND", Weights([5, 6, 3]), indices(5, "n", 2)),
]

VIEWS = [
    Case("Reshape", [CUBE, ints(-1, 6)], is_view=True),
    Case("Flatten", [CUBE], is_view=True),
    Case("Squeeze", [Input(["n", 1, 12]), ints(1)], is_view=True),
    Case("Unsqueeze", [CUBE, ints(0, 2)], is_view=True),
    Case("Identity", [CUBE], is_view=True),
    Case("Dropout", [CUBE], is_view=True),
]

BYTES, MATRIX = Input(["n", 37], 0, 256, "uint8"), Weights([37, 21], -128, 128, "int8")
ZEROS = np.array(131, np.uint8), Weights([21], -9, 9, "int8")
PRODUCTS = [
    *each("MatMul", ROWS, Weights([37, 21])),
    *each("MatMul", Input(["n", 96]), Weights([96, 21])),
    *each("MatMul", CUBE, Input(["n", 12, 7])),
    *each("MatMul", Input([3, 5]), CUBE),
    *each("MatMul", Input(["n", 1, 3, 5]), Input([2, 5, 4])),
    *each("MatMul", ROWS, ROW),
    *each("Gemm", ROWS, Weights([16, 37]), Weights([16]), transB=1),
    *each("Gemm", Input([37, "n"]), Input([37, 9]), Input(["n", 1]), transA=1, alpha=0.5, beta=2.0),
    *each("MatMulInteger", BYTES, MATRIX, *ZEROS, dtypes=SINGLE),
    *each("QLinearMatMul", BYTES, 0.02, ZEROS[0], MATRIX, Weights([21], 0.5, 2), ZEROS[1], 30.0, ZEROS[0]),
]

CONVOLUTIONS = [
    *each("Conv", IMAGE, Weights([6, 4, 3, 3]), Weights([6]), pads=[1, 1, 1, 1]),
    *each("Conv", IMAGE, Weights([8, 4, 1, 1])),
    *each("Conv", IMAGE, Weights([6, 2, 3, 2]), group=2, strides=[2, 1], dilations=[1, 2]),
    *each("Conv", IMAGE, Weights([4, 1, 3, 3]), group=4, pads=[0, 1, 2, 0]),
    *each("Conv", IMAGE, Input([3, 4, 2, 2]), Input([3]), auto_pad="SAME_UPPER", dtypes=SINGLE),
    *each("Conv", WAVE, Weights([5, 4, 3]), Weights([5]), strides=[2], pads=[1, 1]),
    *each("Conv", Input(["n", 20, 12, 13]), Weights([70, 20, 3, 3]), pads=[1, 1, 1, 1], dtypes=SINGLE),
    *each("Conv", Input(["n", 2, 4, 5, 6]), Weights([3, 2, 2, 3, 2]), dtypes=SINGLE),
    *each("ConvTranspose", IMAGE, Weights([4, 3, 3, 2]), Weights([6]), group=2, strides=[2, 3], pads=[1, 0, 0, 1]),
    *each("ConvTranspose", WAVE, Weights([4, 5, 4]), strides=[2], output_padding=[1], dtypes=SINGLE),
]
