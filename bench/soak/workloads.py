"""What the clients do with tensors. Each workload is one step, which a thread repeats; every answer is checked."""

import json
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import onnxruntime
import soak_programs as programs
from replica import DATATYPES, PATIENCE_SECONDS, Client, Failure, Reply, Tensors, encode

STEADY_WIDTHS = {"narrow": 16, "medium": 100, "wide": 384}
ROLLING_WIDTH = 128
ENDLESS = {"turns": np.array(2**62)}
NUMPY_TYPES = {datatype: np.dtype(name) for name, datatype in DATATYPES.items()}


@dataclass
class Shared:
    sentences: list[tuple[Tensors, Tensors]]
    # A 503 is allowed only before this time, and never for a loaded model.
    outage_ends: float = 0.0
    rolling_versions: dict[str, int] = field(default_factory=dict)
    seeds: dict[tuple[str, int], int] = field(default_factory=dict)
    serials: "count[int]" = field(default_factory=lambda: count(1))
    counts: Counter[str] = field(default_factory=Counter)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def tally(self, what: str) -> None:
        with self.lock:
            self.counts[what] += 1

    def persist(self, ask: Callable[[], Reply], *on_its_way: int) -> Reply:
        """Asks again during an outage, and while a change is on its way from another replica."""
        give_up = time.monotonic() + PATIENCE_SECONDS
        while True:
            asked, reply = time.monotonic(), ask()
            is_outage = reply.status == 503 and asked < self.outage_ends
            if asked > give_up or not (is_outage or reply.status in on_its_way):
                return reply
            if is_outage:
                self.tally("503s during outages")
            time.sleep(0.2)

    def upload(
        self, client: Client, model: str, program: bytes, files: dict[str, bytes] | None = None, **settings: Any
    ) -> int:
        body, headers = form(program, files or {}, settings)
        reply = self.persist(lambda: client.call("POST", f"/v1/models/{model}/versions", body, headers))
        self.tally("uploads")
        # An attempt that got 503 may have been stored, and then the next is its duplicate.
        return int(reply.expect(201, 200)["version"])

    def upload_and_follow(self, admins: list[Client], model: str, program: bytes, files: dict[str, bytes]) -> Any:
        """Asks for a 202, and follows it on any replica. It gives the version or the error, as a plain upload does."""
        body, headers = form(program, files, {})
        headers["Prefer"] = "respond-async"
        while True:
            began, path = time.monotonic(), f"/v1/models/{model}/versions"
            reply = self.persist(partial(random.choice(admins).call, "POST", path, body, headers))
            # A server that cannot record an upload's progress answers when it ends.
            if reply.status != 202 and began < self.outage_ends:
                return reply.expect(201, 200, 400)
            status, location = reply.expect(202), reply.headers["Location"]
            while status["state"] == "running":
                time.sleep(0.1)
                status = self.persist(partial(random.choice(admins).call, "GET", location)).expect(200)
            self.tally("uploads with a 202")
            outcome = status.get("failure", status)
            if outcome.get("code") != "unavailable" or began > self.outage_ends:
                return outcome

    def roll(self, admins: list[Client], model: str, new: int) -> None:
        """Gives a new version the traffic, half the time by way of a canary, and then keeps it or rolls it back."""

        def informed() -> Client:
            """A replica whose store is slow answers from memory, and may not have heard of the version yet."""
            admin = random.choice(admins)
            self.persist(lambda: admin.call("GET", f"/v1/models/{model}/versions/{new}"), 404).expect(200)
            return admin

        def route(weights: dict[int, int]) -> None:
            body = json.dumps({"weights": weights}).encode()
            self.persist(lambda: informed().call("PUT", f"/v1/models/{model}/traffic", body)).expect(200)
            self.tally("traffic shifts")

        old = self.rolling_versions.get(model, 1)
        if random.random() < 0.5:
            route({old: 80, new: 20})
            time.sleep(1)
            route({})
        self.rolling_versions[model], deleted = (old, new) if random.random() < 0.3 else (new, old)
        self.delete(informed(), f"/v1/models/{model}/versions/{deleted}")
        self.tally("rollbacks" if deleted == new else "rollouts")
        time.sleep(0.5)

    def upload_dense(self, client: Client, model: str, width: int) -> int:
        seed = next(self.serials)
        version = self.upload(client, model, programs.dense(seed, width))
        self.check_seed(model, version, seed)
        return version

    def delete(self, client: Client, path: str) -> None:
        reply = self.persist(lambda: client.call("DELETE", path))
        reply.expect(204, *([404] if time.monotonic() < self.outage_ends else []))
        self.tally("deletes")

    def check_seed(self, model: str, version: int, seed: int) -> None:
        if self.seeds.setdefault((model, version), seed) != seed:
            raise Failure(f"version {version} of {model} answered with another version's weights")

    def check(self, reply: Reply, expected: Tensors, tolerance: float = 0) -> None:
        got = outputs(reply)
        for name, want in expected.items():
            if got[name].shape != want.shape or not np.allclose(got[name], want, rtol=0, atol=tolerance):
                raise Failure(f"{reply.request} gave a wrong {name}: {got[name]}, not {want}")
        self.tally("answers checked")

    def ask_dense(self, client: Client, model: str, width: int, is_new: bool = False) -> None:
        x = programs.whole_numbers(random.getrandbits(32), random.randint(1, 8), random.randint(1, 40), width)

        def ask() -> Reply:
            return client.infer(model, {"x": x}, binary=random.random() < 0.8)

        # A replica may hear of a deletion just as an outage begins, and be left with no version that it has loaded.
        reply = self.persist(ask, 404) if is_new else self.persist(ask) if model == "rolling" else ask()
        seed = int(outputs(reply)["seed"][0])
        self.check_seed(model, int(reply.expect(200)["model_version"]), seed)
        self.check(reply, {"y": np.maximum(x @ programs.weights(seed, width), 0)})


