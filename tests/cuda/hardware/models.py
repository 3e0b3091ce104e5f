"""BERT, ResNet-50 and ViT in plain PyTorch, with random weights."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

# mypy runs without PyTorch, so its classes are Any.
# mypy: allow-subclassing-any

Inputs = dict[str, Tensor]
SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
# A layer's parts, as a checkpoint names them.
BERT_NAMES = {
    **{part: f"attention.self.{part}" for part in ("query", "key", "value")},
    "output": "attention.output.dense",
    "first_norm": "attention.output.LayerNorm",
    "feed_forward.0": "intermediate.dense",
    "feed_forward.2": "output.dense",
    "second_norm": "output.LayerNorm",
}


def padded(texts: Sequence[Inputs], multiple: int = 1) -> Inputs:
    length = math.ceil(max(text["ids"].shape[1] for text in texts) / multiple) * multiple
    rows = {name: [text[name] for text in texts] for name in texts[0]}
    return {name: torch.cat([functional.pad(x, (0, length - x.shape[1])) for x in rows[name]]) for name in rows}


class Layer(nn.Module):
    def __init__(self, width: int, norm_first: bool) -> None:
        super().__init__()
        self.heads, self.norm_first = width // 64, norm_first
        self.query, self.key, self.value, self.output = (nn.Linear(width, width) for _ in range(4))
        self.feed_forward = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        self.first_norm, self.second_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        # By default each token would attend to all alike, and a slip in attention would hardly show.
        for part in self.query, self.key, self.value:
            nn.init.normal_(part.weight, std=width**-0.5)

    def attend(self, x: Tensor, mask: Tensor | None) -> Tensor:
        batch, length, _ = x.shape
        parts = (part(x).view(batch, length, self.heads, 64) for part in (self.query, self.key, self.value))
        mixed = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in parts), attn_mask=mask)
        return self.output(mixed.transpose(1, 2).reshape(batch, length, self.heads * 64))

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        if self.norm_first:
            x = x + self.attend(self.first_norm(x), mask)
            return x + self.feed_forward(self.second_norm(x))
        x = self.first_norm(x + self.attend(x, mask))
        return self.second_norm(x + self.feed_forward(x))


class Bert(nn.Module):
    def __init__(self, tiny: bool) -> None:
        super().__init__()
        self.vocabulary, width, depth = (100, 128, 1) if tiny else (30522, 768, 12)
        self.words, self.positions = nn.Embedding(self.vocabulary, width), nn.Embedding(512, width)
        self.norm, self.pooler = nn.LayerNorm(width), nn.Linear(width, width)
        self.layers = nn.ModuleList(Layer(width, norm_first=False) for _ in range(depth))

    def example(self, lengths: Sequence[int]) -> Inputs:
        def text(length: int) -> Inputs:
            ids = torch.randint(len(SPECIAL_TOKENS), self.vocabulary, (1, length))
            ids[0, 0], ids[0, -1] = SPECIAL_TOKENS.index("[CLS]"), SPECIAL_TOKENS.index("[SEP]")
            return {"ids": ids, "mask": torch.ones_like(ids)}

        return padded([text(length) for length in lengths])

    def hidden(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        x = self.norm(self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device)))
        penalty = None if mask is None else (1 - mask[:, None, None, :].to(x.dtype)) * torch.finfo(x.dtype).min
        for layer in self.layers:
            x = layer(x, penalty)
        return x

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        return torch.tanh(self.pooler(self.hidden(ids, mask)[:, 0]))


class Embedder(Bert):
    """The mean of the tokens, scaled to a length of 1. Each word of a text is a token."""

    def __init__(self, tiny: bool) -> None:
        super().__init__(tiny)
        self.tokens = SPECIAL_TOKENS + [f"w{number}" for number in range(len(SPECIAL_TOKENS), self.vocabulary)]

    def texts(self, inputs: Inputs) -> list[str]:
        rows = inputs["ids"].tolist()
        return [" ".join(self.tokens[number] for number in row if number >= len(SPECIAL_TOKENS)) for row in rows]

    def checkpoint(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        width = self.words.embedding_dim
        config = {
            "model_type": "bert",
            "architectures": ["BertModel"],
            "vocab_size": self.vocabulary,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_hidden_layers": len(self.layers),
            "num_attention_heads": width // 64,
            "layer_norm_eps": self.norm.eps,
        }
        parts = {"embeddings.word_embeddings": self.words, "embeddings.position_embeddings": self.positions}
        parts["embeddings.LayerNorm"] = self.norm
        for number, layer in enumerate(self.layers):
            parts |= {f"encoder.layer.{number}.{name}": layer.get_submodule(own) for own, name in BERT_NAMES.items()}
        tensors = {f"{name}.{kind}": x for name, part in parts.items() for kind, x in part.state_dict().items()}
        return config, tensors | {"embeddings.token_type_embeddings.weight": torch.zeros(2, width)}

    def forward(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        x = self.hidden(ids, mask).float()
        return functional.normalize((x if mask is None else x * mask[..., None]).sum(1))


class ImageModel(nn.Module):
    def __init__(self, tiny: bool) -> None:
        super().__init__()
        self.side = 32 if tiny else 224

    def example(self, lengths: Sequence[int]) -> Inputs:
        return {"image": torch.randn(len(lengths), 3, self.side, self.side)}


class Vit(ImageModel):
    def __init__(self, tiny: bool) -> None:
        super().__init__(tiny)
        width, depth = (128, 1) if tiny else (768, 12)
        self.patches = nn.Conv2d(3, width, 16, stride=16)
        self.token = nn.Parameter(torch.randn(1, 1, width))
        self.positions = nn.Parameter(torch.randn(1, (self.side // 16) ** 2 + 1, width))
        self.layers = nn.Sequential(*(Layer(width, norm_first=True) for _ in range(depth)), nn.LayerNorm(width))
        self.classifier = nn.Linear(width, 1000)

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patches(image).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.expand(image.shape[0], -1, -1), patches], 1) + self.positions
        return self.classifier(self.layers(x)[:, 0])


def convolution(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Module:
    layer, norm = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    # This scale keeps the input's effect alive through fifty layers, and within FP16's range.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    nn.init.normal_(norm.bias, std=0.05)
    return nn.Sequential(layer, norm)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            convolution(inputs, width, 1),
            nn.ReLU(inplace=True),
            convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity() if inputs == 4 * width else convolution(inputs, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return self.body(x).add_(self.shortcut(x)).relu_()


class ResNet50(ImageModel):
    def __init__(self, tiny: bool) -> None:
        super().__init__(tiny)
        channels, depths = (8, [1, 1]) if tiny else (64, [3, 4, 6, 3])
        layers = [convolution(3, channels, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
        for stage, width in enumerate([channels << stage for stage in range(len(depths))]):
            for block in range(depths[stage]):
                layers.append(Bottleneck(channels, width, 2 if stage and not block else 1))
                channels = 4 * width
        self.layers = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image)


MODELS: dict[str, type[nn.Module]] = {"bert": Bert, "embedder": Embedder, "resnet50": ResNet50, "vit": Vit}
