"""Fills a folder with pictures of many kinds. Beside each, NAME.rgb has its upright pixels, as Pillow sees them."""

import io
import struct
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, PngImagePlugin

WIDTH, HEIGHT = 45, 35
RANDOM = np.random.default_rng(0)
COLOR = Image.fromarray(RANDOM.integers(0, 256, (5, 6, 3), np.uint8)).resize((WIDTH, HEIGHT))
# With a gradient as the last channel, which is alpha or black ink.
FOUR = [*COLOR.split(), Image.linear_gradient("L").resize(COLOR.size)]
MODES = {mode: COLOR.convert(mode) for mode in ("1", "L", "P", "RGB")} | {
    "LA": Image.merge("LA", FOUR[2:]),
    "RGBA": Image.merge("RGBA", FOUR),
    "CMYK": Image.merge("CMYK", FOUR),
}


def saved(image: Image.Image, form: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, form, **options)
    return file.getvalue()


def turn(orientation: int) -> Image.Exif:
    tags = Image.Exif()
    tags[274] = orientation
    return tags


def png_chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def wide(mode: str, order: str = ">") -> Any:
    """Samples of 16 bits, whose high bytes are the picture's."""
    high = np.atleast_3d(MODES[mode]).astype(np.uint16)
    return (high << 8 | RANDOM.integers(0, 256, high.shape, np.uint16)).astype(f"{order}u2")


def wide_png(mode: str, color_type: int) -> bytes:
    header = png_chunk(b"IHDR", struct.pack(">IIBBBBB", WIDTH, HEIGHT, 16, color_type, 0, 0, 0))
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in wide(mode)))
    return b"\x89PNG\r\n\x1a\n" + header + png_chunk(b"IDAT", rows) + png_chunk(b"IEND", b"")


def tiff(order: str, chunks: list[bytes], tags: dict[int, list[int]]) -> bytes:
    """For the layouts that Pillow reads and does not write. The chunks are tiles if the tags give a tile's width."""
    data, lens = b"".join(chunks), [len(chunk) for chunk in chunks]
    places = [[8 + sum(lens[:index]) for index in range(len(lens))], lens]
    tags = (
        {256: [WIDTH], 257: [HEIGHT]} | tags | dict(zip((324, 325) if 322 in tags else (273, 279), places, strict=True))
    )
    entries = b""
    for tag, values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values).ljust(4, b"\0")
        if len(packed) > 4:
            packed, data = struct.pack(f"{order}I", 8 + len(data)), data + packed
        entries += struct.pack(f"{order}HHI", tag, 3, len(values)) + packed
    header = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(data))
    return header + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def jpegs() -> Iterator[tuple[str, bytes]]:
    for mode in "L", "RGB", "CMYK":
        yield mode, saved(MODES[mode], "JPEG")
        yield f"{mode}-progressive", saved(MODES[mode], "JPEG", progressive=True)
    for subsampling in 0, 1:
        yield f"subsampling-{subsampling}", saved(COLOR, "JPEG", subsampling=subsampling, restart_marker_blocks=3)
    for orientation in range(2, 9):
        yield f"turned-{orientation}", saved(COLOR, "JPEG", exif=turn(orientation))
    yield "turned-by-xmp", saved(COLOR, "JPEG", xmp=b'<rdf:Description tiff:Orientation="8"/>')
    yield "not-ycbcr", saved(COLOR, "JPEG", keep_rgb=True)
    yield "with-a-second-picture", saved(COLOR, "MPO", save_all=True, append_images=[MODES["L"]])
    plain, cmyk = saved(COLOR, "JPEG"), saved(MODES["CMYK"], "JPEG")
    transform = cmyk.index(b"Adobe") + 11
    yield "ycck", cmyk[:transform] + b"\2" + cmyk[transform + 1 :]
    yield "with-a-video-after-it", plain + b"\0\0\0\x18ftypmp42" + RANDOM.bytes(300)
    yield "stray-bytes", plain.replace(b"\xff\xc0", b"\0\0\0\0\0\xff\xc0", 1)
    yield "padded-scan", plain[:-2] + bytes(40) + plain[-2:]
    yield "webcam-without-tables", plain[: plain.index(b"\xff\xc4")] + plain[plain.index(b"\xff\xda") :]


def pngs() -> Iterator[tuple[str, bytes]]:
    for mode in "1", "L", "LA", "P", "RGB", "RGBA":
        yield mode, saved(MODES[mode], "PNG")
    for mode, color_type in ("L", 0), ("RGB", 2), ("LA", 4), ("RGBA", 6):
        yield f"{mode}-16", wide_png(mode, color_type)
    yield "transparent-palette", saved(COLOR.quantize(13), "PNG", bits=4, transparency=2)
    yield "turned", saved(COLOR, "PNG", exif=turn(6))
    plain, texts = saved(COLOR, "PNG"), PngImagePlugin.PngInfo()
    yield "turned-at-its-end", plain[:-12] + png_chunk(b"eXIf", turn(5).tobytes()[6:]) + plain[-12:]
    texts.add_itxt("XML:com.adobe.xmp", "<tiff:Orientation>3</tiff:Orientation>")
    yield "turned-by-xmp", saved(COLOR, "PNG", pnginfo=texts)
    yield "animated", saved(COLOR, "PNG", save_all=True, append_images=[ImageOps.flip(COLOR)])


