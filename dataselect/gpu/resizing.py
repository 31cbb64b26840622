"""Cropping and resizing a batch of images of any sizes in one kernel."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from dataselect.gpu.launching import launch
from dataselect.pool.images import centre_square

TILE = 32  # output pixels a side, per program


@triton.jit
def _weights(centres: tl.tensor, sources: tl.tensor, side: int, reach: float) -> tl.tensor:
    """Pillow's bicubic filter, which widens by `reach` where it shrinks."""
    x = tl.abs(sources + 0.5 - centres) / reach
    cubic = tl.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    return tl.where((x < 2) & (sources < side), cubic, 0).to(tl.float16)


@triton.jit
def _span(centres: tl.tensor, side: int, reach: float) -> tuple[tl.tensor, tl.tensor]:
    first, last = tl.min(centres) - 2 * reach, tl.max(centres) + 2 * reach + 1
    return tl.maximum(first.to(tl.int32), 0), tl.minimum(last.to(tl.int32), side)


@triton.jit
def _resize(out: tl.tensor, layouts: tl.tensor, size: int, TILE: tl.constexpr) -> None:
    """One tile of one channel, as the product of the rows' weights, the pixels and the columns' weights."""
    layout, channel, steps = layouts + tl.program_id(2) // 3 * 5, tl.program_id(2) % 3, tl.arange(0, TILE)
    pixels = tl.load(layout + 1).to(tl.pointer_type(tl.uint8)) + channel * tl.load(layout + 2)
    width, side = tl.load(layout + 3).to(tl.int32), tl.load(layout + 4).to(tl.int32)
    rows, columns = tl.program_id(1) * TILE + steps[:, None], tl.program_id(0) * TILE + steps[None, :]
    scale = side / size
    down, across, reach = (rows + 0.5) * scale, (columns + 0.5) * scale, tl.maximum(scale, 1)
    top, bottom = _span(down, side, reach)
    left, right = _span(across, side, reach)

    across_sums, down_sums = tl.zeros([TILE, TILE], tl.float32), tl.zeros([TILE, TILE], tl.float32)
    for x in range(left, right, TILE):
        across_sums += _weights(across, x + steps[:, None], side, reach)
    across_scale = 1 / tl.maximum(tl.sum(across_sums, 0), 1e-3)[None, :]
    total = tl.zeros([TILE, TILE], tl.float32)
    for y in range(top, bottom, TILE):
        narrowed = tl.zeros([TILE, TILE], tl.float32)
        for x in range(left, right, TILE):
            ys, xs = y + steps[:, None], x + steps[None, :]
            block = tl.load(pixels + ys * width + xs, (ys < side) & (xs < side), 0).to(tl.float16)
            narrowed += tl.dot(block, _weights(across, x + steps[:, None], side, reach))
        weights = _weights(down, y + steps[None, :], side, reach)
        total += tl.dot(weights, tl.clamp(narrowed * across_scale, 0, 255).to(tl.float16))
        down_sums += weights
    rounded = tl.clamp(total / tl.maximum(tl.sum(down_sums, 1), 1e-3)[:, None] + 0.5, 0, 255).to(tl.uint8)
    places = ((tl.load(layout) * size + rows) * size + columns) * 3 + channel
    tl.store(out + places, rounded, (rows < size) & (columns < size))


def write_squares(out: Tensor, places: Sequence[int], images: Sequence[Tensor]) -> None:
    """Into these places of uint8 [batch, size, size, 3], the centres of [3, height, width] images."""
    layouts, size, images = [], out.shape[1], [image.contiguous() for image in images]
    for place, image in zip(places, images, strict=True):
        _, height, width = image.shape
        left, top, right, _ = centre_square(width, height)
        layouts.append((place, image.data_ptr() + top * width + left, height * width, width, right - left))
    tiles = triton.cdiv(size, TILE)
    table = torch.tensor(layouts, device=out.device)
    launch(_resize, (tiles, tiles, 3 * len(images)), out, table, size, TILE=TILE, num_warps=1)
