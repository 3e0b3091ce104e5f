"""gRPC calls made of Triton's messages, without its client's checks."""

import contextlib
import queue
from collections.abc import Iterator
from typing import Any

import grpc
import numpy as np
from client import Array
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import np_to_triton_dtype
from tritons import WithTriton
from waiting import PATIENCE

SERVICE = "/inference.GRPCInferenceService"


def request(model: str, x: Array, id: str = "", **parameters: int | bool) -> Any:
    tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
    typed = {
        name: {"bool_param" if isinstance(value, bool) else "int64_param": value} for name, value in parameters.items()
    }
    return service_pb2.ModelInferRequest(
        model_name=model, id=id, inputs=[tensor], raw_input_contents=[x.tobytes()], parameters=typed
    )


def value(reply: Any, dtype: type = np.float32) -> Any:
    """The first number of a stream's reply."""
    assert not reply.error_message, reply.error_message
    return np.frombuffer(reply.infer_response.raw_output_contents[0], dtype)[0]


class WithChannel(WithTriton):
    def channel(self, *options: tuple[str, Any]) -> Any:
        return self.enterContext(
            grpc.insecure_channel(self.server.address, [*options, ("grpc.max_receive_message_length", -1)])
        )

    def stub(self, *options: tuple[str, Any]) -> Any:
        return service_pb2_grpc.GRPCInferenceServiceStub(self.channel(*options))

    def open(self, **metadata: str) -> tuple[queue.Queue[Any], Any]:
        """A stream: a queue for the requests, where None closes the client's side, and the replies."""
        requests: queue.Queue[Any] = queue.Queue()
        replies = self.stub().ModelStreamInfer(iter(requests.get, None), PATIENCE, list(metadata.items()))
        self.addCleanup(requests.put, None)
        return requests, replies

    def send_bytes(self, path: str, message: bytes) -> Any:
        return self.channel().unary_unary(path)(message, timeout=PATIENCE)

    @contextlib.contextmanager
    def fails(self, code: str, naming: str) -> Iterator[None]:
        with self.assertRaises(grpc.RpcError) as caught:
            yield
        self.assertEqual(caught.exception.code().name, code, caught.exception.details())
        self.assertIn(naming, caught.exception.details())
