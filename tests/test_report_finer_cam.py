"""Finer-CAM maps on each family of network."""

import numpy as np
import pytest
import timm
import torch
from torch import nn

pytest.importorskip("pytorch_grad_cam")

from dataselect.reporting.finer_cam import finer_cam

VIT = {"img_size": 64, "patch_size": 16, "embed_dim": 16, "depth": 2, "num_heads": 2}
SWIN = {"img_size": 64, "embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}


class Colours(nn.Module):
    """Class 0 is red and blue together, and class 1 green and blue."""

    def __init__(self):
        super().__init__()
        self.layer4 = nn.Conv2d(3, 3, 1, bias=False)
        self.layer4.weight.data = torch.eye(3)[..., None, None]

    def forward(self, pixels):
        return self.layer4(pixels).mean((2, 3)) @ torch.tensor([[1.0, 0], [0, 1], [2, 2]])


def test_a_map_shows_what_sets_the_class_apart_and_not_what_it_shares():
    pixels = torch.zeros(2, 3, 6, 6)
    for channel in range(3):
        pixels[:, channel, :, 2 * channel : 2 * channel + 2] = 1
    maps = finer_cam(network := Colours(), network, pixels, np.array([0, 1]))
    assert np.allclose(maps[:, 0], [[1, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0, 0]], atol=1e-3)


def clip_tower():
    from open_clip.transformer import VisionTransformer

    return VisionTransformer(64, 16, 16, 2, 2, 1, output_dim=5)


@pytest.mark.parametrize(
    "make",
    [
        lambda: timm.create_model("vit_tiny_patch16_224", num_classes=5, reg_tokens=4, **VIT),
        lambda: timm.create_model("swin_tiny_patch4_window7_224", num_classes=5, **SWIN),
        lambda: timm.create_model("test_convnext", num_classes=5),
        lambda: timm.create_model("test_resnet", num_classes=5),
        clip_tower,
    ],
    ids=["vit", "swin", "convnext", "resnet", "clip"],
)
def test_each_family_has_a_layer_that_gives_maps(make):
    torch.manual_seed(0)
    network = make().eval()
    maps = finer_cam(network, network, torch.randn(5, 3, 64, 64), np.arange(5))
    assert maps.shape == (5, 64, 64) and maps.min() == 0 and maps.max() == pytest.approx(1, abs=0.01)
