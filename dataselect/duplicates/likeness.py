"""Whether two thumbnails show the same picture: once aligned, they must agree in every region."""

import numpy as np

from dataselect.duplicates.alignment import align, blurred, in_common, shared
from dataselect.duplicates.thumbnails import FINE, Thumbnails
from dataselect.graph.classes import blocks

THRESHOLD = 0.88  # the likeness from which two images are copies
LEAST_OVERLAP = 0.7  # of each image's width and height
COARSE_MATCH = 0.85  # spares the fine thumbnails most pairs
NOISE = 2.0  # in squared grey levels: what rounding and compression leave in a flat region
REGION = FINE // 4
REGIONS = np.array(  # averages over each span of REGION pixels, half a region apart
    [np.roll(np.arange(FINE) < REGION, start) / REGION for start in range(0, FINE - REGION + 1, REGION // 2)],
    np.float32,
)
COARSE_BLOCK, FINE_BLOCK = 2048, 64


def likeness(thumbnails: Thumbnails, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Per pair of rows, float32 up to 1. It is 0 where they cannot be aligned or their colours differ."""
    pairs, found = np.sort(np.stack([first, second], 1)), np.zeros(len(first), np.float32)
    # Stripes and borders can mislead one alignment, but seldom also one that starts from the other image.
    for ordered, wide in ((pairs, True), (pairs[:, ::-1], False)):
        for block in blocks(np.flatnonzero(found < THRESHOLD), COARSE_BLOCK):
            warps, match = _roughly_aligned(thumbnails, ordered[block], wide)
            close = np.flatnonzero(match >= COARSE_MATCH)
            close = close[_colours_agree(thumbnails, ordered[block[close]], warps[close], slack=2)]
            for near in blocks(close, FINE_BLOCK):
                rows = block[near]
                found[rows] = np.maximum(found[rows], _compared(thumbnails, ordered[rows], warps[near]))
    return found


def _roughly_aligned(thumbnails: Thumbnails, pairs: np.ndarray, wide: bool) -> tuple[np.ndarray, np.ndarray]:
    """A `wide` search starts from blurred images, and so reaches further."""
    first, second = (thumbnails.coarse[rows, 0].astype(np.float32) for rows in pairs.T)
    warps = np.tile([1.0, 0.0], (len(pairs), 2, 1))
    if wide:
        align(blurred(first, 1), blurred(second, 1), warps, 5)
    return warps, align(first, second, warps, 5 if wide else 8)


def _softness(thumbnails: Thumbnails, pairs: np.ndarray) -> np.ndarray:
    """Passes of blur. Tiny images get more, since their compression shows in a thumbnail."""
    return 1 + FINE**2 // np.maximum(thumbnails.sizes[pairs, :2].min((1, 2)), 12) ** 2


def _compared(thumbnails: Thumbnails, pairs: np.ndarray, warps: np.ndarray) -> np.ndarray:
    softness = _softness(thumbnails, pairs)
    first, second = (thumbnails.fine[rows].astype(np.float32) for rows in pairs.T)
    align(blurred(first, softness + 1), blurred(second, softness + 1), warps, 8)
    first, second = in_common(first, second, warps)
    contrast = np.minimum(first.std((1, 2)), second.std((1, 2)))
    plausible = (
        (shared(warps) >= LEAST_OVERLAP)
        & (np.abs(first - second).mean((1, 2)) <= 3 + 0.4 * contrast)
        & _colours_agree(thumbnails, pairs, warps)
    )
    return np.where(plausible, _worst_region(_detail(first, softness), _detail(second, softness)), 0)


def _colours_agree(
    thumbnails: Thumbnails, pairs: np.ndarray, warps: np.ndarray, slack: int = 0
) -> np.ndarray:
    """Everywhere and on average, to within the levels that strong compression shifts them by."""
    first, second = thumbnails.coarse[pairs.T].astype(np.float32)
    planes = (in_common(first[:, plane], second[:, plane], warps) for plane in (1, 2))
    gaps, softness = np.abs([blurred(a - b, 1) for a, b in planes]), _softness(thumbnails, pairs) + slack
    return (gaps.max((0, 2, 3)) <= 14 + 2 * softness) & (gaps.mean((2, 3)).max(0) <= 3 + softness)


def _detail(images: np.ndarray, softness: np.ndarray) -> np.ndarray:
    """A band-pass. Two photos of one scene share their broad shapes, and only copies share this too."""
    soft = blurred(images, softness)
    return soft - blurred(soft, 4 + softness)


def _worst_region(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The least, over overlapping squares, of 1 − ‖a − b‖² / (‖a‖² + ‖b‖²), damped where they are flat."""
    errors, energy = (REGIONS @ each @ REGIONS.T for each in ((first - second) ** 2, first**2 + second**2))
    floor = 0.3 * energy.mean((1, 2), keepdims=True) + NOISE
    return 1 - (errors / (energy + floor)).max((1, 2))
