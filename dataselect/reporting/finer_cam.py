"""Finer-CAM maps of a fine-tuned network, by the `grad-cam` library."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from pytorch_grad_cam import FinerCAM
from pytorch_grad_cam.utils.model_targets import FinerWeightedTarget
from torch import Tensor, nn

RIVALS = 3  # the classes whose logits are nearest to the true one's
STRENGTH = 1.0  # with which their evidence is taken away


def finer_cam(network: nn.Module, body: nn.Module, pixels: Tensor, labels: np.ndarray) -> np.ndarray:
    """[images, size, size] from 0 to 1: what speaks for each label and not for its rivals."""
    logits = network(pixels).detach().cpu().numpy()
    targets = [
        FinerWeightedTarget(label, _rivals(row, label), STRENGTH)
        for row, label in zip(logits, labels.tolist(), strict=True)
    ]
    layer, as_grid = _last_grid(body)
    with FinerCAM(network, [layer], as_grid) as cam:
        return cam(pixels, targets)


def _rivals(logits: np.ndarray, label: int) -> list[int]:
    nearest = np.argsort(np.abs(logits - logits[label]), kind="stable")
    return nearest[nearest != label][:RIVALS].tolist()


def _last_grid(body: Any) -> tuple[nn.Module, Callable[[Tensor], Tensor] | None]:
    """The last layer whose every place bears on the logits, and what makes its output NCHW."""
    trunk = getattr(body, "trunk", body)
    if hasattr(trunk, "class_embedding"):  # open_clip's ViT
        return trunk.transformer.resblocks[-1].ln_1, _patch_grid
    if hasattr(trunk, "num_prefix_tokens") and hasattr(trunk.blocks[-1], "norm1"):  # timm's
        return trunk.blocks[-1].norm1, _patch_grid
    if hasattr(trunk, "layer4"):
        return trunk.layer4, None
    if stages := getattr(trunk, "feature_info", None):
        channels_last = getattr(trunk, "output_fmt", None) == "NHWC"
        return trunk.get_submodule(stages[-1]["module"]), _channels_first if channels_last else None
    raise NotImplementedError(f"No layer of a {type(trunk).__name__} is known to hold a grid of features.")


def _patch_grid(tokens: Tensor) -> Tensor:
    """Class and register tokens come first, and are too few to make a larger square."""
    side = math.isqrt(tokens.shape[1])
    return _channels_first(tokens[:, -side * side :].unflatten(1, (side, side)))


def _channels_first(grid: Tensor) -> Tensor:
    return grid.permute(0, 3, 1, 2)
