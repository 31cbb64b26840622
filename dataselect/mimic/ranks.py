"""One batch spread over the processes that `torchrun` starts. With one process, this does nothing."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ALONE = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Around work that the other ranks take no part in."""
    token = _ALONE.set(True)
    try:
        yield
    finally:
        _ALONE.reset(token)


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() and not _ALONE.get() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def _all_gather(local: Tensor, sizes: list[int]) -> Tensor:
    padded = local.new_zeros(max(sizes), *local.shape[1:])
    padded[: len(local)] = local
    parts = [torch.empty_like(padded) for _ in sizes]
    dist.all_gather(parts, padded)
    return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])


class _Gather(torch.autograd.Function):
    """torch's own differentiable gather has no forward mode, and needs equal parts."""

    @staticmethod
    def forward(context: Any, local: Tensor, sizes: list[int], own: slice) -> Tensor:
        context.sizes, context.own = sizes, own
        return _all_gather(local, sizes)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = gradients[0].contiguous().clone()
        dist.all_reduce(total)
        return total[context.own], None, None

    @staticmethod
    def jvp(context: Any, *tangents: Tensor) -> Tensor:
        return _all_gather(tangents[0], context.sizes)


def gather(local: Tensor) -> tuple[Tensor, slice]:
    """Every rank's rows in rank order, differentiably, and where this rank's are among them."""
    if world_size() == 1:
        return local, slice(0, len(local))
    sizes = _all_gather(torch.tensor([len(local)], device=local.device), [1] * world_size()).tolist()
    start = sum(sizes[: rank()])
    own = slice(start, start + len(local))
    return _Gather.apply(local, sizes, own), own


def average_gradients(parameters: Iterable[Tensor]) -> None:
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    flat = torch.cat([gradient.flatten() for gradient in gradients]) / world_size()
    dist.all_reduce(flat)
    for gradient, part in zip(gradients, flat.split([g.numel() for g in gradients]), strict=True):
        gradient.copy_(part.view_as(gradient))
