"""A short vector per thumbnail that resizing, compression and light cropping barely move.

Edges and colours are pooled over wide windows. The directions in which the pool's own images move when they
are cropped and degraded are then scaled down, so no weights are shipped and any kind of image suits it.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dataselect.duplicates.thumbnails import COARSE, FINE, Thumbnails
from dataselect.graph.classes import blocks

WIDTH = 64
ORIENTATIONS = 8
FITTING_ROWS, FITTING_BLOCK = 4096, 256
LIFT = 15.0  # about twice as far as a crop moves a vector
SMALLEST_CROP = 0.8  # of a side
LEVELS = torch.linspace(0, 1, 8)


def _windows(count: int, side: int) -> Tensor:
    """[side², count²]: Gaussian windows on a grid, which fade towards the edges that a crop removes."""
    places, centres = ((torch.arange(each) + 0.5) / each for each in (side, count))
    line = (
        torch.exp(-2 * (count * (places[:, None] - centres)) ** 2)
        * torch.sin(math.pi * places[:, None]).sqrt()
    )
    line /= line.sum(0)
    return torch.kron(line, line)


ANGLES = torch.arange(ORIENTATIONS) * 2 * math.pi / ORIENTATIONS
DIRECTIONS = torch.stack([ANGLES.cos(), ANGLES.sin()], 1)
EDGE_WINDOWS, LAYOUT_WINDOWS, LEVEL_WINDOWS = (
    _windows(4, FINE // 2 - 1),
    _windows(5, COARSE),
    _windows(2, COARSE),
)


def _statistics(fine: Tensor, coarse: Tensor) -> Tensor:
    """From brightness [images, 1, FINE, FINE] and colours [images, 3, COARSE, COARSE], both in 0…1."""
    half = F.avg_pool2d(fine, 2)[:, 0]
    across, down = half.diff(dim=2), half.diff(dim=1)
    slopes = torch.stack([across[:, 1:] + across[:, :-1], down[:, :, 1:] + down[:, :, :-1]], 1).flatten(2)
    edges = (DIRECTIONS @ slopes).sub_(
        0.6 * slopes.square().sum(1, keepdim=True).sqrt_()
    ).relu_() @ EDGE_WINDOWS
    colours = coarse.flatten(2)
    layout = colours @ LAYOUT_WINDOWS * torch.tensor([1.0, 3, 3])[:, None]
    levels = (1 - (len(LEVELS) - 1) * (colours[:, :1] - LEVELS[:, None]).abs()).relu_() @ LEVEL_WINDOWS
    parts = (4 * F.normalize((edges + 1e-4).sqrt().flatten(1)), layout, (levels + 0.01).sqrt())
    return torch.cat([part.flatten(1) for part in parts], 1)


def _planes(thumbnails: Thumbnails, rows: np.ndarray) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(thumbnails.fine[rows])[:, None] / 255, torch.from_numpy(
        thumbnails.coarse[rows]
    ) / 255


def _copies(planes: tuple[Tensor, Tensor], generator: torch.Generator) -> list[Tensor]:
    """Cropped, softened by the resampling, and a little noisy."""
    sides, shifts = torch.rand((2, len(planes[0]), 2), generator=generator)
    sides = SMALLEST_CROP + (1 - SMALLEST_CROP) * sides
    transforms = torch.cat([torch.diag_embed(sides), ((1 - sides) * (2 * shifts - 1))[..., None]], 2)
    copies = []
    for plane in planes:
        grid = F.affine_grid(transforms, list(plane.shape), align_corners=False)
        cropped = F.grid_sample(plane, grid, padding_mode="border", align_corners=False)
        copies.append(cropped + 0.01 * torch.randn(plane.shape, generator=generator))
    return copies


@dataclass(frozen=True)
class Descriptor:
    mean: Tensor
    projection: Tensor  # [statistics, WIDTH − 1]

    @classmethod
    def fit(cls, thumbnails: Thumbnails, rows: np.ndarray) -> "Descriptor":
        """Keeps the directions in which images differ most from each other, relative to their copies."""
        count = min(
            max(8 * len(rows), FITTING_BLOCK), FITTING_ROWS
        )  # in a small pool, several copies of each
        rows = rows[np.arange(count) * len(rows) // count]
        generator, originals, changes = torch.Generator().manual_seed(0), [], []
        for block in blocks(rows, FITTING_BLOCK):
            originals.append(_statistics(*(planes := _planes(thumbnails, block))))
            changes.append(_statistics(*_copies(planes, generator)) - originals[-1])
        points, moves = torch.cat(originals).double(), torch.cat(changes).double()
        variances, axes = torch.linalg.eigh(moves.T @ moves / len(moves))
        whitening = axes / (variances + 0.05 * variances.mean()).sqrt()
        _, spread = torch.linalg.eigh((points @ whitening).T.cov())
        return cls(points.mean(0).float(), (whitening @ spread[:, 1 - WIDTH :]).float())

    def __call__(self, thumbnails: Thumbnails, rows: np.ndarray) -> np.ndarray:
        """float16 [rows, WIDTH]. The constant last value keeps cosines meaningful near the pool's mean."""
        vectors = (_statistics(*_planes(thumbnails, rows)) - self.mean) @ self.projection
        return F.pad(vectors, (0, 1), value=LIFT).half().numpy()
