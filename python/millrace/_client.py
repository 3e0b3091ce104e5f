"""The client."""

import json
import os
import ssl
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import urllib3
from numpy.typing import ArrayLike

from . import _command, _tensors
from ._replies import Error, Model, Outputs, Version, read_model, read_version

DEFAULT_URL = "http://127.0.0.1:8000"
HEADER_LENGTH = "Inference-Header-Content-Length"
CONNECT_SECONDS = 10
KEPT_CONNECTIONS = 64


class Client:
    """Calls one server. Threads may share it.

    As for the command line, `url` defaults to MILLRACE_URL or else http://127.0.0.1:8000, and `key` to MILLRACE_KEY or
    what MILLRACE_KEY_FILE holds. `tls_ca`, or MILLRACE_TLS_CA, is a PEM file with the only authority to trust.
    `timeout` is the seconds to wait for a reply, except in `push` and `rollback`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        key: str | None = None,
        tls_ca: str | os.PathLike[str] | None = None,
        timeout: float | None = 300,
    ) -> None:
        self.url = (url or os.environ.get("MILLRACE_URL") or DEFAULT_URL).rstrip("/")
        address = urllib3.util.parse_url(self.url)
        if address.scheme not in ("http", "https") or not address.host or address.auth:
            raise ValueError(f"the URL must be http:// or https:// and a host, with no password, as in {DEFAULT_URL}")
        self._host = address.host.strip("[]")
        self._key = (default_key() if key is None else key).strip()
        if not (self._key.isascii() and self._key.isprintable()):
            # The HTTP library's own error would quote it.
            raise ValueError("the key must be one line of ASCII")
        tls_ca = tls_ca or os.environ.get("MILLRACE_TLS_CA")
        self._tls_ca = os.path.abspath(tls_ca) if tls_ca and address.scheme == "https" else None
        if self._tls_ca:
            try:
                ssl.create_default_context(cafile=self._tls_ca)
            except OSError as error:
                raise ValueError(f"tls_ca {self._tls_ca} must be a PEM certificate: {error}") from None
        # With no retries it follows no redirect either, so the key goes nowhere else.
        limits = urllib3.Timeout(connect=CONNECT_SECONDS, read=timeout)
        self._pool = urllib3.PoolManager(maxsize=KEPT_CONNECTIONS, retries=False, timeout=limits, ca_certs=self._tls_ca)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Lets go of the connections that it keeps."""
        self._pool.clear()

    def infer(
        self,
        name: str,
        inputs: Mapping[str, ArrayLike],
        *,
        version: int | None = None,
        outputs: Sequence[str] = (),
        parameters: Mapping[str, str | int | bool] | None = None,
    ) -> Outputs:
        """Runs a model. Each array must have its input's type; strings are sent as BYTES, and come back as `bytes`.

        With no `version` the model's traffic decides. Naming `outputs` runs only what they need. `parameters` are the
        request's, such as `priority`, `timeout` and `sequence_id`.
        """
        tensors = [_tensors.encode(*item) for item in inputs.items()]
        request = {
            "inputs": [description for description, _ in tensors],
            "outputs": [{"name": output} for output in outputs],
            "parameters": {**(parameters or {}), "binary_data_output": True},
        }
        header = json.dumps(request).encode()
        body = b"".join([header, *(data for _, data in tensors)])
        headers = {HEADER_LENGTH: str(len(header)), "Content-Type": "application/octet-stream"}
        reply = self._send("POST", f"/v2{route(name, version)}/infer", body, headers)

        start = int(reply.headers.get(HEADER_LENGTH, len(reply.data)))
        described = self._parse(reply.data[:start])
        arrays = Outputs()
        arrays.version = int(described["model_version"])
        for output in described["outputs"]:
            end = start + output["parameters"]["binary_data_size"]
            data = memoryview(reply.data)[start:end]
            arrays[output["name"]] = _tensors.decode(output["datatype"], output["shape"], data)
            start = end
        return arrays

    def push(
        self,
        name: str,
        path: str | os.PathLike[str],
        *,
        settings: Mapping[str, Any] | None = None,
        progress: bool | None = None,
    ) -> Version:
        """Uploads a version as `millrace push` does, and gives it once it is compiled and stored.

        `path` is an ONNX file, with any external data beside it, a JSON program, a checkpoint's folder or
        hf://OWNER/REPO. `progress` draws a bar on `sys.stderr`, by default in a terminal or a notebook.
        """
        if progress is None:
            progress = sys.stderr.isatty() or "ipykernel" in sys.modules
        arguments = ["push", "--settings", json.dumps(dict(settings or {})), "--", f"{name}={os.fspath(path)}"]
        return read_version(_command.run(arguments, self._environment(), progress))

    def models(self) -> list[Model]:
        """All that the key may use."""
        return [read_model(model) for model in self._json("GET", "/v1/models")["data"]]

    def model(self, name: str) -> Model:
        """A model's versions, and how they share its traffic."""
        return read_model(self._json("GET", f"/v1{route(name)}"))

    def version(self, name: str, version: int | None = None) -> Version:
        """Describes a version, by default the newest."""
        return read_version(self._json("GET", "/v1" + route(name, "latest" if version is None else version)))

    def set_traffic(self, name: str, weights: Mapping[int, int]) -> Model:
        """Shares out the requests that name no version, as in `{1: 90, 2: 10}`. With `{}` they go to the newest."""
        body = json.dumps({"weights": dict(weights)}).encode()
        return read_model(self._json("PUT", f"/v1{route(name)}/traffic", body))

    def rollback(self, name: str, version: int | None = None) -> Model:
        """Gives all the traffic to one version, and deletes none.

        By default that is the oldest of those that share the traffic, or the one before the version that has it all.
        """
        target = name if version is None else f"{name}:{version}"
        return read_model(_command.run(["rollback", "--", target], self._environment()))

    def delete_version(self, name: str, version: int) -> None:
        """Deletes one version, which the traffic weights must not name."""
        self._send("DELETE", f"/v1{route(name)}/versions/{version:d}")

    def delete_model(self, name: str) -> None:
        """Deletes a model with all its versions."""
        self._send("DELETE", f"/v1{route(name)}")

    def _environment(self) -> dict[str, str]:
        """Every flag of the binary is also a variable, so it gets only this client's. Others could read a flag."""
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MILLRACE_")}
        # The other calls use no proxy.
        direct = f"{environment.get('NO_PROXY') or environment.get('no_proxy', '')},{self._host}"
        own = {"MILLRACE_URL": self.url, "MILLRACE_KEY": self._key, "MILLRACE_TLS_CA": self._tls_ca, "NO_PROXY": direct}
        return environment | {name: value for name, value in own.items() if value}

    def _json(self, method: str, path: str, body: bytes | None = None) -> Any:
        return self._parse(self._send(method, path, body, {"Content-Type": "application/json"} if body else None).data)

    def _parse(self, body: bytes) -> Any:
        try:
            return json.loads(body)
        except ValueError:
            raise Error(f"the reply from {self.url} is not one that Millrace gives; check the URL") from None

    def _send(
        self, method: str, path: str, body: bytes | None = None, headers: dict[str, str] | None = None
    ) -> urllib3.BaseHTTPResponse:
        headers = (headers or {}) | ({"Authorization": f"Bearer {self._key}"} if self._key else {})
        try:
            reply = self._pool.request(method, self.url + path, body=body, headers=headers)
        except urllib3.exceptions.HTTPError as error:
            raise Error(f"the request to {self.url} failed: {explain(error)}") from error
        if 200 <= reply.status < 300:
            return reply
        try:
            refusal = json.loads(reply.data)
            message, code = refusal["error"], refusal["code"]
        except (ValueError, KeyError, TypeError):
            message, code = f"{self.url} answered {reply.status}, and not as Millrace does; check the URL", None
        wait = reply.headers.get("Retry-After", "")
        raise Error(message, code, int(wait) if wait.isdecimal() else None)


def default_key() -> str:
    file = os.environ.get("MILLRACE_KEY_FILE")
    return os.environ.get("MILLRACE_KEY") or (Path(file).read_text("utf-8-sig") if file else "")


def route(name: str, version: int | str | None = None) -> str:
    return f"/models/{quote(name, safe='')}" + ("" if version is None else f"/versions/{version}")


def explain(error: urllib3.exceptions.HTTPError) -> str:
    """The cause of a request that got no reply, and what to do."""
    if isinstance(error, urllib3.exceptions.NewConnectionError):
        return f"{error.__cause__}; start `millrace serve`, or give the client another URL"
    if isinstance(error, urllib3.exceptions.SSLError):
        if isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
            return f"{cause.verify_message}; give its certificate's authority as tls_ca, and use a host that it names"
        return f"{error}; if the server has no --tls-cert, start the URL with http://"
    return str(error)
