"""An OpenTelemetry collector on loopback, which keeps what it is sent."""

import secrets
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from waiting import eventually


@dataclass
class Parent:
    """A caller's span, in a new trace."""

    is_sampled: bool = True
    trace: str = field(default_factory=lambda: secrets.token_hex(16))
    id: str = field(default_factory=lambda: secrets.token_hex(8))

    def headers(self) -> dict[str, str]:
        return {"traceparent": f"00-{self.trace}-{self.id}-{self.is_sampled:02x}"}


def attributes(message: Any) -> dict[str, Any]:
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in message.attributes}


class Span:
    def __init__(self, message: Any, resource: Any) -> None:
        self.message, self.name = message, message.name
        self.trace, self.id, self.parent = message.trace_id.hex(), message.span_id.hex(), message.parent_span_id.hex()
        self.start, self.end = message.start_time_unix_nano, message.end_time_unix_nano
        self.attributes, self.resource = attributes(message), attributes(resource)
        self.is_error = message.status.code == message.status.STATUS_CODE_ERROR

    def __repr__(self) -> str:
        return f"{self.name} {self.attributes}"


class Handler(BaseHTTPRequestHandler):
    server: "Collector"

    def do_POST(self) -> None:
        self.server.exports.append((self.path, self.headers, self.rfile.read(int(self.headers["Content-Length"]))))
        self.server.may_answer.wait()
        self.send_response(self.server.status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: Any) -> None:
        pass


class Collector(ThreadingHTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.status = f"http://127.0.0.1:{self.server_port}", 200
        self.exports: list[tuple[str, Any, bytes]] = []
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def handle_error(self, *_: Any) -> None:
        """A server that stops does not wait for its answer."""

    def close(self) -> None:
        self.may_answer.set()
        self.shutdown()
        self.server_close()

    def variables(self) -> dict[str, str]:
        """They make a server send its spans here, with little delay."""
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_BSP_SCHEDULE_DELAY": "20"}

    def spans(self) -> list[Span]:
        groups = [
            each for *_, body in self.exports for each in ExportTraceServiceRequest.FromString(body).resource_spans
        ]
        return [Span(span, each.resource) for each in groups for scope in each.scope_spans for span in scope.spans]

    def children(self, parent: Parent | Span, count: int = 0) -> list[Span]:
        """By their starts, once there are at least so many."""

        def arrived() -> list[Span]:
            return [span for span in self.spans() if (span.trace, span.parent) == (parent.trace, parent.id)]

        eventually(lambda: len(arrived()) >= count, f"{count} spans came under {parent}")
        return sorted(arrived(), key=lambda span: span.start)

    def child(self, parent: Parent) -> Span:
        (span,) = self.children(parent, 1)
        return span
