"""A server's process, what it uses, and a client's connection to it."""

import http.client
import json
import os
import socket
import ssl
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

Tensors = dict[str, NDArray[Any]]
DATATYPES = {"float32": "FP32", "int64": "INT64"}
PATIENCE_SECONDS = 120
# Well within --idle-timeout, so that the server never closes a connection as it is used.
REUSE_SECONDS = 30


class Failure(Exception):
    """The server did something that it must not."""


class Authority:
    """Signs certificates for 127.0.0.1, all with one key."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir()
        self.folder, self.flags = folder, [f"--tls-{flag}={folder / flag}.pem" for flag in ("cert", "key")]
        new_key = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        leaf = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
        self.openssl(f"req -x509 {new_key} -subj /CN=soak -addext keyUsage=keyCertSign -keyout ca.key -out ca.pem")
        self.openssl(f"req -new {new_key} -subj /CN=replica {leaf} -keyout key.pem -out request.pem")
        self.renew()
        self.trust = ssl.create_default_context(cafile=folder / "ca.pem")

    def openssl(self, arguments: str) -> None:
        subprocess.run(["openssl", *arguments.split()], cwd=self.folder, check=True, capture_output=True)

    def renew(self) -> bytes:
        """The new certificate, as DER."""
        self.openssl("x509 -req -in request.pem -CA ca.pem -CAkey ca.key -copy_extensions copy -out new.pem")
        return ssl.PEM_cert_to_DER_cert((self.folder / "new.pem").replace(self.folder / "cert.pem").read_text())


class Replica:
    def __init__(self, binary: str, folder: Path, database_url: str, admin_key: str, tls: Authority | None) -> None:
        folder.mkdir()
        self.name, self.log, self.tls = folder.name, folder / "log", tls
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MILLRACE_")}
        flags = ["--listen", "127.0.0.1:0", "--data-dir", str(folder), "--database-url", database_url]
        flags += tls.flags if tls else []
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [binary, "serve", *flags, "--log-format", "json"],
                env=environment | {"MILLRACE_ADMIN_KEY": admin_key},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        assert self.process.stdout
        greeting = self.process.stdout.readline()
        if not greeting:
            raise Failure(f"{self.name} did not start: {self.log.read_text()}")
        self.port = int(greeting.rsplit(":", 1)[1])

    def dial(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)

    def connect(self) -> socket.socket:
        """With TLS if the replica has it."""
        return self.tls.trust.wrap_socket(self.dial(), server_hostname="127.0.0.1") if self.tls else self.dial()

    def usage(self) -> dict[str, float]:
        if self.process.poll() is not None:
            raise Failure(f"{self.name} exited with {self.process.returncode}")
        folder = Path(f"/proc/{self.process.pid}")
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        return {
            "memory (MiB)": int(status["VmRSS"].split()[0]) / 1024,
            "threads": int(status["Threads"]),
            "open files": len(os.listdir(folder / "fd")),
        }

    def stop(self) -> None:
        self.process.terminate()
        if status := self.process.wait(PATIENCE_SECONDS):
            raise Failure(f"{self.name} exited with {status} on SIGTERM")
        # This also finds a 500 whose client had left, and a panic in the background.
        for line in self.log.read_text().splitlines():
            if json.loads(line)["level"] == "ERROR":
                raise Failure(f"{self.name} logged {line}")


@dataclass
class Reply:
    request: str
    status: int
    body: bytes
    json_length: int
    headers: http.client.HTTPMessage

    def expect(self, *statuses: int) -> Any:
        """The reply's JSON."""
        if self.status not in statuses:
            raise Failure(f"{self.request} gave {self.status}, not {statuses}: {self.body[:300]!r}")
        return json.loads(self.body[: self.json_length] or "null")


class Client:
    def __init__(self, replica: Replica, key: str) -> None:
        self.replica, self.key, self.last_used = replica, key, time.monotonic()
        self.connection = (
            http.client.HTTPSConnection("127.0.0.1", replica.port, timeout=PATIENCE_SECONDS, context=replica.tls.trust)
            if replica.tls
            else http.client.HTTPConnection("127.0.0.1", replica.port, timeout=PATIENCE_SECONDS)
        )

    def begin(self, method: str, path: str, body: bytes, headers: dict[str, str]) -> http.client.HTTPResponse:
        if time.monotonic() - self.last_used > REUSE_SECONDS:
            self.connection.close()
        self.last_used = time.monotonic()
        self.connection.request(method, path, body, {"Authorization": f"Bearer {self.key}", **headers})
        return self.connection.getresponse()

    def call(self, method: str, path: str, body: bytes = b"", headers: dict[str, str] | None = None) -> Reply:
        request = f"{method} {path} on {self.replica.name}"
        try:
            response = self.begin(method, path, body, headers or {})
            content = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"{request} got no whole reply: {error!r}") from error
        json_length = int(response.getheader("Inference-Header-Content-Length", len(content)))
        return Reply(request, response.status, content, json_length, response.headers)

    def post(self, path: str, **fields: Any) -> Reply:
        return self.call("POST", path, json.dumps(fields).encode())

    def infer(self, model: str, inputs: Tensors, binary: bool = False, **parameters: Any) -> Reply:
        return self.call("POST", f"/v2/models/{model}/infer", *encode(inputs, binary, **parameters))

    def abandon(self, path: str, body: bytes, share: float, seconds: float) -> None:
        """Sends a share of a POST on a new connection, and leaves without reading."""
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nAuthorization: Bearer {self.key}\r\n"
        request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
        with self.replica.connect() as connection:
            connection.sendall(request[: int(share * len(request))])
            time.sleep(seconds)


def encode(inputs: Tensors, binary: bool = False, **parameters: Any) -> tuple[bytes, dict[str, str]]:
    described = [
        {"name": name, "datatype": DATATYPES[array.dtype.name], "shape": array.shape}
        | ({"parameters": {"binary_data_size": array.nbytes}} if binary else {"data": array.ravel().tolist()})
        for name, array in inputs.items()
    ]
    head = json.dumps({"inputs": described, "parameters": {"binary_data_output": binary, **parameters}}).encode()
    if not binary:
        return head, {}
    tensors = b"".join(array.tobytes() for array in inputs.values())
    return head + tensors, {"Inference-Header-Content-Length": str(len(head))}
