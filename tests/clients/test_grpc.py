"""Unary gRPC calls: what they share with HTTP, and what bad ones get."""

import random
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc
from grpc_calls import SERVICE, WithChannel, request
from served import ADMIN_KEY, bearer, call, counter, echo, floats, times
from tritonclient.grpc import service_pb2
from waiting import eventually

HEALTH = "/grpc.health.v1.Health/Check"


def in_contents(model: str, datatype: str, shape: list[int], **contents: Any) -> Any:
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name=model, inputs=[tensor])


class Calls(WithChannel):
    def test_contents_get_a_raw_reply(self) -> None:
        stub = self.stub()
        cases: list[tuple[str, dict[str, Any], bytes]] = [
            ("BOOL", {"bool_contents": [True]}, b"\x01"),
            ("INT16", {"int_contents": [-2]}, b"\xfe\xff"),
            ("UINT8", {"uint_contents": [255]}, b"\xff"),
            ("UINT64", {"uint64_contents": [2**64 - 1]}, b"\xff" * 8),
            ("FP32", {"fp32_contents": [0.1]}, floats(0.1).tobytes()),
            ("BYTES", {"bytes_contents": [b"\xff"]}, b"\x01\0\0\0\xff"),
        ]
        for datatype, contents, raw in cases:
            model = self.server.upload(echo(datatype))
            reply = stub.ModelInfer(in_contents(model, datatype, [1], **contents))
            self.assertEqual((list(reply.raw_output_contents), reply.outputs[0].HasField("contents")), ([raw], False))
            self.assertEqual(list(stub.ModelInfer(in_contents(model, datatype, [0])).raw_output_contents), [b""])

    def test_a_bad_request_names_its_fault(self) -> None:
        stub, model = self.stub(), self.server.upload(echo("INT8"))
        mixed, surplus = in_contents(model, "INT8", [1], int_contents=[1]), request(model, np.ones(1, np.int8))
        mixed.raw_input_contents.append(b"1")
        surplus.raw_input_contents.append(b"1")
        for bad, naming in [
            (mixed, "both contents and raw"),
            (surplus, "there are 2"),
            (in_contents(model, "INT8", [1], int_contents=[128]), "element 0"),
            (in_contents(model, "INT8", [1], int64_contents=[1]), "go in int_contents"),
            (in_contents(model, "INT8", [1 << 40], int_contents=[1]), "has 1"),
            (in_contents(model, "INT8", [-1]), "negative"),
            (in_contents(model, "INT8", [1] * 100), "100 axes"),
            (in_contents(model, "FP16", [1]), "raw_input_contents"),
            (in_contents(model, "é" * 9000, [1]), "éé"),
            (request(model, floats(1)), "the model takes INT8"),
            (request(model, np.ones(1, np.int8), timeout=-1), "timeout"),
            (request(model, np.ones(1, np.int8), sequence_start=1), "bool_param"),
        ]:
            with self.subTest(naming), self.fails("INVALID_ARGUMENT", naming):
                stub.ModelInfer(bad)
        with self.fails("UNIMPLEMENTED", "TraceSetting"):
            stub.TraceSetting(service_pb2.TraceSettingRequest())
        with self.assertRaises(grpc.RpcError) as caught:
            stub.ModelInfer(request("absent", floats(1)))
        self.assertEqual(caught.exception.code().name, "NOT_FOUND")
        self.assertIn(("millrace-error-code", "not_found"), caught.exception.trailing_metadata())

    def test_a_mutated_message_is_read_or_refused_as_the_client_s_fault(self) -> None:
        model, dice = self.server.upload(echo("INT64")), random.Random(1)
        send = self.channel().unary_unary(f"{SERVICE}/ModelInfer")
        sound = request(model, np.arange(2), priority=1), in_contents(model, "INT64", [2], int64_contents=[1, 2])
        outcomes = set()
        for _ in range(600):
            message = bytearray(dice.choice(sound).SerializeToString())
            message[dice.randrange(len(message))] = dice.randrange(256)
            try:
                send(bytes(message))
                outcomes.add("OK")
            except grpc.RpcError as error:
                outcomes.add(error.code().name)
        self.assertEqual(outcomes, {"OK", "INVALID_ARGUMENT", "NOT_FOUND"})

    def test_messages_count_against_the_limits(self) -> None:
        self.server = self.start("--memory-limit", "16MiB", "--max-request-bytes", "20MiB")
        stub, model = self.stub(), self.server.upload(echo("INT64"))
        idle = self.server.metric("millrace_resident_bytes")
        with self.fails("RESOURCE_EXHAUSTED", "--max-request-bytes"):
            stub.ModelInfer(request(model, np.zeros(3 << 20, np.int64)))
        with self.fails("RESOURCE_EXHAUSTED", "--memory-limit"):
            stub.ModelInfer(request(model, np.zeros(9 << 18, np.int64)))
        # Each of these bytes would become eight.
        with self.fails("RESOURCE_EXHAUSTED", "--memory-limit"):
            stub.ModelInfer(in_contents(model, "INT64", [3 << 20], int64_contents=[0] * (3 << 20)))
        calls = [stub.ModelInfer.future(request(model, np.full(1 << 17, index))) for index in range(24)]
        for index, each in enumerate(calls):
            self.assertEqual(each.result().raw_output_contents[0], np.full(1 << 17, index).tobytes())
        eventually(lambda: self.server.metric("millrace_resident_bytes") <= idle)

    def test_a_full_queue_refuses_and_a_cancelled_call_frees_its_place(self) -> None:
        self.server = self.start("--threads", "1")
        stub, model = self.stub(), self.server.upload(counter(), max_queue=1, max_batch_requests=1)
        calls = [stub.ModelInfer.future(request(model, np.array(1 << 60))) for _ in range(30)]
        eventually(lambda: any(each.done() for each in calls))
        with self.fails("UNAVAILABLE", "max_queue"):
            next(each for each in calls if each.done()).result()
        for each in calls:
            each.cancel()
        eventually(lambda: stub.ModelInfer.future(request(model, np.array(1))).exception() is None)

    def test_a_foreign_host_or_page_is_refused(self) -> None:
        live = service_pb2.ServerLiveRequest()
        with self.fails("PERMISSION_DENIED", "is not local"):
            self.stub(("grpc.default_authority", "models.example")).ServerLive(live)
        with self.fails("PERMISSION_DENIED", "--cors-origin"):
            self.stub().ServerLive(live, metadata=[("origin", "https://other.example")])

    def test_every_method_but_health_needs_its_role_and_its_model(self) -> None:
        self.server = self.start("--admin-key", ADMIN_KEY)
        triton, admin = self.connect(tritonclient.grpc), bearer(ADMIN_KEY)
        client = triton.client
        self.assertTrue(client.is_server_live() and client.is_server_ready())
        self.assertEqual(self.send_bytes(HEALTH, b""), b"\x08\x01")
        with self.fails("NOT_FOUND", "other"):
            self.send_bytes(HEALTH, b"\x0a\x05other")
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if method.name not in ("ServerLive", "ServerReady"):
                with self.subTest(method.name), self.fails("UNAUTHENTICATED", "Bearer"):
                    self.send_bytes(f"{SERVICE}/{method.name}", b"")

        for model in "mine", "theirs":
            client.load_model(model, admin, "{}", {"file:1/model.onnx": times(2)})
        user, deployer = (
            bearer(
                call(self.server, "POST", "/v1/keys", {"name": "k", "role": role, "models": ["mine"]}, admin).json()[
                    "key"
                ]
            )
            for role in ("infer", "deploy")
        )
        self.assertEqual(triton.infer("mine", floats(1), headers=user), 2)
        listed = str(client.get_model_repository_index(user)), str(client.get_inference_statistics(headers=user))
        self.assertEqual([("mine" in text, "theirs" in text) for text in listed], [(True, False)] * 2)
        for manage in client.unload_model, client.load_model:
            with self.refused("PERMISSION_DENIED.*role deploy"):
                manage("mine", headers=user)
            manage("mine", headers=deployer)
        for use in (
            client.is_model_ready,
            client.get_model_metadata,
            client.get_model_config,
            client.get_inference_statistics,
            client.load_model,
            client.unload_model,
            lambda model, headers: triton.infer(model, floats(1), headers=headers),
        ):
            with self.refused("PERMISSION_DENIED.*theirs"):
                use("theirs", headers=deployer)
