"""Fine-tuning: a pretrained image network with a new head, and how it sees its training images."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataselect.backbones import Tower
from dataselect.evaluation.probe import Probe
from dataselect.mimic.features import Standardiser
from dataselect.mimic.learners import linear_head

SMALLEST_CROP = 0.7  # of the side
CONVOLUTIONAL_RATE, TRANSFORMER_RATE = 3e-4, 1e-5


class Network(nn.Module):
    """From normalised pixels to logits or, for captions, to a vector in the captions' space."""

    def __init__(self, tower: Tower, standardiser: Standardiser, head: nn.Linear) -> None:
        super().__init__()
        self.tower, self.body, self.standardiser, self.head = tower, tower.module, standardiser, head

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.standardiser(self.tower.embed(pixels)))


def head_from(probe: Probe, standardiser: Standardiser) -> nn.Linear:
    """The same map for standardised features, scaled so that its outputs have a variance near 1."""
    weight, bias = torch.from_numpy(probe.weight), torch.from_numpy(probe.bias)
    weight, bias = weight * standardiser.std, bias + weight @ standardiser.mean
    scale = len(weight) ** 0.5 / weight.norm().clamp(min=1e-12)
    return linear_head(scale * weight, scale * bias)


def default_rate(body: nn.Module) -> float:
    """A network with batch norm takes steps that would wreck a pretrained transformer."""
    normed = any(isinstance(layer, nn.BatchNorm2d) for layer in body.modules())
    return CONVOLUTIONAL_RATE if normed else TRANSFORMER_RATE


def random_crops(pixels: Tensor) -> Tensor:
    """A random part of each image, at the same size. No mirroring, which changes digits and signs."""
    sides = SMALLEST_CROP + (1 - SMALLEST_CROP) * torch.rand(len(pixels), 2)
    centres = (1 - sides) * (2 * torch.rand(len(pixels), 2) - 1)
    transforms = torch.cat([torch.diag_embed(sides), centres[..., None]], 2).to(pixels.device)
    grid = F.affine_grid(transforms, list(pixels.shape), align_corners=False)
    crops = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
    return crops.contiguous(memory_format=torch.channels_last)
