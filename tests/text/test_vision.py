"""Models that take pictures, against transformers."""

# mypy runs without PyTorch, so its classes are Any.
# mypy: allow-subclassing-any

import base64
import io
import json
import shutil
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from client import Reply, assert_close
from huggingface_hub import InferenceClient
from PIL import Image
from safetensors.torch import save_file
from text_case import TextCase, assert_near, unit
from tiny_models import classifier, edit, new_folder
from tiny_vision import LABELS, classes, loaded, picture, seen, vision_model

PICTURE = picture()
# Each is a family, its type of weights, changes to its configuration, and sizes of picture.
NETWORKS: list[tuple[str, Any, dict[str, Any], list[tuple[int, int]]]] = [
    ("vit", torch.float32, {"pooler_output_size": 5, "pooler_act": "relu"}, [(32, 32)]),
    ("vit", torch.bfloat16, {"image_size": [20, 33], "patch_size": [4, 8], "qkv_bias": False}, [(20, 33)]),
    ("vit", torch.float16, {"num_channels": 1, "head_dim": 12, "layer_norm_eps": 0.1}, [(32, 32)]),
    ("resnet", torch.float32, {}, [(40, 40), (33, 57)]),
    ("resnet", torch.float16, {"layer_type": "basic", "embedding_size": 16, "hidden_act": "silu"}, [(40, 40)]),
    ("resnet", torch.bfloat16, {"downsample_in_first_stage": True, "downsample_in_bottleneck": True}, [(70, 65)]),
    ("dinov2", torch.float32, {}, [(56, 56), (32, 32), (8, 99)]),
    ("dinov2", torch.bfloat16, {"use_swiglu_ffn": True, "mlp_ratio": 3, "qkv_bias": False}, [(24, 40)]),
]


def b64(file: bytes) -> str:
    return base64.b64encode(file).decode()


class Exported(torch.nn.Module):
    def __init__(self, network: Any, output: str) -> None:
        super().__init__()
        self.network, self.output = network, output

    def forward(self, pixels: Any) -> Any:
        return self.network(pixels.float())[self.output]


def exported(folder: Path, output: str, side: int, name: str = "pixel_values", dtype: Any = torch.float32) -> Path:
    """The path of an ONNX file, with the checkpoint's descriptions a folder above it."""
    copy = Path(shutil.copytree(folder, new_folder(), dirs_exist_ok=True))
    (copy / "model.safetensors").unlink()
    (copy / "onnx").mkdir()
    network, sample = Exported(loaded(folder, output == "logits"), output), torch.zeros(1, 3, side, side, dtype=dtype)
    with warnings.catch_warnings(action="ignore"):
        path = copy / "onnx/model.onnx"
        torch.onnx.export(network.eval(), (sample,), path, input_names=[name], output_names=[output], dynamo=False)
    return path


