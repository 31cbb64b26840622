"""Sharing a GPU between threads, so that one's transfers and waits overlap with another's kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Lock

import torch
from torch import Tensor

STREAMS = {"compute": 2, "load": 3}  # each holds its intermediate results on the device
_IDLE: dict[tuple[torch.device, str], SimpleQueue[torch.cuda.Stream | None]] = {}
_SETTING_UP = Lock()


def _idle(device: torch.device, job: str) -> SimpleQueue[torch.cuda.Stream | None]:
    with _SETTING_UP:
        if (device, job) not in _IDLE:
            _IDLE[device, job] = SimpleQueue()
            # Loading goes first: its few short kernels would otherwise queue behind a whole batch.
            for _ in range(STREAMS[job] if device.type == "cuda" else 1):
                stream = (
                    torch.cuda.Stream(device, -1 if job == "load" else 0) if device.type == "cuda" else None
                )
                _IDLE[device, job].put(stream)
        return _IDLE[device, job]


@contextmanager
def turn_on(device: torch.device, job: str = "compute") -> Iterator[None]:
    """Wait for one of the device's streams, and use it. Its work is finished when the block ends.

    Threads share a CPU freely, and take any other device one at a time.
    """
    if device.type == "cpu":
        yield
        return
    idle = _idle(device, job)
    stream = idle.get()
    try:
        if stream is None:
            yield
        else:
            stream.wait_stream(torch.cuda.current_stream(device))
            with torch.cuda.stream(stream):
                yield
    finally:
        if stream is not None:
            stream.synchronize()
        idle.put(stream)


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """The tensor on the device. To a GPU it goes from pinned memory, while other threads' kernels run."""
    if device.type != "cuda":
        return tensor.to(device)
    pinned = tensor.pin_memory()
    with turn_on(device, "load"):
        return pinned.to(device, non_blocking=True)
