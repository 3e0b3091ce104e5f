"""Prints the path of MiniLM's ONNX file. It and the README's checkpoint go to Hugging Face's cache on first use."""

from huggingface_hub import hf_hub_download, try_to_load_from_cache


def fetch(repository: str, file: str) -> str:
    cached = try_to_load_from_cache(repository, file)
    return cached if isinstance(cached, str) else hf_hub_download(repository, file)


fetch("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors")
# For tests/cuda/suite/test_budgets.py.
fetch("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
print(fetch("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
