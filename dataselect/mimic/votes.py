"""Stage 2: each epoch's weights become keep or drop votes, which are joined into one probability."""

import random
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from scipy.special import expit, logit

from dataselect.devices import torch_threads
from dataselect.mimic.features import blocks, sample_rows

FITTED_ROWS = 1 << 14
BLOCK_ROWS = 1 << 18
MIXTURE_POINTS = 512  # evenly spaced quantiles, which stand for all the weights
VOTES_SHARE = 0.15  # of the log-odds, where the reference votes too
# Adam's steps do not grow with the number of votes, and `mu_eps` keeps any one vote from being certain.
FIT = {"optimizer": "adam", "lr": 0.1, "lr_scheduler": "linear", "mu_eps": 0.02}
SURE = 0.02  # epochs and voters repeat one another, so no number of them is surer than this

Voter = Callable[[np.ndarray], np.ndarray]
"""Weights to votes, True for keep."""


def threshold_voter(weights: np.ndarray, noise: float, seed: int) -> Voter:
    return lambda values: values >= 1  # at least the uniform 1 / batch


def topk_voter(weights: np.ndarray, noise: float, seed: int) -> Voter:
    cut = np.quantile(weights, noise, method="lower")
    return lambda values: values >= cut


def kmeans_voter(weights: np.ndarray, noise: float, seed: int) -> Voter:
    """In one dimension the best two clusters are found exactly, by trying every split."""
    ordered = np.sort(weights).astype(np.float64)
    below = np.arange(1, len(ordered))
    between = np.cumsum(ordered - ordered.mean())[:-1] ** 2 / (below * (len(ordered) - below))
    cut = ordered[between.argmax() + 1]
    return lambda values: values >= cut


def gmm_voter(weights: np.ndarray, noise: float, seed: int) -> Voter:
    from sklearn.mixture import GaussianMixture

    with warnings.catch_warnings(action="ignore"):  # equal weights make one cluster, which keeps them all
        start = np.quantile(weights, [[0.1], [0.9]])
        mixture = GaussianMixture(
            2, covariance_type="spherical", means_init=start, init_params="random", random_state=seed
        )
        ordered = np.sort(weights)
        stride = -(-len(ordered) // MIXTURE_POINTS)
        mixture.fit(ordered[stride // 2 :: stride, None].astype(np.float64))
    # One cut between the means: the wider component also owns the far tail on the other side.
    between = np.linspace(mixture.means_.min(), mixture.means_.max(), 256)
    cut = between[(mixture.predict(between[:, None]) == mixture.means_.argmax()).argmax()]
    return lambda values: values >= np.float32(cut)


VOTERS = {"threshold": threshold_voter, "kmeans": kmeans_voter, "gmm": gmm_voter, "topk": topk_voter}


@contextmanager
def _generators_restored() -> Iterator[None]:
    """Snorkel reseeds every global generator."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def label_model(votes: np.ndarray, noise: float, seed: int) -> Callable[[np.ndarray], np.ndarray]:
    """Fit Snorkel to [samples, voters] votes. The result gives P(keep) for more of them."""
    if votes.shape[1] < 3:  # too few for Snorkel to tell their accuracies apart
        return lambda more: more.mean(1)
    from snorkel.labeling.model import LabelModel

    model = LabelModel(cardinality=2, verbose=False)
    # Its matrices are tiny: on a busy machine, waiting for a second thread takes fifty times as long.
    with _generators_restored(), torch.enable_grad(), torch_threads(1):
        model.fit(
            votes.astype(np.int64),
            class_balance=[noise, 1 - noise],
            seed=seed % 2**32,
            progress_bar=False,
            **FIT,
        )

    def predict(more: np.ndarray) -> np.ndarray:
        packed = np.ascontiguousarray(np.packbits(more, axis=1))
        _, first, pattern = np.unique(
            packed.view(f"V{packed.shape[1]}")[:, 0], return_index=True, return_inverse=True
        )
        return model.predict_proba(more[first].astype(np.int64))[pattern, 1]

    return predict


def score_votes(weights: np.ndarray, voters: Sequence[str], noise: float, seed: int) -> np.ndarray:
    """P(keep) from [epochs, samples] weights: one vote per voter and epoch, joined by Snorkel."""
    sample = weights[:, sample_rows(weights.shape[1], FITTED_ROWS, seed)]
    fitted = [
        (epoch, VOTERS[name](sample[epoch], noise, seed)) for name in voters for epoch in range(len(sample))
    ]

    def cast(columns: np.ndarray) -> np.ndarray:
        return np.stack([voter(columns[epoch]) for epoch, voter in fitted], axis=1)

    predict = label_model(cast(sample), min(max(noise, 1e-3), 0.99), seed)
    return np.concatenate(
        [predict(cast(weights[:, block])) for block in blocks(weights.shape[1], BLOCK_ROWS)]
    )


def keep_probability(
    weights: np.ndarray, right: np.ndarray, voters: Sequence[str], seed: int = 0
) -> np.ndarray:
    """Join the named voters. `right` is the reference's posterior, whose mean gives the class balance."""
    by_score = [name for name in voters if name != "reference"]
    if not by_score:
        return right
    voted = score_votes(weights, by_score, 1 - float(right.mean(dtype=np.float64)), seed)
    if "reference" in voters:
        odds = logit(right.clip(1e-7, 1 - 1e-7)), logit(voted.clip(SURE, 1 - SURE))
        voted = expit((1 - VOTES_SHARE) * odds[0] + VOTES_SHARE * odds[1])
    return voted.astype(np.float32)
