"""The spans that a collector gets, decoded by OpenTelemetry's own messages."""

import json
import os
import signal
import subprocess
import tempfile
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from client import Reply, Server, encode
from collector import Collector, Parent, Span
from grpc_calls import WithChannel, request
from plain_checkpoints import write_bert, write_llama
from served import ADMIN_KEY, ROOT, bearer, call, counter, echo, floats, make_key, times
from waiting import PATIENCE, eventually

GRPC = "inference.GRPCInferenceService"
# Spans take their times from two clocks.
SLACK_NANOS = 1_000_000_000


def infer(server: Server, model: str, headers: dict[str, str], x: Any = None) -> Reply:
    body, framing = encode({"x": floats(1) if x is None else x})
    return call(server, "POST", f"/v2/models/{model}/infer", body, framing | headers)


def chat(model: str, text: str = "Hello", **fields: Any) -> dict[str, Any]:
    return {"model": model, "messages": [{"role": "user", "content": text}], "max_tokens": 8, **fields}


class Traced(WithChannel):
    def setUp(self) -> None:
        self.collector = Collector()
        self.addCleanup(self.collector.close)
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def serve(self, *flags: str, **variables: str) -> Server:
        """It has the model `m`, which doubles. A variable that is empty is left out."""
        (self.folder / "m.json").write_bytes(times(2))
        given = {name: value for name, value in (self.collector.variables() | variables).items() if value}
        self.server = self.start(str(self.folder / "m.json"), *flags, **given)
        return self.server

    def traced(self, path: str, body: Any, server: Server | None = None) -> Span:
        parent = Parent()
        reply = call(server or self.server, "POST", path, body, parent.headers())
        self.assertEqual(reply.status, 200, reply.body[:500])
        return self.collector.child(parent)

    def assert_ran(self, request: Span, model: str) -> None:
        """It has a span `queue` and then a span `run`, and no other."""
        spans = self.collector.children(request, 2)
        self.assertCountEqual([span.name for span in spans], ["queue", "run"])
        queue, run = sorted(spans, key=lambda span: span.name)
        times = [request.start - SLACK_NANOS, queue.start, queue.end, run.start, run.end, request.end + SLACK_NANOS]
        self.assertEqual(times, sorted(times))
        self.assertEqual((request.message.kind, request.is_error), (request.message.SPAN_KIND_SERVER, False))
        for span in request, queue, run:
            self.assertEqual([span.attributes[f"millrace.{key}"] for key in ("model", "version")], [model, 1])

    def stop(self) -> None:
        assert self.server.process
        self.server.process.send_signal(signal.SIGTERM)
        self.assertEqual(self.server.process.wait(PATIENCE), 0, self.server.log())


