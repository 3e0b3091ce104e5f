"""Triton's gRPC client on a port with TLS."""

import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc
from grpc_calls import WithChannel, request
from served import ADMIN_KEY, bearer, floats, times
from tritons import Triton
from waiting import PATIENCE, eventually

NEW_CERTIFICATE = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
LEAF = "-addext basicConstraints=critical,CA:FALSE -addext subjectAltName=IP:127.0.0.1"
ADMIN = bearer(ADMIN_KEY)


class Tls(WithChannel):
    def setUp(self) -> None:
        self.folder = self.authority()
        (self.folder / "m.json").write_bytes(times(2))
        flags = [f"--tls-{name}={self.folder / name}.pem" for name in ("cert", "key")]
        self.server = self.start(str(self.folder / "m.json"), "--admin-key", ADMIN_KEY, *flags)

    def authority(self) -> Path:
        """A folder with `ca.pem`, which has signed `cert.pem`, whose key is `key.pem`."""
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        for options in (
            f"-subj /CN={folder.name} -keyout ca.key -out ca.pem",
            f"-subj /CN=server -keyout key.pem -out cert.pem -CA ca.pem -CAkey ca.key {LEAF}",
        ):
            subprocess.run(f"{NEW_CERTIFICATE} {options}".split(), cwd=folder, check=True, capture_output=True)
        return folder

    def trusting(self, authority: Path) -> Triton:
        # Channels would otherwise share a connection, and its handshake.
        own = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_receive_message_length", -1)]
        return self.connect(tritonclient.grpc, ssl=True, root_certificates=str(authority / "ca.pem"), channel_args=own)

    def test_calls_and_streams_carry_more_than_a_window(self) -> None:
        triton, x = self.trusting(self.folder), np.arange(900_000, dtype=np.float32)
        self.assertTrue(triton.client.is_server_ready())
        np.testing.assert_array_equal(triton.infer("m", x, headers=ADMIN), 2 * x)
        with self.refused("UNAUTHENTICATED"):
            triton.infer("m", floats(1))

        answers: list[Any] = []
        triton.client.start_stream(lambda result, error: answers.append(error or result.as_numpy("y")), headers=ADMIN)
        for each in floats(1), x, floats(3):
            triton.client.async_stream_infer("m", [triton.input("x", each)])
        triton.client.stop_stream()
        np.testing.assert_equal(answers, [floats(2), 2 * x, floats(6)])

    def test_a_plain_channel_is_told_to_use_tls_and_may_only_check_health(self) -> None:
        with self.fails("INVALID_ARGUMENT", "secure gRPC channel"):
            self.stub().ModelInfer(request("m", floats(1)), PATIENCE, list(ADMIN.items()))
        # Field 1, `status`, is SERVING.
        eventually(lambda: self.send_bytes("/grpc.health.v1.Health/Check", b"") == b"\x08\x01", "it was serving")

    def test_a_stream_outlasts_a_renewal_and_new_channels_get_the_new_certificate(self) -> None:
        old, renewed = self.trusting(self.folder), self.authority()
        with self.refused("UNAVAILABLE"):
            self.trusting(renewed).client.is_server_live()
        answers: list[Any] = []
        old.client.start_stream(lambda result, error: answers.append(error or result.as_numpy("y")[0]), headers=ADMIN)
        old.client.async_stream_infer("m", [old.input("x", floats(1))])
        eventually(lambda: bool(answers), "the stream was answered")

        for name in "cert.pem", "key.pem":
            shutil.copy(renewed / name, self.folder)
        eventually(lambda: "serving a renewed certificate" in self.server.log(), "the certificate was renewed")
        self.assertEqual(self.trusting(renewed).infer("m", floats(2), headers=ADMIN), [4])
        with self.refused("UNAVAILABLE"):
            self.trusting(self.folder).client.is_server_live()
        old.client.async_stream_infer("m", [old.input("x", floats(3))])
        old.client.stop_stream()
        self.assertEqual(answers, [2, 6])
