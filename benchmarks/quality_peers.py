"""Selectors that are only in the benchmark: three from training dynamics, and apricot's facility location.

All see the same embeddings as the product, and keep the classes' shares as it does.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import block_diag, csr_matrix

from dataselect.graph.classes import split_by_class
from dataselect.ranking.baselines import unit_rows
from dataselect.ranking.order import rank_by_score

EPOCHS, EARLY_EPOCH, RUNS, BATCH = 20, 2, 3, 128
CCS_CUTOFFS = {0.1: 0.3, 0.3: 0.1, 0.7: 0.0}  # the share of hardest samples dropped first, by share kept
CCS_STRATA = 50


@dataclass(frozen=True)
class Dynamics:
    """Per sample, from linear heads trained on the whole pool. Higher is harder."""

    el2n: np.ndarray  # ‖p − onehot‖ early in training
    forgetting: np.ndarray  # times that it went from right to wrong; the most if it was never right
    hardness: np.ndarray  # minus the area under the margin

    @classmethod
    def record(cls, embeddings: np.ndarray, labels: np.ndarray, seed: int) -> "Dynamics":
        torch.manual_seed(seed)
        features = torch.from_numpy((embeddings - embeddings.mean(0)) / embeddings.std(0))
        runs = [_train_once(features, torch.from_numpy(labels).long()) for _ in range(RUNS)]
        return cls(*np.mean(runs, 0))


def _train_once(features: torch.Tensor, labels: torch.Tensor) -> np.ndarray:
    head = torch.nn.Linear(features.shape[1], int(labels.max()) + 1)
    optimizer = torch.optim.SGD(head.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    onehot = torch.nn.functional.one_hot(labels).bool()
    margins, seen = [], torch.empty(onehot.shape)
    for epoch in range(1, EPOCHS + 1):
        for batch in torch.randperm(len(labels)).split(BATCH):
            logits = head(features[batch])
            seen[batch] = logits.detach()
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()
        margins.append(seen[onehot] - seen.masked_fill(onehot, -torch.inf).amax(1))
        if epoch == EARLY_EPOCH:
            el2n = (seen.softmax(1) - onehot.float()).norm(dim=1)
    right = torch.stack(margins) > 0
    forgetting = torch.where(right.any(0), (right[:-1] & ~right[1:]).sum(0), EPOCHS)
    return torch.stack([el2n, forgetting, -torch.stack(margins).mean(0)]).numpy()


def hardest_first(scores: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Ties, which most forgetting counts are, go at random."""
    return rank_by_score(scores + 1e-9 * np.random.default_rng(seed).random(len(scores)), labels).order


def ccs(hardness: np.ndarray, labels: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """Coverage-centric selection per class: drop the hardest, then draw evenly from strata of hardness."""
    random, turn = np.random.default_rng(seed), np.full(len(labels), np.inf)
    for rows in split_by_class(np.argsort(hardness), labels):
        rows = random.permutation(rows[: len(rows) - int(CCS_CUTOFFS[ratio] * len(rows))])
        strata = np.digitize(hardness[rows], np.histogram_bin_edges(hardness[rows], CCS_STRATA)[1:-1])
        for places in split_by_class(np.arange(len(rows)), strata):
            turn[rows[places]] = np.arange(len(places)) + random.random(len(places))
    return rank_by_score(-turn, labels).order


def apricot_facility(embeddings: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
    """apricot compiles on every fit, so the classes share one, as blocks of its squared cosines."""
    from apricot import FacilityLocationSelection

    count = len(embeddings)
    classes = split_by_class(np.arange(count), labels)
    if labels is None:
        selector = FacilityLocationSelection(count, metric="cosine").fit(embeddings.astype(np.float64))
    else:
        points = [unit_rows(embeddings, rows).astype(np.float64) for rows in classes]
        similarities = block_diag([(block @ block.T) ** 2 for block in points], "csr")
        selector = FacilityLocationSelection(count, metric="precomputed").fit(csr_matrix(similarities))
    places = np.full(count, count)
    places[np.concatenate(classes)[selector.ranking]] = np.arange(len(selector.ranking))
    return rank_by_score(-places.astype(float), labels).order
