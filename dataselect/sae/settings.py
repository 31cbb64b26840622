"""What a user can ask of an SAE, and the sizes that follow from the pool. Imports no torch."""

import math
from dataclasses import dataclass

from dataselect.errors import UsageError

KINDS = ("topk", "batchtopk", "relu")
MAX_LATENTS = 65_536  # a latent is stored as uint16

# The paper's settings, which the largest pools get.
FULL_TOKENS = 100_000_000
FULL_LATENTS = 16_384
FULL_BATCH = 16_384
FULL_WARMUP = 500
FULL_DEAD_WINDOW = 10_000_000


@dataclass(frozen=True)
class SaeSettings:
    kind: str = "topk"
    latents: int | None = None
    k: int = 32  # active latents per token: the most for topk, the mean for batchtopk and relu
    steps: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise UsageError(f"--kind {self.kind} is not a kind of SAE; use topk, batchtopk or relu.")
        if self.latents is not None and not 1 <= self.latents <= MAX_LATENTS:
            raise UsageError(f"--latents must be from 1 to {MAX_LATENTS:,}, not {self.latents:,}.")
        most = self.latents or FULL_LATENTS
        if not 1 <= self.k <= most:
            raise UsageError(f"--k must be from 1 to the number of latents, {most:,}, not {self.k:,}.")
        if self.steps is not None and self.steps < 1:
            raise UsageError(f"--steps must be at least 1, not {self.steps:,}.")
        if self.seed < 0:
            raise UsageError(f"--seed must be 0 or more, not {self.seed}.")


@dataclass(frozen=True)
class Schedule:
    """Every size of one training run."""

    latents: int
    batch: int  # tokens
    steps: int
    warmup: int  # steps
    peak_rate: float
    dead_window: int  # steps without firing after which AuxK takes a latent for dead
    aux_k: int

    def learning_rate(self, step: int) -> float:
        """A linear warm-up, then cosine decay."""
        if step < self.warmup:
            return self.peak_rate * (step + 1) / self.warmup
        return (
            self.peak_rate * (1 + math.cos(math.pi * (step - self.warmup) / (self.steps - self.warmup))) / 2
        )


def token_budget(pool_tokens: int) -> int:
    """How many of a pool's patch tokens an SAE is trained on."""
    return min(pool_tokens, FULL_TOKENS)


def plan_training(settings: SaeSettings, tokens: int) -> Schedule:
    """The sizes for a sample of this many tokens."""
    latents = settings.latents or max(default_latents(tokens), settings.k)
    batch = nearest_power_of_two(math.sqrt(tokens), 256, FULL_BATCH)
    if tokens > 0.9 * FULL_TOKENS:
        batch = FULL_BATCH
    steps = settings.steps or max(math.ceil(token_budget(tokens) / batch), 300)
    return Schedule(
        latents=latents,
        batch=batch,
        steps=steps,
        warmup=min(steps // 12, FULL_WARMUP),
        peak_rate=4e-3,
        dead_window=max(min(steps // 10, FULL_DEAD_WINDOW // batch), 1),
        aux_k=max(latents // 32, 1),
    )


def default_latents(tokens: int) -> int:
    return nearest_power_of_two(4096 * (tokens / 1e6) ** 0.3, 256, FULL_LATENTS)


def nearest_power_of_two(value: float, least: int, most: int) -> int:
    return min(max(2 ** round(math.log2(value)), least), most)
