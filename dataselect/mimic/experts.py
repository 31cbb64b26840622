"""Predictors of a sample's class that never use the sample's own label.

Each is fitted on a bounded sample of the pool and leaves a member out in closed form, so no folds are
needed and a class of three still has two examples to be judged by.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dataselect.devices import fast_dtype
from dataselect.mimic.features import blocks

SHRINKAGE = 0.5  # of the covariance towards a sphere
NEIGHBORHOODS = (5, 30)
SHARES_KEPT = 8  # classes per sample
SIMILARITY_CELLS = 1 << 24


@dataclass(frozen=True)
class Shares:
    """How much each sample counts towards each class, kept for its largest few."""

    classes: Tensor  # int64 [samples, few]
    values: Tensor  # float32 [samples, few]
    width: int  # the number of classes

    @classmethod
    def largest(cls, dense: Tensor) -> "Shares":
        values, classes = dense.topk(min(SHARES_KEPT, dense.shape[1]), dim=1)
        return cls(classes, values, dense.shape[1])

    @classmethod
    def join(cls, parts: list["Shares"]) -> "Shares":
        return cls(
            torch.cat([p.classes for p in parts]), torch.cat([p.values for p in parts]), parts[0].width
        )

    def dense(self, members: Tensor) -> Tensor:
        """[members, classes]; member −1 stands for a row outside the sample, which counts for nothing."""
        values = self.values[members] * (members >= 0)[:, None]
        return values.new_zeros(len(members), self.width).scatter_(1, self.classes[members], values)

    def sums(self, points: Tensor) -> Tensor:
        """[classes, width]: each class's sum of the samples' points."""
        members = torch.arange(len(points), device=points.device)
        total = points.new_zeros(self.width, points.shape[1])
        for block in blocks(len(points), 1024):
            total += self.dense(members[block]).T @ points[block]
        return total

    def counts(self) -> Tensor:
        return self.sums(self.values.new_ones(len(self.values), 1))[:, 0]


class Discriminant:
    """Gaussian classes with one covariance, each mean drawn towards the pool's as far as it is unsure."""

    def __init__(self, points: Tensor, scatter: Tensor, shares: Shares) -> None:
        count, width = points.shape
        self.shares, self.counts = shares, shares.counts()
        sums = shares.sums(points)
        between = sums.T @ (sums / self.counts.clamp(min=1e-3)[:, None])
        self.step = (1 - SHRINKAGE) / max(count - shares.width, 1)  # one residual's part in the covariance
        within = self.step * (scatter - between)
        sphere = (within.trace() * SHRINKAGE / (1 - SHRINKAGE) / width).clamp(min=1e-3)
        identity = torch.eye(width, device=points.device)
        root = torch.linalg.cholesky(within + sphere * identity)
        self.whiten = torch.linalg.solve_triangular(root, identity, upper=False).T
        self.sums = sums @ self.whiten
        spread = (self.sums.square().sum(1) / self.counts.clamp(min=1e-3)).sum() / (count * width)
        self.prior_count = (0.4 / spread.clamp(min=1e-6)).clamp(max=10)  # imagined samples at the pool's mean

    def logits(self, points: Tensor, members: Tensor) -> Tensor:
        own, white = self.shares.dense(members), points @ self.whiten
        others = (self.counts - own).clamp(min=0) + self.prior_count
        square, dots = white.square().sum(1, keepdim=True), white @ self.sums.T
        to_mean = (dots - own * square) / others
        mean_square = (self.sums.square().sum(1) - 2 * own * dots + own.square() * square) / others.square()
        distance = square - 2 * to_mean + mean_square + self._own_covariance(white, own, others)
        # The log makes the tails heavy: an image far from every class is not thereby a sure case.
        return -(distance.clamp(min=1e-3) / (1 + 1 / others)).log()

    def _own_covariance(self, white: Tensor, own: Tensor, others: Tensor) -> Tensor:
        """What squared distances gain once a member's residual leaves the covariance (Sherman–Morrison)."""
        means = self.sums / (self.counts + self.prior_count)[:, None]
        residual = own.sum(1, keepdim=True) * white - own @ means
        along = (residual * white).sum(1, keepdim=True)
        offsets = along - (residual @ self.sums.T - own * along) / others
        step = self.step * (1 + (own.square() / others).sum(1, keepdim=True))
        return step * offsets.square() / (1 - step * residual.square().sum(1, keepdim=True)).clamp(min=0.1)


class Neighbors:
    """The given labels of a sample's nearest others, which follow classes of any shape."""

    def __init__(self, points: Tensor, scatter: Tensor, labels: Tensor) -> None:
        # Partial whitening stops a few directions of large variance from choosing the neighbours.
        ridge = (scatter.trace() / len(scatter) + 1e-6) * torch.eye(len(scatter), device=points.device)
        self.whiten = torch.linalg.inv(torch.linalg.cholesky(scatter + ridge)).T
        self.keys, self.labels = self._keys(points), labels

    def _keys(self, points: Tensor) -> Tensor:
        return F.normalize(points @ self.whiten, dim=1).to(fast_dtype(points.device))

    def find(self, points: Tensor, members: Tensor) -> Tensor:
        """[points, k]: the neighbours' labels, nearest first."""
        size = max(SIMILARITY_CELLS // len(self.keys), 64)
        return torch.cat([self._find(points[block], members[block]) for block in blocks(len(points), size)])

    def _find(self, points: Tensor, members: Tensor) -> Tensor:
        similarities = self._keys(points) @ self.keys.T
        inside = (members >= 0).nonzero()[:, 0]
        similarities[inside, members[inside]] = -2
        return self.labels[similarities.topk(min(NEIGHBORHOODS[-1], len(self.keys) - 1), dim=1).indices]


def neighbor_logits(nearest: Tensor, prior: Tensor) -> list[Tensor]:
    """For each neighbourhood, the log of how much more common each label is there than in the pool."""
    empty, ones = prior.new_zeros(len(nearest), len(prior)), prior.new_ones(nearest.shape)
    return [(empty.scatter_add(1, nearest[:, :size], ones) / prior).log1p() for size in NEIGHBORHOODS]


def known_classes(class_logits: Tensor) -> Tensor:
    """Which classes an outside model knows: those it puts near the top for their own samples' mean."""
    ahead = (class_logits >= class_logits.diag()[:, None]).sum(1)
    return ahead <= max(1, len(class_logits) // 20)
