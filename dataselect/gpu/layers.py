"""Faster forms of a frozen transformer's layers. They fuse what `torch.compile` would, and start at once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from timm.layers import GELU, Mlp
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from dataselect.gpu.launching import launch

ROWS = 4  # per program


@triton.jit
def _add_and_norm(
    inputs: tl.tensor,
    addends: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    normed: tl.tensor,
    count: int,
    width: int,
    epsilon: float,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, WIDTH)[None, :]
    places, inside = rows * width + columns, (rows < count) & (columns < width)
    x = tl.load(inputs + places, inside, 0).to(tl.float32)
    if addends is not None:
        x += tl.load(addends + places, inside, 0).to(tl.float32)
        tl.store(addends + places, x, inside)
    x = tl.where(inside, x - tl.sum(x, 1)[:, None] / width, 0)
    x *= tl.rsqrt(tl.sum(x * x, 1)[:, None] / width + epsilon)
    x = x * tl.load(weight + columns, columns < width, 0) + tl.load(bias + columns, columns < width, 0)
    tl.store(normed + places, x, inside)


def norm(layer: nn.LayerNorm, inputs: Tensor, addends: Tensor | None = None) -> Tensor:
    """The layer's output on `inputs + addends`. That sum replaces `addends`, which must be contiguous."""
    inputs, width = inputs.contiguous(), inputs.shape[-1]
    normed, count = torch.empty_like(inputs), inputs.numel() // width
    arrays, shape = (inputs, addends, layer.weight, layer.bias, normed), (count, width, layer.eps)
    grid = (triton.cdiv(count, ROWS),)
    launch(_add_and_norm, grid, *arrays, *shape, ROWS=ROWS, WIDTH=triton.next_power_of_2(width))
    return normed


def _mlp(mlp: Any, inputs: Tensor) -> Tensor:
    """cuBLAS applies GELU as it writes the product. Its tanh form is within 0.0005 of the exact one."""
    hidden = torch._addmm_activation(mlp.fc1.bias, inputs.flatten(0, -2), mlp.fc1.weight.T, use_gelu=True)
    return mlp.fc2(mlp.norm(hidden)).unflatten(0, inputs.shape[:-1])


def _block(block: Any, inputs: Tensor) -> Tensor:
    attended = block.attn(block.norm1(inputs)).contiguous()
    return block.mlp(norm(block.norm2, inputs, attended)).add_(attended)


def _fold_scale(scale: Any, linear: nn.Linear) -> None:
    if not isinstance(scale, nn.Identity):
        for weight in linear.parameters():
            weight.data.transpose(0, -1).mul_(scale.gamma)


def _is_plain_norm(layer: nn.Module) -> bool:
    is_norm = isinstance(layer, nn.LayerNorm) and type(layer).__name__ in ("LayerNorm", "LayerNormFp32")
    return is_norm and getattr(layer.bias, "ndim", 0) == 1


def _fused(layer: Any) -> Callable[..., Tensor] | None:
    if _is_plain_norm(layer):
        return norm
    if type(layer) is Mlp and type(layer.act) in (nn.GELU, GELU):
        return _mlp if type(layer.fc1) is nn.Linear and layer.fc1.bias is not None else None
    return _block if type(layer) is Block and type(layer.mlp) is Mlp and _is_plain_norm(layer.norm2) else None


def fuse_layers(module: Any) -> None:
    """In place, while the weights are still float32. Layers of other kinds stay as they are."""
    for layer in module.modules():
        if forward := _fused(layer):
            layer.forward = partial(forward, layer)
        if forward is _block:
            _fold_scale(layer.ls1, layer.attn.proj)
            _fold_scale(layer.ls2, layer.mlp.fc2)
