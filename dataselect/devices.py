"""Which device computes, and in what precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from dataselect.errors import DataselectError, UsageError


def find_devices(name: str) -> list[torch.device]:
    """The devices that `--device` means: for `auto` and `cuda`, every local GPU."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "auto":
        return gpus or [torch.device("cpu")]
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name} is not a device; use auto, cpu, cuda or cuda:N.") from None
    if name == "cuda" and gpus:
        return gpus
    if device.type == "cpu" or device in gpus or (device.type == "mps" and torch.mps.is_available()):
        return [device]
    raise DataselectError(f"--device {name} is not available on this machine; use --device auto.")


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware has it. Never fp16, which DINOv3's activations overflow."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Give each torch operator `count` threads; 1 where `ordered_map` already fills the cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
