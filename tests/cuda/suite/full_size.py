"""BERT-base, ViT-B/16 and ResNet-50 at their true sizes, as ONNX files that are spelt as exporters spell them.

Their weights overlap in one small file of random numbers, so they cost little to write and to store.
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from client import Array
from graph import ints
from onnx import TensorProto, helper, numpy_helper

LAYERS, WIDTH, HEADS = 12, 768, 12
# BERT has 30,522 words. A longer table changes no call.
WORDS = 4096
STORED_NUMBERS = WORDS * WIDTH + (1 << 16)


class Network:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.constants: list[TensorProto] = []

    def input(self, name: str, element: int, *shape: int | str) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def weights(self, *shape: int) -> str:
        """Each starts further into the file, so that no two are equal."""
        tensor = TensorProto(name=f"weights{len(self.constants)}", data_type=TensorProto.FLOAT, dims=shape)
        tensor.data_location = TensorProto.EXTERNAL
        place = {"location": "weights", "offset": 64 * len(self.constants), "length": 4 * math.prod(shape)}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        self.constants.append(tensor)
        return tensor.name

    def operand(self, operand: str | Array | float) -> str:
        if isinstance(operand, str):
            return operand
        array = operand if isinstance(operand, np.ndarray) else np.array(operand, np.float32)
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def __call__(self, op: str, *operands: str | Array | float, **attributes: Any) -> str:
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [*map(self.operand, operands)], [name], name, **attributes))
        return name

    def save(self, folder: Path, output: str) -> Path:
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, folder.name, self.inputs, [result], self.constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        folder.mkdir()
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        np.random.default_rng(0).normal(0, 0.02, STORED_NUMBERS).astype(np.float32).tofile(folder / "weights")
        return folder / "model.onnx"

    def linear(self, x: str, inputs: int = WIDTH, outputs: int = WIDTH) -> str:
        return self("Add", self("MatMul", x, self.weights(inputs, outputs)), self.weights(outputs))

    def norm(self, x: str) -> str:
        return self("LayerNormalization", x, self.weights(WIDTH), self.weights(WIDTH))

    def attention(self, x: str, mask: str = "") -> str:
        def heads(*perm: int) -> str:
            return self("Transpose", self("Reshape", self.linear(x), ints(0, 0, HEADS, WIDTH // HEADS)), perm=perm)

        scores = self("Div", self("MatMul", heads(0, 2, 1, 3), heads(0, 2, 3, 1)), (WIDTH // HEADS) ** 0.5)
        mixed = self("MatMul", self("Softmax", self("Add", scores, mask) if mask else scores), heads(0, 2, 1, 3))
        return self.linear(self("Reshape", self("Transpose", mixed, perm=[0, 2, 1, 3]), ints(0, 0, WIDTH)))

    def feed_forward(self, x: str) -> str:
        wide = self.linear(x, outputs=4 * WIDTH)
        gate = self("Add", self("Erf", self("Div", wide, 2**0.5)), 1)
        return self.linear(self("Mul", self("Mul", wide, gate), 0.5), inputs=4 * WIDTH)

    def convolution(self, x: str, inputs: int, outputs: int, size: int, stride: int = 1) -> str:
        """Exporters fold the batch norm into the weights and the bias."""
        weights, bias = self.weights(outputs, inputs, size, size), self.weights(outputs)
        return self("Conv", x, weights, bias, strides=[stride] * 2, pads=[size // 2] * 4)


def bert(folder: Path) -> Path:
    g = Network()
    names = "input_ids", "attention_mask", "token_type_ids"
    ids, keep, types = (g.input(name, TensorProto.INT64, "batch", "sequence") for name in names)
    positions = g("Range", np.array(0), g("Gather", g("Shape", ids), np.array(1)), np.array(1))
    hidden = g("Sub", 1, g("Cast", g("Unsqueeze", keep, ints(1, 2)), to=TensorProto.FLOAT))
    mask = g("Mul", hidden, float(np.finfo(np.float32).min))
    x = g("Add", g("Gather", g.weights(WORDS, WIDTH), ids), g("Gather", g.weights(2, WIDTH), types))
    x = g.norm(g("Add", x, g("Gather", g.weights(512, WIDTH), positions)))
    for _ in range(LAYERS):
        x = g.norm(g("Add", g.attention(x, mask), x))
        x = g.norm(g("Add", g.feed_forward(x), x))
    return g.save(folder, g("Tanh", g.linear(g("Gather", x, np.array(0), axis=1))))


def vit(folder: Path) -> Path:
    g = Network()
    image = g.input("image", TensorProto.FLOAT, "batch", 3, 224, 224)
    patches = g("Conv", image, g.weights(WIDTH, 3, 16, 16), g.weights(WIDTH), strides=[16, 16])
    patches = g("Transpose", g("Reshape", patches, ints(0, WIDTH, -1)), perm=[0, 2, 1])
    shape = g("Concat", g("Gather", g("Shape", image), ints(0)), ints(1, 1), axis=0)
    x = g("Add", g("Concat", g("Expand", g.weights(1, 1, WIDTH), shape), patches, axis=1), g.weights(1, 197, WIDTH))
    for _ in range(LAYERS):
        x = g("Add", g.attention(g.norm(x)), x)
        x = g("Add", g.feed_forward(g.norm(x)), x)
    return g.save(folder, g.linear(g("Gather", g.norm(x), np.array(0), axis=1), outputs=1000))


def resnet(folder: Path) -> Path:
    g = Network()
    x = g("Relu", g.convolution(g.input("image", TensorProto.FLOAT, "batch", 3, 224, 224), 3, 64, 7, 2))
    x, channels = g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in (64, 3), (128, 4), (256, 6), (512, 3):
        for block in range(blocks):
            stride = 2 if width > 64 and not block else 1
            y = g("Relu", g.convolution(g("Relu", g.convolution(x, channels, width, 1)), width, width, 3, stride))
            y = g.convolution(y, width, 4 * width, 1)
            x = g("Relu", g("Add", y, x if block else g.convolution(x, channels, 4 * width, 1, stride)))
            channels = 4 * width
    pooled = g("Flatten", g("GlobalAveragePool", x))
    return g.save(folder, g("Gemm", pooled, g.weights(1000, channels), g.weights(1000), transB=1))
