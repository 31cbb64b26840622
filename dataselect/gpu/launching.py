"""The one way that this package starts a Triton kernel."""

import threading
from typing import Any

import torch
from torch import Tensor

_ONE_AT_A_TIME = threading.Lock()  # or each thread would compile the kernel for itself


def launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *rest: Any, **constants: Any) -> None:
    """On the device that holds `first`. Triton itself would take the thread's current one."""
    with _ONE_AT_A_TIME, torch.cuda.device_of(first):
        kernel[grid](first, *rest, **constants)
