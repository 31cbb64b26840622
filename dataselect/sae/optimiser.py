"""Adam with a clipped gradient and unit decoder rows."""

import math

import numpy as np
import torch

from dataselect.devices import fast_dtype
from dataselect.sae import kernels
from dataselect.sae.crew import Crew
from dataselect.sae.gradients import Weights

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
MAX_NORM = 1.0


def adam_factors(step: int, rate: float, norm: float) -> np.ndarray:
    """The clipping factor, β₁, β₂, and the rate and ε with both bias corrections folded in."""
    correction = math.sqrt(1 - BETA2 ** (step + 1))
    rate *= correction / (1 - BETA1 ** (step + 1))
    return np.array([MAX_NORM / max(norm, MAX_NORM), BETA1, BETA2, rate, EPSILON * correction], np.float32)


class Adam:
    """Either step moves `weights` in place, refreshes `fast_encoder`, and zeroes `gradient`."""

    def __init__(self, weights: Weights) -> None:
        self.weights, self.gradient = weights, weights.zeros()
        self.mean, self.square = weights.zeros(), weights.zeros()
        self.fast_encoder = weights.encoder.to(fast_dtype(weights.encoder.device), copy=True)

    def step_numba(self, factors: np.ndarray, crew: Crew) -> None:
        parts = self.weights, self.gradient, self.mean, self.square
        encoder, bias, decoder = zip(*(part.arrays() for part in parts), strict=True)

        def update(block: slice) -> None:
            kernels.adam_rows(*(array[block] for array in decoder), factors, True)
            kernels.adam_rows(*(array[block] for array in encoder), factors, False)
            self.fast_encoder[block] = self.weights.encoder[block]

        kernels.adam_rows(*(array[None] for array in bias), factors, False)
        crew.over_blocks(update, len(self.fast_encoder))

    def step_torch(self, factors: np.ndarray) -> None:
        clip, beta1, beta2, rate, epsilon = factors.tolist()
        for w, g, m, v in zip(self.weights, self.gradient, self.mean, self.square, strict=True):
            m.lerp_(g.mul_(clip), 1 - beta1)
            v.lerp_(g.square_(), 1 - beta2)
            w.addcdiv_(m, v.sqrt().add_(epsilon), value=-rate)
            g.zero_()
        self.weights.decoder.copy_(torch.nn.functional.normalize(self.weights.decoder))
        self.fast_encoder.copy_(self.weights.encoder)
