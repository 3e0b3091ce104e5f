"""Saves tiny random checkpoints as transformers and sentence-transformers do. Each call gives a folder of its own."""

import json
import tempfile
from pathlib import Path
from typing import Any

import tiny_tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer

SCRATCH = tempfile.TemporaryDirectory(prefix="millrace-text-")
WIDTH = 16
# The tokenisers' limit. The networks have positions for more.
MAX_TOKENS = 48
SMALL = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 66,
}
FAMILIES: dict[str, tuple[Any, dict[str, Any]]] = {
    "bert": (tiny_tokenizers.word_piece, {}),
    "distilbert": (tiny_tokenizers.word_piece, {"hidden_dim": 24}),
    "mpnet": (tiny_tokenizers.mpnet_word_piece, {}),
    "roberta": (tiny_tokenizers.roberta_bytes, {"type_vocab_size": 1}),
    "xlm-roberta": (tiny_tokenizers.unigram, {"type_vocab_size": 1}),
    "gpt2": (tiny_tokenizers.gpt2_bytes, {}),
    "llama": (tiny_tokenizers.llama_bytes, {"num_key_value_heads": 1}),
    "mistral": (tiny_tokenizers.llama_bytes, {"num_key_value_heads": 1}),
}
TAGS = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]


def new_folder() -> Path:
    return Path(tempfile.mkdtemp(dir=SCRATCH.name))


def shaken(module: Any) -> Any:
    """No norm is left at 1 and no bias at 0, where a slip would not show."""
    with torch.no_grad():
        for values in module.parameters():
            values.add_(0.25 * torch.randn_like(values))
    return module


def checkpoint(family: str = "bert", head: str = "", tokenizer: Any = None, seed: int = 0, **config: Any) -> Path:
    """`head` ends the name of one of transformers' AutoModelFor classes."""
    usual_tokenizer, usual = FAMILIES[family]
    tokenizer = usual_tokenizer(model_max_length=MAX_TOKENS) if tokenizer is None else tokenizer
    ids = {f"{kind}_token_id": getattr(tokenizer, f"{kind}_token_id") for kind in ("pad", "bos", "eos")}
    config = SMALL | ids | {"vocab_size": len(tokenizer)} | usual | config
    auto = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    torch.manual_seed(seed)
    folder = new_folder()
    shaken(auto.from_config(transformers.AutoConfig.for_model(family, **config))).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def classifier(*labels: str, family: str = "bert", **config: Any) -> Path:
    return checkpoint(family, "SequenceClassification", id2label=dict(enumerate(labels)), **config)


def reranker(family: str = "bert", **config: Any) -> Path:
    return classifier("LABEL_0", family=family, **config)


def tagger(family: str = "bert", tags: list[str] = TAGS, **config: Any) -> Path:
    return checkpoint(family, "TokenClassification", id2label=dict(enumerate(tags)), **config)


def decoder(family: str = "llama", chat_template: str | None = tiny_tokenizers.CHAT_TEMPLATE, **config: Any) -> Path:
    """A causal language model, with a byte-level tokeniser."""
    return checkpoint(family, "CausalLM", FAMILIES[family][0](chat_template=chat_template), **config)


def sentence_model(*modules: Any, body: Path | None = None, **options: Any) -> Path:
    """The `modules` follow the checkpoint `body`. The `options` are SentenceTransformer's."""
    network, folder = Transformer(str(body or checkpoint())), new_folder()
    model = SentenceTransformer(modules=[network, *map(shaken, modules)], device="cpu", **options)
    model.save(str(folder), create_model_card=False)
    return folder


def older_sentence_model(pooling: dict[str, Any], body: Path | None = None, **options: Any) -> Path:
    """As releases before 6 wrote it, with no folder for Normalize. The `options` are those of the Transformer."""
    folder = body or checkpoint()
    modules = [
        {"idx": place, "name": str(place), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for place, (kind, path) in enumerate(
            [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
        )
    ]
    (folder / "modules.json").write_text(json.dumps(modules, indent=2))
    (folder / "1_Pooling").mkdir()
    edit(folder / "1_Pooling/config.json", word_embedding_dimension=WIDTH, **pooling)
    edit(folder / "sentence_bert_config.json", **options)
    return folder


def with_bare_vocabulary(folder: Path) -> Path:
    """Puts vocab.txt, or vocab.json and merges.txt, in place of tokenizer.json."""
    transformers.AutoTokenizer.from_pretrained(folder).backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    return folder


def edit(path: Path, *dropped: str, **changes: Any) -> None:
    """Changes the object in a JSON file, which need not exist."""
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({key: old[key] for key in old if key not in dropped} | changes, indent=2))
