"""The operators ImageDecoder and millrace.PreprocessImage, against Pillow and transformers."""

import io
import itertools
import json
import uuid
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers
from client import Array, Reply, Tensors
from PIL import Image, ImageOps
from text_case import TextCase, assert_near
from tiny_models import new_folder
from tiny_vision import picture, seen, vision_model

CLASSES = ["Beit", "Bit", "Blip", "ChineseCLIP", "CLIP", "ConvNext", "DeiT", "EfficientNet", "Levit", "MobileNetV1"]
CLASSES += ["MobileNetV2", "MobileViT", "PoolFormer", "Pvt", "Segformer", "Siglip", "ViT"]
OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("ConvNext", {"size": 32, "crop_pct": 0.875}),
    ("ConvNext", {"size": {"shortest_edge": 41}, "crop_pct": 1.2, "do_center_crop": True, "crop_size": 44}),
    ("Bit", {"size": {"shortest_edge": 36}, "crop_size": {"height": 31, "width": 47}}),
    ("CLIP", {"size": 30, "crop_size": 28, "do_normalize": None}),
    ("ViT", {"size": [20, 33], "image_mean": 0.3, "image_std": [1, 2, 3], "rescale_factor": 0.01}),
    ("ViT", {"size": {"shortest_edge": 30, "longest_edge": 40}}),
    ("ViT", {"size": {"max_height": 30, "max_width": 41}, "do_rescale": False}),
    ("ViT", {"do_resize": False}),
    ("Beit", {"size": 24, "do_center_crop": True, "crop_size": 21}),
    ("EfficientNet", {"size": 24, "rescale_offset": True, "include_top": False, "resample": 0}),
    ("Levit", {"size": {"height": 30, "width": 20}, "crop_size": 20}),
    ("MobileViT", {"size": 30, "crop_size": 26, "do_flip_channel_order": False, "do_normalize": True}),
    ("PoolFormer", {"size": {"height": 30, "width": 20}, "crop_size": 20}),
    ("PoolFormer", {"size": {"height": 30, "width": 30}, "crop_size": 20, "crop_pct": 0.95}),
    ("Siglip", {"size": 25}),
]
FILES = {"name": "files", "datatype": "BYTES", "shape": ["n"]}
PREPROCESS = {"op": "PreprocessImage", "domain": "millrace", "inputs": ["files"], "outputs": ["pixels"]}


