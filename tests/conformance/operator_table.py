"""Checks the tables in docs/operators.md against a server and the onnx package. UPDATE_OPERATORS=1 rewrites them."""

import difflib
import json
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import groupby
from pathlib import Path

import onnx
from client import Server

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- The rest is generated: UPDATE_OPERATORS=1 tests/conformance/run -->\n"

Operator = tuple[str, str]


def is_too_old(server: Server, name: str, opset: int) -> bool:
    """Asks with a bare node. It is refused either way, but an old opset is noticed first."""
    reply = server.try_upload(
        "probe", json.dumps({"opset": opset, "ops": [{"op": name, "outputs": ["y"]}], "outputs": ["y"]}).encode()
    )
    return reply.status == 400 and f"{name} is not supported in opset" in reply.error()[2]


def tables(server: Server) -> Iterator[str]:
    versions: dict[Operator, list[int]] = defaultdict(list)
    for schema in onnx.defs.get_all_schemas_with_history():
        versions[schema.domain, schema.name].append(schema.since_version)
    operators = server.request("GET", "/v1/operators").json()["operators"]
    for domain, group in groupby(operators, lambda operator: operator["domain"]):
        yield f"\n## {domain or 'ai.onnx'}\n\n| operator | opsets | devices |\n|---|---|---|\n"
        for operator in group:
            name = operator["name"]
            known = sorted(versions.pop((domain, name), [1]))
            taken = [opset for opset in known if domain or opset >= 7 or not is_too_old(server, name, opset)]
            yield f"| `{name}` | {', '.join(map(str, taken))} | {', '.join(operator['devices'])} |\n"
    yield "\n## Not supported\n\n| domain | operators |\n|---|---|\n"
    for domain, missing in groupby(sorted(versions), lambda operator: operator[0]):
        yield f"| {domain or 'ai.onnx'} | {', '.join(f'`{name}`' for _, name in missing)} |\n"


def main() -> int:
    written = PAGE.read_text()
    with closing(Server()) as server:
        server.start()
        generated = written.partition(MARK)[0] + MARK + "".join(tables(server))
    if os.environ.get("UPDATE_OPERATORS"):
        PAGE.write_text(generated)
    elif written != generated:
        sys.stdout.writelines(difflib.unified_diff(written.splitlines(True), generated.splitlines(True), n=0))
        print("docs/operators.md is out of date: run UPDATE_OPERATORS=1 tests/conformance/run")
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
