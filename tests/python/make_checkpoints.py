"""Saves small random checkpoints, each with transformers' answer to one request.

Usage: make_checkpoints.py FOLDER [CASE...]. A case becomes FOLDER/CASE/ and FOLDER/CASE.json.
"""

import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import make_speech_checkpoints
import torch
import transformers

SMALL = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 3, "num_attention_heads": 4}
TOKENS = {"vocab_size": 61, "pad_token_id": 1, "bos_token_id": 0, "eos_token_id": 2}
# Past MPNet's furthest bucket, and every window and original context below.
LENGTH = 100
ENCODERS: dict[str, dict[str, Any]] = {
    "bert": {},
    "distilbert": {"hidden_dim": 56},
    "roberta": {"type_vocab_size": 1},
    "xlm-roberta": {"pad_token_id": 3},
    "mpnet": {},
    "modernbert": {"local_attention": 16, "cls_token_id": 0, "sep_token_id": 2},
}
GROUPED = {"num_key_value_heads": 2}
DECODERS: dict[str, dict[str, Any]] = {
    "llama": {"num_key_value_heads": 1, "head_dim": 16},
    "mistral": GROUPED | {"sliding_window": 16},
    "qwen2": GROUPED | {"tie_word_embeddings": True},
    "qwen3": GROUPED | {"head_dim": 16},
    "gemma3_text": GROUPED | {"head_dim": 16, "sliding_window": 16, "sliding_window_pattern": 2},
    "phi3": GROUPED,
    "gpt2": {},
}
HEADS = ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 64, "max_position_embeddings": 256}


@dataclass
class Case:
    model_type: str
    head: str = ""
    config: dict[str, Any] = field(default_factory=dict)
    dtype: Any = torch.float32
    # Keys that are taken out of the saved configuration, and others that are put in, as transformers 4 wrote them.
    dropped: tuple[str, ...] = ()
    added: dict[str, Any] = field(default_factory=dict)


def scaled(rope_type: str, **parameters: Any) -> Case:
    context = parameters.pop("max_position_embeddings", 512)
    rope = {"rope_type": rope_type, "rope_theta": 500.0, **parameters}
    return Case("llama", "CausalLM", {"rope_parameters": rope, "max_position_embeddings": context})


def older(model_type: str, **added: Any) -> Case:
    return Case(model_type, dropped=("rope_parameters", "layer_types", "_sliding_window_pattern"), added=added)


