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


@kernel(fastmath=SUMS_MAY_REORDER, forceinline=True)
def add_rows(
    total: np.ndarray, table: np.ndarray, rows: np.ndarray, weights: np.ndarray, i: int, end: int
) -> None:
    """total += Σ weights[i] · table[rows[i]]. Four rows at a time hide the wait for each."""
    while i + 4 <= end:
        a, b, c, e = rows[i], rows[i + 1], rows[i + 2], rows[i + 3]
        wa, wb, wc, we = weights[i], weights[i + 1], weights[i + 2], weights[i + 3]
        for d in range(len(total)):
            total[d] += wa * table[a, d] + wb * table[b, d] + wc * table[c, d] + we * table[e, d]
        i += 4
    for j in range(i, end):
        a, wa = rows[j], weights[j]
        for d in range(len(total)):
            total[d] += wa * table[a, d]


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

    `levels[latent]` is the first prefix that holds the latent. `errors[token, level]` becomes the sum of
    the errors of that prefix and the longer ones, and `slopes` the derivative by each value.
    """
    prefixes, width = errors.shape[1:]
    for token in range(first, last):
        own, end = errors[token], offsets[token]
        for d in range(width):
            own[0, d] = -targets[token, d]
        for level in range(prefixes):
            start = end
            while end < offsets[token + 1] and levels[latents[end]] == level:
                end += 1
            if level:
                shorter, longer = own[level - 1], own[level]
                for d in range(width):
                    longer[d] = shorter[d]
            add_rows(own[level], decoder, latents, values, start, end)
        for level in range(prefixes - 1, 0, -1):
            shorter, longer = own[level - 1], own[level]
            for d in range(width):
                shorter[d] += longer[d]
        for entry in range(offsets[token], end):
            latent, slope = latents[entry], np.float32(0)
            level = levels[latent]
            for d in range(width):
                slope += decoder[latent, d] * own[level, d]
            slopes[entry] = slope


@kernel()
def transpose(
    offsets: np.ndarray, latents: np.ndarray, starts: np.ndarray, tokens: np.ndarray, entries: np.ndarray
) -> None:
    """A counting sort: from `starts[latent]` on, the tokens on which a latent fired, and those non-zeros.

    `starts` must be zero, and two longer than the number of latents.
    """
    for entry in range(len(latents)):
        starts[latents[entry] + 2] += 1
    for latent in range(2, len(starts)):
        starts[latent] += starts[latent - 1]
    for token in range(len(offsets) - 1):
        for entry in range(offsets[token], offsets[token + 1]):
            place = starts[latents[entry] + 1]
            tokens[place], entries[place] = token, entry
            starts[latents[entry] + 1] = place + 1


@kernel(fastmath=SUMS_MAY_REORDER)
def add_gradients(
    first: int,
    last: int,
    x: np.ndarray,
    starts: np.ndarray,
    tokens: np.ndarray,
    slopes: np.ndarray,
    error_rows: np.ndarray,
    values: np.ndarray,
    errors: np.ndarray,
    encoder: np.ndarray,
    bias: np.ndarray,
    decoder: np.ndarray,
) -> None:
    """Add one loss's gradient to those of latents `first` to `last`. The non-zeros are in latent order."""
    for latent in range(first, last):
        start, end = starts[latent], starts[latent + 1]
        add_rows(encoder[latent], x, tokens, slopes, start, end)
        add_rows(decoder[latent], errors, error_rows, values, start, end)
        total = np.float32(0)  # summed in place, its order would depend on where the arrays lie
        for slope in slopes[start:end]:
            total += slope
        bias[latent] += total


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