class Requests(Traced):
    def test_http_joins_its_callers_trace_and_the_log_names_that(self) -> None:
        server, parent = self.serve(MILLRACE_LOG="millrace=debug"), Parent()
        reply = infer(server, "m", parent.headers() | {"tracestate": "vendor=7"})
        span = self.collector.child(parent)
        self.assert_ran(span, "m")
        self.assertEqual((span.name, span.message.trace_state), ("POST /v2/models/{name}/infer", "vendor=7"))
        self.assertEqual(span.attributes["http.response.status_code"], 200)
        self.assertEqual(span.attributes["millrace.request_id"], reply.headers["x-request-id"])
        self.assertEqual(span.resource["service.name"], "millrace")
        eventually(lambda: parent.trace in server.log(), "the log had the trace's id")
        path, headers, _ = self.collector.exports[0]
        self.assertEqual((path, headers["content-type"]), ("/v1/traces", "application/x-protobuf"))

    def test_requests_in_one_batch_keep_their_own_traces(self) -> None:
        server, parents, (body, framing) = self.serve(), [Parent() for _ in range(12)], encode({"x": floats(1)})
        server.exchange("POST", "/v2/models/m/infer", [(body, framing | parent.headers()) for parent in parents])
        for parent in parents:
            self.assert_ran(self.collector.child(parent), "m")

    def test_a_grpc_call_joins(self) -> None:
        self.serve()
        parent = Parent()
        self.stub().ModelInfer(request("m", floats(1)), PATIENCE, list(parent.headers().items()))
        span = self.collector.child(parent)
        self.assert_ran(span, "m")
        self.assertEqual((span.name, span.attributes["rpc.method"]), (f"{GRPC}/ModelInfer", "ModelInfer"))
        self.assertEqual(span.attributes["rpc.grpc.status_code"], 0)
        parent = Parent()
        with self.fails("NOT_FOUND", "absent"):
            self.stub().ModelInfer(request("absent", floats(1)), PATIENCE, list(parent.headers().items()))
        self.assertEqual(self.collector.child(parent).attributes["rpc.grpc.status_code"], 5)

    def test_each_request_of_a_grpc_stream_has_a_span_under_the_streams(self) -> None:
        self.serve()
        parent = Parent()
        requests, replies = self.open(**parent.headers())
        for model in "m", "absent", "m":
            requests.put(request(model, floats(1)))
            next(replies)
        requests.put(None)
        stream = self.collector.child(parent)
        self.assertEqual(stream.name, f"{GRPC}/ModelStreamInfer")
        first, failed, last = self.collector.children(stream, 3)
        for span in first, last:
            self.assert_ran(span, "m")
        self.assertEqual((failed.attributes["error.type"], self.collector.children(failed)), ("not_found", []))

    def test_text_has_one_queue_and_one_run_however_many_inputs_and_tokens(self) -> None:
        self.serve(str(write_bert(self.folder / "embed")), str(write_llama(self.folder / "talk")))
        cases = [
            ("/v1/embeddings", {"model": "embed", "input": ["one", "two", "three"]}),
            ("/v1/chat/completions", chat("talk", n=2)),
            ("/v1/chat/completions", chat("talk", stream=True)),
            ("/v1/completions", {"model": "talk", "prompt": ["a", "b"], "stream": True}),
        ]
        for path, body in cases:
            with self.subTest(body):
                span = self.traced(path, body)
                self.assertEqual(span.name, f"POST {path}")
                self.assert_ran(span, str(body["model"]))

    def test_only_the_servers_own_faults_are_errors(self) -> None:
        endless = self.serve().upload(counter())
        inputs = [{"name": "x", "datatype": "INT64", "shape": [], "data": [1 << 60]}]
        cases = [("absent", 404, "not_found"), ("m", 400, "invalid_request"), (endless, 504, "deadline_exceeded")]
        for model, status, code in cases:
            parent, body = Parent(), {"inputs": inputs, "parameters": {"timeout": 10_000} if status == 504 else {}}
            call(self.server, "POST", f"/v2/models/{model}/infer", body, parent.headers())
            span = self.collector.child(parent)
            got = span.attributes["http.response.status_code"], span.attributes["error.type"], span.is_error
            self.assertEqual(got, (status, code, status >= 500))

    def test_a_request_that_is_not_answered_shows_how_far_it_came(self) -> None:
        model = self.serve("--threads", "1").upload(counter())
        running, waiting = Parent(), Parent()
        endless = request(model, np.array(1 << 60), priority=1)
        ahead = self.stub().ModelInfer.future(endless, PATIENCE, list(running.headers().items()))
        eventually(lambda: self.server.metric("millrace_batch_size_count", model) == 1, "it ran")
        with self.fails("DEADLINE_EXCEEDED", "timeout"):
            impatient = request(model, np.array(1), timeout=50_000)
            self.stub().ModelInfer(impatient, PATIENCE, list(waiting.headers().items()))
        ahead.cancel()
        self.assert_ran(self.collector.child(running), model)
        (queue,) = self.collector.children(self.collector.child(waiting))
        self.assertEqual(queue.name, "queue")
        self.assertGreaterEqual(queue.end - queue.start, 50_000_000)

    def test_a_request_with_no_sound_parent_begins_a_trace(self) -> None:
        server = self.serve()
        for header in None, "nonsense", f"00-{'0' * 32}-{'0' * 16}-01":
            infer(server, "m", {"traceparent": header} if header else {}).json()
        eventually(lambda: len(self.collector.spans()) == 9, "the spans came")
        roots = [span for span in self.collector.spans() if not span.parent]
        self.assertEqual(len({span.trace for span in roots}), 3)
        for span in roots:
            self.assert_ran(span, "m")

    def test_nothing_that_a_client_sends_or_is_told_is_exported(self) -> None:
        models = write_bert(self.folder / "embed"), write_llama(self.folder / "talk", says=["zqxjreply"])
        server = self.serve("--admin-key", ADMIN_KEY, *map(str, models))
        key, number = make_key(server, "app"), np.float32(12345.678)
        call(server, "POST", "/v1/models/echo/versions", echo("BYTES"), bearer(ADMIN_KEY)).json()
        texts = {"inputs": [{"name": "x", "datatype": "BYTES", "shape": [1], "data": ["zqxjtensor"]}], "id": "zqxjid"}
        numbers = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [float(number)]}]}
        cases = [
            ("/v2/models/echo/infer?zqxjquery", texts, 200),
            ("/v2/models/m/infer", numbers, 200),
            ("/v1/embeddings", {"model": "embed", "input": "zqxjprompt", "user": "zqxjuser"}, 200),
            ("/v1/chat/completions", chat("talk", "zqxjprompt"), 200),
            ("/v1/chat/completions", chat("talk", "zqxjprompt", stream=True), 200),
            ("/v1/chat/completions", chat("talk", temperature="zqxjvalue"), 400),
            ("/v1/chat/completions", chat("zqxjmodel"), 404),
            ("/v2/models/zqxjmodel/infer", numbers, 404),
            ("/v2/models/m/infer", {"inputs": [numbers["inputs"][0] | {"name": "zqxjname"}]}, 400),
            ("/v1/zqxjroute", b"", 404),
        ]
        parents = [Parent() for _ in range(len(cases) + 2)]
        for (path, body, status), parent in zip(cases, parents, strict=False):
            reply = call(server, "POST", path, body, parent.headers() | bearer(key) | {"user-agent": "zqxjagent"})
            self.assertEqual(reply.status, status, reply.body[:500])
        self.assertEqual(infer(server, "m", parents[-2].headers() | bearer("zqxjkey")).status, 401)
        with self.fails("NOT_FOUND", "zqxjmodel"):
            metadata = parents[-1].headers() | bearer(key)
            self.stub().ModelInfer(request("zqxjmodel", floats(number), "zqxjid"), PATIENCE, list(metadata.items()))

        spans = [self.collector.child(parent) for parent in parents]
        self.assertIn(spans[0].attributes["millrace.key"], key)
        exported = b"".join(body for *_, body in self.collector.exports)
        self.assertNotRegex(exported, rb"zqxj|12345\.")
        for secret in key[-32:].encode(), ADMIN_KEY.encode(), number.tobytes():
            self.assertNotIn(secret, exported)
        for span in self.collector.spans():
            self.assertEqual((span.message.status.message, list(span.message.events)), ("", []))


