"""The halved and quantised forms in which people ship ONNX models."""

import logging
import statistics
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from engines import ONNX_RUNTIME, InProcess, Peer, Served
from latency import alternate
from loopback import Server, resident_mib
from setting import Row, Setting
from zoo import CACHE, Case, Tensors, find

MINILM, RESNET18, RESNET50 = Case("minilm", (1, 128)), Case("resnet18", (1,)), Case("resnet50", (1,))
FORMS = [
    (MINILM, "FP16"),
    (RESNET18, "FP16"),
    (MINILM, "QDQ"),
    (RESNET18, "QDQ"),
    (RESNET18, "QOperator"),
    (RESNET50, "QDQ"),
]
# One level's difference in an early layer grows through the later ones, so answers are only held to be alike.
LEAST_COSINE = 0.9


def quantise(case: Case, form: str, source: Path, file: Path) -> None:
    from onnxruntime.quantization import QuantFormat, QuantType, quantize_static

    # With 7-bit weights, ONNX Runtime's sums do not saturate on a CPU that has no VNNI.
    options: dict[str, Any] = {"activation_type": QuantType.QUInt8, "reduce_range": True, "per_channel": True}
    if case == MINILM:
        options |= {"op_types_to_quantize": ["MatMul"], "per_channel": False}
        options |= {"extra_options": {"MatMulConstBOnly": True}}
    samples = SimpleNamespace(get_next=partial(next, iter(case.requests()), None))
    quantize_static(source, file, samples, quant_format=QuantFormat[form], **options)


def convert(setting: Setting, case: Case, form: str) -> Path:
    """The model in this form, as ONNX Runtime's own tools write it. It is kept in the cache."""
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    file = CACHE / f"{case.model}-{form.lower()}" / "model.onnx"
    if not file.exists():
        source, unfinished = find(setting, case.model), file.with_stem("partial")
        file.parent.mkdir(parents=True, exist_ok=True)
        # The tools advise on every weight that they round.
        logging.disable(logging.WARNING)
        with warnings.catch_warnings(action="ignore"):
            if form == "FP16":
                onnx.save(convert_float_to_float16(onnx.load(source), keep_io_types=True), unfinished)
            else:
                quantise(case, form, source, unfinished)
        logging.disable(logging.NOTSET)
        unfinished.rename(file)
    return file


def check(name: str, ours: Tensors, theirs: Tensors) -> None:
    for output, actual in ours.items():
        lengths = np.linalg.norm(actual) * np.linalg.norm(theirs[output])
        if not actual.ravel() @ theirs[output].ravel() > LEAST_COSINE * lengths:
            raise RuntimeError(f"{name}: output {output} is not ONNX Runtime's")


def forms(setting: Setting) -> Iterator[Row]:
    """FP16 and statically quantised files through HTTP, beside ONNX Runtime in process."""
    threads, ratios = max(setting.threads), []
    for case, form in ((case, form) for case, form in FORMS if setting.wants(case.model)):
        file = convert(setting, case, form)
        with Server(setting.binary, threads) as server, Peer(case, ONNX_RUNTIME, file, threads) as peer:
            server.push(file)
            ours = Served(case, server)
            check(f"{case.model} in {form}", ours.warm_up(), peer.call(InProcess.warm_up))
            ours_ms, theirs_ms = alternate(setting, [ours, peer])
            peaks = {
                "Millrace peak MiB": resident_mib(server.process.pid, peak=True),
                f"{ONNX_RUNTIME} peak MiB": peer.call(InProcess.peak_mib),
            }
        ratios.append(theirs_ms / ours_ms)
        times = {"Millrace ms": ours_ms, f"{ONNX_RUNTIME} ms": theirs_ms, "ratio": ratios[-1]}
        yield {**case.labels, "form": form, "threads": threads, **times, **peaks}
    if ratios:
        yield {"model": "geometric mean", "ratio": statistics.geometric_mean(ratios)}
