"""Generation with a checkpoint: the GPU samples, and says what the CPU says."""

import json
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import checkpoints
import numpy as np
from client import Reply, Server, encode
from comparison import Comparison, Gpu, needs_standin

# Several of the kernels' slices, with more logits than tokens, and enough weights that the last product needs the GPU.
LOGITS, TOKENS, WIDTH = 5000, 4990, 64
# Its embedding is NaN.
SPOILED = 300
PROMPT = "The miller opens the gate"
SCHEMA = {
    "type": "object",
    "properties": {"open": {"type": "boolean"}, "mill": {"enum": ["water", "wind", "horse"]}},
    "required": ["open", "mill"],
    "additionalProperties": False,
}
AS_JSON = {"response_format": {"type": "json_schema", "json_schema": {"name": "gate", "schema": SCHEMA}}}

Body = dict[str, Any]


def body(**fields: Any) -> Body:
    return {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0} | fields


def ask(server: Server, model: str, *bodies: Body) -> list[Reply]:
    messages = [(json.dumps(each | {"model": model}).encode(), dict[str, str]()) for each in bodies]
    return server.exchange("POST", "/v1/completions", messages)


class Generation(Comparison):
    folder: Path
    server: Gpu

    @classmethod
    def setUpClass(cls) -> None:
        super().setUpClass()
        scratch = tempfile.TemporaryDirectory()
        cls.addClassCleanup(scratch.cleanup)
        cls.folder = checkpoints.llama(Path(scratch.name), vocab_size=LOGITS, tokens=TOKENS, hidden_size=WIDTH)
        with (cls.folder / "model.safetensors").open("r+b") as file:
            size = int.from_bytes(file.read(8), "little")
            start, _ = json.loads(file.read(size))["model.embed_tokens.weight"]["data_offsets"]
            file.seek(8 + size + start + 4 * WIDTH * SPOILED)
            file.write(np.full(WIDTH, np.nan, np.float32).tobytes())
        cls.server = Gpu("--device", "cuda", "--threads", "2", env=None)
        cls.addClassCleanup(cls.server.close)
        cls.server.start()
        for server in cls.cpu, cls.server:
            checkpoints.upload(server, cls.folder, "llama")

    def compare(self, *bodies: Body) -> list[Any]:
        """Sends them together, and gives the GPU's choices.

        The two devices' logits differ in their last bits, so a random draw may fall on either side of a boundary. That
        is rare, and among many random replies one may differ.
        """
        replies = zip(bodies, ask(self.server, "llama", *bodies), ask(self.cpu, "llama", *bodies), strict=True)
        choices, parted = [], []
        for asked, got, want in replies:
            for choice, expected in zip(got.json()["choices"], want.json()["choices"], strict=True):
                choices.append(choice)
                if asked["temperature"] > 0 and choice["text"] != expected["text"]:
                    parted.append((asked, choice["text"], expected["text"]))
                else:
                    self.assert_alike(choice, expected, asked)
        self.assertLessEqual(len(parted), sum(each["temperature"] > 0 for each in bodies) >= 8, parted)
        return choices

    def assert_alike(self, got: Any, want: Any, asked: Body) -> None:
        if isinstance(want, float):
            self.assertAlmostEqual(got, want, delta=1e-3, msg=asked)
        elif isinstance(want, dict):
            self.assertEqual(got.keys(), want.keys(), asked)
            self.assert_alike([got[key] for key in want], list(want.values()), asked)
        elif isinstance(want, list):
            for pair in zip(got, want, strict=True):
                self.assert_alike(pair[0], pair[1], asked)
        else:
            self.assertEqual(got, want, asked)

    def test_only_the_gpus_plan_samples(self) -> None:
        last = self.server.plan("llama")["steps"][-1]
        self.assertEqual((last["op"], last["device"]), ("Sample", "cuda"))
        self.assertNotIn("Sample", [step["op"] for step in self.cpu.plan("llama")["steps"]])

    def test_each_option_changes_the_words_as_on_the_cpu(self) -> None:
        seeded = {"temperature": 0.8, "seed": 1, "top_k": 20}
        # These few tokens would follow each other for ever.
        stuck = {"logit_bias": {"97": 20, "98": 19, "4989": 18}}
        options: list[Body] = [
            {},
            seeded,
            seeded | {"seed": 2},
            seeded | {"temperature": 0.2, "top_k": 0},
            seeded | {"temperature": 0.3, "top_k": 0, "top_p": 0.6},
            seeded | {"top_k": 0, "min_p": 0.3},
            seeded | {"top_p": 0.5, "min_p": 0.1},
            stuck,
            stuck | {"frequency_penalty": 2},
            stuck | {"presence_penalty": 2},
            stuck | {"repetition_penalty": 1.6},
            stuck | seeded | {"temperature": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.1},
        ]
        texts = [self.compare(body(max_tokens=10, **each))[0]["text"] for each in options]
        self.assertEqual(len(set(texts)), len(options), texts)

    def test_log_probabilities_of_a_reply_and_of_a_prompt(self) -> None:
        (reply,) = self.compare(body(logprobs=20, logit_bias={"7": 100}))
        self.assertGreater(len(reply["logprobs"]["top_logprobs"][0]), 15)
        # The longer prompt takes several steps, and has a logit that is no token's.
        for prompt in PROMPT, [LOGITS - 1 - 7 * at for at in range(150)]:
            for count in 0, 3:
                (echoed,) = self.compare(body(prompt=prompt, echo=True, logprobs=2, max_tokens=count))
                self.assertEqual(len(echoed["logprobs"]["token_logprobs"]), len(prompt) + count)

    def test_a_schema_holds_for_each_choice(self) -> None:
        choices = self.compare(body(max_tokens=200, temperature=1, seed=3, n=4, **AS_JSON))
        self.assertGreater(len({choice["text"] for choice in choices}), 1)
        for choice in choices:
            self.assertIn(json.loads(choice["text"])["mill"], ["water", "wind", "horse"])

    def test_streams_of_every_kind_share_steps(self) -> None:
        kinds: list[Body] = [
            {"logprobs": None},
            {"temperature": 1, "top_k": 10, "n": 2},
            {"temperature": 0.3, "top_p": 0.7, "repetition_penalty": 1.3, "logprobs": 3},
            {"echo": True, "presence_penalty": 1, "stop": ["x" * 300, "b"]},
            AS_JSON,
        ]
        bodies = [body(prompt=f"{at} {PROMPT[:at]}", seed=at, **kinds[at % len(kinds)]) for at in range(25)]
        before = self.server.metric("millrace_batch_size_count", "llama")
        self.compare(*bodies)
        self.assertLess(self.server.metric("millrace_batch_size_count", "llama") - before, 3 * len(bodies))

    def test_a_row_of_nan_ends_only_its_own_reply(self) -> None:
        bodies = [body(), body(logit_bias={str(SPOILED): 100}), body(prompt="mill")]
        got, want = ask(self.server, "llama", *bodies), ask(self.cpu, "llama", *bodies)
        self.assertIn(b"logits hold NaN or infinity", got[1].body)
        self.assertEqual((got[1].status, got[1].body), (want[1].status, want[1].body))
        for at in 0, 2:
            self.assert_alike(got[at].json()["choices"], want[at].json()["choices"], bodies[at])

    def test_a_step_is_profiled_without_draws(self) -> None:
        step = {name: np.array([0]) for name in ("tokens", "positions", "sequences", "rows")}
        message = encode(step | {"pages": np.array([[0]])})
        (reply,) = self.server.exchange("POST", "/v1/models/llama/versions/latest/profile", [message])
        self.assertGreater(reply.json()["run_seconds"], 0)

    @needs_standin
    def test_a_warm_decoding_step_is_one_replay_and_moves_no_logits(self) -> None:
        def cost(steps: int) -> Counter[str]:
            self.server.call_log.write_text("")
            asked = body(prompt="mill", max_tokens=steps, temperature=0.7, seed=1, top_k=20, top_p=0.9, logprobs=5)
            ask(self.server, "llama", asked)[0].json()
            spent = Counter(line.split()[0] for line in self.server.call_log.read_text().splitlines())
            for way in "HtoD", "DtoH":
                spent[way] = sum(int(call["bytes"]) for call in self.server.calls(f"cuMemcpy{way}Async_v2"))
            return spent

        steps = 10
        # A step may take any stream, and each captures graphs of its own.
        for _ in range(30):
            long, short = cost(2 + steps), cost(2)
            if not (long + short)["cuLaunchKernel"]:
                break
        # What the two have in common is the prompt's.
        more = long - short
        waits = sum(count for name, count in more.items() if name.endswith("Synchronize"))
        self.assertEqual((more["cuGraphLaunch"], waits), (steps, steps), more)
        self.assertEqual((long["cuLaunchKernel"], long["cublasLtMatmul"]), (0, 0), long)
        for way in "HtoD", "DtoH":
            self.assertIn(more[way], range(1, 1024 * steps), more)
