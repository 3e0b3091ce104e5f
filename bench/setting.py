"""What every part of the benchmark is given, and what it gives back."""

import os
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
TARGET = Path(os.environ.get("CARGO_TARGET_DIR") or ROOT / "target").resolve()

# One row of a table, by its columns' headings.
Row = dict[str, Any]


@dataclass
class Setting:
    only: list[str] | None
    threads: list[int]
    rounds: int
    seconds: float
    models: Path | None
    # Existing Pythons, by the stem of the requirements that they meet.
    pythons: dict[str, Path | None]

    @cached_property
    def binary(self) -> Path:
        if chosen := os.environ.get("MILLRACE_BIN"):
            return Path(chosen).resolve()
        subprocess.run(["cargo", "build", "--release", "--quiet", "--manifest-path", ROOT / "Cargo.toml"], check=True)
        return TARGET / "release/millrace"

    def wants(self, model: str) -> bool:
        return self.only is None or model in self.only

    def python(self, requirements: str) -> Path:
        """One that meets a file of requirements under bench/, made on first use."""
        if chosen := self.pythons.get(Path(requirements).stem):
            return chosen.absolute()
        venv = subprocess.check_output([ROOT / "tests/venv", ROOT / "bench" / requirements], text=True)
        return Path(venv.strip(), "bin/python")
