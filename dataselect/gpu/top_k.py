"""The largest entries of each row: of an SAE's scores, and of a tile of a neighbour search."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dataselect.gpu.launching import launch

GROUP = 16  # columns


@triton.jit
def _largest(bits: tl.tensor, names: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """The names of the K largest, best first. Positive floats sort as their bits do, and names break ties."""
    keys = (tl.maximum(bits.to(tl.int32), 0) << 16) | (0xFFFF - names)
    found = tl.zeros([K], tl.int32)
    for place in range(K):
        best = tl.max(keys)
        found = tl.where(tl.arange(0, K) == place, best, found)
        keys = tl.where(keys == best, -1, keys)
    return 0xFFFF - (found & 0xFFFF)


@triton.jit
def _top_columns(
    bits: tl.tensor,
    out: tl.tensor,
    width: int,
    k: int,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups, within, places = tl.arange(0, GROUPS), tl.arange(0, SIZE)[None, :], tl.arange(0, K)
    columns = groups[:, None] * SIZE + within
    maxima = tl.max(tl.load(bits + row * width + columns, columns < width, 0), 1)
    columns = _largest(maxima, groups, K)[:, None] * SIZE + within
    found = _largest(tl.load(bits + row * width + columns, columns < width, 0), columns, K)
    tl.store(out + row * k + places, found, places < k)


def top_columns(scores: Tensor, k: int) -> Tensor:
    """int64 [rows, k]: where the k largest of up to 65,536 bf16 scores are, as far as they are positive.

    They lie in the k groups of columns with the largest maxima, so a row is read once. Ties go to the left.
    """
    rows, width = scores.shape
    columns, places = triton.next_power_of_2(width), triton.next_power_of_2(k)
    size, out = min(GROUP, columns // places), scores.new_empty((rows, k), dtype=torch.int64)
    shape = {"K": places, "GROUPS": columns // size, "SIZE": size, "num_warps": max(columns >> 14, 1)}
    launch(_top_columns, (rows,), scores.contiguous().view(torch.int16), out, width, k, **shape)
    return out


@triton.jit(do_not_specialize=["queries", "bias", "count", "first_id", "size"])
def _push(
    dots: tl.tensor,
    queries: tl.tensor,
    bias: tl.tensor,
    scores: tl.tensor,
    ids: tl.tensor,
    stride: int,
    count: int,
    first_id: int,
    size: int,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    row, slots = tl.program_id(0).to(tl.int64), tl.arange(0, SIZE)
    own = tl.load(queries + row) * size + slots
    best, names = tl.load(scores + own, slots < size, float("inf")), tl.load(ids + own, slots < size, 0)
    worst = tl.min(best)
    for start in range(0, count, RUN):
        columns = start + tl.arange(0, RUN)
        run = tl.load(dots + row * stride + columns, columns < stride, 0).to(tl.float32)
        run += tl.load(bias + columns, columns < count, -float("inf"))
        top = tl.max(run)
        while top > worst:
            column = tl.min(tl.where(run == top, columns, count))
            replaced = slots == tl.max(tl.where(best == worst, slots, 0))
            best, names = tl.where(replaced, top, best), tl.where(replaced, first_id + column, names)
            run = tl.where(columns == column, -float("inf"), run)
            top, worst = tl.max(run), tl.min(best)
    tl.store(scores + own, best, slots < size)
    tl.store(ids + own, names, slots < size)


def push(queries: Tensor, dots: Tensor, bias: Tensor, scores: Tensor, ids: Tensor, first_id: int) -> None:
    """`Leaders.offer`, in one pass over `dots`."""
    sizes = dots.shape[1], len(bias), first_id, ids.shape[1]
    shape = {"SIZE": max(triton.next_power_of_2(ids.shape[1]), 32), "RUN": 512, "num_warps": 1}
    launch(_push, (len(queries),), dots, queries, bias, scores, ids, *sizes, **shape)
