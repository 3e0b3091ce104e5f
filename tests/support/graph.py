"""Writes programs in Millrace's JSON format."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from client import DATATYPES, Array

Operand = str | Array | None


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def describe(array: Array) -> dict[str, Any]:
    data = [x if x - x == 0 else json.dumps(x) for x in array.ravel().tolist()]
    return {"datatype": DATATYPES[array.dtype.name], "shape": array.shape, "data": data}


class Graph:
    """An operand is a value's name, an array that becomes a constant, or None for one that is left out."""

    def __init__(self, dtype: str = "float32", opset: int = 21) -> None:
        self.dtype, self.opset, self.random = dtype, opset, np.random.default_rng(0)
        self.inputs: list[dict[str, Any]] = []
        self.constants: list[dict[str, Any]] = []
        self.ops: list[dict[str, Any]] = []

    def input(self, name: str, shape: Sequence[int | str], dtype: str = "") -> str:
        self.inputs.append({"name": name, "datatype": DATATYPES[dtype or self.dtype], "shape": shape})
        return name

    def number(self, value: float) -> Array:
        return np.array(value, self.dtype)

    def weights(self, *shape: int, fan_in: int = 1, mean: float = 0) -> Array:
        # Multiples of a power of two are short in JSON.
        return (np.round(self.random.normal(mean, fan_in**-0.5, shape) * 1024) / 1024).astype(self.dtype)

    def operand(self, operand: Operand) -> str | None:
        if operand is None or isinstance(operand, str):
            return operand
        name = f"constant{len(self.constants)}"
        self.constants.append({"name": name, **describe(operand)})
        return name

    def results(self, op: str, count: int, *operands: Operand, **attributes: Any) -> list[str]:
        """Adds a node, which takes the name of its first result."""
        names = [f"{op}{len(self.ops)}" + "'" * index for index in range(count)]
        attributes = {key: describe(x) if isinstance(x, np.ndarray) else x for key, x in attributes.items()}
        inputs = [self.operand(operand) for operand in operands]
        self.ops.append({"op": op, "inputs": inputs, "outputs": names, "attributes": attributes})
        return names

    def __call__(self, op: str, *operands: Operand, **attributes: Any) -> str:
        return self.results(op, 1, *operands, **attributes)[0]

    def program(self, *outputs: str) -> bytes:
        parts = {"inputs": self.inputs, "constants": self.constants, "ops": self.ops, "outputs": outputs}
        return json.dumps({"opset": self.opset, **parts}, separators=(",", ":")).encode()