def form(program: bytes, files: dict[str, bytes], settings: dict[str, Any]) -> tuple[bytes, dict[str, str]]:
    parts = {'name="program"': program, 'name="settings"': json.dumps(settings).encode()}
    parts |= {f'name="file"; filename="{name}"': content for name, content in files.items()}
    body = b"".join(
        f"--soak-form\r\nContent-Disposition: form-data; {part}\r\n\r\n".encode() + content + b"\r\n"
        for part, content in parts.items()
    )
    return body + b"--soak-form--\r\n", {"Content-Type": "multipart/form-data; boundary=soak-form"}


def outputs(reply: Reply) -> Tensors:
    tensors, offset = {}, reply.json_length
    for output in reply.expect(200)["outputs"]:
        dtype = NUMPY_TYPES[output["datatype"]]
        if "data" in output:
            array = np.array(output["data"], dtype)
        else:
            start, offset = offset, offset + output["parameters"]["binary_data_size"]
            array = np.frombuffer(reply.body[start:offset], dtype)
        tensors[output["name"]] = array.reshape(output["shape"])
    return tensors


def reference_sentences(minilm: str) -> list[tuple[Tensors, Tensors]]:
    """Inputs of many lengths, with ONNX Runtime's answers."""
    session, cases = onnxruntime.InferenceSession(minilm), []
    names = [output.name for output in session.get_outputs()]
    for length in range(2, 66):
        ids = np.random.default_rng(length).integers(1000, 30000, (1, length))
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        cases.append((inputs, dict(zip(names, session.run(names, inputs), strict=True))))
    return cases


def deploy(shared: Shared, admins: list[Client], minilm: bytes) -> None:
    """Uploads the models that stay, and waits until each replica has loaded them."""
    for model, width in (STEADY_WIDTHS | {"rolling": ROLLING_WIDTH}).items():
        shared.upload_dense(admins[0], model, width)
        for admin in admins:
            shared.ask_dense(admin, model, width, is_new=True)
    # A server that is sent what is already stored loads it before it replies.
    for admin in admins:
        shared.upload(admin, "minilm", minilm)
        shared.upload(admin, "spinner", programs.spinner())
        shared.upload(admin, "recall", programs.recall(), {}, **programs.RECALL_SETTINGS)


