"""What a user can ask of an SAE, and the sizes that follow from the pool. Imports no torch."""

import math
from dataclasses import dataclass

from dataselect.errors import UsageError

KINDS = ("topk", "batchtopk", "relu")
MAX_LATENTS = 65_536  # a latent is stored as uint16

FULL_TOKENS = 100_000_000
MIN_STEPS = 600  # a small pool is gone through more than once
MAX_WARMUP = 500  # steps

# From how many tokens on: latents and batch. The last row is the paper's. Latents grow slowly, because
# each image of the pool pays for them: 4,096 cost a twentieth of DINOv2-S on a CPU.
SIZES = (
    (0, 512, 256),
    (16_000, 1024, 256),
    (64_000, 2048, 256),
    (200_000, 2048, 512),
    (500_000, 4096, 1024),
    (3_000_000, 4096, 2048),
    (10_000_000, 8192, 4096),
    (40_000_000, 16_384, 8192),
    (90_000_000, 16_384, 16_384),
)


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
        most = self.latents or MAX_LATENTS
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
    _, latents, batch = max(row for row in SIZES if row[0] <= tokens)
    latents = settings.latents or max(latents, settings.k)
    steps = settings.steps or max(math.ceil(token_budget(tokens) / batch), MIN_STEPS)
    warmup, dead_window = min(steps // 12, MAX_WARMUP), max(steps // 10, 1)
    # A short run needs a high rate to get anywhere; over a long one that rate kills latents.
    peak_rate = min(max(6 / steps, 1e-3), 4e-3)
    return Schedule(latents, batch, steps, warmup, peak_rate, dead_window, aux_k=max(latents // 32, 1))