class Variables(Traced):
    def test_an_unsampled_parent_a_probe_and_a_scrape_send_nothing(self) -> None:
        server = self.serve(str(write_llama(self.folder / "talk")))
        unsampled, sampled = Parent(is_sampled=False).headers(), Parent()
        infer(server, "m", unsampled).json()
        call(server, "POST", "/v1/chat/completions", chat("talk", stream=True), unsampled)
        list(self.stub().ModelStreamInfer(iter([request("m", floats(1))]), PATIENCE, list(unsampled.items())))
        for path in "/v2/health/live", "/v2/health/ready", "/metrics":
            call(server, "GET", path, headers=Parent().headers())
        # Spans are sent in order, so theirs would have come by the time that this one's has.
        infer(server, "m", sampled.headers()).json()
        self.collector.child(sampled)
        self.assertEqual({span.trace for span in self.collector.spans()}, {sampled.trace})

    def test_tracing_that_is_off_or_cannot_be_followed_sends_nothing(self) -> None:
        # What went to the exporter's default address would come to the collector, as its proxy.
        proxy = dict.fromkeys(("http_proxy", "HTTP_PROXY"), self.collector.url) | {"no_proxy": ",", "NO_PROXY": ","}
        cases = [
            ({"OTEL_EXPORTER_OTLP_ENDPOINT": ""}, ""),
            ({"OTEL_SDK_DISABLED": "true"}, ""),
            ({"OTEL_TRACES_EXPORTER": "none"}, ""),
            ({"OTEL_TRACES_SAMPLER": "always_off"}, ""),
            ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
            ({"OTEL_EXPORTER_OTLP_ENDPOINT": self.collector.url.removeprefix("http://")}, "must be a URL"),
        ]
        for variables, warning in cases:
            with self.subTest(variables):
                infer(self.serve(**proxy | variables), "m", Parent().headers()).json()
                self.stop()
                self.assertEqual(self.collector.exports, [])
                self.assertIn(warning, self.server.log())

    def test_the_standard_variables_name_the_service_the_path_and_headers(self) -> None:
        self.serve(
            OTEL_SERVICE_NAME="ranker",
            OTEL_RESOURCE_ATTRIBUTES="host.name=node-7,team=search",
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{self.collector.url}/spans",
            OTEL_EXPORTER_OTLP_HEADERS="x-token=the-collectors-token",
        )
        parent = Parent()
        infer(self.server, "m", parent.headers()).json()
        resource, (path, headers, _) = self.collector.child(parent).resource, self.collector.exports[0]
        self.assertEqual(
            [resource[key] for key in ("service.name", "host.name", "team")], ["ranker", "node-7", "search"]
        )
        self.assertEqual((path, headers["x-token"]), ("/spans", "the-collectors-token"))
        self.assertNotIn("the-collectors-token", self.server.log())


