"""A CPU's linear layers in int8, with a scale per token so that no result depends on the batch."""

from functools import partial

import numba
import numpy as np
import torch

from dataselect.backbones import Backbone, load_tower

LARGEST_WEIGHT = 63  # without VNNI, the sum of two products must fit 16 bits


@numba.njit(nogil=True, fastmath=True)
def quantise_rows(rows, out, scales):
    for row in range(len(rows)):
        largest = np.float32(1e-12)
        for value in rows[row]:
            largest = max(largest, abs(value))
        scales[row], factor = largest / 127, np.float32(127) / largest
        for column in range(rows.shape[1]):
            out[row, column] = np.int32(rows[row, column] * factor + np.float32(128.5))


def linear(weight, bias, inputs):
    rows = inputs.flatten(0, -2)
    out, scales = torch.empty_like(rows, dtype=torch.uint8), torch.empty(len(rows))
    quantise_rows(rows.numpy(), out.numpy(), scales.numpy())
    sums = torch.ops.onednn.qlinear_pointwise(
        out, 1.0, 128, *weight, None, 1.0, 0, torch.float32, "none", [], ""
    )
    return torch.addcmul(bias, sums, scales[:, None], out=sums).unflatten(0, inputs.shape[:-1])


def load_int8(spec, device):
    tower = load_tower(spec)
    for layer in tower.module.requires_grad_(False).modules():
        if type(layer) is torch.nn.Linear:
            scales = layer.weight.abs().amax(1).clamp(min=1e-12) / LARGEST_WEIGHT
            packed = torch.ops.onednn.qlinear_prepack(
                (layer.weight / scales[:, None]).round().to(torch.int8), None
            )
            layer.forward = partial(linear, (packed, scales, scales.long().zero_()), layer.bias)
    return Backbone(tower, device, torch.float32)
