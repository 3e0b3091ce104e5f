"""Writes a made-up photograph: `export_photo.py WIDTH HEIGHT FILE`."""

import sys

import numpy as np
from PIL import Image


def main(width: int, height: int, file: str) -> None:
    """Like a real one, it has some detail at every scale, so it takes about as many bytes and as long to decode."""
    random, pixels = np.random.default_rng(0), np.full((height, width, 3), 128, np.float32)
    for octave in range(width.bit_length() - 1):
        size = ((height >> octave) + 1, (width >> octave) + 1)
        noise = random.standard_normal((*size, 1), np.float32) + 0.4 * random.standard_normal((*size, 3), np.float32)
        for channel in range(3):
            layer = Image.fromarray(noise[..., channel]).resize((width, height), Image.Resampling.BICUBIC)
            pixels[..., channel] += (3 + 2 * octave) * np.asarray(layer)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
