"""The cases of make_checkpoints.py for Whisper: small random checkpoints, and transformers' rules for logits."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

RATE, SECONDS, WORDS, TIMESTAMPS, CONTEXT = 16_000, 2, 40, 101, 40
LANGUAGES = ["en", "zh", "de", "fr"]
SPECIAL = ["endoftext", "startoftranscript", *LANGUAGES, "translate", "transcribe", "startofprev", "nospeech"]
IDS = {name: WORDS + at for at, name in enumerate([*SPECIAL, "notimestamps"])}
LOGITS = WORDS + len(IDS) + TIMESTAMPS
TOKENS = {"decoder_start_token_id": IDS["startoftranscript"]}
TOKENS |= {f"{name}_token_id": IDS["endoftext"] for name in ["bos", "eos", "pad"]}
RULES: dict[str, Any] = TOKENS | {
    "no_timestamps_token_id": IDS["notimestamps"],
    "prev_sot_token_id": IDS["startofprev"],
    "suppress_tokens": [1, 2, 7, *(IDS[name] for name in SPECIAL[1:])],
    "begin_suppress_tokens": [3, IDS["endoftext"]],
    "max_initial_timestamp_index": 5,
    "max_length": CONTEXT,
}
MULTILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {f"<|{name}|>": IDS[name] for name in LANGUAGES},
    "task_to_id": {name: IDS[name] for name in ["translate", "transcribe"]},
    "forced_decoder_ids": [[1, None], [2, IDS["transcribe"]]],
}


@dataclass
class Case:
    generation: dict[str, Any]
    config: dict[str, Any] = field(default_factory=dict)
    # The weights are cast to each in turn.
    dtypes: tuple[Any, ...] = ()


CASES = {
    "whisper": Case(MULTILINGUAL),
    "whisper-widened": Case(MULTILINGUAL, dtypes=(torch.float16, torch.float32)),
    "whisper-english": Case(
        {"is_multilingual": False, "forced_decoder_ids": [[1, IDS["notimestamps"]]], "max_length": 12},
        {"tie_word_embeddings": False, "activation_function": "relu"},
        (torch.bfloat16,),
    ),
    "whisper-turbo": Case(
        MULTILINGUAL | {"language": "german", "task": "translate", "max_new_tokens": 20},
        {"num_mel_bins": 128, "decoder_layers": 1, "decoder_attention_heads": 2, "scale_embedding": True},
        (torch.float16,),
    ),
}
RULES_CASE = "whisper-rules"


def save(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    answers = follow_rules() if name == RULES_CASE else save_checkpoint(CASES[name], folder)
    folder.with_suffix(".json").write_text(json.dumps(answers))


def save_checkpoint(case: Case, folder: Path) -> list[Any]:
    sizes = {"d_model": 32, "vocab_size": LOGITS, "max_source_positions": 50 * SECONDS, "max_target_positions": CONTEXT}
    for side in "encoder", "decoder":
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 56}
    config = transformers.WhisperConfig(**sizes | TOKENS | case.config)
    network = transformers.WhisperForConditionalGeneration(config)
    for values in network.parameters():
        values.add_(0.15 * torch.randn_like(values))
    for dtype in case.dtypes:
        network.to(dtype)
    network.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps(RULES | case.generation))
    extractor = transformers.WhisperFeatureExtractor(config.num_mel_bins, chunk_length=SECONDS)
    extractor.save_pretrained(folder)
    words = {f"w{at}": at for at in range(WORDS)} | {f"<|{name}|>": at for name, at in IDS.items()}
    tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")).save(str(folder / "tokenizer.json"))

    network = type(network).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    time = torch.arange(SECONDS * RATE) / RATE
    # The noise fills a window. The others reach the floor below the loudest band, and the least power.
    sounds = [0.3 * torch.randn_like(time), 0.5 * torch.sin(6000 * time[:20_000] ** 2), 1e-5 * torch.randn(9000)]
    return [hear(network, extractor, sound) for sound in sounds]


def hear(network: Any, extractor: Any, sound: Any) -> dict[str, Any]:
    features = extractor(sound.numpy(), sampling_rate=RATE, return_tensors="pt").input_features
    ids = torch.randint(0, LOGITS, (1, CONTEXT))
    replies = []
    for options in [{}, {"return_timestamps": True}, {"prompt_ids": torch.tensor([IDS["startofprev"], *range(4, 12)])}]:
        given = network.generate(
            features, force_unique_generate_call=True, return_dict_in_generate=True, output_scores=True, **options
        )
        sequence, count = given.sequences[0], len(given.scores)
        prompt, tokens = sequence[:-count].tolist(), sequence[-count:].tolist()
        row = network(features, decoder_input_ids=sequence[None]).logits[0, prompt.index(IDS["startoftranscript"])]
        logprobs = torch.cat(given.scores).log_softmax(-1)[range(count), tokens].tolist()
        no_speech = row.log_softmax(-1)[IDS["nospeech"]].item()
        replies.append({"prompt": prompt, "tokens": tokens, "logprobs": logprobs, "no_speech": no_speech})
    return {
        "samples": sound.tolist(),
        "features": features.flatten().tolist(),
        "ids": ids[0].tolist(),
        "logits": network(features, decoder_input_ids=ids).logits.flatten().tolist(),
        "replies": replies,
    }


def follow_rules() -> list[Any]:
    """Greedy replies to rows of noise, in which text and timestamps take turns to be likelier."""
    trials = []
    for trial in range(40):
        prompt = [IDS["startoftranscript"]] + [IDS["notimestamps"]] * (trial % 5 == 0)
        processors = [
            transformers.SuppressTokensAtBeginLogitsProcessor(RULES["begin_suppress_tokens"], len(prompt)),
            transformers.SuppressTokensLogitsProcessor(RULES["suppress_tokens"]),
        ]
        if len(prompt) == 1:
            processors.append(transformers.WhisperTimeStampLogitsProcessor(transformers.GenerationConfig(**RULES), 1))
        tokens: list[int] = []
        rows, logprobs = [], []
        while len(tokens) < 20 and IDS["endoftext"] not in tokens:
            row = 2 * torch.randn(1, LOGITS)
            row[0, -TIMESTAMPS:] += 3 * torch.randn(()) - 0.1 * torch.arange(TIMESTAMPS) + len(tokens) / 4
            scores = transformers.LogitsProcessorList(processors)(torch.tensor([prompt + tokens]), row.clone())[0]
            rows.append(row[0].tolist())
            tokens.append(int(scores.argmax()))
            logprobs.append(scores.log_softmax(-1).max().item())
        no_speech = torch.tensor(rows[0]).log_softmax(-1)[IDS["nospeech"]].item()
        reply = {"prompt": prompt, "tokens": tokens, "logprobs": logprobs, "no_speech": no_speech}
        trials.append([rows[:1] * (len(prompt) - 1) + rows, reply])
    return trials
