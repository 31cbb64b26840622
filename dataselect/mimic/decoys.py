"""The probability that each caption belongs to its image, with no threshold to choose.

A decoy is an image under another sample's caption. Wrong pairs score like decoys, so the pool's scores are a
mixture of the decoys' distribution and a higher one, and the mixture's weight is the noise.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import expit
from torch import Tensor

from dataselect.errors import DataselectError
from dataselect.mimic.features import blocks, sample_rows
from dataselect.progress import Advance, ignore

BANK_ROWS = 4096
FITTED_ROWS = 1 << 16
DECOYS_PER_PAIR = 32
SHARPNESS = 50.0  # the inverse temperature at which a hub's pull is measured
NEAR_CHANCE = 0.55  # the share of real pairs above the decoys' median

Pairs = Callable[[np.ndarray | slice], tuple[Tensor, Tensor]]
"""Some rows' image and caption embeddings, at unit length in one space."""


class Matching:
    """A pair's cosine, less what its image and its caption each score with a bank of other samples."""

    def __init__(self, images: Tensor, texts: Tensor) -> None:
        self.images, self.texts = images, texts
        self.members = torch.arange(len(images), device=images.device)

    def pulls(self, images: Tensor, texts: Tensor, members: Tensor) -> tuple[Tensor, Tensor]:
        """Half of each side's soft maximum over the bank. `members` are the rows' places in it, or −1."""
        own = members[:, None] == self.members
        cosines = (images @ self.texts.T, texts @ self.images.T)
        first, second = (side.masked_fill_(own, -1).mul_(SHARPNESS).logsumexp(1) for side in cosines)
        return first / (2 * SHARPNESS), second / (2 * SHARPNESS)

    def scores(self, images: Tensor, texts: Tensor, members: Tensor) -> Tensor:
        return torch.linalg.vecdot(images, texts) - sum(self.pulls(images, texts, members))

    def decoys(self) -> Tensor:
        """Scores of the bank's images under other captions. Repeats of an image's own are left out."""
        image_pulls, text_pulls = self.pulls(self.images, self.texts, self.members)
        found = [image_pulls[:0]]
        for shift in (sample_rows(len(self.members) - 1, DECOYS_PER_PAIR) + 1).tolist():
            texts = self.texts.roll(shift, 0)
            scores = torch.linalg.vecdot(self.images, texts) - image_pulls - text_pulls.roll(shift)
            found.append(scores[torch.linalg.vecdot(self.texts, texts) < 0.999])
        return torch.cat(found)


def _fit_mixture(scores: np.ndarray, decoys: np.ndarray, most_noise: float) -> tuple[float, float, float]:
    """Fit pool density / decoy density = noise + exp(a · score + b), by telling the two sets apart."""
    both = np.concatenate([scores, decoys])
    sign = np.repeat([1.0, -1.0], [len(scores), len(decoys)])
    base = np.log(len(scores) / len(decoys))

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        log_noise, a, b = values
        margin = sign * (np.logaddexp(log_noise, a * both + b) + base)
        slope, right = -sign * expit(-margin), expit(a * both + b - log_noise)
        return np.logaddexp(0, -margin).sum(), np.array(
            [slope @ (1 - right), slope * right @ both, slope @ right]
        )

    limit = np.log(max(most_noise, 1e-12))
    log_noise, a, b = minimize(loss, [limit, 2, -4], jac=True, bounds=[(-30, limit), (0, 20), (-60, 10)]).x
    return log_noise, a, b


def _share_above_decoys(scores: np.ndarray, decoys: np.ndarray) -> float:
    if len(decoys) < 2 or decoys.std() == 0:
        raise DataselectError(
            "The pool has too few different captions to compare; add samples or use labels."
        )
    above = float(np.mean(scores > np.median(decoys)))
    if above < NEAR_CHANCE:
        raise DataselectError(
            f"The reference is near chance: {above:.0%} of images suit their own caption better than a "
            "wrong one, where chance gives 50%; check --caption, or choose another --model or --reference."
        )
    return above


@torch.no_grad()
def caption_posterior(pairs: Pairs, count: int, seed: int = 0, advance: Advance = ignore) -> np.ndarray:
    """P(the caption is the image's own), for each of `count` rows."""
    bank = sample_rows(count, BANK_ROWS, seed)
    matching = Matching(*pairs(bank))
    members = matching.members.new_full((count,), -1)
    members[bank] = matching.members
    scores = np.empty(count, np.float64)
    for block in blocks(count, BANK_ROWS):
        scores[block] = matching.scores(*pairs(block), members[block]).cpu().numpy()
        advance(block.stop - block.start)
    decoys = matching.decoys().cpu().numpy().astype(np.float64)
    # Half of the wrong pairs fall below the decoys' median, so twice the share there bounds the noise.
    most_noise = 2 * (1 - _share_above_decoys(scores, decoys))
    scores, decoys = ((values - decoys.mean()) / decoys.std() for values in (scores, decoys))
    log_noise, a, b = _fit_mixture(scores[sample_rows(count, FITTED_ROWS, seed)], decoys, most_noise)
    return expit(a * scores + b - log_noise).astype(np.float32)
