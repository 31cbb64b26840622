"""What a stage has while it builds a result: a place for files, large arrays and a checkpoint."""

import math
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from dataselect.work.files import atomic
from dataselect.work.plan import LARGEST_IN_MEMORY


def checkpoint_seconds() -> float:
    """The most work that a kill can cost."""
    return float(os.environ.get("DATASELECT_CHECKPOINT_SECONDS", 120))


def allocate(folder: Path, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Zeros. Large ones are mapped from a nameless file in `folder`, which no kill can leave behind."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size <= LARGEST_IN_MEMORY:
        return np.zeros(shape, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # on a full disk, an error now rather than SIGBUS later
            os.posix_fallocate(file.fileno(), 0, size)
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


class Scratch:
    """A result's folder before it is finished. It is also the `Checkpoint` that the maths is given."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._checkpoint = folder / "checkpoint.npz"
        self._interval = checkpoint_seconds()
        self._saved_at = time.monotonic()

    def file(self, name: str) -> AbstractContextManager[Path]:
        """A path to write one of the result's files to."""
        return atomic(self.folder / name)

    def allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        return allocate(self.folder, shape, dtype)

    def load(self) -> dict[str, np.ndarray] | None:
        if not self._checkpoint.exists():
            return None
        with np.load(self._checkpoint) as saved:
            return dict(saved)

    def offer(self, state: Callable[[], Mapping[str, np.ndarray]]) -> None:
        if time.monotonic() - self._saved_at < self._interval:
            return
        with atomic(self._checkpoint) as path, path.open("wb") as file:
            np.savez(file, allow_pickle=False, **state())
        self._saved_at = time.monotonic()

    def discard_checkpoint(self) -> None:
        self._checkpoint.unlink(missing_ok=True)
