"""A small long-tailed pool of drawn pictures: a few kinds are common, and most are rare."""

import colorsys
import io
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from PIL import Image, ImageDraw

SIDE = 224
FINE = 2 * SIDE  # drawn larger and shrunk, for smooth edges
COUNTS = (150, 110, 80, 50, 24, 14, 8, 6, *[3] * 6, *[2] * 10)  # pictures of each kind
RARE = 3  # a kind with this many pictures or fewer

Curve = Callable[[np.ndarray], np.ndarray]


def _polygon(sides: int) -> Curve:
    half = np.pi / sides
    return lambda angle: np.cos(half) / np.cos(angle % (2 * half) - half)


OUTLINES: dict[str, Curve] = {  # the radius at each angle
    "disc": np.ones_like,
    "square": _polygon(4),
    "triangle": _polygon(3),
    "star": lambda angle: 0.45 + 0.55 * np.abs(angle * 5 / np.pi % 2 - 1) ** 1.6,
    "flower": lambda angle: 0.55 + 0.45 * np.abs(np.cos(3 * angle)),
    "cog": lambda angle: 0.86 + 0.14 * np.sign(np.cos(10 * angle)),
}
PATTERNS: dict[str, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {  # where the lighter colour goes
    "plain": lambda x, y: np.zeros_like(x, bool),
    "striped": lambda x, y: np.sin(14 * x) > 0,
    "dotted": lambda x, y: np.cos(13 * x) + np.cos(13 * y) > 0.9,
    "checked": lambda x, y: np.sin(9 * x) * np.sin(9 * y) > 0,
}
KINDS = [f"{pattern} {outline}" for pattern, outline in itertools.product(PATTERNS, OUTLINES)]


def draw_pool(seed: int) -> Iterator[tuple[str, bytes]]:
    """Each picture's kind and its JPEG, shuffled. The seed also decides which kinds are rare."""
    random = np.random.default_rng(seed)
    for kind in random.permutation(np.repeat(random.permutation(KINDS), COUNTS)).tolist():
        buffer = io.BytesIO()
        draw(kind, random).save(buffer, "JPEG", quality=90)
        yield kind, buffer.getvalue()


def draw(kind: str, random: np.random.Generator) -> Image.Image:
    """Colour, size, place and turn vary within a kind."""
    pattern, outline = kind.split()
    radius, turn, hue = random.uniform(0.3, 0.42) * FINE, random.uniform(0, 2 * np.pi), random.random()
    centre = complex(*random.uniform(radius, FINE - radius, 2))
    angles = np.linspace(0, 2 * np.pi, 720)
    edge = centre + radius * OUTLINES[outline](angles) * np.exp(1j * (angles + turn))
    inside = Image.new("1", (FINE, FINE))
    ImageDraw.Draw(inside).polygon(list(zip(edge.real, edge.imag, strict=True)), fill=1)

    rows, columns = np.ogrid[:FINE, :FINE]
    place = ((columns + 1j * rows - centre) * np.exp(-1j * turn) / radius).astype(np.complex64)
    shades = np.array(inside) * (1 + PATTERNS[pattern](place.real, place.imag))
    palette = [_colour(random.random(), 0.93, 0.35), _colour(hue, 0.38, 0.65), _colour(hue, 0.74, 0.75)]
    return Image.fromarray(np.array(palette, np.uint8)[shades]).reduce(FINE // SIDE)


def _colour(hue: float, lightness: float, saturation: float) -> list[int]:
    return [round(255 * part) for part in colorsys.hls_to_rgb(hue, lightness, saturation)]