def tiffs() -> Iterator[tuple[str, bytes]]:
    for mode, image in MODES.items():
        for compression in "raw", "tiff_lzw", "packbits", "tiff_adobe_deflate":
            yield f"{mode}-{compression}", saved(image, "TIFF", compression=compression, strip_size=700)
    for mode in "L", "RGB", "CMYK", "YCbCr":
        yield f"{mode}-jpeg", saved(COLOR.convert(mode), "TIFF", compression="jpeg", strip_size=2500)
    page = COLOR.resize((2700, 9)).convert("1", dither=Image.Dither.NONE)
    page.paste(MODES["1"])
    for name, tags in ("tiff_ccitt", {}), ("group3", {}), ("group3", {292: 1}), ("group3", {292: 5}), ("group4", {}):
        for more in {}, {262: 0, 266: 2}:
            label = "-".join(map(str, [name, *(tags | more).values()]))
            yield label, saved(page, "TIFF", compression=name, tiffinfo=tags | more, strip_size=1500)
    yield "predicted", saved(MODES["RGBA"], "TIFF", compression="tiff_lzw", tiffinfo={317: 2})
    yield "turned", saved(COLOR, "TIFF", tiffinfo={274: 6})
    yield "big", saved(COLOR, "TIFF", big_tiff=True)
    yield "pages", saved(COLOR, "TIFF", save_all=True, append_images=[MODES["L"]])
    rgb = {258: [8] * 3, 262: [2], 277: [3]}
    yield "L-16", tiff("<", [wide("L", "<").tobytes()], {258: [16], 262: [1]})
    yield "RGB-16", tiff(">", [wide("RGB").tobytes()], rgb | {258: [16] * 3})
    yield "planes", tiff(">", [plane.tobytes() for plane in COLOR.split()], rgb | {284: [2]})
    yield "premultiplied", tiff("<", [MODES["RGBA"].tobytes()], {258: [8] * 4, 262: [2], 277: [4], 338: [1]})
    yield "white-is-zero-4", tiff("<", [RANDOM.bytes(23 * HEIGHT)], {258: [4], 262: [0]})
    boxes = [(x, y, x + 32, y + 16) for y in (0, 16, 32) for x in (0, 32)]
    for planes, layout in ([COLOR], 1), (COLOR.split(), 2):
        tiles = [zlib.compress(plane.crop(box).tobytes()) for plane in planes for box in boxes]
        yield f"tiles-{layout}", tiff("<", tiles, rgb | {259: [8], 284: [layout], 322: [32], 323: [16]})


def files() -> Iterator[tuple[str, bytes]]:
    for extension, group in ("jpeg", jpegs), ("png", pngs), ("tiff", tiffs):
        yield from ((f"{name}.{extension}", file) for name, file in group())
    for form, modes in ("BMP", "1 L P RGB RGBA"), ("GIF", "L P"), ("PPM", "1 L RGB"), ("WEBP", "RGB RGBA"):
        yield from ((f"{mode}.{form.lower()}", saved(MODES[mode], form)) for mode in modes.split())
    frames: dict[str, Any] = {"save_all": True, "append_images": [ImageOps.flip(COLOR)]}
    yield "animated.gif", saved(COLOR, "GIF", **frames)
    yield "transparent.gif", saved(MODES["P"], "GIF", transparency=MODES["P"].getpixel((9, 9)))
    yield "animated.webp", saved(COLOR, "WEBP", **frames)
    yield "lossless.webp", saved(MODES["RGBA"], "WEBP", lossless=True)
    yield "turned.webp", saved(COLOR, "WEBP", exif=turn(8))


def upright(file: bytes) -> bytes:
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
    if image.mode == "I;16":  # Pillow would clip it to white
        image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
    return bytes(image.convert("RGB").tobytes())


def large() -> Iterator[tuple[str, bytes]]:
    """Pictures whose memory is well above a decoder's fixed allowance, and files that take much for their pixels."""
    cases: list[tuple[str, str, str, dict[str, Any]]] = [
        ("baseline", "JPEG", "RGB", {}),
        ("progressive", "JPEG", "CMYK", {"progressive": True}),
        ("alpha", "PNG", "RGBA", {}),
        ("palette", "GIF", "P", {}),
        ("palette", "TIFF", "P", {"compression": "tiff_lzw", "strip_size": 1 << 30}),
        ("jpeg", "TIFF", "RGB", {"compression": "jpeg", "strip_size": 1 << 30}),
    ]
    for name, form, mode, options in cases:
        yield f"{name}.{form.lower()}", saved(MODES[mode].resize((1000, 700), 0), form, **options)
    yield "wide.jpeg", saved(COLOR.resize((30_000, 2)), "JPEG")
    yield "wide.png", saved(MODES["RGBA"].resize((300_000, 2), 0), "PNG")
    yield "strips.tiff", saved(MODES["L"].resize((1, 30_000)), "TIFF", tiffinfo={278: 1})
    plain = saved(COLOR, "JPEG")
    yield "segments.jpeg", plain[:2] + b"\xff\xe2\0\x11ICC_PROFILE\0\1\1x" * 70_000 + plain[2:]


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for name, file in files():
        (folder / name).write_bytes(file)
        (folder / f"{name}.rgb").write_bytes(upright(file))
    (folder / "large").mkdir()
    for name, file in large():
        (folder / "large" / name).write_bytes(file)
    plain = saved(COLOR, "PNG")
    (folder / "large/texts.bomb").write_bytes(plain[:33] + png_chunk(b"tEXt", b"a\0b") * 100_000 + plain[33:])
