"""Keeps many connections busy with requests that were built beforehand, from several processes."""

import http.client
import io
import itertools
import pickle
import re
import selectors
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from client import Message

PROCESSES = 4
LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass
class Load:
    per_second: float = 0
    # Of the busiest process. Near 1, it is the limit and the server is not.
    busy_share: float = 0
    # The last reply to each request, by its place.
    replies: dict[int, tuple[http.client.HTTPMessage, bytes]] = field(default_factory=dict)


def generate(address: str, path: str, messages: Sequence["Message"], clients: int, seconds: float) -> Load:
    """It warms the server for `seconds`, and then counts replies for as long again."""
    requests = []
    for body, headers in messages:
        lines = [f"POST {path} HTTP/1.1", f"Host: {address}", f"Content-Length: {len(body)}"]
        requests.append("\r\n".join([*lines, *map(": ".join, headers.items()), "", ""]).encode() + body)
    start, children, load = time.monotonic() + seconds, [], Load()
    for number in range(PROCESSES):
        child = subprocess.Popen([sys.executable, "-B", __file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert child.stdin
        share = list(enumerate(requests))[number::PROCESSES]
        with child.stdin:
            pickle.dump((address, share, clients // PROCESSES, start, start + seconds), child.stdin)
        children.append(child)
    for child in children:
        assert child.stdout
        printed = child.stdout.read()
        assert child.wait() == 0, "a client failed"
        count, busy, replies = pickle.loads(printed)
        load.per_second += count / seconds
        load.busy_share = max(load.busy_share, busy)
        for place, reply in replies.items():
            stream = io.BytesIO(reply.partition(b"\r\n")[2])
            load.replies[place] = http.client.parse_headers(stream), stream.read()
    return load


def is_whole(reply: bytes) -> bool:
    if (end := reply.find(b"\r\n\r\n")) < 0:
        return False
    length = LENGTH.search(reply, 0, end)
    assert length, f"a reply has no length: {reply[:end]!r}"
    return len(reply) >= end + 4 + int(length[1])


def keep_busy(
    address: str, requests: list[tuple[int, bytes]], clients: int, start: float, end: float
) -> tuple[int, float, dict[int, bytes]]:
    """Each client sends its next request when it has the reply to its last."""
    (host, port), selector, upcoming = address.rsplit(":", 1), selectors.DefaultSelector(), itertools.cycle(requests)
    pending: dict[socket.socket, tuple[int, bytes]] = {}
    began, count, replies = time.monotonic(), 0, {}

    def send(connection: socket.socket) -> None:
        place, request = next(upcoming)
        connection.sendall(request)
        pending[connection] = place, b""

    for _ in range(clients):
        connection = socket.create_connection((host, int(port)))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        selector.register(connection, selectors.EVENT_READ, connection)
        send(connection)
    while pending:
        for key, _ in selector.select():
            (place, reply), more = pending.pop(key.data), key.data.recv(1 << 16)
            assert more, "the server closed a connection"
            if not is_whole(reply := reply + more):
                pending[key.data] = place, reply
                continue
            assert reply.startswith(b"HTTP/1.1 200"), reply[:1000]
            replies[place], arrived = reply, time.monotonic()
            count += start <= arrived < end
            if arrived < end:
                send(key.data)
    return count, time.process_time() / (time.monotonic() - began), replies


if __name__ == "__main__":
    pickle.dump(keep_busy(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
