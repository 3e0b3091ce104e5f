"""Checks the licence of every crate that the build uses. With --notices, also prints their licence texts."""

import ast
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

# All of these allow a binary to be passed on under Apache-2.0, with their notices.
ALLOWED = {
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "BSL-1.0",
    "CDLA-Permissive-2.0",
    "ISC",
    "MIT",
    "MIT-0",
    "Unicode-3.0",
    "Zlib",
}
# Its terms cover only a crate's own files, which are not changed. Symphonia is a family of crates.
MOZILLA_CRATES = re.compile(r"option-ext|symphonia(-[\w-]+)?")
NOTICE_FILE = re.compile(r"licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def is_allowed(expression: str) -> bool:
    """Whether an SPDX expression can be met. AND binds tighter than OR, and an exception only adds rights.

    >>> [is_allowed(it) for it in ["MIT/GPL-3.0", "Apache-2.0 WITH LLVM-exception", "MIT OR ISC AND GPL-3.0"]]
    [True, True, True]
    >>> [is_allowed(it) for it in ["", "GPL-3.0", "MIT AND GPL-3.0", "(MIT OR ISC) AND GPL-3.0"]]
    [False, False, False, False]
    """

    def translate(word: re.Match[str]) -> str:
        return word[0].lower() if word[0] in ("AND", "OR") else str(word[0] in ALLOWED)

    def holds(node: ast.expr) -> bool:
        if isinstance(node, ast.BoolOp):
            return (all if isinstance(node.op, ast.And) else any)(map(holds, node.values))
        return isinstance(node, ast.Constant) and node.value is True

    plain = re.sub(r" WITH [\w.-]+", "", expression).replace("/", " OR ")
    return holds(ast.parse(re.sub(r"[\w.+-]+", translate, plain) or "False", mode="eval").body)


def crates() -> list[Any]:
    """Those from outside the workspace that a build for this machine compiles."""
    command = ["cargo", "metadata", "--locked", "--format-version=1", "--filter-platform=host-tuple"]
    packages = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))["packages"]
    return [package for package in packages if package["source"]]


def print_notices(found: list[Any]) -> None:
    print("Millrace is built from these crates. The source of each is in the Rust community's crate registry.\n")
    users: dict[str, list[str]] = {}
    for crate in found:
        label = f"{crate['name']} {crate['version']}"
        print(f"{label}: {crate['license']}")
        for path in sorted(Path(crate["manifest_path"]).parent.iterdir()):
            if NOTICE_FILE.match(path.name) and path.is_file():
                users.setdefault(path.read_text(errors="replace").strip(), []).append(label)
    for text, labels in users.items():
        print(f"\n{'=' * 80}\n{', '.join(labels)}\n\n{text}")


def main() -> None:
    found = crates()
    refused = [
        f"{crate['name']} has the licence {crate['license']}, which release/licences.py does not allow"
        for crate in found
        if not is_allowed(crate["license"] or "")
        and not (crate["license"] == "MPL-2.0" and MOZILLA_CRATES.fullmatch(crate["name"]))
    ]
    if refused:
        sys.exit("\n".join(refused))
    if sys.argv[1:] == ["--notices"]:
        print_notices(found)
    else:
        print(f"The licences of all {len(found)} crates are allowed")


if __name__ == "__main__":
    main()
