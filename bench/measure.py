"""Measures Millrace beside its peers in the same run, on Linux. Keep the machine otherwise idle.

With no PART it runs all but `soak`. Tables are printed as Markdown. --out gets results.json, in which a part replaces
its last results, and latency.svg.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

from embeddings import embeddings
from footprint import arena, memory, startup
from forms import forms
from generation import PRECISIONS, bandwidth, chat_memory, drafting, generation
from latency import latency, trees
from media import pictures, speech
from perplexity import perplexity
from pipelines import pipeline
from replicas import replicas
from report import chart, table_head, table_row
from scaling import context, many, scaling
from serving import serving
from setting import ROOT, TARGET, Row, Setting
from zoo import MODELS


def echo(*command: object, **variables: str) -> Iterator[Row]:
    """For a benchmark that prints its own report."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, env=os.environ | variables
    ) as run:
        yield from ({"line": line.rstrip()} for line in run.stdout or [])
    if run.returncode:
        raise RuntimeError(f"{command[0]} failed")


def allreduce(setting: Setting) -> Iterator[Row]:
    """All-reduce between two ranks on loopback, beside Gloo."""
    variables = {"MILLRACE_BIN": str(setting.binary), "TORCH_PYTHON": str(setting.python("exporters/torch.txt"))}
    return echo(
        ROOT / "bench/allreduce/run", *([] if setting.seconds else ["--rounds=1", "--largest=4096"]), **variables
    )


def uploads(setting: Setting) -> Iterator[Row]:
    """The CPU time of an upload, among 10 models and among 2,000."""
    return echo(sys.executable, ROOT / "bench/uploads.py", setting.binary) if setting.wants("layer") else iter([])


def soak(setting: Setting) -> Iterator[Row]:
    """Ten minutes of load and crashes on two replicas."""
    return echo(ROOT / "bench/soak/run", setting.binary)


Part = Callable[[Setting], Iterator[Row]]
USUAL: list[Part] = [
    latency,
    forms,
    serving,
    embeddings,
    generation,
    bandwidth,
    drafting,
    perplexity,
    pictures,
    speech,
    pipeline,
    memory,
    chat_memory,
    startup,
    trees,
    scaling,
    context,
    many,
    uploads,
    replicas,
    arena,
    allreduce,
]
PARTS = {part.__name__: part for part in [*USUAL, soak]}


def machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    peers = f"ONNX Runtime {version('onnxruntime')}, OpenVINO {version('openvino')}"
    return f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}; {peers}"


def run(part: Part, setting: Setting) -> dict[str, Any]:
    """Prints each row as it comes."""
    print(f"\n## {part.__name__}\n\n{part.__doc__}\n", flush=True)
    rows, start = list[Row](), time.monotonic()
    for row in part(setting):
        if not rows and "line" not in row:
            print(table_head(list(row)))
        rows.append(row)
        print(row["line"] if "line" in row else table_row(list(rows[0]), row), flush=True)
    if not rows:
        print("SKIPPED: --only names none of its models")
    conditions = {"machine": machine(), "rounds": setting.rounds, "seconds": setting.seconds}
    return conditions | {"took_seconds": round(time.monotonic() - start), "rows": rows}


def counts(text: str) -> list[int]:
    return [int(count) for count in text.split(",")]


def parse() -> argparse.Namespace:
    listed = [f"  {name:12} {part.__doc__}" for name, part in PARTS.items()]
    epilog = "\n".join(["parts:", *listed, f"  {'chart':12} Only draws the chart again, from results.json."])
    parser = argparse.ArgumentParser(
        "bench/run", description=__doc__, epilog=epilog, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add, models = (
        parser.add_argument,
        [*MODELS, "smollm", *(f"smollm-{name}" for name in PRECISIONS), "whisper", "relu", "layer"],
    )
    add("parts", nargs="*", metavar="PART")
    add("--only", type=lambda text: text.split(","), metavar="MODEL,...", help=f"just these of {', '.join(models)}")
    add("--threads", type=counts, default=[1, 2], help="latency and trees use each, the rest the most (1,2)")
    add("--rounds", type=int, default=3, help="alternating rounds (3)")
    add("--seconds", type=float, default=1, help="of each engine in a round, and thrice that in serving (1)")
    add("--out", type=Path, default=TARGET / "bench", help="a folder for the results (target/bench)")
    add("--models", type=Path, metavar="FOLDER", help="has NAME/model.onnx for models that are already exported")
    add("--python", help="one that has bench/requirements.txt")
    add("--torch-python", type=Path, help="one that has bench/exporters/torch.txt")
    add("--triton-python", type=Path, help="one that has bench/peers/triton.txt")
    options = parser.parse_args()
    if unknown := set(options.parts) - {*PARTS, "chart"}:
        parser.error(f"there is no part {min(unknown)}")
    if unknown := set(options.only or []) - set(models):
        parser.error(f"there is no model {min(unknown)}")
    if min(options.rounds, *options.threads) < 1 or options.seconds < 0:
        parser.error("--rounds and --threads must be at least 1, and --seconds at least 0")
    if options.models and not options.models.is_dir():
        parser.error(f"--models {options.models} is not a folder")
    return options


def main() -> None:
    options = parse()
    pythons = {"torch": options.torch_python, "triton": options.triton_python}
    setting = Setting(options.only, options.threads, options.rounds, options.seconds, options.models, pythons)
    options.out.mkdir(parents=True, exist_ok=True)
    file, failed = options.out / "results.json", []
    results = json.loads(file.read_text()) if file.exists() else {}
    print(machine())
    for part in [PARTS[name] for name in options.parts if name != "chart"] if options.parts else USUAL:
        try:
            if (result := run(part, setting))["rows"]:
                results[part.__name__] = result
                file.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
        except Exception:  # One part's failure must not cost the others their minutes.
            traceback.print_exc()
            failed.append(part.__name__)
    if "latency" in results:
        (options.out / "latency.svg").write_text(chart(results["latency"]["rows"]))
    elif "chart" in options.parts:
        sys.exit(f"{file} has no latencies to draw")
    if failed:
        sys.exit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
