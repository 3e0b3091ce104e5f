"""Inference as Triton's clients ask for it, habits and all."""

import asyncio
import gzip
import json
from typing import Any

import numpy as np
import tritonclient.grpc
import tritonclient.http
import tritonclient.http.aio
from numpy.testing import assert_array_equal
from served import EXTREMES, STATE, call, counter, echo, floats, program, running_sum, times
from tritons import WithTriton

JSON_LENGTH = "Inference-Header-Content-Length"


class Inference(WithTriton):
    def test_content_type_and_unknown_keys_are_ignored(self) -> None:
        model = self.server.upload(times(2))
        x = {"name": "x", "datatype": "FP32", "shape": [1], "data": [4], "parameters": {"unit": "m"}}
        request = {"id": "", "model_name": "other", "parameters": {"mood": "good"}, "inputs": [x]}
        for headers in {}, {"Content-Type": "application/octet-stream"}:
            reply = call(self.server, "POST", f"/v2/models/{model}/infer", request, headers).json()
            # perf_analyzer fails on a JSON output that has parameters.
            self.assertEqual(reply["outputs"], [{"name": "y", "datatype": "FP32", "shape": [1], "data": [8]}])
        for triton in self.both():
            self.assertEqual(triton.infer(model, floats(4), parameters={"mood": "good", "count": -1}), 8)

    def test_an_error_is_readable_when_compression_was_asked_for(self) -> None:
        with self.refused('there is no model "' + "a" * 2000):
            self.connect(tritonclient.http).infer("a" * 2000, floats(1), response_compression_algorithm="gzip")

    def test_the_async_client_reads_metadata_and_a_reply_over_32_mib(self) -> None:
        model, x = self.server.upload(echo()), np.ones(9 << 20, np.float32)

        async def drive() -> None:
            async with tritonclient.http.aio.InferenceServerClient(self.server.address, conn_timeout=240) as client:
                self.assertEqual((await client.get_model_metadata(model))["name"], model)
                self.assertEqual((await client.get_model_config(model))["name"], model)
                for values in x[:1000], x:
                    result = await client.infer(model, [self.connect(tritonclient.http).input("x", values)])
                    self.assertTrue(np.array_equal(result.as_numpy("y"), values))
                await client.unload_model(model)
                self.assertFalse(await client.is_model_ready(model))

        asyncio.run(drive())

    def test_compressed_requests_work_up_to_the_limit(self) -> None:
        self.server = self.start("--max-request-bytes", "100kB")
        model = self.server.upload(times(2))
        for triton in self.both():
            for coding in "gzip", "deflate":
                options = {"compression_algorithm" if triton.is_grpc else "request_compression_algorithm": coding}
                assert_array_equal(triton.infer(model, np.ones(20_000, np.float32), **options), 2)
                with self.refused("decompressed.*--max-request-bytes"):
                    triton.infer(model, np.ones(30_000, np.float32), **options)

    def test_every_datatype_survives_json_binary_and_grpc(self) -> None:
        http, grpc = self.both()
        for datatype, extremes in EXTREMES.items():
            vectors, scalars = self.server.upload(echo(datatype)), self.server.upload(echo(datatype, ()))
            for model, x in (vectors, extremes), (vectors, extremes[:0]), (scalars, extremes[1:2].reshape(())):
                with self.subTest(datatype=datatype, shape=x.shape):
                    outputs = [tritonclient.http.InferRequestedOutput("y", binary_data=False)]
                    as_json = http.client.infer(model, [http.input("x", x, binary=False)], outputs=outputs)
                    y = as_json.as_numpy("y")
                    assert_array_equal(np.char.encode(y.astype(str)) if datatype == "BYTES" else y, x)
                    assert_array_equal(http.infer(model, x), x, strict=True)
                    assert_array_equal(grpc.infer(model, x), x, strict=True)
        model, not_text = self.server.upload(echo("BYTES")), np.array([b"\xff\x00\xfe"], object)
        assert_array_equal(http.infer(model, not_text), not_text)
        assert_array_equal(grpc.infer(model, not_text), not_text)

    def test_tensors_mix_in_any_order_and_at_any_alignment(self) -> None:
        inputs = dict.fromkeys(("é", "b"), ("FP64", ["n"]))
        model = self.server.upload(program(inputs, ("Sub", ["é", "b"], "字"), ("Neg", ["b"], "y")))
        a, b = np.array([5.0, 7.0]), np.array([1.0, 2.0])
        for triton in self.both():
            for padding in range(8):
                tensors = [triton.input("b", b, binary=padding % 2 == 0), triton.input("é", a)]
                result = triton.client.infer(model, tensors, request_id="é" + "x" * padding)
                assert_array_equal(result.as_numpy("字"), a - b)
        request = {
            "inputs": [{"name": "b", "datatype": "FP64", "shape": [2], "data": [[1], [2]]}],
            "outputs": [{"name": "y", "parameters": {"binary_data": False}}],
            "parameters": {"binary_data_output": True},
        }
        reply = call(self.server, "POST", f"/v2/models/{model}/infer", request)
        self.assertEqual(reply.json()["outputs"][0]["data"], [-1, -2])

    def test_malformed_binary_tensors_and_wide_integers_get_400(self) -> None:
        def binary(datatype: str, shape: list[int], size: int) -> dict[str, Any]:
            return {"datatype": datatype, "shape": shape, "parameters": {"binary_data_size": size}}

        models = {datatype: self.server.upload(echo(datatype)) for datatype in ("INT8", "BYTES")}
        cases: list[tuple[dict[str, Any], bytes, str | None, str]] = [
            (binary("INT8", [1], 1), b"1", "ten", "not a length"),
            (binary("INT8", [1], 1), b"1", "9999", "9999"),
            (binary("INT8", [2], 2), b"1", None, "only 1 bytes"),
            (binary("INT8", [1], 1), b"12", None, "no input's"),
            (binary("INT8", [3], 2), b"12", None, "takes 3 bytes"),
            (binary("BYTES", [1], 5), b"\x09\0\0\0a", None, "runs past"),
            (binary("INT8", [1 << 40, 1 << 40], 0), b"", None, "too large"),
            ({"datatype": "INT8", "shape": [1], "data": [128]}, b"", None, "128"),
        ]
        for tensor, raw, length, naming in cases:
            head = json.dumps({"inputs": [{"name": "x", **tensor}]}).encode()
            headers = {JSON_LENGTH: length or str(len(head)), "Content-Encoding": "gzip"}
            path = f"/v2/models/{models[tensor['datatype']]}/infer"
            status, _, message = call(self.server, "POST", path, gzip.compress(head + raw), headers).error()
            self.assertEqual(status, 400)
            self.assertIn(naming, message)

    def test_a_message_over_4_mib_passes_both_ways(self) -> None:
        x = np.arange(3 << 20, dtype=np.float32)
        self.assertTrue(np.array_equal(self.connect(tritonclient.grpc).infer(self.server.upload(echo()), x), x))

    def test_a_batch_of_scalars_may_be_a_column(self) -> None:
        inputs: dict[str, tuple[str, list[Any]]] = {"x": ("FP32", ["n"]), "m": ("FP32", ["n", 2])}
        model = self.server.upload(program(inputs, ("Neg", ["x"], "y"), ("Neg", ["m"], "z")))
        for triton in self.both():
            outputs = [triton.module.InferRequestedOutput("y")]
            assert_array_equal(triton.infer(model, floats([1], [2]), outputs=outputs), floats(-1, -2), strict=True)

    def test_sequences_are_named_by_numbers_or_strings(self) -> None:
        model = self.server.upload(running_sum(), state=STATE)
        for triton in self.both():
            for name, x in (7, 1), ("7", 10):
                triton.infer(model, floats(x), sequence_id=name, sequence_start=True)
            sums = [triton.infer(model, floats(2), sequence_id=name, sequence_end=True) for name in (7, "7")]
            self.assertEqual(sums, [3, 12])
            with self.refused("sequence 7 has not started"):
                triton.infer(model, floats(1), sequence_id=7)

    def test_a_timeout_is_in_microseconds(self) -> None:
        model = self.server.upload(counter())
        for triton in self.both():
            self.assertEqual(triton.infer(model, np.array([3]), timeout=200_000_000, priority=1), 3)
            with self.refused("DEADLINE_EXCEEDED.*within 50ms" if triton.is_grpc else "504.*within 50ms"):
                triton.infer(model, np.array([1 << 60]), timeout=50_000)
