"""Arrays as the inference protocol's binary tensors."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{kind}{bits}".upper(): np.dtype(f"{kind}{bits}") for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
DATATYPES = {dtype.name: datatype for datatype, dtype in DTYPES.items()}


def encode(name: str, value: ArrayLike) -> tuple[dict[str, Any], bytes]:
    """Gives an input's description and its bytes."""
    array = np.asarray(value)
    if array.dtype.kind in "OSTU":
        # NumPy's own strings drop trailing zero bytes, so the elements are taken from what the caller gave.
        datatype, data = "BYTES", b"".join(encode_element(name, each) for each in np.asarray(value, object).flat)
    elif array.dtype.name in DATATYPES:
        datatype = DATATYPES[array.dtype.name]
        # This puts the bytes in this machine's order, and wheels are made only for little-endian ones.
        data = array.astype(DTYPES[datatype], copy=False).tobytes()
    else:
        raise TypeError(f"input {name!r} is of {array.dtype}; convert it to strings, or one of {', '.join(DATATYPES)}")
    parameters = {"binary_data_size": len(data)}
    return {"name": name, "datatype": datatype, "shape": array.shape, "parameters": parameters}, data


def encode_element(name: str, element: object) -> bytes:
    data = element.encode() if isinstance(element, str) else element
    if not isinstance(data, bytes):
        raise TypeError(f"input {name!r} is an array of objects, so each must be str or bytes, not {type(element)}")
    return len(data).to_bytes(4, "little") + data


def decode(datatype: str, shape: list[int], data: memoryview) -> NDArray[Any]:
    if datatype != "BYTES":
        # A view of the reply would be read-only, and seldom aligned.
        return np.frombuffer(data, DTYPES[datatype]).reshape(shape).copy()
    elements = []
    while data:
        end = 4 + int.from_bytes(data[:4], "little")
        elements.append(bytes(data[4:end]))
        data = data[end:]
    return np.array(elements, object).reshape(shape)
