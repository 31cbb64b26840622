"""Faster forms of a frozen transformer's layers, for a CPU with bf16."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

LONGEST = 600  # tokens; beyond this the scores outgrow the cache and the fused kernel wins


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **rest: Any,
) -> Tensor:
    """`scaled_dot_product_attention` as two plain products, which beat the fused kernel on short sequences.

    The scores are rounded to bf16. Centring the keys leaves their softmax as it is, and makes them small.
    """
    if attn_mask is not None or dropout_p or is_causal or rest or key.shape[-2] > LONGEST:
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **rest)
    centred = key - key.mean(-2, keepdim=True)
    return (query * query.shape[-1] ** -0.5 @ centred.mT).softmax(-1) @ value


class _PlainAttention(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return (attend if func is scaled_dot_product_attention else func)(*args, **(kwargs or {}))


def fastest_attention(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """For the calling thread. With AMX, the fused kernel has fast products of its own."""
    slow = device.type == "cpu" and dtype == torch.bfloat16 and not torch.cpu._is_amx_tile_supported()
    return _PlainAttention() if slow else nullcontext()


def pack_linear_layers(module: nn.Module) -> None:
    """Lay the weights out for oneDNN once, which `F.linear` does again on every call."""
    for layer in module.modules():
        if type(layer) is nn.Linear:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, None)
            layer.forward = partial(_packed_linear, packed, layer.bias)  # type: ignore[method-assign]


def _packed_linear(weight: Tensor, bias: Tensor | None, inputs: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
