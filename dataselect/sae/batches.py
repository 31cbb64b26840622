"""Shuffled batches of tokens from a file that may be far larger than memory."""

import math
import mmap

import numpy as np
import torch
from torch import Tensor

WINDOW_BYTES = 2 << 30
MOST_HELD_OUT = 1024  # images


def hold_out(images: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The images to train on, and a twentieth to measure on. A single image has to serve for both."""
    order = rng.permutation(images)
    count = min(max(images // 20, 1), MOST_HELD_OUT)
    return order[count:] if images > 1 else order, order[:count]


def read_tokens(tokens: np.ndarray, positions: np.ndarray) -> Tensor:
    """The bf16 tokens at these positions, each being image × patches + patch."""
    return torch.from_numpy(tokens[np.divmod(positions, tokens.shape[1])]).view(torch.bfloat16)


def positions_of(images: np.ndarray, patches: int) -> np.ndarray:
    return (images[:, None].astype(np.int64) * patches + np.arange(patches)).ravel()


class Batches:
    """Each step's token positions, as a function of the seed and the step alone, so that a run can resume.

    An epoch deals the images at random into windows that fit the page cache. A window is read once in the
    file's order, and its tokens are then taken at random from the cache.
    """

    def __init__(self, tokens: np.ndarray, images: np.ndarray, size: int, seed: int) -> None:
        self.tokens, self.images, self.size, self.seed = tokens, images, size, seed
        self.windows = min(math.ceil(len(images) * tokens[0].nbytes / WINDOW_BYTES), len(images))
        self.steps_per_window = max(len(images) // self.windows * tokens.shape[1] // size, 1)
        self.opened: tuple[int, np.ndarray] | None = None

    def positions(self, step: int) -> np.ndarray:
        window, index = divmod(step, self.steps_per_window)
        if self.opened is None or self.opened[0] != window:
            self.opened = window, self.open(window)
        return np.take(self.opened[1], np.arange(index * self.size, (index + 1) * self.size), mode="wrap")

    def open(self, window: int) -> np.ndarray:
        epoch, part = divmod(window, self.windows)
        dealt = np.random.default_rng([self.seed, epoch, 1]).permutation(self.images)
        images = np.sort(dealt[part :: self.windows])
        for image in images:  # touching each page in turn lets the kernel read ahead
            self.tokens[image].ravel()[:: mmap.PAGESIZE // self.tokens.itemsize].sum()
        shuffle = np.random.default_rng([self.seed, window, 2])
        return shuffle.permutation(positions_of(images, self.tokens.shape[1]))