def cases() -> dict[str, Case]:
    types = [torch.float32, torch.float16, torch.bfloat16]
    plain = [(family, head) for family in ENCODERS for head in ["", *HEADS]]
    plain += [(family, head) for family in DECODERS for head in ["", "CausalLM"]]
    biased = {"attention_bias": True}
    window = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}
    modern = {"norm_bias": True, "mlp_bias": True, "classifier_bias": True, "classifier_activation": "silu"}
    # Two ranks share the middle head of keys, and each has matrices that are large enough to be quantised.
    odd_groups = {"hidden_size": 144, "intermediate_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
    gpt2 = {"n_inner": 40, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}
    return {
        **{f"{family}{head}": Case(family, head, dtype=types[at % 3]) for at, (family, head) in enumerate(plain)},
        **{f"bert-{name}": Case("bert", config={"hidden_act": name}) for name in ["relu", "quick_gelu", "tanh"]},
        "bert-epsilon": Case("bert", config={"layer_norm_eps": 0.1, "hidden_act": "gelu_fast"}),
        "modernbert-mean": Case("modernbert", HEADS[0], biased | modern | {"classifier_pooling": "mean"}),
        "modernbert-4": older("modernbert", global_rope_theta=300, local_rope_theta=20, global_attn_every_n_layers=2),
        # It reaches across the padding, since a pad token that sees only padding has no defined answer.
        "modernbert-window": Case("modernbert", added={"sliding_window": 6}),
        "llama-biases": Case("llama", "CausalLM", biased | {"mlp_bias": True, "rms_norm_eps": 0.1}),
        "llama-odd-groups": Case("llama", "CausalLM", odd_groups, torch.bfloat16),
        "llama-linear": scaled("linear", factor=3.0),
        "llama-llama3": scaled("llama3", **LLAMA3),
        "llama-yarn": scaled("yarn", **YARN),
        "llama-yarn-tuned": scaled("yarn", **YARN, beta_fast=4, beta_slow=0.5, truncate=False, attention_factor=1.3),
        "llama-yarn-mscale": scaled("yarn", **YARN, mscale=2.0, mscale_all_dim=0.5),
        "llama-4": older("llama", rope_theta=300, rope_scaling=None),
        "llama-4-scaled": older("llama", rope_theta=300, rope_scaling={"type": "linear", "factor": 2}),
        "mistral-no-window": Case("mistral", config={"sliding_window": None}),
        "qwen2-window": Case("qwen2", config=window),
        "qwen2-4": older("qwen2", rope_theta=300, **window),
        "qwen2-4-unused-window": older("qwen2", **window | {"use_sliding_window": False}),
        "qwen3-biases": Case("qwen3", config=biased | window),
        "gemma3-capped": Case("gemma3_text", "CausalLM", {"final_logit_softcapping": 2.0, "query_pre_attn_scalar": 7}),
        "gemma3-bidirectional": Case("gemma3_text", config=biased | {"use_bidirectional_attention": True}),
        "gemma3-4": older(
            "gemma3_text",
            rope_theta=300,
            rope_local_base_freq=20,
            rope_scaling={"rope_type": "linear", "factor": 8},
            sliding_window_pattern=3,
        ),
        "phi3-partial": Case("phi3", config={"partial_rotary_factor": 0.5, "sliding_window": 16}),
        "gpt2-untied": Case("gpt2", "CausalLM", gpt2),
        "gpt2-unscaled": Case("gpt2", config={"scale_attn_weights": False}),
    }


def save(case: Case, folder: Path) -> None:
    """No norm is left at 1 and no bias at 0, where a slip would not show."""
    auto = getattr(transformers, f"AutoModelFor{case.head}" if case.head else "AutoModel")
    labels = {"num_labels": 3} if case.head.endswith("Classification") else {}
    config = SMALL | TOKENS | labels | (ENCODERS | DECODERS)[case.model_type] | case.config
    torch.manual_seed(0)
    network = auto.from_config(transformers.AutoConfig.for_model(case.model_type, **config))
    for values in network.parameters():
        values.add_(0.15 * torch.randn_like(values))
    network.to(case.dtype).save_pretrained(folder, max_shard_size="40KB" if case.head else "1GB")
    path = folder / "config.json"
    if case.added:
        kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in case.dropped}
        path.write_text(json.dumps(kept | case.added))

    # The first row is whole. The second is padded on the right, and has a pad token among its words.
    ids, mask = torch.randint(4, config["vocab_size"], (2, LENGTH)), torch.ones(2, LENGTH, dtype=torch.int64)
    ids[1, 5], ids[1, -6:], mask[1, -6:] = config["pad_token_id"], config["pad_token_id"], 0
    if case.model_type in DECODERS:
        # Causality alone would hide the padding on the right.
        mask[1, 5] = 0
    inputs = {"input_ids": ids, "attention_mask": mask}
    if case.model_type == "bert":
        inputs["token_type_ids"] = torch.randint(0, 2, ids.shape)
    network = auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    names = {"": ["last_hidden_state"], "QuestionAnswering": ["start_logits", "end_logits"]}.get(case.head, ["logits"])
    exchanges = []
    for sent in [inputs, {"input_ids": ids[:1, :7]}]:
        answer = network(**sent)
        exchanges.append({"inputs": listed(sent), "outputs": listed({name: answer[name] for name in names})})
    folder.with_suffix(".json").write_text(json.dumps(exchanges))


def listed(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """As the inference protocol has them."""
    return [
        {
            "name": name,
            "datatype": "FP32" if tensor.is_floating_point() else "INT64",
            "shape": list(tensor.shape),
            "data": tensor.flatten().tolist(),
        }
        for name, tensor in tensors.items()
    ]


def main() -> None:
    folder, *chosen = sys.argv[1:]
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    for name in chosen or cases():
        if name.startswith("whisper"):
            make_speech_checkpoints.save(name, Path(folder) / name)
        else:
            save(cases()[name], Path(folder) / name)


if __name__ == "__main__":
    main()
