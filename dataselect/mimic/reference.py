"""The reference θ_ref that stage 1 mimics, and its own opinion of every sample."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dataselect.errors import DataselectError
from dataselect.mimic.batches import Batches, default_batch_size, even_runs, load_stored
from dataselect.mimic.decoys import caption_posterior
from dataselect.mimic.features import Standardiser, blocks, sample_rows, take
from dataselect.mimic.learners import Classifier, Learner, Matcher, linear_head
from dataselect.mimic.posterior import SAMPLE_ROWS, SMALLEST_JUDGED, label_posterior
from dataselect.mimic.training import trainer_for
from dataselect.progress import Progress

ZERO_SHOT_SCALE = 100.0  # CLIP's own
FEWEST_STEPS = 128
CLASSIFIER_RATE = 5e-3
MATCHER_RATE = 4e-4


@dataclass(frozen=True)
class Reference:
    head: nn.Linear  # on standardised embeddings
    right: np.ndarray  # float32 [samples]: P(the label or caption is right)


def on_standardised(weight: Tensor, bias: Tensor, standardiser: Standardiser) -> nn.Linear:
    """A head on unit-length embeddings as the same function of standardised ones."""
    return linear_head(weight * standardiser.std, bias + weight @ standardiser.mean)


def on_unit_length(head: nn.Linear, standardiser: Standardiser) -> tuple[Tensor, Tensor]:
    """The inverse of `on_standardised`, so that a saved head does not depend on its pool's statistics."""
    weight = head.weight.detach() / standardiser.std
    return weight, head.bias.detach() - weight @ standardiser.mean


def zero_shot_classifier(names: Tensor, standardiser: Standardiser) -> nn.Linear:
    """From the class names' embeddings. It has no bias, so a name that suits every image wins nothing."""
    names = F.normalize(names, dim=1)
    return linear_head(ZERO_SHOT_SCALE * (names - names.mean(0)) * standardiser.std)


def zero_shot_matcher(standardiser: Standardiser) -> nn.Linear:
    """The head that leaves an image's embedding as it is, but for a length that suits AdamW's steps."""
    identity = torch.diag(torch.ones_like(standardiser.std)) / standardiser.std.mean()
    return on_standardised(identity, torch.zeros_like(standardiser.std), standardiser)


def _fit(
    learner: Learner,
    vectors: np.ndarray,
    targets: np.ndarray,
    rows: np.ndarray,
    rate: float,
    seed: int,
    progress: Progress,
) -> None:
    """Plain training on some rows: one epoch of a large pool, or as many as give a small one enough steps."""
    size = default_batch_size(len(rows), 128)
    stored = load_stored(vectors, targets, learner.standardiser.mean.device)
    epochs = -(-FEWEST_STEPS // max(len(rows) // size, 1))
    batches = Batches(
        even_runs(len(rows)), lambda window: stored([rows[b] for b in window]), size, epochs, seed
    )
    with progress.task("reference", batches.steps, "steps") as advance:
        trainer_for(learner)(learner, batches, head_rate=rate).run(advance=advance)


def fit_classifier(
    vectors: np.ndarray,
    labels: np.ndarray,
    classes: int,
    standardiser: Standardiser,
    seed: int,
    progress: Progress,
) -> nn.Linear:
    """A head fitted to labels that are believed. Rows labelled −1 are left out."""
    head = linear_head(standardiser.mean.new_zeros(classes, vectors.shape[1]))
    _fit(
        Classifier(standardiser, head),
        vectors,
        labels,
        np.flatnonzero(labels >= 0),
        CLASSIFIER_RATE,
        seed,
        progress,
    )
    return head


def fit_matcher(
    images: np.ndarray,
    texts: np.ndarray,
    rows: np.ndarray,
    standardiser: Standardiser,
    seed: int,
    progress: Progress,
) -> nn.Linear:
    """The zero-shot head, adapted to the pairs in `rows`."""
    head = zero_shot_matcher(standardiser)
    _fit(Matcher(standardiser, head), images, texts, rows, MATCHER_RATE, seed, progress)
    return head


def refuse_chance(predicted: np.ndarray, labels: np.ndarray) -> None:
    """Fail if the predictions agree with the labels little more than guesses would, class by class."""
    counts = np.bincount(labels)
    judged = counts >= SMALLEST_JUDGED
    if judged.sum() < 2:
        return
    recall = np.bincount(labels, predicted == labels)[judged] / counts[judged]
    chance = np.bincount(predicted, minlength=len(counts))[: len(counts)][judged].mean() / len(labels)
    if recall.mean() < chance + min(chance, 0.1 * (1 - chance)):
        raise DataselectError(
            f"The reference is near chance: it agrees with {recall.mean():.1%} of a class's labels where "
            f"guessing gives {chance:.1%}; check the labels and class names, or choose another --model "
            "or --reference."
        )


def classifier_reference(
    vectors: np.ndarray,
    labels: np.ndarray,
    standardiser: Standardiser,
    opinion: nn.Linear | None,
    refit: bool,
    seed: int,
    progress: Progress,
) -> Reference:
    """With `refit`, a head fitted to the posterior's classes; otherwise `opinion` itself."""
    if opinion is not None and not refit:
        rows = sample_rows(len(labels), 4 * SAMPLE_ROWS, seed)
        with torch.no_grad():
            guesses = [
                opinion(standardiser.read(vectors, rows[block])).argmax(1)
                for block in blocks(len(rows), 2048)
            ]
        refuse_chance(torch.cat(guesses).cpu().numpy(), labels[rows])
    with progress.task("judge labels", len(labels), "samples") as advance:
        posterior = label_posterior(vectors, labels, standardiser, opinion, seed, advance)
    if opinion is None or refit:
        refuse_chance(posterior.predicted, labels)
        opinion = fit_classifier(
            vectors, posterior.likeliest, int(labels.max()) + 1, standardiser, seed, progress
        )
    return Reference(opinion, posterior.right)


def matcher_reference(
    images: np.ndarray,
    texts: np.ndarray,
    standardiser: Standardiser,
    opinion: nn.Linear | None,
    refit: bool,
    seed: int,
    progress: Progress,
) -> Reference:
    """With `refit`, a head fitted to the pairs that `opinion` believes; otherwise `opinion` itself."""
    opinion = opinion or zero_shot_matcher(standardiser)

    def pairs(rows: np.ndarray | slice) -> tuple[Tensor, Tensor]:
        sides = opinion(standardiser.read(images, rows)), take(texts, rows, standardiser.mean.device)
        return F.normalize(sides[0], dim=1), F.normalize(sides[1], dim=1)

    with progress.task("judge captions", len(images), "samples") as advance:
        right = caption_posterior(pairs, len(images), seed, advance)
    believed = np.flatnonzero(right >= min(0.5, np.median(right)))
    return Reference(
        fit_matcher(images, texts, believed, standardiser, seed, progress) if refit else opinion, right
    )
