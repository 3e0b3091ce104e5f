"""What full-size models may cost in launches, copies and waits. The budgets are in budgets.txt."""

import os
import subprocess
import sys
import unittest
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import checkpoints
import full_size
import numpy as np
from client import Tensors
from comparison import needs_standin
from counting import COLUMNS, CountingGpu, Counts, breaches, per_run, spelt, table, update_budgets
from served import ROOT, call

# Shapes that keep coming have had their last capture after so many runs.
WARM_UP = 12
WARMTH = "replayed", "captures", "waits", "allocations", "pins"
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

    def judge(self, case: str, model: str, counts: Counts) -> None:
        counted[case] = self.gpu.planned(model) | counts
        if os.environ.get("UPDATE_BUDGETS"):
            update_budgets(case, counted[case])
        with self.subTest(case):
            if found := breaches(case, counted[case]):
                self.fail("\n".join(["", *found]))

    def one_at_a_time(self, model: str, requests: Sequence[Tensors]) -> Counts:
        totals = self.gpu.count(lambda: [self.gpu.infer(model, inputs) for inputs in requests])
        return per_run(totals, len(requests))

    def fixed_shapes(self, case: str, model: str, inputs: Tensors) -> None:
        self.one_at_a_time(model, [inputs] * WARM_UP)
        self.judge(case, model, self.one_at_a_time(model, [inputs] * 2))

    def many_lengths(self, name: str, model: str) -> None:
        requests = [text(1, 1 + length) for length in np.random.default_rng(0).permutation(256)]
        self.one_at_a_time(model, requests)
        self.judge(f"{name}/256-lengths", model, self.one_at_a_time(model, requests))
        self.judge(f"{name}/new-length", model, self.one_at_a_time(model, [text(1, 300)] * 40))

    def many_clients(self, case: str, model: str) -> None:
        """Batches form as requests happen to arrive, so how soon all their graphs exist varies."""
        random, rounds, clients = np.random.default_rng(0), 10, 64

        def send() -> None:
            for lengths in random.integers(8, 129, (rounds, clients)):
                for reply in self.gpu.send_together(model, [text(1, length) for length in lengths]):
                    reply.json()

        for _ in range(12):
            totals = self.gpu.count(send)
            counts, is_batched = per_run(totals, totals["runs"]), totals["runs"] <= rounds * clients / 2
            if is_batched and not breaches(case, {column: counts[column] for column in WARMTH}):
                break
        self.assertTrue(is_batched, "the requests were hardly batched")
        self.judge(case, model, counts)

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

    def generate(self, model: str, context: int, streams: int, tokens: int) -> Counter[str]:
        def send() -> None:
            options = {"max_tokens": tokens, "n": streams, "ignore_eos": True, "temperature": 0.8, "top_p": 0.9}
            body = {"model": model, "prompt": [streams] * context, **options}
            usage = call(self.gpu, "POST", "/v1/completions", body).json()["usage"]
            self.assertEqual(usage["completion_tokens"], streams * tokens)

        return self.gpu.count(send)

    def test_decoding(self) -> None:
        """A step's counts are the difference between a long reply and a short one, whose prompt is cached."""
        folder = checkpoints.llama(self.gpu.folder / "llama", "bfloat16", 0, None, **LLAMA)
        model, steps = self.gpu.push("llama", folder, precision="bf16"), 48
        for context in 64, 4096:
            for streams, name in (1, "1-stream"), (8, "8-streams"):
                *_, short = (self.generate(model, context, streams, 4) for _ in range(WARM_UP))
                totals = self.generate(model, context, streams, 4 + steps)
                totals.subtract(short)
                self.judge(f"llama/bf16/{name}/{context}", model, per_run(totals, steps))
