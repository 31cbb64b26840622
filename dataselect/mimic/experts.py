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
SIMILARITY_CELLS = 1 << 22
GROUP = 16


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
        own, white = self.shares.dense(members), _fast_product(points, self.whiten)
        others = (self.counts - own).clamp_(min=0).add_(self.prior_count)
        square, dots = white.norm(dim=1, keepdim=True).square_(), white @ self.sums.T
        to_mean = (dots - own * square) / others
        mean_square = (self.sums.square().sum(1) - own * (2 * dots - own * square)) / others.square()
        distance = square - 2 * to_mean + mean_square + self._own_covariance(square, dots, own, others)
        # The log makes the tails heavy: an image far from every class is not thereby a sure case.
        return distance.clamp_(min=1e-3).div_(1 + 1 / others).log_().neg_()

    def _own_covariance(self, square: Tensor, dots: Tensor, own: Tensor, others: Tensor) -> Tensor:
        """What squared distances gain once a member's residual leaves the covariance (Sherman–Morrison).

        The residual, mass · point − blend @ sums, is needed only in its products, so it is never formed.
        """
        mass, blend = own.sum(1, keepdim=True), own / (self.counts + self.prior_count)
        with_sums = mass * dots - torch.linalg.multi_dot([blend, self.sums, self.sums.T])
        with_point = mass * square - (blend * dots).sum(1, keepdim=True)
        with_itself = mass * with_point - (blend * with_sums).sum(1, keepdim=True)
        offsets = with_point - (with_sums - own * with_point) / others
        step = self.step * (1 + (own.square() / others).sum(1, keepdim=True))
        return offsets.square_().mul_(step / (1 - step * with_itself).clamp(min=0.1))


def _fast_product(points: Tensor, matrix: Tensor) -> Tensor:
    dtype = fast_dtype(points.device)
    return (points.to(dtype) @ matrix.to(dtype)).float()


class Neighbors:
    """The given labels of a sample's nearest others, which follow classes of any shape."""

    def __init__(self, points: Tensor, scatter: Tensor, labels: Tensor) -> None:
        # Partial whitening stops a few directions of large variance from choosing the neighbours.
        identity = torch.eye(len(scatter), device=points.device)
        root = torch.linalg.cholesky(scatter + (scatter.trace() / len(scatter) + 1e-6) * identity)
        self.whiten = torch.linalg.solve_triangular(root, identity, upper=False).T
        self.labels, self.k = labels, min(NEIGHBORHOODS[-1], len(labels) - 1)
        self.groups = max(-(-len(labels) // GROUP), self.k)
        keys = self._keys(points)
        self.keys = F.pad(keys, (0, 0, 0, self.groups * GROUP - len(keys)))
        self.of_members = self._find(keys, torch.arange(len(keys), device=keys.device))

    def _keys(self, points: Tensor) -> Tensor:
        white = _fast_product(points, self.whiten)
        return F.normalize(white, dim=1, out=white).to(fast_dtype(points.device))

    def find(self, points: Tensor, members: Tensor) -> Tensor:
        """[points, k]: the neighbours' labels, nearest first."""
        nearest, outside = self.of_members[members], members < 0
        if outside.any():
            nearest[outside] = self._find(self._keys(points[outside]), members[outside])
        return nearest

    def _find(self, queries: Tensor, members: Tensor) -> Tensor:
        size = max(SIMILARITY_CELLS // len(self.keys), 256)
        return torch.cat([self._nearest(queries[part], members[part]) for part in blocks(len(queries), size)])

    def _nearest(self, queries: Tensor, members: Tensor) -> Tensor:
        similarities = queries @ self.keys.T
        inside = (members >= 0).nonzero()[:, 0]
        similarities[inside, members[inside]] = similarities[:, len(self.labels) :] = -2
        # `topk` is slow, and the best k lie in the k strided groups that have the largest maxima.
        groups = similarities.view(-1, GROUP, self.groups).amax(1).topk(self.k, sorted=False).indices
        columns = (groups[:, :, None] + self.groups * torch.arange(GROUP, device=groups.device)).flatten(1)
        return self.labels[columns.gather(1, similarities.gather(1, columns).topk(self.k).indices)]


def neighbor_logits(nearest: Tensor, prior: Tensor) -> list[Tensor]:
    """For each neighbourhood, the log of how much more common each label is there than in the pool."""
    empty, ones = prior.new_zeros(len(nearest), len(prior)), prior.new_ones(nearest.shape)
    return [(empty.scatter_add(1, nearest[:, :size], ones) / prior).log1p() for size in NEIGHBORHOODS]


def known_classes(class_logits: Tensor) -> Tensor:
    """Which classes an outside model knows: those it puts near the top for their own samples' mean."""
    ahead = (class_logits >= class_logits.diag()[:, None]).sum(1)
    return ahead <= max(1, len(class_logits) // 20)
