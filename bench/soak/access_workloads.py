"""Keys and their limits, certificates, and clients that leave in a handshake or a stream."""

import contextlib
import json
import random
import socket
import ssl
import struct
import time
from collections import Counter
from functools import partial

from replica import Client, Failure, Replica, Reply
from text_workloads import TEXTS, TextModels
from workloads import Shared

# Low enough to be passed at any --pause.
RATES = {"requests_per_minute": 30, "tokens_per_minute": 600}
BURST = 10
RENEWAL_SECONDS = 5


def expect_limit(shared: Shared, reply: Reply, limit: str) -> None:
    if limit not in json.dumps(reply.expect(429)) or "Retry-After" not in reply.headers:
        raise Failure(f"{reply.request} gave a 429 without Retry-After or the name {limit}: {reply.body!r}")
    shared.tally(f"429s for {limit}")


class Meter:
    """What each replica has allowed a key that has one of the RATES."""

    def __init__(self, limit: str) -> None:
        self.limit, self.began, self.used = limit, time.monotonic(), Counter[str]()
        self.last_allowed: dict[str, float] = {}

    def overuse(self, text: TextModels, clients: list[Client]) -> None:
        client, rate = random.choice(clients), RATES[self.limit]
        name = client.replica.name
        for index in random.choices(range(len(TEXTS)), k=BURST):
            asked, reply = time.monotonic(), client.post("/v1/embeddings", model="embed:1", input=TEXTS[index])
            if reply.status == 429:
                expect_limit(text.shared, reply, self.limit)
                if asked - self.last_allowed.get(name, self.began) > 60:
                    raise Failure(f"{name} has allowed nothing for a minute under {self.limit}")
                continue
            text.check(reply, "embed", [text.vectors[1][index]])
            self.last_allowed[name] = time.monotonic()
            # A minute's worth may come at once, and the request that passes the limit is finished.
            if self.used[name] > rate * (1 + (time.monotonic() - self.began) / 60):
                raise Failure(f"{name} has allowed {self.used[name]} in all, at {rate} {self.limit}")
            self.used[name] += reply.expect(200)["usage"]["total_tokens"] if self.limit == "tokens_per_minute" else 1
        time.sleep(0.5)


def reset_at_times(connection: socket.socket) -> None:
    """Half the time, closing it will send a reset."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", random.getrandbits(1), 0))


def dropped_streams(shared: Shared, clients: list[Client]) -> None:
    """The key may have one request at a time. A stream must hold that place, and give it up when its client leaves."""
    client = random.choice(clients)
    leaver, whoami = Client(client.replica, client.key), partial(client.call, "GET", "/v1/whoami")
    asked = {"model": "endless", "messages": [{"role": "user", "content": "Go on"}], "stream": True, "temperature": 0}
    with contextlib.closing(leaver.connection):
        # The last reply's place is given up just after it is sent.
        while (stream := leaver.begin("POST", "/v1/chat/completions", json.dumps(asked).encode(), {})).status == 429:
            stream.read()
            time.sleep(0.05)
        with stream:
            if stream.status != 200 or not stream.readline().startswith(b"data: "):
                raise Failure(f"an endless stream on {client.replica.name} began with {stream.status}")
            expect_limit(shared, whoami(), "concurrent_requests")
            reset_at_times(leaver.connection.sock)
    # It would end by itself in the end, so a place that is kept for long is a failure already.
    left = time.monotonic()
    while (reply := whoami()).status == 429 and time.monotonic() - left < 20:
        time.sleep(0.05)
    reply.expect(200)
    shared.tally("dropped streams")
    time.sleep(0.2)


def dropped_handshakes(shared: Shared, replica: Replica) -> None:
    """Leaves before its hello, in it, or after it."""
    assert replica.tls
    sent = ssl.MemoryBIO()
    with contextlib.suppress(ssl.SSLWantReadError):
        replica.tls.trust.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="127.0.0.1").do_handshake()
    hello = sent.read()
    with replica.dial() as connection:
        connection.sendall(hello[: random.choice([0, random.randrange(len(hello)), len(hello)])])
        reset_at_times(connection)
        time.sleep(random.random() / 10)
    shared.tally("dropped handshakes")
    time.sleep(0.1)


def renewals(shared: Shared, replica: Replica) -> None:
    def served() -> bytes | None:
        with replica.connect() as connection:
            assert isinstance(connection, ssl.SSLSocket)
            return connection.getpeercert(binary_form=True)

    assert replica.tls
    renewed = replica.tls.renew()
    while served() != renewed:
        time.sleep(0.5)
    shared.tally("certificates renewed")
    time.sleep(RENEWAL_SECONDS)


def passing_keys(shared: Shared, admins: list[Client]) -> None:
    """Each has a name of its own, and so series of its own in the metrics."""
    asked = {"name": f"passing-{next(shared.serials)}", "role": "infer", "limits": {"requests_per_minute": 10_000}}
    made = shared.persist(lambda: random.choice(admins).post("/v1/keys", **asked)).expect(201)
    client = Client(random.choice(admins).replica, made["key"])
    with contextlib.closing(client.connection):
        whoami = partial(client.call, "GET", "/v1/whoami")
        shared.persist(whoami, 401).expect(200)
        shared.delete(random.choice(admins), f"/v1/keys/{made['id']}")
        shared.persist(whoami, 200).expect(401)
    shared.tally("keys made and revoked")
    time.sleep(0.5)