def mixed_shapes(shared: Shared, clients: list[Client]) -> None:
    shared.ask_dense(random.choice(clients), *random.choice(list(STEADY_WIDTHS.items())))


def rolling_model(shared: Shared, clients: list[Client]) -> None:
    shared.ask_dense(random.choice(clients), "rolling", ROLLING_WIDTH)


def sentences(shared: Shared, clients: list[Client]) -> None:
    inputs, expected = random.choice(shared.sentences)
    shared.check(random.choice(clients).infer("minilm", inputs, binary=random.random() < 0.8), expected, 1e-3)


def sequences(shared: Shared, clients: list[Client]) -> None:
    """Some steps fail, and must change nothing. Some sequences are left to expire."""
    client, sequence, steps = random.choice(clients), next(shared.serials), random.randint(1, 20)
    said: list[int] = []
    for step in range(steps):
        if step and random.random() < 0.1:
            client.infer("recall", {"x": np.array([1000])}, sequence_id=sequence).expect(400)
        words = random.choices(range(len(programs.TABLE)), k=random.randint(1, 30))
        said += words
        flags = {"sequence_start": step == 0, "sequence_end": step == steps - 1 and random.random() < 0.8}
        reply = client.infer("recall", {"x": np.array(words)}, True, sequence_id=sequence, **flags)
        shared.check(reply, {"y": programs.TABLE[said]})
    shared.tally("sequences")


def rollouts(shared: Shared, admins: list[Client]) -> None:
    shared.roll(admins, "rolling", shared.upload_dense(random.choice(admins), "rolling", ROLLING_WIDTH))


def refused_uploads(shared: Shared, admins: list[Client]) -> None:
    outcome = shared.upload_and_follow(admins, "refused", programs.unsupported(), {})
    if outcome.get("code") != "unsupported_operator":
        raise Failure(f"the upload of an unknown operator ended with {outcome}")
    time.sleep(2)


def passing_models(shared: Shared, admins: list[Client]) -> None:
    model, width = f"passing-{next(shared.serials)}", random.randint(8, 400)
    shared.upload_dense(random.choice(admins), model, width)
    for admin in admins:
        shared.ask_dense(admin, model, width, is_new=True)
    shared.delete(random.choice(admins), f"/v1/models/{model}")
    shared.persist(lambda: random.choice(admins).call("GET", f"/v1/models/{model}"), 200).expect(404)


def dropped_clients(shared: Shared, admins: list[Client]) -> None:
    """Leaves in a head, in a body, in a run or before a reply; or sets a deadline that passes."""
    admin, part = random.choice(admins), random.random() ** 3 * 0.99
    rows, _ = encode({"x": programs.whole_numbers(0, 50, 50, STEADY_WIDTHS["narrow"])})
    path, body, share = random.choice(
        [
            ("/v2/models/narrow/infer", rows, part),
            ("/v2/models/narrow/infer", rows, 1),
            ("/v2/models/spinner/infer", encode(ENDLESS)[0], 1),
            ("/v1/models/cut-short/versions", bytes(3 << 20), part),
        ]
    )
    admin.abandon(path, body, share, random.random() / 10)
    shared.tally("dropped clients")
    admin.infer("spinner", ENDLESS, timeout=10_000).expect(504)
    # This deadline may pass in a queue, in a batch with other clients' requests, or not at all.
    inputs, expected = random.choice(shared.sentences)
    hurried = admin.infer("minilm", inputs, timeout=random.randint(1, 20_000))
    if hurried.status != 504:
        shared.check(hurried, expected, 1e-3)
    shared.tally("short deadlines")
    turns = np.array(random.randint(0, 100))
    shared.check(admin.infer("spinner", {"turns": turns}), {"y": turns})
    time.sleep(0.1)


Workload = Callable[[Shared, list[Client]], None]
USERS: list[Workload] = [mixed_shapes, mixed_shapes, rolling_model, rolling_model, sentences, sentences, sequences]
ADMINS: list[Workload] = [rollouts, refused_uploads, passing_models, dropped_clients]
