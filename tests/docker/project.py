"""A Compose project of its own, from the files in docker/, and curl to call it."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

from ports import free_port
from waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
# Each look at a container starts a process.
PAUSE = 0.5


def run(*command: str, **options: Any) -> str:
    done = subprocess.run(command, capture_output=True, text=True, timeout=2 * PATIENCE, **options)
    assert done.returncode == 0, f"{' '.join(command)} gave {done.returncode}:\n{done.stdout}{done.stderr}"
    return str(done.stdout).strip()


class Project:
    def __init__(self, name: str, *flags: str) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self.name = f"{os.environ['MILLRACE_IMAGE']}-{name}"
        self.command = [*os.environ["COMPOSE"].split(), "-p", self.name, *flags]
        self.env = {name: value for name, value in os.environ.items() if name != "MILLRACE_ADMIN_KEY"}
        # No image has this name yet, so `up` builds one, as it does for a new user.
        self.env |= {
            "MILLRACE_IMAGE": self.name,
            "MILLRACE_PUBLISH": self.address,
            "COMPOSE_HTTP_TIMEOUT": str(PATIENCE),
        }
        self.key = ""
        self.authority: Path | None = None

    def use_new_certificate(self, folder: Path) -> None:
        """From the next `up`. It is its own authority, so curl and Python trust no earlier one."""
        self.authority, key = folder / "cert.pem", folder / "key.pem"
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
        run(
            *request.split(), "-addext", "subjectAltName=IP:127.0.0.1", "-keyout", str(key), "-out", str(self.authority)
        )
        self.env |= {
            "COMPOSE_FILE": "compose.yaml:compose.tls.yaml",
            "MILLRACE_TLS_CERT": str(self.authority),
            "MILLRACE_TLS_KEY": str(key),
        }

    def follow_manual(self, heading: str) -> None:
        """Runs the first commands under a heading of docs/deployment.md."""
        section = (ROOT / "docs/deployment.md").read_text().split(f"# {heading}\n")[1]
        script = section.split("```")[1].removeprefix("sh").replace("docker compose", shlex.join(self.command))
        run("sh", "-ec", script, cwd=ROOT / "docker", env=self.env, stdin=subprocess.DEVNULL)

    def compose(self, *arguments: str) -> str:
        return run(*self.command, *arguments, cwd=ROOT / "docker", env=self.env, stdin=subprocess.DEVNULL)

    def up(self) -> None:
        self.compose("up", "-d")
        self.key = self.compose("exec", "-T", "postgres", "cat", "/secrets/admin-key")
        eventually(lambda: self.curl("/v2/health/ready")[0] == 200, "the service is ready", PAUSE)

    def inspect(self, service: str) -> Any:
        labels = {"project": self.name, "service": service}
        filters = [f"--filter=label=com.docker.compose.{label}={value}" for label, value in labels.items()]
        return json.loads(run("docker", "inspect", run("docker", "ps", "-aq", *filters)))[0]

    def is_healthy(self, service: str) -> bool:
        return bool(self.inspect(service)["State"]["Health"]["Status"] == "healthy")

    def curl(self, path: str, *flags: str, body: str | None = None) -> tuple[int, str]:
        """The status is 0 if there was no reply."""
        command = ["curl", "-s", "-m", str(PATIENCE), "-w", "%{http_code}", "-H", f"Authorization: Bearer {self.key}"]
        command += ["--cacert", str(self.authority)] if self.authority else []
        url = f"{'https' if self.authority else 'http'}://{self.address}{path}"
        reply = subprocess.run([*command, *flags, url], input=body, capture_output=True, text=True, cwd=ROOT).stdout
        return int(reply[-3:]), reply[:-3]

    def json(self, path: str, *flags: str, body: str | None = None) -> Any:
        """On a busy machine a first connection to Postgres may time out, and such a request is safe to repeat."""
        deadline = time.monotonic() + PATIENCE
        status, text = self.curl(path, *flags, body=body)
        while status == 503 and "the store is unavailable" in text and time.monotonic() < deadline:
            time.sleep(PAUSE)
            status, text = self.curl(path, *flags, body=body)
        assert status in (200, 201), f"{path} gave {status}: {text}"
        return json.loads(text)
