"""A key's limits, its expiry and the role `monitor`, on gRPC calls and streams."""

import contextlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from typing import Any

import grpc
import numpy as np
from grpc_calls import WithChannel, request, value
from served import ADMIN_KEY, bearer, call, counter, floats, key_metric, make_key, times
from tritonclient.grpc import service_pb2
from waiting import PATIENCE, eventually

QUICK, ENDLESS = request("double", floats(1)), request("counter", np.array(1 << 60))


def metadata(key: str) -> list[tuple[str, str]]:
    return list(bearer(key).items())


class Limits(WithChannel):
    def setUp(self) -> None:
        self.server = self.start("--admin-key", ADMIN_KEY, "--threads", "2")
        for name, program in ("double", times(2)), ("counter", counter()):
            call(self.server, "POST", f"/v1/models/{name}/versions", program, bearer(ADMIN_KEY)).json()
        self.calls = self.stub()

    def infer(self, key: str) -> Any:
        return self.calls.ModelInfer(QUICK, PATIENCE, metadata(key))

    def is_answered(self, key: str) -> bool:
        with contextlib.suppress(grpc.RpcError):
            return bool(self.infer(key))
        return False

    def counted(self, name: str) -> list[int]:
        return [key_metric(self.server, what, name) for what in ("requests", "refusals")]

    @contextlib.contextmanager
    def is_past(self, limit: str) -> Iterator[None]:
        with self.assertRaises(grpc.RpcError) as caught:
            yield
        error, trailers = caught.exception, dict(caught.exception.trailing_metadata())
        self.assertEqual((error.code().name, trailers["millrace-error-code"]), ("UNAVAILABLE", "overloaded"))
        seconds = int(trailers["retry-after"])
        self.assertIn(seconds, range(1, 61))
        self.assertEqual(int(trailers["grpc-retry-pushback-ms"]), 1000 * seconds)
        self.assertIn(f"{limit}; try again in {seconds} s", error.details())

    def test_requests_count_on_every_method_and_both_protocols_for_one_key(self) -> None:
        key, other = make_key(self.server, "slow", limits={"requests_per_minute": 1}), make_key(self.server, "other")
        self.infer(key)
        with self.is_past("1 requests_per_minute"):
            self.infer(key)
        with self.is_past("1 requests_per_minute"):
            self.calls.ModelReady(service_pb2.ModelReadyRequest(name="double"), PATIENCE, metadata(key))
        self.assertEqual(call(self.server, "GET", "/v2", headers=bearer(key)).status, 429)
        self.assertTrue(self.calls.ServerLive(service_pb2.ServerLiveRequest(), PATIENCE, metadata(key)).live)
        self.assertEqual([self.is_answered(other) for _ in range(3)], [True] * 3)
        self.assertEqual([self.counted("slow"), self.counted("other")], [[1, 3], [3, 0]])

    def test_each_request_of_a_stream_counts_and_a_limit_ends_it_after_the_earlier_replies(self) -> None:
        key = make_key(self.server, "slow", limits={"requests_per_minute": 1})
        replies = self.calls.ModelStreamInfer(iter([QUICK] * 3), PATIENCE, metadata(key))
        self.assertEqual(value(next(replies)), 2)
        with self.is_past("1 requests_per_minute"):
            next(replies)
        self.assertEqual(self.counted("slow"), [1, 1])

    def test_a_request_holds_its_place_until_it_is_cancelled(self) -> None:
        def streamed(key: str) -> Any:
            requests, replies = self.open(**bearer(key))
            requests.put(ENDLESS)
            return replies

        def check(name: str, begin: Any) -> None:
            key = make_key(self.server, name, limits={"concurrent_requests": 1})
            running = begin(key)
            eventually(lambda: self.counted(name) == [1, 0], "it was admitted")
            with self.is_past("1 concurrent_requests"):
                self.infer(key)
            self.infer(ADMIN_KEY)
            running.cancel()
            eventually(lambda: self.is_answered(key), "its place was free")

        check("unary", lambda key: self.calls.ModelInfer.future(ENDLESS, PATIENCE, metadata(key)))
        check("streamed", streamed)

    def test_a_streams_request_holds_its_place_until_its_reply_is_sent(self) -> None:
        key, x = make_key(self.server, "single", limits={"concurrent_requests": 1}), np.ones(8 << 20, np.float32)
        # Without this probe, the client's window stays small until it is asked for a reply.
        replies = self.stub(("grpc.http2.bdp_probe", 0)).ModelStreamInfer(
            iter([request("double", x)]), PATIENCE, metadata(key)
        )
        self.addCleanup(replies.cancel)

        def has_run() -> bool:
            statistics = call(self.server, "GET", "/v2/models/double/stats", headers=bearer(ADMIN_KEY)).json()
            return bool(statistics["model_stats"][0]["inference_count"])

        eventually(has_run, "it ran")
        for _ in range(20):
            with self.is_past("1 concurrent_requests"):
                self.infer(key)
        self.assertEqual(value(next(replies)), 2)
        self.infer(key)

    def test_requests_in_turn_need_one_place_and_an_idle_stream_needs_none(self) -> None:
        key = make_key(self.server, "single", limits={"concurrent_requests": 1})
        requests, replies = self.open(**bearer(key))
        for _ in range(10):
            requests.put(QUICK)
            self.assertEqual(value(next(replies)), 2)
            self.infer(key)
            with self.fails("NOT_FOUND", "absent"):
                self.calls.ModelInfer(request("absent", floats(1)), PATIENCE, metadata(key))
        self.assertEqual(self.counted("single"), [30, 0])

    def test_a_key_that_expires_is_refused_and_its_stream_ends(self) -> None:
        # A busy machine may need a key that lasts longer.
        for seconds in 1, 4, 16, 64:
            with contextlib.suppress(AssertionError, grpc.RpcError):
                expiry = datetime.now(UTC) + timedelta(seconds=seconds)
                key = make_key(self.server, "brief", expires_at=expiry.isoformat())
                requests, replies = self.open(**bearer(key))
                requests.put(QUICK)
                value(next(replies))
                break
        else:
            self.fail("no key worked before it expired")
        eventually(lambda: not self.is_answered(key), "the key expired", pause=0.2)
        with self.fails("UNAUTHENTICATED", "expired"):
            self.infer(key)
        requests.put(QUICK)
        with self.fails("UNAUTHENTICATED", "expired"):
            next(replies)

    def test_a_monitor_may_call_no_method_that_needs_a_key(self) -> None:
        key = make_key(self.server, "scraper", "monitor")
        for method in service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"].methods:
            if method.name not in ("ServerLive", "ServerReady"):
                message = getattr(service_pb2, method.input_type.name)()
                with self.subTest(method.name), self.fails("PERMISSION_DENIED", "this one has monitor"):
                    ask = getattr(self.calls, method.name)
                    reply = ask(iter([QUICK]) if method.client_streaming else message, PATIENCE, metadata(key))
                    next(reply)
        self.assertEqual(call(self.server, "GET", "/metrics", headers=bearer(key)).status, 200)