class Vision(TextCase):
    def send(self, model: str, file: bytes) -> Reply:
        return self.call("POST", f"/v1/models/{model}/predict", file)

    def test_every_network_gives_the_tensors_of_transformers(self) -> None:
        for family, dtype, config, sizes in NETWORKS:
            for classifies in True, False:
                with self.subTest(family=family, config=config, classifies=classifies):
                    folder = vision_model(family, classifies, dtype, **config)
                    (folder / "preprocessor_config.json").unlink()
                    model, network = self.push(folder), loaded(folder, classifies)
                    batches = [torch.randn(2, config.get("num_channels", 3), *size) for size in sizes]
                    replies = self.server.send_together(model, [{"pixel_values": it.numpy()} for it in batches])
                    for pixels, reply in zip(batches, replies, strict=True):
                        want, got = network(pixels), reply.tensors()
                        self.assertEqual(list(got), list(want))
                        for name in want:
                            assert_close(got[name], want[name].detach().numpy(), 2e-5, name)

    def test_each_layer_is_a_few_fused_steps(self) -> None:
        def steps(family: str) -> Counter[str]:
            return Counter(step["op"] for step in self.server.plan(self.push(vision_model(family)))["steps"])

        # The one transpose puts the picture's channels last.
        self.assertEqual(steps("resnet"), Counter(Transpose=1, Conv=16, MaxPool=1, GlobalAveragePool=1, MatMul=1))
        tokens = Counter(Transpose=1, Conv=1, Expand=1, Concat=1, Add=1)
        self.assertEqual(steps("vit"), tokens + Counter(LayerNormalization=5, MatMul=13, Attention=2, Gather=2))

    def test_a_saved_state_dict_has_other_names(self) -> None:
        for family, config in ("vit", {}), ("dinov2", {"use_swiglu_ffn": True}):
            with self.subTest(family):
                folder = vision_model(family, **config)
                want, state = classes(folder, PICTURE), loaded(folder).state_dict()
                self.assertTrue(any("q_proj" in name for name in state))
                save_file({name: values.clone() for name, values in state.items()}, folder / "model.safetensors")
                self.assert_scored_alike(self.send(self.push(folder), PICTURE).json(), want)

    def test_a_picture_gets_the_classes_of_the_pipeline(self) -> None:
        for family in "vit", "resnet", "dinov2":
            with self.subTest(family):
                model = self.push(folder := vision_model(family))
                self.assertEqual([self.version(model)[key] for key in ("task", "takes")], ["classify", "picture"])
                for file in PICTURE, picture(1, (21, 90), "BMP"):
                    self.assert_scored_alike(self.send(model, file).json(), classes(folder, file))

    def test_parameters_lists_and_the_hubs_client(self) -> None:
        model = self.push(folder := vision_model("vit"))
        client = InferenceClient(f"http://{self.server.address}/v1/models/{model}/predict")
        for options in {}, {"top_k": 2}, {"top_k": 99, "function_to_apply": "sigmoid"}:
            got = [{"label": it.label, "score": it.score} for it in client.image_classification(PICTURE, **options)]
            self.assert_scored_alike(got, classes(folder, PICTURE, **options))

        files = [picture(seed, (30 + seed, 44)) for seed in range(3)]
        written = [b64(files[0]), f"data:image/png;base64,{b64(files[1])}", base64.encodebytes(files[2]).decode()]
        self.assertEqual(self.predict(model, written), [self.send(model, file).json() for file in files])

    def test_a_picture_that_is_not_resized_must_fit(self) -> None:
        edit((folder := vision_model("vit")) / "preprocessor_config.json", do_resize=False)
        model, fitting = self.push(folder), picture(size=(32, 32))
        self.assert_scored_alike(self.send(model, fitting).json(), classes(folder, fitting))
        self.assert_refused(self.send(model, PICTURE), r"\[1, 3, 50, 75\], but .* takes \[any, 3, 32, 32\]")

    def test_the_memory_of_pixels_is_bounded(self) -> None:
        self.use_own_server("--threads", "2", "--memory-limit", "16MiB")
        folder = vision_model("vit", image_size=128, patch_size=32)
        edit(folder / "preprocessor_config.json", size=128)
        model, tiny = self.push(folder, max_batch_requests=4), picture(size=(3, 2))
        # Their pixels would take 28 MiB together.
        self.assertEqual(self.predict(model, [b64(tiny)] * 150), [self.send(model, tiny).json()] * 150)
        large = io.BytesIO()
        Image.new("RGB", (3000, 3000)).save(large, "PNG")
        self.assert_refused(self.send(model, large.getvalue()), "pixels.*--memory-limit", 413, "too_large")

    def test_quantised_weights_are_smaller_and_give_nearly_the_same(self) -> None:
        for family, config in ("dinov2", {"hidden_size": 64}), ("resnet", {"hidden_sizes": [16, 256, 256]}):
            with self.subTest(family):
                folder = vision_model(family, classifies=False, **config)
                models = [self.push(folder, quantize=quantize) for quantize in ("none", "int8")]
                want, got = (np.array(self.send(model, PICTURE).json()) for model in models)
                assert_close(got, want, 0.1, "the embedding")
                whole, narrow = (self.server.plan(model)["memory"]["weights_bytes"] for model in models)
                self.assertLess(narrow, 0.9 * whole)

    def test_labels_may_come_from_a_file(self) -> None:
        path = exported(folder := vision_model("resnet"), "logits", 40)
        files = {
            "preprocessor_config.json": (folder / "preprocessor_config.json").read_bytes(),
            "labels.txt": "\r\n".join([*LABELS, ""]).encode("utf-8-sig"),
        }
        self.server.try_upload("listed", path.read_bytes(), files).json()
        self.assert_scored_alike(self.send("listed", PICTURE).json(), classes(folder, PICTURE))

    def test_a_bare_model_embeds_as_its_publisher_pools(self) -> None:
        for family in "vit", "resnet", "dinov2":
            with self.subTest(family):
                model = self.push(folder := vision_model(family, classifies=False))
                want = seen(folder, PICTURE, classifies=False).pooler_output.flatten(1).numpy()
                assert_near(self.send(model, PICTURE).json(), want)
                assert_near(self.predict(model, [b64(PICTURE)] * 2, dimensions=3), unit(want[[0, 0], :3]))

    def test_settings_choose_another_embedding(self) -> None:
        hidden = seen(folder := vision_model("vit"), PICTURE, classifies=False).last_hidden_state.numpy()
        assert_near(self.send(self.push(folder, task="embed"), PICTURE).json(), hidden[:, 0])
        assert_near(self.send(self.push(folder, pooling="mean", normalize=True), PICTURE).json(), unit(hidden.mean(1)))
        hidden = seen(folder := vision_model("resnet"), PICTURE, classifies=False).last_hidden_state.numpy()
        assert_near(self.send(self.push(folder, pooling="max"), PICTURE).json(), hidden.max((2, 3)))
        self.assert_push_refused(folder, "pooling must be mean or max", pooling="cls")
        self.assert_push_refused(folder, "cannot tag", task="tag")
        self.assert_push_refused(folder, "truncate .* for text, and the model takes pictures", truncate=True)

    def test_an_onnx_file_takes_pictures_as_its_checkpoint_does(self) -> None:
        folder = vision_model("resnet")
        want = classes(folder, PICTURE)
        self.assert_scored_alike(self.send(self.push(exported(folder, "logits", 40, "input")), PICTURE).json(), want)
        narrow = self.send(self.push(exported(folder, "logits", 40, dtype=torch.float16)), PICTURE).json()
        assert_close(np.array([it["score"] for it in narrow]), np.array([it["score"] for it in want]), 0.02, "FP16")
        pooled = seen(folder, PICTURE, classifies=False).pooler_output.flatten(1).numpy()
        assert_near(self.send(self.push(exported(folder, "last_hidden_state", 40)), PICTURE).json(), pooled)

    def test_an_onnx_file_that_cannot_take_pictures_still_takes_tensors(self) -> None:
        folder = vision_model("resnet")
        misfit, detector, unknown = (
            exported(folder, "logits", 48),
            exported(folder, "logits", 40),
            exported(folder, "last_hidden_state", 40),
        )
        edit(detector.parents[1] / "config.json", architectures=["DetrForObjectDetection"])
        edit(unknown.parents[1] / "config.json", model_type="convnext")
        for path, side, pattern in [
            (misfit, 48, r"pixels of shape \[1, 3, 40, 40\], but the input 'pixel_values' takes \[1, 3, 48, 48\]"),
            (detector, 40, "do not say what it does with pictures"),
            (unknown, 40, "pooled"),
        ]:
            with self.subTest(pattern):
                model = self.push(path)
                self.assertIsNone(self.version(model)["takes"])
                self.assert_refused(self.send(model, PICTURE), pattern)
                self.assertEqual(len(self.server.infer(model, {"pixel_values": np.ones((1, 3, side, side), "f")})), 1)

    def test_a_configuration_that_cannot_be_followed_is_named(self) -> None:
        changes: Any
        for family, changes, pattern in [
            ("resnet", {"layer_type": "inverted"}, "'layer_type' is \"inverted\""),
            ("resnet", {"depths": [1, 0, 1]}, "'depths'"),
            ("resnet", {"depths": [1, 3, 1]}, "no tensor 'encoder.stages.1.layers.2"),
            ("vit", {"patch_size": 64}, "'patch_size'"),
            ("vit", {"image_size": [32]}, "'image_size'"),
            ("vit", {"image_size": 40}, "position_embeddings' has shape"),
            ("dinov2", {"mlp_ratio": 1e30}, "'mlp_ratio'"),
            ("dinov2", {"architectures": ["Dinov2Backbone"]}, "'architectures'"),
        ]:
            with self.subTest(pattern):
                edit((folder := vision_model(family)) / "config.json", **changes)
                self.assert_push_refused(folder, pattern)

    def test_bad_requests_are_named(self) -> None:
        model, embedder = self.push(vision_model("vit")), self.push(vision_model("vit", classifies=False))
        vast = io.BytesIO()
        Image.new("1", (10_001, 10_000)).save(vast, "PNG")
        self.assert_refused(self.send(model, vast.getvalue()), "pixels", 413, "too_large")
        route = f"/v1/models/{model}/predict"
        form = self.server.exchange("POST", route, [(b"--x--", {"Content-Type": "multipart/form-data; boundary=x"})])
        for reply, pattern in [
            (self.send(model, b""), "empty"),
            (self.send(model, PICTURE[: len(PICTURE) // 2]), "damaged"),
            (self.send(model, b"@cat.jpg"), "the body: .*JPEG"),
            (self.try_predict(model, [b64(PICTURE), b64(PICTURE[:60])]), r"inputs\[1\]: .*damaged"),
            (self.try_predict(model, "What is this?"), "inputs: .*base64"),
            (self.try_predict(model, f"http://{self.server.address}/cat.png"), "URL"),
            (self.try_predict(model, []), "from 1 to 2048"),
            (self.try_predict(model, b64(PICTURE), truncate=True), "truncate: .* it takes function_to_apply, top_k"),
            (self.send(model, json.dumps({"image": b64(PICTURE)}).encode()), "inputs"),
            (form[0], "--data-binary"),
            (self.try_embed(embedder), f"takes pictures; ask it at POST /v1/models/{embedder}/predict"),
            (self.call("POST", f"/v1/models/{model}/tokenize", {"text": "mill"}), "takes pictures"),
            (self.send(self.push(classifier("no", "yes")), PICTURE), "not text"),
        ]:
            with self.subTest(pattern):
                self.assert_refused(reply, pattern)
