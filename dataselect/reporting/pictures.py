"""Thumbnails and heat maps, as JPEGs inside the page."""

import base64
import io

import numpy as np
from PIL import Image

SIDE = 224  # pixels; about 10 kB each
HEAT_COLOURS = np.array([[110, 20, 150], [235, 40, 90], [255, 140, 10], [255, 240, 60]], np.float32)


def embedded(pixels: np.ndarray) -> str:
    """uint8 [height, width, 3] as a data URL. Nothing of the original file, such as its EXIF, comes along."""
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=72, optimize=True)
    return f"data:image/jpeg;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def with_heat(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """The picture lit where `heat`, a grid of any size from 0 to 1, is high, and dimmed where it is low."""
    grid = Image.fromarray(heat.astype(np.float32))
    level = np.asarray(grid.resize(pixels.shape[1::-1], Image.Resampling.BICUBIC)).clip(0, 1)
    stops = np.linspace(0, 1, len(HEAT_COLOURS))
    colour = np.stack([np.interp(level, stops, channel) for channel in HEAT_COLOURS.T], axis=-1)
    level = level[..., None]
    grey = pixels.mean(-1, keepdims=True)
    dimmed = 0.25 * grey + 0.55 * pixels
    lit = 0.15 * pixels + colour * (0.5 + 0.35 * grey / 255)  # shaded, so that texture shows through
    return (dimmed + np.minimum(3 * level, 1) * (lit - dimmed)).round().astype(np.uint8)
