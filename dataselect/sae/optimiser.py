"""Adam with a clipped gradient and unit decoder rows."""

import math

import numpy as np
import torch

from dataselect.sae import kernels
from dataselect.sae.gradients import Weights

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
MAX_NORM = 1.0


def adam_factors(step: int, rate: float, norm: float) -> np.ndarray:
    """The clipping factor, β₁, β₂, and the rate and ε with both bias corrections folded in."""
    correction = math.sqrt(1 - BETA2 ** (step + 1))
    rate *= correction / (1 - BETA1 ** (step + 1))
    return np.array([MAX_NORM / max(norm, MAX_NORM), BETA1, BETA2, rate, EPSILON * correction], np.float32)


def adam_numba(
    weights: Weights, gradient: Weights, mean: Weights, square: Weights, factors: np.ndarray
) -> None:
    """Take one step in place, and zero the gradient."""
    for name, *tensors in zip(Weights._fields, weights, gradient, mean, square, strict=True):
        kernels.adam_rows(*(np.atleast_2d(tensor.numpy()) for tensor in tensors), factors, name == "decoder")


def adam_torch(
    weights: Weights, gradient: Weights, mean: Weights, square: Weights, factors: np.ndarray
) -> None:
    """The same on any device."""
    clip, beta1, beta2, rate, epsilon = factors.tolist()
    for w, g, m, v in zip(weights, gradient, mean, square, strict=True):
        m.lerp_(g.mul_(clip), 1 - beta1)
        v.lerp_(g.square_(), 1 - beta2)
        w.addcdiv_(m, v.sqrt().add_(epsilon), value=-rate)
        g.zero_()
    weights.decoder.copy_(torch.nn.functional.normalize(weights.decoder))
