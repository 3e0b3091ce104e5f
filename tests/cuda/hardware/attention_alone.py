"""Times Millrace's attention beside cuDNN's, through PyTorch. It has no bar.

Ours is the difference between a long chain of attentions and a single one, so the copies cancel out.
"""

import numpy as np
import torch
from client import Server
from graph import Graph, ints
from jobs import SKIPPED
from measuring import (
    DEVICE,
    FP16,
    REHEARSAL,
    WARM_UP,
    attempt,
    check_close,
    graphed,
    median,
    report,
    running,
    seconds_of,
    wait_for_turn,
)
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

# Batch, heads, tokens, depth, and whether it is causal.
Case = tuple[int, int, int, int, bool]
CASES: list[Case] = [(32, 12, 128, 64, False), (32, 12, 197, 64, False), (32, 12, 512, 64, False)]
CASES = [(2, 2, 20, 64, True)] if REHEARSAL else [*CASES, (4, 32, 2048, 128, True)]
CHAIN = 2 if REHEARSAL else 33


def program(case: Case, count: int) -> bytes:
    """All heads are multiples of one, and the result is their mean, so that little is copied."""
    (batch, heads, tokens, depth, is_causal), g = case, Graph("float16", opset=23)
    x = q = g("Mul", g.input("x", [tokens, depth]), g.input("factors", [batch, heads, 1, 1]))
    for _ in range(count):
        q = g("Attention", q, x, x, is_causal=int(is_causal))
    return g.program(g("ReduceMean", q, ints(0, 1), keepdims=0))


class Attention:
    def __init__(self, server: Server, case: Case) -> None:
        batch, heads, tokens, depth, self.is_causal = case
        self.name = f"attention fp16 {batch}x{heads}x{tokens}x{depth}" + " causal" * self.is_causal
        random, self.server = np.random.default_rng(0), server
        x, factors = random.normal(size=(tokens, depth)), random.uniform(0.4, 0.8, (batch, heads, 1, 1))
        self.inputs = {"x": x.astype(np.float16), "factors": factors.astype(np.float16)}
        self.single, self.chain = (server.upload(program(case, count)) for count in (1, CHAIN))
        fused = [step["device"] for step in server.plan(self.chain)["steps"] if step["op"] == "Attention"]
        assert fused == ["cuda"] * CHAIN, f"{self.name}: its attentions run on {fused}"

        (got,) = server.infer(self.single, self.inputs).values()
        results = (self.attend(self.operand().to(dtype), 1) for dtype in (torch.float32, torch.float16))
        exact, theirs = (each.float().mean((0, 1)).cpu().numpy() for each in results)
        check_close(got, exact, theirs, FP16, self.name)

    def operand(self) -> torch.Tensor:
        return torch.from_numpy(self.inputs["x"] * self.inputs["factors"]).to(DEVICE)

    def attend(self, x: torch.Tensor, count: int) -> torch.Tensor:
        q = x
        for _ in range(count):
            q = functional.scaled_dot_product_attention(q, x, x, is_causal=self.is_causal)
        return q

    def ours(self, model: str) -> float:
        return median(lambda: self.server.send(model, self.inputs).run_seconds(), WARM_UP)

    def theirs(self, backend: SDPBackend) -> float:
        x = self.operand()
        with sdpa_kernel(backend):
            self.attend(x, 2)
            replay = graphed(lambda: self.attend(x, CHAIN))
            return median(lambda: seconds_of(lambda: torch.as_tensor(replay())[0, 0, 0, 0].item())) / CHAIN

    def measure(self) -> None:
        ours = (self.ours(self.chain) - self.ours(self.single)) / (CHAIN - 1)
        try:
            cudnn = self.theirs(SDPBackend.MATH if REHEARSAL else SDPBackend.CUDNN_ATTENTION)
            flash = self.theirs(SDPBackend.FLASH_ATTENTION)
        except RuntimeError as error:
            return print(f"{SKIPPED}PyTorch lacks a fused {self.name}, where ours takes {ours:.6f} s: {error!r:.100}")
        report(self.name, ours, cudnn, None, f"by cuDNN; PyTorch's FlashAttention {1000 * flash:.3f}")


if __name__ == "__main__":
    server, attentions = Server("--device", "cuda"), []
    with torch.inference_mode():
        with running(server):
            for case in CASES:
                with attempt(str(case)):
                    attentions.append(Attention(server, case))
        wait_for_turn()
        with running(server):
            for attention in attentions:
                with attempt(attention.name):
                    attention.measure()
