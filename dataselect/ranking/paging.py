"""Fetching scattered rows of mapped arrays ahead of their use."""

import mmap
from typing import Any

import numpy as np
from numba.core.types import ExternalFunction, intc, uintp
from numba.core.typing import signature

from dataselect.arrays import Concepts
from dataselect.jit import kernel

# `mmap.madvise` keeps the GIL, which would stop the other workers for a third of the time.
_madvise: Any = ExternalFunction("madvise", signature(intc, uintp, uintp, intc))


@kernel()
def advise(addresses: np.ndarray, lengths: np.ndarray, advice: int) -> int:
    """The number of spans that the system took."""
    taken = 0
    for at in range(len(addresses)):
        taken += _madvise(addresses[at], lengths[at], advice) == 0
    return taken


def read_ahead(array: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> None:
    """Ask the system for these spans of a mapped array's rows, all at once and without waiting.

    Touched one by one, each would be a wait of its own, and bring in a megabyte around it.
    """
    mapping: object = array
    while isinstance(mapping, np.ndarray):
        mapping = mapping.base
    if isinstance(mapping, mmap.mmap) and hasattr(mmap, "MADV_WILLNEED"):
        firsts, ends = (
            array.ctypes.data + array.strides[0] * rows[starts < stops] for rows in (starts, stops)
        )
        firsts -= firsts % mmap.PAGESIZE
        advise(firsts, ends - firsts, mmap.MADV_WILLNEED)


def read_concepts_ahead(concepts: Concepts, rows: np.ndarray) -> None:
    for array in (concepts.latents, concepts.values):
        read_ahead(array, concepts.offsets[rows], concepts.offsets[rows + 1])
