"""The SAE's sparse gradient. No sum is atomic, so a run gives the same weights every time."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dataselect.gpu.launching import launch
from dataselect.sae.codes import Codes

COLUMNS = 128  # of one latent's gradient, per program


@triton.jit
def _nested_errors(
    targets: tl.tensor,
    offsets: tl.tensor,
    latents: tl.tensor,
    values: tl.tensor,
    levels: tl.tensor,
    decoder: tl.tensor,
    errors: tl.tensor,
    slopes: tl.tensor,
    prefixes: int,
    width: int,
    WIDTH: tl.constexpr,
) -> None:
    """One token's part of `sae.kernels.nested_errors`, but `levels` has one entry per non-zero."""
    token, columns = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside, entry, end = columns < width, tl.load(offsets + token), tl.load(offsets + token + 1)
    error = -tl.load(targets + token * width + columns, inside, 0)
    onwards = prefixes * error  # the sum of the errors of this prefix and the longer ones
    for each in range(entry, end):
        direction = tl.load(decoder + tl.load(latents + each) * width + columns, inside, 0)
        onwards += (prefixes - tl.load(levels + each)) * tl.load(values + each) * direction
    for level in range(prefixes):
        tl.store(errors + (token * prefixes + level) * width + columns, onwards, inside)
        while tl.load(levels + entry, entry < end, -1) == level:
            direction = tl.load(decoder + tl.load(latents + entry) * width + columns, inside, 0)
            tl.store(slopes + entry, tl.sum(direction * onwards))
            error += tl.load(values + entry) * direction
            entry += 1
        onwards -= error


def nested_errors(
    targets: Tensor, codes: Codes, levels: Tensor, prefixes: int, decoder: Tensor
) -> tuple[Tensor, Tensor]:
    """The errors [tokens, prefixes, width], and the slope of each non-zero."""
    tokens, width = targets.shape
    errors, slopes = targets.new_empty(tokens, prefixes, width), torch.empty_like(codes.values)
    arrays = targets, codes.offsets, codes.latents, codes.values, levels, decoder, errors, slopes
    launch(
        _nested_errors, (tokens,), *arrays, prefixes, width, WIDTH=triton.next_power_of_2(width), num_warps=2
    )
    return errors, slopes


@triton.jit
def _add_rows(
    total: tl.tensor,
    table: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    width: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    latent, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside, end = columns < width, tl.load(starts + latent + 1)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(tl.load(starts + latent), end, ROWS):
        entries = first + tl.arange(0, ROWS)[:, None]
        places = tl.load(rows + entries, entries < end, 0) * width + columns[None, :]
        found = tl.load(table + places, (entries < end) & inside[None, :], 0)
        sums += tl.load(weights + entries, entries < end, 0) * found
    own = total + latent * width + columns
    tl.store(own, tl.load(own, inside, 0) + tl.sum(sums, 0), inside)


def add_rows(total: Tensor, table: Tensor, starts: Tensor, rows: Tensor, weights: Tensor) -> None:
    """total[latent] += Σ weights[i] · table[rows[i]], for i from starts[latent] to starts[latent + 1]."""
    latents, width = total.shape
    columns = min(COLUMNS, triton.next_power_of_2(width))
    grid = latents, triton.cdiv(width, columns)
    launch(_add_rows, grid, total, table, starts, rows, weights, width, ROWS=16, COLUMNS=columns, num_warps=1)
