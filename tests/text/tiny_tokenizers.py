"""Tokenisers of each common kind, made from a few sentences. They are the same on every run."""

import json
import re
import string
from functools import cache
from typing import Any

import tokenizers
import transformers

SENTENCES = [
    "The miller opens the gate, and water turns the wheel.",
    "Anna Weber sold flour in Paris and London.",
    "What turns the wheel? The river does.",
    "Stones grind the grain into flour for bread.",
    "A query finds a passage about the old mill.",
]
TEXTS = [
    "Water turns the wheel.",
    "mill",
    "Zoë's CAFÉ 🙂 sold 12 breads in 北京!",
    "  two  spaces,\ta tab\nand a line ",
]
LONG = " ".join(SENTENCES * 2)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WORDS = sorted({form for word in re.findall(r"\w{2,}", " ".join(SENTENCES)) for form in (word, word.lower())})
CHARACTERS = [*string.ascii_letters, *string.digits, *".,?!:'éë北"]
PIECES = [*CHARACTERS, *WORDS, *(f"##{piece}" for piece in [*CHARACTERS, "ing", "ed", "er"])]


def numbered(*tokens: str) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def word_piece(**options: Any) -> Any:
    return transformers.BertTokenizer(vocab=numbered("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *PIECES), **options)


def mpnet_word_piece(**options: Any) -> Any:
    vocabulary = numbered("<s>", "<pad>", "</s>", "<unk>", "[UNK]", "[CLS]", "[SEP]", *PIECES, "<mask>")
    return transformers.MPNetTokenizer(vocab=vocabulary, **options)


def unigram(**options: Any) -> Any:
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    pieces = ["▁", *CHARACTERS, *(f"▁{word}" for word in WORDS), "<mask>"]
    scored = [(piece, -3 - place / 100) for place, piece in enumerate(pieces)]
    return transformers.XLMRobertaTokenizer(vocab=special + scored, **options)


@cache
def trained_bytes(*special: str) -> str:
    """A `tokenizer.json` of byte-level BPE."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(SENTENCES, 340, min_frequency=1, show_progress=False, special_tokens=list(special))
    return str(tokenizer.to_str())


def vocabulary_and_merges(*special: str) -> dict[str, Any]:
    model = json.loads(trained_bytes(*special))["model"]
    return {"vocab": model["vocab"], "merges": [tuple(merge) for merge in model["merges"]]}


def roberta_bytes(**options: Any) -> Any:
    return transformers.RobertaTokenizer(**vocabulary_and_merges("<s>", "<pad>", "</s>", "<unk>", "<mask>"), **options)


def gpt2_bytes(**options: Any) -> Any:
    return transformers.GPT2Tokenizer(**vocabulary_and_merges("<|endoftext|>"), pad_token="<|endoftext|>", **options)


def llama_bytes(**options: Any) -> Any:
    """It puts a token before each text, as Llama 3's does, and has those of CHAT_TEMPLATE."""
    inner = tokenizers.Tokenizer.from_str(trained_bytes("<s>", "<pad>", "<|im_end|>", "<|im_start|>"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", [("<s>", 0)])
    named = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "<|im_end|>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **named | options)
