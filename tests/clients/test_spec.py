"""The server keeps to its OpenAPI spec, whatever it is sent."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from served import ADMIN_KEY, ROOT, Served, bearer, call
from waiting import PATIENCE

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# These would take away the model that the spec's examples name, so they go last.
UNDOING = "delete_model|delete_version|unload_model"


class Spec(Served):
    def setUp(self) -> None:
        self.server = self.start("--admin-key", ADMIN_KEY)
        program = (ROOT / "examples/digits.json").read_bytes()
        call(self.server, "POST", "/v1/models/digits/versions", program, bearer(ADMIN_KEY)).json()

    def test_schemathesis_finds_no_500_and_no_reply_that_breaks_the_spec(self) -> None:
        folder = self.enterContext(tempfile.TemporaryDirectory())
        # The spec has 503 for a model that is unloaded, and 504 for a timeout of a microsecond.
        Path(folder, "schemathesis.toml").write_text(
            '[checks.not_a_server_error]\nexpected-statuses = ["2xx", "3xx", "4xx", "503", "504"]\n'
        )
        command = [
            str(Path(sys.executable).with_name("schemathesis")),
            "run",
            f"http://{self.server.address}/openapi.json",
        ]
        command += ["--header", f"Authorization: Bearer {ADMIN_KEY}", "--checks", ",".join(CHECKS)]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "15", "--seed", "1"]
        command += ["--generation-database", "none", "--suppress-health-check", "all"]
        command += ["--request-timeout", str(PATIENCE), "--no-color"]
        for selection in "--exclude-operation-id-regex", "--include-operation-id-regex":
            ended = subprocess.run([*command, selection, UNDOING], cwd=folder, capture_output=True, text=True)
            self.assertEqual(ended.returncode, 0, ended.stdout + ended.stderr)
        self.assertIn('model="digits"', self.server.log())
        self.assertNotIn("ERROR", self.server.log())

    def test_every_operation_has_a_plain_name_a_summary_and_typed_errors(self) -> None:
        spec = json.loads((ROOT / "openapi/openapi.json").read_text())
        operations = [operation for item in spec["paths"].values() for operation in item.values()]
        self.assertEqual(len({operation["operationId"] for operation in operations}), len(operations))
        for operation in operations:
            with self.subTest(operation["operationId"]):
                self.assertRegex(operation["operationId"], "^[a-z]+(_[a-z][a-z0-9]*){0,2}$")
                self.assertTrue(operation["summary"])
                self.assertIn(operation["tags"][0], [tag["name"] for tag in spec["tags"]])
                self.assertEqual("401" in operation["responses"], operation["security"] != [])
