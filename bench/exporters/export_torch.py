"""Exports a published model from PyTorch: export_torch.py NAME FILE."""

import sys
from collections.abc import Callable
from typing import Any

import timm
import torch
import transformers

# mypy runs without PyTorch, so its classes are Any.
# mypy: allow-subclassing-any

Axes = dict[int, str]
BATCH = {0: "batch"}
SEQUENCE = {0: "batch", 1: "sequence"}


class Export(torch.nn.Module):
    """`call` takes the inputs in order, and uses the weights of `model`. Each input is an example and its free axes."""

    def __init__(
        self, model: Any, call: Callable[..., Any], inputs: dict[str, tuple[Any, Axes]], outputs: dict[str, Axes]
    ) -> None:
        super().__init__()
        self.model, self.call, self.inputs, self.outputs = model, call, inputs, outputs

    def forward(self, *tensors: Any) -> Any:
        return self.call(*tensors)

    def save(self, file: str, dynamo: bool, opset: int | None = None) -> None:
        examples, axes = zip(*self.inputs.values(), strict=True)
        style: dict[str, Any] = {"dynamic_shapes": (axes,)}
        if not dynamo:
            style = {"dynamic_axes": dict(zip(self.inputs, axes, strict=True)) | self.outputs}
        names = {"input_names": list(self.inputs), "output_names": list(self.outputs)}
        torch.onnx.export(
            self.eval(), examples, file, opset_version=opset, dynamo=dynamo, external_data=False, **names, **style
        )


def classifier(model: Any, call: Callable[..., Any], axes: Axes = BATCH) -> Export:
    return Export(model, call, {"pixel_values": (torch.randn(3, 3, 224, 224), axes)}, {"logits": BATCH})


def tokens(batch: int, length: int) -> Any:
    return torch.ones(batch, length, dtype=torch.int64)


def resnet18(file: str) -> None:
    model = timm.create_model("resnet18.a1_in1k", pretrained=True)
    classifier(model, lambda x: model(x), BATCH | {2: "height", 3: "width"}).save(file, dynamo=False, opset=13)


def resnet50(file: str) -> None:
    model = timm.create_model("resnet50.a1_in1k", pretrained=True)
    classifier(model, lambda x: model(x)).save(file, dynamo=True)


def vit(file: str) -> None:
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    classifier(model, lambda x: model(x).logits).save(file, dynamo=True)


def distilbert_sst2(file: str) -> None:
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(repository)
    # With no padding in the example, the trace could leave the mask out.
    inputs = {"input_ids": (tokens(3, 8), SEQUENCE), "attention_mask": (tokens(3, 8).tril(5), SEQUENCE)}
    export = Export(model, lambda ids, mask: model(ids, attention_mask=mask).logits, inputs, {"logits": BATCH})
    export.save(file, dynamo=False, opset=17)


def whisper_encoder(file: str) -> None:
    model = transformers.WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    inputs = {"input_features": (torch.randn(1, 80, 3000), BATCH)}
    Export(model, lambda x: model(x)[0], inputs, {"last_hidden_state": BATCH}).save(file, dynamo=False)


def gpt2(file: str) -> None:
    """One graph for the prompt, whose past is empty, and for each later step."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    slots = [f"{layer}.{part}" for layer in range(6) for part in ("key", "value")]
    inputs = {
        "input_ids": (tokens(2, 3), SEQUENCE),
        "attention_mask": (tokens(2, 8), BATCH | {1: "total"}),
        "position_ids": (tokens(2, 3), SEQUENCE),
    }
    inputs |= {f"past_key_values.{slot}": (torch.zeros(2, 12, 5, 64), BATCH | {2: "past"}) for slot in slots}
    outputs = {"logits": SEQUENCE} | {f"present.{slot}": BATCH | {2: "total"} for slot in slots}

    def step(ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache).logits
        return logits, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    Export(model, step, inputs, outputs).save(file, dynamo=True)


if __name__ == "__main__":
    recipes = {each.__name__: each for each in (resnet18, resnet50, vit, distilbert_sst2, whisper_encoder, gpt2)}
    recipes[sys.argv[1].replace("-", "_")](sys.argv[2])
