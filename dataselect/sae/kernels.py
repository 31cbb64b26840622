"""The CPU's inner loops. They fill arrays that the caller made, which keeps compilation short."""

import numpy as np

from dataselect.jit import kernel

GROUPS = 256
SUMS_MAY_REORDER = {"reassoc", "contract"}


@kernel()
def kth_largest(values: np.ndarray, count: int, k: int) -> int:
    """The k-th largest of the first `count` integers, or 0 if that is more, found bit by bit."""
    found = 0
    bit = 1 << (8 * values.itemsize - 2)
    while bit:
        trial = values.dtype.type(found | bit)
        reached = np.int32(0)
        for i in range(count):
            reached = np.int32(reached + np.int32(values[i] >= trial))
        if reached >= k:
            found |= bit
        bit >>= 1
    return found


@kernel()
def select_largest(
    bits: np.ndarray,
    k: int,
    floor: int,
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    maxima: np.ndarray,
    hot: np.ndarray,
) -> None:
    """Write each row's k largest entries above `floor` as CSR, with ties to the earlier latent.

    Positive floats sort as their bits do, so this serves bf16 and float32. The k-th largest of the maxima
    of strided groups is a lower bound on the row's k-th largest, and only groups that reach it are searched.
    `latents` and `values` need room for one whole row beyond the result.
    """
    width, groups = bits.shape[1], len(maxima)
    offsets[0] = 0
    for row in range(len(bits)):
        for group in range(groups):
            maxima[group] = 0
        for start in range(0, width, groups):
            stretch = bits[row, start:]
            for group in range(min(groups, width - start)):
                maxima[group] = max(maxima[group], stretch[group])
        bound = max(kth_largest(maxima, groups, k), floor + 1)
        searched = np.uint64(0)
        for group in range(groups):
            hot[searched] = group
            searched += np.uint64(maxima[group] >= bound)

        row_latents, row_values = latents[offsets[row] :], values[offsets[row] :]
        found = np.uint64(0)
        for start in range(0, width, groups):
            for i in range(searched):
                latent = np.uint64(start + hot[i])
                if latent < np.uint64(width):
                    row_latents[found], row_values[found] = latent, bits[row, latent]
                    found += np.uint64(bits[row, latent] >= bound)

        count = np.int64(found)
        if count > k:
            least, ties = kth_largest(row_values, count, k), k
            for j in range(count):
                ties -= row_values[j] > least
            found = np.uint64(0)
            for j in range(count):
                value = row_values[j]
                row_latents[found], row_values[found] = row_latents[j], value
                ties -= value == least
                found += np.uint64((value > least) | ((value == least) & (ties >= 0)))
        offsets[row + 1] = offsets[row] + np.int64(found)


@kernel(fastmath=SUMS_MAY_REORDER)
def nested_errors(
    first: int,
    last: int,
    targets: np.ndarray,
    offsets: np.ndarray,
    latents: np.ndarray,
    values: np.ndarray,
    decoder: np.ndarray,
    levels: np.ndarray,
    errors: np.ndarray,
    slopes: np.ndarray,
) -> None:
    """For tokens `first` to `last`, the derivatives of half the squared errors of all prefixes.

    `levels[latent]` is the first prefix that holds the latent. `errors[level, token]` becomes the sum of
    the errors of that prefix and the longer ones, and `slopes` the derivative by each value.
    """
    width = targets.shape[1]
    for token in range(first, last):
        entry = offsets[token]
        for level in range(len(errors)):
            error = errors[level, token]
            if level:
                for d in range(width):
                    error[d] = errors[level - 1, token, d]
            else:
                for d in range(width):
                    error[d] = -targets[token, d]
            while entry < offsets[token + 1] and levels[latents[entry]] == level:
                value, latent = values[entry], latents[entry]
                for d in range(width):
                    error[d] += value * decoder[latent, d]
                entry += 1
        for level in range(len(errors) - 1, 0, -1):
            for d in range(width):
                errors[level - 1, token, d] += errors[level, token, d]
        for entry in range(offsets[token], offsets[token + 1]):
            latent, slope = latents[entry], np.float32(0)
            level = levels[latent]
            for d in range(width):
                slope += decoder[latent, d] * errors[level, token, d]
            slopes[entry] = slope


@kernel(fastmath=SUMS_MAY_REORDER)
def add_gradients(
    first: int,
    last: int,
    x: np.ndarray,
    starts: np.ndarray,
    entries: np.ndarray,
    tokens: np.ndarray,
    values: np.ndarray,
    slopes: np.ndarray,
    levels: np.ndarray,
    errors: np.ndarray,
    weight: np.float32,
    encoder: np.ndarray,
    bias: np.ndarray,
    decoder: np.ndarray,
) -> None:
    """Add `weight` times one loss's gradient to those of latents `first` to `last`.

    `entries[starts[latent] : starts[latent + 1]]` are the non-zeros in which a latent fired.
    """
    for latent in range(first, last):
        level = levels[latent]
        for i in range(starts[latent], starts[latent + 1]):
            entry = entries[i]
            token, value, slope = tokens[entry], weight * values[entry], weight * slopes[entry]
            bias[latent] += slope
            for d in range(x.shape[1]):
                encoder[latent, d] += slope * x[token, d]
            for d in range(x.shape[1]):
                decoder[latent, d] += value * errors[level, token, d]


@kernel(fastmath=SUMS_MAY_REORDER, error_model="numpy")
def adam_rows(
    weights: np.ndarray,
    gradient: np.ndarray,
    mean: np.ndarray,
    square: np.ndarray,
    factors: np.ndarray,
    unit_rows: bool,
) -> None:
    """One Adam step in one pass over memory, which also zeroes the gradient for the next."""
    clip, beta1, beta2, rate, epsilon = factors[0], factors[1], factors[2], factors[3], factors[4]
    one, zero, tiny = np.float32(1), np.float32(0), np.float32(1e-30)
    for row in range(len(weights)):
        length = zero
        for d in range(weights.shape[1]):
            g = clip * gradient[row, d]
            m = beta1 * mean[row, d] + (one - beta1) * g
            v = beta2 * square[row, d] + (one - beta2) * g * g
            w = weights[row, d] - rate * m / (np.sqrt(v) + epsilon)
            # An idle latent's moments would decay into denormals, which many CPUs handle slowly.
            mean[row, d], square[row, d] = m if abs(m) > tiny else zero, v if v > tiny else zero
            weights[row, d], gradient[row, d] = w, zero
            length += w * w
        if unit_rows:
            shrink = one / np.sqrt(length + tiny)
            for d in range(weights.shape[1]):
                weights[row, d] *= shrink


@kernel(fastmath=SUMS_MAY_REORDER)
def project(
    first: int, last: int, directions: np.ndarray, encoder: np.ndarray, bias: np.ndarray, decoder: np.ndarray
) -> float:
    """Drop the part of the decoder's gradient that would stretch its rows; return the squared norm of all."""
    total = 0.0
    for latent in range(first, last):
        along = np.float32(0)
        for d in range(decoder.shape[1]):
            along += decoder[latent, d] * directions[latent, d]
        squares = bias[latent] * bias[latent]
        for d in range(decoder.shape[1]):
            across = decoder[latent, d] - along * directions[latent, d]
            squares += across * across + encoder[latent, d] * encoder[latent, d]
            decoder[latent, d] = across
        total += squares
    return total
