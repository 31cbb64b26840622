"""One SAE in training: its state, and the step that moves it."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dataselect.devices import has_triton
from dataselect.sae.codes import Codes, batch_top_k, select
from dataselect.sae.crew import BLOCK, Crew
from dataselect.sae.gradients import Batch, Weights, gradient_numba, gradient_torch, gradient_triton
from dataselect.sae.model import Sae, Scaler
from dataselect.sae.optimiser import Adam, adam_factors
from dataselect.sae.settings import SaeSettings, Schedule

PREFIXES = 10
L1_RANGE = (1e-3, 1e3)
FOLLOW = 0.05  # how fast BatchTopK's threshold and ReLU's penalty follow the batches
SCALARS = ("step", "threshold", "l1")

Encoded = tuple[Tensor, Codes, Codes | None]  # the scaled tokens, their codes, and AuxK's codes


def sample_levels(latents: int, rng: np.random.Generator) -> np.ndarray:
    """Matryoshka's prefixes for one step, as the first prefix that holds each latent.

    The last prefix is the whole dictionary, and the other lengths are drawn uniformly.
    """
    lengths = 1 + rng.choice(latents - 1, min(PREFIXES, latents) - 1, replace=False)
    return np.bincount(lengths, minlength=latents).cumsum()


class Trainer:
    def __init__(
        self, settings: SaeSettings, schedule: Schedule, scaler: Scaler, weights: Weights, workers: int
    ) -> None:
        self.settings, self.schedule, self.scaler, self.crew = settings, schedule, scaler, Crew(workers)
        self.device = weights.encoder.device
        self.weights, self.adam = weights, Adam(weights)
        self.last_fired = torch.zeros(schedule.latents, dtype=torch.int64, device=self.device)
        self.step = 0
        self.threshold = 0.0
        self.l1 = 1.0 if settings.kind == "relu" else 0.0

    @property
    def use_numba(self) -> bool:
        return self.device.type == "cpu"

    def advance(self, tokens: Tensor) -> None:
        """Learn from one batch of the backbone's tokens."""
        batch = self.prepare(tokens.to(self.device))
        rate = self.schedule.learning_rate(self.step)
        if self.use_numba:
            norm = gradient_numba(batch, self.weights.decoder, self.adam.gradient, self.crew)
            self.adam.step_numba(adam_factors(self.step, rate, norm), self.crew)
        else:
            gradient = gradient_triton if has_triton(self.device) else gradient_torch
            norm = gradient(batch, self.weights.decoder, self.adam.gradient)
            self.adam.step_torch(adam_factors(self.step, rate, norm))
        self.track(batch.codes)
        self.step += 1

    def prepare(self, tokens: Tensor) -> Batch:
        encode = self.encode_batch_top_k if self.settings.kind == "batchtopk" else self.encode
        x, codes, aux = encode(tokens)
        rng = np.random.default_rng([self.settings.seed, self.step, 3])
        levels = torch.from_numpy(sample_levels(self.schedule.latents, rng))
        return Batch(x, codes, aux, levels.to(self.device), self.l1)

    def encode(self, tokens: Tensor, floor: float = 0) -> Encoded:
        limit = self.settings.k if self.settings.kind == "topk" else self.schedule.latents
        dead, encoder = self.dead_latents(), self.adam.fast_encoder
        bias = self.weights.bias.to(encoder.dtype)

        def encode_block(block: slice) -> Encoded:
            x = self.scaler.apply(tokens[block])
            scores = torch.nn.functional.linear(x.to(encoder.dtype), encoder, bias)
            return x, select(scores, limit, floor), aux_codes(scores, dead, self.schedule.aux_k)

        size = BLOCK if self.use_numba else len(tokens)
        xs, codes, aux = zip(*self.crew.over_blocks(encode_block, len(tokens), size), strict=True)
        return torch.cat(xs), Codes.join(codes), Codes.join(aux) if len(dead) else None

    def encode_batch_top_k(self, tokens: Tensor) -> Encoded:
        """The cut moves little between batches, so the scores far below the last ones seldom need a look."""
        k = self.settings.k
        guess = self.threshold or batch_top_k(self.encode(tokens[:BLOCK])[1], k).least()
        for floor in (0.8 * guess, 0.4 * guess, 0):
            x, codes, aux = self.encode(tokens, floor)
            if len(codes.values) >= k * len(codes):
                break
        return x, batch_top_k(codes, k), aux

    def dead_latents(self) -> Tensor:
        idle = self.step - self.last_fired > self.schedule.dead_window
        return (idle & (self.settings.kind != "relu")).nonzero()[:, 0]

    def track(self, codes: Codes) -> None:
        """Note which latents fired, follow BatchTopK's cut, and steer ReLU's penalty towards an L0 of k."""
        self.last_fired.index_fill_(0, codes.latents, self.step)
        if self.settings.kind == "batchtopk":
            gain = max(FOLLOW, 1 / (self.step + 1))
            self.threshold += gain * (codes.least() - self.threshold)
        if self.settings.kind == "relu":
            excess = len(codes.values) / (len(codes) * self.settings.k) - 1
            self.l1 = float(np.clip(self.l1 * math.exp(FOLLOW * min(excess, 1)), *L1_RANGE))

    def sae(self) -> Sae:
        return Sae(self.settings.kind, self.settings.k, self.threshold, self.scaler, *self.weights)

    def tensors(self) -> dict[str, Tensor]:
        groups = {"weights": self.weights, "mean": self.adam.mean, "square": self.adam.square}
        named = {f"{group}_{name}": t for group, part in groups.items() for name, t in part._asdict().items()}
        return {**named, "last_fired": self.last_fired}

    def state(self) -> dict[str, np.ndarray]:
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in self.tensors().items()}
        return arrays | {name: np.array([getattr(self, name)]) for name in SCALARS}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(torch.tensor(state[name]))
        for name in SCALARS:
            setattr(self, name, state[name].item())
        self.adam.fast_encoder.copy_(self.weights.encoder)


def aux_codes(scores: Tensor, dead: Tensor, k: int) -> Codes | None:
    """AuxK's codes: each token's k largest scores among the dead latents."""
    if not len(dead):
        return None
    codes = select(scores.index_select(1, dead), k)
    return replace(codes, latents=dead[codes.latents])
