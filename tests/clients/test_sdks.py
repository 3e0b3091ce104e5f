"""Generates each SDK by its recipe, and runs its example against a server that needs a key."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from served import ADMIN_KEY, ROOT, Served, bearer, call
from waiting import PATIENCE

EXAMPLES = ROOT / "openapi/examples"
IMPORT_EVERYTHING = """
import importlib, pkgutil, millrace_client
for module in pkgutil.walk_packages(millrace_client.__path__, "millrace_client."):
    importlib.import_module(module.name)
"""


class Sdks(Served):
    def setUp(self) -> None:
        self.server = self.start("--admin-key", ADMIN_KEY)
        self.sdk = Path(self.enterContext(tempfile.TemporaryDirectory())) / "sdk"

    def output(self, *command: str | Path) -> str:
        environment = os.environ | {"MILLRACE_KEY": ADMIN_KEY, "PYTHONPATH": str(self.sdk)}
        ended = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=3 * PATIENCE)
        self.assertEqual(ended.returncode, 0, ended.stdout[-4000:] + ended.stderr[-4000:])
        return ended.stdout

    def check_example(self, *command: str | Path) -> None:
        printed = self.output(*command, f"http://{self.server.address}", ROOT / "examples/digits.json")
        plan = call(self.server, "GET", "/v1/models/digits/versions/1/plan?target=cpu", headers=bearer(ADMIN_KEY))
        uploaded, digit, steps, refusal = printed.splitlines()
        self.assertEqual([uploaded, digit], ["version 1 takes pixels, and queues 64", "the digit is 7"])
        self.assertEqual(steps.split()[3:], [step["op"] for step in plan.json()["steps"]])
        self.assertRegex(refusal, "^invalid_request: input 'pixels' .* is missing")

    def test_python(self) -> None:
        self.output(ROOT / "openapi/generate", "python", self.sdk)
        # The generator's environment has all that the SDK depends on.
        tools = self.output(ROOT / "tests/venv", ROOT / "openapi/requirements.txt").strip()
        self.output(f"{tools}/bin/python", "-c", IMPORT_EVERYTHING)
        self.check_example(f"{tools}/bin/python", EXAMPLES / "use_sdk.py")

    def test_typescript(self) -> None:
        if not (shutil.which("tsc") and shutil.which("node")):
            self.output(ROOT / "tests/install", "nodejs", "node-typescript")
        self.output(ROOT / "openapi/generate", "typescript", self.sdk)
        example = shutil.copy(EXAMPLES / "use-sdk.ts", self.sdk / "src")
        # Debian 12's TypeScript is too old to check the generated type guards without --noImplicitAny false.
        options = [
            "--strict",
            "--noImplicitAny",
            "false",
            "--target",
            "es2020",
            "--module",
            "commonjs",
            "--skipLibCheck",
        ]
        self.output("tsc", *options, "--outDir", self.sdk / "dist", example)
        self.check_example("node", self.sdk / "dist/use-sdk.js")
