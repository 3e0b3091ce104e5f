"""Streams of inferences: their order, their failures and their ends."""

import json
import queue
import signal
import socket
import time
from typing import Any

import grpc
import numpy as np
import tritonclient.grpc
from grpc_calls import WithChannel, request, value
from served import ADMIN_KEY, STATE, bearer, call, counter, echo, floats, running_sum, times
from waiting import PATIENCE, eventually


class Streams(WithChannel):
    def test_replies_keep_their_order_past_a_bad_request_and_a_half_close(self) -> None:
        model = self.server.upload(counter(), max_batch_requests=1)
        turns = [5000, 1, None, 300, 2] * 4
        requests = [request(model, floats(1) if x is None else np.array(x), str(at)) for at, x in enumerate(turns)]
        replies = list(self.stub().ModelStreamInfer(iter([*requests, request("absent", floats(1), "last")]), PATIENCE))
        self.assertEqual([reply.infer_response.id for reply in replies], [*map(str, range(len(turns))), "last"])
        self.assertEqual([None if reply.error_message else value(reply, np.int64) for reply in replies], [*turns, None])
        self.assertIn("the model takes INT64", replies[2].error_message)
        self.assertTrue(replies[0].infer_response.parameters["triton_final_response"].bool_param)

    def test_a_client_may_ask_for_a_failure_to_end_the_stream(self) -> None:
        requests, replies = self.open(triton_grpc_error="true")
        for model in self.server.upload(times(2)), "absent":
            requests.put(request(model, floats(1)))
        self.assertEqual(value(next(replies)), 2)
        with self.fails("NOT_FOUND", "absent"):
            next(replies)

    def test_sequences_sent_without_waiting_run_in_order(self) -> None:
        model, triton = self.server.upload(running_sum(), state=STATE), self.connect(tritonclient.grpc)
        sums: list[Any] = []
        triton.client.start_stream(lambda result, error: sums.append(error or result.as_numpy("y")[0]))
        steps = range(1, 401)
        for step in steps:
            for name, x in (7, step), ("seven", -step):
                ends = {"sequence_start": step == steps[0], "sequence_end": step == steps[-1]}
                inputs = [triton.input("x", floats(x))]
                triton.client.async_stream_infer(
                    model, inputs, sequence_id=name, enable_empty_final_response=True, **ends
                )
        triton.client.stop_stream()
        self.assertEqual((sums[::2], sums[1::2]), (list(np.cumsum(steps)), list(-np.cumsum(steps))))

    def test_a_silent_stream_outlasts_the_idle_timeout(self) -> None:
        self.server = self.start("--idle-timeout", "2s")
        model, (requests, replies) = self.server.upload(times(2)), self.open()
        for pause in 6, 0:
            requests.put(request(model, floats(1)))
            self.assertEqual(value(next(replies)), 2)
            time.sleep(pause)

    def test_a_stream_that_is_left_frees_its_memory_and_stops_its_run(self) -> None:
        self.server = self.start("--threads", "1", "--memory-limit", "1GiB")
        endless, large, (requests, replies) = self.server.upload(counter()), self.server.upload(echo()), self.open()
        requests.put(request(endless, np.array(1 << 60)))
        for _ in range(8):
            requests.put(request(large, np.ones(1 << 20, np.float32)))
        eventually(lambda: self.server.metric("millrace_queue_duration_seconds_count", large) == 8)
        self.assertGreater(self.server.metric("millrace_resident_bytes"), 32 << 20)
        replies.cancel()
        eventually(lambda: self.server.metric("millrace_resident_bytes") < 1 << 20)
        eventually(lambda: self.server.metric("millrace_queue_duration_seconds_count", endless) == 1)

    def test_large_calls_and_streams_on_one_connection_take_turns_past_a_stalled_body(self) -> None:
        self.server = self.start("--memory-limit", "64MiB")
        model, stub, x = self.server.upload(echo()), self.stub(), np.arange(2 << 20, dtype=np.float32)
        host, port = self.server.address.split(":")
        stalled = self.enterContext(socket.create_connection((host, int(port))))
        head = f"POST /v2/models/{model}/infer HTTP/1.1\r\nHost: localhost\r\nContent-Length: {60 << 20}\r\n\r\n"
        stalled.sendall(head.encode() + bytes(50 << 20))
        calls = [stub.ModelInfer.future(request(model, x), PATIENCE) for _ in range(12)]
        replies = [reply.infer_response for reply in stub.ModelStreamInfer(iter([request(model, x)] * 6), PATIENCE)]
        replies += [each.result() for each in calls]
        self.assertEqual([list(reply.raw_output_contents) == [x.tobytes()] for reply in replies], [True] * 18)

    def test_a_request_does_not_wait_for_the_memory_of_replies_that_wait_for_it(self) -> None:
        self.server, whole = self.start("--memory-limit", "64MiB", "--threads", "2"), json.loads(counter())
        whole["constants"].append({"name": "many", "datatype": "INT64", "shape": [], "data": [1 << 20]})
        whole["ops"] += [
            {"op": "Add", "inputs": ["y", "many"], "outputs": ["end"]},
            {"op": "Range", "inputs": ["y", "end", "one"], "outputs": ["range"]},
        ]
        model = self.server.upload(json.dumps(whole | {"outputs": ["range"]}).encode(), max_batch_requests=1)
        requests = [request(model, np.array(turns)) for turns in [300_000, *[1] * 12]]
        errors = [reply.error_message for reply in self.stub().ModelStreamInfer(iter(requests), PATIENCE)]
        self.assertEqual([not error or "no room" in error for error in errors], [True] * 13, errors)
        self.assertIn("", errors)

    def test_an_unread_stream_is_ended_though_its_connection_is_in_use(self) -> None:
        self.server = self.start("--idle-timeout", "1s")
        model, stub = self.server.upload(echo()), self.stub(("grpc.http2.bdp_probe", 0))
        unread = stub.ModelStreamInfer(iter([request(model, np.ones(256, np.float32))] * 2000), PATIENCE)
        requests: queue.Queue[Any] = queue.Queue()
        self.addCleanup(requests.put, None)
        silent = stub.ModelStreamInfer(iter(requests.get, None), PATIENCE)
        with self.assertRaises(grpc.RpcError) as caught:
            next(silent)
        self.assertEqual(caught.exception.code().name, "UNAVAILABLE")
        unread.cancel()

    def test_a_revoked_key_ends_its_stream(self) -> None:
        self.server, admin = self.start("--admin-key", ADMIN_KEY), bearer(ADMIN_KEY)
        call(self.server, "POST", "/v1/models/m/versions", times(2), admin).json()
        key = call(self.server, "POST", "/v1/keys", {"name": "k", "role": "infer", "models": ["m"]}, admin).json()
        requests, replies = self.open(**bearer(key["key"]))
        for model in "other", "m":
            requests.put(request(model, floats(1)))
        self.assertIn("may not use", next(replies).error_message)
        self.assertEqual(value(next(replies)), 2)
        call(self.server, "DELETE", f"/v1/keys/{key['id']}", headers=admin)
        requests.put(request("m", floats(1)))
        with self.fails("UNAUTHENTICATED", "revoked"):
            next(replies)

    def test_stopping_answers_what_was_accepted_and_then_ends_the_streams(self) -> None:
        model = self.server.upload(counter(), max_batch_requests=1)
        (_, silent), (requests, replies) = self.open(), self.open()
        slow = request(model, np.array(1 << 60), timeout=3_000_000)
        requests.put(slow)
        unary = self.stub().ModelInfer.future(slow)
        silent.initial_metadata()
        eventually(lambda: self.server.metric("millrace_batch_size_count") == 2 or unary.done())
        assert self.server.process
        self.server.process.send_signal(signal.SIGTERM)

        self.assertIn("no answer within 3s", next(replies).error_message)
        with self.fails("DEADLINE_EXCEEDED", "no answer within 3s"):
            unary.result()
        for stream in silent, replies:
            with self.fails("UNAVAILABLE", "the server is stopping"):
                next(stream)
        self.assertEqual(self.server.process.wait(PATIENCE), 0)
