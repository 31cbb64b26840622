"""Aligning pairs of square images by scale and shift.

`warps` is [pairs, 2, 2]: for x and then y, the scale and the shift from the first image to the second.
Each image spans −1…1.
"""

from functools import cache

import numpy as np

from dataselect.jit import kernel

MOST_PASSES = 32
SETTLED = 0.1  # a step of fewer pixels ends the search
DAMPING = 1e4  # keeps a flat image where it is
NOISE = 25.0  # in squared grey levels


@kernel(fastmath=True)
def _normal_equations(first: np.ndarray, second: np.ndarray, warps: np.ndarray, sums: np.ndarray) -> None:
    """Per pair, the sums over the overlap of the products of: four slopes, the error, the value, and 1."""
    side = first.shape[1]
    half, terms = (side - 1) / 2, np.empty((7, side * side), np.float32)
    for pair in range(len(first)):
        warp, image, count = warps[pair], second[pair], 0
        for y in range(side):
            v = (y - half) * warp[1, 0] + half + warp[1, 1] * side / 2
            for x in range(side):
                u = (x - half) * warp[0, 0] + half + warp[0, 1] * side / 2
                if not (-0.25 <= u <= side - 0.75 and -0.25 <= v <= side - 0.75):
                    continue
                i, j = min(int(v), side - 2), min(int(u), side - 2)
                above, below = image[i, j + 1] - image[i, j], image[i + 1, j + 1] - image[i + 1, j]
                upper, across = image[i, j] + (u - j) * above, above + (v - i) * (below - above)
                down = image[i + 1, j] + (u - j) * below - upper
                terms[0, count], terms[1, count] = across * (x - half), across * side / 2
                terms[2, count], terms[3, count] = down * (y - half), down * side / 2
                terms[4, count] = first[pair, y, x] - upper - (v - i) * down
                terms[5, count], terms[6, count] = first[pair, y, x] - 128, 1
                count += 1
        for i in range(7):
            for j in range(i + 1):
                total = np.float32(0)
                for pixel in range(count):
                    total += terms[i, pixel] * terms[j, pixel]
                sums[pair, i, j] = sums[pair, j, i] = total


def align(first: np.ndarray, second: np.ndarray, warps: np.ndarray, steps: int) -> np.ndarray:
    """Improve `warps` by Gauss-Newton steps (Lucas-Kanade). Returns how well each pair matches, up to 1."""
    match, active = np.zeros(len(warps)), np.arange(len(warps))
    for _ in range(steps):
        sums = np.empty((len(active), 7, 7))
        _normal_equations(first, second, warps[active], sums)
        counts = np.maximum(sums[:, 6, 6], 1)
        match[active] = 1 - sums[:, 4, 4] / (
            2 * (sums[:, 5, 5] - sums[:, 5, 6] ** 2 / counts + NOISE * counts)
        )
        damped = sums[:, :4, :4] * (1 + 0.01 * np.eye(4)) + DAMPING * np.eye(4)
        step = np.linalg.solve(damped, sums[:, :4, 4:5]).reshape(-1, 2, 2)
        warps[active] += step
        lost = shared(warps[active]) < 0.6
        match[active[lost]] = 0
        going = ~lost & (np.abs(step).max((1, 2)) * first.shape[1] >= SETTLED)
        if not going.any():
            break
        active, first, second = active[going], first[going], second[going]
    return match


def _overlap(warps: np.ndarray) -> np.ndarray:
    """[pairs, axis, 2]: where it starts and ends in the first image."""
    return ((np.array([-1, 1]) - warps[..., 1:]) / np.maximum(warps[..., :1], 0.01)).clip(-1, 1)


def shared(warps: np.ndarray) -> np.ndarray:
    """The least part of either image's width or height that the other shows too."""
    return (np.diff(_overlap(warps))[..., 0] / 2 * np.minimum(warps[..., 0], 1)).min(1)


def in_common(first: np.ndarray, second: np.ndarray, warps: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The part that both images show, from each, at the images' size."""
    spans = _overlap(warps)
    return _cut(first, spans), _cut(second, spans * warps[..., :1] + warps[..., 1:])


def _cut(images: np.ndarray, spans: np.ndarray) -> np.ndarray:
    """Bilinear resampling, as a matrix for each axis."""
    pixels = np.arange(side := images.shape[-1], dtype=np.float32)
    places = ((spans[..., :1] + 1) * side + (pixels + 0.5) * np.diff(spans) - 1) / 2
    weights = np.maximum(1 - np.abs(places.clip(0, side - 1).astype(np.float32)[..., None] - pixels), 0)
    return weights[:, 1] @ images @ weights[:, 0].mT


def blurred(images: np.ndarray, passes: int | np.ndarray) -> np.ndarray:
    """float32. A pass is the filter [1 2 1] both ways, a Gaussian of variance ½."""
    filters = _filters(images.shape[-1])[passes]
    return filters @ images.astype(np.float32, copy=False) @ filters  # they are symmetric


@cache
def _filters(side: int) -> np.ndarray:
    once = (np.eye(side, k=-1) + 2 * np.eye(side) + np.eye(side, k=1)) / 4
    once[0, 0] = once[-1, -1] = 0.75
    return np.array([np.linalg.matrix_power(once, passes) for passes in range(MOST_PASSES)], np.float32)