def saved(image: Image.Image, form: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def noise(width: int, height: int, form: str = "PNG", orientation: int = 1) -> bytes:
    tags = Image.Exif()
    tags[274] = orientation
    samples = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    return saved(Image.fromarray(samples), form, exif=tags)


def listed(*files: bytes) -> Tensors:
    return {"files": np.array(files, object)}


def decoder(pixel_format: str = "RGB") -> bytes:
    node = {"op": "ImageDecoder", "inputs": ["file"], "outputs": ["y"], "attributes": {"pixel_format": pixel_format}}
    file = {"name": "file", "datatype": "UINT8", "shape": ["bytes"]}
    return json.dumps({"inputs": [file], "ops": [node], "outputs": ["y"]}).encode()


class PictureOperators(TextCase):
    def try_preprocessor(self, name: str, files: dict[str, Any]) -> Reply:
        program = json.dumps({"inputs": [FILES], "ops": [PREPROCESS], "outputs": ["pixels"]}).encode()
        return self.server.try_upload(name, program, {file: json.dumps(it).encode() for file, it in files.items()})

    def preprocessor(self, config: dict[str, Any]) -> str:
        self.try_preprocessor(name := uuid.uuid4().hex, {"preprocessor_config.json": config}).json()
        return name

    def assert_processed_as(self, kind: str, options: dict[str, Any], files: list[bytes]) -> None:
        config = {"image_processor_type": f"{kind}ImageProcessor"} | options
        processor = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(config)
        replies = self.server.send_together(self.preprocessor(config), [listed(file) for file in files])
        for file, reply in zip(files, replies, strict=True):
            image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
            want: Array = np.array(processor(image).pixel_values, np.float32)
            np.testing.assert_array_equal(reply.tensors()["pixels"], want, f"{image.size}", strict=True)

    def decode(self, model: str, file: bytes) -> Reply:
        return self.server.send(model, {"file": np.frombuffer(file, np.uint8)})

    def test_each_processor_has_the_defaults_of_transformers(self) -> None:
        for kind in CLASSES:
            with self.subTest(kind):
                self.assert_processed_as(kind, {}, [noise(31, 23)])

    def test_options_give_the_bits_of_transformers(self) -> None:
        for kind, options in OPTIONS:
            with self.subTest(kind=kind, options=options):
                self.assert_processed_as(kind, options, [noise(75, 50), noise(58, 19, orientation=6), noise(30, 30)])

    def test_each_filter_gives_the_bits_of_pillow(self) -> None:
        files = [noise(*size) for size in [(1, 1), (203, 97), (26, 9), (3, 401), (1001, 2)]]
        for resample in range(6):
            with self.subTest(resample):
                self.assert_processed_as("ViT", {"size": [37, 26], "resample": resample}, files)

    def test_a_program_goes_from_jpegs_to_classes(self) -> None:
        folder = vision_model("resnet")
        call = {"op": "Call", "domain": "millrace", "inputs": ["pixels"], "outputs": ["logits"]}
        ops = [
            PREPROCESS,
            call | {"attributes": {"model": self.push(folder)}},
            {"op": "ArgMax", "inputs": ["logits"], "outputs": ["class"], "attributes": {"axis": 1, "keepdims": 0}},
        ]
        path = new_folder() / "program.json"
        path.write_text(json.dumps({"inputs": [FILES], "ops": ops, "outputs": ["logits", "class"]}))
        path.with_name("preprocessor_config.json").write_bytes((folder / "preprocessor_config.json").read_bytes())
        files = [picture(0, form="JPEG"), picture(1, (40, 90), "JPEG"), picture(2)]
        want = np.concatenate([seen(folder, file).logits for file in files])

        requests = [listed(*files), listed(files[0][:-200]), listed(files[2])]
        three, damaged, one = self.server.send_together(self.push(path), requests)
        assert_near(three.tensors()["logits"], want)
        self.assertEqual(three.tensors()["class"].tolist(), want.argmax(1).tolist())
        assert_near(one.tensors()["logits"], want[2:])
        self.assert_refused(damaged, "picture 0: the JPEG picture is damaged or cut short")

    def test_a_processor_that_is_missing_or_not_implemented_is_refused_at_upload(self) -> None:
        self.assertIn("'preprocessor_config.json', which must be uploaded", self.try_preprocessor("no", {}).error()[2])
        for config, code, pattern in [
            ({"image_processor_type": "DetrImageProcessor"}, "unsupported_operator", "names DetrImageProcessor.* ViT"),
            ({"size": 224}, "unsupported_operator", "names no image_processor_type"),
            ({"feature_extractor_type": "ViTFeatureExtractor", "size": 0}, "invalid_program", "size cannot be 0"),
            ({"image_processor_type": "ViTImageProcessorFast", "image_std": 0}, "invalid_program", "not finite"),
        ]:
            with self.subTest(pattern):
                reply = self.try_preprocessor("no", {"preprocessor_config.json": config})
                self.assert_refused(reply, pattern, code=code)

    def test_the_decoder_gives_what_pillow_opens(self) -> None:
        # That is not turned by EXIF, but is by a TIFF's own tag.
        files = [noise(21, 13, form, orientation=6) for form in ("PNG", "TIFF", "WEBP")]
        models = {name: self.server.upload(decoder(name)) for name in ("RGB", "BGR", "Grayscale")}
        for file, name in itertools.product(files, models):
            want = np.atleast_3d(Image.open(io.BytesIO(file)).convert("L" if name == "Grayscale" else "RGB"))
            got = self.decode(models[name], file).tensors()["y"]
            np.testing.assert_array_equal(got, want[..., ::-1] if name == "BGR" else want, strict=True)

    def test_bad_files_are_refused_and_memory_is_charged_from_the_header(self) -> None:
        self.use_own_server("--memory-limit", "64MiB")
        decoding = self.server.upload(decoder())
        preprocessing = self.preprocessor({"image_processor_type": "ViTImageProcessor", "size": 8})
        # Without their pixels, these would be called damaged if they were decoded.
        vast, large = (saved(Image.new("1", (side, side)))[:100] for side in (10_001, 5_000))
        senders: list[Callable[[bytes], Reply]] = [
            lambda file: self.decode(decoding, file),
            lambda file: self.server.send(preprocessing, listed(file)),
        ]
        for send in senders:
            self.assert_refused(send(b""), "the file is empty")
            self.assert_refused(send(b"%PDF-1.7"), "the file is a PDF document")
            self.assert_refused(send(picture()[:200]), "the PNG picture is damaged or cut short")
            self.assert_refused(send(vast), "10001 x 10001 pixels, and the limit is 100 million", 413, "too_large")
            self.assert_refused(send(large), "memory", 413, "too_large")
            self.assertEqual(send(picture()).status, 200)