class Outages(Traced):
    def check_serving(self) -> None:
        """It makes more spans than the exporter's queue holds."""
        for _ in range(20):
            self.assertEqual(infer(self.server, "m", Parent().headers()).tensors()["y"], [2])

    def test_a_collector_that_is_gone_fails_no_request_and_no_stop(self) -> None:
        self.serve(OTEL_BSP_MAX_QUEUE_SIZE="8")
        self.collector.close()
        self.check_serving()
        self.stop()

    def test_nor_does_one_that_never_answers(self) -> None:
        self.collector.may_answer.clear()
        self.serve(OTEL_BSP_MAX_QUEUE_SIZE="8", OTEL_EXPORTER_OTLP_TIMEOUT=str(10 * PATIENCE * 1000))
        self.check_serving()
        eventually(lambda: bool(self.collector.exports), "an export began")
        self.check_serving()
        self.stop()

    def test_spans_flow_again_after_a_collector_has_failed(self) -> None:
        self.collector.status = 500
        self.serve()
        self.check_serving()
        eventually(lambda: bool(self.collector.exports), "an export was refused")
        self.collector.status, parent = 200, Parent()
        infer(self.server, "m", parent.headers()).json()
        self.assert_ran(self.collector.child(parent), "m")


class Ranks(Traced):
    def node(self, name: str, *flags: str) -> Server:
        """A server with its sidecar. Its spans have `name` as their service's."""
        command = [os.environ["MILLRACE_BIN"], "sidecar", "--listen", "127.0.0.1:0", *flags]
        sidecar = self.enterContext(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        )
        self.addCleanup(sidecar.kill)
        assert sidecar.stdout
        own = "--sidecar", sidecar.stdout.readline().split()[-1], "--device", "cpu", "--threads", "1"
        return self.start(*flags, *own, OTEL_SERVICE_NAME=name, **self.collector.variables())

    def test_the_other_node_adds_its_part_whichever_takes_the_request(self) -> None:
        postgres = self.enterContext(
            subprocess.Popen(
                [ROOT / "tests/postgres", "serve"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
        )
        assert postgres.stdout
        flags = "--database-url", postgres.stdout.readline().strip(), "--cluster-secret", uuid.uuid4().hex
        nodes = {name: self.node(name, *flags) for name in ("east", "west")}

        summed = json.loads(echo())
        summed["ops"][0] |= {"op": "AllReduce", "domain": "millrace"}
        nodes["east"].try_upload("sum", json.dumps(summed).encode(), ranks=2).json()
        files = {path.name: path.read_bytes() for path in write_llama(self.folder).iterdir()}
        nodes["east"].try_upload("talk", files.pop("config.json"), files, ranks=2).json()
        routes = [(node, f"/v2/models/{model}/ready") for node in nodes.values() for model in ("sum", "talk")]
        eventually(lambda: all(node.request("GET", path).status == 200 for node, path in routes), "all were ready")

        tensors = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]}
        for path, body in ("/v2/models/sum/infer", tensors), ("/v1/chat/completions", chat("talk", stream=True)):
            ranks = []
            for entry, other in ("east", "west"), ("west", "east"):
                with self.subTest(path, entry=entry):
                    request = self.traced(path, body, nodes[entry])
                    self.assertEqual(request.resource["service.name"], entry)
                    ranks.append(self.rank_of(other, request))
            self.assertCountEqual(ranks, [0, 1])

    def rank_of(self, node: str, request: Span) -> int:
        def its_spans() -> list[Span]:
            return [span for span in self.collector.children(request) if span.resource["service.name"] == node]

        eventually(lambda: {span.name for span in its_spans()} == {"queue", "run"}, f"{node} sent its spans")
        (rank,) = {span.attributes["millrace.rank"] for span in its_spans()}
        return int(rank)
