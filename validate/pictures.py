"""Pictures for vision models, drawn here so that none need be shipped."""

import base64
import io

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
RED = (220, 30, 30)


def picture(width: int, height: int) -> Pixels:
    """Waves of several lengths in each colour, so that no two patches are alike."""
    random = np.random.default_rng(0)
    (rows, columns) = np.mgrid[:height, :width]
    speeds = random.normal(0, 0.03, (2, 3, 4))
    starts = random.uniform(0, 6, (3, 4))
    waves = np.sin(rows[..., None, None] * speeds[0] + columns[..., None, None] * speeds[1] + starts)
    pixels: Pixels = (127.5 + 127 * waves.mean(axis=-1)).astype(np.uint8)
    return pixels


def shapes(width: int, height: int, colour: tuple[int, int, int] = RED) -> Pixels:
    """What a model can describe: a large disc of that colour on white, and a small black square."""
    rows, columns = np.mgrid[:height, :width]
    pixels = np.full((height, width, 3), 255, np.uint8)
    size = min(width, height)
    pixels[(rows - height / 2) ** 2 + (columns - width / 2) ** 2 < (size / 3) ** 2] = colour
    pixels[size // 20 : size // 6, size // 20 : size // 6] = 0
    return pixels


def as_base64(pixels: Pixels) -> str:
    """A PNG file, as clients send it."""
    from PIL import Image

    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()
