"""Triton's clients, made alike."""

from collections.abc import Iterator
from typing import Any

import tritonclient.grpc
import tritonclient.http
from client import Array, Server
from served import Served
from tritonclient.utils import np_to_triton_dtype
from waiting import PATIENCE


class Triton:
    def __init__(self, module: Any, server: Server, **options: Any) -> None:
        self.module, self.is_grpc = module, module is tritonclient.grpc
        patience = {} if self.is_grpc else {"network_timeout": PATIENCE}
        self.client = module.InferenceServerClient(server.address, **patience, **options)

    def input(self, name: str, values: Array, binary: bool = True) -> Any:
        tensor = self.module.InferInput(name, list(values.shape), np_to_triton_dtype(values.dtype))
        return tensor.set_data_from_numpy(values, *([] if self.is_grpc else [binary]))

    def infer(self, model: str, x: Array, **options: Any) -> Any:
        return self.client.infer(model, [self.input("x", x)], **options).as_numpy("y")

    def read(self, method: str, *arguments: Any, **options: Any) -> Any:
        """The reply as JSON. Over gRPC, 64-bit numbers are strings and defaults are left out."""
        return getattr(self.client, method)(*arguments, **options, **({"as_json": True} if self.is_grpc else {}))


class WithTriton(Served):
    def connect(self, module: Any, server: Server | None = None, **options: Any) -> Triton:
        triton = Triton(module, server or self.server, **options)
        self.addCleanup(triton.client.close)
        return triton

    def both(self) -> Iterator[Triton]:
        return (self.connect(module) for module in (tritonclient.http, tritonclient.grpc))

    def refused(self, pattern: str) -> Any:
        return self.assertRaisesRegex(tritonclient.utils.InferenceServerException, pattern)
