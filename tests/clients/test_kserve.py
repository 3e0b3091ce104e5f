"""KServe's clients, for HTTP and for gRPC."""

import asyncio
from typing import Any

import grpc
import httpx
import kserve
import numpy as np
from client import Array
from numpy.testing import assert_array_equal
from served import EXTREMES, Served, call, echo, floats, times


def request(model: str, datatype: str, x: Array, binary: bool, **parameters: Any) -> Any:
    tensor = kserve.InferInput("x", list(x.shape), datatype)
    tensor.set_data_from_numpy(x, binary_data=binary)
    return kserve.InferRequest(model, [tensor], request_id="é", parameters=parameters)


def result(reply: Any) -> Any:
    y = reply.outputs[0].as_numpy()
    return (
        np.array([each.encode() if isinstance(each, str) else each for each in y], object) if y.dtype == object else y
    )


class KServe(Served):
    def test_rest(self) -> None:
        url, model = f"http://{self.server.address}", self.server.upload(times(2))

        async def drive() -> None:
            async with kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as client:
                self.assertTrue(await client.is_server_live(url) and await client.is_server_ready(url))
                self.assertTrue(await client.is_model_ready(url, model))
                for datatype, x in EXTREMES.items():
                    name = self.server.upload(echo(datatype))
                    for binary in [True] if datatype == "FP16" else [True, False]:
                        reply = await client.infer(url, request(name, datatype, x, binary), name)
                        # In JSON this client sends null for every float that is not finite.
                        sent = x if binary or x.dtype.kind != "f" else np.where(np.isfinite(x), x, np.nan)
                        assert_array_equal(result(reply), sent, err_msg=datatype)

                # Large enough to be compressed.
                reply = await client.infer(url, request(model, "FP32", np.ones(5000, np.float32), False), model)
                self.assertEqual((reply.id, result(reply).sum()), ("é", 10_000))
                call(self.server, "POST", f"/v2/repository/models/{model}/unload").json()
                self.assertFalse(await client.is_model_ready(url, model))
                with self.assertRaisesRegex(httpx.HTTPStatusError, "is unloaded"):
                    await client.infer(url, request(model, "FP32", floats(1), False), model)

        asyncio.run(drive())

    def test_grpc(self) -> None:
        model = self.server.upload(times(2))

        async def drive() -> None:
            async with kserve.InferenceGRPCClient(self.server.address) as client:
                self.assertTrue(await client.is_server_live() and await client.is_server_ready())
                self.assertTrue(await client.is_model_ready(model))
                for datatype, x in EXTREMES.items():
                    name = self.server.upload(echo(datatype))
                    for binary in [True] if datatype == "FP16" else [True, False]:
                        reply = await client.infer(request(name, datatype, x, binary, priority=1, timeout=10**8))
                        assert_array_equal(result(reply), x, err_msg=datatype)

                call(self.server, "POST", f"/v2/repository/models/{model}/unload").json()
                self.assertFalse(await client.is_model_ready(model))
                with self.assertRaisesRegex(grpc.RpcError, "is unloaded"), self.assertLogs("kserve.trace", "ERROR"):
                    await client.infer(request(model, "FP32", floats(1), True))

        asyncio.run(drive())
