"""A subset's concept support beside that of random subsets, and what follows from the two."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

DRAWS = 199  # one more subset then lies above the fifth largest exactly 2.5 % of the time
ROUNDING = 1e-4  # sums in float32 of the same samples differ by less than this share


def usual_range(draws: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The 2.5th and 97.5th percentile along the first axis."""
    low, high = np.percentile(draws, [2.5, 97.5], axis=0, method="weibull")
    return low, high


def shares(support: np.ndarray) -> np.ndarray:
    return support / np.maximum(support.sum(-1, keepdims=True), np.finfo(float).tiny)


def effective_number(support: np.ndarray) -> np.ndarray:
    """exp(entropy of support), along the last axis: how many equally supported concepts it is worth."""
    p = shares(support)
    return np.exp(-np.sum(p * np.log(p, out=np.zeros_like(p), where=p > 0), axis=-1))


def prevalence(support: np.ndarray, frequency: np.ndarray) -> np.ndarray:
    """The support-weighted mean of the concepts' frequencies in the pool."""
    return shares(support) @ frequency


@dataclass(frozen=True)
class Compared:
    """A figure of the subset, with the mean and the usual range of random subsets."""

    value: float
    random: float
    low: float
    high: float

    @classmethod
    def of(cls, value: np.ndarray | float, draws: np.ndarray) -> "Compared":
        return cls(float(value), float(draws.mean()), *map(float, usual_range(draws)))

    @property
    def side(self) -> int:
        """1 above the usual range, −1 below it, 0 within."""
        return (self.value > self.high * (1 + ROUNDING)) - (self.value < self.low * (1 - ROUNDING))


@dataclass(frozen=True, eq=False)
class Support:
    """A concept's support in a set is its summed activation there."""

    subset: np.ndarray  # float64 [latents]
    random: np.ndarray  # float64 [DRAWS, latents]
    samples: int  # of the pool
    in_pool: np.ndarray  # int64 [latents]: samples on which the concept is active
    in_subset: np.ndarray
    top_kept: np.ndarray  # int64 [latents, TOP_SAMPLES]: the most active samples' positions, then −1
    top_dropped: np.ndarray

    @cached_property
    def frequency(self) -> np.ndarray:
        return self.in_pool / self.samples

    @cached_property
    def expected(self) -> np.ndarray:
        return self.random.mean(0)

    @cached_property
    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return usual_range(self.random)

    @cached_property
    def kinds(self) -> dict[str, np.ndarray]:
        """Masks that part the concepts which the pool has."""
        low, high = self.bounds
        enhanced, reduced = self.subset > high * (1 + ROUNDING), self.subset < low * (1 - ROUNDING)
        unchanged = (self.in_pool > 0) & ~enhanced & ~reduced
        return {"enhanced": enhanced, "unchanged": unchanged, "reduced": reduced}

    @cached_property
    def effective_number(self) -> Compared:
        return Compared.of(effective_number(self.subset), effective_number(self.random))

    @cached_property
    def prevalence_ratio(self) -> Compared:
        draws = prevalence(self.random, self.frequency)
        scale = draws.mean() or 1.0
        return Compared.of(prevalence(self.subset, self.frequency) / scale, draws / scale)

    @cached_property
    def lost(self) -> Compared:
        """How many of the pool's concepts have no support at all."""
        present = self.in_pool > 0
        return Compared.of((self.subset[present] == 0).sum(), (self.random[:, present] == 0).sum(1))

    def most(self, kind: str, count: int) -> list[int]:
        """The most `enhanced` or `reduced` concepts, passing over those that repeat an earlier one's images.

        A ratio alone would favour concepts that hardly exist, so both sides get a usual concept's support.
        """
        latents = np.flatnonzero(self.kinds[kind])
        prior = np.median(self.expected[self.expected > 0]) / 2 if len(latents) else 1.0
        change = np.abs(np.log((self.subset[latents] + prior) / (self.expected[latents] + prior)))
        chosen: list[int] = []
        shown: set[int] = set()
        for latent in latents[np.argsort(-change, kind="stable")].tolist():
            images = set(self.examples(kind, latent).tolist())
            if len(chosen) < count and 2 * len(images & shown) <= len(images):
                chosen.append(latent)
                shown |= images
        ratios = self.subset[chosen] / np.maximum(self.expected[chosen], np.finfo(np.float32).tiny)
        return [
            chosen[place] for place in np.argsort(ratios if kind == "reduced" else -ratios, kind="stable")
        ]

    def examples(self, kind: str, latent: int) -> np.ndarray:
        """The samples that made the difference: the most active kept ones, or for `reduced` dropped ones."""
        top = (self.top_dropped if kind == "reduced" else self.top_kept)[latent]
        return top[top >= 0]
