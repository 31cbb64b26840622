"""The probability that each label is right, from the pool alone or with an outside model's opinion."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataselect.mimic.experts import Discriminant, Neighbors, Shares, known_classes, neighbor_logits
from dataselect.mimic.features import Standardiser, blocks, sample_rows
from dataselect.mimic.noise import Evidence, NoiseModel, fit_noise
from dataselect.progress import Advance, ignore

ROUNDS = 4
SAMPLE_ROWS = 1 << 14
ROWS_PER_CLASS = 32  # the sample is topped up to this, so that a rare class is in it
BLOCK_CELLS = 1 << 22  # samples × classes held at once
SMALLEST_JUDGED = 5  # a class with fewer samples has too few to tell its own look from a mistake


@dataclass(frozen=True)
class Posterior:
    right: np.ndarray  # float32 [samples]: P(the label is right)
    predicted: np.ndarray  # int32 [samples]: the class by the embedding alone
    likeliest: np.ndarray  # int32 [samples]: the class by the embedding and the label


def choose_sample(labels: np.ndarray, seed: int) -> np.ndarray:
    """A uniform sample of the rows, and a few more of every class, ascending."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    counts = np.bincount(labels)
    starts = np.cumsum(counts) - counts
    firsts = [
        by_class[start : start + min(n, ROWS_PER_CLASS)] for start, n in zip(starts, counts, strict=True)
    ]
    return np.unique(np.concatenate([shuffled[:SAMPLE_ROWS], *firsts]))


class LabelJudge:
    """Experts and a noise model, fitted in turn on a sample. A *member* is a row's place in the sample."""

    def __init__(self, points: Tensor, labels: Tensor, classes: int, opinion: nn.Linear | None) -> None:
        self.points, self.labels, self.opinion = points, labels, opinion
        self.members = torch.arange(len(labels), device=labels.device)
        self.scatter = points.T @ points
        self.neighbors = Neighbors(points, self.scatter, labels)
        given = Shares(labels[:, None], points.new_ones(len(labels), 1), classes)
        self.frequency = self.chance = given.counts() / len(labels)
        self.block_rows = max(BLOCK_CELLS // classes, 2048)
        self._learn_classes(given)
        self._learn_confusion(replace(given, values=given.values * 0))
        if opinion is not None:
            self.known = known_classes(opinion(given.sums(points) / given.counts().clamp(min=1)[:, None]))
        self.scales = points.new_ones(())
        self.model: NoiseModel | None = None

    def _learn_classes(self, shares: Shares) -> None:
        self.discriminant = Discriminant(self.points, self.scatter, shares)
        self.prior = F.normalize(self.discriminant.counts + 1, p=1, dim=0)

    def _learn_confusion(self, predictions: Shares) -> None:
        """Count labels against predictions, with one imagined agreement per class."""
        self.predictions, classes = predictions, predictions.width
        pairs = self.labels[:, None].expand_as(predictions.classes), predictions.classes
        self.confusion = torch.eye(classes, device=self.labels.device)  # [label, class]
        self.confusion.index_put_(pairs, predictions.values, accumulate=True)
        self.totals = self.confusion.sum(0)
        self.confusable = max(1 - (self.confusion.diag().sum() / self.totals.sum()).item(), 0.0)

    def _experts(self, points: Tensor, members: Tensor) -> Tensor:
        nearest = self.neighbors.find(points, members)
        logits = [self.discriminant.logits(points, members), *neighbor_logits(nearest, self.prior)]
        experts = torch.stack(logits if self.opinion is None else [*logits, self.opinion(points)])
        return experts.sub_(experts.mean(2, keepdim=True))

    def evidence(self, points: Tensor, labels: Tensor, members: Tensor, rescale: bool = False) -> Evidence:
        experts = self._experts(points, members)
        if rescale:
            self.scales = experts.square().mean((1, 2), keepdim=True).sqrt().clamp(min=1e-6)
        experts /= self.scales
        if self.opinion is not None:  # silence on a class would count against it, so the pool speaks instead
            experts[-1] = torch.where(self.known, experts[-1], experts[0])
        own = self.predictions.dense(members)
        confusion = (self.confusion[labels] - own).clamp(min=0) / (self.totals - own)
        return Evidence(experts, self.prior.log(), labels, self.chance[labels], confusion)

    def _member_evidence(self, members: Tensor, rescale: bool = False) -> Evidence:
        points = self.points if len(members) == len(self.points) else self.points[members]
        return self.evidence(points, self.labels[members], members, rescale)

    def fit(self) -> NoiseModel:
        chosen = self.members[sample_rows(len(self.members), self.block_rows)]
        for remaining in reversed(range(ROUNDS)):
            evidence = self._member_evidence(chosen, rescale=True)
            start = self.model or NoiseModel((1.5, *[0.5] * (len(evidence.experts) - 1)))
            self.model = model = fit_noise(start, evidence, self.confusable, final=not remaining)
            if remaining:
                self._relabel(model, evidence)
        return model

    def _relabel(self, model: NoiseModel, fitted_on: Evidence) -> None:
        """Take the posterior as the members' classes, and count again how labels go wrong."""
        shares, predictions, replaced = [], [], []
        for members in self.members.split(self.block_rows):
            evidence = fitted_on if len(members) == len(self.members) else self._member_evidence(members)
            classes = model.classes(evidence)
            joint = model.joint(evidence, classes)
            shares.append(Shares.largest(joint / joint.sum(1, keepdim=True)))
            predictions.append(Shares.largest(classes.square()))  # squared, so that sure cases count most
            replaced.append(model.uniform * evidence.chance / joint.sum(1))
        smoothing = self.frequency * len(self.frequency) / 2
        self.chance = F.normalize(smoothing.index_add(0, self.labels, torch.cat(replaced)), p=1, dim=0)
        self._learn_classes(Shares.join(shares))
        self._learn_confusion(Shares.join(predictions))


@torch.no_grad()
def label_posterior(
    vectors: np.ndarray,
    labels: np.ndarray,
    standardiser: Standardiser,
    opinion: nn.Linear | None = None,
    seed: int = 0,
    advance: Advance = ignore,
) -> Posterior:
    """Fit on a bounded sample, then judge every row.

    `labels` count from 0 and `opinion` is a head on the standardised vectors, such as a zero-shot one.
    """
    device, counts = standardiser.mean.device, np.bincount(labels)
    sample = choose_sample(labels, seed)
    given = torch.from_numpy(labels.astype(np.int64)).to(device)
    judge = LabelJudge(standardiser.read(vectors, sample), given[sample], len(counts), opinion)
    model = judge.fit()
    members = torch.full_like(given, -1)
    members[sample] = judge.members
    right, predicted, likeliest = (np.empty(len(labels), kind) for kind in (np.float32, np.int32, np.int32))
    for block in blocks(len(labels), min(judge.block_rows, SAMPLE_ROWS)):
        evidence = judge.evidence(standardiser.read(vectors, block), given[block], members[block])
        posterior = model.posterior(evidence)
        right[block], likeliest[block] = evidence.given(posterior).cpu(), posterior.argmax(1).cpu()
        predicted[block] = (model.classes(evidence) / judge.prior).argmax(1).cpu()
        advance(len(posterior))
    unjudged = (counts < SMALLEST_JUDGED)[labels]
    right[unjudged], likeliest[unjudged] = 1.0, labels[unjudged]
    return Posterior(right, predicted, likeliest)
