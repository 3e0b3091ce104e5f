"""A server on a driver that only counts calls, and the table of what those may come to."""

import importlib.metadata
import json
import math
import os
import re
import subprocess
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from comparison import Gpu
from waiting import PATIENCE

Counts = dict[str, float]

TABLE = Path(__file__).with_name("budgets.txt")
# These are high while a stream is cold.
SETTLING = ["replayed", "captures", "waits", "up", "allocations", "pins"]
OF_RUN = ["launches", "library", "fp32", "graphs", "down", *SETTLING]
COLUMNS = ["regions", "products", "casts", *OF_RUN]
NO_BUDGET = "-"
# Only debug builds fill memory with these.
POISONS = "254", "255"
END_OF_RUN = re.compile(r"ran cuMemcpyDtoH.*\n(?:ran .*\n)*cu\w+Synchronize.*\n")
CALLS = {
    "cuGraphLaunch": "graphs",
    "cuStreamBeginCapture": "captures",
    "cuStreamSynchronize": "waits",
    "cuEventSynchronize": "waits",
    "cuCtxSynchronize": "waits",
    "cuMemAlloc": "allocations",
    "cuMemHostAlloc": "pins",
    "cuMemHostRegister": "pins",
}


class CountingGpu(Gpu):
    """The stand-in computes until the server has checked it and started. From then on it only counts."""

    def __init__(self) -> None:
        super().__init__("--device", "cuda", "--threads", "2", env=None)
        wheel = {file.name: str(file.locate()) for file in importlib.metadata.files("nvidia-cuda-nvrtc") or []}
        # There is no libcuda.so.1 here: the real NVRTC would open it, and crashes on a false one.
        for name in "cuda", "nvrtc", "cublasLt", "cudnn":
            (self.folder / f"lib{name}.so").symlink_to(Path(os.environ["STANDIN"]) / "libstandin.so")
        (self.folder / "libnvrtc-builtins.so.13.0").symlink_to(wheel["libnvrtc-builtins.so.13.0"])
        self.env |= {"LD_LIBRARY_PATH": str(self.folder), "STANDIN_NVRTC": wheel["libnvrtc.so.13"]}

    def start(self) -> None:
        super().start()
        (self.folder / "count-only").touch()

    def push(self, name: str, path: Path, **settings: object) -> str:
        command = [self.command[0], "push", f"{name}={path}", "--url", f"http://{self.address}"]
        command += ["--settings", json.dumps(settings)]
        pushed = subprocess.run(command, env=self.env, capture_output=True, timeout=PATIENCE)
        assert pushed.returncode == 0, f"{pushed.stderr.decode()}\n{self.log()[-4000:]}"
        return name

    def planned(self, model: str) -> Counts:
        plan = self.plan(model)
        ops = [step["op"] for step in plan["steps"]]
        assert "cuda" in [region["device"] for region in plan["regions"]], "nothing runs on the GPU"
        products = sum("MatMul" in op or op in ("Gemm", "QuantizedLinear") for op in ops)
        return {"regions": len(plan["regions"]), "products": products, "casts": ops.count("Cast")}

    def count(self, work: Callable[[], object], last: int = 0) -> Counter[str]:
        """The totals of the calls that `work` causes, or of those of its `last` runs, and how many `runs` that is.

        The very last runs are left out of those, since a reply's streams need not end in the same step.
        """
        self.call_log.write_text("")
        before = self.metric("millrace_batch_size_count", "model")
        work()
        runs, log = int(self.metric("millrace_batch_size_count", "model") - before), self.call_log.read_text()
        if last:
            ends = [match.end() for match in END_OF_RUN.finditer(log)]
            assert len(ends) == runs, f"{runs} runs waited for results {len(ends)} times"
            runs, log = last, log[ends[-last - 3] : ends[-3]]
        totals = Counter(runs=runs)
        for line, times in Counter(log.splitlines()).items():
            for column, amount in amounts(line).items():
                totals[column] += times * amount
        assert totals["launches"] and totals["down"], f"the GPU did nothing, or it was not counted: {totals}"
        return totals


def amounts(line: str) -> dict[str, int]:
    """A line that starts with `ran` is work that a stream did, whether from a graph or not."""
    name, *notes = line.removeprefix("ran ").split()
    if not line.startswith("ran "):
        return {column: 1 for call, column in CALLS.items() if name.startswith(call)}
    noted = dict(note.split("=", 1) for note in notes)
    if name.startswith(("cublasLt", "cudnn")):
        return {"launches": 1, "library": 1, "fp32": noted["bits"] == "32"}
    if name.startswith(("cuMemcpyHtoD", "cuMemcpyDtoH")):
        return {"up" if "HtoD" in name else "down": int(noted["bytes"])}
    return {"launches": noted.get("byte") not in POISONS}


def per_run(totals: Counter[str]) -> Counts:
    runs = totals["runs"]
    # A graph's first launch follows its capture, and spares nothing.
    replays = min(totals["graphs"] - totals["captures"], runs)
    return {column: (replays if column == "replayed" else totals[column]) / runs for column in OF_RUN}


def read_budgets() -> dict[str, dict[str, str]]:
    head, *rows = (line.split() for line in TABLE.read_text().splitlines() if line and not line.startswith("#"))
    assert head[1:] == COLUMNS, head
    return {case: dict(zip(COLUMNS, cells, strict=True)) for case, *cells in rows}


def breaches(case: str, counts: Counts) -> list[str]:
    def is_kept(column: str, budget: float) -> bool:
        return round(counts[column], 2) >= budget if column == "replayed" else round(counts[column], 2) <= budget

    return [
        f"{case}: {column} is {spelt(counts[column])}, and its budget in {TABLE.name} is {budget}"
        for column, budget in read_budgets()[case].items()
        if column in counts and budget != NO_BUDGET and not is_kept(column, float(budget))
    ]


def update_budgets(case: str, counts: Counts) -> None:
    """A mean that is not whole may depend on how batches formed, so it gets some room."""
    budgets, launches = read_budgets(), counts["launches"]
    budgets[case]["launches"] = spelt(launches if launches.is_integer() else math.ceil(launches) + 2)
    comments = [line for line in TABLE.read_text().splitlines() if line.startswith("#")]
    TABLE.write_text("\n".join([*comments, table(budgets), ""]))


def spelt(count: float) -> str:
    return f"{count:.2f}".rstrip("0").rstrip(".")


def table(rows: dict[str, dict[str, str]]) -> str:
    lines = [["case", *COLUMNS], *([case, *cells.values()] for case, cells in rows.items())]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join("  ".join([case.ljust(first), *map(str.rjust, cells, widths)]) for case, *cells in lines)
