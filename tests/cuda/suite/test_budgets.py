"""What full-size models may cost in launches, copies and waits. The budgets are in budgets.txt."""

import itertools
import os
import subprocess
import sys
import unittest
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import checkpoints
import full_size
import numpy as np
from client import Tensors
from comparison import needs_standin
from counting import COLUMNS, SETTLING, CountingGpu, Counts, breaches, per_run, spelt, table, update_budgets
from served import ROOT, call

# Shapes that keep coming have had their last capture after so many runs.
WARM_UP = 12
# Enough to reach several new pages.
DECODING_STEPS = 64
# Llama 3's depth, and its heads' size and sharing. Its widths would take minutes to load.
LLAMA = {
    "num_hidden_layers": 32,
    "hidden_size": 256,
    "intermediate_size": 512,
    "head_dim": 128,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 32000,
    "max_position_embeddings": 8192,
}

counted: dict[str, Counts] = {}


def tearDownModule() -> None:
    rows = {case: {column: spelt(counts[column]) for column in COLUMNS} for case, counts in counted.items()}
    print("\nCounted:", table(rows), sep="\n", file=sys.stderr)


def has_real_driver() -> bool:
    return b"libcuda.so.1 " in subprocess.check_output(["/sbin/ldconfig", "--print-cache"])


def text(batch: int, length: int) -> Tensors:
    return dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), np.ones((batch, length), np.int64))


def images(batch: int) -> Tensors:
    return {"image": np.zeros((batch, 3, 224, 224), np.float32)}


@needs_standin
@unittest.skipIf(has_real_driver(), "NVIDIA's driver is installed, and would hide the one that counts")
class Budgets(unittest.TestCase):
    def setUp(self) -> None:
        self.gpu = CountingGpu()
        self.addCleanup(self.gpu.close)
        self.gpu.start()

    def test_a_driver_that_only_counts_from_the_start_is_refused(self) -> None:
        self.gpu.stop()
        with self.assertRaisesRegex(ChildProcessError, r"(?s)status 1\).*cuda:0"):
            self.gpu.start()

    def judge(self, case: str, model: str, measure: Callable[[], Counts], tries: int = 6) -> None:
        """Chance decides which stream gets a run, and how batches form. So it may take some tries to warm them all."""
        for _ in range(tries):
            counts = measure()
            if not breaches(case, {column: counts[column] for column in SETTLING}):
                break
        counted[case] = self.gpu.planned(model) | counts
        if os.environ.get("UPDATE_BUDGETS"):
            update_budgets(case, counted[case])
        with self.subTest(case):
            if found := breaches(case, counted[case]):
                self.fail("\n".join(["", *found]))

    def one_at_a_time(self, model: str, requests: Sequence[Tensors]) -> Counts:
        return per_run(self.gpu.count(lambda: [self.gpu.infer(model, inputs) for inputs in requests]))

    def fixed_shapes(self, case: str, model: str, inputs: Tensors) -> None:
        def measure() -> Counts:
            self.one_at_a_time(model, [inputs] * WARM_UP)
            return self.one_at_a_time(model, [inputs] * 2)

        self.judge(case, model, measure)

    def many_lengths(self, name: str, model: str) -> None:
        requests = [text(1, 1 + length) for length in np.random.default_rng(0).permutation(256)]
        self.one_at_a_time(model, requests)
        self.judge(f"{name}/256-lengths", model, lambda: self.one_at_a_time(model, requests))
        new = itertools.count(300, 35)
        self.judge(f"{name}/new-length", model, lambda: self.one_at_a_time(model, [text(1, next(new))] * 40))

    def many_clients(self, case: str, model: str) -> None:
        random, rounds, clients = np.random.default_rng(0), 10, 64

        def send() -> None:
            for lengths in random.integers(8, 129, (rounds, clients)):
                for reply in self.gpu.send_together(model, [text(1, length) for length in lengths]):
                    reply.json()

        def measure() -> Counts:
            totals = self.gpu.count(send)
            self.assertLess(totals["runs"], rounds * clients * 3 / 4, "the requests were hardly batched")
            return per_run(totals)

        self.judge(case, model, measure, tries=20)

    def bert(self, precision: str, batch: int, length: int) -> None:
        model = self.gpu.push("bert", full_size.bert(self.gpu.folder / "bert"), precision=precision)
        name = f"bert/{precision}"
        self.fixed_shapes(f"{name}/1x128", model, text(1, 128))
        self.many_lengths(name, model)
        self.fixed_shapes(f"{name}/{batch}x{length}", model, text(batch, length))
        self.many_clients(f"{name}/64-clients", model)

    def test_bert(self) -> None:
        self.bert("exact", 32, 128)

    def test_bert_in_16_bits(self) -> None:
        self.bert("fp16", 32, 512)

    def vision(self, build: Callable[[Path], Path], precision: str, *batches: int) -> None:
        model = self.gpu.push("vision", build(self.gpu.folder / "vision"), precision=precision)
        for batch in batches:
            self.fixed_shapes(f"{build.__name__}/{precision}/{batch}", model, images(batch))

    def test_vit_in_16_bits(self) -> None:
        self.vision(full_size.vit, "bf16", 1, 32)

    def test_resnet(self) -> None:
        self.vision(full_size.resnet, "exact", 1)

    def test_resnet_in_16_bits(self) -> None:
        self.vision(full_size.resnet, "fp16", 1, 32, 128)

    def test_a_quantised_export(self) -> None:
        fetched = subprocess.check_output([sys.executable, ROOT / "tests/python/fetch_minilm.py"], text=True)
        model = self.gpu.push("minilm", Path(fetched.strip()).with_name("model_quantized.onnx"))
        self.fixed_shapes("minilm/int8/1x128", model, text(1, 128))

    def last_steps(self, model: str, context: int, streams: int) -> Counts:
        tokens = 2 * WARM_UP + DECODING_STEPS

        def send() -> None:
            options = {"max_tokens": tokens, "n": streams, "ignore_eos": True, "temperature": 0.8, "top_p": 0.9}
            body = {"model": model, "prompt": [streams] * context, **options}
            usage = call(self.gpu, "POST", "/v1/completions", body).json()["usage"]
            self.assertEqual(usage["completion_tokens"], streams * tokens)

        return per_run(self.gpu.count(send, DECODING_STEPS))

    def test_decoding(self) -> None:
        folder = checkpoints.llama(self.gpu.folder / "llama", "bfloat16", 0, None, **LLAMA)
        model = self.gpu.push("llama", folder, precision="bf16")
        # The table of launches is sent whole each time that the count of pages doubles, which these stay clear of.
        for context in 130, 4100:
            for streams, name in (1, "1-stream"), (8, "8-streams"):
                self.judge(f"llama/bf16/{name}/{context}", model, partial(self.last_steps, model, context, streams))
