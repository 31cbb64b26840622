"""The loops that visit every non-zero, or every sample of every random subset."""

import numpy as np

from dataselect.jit import kernel


@kernel()
def draw_members(rows: np.ndarray, count: int, bits: np.ndarray, generator: np.random.Generator) -> None:
    """In every bit column but the first, set `count` of `rows` at random, by selection sampling."""
    needed = np.full(8 * bits.shape[1], count, np.int64)
    for seen in range(len(rows)):
        left, row = len(rows) - seen, bits[rows[seen]]
        for column in range(1, len(needed)):
            taken = generator.random() * left < needed[column]
            needed[column] -= taken
            row[column >> 3] |= taken << (7 - (column & 7))


@kernel()
def add_weighted(
    offsets: np.ndarray, latents: np.ndarray, values: np.ndarray, weights: np.ndarray, sums: np.ndarray
) -> None:
    """sums[c] += Σ_i x_i[c] · weights[i], with a column of both per subset."""
    for row in range(len(weights)):
        weight = weights[row]
        for at in range(offsets[row], offsets[row + 1]):
            target, value = sums[latents[at]], values[at]
            for column in range(len(weight)):
                target[column] += value * weight[column]


@kernel()
def count_and_rank(
    offsets: np.ndarray,
    latents: np.ndarray,
    value_bits: np.ndarray,
    sides: np.ndarray,
    tags: np.ndarray,
    counts: np.ndarray,
    top: np.ndarray,
) -> None:
    """Per side and latent, count the samples and keep the largest `value_bits << 32 | tag`, ascending."""
    for row in range(len(sides)):
        count, best = counts[sides[row]], top[sides[row]]
        for at in range(offsets[row], offsets[row + 1]):
            latent, entry = latents[at], np.int64(value_bits[at]) << 32 | tags[row]
            count[latent] += 1
            if entry > best[latent, 0]:
                place = 1
                while place < best.shape[1] and entry > best[latent, place]:
                    best[latent, place - 1] = best[latent, place]
                    place += 1
                best[latent, place - 1] = entry
