"""A Llama in plain PyTorch, with random weights and a cache that is allocated once."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from checkpoints import END, START
from torch import Tensor
from torch.nn import functional

CONTEXT, EPSILON, THETA = 4096, 1e-5, 10000.0


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    inner: int
    heads: int
    key_heads: int
    vocabulary: int

    @property
    def depth(self) -> int:
        return self.width // self.heads

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, inner, keys = self.width, self.inner, self.key_heads * self.depth
        of_layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            **{f"self_attn.{part}_proj": (keys if part in "kv" else width, width) for part in "qkvo"},
            **{f"mlp.{part}_proj": (inner, width) for part in ("gate", "up")},
            "mlp.down_proj": (width, inner),
        }
        shapes = {f"model.layers.{at}.{name}": shape for at in range(self.layers) for name, shape in of_layer.items()}
        table = self.vocabulary, width
        return shapes | {"model.embed_tokens": table, "model.norm": (width,), "lm_head": table}

    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes().values()))

    def read_in_a_step(self, tokens: int) -> int:
        """The numbers that a step must read: all weights but the table of embeddings, and the cache of `tokens`."""
        return self.parameters() - self.vocabulary * self.width + 2 * self.layers * self.key_heads * self.depth * tokens

    def config(self) -> dict[str, Any]:
        return {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": CONTEXT,
            "rms_norm_eps": EPSILON,
            "rope_theta": THETA,
            "tie_word_embeddings": False,
            "bos_token_id": START,
            "eos_token_id": END,
        }


def random_weights(sizes: Sizes, dtype: torch.dtype, device: str) -> dict[str, Tensor]:
    """A product keeps its input's scale, so the logits have a spread of about 1."""
    weights = {}
    for name, shape in sizes.shapes().items():
        mean, spread = (1, 0.1) if len(shape) == 1 else (0, 1 if "embed" in name else shape[1] ** -0.5)
        weights[name] = torch.empty(shape, dtype=dtype, device=device).normal_(mean, spread)
    # A reply does not spell these two, so they must never be the likeliest.
    weights["lm_head"][[START, END]] = 0
    return weights


class Llama:
    """It computes in `dtype`. Weights of another type are converted as they are used, which takes little memory."""

    def __init__(self, sizes: Sizes, weights: dict[str, Tensor], dtype: torch.dtype, batch: int, tokens: int) -> None:
        self.sizes, self.weights, self.dtype, device = sizes, weights, dtype, weights["lm_head"].device
        shape = 2, batch, sizes.key_heads, tokens, sizes.depth
        self.cache = [torch.zeros(shape, dtype=dtype, device=device).unbind() for _ in range(sizes.layers)]
        angles = torch.outer(torch.arange(tokens), THETA ** -(torch.arange(0, sizes.depth, 2) / sizes.depth))
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(device, dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(device, dtype)

    def weight(self, name: str) -> Tensor:
        stored = self.weights[name]
        return stored if stored.dtype is self.dtype else stored.to(self.dtype)

    def linear(self, x: Tensor, name: str) -> Tensor:
        return functional.linear(x, self.weight(name))

    def norm(self, x: Tensor, name: str) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.weight(name), EPSILON)

    def __call__(self, ids: Tensor, start: int = 0, rows: int = 1) -> Tensor:
        """The logits of the last `rows` tokens. `ids` is a whole prompt, or one token after `start` cached ones."""
        (batch, length), depth = ids.shape, self.sizes.depth
        end = start + length
        cos, sin = self.cos[start:end], self.sin[start:end]
        x = functional.embedding(ids, self.weights["model.embed_tokens"]).to(self.dtype)
        for number, (keys, values) in enumerate(self.cache):
            layer = f"model.layers.{number}."
            normed = self.norm(x, layer + "input_layernorm")
            projected = (self.linear(normed, f"{layer}self_attn.{part}_proj") for part in "qkv")
            q, k, v = (part.view(batch, length, -1, depth).transpose(1, 2) for part in projected)
            q, k = (torch.addcmul(part * cos, part.roll(depth // 2, -1), sin) for part in (q, k))
            keys[:, :, start:end], values[:, :, start:end] = k, v
            seen = keys[:, :, :end], values[:, :, :end]
            mixed = functional.scaled_dot_product_attention(q, *seen, is_causal=length > 1, enable_gqa=True)
            x = x + self.linear(mixed.transpose(1, 2).reshape(batch, length, -1), layer + "self_attn.o_proj")
            normed = self.norm(x, layer + "post_attention_layernorm")
            gate, up = self.linear(normed, layer + "mlp.gate_proj"), self.linear(normed, layer + "mlp.up_proj")
            x = x + self.linear(functional.silu(gate) * up, layer + "mlp.down_proj")
        return self.linear(self.norm(x[:, -rows:], "model.norm"), "lm_head")
