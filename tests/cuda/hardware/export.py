"""Takes a PyTorch model to the server, as ONNX or as a checkpoint, with no other package than PyTorch."""

import http.client
import io
import json
import sys
import uuid
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from client import Reply, Server

DTYPES = {torch.float32: "F32", torch.bfloat16: "BF16"}


def export(model: torch.nn.Module, example: dict[str, torch.Tensor]) -> bytes:
    # The TorchScript exporter writes the file itself. It imports `onnx` only to look for custom functions
    # afterwards, and these models have none.
    import torch.onnx.utils

    for name, module in list(sys.modules.items()):
        if name.startswith("torch.onnx") and "_add_onnxscript_fn" in vars(module):
            vars(module)["_add_onnxscript_fn"] = lambda model_bytes, _: model_bytes

    axes = {name: {0: "batch", 1: "sequence"} if x.ndim == 2 else {0: "batch"} for name, x in example.items()}
    file = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            model,
            tuple(example.values()),
            file,
            input_names=list(example),
            output_names=["output"],
            dynamic_axes=axes | {"output": {0: "batch"}},
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


def upload_checkpoint(
    server: Server,
    name: str,
    config: dict[str, Any],
    tensors: dict[str, torch.Tensor],
    files: dict[str, bytes],
    settings: dict[str, Any],
) -> None:
    """The weights go from where they lie to the socket, so that only the server writes them to a disk."""
    header, size, boundary = {}, 0, uuid.uuid4().hex
    for key, x in tensors.items():
        header[key] = {"dtype": DTYPES[x.dtype], "shape": [*x.shape], "data_offsets": [size, size + x.nbytes]}
        size += x.nbytes
    described = json.dumps(header).encode()
    described += b" " * (-len(described) % 8)
    parts = {'name="settings"': json.dumps(settings).encode(), 'name="program"': json.dumps(config).encode()}
    for file, content in (files | {"model.safetensors": len(described).to_bytes(8, "little") + described}).items():
        parts[f'name="file"; filename="{file}"'] = content
    start = "--{}\r\nContent-Disposition: form-data; {}\r\n\r\n"
    before = b"\r\n".join(start.format(boundary, head).encode() + content for head, content in parts.items())
    after = f"\r\n--{boundary}--\r\n".encode()

    def body() -> Iterator[bytes]:
        yield before
        yield from (x.contiguous().flatten().view(torch.uint8).cpu().numpy().data for x in tensors.values())
        yield after

    length, kind = len(before) + size + len(after), f"multipart/form-data; boundary={boundary}"
    connection = http.client.HTTPConnection(server.address)
    connection.request(
        "POST", f"/v1/models/{name}/versions", body(), {"Content-Type": kind, "Content-Length": str(length)}
    )
    reply = connection.getresponse()
    Reply(reply.status, reply.headers, reply.read()).json()
    connection.close()
