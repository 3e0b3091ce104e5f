"""Programs whose answers are known. Weights and inputs are small whole numbers, so that every sum is exact."""

import json
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from replica import DATATYPES

TABLE = np.arange(100, dtype=np.int64) ** 2


def whole_numbers(seed: int, *shape: int) -> NDArray[np.float32]:
    return np.random.default_rng(seed).integers(-8, 8, shape).astype(np.float32)


@lru_cache(maxsize=16)
def weights(seed: int, width: int) -> NDArray[np.float32]:
    return whole_numbers(seed, width, width)


def value(name: str, datatype: str, *shape: int | str) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": shape}


def constant(name: str, array: NDArray[Any]) -> dict[str, Any]:
    return value(name, DATATYPES[array.dtype.name], *array.shape) | {"data": array.ravel().tolist()}


def op(kind: str, inputs: str, output: str, **attributes: Any) -> dict[str, Any]:
    return {"op": kind, "inputs": inputs.split(), "outputs": [output], "attributes": attributes}


def program(**parts: Any) -> bytes:
    return json.dumps(parts).encode()


def dense(seed: int, width: int) -> bytes:
    """`y = relu(x w)`. It also gives its seed, which tells the weights that the answer must come from."""
    return program(
        inputs=[value("x", "FP32", "a", "b", width)],
        constants=[constant("w", weights(seed, width)), constant("own_seed", np.array([seed]))],
        ops=[op("MatMul", "x w", "h"), op("Relu", "h", "y"), op("Identity", "own_seed", "seed")],
        outputs=["y", "seed"],
    )


def recall() -> bytes:
    """Looks up in TABLE all that its sequence has sent."""
    return program(
        inputs=[value("x", "INT64", "n"), value("past", "INT64", "seen")],
        constants=[constant("table", TABLE)],
        ops=[op("Concat", "past x", "present", axis=0), op("Gather", "table present", "y")],
        outputs=["y", "present"],
    )


RECALL_SETTINGS = {"state": [{"input": "past", "output": "present"}]}


def unsupported() -> bytes:
    return program(inputs=[value("x", "FP32", 1)], ops=[op("Unheard", "x", "y")], outputs=["y"])


def spinner() -> bytes:
    """Counts to `turns`."""
    body = {
        "inputs": [value("turn", "INT64"), value("go", "BOOL"), value("count", "INT64")],
        "ops": [op("Identity", "go", "go_on"), op("Add", "count one", "next")],
        "outputs": ["go_on", "next"],
    }
    return program(
        inputs=[value("turns", "INT64")],
        constants=[
            constant("zero", np.array(0)),
            constant("one", np.array(1)),
            value("yes", "BOOL") | {"data": [True]},
        ],
        ops=[op("Loop", "turns yes zero", "y", body=body)],
        outputs=["y"],
    )
